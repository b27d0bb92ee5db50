"""Other devices."""

import json
import sys

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ROOT, record, run
from torch.utils import backend_registration

from sb3_dqv import DQV, DQVMax

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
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
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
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
