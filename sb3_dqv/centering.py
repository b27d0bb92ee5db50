"""Taking the background out of images, so that a network sees what moves."""

from collections.abc import Iterable

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

N_BATCHES, BATCH_SIZE = 64, 64  # the sample that the statistics come from
MIN_DEVIATION = 4.0  # grey levels. A screen that barely changed at first must not magnify later ones without bound.


class Centering(nn.Module):
    """
    Subtracts a mean image, and divides by one standard deviation for all pixels. Until it is fitted, it divides by 255.

    :param space: Images of bytes
    """

    shift: th.Tensor
    scale: th.Tensor
    fitted: th.Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not is_image_space(space):
            raise ValueError(f"center_images needs observations that are images of bytes, not {space}.")
        assert space.shape is not None
        self.register_buffer("shift", th.zeros(1, *space.shape))
        self.register_buffer("scale", th.tensor(1 / 255))
        self.register_buffer("fitted", th.tensor(False))

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images.to(th.float32, copy=True).mul_(self.scale).add_(self.shift)

    def fit(self, batches: Iterable[th.Tensor]) -> None:
        """Take both statistics from batches of equal size."""
        variances, means = map(th.stack, zip(*(th.var_mean(x.float(), dim=0, correction=0) for x in batches), strict=True))
        deviation = (variances.mean() + means.var(dim=0, correction=0).mean()).sqrt()
        self.scale.copy_(1 / deviation.clamp_min(MIN_DEVIATION))
        self.shift.copy_(-means.mean(dim=0) * self.scale)
        self.fitted.fill_(True)


def fit_centering(policy: nn.Module, buffer: ReplayBuffer) -> None:
    """Give every network of a policy the statistics of the images in the buffer, unless they have some."""
    first, *others = (module for module in policy.modules() if isinstance(module, Centering))
    if not first.fitted:
        first.fit(buffer.sample(BATCH_SIZE).observations for _ in range(N_BATCHES))
        for other in others:
            other.load_state_dict(first.state_dict())
