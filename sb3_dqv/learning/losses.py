"""The losses that ``loss`` names, and a term for logged data. Each is per transition, in the rewards' unit squared."""

import torch as th
from torch.nn import functional as F


def squared(values: th.Tensor, targets: th.Tensor, unit: th.Tensor | None = None) -> th.Tensor:
    """The error of eqs. 12 to 16."""
    return F.mse_loss(values, targets, reduction="none")


def huber(values: th.Tensor, targets: th.Tensor, unit: th.Tensor | None = None) -> th.Tensor:
    """Nature DQN's clipped error: half the square up to an error of ``unit`` or 1, and linear beyond."""
    if unit is None:
        return F.smooth_l1_loss(values, targets, reduction="none")
    return F.smooth_l1_loss(values / unit, targets / unit, reduction="none") * unit.square()


LOSSES = {"mse": squared, "huber": huber}


def conservative(values: th.Tensor, actions: th.Tensor, unit: th.Tensor | None = None) -> th.Tensor:
    """CQL's term (Kumar et al., 2020): logsumexp Q(s, ·) - Q(s, a). It lowers the actions that the log did not take."""
    logits = values if unit is None else values / unit
    losses = F.cross_entropy(logits, actions[:, 0], reduction="none")[:, None]
    return losses if unit is None else losses * unit.square()
