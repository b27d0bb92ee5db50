"""Reports of made-up results, whose tables can be worked out by hand."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from sb3_dqv import cli
from sb3_dqv.study.folder import write_json
from sb3_dqv.study.reporting import tables
from sb3_dqv.study.reporting.results import Results
from sb3_dqv.study.spec import read_study

HOSTILE = "=1+1 <script>alert(1)</script> $\\x{ ../.."


def make_up(folder, text, score):
    """Each run scores 0 up to step 200 + 100·seed, then 10, and ends with ``score(run)``."""
    (folder / "study.yml").write_text(text)
    study = read_study(folder / "study.yml")
    study.claim(folder)
    for run in study.runs:
        steps = np.arange(10, 1001, 10)
        write_json(run.folder(folder) / "run.json", dataclasses.asdict(run))
        write_json(run.folder(folder) / "result.json", {"scores": [score(run) - 1, score(run) + 1]})
        episodes = pd.DataFrame({"step": steps, "seconds": steps / 100, "score": 10 * (steps > 200 + 100 * run.seed)})
        episodes.to_csv(run.folder(folder) / "episodes.csv", index=False)
        (run.folder(folder) / "value_bias.csv").write_text(
            f"step,mean_max_q,mean_v,mean_return,n_states\n1000,{run.seed},nan,1,5\n"
        )
    return study


def test_tables_page_and_files(tmp_path):
    text = "algos: [dqn, dqv, dqvmax]\nenvs: {Pong: {target_score: 10}, CrazyClimber: }\nseeds: 5\nn_timesteps: 1000\n"
    text += f"title: {json.dumps(HOSTILE)}\nvariants: {{{json.dumps(HOSTILE)}: }}"
    study = make_up(tmp_path, text, lambda run: {"dqn": 0, "dqv": 10, "dqvmax": 5}[run.algo] + run.seed)
    assert all(tmp_path / "variants" in run.folder(tmp_path).resolve().parents for run in study.runs)
    assert cli.main(["report", str(tmp_path)]) == 0

    scores = pd.read_csv(tmp_path / "final_scores.csv").fillna("")[:3]
    assert scores[["mean", "IQM", "rank"]].to_numpy().tolist() == [[2, 2, ""], [12, 12, "best"], [7, 7, "second"]]
    assert scores["std"].tolist() == pytest.approx([2.5**0.5] * 3)
    tests = pd.read_csv(tmp_path / "score_tests.csv")
    assert tests["p"].tolist() == pytest.approx([2 / 252] * 6) and tests["p (Holm)"].tolist() == pytest.approx([6 / 252] * 6)
    assert pd.read_csv(tmp_path / "steps_to_score.csv").loc[0, ["reached", "median steps"]].tolist() == [5, 500]
    assert pd.read_csv(tmp_path / "value_bias.csv")["overestimate"].tolist() == [1] * 6
    assert pd.read_csv(tmp_path / "table_i.csv")["Table I DQV-Max"].fillna(-1).tolist() == [21, -1]

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "uncorrected" in page and "1000131.00" in page
    assert re.findall(r'(?:src|href)="(?!#)(.{14})', page) == ["data:image/png"] * 6 and len(list(tmp_path.glob("*.png"))) == 6


def test_a_grid_point_is_chosen_for_all_algorithms_jointly(tmp_path):
    text = "algos: [dqn, dqv]\nenvs: [CartPole-v1]\nn_timesteps: 1000\ngrid: {gamma: [0.5, 0.9]}"
    scores = {("dqn", 0.5): 10, ("dqv", 0.5): 0, ("dqn", 0.9): 6, ("dqv", 0.9): 6}
    make_up(tmp_path, text, lambda run: scores[run.algo, run.hyperparams["gamma"]])
    assert cli.main(["report", str(tmp_path)]) == 0
    assert pd.read_csv(tmp_path / "grid.csv")[["mean score", "chosen"]].to_numpy().tolist() == [[5, False], [6, True]]
    assert pd.read_csv(tmp_path / "final_scores.csv")["mean"].tolist() == [6, 6]


def test_a_foreign_run_is_left_out_and_a_half_written_line_is_skipped(tmp_path):
    first, second = make_up(tmp_path, "algos: [dqv]\nenvs: [CartPole-v1]\nseeds: 2\nn_timesteps: 1000", lambda run: 1).runs
    other = dataclasses.replace(first, hyperparams={**first.hyperparams, "tau": 0.5})
    write_json(first.folder(tmp_path) / "run.json", dataclasses.asdict(other))
    with (second.folder(tmp_path) / "episodes.csv").open("a") as file:
        file.write("1010,10.")
    assert [(result.status, len(result.episodes)) for result in Results(tmp_path).all] == [("left out", 0), ("finished", 100)]


def test_a_study_folder_of_format_1_opens_and_a_newer_one_is_refused(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/study", tmp_path / "study")
    assert cli.main(["report", str(folder)]) == 0
    assert pd.read_csv(folder / "runs.csv")["status"].tolist() == ["finished"] * 2
    (folder / "study.json").write_text('{"format_version": 9}')
    assert cli.main(["report", str(folder)]) == 2 and "newer" in capsys.readouterr().err


ONE_ARM = "algos: [dqv]\nenvs: [CartPole-v1]\nn_timesteps: 1000"


def test_a_report_leaves_the_users_files_alone(tmp_path, capsys):
    make_up(tmp_path, ONE_ARM, lambda run: -0.0024)
    for name in ("grid.csv", "runs.csv"):
        (tmp_path / name).write_text("mine")
    assert cli.main(["report", str(tmp_path)]) == 2 and "runs.csv is in the way" in capsys.readouterr().err
    (tmp_path / "runs.csv").rename(tmp_path / "mine.csv")
    assert [cli.main(["report", str(tmp_path)]) for _ in range(2)] == [0, 0]
    assert (tmp_path / "grid.csv").read_text() == (tmp_path / "mine.csv").read_text() == "mine"
    assert ">−0.0024<" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "curves_steps.pdf").read_bytes().startswith(b"%PDF")


def test_the_target_lies_between_the_scores_and_episodes_count_by_their_own_length(tmp_path):
    (run,) = make_up(tmp_path, ONE_ARM, lambda run: 0).runs
    # One environment plays a single episode while the other plays two.
    (run.folder(tmp_path) / "episodes.csv").write_text(
        "step,seconds,score,length\n200,1,1001,100\n1000,2,1001,400\n1000,2,1004,500\n"
    )
    results = Results(tmp_path)
    assert (results.target_score("CartPole-v1"), results.all[0].training_score()) == (1001.75, 1002.5)


def test_diverged_seeds_count_and_an_arm_that_lost_seeds_gets_no_rank(tmp_path):
    text = "algos: [dqn, dqv, dqvmax]\nenvs: [CartPole-v1]\nseeds: 3\nn_timesteps: 1000"
    for run in make_up(tmp_path, text, lambda run: {"dqn": 10 + run.seed, "dqv": 14, "dqvmax": 99}[run.algo]).runs:
        if run.seed and run.algo == "dqv":
            write_json(run.folder(tmp_path) / "result.json", {"scores": [50], "diverged": True})  # random play was lucky
        elif run.seed and run.algo == "dqvmax":
            (run.folder(tmp_path) / "result.json").rename(run.folder(tmp_path) / "error.txt")
    results = Results(tmp_path)
    scores = tables.final_scores(results).data[["seeds", "diverged", "mean", "rank"]].to_numpy().tolist()
    assert scores == [[3, 0, 11, "best"], [3, 2, 34 / 3, ""], [1, 0, 99, ""]]
    assert tables.value_bias(results).data["overestimate"].tolist() == [0, np.inf, -1]
    assert tables.bias_tests(results).data["P(A > B)"][0] == pytest.approx(2.5 / 9)  # -1, 0, 1 against -1, ∞, ∞


def test_no_value_bias_is_given_for_the_lucky_seeds_alone(tmp_path):
    first, _ = make_up(tmp_path, f"{ONE_ARM}\nseeds: 2", lambda run: 0).runs
    (first.folder(tmp_path) / "value_bias.csv").write_text("step,mean_max_q,mean_v,mean_return,n_states\n1000,nan,nan,nan,0\n")
    assert tables.value_bias(Results(tmp_path)).data.empty


def test_without_a_complete_return_the_report_gives_the_cure_and_no_blank_figure(tmp_path):
    (run,) = make_up(tmp_path, ONE_ARM, lambda run: 0).runs
    assert cli.main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "value_estimates.png").exists() and "roll_on" not in (tmp_path / "report.html").read_text()
    (run.folder(tmp_path) / "value_bias.csv").write_text("step,mean_max_q,mean_v,mean_return,n_states\n1000,nan,nan,nan,0\n")
    assert cli.main(["report", str(tmp_path)]) == 0
    assert not list(tmp_path.glob("*value*.png")) and "{value_bias: roll_on}" in (tmp_path / "report.html").read_text()


def test_an_aggregate_over_the_users_own_tasks(tmp_path):
    text = "algos: [dqn, dqv]\nenvs: {CartPole-v1: {score_range: [0, 10]}, Acrobot-v1: }\nseeds: 2\nn_timesteps: 1000"
    scores = {("C", "dqn"): (1, 2), ("C", "dqv"): (3, 4), ("A", "dqn"): (-500, -200), ("A", "dqv"): (-300, -100)}
    make_up(tmp_path, text, lambda run: scores[run.env[0], run.algo][run.seed])
    results = Results(tmp_path)
    # DQN has 0.1, 0.2, 0 and 0.75, and DQV 0.3, 0.4, 0.5 and 1.
    assert tables.aggregate(results).data["IQM"].tolist() == pytest.approx([0.15, 0.45])
    (row,) = tables.improvement(results).data.to_dict("records")
    assert row["P low"] < row["P(A > B)"] == (0 + 1 / 4) / 2 and row["P high"] > 0.5
