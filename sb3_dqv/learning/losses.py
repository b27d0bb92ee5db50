"""The losses that ``loss`` names. Each gives one number per transition, in the square of the rewards' unit."""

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
