"""bfloat16 inside large hidden layers, whoever wrote them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

LARGE = {nn.Linear: 50_000, nn.Conv2d: 4_000}  # weights. A convolution uses each many times.
LARGE_NETWORK = 250_000  # weights in such layers


def _is_large(layer: Any) -> bool:
    return layer.weight.dtype == th.float32 and layer.weight.numel() >= LARGE[type(layer)]


def large_layers(network: nn.Module) -> list[Any]:
    """Those that multiply in bfloat16. An output layer never does: near a value of 100, that type moves in steps of 0.5."""
    layers: list[Any] = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [layer for layer in layers[:-1] if type(layer) in LARGE and _is_large(layer)]


def gains_from_bfloat16(network: nn.Module, space: spaces.Space) -> bool:
    """
    On a CPU with instructions for it. Dense layers alone gain little, or lose: each update converts all their weights. And
    only observations of bytes are sure to need no more than its eight binary digits.
    """
    layers = large_layers(network) if space.dtype == np.uint8 else []
    return nn.Conv2d in map(type, layers) and sum(layer.weight.numel() for layer in layers) >= LARGE_NETWORK


class _InBfloat16(TorchFunctionMode):
    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self._weights = {id(layer.weight) for layer in layers}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, F.conv2d) and len(args) > 1 and id(args[1]) in self._weights:
            with th.autocast(args[1].device.type, th.bfloat16):
                return func(*args, **(kwargs or {})).float()
        return func(*args, **(kwargs or {}))


def run_in(precision: str, network: nn.Module, obs: Any) -> th.Tensor:
    """``network(obs)``. With ``bfloat16``, its large layers multiply in that type, and take and give float32."""
    if precision == "float32":
        return network(obs)
    with _InBfloat16(large_layers(network)):
        return network(obs)
