"""
The figure and the table of docs/results/precision.md, from the rows that benchmarks/record.py has kept:

    python benchmarks/precision.py
"""

import matplotlib
import numpy as np
import pandas as pd
from claims import MEASURES
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from record import RESULTS, read

from sb3_dqv.study.reporting import statistics
from sb3_dqv.study.reporting.figures import COLOURS, STYLE

ARMS = ["DQV (float32)", "DQV (bfloat16)"]

matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
figure, rows = Figure(figsize=(9, 3.4), layout="constrained"), []
for axes, runs in zip(figure.subplots(1, 2), map(read, ("precision", "precision-pong")), strict=True):
    env, arms = runs["environment"][0], [runs[runs["arm"] == arm] for arm in ARMS]
    for arm, seeds, colour in zip(ARMS, arms, COLOURS, strict=False):
        scores = np.stack(seeds["training"])
        steps = np.linspace(0, runs["steps"][0], scores.shape[1] + 1)[1:]
        axes.plot(steps, scores.T, color=colour, alpha=0.25, linewidth=0.8)
        axes.plot(steps, np.nanmean(scores, axis=0), color=colour, label=arm)
    axes.set(title=env, xlabel="steps", ylabel="training score")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    for name in ("mean training score", "last tenth", "final greedy score"):
        exact, rounded = (seeds.apply(MEASURES[name], axis=1).to_numpy() for seeds in arms)
        rows.append((env, name, exact.mean(), rounded.mean(), *statistics.probability_of_improvement((rounded, exact))))
figure.savefig(RESULTS / "precision.png", dpi=120)
print(
    pd.DataFrame(rows, columns=["environment", "measure", *ARMS, "P(bfloat16 > float32)", "low", "high"]).round(2).to_string()
)
