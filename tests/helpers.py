import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(ROOT / "tests"),
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "MPLBACKEND": "Agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
}
SB3_DQV = [str(Path(sys.executable).with_name("sb3-dqv"))]


def start(command, cwd, **env):
    command = [str(word) for word in command]
    return subprocess.Popen(
        command, cwd=cwd, env=ENVIRONMENT | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, ok=True):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == ok, output
    return output


def run(command, cwd, ok=True, **env):
    return finish(start(command, cwd, **env), ok)


def zoo(script, arguments):
    return [sys.executable, "-m", f"rl_zoo3.{script}", *arguments.split()]


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def assert_same_weights(first, second):
    th.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


def set_table(network, values):
    """Make a network without hidden layers, on a Discrete space, into a table."""
    layer = network.head[0]
    with th.no_grad():
        for name, value in (("level", 0), ("unit", 1), ("fitted", 1)):
            getattr(network.scale, name).fill_(value)
        layer.weight.copy_(th.tensor(values, dtype=th.float32).reshape(layer.in_features, -1).T)
        layer.bias.zero_()


def stop_at(step):
    return lambda names, _: names["self"].num_timesteps < step


def record(values, read):
    """A callback that appends what ``read`` makes of the model at each step."""
    return lambda names, _: values.append(read(names["self"])) or True


def through_files(model, folder, env, with_buffer=True, **kwargs):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    np.random.seed(99)
    th.manual_seed(99)
    loaded = type(model).load(folder / "model", env, **kwargs)
    if with_buffer:
        loaded.load_replay_buffer(folder / "buffer")
    return loaded


class Noisy(BaseFeaturesExtractor):
    """Has all that a user's extractor may: a mode, randomness, statistics, a write to its input, and a ``view``."""

    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(int(np.prod(space.shape)), 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3))

    def forward(self, x):
        x -= 0.5
        return self.layers(x.view(len(x), -1))
