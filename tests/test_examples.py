import copy
import dataclasses
import runpy
import sys

import optuna
import pandas as pd
import pytest
import torch as th
import yaml
from helpers import ROOT, run

from sb3_dqv import DQV, from_preset
from sb3_dqv.study.arms import policy_kwargs_of
from sb3_dqv.study.running import worker
from sb3_dqv.study.spec import read_study
from sb3_dqv.zoo import entries
from sb3_dqv.zoo.trials import open_storage

N_RUNS = {
    "table1": 60,
    "fig1": 75,
    "fig2": 40,
    "fig3": 180,
    "poster": 240,
    "poster_grid": 1280,
    "presets": 60,
    "ablation": 20,
    "pong": 8,
    "claims-minatar": 100,
    "claims-sharing": 30,
    "minatar": 75,
    "minatar-deepq": 33,
    "minatar-ablation": 75,
    "precision": 20,
    "precision-pong": 8,
}


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/studies/*.yml")), ids=lambda file: file.stem)
def test_one_cell_of_each_study(file, tmp_path):
    study = read_study(file)
    assert len(study.runs) == N_RUNS[file.stem] and f"Cost: {len(study.runs):,} runs" in file.read_text()
    cell = study.runs[-1]
    short = {"max_num_frames_per_episode": 200} if "NoFrameskip" in cell.env else {"max_episode_steps": 20}
    tiny = {**cell.hyperparams, "n_timesteps": 48, "learning_starts": 40, "env_kwargs": short}
    cell = dataclasses.replace(cell, hyperparams=tiny, evaluation={**cell.evaluation, "final_episodes": 1})
    worker.execute(cell, tmp_path, [], 1, "cpu", ())
    assert cell.status(tmp_path) == "finished", cell.error(tmp_path)


@pytest.mark.parametrize("study", [None, "claims-minatar", "claims-sharing"])
def test_the_published_dqns_settings_take_its_steps(study):
    """PFRL's DQN, which made the published scores, halves the squared error. With a large eps, Adam notices."""
    changes = {}
    if study:
        given = read_study(ROOT / f"examples/studies/{study}.yml").runs[0].hyperparams
        changes = {name: given[name] for name in ("learning_rate", "loss", "gamma", "max_grad_norm")}
        optimizer_kwargs = policy_kwargs_of(given)["optimizer_kwargs"]
        changes["policy_kwargs"] = {"optimizer_kwargs": optimizer_kwargs, "he_init": False, "layer_norm": False}
    model = from_preset("deepq", "MinAtar/Breakout-v1", seed=0, device="cpu", **changes).learn(300)
    network, start = copy.deepcopy(model.q_net), copy.deepcopy(model.q_net)
    optimizer = th.optim.Adam(network.parameters(), lr=2.5e-4, eps=3.125e-4)
    for _ in range(5):
        batch = model.replay_buffer.sample(32)
        model.learner.update(model, batch)
        targets = batch.rewards + 0.99 * (1 - batch.dones) * start(batch.next_observations).amax(1, keepdim=True).detach()
        optimizer.zero_grad()
        ((network(batch.observations).gather(1, batch.actions) - targets).square().mean() / 2).backward()
        optimizer.step()
    assert model.q_net.parameters_to_vector() == pytest.approx(network.parameters_to_vector(), abs=1e-6)


def test_a_study_is_recorded_piece_by_piece(tmp_path):
    (tmp_path / "board.yml").write_text(
        "algos: [deepq]\nenvs: [MinAtar/Breakout-v1]\nseeds: 3\nn_timesteps: 400\n"
        "evaluation: {every: 1e6, final_episodes: 1, value_bias: false}"
    )
    for folder, only in (("first", "DeepQ 1"), ("second", "DeepQ [12]")):
        run(
            [sys.executable, ROOT / "benchmarks/record.py", "board.yml", "--csv", "a.csv", "-f", folder, "--only", only],
            tmp_path,
        )
    assert pd.read_csv(tmp_path / "a.csv")[["seed", "steps"]].to_numpy().tolist() == [[1, 400], [2, 400]]
    assert len(list(tmp_path.glob("second/**/result.json"))) == 1


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_atari(example):
    assert "Table I" in example("atari.py", "--steps", "120", "--games", "1", "--game", "Boxing")


def test_resume(example, tmp_path):
    for total in (150, 300):
        example("resume.py", "--steps", "150")
        assert DQV.load(tmp_path / "runs/resume/model").num_timesteps == total


def test_two_workers_share_a_study_and_its_best_trial_becomes_an_entry(tmp_path):
    output = run([sys.executable, ROOT / "examples/tune.py", "--trials", "2", "--steps", "200"], tmp_path)
    study = optuna.load_study(study_name=None, storage=open_storage(str(tmp_path / "runs/tuning/journal.log")))
    assert len({str(trial.params) for trial in study.trials}) == 4 and f"# Trial {study.best_trial.number}, the best" in output
    entry = yaml.safe_load((tmp_path / "runs/tuning/best.yml").read_text())["CartPole-v1"]
    assert entries.clean_entry(entry, entries.known_keys("dqvmax")) == entry and "v_learning_rate" in entry


def test_from_a_csv_file_to_an_onnx_file(example, tmp_path):
    assert "agent.onnx agrees with" in example("from_logs.py", "--updates", "20")
    assert (tmp_path / "agent.onnx").stat().st_size > 4 * 64 * 64
