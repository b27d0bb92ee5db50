"""Wrappers that turn other action spaces into the Discrete one that value-based agents need."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_dqv.envs.masks import INFO_KEY, METHOD, as_booleans

# Q has one output per action, so this is far beyond anything that can be learnt.
MAX_ACTIONS = 1_000_000


def check_action_space(space: spaces.Space) -> None:
    if isinstance(space, spaces.Discrete):
        return
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        advice = "Wrap the environment in sb3_dqv.FlattenMultiDiscrete."
    elif isinstance(space, spaces.Box):
        advice = "Wrap the environment in sb3_dqv.DiscretizeBox."
    else:
        advice = "sb3_dqv.DiscretizeBox and sb3_dqv.FlattenMultiDiscrete convert Box and MultiDiscrete spaces."
    raise ValueError(f"The action space must be Discrete, not {space}. {advice}")


def _discrete(counts: Sequence[int]) -> spaces.Discrete:
    n_actions = math.prod(counts)
    if n_actions > MAX_ACTIONS:
        raise ValueError(f"The action space has {n_actions:,} combinations; the limit is {MAX_ACTIONS:,}.")
    return spaces.Discrete(n_actions)


class DiscretizeBox(gym.ActionWrapper):
    """
    Replace a Box action space with a grid of evenly spaced values that includes both ends.

    :param env: An environment whose action space is a bounded Box
    :param bins: Values per dimension, at least 2: one number, or one for each dimension
    """

    def __init__(self, env: gym.Env, bins: int | Sequence[int] = 16) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, spaces.Box) or not box.is_bounded():
            raise ValueError(f"DiscretizeBox needs a bounded Box action space, not {box}.")
        counts = np.ravel(np.asarray(bins, dtype=float))
        if counts.size not in (1, box.low.size) or not np.all((counts >= 2) & (counts % 1 == 0)):
            raise ValueError(f"bins must be a whole number >= 2, or {box.low.size} of them, not {bins!r}.")
        self._box = box
        self._counts = [int(count) for count in np.broadcast_to(counts, box.low.size)]
        self.action_space = _discrete(self._counts)
        self._values = [np.linspace(*axis) for axis in zip(box.low.flat, box.high.flat, self._counts, strict=True)]
        if np.issubdtype(box.dtype, np.integer):
            self._values = [values.round() for values in self._values]

    def action(self, action: Any) -> np.ndarray:
        index = np.unravel_index(int(action), self._counts)
        point = [values[i] for values, i in zip(self._values, index, strict=True)]
        return np.array(point, dtype=self._box.dtype).reshape(self._box.shape)


class FlattenMultiDiscrete(gym.ActionWrapper):
    """
    Replace a MultiDiscrete or MultiBinary action space with one action per combination, the last entry varying fastest.

    :param env: The environment to wrap
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        if isinstance(space, spaces.MultiDiscrete):
            counts, self._start = space.nvec, space.start
        elif isinstance(space, spaces.MultiBinary):
            counts, self._start = np.full(space.shape, 2), np.zeros(space.shape, dtype=space.dtype)
        else:
            raise ValueError(f"FlattenMultiDiscrete needs a MultiDiscrete or MultiBinary action space, not {space}.")
        self._counts = [int(count) for count in counts.flat]
        self.action_space = _discrete(self._counts)
        if env.has_wrapper_attr(METHOD):
            self.action_masks = self._joint_masks

    def _join(self, masks: Any) -> np.ndarray:
        """Masks list those of all entries one after another. A combination is legal if each entry is."""
        flat = as_booleans(np.hstack([np.ravel(part) for part in masks]))
        return functools.reduce(np.logical_and.outer, np.split(flat, np.cumsum(self._counts)[:-1])).ravel()

    def _joint_masks(self) -> np.ndarray:
        return self._join(self.env.get_wrapper_attr(METHOD)())

    def _with_joint_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, INFO_KEY: self._join(info[INFO_KEY])} if INFO_KEY in info else info

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(**kwargs)
        return obs, self._with_joint_mask(info)

    def step(self, action: Any) -> Any:
        *outcome, info = super().step(action)
        return *outcome, self._with_joint_mask(info)

    def action(self, action: Any) -> np.ndarray:
        index = np.array(np.unravel_index(int(action), self._counts), dtype=self._start.dtype)
        return self._start + index.reshape(self._start.shape)
