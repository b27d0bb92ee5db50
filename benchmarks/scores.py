"""
Scores of final models, trained by the zoo and played greedily for 100 episodes on each seed:

    python benchmarks/scores.py presets --csv presets.csv    # the classic-control entries, beside the zoo's DQN
    python benchmarks/scores.py defaults --csv defaults.csv  # the classes' bare defaults, 100k steps of CartPole
    python benchmarks/scores.py random --csv random.csv      # random play on Table I's games, by the no-op regime

Finished runs in --folder are not trained again.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch as th
import yaml
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqv import DiscretizeBox, atari, evaluate_noop, presets
from sb3_dqv.atari.reference import TABLE_I

ENVS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")


def final_score(model: Any, env_id: str, seed: int) -> float:
    env = make_vec_env(env_id, 25, seed=1000 * seed, wrapper_class=DiscretizeBox if env_id == "Pendulum-v1" else None)
    return round(float(evaluate_policy(model, env, 100)[0]), 2)  # type: ignore[arg-type]


def preset_scores(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in args.seeds:
        for env_id in ENVS:
            for algo in args.algos or ("dqv", "dqvmax", "dqn"):
                folder = args.folder / f"seed_{seed}"
                model_file = folder / algo / f"{env_id}_1" / f"{env_id}.zip"
                options = f"--algo {algo} --env {env_id} --seed {seed} --num-threads 1 --eval-freq -1 --verbose 0".split()
                if not model_file.exists():
                    if (algo, env_id) == ("dqn", "Pendulum-v1"):  # the zoo has no entry, so DQN gets DDQN's
                        entry = yaml.safe_load((presets.FOLDER / "ddqn.yml").read_text())[env_id]
                        del entry["loss"]
                        folder.mkdir(parents=True, exist_ok=True)
                        (folder / "pendulum.yml").write_text(yaml.safe_dump({env_id: entry}))
                        options += ["-conf", str(folder / "pendulum.yml")]
                    subprocess.run([sys.executable, "-m", "rl_zoo3.train", "-f", str(folder), *options], check=True)
                model = ALGOS[algo].load(model_file)
                yield {"env": env_id, "algo": algo, "seed": seed, "score": final_score(model, env_id, seed)}


def default_scores(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in args.seeds:
        for algo in args.algos or ("dqv", "dqvmax"):
            model = ALGOS[algo]("MlpPolicy", "CartPole-v1", seed=seed, **({"loss": args.loss} if args.loss else {})).learn(1e5)
            yield {"algo": algo, "loss": model.loss, "seed": seed, "score": final_score(model, "CartPole-v1", seed)}


def random_scores(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    atari.env.FRAMES_PER_ACTION = args.frames
    for game in args.games or TABLE_I:
        result = evaluate_noop(None, game, verbose=False)
        error = np.std(result.scores, ddof=1) / np.sqrt(len(result.scores))
        yield {"game": game, "mean": round(result.mean, 1), "standard error": round(error, 1), "Table I": TABLE_I[game][0]}


if __name__ == "__main__":
    kinds = {"presets": preset_scores, "defaults": default_scores, "random": random_scores}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--csv", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("--algos", nargs="+")
    parser.add_argument("--loss", help="for defaults: another loss")
    parser.add_argument("--games", nargs="+", help="for random: ALE's names")
    parser.add_argument("--frames", type=int, default=4, help="for random: frames per action")
    parser.add_argument("--folder", type=Path, default=Path("runs/presets"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    rows = []
    for row in kinds[arguments.kind](arguments):
        print(row, flush=True)
        rows.append(row)
        pd.DataFrame(rows).to_csv(arguments.csv, index=False)
