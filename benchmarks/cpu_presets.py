"""
Puts finished runs of a cpu preset into docs/results/pong, in place of that preset's earlier ones, and draws all curves:

    python benchmarks/cpu_presets.py logs/dqvmax/PongNoFrameskip-v4_1 logs/dqvmax/BoxingNoFrameskip-v4_1

Each folder needs the scores of `sb3-dqv evaluate FOLDER --json > FOLDER/noop.json`.
"""

import json
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_dqv.zoo import runs

RESULTS = Path(__file__).parents[1] / "docs/results/pong"


def read_run(folder: Path) -> dict[str, pd.DataFrame]:
    arguments = runs.saved_arguments(runs.params_folder(folder))
    run = {"algo": arguments["algo"], "game": arguments["env"].removesuffix("NoFrameskip-v4"), "seed": arguments["seed"]}
    logs = [pd.read_csv(file, skiprows=1) for file in folder.glob("*.monitor.csv")]
    games = pd.concat(log.assign(step=log["l"].cumsum() * len(logs)) for log in logs).sort_values("step")
    return {
        "games": pd.DataFrame({**run, "step": games["step"], "score": games["r"].astype(int)}),
        "noop": pd.DataFrame({**run, "score": map(int, json.loads((folder / "noop.json").read_text())["scores"])}),
    }


new = [read_run(Path(folder)) for folder in sys.argv[1:]]
for name in ("games", "noop") if new else ():
    added, kept = pd.concat(run[name] for run in new), pd.read_csv(RESULTS / f"{name}.csv")
    pd.concat([kept[~kept["algo"].isin(added["algo"])], added])[added.columns].to_csv(RESULTS / f"{name}.csv", index=False)

games, figure = pd.read_csv(RESULTS / "games.csv"), Figure(figsize=(9, 3.4), layout="constrained")
for axes, game in zip(figure.subplots(1, 2), ("Pong", "Boxing"), strict=True):
    for (algo, seed), run in games[games["game"] == game].groupby(["algo", "seed"]):
        (line,) = axes.plot(run["step"], run["score"].rolling(20, min_periods=1).mean(), label=f"cpu.{algo}, seed {seed}")
        axes.plot(run["step"], run["score"], ".", color=line.get_color(), alpha=0.15, markersize=3)
    axes.set(title=game, xlabel="steps", ylabel="score")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
figure.savefig(RESULTS / "curves.png", dpi=150)
