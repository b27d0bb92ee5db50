"""Training and scoring one run of a study, through the zoo."""

import argparse
import contextlib
import csv
import dataclasses
import io
import signal
import tempfile
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
import yaml
from filelock import FileLock
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_dqv import terminal, zoo
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.algorithms.storage import read_model_header
from sb3_dqv.errors import DivergenceError
from sb3_dqv.evaluation.value_bias import ValueBiasCallback
from sb3_dqv.files import write_text
from sb3_dqv.study import arms, records
from sb3_dqv.study.folder import (
    EPISODES,
    ERROR,
    EVALUATIONS,
    MODEL_SETTINGS,
    OUTPUT,
    RESULT,
    SETTINGS,
    VALUE_BIAS,
    Run,
    import_packages,
    write_json,
)
from sb3_dqv.study.running.foreign import ForeignManager
from sb3_dqv.study.running.scoring import MAX_EVAL_ENVS, RandomAgent, final_scores
from sb3_dqv.zoo import state
from sb3_dqv.zoo.manager import DQVManager

STOP_SIGNALS = terminal.stop_signals()


class EpisodeLog(BaseCallback):
    """Appends the step, the training seconds, the score and the length of each training episode, across interruptions."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file

    def _on_training_start(self) -> None:
        if not self.file.exists():
            self.file.write_text("step,seconds,score,length\n")
        header, *rows = self.file.read_text().splitlines()
        self._n_columns = len(header.split(","))  # a log goes on with the columns that it began with
        self._start = time.monotonic() - (float(rows[-1].split(",")[1]) if rows else 0)

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                with self.file.open("a", newline="") as file:
                    seconds, episode = f"{time.monotonic() - self._start:.3f}", info["episode"]
                    csv.writer(file).writerow((self.num_timesteps, seconds, episode["r"], episode["l"])[: self._n_columns])
        return True


class _RecordSettings(BaseCallback):
    def __init__(self, run: Run, file: Path, manager: Any) -> None:
        super().__init__()
        self.run, self.file, self.manager = run, file, manager

    def _on_training_start(self) -> None:
        blueprint = getattr(self.model.policy, "blueprint", None) or getattr(self.manager, "blueprint", None)
        write_json(self.file, records.of_model(self.run.algo, self.model, self.run.hyperparams, blueprint))

    def _on_step(self) -> bool:
        return True


def _rewind(folder: Path, step: int) -> None:
    """Drop what an earlier attempt logged after ``step``, where this one starts."""
    for file in (folder / EPISODES, folder / VALUE_BIAS):
        if file.exists():
            lines = [line for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]
            kept = [line for line in lines[1:] if int(line.split(",")[0]) <= step]
            write_text(file, "".join(lines[:1] + kept)) if kept else file.unlink()
    for file in folder.glob("*.monitor.csv"):
        if step == 0:
            file.unlink()
        elif file.name.count(".") == 2:  # the zoo would overwrite it, and its plots read every Monitor file
            file.replace(file.with_name(f"before-{step}.{file.name}"))


def _keep_evaluations(callback: EvalCallback, file: Path, step: int) -> None:
    with contextlib.suppress(OSError, EOFError, zipfile.BadZipFile), np.load(file) as saved:
        kept = saved["timesteps"] <= step
        callback.evaluations_timesteps = saved["timesteps"][kept].tolist()
        callback.evaluations_results = saved["results"][kept].tolist()
        callback.evaluations_length = saved["ep_lengths"][kept].tolist()
        callback.best_mean_reward = max(map(np.mean, callback.evaluations_results), default=-np.inf)  # type: ignore[assignment]


def _make_manager(run: Run, folder: Path, device: str, resume_from: Path | None) -> Any:
    config = folder / "hyperparams.yml"
    write_text(config, yaml.safe_dump({run.env: arms.spelled_out(run.algo, run.hyperparams, run.implied)}))
    arguments = argparse.Namespace(algo=run.algo, env=run.env, seed=run.seed, env_kwargs=run.hyperparams.get("env_kwargs"))
    manager = (DQVManager if run.algo in ALGORITHMS else ForeignManager)(
        arguments,
        run.algo,
        run.env,
        str(folder.parents[1]),
        eval_freq=run.evaluation["every"],
        n_eval_episodes=run.evaluation["episodes"],
        n_eval_envs=min(run.evaluation["episodes"], MAX_EVAL_ENVS),
        trained_agent=str(resume_from or ""),
        seed=run.seed,
        log_interval=-2,
        verbose=0,
        device=device,
        config=str(config),
    )
    manager.save_path, manager.params_path = str(folder), str(folder / run.env_name)
    manager.hidden_masks, manager.max_eval_steps = run.hidden_masks, run.evaluation.get("max_steps")
    manager.deterministic_eval = True  # the zoo explores on MiniGrid, each agent with the ε that it has reached
    return manager


def rehearse(runs: list[Run]) -> None:
    """Build the environment and the model of each arm once, and name the first that cannot be built."""
    for run in {run.cell: run for run in runs}.values():
        with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
            try:
                manager = _make_manager(run, run.folder(Path(root)), "cpu", None)
                manager.eval_freq = -1
                manager.setup_experiment()[0].env.close()
            except Exception as error:
                raise ValueError(f"{run.arm} on {run.env} cannot be built: {type(error).__name__}: {error}") from error


def _train(run: Run, folder: Path, device: str, stop_signals: tuple[int, ...]) -> int | None:
    """Return the signal that stopped the run early, if one did."""
    now = dataclasses.replace(run, registration=records.registration(run.env))
    if changes := now.changes_of_registration(run.registration):
        raise ValueError(f"The environment has changed since the study started: {'; '.join(changes)}.")
    state.finish_move(folder)
    model_file, ours = folder / f"{run.env_name}.zip", run.algo in ALGORITHMS
    step = read_model_header(model_file)["num_timesteps"] if ours and model_file.exists() else 0
    _rewind(folder, step)
    set_random_seed(run.seed)
    manager = _make_manager(run, folder, device, model_file if step else None)
    manager.stop_signals, manager.may_be_finished = stop_signals, True
    model, _ = manager.setup_experiment()

    evaluations = manager.stopper.callbacks if ours else manager.callbacks
    for callback in evaluations:
        if isinstance(callback, EvalCallback):
            _keep_evaluations(callback, folder / EVALUATIONS, step)
    if run.evaluation["value_bias"] and (ours or arms.is_dqn_like(run.algo)):
        every, n_episodes = run.evaluation["every"], run.evaluation["episodes"]
        eval_env, roll_on = manager.create_envs(manager.n_eval_envs, eval_env=True), run.evaluation["value_bias"] == "roll_on"
        log = folder / VALUE_BIAS
        evaluations.append(ValueBiasCallback(eval_env, every, n_episodes, log, 3 * n_episodes, roll_on=roll_on or None))
    manager.callbacks[:0] = [EpisodeLog(folder / EPISODES), _RecordSettings(run, folder / MODEL_SETTINGS, manager)]
    try:
        manager.learn(model)
    except DivergenceError as error:
        print(error)
        result = {"diverged": True, **final_scores(run, manager, RandomAgent(model.action_space, run.seed))}
    else:
        if ours and manager.stopper.signal is not None:
            return manager.stopper.signal
        result = final_scores(run, manager, model)
    write_json(folder / RESULT, {"n_timesteps": model.num_timesteps, **result})
    (folder / state.BUFFER).unlink(missing_ok=True)  # a finished run has no more use for its gigabytes
    return None


def execute(
    run: Run, root: Path, gym_packages: list[str], threads: int, device: str, stop_signals: tuple[int, ...] = STOP_SIGNALS
) -> int | None:
    """
    Bring a run to its end, or to the next of ``stop_signals``. A failure is recorded in the run's folder, not raised.

    :return: The signal that stopped it, if one did
    """
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in stop_signals:
        signal.signal(number, interrupt)
    folder = run.folder(root)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # A second study on the same folder waits here, and then finds the run finished.
        with FileLock(folder / ".lock"):
            if run.status(root) == "finished" or run.differences(root):
                return None
            write_json(folder / SETTINGS, dataclasses.asdict(run))
            (folder / ERROR).unlink(missing_ok=True)
            with (
                (folder / OUTPUT).open("a", 1, "utf-8") as log,
                contextlib.redirect_stdout(log),
                contextlib.redirect_stderr(log),
            ):
                try:
                    zoo.register()
                    import_packages(gym_packages)
                    th.set_num_threads(threads)
                    return _train(run, folder, device, stop_signals)
                except Exception as error:
                    traceback.print_exc()
                    write_text(folder / ERROR, f"{type(error).__name__}: {error}\n")
                    return None
    except KeyboardInterrupt:
        return received[0] if received else signal.SIGINT
