"""CUDA graphs against the same runs without them. test_update.py compares single updates with plain PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_same_weights
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger

from sb3_dqv import DQV, DQVMax
from sb3_dqv.algorithms import base
from sb3_dqv.update import make_updater
from sb3_dqv.update.updater import Updater

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
MIXED = spaces.Dict(
    image=IMAGES, box=spaces.Box(-3, 5, (2,)), kind=spaces.Discrete(3, start=2), kinds=spaces.MultiDiscrete([2, 3])
)
RUNS = {
    "images": ("CnnPolicy", lambda: envs.Spaced(IMAGES), {"n_steps": 3, "policy_kwargs": {"center_images": True}}),
    "dict": ("MultiInputPolicy", lambda: envs.Spaced(MIXED), {"policy_kwargs": {"rescale_inputs": True}}),
    "masks and priorities": ("MlpPolicy", envs.MaskedMDP, {"prioritized_replay": True}),
    "SB3's buffer": ("MlpPolicy", lambda: "CartPole-v1", {"replay_buffer_class": ReplayBuffer, "max_grad_norm": None}),
}


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(th.backends.cudnn, "deterministic", True)


def make(algorithm, name):
    policy, env, kwargs = RUNS[name]
    # A large eps keeps Adam from blowing rounding errors in tiny gradients up to whole steps.
    kwargs = {**kwargs, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-2}, **kwargs.get("policy_kwargs", {})}}
    common = {"learning_rate": 1e-3, "learning_starts": 40, "target_update_interval": 16, "lr_final_fraction": 0.1}
    model = algorithm(policy, env(), buffer_size=500, seed=0, device="cuda", **common, **kwargs)
    model.set_logger(Logger(None, []))
    return model


def assert_graphs_change_nothing(train, monkeypatch):
    updaters = []
    monkeypatch.setattr(base, "make_updater", lambda *arguments: updaters.append(make_updater(*arguments)) or updaters[-1])
    replayed = train()
    assert updaters[-1].updating.graph is not None and updaters[-1].acting.graph is not None
    monkeypatch.setattr(base, "make_updater", Updater)
    eager = train()
    th.testing.assert_close(replayed.policy.state_dict(), eager.policy.state_dict(), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(replayed.replay_buffer.actions, eager.replay_buffer.actions)
    assert replayed.logger.name_to_value["train/loss"] == pytest.approx(eager.logger.name_to_value["train/loss"], rel=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_the_same_without_graphs(algorithm, name, monkeypatch):
    assert_graphs_change_nothing(lambda: make(algorithm, name).learn(120, log_interval=None), monkeypatch)


def test_graphs_follow_what_a_callback_changes(algorithm, monkeypatch):
    def train():
        saved = {}

        def meddle(names, _):
            model = names["self"]
            if model.num_timesteps == 60:
                saved.update(copy.deepcopy(model.get_parameters()))
            elif model.num_timesteps == 80:
                model.set_parameters(saved)
            elif model.num_timesteps == 100:
                model.gamma = 0.5
            elif model.num_timesteps == 120:
                model.batch_size = 8
            elif model.num_timesteps in (140, 150):
                model.q_net.head[0].weight.requires_grad_(model.num_timesteps == 150)
            return True

        return make(algorithm, "SB3's buffer").learn(180, meddle, log_interval=None)

    assert_graphs_change_nothing(train, monkeypatch)


def test_an_update_never_waits_for_the_gpu(algorithm):
    model = make(algorithm, "images").learn(60)
    fast = make_updater(model.policy, model.targets)
    for _ in range(4):
        fast.update(model.replay_buffer.sample(32), 0.99, "mse", 10)
    th.cuda.set_sync_debug_mode("error")
    try:
        fit = fast.update(model.replay_buffer.sample(32), 0.99, "mse", 10)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert fit.predictions.is_cuda


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_run_moves_between_devices(devices, tmp_path):
    model = DQVMax("CnnPolicy", envs.Spaced(IMAGES), learning_starts=20, device=devices[0]).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    moved = DQVMax.load(tmp_path / "model", envs.Spaced(IMAGES), device=devices[1])
    moved.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(moved.policy.parameters_to_vector(), model.policy.parameters_to_vector())
    moved.learn(40, reset_num_timesteps=False)
    assert {int(state["step"]) for state in moved.policy.v_optimizer.state.values()} == {20}


def test_runs_in_several_threads_do_not_disturb_each_other():
    alone = make(DQV, "masks and priorities").learn(200)
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(lambda model: model.learn(200), [make(DQV, "masks and priorities") for _ in range(3)]):
            assert model._n_updates == alone._n_updates
            assert_same_weights(model, alone)
