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


def _without_unused(data: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return data.drop(columns=[column for column in columns if column in data and not data[column].any()])


def final_scores(results: Results) -> Table:
    rows: list[dict[str, Any]] = []
    marks = {}
    for env in results.envs:
        scores = results.final_scores(env)
        means = {sample.mean() for arm, sample in scores.items() if (env, arm) not in results.incomplete}
        podium = dict(zip(sorted(means, reverse=True), ("best", "second"), strict=False))
        diverged = {arm: sum(run.outcome.diverged for run in runs) for arm, runs in results.by_arm(env)}
        for arm, sample in scores.items():
            if rank := "" if (env, arm) in results.incomplete else podium.get(sample.mean(), ""):
                marks[len(rows), "mean"] = rank
            low, high = statistics.bootstrap_interval(sample)
            spread = sample.std(ddof=1) if len(sample) > 1 else np.nan
            rows.append(
                {"environment": env, "arm": arm, "seeds": len(sample), "diverged": diverged[arm]}
                | {"mean": sample.mean(), "rank": rank, "std": spread}
                | {"median": np.median(sample), "IQM": statistics.interquartile_mean(sample), "IQM low": low, "IQM high": high}
            )
    caption = (
        "Each seed counts with the mean score of its final model, which plays greedily, or by the no-op regime on Atari. "
        "A seed that diverged counts with the lowest score on its environment, that of random play included. An arm "
        "with a seed that diverged or failed gets no rank. IQM is the interquartile mean over seeds, with its 95% bootstrap "
        "interval; with under ten seeds that interval is too narrow."
    )
    return Table("final_scores", "Final scores", caption, _without_unused(pd.DataFrame(rows), "diverged"), marks)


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


def _scored_by_all(results: Results) -> dict[str, dict[str, np.ndarray]]:
    return {env: scores for env in results.envs if len(scores := results.final_scores(env)) == len(results.arms)}


def _iqm_over(strata: list[Any]) -> dict[str, float]:
    low, high = statistics.bootstrap_interval(*strata)
    return {"IQM": statistics.interquartile_mean(np.concatenate(strata)), "IQM low": low, "IQM high": high}


def aggregate(results: Results) -> Table:
    tasks, normalized = _scored_by_all(results), []
    for env, by_arm in tasks.items() if len(tasks) > 1 else ():
        pooled = np.concatenate(list(by_arm.values()))
        low, high = results.study.score_ranges.get(env, (pooled.min(), pooled.max()))
        normalized.append({arm: (sample - low) / ((high - low) or 1) for arm, sample in by_arm.items()})
    rows = [
        {"arm": arm, "environments": len(tasks), **_iqm_over([task[arm] for task in normalized])}
        for arm in (results.arms if normalized else ())
    ]
    caption = (
        "Over the environments that every arm has finished, with a bootstrap stratified by environment. The ends of an "
        "environment's score_range count as 0 and 1. Without one, its lowest and its highest final score do, so that these "
        "numbers compare this study's arms and nothing else."
    )
    return Table("aggregate", "Over all environments", caption, pd.DataFrame(rows))


def _improvement(*pairs: Any) -> dict[str, float]:
    return dict(zip(("P(A > B)", "P low", "P high"), statistics.probability_of_improvement(*pairs), strict=True))


def improvement(results: Results) -> Table:
    scores, rows = [results.final_scores(env) for env in results.envs], []
    for first, second in itertools.combinations(results.arms, 2):
        if len(pairs := [(task[first], task[second]) for task in scores if first in task and second in task]) > 1:
            rows.append({"A": first, "B": second, "environments": len(pairs), **_improvement(*pairs)})
    caption = (
        "The chance that a run of A ends above one of B, as the mean over environments, with its uncorrected 95% interval."
    )
    return Table("improvement", "Probability of improvement", caption, pd.DataFrame(rows))


def human_normalized(results: Results) -> Table:
    games = {env: scores for env, scores in _scored_by_all(results).items() if reference.table_row(env)}
    rows = []
    for arm in results.arms if games else []:
        strata = [[reference.human_normalized(env, score) for score in scores[arm]] for env, scores in games.items()]
        rows.append({"arm": arm, "games": len(games), **_iqm_over(strata)})
    caption = (
        "Over the games that every arm has finished, with a bootstrap stratified by game. Table I's random player has 0 and "
        "its human 1. Those are the older human scores (Pong 9.3, where later papers use 14.6)."
    )
    return Table("human_normalized", "Human-normalised scores", caption, pd.DataFrame(rows))


def _pairwise(samples: dict[str, dict[str, Any]], name: str, title: str, meaning: str) -> Table:
    rows = []
    for env, by_arm in samples.items():
        by_arm = {arm: np.minimum(np.asarray(sample), 1e300) for arm, sample in by_arm.items() if len(sample)}  # ∞ ties with ∞
        pairs = list(itertools.combinations(by_arm, 2))
        tests = [statistics.mann_whitney(by_arm[first], by_arm[second]) for first, second in pairs]
        for (first, second), (u, p), adjusted in zip(pairs, tests, statistics.holm([p for _, p in tests]), strict=True):
            chance = _improvement((by_arm[first], by_arm[second]))
            rows.append({"environment": env, "A": first, "B": second, **chance, "U": u, "p": p, "p (Holm)": adjusted})
    marks = {(i, "p (Holm)"): "significant" for i, row in enumerate(rows) if row["p (Holm)"] <= ALPHA}
    caption = (
        "Two-sided Mann-Whitney U tests over seeds, with Holm's correction within each environment. Bold marks p ≤ 0.05, "
        "which fewer than four seeds per arm cannot reach. "
        f"P(A > B) is the chance that a run of A {meaning} than one of B. P low and P high bound it at 95%, uncorrected."
    )
    return Table(name, title, caption, pd.DataFrame(rows), marks)


def score_tests(results: Results) -> Table:
    samples = {env: results.final_scores(env) for env in results.envs}
    return _pairwise(samples, "score_tests", "Tests of the final scores", "scores more")


def steps_to_score(results: Results) -> Table:
    rows = []
    for env in results.envs:
        target = results.target_score(env)
        for arm, runs in results.by_arm(env):
            finished = [run for run in runs if run.has_ended]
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
        env: {arm: [run.steps_to(target) for run in runs if run.has_ended] for arm, runs in results.by_arm(env)}
        for env, target in zip(results.envs, map(results.target_score, results.envs), strict=True)
    }
    return _pairwise(samples, "speed_tests", "Tests of the steps to reach the score", "needs more steps")


def _final_bias(results: Results, env: str) -> dict[str, pd.DataFrame]:
    columns = {"mean_max_q": "max Q", "mean_v": "V", "mean_return": "true return"}
    frames = {}
    for arm, runs in results.by_arm(env):
        ended = [run for run in runs if run.has_ended]
        frame = pd.DataFrame({label: [run.final_bias(column) for run in ended] for column, label in columns.items()})
        frame["overestimate"] = np.where(
            [run.outcome.diverged for run in ended], np.inf, frame["max Q"] - frame["true return"]
        )
        if len(frame) and frame["overestimate"].notna().all():  # which seeds have a number depends on how they fared
            frames[arm] = frame
    return frames


def value_bias(results: Results) -> Table:
    rows = [
        {"environment": env, "arm": arm, "seeds": len(frame), **frame.median().to_dict()}
        for env in results.envs
        for arm, frame in _final_bias(results, env).items()
    ]
    caption = (
        "Medians over seeds for the finished agents. The overestimate is each seed's max Q less its true return, and ∞ if it "
        "diverged. An arm is missing if truncation left any of its seeds without a complete return."
    )
    return Table("value_bias", "Value bias at the end", caption, pd.DataFrame(rows))


def bias_tests(results: Results) -> Table:
    samples = {env: {arm: frame["overestimate"] for arm, frame in _final_bias(results, env).items()} for env in results.envs}
    return _pairwise(samples, "bias_tests", "Tests of the overestimate", "overestimates more")


def _grid(name: str, title: str, caption: str, points: pd.DataFrame) -> Table:
    searched = points[points["grid point"] != ""].reset_index(drop=True)
    return Table(name, title, caption, searched, {(int(i), "mean score"): "best" for i in np.flatnonzero(searched["chosen"])})


def grid_search(results: Results) -> Table:
    caption = (
        "Mean final score over all arms. The rest of the report shows each environment at its chosen point. The same seeds "
        "chose it, so confirm it on new ones, or set tuning_seeds."
    )
    return _grid("grid", "Grid search", caption, results.choice.joint)


def tuning(results: Results) -> Table:
    caption = (
        "Mean final score on the tuning seeds. The rest of the report shows each arm at its chosen point, on other seeds."
    )
    return _grid("tuning", "Each arm's grid search", caption, results.choice.by_arm)


def every_run(results: Results) -> Table:
    rows = [
        {"environment": result.run.env, "arm": result.run.arm, "grid point": result.run.grid_point, "seed": result.run.seed}
        | {"tuning": result.run.tunes, "status": result.status, "score": result.score, "episodes cut": result.outcome.n_cut}
        | {"max Q": result.final_bias("mean_max_q"), "true return": result.final_bias("mean_return"), "error": result.error}
        for result in results.all
    ]
    data = pd.DataFrame(rows).sort_values(["environment", "arm", "grid point", "seed"], ignore_index=True)
    data = _without_unused(data, "grid point", "tuning", "episodes cut", "error")
    return Table("runs", "Every run", "One row for each run of the study.", data)


def _as_written(values: list[Any]) -> Any:
    texts = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in values]
    return values[0] if len(values) == 1 and type(values[0]) is int else " or ".join(texts) or None


def hyperparameters(results: Results) -> Table:
    rows: list[dict[str, Any]] = []
    for env in results.envs:
        unequal = results.unequal_settings(env)
        for name, by_arm in results.settings(env).items():
            values = {arm: _as_written(by_arm.get(arm, [])) for arm in results.arms}
            rows.append({"environment": env, "setting": name, "differs": name in unequal, **values})
    marks = {(i, column): "differs" for i, row in enumerate(rows) if row["differs"] for column in ("setting", *results.arms)}
    caption = "Read from the models themselves. A dash stands where an algorithm has no such setting."
    return Table("settings", "Settings", caption, pd.DataFrame(rows, dtype=object), marks)
