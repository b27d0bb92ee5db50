"""Making sure that an evaluation ends. Without a time limit, a greedy agent may walk into a wall for ever."""

import math
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor

MAX_STEPS = 10_000  # of an episode in an environment without a time limit
MAX_DISCRETE_STEPS = 1000  # the same with Discrete observations, where a longer episode is nearly always a loop
TIME_LIMIT = "_max_episode_steps"  # an attribute of Gymnasium's TimeLimit
CUT_KEY = "cut_by_evaluation"


class BoundedEpisodes(gym.Wrapper):
    """
    Truncates a monitored environment's episodes. It also reports the score of one that a wrapper around the ``Monitor`` has
    truncated, for which SB3's ``evaluate_policy`` would wait in vain.

    :param max_steps: Default: one of the two above, unless the environment has a ``TimeLimit``
    """

    def __init__(self, env: gym.Env, max_steps: int | None = None) -> None:
        super().__init__(env)
        default = MAX_DISCRETE_STEPS if isinstance(env.observation_space, gym.spaces.Discrete) else MAX_STEPS
        self._bound = max_steps or (math.inf if env.has_wrapper_attr(TIME_LIMIT) else default)
        self._monitor: Any = unwrap_wrapper(env, Monitor)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        rewards = self._monitor.rewards
        if len(rewards) >= self._bound and not (terminated or truncated):
            truncated, info = True, {**info, CUT_KEY: True}
        if truncated and "episode" not in info:
            info = {**info, "episode": {"r": sum(rewards), "l": len(rewards), "t": 0.0}}
        return obs, reward, terminated, truncated, info
