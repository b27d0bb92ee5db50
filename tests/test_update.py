"""The fast update against one in plain PyTorch."""

import copy

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_same_weights
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_dqv import DDQN, DQV, DQVMax
from sb3_dqv.centering import fit_centering
from sb3_dqv.networks import ARCHITECTURES
from sb3_dqv.update import layers, updater
from sb3_dqv.update.updater import Updater

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
VECTORS = spaces.Box(-1, 1, (5,))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"))]


class Noisy(BaseFeaturesExtractor):
    """Has all that a user's extractor may: a mode, randomness, statistics, a write to its input, and a ``view``."""

    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(int(np.prod(space.shape)), 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3))

    def forward(self, x):
        x -= 0.5
        return self.layers(x.view(len(x), -1))


def plain_update(name, policy, optimizers, batch, loss, max_norm):
    def run(network, obs):
        x = obs.contiguous().float() / (255 if obs.dtype == th.uint8 else 1)
        if network.centering is not None:
            x = obs.contiguous() * network.centering.scale + network.centering.shift
        return network.head(network.features_extractor(x))

    def backup(values):
        return batch.rewards + (1 - batch.dones) * batch.discounts * values

    policy.set_training_mode(False)
    after = batch.next_observations
    with th.no_grad():
        if name == "DQV":
            targets = [backup(run(policy.v_net_target, after))] * 2
        elif name == "DQVMax":
            targets = [backup(run(policy.v_net, after)), backup(run(policy.q_net_target, after).max(1, keepdim=True)[0])]
        else:
            targets = [backup(run(policy.q_net_target, after).gather(1, run(policy.q_net, after).argmax(1, keepdim=True)))]
    policy.set_training_mode(True)
    for (network, optimizer), target in zip(optimizers.items(), targets, strict=True):
        values = run(network, batch.observations)
        values = values.gather(1, batch.actions) if network is policy.q_net else values
        optimizer.zero_grad()
        (batch.weights * {"huber": F.huber_loss, "mse": F.mse_loss}[loss](values, target, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), max_norm)
        optimizer.step()


def closest_tie(pool, images):
    """The least gap between the two largest values of any window."""
    largest, where = F.max_pool2d(images, pool.kernel_size, ceil_mode=pool.ceil_mode, return_indices=True)
    others = images.flatten(2).scatter(2, where.flatten(2), -th.inf).view(images.shape)
    return (largest - F.max_pool2d(others, pool.kernel_size, ceil_mode=pool.ceil_mode)).min()


def meets_a_kink(name, policy, optimizers, *arguments):
    """Where rounding decides the sign of a ReLU's input or a pool's winner, two right gradients differ by more than it."""
    policy, optimizers = copy.deepcopy((policy, optimizers))
    found = []
    for layer in policy.modules():
        if margin := {nn.Linear: 1e-5, nn.Conv2d: 2e-7}.get(type(layer)):
            layer.register_forward_hook(lambda _, __, out, m=margin: found.append(out.requires_grad and out.abs().min() < m))
        elif type(layer) is nn.MaxPool2d:
            layer.register_forward_pre_hook(lambda pool, x: found.append(x[0].requires_grad and closest_tie(pool, *x) < 1e-6))
    plain_update(name, policy, optimizers, *arguments)
    return any(found)


NARROW = {"features_extractor_kwargs": {"features_dim": 32}}  # with 512 units, nearly every batch meets a kink
CASES = [
    *((cls, IMAGES, {"architecture": architecture, **NARROW}) for cls in (DQV, DQVMax) for architecture in ARCHITECTURES),
    *((DDQN, IMAGES, {"architecture": architecture, **NARROW}) for architecture in ("separate", "tiny", "micro", "pooled")),
    *((cls, VECTORS, {"architecture": "hard"}) for cls in (DQV, DQVMax)),
    *((cls, VECTORS, kwargs) for cls in (DQV, DQVMax, DDQN) for kwargs in ({}, {"activation_fn": nn.Tanh})),
    *((cls, space, {"features_extractor_class": Noisy}) for cls in (DQV, DQVMax, DDQN) for space in (VECTORS, IMAGES)),
    (DQVMax, IMAGES, {"architecture": "tiny", "center_images": False, "he_init": False, **NARROW}),
    *((DQVMax, IMAGES, {"architecture": name, "advantage_head": True, **NARROW}) for name in ("micro", "pooled")),
    *((DQV, VECTORS, {"architecture": name, "advantage_head": True}) for name in ("separate", "hard")),
    (DQV, VECTORS, {"optimizer_class": th.optim.RMSprop}),
    (DQV, VECTORS, {"optimizer_class": th.optim.AdamW}),
    (DQV, VECTORS, {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("threads", "loss", "max_norm"), [(1, "huber", 10), (2, "mse", 0.05)])
@pytest.mark.parametrize(("cls", "space", "policy_kwargs"), CASES)
def test_fast_update_equals_plain_pytorch(cls, space, policy_kwargs, threads, loss, max_norm, device, monkeypatch):
    monkeypatch.setattr(updater, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(layers, "LARGE_WEIGHT", 4000)
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    th.set_num_threads(threads)
    # A large eps keeps Adam from blowing rounding errors in tiny gradients up to whole steps.
    optimizer_kwargs = {"eps": 1e-3, **policy_kwargs.get("optimizer_kwargs", {})}
    model = cls(
        *("CnnPolicy" if space is IMAGES else "MlpPolicy", envs.Spaced(space)),
        **{"n_steps": 2, "learning_rate": 1e-3, "seed": 0, "device": device},
        policy_kwargs={**policy_kwargs, "optimizer_kwargs": optimizer_kwargs},
    ).learn(40)
    with th.no_grad():
        for parameter in getattr(model, f"{cls.target_of}_target").parameters():
            parameter.mul_(1.3)
    if model.policy.center_images:
        fit_centering(model.policy, model.replay_buffer, 0, 1)
    before = model.policy.parameters_to_vector()
    plain = copy.deepcopy(model.policy).to(memory_format=th.contiguous_format)
    networks = [plain.q_net, plain.v_net] if cls.has_v else [plain.q_net]
    optimizers = {network: plain.optimizer_class(network.parameters(), lr=1e-3, **optimizer_kwargs) for network in networks}
    fast = Updater(model.policy, model.targets)
    fast.v_rate, model.replay_buffer.channels_last = 1e-3, fast.plain
    with fast.sharing_cores(16, v_may_lag=True):
        for step in range(4):
            for _ in range(20):
                batch = model.replay_buffer.sample(16)
                batch.weights = th.linspace(0.5, 2, 16, device=device)[:, None]
                if not meets_a_kink(cls.algorithm, plain, optimizers, batch, loss, max_norm):
                    break
            th.manual_seed(step)
            fast.update(batch, model.gamma, loss, max_norm)
            th.manual_seed(step)
            plain_update(cls.algorithm, plain, optimizers, batch, loss, max_norm)
    th.testing.assert_close(model.policy.state_dict(), plain.state_dict(), rtol=1e-4, atol=2e-6)
    assert np.abs(model.policy.parameters_to_vector() - before).max() > 5e-4
    model.policy.set_training_mode(False)
    obs = batch.observations[:3].contiguous().cpu().numpy()
    np.testing.assert_allclose(fast.q_values(obs).cpu(), model.q_values(obs), atol=1e-5)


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
    monkeypatch.setattr(updater.cores, "second_team", None)
    assert DQV("CnnPolicy", envs.Spaced(IMAGES)).learn(110)._n_updates == 2


def test_frozen_layers_and_hooks_are_respected():
    model = DQV("MlpPolicy", envs.Walk())
    frozen, free = model.q_net.head[0].weight.requires_grad_(False), model.q_net.head[2].weight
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


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_an_update_never_waits_for_the_gpu(algorithm):
    model = algorithm("CnnPolicy", envs.Spaced(IMAGES), device="cuda").learn(120)
    fast = Updater(model.policy, model.targets)
    th.cuda.set_sync_debug_mode("error")
    try:
        fit = fast.update(model.replay_buffer.sample(32), 0.99, "mse", 10)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert fit.predictions.is_cuda
