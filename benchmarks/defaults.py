"""
What the classes score with nothing but a policy, an environment and a seed:

    python benchmarks/defaults.py --csv defaults.csv

Each score is the final model's mean over 100 greedy episodes. Inventory's is divided by its scale.
"""

import argparse
import multiprocessing
from functools import partial

import gymnasium as gym
import pandas as pd
import tasks
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqv.algorithms import ALGORITHMS

# The environment, the policy, the steps and the unit of the score
TASKS = {
    **{f"Inventory x{scale:g}": (partial(tasks.Inventory, scale), "MlpPolicy", 50_000, scale) for scale in (1e-5, 1, 100)},
    "CartPole-v1": (partial(gym.make, "CartPole-v1"), "MlpPolicy", 100_000, 1),
    "Grid": (tasks.Grid, "CnnPolicy", 20_000, 1),
}


def score(job: tuple[str, str, int]) -> dict[str, object]:
    task, algo, seed = job
    make_env, policy, n_steps, unit = TASKS[task]
    th.set_num_threads(1)
    model = ALGORITHMS[algo](policy, make_env(), seed=seed).learn(n_steps)
    mean = evaluate_policy(model, make_vec_env(make_env, 25, seed=1000 * seed), 100)[0]
    return {"task": task, "algo": algo, "seed": seed, "score": round(mean / unit, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", required=True)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--algos", nargs="+", default=["dqv", "dqvmax"], choices=ALGORITHMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("--jobs", type=int, help="runs at a time (default: one per core)")
    args = parser.parse_args()
    rows = []
    with multiprocessing.Pool(args.jobs) as pool:
        for row in pool.imap(score, [(task, algo, seed) for task in args.tasks for algo in args.algos for seed in args.seeds]):
            rows.append(row)
            pd.DataFrame(rows).to_csv(args.csv, index=False)
    print(pd.DataFrame(rows).groupby(["task", "algo"], sort=False)["score"].median())
    print(f"Inventory's best expected score is {tasks.Inventory.best_score():,.0f}.")
