"""The reference against an update written out by hand, and the CPU's back end against the reference."""

import copy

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
    Sprite,
    Wasteful,
    assert_updates_agree,
    by_learner,
    make,
    twin,
)
from gymnasium import spaces
from helpers import Noisy, assert_same_weights
from stable_baselines3.common.logger import Logger
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn
from torch.nn import functional as F

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax
from sb3_dqv.learning import cpu
from sb3_dqv.learning.cpu import adam, backend, convolutions, cores, frames, steps
from sb3_dqv.learning.cpu.program import Program
from sb3_dqv.learning.reference import Backend
from sb3_dqv.networks.architectures import ARCHITECTURES


def by_hand(model, batch):
    """The paper's update in plain PyTorch, with no code of ours but the networks."""
    policy, after = model.policy, batch.next_observations

    def backup(values):
        return batch.rewards + (1 - batch.dones) * batch.discounts * values

    policy.set_training_mode(False)
    with th.no_grad():
        if type(model) is DQV:
            targets = [backup(policy.v_net_target(after.clone()))] * 2
        else:
            next_q = policy.q_net_target(after.clone())
            best = (policy.q_net(after.clone()) if type(model) is DDQN else next_q).argmax(1, keepdim=True)
            targets = [backup(policy.v_net(after.clone()))] if model.has_v else []
            targets.append(backup(next_q.gather(1, best)))
    policy.set_training_mode(True)
    fits = [(policy.q_net, policy.optimizer), *([(policy.v_net, policy.v_optimizer)] if model.has_v else [])]
    for (network, optimizer), target in zip(fits, targets, strict=True):
        values = network(batch.observations.clone())
        values = values.gather(1, batch.actions) if network is policy.q_net else values
        losses = {"huber": F.huber_loss, "mse": F.mse_loss}[model.loss](values, target, reduction="none")
        optimizer.zero_grad()
        (batch.weights * losses).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), model.max_grad_norm)
        optimizer.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("loss", "max_norm"), [("huber", 10), ("mse", 0.05)])
@pytest.mark.parametrize(
    ("cls", "space", "policy_kwargs"),
    [
        *(
            (cls, VECTORS, kwargs)
            for cls in (DQV, DQVMax, DDQN, DeepQ)
            for kwargs in ({}, {"features_extractor_class": Noisy})
        ),
        *((cls, VECTORS, {"architecture": "hard"}) for cls in (DQV, DQVMax)),
        *((DQVMax, IMAGES, {"architecture": name, **NARROW}) for name in ("separate", "dueling-2nd")),
        (DQV, IMAGES, {"features_extractor_class": Noisy}),
    ],
)
def test_the_reference_equals_plain_pytorch(cls, space, policy_kwargs, loss, max_norm, device, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    model = make(cls, space, policy_kwargs, loss=loss, max_grad_norm=max_norm, scale_rewards=False, device=device)
    model.learner.backend = Backend()
    assert_updates_agree(model, twin(model), by_hand)


@pytest.fixture
def ran(monkeypatch):
    """The parts of the CPU's back end that have done work. Small networks take the paths of large ones too."""
    found = set()

    def spy(owner, name, label):
        original = getattr(owner, name)

        def wrapper(*args):
            result = original(*args)
            found.update([label] if result else [])
            return result

        monkeypatch.setattr(owner, name, staticmethod(wrapper) if owner is Program else wrapper)

    assert cpu.fits_this_torch()
    spy(Program, "unwind", "program")
    spy(adam, "step", "adam")
    spy(cores.Helper, "both", "helper")
    spy(frames, "find_changes", "background")
    spy(backend.CpuBackend, "_chain", "chain")
    monkeypatch.setattr(backend, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(backend, "WORTH_SPLITTING", 0)
    return found


FOR_IMAGES = [name for name in ARCHITECTURES if name != "pooled-board"]
ALL = {"program", "chain", "adam"}
CASES = [
    *((cls, IMAGES, {"architecture": name, **NARROW}, ALL) for cls in (DQV, DQVMax) for name in FOR_IMAGES),
    *((DQVMax, space, {"architecture": "pooled-board", "layer_norm": True}, ALL) for space in BOARDS),
    *((DDQN, IMAGES, {"architecture": name, **NARROW}, ALL) for name in ("separate", "tiny", "micro", "pooled")),
    *((DQVMax, Sprite, {"architecture": name, **NARROW}, {*ALL, "background"}) for name in ("separate", "micro")),
    (DQV, Sprite, {"architecture": "pooled", "center_images": False, "he_init": False, **NARROW}, {*ALL, "background"}),
    *((cls, VECTORS, {"architecture": "hard"}, ALL) for cls in (DQV, DQVMax)),
    *(
        (cls, VECTORS, kwargs, ALL)
        for cls in (DQV, DQVMax, DDQN, DeepQ)
        for kwargs in ({}, {"net_arch": [8, 6]}, {"activation_fn": nn.Tanh})
    ),
    *((DQV, VECTORS, {"activation_fn": kind}, ALL) for kind in (nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid)),
    *((DQVMax, space, {"net_arch": [16], "layer_norm": True}, ALL) for space in (VECTORS, *BOARDS)),
    *((DQV, space, {"rescale_inputs": True}, ALL) for space in (spaces.Box(0, 9, (3,)), spaces.Discrete(4, start=1))),
    *((DQV, BOARDS[0], {"architecture": name}, ALL) for name in ("hard", "dueling-1st", "tiny")),
    (DQVMax, IMAGES, {"architecture": "pooled", "advantage_head": True, **NARROW}, ALL),
    *((DQV, VECTORS, {"architecture": name, "advantage_head": True}, ALL) for name in ("separate", "hard")),
    (DQV, VECTORS, {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}, ALL),
    *((DQV, VECTORS, {"optimizer_class": kind}, {"program"}) for kind in (th.optim.RMSprop, th.optim.AdamW)),
    *((cls, space, {"features_extractor_class": Noisy}, {"adam"}) for cls in (DQV, DDQN) for space in (VECTORS, IMAGES)),
    *((DQV, space, {"features_extractor_class": InARow, "net_arch": []}, ALL) for space in (VECTORS, IMAGES)),
    *(
        (DQV, VECTORS, {"features_extractor_class": kind}, {"adam"})
        for kind in (Residual, ByMode, Wasteful, CalledDifferently)
    ),
]


@pytest.mark.parametrize(("threads", "loss", "max_norm"), [(1, "huber", 10), (2, "mse", 0.05)])
@pytest.mark.parametrize(("cls", "space", "policy_kwargs", "expected"), CASES)
def test_the_cpu_back_end_equals_the_reference(cls, space, policy_kwargs, expected, threads, loss, max_norm, ran, monkeypatch):
    th.set_num_threads(threads)
    if threads == 2:
        for name in ("LARGE_WEIGHT", "SMALL_PRODUCT", "MANY_VALUES"):
            monkeypatch.setattr(steps, name, 4000 if name == "LARGE_WEIGHT" else 100)
        monkeypatch.setattr(convolutions, "MANY_PATCH_VALUES", 100)
    model = make(cls, space, policy_kwargs, loss=loss, max_grad_norm=max_norm)
    assert model.learner.backend.name == "cpu"
    assert_updates_agree(model, twin(model), by_learner)
    side_by_side = threads == 2 and cls.has_v and "program" in expected and not model.learner.shares_weights(model.policy)
    assert ran == expected | ({"helper"} if side_by_side else set())


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("space", [VECTORS, BOARDS[0]])
def test_a_users_targets_and_losses_compute_the_same_on_both(space, threads, ran):
    th.set_num_threads(threads)
    model = make(Demanding, space, {"layer_norm": False})
    assert_updates_agree(model, twin(model), by_learner)
    assert ran == {"program", "adam", *(["helper"] if threads == 2 else [])}


def test_a_loss_that_broadcasts_and_images_that_are_not_bytes():
    class Broadcasting(DQV):
        def v_loss(self, values, targets, batch):
            return F.mse_loss((values * th.arange(1.0, 4).expand(16, 3)).gather(1, batch.actions), targets, reduction="none")

    model = make(Broadcasting, Sprite, {"architecture": "tiny", **NARROW})
    assert_updates_agree(model, twin(model), by_learner)
    images = model.replay_buffer.sample(16).observations.numpy()
    np.testing.assert_allclose(model.q_values(images.astype(np.float32)), model.q_values(images), atol=1e-5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_run_counts_at_once(change):
    model = make(DQVMax, VECTORS, {"layer_norm": False})
    other = twin(model)
    assert_updates_agree(model, other, by_learner, 2)
    change(model), change(other)
    assert_updates_agree(model, other, by_learner, 2)


@pytest.mark.parametrize("padding_mode", ["circular", "replicate"])
def test_a_layers_setting_counts_at_once_too(padding_mode):
    model = make(DQV, BOARDS[0], {"architecture": "pooled-board"})
    boards = model.replay_buffer.sample(8).observations.numpy()
    before = model.q_values(boards)
    next(layer for layer in model.q_net.modules() if type(layer) is nn.Conv2d).padding_mode = padding_mode
    after = model.q_values(boards)
    np.testing.assert_allclose(after, twin(model).q_values(boards), atol=1e-5)
    assert np.abs(after - before).max() > 1e-4


def test_a_hook_on_all_modules_is_called():
    model, seen = DQV("MlpPolicy", envs.Walk()).learn(120), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model.learn(4, reset_num_timesteps=False)
    assert {model.q_net, model.v_net, model.v_net_target} <= set(seen)


@pytest.mark.parametrize("fault", [None, lambda *args, **kwargs: None], ids=["gone", "changed"])
def test_on_a_torch_whose_private_names_do_not_fit_the_reference_runs(fault, monkeypatch):
    monkeypatch.setattr(adam, "th", type("Torch", (), {**vars(th), "_fused_adam_": fault}))
    monkeypatch.setattr(cpu, "fits_this_torch", cpu.fits_this_torch.__wrapped__)
    model = DQV("MlpPolicy", envs.Walk(), device="cpu").learn(120)
    assert model.learner.backend.name == "reference" and model._n_updates == 5


def train_on_two_threads(algorithm, callback=None):
    th.set_num_threads(2)
    kwargs = {"learning_starts": 20, "target_update_interval": 16, "lr_final_fraction": 0.5, "seed": 3}
    return algorithm("CnnPolicy", envs.Spaced(IMAGES), **kwargs).learn(90, callback)


def test_a_seeded_run_repeats_bit_for_bit_with_or_without_a_callback(algorithm):
    first = train_on_two_threads(algorithm)
    assert_same_weights(first, train_on_two_threads(algorithm))
    assert_same_weights(first, train_on_two_threads(algorithm, lambda *_: True))
    assert th.get_num_threads() == 2


def test_a_users_callback_never_sees_v_in_the_middle_of_a_step():
    def check(names, _):
        model = names["self"]
        steps = {int(state["step"]) for state in model.policy.v_optimizer.state.values()}
        assert steps == ({model._n_updates} if model._n_updates else set())
        return True

    assert train_on_two_threads(DQV, check)._n_updates == 17


def test_one_thread_means_one_thread(monkeypatch):
    monkeypatch.setattr(cores, "second_team", None)
    assert DQV("CnnPolicy", envs.Spaced(IMAGES)).learn(110)._n_updates == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_numpy_starts_no_threads_for_us_and_keeps_them_for_the_environment(threads, monkeypatch):
    def numpy_threads():
        return next(pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"])

    def limited(dot, right):
        return cores.on_one_numpy_thread(lambda: seen.add(("product", numpy_threads())) or dot(right))

    seen = set()
    monkeypatch.setattr(steps, "on_one_numpy_thread", limited)
    th.set_num_threads(threads)
    with threadpool_limits(2, "blas"):
        model = DQV("MlpPolicy", envs.Spaced(VECTORS), learning_starts=4, policy_kwargs={"net_arch": [600, 600]}, device="cpu")
        model.learn(12, lambda *_: seen.add(("step", numpy_threads())) or True)
        model.predict(np.zeros((64, 5)))
        assert numpy_threads() == 2
    assert seen == {("product", 1), ("step", 2)}


@pytest.mark.parametrize(
    ("base", "space", "kwargs", "expected"),
    [
        (DQV, VECTORS, {}, 1),
        (DDQN, BOARDS[0], {"batch_size": 32}, 1),
        (DDQN, IMAGES, {"policy_kwargs": {"architecture": "tiny"}}, 4),  # few weights, each used many times
        (DQV, IMAGES, {}, 2),
        (DQV, VECTORS, {"policy_kwargs": {"features_extractor_class": Residual}}, 4),  # its work is not known
    ],
)
def test_only_the_update_of_a_small_network_gives_up_pytorchs_threads(base, space, kwargs, expected):
    in_updates, in_steps = set(), set()

    class Spy(base):
        def targets(self, nets, batch):
            in_updates.add(th.get_num_threads())
            return super().targets(nets, batch)

    th.set_num_threads(4)
    model = Spy(
        "MlpPolicy" if space is VECTORS else "CnnPolicy", envs.Spaced(space), learning_starts=4, device="cpu", **kwargs
    )
    model.learn(12, lambda *_: in_steps.add(th.get_num_threads()) or True)
    assert (in_updates, in_steps, th.get_num_threads()) == ({expected}, {2 if expected == 2 else 4}, 4)


def test_the_second_thread_keeps_to_a_limit_from_its_first_task_on():
    th.set_num_threads(8)
    with cores.second_team() as helper:
        assert helper.both(th.get_num_threads, lambda: cores.on_one_torch_thread(th.get_num_threads)) == [4, 1]
        assert helper.both(th.get_num_threads, th.get_num_threads) == [4, 4]


def test_a_dead_units_statistics_never_turn_subnormal_and_its_weights_move_as_in_pytorch():
    ours, theirs = (th.optim.Adam([nn.Parameter(th.ones(3))], betas=(0.9, 0.98), fused=True) for _ in range(2))
    (weight,), (their_weight,) = ours.param_groups[0]["params"], theirs.param_groups[0]["params"]

    def has_subnormals(optimizer):
        (state,) = optimizer.state.values()
        return [bool(((state[name] != 0) & (state[name].abs() < th.finfo().tiny)).any()) for name in ("exp_avg", "exp_avg_sq")]

    cpu_backend = backend.CpuBackend()
    for step in range(5000):
        weight.grad, their_weight.grad = (th.tensor([1.0, step == 0, -1e-3 * (step == 0)]) for _ in range(2))
        cpu_backend.step(ours, float("inf"))
        theirs.step()
        assert has_subnormals(ours) == [False, False]
    assert has_subnormals(theirs) == [True, True]
    assert th.equal(weight, their_weight)


def test_frozen_layers_and_hooks_are_respected():
    model = DQV("MlpPolicy", envs.Walk())
    frozen, free = model.q_net.head[0].weight.requires_grad_(False), model.q_net.head[-1].weight
    before = frozen.clone(), free.clone()
    model.learn(130)
    assert th.equal(frozen, before[0]) and not th.equal(free, before[1])
    calls = []
    model.v_net.register_forward_hook(lambda *_: calls.append("forward"))
    model.policy.v_optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    model.learn(8, reset_num_timesteps=False)
    assert calls == ["forward", "step"] * 2


def test_training_goes_on_from_set_parameters(algorithm):
    source = algorithm("MlpPolicy", envs.Walk(), seed=0).learn(140)
    other = algorithm("MlpPolicy", envs.Walk(), seed=1).learn(140)
    other.set_parameters(copy.deepcopy(source.get_parameters()))
    other.replay_buffer = copy.deepcopy(source.replay_buffer)
    for model in (source, other):
        model.set_logger(Logger(None, []))
        model.train(3, 32)
    assert_same_weights(source, other)
