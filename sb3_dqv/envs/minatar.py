"""The ids of MinAtar (Young and Tian, 2019), which its own package does not register on import."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

NAMESPACE = "MinAtar"
GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
# The games have no time limit, and a greedy agent can wait at Seaquest's surface for ever. Good games are far shorter.
MAX_STEPS = 10_000
PIXELS_PER_CELL = 32
FRAMES_PER_SECOND = 20  # as in MinAtar's own window


def is_minatar_id(env_id: str) -> bool:
    return env_id.startswith(f"{NAMESPACE}/")


def _picture(render: Callable[[], np.ndarray]) -> np.ndarray:
    """MinAtar gives each cell one pixel, with colours from 0 to 1. A video recorder takes those for bytes, which are black."""
    return np.kron((render() * 255).round(), np.ones((PIXELS_PER_CELL, PIXELS_PER_CELL, 1))).astype(np.uint8)


def make(**kwargs: Any) -> gym.Env:
    if not find_spec("minatar"):
        raise gym.error.DependencyNotInstalled("MinAtar is not installed. Install it with: pip install minatar")
    from minatar.gym import BaseEnv  # loads matplotlib

    env = BaseEnv(**kwargs)
    env.metadata = {**env.metadata, "render_fps": FRAMES_PER_SECOND}
    if env.render_mode == "rgb_array":
        env.render = partial(_picture, env.render)
    return env


def register() -> None:
    """Register ``MinAtar/Breakout-v1`` and its like. The v1 ids have each game's own actions, and the v0 ids all six."""
    for game in GAMES:
        for version in (0, 1):
            if (env_id := f"{NAMESPACE}/{game.title().replace('_', '')}-v{version}") not in gym.registry:
                arguments = {"game": game, "use_minimal_action_set": version == 1}
                gym.register(env_id, f"{__name__}:make", max_episode_steps=MAX_STEPS, kwargs=arguments)
