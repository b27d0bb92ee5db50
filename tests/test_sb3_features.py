"""What works with SB3's DQN works with ours."""

import inspect
import sys

import envs
import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from helpers import assert_same_weights, run, set_table
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3 import DQN, HerReplayBuffer, dqn
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqv import DQV, DQVMax, FrameReplayBuffer, ValueBiasCallback, VecActionMasks, presets

RGB = spaces.Box(0, 255, (36, 40, 3), np.uint8)


def test_every_argument_of_dqn_is_there_in_its_place(algorithm):
    theirs, ours = (inspect.signature(cls).parameters for cls in (DQN, algorithm))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert (ours["buffer_size"].default, ours["learning_starts"].default) == (1_000_000, 100)


def test_defaults_follow_the_observation_space(algorithm):
    entry = yaml.safe_load(presets.file_of(algorithm.algorithm.lower()).read_text())["atari"]
    images, vectors = algorithm("CnnPolicy", envs.Spaced(RGB)), algorithm("MlpPolicy", envs.Walk())
    for name in ("learning_rate", "target_update_interval"):
        assert getattr(images, name) == entry[name] != getattr(vectors, name)
    assert images.exploration_initial_eps == (0.5 if algorithm.has_v else 1)
    assert images.n_steps == 1 and isinstance(images.replay_buffer, FrameReplayBuffer)


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Box(-1, 1, (2, 3), np.float64)),
        ("MlpPolicy", spaces.Discrete(4, start=-2)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        (dqn.MlpPolicy, spaces.MultiBinary([2, 2])),
        ("CnnPolicy", RGB),
        ("MultiInputPolicy", spaces.Dict(image=RGB, cell=spaces.Discrete(3), vector=spaces.Box(-1, 1, (2,)))),
    ],
)
def test_every_observation_space_trains_saves_and_loads(algorithm, policy, space, tmp_path):
    env = make_vec_env(lambda: envs.Spaced(space), 2)
    model = algorithm(policy, env, learning_starts=10, batch_size=8, n_steps=3, prioritized_replay=True).learn(40)
    assert model._n_updates == 4 and model.replay_buffer.beta == 1
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    model.q_net.save(tmp_path / "q.pt")
    obs, loaded = env.reset(), algorithm.load(tmp_path / "model")
    assert_same_weights(model, loaded)
    assert loaded.q_values(obs).shape == (2, 3) and (not loaded.has_v or loaded.state_values(obs).shape == (2,))
    for player in (loaded, type(model.policy).load(tmp_path / "policy.pt"), type(model.q_net).load(tmp_path / "q.pt")):
        assert player.predict(obs, deterministic=True)[0].tolist() == model.q_values(obs).argmax(axis=1).tolist()
    assert loaded.predict(space.sample())[0].shape == ()


@pytest.mark.parametrize(
    "space", [spaces.Discrete(1), spaces.Discrete(3, start=-5), spaces.Discrete(4, start=2, dtype=np.uint8)]
)
def test_every_discrete_action_space(algorithm, space):
    env = envs.Walk(action_space=space)
    model = algorithm("MlpPolicy", env, seed=0).learn(160)
    assert set(env.actions) == set(range(space.start, space.start + space.n))
    obs = env.reset()[0]
    assert (
        model.predict(obs, deterministic=True)[0] == model.policy.predict(obs)[0] == model.q_values(obs).argmax() + space.start
    )


def test_each_environment_explores_on_its_own_draw():
    model = DQV("MlpPolicy", envs.SmallMDP(), policy_kwargs={"net_arch": []}, seed=0)
    set_table(model.q_net, [[1, 0]] * 3)
    model.exploration_rate = 0.5
    assert model.predict(np.zeros(4000, int))[0].mean() == pytest.approx(0.25, abs=0.03)


def test_as_many_updates_as_dqn():
    for kwargs in ({}, {"train_freq": 8, "gradient_steps": -1}, {"train_freq": (2, "episode"), "gradient_steps": 3}):
        theirs, ours = (cls("MlpPolicy", envs.Walk(), **kwargs).learn(200) for cls in (DQN, DQV))
        assert (ours._n_updates, ours.num_timesteps) == (theirs._n_updates, theirs.num_timesteps)


def test_the_target_follows_its_interval_in_environment_steps():
    model = DQV("MlpPolicy", make_vec_env(envs.Walk, 4), target_update_interval=40, tau=0.25, learning_starts=10**6)
    model.v_net.head[0].bias.data.fill_(1)
    model.v_net_target.head[0].bias.data.fill_(0)
    assert model.learn(116).v_net_target.head[0].bias[0].item() == 1 - 0.75**2


def test_vec_normalize_stores_raw_values_and_samples_normalised_ones():
    env = VecNormalize(make_vec_env(envs.Walk, 2))
    buffer = DQVMax("MlpPolicy", env).learn(140).replay_buffer
    assert buffer.observations[:8, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 0]
    assert buffer.next_observations[6, 0, 0] == pytest.approx(7)
    np.testing.assert_allclose(buffer.take(np.arange(2), env).observations.cpu(), env.normalize_obs(buffer.observations[0]))


def test_her(algorithm, tmp_path):
    env = BitFlippingEnv(3, max_steps=3)
    model = algorithm("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=500).learn(140)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", env)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(40, reset_num_timesteps=False)._n_updates == 20 and model.replay_buffer.size() == 180


def test_sb3s_own_buffers():
    kwargs = {"buffer_size": 200, "optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    assert DQV("MlpPolicy", envs.Walk(), replay_buffer_class=ReplayBuffer, **kwargs).learn(120)._n_updates == 5
    assert DQV("MlpPolicy", envs.Walk(), **kwargs).learn(120)._n_updates == 5
    with pytest.raises(ValueError, match="prioritized_replay needs"):
        DQV("MlpPolicy", envs.Walk(), replay_buffer_class=ReplayBuffer, prioritized_replay=True)


@pytest.mark.parametrize("buffer_class", [None, NStepReplayBuffer])
def test_no_return_spans_two_learn_calls(buffer_class):
    model = DQV("MlpPolicy", envs.Treadmill(), n_steps=3, gamma=0.5, replay_buffer_class=buffer_class).learn(4).learn(4)
    assert model.replay_buffer._get_samples(np.arange(5)).rewards[:, 0].tolist() == [1.75, 1.75, 1.5, 1, 1.75]


def test_tensorboard_progress_bar_and_schedules(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), lambda left: left * 0.01, v_learning_rate="lin_0.1", tensorboard_log=str(tmp_path))
    model.learn(400, lambda names, _: names["self"].num_timesteps <= 300, progress_bar=True)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in (model.policy.optimizer, model.policy.v_optimizer)]
    assert rates == pytest.approx([0.0025, 0.025])
    assert model.replay_buffer.size() == 301  # the step that stopped it is kept
    tags = set(EventAccumulator(str(tmp_path / "DQV_1")).Reload().Tags()["scalars"])
    assert {f"train/{name}" for name in ("loss", "q_loss", "v_loss", "mean_q", "mean_v", "learning_rate")} < tags


def test_evaluating_does_not_change_the_training(algorithm, tmp_path):
    callbacks = [
        EvalCallback(make_vec_env("CartPole-v1"), eval_freq=50, deterministic=False, best_model_save_path=tmp_path, verbose=0),
        ValueBiasCallback(gym.make("CartPole-v1"), eval_freq=70, n_episodes=1),
        lambda *_: algorithm.load(tmp_path / "best_model") if (tmp_path / "best_model.zip").exists() else True,
    ]
    kwargs = {"seed": 0, "replay_buffer_class": ReplayBuffer, "buffer_size": 999}  # which draws from NumPy's global stream
    plain = algorithm("MlpPolicy", "CartPole-v1", **kwargs).learn(150)
    for callback in callbacks:
        assert_same_weights(plain, algorithm("MlpPolicy", "CartPole-v1", **kwargs).learn(150, callback))


def test_masks_in_predict_and_in_evaluation_loops(algorithm):
    model = algorithm("MlpPolicy", gym.make("MaskedMDP-v0"), policy_kwargs={"net_arch": []}, exploration_final_eps=0.5)
    set_table(model.q_net, [[0, 1], [1, 0], [0, 50]])
    model.learn(300)
    assert model.predict(2, deterministic=True, action_masks=np.ones(2))[0] == 1
    assert model.predict(np.full(200, 2), action_masks=np.array([True, False]))[0].sum() == 0
    assert model.predict(np.array([2, 2]), deterministic=True, action_masks=np.eye(2))[0].tolist() == [0, 1]
    evaluate_with_masks(model, make_vec_env("MaskedMDP-v0", 2), 30)
    evaluate_policy(model, VecActionMasks(make_vec_env("MaskedMDP-v0", 2)), 30, deterministic=False)
    with pytest.raises(ValueError, match="no legal action"):
        model.predict(0, action_masks=np.zeros(2))
    with pytest.raises(ValueError, match="must have shape"):
        model.predict(0, action_masks=np.ones(3))


def test_a_state_without_legal_actions_is_an_error():
    env = envs.Walk()
    env.action_masks = lambda: np.full(3, env.t != 3)
    with pytest.raises(ValueError, match="Environment 0 has no legal action"):
        DQV("MlpPolicy", env).learn(10)
    env.action_masks = lambda: np.full(3, env.t != 7)  # the terminal state needs none
    assert DQV("MlpPolicy", env).learn(120)._n_updates == 5


def test_importing_the_package_loads_no_zoo_and_no_plotting(tmp_path):
    heavy = "{'rl_zoo3', 'optuna', 'matplotlib', 'seaborn'}"
    assert run([sys.executable, "-c", f"import sys, sb3_dqv; print({heavy} & set(sys.modules))"], tmp_path).strip() == "set()"
