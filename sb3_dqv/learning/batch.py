"""A batch of transitions, in the form that targets and losses use."""

from typing import Any, NamedTuple

import torch as th


def as_column(tensor: th.Tensor) -> th.Tensor:
    """Users' code may give a number per transition in the shape (batch,) or (batch, 1)."""
    return tensor[:, None] if tensor.dim() == 1 else tensor


class Batch(NamedTuple):
    """
    :param states: Observations, as the networks take them
    :param actions: Indices into Q's outputs, of shape (batch, 1)
    :param rewards: Shape (batch, 1). With ``n_steps``, the discounted sum of up to n rewards.
    :param discounts: Shape (batch, 1): γⁿ, and 0 after a termination
    :param next_states: The observations that the rewards led to
    :param next_masks: Their legal actions, of shape (batch, n_actions), if the environment has masks
    :param unit: The typical size of a value's deviation from the mean, with ``scale_rewards``
    :param masks: The legal actions of ``states``, like ``next_masks``. At an episode's start, only the action taken.
    """

    states: Any
    actions: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    next_states: Any
    next_masks: th.Tensor | None = None
    unit: th.Tensor | None = None
    masks: th.Tensor | None = None

    @classmethod
    def of(cls, samples: Any, gamma: float, first_action: int, unit: th.Tensor | None) -> "Batch":
        """From the samples of any SB3 replay buffer."""
        actions = samples.actions.long()
        discounts = th.full_like(samples.rewards, gamma) if samples.discounts is None else samples.discounts
        return cls(
            samples.observations,
            actions - first_action if first_action else actions,
            samples.rewards,
            th.addcmul(discounts, discounts, samples.dones, value=-1),  # 0 where done
            samples.next_observations,
            getattr(samples, "next_masks", None),
            unit,
            getattr(samples, "masks", None),
        )

    def backup(self, next_values: th.Tensor) -> th.Tensor:
        """r + d · value"""
        return th.addcmul(self.rewards, self.discounts, as_column(next_values))

    def legal(self, next_q: th.Tensor) -> th.Tensor:
        """Q values of the next states in which no masked action can be a maximum."""
        return next_q if self.next_masks is None else next_q.where(self.next_masks, -th.inf)

    def advantages(self, q: th.Tensor) -> th.Tensor:
        """Q(s, a) - max Q(s, ·) of the actions taken, from Q values of the states. No masked action is a maximum."""
        legal = q if self.masks is None else q.where(self.masks, -th.inf)
        return q.gather(1, self.actions) - legal.amax(dim=1, keepdim=True)
