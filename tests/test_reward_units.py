"""Learning is the same in any unit of reward, and all that the user sees is in theirs."""

import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from test_equations import STATES, fit, play_uniformly

from sb3_dqv import DQV, DQVMax, make_atari_env
from sb3_dqv.policies import DQVPolicy


def scaled(env, factor):
    return gym.wrappers.TransformReward(env, lambda reward: reward * factor)


class Late(envs.Walk):
    """Pays nothing until long after the first update."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * (self.n_steps > 150), *rest


@pytest.mark.parametrize(
    "kwargs", [{}, {"loss": "huber", "prioritized_replay": True, "n_steps": 3, "tau": 0.5}, {"advantage_learning": 0.9}]
)
@pytest.mark.parametrize("make_env", [envs.Walk, Late])
def test_a_run_is_the_same_in_any_unit(algorithm, make_env, kwargs):
    """Powers of two change no rounding, so the runs must agree to the last bit."""
    factors, obs = (1, 2**-17, 2**7), np.float32([[1, 0], [3, -2]])
    common = {"learning_starts": 20, "target_update_interval": 40, "batch_size": 16, "seed": 0, **kwargs}
    plain, *others = (
        algorithm("MlpPolicy", scaled(make_env(), factor), **common).learn(400, log_interval=None) for factor in factors
    )
    for model, factor in zip(others, factors[1:], strict=True):
        assert model.env.get_attr("actions") == plain.env.get_attr("actions")
        np.testing.assert_array_equal(model.q_values(obs), plain.q_values(obs) * factor)
        if make_env is envs.Walk:
            logged, usual = model.logger.name_to_value, plain.logger.name_to_value
            assert logged["train/mean_q"] == pytest.approx(usual["train/mean_q"] * factor, rel=1e-5)
            assert logged["train/q_loss"] == pytest.approx(usual["train/q_loss"] * factor**2, rel=1e-5)


@pytest.mark.parametrize("factor", [1e-5, 1e4])
def test_values_reach_the_exact_solution_in_the_users_unit(factor, tmp_path):
    env, (q, v) = scaled(envs.SmallMDP(), factor), envs.exact_values("DQVMax")
    fit(DQVMax, env, play_uniformly(DQVMax, env)).save(tmp_path / "model")
    model = DQVMax.load(tmp_path / "model", device="cpu")
    np.testing.assert_allclose(model.q_net(th.tensor(STATES)).detach() / factor, q, atol=0.025)
    np.testing.assert_allclose(model.state_values(STATES) / factor, v, atol=0.025)


class Faint(gym.Env):
    """Pays 1 for naming the state, but at first only a trace, as a bell-shaped reward does far from its goal."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, trace):
        self.trace, self.n_steps = trace, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        self.n_steps += 1
        return self.state, float(action == self.state) if self.n_steps > 200 else self.trace, True, False, {}


@pytest.mark.parametrize(("trace", "prioritized"), [(1e-21, False), (1e-30, False), (1e-8, True)])
def test_first_rewards_that_are_next_to_nothing_do_no_lasting_harm(trace, prioritized):
    kwargs = {"learning_starts": 32, "train_freq": 2, "batch_size": 32, "buffer_size": 300, "loss": "huber", "seed": 0}
    model = DQVMax("MlpPolicy", Faint(trace), prioritized_replay=prioritized, **kwargs).learn(1200)
    np.testing.assert_allclose(model.q_values(np.arange(2)), np.eye(2), atol=0.05)


@pytest.mark.parametrize("advantage_head", [False, True])
def test_a_new_unit_changes_no_value(advantage_head):
    network = DQV("MlpPolicy", envs.Walk(), device="cpu", policy_kwargs={"advantage_head": advantage_head}).q_net
    obs = th.randn(5, 2)
    before = network(obs)
    network.move_scale(th.tensor(3.0), th.tensor(0.25))
    assert network.scale.unit == 0.25
    th.testing.assert_close(network(obs), before)


def test_a_frozen_output_layer_and_a_target_copy_keep_their_weights():
    model = DQVMax("MlpPolicy", envs.Walk(), target_update_interval=10**6)
    kept = [*model.v_net.head[-1].requires_grad_(False).parameters(), *model.q_net_target.parameters()]
    before = [weight.clone() for weight in kept]
    assert model.learn(300).q_net.scale.level != 0 and all(map(th.equal, kept, before))


def test_a_network_of_the_users_own_trains_without_a_scale():
    class Bare(DQVPolicy):
        def make_q_net(self):
            network = th.nn.Linear(2, 3)
            network._predict = lambda obs, deterministic: network(obs).argmax(dim=1)
            return network

    assert DQV(Bare, envs.Walk()).learn(140)._n_updates == 10


def test_clipped_atari_rewards_are_left_as_they_are():
    kwargs = {"buffer_size": 10, "policy_kwargs": {"architecture": "tiny"}}
    assert not DQV("CnnPolicy", make_atari_env("Pong"), **kwargs).scale_rewards
    assert DQV("CnnPolicy", make_atari_env("Pong", wrapper_kwargs={"clip_reward": False}), **kwargs).scale_rewards
    assert DQV("CnnPolicy", envs.Spaced(spaces.Box(0, 255, (1, 36, 36), np.uint8)), **kwargs).scale_rewards
