"""What the runs of a study have logged so far."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_dqv.evaluation.value_bias import ValueBias
from sb3_dqv.study import records
from sb3_dqv.study.folder import EPISODES, EVALUATIONS, MODEL_SETTINGS, VALUE_BIAS, Run, Study, read_json
from sb3_dqv.study.scores import Choice, Outcome, read_outcomes

WINDOW = 10  # training episodes in a running mean


def _read_log(file: Path, columns: list[str]) -> pd.DataFrame:
    """The whole lines of a CSV file that may be growing."""
    text = file.read_text().rpartition("\n")[0] if file.exists() else ""
    return pd.read_csv(io.StringIO(text or ",".join(columns)), dtype=float)


def _read_evaluations(file: Path) -> pd.Series:
    with contextlib.suppress(OSError, EOFError, zipfile.BadZipFile), np.load(file) as saved:  # a run may be writing it
        return pd.Series(saved["results"].mean(axis=1), saved["timesteps"])
    return pd.Series(dtype=float)


@dataclass
class RunResult:
    """
    :param episodes: ``step``, ``seconds``, ``episode``, ``score`` and its running mean ``smooth``, by training episode
    :param bias: ``step`` and the fields of ``ValueBias``
    :param greedy: The mean score of each evaluation during training, by step
    :param settings: What the model had; empty before the run has begun
    """

    run: Run
    status: str
    error: str
    outcome: Outcome
    episodes: pd.DataFrame
    bias: pd.DataFrame
    greedy: pd.Series
    settings: dict[str, Any]

    @classmethod
    def read(cls, run: Run, root: Path, outcome: Outcome) -> "RunResult":
        folder, status, error = run.folder(root), run.status(root), run.error(root)
        if differences := run.differences(root):
            folder, status, error = folder / "not-read", "left out", f"Made with other settings: {'; '.join(differences)}"
        elif outcome.diverged:
            status, error = "diverged", ""
        episodes = _read_log(folder / EPISODES, ["step", "seconds", "score"])
        episodes["episode"] = np.arange(1, len(episodes) + 1)
        episodes["smooth"] = episodes["score"].rolling(WINDOW, min_periods=1).mean()
        bias, settings = _read_log(folder / VALUE_BIAS, ["step", *ValueBias._fields]), {}
        if (folder / MODEL_SETTINGS).exists():
            settings = read_json(folder / MODEL_SETTINGS)
        elif status == "finished":
            settings = records.of_model_file(run.algo, folder / f"{run.env_name}.zip", run.hyperparams)
        return cls(run, status, error, outcome, episodes, bias, _read_evaluations(folder / EVALUATIONS), settings)

    @property
    def score(self) -> float:
        """What it counts with once it has finished or diverged, else NaN."""
        return self.outcome.score

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "diverged")

    def final_bias(self, column: str) -> float:
        return float(self.bias[column].iloc[-1]) if self.status == "finished" and len(self.bias) else np.nan

    def steps_to(self, target: float) -> float:
        """The step at which the mean of a whole window of training episodes first reached ``target``, else infinity."""
        reached = self.episodes["step"][(self.episodes["smooth"] >= target) & (self.episodes["episode"] >= WINDOW)]
        return float(reached.iloc[0]) if len(reached) else np.inf

    def training_score(self) -> float:
        """The mean over episodes, weighted by length so that short early ones do not outvote long late ones."""
        # Older logs have no lengths. With one environment, the gaps between the episodes' ends are the same.
        lengths = self.episodes["length"] if "length" in self.episodes else np.diff(self.episodes["step"], prepend=0)
        return float(np.average(self.episodes["score"], weights=lengths))

    def curve(self, axis: str, grid: np.ndarray) -> np.ndarray:
        """The running mean score at each point of ``grid``; NaN before the first episode's end and after the run's."""
        x, smooth = self.episodes[axis].to_numpy(), self.episodes["smooth"].to_numpy()
        if len(x) == 0:
            return np.full(len(grid), np.nan)
        end = self.run.n_timesteps if axis == "step" and self.status == "finished" else x[-1]
        return np.where((grid >= x[0]) & (grid <= end), np.interp(grid, x, smooth), np.nan)


class Results:
    """
    A study's results. Where it has a grid, each arm is shown at the one point that ``choice`` gives it.

    :param root: The study's folder
    """

    def __init__(self, root: Path) -> None:
        self.study = Study.open(root)
        runs, outcomes = self.study.runs, read_outcomes(self.study.runs, root)
        self.choice = Choice(runs, outcomes)
        self.all = [
            RunResult.read(run, root, outcome)
            for run, outcome in zip(runs, outcomes, strict=True)
            if self.choice.makes(run) or run.status(root) != "waiting"
        ]
        self.envs = list(dict.fromkeys(run.env for run in runs))
        self.arms = list(dict.fromkeys(run.arm for run in runs))
        self.incomplete: set[tuple[str, str]] = set()  # the environments and arms with a run that went wrong
        self._shown: dict[tuple[str, str], list[RunResult]] = {}
        for result in (result for result in self.all if self.choice.reports(result.run)):
            if result.status in ("failed", "left out", "diverged"):
                self.incomplete.add((result.run.env, result.run.arm))
            if result.status not in ("failed", "left out"):
                self._shown.setdefault((result.run.env, result.run.arm), []).append(result)

    def by_arm(self, env: str) -> Iterator[tuple[str, list[RunResult]]]:
        """Each arm's runs on an environment, without those that failed."""
        return ((arm, self._shown.get((env, arm), [])) for arm in self.arms)

    def final_scores(self, env: str) -> dict[str, np.ndarray]:
        """The scores of each arm that has runs that have ended."""
        scores = {arm: [run.score for run in runs if np.isfinite(run.score)] for arm, runs in self.by_arm(env)}
        return {arm: np.array(values) for arm, values in scores.items() if values}

    def settings(self, env: str) -> dict[str, dict[str, list[Any]]]:
        """By setting and by arm, the different values that its models had."""
        found: dict[str, dict[str, list[Any]]] = {}
        for arm, runs in self.by_arm(env):
            for name, value in (pair for run in runs for pair in run.settings.items()):
                values = found.setdefault(name, {}).setdefault(arm, [])
                values += [] if value in values else [value]
        return dict(sorted(found.items()))

    def unequal_settings(self, env: str) -> list[str]:
        """Those that two runs both have, with different values."""
        pooled = {
            name: [value for values in by_arm.values() for value in values] for name, by_arm in self.settings(env).items()
        }
        return [name for name, values in pooled.items() if values.count(values[0]) < len(values)]

    def target_score(self, env: str) -> float:
        """The study's target, or else three quarters of the way from the first episodes to the best arm's last."""
        if env in self.study.target_scores:
            return self.study.target_scores[env]
        curves = [[run.episodes["smooth"] for run in runs if len(run.episodes)] for _, runs in self.by_arm(env)]
        if not any(curves):
            return np.nan
        first = np.median([curve.iloc[0] for arm in curves for curve in arm])
        last = max(np.median([curve.iloc[-1] for curve in arm]) for arm in curves if arm)
        digits = 2 - math.floor(math.log10(abs(last - first) or 1))  # three of the distance, however far both lie from 0
        return round(float(first + 0.75 * (last - first)), digits)
