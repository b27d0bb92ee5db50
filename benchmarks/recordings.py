"""The logs of benchmarks/offline.py, and how an agent is scored. It does not import us, so d3rlpy can use it too."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]  # from a batch of observations to actions
CONTROLLERS: dict[str, Policy] = {
    "CartPole-v1": lambda obs: (obs @ [0.1, 0.5, 10, 2] > 0).astype(int),  # scores 500
    "Acrobot-v1": lambda obs: 2 * (obs[:, 5] > 0),  # about -83
}
LOGS = {  # the environment, the steps, and the share of them that are random
    "cartpole-expert": ("CartPole-v1", 5_000, 0.0),
    "cartpole-noisy": ("CartPole-v1", 20_000, 0.8),
    "cartpole-random": ("CartPole-v1", 20_000, 1.0),
    "acrobot-expert": ("Acrobot-v1", 5_000, 0.0),
    "acrobot-noisy": ("Acrobot-v1", 20_000, 0.7),
    "breakout": ("MinAtar/Breakout-v1", 50_000, 0.2),
}
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


def follow_the_ball(boards: np.ndarray) -> np.ndarray:
    """Moves Breakout's paddle toward the column that the ball is about to enter."""
    paddle, ball, trail = (boards[..., channel].any(axis=1).argmax(axis=1) for channel in range(3))
    return np.array([0, 2, 1])[np.sign(np.clip(2 * ball - trail, 0, 9) - paddle)]


CONTROLLERS["MinAtar/Breakout-v1"] = follow_the_ball


def make_env(env_id: str) -> gym.Env:
    if not env_id.startswith("MinAtar/"):
        return gym.make(env_id)
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(env_id.split("/")[1].split("-")[0].lower(), use_minimal_action_set=True), 2000)


def record(name: str, seed: int) -> dict[str, np.ndarray]:
    env_id, n_steps, epsilon = LOGS[name]
    env, rng, rows = make_env(env_id), np.random.default_rng(seed), []
    obs, _ = env.reset(seed=seed)
    for _ in range(n_steps):
        action = rng.integers(env.action_space.n) if rng.random() < epsilon else CONTROLLERS[env_id](obs[None])[0]
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    return {column: np.array(values) for column, values in zip(COLUMNS, zip(*rows, strict=True), strict=True)}


def score(name: str, policy: Policy, n_episodes: int = 30) -> float:
    """The mean over episodes that start from states which no log has."""
    envs: list[Any] = [make_env(LOGS[name][0]) for _ in range(n_episodes)]
    playing, total = {env: env.reset(seed=10_000 + i)[0] for i, env in enumerate(envs)}, 0.0
    while playing:
        steps = {
            env: env.step(int(action)) for env, action in zip(playing, policy(np.array([*playing.values()])), strict=True)
        }
        total += sum(step[1] for step in steps.values())
        playing = {env: step[0] for env, step in steps.items() if not (step[2] or step[3])}
    return total / n_episodes
