"""
The figures and tables of docs/results/claims.md, from the rows that benchmarks/record.py has kept:

    python benchmarks/claims.py
"""

import itertools
from collections.abc import Callable

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from record import RESULTS, read

from sb3_dqv.study.reporting import statistics
from sb3_dqv.study.reporting.figures import COLOURS, STYLE

ARMS = ["DeepQ", "DDQN", "DQV", "DQV-Max", "DQV (hard)", "DQV (trunk)", "DQV (tiny)"]
# DQN's training scores at 1M steps, as means of 30 seeds, from github.com/brett-daley/reg-duel-q
PUBLISHED = pd.Series({"Asterix": 24.7, "Breakout": 16.4, "Freeway": 55.5, "Seaquest": 18.0, "SpaceInvaders": 79.6})
Measure = Callable[[pd.Series], float]
MEASURES: dict[str, Measure] = {
    "mean training score": lambda run: np.nanmean(run["training"]),  # higher for an agent that learns sooner
    "last tenth": lambda run: run["last tenth"],
    "final greedy score": lambda run: run["score"],
    "overestimate": lambda run: np.inf if run["diverged"] else run["max Q"][-1] - run["true return"],
    "size of that error": lambda run: abs(MEASURES["overestimate"](run)),
}


def read_games(name: str) -> pd.DataFrame:
    return read(name).assign(game=lambda runs: runs["environment"].str.extract(r"/(\w+)-"))


def arms_of(runs: pd.DataFrame) -> list[str]:
    return [arm for arm in ARMS if arm in set(runs["arm"])]


def draw(runs: pd.DataFrame, name: str) -> None:
    """Medians over seeds with the poster's bands: training scores above, and max Q against the true return below."""
    envs = sorted(set(runs["environment"]))
    figure = Figure(figsize=(max(2.8 * len(envs), 6), 5.4), layout="constrained")
    panels, lines = figure.subplots(2, len(envs), squeeze=False), {}
    for (env, arm), seeds in runs[runs["diverged"] == 0].groupby(["environment", "arm"]):
        colour = COLOURS[ARMS.index(arm)]
        for axes, series in zip(panels[:, envs.index(env)], ("training", "max Q"), strict=True):
            values = np.stack(seeds[series])
            steps = np.linspace(0, seeds["steps"].iloc[0], values.shape[1] + 1)[1:]
            (lines[arm],) = axes.plot(steps, np.nanmedian(values, axis=0), color=colour)
            axes.fill_between(steps, *statistics.poster_band(values), color=colour, alpha=0.12, linewidth=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.axhline(seeds["true return"].median(), color=colour, linestyle="--", linewidth=1.1)
    for env, (above, below) in zip(envs, panels.T, strict=True):
        above.set(title=env, ylabel="training score" if env == envs[0] else None)
        below.set(xlabel="steps", ylabel="max Q; dashed, the true return" if env == envs[0] else None)
    figure.legend(map(lines.get, arms_of(runs)), arms_of(runs), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(RESULTS / f"{name}.png", dpi=120)


def compare(runs: pd.DataFrame, pairs: list[tuple[str, str]]) -> None:
    """Print each measure's medians, and for each pair P(first > second) with its interval, by environment and over all."""
    for title, measure in MEASURES.items():
        values = runs.apply(measure, axis=1).clip(upper=1e300).groupby([runs["environment"], runs["arm"]])
        samples, rows = {key: sample.to_numpy() for key, sample in values}, []
        print(f"\n{title}\n{values.median().unstack()[arms_of(runs)].round(2)}")
        for first, second in pairs:
            both = {
                env: (sample, samples[env, second])
                for (env, arm), sample in samples.items()
                if arm == first and (env, second) in samples
            }
            adjusted = statistics.holm([statistics.mann_whitney(*pair)[1] for pair in both.values()])
            for (env, pair), p in zip(both.items(), adjusted, strict=True):
                rows.append((first, second, env, *map(len, pair), *statistics.probability_of_improvement(pair), p))
            if len(both) > 1:
                rows.append((first, second, "all", None, None, *statistics.probability_of_improvement(*both.values()), None))
        columns = ["A", "B", "environment", "seeds A", "seeds B", "P(A > B)", "low", "high", "p, Holm over environments"]
        print(pd.DataFrame(rows, columns=columns).round(3).to_string(index=False) if rows else "No pair has runs yet.")


def main() -> None:
    matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
    studies = {
        name: read(name) for name in ("poster", "claims-minatar", "claims-sharing") if (RESULTS / f"{name}.csv").exists()
    }
    pairs = dict.fromkeys(studies, (("DDQN", "DeepQ"), *itertools.product(("DQV", "DQV-Max"), ("DeepQ", "DDQN"))))
    if (shared := studies.get("claims-sharing")) is not None:
        separate = studies["claims-minatar"].query("arm == 'DQV' and environment in @shared.environment")
        studies["claims-sharing"] = pd.concat([separate, shared], ignore_index=True)
        pairs["claims-sharing"] = [("DQV", arm) for arm in arms_of(shared)]
    for name, runs in studies.items():
        print(f"\n# {name}: {len(runs)} runs, of which {runs['diverged'].sum()} diverged")
        compare(runs, pairs[name])
        draw(runs, name)
    baseline = read_games("claims-minatar").query("arm == 'DeepQ'").groupby("game")["last tenth"]
    print(f"\n# The baseline\n{baseline.agg(['count', 'mean', 'min', 'max']).assign(published=PUBLISHED).round(1)}")


if __name__ == "__main__":
    main()
