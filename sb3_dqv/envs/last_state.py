"""Keeping an episode's last state, which a ``VecEnv`` resets away before anyone can look at it."""

import copy
import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_dqv.envs import masks
from sb3_dqv.envs.vector import GymnasiumVecEnv

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def _keeping_step(step: Callable[[Any], Step], env: gym.Env, action: Any) -> Step:
    obs, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        obs, info = copy.deepcopy(obs), dict(info)  # the reset may write into the same array
    if truncated and not terminated:
        mask = env.get_wrapper_attr(masks.METHOD)() if env.has_wrapper_attr(masks.METHOD) else info.get(masks.INFO_KEY)
        if mask is not None:
            info[masks.FINAL_MASK_KEY] = np.array(mask, dtype=bool)
    return obs, reward, terminated, truncated, info


class RecordFinalMask(gym.Wrapper):
    """
    Put the mask of a time-limited last state into ``info``. Only a ``VecEnv`` class of your own needs this around its
    environments: a model sees to it in those of SB3 and Gymnasium.

    :param env: An environment that gives masks
    """

    def step(self, action: Any) -> Step:
        return _keeping_step(self.env.step, self.env, action)


def _install(env: Any, *_: object) -> None:
    if getattr(env.step, "func", None) is not _keeping_step:
        env.step = functools.partial(_keeping_step, env.step, env)


def _offer_install() -> None:
    gym.Env.keep_last_state = _install  # type: ignore[attr-defined]


class _OfferInstall:
    """A worker process runs only its environment's methods. Unpickling this there, as an argument, provides the method."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _offer_install, ()


def keep_last_states(venv: VecEnv) -> None:
    """Make each environment hand over a copy of its last observation, and its last mask. Its steps are otherwise the same."""
    innermost = venv.unwrapped
    owner = innermost.env.unwrapped if isinstance(innermost, GymnasiumVecEnv) else innermost
    if isinstance(owner, DummyVecEnv | SyncVectorEnv):
        for env in owner.envs:
            _install(env)
    elif isinstance(owner, SubprocVecEnv | AsyncVectorEnv):
        innermost.env_method("keep_last_state", _OfferInstall())
