"""SB3 policies that hold Q, V and one target copy."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_dqv import networks, settings
from sb3_dqv.centering import Centering
from sb3_dqv.errors import DivergenceError, check_version
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.networks import ValueNetwork

POLICY_FORMAT = 1


class DQVPolicy(BasePolicy):
    """
    Acts greedily on Q. The arguments up to ``optimizer_kwargs`` are those of SB3's ``DQNPolicy``.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param net_arch: Hidden layers after the extractor: none after the Nature network, else two of 64 units
    :param activation_fn: Their activation
    :param features_extractor_class: Features extractor
    :param features_extractor_kwargs: Its arguments
    :param normalize_images: Divide images by 255
    :param optimizer_class: Optimiser, of which Q and V get one each
    :param optimizer_kwargs: Its arguments, without the learning rate
    :param architecture: What Q and V share: ``separate``, ``hard``, ``dueling-1st``, ``dueling-2nd``, ``dueling-3rd``,
        or nothing in the small networks ``tiny``, ``micro`` and ``pooled``
    :param he_init: Use He's initialisation for hidden layers, not PyTorch's
    :param rescale_inputs: Map each bounded entry of a Box observation to [-1, 1]
    :param with_v: Build V. Set by the algorithm.
    :param target: The network that has a target copy, ``q_net`` or ``v_net``. Set by the algorithm.
    :param center_images: Subtract the mean image so far, and scale what is left to a standard deviation of 1
    :param advantage_head: Build Q's outputs from a level that all actions share and an advantage for each
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    action_space: spaces.Discrete
    q_net: ValueNetwork
    v_net: ValueNetwork
    q_net_target: ValueNetwork
    v_net_target: ValueNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        architecture: str = "separate",
        he_init: bool = False,
        rescale_inputs: bool = False,
        with_v: bool = True,
        target: str = "v_net",
        center_images: bool = False,
        advantage_head: bool = False,
    ) -> None:
        extractor = features_extractor_class or self.default_extractor
        super().__init__(
            observation_space,
            action_space,
            extractor,
            dict(features_extractor_kwargs or {}),
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            normalize_images=normalize_images,
        )
        settings.choice("architecture", architecture, networks.ARCHITECTURES)
        if architecture not in ("separate", "hard") and extractor is not NatureCNN:
            raise ValueError(
                f"The architecture {architecture!r} is a variant of the Nature network, so it needs CnnPolicy and its "
                f"default extractor. With {extractor.__name__}, use 'separate' or 'hard'."
            )
        if architecture not in networks.UNSHARED and not with_v:
            raise ValueError(f"The architecture {architecture!r} shares layers with V, and DDQN has no V.")
        if net_arch is None:
            net_arch = [] if extractor is NatureCNN else [64, 64]
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of layer widths, not {net_arch!r}.")
        self.net_arch = [settings.count("Each width in net_arch", width) for width in net_arch]
        self.activation_fn, self.architecture, self.he_init = activation_fn, architecture, he_init
        self.rescale_inputs, self.with_v, self.target = rescale_inputs, with_v, target
        self.center_images, self.advantage_head = center_images, advantage_head

        self.q_net = self.make_q_net()
        if with_v:
            self.v_net = self.make_v_net()
        for network in self.children():
            if he_init:
                networks.he_initialize(network)
            networks.speed_up(network)
        self.add_module(f"{target}_target", copy.deepcopy(getattr(self, target)))
        self.set_training_mode(False)
        self.optimizer = self._make_optimizer(self.q_net, lr_schedule(1))
        if with_v:
            self.v_optimizer = self._make_optimizer(self.v_net, lr_schedule(1))

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        if self.architecture in networks.SMALL_NETWORKS:
            return networks.SMALL_NETWORKS[self.architecture](self.observation_space, **self.features_extractor_kwargs)
        return super().make_features_extractor()

    def _make_network(self, extractor: BaseFeaturesExtractor, n_outputs: int) -> ValueNetwork:
        head = nn.Sequential(*create_mlp(extractor.features_dim, n_outputs, self.net_arch, self.activation_fn))
        return self._join(extractor, head)

    def _join(self, extractor: BaseFeaturesExtractor, head: nn.Sequential) -> ValueNetwork:
        centering = Centering(self.observation_space) if self.center_images else None
        return ValueNetwork(
            self.observation_space, self.action_space, extractor, head, self.normalize_images, self.rescale_inputs, centering
        )

    def make_q_net(self) -> ValueNetwork:
        network = self._make_network(self.make_features_extractor(), int(self.action_space.n))
        if self.advantage_head:
            output: Any = network.head[-1]
            network.head[-1] = networks.AdvantageHead(output.in_features, output.out_features)
        return network

    def make_v_net(self) -> ValueNetwork:
        if self.architecture in networks.UNSHARED:
            return self._make_network(self.make_features_extractor(), 1)
        shared: Any = self.q_net.features_extractor
        if self.architecture == "hard":
            *hidden, output = self.q_net.head
            head = nn.Sequential(*hidden, nn.Linear(output.in_features, 1))  # type: ignore[arg-type]
            return self._join(shared, head)
        convolutions = list(shared.cnn)[: 2 * networks.SHARED_CONVOLUTIONS[self.architecture]]
        return self._make_network(networks.ConvStack(self.observation_space, convolutions, shared.features_dim), 1)

    def _make_optimizer(self, network: nn.Module, learning_rate: float) -> th.optim.Optimizer:
        kwargs = dict(self.optimizer_kwargs)
        if self.optimizer_class in (th.optim.Adam, th.optim.AdamW) and not kwargs.keys() & {"foreach", "differentiable"}:
            kwargs.setdefault("fused", True)
        return self.optimizer_class(network.parameters(), lr=learning_rate, **kwargs)  # type: ignore[call-arg]

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.q_net._predict(observation, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch norm in Q and V. The target copy always stays in evaluation mode."""
        self.train(mode)
        getattr(self, f"{self.target}_target").eval()

    @th.no_grad()
    def update_target(self, tau: float) -> None:
        """Move the target copy a share ``tau`` of the way to its network. Batch-norm statistics are copied whole."""
        online, target = getattr(self, self.target), getattr(self, f"{self.target}_target")
        for source, destination in zip(online.parameters(), target.parameters(), strict=True):
            destination.lerp_(source, tau)
        for source, destination in zip(online.buffers(), target.buffers(), strict=True):
            destination.copy_(source)

    # PyTorch's vector helpers, which SB3 uses, cannot handle channels-last weights.
    def parameters_to_vector(self) -> np.ndarray:
        return th.cat([parameter.detach().flatten() for parameter in self.parameters()]).cpu().numpy()

    @th.no_grad()
    def load_from_vector(self, vector: np.ndarray) -> None:
        pieces = th.as_tensor(vector).split([parameter.numel() for parameter in self.parameters()])
        for parameter, piece in zip(self.parameters(), pieces, strict=True):
            parameter.copy_(piece.view(parameter.shape))

    def save(self, path: PathOrStream) -> None:
        """Save the policy alone, atomically."""
        self.check_finite()
        with atomic_write(path) as file:
            saved = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
            th.save({**saved, "format_version": POLICY_FORMAT}, file)

    @classmethod
    def load(cls, path: PathOrStream, device: th.device | str = "auto") -> "DQVPolicy":
        """Load a policy written by :meth:`save`."""
        saved = th.load(path, map_location="cpu", weights_only=False)  # type: ignore[arg-type]
        check_version(f"The policy {path}", saved["format_version"], POLICY_FORMAT)
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def check_finite(self) -> None:
        """Refuse to save weights that are not finite."""
        for name, tensor in self.named_parameters():
            if not tensor.isfinite().all():
                raise DivergenceError(f"Nothing was saved, because the weights {name} are not finite (NaN or infinite).")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            *("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs"),
            *("optimizer_class", "optimizer_kwargs", "architecture", "he_init", "rescale_inputs", "with_v", "target"),
            *("center_images", "advantage_head"),
        )
        own = {name: getattr(self, name) for name in names}
        return {**super()._get_constructor_parameters(), **own, "lr_schedule": self._dummy_schedule}


MlpPolicy = DQVPolicy


class CnnPolicy(DQVPolicy):
    """The policy for images, with Nature networks."""

    default_extractor = NatureCNN


class MultiInputPolicy(DQVPolicy):
    """The policy for Dict observations."""

    default_extractor = CombinedExtractor
