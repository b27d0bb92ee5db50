"""What stands where SB3 expects an environment, for an agent that has only its spaces."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class _OnlySpaces(gym.Env):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **kwargs: Any) -> Any:
        raise ValueError("The model has no environment to play in. Call set_env(), or give the callback one of its own.")

    def step(self, action: Any) -> Any:
        return self.reset()


def placeholder(observation_space: gym.Space, action_space: gym.Space) -> VecEnv:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not isinstance(space, gym.Space):
            raise ValueError(f"{name} must be one of Gymnasium's spaces, not {space!r}.")
    return DummyVecEnv([lambda: _OnlySpaces(observation_space, action_space)])
