"""What the runs of a study have logged so far."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_dqv.evaluation.value_bias import ValueBias
from sb3_dqv.study.folder import EPISODES, RESULT, VALUE_BIAS, Run, Study

WINDOW = 10  # training episodes in a running mean


def _read_log(file: Path, columns: list[str]) -> pd.DataFrame:
    """The whole lines of a CSV file that may be growing."""
    text = file.read_text().rpartition("\n")[0] if file.exists() else ""
    return pd.read_csv(io.StringIO(text or ",".join(columns)), dtype=float)


@dataclass
class RunResult:
    """
    :param episodes: ``step``, ``seconds``, ``episode``, ``score`` and its running mean ``smooth``, by training episode
    :param bias: ``step`` and the fields of ``ValueBias``
    :param score: The finished agent's mean score, else NaN
    """

    run: Run
    status: str
    error: str
    episodes: pd.DataFrame
    bias: pd.DataFrame
    score: float

    @classmethod
    def read(cls, run: Run, root: Path) -> "RunResult":
        folder, status, error = run.folder(root), run.status(root), run.error(root)
        if differences := run.differences(root):
            folder, status, error = folder / "not-read", "left out", f"Made with other settings: {'; '.join(differences)}"
        episodes = _read_log(folder / EPISODES, ["step", "seconds", "score"])
        episodes["episode"] = np.arange(1, len(episodes) + 1)
        episodes["smooth"] = episodes["score"].rolling(WINDOW, min_periods=1).mean()
        score = float(np.mean(json.loads((folder / RESULT).read_bytes())["scores"])) if status == "finished" else np.nan
        return cls(run, status, error, episodes, _read_log(folder / VALUE_BIAS, ["step", *ValueBias._fields]), score)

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
    A study's results. Where it has a grid, each environment is shown at one point: the best for all arms jointly.

    :param root: The study's folder
    """

    def __init__(self, root: Path) -> None:
        self.study = Study.open(root)
        self.all = [RunResult.read(run, root) for run in self.study.runs]
        self.envs = list(dict.fromkeys(run.env for run in self.study.runs))
        self.arms = list(dict.fromkeys(run.arm for run in self.study.runs))
        self.grid = self._rank_grid()
        chosen = self.grid[self.grid["chosen"]]
        self.grid_points = dict(zip(chosen["environment"], chosen["grid point"], strict=True))
        self._shown: dict[tuple[str, str], list[RunResult]] = {}
        for result in self.all:
            if result.run.grid_point == self.grid_points[result.run.env] and result.status not in ("failed", "left out"):
                self._shown.setdefault((result.run.env, result.run.arm), []).append(result)

    def _rank_grid(self) -> pd.DataFrame:
        """Each point's final score, averaged over seeds and then arms. Points with a score for more arms come first."""
        rows = [(result.run.env, result.run.grid_point, result.run.arm, result.score) for result in self.all]
        scores = pd.DataFrame(rows, columns=["environment", "grid point", "arm", "score"])
        by_arm = scores.groupby(["environment", "grid point", "arm"], sort=False)["score"].mean()
        points = by_arm.groupby(["environment", "grid point"], sort=False).agg(["mean", "count"]).reset_index()
        best = points.sort_values(["count", "mean"], ascending=False, kind="stable").drop_duplicates("environment").index
        return points.assign(chosen=points.index.isin(best)).rename(columns={"mean": "mean score", "count": "arms scored"})

    def by_arm(self, env: str) -> Iterator[tuple[str, list[RunResult]]]:
        """Each arm's runs on an environment, without those that failed."""
        return ((arm, self._shown.get((env, arm), [])) for arm in self.arms)

    def final_scores(self, env: str) -> dict[str, np.ndarray]:
        """The scores of each arm that has finished runs."""
        scores = {arm: [run.score for run in runs if run.status == "finished"] for arm, runs in self.by_arm(env)}
        return {arm: np.array(values) for arm, values in scores.items() if values}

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
