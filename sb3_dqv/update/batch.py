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


class Batch(NamedTuple):
    """The samples of any SB3 replay buffer, with what ours adds."""

    states: Any
    actions: th.Tensor
    rewards: th.Tensor
    dones: th.Tensor
    discounts: th.Tensor | None
    next_states: Any
    next_masks: th.Tensor | None
    weights: th.Tensor | None

    @classmethod
    def of(cls, samples: Any) -> "Batch":
        return cls(
            *(samples.observations, samples.actions, samples.rewards, samples.dones, samples.discounts),
            *(samples.next_observations, getattr(samples, "next_masks", None), getattr(samples, "weights", None)),
        )

    def action_indices(self, first_action: int) -> th.Tensor:
        return self.actions.long() - first_action if first_action else self.actions.long()

    def outcomes(self, gamma: float) -> Outcomes:
        discounts = (1 - self.dones).mul_(gamma if self.discounts is None else self.discounts)
        return Outcomes(self.rewards, discounts, self.next_states, self.next_masks)
