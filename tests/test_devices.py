"""Other devices and other precisions."""

import json
import sys

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ROOT, record, run
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_dqv import DQV, DQVMax
from sb3_dqv.algorithms.storage import read_model_header
from sb3_dqv.learning.cpu.backend import CpuBackend

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
WIDE = {
    "policy_kwargs": {"net_arch": [256, 256], "optimizer_class": th.optim.SGD},
    "learning_starts": 20,
    "batch_size": 8,
    "device": "cpu",
    "seed": 0,
}
needs_a_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="this torch has no stand-in device"
)
def test_on_a_stand_in_device_no_tensor_strays_and_only_priorities_wait(tmp_path):
    results = json.loads(run([sys.executable, ROOT / "tests/stand_in.py"], tmp_path).splitlines()[-1])
    assert {result["backend"] for result in results.values()} == {"reference"}
    assert all(result["gap"] < 1e-4 for result in results.values()), results
    assert {name: result["reads"] for name, result in results.items() if result["reads"]} == {
        "priorities": 40
    }  # in 40 updates


@needs_a_gpu
def test_an_update_never_waits_for_the_gpu(algorithm):
    model = algorithm("CnnPolicy", envs.Spaced(IMAGES), device="cuda").learn(120)
    samples = model.replay_buffer.sample(32)
    th.cuda.set_sync_debug_mode("error")
    try:
        td_errors = model.learner.update(model, samples)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert td_errors().is_cuda


@needs_a_gpu
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_model_from_the_gpu_trains_on_on_the_cpu(precision, tmp_path):
    DQVMax("CnnPolicy", envs.Spaced(IMAGES), device="cuda", precision=precision).learn(120).save(tmp_path / "model")
    assert DQVMax.load(tmp_path / "model", envs.Spaced(IMAGES), "cpu").learn(16, reset_num_timesteps=False)._n_updates == 7


@needs_a_gpu
def test_a_seeded_run_keeps_to_repeatable_convolutions_in_a_new_process(tmp_path, monkeypatch):
    DQVMax("CnnPolicy", envs.Spaced(IMAGES), seed=0, device="cuda").save(tmp_path / "model")
    monkeypatch.setattr(th.backends.cudnn, "deterministic", False)
    DQVMax.load(tmp_path / "model", device="cuda")
    assert th.backends.cudnn.deterministic


def test_a_gpus_random_stream_goes_on_in_a_loaded_run_and_the_programs_own_is_left_alone(tmp_path, monkeypatch):
    generator, drawn = th.Generator().manual_seed(5), []
    expected = [th.rand((), generator=generator).item() for _ in range(14)]
    draw = record(drawn, lambda _: th.rand((), generator=generator).item())
    monkeypatch.setattr(th.cuda, "default_generators", (generator.manual_seed(5),))
    DQV("MlpPolicy", envs.Walk(), device="cpu").learn(7, draw).save(tmp_path / "model")
    programs_own = generator.manual_seed(6).get_state()
    DQV.load(tmp_path / "model", envs.Walk(), "cpu").learn(7, draw, reset_num_timesteps=False)
    assert drawn == expected and th.equal(generator.get_state(), programs_own)


class Products(TorchDispatchMode):
    """The type in which each weight of a forward pass is multiplied, by its number of values."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (index := {th.ops.aten.addmm.default: 2, th.ops.aten.convolution.default: 1}.get(func)) is not None:
            self.types.add((args[index].numel(), args[index].dtype))
        return func(*args, **(kwargs or {}))


def test_bfloat16_stays_inside_large_hidden_layers():
    seen = set()

    class Watched(DQVMax):
        def q_loss(self, values, targets, batch):
            seen.update({values.dtype, targets.dtype})
            return super().q_loss(values, targets, batch)

    env = envs.Spaced(IMAGES, spaces.Discrete(100))  # so that the output layer is large too
    model = Watched("CnnPolicy", env, precision="bfloat16", learning_starts=8, batch_size=2, device="cpu").learn(12)
    with Products() as products:
        model.train(1, 2)
    convolutions, hidden, outputs = (8192, 32768, 36864), 256 * 512, (100 * 512, 512)
    assert products.types == {*((n, th.bfloat16) for n in (*convolutions, hidden)), *((n, th.float32) for n in outputs)}
    states = [value for state in model.policy.optimizer.state.values() for value in state.values()]
    assert seen == {tensor.dtype for tensor in (*model.policy.parameters(), *states)} == {th.float32}


def test_bfloat16_changes_the_values_only_a_little():
    values = [
        DQV("MlpPolicy", envs.Walk(), precision=name, **WIDE).learn(32).q_values(np.float32([3, 1]))
        for name in ("float32", "bfloat16")
    ]
    assert 0 < np.abs(values[0] - values[1]).max() < 0.02 * np.abs(values[0]).max()


def test_auto_follows_the_hardware_and_the_network_and_a_file_trains_on_anywhere(monkeypatch, tmp_path):
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: True)
    assert DQV("MlpPolicy", envs.Walk(), precision="auto", device="cpu").chosen_precision == "float32"
    for name in ("auto", "bfloat16"):
        model = DQV("MlpPolicy", envs.Walk(), precision=name, **WIDE).learn(24)
        model.save(tmp_path / name)
        assert model.chosen_precision == model.logger.name_to_value["train/precision"] == "bfloat16"
        assert read_model_header(tmp_path / name)["chosen_precision"] == "bfloat16"
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: False)
    for name in ("auto", "bfloat16"):
        model = DQV.load(tmp_path / name, envs.Walk(), "cpu").learn(40, reset_num_timesteps=False)
        assert (model.precision, model.chosen_precision, model._n_updates) == (name, "float32", 6)
    assert DQV.load(tmp_path / "auto", device="cpu", precision="bfloat16").chosen_precision == "bfloat16"
