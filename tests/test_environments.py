"""What people bring: masks in either form, boards, Gymnasium's vectors, and environments that reuse their arrays."""

import sys

import cv2
import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import set_table
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from sb3_dqv import DQV, AtariWrapper, DeepQ, DQVMax, FlattenMultiDiscrete, ValueBiasCallback, VecActionMasks, make_atari_env
from sb3_dqv.envs.stepping import step_owning
from sb3_dqv.study.running import worker
from sb3_dqv.study.running.runner import describe
from sb3_dqv.study.spec import read_study

TABLE = {"policy_kwargs": {"net_arch": []}, "seed": 0}


def in_workers(make_env, n_envs=2):
    return make_vec_env(make_env, n_envs, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})


class InfoMDP(envs.SmallMDP):
    """Gives its masks as Gymnasium's Taxi does, always in the same array."""

    def __init__(self):
        self.mask = np.zeros(2, np.int8)

    def _info(self):
        self.mask[:] = envs.LEGAL[self.state]
        return {"action_mask": self.mask}

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self._info()

    def step(self, action):
        assert envs.LEGAL[self.state, action], "a masked action was played"
        return *super().step(action)[:4], self._info()


def limited(cls, n_steps):
    return lambda: gym.wrappers.TimeLimit(cls(), n_steps)


def tempted(env, **kwargs):
    model = DQVMax("MlpPolicy", env, learning_rate=0, **TABLE, **kwargs)
    set_table(model.q_net, np.where(envs.LEGAL, 0, 50))
    return model


@pytest.mark.parametrize("cls", [envs.MaskedMDP, InfoMDP])
def test_sb3s_evaluations_obey_the_masks(cls, tmp_path):
    make_env = limited(cls, 4)
    callbacks = [
        EvalCallback(make_vec_env(make_env, 2), n_eval_episodes=20, eval_freq=60, verbose=0),
        ValueBiasCallback(make_env(), 60),
    ]
    tempted(make_env()).learn(130, callbacks).save(tmp_path / "model")
    model = DQVMax.load(tmp_path / "model")
    for env in (make_vec_env(make_env, 3), VecNormalize(make_vec_env(make_env), norm_obs=False), make_env()):
        evaluate_policy(model, env, 30, deterministic=False, warn=False)
    env = VecActionMasks(make_vec_env(make_env, 3))
    obs = env.reset()
    for _ in range(30):
        obs = env.step(model.predict(obs)[0])[0]
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(2)


VECTORS = {
    "dummy": lambda make_env: make_vec_env(make_env, 2),
    "workers": in_workers,
    **{mode.name: lambda make_env, mode=mode: SyncVectorEnv([make_env] * 2, autoreset_mode=mode) for mode in AutoresetMode},
    "async": lambda make_env: AsyncVectorEnv([make_env] * 2, context="fork"),
}


def transitions(model):
    buffer = model.replay_buffer
    return buffer.take(np.flatnonzero(buffer.usable[: buffer.size()]))


@pytest.mark.parametrize("kind", VECTORS)
@pytest.mark.parametrize("cls", [envs.MaskedMDP, InfoMDP])
def test_episodes_of_one_step_are_learnt_from_with_their_last_mask(cls, kind):
    model = tempted(VECTORS[kind](limited(cls, 1))).learn(160)
    stored = transitions(model)
    running = stored.dones[:, 0] == 0
    assert model._n_updates > 0 and len(running) == (80 if kind in ("NEXT_STEP", "async") else 160)
    assert stored.next_masks[running].tolist() == envs.LEGAL[stored.next_observations[running, 0]].tolist()
    model.env.close()


def test_a_vector_that_hides_the_last_mask_still_trains():
    class Opaque(VecMonitor):
        unwrapped = property(lambda self: self)

    model = tempted(Opaque(DummyVecEnv([limited(envs.MaskedMDP, 1)]))).learn(160)
    stored = transitions(model)
    running = stored.dones[:, 0] == 0
    assert stored.next_masks[running].tolist() == envs.LEGAL[stored.observations[running, 0]].tolist()
    assert model._n_updates > 0 and model.replay_buffer.n_usable == 160


def test_taxi():
    env, illegal = gym.make("Taxi-v4"), []
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: illegal.append(not env.unwrapped.action_mask(env.unwrapped.s)[action]) or step(action)
    model = DQV("MlpPolicy", env, batch_size=8).learn(250).learn(50, reset_num_timesteps=False)
    evaluate_policy(model, model.get_env(), 1)
    assert len(illegal) > 300 and not any(illegal)


def test_masks_in_info_are_joined_for_several_entries():
    inner = envs.Spaced(spaces.Discrete(2), spaces.MultiDiscrete([2, 3]))
    inner.reset = lambda **_: (0, {"action_mask": (np.int8([0, 1]), np.int8([1, 0, 1]))})
    assert np.flatnonzero(FlattenMultiDiscrete(inner).reset()[1]["action_mask"]).tolist() == [3, 5]


class Counter(gym.Env):
    """Counts to three in one array, which it returns again and again. Then its time is up."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, self.count[0] == 3, {}


class OneArray(DummyVecEnv):
    def _obs_from_buf(self):
        return self.buf_obs[None]


@pytest.mark.parametrize("kind", [*VECTORS, "plain", "one array"])
def test_transitions_and_episodes_are_right_though_the_array_is_reused(kind):
    others = {"plain": lambda cls: cls(), "one array": lambda cls: VecMonitor(OneArray([cls]))}
    model = DQV("MlpPolicy", {**VECTORS, **others}[kind](Counter), n_steps=1).learn(48)
    stored = transitions(model)
    assert set(zip(stored.observations[:, 0].tolist(), stored.next_observations[:, 0].tolist(), strict=True)) == {
        (0, 1),
        (1, 2),
        (2, 3),
    }
    assert stored.rewards.eq(1).all() and not stored.dones.any()
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 3)}
    assert isinstance(model.env, VecEnv)
    model.env.close()


def test_a_natively_vectorised_environment():
    model = DQV("MlpPolicy", gym.make_vec("CartPole-v1", 4), n_steps=3, gamma=1, seed=0).learn(600)
    stored, lengths = transitions(model), [episode["l"] for episode in model.ep_info_buffer]
    assert 600 - len(lengths) <= len(stored.rewards) < 600 and set(stored.rewards[:, 0].tolist()) == {1, 2, 3}
    assert stored.observations[:, 2].abs().max() <= 0.21  # no transition starts from a fallen pole
    with pytest.raises(ValueError, match="SAME_STEP"):
        DQV("MlpPolicy", gym.make_vec("CartPole-v1", 4), replay_buffer_class=ReplayBuffer, buffer_size=99).learn(8)


@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        *(((7, 7, 3), dtype, 3) for dtype in (np.uint8, bool, np.float32)),
        *(
            ((3, 7, 7), np.uint8, 3),
            ((5, 5, 8), bool, 8),
            ((12, 8, 8), np.int8, 12),
            ((6, 7, 2), bool, 2),
            ((3, 3), np.int64, 1),
        ),
        ((40, 40, 2), np.uint8, 2),
    ],
)
def test_boards_reach_their_network_as_planes_of_0_and_1(shape, dtype, channels, tmp_path):
    space, seen = spaces.Box(0, 1, shape, dtype), []
    DQVMax("CnnPolicy", envs.Spaced(space), learning_starts=8, batch_size=4).learn(20).save(tmp_path / "model")
    model, board = DQVMax.load(tmp_path / "model"), space.sample()
    convolution = next(layer for layer in model.q_net.modules() if isinstance(layer, th.nn.Conv2d))
    convolution.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu()))
    assert model.predict(board, deterministic=True)[0].shape == () and convolution.in_channels == channels
    planes = board[None] if len(shape) == 2 else board if shape[0] == channels else board.transpose(2, 0, 1)
    np.testing.assert_array_equal(seen[0][0], planes)


def test_small_pictures_get_the_boards_network():
    assert DQV("CnnPolicy", envs.Spaced(spaces.Box(0, 255, (9, 9, 3), np.uint8))).learn(120)._n_updates == 5


def test_minatar_in_python_the_zoo_and_a_study(script, tmp_path, capsys):
    game = "MinAtar/Breakout-v1"
    assert DQVMax("CnnPolicy", game).learn(120).action_space.n == 3
    script("train", f"--algo dqvmax --env {game} -n 120 --eval-freq 100 -params learning_starts:100")
    script("enjoy", f"--algo dqvmax --env {game} -f logs -n 100 --no-render")
    assert "Mean reward" in capsys.readouterr().out
    (tmp_path / "study.yml").write_text(
        "algos: [dqn, deepq]\nenvs: [minatar/breakout-v1]\nn_timesteps: 120\nhyperparams: {learning_starts: 100}\n"
        "evaluation: {every: 100, episodes: 1, final_episodes: 1}"
    )
    shapes = []
    for cell, cls in zip(read_study(tmp_path / "study.yml").runs, (DQN, DeepQ), strict=True):
        worker.execute(cell, tmp_path, [], 1, "cpu", ())
        assert cell.status(tmp_path) == "finished", cell.error(tmp_path)
        shapes.append([weight.shape for weight in cls.load(cell.folder(tmp_path) / f"{cell.env_name}.zip").q_net.parameters()])
    assert shapes[0] == shapes[1] and shapes[0][0] == (16, 4, 3, 3)


def test_sb3s_dqn_gets_the_network_of_the_minatar_entry_and_no_arm_what_it_lacks(tmp_path):
    (tmp_path / "study.yml").write_text(
        "algos: [dqvmax, dqn]\nenvs: [MinAtar/Breakout-v1]\nn_timesteps: 160\nhyperparams: {learning_starts: 100}\n"
        "evaluation: {every: 1e6, final_episodes: 1, value_bias: false}"
    )
    study, models = read_study(tmp_path / "study.yml"), []
    for cell, cls in zip(study.runs, (DQVMax, DQN), strict=True):
        worker.execute(cell, tmp_path, [], 1, "cpu", ())
        models.append(cls.load(cell.folder(tmp_path) / f"{cell.env_name}.zip"))
    ours, theirs = ([weight.shape for weight in model.q_net.parameters()] for model in models)
    assert ours == theirs and ours[2] == (32, 32, 3, 3) and models[0].advantage_learning == 0
    assert "advantage_learning: 0.9" in describe(study)


def test_a_video_of_minatar_shows_the_board(tmp_path):
    env = VecVideoRecorder(make_vec_env("MinAtar/Breakout-v1"), str(tmp_path), lambda step: step == 0, video_length=3)
    (board,) = env.reset()
    env.step(np.array([0]))
    env.close()
    video = cv2.VideoCapture(str(*tmp_path.glob("*.mp4")))
    frame = video.read()[1]
    assert frame.shape == (320, 320, 3) and video.get(cv2.CAP_PROP_FPS) == 20
    np.testing.assert_array_equal(frame[16::32, 16::32].max(axis=2) > 20, board.any(axis=2))


def test_without_minatar_the_message_says_what_to_install(monkeypatch):
    for name in ("minatar", "minatar.gym"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(gym.error.DependencyNotInstalled, match="pip install minatar"):
        DQV("CnnPolicy", "MinAtar/Freeway-v1")


def test_a_file_that_hides_minatar_is_not_taken_for_a_missing_package(tmp_path, monkeypatch):
    (tmp_path / "minatar.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("minatar", "minatar.gym"):
        monkeypatch.setitem(sys.modules, name, None)  # so that they are put back
        del sys.modules[name]
    with pytest.raises(ImportError, match="'minatar' is not a package"):
        DQV("CnnPolicy", "MinAtar/Freeway-v1")


def test_frames_are_not_stacked_twice():
    stacked_by_gymnasium = gym.wrappers.FrameStackObservation(AtariWrapper(gym.make("PongNoFrameskip-v4")), 4)
    for env in (VecFrameStack(make_atari_env("Pong"), 4), stacked_by_gymnasium):
        with pytest.raises(ValueError, match="stacked twice"):
            DQV("CnnPolicy", env)


@pytest.mark.parametrize(
    "wrap", [lambda make_env: make_env(), make_vec_env, lambda make_env: VecMonitor(DummyVecEnv([make_env]))]
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_atari_logs_whole_games_in_raw_points_wherever_the_monitor_is(wrap):
    def first_game(env):
        model = DQV("CnnPolicy", env, learning_starts=10**6, seed=0, policy_kwargs={"architecture": "tiny"})
        model.learn(2000, lambda *_: not model.ep_info_buffer)
        return model.ep_info_buffer[0]["r"], model.ep_info_buffer[0]["l"]

    expected = first_game(make_atari_env("MsPacman"))
    assert first_game(wrap(lambda: AtariWrapper(gym.make("MsPacmanNoFrameskip-v4")))) == expected and expected[0] >= 100


def test_what_vec_normalize_has_normalised_is_not_rescaled(tmp_path):
    space = spaces.Dict(slow=spaces.Box(-0.07, 0.07, (1,)), other=spaces.Box(0, 4, (1,)))
    for env, obs, expected in (
        (VecNormalize(make_vec_env(lambda: envs.Spaced(space["slow"]))), np.float32([2]), [2]),
        (VecNormalize(make_vec_env(lambda: envs.Spaced(space["other"])), norm_obs=False), np.float32([3]), [0.5]),
        (
            VecNormalize(make_vec_env(lambda: envs.Spaced(space)), norm_obs_keys=["slow"]),
            {"slow": np.float32([2]), "other": np.float32([3])},
            [0.5, 2],
        ),
    ):
        policy = "MultiInputPolicy" if isinstance(obs, dict) else "MlpPolicy"
        DQV(policy, env, policy_kwargs={"rescale_inputs": True}).save(tmp_path / "model")
        network = DQV.load(tmp_path / "model").q_net
        features = network.extract_features(network.obs_to_tensor(obs)[0], network.features_extractor)
        assert sorted(features[0].tolist()) == expected


def test_our_step_of_a_dummy_vec_env_is_sb3s():
    ours, theirs = (make_vec_env(limited(InfoMDP, 3), 3, seed=0) for _ in range(2))
    np.testing.assert_equal(ours.reset(), theirs.reset())
    steps = [(step_owning(ours, np.zeros(3, int)), theirs.step(np.zeros(3, int))) for _ in range(8)]
    for info in (info for pair in steps for step in pair for info in step[3] if "episode" in info):
        del info["episode"]["t"]
        info.pop("action_mask")  # which SB3 copies only after the reset has written into it
    np.testing.assert_equal(*zip(*steps, strict=True))
    np.testing.assert_equal(ours.reset_infos, theirs.reset_infos)
