"""Going on with a run, in Python."""

import envs
import numpy as np
import pytest
import torch as th
from helpers import Noisy, assert_same_weights, record, stop_at, through_files
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import DQV

COMMON = {"learning_starts": 20, "target_update_interval": 22, "batch_size": 8, "buffer_size": 90, "seed": 1}


@pytest.mark.parametrize(
    ("n_envs", "image", "kwargs"),
    [
        (1, False, {"learning_rate": "lin_1e-2", "exploration_fraction": 0.8}),
        (2, True, {"n_steps": 3, "prioritized_replay": True, "policy_kwargs": {"architecture": "tiny"}}),
        (1, False, {"policy_kwargs": {"features_extractor_class": Noisy}, "replay_buffer_class": ReplayBuffer}),
        (1, False, {"train_freq": (2, "episode"), "gradient_steps": -1}),
    ],
)
@pytest.mark.parametrize("n_episodes", [2, 7, 8])  # in warm-up, between two updates, and just before one
def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(algorithm, n_envs, image, kwargs, n_episodes, tmp_path):
    def new_env():
        return make_vec_env(envs.Walk, n_envs, env_kwargs={"image": image})

    policy = "CnnPolicy" if image else "MlpPolicy"
    unbroken = algorithm(policy, new_env(), **COMMON, **kwargs).learn(168)
    stopped = algorithm(policy, new_env(), **COMMON, **kwargs).learn(168, stop_at(7 * n_episodes * n_envs))
    resumed = through_files(stopped, tmp_path, new_env())
    resumed.learn(resumed.remaining_timesteps, reset_num_timesteps=False)
    assert_same_weights(unbroken, resumed)
    assert resumed.moment[1:] == unbroken.moment[1:]


def test_resuming_with_vec_normalize_is_exact(tmp_path):
    unbroken = DQV("MlpPolicy", VecNormalize(make_vec_env(envs.Walk)), exploration_steps=99, **COMMON).learn(150)
    stopped = DQV("MlpPolicy", VecNormalize(make_vec_env(envs.Walk)), exploration_steps=99, **COMMON).learn(63)
    stopped.get_vec_normalize_env().save(tmp_path / "statistics")
    env = VecNormalize.load(tmp_path / "statistics", make_vec_env(envs.Walk))
    assert_same_weights(unbroken, through_files(stopped, tmp_path, env).learn(87, reset_num_timesteps=False))


def test_ten_short_calls_are_one_long_one():
    long, short = [], []
    whole, pieces = (DQV("MlpPolicy", envs.Walk(), exploration_steps=100, **COMMON) for _ in range(2))
    whole.learn(130, record(long, lambda model: model.exploration_rate))
    for _ in range(10):
        pieces.learn(13, record(short, lambda model: model.exploration_rate), reset_num_timesteps=False)
    assert short == long == pytest.approx([0.5 - 0.45 * min(step / 100, 1) for step in range(130)])
    assert_same_weights(whole, pieces)


def test_an_extended_run_keeps_epsilon_down_and_its_rate_continuous(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), "lin_1e-2", exploration_fraction=0.8, **COMMON).learn(100, stop_at(60))
    seen = []
    read = record(seen, lambda model: (model.exploration_rate, model.lr_schedule(model._current_progress_remaining)))
    assert through_files(model, tmp_path, envs.Walk()).learn(400, read, reset_num_timesteps=False).num_timesteps == 460
    epsilons, rates = zip(*seen, strict=True)
    assert epsilons == pytest.approx([0.5 - 0.45 * min(step / 80, 1) for step in range(60, 460)])
    assert rates == pytest.approx([0.004 * (1 - step / 400) for step in range(400)])


def test_a_rate_that_has_reached_zero_stops_until_it_is_replaced(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), "lin_1e-2", **COMMON).learn(40)
    with pytest.raises(ValueError, match="has reached zero"):
        through_files(model, tmp_path, envs.Walk()).learn(40, reset_num_timesteps=False)
    renewed = through_files(model, tmp_path, envs.Walk(), learning_rate="lin_1e-3")
    renewed.learn(40, stop_at(61), reset_num_timesteps=False)
    assert renewed.policy.optimizer.param_groups[0]["lr"] == pytest.approx(5e-4)


def test_a_missing_buffer_is_refilled_by_the_loaded_policy(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), exploration_final_eps=0, **COMMON).learn(100)
    loaded = through_files(model, tmp_path, envs.Walk(), with_buffer=False)
    loaded.learn(100, stop_at(120), reset_num_timesteps=False)
    th.testing.assert_close(model.q_net.state_dict(), loaded.q_net.state_dict())
    buffer = loaded.replay_buffer
    assert buffer.actions[:20, 0, 0].tolist() == model.q_values(buffer.observations[:20, 0]).argmax(axis=1).tolist()
    assert loaded.learn(8, reset_num_timesteps=False)._n_updates == model._n_updates + 2


def test_no_return_spans_the_break(tmp_path):
    model = DQV("MlpPolicy", envs.Treadmill(), n_steps=3, gamma=0.5).learn(4)
    resumed = through_files(model, tmp_path, envs.Treadmill()).learn(4, reset_num_timesteps=False)
    assert resumed.replay_buffer.take(np.arange(5)).rewards[:, 0].tolist() == [1.75, 1.75, 1.5, 1, 1.75]
