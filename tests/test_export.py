"""The ONNX file under onnxruntime, against ``predict`` on what the environment itself gives."""

import contextlib
import json
import sys

import envs
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import ROOT, Noisy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.vec_transpose import VecTransposeImage

from sb3_dqv import DDQN, DQV, DQVMax, cli, make_atari_env
from sb3_dqv.envs import interface
from sb3_dqv.policies import MlpPolicy

PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(picture=PICTURE, far=spaces.Box(1e6, 1e6 + 8, (2,)), level=spaces.Discrete(3, start=5))


class Masked(envs.Spaced):
    def action_masks(self):
        return np.array([True, True, False, True, True])


def session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


@pytest.mark.parametrize(
    ("cls", "policy", "space", "env_class", "normalize", "policy_kwargs"),
    [
        (DQV, "MlpPolicy", spaces.Box(-3, 9, (4,)), envs.Spaced, None, {"rescale_inputs": True, "advantage_head": True}),
        (DQV, "MlpPolicy", spaces.Box(-3, 9, (4,), np.float64), Masked, {"clip_obs": 1}, {}),
        (DDQN, "MlpPolicy", spaces.Discrete(9, start=-4), Masked, None, {}),
        (DDQN, "MlpPolicy", spaces.MultiDiscrete([3, 4], start=[1, 2]), envs.Spaced, {"norm_obs": False}, {}),
        (DQVMax, "CnnPolicy", PICTURE, envs.Spaced, None, {"architecture": "pooled"}),
        (DQVMax, "CnnPolicy", spaces.Box(0, 1, (6, 6, 2), bool), Masked, None, {}),
        (DQVMax, "MultiInputPolicy", MIXED, Masked, {"norm_obs_keys": ["far"]}, {}),
    ],
    ids=["vector", "normalised", "discrete", "multi", "picture", "board", "dict"],
)
def test_the_file_acts_as_the_model_does(cls, policy, space, env_class, normalize, policy_kwargs, tmp_path):
    env = make_vec_env(lambda: env_class(space, spaces.Discrete(5, start=-2)), seed=0)
    env = env if normalize is None else VecNormalize(VecTransposeImage(env) if space is MIXED else env, **normalize)
    model = cls(policy, env, learning_starts=20, batch_size=8, seed=0, policy_kwargs=policy_kwargs).learn(40)
    model.save(tmp_path / "model")
    cls.load(tmp_path / "model").export(tmp_path / "agent")
    agent, normalizer = session(tmp_path / "agent.onnx"), unwrap_vec_normalize(model.env)
    batches = [gym.vector.utils.batch_space(space, n) for n in (1, 50)]
    for n, batch in zip((1, 50), batches, strict=True):
        batch.seed(0)
        raw = batch.sample()
        feed = {f"observation_{key}": entry for key, entry in raw.items()} if isinstance(raw, dict) else {"observation": raw}
        masks = np.random.default_rng(0).permuted(np.tile([True, True, False, False, False], (n, 1)), axis=1)
        masks = masks if env_class is Masked else None
        actions, q_values = agent.run(["action", "q_values"], feed if masks is None else {**feed, "action_mask": masks})
        obs = normalizer.normalize_obs(raw) if normalizer else raw
        assert actions.tolist() == model.predict(obs, deterministic=True, action_masks=masks)[0].tolist()
        expected = normalizer.unnormalize_reward(model.q_values(obs)) if normalizer else model.q_values(obs)
        np.testing.assert_allclose(q_values, expected, rtol=1e-4, atol=1e-4)
    assert json.loads(agent.get_modelmeta().custom_metadata_map["outside"]) == []
    content = (tmp_path / "agent.onnx").read_bytes()
    assert str(ROOT).encode() not in content and sys.prefix.encode() not in content


def test_what_stays_outside_is_named():
    (atari,) = interface.describe(make_atari_env("Pong"))["outside"]
    assert atari.startswith("AtariWrapper: ") and "stacked" in atari
    with contextlib.closing(make_atari_env("Pong", vec_env_cls=SubprocVecEnv)) as workers:
        assert interface.describe(workers)["outside"][-1] == atari
    env = make_vec_env(lambda: gym.wrappers.ClipReward(envs.Spaced(PICTURE), 0, 1))
    described = interface.describe(VecTransposeImage(VecFrameStack(env, 2)))
    assert described["channels_last"] == [None]
    assert [step[:27] for step in described["outside"]] == ["ClipReward", "VecFrameStack: the latest 2"]


def test_the_command_exports_a_zoo_run_and_a_released_one(script, tmp_path, capsys):
    script("train", "--algo dqv --env Pendulum-v1 -n 8 --eval-freq -1")
    assert cli.main(["export", "logs/dqv/Pendulum-v1_1", "new.onnx"]) == 0
    assert "Not in the file: DiscretizeBox" in capsys.readouterr().out
    assert "DiscretizeBox" in session("new.onnx").get_modelmeta().custom_metadata_map["outside"]

    folder = ROOT / "tests/fixtures/format-2/zoo/dqvmax/Walk-v0_1"
    assert cli.main(["export", str(folder), "old.onnx"]) == 0
    env = VecNormalize.load(folder / "Walk-v0/vecnormalize.pkl", make_vec_env(envs.Walk))
    obs = np.array([[1, 1], [5, -3]], np.float32)
    expected = env.unnormalize_reward(DQVMax.load(folder / "Walk-v0.zip").q_values(env.normalize_obs(obs)))
    np.testing.assert_allclose(session("old.onnx").run(["q_values"], {"observation": obs})[0], expected, atol=1e-5)

    for arguments, message in (
        ((ROOT / "tests/fixtures/format-2/dqn.zip", "a.onnx"), "holds a DQN"),
        ((folder, "a.zip"), ".onnx"),
    ):
        assert cli.main(["export", *map(str, arguments)]) == 2 and message in capsys.readouterr().err


def test_no_file_is_written_that_would_act_otherwise(tmp_path):
    class Contrary(MlpPolicy):
        def _predict(self, observation, deterministic=True):
            return self.q_net(observation).argmin(dim=1)

    with pytest.raises(ValueError, match="code of its own"):
        DQV(Contrary, envs.Walk()).export(tmp_path / "agent.onnx")
    with pytest.raises(ValueError, match="fixes the batch size"):
        DQV("MlpPolicy", envs.Walk(), policy_kwargs={"features_extractor_class": Noisy}).export(tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["onnx", "onnxscript"])
def test_without_the_extra_the_message_says_what_to_install(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=r"pip install 'sb3-dqv\[onnx\]'"):
        DQV("MlpPolicy", "CartPole-v1").export(tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())
