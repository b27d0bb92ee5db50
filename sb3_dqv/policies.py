"""SB3 policies that hold Q, V and their target copies."""

import inspect
from collections.abc import Collection
from operator import attrgetter
from typing import Any, ClassVar

import cloudpickle
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_dqv import migrations, settings
from sb3_dqv.errors import DivergenceError, check_version
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.networks import blueprint
from sb3_dqv.networks.architectures import UNSHARED
from sb3_dqv.networks.value import ValueNetwork

POLICY_FORMAT = 2


def _switch(module: nn.Module, mode: bool) -> None:
    """``module.train(mode)``, without the slow way in which modules set attributes."""
    if type(module).train is not nn.Module.train or "train" in vars(module) or "training" not in vars(module):
        module.train(mode)
        return
    vars(module)["training"] = mode
    for child in module.children():
        _switch(child, mode)


class DQVPolicy(BasePolicy):
    """Holds the networks, and acts greedily on Q. It is also called ``MlpPolicy``."""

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
        rescale_inputs: bool | Collection[str] = False,
        with_v: bool = True,
        target_of: Collection[str] = ("v_net",),
        center_images: bool = False,
        advantage_head: bool = False,
        layer_norm: bool = False,
    ) -> None:
        """
        Give these to an algorithm as ``policy_kwargs``. Those up to ``optimizer_kwargs`` are as in SB3's ``DQNPolicy``.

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
            or nothing in the small networks ``tiny``, ``micro``, ``pooled`` and ``pooled-board``
        :param he_init: Use He's initialisation for hidden layers, not PyTorch's
        :param rescale_inputs: Map each bounded entry of a Box observation to [-1, 1]
        :param with_v: Build V. Set by the algorithm.
        :param target_of: The networks that have a target copy, of ``q_net`` and ``v_net``. Set by the algorithm.
        :param center_images: Subtract the mean image so far, and scale what is left to a standard deviation of 1
        :param advantage_head: Build Q's outputs from a level that all actions share and an advantage for each
        :param layer_norm: Normalise each dense hidden layer before its activation, except in your own or a Dict's extractor
        """
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            normalize_images=normalize_images,
        )
        self.net_arch, self.activation_fn, self.architecture, self.he_init = net_arch, activation_fn, architecture, he_init
        self.rescale_inputs, self.center_images, self.advantage_head = rescale_inputs, center_images, advantage_head
        self.layer_norm = layer_norm
        self.with_v, self.target_of = with_v, (target_of,) if isinstance(target_of, str) else tuple(target_of)
        for name in self.target_of:
            settings.choice("Each name in target_of", name, ("q_net", "v_net") if with_v else ("q_net",))
        self.blueprint = blueprint.Blueprint(**{name: getattr(self, name) for name in blueprint.SETTINGS})
        self.net_arch = self.blueprint.net_arch
        if architecture not in UNSHARED and not with_v:
            raise ValueError(f"The architecture {architecture!r} shares layers with V, and this algorithm has no V.")

        self._build_networks()
        online = dict(self.named_children())
        for network in online.values():
            self.blueprint.initialize(network)
        # The copies are built, not deep-copied: that fails for some layers, and leaves closures on the original.
        with th.random.fork_rng(devices=[]):
            self._build_networks()
        for name in self.target_of:
            getattr(self, name).load_state_dict(online[name].state_dict())
            self.add_module(f"{name}_target", getattr(self, name))
        for name, network in online.items():
            self.add_module(name, network)
        self.set_training_mode(False)
        self._make_optimizers(lr_schedule(1))

    def _build_networks(self) -> None:
        self.q_net = self.make_q_net()
        if self.with_v:
            self.v_net = self.make_v_net()

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.blueprint.extractor()

    def make_q_net(self) -> ValueNetwork:
        return self.blueprint.q_net(self.make_features_extractor())

    def make_v_net(self) -> ValueNetwork:
        if self.architecture in UNSHARED:
            return self.blueprint.v_net(self.make_features_extractor())
        return self.blueprint.v_net_on(self.q_net)

    def drop_layer_norm(self) -> None:
        """Take the normalisation out of all networks, so that they fit weights that were trained without it."""
        self.layer_norm = self.blueprint.layer_norm = False
        for layers in [module for module in self.modules() if isinstance(module, nn.Sequential)]:
            for index in reversed([index for index, layer in enumerate(layers) if type(layer) is nn.LayerNorm]):
                del layers[index]
        self._make_optimizers(self.optimizer.param_groups[0]["lr"])

    def _make_optimizers(self, learning_rate: float) -> None:
        self.optimizer = self._make_optimizer(self.q_net, learning_rate)
        if self.with_v:
            self.v_optimizer = self._make_optimizer(self.v_net, learning_rate)

    def _make_optimizer(self, network: nn.Module, learning_rate: float) -> th.optim.Optimizer:
        kwargs = dict(self.optimizer_kwargs)
        if self.optimizer_class in (th.optim.Adam, th.optim.AdamW) and not kwargs.keys() & {"foreach", "differentiable"}:
            kwargs.setdefault("fused", True)
        return self.optimizer_class(network.parameters(), lr=learning_rate, **kwargs)  # type: ignore[call-arg]

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.q_net._predict(observation, deterministic)

    def acts_by_q_alone(self) -> bool:
        """True if ``predict`` takes the maximum of Q, because none of the methods on its way has been replaced."""
        try:
            methods: Any = (self.predict, self.obs_to_tensor, self._predict, self.q_net._predict)
            return list(map(_FUNCTION, methods)) == _STOCK_ACTING
        except AttributeError:  # one is no method
            return False

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch norm in Q and V. The target copies always stay in evaluation mode."""
        self.training = mode
        for name, network in self.named_children():
            if not name.endswith("_target"):
                _switch(network, mode)
            elif network.training:
                network.eval()

    @th.no_grad()
    def update_target(self, tau: float) -> None:
        """Move each target copy a share ``tau`` of the way to its network. Statistics, as of batch norm, are copied whole."""
        for name in self.target_of:
            online, target = getattr(self, name), getattr(self, f"{name}_target")
            if tau < 1 and hasattr(target, "move_scale"):  # weights can be averaged only in one unit
                target.move_scale(online.scale.level, online.scale.unit)
            for source, destination in zip(online.parameters(), target.parameters(), strict=True):
                destination.lerp_(source, tau)
            for source, destination in zip(online.buffers(), target.buffers(), strict=True):
                destination.copy_(source)

    def save(self, path: PathOrStream) -> None:
        """Save the policy alone, atomically."""
        self.check_finite()
        with atomic_write(path) as file:
            saved = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
            th.save({**saved, "format_version": POLICY_FORMAT}, file, pickle_module=cloudpickle)

    @classmethod
    def load(cls, path: PathOrStream, device: th.device | str = "auto") -> "DQVPolicy":
        """Load a policy written by :meth:`save`."""
        saved = th.load(path, map_location="cpu", weights_only=False)  # type: ignore[arg-type]
        check_version(f"The policy {path}", saved["format_version"], POLICY_FORMAT)
        policy = cls(**migrations.policy_arguments(saved))
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def check_finite(self) -> None:
        """Refuse to save weights that are not finite."""
        for name, tensor in self.named_parameters():
            if not tensor.isfinite().all():
                raise DivergenceError(f"Nothing was saved, because the weights {name} are not finite (NaN or infinite).")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in inspect.signature(DQVPolicy).parameters if name != "lr_schedule"}
        return {**super()._get_constructor_parameters(), **own, "lr_schedule": self._dummy_schedule}


MlpPolicy = DQVPolicy
_FUNCTION = attrgetter("__func__")
_STOCK_ACTING = [DQVPolicy.predict, DQVPolicy.obs_to_tensor, DQVPolicy._predict, ValueNetwork._predict]


class CnnPolicy(DQVPolicy):
    """The policy for images, with Nature networks, and for small boards, with MinAtar's."""

    default_extractor = NatureCNN


class MultiInputPolicy(DQVPolicy):
    """The policy for Dict observations."""

    default_extractor = CombinedExtractor
