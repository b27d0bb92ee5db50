"""Running studies, here and on Slurm."""

import json
import shutil
import subprocess

import pandas as pd
import pytest
from helpers import ROOT, SB3_DQV, assert_same_weights, finish, run, start, wait_for

from sb3_dqv import DQV, cli
from sb3_dqv.study.running import worker
from sb3_dqv.study.spec import read_study
from sb3_dqv.zoo import stopping

STUDY = """
gym_packages: [envs]
n_timesteps: {steps}
preset: none
algos: {algos}
envs: {envs}
evaluation: {{every: {every}, episodes: 1, final_episodes: 2}}
"""


def write_study(folder, algos="[dqv]", envs="[Walk-v0]", steps=140, every=70):
    (folder / "study.yml").write_text(STUDY.format(algos=algos, envs=envs, steps=steps, every=every))
    return [*SB3_DQV, "study", "study.yml", "-f", "out"]


def test_failures_are_shown_and_finished_runs_are_never_redone_or_mixed(tmp_path, script, capsys):
    output = run(write_study(tmp_path, "[dqn, qrdqn, dqv]", "[Broken-v0, Walk-v0]"), tmp_path, ok=False)
    assert (
        "Failed: QR-DQN, Broken-v0, seed 0: ValueError: a bug in the environment" in output
        and "3 failed, 3 finished" in output
    )
    assert cli.main(["report", "out"]) == 0 and "a bug in the environment" in (tmp_path / "out/report.html").read_text()
    assert pd.read_csv("out/value_bias.csv")["arm"].tolist() == ["DQN", "QR-DQN", "DQV"]
    script("enjoy", "--algo dqn --env Walk-v0 -f out -n 7 --no-render")

    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*/*/*")}
    assert cli.main(write_study(tmp_path, "[dqn, dqv]")[1:]) == 0
    assert cli.main(write_study(tmp_path, "[dqn, dqv]", steps=150)[1:]) == 2
    assert "n_timesteps was 140, and is now 150" in capsys.readouterr().err
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*/*/*")}


def test_a_folder_with_other_runs_is_refused(tmp_path, script, capsys):
    script("train", "--algo dqv --env Walk-v0 -n 7 -f out")
    assert cli.main(write_study(tmp_path)[1:]) == 2 and "no study made" in capsys.readouterr().err


def assert_unbroken_logs(folder, n_steps, every):
    episodes = pd.read_csv(folder / "episodes.csv")
    assert (
        episodes["step"].is_monotonic_increasing and episodes["step"].is_unique and episodes["seconds"].is_monotonic_increasing
    )
    assert len(episodes) >= n_steps // 7 - 2
    assert pd.read_csv(folder / "value_bias.csv")["step"].tolist() == list(range(every, n_steps + 1, every))
    assert "Resuming from step" in (folder / "output.log").read_text()
    assert json.loads((folder / "result.json").read_text())["n_timesteps"] == n_steps


def test_an_interrupted_study_resumes_ours_and_restarts_the_zoos(tmp_path):
    command = [*write_study(tmp_path, "[dqv, dqn]", steps=7000, every=3500), "--jobs", "2"]
    folders = [tmp_path / f"out/{algo}/Walk-v0_1" for algo in ("dqv", "dqn")]
    process = start(command, tmp_path)
    wait_for(
        lambda: all((folder / "0.monitor.csv").exists() and (folder / "episodes.csv").exists() for folder in folders), process
    )
    process.terminate()
    assert "2 unfinished" in finish(process, ok=False)
    assert cli.main(["report", str(tmp_path / "out")]) == 0 and "not complete" in (tmp_path / "out/report.html").read_text()
    assert "2 finished" in run(command, tmp_path)
    assert_unbroken_logs(folders[0], 7000, 3500)
    assert pd.read_csv(folders[1] / "episodes.csv")["step"].tolist() == list(range(7, 7001, 7))


def test_what_was_logged_after_the_last_state_is_dropped(tmp_path, monkeypatch):
    write_study(tmp_path, steps=280)
    (cell,) = read_study(tmp_path / "study.yml").runs
    worker.execute(cell, tmp_path / "whole", [], 1, "cpu", ())

    def save_at_126_and_die_at_250(self):
        if self.num_timesteps == 126:
            self.model.after_step(lambda: self._save(checkpoint=False))
        if self.num_timesteps == 250:
            raise SystemExit
        return True

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(stopping.KeepState, "_on_step", save_at_126_and_die_at_250)
        worker.execute(cell, tmp_path / "broken", [], 1, "cpu", ())
    worker.execute(cell, tmp_path / "broken", [], 1, "cpu", ())
    assert_unbroken_logs(cell.folder(tmp_path / "broken"), 280, 70)
    assert_same_weights(*(DQV.load(cell.folder(tmp_path / name) / "Walk-v0") for name in ("whole", "broken")))


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.skipif(
    not shutil.which("sinfo") or "sb3-dqv-test" not in slurm("sinfo", "--format=%R"),
    reason="needs the Slurm that .ci/with-slurm starts",
)
def test_on_slurm_a_preempted_job_and_one_at_its_time_limit_resume(tmp_path):
    command = write_study(tmp_path, "[dqv, insample]", steps=21_000, every=7000)  # the second is a user's own
    shutil.copy(ROOT / "examples/custom_algorithm.py", tmp_path)
    (tmp_path / "study.yml").write_text((tmp_path / "study.yml").read_text().replace("[envs]", "[envs, custom_algorithm]"))
    process = start([*command, "--slurm", "--partition", "sb3-dqv-test", "--cpus", "1", "--time-limit", "20"], tmp_path)
    array = next(line for line in process.stdout if line.startswith("Submitted")).split()[3].rstrip(".")
    folders = [tmp_path / f"out/{algo}/Walk-v0_1" for algo in ("dqv", "insample")]
    stops = {0: ("scontrol", "requeue"), 1: ("scancel", "--signal=USR2")}

    def stop_those_that_train():
        for task in [task for task in stops if (folders[task] / "episodes.csv").exists()]:
            slurm(*stops.pop(task), f"{array}_{task}")
        return not stops

    wait_for(stop_those_that_train, process)
    assert "2 finished" in finish(process)
    assert slurm("scontrol", "show", "job", array).count("Restarts=1") == 2
    for folder in folders:
        assert_unbroken_logs(folder, 21_000, 7000)
