"""
Seconds for what users wait for outside training, beside SB3's own where it has the like. Run it on an idle machine:

    python benchmarks/interfaces.py
"""

import dataclasses
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from stable_baselines3 import DQN

from sb3_dqv import DQVMax, evaluate_noop, make_atari_env
from sb3_dqv.study.folder import write_json
from sb3_dqv.study.reporting.report import write_report
from sb3_dqv.study.spec import read_study


def show(what: str, *calls: Callable[[], Any], number: int = 1, repeat: int = 2) -> None:
    """The best of a few repeats: ours, then SB3's."""
    times = [min(timeit.repeat(call, number=number, repeat=repeat)) / number for call in calls]
    print(f"{what:48}", *(f"{seconds:10.3g}" for seconds in times), flush=True)


def python(*arguments: str) -> Callable[[], Any]:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder)


def made_up_study(n_seeds: int) -> Path:
    """Four algorithms on two tasks, with 500 episodes in each run."""
    root, rng = folder / f"study-{n_seeds}", np.random.default_rng(0)
    (folder / "study.yml").write_text(
        f"algos: [dqn, ddqn, dqv, dqvmax]\nenvs: [CartPole-v1, Acrobot-v1]\nseeds: {n_seeds}\nn_timesteps: 5e4"
    )
    for run in read_study(folder / "study.yml").claim(root).runs:
        steps = np.arange(100, 50_001, 100)
        write_json(run.folder(root) / "run.json", dataclasses.asdict(run))
        write_json(run.folder(root) / "result.json", {"scores": rng.random(100).tolist()})
        episodes = pd.DataFrame({"step": steps, "seconds": steps / 1000, "score": rng.random(500) * steps})
        episodes.to_csv(run.folder(root) / "episodes.csv", index=False)
    return root


th.set_num_threads(1)
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    print(f"{'':48} {'ours':>10} {'SB3':>10}")
    show("import", python("-c", "import sb3_dqv"), python("-c", "import stable_baselines3"))
    first_step = "-m rl_zoo3.train --env CartPole-v1 -n 1 --eval-freq -1 --algo"
    show("the zoo, to its first step and exit", *(python(*first_step.split(), algo) for algo in ("dqvmax", "dqn")))

    for policy, env_id in (("MlpPolicy", "CartPole-v1"), ("CnnPolicy", "Pong")):
        ours = DQVMax(policy, env_id, learning_starts=10**9)
        models = ours.learn(1), DQN(policy, ours.get_env(), buffer_size=1)
        for n in (1, 256):
            obs = np.stack([ours.observation_space.sample() for _ in range(n)])
            show(
                f"predict, {env_id}, {n} at a time",
                *(lambda m=m, obs=obs: m.predict(obs, deterministic=True) for m in models),
                number=5,
            )
        show(f"save a model, {env_id}", *(lambda m=m: m.save(folder / type(m).__name__) for m in models))
        show(f"load a model, {env_id}", *(lambda m=m: type(m).load(folder / type(m).__name__) for m in models))

    show(
        "evaluate_noop, one game of Pong", lambda: evaluate_noop(ours, "Pong", 1, progress_bar=False, verbose=False), repeat=1
    )
    model = DQVMax("CnnPolicy", make_atari_env("Pong"), buffer_size=100_000, learning_starts=10**9).learn(2000)
    played = model.replay_buffer.take(np.arange(2000))
    for i in range(98_000):  # frames are shared only between neighbours, so a repeat costs what new play would
        model.replay_buffer.add(
            played.observations[i % 2000][None], played.next_observations[i % 2000][None], [0], 0, False, [{}]
        )
    show("save a full buffer of 100k, Pong", lambda: model.save_replay_buffer(folder / "buffer"))
    show("load it", lambda: model.load_replay_buffer(folder / "buffer"))
    for n_seeds in (5, 125):
        study = made_up_study(n_seeds)
        show(f"report on {8 * n_seeds:,} runs", lambda study=study: write_report(study), repeat=1)
