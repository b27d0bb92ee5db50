"""The convolutional networks: the six arrangements of the paper (section VI), two for small frames and three for boards."""

from typing import ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

SHARED_CONVOLUTIONS = {"dueling-1st": 1, "dueling-2nd": 2, "dueling-3rd": 3}
NATURE_MIN_SIDE = 36
BOARD_MAX_SIDE = 64  # beyond it, the dense layer of a network without strides has over 8M weights


class ConvStack(BaseFeaturesExtractor):
    """
    Given convolutions, followed by a dense layer of its own.

    :param observation_space: Channel-first images
    :param convolutions: The convolutions and their activations, which another network may share
    :param features_dim: Width of the dense layer
    """

    def __init__(self, observation_space: spaces.Space, convolutions: list[nn.Module], features_dim: int) -> None:
        super().__init__(observation_space, features_dim)
        self.cnn = nn.Sequential(*convolutions, nn.Flatten())
        with th.no_grad():
            n_flatten = self.cnn(th.zeros(1, *(observation_space.shape or ()))).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flatten, features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(observations))


class SmallCNN(ConvStack):
    """A network for images with few channels, then 128 units."""

    convolutions: ClassVar[tuple[tuple[int, int, int], ...]]  # the channels, kernel size and stride of each
    pools: ClassVar[bool] = False  # halve the output of each by max pooling

    def __init__(self, observation_space: spaces.Space, features_dim: int = 128, normalized_image: bool = False) -> None:
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise ValueError(f"The architectures {', '.join(SMALL_NETWORKS)} need images, not {observation_space}.")
        assert observation_space.shape is not None
        layers: list[nn.Module] = []
        n_inputs = observation_space.shape[0]
        for channels, kernel_size, stride in self.convolutions:
            pooling = [nn.MaxPool2d(2, ceil_mode=True)] if self.pools else []
            layers += [nn.Conv2d(n_inputs, channels, kernel_size, stride), *pooling, nn.ReLU()]
            n_inputs = channels
        super().__init__(observation_space, layers, features_dim)


class TinyCNN(SmallCNN):
    """The paper's Tiny-DQV: Nature's convolutions with 8, 16 and 16 channels."""

    convolutions = ((8, 8, 4), (16, 4, 2), (16, 3, 1))


class MicroCNN(SmallCNN):
    """Two convolutions, for frames of 42×42."""

    convolutions = ((16, 6, 3), (32, 3, 2))


class PooledCNN(SmallCNN):
    """Two convolutions with max pooling, for frames of 42×42."""

    convolutions = ((16, 6, 2), (32, 3, 1))
    pools = True


def channel_axis(shape: tuple[int, ...]) -> int:
    """Where a board has its channels: apart from two equal sides, or else at its shorter end. A cube has them last."""
    first, middle, last = shape
    if first == middle or middle == last:
        return 2 if first == middle else 0
    return 0 if first < last else 2


class Planes(nn.Module):
    """Turns a batch of boards into channel-first planes."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.axis = channel_axis(shape) if len(shape) == 3 else None

    def forward(self, boards: th.Tensor) -> th.Tensor:
        if self.axis is None:
            return boards.unsqueeze(1)
        return boards.permute(0, 3, 1, 2) if self.axis else boards


class BoardCNN(ConvStack):
    """MinAtar's network (Young and Tian, 2019), for boards in either channel order: one 3×3 convolution, then 128 units."""

    channels: ClassVar[int] = 16

    def __init__(self, observation_space: spaces.Space, features_dim: int = 128, normalized_image: bool = False) -> None:
        shape = observation_space.shape or ()
        planes = Planes(shape)
        _, n_inputs, *sides = planes(th.empty(0, *shape)).shape
        super().__init__(observation_space, [planes, *self.convolutions(n_inputs, min(sides))], features_dim)

    def convolutions(self, n_inputs: int, side: int) -> list[nn.Module]:
        # Most cells of a very small board lie on its edge, where no unpadded kernel is centred.
        return [nn.Conv2d(n_inputs, self.channels, 3, padding=int(side < 8)), nn.ReLU()]


class TinyBoardCNN(BoardCNN):
    """A quarter of the channels and of the units, as the paper's Tiny-DQV has of Nature's."""

    channels = 4

    def __init__(self, observation_space: spaces.Space, features_dim: int = 32, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim)


class PooledBoardCNN(BoardCNN):
    """Two convolutions with max pooling between them, so that what is learnt in one place also holds nearby."""

    def convolutions(self, n_inputs: int, side: int) -> list[nn.Module]:
        first, second = nn.Conv2d(n_inputs, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=int(side < 8))
        return [first, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU(), second, nn.ReLU()]


SMALL_NETWORKS: dict[str, type[SmallCNN]] = {"tiny": TinyCNN, "micro": MicroCNN, "pooled": PooledCNN}
EXTRACTORS: dict[str, type[ConvStack]] = {**SMALL_NETWORKS, "pooled-board": PooledBoardCNN}
UNSHARED = ("separate", *EXTRACTORS)
ARCHITECTURES = ("separate", "hard", *SHARED_CONVOLUTIONS, *EXTRACTORS)


def is_board(space: spaces.Space, normalize_images: bool = True) -> bool:
    """True for a grid that Nature's network cannot take, because it is too small or not an image."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return False
    sides = Planes(space.shape)(th.empty(0, *space.shape)).shape[2:]
    fits_nature = is_image_space(space, normalized_image=not normalize_images) and min(sides) >= NATURE_MIN_SIDE
    return not fits_nature and max(sides) <= BOARD_MAX_SIDE
