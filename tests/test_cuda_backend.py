"""The GPU's back end against the reference: on a GPU, and anywhere with a recording in place of each CUDA graph."""

import gc
from concurrent.futures import ThreadPoolExecutor

import envs
import numpy as np
import pytest
import torch as th
from agreement import (
    BOARDS,
    CHANGES,
    DEVICES,
    IMAGES,
    NARROW,
    VECTORS,
    ByMode,
    CalledDifferently,
    Demanding,
    InARow,
    Residual,
    assert_updates_agree,
    by_learner,
    make,
    twin,
)
from gymnasium import spaces
from helpers import Noisy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax
from sb3_dqv.learning.cuda import backend, graphs
from sb3_dqv.learning.reference import Backend

N_UPDATES = graphs.USES_BEFORE_CAPTURE + 3


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the kernels on the same memory, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert th.Tag.nondeterministic_seeded not in func.tags
        outputs = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, outputs))
        return outputs

    @th.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, th.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(tasks, device):
    with Recording() as recording:
        return recording.replay, [task() for task in tasks]


class Graphed:
    """Makes agents on this back end, and notes each graph's task when it is captured and when it is replayed."""

    def __init__(self, device):
        self.device, self.captured, self.replayed = device, [], set()
        self._capture = graphs.capture if device == "cuda" else record

    def capture(self, tasks, device):
        (replay, outputs), name = self._capture(tasks, device), tasks[0].func.__name__
        self.captured.append(name)
        return lambda: self.replayed.add(name) or replay(), outputs

    def on_graphs(self, model):
        if self.device == "cpu":
            model.learner.backend = backend.CudaBackend(model.device)
        assert model.learner.backend.name == "cuda"
        return model

    def make(self, cls, space, policy_kwargs, **kwargs):
        return self.on_graphs(make(cls, space, policy_kwargs, device=self.device, **kwargs))


@pytest.fixture(params=DEVICES)
def graphed(request, monkeypatch):
    graphed = Graphed(request.param)
    monkeypatch.setattr(graphs, "capture", graphed.capture)
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    if graphed.device == "cpu":
        monkeypatch.setattr(graphs, "is_on_default_stream", lambda _: True)
    return graphed


BOTH = {"_values", "_gradients"}


@pytest.mark.parametrize(("loss", "max_norm"), [("huber", None), ("mse", 0.05)])
@pytest.mark.parametrize(
    ("cls", "space", "policy_kwargs", "expected"),
    [
        *((cls, VECTORS, {}, BOTH) for cls in (DQV, DQVMax, DDQN, DeepQ)),
        *((DQVMax, IMAGES, {"architecture": name, **NARROW}, BOTH) for name in ("separate", "hard", "dueling-2nd", "pooled")),
        *((DQV, space, {"architecture": "pooled-board"}, BOTH) for space in BOARDS),
        *((DQV, space, {"rescale_inputs": True}, BOTH) for space in (spaces.Box(0, 9, (3,)), spaces.Discrete(4, start=1))),
        (DQV, VECTORS, {"advantage_head": True, "activation_fn": nn.GELU}, BOTH),
        *((DQV, VECTORS, {"optimizer_class": kind}, BOTH) for kind in (th.optim.RMSprop, th.optim.AdamW)),
        (DQV, IMAGES, {"features_extractor_class": InARow, "net_arch": []}, BOTH),
        *((DQV, VECTORS, {"features_extractor_class": kind}, set()) for kind in (Noisy, Residual, ByMode, CalledDifferently)),
    ],
)
def test_it_equals_the_reference(cls, space, policy_kwargs, expected, loss, max_norm, graphed):
    model = graphed.make(cls, space, policy_kwargs, loss=loss, max_grad_norm=max_norm, advantage_learning=0.5)
    assert_updates_agree(model, twin(model), by_learner, N_UPDATES)
    assert graphed.replayed == expected


class Restless(DQVMax):
    """Reads a setting that changes and a statistic of the whole batch, and writes into its batch."""

    def v_loss(self, values, targets, batch):
        batch.states.zero_()
        errors = targets - values
        return th.where(errors > 0, 1 / (1 + self._n_updates), 0.3) * errors**2 + values.std()


class Accumulating(th.optim.SGD):
    def __init__(self, weights, lr, eps):
        super().__init__(weights, 10 * lr)

    def zero_grad(self):
        pass


@pytest.mark.parametrize(
    ("cls", "policy_kwargs", "expected"),
    [(Restless, {}, BOTH), (Demanding, {}, {"_values"}), (DQV, {"optimizer_class": Accumulating}, {"_values"})],
)
def test_a_users_targets_losses_and_optimiser_compute_the_same(cls, policy_kwargs, expected, graphed):
    def on_a_copy(model, batch):
        by_learner(model, batch._replace(observations=batch.observations.clone()))

    model = graphed.make(cls, VECTORS, {"layer_norm": False, **policy_kwargs})
    other = twin(model)
    for _ in range(N_UPDATES):
        batch = model.replay_buffer.sample(16)
        for agent in (model, other):
            agent.policy.optimizer.param_groups[0]["lr"] *= 0.9
            on_a_copy(agent, batch)
            agent._n_updates += 1
    th.testing.assert_close(model.policy.state_dict(), other.policy.state_dict(), rtol=1e-4, atol=2e-6)
    assert graphed.replayed == expected


@pytest.mark.parametrize(
    "change",
    [
        *CHANGES,
        lambda model: setattr(model, "max_grad_norm", 0.01),
        lambda model: setattr(model.q_net.head[1], "negative_slope", 0.9),
        lambda model: model.policy.update_target(1.0),
    ],
)
def test_a_change_in_the_middle_of_a_run_counts_at_once(change, graphed):
    model = graphed.make(DQVMax, VECTORS, {"layer_norm": False, "activation_fn": nn.LeakyReLU})
    other = twin(model)
    assert_updates_agree(model, other, by_learner, N_UPDATES)
    assert graphed.replayed == BOTH
    change(model), change(other)
    assert_updates_agree(model, other, by_learner, N_UPDATES)


MIXED = spaces.Dict(cell=spaces.Discrete(3, start=1), choices=spaces.MultiDiscrete([2, 3]), vector=spaces.Box(0, 4, (2,)))


@pytest.mark.parametrize(
    ("policy", "make_env", "kwargs"),
    [
        ("MlpPolicy", envs.Walk, {"prioritized_replay": True, "n_steps": 3, "lr_final_fraction": 0.1}),
        ("MlpPolicy", envs.MaskedMDP, {"tau": 0.5}),
        ("MultiInputPolicy", lambda: envs.Spaced(MIXED), {"policy_kwargs": {"rescale_inputs": True}}),
    ],
)
def test_a_whole_run_equals_the_references_with_few_captures(algorithm, policy, make_env, kwargs, graphed):
    common = {"learning_starts": 20, "target_update_interval": 16, "seed": 0, "device": graphed.device, **kwargs}
    model = graphed.on_graphs(algorithm(policy, make_env(), **common)).learn(150)
    other = algorithm(policy, make_env(), **common)
    other.learner.backend = Backend()
    th.testing.assert_close(model.policy.state_dict(), other.learn(150).policy.state_dict(), rtol=1e-4, atol=2e-6)
    assert graphed.replayed == BOTH and len(graphed.captured) <= 5  # acting, two targets, the values, the gradients
    gradients = [[weight.grad for weight in agent.q_net.parameters()] for agent in (model, other)]
    th.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_values_are_the_callers_own_in_any_thread_mode_and_batch_size(graphed, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 4)
    model, rng = graphed.make(DQV, VECTORS, {}), np.random.default_rng(0)
    batches = [
        rng.normal(size=(n, 5)).astype(np.float32) for n in (*[1] * 40, *range(1, 7), *np.repeat(range(7), 4), *[1] * 200)
    ]
    with th.inference_mode():
        found = [model.q_values(batch) for batch in batches[:4]]
    with ThreadPoolExecutor(4) as pool:
        found += pool.map(model.q_values, batches[4:])
    other = twin(model)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate([other.q_values(each) for each in batches]), atol=1e-5)
    assert graphed.replayed == {"_values"} and len(model.learner.backend._graphs._known) == 4


def test_deleting_one_agents_graphs_leaves_anothers_whole(graphed):
    model, gone = (graphed.make(DQV, VECTORS, {"net_arch": [512, 512], "activation_fn": nn.Tanh}) for _ in range(2))
    other = twin(model)
    assert_updates_agree(model, other, by_learner, N_UPDATES)
    assert_updates_agree(gone, twin(gone), by_learner, N_UPDATES)
    del gone
    gc.collect(), th.cuda.empty_cache()
    assert_updates_agree(model, other, by_learner, N_UPDATES)
    assert gc.isenabled()
