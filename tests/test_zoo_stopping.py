"""Stopping and resuming zoo runs, with real processes and signals."""

import os
import pickle
import pty
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import ENVIRONMENT, assert_same_weights, finish, run, start, wait_for, zoo
from rl_zoo3.utils import get_saved_hyperparams

from sb3_dqv import DQV, DivergenceError, NonFiniteError
from sb3_dqv.zoo import state, stopping

WALK = "--algo dqv --env Walk-v0 --gym-packages envs --eval-freq -1 --verbose 0"
FRESH = f"{WALK} --seed 3 -n 400 -params normalize:True learning_starts:20 learning_rate:lin_1e-2 exploration_fraction:0.9"


def model_file(folder, run_id=1):
    return folder / f"logs/dqv/Walk-v0_{run_id}/Walk-v0.zip"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_saves_all_and_the_run_resumes_bit_for_bit(name, script, tmp_path):
    assert "Resume with -i" in run(zoo("train", f"{FRESH} --env-kwargs fault:'{name}' at:259"), tmp_path)
    stopped = model_file(tmp_path)
    assert DQV.load(stopped).num_timesteps == 259
    assert stopped.with_name("replay_buffer.pkl").exists() and (stopped.parent / "Walk-v0/vecnormalize.pkl").exists()
    script("train", f"{WALK} -i {stopped}")
    script("train", FRESH)
    assert_same_weights(DQV.load(model_file(tmp_path, 2)), DQV.load(model_file(tmp_path, 3)))
    assert get_saved_hyperparams(model_file(tmp_path, 2).with_suffix(""))[0]["learning_rate"] == "lin_1e-2"


@pytest.mark.parametrize(("make_ends", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_run_is_saved_though_its_pipe_or_its_terminal_has_gone(make_ends, number, tmp_path):
    reader, writer = make_ends()
    command = zoo("train", f"{WALK} --verbose 1 --log-interval 100 -n 1000000 --save-freq 1000")
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=writer, stderr=writer) as process:
        try:
            wait_for(model_file(tmp_path).exists, process)
            os.close(reader), os.close(writer)
            time.sleep(0.1)
            process.send_signal(number)
            assert process.wait(100) == 0
        finally:
            process.kill()
    buffer = pickle.loads(model_file(tmp_path).with_name("replay_buffer.pkl").read_bytes())
    assert buffer.size() * buffer.n_envs == DQV.load(model_file(tmp_path)).num_timesteps > 1000


def test_a_signal_to_the_whole_group_cuts_an_evaluation_short(tmp_path):
    arguments = f"{WALK} --vec-env subproc -n 1000 --save-freq 49 --eval-freq 50 --eval-episodes 100000000"
    process = start(["setsid", *zoo("train", arguments)], tmp_path)
    wait_for(model_file(tmp_path).with_name("rl_model_49_steps.zip").exists, process)
    time.sleep(0.5)
    os.killpg(process.pid, signal.SIGTERM)
    finish(process)
    assert DQV.load(model_file(tmp_path)).num_timesteps in (49, 50)


def test_sigkill_at_any_moment_leaves_a_state_that_resumes(tmp_path):
    """Saving takes most of this run's time, so most kills land in it. SB3_DQV_KILLS sets their number."""
    rng, step = random.Random(0), 0
    arguments = f"{WALK} -n 1000000 -params normalize:True learning_starts:10"
    for run_id in range(1, int(os.environ.get("SB3_DQV_KILLS", 5)) + 2):
        process = start(zoo("train", f"{arguments} --save-freq 5"), tmp_path, PYTHONUNBUFFERED="1")
        wait_for(model_file(tmp_path, run_id).exists, process)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        output = finish(process, ok=False)
        assert run_id == 1 or (f"Resuming from step {step}," in output and "refill" not in output)
        # Look without repairing, so that the next process has to.
        folder = model_file(tmp_path, run_id).parent
        newest = {
            name: next(file for file in (folder / state.READY / name, folder / name) if file.exists())
            for name in ("Walk-v0.zip", "replay_buffer.pkl", "Walk-v0/vecnormalize.pkl")
        }
        model, buffer = DQV.load(newest["Walk-v0.zip"]), pickle.loads(newest["replay_buffer.pkl"].read_bytes())
        assert buffer.size() == model.num_timesteps > step
        statistics = pickle.loads(newest["Walk-v0/vecnormalize.pkl"].read_bytes())
        assert statistics.ret_rms.count == pytest.approx(model.num_timesteps, abs=0.01)
        step, arguments = model.num_timesteps, f"{WALK} -i {model_file(tmp_path, run_id)}"


def test_a_kill_between_two_renames_is_repaired(script, tmp_path, monkeypatch, capsys):
    replace = Path.replace

    def die_at_the_second_buffer(self, target):
        if target.name == "replay_buffer.pkl" and target.exists():
            raise SystemExit
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", die_at_the_second_buffer)
        script("train", f"{FRESH} --save-freq 50")
    script("train", f"{WALK} -i {model_file(tmp_path)} -n 10")
    assert "Resuming from step 100" in (output := capsys.readouterr().out) and "refill" not in output


def test_a_checkpoint_is_never_paired_with_a_later_buffer(script, tmp_path, capsys):
    script("train", f"{FRESH} --save-freq 150")
    script("train", f"{WALK} -i {model_file(tmp_path).with_name('rl_model_150_steps.zip')} -n 15")
    assert "another moment" in capsys.readouterr().out
    model = DQV.load(model_file(tmp_path, 2))
    model.load_replay_buffer(model_file(tmp_path, 2).with_name("replay_buffer.pkl"))
    assert (model.num_timesteps, model.replay_buffer.size()) == (165, 15)
    assert model.saved_normalization["ret_rms"].count == pytest.approx(165, abs=0.01)


def test_a_finished_run(script, tmp_path, capsys):
    script("train", FRESH)
    with pytest.raises(SystemExit):
        script("train", f"{WALK} -i {model_file(tmp_path)}")
    assert "has finished its 400 steps" in capsys.readouterr().out
    with pytest.raises(ValueError, match="has reached zero"):
        script("train", f"{WALK} -i {model_file(tmp_path)} -n 10")
    script("train", f"{WALK} -i {model_file(tmp_path)} -n 10 -params learning_rate:1e-4 gamma:0.5")
    model = DQV.load(model_file(tmp_path, 2))
    assert (model.num_timesteps, model.learning_rate, model.gamma, model.learning_starts) == (410, 1e-4, 0.5, 20)


def test_the_state_is_kept_by_the_clock_and_a_full_disk_does_not_end_the_run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stopping, "SAVE_SECONDS", 0)
    save, saved_steps = DQV.save_replay_buffer, []

    def fail_at_step_3(model, path):
        if model.num_timesteps == 3:
            raise OSError(28, "No space left on device")
        saved_steps.append(DQV.load(model_file(tmp_path)).num_timesteps if model_file(tmp_path).exists() else 0)
        save(model, path)

    monkeypatch.setattr(DQV, "save_replay_buffer", fail_at_step_3)
    script("train", f"{WALK} -n 5")
    assert saved_steps == [0, 1, 2, 4, 5] and "No space left" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("normalize", "saved_step"), [(False, 74), (True, 50)])
def test_a_nan_reward_costs_no_sound_state(script, tmp_path, normalize, saved_step):
    with pytest.raises(NonFiniteError, match="reward"):
        script("train", f"{WALK} -n 200 --save-freq 50 --env-kwargs fault:'reward' at:75 -params normalize:{normalize}")
    assert DQV.load(model_file(tmp_path)).num_timesteps == saved_step


def test_divergence_leaves_the_last_good_state(script, tmp_path):
    reckless = "learning_rate:1e9 learning_starts:50 max_grad_norm:None policy_kwargs:'dict(optimizer_class=th.optim.SGD)'"
    with pytest.raises(DivergenceError):
        script("train", f"{WALK} -n 500 --save-freq 50 -params {reckless}")
    assert np.isfinite(DQV.load(model_file(tmp_path)).policy.parameters_to_vector()).all()
