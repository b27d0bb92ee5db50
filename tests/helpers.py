import os
import subprocess
import sys
import time
from pathlib import Path

import torch as th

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
        layer.weight.copy_(th.tensor(values, dtype=th.float32).reshape(layer.in_features, -1).T)
        layer.bias.zero_()
