"""Each run's final score, and the grid points that those scores choose. Running and reporting must agree on both."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_dqv.errors import DivergenceError
from sb3_dqv.study.folder import RESULT, Run, read_json


class Outcome(NamedTuple):
    """
    :param score: NaN unless the run has finished
    :param n_cut: Final episodes that only our limit on their length ended
    """

    score: float = math.nan
    diverged: bool = False
    n_cut: int = 0


def _outcome(run: Run, root: Path) -> Outcome:
    if run.differences(root):
        return Outcome()
    if run.status(root) != "finished":  # format 1 recorded a divergence as a failure
        return Outcome(diverged=run.error(root).startswith(DivergenceError.__name__))
    result = read_json(run.folder(root) / RESULT)
    return Outcome(float(np.mean(result["scores"])), result.get("diverged", False), result.get("n_cut", 0))


def read_outcomes(runs: list[Run], root: Path) -> list[Outcome]:
    """A run that diverged counts, with the lowest score on its environment. Its own is that of random play."""
    outcomes = [_outcome(run, root) for run in runs]
    peers: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for run, outcome in zip(runs, outcomes, strict=True):
        peers[run.env, run.tunes] += [] if math.isnan(outcome.score) else [outcome.score]
    return [
        outcome._replace(score=min(peers[run.env, run.tunes], default=math.nan)) if outcome.diverged else outcome
        for run, outcome in zip(runs, outcomes, strict=True)
    ]


def _ranked(scores: pd.DataFrame, within: list[str], counted: str) -> pd.DataFrame:
    """The mean score of each grid point. Points with more scores come first, so that a failure flatters none."""
    points = scores.groupby([*within, "grid point"], sort=False)["score"].agg(["mean", "count"]).reset_index()
    best = points.sort_values(["count", "mean"], ascending=False, kind="stable").drop_duplicates(within).index
    return points.assign(chosen=points.index.isin(best)).rename(columns={"mean": "mean score", "count": counted})


class Choice:
    """
    The grid point at which each arm is reported: its own best on the tuning seeds, or without them the best for all arms.

    ``by_arm`` and ``joint`` rank the points for the two cases.
    """

    def __init__(self, runs: list[Run], outcomes: list[Outcome]) -> None:
        rows = [(run.env, run.arm, run.grid_point, run.tunes, each.score) for run, each in zip(runs, outcomes, strict=True)]
        scores = pd.DataFrame(rows, columns=["environment", "arm", "grid point", "tunes", "score"])
        arm = ["environment", "arm"]
        untuned = scores[~scores.groupby(arm)["tunes"].transform("any")]
        self.by_arm = _ranked(scores[scores["tunes"]], arm, "seeds scored")
        means = untuned.groupby([*arm, "grid point"], sort=False)["score"].mean().reset_index()
        self.joint = _ranked(means, ["environment"], "arms scored")
        at_joint = means.merge(self.joint[self.joint["chosen"]], on=["environment", "grid point"])
        # An arm from another study file may not have run at the joint point.
        tables = (_ranked(untuned, arm, "seeds").query("chosen"), at_joint, self.by_arm.query("chosen"))
        self.points = {(env, name): point for table in tables for env, name, point in table[[*arm, "grid point"]].to_numpy()}
        self._tuned = {(run.env, run.arm) for run in runs if run.tunes}

    def makes(self, run: Run) -> bool:
        """False for a run at a point that its arm's tuning has not chosen."""
        return run.tunes or (run.env, run.arm) not in self._tuned or self.reports(run)

    def reports(self, run: Run) -> bool:
        return not run.tunes and run.grid_point == self.points[run.env, run.arm]


def runs_to_make(runs: list[Run], root: Path) -> list[Run]:
    """All runs, except those that wait for tuning to end or that it has not chosen."""
    tuning = [run for run in runs if run.tunes]
    if not tuning:
        return runs
    if any(run.status(root) not in ("finished", "failed") for run in tuning):
        return tuning
    return tuning + list(filter(Choice(tuning, read_outcomes(tuning, root)).reports, runs))


def one_point_each(runs: list[Run]) -> list[Run]:
    """As many runs of each kind as a whole study makes, whatever its tuning chooses."""
    return list(filter(Choice(runs, [Outcome()] * len(runs)).makes, runs))
