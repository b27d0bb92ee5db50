"""
Learning from logs: the score after 10,000 updates, and their processor seconds on one thread. It skips the runs that the
CSV file has, and prints the medians of all.

    python benchmarks/offline.py dqvmax dqv
    OTHER_ENV/bin/python benchmarks/offline.py cql bc   # with d3rlpy, minatar and pandas: it needs an older Gymnasium

An agent may have settings, as in `dqvmax:conservatism=1,n_steps=3` or `cql:alpha=1`.
"""

import argparse
import ast
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import recordings
import torch as th

ROOT = Path(__file__).parents[1]
N_UPDATES = 10_000


def ours(
    name: str, env: Any, log: dict[str, np.ndarray], seed: int, **kwargs: Any
) -> tuple[Callable[[], Any], recordings.Policy]:
    from sb3_dqv.algorithms import ALGORITHMS

    if name == "insample":
        runpy.run_path(str(ROOT / "examples/custom_algorithm.py"))
    model = ALGORITHMS[name].from_spaces(env.observation_space, env.action_space, seed=seed, **kwargs).add_transitions(**log)
    return lambda: model.learn_offline(N_UPDATES), lambda obs: model.predict(obs, deterministic=True)[0]


def theirs(
    name: str, env: Any, log: dict[str, np.ndarray], seed: int, **kwargs: Any
) -> tuple[Callable[[], Any], recordings.Policy]:
    """d3rlpy's own defaults are for millions of updates on Atari, so it gets our networks, batch, rate and target interval."""
    import d3rlpy
    from d3rlpy import models, optimizers

    def inputs(obs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(obs.transpose(0, 3, 1, 2) if is_board else obs, np.float32)

    d3rlpy.seed(seed)
    is_board, terminals = log["observations"].ndim == 4, log["terminations"]
    timeouts = np.append(log["truncations"][:-1], True) & ~terminals
    dataset = d3rlpy.dataset.MDPDataset(inputs(log["observations"]), log["actions"], log["rewards"], terminals, timeouts)
    common = {
        "learning_rate": 1e-3,
        "optim_factory": optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(N_UPDATES, 5e-5)),
        "batch_size": 128 if is_board else 64,
        "encoder_factory": (
            models.PixelEncoderFactory([[16, 3, 1]], 128)
            if is_board
            else models.VectorEncoderFactory([64, 64], use_layer_norm=True)
        ),
    }
    if name == "cql":
        agent = d3rlpy.algos.DiscreteCQLConfig(**{**common, "target_update_interval": 50, **kwargs}).create()
    else:
        agent = d3rlpy.algos.DiscreteBCConfig(**{**common, "beta": 0.0, **kwargs}).create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    return lambda: agent.fit(dataset, N_UPDATES, N_UPDATES, **quiet), lambda obs: agent.predict(inputs(obs))


def run(agent: str, log: str, seed: int) -> dict[str, Any]:
    name, _, text = agent.partition(":")
    kwargs = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in text.split(",") if pair)}
    make = theirs if name in ("cql", "bc") else ours
    learn, policy = make(name, recordings.make_env(recordings.LOGS[log][0]), recordings.record(log, seed), seed, **kwargs)
    start = time.process_time()
    learn()
    seconds = time.process_time() - start
    return {
        "agent": agent,
        "log": log,
        "seed": seed,
        "score": round(recordings.score(log, policy), 1),
        "seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*")
    parser.add_argument("--logs", nargs="+", choices=recordings.LOGS, default=list(recordings.LOGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(101, 106), help="each makes its own log")
    parser.add_argument("--csv", type=Path, default=ROOT / "docs/results/offline.csv")
    args = parser.parse_args()
    th.set_num_threads(1)
    done = set(pd.read_csv(args.csv).set_index(["agent", "log", "seed"]).index) if args.csv.exists() else set()
    for key in ((agent, log, seed) for seed in args.seeds for log in args.logs for agent in args.agents):
        if key not in done:
            pd.DataFrame([run(*key)]).to_csv(args.csv, mode="a", header=not args.csv.exists(), index=False)
    print(pd.read_csv(args.csv).groupby(["log", "agent"])[["score", "seconds"]].median())


if __name__ == "__main__":
    main()
