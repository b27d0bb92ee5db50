"""The figures of a report: one panel per environment, one colour per arm."""

import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from sb3_dqv.study.reporting import statistics
from sb3_dqv.study.reporting.results import WINDOW, Results, RunResult
from sb3_dqv.study.reporting.tables import ALPHA

N_POINTS = 100
# Okabe and Ito's palette, which colour-blind readers can tell apart, then matplotlib's.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", *(f"C{i}" for i in (4, 5, 7, 8)))
STYLE = {
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.6,
}
Panel = Callable[[Axes, Results, str], None]


@dataclass
class Plot:
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def _colour(results: Results, arm: str) -> str:
    return COLOURS[results.arms.index(arm) % len(COLOURS)]


def _curves(results: Results, env: str, axis: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A common grid, and each arm's scores on it with shape (seeds, points)."""
    started = {arm: [run for run in runs if len(run.episodes)] for arm, runs in results.by_arm(env)}
    end = max((run.episodes[axis].iloc[-1] for runs in started.values() for run in runs), default=1)
    grid = np.linspace(0, end, N_POINTS + 1)
    return grid, {arm: np.array([run.curve(axis, grid) for run in runs]) for arm, runs in started.items() if runs}


def _estimates(runs: list[RunResult], column: str = "mean_max_q") -> pd.DataFrame:
    """One row per seed, one column per step."""
    return pd.DataFrame([run.bias.groupby("step")[column].last() for run in runs if len(run.bias)]).sort_index(axis=1)


def _supported(samples: np.ndarray) -> np.ndarray:
    """Blank the points that most seeds do not reach, where the few that do would pass for the whole arm."""
    return np.where(2 * np.isfinite(samples).sum(axis=0) > len(samples), samples, np.nan)


def _mean_and_deviation(axes: Axes, x: np.ndarray, samples: np.ndarray, colour: str) -> None:
    samples = _supported(samples)
    mean, deviation = np.nanmean(samples, axis=0), np.nanstd(samples, axis=0, ddof=1)
    axes.plot(x, mean, color=colour, marker="." if np.isfinite(mean).sum() < 3 else None)
    axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.13, linewidth=0)


def _learning(axes: Axes, results: Results, env: str, axis: str) -> None:
    grid, curves = _curves(results, env, axis)
    for arm, samples in curves.items():
        _mean_and_deviation(axes, grid, samples, _colour(results, arm))


def _greedy(axes: Axes, results: Results, env: str) -> None:
    for arm, runs in results.by_arm(env):
        if len(scores := pd.DataFrame([run.greedy for run in runs if len(run.greedy)]).sort_index(axis=1)):
            _mean_and_deviation(axes, scores.columns.to_numpy(), scores.to_numpy(), _colour(results, arm))


def _true_return(axes: Axes, runs: list[RunResult], average: Callable, colour: str) -> None:
    value = average([run.final_bias("mean_return") for run in runs] or [np.nan])
    if np.isfinite(value):
        axes.axhline(value, color=colour, linestyle="--", linewidth=1.1)


def _values(axes: Axes, results: Results, env: str) -> None:
    for arm, runs in results.by_arm(env):
        if len(estimates := _estimates(runs)):
            _mean_and_deviation(axes, estimates.columns.to_numpy(), estimates.to_numpy(), _colour(results, arm))
            _true_return(axes, runs, np.nanmean, _colour(results, arm))


def _poster_form(axes: Axes, results: Results, x: np.ndarray, samples: dict[str, np.ndarray]) -> None:
    """Medians and bands, and beneath them one row of marks for each arm that is tested against the first."""
    baseline = samples.get(results.arms[0])
    others = [arm for arm in samples if arm != results.arms[0]] if baseline is not None else []
    for arm, values in samples.items():
        colour, values = _colour(results, arm), _supported(values)
        axes.plot(x, np.nanmedian(values, axis=0), color=colour, marker="." if len(x) < 3 else None)
        axes.fill_between(x, *statistics.poster_band(values), color=colour, alpha=0.13, linewidth=0)
        if baseline is not None and arm in others:
            differs = [statistics.mann_whitney(baseline[:, i], values[:, i])[1] <= ALPHA for i in range(len(x))]
            height = np.full(sum(differs), 0.03 + 0.035 * others.index(arm))
            axes.plot(x[differs], height, "s", color=colour, markersize=2.5, transform=axes.get_xaxis_transform())
    low, high = axes.get_ylim()
    axes.set_ylim(low - (high - low) * 0.045 * len(others), high)


def _poster_scores(axes: Axes, results: Results, env: str) -> None:
    _poster_form(axes, results, *_curves(results, env, "step"))


def _poster_values(axes: Axes, results: Results, env: str) -> None:
    estimates = {arm: frame for arm, runs in results.by_arm(env) if len(frame := _estimates(runs))}
    steps = np.array(sorted({step for frame in estimates.values() for step in frame.columns}))
    for arm, runs in results.by_arm(env):
        _true_return(axes, runs, np.nanmedian, _colour(results, arm))
    _poster_form(axes, results, steps, {arm: frame.reindex(columns=steps).to_numpy() for arm, frame in estimates.items()})


def _draw(results: Results, panel: Panel, x_label: str, y_label: str) -> tuple[bytes, bytes]:
    n_columns = 2 if len(results.envs) == 4 else min(len(results.envs), 3)
    n_rows = math.ceil(len(results.envs) / n_columns)
    figure = Figure(
        figsize=(9 if n_columns > 1 else 6.5, 0.5 + (2.8 if n_columns > 1 else 3.6) * n_rows), layout="constrained"
    )
    for index, env in enumerate(results.envs):
        axes = figure.add_subplot(n_rows, n_columns, index + 1)
        panel(axes, results, env)
        axes.set(title=env, xlabel=x_label, ylabel=y_label if index % n_columns == 0 else None)
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 5000 else "{x:g}")
        axes.ticklabel_format(axis="y", useOffset=False)
        if not np.isfinite(axes.dataLim.intervaly).all():
            axes.text(0.5, 0.5, "no data", transform=axes.transAxes, ha="center", color="grey")
    lines = [Line2D([], [], color=_colour(results, arm), linewidth=2.5) for arm in results.arms]
    n_legend_columns = max(min(len(lines), 90 // (max(map(len, results.arms)) + 8)), 1)
    figure.legend(lines, results.arms, loc="outside upper center", ncols=n_legend_columns, frameon=False)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=170)
    figure.savefig(pdf, format="pdf")
    return png.getvalue(), pdf.getvalue()


def make_plots(results: Results) -> dict[str, Plot]:
    """Every figure, by the name of its file."""
    curve = (
        f"Training score, as a running mean of {WINDOW} episodes: mean over seeds ± 1 standard deviation, drawn as far as "
        "most seeds reach."
    )
    values = (
        "Mean of max Q over the states of evaluation episodes. Dashed: the mean discounted return that the finished agents "
        "really collect, in the units of training."
    )
    poster = (
        "Medians over seeds; a band runs between the means of the two lowest and the two highest seeds. A mark shows where "
        f"its arm differs from {results.arms[0]} by a two-sided Mann-Whitney U test, p ≤ 0.05. These per-point tests are "
        "uncorrected, so expect about one mark in twenty by chance."
    )
    timing = " Times include evaluation, and depend on what else the machine was doing."
    figures: list[tuple[str, str, str, Panel, str, str]] = [
        ("curves_steps", "By steps", curve, partial(_learning, axis="step"), "steps", "score"),
        ("curves_episodes", "By episodes", curve, partial(_learning, axis="episode"), "episodes", "score"),
        ("curves_time", "By wall time", curve + timing, partial(_learning, axis="seconds"), "seconds", "score"),
        ("poster_scores", "In the poster's form", f"Training score. {poster}", _poster_scores, "steps", "score"),
    ]
    if any(result.bias["mean_max_q"].notna().any() for result in results.all):
        means = f"{values} Means ± 1 standard deviation."
        figures.append(("value_estimates", "Against the true return", means, _values, "steps", "max Q"))
        figures.append(("poster_values", "In the poster's form", f"{values} {poster}", _poster_values, "steps", "max Q"))
    if any(len(result.greedy) for result in results.all):
        greedy = "Evaluations during training, played as the final ones are: mean over seeds ± 1 standard deviation."
        figures.append(("curves_greedy", "Without exploration", greedy, _greedy, "steps", "score"))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore", RuntimeWarning)  # means of no seeds are NaN, and are not drawn
        return {name: Plot(name, title, caption, *_draw(results, *drawing)) for name, title, caption, *drawing in figures}  # type: ignore[arg-type]
