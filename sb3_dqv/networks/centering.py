"""Taking the background out of images, so that a network sees what moves."""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_dqv import migrations

BATCH_SIZE = 64  # images that join the statistics at a time
MAX_FIRST_BATCHES = 64
UPDATES_PER_BATCH = 50
MIN_DEVIATION = 4.0  # grey levels. A screen that barely changed so far must not magnify later ones without bound.


class Centering(nn.Module):
    """
    Subtracts a mean image, and divides by one standard deviation for all pixels. Until it is fitted, it divides by 255.

    :param space: Images of bytes
    """

    shift: th.Tensor
    scale: th.Tensor
    fitted: th.Tensor  # on how many images. Infinity keeps the statistics as they are.

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not is_image_space(space):
            raise ValueError(f"center_images needs observations that are images of bytes, not {space}.")
        assert space.shape is not None
        self.register_buffer("shift", th.zeros(1, *space.shape))
        self.register_buffer("scale", th.tensor(1 / 255))
        self.register_buffer("fitted", th.tensor(0.0))

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images.to(th.float32, copy=True).mul_(self.scale).add_(self.shift)

    def fit(self, images: th.Tensor) -> None:
        """Add a batch to the images that both statistics cover."""
        if self.fitted.isinf():
            return
        share = len(images) / self.fitted.add_(len(images))
        old_mean = -self.shift / self.scale
        offsets = images.float() - old_mean
        step = share * offsets.mean(dim=0)
        variance = (1 - share) / self.scale**2 + share * offsets.square_().mean() - step.square().mean()
        self.scale.copy_(variance.clamp_min(MIN_DEVIATION**2).rsqrt())
        self.shift.copy_(-(old_mean + step) * self.scale)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Weights that were trained without centring keep their inputs."""
        if not any(key.startswith(prefix) for key in state_dict):
            plain = {"shift": th.zeros_like(self.shift), "scale": th.tensor(1 / 255), "fitted": th.tensor(math.inf)}
            state_dict.update({prefix + name: value for name, value in plain.items()})
        migrations.upgrade_centering(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def fit_centering(policy: nn.Module, buffer: ReplayBuffer, n_updates: int, n_coming: int) -> None:
    """
    Keep the statistics of a policy's networks in step with the buffer. Call it before each round of updates.

    :param n_updates: Updates so far
    :param n_coming: Updates in this round
    """
    n_batches = len(range(-n_updates % UPDATES_PER_BATCH, n_coming, UPDATES_PER_BATCH))
    if n_batches == 0:
        return
    first, *others = (module for module in policy.modules() if isinstance(module, Centering))
    if first.fitted == 0:
        n_batches = min(math.ceil(buffer.size() * buffer.n_envs / BATCH_SIZE), MAX_FIRST_BATCHES)
    for _ in range(n_batches):
        first.fit(buffer.sample(BATCH_SIZE).observations)
    for other in others:
        other.load_state_dict(first.state_dict())
