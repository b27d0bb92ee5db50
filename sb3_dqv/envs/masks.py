"""Action masks, from sb3-contrib's ``action_masks()`` or Gymnasium's ``info["action_mask"]``: True for a legal action."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dqv.callers import calling_frames

METHOD = "action_masks"
INFO_KEY = "action_mask"
FINAL_MASK_KEY = "terminal_action_mask"
KINDS = ("info", "method")
METHOD_IS_HIDDEN = "hides_action_masks"


def as_booleans(masks: Any) -> np.ndarray:
    """A copy. A mask that is meant to be added to logits, with 0 for a legal action, would come out inverted."""
    given = np.asarray(masks)
    if given.dtype.kind in "if" and not given.min(initial=0) >= 0:
        raise ValueError(f"An action mask must hold True or 1 for a legal action, and else False or 0, not {given.min()}.")
    return given.astype(bool)


def check_masks(masks: Any, n_states: int, n_actions: int, when: str = "") -> np.ndarray:
    """Return masks as booleans of shape (n_states, n_actions), with a legal action in every row."""
    masks = as_booleans(masks)
    if masks.shape[-1:] != (n_actions,) or masks.size not in (n_actions, n_states * n_actions):
        raise ValueError(f"action_masks must have shape ({n_actions},) or ({n_states}, {n_actions}), not {masks.shape}.")
    masks = np.broadcast_to(masks.reshape(-1, n_actions), (n_states, n_actions))
    playable = masks.any(axis=1)
    if not playable.all():
        raise ValueError(f"Environment {playable.argmin()} has no legal action{when} in a state that is not terminal.")
    return masks


class MaskReader:
    """Reads the masks of the states that a ``VecEnv`` is in, wherever it keeps them."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self._has_method = env, env.has_attr(METHOD) and not env.has_attr(METHOD_IS_HIDDEN)
        self._innermost = env.unwrapped

    def read(self, dones: Any = None, infos: Sequence[dict[str, Any]] | None = None) -> list[Any] | None:
        """One mask for each environment, or None if they give none. Except after a reset, pass what the step returned."""
        if self._has_method:
            return self.env.env_method(METHOD)
        latest: Any = getattr(self._innermost, "reset_infos", ())
        if infos is not None:
            latest = [latest[i] if dones[i] and latest else info for i, info in enumerate(infos)]
        for info in latest:
            if INFO_KEY in info:
                return [other.get(INFO_KEY, np.ones_like(info[INFO_KEY])) for other in latest]
        return None


class HideMasks(gym.Wrapper):
    """
    Keep an agent from seeing an environment's masks.

    :param kinds: Of ``KINDS``
    """

    def __init__(self, env: gym.Env, kinds: Collection[str] = KINDS) -> None:
        super().__init__(env)
        self._hides_info = "info" in kinds
        if "method" in kinds:  # a VecEnv would find the method beneath any wrapper
            setattr(self, METHOD_IS_HIDDEN, True)

    def _without_mask(self, result: tuple[Any, ...]) -> Any:
        if not (self._hides_info and INFO_KEY in result[-1]):
            return result
        return *result[:-1], {key: value for key, value in result[-1].items() if key != INFO_KEY}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._without_mask(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._without_mask(self.env.step(action))


_publishers: "weakref.WeakSet[VecActionMasks]" = weakref.WeakSet()


class VecActionMasks(VecEnvWrapper):
    """
    Make masks work in a loop that calls ``predict(obs)`` without them, such as the zoo's ``enjoy``.

    ``predict`` recognises the very object that this wrapper returned last, so it must be the outermost wrapper.

    :param venv: Environments that give masks
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.latest_obs: VecEnvObs | None = None
        self.latest_outcome: tuple[Any, ...] = ()
        _publishers.add(self)

    def reset(self) -> VecEnvObs:
        self.latest_obs, self.latest_outcome = self.venv.reset(), ()
        return self.latest_obs

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self.latest_obs, self.latest_outcome = step[0], step[2:]
        return step


def masks_at_hand(obs: Any) -> list[Any] | None:
    """The masks of observations that have just come from a :class:`VecActionMasks`, or from SB3's ``evaluate_policy``."""
    for env in list(_publishers):
        if env.latest_obs is obs:
            return MaskReader(env.venv).read(*env.latest_outcome)
    for frame in calling_frames():
        if frame.f_code is evaluate_policy.__code__:
            names = frame.f_locals
            return MaskReader(names["env"]).read(names.get("dones"), names.get("infos"))
    return None
