"""bfloat16 inside large hidden layers, whoever wrote them."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sb3_dqv.networks.value import ValueNetwork

LARGE_WEIGHT = 50_000  # of a dense layer. Both bounds are estimates of where converting starts to pay.
LARGE_KERNEL = 4_000  # of a convolution, which uses each weight many times


def _is_large(weight: th.Tensor) -> bool:
    return weight.dtype == th.float32 and weight.numel() >= {2: LARGE_WEIGHT, 4: LARGE_KERNEL}.get(weight.dim(), th.inf)


def _output_weight(network: nn.Module) -> th.Tensor | None:
    return next((module.weight for module in reversed(list(network.modules())) if isinstance(module, nn.Linear)), None)


def has_large_layers(network: nn.Module) -> bool:
    return any(_is_large(weight) and weight is not _output_weight(network) for weight in network.parameters())


class _LargeLayersInBfloat16(TorchFunctionMode):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self._outputs = {id(_output_weight(network)) for network in policy.modules() if isinstance(network, ValueNetwork)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, F.conv2d) and len(args) > 1 and _is_large(args[1]) and id(args[1]) not in self._outputs:
            inputs = args[0].contiguous(memory_format=th.channels_last) if args[0].dim() == 4 else args[0]
            with th.autocast(inputs.device.type, th.bfloat16):
                return func(inputs, *args[1:], **(kwargs or {})).to(th.float32, memory_format=th.contiguous_format)
        return func(*args, **(kwargs or {}))


def hidden_layers_in(precision: str, policy: nn.Module) -> Callable[[Any], Any]:
    """
    A decorator for what runs a policy's networks. With ``bfloat16``, their large layers multiply in it, and take and give
    float32. An output layer never does: near a value of 100, bfloat16 moves in steps of 0.5.
    """
    if precision == "float32":
        return lambda run: run
    mode = _LargeLayersInBfloat16(policy)

    def decorate(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_in_mode(*args: Any) -> Any:
            with mode:
                return run(*args)

        return run_in_mode

    return decorate
