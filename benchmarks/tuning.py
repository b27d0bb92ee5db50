"""
The search that the classic-control entries of DQV and DQV-Max start from:

    python benchmarks/tuning.py --csv trials.csv

It is the zoo's -optimize, with trial 0 set by hand. Finished trials in --folder are not run again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import optuna
import pandas as pd

START = {
    "learning_rate": 2e-3,
    "v_learning_rate": 2e-3,
    "buffer_size": 10_000,
    "n_steps": 4,
    "target_update_interval": 100,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.01,
    "gamma": 0.99,
}
UNSEARCHED = "n_envs:1 train_freq:4 gradient_steps:1 lr_final_fraction:0.05"
UNSEARCHED_IN = {"MountainCar-v0": "n_envs:1 train_freq:16 gradient_steps:4 lr_final_fraction:0.05 exploration_initial_eps:1"}
CHANGES = {
    "MountainCar-v0": {
        "learning_rate": 4e-3,
        "v_learning_rate": 4e-3,
        "n_steps": 2,
        "target_update_interval": 600,
        "gamma": 0.98,
    },
    "Acrobot-v1": {},
    "Pendulum-v1": {},
    "CartPole-v1": {},
}


def search(algo: str, env_id: str, n_trials: int, folder: Path) -> pd.DataFrame:
    journal, name = str(folder / "journal.log"), f"{algo}-{env_id}"
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal))
    study = optuna.create_study(study_name=name, storage=storage, direction="maximize", load_if_exists=True)
    if not study.trials:
        study.enqueue_trial({**START, **CHANGES[env_id]})
    options = (
        f"--algo {algo} --env {env_id} -optimize --max-total-trials {n_trials} --study-name {name} --n-startup-trials 4 "
        "--n-evaluations 4 --eval-episodes 50 --n-eval-envs 25 --no-optim-plots --num-threads 1 --seed 0 --verbose 0 "
        f"-params {UNSEARCHED_IN.get(env_id, UNSEARCHED)}"
    )
    subprocess.run(
        [sys.executable, "-m", "rl_zoo3.train", "-f", str(folder), "--storage", journal, *options.split()], check=True
    )
    return pd.DataFrame(
        {
            "env": env_id,
            "algo": algo,
            "trial": trial.number,
            "state": trial.state.name.lower(),
            "score": trial.value,
            **trial.params,
        }
        for trial in study.trials
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", required=True)
    parser.add_argument("--algos", nargs="+", default=["dqv", "dqvmax"])
    parser.add_argument("--envs", nargs="+", default=list(CHANGES), choices=CHANGES)
    parser.add_argument("--trials", type=int, default=15)
    parser.add_argument("--folder", type=Path, default=Path("runs/preset-search"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    trials = [search(algo, env_id, args.trials, args.folder) for env_id in args.envs for algo in args.algos]
    pd.concat(trials).to_csv(args.csv, index=False, float_format="%.5g")
