import envs
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import set_table, stop_at
from sb3_contrib import QRDQN
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import DDQN, DQV, ValueBiasCallback
from sb3_dqv.evaluation.value_bias import measure_value_bias


def test_a_perfect_agent_has_no_bias_despite_a_time_limit():
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(envs.SmallMDP(), 2), 2, seed=0)
    model = DDQN("MlpPolicy", env, gamma=envs.GAMMA, policy_kwargs={"net_arch": []})
    set_table(model.q_net, envs.exact_values("DDQN")[0])
    bias = measure_value_bias(model, env, 20, roll_on=True)
    assert bias.mean_max_q == pytest.approx(bias.mean_return, abs=1e-3) and np.isnan(bias.mean_v)
    set_table(model.q_net, envs.exact_values("DDQN")[0] + 2)
    bias = measure_value_bias(model, env, 20, roll_on=True)
    assert bias.mean_max_q - bias.mean_return == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("make_env", "true_return", "n_states"),
    [
        (lambda: gym.wrappers.TimeLimit(envs.Treadmill(), 5), np.nan, 0),
        (lambda: gym.wrappers.TimeLimit(envs.Treadmill(terminate_at=71), 70), 10, 4),  # training never sees that end
        (lambda: envs.Treadmill(), 10, 10_000 - 66),  # no end at all
        (lambda: envs.Treadmill(truncate_at=100), 10, 34),  # 0.9 ** 66 < 0.001
        (lambda: envs.Treadmill(truncate_at=20), np.nan, 0),
        (lambda: envs.Treadmill(terminate_at=3), (2.71 + 1.9 + 1) / 3, 3),
    ],
)
def test_only_complete_returns_count(make_env, true_return, n_states):
    env = make_vec_env(make_env)
    bias = measure_value_bias(DQV("MlpPolicy", env, gamma=0.9), env, 1)
    assert bias.mean_return == pytest.approx(true_return, rel=1e-3, nan_ok=True) and bias.n_states == n_states
    assert env.envs[0].get_total_steps() <= 10_000 and max(env.envs[0].get_episode_lengths(), default=0) != 71


def test_an_environment_that_we_know_rolls_on_and_gets_its_limit_back():
    env = make_vec_env("MountainCar-v0", seed=0, env_kwargs={"max_episode_steps": 5})
    for _ in range(2):
        bias = measure_value_bias(DQV("MlpPolicy", env, gamma=0.8, seed=0), env, 1)
        assert bias.mean_return == pytest.approx(-5, rel=1e-3) and bias.n_states == 5
    env = make_vec_env("MountainCar-v0", wrapper_class=TimeFeatureWrapper, env_kwargs={"max_episode_steps": 5})
    assert measure_value_bias(DQV("MlpPolicy", env, gamma=0.8), env, 1).n_states == 0


def test_states_are_chosen_whatever_their_episodes_outcome():
    env = make_vec_env(envs.Lottery, 2, seed=0)
    assert {measure_value_bias(DQV("MlpPolicy", env, gamma=0.9), env, 1).n_states for _ in range(12)} == {0}
    # At this discount a return is complete after three steps, so the first two states of every episode count.
    bias = measure_value_bias(DQV("MlpPolicy", env, gamma=0.09, seed=0), env, 600)
    assert bias.n_states == 1200 and bias.mean_return == pytest.approx((0.09**2 + 0.09) / 4, rel=0.15)


def test_a_callback_measures_each_run_that_it_is_given_also_one_that_stops_early():
    callback, env = ValueBiasCallback(envs.Treadmill(terminate_at=2), eval_freq=40), envs.Treadmill(terminate_at=2)
    for seed in (0, 1):
        model = DQV("MlpPolicy", env, seed=seed).learn(50, callback)
        assert list(callback.history) == [40, 50]
        assert callback.history[50].mean_max_q == pytest.approx(model.q_values(env.reset()[0]).max(), abs=1e-6)
    model.learn(10, callback, reset_num_timesteps=False)
    assert list(callback.history) == [40, 50, 60]
    model.learn(100, [callback, ConvertCallback(stop_at(30))])
    assert list(callback.history) == [30]


def test_returns_are_in_the_units_of_training():
    training, evaluation = (VecNormalize(make_vec_env(lambda: envs.Treadmill(terminate_at=1))) for _ in range(2))
    training.ret_rms.var = np.float64(4)
    assert measure_value_bias(DQV("MlpPolicy", training), evaluation, 1).mean_return == pytest.approx(0.5)


@pytest.mark.parametrize("cls", [DQN, QRDQN, DQV])
def test_the_callback_logs_any_value_based_agent(cls, tmp_path):
    callback = ValueBiasCallback(envs.Treadmill(terminate_at=2), eval_freq=40, log_path=tmp_path / "bias.csv")
    model = cls("MlpPolicy", envs.Treadmill(terminate_at=2), gamma=0.5, buffer_size=200).learn(120, callback)
    log, obs = pd.read_csv(tmp_path / "bias.csv"), model.policy.obs_to_tensor(np.zeros(1, np.float32))[0]
    q = model.quantile_net(obs).mean(dim=1) if cls is QRDQN else model.q_net(obs)
    assert log["step"].tolist() == [40, 80, 120] and log["mean_return"].tolist() == [1.25] * 3
    assert log["mean_max_q"].iloc[-1] == pytest.approx(q.max().item()) and log["mean_v"].notna().all() == (cls is DQV)
