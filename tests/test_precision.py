"""bfloat16: where it applies, what it changes, and when it is chosen."""

import copy

import envs
import numpy as np
import pytest
import torch as th
from agreement import BOARDS, IMAGES, VECTORS, InARow, Sprite, by_learner, make, twin
from gymnasium import spaces
from helpers import assert_same_weights
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sb3_dqv import DDQN, DQV, DQVMax
from sb3_dqv.algorithms.storage import read_model_header
from sb3_dqv.learning import precision
from sb3_dqv.learning.cpu import backend as cpu_backend
from sb3_dqv.learning.cpu.backend import CpuBackend
from sb3_dqv.learning.reference import Backend
from sb3_dqv.policies import CnnPolicy

FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
WIDE = {
    "policy_kwargs": {"net_arch": [256, 256], "optimizer_class": th.optim.SGD},
    "learning_starts": 20,
    "batch_size": 8,
    "device": "cpu",
    "seed": 0,
}


class Products(TorchDispatchMode):
    """The type in which each weight of a forward pass is multiplied, by its number of values."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (index := {th.ops.aten.addmm.default: 2, th.ops.aten.convolution.default: 1}.get(func)) is not None:
            self.types.add((args[index].numel(), args[index].dtype))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", [Backend, CpuBackend])
def test_bfloat16_stays_inside_large_hidden_layers(backend):
    seen = set()

    class Watched(DQVMax):
        def q_loss(self, values, targets, batch):
            seen.update({values.dtype, targets.dtype})
            return super().q_loss(values, targets, batch)

    env = envs.Spaced(IMAGES, spaces.Discrete(100))  # so that the output layer is large too
    model = Watched("CnnPolicy", env, precision="bfloat16", learning_starts=8, batch_size=2, device="cpu").learn(12)
    model.learner.backend = backend()
    with Products() as products:
        model.train(1, 2)
    convolutions, hidden = (8192, 32768, 36864), 256 * 512
    outputs = (100 * 512, 512) if backend is Backend else ()  # or else they go through NumPy, which has no bfloat16
    assert products.types == {*((n, th.bfloat16) for n in (*convolutions, hidden)), *((n, th.float32) for n in outputs)}
    states = [value for state in model.policy.optimizer.state.values() for value in state.values()]
    assert seen == {tensor.dtype for tensor in (*model.policy.parameters(), *states)} == {th.float32}


def test_bfloat16_changes_the_values_only_a_little():
    values = [
        DQV("MlpPolicy", envs.Walk(), precision=name, **WIDE).learn(32).q_values(np.float32([3, 1]))
        for name in ("float32", "bfloat16")
    ]
    assert 0 < np.abs(values[0] - values[1]).max() < 0.02 * np.abs(values[0]).max()


def own(*front):
    """The arguments for an extractor that begins with these layers, which give 108 values."""

    class Own(InARow):
        def __init__(self, space):
            super().__init__(IMAGES)
            self.front = copy.deepcopy(nn.Sequential(*front)).apply(lambda layer: getattr(layer, "reset_parameters", int)())

    return {"features_extractor_class": Own, "net_arch": []}


def gradients_of_an_update(model, batch):
    with model.learner.training(model.policy, 16):
        by_learner(model, batch)
    return [weight.grad for weight in model.policy.parameters() if weight.grad is not None]


def worst_gap(found, wanted):
    return max(((one - other).norm() / other.norm()).item() for one, other in zip(found, wanted, strict=True))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("cls", "space", "policy_kwargs", "is_program"),
    [
        (DQVMax, IMAGES, {}, True),
        (DQV, Sprite, {"center_images": False}, True),
        (DDQN, IMAGES, {"architecture": "pooled", "advantage_head": True}, True),
        (DQV, IMAGES, {"architecture": "dueling-2nd"}, True),
        *((DQV, space, {"architecture": "pooled-board", "layer_norm": True}, True) for space in BOARDS),
        *((DQV, VECTORS, {"net_arch": arch, "layer_norm": False}, True) for arch in ([64, 64, 8], [8, 64, 4, 64])),
        (DQV, VECTORS, {"activation_fn": nn.Tanh}, True),
        (DQV, IMAGES, own(nn.Conv2d(4, 3, 9, 7), nn.ReLU(), nn.Flatten(), nn.ReLU()), True),
        (DQV, IMAGES, own(nn.Conv2d(4, 3, 5, 7, dilation=2), nn.Flatten()), False),
        (DQV, IMAGES, own(nn.Conv2d(4, 3, 9, 7), nn.Flatten(2), nn.Tanh(), nn.Flatten()), False),
        (DQV, spaces.Box(0, 1, (4, 12)), own(nn.Linear(12, 27), nn.Flatten()), False),
    ],
)
def test_the_cpu_back_end_rounds_as_the_reference_does(cls, space, policy_kwargs, is_program, threads, monkeypatch):
    monkeypatch.setattr(precision, "LARGE", {nn.Linear: 300, nn.Conv2d: 300})
    monkeypatch.setattr(cpu_backend, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(cpu_backend, "WORTH_SPLITTING", 0)
    th.set_num_threads(threads)
    model = make(cls, space, policy_kwargs, precision="bfloat16", max_grad_norm=np.inf, learning_rate=1e-9)
    reference, exact, batch = twin(model), twin(model), model.replay_buffer.sample(16)
    exact.chosen_precision = "float32"
    found, wanted, unrounded = (gradients_of_an_update(agent, batch) for agent in (model, reference, exact))
    assert (model.learner.backend.program_of(model.q_net, "bfloat16") is not None) == is_program
    assert worst_gap(found, wanted) < 0.02 and worst_gap(found, unrounded) > 1e-4
    obs = batch.observations.numpy()
    np.testing.assert_allclose(model.q_values(obs), exact.q_values(obs), atol=1e-5)  # acting is in float32


def test_a_seeded_run_repeats_bit_for_bit_on_two_threads():
    th.set_num_threads(2)
    kwargs = {"precision": "bfloat16", "learning_starts": 20, "batch_size": 16, "seed": 0, "device": "cpu"}
    assert_same_weights(*(DQVMax("CnnPolicy", envs.Spaced(copy.deepcopy(IMAGES)), **kwargs).learn(32) for _ in range(2)))


@pytest.mark.parametrize(
    ("space", "policy_kwargs", "has_instructions", "chosen"),
    [
        (FRAMES, {}, True, "bfloat16"),
        (FRAMES, {}, False, "float32"),
        (FRAMES, {"architecture": "tiny"}, True, "float32"),
        (spaces.Box(1000, 1001, FRAMES.shape), {"normalize_images": False}, True, "float32"),
        (BOARDS[0], {"architecture": "pooled-board"}, True, "float32"),
        (VECTORS, {"net_arch": [600, 600]}, True, "float32"),
    ],
)
def test_the_default_follows_the_hardware_and_the_network(space, policy_kwargs, has_instructions, chosen, monkeypatch):
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: has_instructions)
    policy = "MlpPolicy" if space is VECTORS else "CnnPolicy"
    model = DQV(policy, envs.Spaced(space), policy_kwargs=policy_kwargs, device="cpu").learn(4)
    assert model.chosen_precision == model.logger.name_to_value["train/precision"] == chosen


@pytest.mark.parametrize("where", ["both", "only V"])
def test_the_default_leaves_a_users_own_code_in_float32(where, monkeypatch):
    class Checkpointed(NatureCNN):
        def forward(self, images):
            return self.linear(checkpoint(self.cnn, images, use_reentrant=False))

    class OwnV(CnnPolicy):
        def make_v_net(self):
            return self.blueprint.v_net(Checkpointed(FRAMES))

    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: True)
    policy, kwargs = (CnnPolicy, {"features_extractor_class": Checkpointed}) if where == "both" else (OwnV, {})
    model = DQV(policy, envs.Spaced(FRAMES), policy_kwargs=kwargs, learning_starts=8, batch_size=2, device="cpu").learn(16)
    assert (model.chosen_precision, model._n_updates) == ("float32", 2)


def test_a_precision_that_is_set_later_counts_from_the_next_call():
    model, other = (DQV("MlpPolicy", envs.Walk(), precision=name, **WIDE) for name in ("bfloat16", "float32"))
    model.precision = "float32"
    assert_same_weights(model.learn(32), other.learn(32))


@pytest.mark.parametrize("name", ["auto", "bfloat16"])
def test_a_file_says_its_precision_and_trains_on_anywhere(name, monkeypatch, tmp_path):
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: True)
    model = DQV("CnnPolicy", envs.Spaced(FRAMES), precision=name, learning_starts=20, batch_size=2, device="cpu")
    model.learn(24).save(tmp_path / "model")
    assert read_model_header(tmp_path / "model")["chosen_precision"] == "bfloat16"
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: False)
    model = DQV.load(tmp_path / "model", envs.Spaced(FRAMES), "cpu").learn(40, reset_num_timesteps=False)
    assert (model.precision, model.chosen_precision, model._n_updates) == (name, "float32", 6)
    assert DQV.load(tmp_path / "model", device="cpu", precision="bfloat16").chosen_precision == "bfloat16"
