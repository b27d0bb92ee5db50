"""Action masks, as sb3-contrib's ``action_masks()`` defines them: True for a legal action."""

import weakref
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

METHOD = "action_masks"
FINAL_MASK_KEY = "terminal_action_mask"


def check_masks(masks: Any, n_states: int, n_actions: int, when: str = "") -> np.ndarray:
    """Return masks as booleans of shape (n_states, n_actions), with a legal action in every row."""
    masks = np.array(masks, dtype=bool)
    if masks.shape[-1:] != (n_actions,) or masks.size not in (n_actions, n_states * n_actions):
        raise ValueError(f"action_masks must have shape ({n_actions},) or ({n_states}, {n_actions}), not {masks.shape}.")
    masks = np.broadcast_to(masks.reshape(-1, n_actions), (n_states, n_actions))
    playable = masks.any(axis=1)
    if not playable.all():
        raise ValueError(f"Environment {playable.argmin()} has no legal action{when} in a state that is not terminal.")
    return masks


class RecordFinalMask(gym.Wrapper):
    """Put the mask of a time-limited last state into ``info``, before a ``VecEnv`` resets it away."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, FINAL_MASK_KEY: np.array(self.env.get_wrapper_attr(METHOD)(), dtype=bool)}
        return obs, reward, terminated, truncated, info


def record_final_mask(env: gym.Env) -> gym.Env:
    """Wrap an environment in :class:`RecordFinalMask` if it has masks."""
    return RecordFinalMask(env) if env.has_wrapper_attr(METHOD) else env


_publishers: "weakref.WeakSet[VecActionMasks]" = weakref.WeakSet()


class VecActionMasks(VecEnvWrapper):
    """
    Make masks work in loops that call ``predict(obs)`` without them, such as ``evaluate_policy`` and the zoo's ``enjoy``.

    ``predict`` recognises the very object that this wrapper returned last, so it must be the outermost wrapper.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.latest_obs: VecEnvObs | None = None
        _publishers.add(self)

    def reset(self) -> VecEnvObs:
        self.latest_obs = self.venv.reset()
        return self.latest_obs

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self.latest_obs = step[0]
        return step


def publish_masks(env: VecEnv) -> VecEnv:
    """Wrap an environment in :class:`VecActionMasks` if it has masks."""
    return VecActionMasks(env) if env.has_attr(METHOD) else env


def published_masks(obs: Any) -> list[Any] | None:
    """The masks of the :class:`VecActionMasks` that has just returned ``obs``, if one has."""
    return next((env.env_method(METHOD) for env in list(_publishers) if env.latest_obs is obs), None)
