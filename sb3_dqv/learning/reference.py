"""Plain PyTorch: the back end that runs anywhere, and that every other must agree with."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_dqv.learning.precision import run_in


class Descent(NamedTuple):
    optimizer: th.optim.Optimizer
    losses: th.Tensor  # (batch, 1)


def own_copy(obs: Any) -> Any:
    """A user's layer may write into its input or ``view`` it, and Q and V are given the same states."""
    if isinstance(obs, dict):
        return {key: own_copy(entry) for key, entry in obs.items()}
    return obs.clone(memory_format=th.contiguous_format)


def weights_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def clip(weights: list[th.Tensor], max_grad_norm: float) -> None:
    if max_grad_norm != math.inf:
        nn.utils.clip_grad_norm_(weights, max_grad_norm)


def gradients_by_autograd(network: nn.Module, obs: Any, at_outputs: th.Tensor) -> list[th.Tensor | None]:
    """One for each weight, from a new forward pass. If gradients are enabled, a loss can differentiate these too."""
    weights, create_graph = list(network.parameters()), th.is_grad_enabled()
    with th.enable_grad():
        outputs, free = network(own_copy(obs)), [weight for weight in weights if weight.requires_grad]
    found = iter(th.autograd.grad(outputs, free, at_outputs, create_graph=create_graph, allow_unused=True))
    return [next(found) if weight.requires_grad else None for weight in weights]


class Backend:
    """How a learner runs networks and steps optimisers. A subclass may change the speed of that, and nothing else."""

    name = "reference"

    def training(
        self, networks: Sequence[nn.Module], batch_size: int, in_pairs: bool
    ) -> contextlib.AbstractContextManager[None]:
        """
        Encloses a call of ``learn`` that fits these networks.

        :param in_pairs: They are two that share no weights, and may run side by side
        """
        return contextlib.nullcontext()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, which makes one update."""
        return function(*args)

    def evaluate(self, network: nn.Module, obs: Any, precision: str) -> th.Tensor:
        """``network(obs)``, for a target."""
        return run_in(precision, network, own_copy(obs))

    def values(self, network: nn.Module, obs: Any, device: th.device) -> np.ndarray:
        """The same for acting, in float32, from tensors or from arrays as an environment gives them."""
        is_tensor = isinstance(next(iter(obs.values())) if isinstance(obs, dict) else obs, th.Tensor)
        with th.no_grad():
            return network(own_copy(obs if is_tensor else obs_as_tensor(obs, device))).cpu().numpy()

    def forward(
        self, networks: Sequence[nn.Module], obs: Any, precision: str, set_mode: Callable[[], None]
    ) -> list[th.Tensor]:
        """
        The values of each network, for a loss.

        :param set_mode: To be called before a network that may have a training mode
        """
        set_mode()
        return [run_in(precision, network, own_copy(obs)) for network in networks]

    def descend(self, descents: Sequence[Descent], weights: th.Tensor, max_grad_norm: float) -> None:
        """Let each optimiser take one step on the sum of ``weights · losses``, once all gradients are known."""
        found: list[tuple[th.Tensor, th.Tensor | None]] = []
        for optimizer, losses in descents:
            for weight, _ in found:  # this loss may read the other network, and must not add to its gradient
                weight.grad = None
            self.zero_grad(optimizer)
            losses.backward(weights)
            for weight, gradient in found:
                weight.grad = gradient
            found = [(weight, weight.grad) for weight in weights_of(optimizer)]
        for optimizer, _ in descents:
            self.step(optimizer, max_grad_norm)

    def zero_grad(self, optimizer: th.optim.Optimizer) -> None:
        optimizer.zero_grad()

    def step(self, optimizer: th.optim.Optimizer, max_grad_norm: float) -> None:
        clip(weights_of(optimizer), max_grad_norm)
        optimizer.step()

    def knows(self, network: nn.Module) -> bool:
        """True if this back end has its own way to run every layer of the network."""
        return False

    def can_use_bfloat16(self, device: th.device) -> bool:
        """True if the hardware has instructions for it."""
        return device.type == "cuda" and th.cuda.is_bf16_supported(including_emulation=False)
