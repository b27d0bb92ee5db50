"""Choosing actions: greedily by Q or by the user's policy, at random, and only among the legal ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dqv.envs.masks import check_masks, masks_at_hand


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
