"""The ends of a network: its output layer, and the unit of its outputs."""

import torch as th
from torch import nn


class AdvantageHead(nn.Linear):
    """
    Q's output layer as a level plus zero-mean advantages (Wang et al., 2016), so that the values of seldom taken
    actions rise and fall with the others. The level is part of Q, and is not V.
    """

    def __init__(self, n_inputs: int, n_actions: int) -> None:
        super().__init__(n_inputs, 1 + n_actions)

    def forward(self, features: th.Tensor) -> th.Tensor:
        outputs = super().forward(features)
        level, advantages = outputs[:, :1], outputs[:, 1:]
        return advantages + (level - advantages.mean(dim=1, keepdim=True))


class OutputScale(nn.Module):
    """Turns outputs of about unit size into values: ``level + unit · output``. Until it is fitted, it changes nothing."""

    level: th.Tensor
    unit: th.Tensor
    reward_size: th.Tensor  # the root mean square of the rewards that are not zero
    fitted: th.Tensor  # how many times

    def __init__(self) -> None:
        super().__init__()
        for name, value in (("level", 0.0), ("unit", 1.0), ("reward_size", 0.0), ("fitted", 0.0)):
            self.register_buffer(name, th.tensor(value))

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        return th.addcmul(self.level, outputs, self.unit)
