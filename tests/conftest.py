import importlib
import os
import signal
import sys

# Tests run side by side, where a spinning OpenMP thread would starve the others. Set before PyTorch loads.
os.environ["OMP_WAIT_POLICY"] = "passive"

import envs  # noqa: F401  (registers them)
import pytest
import torch as th

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax

pytest.register_assert_rewrite("helpers")

if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup. Subprocesses would inherit that, but not a handler.
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(params=[DQV, DQVMax, DDQN, DeepQ], ids=lambda cls: cls.__name__)
def algorithm(request):
    return request.param


@pytest.fixture(autouse=True)
def _one_thread():
    """Tests run side by side, and those of threading ask for more."""
    th.set_num_threads(1)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script of the zoo in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    before = signal.getsignal(signal.SIGTERM)

    def run_script(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        getattr(importlib.import_module(f"rl_zoo3.{name}"), name)()

    yield run_script
    signal.signal(signal.SIGTERM, before)
