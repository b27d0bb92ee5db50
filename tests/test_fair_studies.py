"""Whole studies in which a careless instrument would find a difference that the algorithms do not make."""

import dataclasses
import json
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from stable_baselines3 import DQN

from sb3_dqv import DQVMax, cli
from sb3_dqv.algorithms.storage import read_model_header
from sb3_dqv.evaluation import limits
from sb3_dqv.learning.cpu.backend import CpuBackend
from sb3_dqv.study import records
from sb3_dqv.study.reporting import tables
from sb3_dqv.study.reporting.results import Results
from sb3_dqv.study.running import runner, worker
from sb3_dqv.study.spec import read_study

QUICK = "evaluation: {every: 1e6, episodes: 1, final_episodes: 2, value_bias: false}"
RECKLESS = "learning_rate: 1e9, learning_starts: 0, max_grad_norm: .inf, policy_kwargs: 'dict(optimizer_class=th.optim.SGD)'"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Runs a study in this process, and gives its results."""

    def run_here(runs, root, packages, jobs, device):
        for run in runs:
            yield worker.execute(run, root, packages, 1, "cpu", ())

    def run_text(text, status=0, name="out"):
        (tmp_path / "study.yml").write_text(text if "evaluation" in text else f"{text}\n{QUICK}")
        assert cli.main(["study", "study.yml", "-f", name]) == status
        return Results(tmp_path / name) if status < 2 else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run_locally", run_here)
    return run_text


@pytest.mark.parametrize(("given", "chosen"), [("", "float32"), ("precision: auto", "bfloat16")])
def test_a_runs_precision_depends_on_its_machine_only_if_the_study_says_so(study, given, chosen, monkeypatch):
    monkeypatch.setattr(CpuBackend, "can_use_bfloat16", lambda *_: True)
    evaluation = "evaluation: {every: 1e6, episodes: 1, final_episodes: 1, max_steps: 5, value_bias: false}"
    study(f"algos: [dqv]\nenvs: [Pong]\nn_timesteps: 4\nhyperparams: {{{given}}}\n{evaluation}")
    assert read_model_header("out/dqv/PongNoFrameskip-v4_1/PongNoFrameskip-v4.zip")["chosen_precision"] == chosen


@pytest.mark.parametrize("preset", ["", "preset: none"])
@pytest.mark.parametrize("algos", ["dqn, dqvmax, qrdqn", "dqvmax, dqn, dqv"])
def test_by_default_arms_differ_in_their_algorithm_alone(study, algos, preset):
    results = study(f"algos: [{algos}]\nenvs: [CartPole-v1]\nn_timesteps: 16\n{preset}")
    assert results.unequal_settings("CartPole-v1") == []
    theirs, ours = (cls.load(f"out/{cls.__name__.lower()}/CartPole-v1_1/CartPole-v1.zip") for cls in (DQN, DQVMax))
    for name in ("batch_size", "buffer_size", "target_update_interval", "train_freq", "gradient_steps", "learning_starts"):
        assert getattr(ours, name) == getattr(theirs, name), name
    for progress in (1, 0.95, 0):
        assert ours.lr_schedule(progress) == pytest.approx(theirs.lr_schedule(progress))
        assert ours.exploration_schedule(progress) == pytest.approx(theirs.exploration_schedule(progress))
    assert (ours.loss, ours.scale_rewards, ours.n_steps) == ("huber", False, theirs.replay_buffer_kwargs.get("n_steps", 1))
    assert [weight.shape for weight in ours.q_net.parameters()] == [weight.shape for weight in theirs.q_net.parameters()]
    first_rates = {"dqn,": (2.3e-3, 1e-4), "dqvm": (2e-3, 1e-3)}[algos[:4]]  # of the first one's entry, and of its class
    assert ours.lr_schedule(1) == pytest.approx(first_rates[bool(preset)])


def test_what_an_arm_cannot_take_is_stated(study, capsys):
    study("algos: [dqv, qrdqn, a2c]\nenvs: [Walk-v0]\nn_timesteps: 10")
    assert cli.main(["report", "out"]) == 0
    for text in (capsys.readouterr().out, open("out/report.html").read()):  # noqa: SIM115
        assert "cannot take loss: mse, scale_rewards: True, so no arm" in text and "A2C cannot take them" in text


def test_each_arms_own_entry_is_there_by_name_and_the_report_marks_what_differs(study, tmp_path):
    study("algos: [dqn, dqvmax]\nenvs: [CartPole-v1]\nn_timesteps: 16\nsettings: own")
    assert cli.main(["report", "out"]) == 0
    table = pd.read_csv("out/settings.csv", index_col="setting")
    assert table.loc["batch_size", ["DQN", "DQV-Max", "differs"]].tolist() == ["64", "128", True]
    assert table.loc["loss", ["DQN", "DQV-Max", "differs"]].tolist() == ["huber", "mse", True]
    assert table.loc["gamma", ["DQN", "DQV-Max", "differs"]].tolist() == ["0.99", "0.99", False]
    assert "differ in more than their algorithm" in (tmp_path / "out/report.html").read_text()


def test_an_arm_that_is_added_later_starts_where_the_others_did(study):
    study("algos: [dqv]\nenvs: [CartPole-v1]\nn_timesteps: 8")
    results = study("algos: [ddqn, dqv]\nenvs: [CartPole-v1]\nn_timesteps: 8")
    assert results.unequal_settings("CartPole-v1") == [] and results.settings("CartPole-v1")["n_steps"]["DDQN"] == [8]


def test_the_report_of_a_released_folder_shows_how_its_arms_differed(tmp_path):
    results = Results(shutil.copytree(ROOT / "tests/fixtures/format-2/study", tmp_path / "study"))
    assert results.unequal_settings("Walk-v0") == ["exploration_initial_eps", "loss", "target_update_interval"]
    assert results.settings("Walk-v0")["final learning rate"] == {"DQN": [1e-4], "DQV": [1e-4]}


@pytest.mark.parametrize("by", ["method", "info"])
def test_all_arms_see_the_masks_or_none_does(study, by, capsys):
    text = f"envs: {{OneLegal-v0: {{env_kwargs: {{by: {by}}}}}}}\nn_timesteps: 10\nalgos: "
    mixed = study(text + "[dqn, dqvmax]", name="mixed")
    assert [result.score <= 1 for result in mixed.all] == [True, True] and mixed.unequal_settings("OneLegal-v0") == []
    assert study(text + "[dqv]", name="mixed").final_scores("OneLegal-v0")["DQV"] <= 1
    assert [result.score for result in study(text + "[deepq, dqvmax]").all] == [10, 10]
    study(text + "[deepq, dqvmax, dqn]", status=2)
    assert "obeyed action masks" in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "dqv", "a2c"])
def test_a_diverged_seed_counts_for_any_algorithm_and_a_bad_reward_fails_for_any(study, algo):
    reckless = "learning_rate: 1e30, max_grad_norm: .inf" if algo == "a2c" else RECKLESS.replace("1e9", "1e30")
    variants = f"{{sound: , wild: {{{reckless}}}, nan: {{env_kwargs: {{fault: reward, at: 9}}}}}}"
    sound, wild, nan = study(f"algos: [{algo}]\nenvs: [Walk-v0]\nn_timesteps: 150\nvariants: {variants}", status=1).all
    assert (sound.status, wild.status, nan.status) == ("finished", "diverged", "failed") and "non-finite reward" in nan.error
    assert wild.score <= sound.score


def test_two_versions_of_an_environment_are_never_pooled(study, monkeypatch, capsys, tmp_path):
    study("algos: [dqv]\nenvs: [Walk-v0]\nn_timesteps: 7")
    (run,) = read_study(tmp_path / "study.yml").runs
    monkeypatch.setitem(gym.spec("Walk-v0").kwargs, "at", 5)
    for later in ("algos: [dqv]\nseeds: [1]", "algos: [ddqn]"):
        study(f"{later}\nenvs: [Walk-v0]\nn_timesteps: 7", status=2)
        assert "Walk-v0's argument at was None, and is now 5" in capsys.readouterr().err
    worker.execute(run, tmp_path / "queued", [], 1, "cpu", ())
    assert "has changed since the study started" in run.error(tmp_path / "queued")


def test_ids_that_the_zoo_gives_one_folder_are_refused(study, monkeypatch, capsys):
    for name in ("Own/Walk-v0", "Own-Walk-v0"):
        monkeypatch.setitem(gym.registry, name, dataclasses.replace(gym.spec("Walk-v0"), id=name))
    study("algos: [dqv]\nenvs: [Own/Walk-v0]\nn_timesteps: 7")
    for envs in ("Own-Walk-v0", "Own/Walk-v0, Own-Walk-v0"):
        study(f"algos: [dqv]\nenvs: [{envs}]\nn_timesteps: 7", status=2)
        assert "Own/Walk-v0 and Own-Walk-v0 would share" in capsys.readouterr().err
    results = study("algos: [dqv]\nenvs: [Own/Walk-v0]\nn_timesteps: 7")
    assert [(result.run.env, result.status) for result in results.all] == [("Own/Walk-v0", "finished")]


def test_a_registered_object_is_recorded_by_its_content(monkeypatch):
    def record(value):
        monkeypatch.setitem(gym.spec("Walk-v0").kwargs, "data", value)
        return json.dumps(records.registration("Walk-v0"))

    def values(n):
        prices = np.where(np.arange(5000) == 2500, n, 0.0)
        return [prices, pd.DataFrame({"price": prices}), {n, "a"}, {5: [n]}, gym.spaces.Discrete(n), (np.nan, n)]

    assert list(map(record, values(1))) == list(map(record, values(1)))
    assert len({record(value) for value in (*values(1), *values(2))}) == 12


def test_a_second_study_file_adds_to_the_folder(study, capsys):
    study("algos: [dqv]\nenvs: {Walk-v0: {target_score: 3}}\nn_timesteps: 7\nseeds: 2")
    results = study("algos: [ddqn]\nenvs: [Walk-v0]\nn_timesteps: 7\ngrid: {tau: [0.5]}")
    assert {arm: len(scores) for arm, scores in results.final_scores("Walk-v0").items()} == {"DDQN": 1, "DQV": 2}
    assert results.target_score("Walk-v0") == 3 and results.unequal_settings("Walk-v0") == ["tau"]
    study("algos: [dqv]\nenvs: [Walk-v0]\nn_timesteps: 14\nseeds: [5]", status=2)
    assert "n_timesteps was 7, and is now 14" in capsys.readouterr().err


def test_each_arm_runs_at_its_own_best_point_on_other_seeds(study, monkeypatch, capsys):
    def score(run, *_):  # the reported seeds would choose the other way
        likes = {"dqv": 0.5, "ddqn": 0.9}[run.algo] == run.hyperparams["gamma"]
        return {"scores": [float(likes == (run.seed >= 1000))]}

    monkeypatch.setattr(worker, "final_scores", score)
    text = "algos: [dqv, ddqn]\nenvs: [Walk-v0]\nn_timesteps: 7\ngrid: {gamma: [0.5, 0.9]}\nseeds: 2\ntuning_seeds: 1"
    for _ in range(2):
        results = study(text)
        assert {(r.run.arm, r.run.grid_point, r.run.seed) for r in results.all if not r.run.tunes} == {
            (*cell, seed) for cell in (("DQV", "gamma=0.5"), ("DDQN", "gamma=0.9")) for seed in (0, 1)
        }
        assert [result.status for result in results.all] == ["finished"] * 8 and "study: 8 runs" in capsys.readouterr().out
    assert {arm: scores.tolist() for arm, scores in results.final_scores("Walk-v0").items()} == {"DQV": [0, 0], "DDQN": [0, 0]}
    assert tables.tuning(results).data["chosen"].tolist() == [True, False, False, True]
    assert cli.main(["report", "out"]) == 0


@pytest.mark.parametrize(
    ("more", "score", "n_cut"),
    [
        ("", 30, 2),
        ("hyperparams: {env_kwargs: {max_episode_steps: 45}}", 45, 0),
        ("hyperparams: {env_wrapper: [gymnasium.wrappers.TimeLimit: {max_episode_steps: 45}]}", 45, 0),
        ("evaluation: {max_steps: 50, every: 5, final_episodes: 2, value_bias: false}", 50, 2),
    ],
)
def test_every_evaluation_ends(study, more, score, n_cut, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_STEPS", 30)
    periodic = "" if "evaluation" in more else QUICK.replace("1e6", "5")
    for result in study(f"algos: [dqn, dqv]\nenvs: [Treadmill-v0]\nn_timesteps: 10\n{more}\n{periodic}").all:
        assert (result.score, result.outcome.n_cut, result.greedy.to_dict()) == (score, n_cut, {5: score, 10: score})
    if not more:
        assert cli.main(["report", "out"]) == 0 and (tmp_path / "out/curves_greedy.pdf").exists()
        assert "4 final episodes did not end" in (tmp_path / "out/report.html").read_text()


def test_an_untrained_agent_on_the_cliff_is_scored(study):
    (result,) = study("algos: [dqv]\nenvs: [CliffWalking-v1]\nn_timesteps: 4").all
    assert result.score <= -1000 and result.score % 1000 == 0 and result.outcome.n_cut == 2


def test_final_scores_are_greedy_where_the_zoo_would_explore(study, monkeypatch):
    monkeypatch.setattr(worker.DQVManager, "is_minigrid", staticmethod(lambda _: True))
    text = "algos: [dqv]\nenvs: [Walk-v0]\nn_timesteps: 7\nhyperparams: {exploration_final_eps: 1}\n"
    study(text + QUICK.replace("final_episodes: 2", "final_episodes: 10"))
    with open("out/dqv/Walk-v0_1/result.json") as file:
        assert len(set(json.load(file)["scores"])) == 1
