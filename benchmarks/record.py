"""
Runs a study, and keeps one row for each finished run in docs/results/STUDY.csv. It skips the runs that are there, so a long
study can be done piece by piece, on any machine:

    python benchmarks/record.py examples/studies/claims-minatar.yml

`training` is the mean score of the episodes that end in each twentieth of the run, and `last tenth` that of its last tenth.
`greedy`, `max Q` and `V` have a value for each evaluation. `score` and `true return` are the finished agent's.
"""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_dqv.study.folder import MANIFEST
from sb3_dqv.study.reporting.results import Results, RunResult
from sb3_dqv.study.running.runner import run_study
from sb3_dqv.study.spec import read_study

RESULTS = Path(__file__).parents[1] / "docs/results"
KEY = ["environment", "arm", "seed"]
SERIES = ["training", "greedy", "max Q", "V"]
N_PARTS = 20


def as_row(result: RunResult) -> dict[str, Any]:
    run, episodes = result.run, result.episodes
    parts = np.minimum((episodes["step"] - 1) * N_PARTS // run.n_timesteps, N_PARTS - 1)
    training = episodes["score"].groupby(parts).mean().reindex(range(N_PARTS))
    series = [training, result.greedy, result.bias["mean_max_q"], result.bias["mean_v"].dropna()]
    return {
        **dict(zip(KEY, (run.env, run.arm, run.seed), strict=True)),
        "steps": run.n_timesteps,
        "minutes": episodes["seconds"].max() / 60,
        "diverged": int(result.outcome.diverged),
        "score": result.score,
        "last tenth": episodes["score"][parts >= 0.9 * N_PARTS].mean(),
        "true return": result.final_bias("mean_return"),
        **{name: " ".join(f"{value:.4g}" for value in values) for name, values in zip(SERIES, series, strict=True)},
    }


def read(name: str) -> pd.DataFrame:
    """A study's rows, with each series as an array."""
    return pd.read_csv(RESULTS / f"{name}.csv", converters=dict.fromkeys(SERIES, lambda text: np.array(text.split(), float)))


def collect(folder: Path, file: Path) -> set[tuple[Any, ...]]:
    """Add the folder's new runs to the file, and return the keys of all that it has."""
    rows = pd.read_csv(file).to_dict("records") if file.exists() else []
    rows += [as_row(result) for result in Results(folder).all if result.has_ended] if (folder / MANIFEST).exists() else []
    if rows:
        pd.DataFrame(rows).drop_duplicates(KEY).sort_values(KEY).to_csv(file, index=False, float_format="%.5g")
    return {tuple(row[name] for name in KEY) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="a study file without a grid")
    parser.add_argument("-f", "--folder", type=Path, help="where the runs go (default: runs/ and the file's name)")
    parser.add_argument("--csv", type=Path, help="in place of the file in docs/results")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--only", default="", metavar="REGEX", help="only runs that match, written as 'ENVIRONMENT ARM SEED'")
    parser.add_argument("--collect", action="store_true", help="only add what has finished, also while the study runs")
    args = parser.parse_args()
    folder, file = args.folder or Path("runs", args.study.stem), args.csv or RESULTS / f"{args.study.stem}.csv"
    study, done = read_study(args.study, folder), collect(folder, file)
    if any(run.grid_point for run in study.runs):
        parser.error("A row does not name a grid point. Write the points as variants.")
    left = [run for run in study.runs if (run.env, run.arm, run.seed) not in done]
    print(f"{file} has {len(study.runs) - len(left)} of {len(study.runs)} runs.")
    left = [run for run in left if re.search(args.only, f"{run.env} {run.arm} {run.seed}")]
    if left and not args.collect:
        run_study(dataclasses.replace(study, runs=left), folder, args.jobs)
        collect(folder, file)


if __name__ == "__main__":
    main()
