"""
Scores that need no study:

    python benchmarks/scores.py random --csv random.csv      # random play on Table I's games, by the no-op regime
    python benchmarks/scores.py pong --csv pong.csv          # DQV-Max's bare defaults on Pong, stopped after two hours
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_dqv import DQVMax, evaluate_noop, make_atari_env
from sb3_dqv.envs import atari
from sb3_dqv.evaluation.reference import TABLE_I


def random_scores(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    atari.FRAMES_PER_ACTION = args.frames
    for game in args.games or TABLE_I:
        result = evaluate_noop(None, game, verbose=False)
        error = np.std(result.scores, ddof=1) / np.sqrt(len(result.scores))
        yield {"game": game, "mean": round(result.mean, 1), "standard error": round(error, 1), "Table I": TABLE_I[game][0]}


def pong_scores(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The start of a run of 10M steps, paused every 20,000 for five games under the no-op regime."""
    for seed in args.seeds:
        model, start = DQVMax("CnnPolicy", make_atari_env("Pong"), seed=seed), time.monotonic()

        def goes_on(*_: Any, model: DQVMax = model, start: float = start) -> bool:
            return model.num_timesteps % 20_000 > 0 and time.monotonic() - start < 60 * args.minutes

        while time.monotonic() - start < 60 * args.minutes:
            model.learn(1e7 - model.num_timesteps, ConvertCallback(goes_on), reset_num_timesteps=False)
            result = evaluate_noop(model, "Pong", 5, progress_bar=False, verbose=False)
            yield {
                "seed": seed,
                "step": model.num_timesteps,
                "minutes": round((time.monotonic() - start) / 60, 1),
                "epsilon": round(model.exploration_rate, 3),
                "mean": result.mean,
                "std": round(result.std, 1),
            }


if __name__ == "__main__":
    kinds = {"random": random_scores, "pong": pong_scores}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--csv", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("--games", nargs="+", help="for random: ALE's names")
    parser.add_argument("--frames", type=int, default=4, help="for random: frames per action")
    parser.add_argument("--minutes", type=float, default=120, help="for pong: when to stop")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    rows = []
    for row in kinds[arguments.kind](arguments):
        print(row, flush=True)
        rows.append(row)
        pd.DataFrame(rows).to_csv(arguments.csv, index=False)
