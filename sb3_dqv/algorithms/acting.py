"""Choosing actions: greedily by Q or by the user's policy, at random, and only among the legal ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_dqv.algorithms.model import Model
from sb3_dqv.envs.masks import check_masks, masks_at_hand

Observation = np.ndarray | dict[str, np.ndarray]


def best_legal(q_values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """The index of the best action in each row."""
    if legal is None:
        return q_values.argmax(axis=1)
    return np.where(legal, np.nan_to_num(q_values), -np.inf).argmax(axis=1)  # legal even if the network has diverged


def epsilon_greedy(
    greedy: Callable[[], Any], n_states: int, space: spaces.Discrete, epsilon: float, legal: Any, rng: np.random.Generator
) -> np.ndarray:
    """
    One action of ``space`` for each state, each exploring on a draw of its own.

    :param greedy: Computes the indices of the greedy actions. Not called if every state explores.
    :param legal: The action masks, or None
    """
    explores = [row for row in range(n_states) if rng.random() < epsilon] if epsilon else []
    indices = np.empty(n_states, dtype=np.int64) if len(explores) == n_states else greedy()
    for row in explores:
        indices[row] = rng.integers(int(space.n)) if legal is None else rng.choice(np.flatnonzero(legal[row]))
    return (indices + int(space.start) if space.start else indices).astype(space.dtype, copy=False)


def legal_actions(observation: Any, given: Any, shape: tuple[int, int], required: bool) -> np.ndarray | None:
    """The masks for a call of ``predict`` outside training: those given, or else those at hand."""
    if given is None and (given := masks_at_hand(observation)) is None and required:
        raise ValueError(
            "This agent was trained with action masks, so it does not know the values of illegal actions, and it cannot "
            "see the masks here. Call predict(obs, action_masks=...), or wrap your VecEnv in sb3_dqv.VecActionMasks."
        )
    return None if given is None else check_masks(given, *shape)


class Acts(Model):
    """The part of ``ValueAlgorithm`` that plays, in training and after it."""

    def q_values(self, observation: Observation) -> np.ndarray:
        """Q for a batch of n observations, of shape (n, n_actions). A single observation counts as a batch of one."""
        return self.learner.values(self.policy, self.policy.q_net, self.policy.obs_to_tensor(observation)[0])

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose actions for one observation or a batch. Training calls this too.

        :param observation: The observation
        :param state: Passed through, for SB3's recurrent interface
        :param episode_start: The same
        :param deterministic: Play greedily, not ε-greedily
        :param action_masks: True for each legal action, of shape (n_actions,) or (n, n_actions). Training, SB3's
            ``evaluate_policy`` and ``EvalCallback``, and the zoo's commands need not pass them.
        :return: The actions, and ``state``
        """
        policy, space, collector = self.policy, self.action_space, self._collector if self._is_collecting else None
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict() was given the tuple (obs, info) from a Gymnasium reset(). Pass only obs.")
        by_q_alone = policy.acts_by_q_alone()
        needs_no_checks = by_q_alone and collector is not None and observation is self._last_obs
        obs: Any
        obs, is_batch = (observation, True) if needs_no_checks else policy.obs_to_tensor(observation)
        n_states = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        if collector is not None and action_masks is None:
            legal = collector.masks
        else:
            legal = legal_actions(observation, action_masks, (n_states, int(space.n)), self.uses_masks)

        def by_q() -> np.ndarray:
            return best_legal(self.learner.values(policy, policy.q_net, obs), legal)

        def by_policy() -> np.ndarray:
            nonlocal state
            chosen, state = policy.predict(observation, state, episode_start, deterministic)
            chosen = np.reshape(chosen, -1).astype(np.int64) - int(space.start)
            return chosen if legal is None else np.where(legal[np.arange(n_states), chosen], chosen, by_q())

        epsilon, rng = 0.0 if deterministic else self.exploration_rate, self._training_rng if collector else self._predict_rng
        actions = epsilon_greedy(by_q if by_q_alone else by_policy, n_states, space, epsilon, legal, rng)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts and self._n_updates == 0:  # an agent that has learnt never plays at random
            legal = self._collector and self._collector.masks
            actions = epsilon_greedy(list, n_envs, self.action_space, 1.0, legal, self._training_rng)
        else:
            actions, _ = self.predict(self._last_obs, deterministic=False)  # type: ignore[arg-type]
        return actions, actions
