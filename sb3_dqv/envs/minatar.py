"""The ids of MinAtar (Young and Tian, 2019), which its own package does not register on import."""

from importlib.util import find_spec
from typing import Any

import gymnasium as gym

NAMESPACE = "MinAtar"
GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
# The games have no time limit, and a greedy agent can wait at Seaquest's surface for ever. Good games are far shorter.
MAX_STEPS = 10_000


def is_minatar_id(env_id: str) -> bool:
    return env_id.startswith(f"{NAMESPACE}/")


def make(**kwargs: Any) -> gym.Env:
    if not find_spec("minatar"):
        raise gym.error.DependencyNotInstalled("MinAtar is not installed. Install it with: pip install minatar")
    from minatar.gym import BaseEnv  # loads matplotlib

    return BaseEnv(**kwargs)


def register() -> None:
    """Register ``MinAtar/Breakout-v1`` and its like. The v1 ids have each game's own actions, and the v0 ids all six."""
    for game in GAMES:
        for version in (0, 1):
            if (env_id := f"{NAMESPACE}/{game.title().replace('_', '')}-v{version}") not in gym.registry:
                arguments = {"game": game, "use_minimal_action_set": version == 1}
                gym.register(env_id, f"{__name__}:make", max_episode_steps=MAX_STEPS, kwargs=arguments)
