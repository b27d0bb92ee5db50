"""The update rules, against hand computations and the exact solution of a small MDP."""

import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import set_table
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax

STATES = np.arange(3)
Q, Q_TARGET = [[1, 2], [5, 3], [0, 0]], [[0, 0], [4, 8], [0, 0]]  # in state 1 they prefer different actions
V, V_TARGET = [0.5, 6, 0], [0, 10, 0]


def one_update(algorithm, done=False, info=None, next_masks=None, **kwargs):
    """Learn from (s=0, a=1, r=1, s'=1), with γ 0.5 and plain gradient descent at rate 0.1."""
    policy_kwargs = {"net_arch": [], "optimizer_class": th.optim.SGD}
    kwargs = {"max_grad_norm": None, "scale_rewards": False, **kwargs}
    model = algorithm("MlpPolicy", envs.SmallMDP(), learning_rate=0.1, gamma=0.5, policy_kwargs=policy_kwargs, **kwargs)
    for name, table in (("q_net", Q), ("q_net_target", Q_TARGET), ("v_net", V), ("v_net_target", V_TARGET)):
        if hasattr(model, name):
            set_table(getattr(model, name), table)
    model.replay_buffer.add(*map(np.array, ([0], [1], [1], [1.0], [done])), [info or {}], next_masks)
    model.set_logger(Logger(None, []))
    model.train(gradient_steps=1, batch_size=4)
    return model


@pytest.mark.parametrize(
    ("cls", "kwargs", "q_target", "v_target"),
    [
        (DQV, {}, 6, 6),  # 1 + 0.5·10
        (DQVMax, {}, 4, 5),  # 1 + 0.5·6 and 1 + 0.5·8
        (DDQN, {}, 3, None),  # 1 + 0.5·4, where DQN would take 8
        (DeepQ, {}, 5, None),  # 1 + 0.5·8
        (DeepQ, {"next_masks": np.array([[True, False]])}, 3, None),
        (DQV, {"done": True}, 1, 1),
        (DQVMax, {"done": True}, 1, 1),
        (DDQN, {"done": True}, 1, None),
        (DQVMax, {"done": True, "info": {"TimeLimit.truncated": True}}, 4, 5),
        (DQV, {"next_masks": np.array([[True, False]])}, 6, 6),
        (DQVMax, {"next_masks": np.array([[True, False]])}, 4, 3),
        (DDQN, {"next_masks": np.array([[False, True]])}, 5, None),
    ],
)
def test_one_update_matches_the_hand_computation(cls, kwargs, q_target, v_target):
    model = one_update(cls, **kwargs)
    # Weight and bias each move by 0.1·2·error.
    assert model.q_values(0)[0] == pytest.approx([1, 2 + 0.4 * (q_target - 2)])
    logged = model.logger.name_to_value
    assert (logged["train/q_loss"], logged["train/mean_q"]) == pytest.approx(((q_target - 2) ** 2, 2))
    if v_target is not None:
        assert model.state_values(0) == pytest.approx([0.5 + 0.4 * (v_target - 0.5)])
        assert (logged["train/v_loss"], logged["train/mean_v"]) == pytest.approx(((v_target - 0.5) ** 2, 0.5))
    assert logged["train/loss"] == pytest.approx(logged["train/q_loss"] + logged["train/v_loss"])


@pytest.mark.parametrize(("cls", "bare_target"), [(DQV, 6), (DQVMax, 4), (DDQN, 3), (DeepQ, 5)])
@pytest.mark.parametrize(("q_of_other_action", "gap"), [(1, 0), (2.5, 0.5), (9, 1)], ids=["best", "behind", "clipped"])
def test_advantage_learning_lowers_qs_target_by_a_share_of_the_gap(cls, bare_target, q_of_other_action, gap, monkeypatch):
    monkeypatch.setitem(globals(), "Q", [[q_of_other_action, 2], *Q[1:]])
    model, bare = one_update(cls, advantage_learning=0.8), one_update(cls)
    assert model.q_values(0)[0] == pytest.approx([q_of_other_action, 2 + 0.4 * (bare_target - 0.8 * gap - 2)])
    assert not cls.has_v or model.state_values(0) == bare.state_values(0)


def test_huber_clips_the_error_and_v_has_its_own_rate():
    model = one_update(DQV, loss="huber", v_learning_rate=0.2)
    assert (model.q_values(0)[0, 1], model.state_values(0)[0]) == pytest.approx((2.2, 0.9))
    assert model.logger.name_to_value["train/q_loss"] == pytest.approx(3.5)


def test_each_network_is_clipped_on_its_own():
    model = one_update(DQVMax, max_grad_norm=1)
    step = 2 * 0.1 / 2**0.5
    assert (model.q_values(0)[0, 1], model.state_values(0)[0]) == pytest.approx((2 + step, 0.5 + step))


def play_uniformly(algorithm, env, n_steps=12_000):
    model = algorithm("MlpPolicy", env, learning_starts=10**9, gamma=envs.GAMMA, seed=0, policy_kwargs={"net_arch": []})
    return model.learn(n_steps).replay_buffer


def fit(algorithm, env, buffer, prepare=None, **kwargs):
    """Train on a full buffer, while play stays uniform."""
    kwargs = {"target_update_interval": 10, "exploration_initial_eps": 1, "exploration_final_eps": 1, **kwargs}
    model = algorithm(
        *("MlpPolicy", env),
        **{"learning_rate": 0.03, "lr_final_fraction": 0, "batch_size": 256, "train_freq": 1, "learning_starts": 0},
        **{"gamma": envs.GAMMA, "seed": 0, "policy_kwargs": {"net_arch": []}, **kwargs},
    )
    model.replay_buffer = buffer
    if prepare:
        prepare(model)
    return model.learn(1200 * model.n_envs)


def assert_values(model, q, v, legal=True):
    np.testing.assert_allclose(model.q_values(STATES) * legal, q * legal, atol=0.025)
    if model.has_v:
        np.testing.assert_allclose(model.state_values(STATES), v, atol=0.025)


def test_the_mdp_tells_the_algorithms_apart():
    dqv, dqv_max, ddqn = (envs.exact_values(name)[0] for name in ("DQV", "DQVMax", "DDQN"))
    assert min(np.abs(dqv - dqv_max).max(), np.abs(dqv_max - ddqn).max()) > 0.06
    assert ddqn == pytest.approx(np.array([[0.96, 0.94], [1.14, -0.4], [0.552, 0.8]]), abs=0.05)


@pytest.mark.parametrize("kwargs", [{}, {"prioritized_replay": True, "priority_beta": 1}], ids=["uniform", "prioritized"])
def test_each_algorithm_reaches_its_own_fixed_point(algorithm, kwargs):
    env = gym.wrappers.TimeLimit(envs.SmallMDP(), 3)
    assert_values(fit(algorithm, env, play_uniformly(algorithm, env), **kwargs), *envs.exact_values(algorithm.algorithm))


def test_advantage_learning_keeps_the_best_values_and_widens_the_gaps(algorithm):
    """At a share of 0.5, a gap doubles until it reaches the clip. V's target sees only Q's maximum."""
    env = gym.wrappers.TimeLimit(envs.SmallMDP(), 3)
    model = fit(algorithm, env, play_uniformly(algorithm, env), advantage_learning=0.5, scale_rewards=False)
    q, v = envs.exact_values(algorithm.algorithm)
    assert_values(model, q - np.minimum(q.max(axis=1, keepdims=True) - q, 0.5), v)


@pytest.mark.parametrize("cls", [DQV, DQVMax])
def test_fixed_point_with_the_target_frozen(cls):
    env, discount = envs.SmallMDP(), envs.GAMMA * (envs.NEXT >= 0)
    if cls is DQV:
        table = np.array([1.0, -1.0, 0.5])
        q = envs.REWARD + discount * table[envs.NEXT]
        v = q.mean(axis=1)
    else:
        table = np.array([[1.0, 0.0], [-1.0, -0.5], [0.2, 0.5]])
        v = (envs.REWARD + discount * table.max(axis=1)[envs.NEXT]).mean(axis=1)
        q = envs.REWARD + discount * v[envs.NEXT]

    def freeze(model):
        set_table(getattr(model, f"{cls.target_of[0]}_target"), table)

    assert_values(fit(cls, env, play_uniformly(cls, env), freeze, target_update_interval=10**9), q, v)


class NoisyAction(envs.SmallMDP):
    """Action 1 pays ±1 more, in turn, so that its TD error and its priority stay high."""

    def __init__(self):
        self.signs = np.ones(3)

    def step(self, action):
        self.signs[self.state] *= -1 if action else 1
        noise = self.signs[self.state] * action
        obs, reward, *rest = super().step(action)
        return obs, reward + noise, *rest


def test_importance_weights_undo_the_shift_of_v():
    env, (q, v) = NoisyAction(), envs.exact_values("DQV")
    assert_values(fit(DQV, env, play_uniformly(DQV, env), prioritized_replay=True, priority_beta=0.9), q, v)

    def drop_weights(model):
        sample = model.replay_buffer.sample

        def unweighted(*args, **kwargs):
            samples = sample(*args, **kwargs)
            samples.weights = None
            return samples

        model.replay_buffer.sample = unweighted

    shifted = fit(DQV, env, play_uniformly(DQV, env), drop_weights, prioritized_replay=True)
    assert np.abs(shifted.state_values(STATES) - v).max() > 0.15


@pytest.mark.parametrize("vectorized", [False, True], ids=["plain", "VecEnv"])
def test_masked_actions_stay_out_of_play_and_targets(algorithm, vectorized):
    env = make_vec_env("MaskedMDP-v0", 2) if vectorized else gym.make("MaskedMDP-v0")

    def tempt(model):
        for network in (model.q_net, getattr(model, "q_net_target", model.q_net)):
            set_table(network, np.where(envs.LEGAL, 0, 50))

    buffer = play_uniformly(algorithm, env)
    timeouts = buffer.timeouts[: buffer.size()]
    assert timeouts.any() and buffer.usable[: buffer.size()].all()
    assert_values(fit(algorithm, env, buffer, tempt), *envs.exact_values(algorithm.algorithm, envs.LEGAL), envs.LEGAL)
