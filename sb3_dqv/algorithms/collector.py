"""Stepping the environments, so that only sound transitions reach the buffer."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dqv.envs.atari import GAME_KEY
from sb3_dqv.envs.masks import FINAL_MASK_KEY, INFO_KEY, MaskReader, check_masks
from sb3_dqv.envs.stepping import step_owning
from sb3_dqv.envs.vector import RESET_STEP_KEY
from sb3_dqv.errors import NonFiniteError
from sb3_dqv.replay.buffer import NEXT_MASK_KEY


def check_finite(what: str, batch: Any, step: int, first_env: int = 0) -> None:
    if isinstance(batch, dict):
        for key, entry in batch.items():
            check_finite(f"{what} {key!r}", entry, step, first_env)
        return
    batch = np.asarray(batch)
    if batch.dtype.kind != "f" or (batch.size <= 16 and math.isfinite(sum(batch.ravel().tolist()))):  # the quicker for a few
        return
    if not (finite := np.isfinite(batch)).all():
        env = first_env + (int(np.argwhere(~finite)[0, 0]) if batch.ndim else 0)
        raise NonFiniteError(
            f"Environment {env} returned a non-finite {what} ({batch[~finite][0]}) at step {step}. "
            "Training stopped before it reached the replay buffer."
        )


@dataclasses.dataclass
class Rollout:
    """What has been collected since the last update. It outlives a call of ``learn``, so that stopping shifts no update."""

    steps: int = 0
    episodes: int = 0

    def is_complete(self, train_freq: TrainFreq) -> bool:
        return (self.steps if train_freq.unit is TrainFrequencyUnit.STEP else self.episodes) >= train_freq.frequency


class Collector:
    """
    :param env: The environments, in the state that the agent is to act in
    :param step: The run's step count, for messages
    :param masks: The masks of that state, if they are known from an earlier call of ``learn``
    """

    def __init__(self, env: VecEnv, step: int, masks: np.ndarray | None = None) -> None:
        self.env, self._normalizer = env, unwrap_vec_normalize(env)
        self._n_actions = int(env.action_space.n)  # type: ignore[attr-defined]
        self._reader = MaskReader(env)
        self.spends_a_step_on_resets = getattr(env.unwrapped, "spends_a_step_on_resets", False)
        self.masks = self._checked(self._reader.read(), step) if masks is None else masks
        self.deferred: list[Callable[[], None]] = []  # to run once the step under way is stored

    def _checked(self, masks: list[Any] | None, step: int) -> np.ndarray | None:
        return None if masks is None else check_masks(masks, self.env.num_envs, self._n_actions, f" after step {step}")

    def step(self, actions: np.ndarray, step: int) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """``env.step``, checked. Each ``info`` gets the mask of the state that the step led to, for the buffer."""
        obs, rewards, dones, infos = step_owning(self.env, actions)
        # One bad value spoils a normaliser's statistics, and with them every environment's normalised values.
        check_finite("reward", rewards if self._normalizer is None else self._normalizer.old_reward, step)
        check_finite("observation", obs if self._normalizer is None else self._normalizer.old_obs, step)
        for env in np.asarray(dones).nonzero()[0].tolist():
            info = infos[env]
            final = info.get("terminal_observation", 0)
            rows = {key: [entry] for key, entry in final.items()} if isinstance(final, dict) else [final]
            check_finite("observation", rows, step, first_env=env)
            if GAME_KEY in info:
                info.pop("episode", None)
                info.update({"episode": info[GAME_KEY]} if info[GAME_KEY] else {})
        if self.masks is not None or INFO_KEY in infos[0]:
            self._advance_masks(dones, infos, step)
        for info in infos if self.spends_a_step_on_resets else ():
            info[NEXT_MASK_KEY] = info.get(NEXT_MASK_KEY, np.ones(self._n_actions, bool)) & (RESET_STEP_KEY not in info)
        return obs, rewards, dones, infos

    def _advance_masks(self, dones: np.ndarray, infos: list[dict[str, Any]], step: int) -> None:
        anything = np.ones(self._n_actions, bool)
        before, now = self.masks, self._reader.read(dones, infos) or [anything] * len(infos)
        reached = list(now)
        for env in np.flatnonzero(dones).tolist():
            info, stays = infos[env], self.spends_a_step_on_resets
            if not info.get("TimeLimit.truncated", False):
                reached[env] = anything  # nothing is bootstrapped from a terminal state
            elif (final := info.get(FINAL_MASK_KEY, info.get(INFO_KEY))) is not None:
                reached[env] = final
            elif not stays:  # a VecEnv class that we cannot look into has reset it away
                reached[env] = anything if before is None else before[env]
            if not np.any(reached[env]):
                raise ValueError(f"Environment {env} has no legal action at its time limit, in a state that is not terminal.")
            if stays:
                now[env] = anything  # its next action is ignored
        self.masks = self._checked(now, step)
        for info, mask in zip(infos, reached, strict=True):
            info[NEXT_MASK_KEY] = np.array(mask, bool).reshape(-1)
