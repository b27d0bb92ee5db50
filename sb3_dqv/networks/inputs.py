"""From observations to the inputs of a network."""

from collections.abc import Collection
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs

NO_BOUND = 1e9  # environments often write a huge number for infinity


class Preprocessor:
    """
    SB3's ``preprocess_obs`` with the space inspected once, not at every call, and with any first category.

    :param normalize_images: Divide images by 255
    :param rescale: Map each bounded entry of a Box to [-1, 1]. For a Dict, this may name the keys to do it for.
    """

    def __init__(self, space: spaces.Space, normalize_images: bool, rescale: bool | Collection[str]) -> None:
        self.space = space
        self.divides = normalize_images and is_image_space(space)
        self.parts: dict[str, Preprocessor] | None = None
        self.start: th.Tensor | None = None
        self.line: tuple[th.Tensor, th.Tensor] | None = None
        if isinstance(space, spaces.Dict):
            keys = rescale if isinstance(rescale, Collection) else space.keys() if rescale else ()
            self.parts = {key: Preprocessor(entry, normalize_images, key in keys) for key, entry in space.items()}
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.start = th.tensor(space.start, dtype=th.long)
        elif rescale and isinstance(space, spaces.Box) and not is_image_space(space):
            low, high = th.tensor(space.low, dtype=th.float64), th.tensor(space.high, dtype=th.float64)
            bounded = (low < high) & (high - low < NO_BOUND)
            self.line = (
                th.where(bounded, -(high + low) / (high - low), 0).float(),
                th.where(bounded, 2 / (high - low), 1).float(),
            )
        self.only_converts = not self.divides and self.parts is self.start is self.line is None

    def __call__(self, obs: Any) -> Any:
        if self.parts is not None:
            return {key: self.parts[key](entry) for key, entry in obs.items()}
        if self.start is not None:
            return preprocess_obs(obs.long() - self.start.to(obs.device, non_blocking=True), self.space)
        if self.divides:
            return obs.to(th.float32, copy=True).div_(255.0)
        if self.line is not None:
            shift, scale = (part.to(obs.device, non_blocking=True) for part in self.line)
            return th.addcmul(shift, obs.float(), scale)
        return obs.float()
