"""The one place that turns settings into networks, for our policies and for those of SB3's DQN and QR-DQN."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN, create_mlp
from torch import nn

from sb3_dqv import settings
from sb3_dqv.networks import architectures
from sb3_dqv.networks.architectures import EXTRACTORS, BoardCNN, ConvStack, TinyBoardCNN, TinyCNN
from sb3_dqv.networks.centering import Centering
from sb3_dqv.networks.heads import AdvantageHead
from sb3_dqv.networks.value import ValueNetwork

ON_A_BOARD = {NatureCNN: BoardCNN, TinyCNN: TinyBoardCNN}
ONLY_OURS = ("advantage_head", "layer_norm", "rescale_inputs")  # settings that SB3's own policies cannot be given


class CenteredExtractor(BaseFeaturesExtractor):
    """Another extractor behind the preprocessing of ``center_images``, for a policy of SB3's."""

    def __init__(self, observation_space: spaces.Space, extractor_class: type[BaseFeaturesExtractor], **kwargs: Any) -> None:
        centering, extractor = Centering(observation_space), extractor_class(observation_space, **kwargs)
        super().__init__(observation_space, extractor.features_dim)
        self.centering, self.extractor = centering, extractor

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.extractor(self.centering(observations))


@dataclasses.dataclass
class Blueprint:
    """The settings of ``DQVPolicy`` that shape a network, checked and completed. That class explains them."""

    observation_space: spaces.Space
    action_space: spaces.Discrete
    features_extractor_class: type[BaseFeaturesExtractor]
    features_extractor_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    net_arch: Any = None
    activation_fn: type[nn.Module] = nn.ReLU
    normalize_images: bool = True
    architecture: str = "separate"
    he_init: bool = False
    rescale_inputs: bool | Collection[str] = False
    center_images: bool = False
    advantage_head: bool = False
    layer_norm: bool = False

    def __post_init__(self) -> None:
        architecture, extractor = self.architecture, self.features_extractor_class
        settings.choice("architecture", architecture, architectures.ARCHITECTURES)
        if architecture not in ("separate", "hard") and extractor is not NatureCNN:
            raise ValueError(
                f"The architecture {architecture!r} is a variant of the Nature network, so it needs CnnPolicy and its "
                f"default extractor. With {extractor.__name__}, use 'separate' or 'hard'."
            )
        if self.net_arch is None:
            self.net_arch = [] if extractor is NatureCNN else [64, 64]
        if not isinstance(self.net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of layer widths, not {self.net_arch!r}.")
        self.net_arch = [settings.count("Each width in net_arch", width) for width in self.net_arch]
        self.extractor_class: Any = EXTRACTORS.get(architecture, extractor)
        is_board = architectures.is_board(self.observation_space, self.normalize_images)
        if architecture == "pooled-board" and not is_board:
            raise ValueError(
                f"The architecture 'pooled-board' needs a board, not {self.observation_space}. For images, use 'pooled'."
            )
        if self.extractor_class in ON_A_BOARD and is_board:
            if architectures.SHARED_CONVOLUTIONS.get(architecture, 0) > 1:
                raise ValueError(
                    f"The architecture {architecture!r} needs images. A board has one convolution: use 'dueling-1st'."
                )
            self.extractor_class = ON_A_BOARD[self.extractor_class]

    def extractor(self) -> BaseFeaturesExtractor:
        return self._normalized(self.extractor_class(self.observation_space, **self.features_extractor_kwargs))

    def _normalized(self, extractor: Any) -> BaseFeaturesExtractor:
        """``layer_norm`` also covers the dense layer of the convolutional networks that we or SB3 wrote."""
        if self.layer_norm and (type(extractor) is NatureCNN or isinstance(extractor, ConvStack)):
            extractor.linear.insert(1, nn.LayerNorm(extractor.features_dim))
        return extractor

    def q_net(self, extractor: BaseFeaturesExtractor) -> ValueNetwork:
        head = self._head(extractor, int(self.action_space.n))
        if self.advantage_head:
            head[-1] = AdvantageHead(head[-1].in_features, head[-1].out_features)
        return self._join(extractor, head)

    def v_net(self, extractor: BaseFeaturesExtractor) -> ValueNetwork:
        return self._join(extractor, self._head(extractor, 1))

    def v_net_on(self, q_net: ValueNetwork) -> ValueNetwork:
        """A V that shares layers with Q."""
        shared: Any = q_net.features_extractor
        if self.architecture == "hard":
            *hidden, output = q_net.head
            return self._join(shared, [*hidden, nn.Linear(output.in_features, 1)])  # type: ignore[arg-type]
        ends = [index + 1 for index, layer in enumerate(shared.cnn) if isinstance(layer, nn.ReLU)]
        convolutions = list(shared.cnn)[: ends[architectures.SHARED_CONVOLUTIONS[self.architecture] - 1]]
        return self.v_net(self._normalized(ConvStack(self.observation_space, convolutions, shared.features_dim)))

    def _head(self, extractor: BaseFeaturesExtractor, n_outputs: int) -> list[Any]:
        norm: list[Any] = [nn.LayerNorm] if self.layer_norm else []
        return create_mlp(extractor.features_dim, n_outputs, self.net_arch, self.activation_fn, post_linear_modules=norm)

    def _join(self, extractor: BaseFeaturesExtractor, head: list[Any]) -> ValueNetwork:
        return ValueNetwork(
            *(self.observation_space, self.action_space, extractor, nn.Sequential(*head)),
            *(self.normalize_images, self.rescale_inputs),
            centering=Centering(self.observation_space) if self.center_images else None,
        )

    def initialize(self, network: nn.Module) -> None:
        """He's initialisation for every hidden layer. The output layer stays small, so that values start near zero."""
        layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        for layer in layers[:-1] if self.he_init else ():
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def for_sb3(self) -> dict[str, Any]:
        """The ``policy_kwargs`` with which a policy of SB3's builds this Q network. :meth:`initialize` must follow."""
        extractor, kwargs = self.extractor_class, self.features_extractor_kwargs
        if self.center_images:
            extractor, kwargs = CenteredExtractor, {**kwargs, "extractor_class": extractor}
        return {
            "features_extractor_class": extractor,
            "features_extractor_kwargs": kwargs,
            "net_arch": self.net_arch,
            "activation_fn": self.activation_fn,
            "normalize_images": self.normalize_images and not self.center_images,
        }


SETTINGS = tuple(field.name for field in dataclasses.fields(Blueprint))
