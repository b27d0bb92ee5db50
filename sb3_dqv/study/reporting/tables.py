"""The tables of a report."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_dqv.evaluation import reference
from sb3_dqv.study.reporting import statistics
from sb3_dqv.study.reporting.results import WINDOW, Results

ALPHA = 0.05


@dataclass
class Table:
    """
    :param name: Of its CSV file
    :param marks: A CSS class for some cells, by row number and column
    """

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    marks: dict[tuple[int, str], str] = field(default_factory=dict)

    def write_csv(self, folder: Path) -> None:
        def as_text(value: Any) -> Any:  # a spreadsheet would run such a name as a formula
            return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

        self.data.map(as_text).to_csv(folder / f"{self.name}.csv", index=False, float_format="%.8g")


def final_scores(results: Results) -> Table:
    rows: list[dict[str, Any]] = []
    marks = {}
    for env in results.envs:
        scores = results.final_scores(env)
        podium = dict(zip(sorted({s.mean() for s in scores.values()}, reverse=True), ("best", "second"), strict=False))
        for arm, sample in scores.items():
            if rank := podium.get(sample.mean(), ""):
                marks[len(rows), "mean"] = rank
            low, high = statistics.bootstrap_interval(sample)
            spread = sample.std(ddof=1) if len(sample) > 1 else np.nan
            rows.append(
                {"environment": env, "arm": arm, "seeds": len(sample), "mean": sample.mean(), "rank": rank, "std": spread}
                | {"median": np.median(sample), "IQM": statistics.interquartile_mean(sample), "IQM low": low, "IQM high": high}
            )
    caption = (
        "Each seed counts with the mean score of its final model, which plays greedily, or by the no-op regime on Atari. "
        "IQM is the interquartile mean over seeds, with its 95% bootstrap interval; with under ten seeds that interval is "
        "too narrow."
    )
    return Table("final_scores", "Final scores", caption, pd.DataFrame(rows), marks)


def beside_table_i(results: Results) -> Table:
    rows = []
    for env in results.envs:
        if (published := reference.table_row(env)) is not None:
            own = {arm: sample.mean() for arm, sample in results.final_scores(env).items()}
            rows.append({"environment": env, **own, **{f"Table I {name}": score for name, score in published.items()}})
    caption = "This study's mean scores beside Table I of the DQV paper."
    if any(row["Table I DQV-Max"] is None for row in rows):
        caption += f" {reference.MISPRINT}"
    return Table("table_i", "Beside Table I", caption, pd.DataFrame(rows))


def human_normalized(results: Results) -> Table:
    games = [env for env in results.envs if reference.table_row(env) and len(results.final_scores(env)) == len(results.arms)]
    rows = []
    for arm in results.arms if games else []:
        strata: Any = [[reference.human_normalized(env, score) for score in results.final_scores(env)[arm]] for env in games]
        low, high = statistics.bootstrap_interval(*strata)
        iqm = statistics.interquartile_mean(np.concatenate(strata))
        rows.append({"arm": arm, "games": len(games), "IQM": iqm, "IQM low": low, "IQM high": high})
    caption = (
        "Over the games that every arm has finished, with a bootstrap stratified by game. Table I's random player has 0 and "
        "its human 1. Those are the older human scores (Pong 9.3, where later papers use 14.6)."
    )
    return Table("human_normalized", "Human-normalised scores", caption, pd.DataFrame(rows))


def _pairwise(samples: dict[str, dict[str, Any]], name: str, title: str) -> Table:
    rows = []
    for env, by_arm in samples.items():
        pairs = list(itertools.combinations([arm for arm, sample in by_arm.items() if len(sample)], 2))
        tests = [statistics.mann_whitney(by_arm[first], by_arm[second]) for first, second in pairs]
        for (first, second), (u, p), adjusted in zip(pairs, tests, statistics.holm([p for _, p in tests]), strict=True):
            share = u / (len(by_arm[first]) * len(by_arm[second]))
            rows.append({"environment": env, "A": first, "B": second, "P(A > B)": share, "U": u, "p": p, "p (Holm)": adjusted})
    marks = {(i, "p (Holm)"): "significant" for i, row in enumerate(rows) if row["p (Holm)"] <= ALPHA}
    caption = (
        "Two-sided Mann-Whitney U tests over seeds, with Holm's correction within each environment. Bold marks p ≤ 0.05, "
        "which fewer than four seeds per arm cannot reach."
    )
    return Table(name, title, caption, pd.DataFrame(rows), marks)


def score_tests(results: Results) -> Table:
    return _pairwise({env: results.final_scores(env) for env in results.envs}, "score_tests", "Tests of the final scores")


def steps_to_score(results: Results) -> Table:
    rows = []
    for env in results.envs:
        target = results.target_score(env)
        for arm, runs in results.by_arm(env):
            finished = [run for run in runs if run.status == "finished"]
            if finished:
                steps = np.array([run.steps_to(target) for run in finished])
                areas = [run.training_score() for run in finished if len(run.episodes)]
                rows.append(
                    {"environment": env, "arm": arm, "target": target, "seeds": len(steps)}
                    | {"reached": int(np.isfinite(steps).sum()), "median steps": np.median(steps)}
                    | {"median training score": np.median(areas) if areas else np.nan}
                )
    caption = (
        f"Steps until the mean of {WINDOW} training episodes first reaches the target; ∞ if half the seeds never do. Without "
        "a target_score in the study, the target lies three quarters of the way from the first episodes to the best arm's "
        "last. The training score is a run's mean over all its steps."
    )
    return Table("steps_to_score", "Steps to reach a score", caption, pd.DataFrame(rows))


def speed_tests(results: Results) -> Table:
    samples = {
        env: {
            # A run that never reaches the target ranks behind all that do.
            arm: [min(run.steps_to(target), 1e18) for run in runs if run.status == "finished"]
            for arm, runs in results.by_arm(env)
        }
        for env, target in zip(results.envs, map(results.target_score, results.envs), strict=True)
    }
    return _pairwise(samples, "speed_tests", "Tests of the steps to reach the score")


def _final_bias(results: Results, env: str) -> dict[str, pd.DataFrame]:
    columns = {"mean_max_q": "max Q", "mean_v": "V", "mean_return": "true return"}
    frames = {}
    for arm, runs in results.by_arm(env):
        frame = pd.DataFrame({label: [run.final_bias(column) for run in runs] for column, label in columns.items()})
        frames[arm] = frame.assign(overestimate=frame["max Q"] - frame["true return"]).dropna(subset="overestimate")
    return frames


def value_bias(results: Results) -> Table:
    rows = [
        {"environment": env, "arm": arm, "seeds": len(frame), **frame.median().to_dict()}
        for env in results.envs
        for arm, frame in _final_bias(results, env).items()
        if len(frame)
    ]
    caption = "Medians over seeds for the finished agents. The overestimate is each seed's max Q less its true return."
    return Table("value_bias", "Value bias at the end", caption, pd.DataFrame(rows))


def bias_tests(results: Results) -> Table:
    samples = {env: {arm: frame["overestimate"] for arm, frame in _final_bias(results, env).items()} for env in results.envs}
    return _pairwise(samples, "bias_tests", "Tests of the overestimate")


def grid_search(results: Results) -> Table:
    searched = results.grid[results.grid["grid point"] != ""].reset_index(drop=True)
    marks = {(int(i), "mean score"): "best" for i in np.flatnonzero(searched["chosen"])}
    caption = (
        "Mean final score over all arms. The rest of the report shows each environment at its chosen point. The same seeds "
        "chose it, so confirm it on new ones."
    )
    return Table("grid", "Grid search", caption, searched, marks)


def every_run(results: Results) -> Table:
    rows = [
        {"environment": result.run.env, "arm": result.run.arm, "grid point": result.run.grid_point, "seed": result.run.seed}
        | {"status": result.status, "score": result.score, "max Q": result.final_bias("mean_max_q")}
        | {"true return": result.final_bias("mean_return"), "error": result.error}
        for result in results.all
    ]
    data = pd.DataFrame(rows).sort_values(["environment", "arm", "grid point", "seed"], ignore_index=True)
    unused = [column for column in ("grid point", "error") if not data[column].any()]
    return Table("runs", "Every run", "One row for each run of the study.", data.drop(columns=unused))


def hyperparameters(results: Results) -> Table:
    cells = {(run.env, run.arm): run for run in results.study.runs if run.grid_point == results.grid_points[run.env]}
    rows = [
        {"environment": env, "arm": arm, "settings": ", ".join(f"{key}: {value}" for key, value in run.hyperparams.items())}
        for (env, arm), run in cells.items()
    ]
    return Table("settings", "Settings", "Each arm's zoo entry. All else is the class's default.", pd.DataFrame(rows))
