"""Tune with two zoo workers that share one Optuna study, and write the best trial as a YAML entry."""

import argparse
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algo", default="dqvmax")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--trials", type=int, default=8, help="for each worker")
parser.add_argument("--steps", type=int, default=50_000)
args = parser.parse_args()

folder, name = Path("runs/tuning"), f"{args.algo}-{args.env}"
journal = str(folder / "journal.log")  # the ending .log selects journal storage, on which workers do not race
command = [
    *(sys.executable, "-m", "rl_zoo3.train", "--algo", args.algo, "--env", args.env, "-n", str(args.steps), "-f", str(folder)),
    *("-optimize", "--n-trials", str(args.trials), "--storage", journal, "--study-name", name, "--no-optim-plots"),
    *("--n-startup-trials", "6", "--n-evaluations", "2", "--eval-episodes", "20", "--num-threads", "1", "--seed", "0"),
]
workers = [subprocess.Popen(command) for _ in range(2)]
if any([worker.wait() for worker in workers]):  # noqa: C419  (wait for both)
    sys.exit("A worker failed.")

with (folder / "best.yml").open("w") as file:
    subprocess.run([Path(sys.executable).with_name("sb3-dqv"), "best", journal, "--study-name", name], stdout=file, check=True)
print((folder / "best.yml").read_text())
print(f"Train it on a new seed: python -m rl_zoo3.train --algo {args.algo} --env {args.env} -conf {folder / 'best.yml'}")
