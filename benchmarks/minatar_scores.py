"""
The tables and the figure of docs/results/minatar.md, from the rows that benchmarks/record.py has kept:

    python benchmarks/minatar_scores.py
"""

import matplotlib
import numpy as np
import pandas as pd
from claims import ARMS, PUBLISHED, read_games
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from record import N_PARTS, RESULTS
from scipy import stats

from sb3_dqv.study.reporting.figures import COLOURS, STYLE

MIN_SEEDS = 3  # for an interval
ENTRY = "DQV-Max"


def scores_of(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each arm and seed. Its ratio is the geometric mean over the games of the score divided by DQN's."""
    scores = runs.pivot(index=["arm", "seed"], columns="game", values="last tenth")
    return scores.assign(ratio=np.exp(np.log(scores / PUBLISHED[scores.columns]).mean(axis=1, skipna=False)))


def summarize(scores: pd.DataFrame) -> None:
    """Over the seeds that have all games: mean scores, and geometric means of the ratios with 95% t intervals."""
    print(scores.round(2).to_string())
    whole = scores.dropna()
    print(whole.drop(columns="ratio").groupby("arm").mean().round(1).to_string())
    logs = dict(list(np.log(whole["ratio"]).groupby("arm")))
    for arm, own in logs.items():
        print(f"{arm}, {len(own)} seeds: {np.exp(own.mean()):.2f}")
        if len(own) >= MIN_SEEDS:
            print("  interval:", np.exp(stats.ttest_1samp(own, 0).confidence_interval()).round(2))
            if arm != ENTRY:
                interval = stats.ttest_ind(logs[ENTRY], own, equal_var=False).confidence_interval()
                print(f"  {ENTRY} over it: {np.exp(logs[ENTRY].mean() - own.mean()):.2f}", np.exp(interval).round(2))


def draw(runs: pd.DataFrame) -> None:
    figure, lines = Figure(figsize=(12, 2.9), layout="constrained"), {}
    for axes, (game, published) in zip(figure.subplots(1, len(PUBLISHED)), PUBLISHED.items(), strict=True):
        for arm, seeds in runs[runs["game"] == game].groupby("arm"):
            steps, curves = (np.arange(N_PARTS) + 0.5) * seeds["steps"].iloc[0] / N_PARTS, np.stack(seeds["training"])
            (lines[arm],) = axes.plot(steps, curves.mean(axis=0), color=COLOURS[ARMS.index(arm)])
            axes.fill_between(
                steps, curves.min(axis=0), curves.max(axis=0), color=lines[arm].get_color(), alpha=0.15, linewidth=0
            )
        lines["published DQN at 1M steps"] = axes.axhline(published, color="grey", linestyle="--", linewidth=1.1)
        axes.set(title=game, xlabel="steps", ylabel="training score" if game == PUBLISHED.index[0] else None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(RESULTS / "minatar.png", dpi=120)


if __name__ == "__main__":
    matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
    entry, ablation, tuning = map(read_games, ("minatar", "minatar-ablation", "minatar-deepq"))
    print(scores_of(tuning).sort_values("ratio").round(2).to_string())
    summarize(scores_of(pd.concat([entry, ablation])))
    draw(entry)
