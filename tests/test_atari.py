import json

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dqv import DQV, AtariWrapper, NoopResult, cli, evaluate_noop, make_atari_env
from sb3_dqv.evaluation import reference


@pytest.mark.parametrize(
    ("name", "sticky"),
    [
        *(("Pong", 0), ("pong", 0), ("PongNoFrameskip-v4", 0), ("Pong-v4", 0), ("ms_pacman", 0), ("Tetris", 0)),
        *(("ALE/Pong-v5", 0.25), ("ale/pong-v5", 0.25), ("Pong-v0", 0.25), ("PongNoFrameskip-v0", 0.25)),
    ],
)
def test_every_spelling_gives_four_frames_per_action(name, sticky):
    env = make_atari_env(name, seed=0)
    assert env.reset().shape == (1, 4, 84, 84)
    ale = env.envs[0].unwrapped.ale
    start = ale.getEpisodeFrameNumber()
    for _ in range(5):
        env.step(np.array([0]))
    assert 1 <= start <= 30 and ale.getEpisodeFrameNumber() == start + 20
    assert ale.getFloat("repeat_action_probability") == sticky


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_a_game_that_minatar_also_has_is_ataris_by_its_bare_name(game):
    assert DQV("CnnPolicy", game, buffer_size=10).observation_space.shape == (4, 84, 84)
    assert DQV("CnnPolicy", f"MinAtar/{game}-v1", buffer_size=10).observation_space.shape[:2] == (10, 10)


@pytest.mark.parametrize(("name", "nearest"), [("ALE/Pong", "ALE/Pong-v5"), ("PongNoFrameskip", "PongNoFrameskip-v4")])
def test_an_id_without_its_version_never_trains_on_raw_frames(name, nearest):
    with pytest.raises(ValueError, match=f"nearest match is '{nearest}'"):
        DQV("CnnPolicy", name)


def test_an_unknown_game_names_the_nearest():
    with pytest.raises(ValueError, match="nearest match is 'Breakout'"):
        make_atari_env("Brekout")


@pytest.mark.parametrize(("kwargs", "size"), [({}, 84), ({"screen_size": 42}, 42)])
def test_frames_are_those_of_the_emulator_played_by_hand(kwargs, size):
    env, raw = (
        AtariWrapper(gym.make("ALE/Boxing-v5"), noop_max=0, **kwargs),
        gym.make("ALE/Boxing-v5", frameskip=1, obs_type="grayscale"),
    )
    env.reset(seed=1)
    raw.reset(seed=1)
    frames = []
    for action in np.random.default_rng(0).integers(18, size=60):
        screens = [raw.step(action)[0] for _ in range(4)]
        frames.append(cv2.resize(np.maximum(screens[2], screens[3]), (size, size), interpolation=cv2.INTER_AREA))
        obs = env.step(action)[0]
    np.testing.assert_array_equal(obs, frames[-4:])


def test_lives_end_episodes_but_the_log_holds_whole_games_in_raw_points():
    env, raw = (make_atari_env("MsPacman", seed=0, wrapper_kwargs={"clip_reward": clip}) for clip in (True, False))
    env.reset(), raw.reset()
    rng, steps, info = np.random.default_rng(0), [], {}
    while "episode" not in info:
        action = rng.integers(9, size=1)
        _, (reward,), (done,), (info,) = env.step(action)
        steps.append((reward, raw.step(action)[1][0], done))
    clipped, points, dones = np.array(steps).T
    assert dones.sum() == 3 and clipped.tolist() == points.clip(-1, 1).tolist()
    assert (info["episode"]["r"], info["episode"]["l"]) == (points.sum(), len(steps)) and points.max() >= 10


def test_fire_is_not_pressed_and_the_frame_limit_is_a_time_limit():
    env = make_atari_env("Breakout", env_kwargs={"max_num_frames_per_episode": 1200})
    env.reset()
    done = False
    while not done:
        _, _, (done,), (info,) = env.step(np.array([0]))
    assert info["lives"] == 5 and info["TimeLimit.truncated"] and info["terminal_observation"][0].any()


def test_an_atari_id_as_env(tmp_path):
    model = DQV("CnnPolicy", "ALE/Pong-v5", policy_kwargs={"architecture": "tiny"})
    model.save(tmp_path / "model")
    assert DQV.load(tmp_path / "model", env="pong").learn(8).env.observation_space.shape == (4, 84, 84)


def test_preprocessing_twice_is_refused():
    with pytest.raises(ValueError, match="already preprocessed"):
        AtariWrapper(AtariWrapper(gym.make("ALE/Pong-v5")))


@pytest.mark.parametrize("size", [0, 211, 41.5, "small"])
def test_a_bad_screen_size_is_refused(size):
    with pytest.raises(ValueError, match="screen_size"):
        make_atari_env("Pong", wrapper_kwargs={"screen_size": size})


@pytest.mark.parametrize("shape", [(4,), (5, 84, 84), (3, 210, 160), (4, 256, 256)])
def test_an_agent_that_takes_no_atari_frames_is_refused(shape):
    agent = Idle()
    agent.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
    with pytest.raises(ValueError, match="not stacks of up to four square Atari frames"):
        evaluate_noop(agent, "Breakout")


class Idle:
    """An agent that never acts."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)

    def predict(self, obs, state, episode_start, deterministic):
        assert deterministic
        return 0, None

    def get_vec_normalize_env(self):
        return None


def test_the_noop_regime_caps_frames_and_adds_epsilon():
    assert evaluate_noop(Idle(), "Breakout", 2, epsilon=0, max_frames=1001).frames == [1001, 1001]
    result = evaluate_noop(Idle(), "Breakout", 2, epsilon=0.5)  # now it serves, and loses all five balls
    assert all(500 < frames < 5000 for frames in result.frames)
    assert all(-3 <= frames - 4 * steps <= 30 for frames, steps in zip(result.frames, result.steps, strict=True))


def test_random_play_is_seeded_and_scored_in_raw_points():
    first, again, other = (evaluate_noop(None, "MsPacman", 2, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and all(score >= 50 and score % 10 == 0 for score in first.scores)


def test_table_i():
    assert NoopResult("ALE/Pong-v5", [9.3, -20.7], [], []).human_normalized == pytest.approx(0.5)
    assert NoopResult("Breakout", [1], [], []).human_normalized is None
    assert len(reference.TABLE_I) == 15 and set(reference.TABLE_I) < set(ale_py.roms.get_all_rom_ids())
    assert "DQV-Max (misprint)" in str(NoopResult("CrazyClimber", [0], [], []))


@pytest.mark.parametrize(("cls", "kwargs"), [(DQN, {"buffer_size": 1}), (PPO, {"n_steps": 64})])
def test_the_command_scores_any_sb3_agent(cls, kwargs, tmp_path, capsys):
    cls("CnnPolicy", VecFrameStack(env_util.make_atari_env("PongNoFrameskip-v4"), 4), **kwargs).save(tmp_path / "agent")
    command = ["evaluate", str(tmp_path / "agent.zip"), "--episodes", "2", "--max-frames", "400"]
    assert cli.main(command) == 2 and "--env" in capsys.readouterr().err
    assert cli.main([*command, "--env", "boxing"]) == 2 and "actions" in capsys.readouterr().err
    assert cli.main([*command, "--env", "pong", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["frames"] == [400, 400] and result["table_i"]["Human"] == 9.3 and -3 <= result["mean"] <= 1
