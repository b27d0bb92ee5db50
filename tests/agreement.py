"""Agents, and a comparison of their updates, for the tests of all back ends."""

import copy

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_dqv import DQVMax
from sb3_dqv.learning.reference import Backend
from sb3_dqv.networks.centering import fit_centering

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
VECTORS = spaces.Box(-1, 1, (5,))
BOARDS = [spaces.Box(0, 1, shape, dtype) for shape, dtype in (((9, 9, 2), bool), ((3, 5, 6), np.uint8), ((4, 4), np.float32))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"))]
NARROW = {"features_extractor_kwargs": {"features_dim": 32}}  # with 512 units, nearly every batch meets a kink


class Sprite(envs.Spaced):
    """Noise in one small place, on a background that stays."""

    def __init__(self):
        super().__init__(IMAGES)
        self.rng = np.random.default_rng(0)
        self.background = self.rng.integers(256, size=IMAGES.shape, dtype=np.uint8)

    def _obs(self):
        image, (top, left) = self.background.copy(), self.rng.integers(41, size=2)
        image[:, top : top + 4, left : left + 4] = self.rng.integers(256, size=(4, 4, 4))
        return image

    def reset(self, **kwargs):
        return self._obs(), super().reset(**kwargs)[1]

    def step(self, action):
        return self._obs(), *super().step(action)[1:]


def by_learner(model, batch):
    model.learner.update(model, batch)


def closest_tie(pool, images):
    """The least gap between the two largest values of any window."""
    largest, where = F.max_pool2d(images, pool.kernel_size, ceil_mode=pool.ceil_mode, return_indices=True)
    others = images.flatten(2).scatter(2, where.flatten(2), -th.inf).view(images.shape)
    return (largest - F.max_pool2d(others, pool.kernel_size, ceil_mode=pool.ceil_mode)).min()


def twin(model):
    """The same agent on the reference."""
    other = copy.copy(model)
    other.policy, other.learner = copy.deepcopy(model.policy), copy.deepcopy(model.learner)
    other.learner.backend = Backend()
    return other


def meets_a_kink(model, batch):
    """Where rounding decides the sign of a ReLU's input or a pool's winner, two right gradients differ by more than it."""
    model, found = twin(model), []
    for layer in model.policy.modules():
        if type(layer) in (nn.ReLU, nn.LeakyReLU):
            layer.register_forward_pre_hook(
                lambda _, x: found.append(
                    x[0].requires_grad and x[0][x[0] != 0].abs().min() < (2e-6 if x[0].dim() == 4 else 1e-5)
                )
            )
        elif type(layer) is nn.MaxPool2d:
            layer.register_forward_pre_hook(lambda pool, x: found.append(x[0].requires_grad and closest_tie(pool, *x) < 1e-6))
    by_learner(model, batch)
    return any(found)


def make(cls, space, policy_kwargs, **kwargs):
    # A large eps keeps Adam from blowing rounding errors in tiny gradients up to whole steps.
    optimizer_kwargs = {"eps": 1e-3, **policy_kwargs.get("optimizer_kwargs", {})}
    env = Sprite() if space is Sprite else envs.Spaced(copy.deepcopy(space))
    model = cls(
        "CnnPolicy" if len(env.observation_space.shape) > 1 else "MlpPolicy",
        env,
        **{"n_steps": 2, "learning_rate": 1e-3, "seed": 0, "device": "cpu", **kwargs},
        policy_kwargs={**policy_kwargs, "optimizer_kwargs": optimizer_kwargs},
    ).learn(40)
    with th.no_grad():
        for name in cls.target_of:
            for parameter in getattr(model, f"{name}_target").parameters():
                parameter.mul_(1.3)
    if model.policy.center_images:
        fit_centering(model.policy, model.replay_buffer, 0, 1)
        if space is Sprite:  # or its centred background would be nearly zero, and so on every kink
            for network in model.policy.children():
                network.centering.shift += th.randn_like(network.centering.shift)
    return model


def assert_updates_agree(model, other, update_other, n_updates=4):
    before = model.policy.parameters_to_vector()
    with model.learner.training(model.policy, 16):
        for step in range(n_updates):
            for _ in range(60):
                batch = model.replay_buffer.sample(16)
                batch.weights = th.linspace(0.5, 2, 16, device=model.device)[:, None]
                if not meets_a_kink(other, batch):
                    break
            else:
                pytest.fail("Every batch met a kink, so there was none to compare on.")
            for agent, update in ((model, by_learner), (other, update_other)):
                th.manual_seed(step)
                update(agent, batch)
                agent._n_updates += 1
    th.testing.assert_close(model.policy.state_dict(), other.policy.state_dict(), rtol=1e-4, atol=2e-6)
    assert np.abs(model.policy.parameters_to_vector() - before).max() > 5e-4
    for n in (1, 16):
        obs = batch.observations[:n].cpu().numpy().reshape(n, *model.observation_space.shape)
        np.testing.assert_allclose(model.q_values(obs), other.q_values(obs), atol=1e-5)


class InARow(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        images = [nn.Conv2d(space.shape[0], 3, 9, 7), nn.Tanh(), nn.Flatten()] if len(space.shape) == 3 else []
        self.front, self.act = nn.Sequential(*images), nn.ELU()
        self.dense = nn.Linear(108 if images else space.shape[0], 8)

    def forward(self, x):
        """Named steps and a docstring change nothing."""
        x = self.front(x)
        return self.act(self.dense(x))


class Residual(InARow):
    def forward(self, x):
        x = self.dense(x)
        return x + self.act(x)


class ByMode(InARow):
    def forward(self, x):
        return self.act(self.dense(x)) if self.training else self.dense(x)


class Wasteful(InARow):
    def forward(self, x):
        x = self.dense(x)
        self.act(x)
        return x


class CalledDifferently(InARow):
    def __call__(self, x):
        return -super().__call__(x)


class Demanding(DQVMax):
    """Reads a setting that changes, statistics of the whole batch, the states, the weights and the other network."""

    target_of = ("q_net", "v_net")

    def targets(self, nets, batch):
        next_v = nets.v_net_target(batch.next_states)
        return batch.backup(next_v - next_v.mean() * self._n_updates), nets.q_net_target(batch.states).amax(dim=1)

    def q_loss(self, values, targets, batch):
        decay = sum(weight.square().sum() for weight in self.q_net.parameters())
        agreement = (values.amax(dim=1, keepdim=True) - self.v_net(batch.states)).square()
        return super().q_loss(values, targets, batch) / values.std().detach() + 0.01 * decay + agreement

    def v_loss(self, values, targets, batch):
        slopes = th.autograd.grad(values.sum(), list(self.v_net.parameters()), create_graph=True)
        return (values - targets).abs().pow(1.5)[:, 0] + 0.01 * sum(slope.square().sum() for slope in slopes)


def halve(module, inputs, output):
    return output / 2


def replace_data(model):
    model.q_net.head[0].weight.data = model.q_net.head[0].weight.data * 2


def replace_layer(model):
    model.q_net.head[1] = nn.Softsign()


def replace_forward(model):
    model.v_net.head[1].forward = th.sin


def reset_statistics(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg"] = th.ones_like(state["exp_avg"])


CHANGES = [
    *(replace_data, replace_layer, replace_forward, reset_statistics),
    lambda model: model.q_net.head[0].register_forward_hook(halve),
    lambda model: model.v_net.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    lambda model: model.q_net.head[2].weight.register_hook(lambda gradient: -gradient),
    lambda model: model.v_net.head[2].weight.requires_grad_(False),
    lambda model: model.policy.optimizer.state.clear(),
    lambda model: model.q_net.head[0].weight.data.mul_(3),
    lambda model: nn.utils.parametrize.register_parametrization(model.q_net.head[0], "weight", nn.Tanh()),
]
