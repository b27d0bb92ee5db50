"""A whole network, from observations to values."""

from collections.abc import Collection
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_dqv.networks.heads import AdvantageHead, OutputScale
from sb3_dqv.networks.inputs import Preprocessor


class ValueNetwork(BasePolicy):
    """
    Maps observations to values in the unit of the rewards: shape (batch, n_actions) for Q, and (batch, 1) for V.

    :param observation_space: Observation space
    :param action_space: Action space
    :param features_extractor: First part of the network
    :param head: The dense layers that follow it
    :param normalize_images: Divide images by 255
    :param rescale_inputs: Map each bounded entry of a Box to [-1, 1]. For a Dict, this may name the keys to do it for.
    :param centering: Preprocesses observations by their statistics, in place of the two above
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        head: nn.Sequential,
        normalize_images: bool = True,
        rescale_inputs: bool | Collection[str] = False,
        centering: nn.Module | None = None,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.head, self.rescale_inputs, self.centering = head, rescale_inputs, centering
        self.scale = OutputScale()
        self.preprocessor = Preprocessor(observation_space, normalize_images, rescale_inputs)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        return features_extractor(self.preprocessor(obs) if self.centering is None else self.centering(obs))

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self.scale(self.head(self.extract_features(obs, self.features_extractor)))

    def move_scale(self, level: th.Tensor, unit: th.Tensor) -> None:
        """Take a new level and unit with no change in any value. An output layer that is frozen or unknown keeps the old."""
        layer = self.head[-1] if isinstance(self.head, nn.Sequential) else None
        if type(layer) not in (nn.Linear, AdvantageHead):
            return
        tensors: Any = (layer.weight, layer.bias)
        if not all(isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in tensors):
            return
        weight, bias, scale = *(tensor.detach() for tensor in tensors), self.scale
        weight.mul_(scale.unit / unit)
        bias.mul_(scale.unit / unit)
        (bias[:1] if type(layer) is AdvantageHead else bias).add_((scale.level - level) / unit)
        scale.level.copy_(level)
        scale.unit.copy_(unit)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the weights of SB3's ``QNetwork`` too, and let weights that come without a scale keep their values."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}q_net.")]:
            state_dict[f"{prefix}head.{key.removeprefix(f'{prefix}q_net.')}"] = state_dict.pop(key)
        if any(key.startswith(f"{prefix}head.") for key in state_dict):
            for name, value in {**OutputScale().state_dict(), "fitted": th.tensor(1.0)}.items():
                state_dict.setdefault(f"{prefix}scale.{name}", value)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self(observation).argmax(dim=1) + int(self.action_space.start)  # type: ignore[attr-defined]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("features_extractor", "head", "rescale_inputs", "centering")}
        return {**super()._get_constructor_parameters(), **own}
