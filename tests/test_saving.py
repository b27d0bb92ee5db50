import io
import json
import pickle
import sys
import threading
import zipfile

import envs
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_weights, run
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqv import DQV, DQVMax, FileFormatError
from sb3_dqv.replay import buffer as buffer_module


@pytest.fixture
def model(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), seed=0).learn(120)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    return model


def assert_intact(model, folder):
    loaded = DQV.load(folder / "model")
    loaded.load_replay_buffer(folder / "buffer")
    assert_same_weights(loaded, model)
    assert loaded.replay_buffer.size() == 120


def test_an_unpicklable_attribute_leaves_the_earlier_files(model, tmp_path):
    model.lock = model.replay_buffer.lock = threading.Lock()
    for save, name in ((model.save, "model"), (model.save_replay_buffer, "buffer")):
        with pytest.raises(TypeError):
            save(tmp_path / name)
    assert_intact(model, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["buffer.pkl", "model.zip"]


FAILING_SAVES = """
import os, resource, signal, envs
from sb3_dqv import DQV
model = DQV("MlpPolicy", envs.Walk()).learn(200)
for save, name in ((model.save, "model"), (model.save_replay_buffer, "buffer")):
    for handler in (signal.SIG_IGN, signal.SIG_DFL):  # the write fails as on a full disk, or the kernel kills the writer
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, handler)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            try:
                save(name)
            except Exception:
                os._exit(7)
            os._exit(0)
        print("status", os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_full_disk_or_a_kill_leaves_the_earlier_files(model, tmp_path):
    output = run([sys.executable, "-c", FAILING_SAVES], tmp_path)
    assert [line.split()[1] for line in output.splitlines() if line.startswith("status")] == ["7", "-25"] * 2
    assert_intact(model, tmp_path)


def test_streams_and_included_buffers(model):
    stream = io.BytesIO()
    model.save(stream, include=["replay_buffer"])
    assert DQV.load(stream).replay_buffer.size() == 120


def test_a_loaded_model_makes_no_buffer_until_it_needs_one(model, tmp_path):
    loaded = DQV.load(tmp_path / "model", buffer_size=1e13)
    assert loaded.predict(np.zeros(2, np.float32))[0] in range(3)
    loaded.set_env(envs.Walk())
    with pytest.raises(MemoryError, match="GB of memory is available"):
        loaded.learn(1)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_truncated_files(model, tmp_path, share):
    for load, name in ((DQV.load, "model.zip"), (model.load_replay_buffer, "buffer.pkl")):
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content[: int(len(content) * share)])
        with pytest.raises(FileFormatError, match="truncated"):
            load(tmp_path / name)
    assert model.replay_buffer.size() == 120


def test_newer_files(model, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "model.zip") as old, zipfile.ZipFile(tmp_path / "new.zip", "w") as new:
        new.writestr("data", json.dumps({**json.loads(old.read("data")), "format_version": 9}))
    with monkeypatch.context() as patch:
        patch.setattr(buffer_module, "BUFFER_FORMAT", 9)
        (tmp_path / "new.pkl").write_bytes(pickle.dumps(model.replay_buffer))
    for load, name in ((DQV.load, "new.zip"), (model.load_replay_buffer, "new.pkl")):
        with pytest.raises(FileFormatError, match="format version 9, newer"):
            load(tmp_path / name)


def test_another_algorithms_model(model, tmp_path):
    with pytest.raises(FileFormatError, match="holds a DQV model, not a DQVMax"):
        DQVMax.load(tmp_path / "model")
    DQN("MlpPolicy", envs.Walk(), buffer_size=1).save(tmp_path / "dqn")
    with pytest.raises(FileFormatError, match=r"another algorithm.*dqn"):
        DQV.load(tmp_path / "dqn")


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: "CartPole-v1", "observation space"),
        (lambda: envs.Walk(action_space=spaces.Discrete(4)), "action space"),
        (lambda: make_vec_env(envs.Walk, 2), "number of environments"),
    ],
)
def test_a_buffer_that_does_not_fit(model, tmp_path, make_env, message):
    with pytest.raises(ValueError, match=f"does not fit the environment: its {message}"):
        DQV("MlpPolicy", make_env()).load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize("kwargs", [{"eps": np.float32(1e-5)}, {"weight_decay": np.logspace(-4, -2, 3)[0]}])
def test_numpy_numbers_among_the_optimisers_arguments_load(kwargs, tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), np.float64(1e-3), policy_kwargs={"optimizer_kwargs": kwargs}).learn(120)
    model.save(tmp_path / "model")
    assert DQV.load(tmp_path / "model", envs.Walk()).learn(20, reset_num_timesteps=False)._n_updates > 5
    other = DQV("MlpPolicy", envs.Walk())
    other.set_parameters(tmp_path / "model")
    assert_same_weights(model, other)
