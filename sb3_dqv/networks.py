"""The Q and V networks, in the six arrangements of the paper (section VI) and two smaller ones."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_dqv.centering import Centering

SHARED_CONVOLUTIONS = {"dueling-1st": 1, "dueling-2nd": 2, "dueling-3rd": 3}
NO_BOUND = 1e9  # environments often write a huge number for infinity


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


SMALL_NETWORKS: dict[str, type[SmallCNN]] = {"tiny": TinyCNN, "micro": MicroCNN, "pooled": PooledCNN}
UNSHARED = ("separate", *SMALL_NETWORKS)
ARCHITECTURES = ("separate", "hard", *SHARED_CONVOLUTIONS, *SMALL_NETWORKS)


def make_preprocessor(space: spaces.Space, normalize_images: bool, rescale: bool) -> Callable[[Any], Any]:
    """SB3's ``preprocess_obs`` with the space inspected once, not at every call, and with any first category."""
    if isinstance(space, spaces.Dict):
        parts = {key: make_preprocessor(entry, normalize_images, rescale) for key, entry in space.items()}
        return lambda obs: {key: parts[key](entry) for key, entry in obs.items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = th.tensor(space.start, dtype=th.long)
        return lambda obs: preprocess_obs(obs.long() - start.to(obs.device, non_blocking=True), space)
    if normalize_images and is_image_space(space):
        return lambda obs: obs.to(th.float32, copy=True).div_(255.0)
    if rescale and isinstance(space, spaces.Box) and not is_image_space(space):
        low, high = th.tensor(space.low, dtype=th.float64), th.tensor(space.high, dtype=th.float64)
        bounded = (low < high) & (high - low < NO_BOUND)
        scale = th.where(bounded, 2 / (high - low), 1).float()
        shift = th.where(bounded, -(high + low) / (high - low), 0).float()
        return lambda obs: th.addcmul(
            shift.to(obs.device, non_blocking=True), obs.float(), scale.to(obs.device, non_blocking=True)
        )
    return lambda obs: obs.float()


class ValueNetwork(BasePolicy):
    """
    Maps observations to values: shape (batch, n_actions) for Q, and (batch, 1) for V.

    :param observation_space: Observation space
    :param action_space: Action space
    :param features_extractor: First part of the network
    :param head: The dense layers that follow it
    :param normalize_images: Divide images by 255
    :param rescale_inputs: Map each bounded entry of a Box to [-1, 1]
    :param centering: Preprocesses images, in place of the division by 255
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        head: nn.Sequential,
        normalize_images: bool = True,
        rescale_inputs: bool = False,
        centering: Centering | None = None,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.head, self.rescale_inputs, self.centering = head, rescale_inputs, centering

    def preprocessor(self) -> Callable[[Any], Any]:
        """What turns observations into the inputs of :meth:`from_inputs`."""
        if self.centering is not None:
            return self.centering.forward
        return make_preprocessor(self.observation_space, self.normalize_images, self.rescale_inputs)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        return features_extractor(self.preprocessor()(obs))

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self.from_inputs(self.preprocessor()(obs))

    def from_inputs(self, inputs: PyTorchObs) -> th.Tensor:
        """The values of observations that are already preprocessed."""
        return self.head(self.features_extractor(inputs))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self(observation).argmax(dim=1) + int(self.action_space.start)  # type: ignore[attr-defined]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("features_extractor", "head", "rescale_inputs", "centering")}
        return {**super()._get_constructor_parameters(), **own}


_PLAIN_MODULES = {
    *(ValueNetwork, Centering, AdvantageHead, ConvStack, *SMALL_NETWORKS.values()),
    *(NatureCNN, CombinedExtractor, FlattenExtractor),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Conv2d, nn.MaxPool2d, nn.Linear, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh),
}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def is_plain(network: nn.Module) -> bool:
    """True if a network is known to have no mode, no randomness, no hooks and no side effects, and takes any layout."""
    return all(type(module) in _PLAIN_MODULES and not has_hooks(module) for module in network.modules())


def speed_up(network: nn.Module) -> None:
    """Give a plain network channels-last weights and in-place ReLUs. Its results stay the same within rounding."""
    if is_plain(network):
        network.to(memory_format=th.channels_last)  # type: ignore[call-overload]
        for module in network.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = True


def he_initialize(network: nn.Module) -> None:
    """He's initialisation for every hidden layer. The output layer stays small, so that values start near zero."""
    layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    for layer in layers[:-1]:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
