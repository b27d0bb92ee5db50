"""
The table and the figure of docs/results/minatar.md, from the rows that benchmarks/record.py has kept:

    python benchmarks/minatar_scores.py
"""

import matplotlib
import numpy as np
import pandas as pd
from claims import ARMS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from record import N_PARTS, RESULTS, read
from scipy import stats

from sb3_dqv.study.reporting.figures import COLOURS, STYLE

# DQN's training scores at 1M steps, as means of 30 seeds, from github.com/brett-daley/reg-duel-q
PUBLISHED = pd.Series({"Asterix": 24.7, "Breakout": 16.4, "Freeway": 55.5, "Seaquest": 18.0, "SpaceInvaders": 79.6})
MIN_SEEDS = 3  # for an interval


def summarize(runs: pd.DataFrame) -> None:
    """Each seed's geometric mean over the games of its score divided by DQN's, and over the seeds with a t interval."""
    for arm, of_arm in runs.groupby("arm"):
        scores = of_arm.pivot(index="seed", columns="game", values="last tenth").reindex(columns=PUBLISHED.index)
        logs = np.log(scores / PUBLISHED).mean(axis=1, skipna=False).dropna()
        print(f"\n{arm}, at most {of_arm['minutes'].max():.1f} minutes\n{scores.round(1).assign(ratio=np.exp(logs).round(2))}")
        print(f"Over {len(logs)} whole seeds: {np.exp(logs.mean()):.2f}")
        if len(logs) >= MIN_SEEDS:
            print("95% interval:", np.exp(stats.ttest_1samp(logs, 0).confidence_interval()).round(2))


def draw(runs: pd.DataFrame) -> None:
    figure, lines = Figure(figsize=(12, 2.9), layout="constrained"), {}
    for axes, (game, published) in zip(figure.subplots(1, len(PUBLISHED)), PUBLISHED.items(), strict=True):
        for _, run in runs[runs["game"] == game].iterrows():
            steps = (np.arange(N_PARTS) + 0.5) * run["steps"] / N_PARTS
            (lines[run["arm"]],) = axes.plot(steps, run["training"], color=COLOURS[ARMS.index(run["arm"])], linewidth=1.3)
        lines["published DQN at 1M steps"] = axes.axhline(published, color="grey", linestyle="--", linewidth=1.1)
        axes.set(title=game, xlabel="steps", ylabel="training score" if game == PUBLISHED.index[0] else None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(RESULTS / "minatar.png", dpi=120)


if __name__ == "__main__":
    matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
    all_runs = read("minatar").assign(game=lambda runs: runs["environment"].str.extract(r"/(\w+)-"))
    summarize(all_runs)
    draw(all_runs)
