"""A batch of transitions in the form that the targets use."""

from typing import Any, NamedTuple

import torch as th


def _rows(value: Any, rows: slice) -> Any:
    if isinstance(value, dict):
        return {key: entry[rows] for key, entry in value.items()}
    return None if value is None else value[rows]


class Outcomes(NamedTuple):
    """What followed each action of a batch."""

    rewards: th.Tensor  # (batch, 1)
    discounts: th.Tensor  # (batch, 1): γⁿ, and 0 after a termination
    next_states: Any
    next_masks: th.Tensor | None  # (batch, n_actions)

    def backup(self, next_values: th.Tensor) -> th.Tensor:
        """r + d · value"""
        return th.addcmul(self.rewards, self.discounts, next_values)

    def legal(self, next_q: th.Tensor) -> th.Tensor:
        """Q values of the next states in which no masked action can be a maximum."""
        return next_q if self.next_masks is None else next_q.where(self.next_masks, -th.inf)

    def rows(self, rows: slice) -> "Outcomes":
        return Outcomes(*(_rows(field, rows) for field in self))
