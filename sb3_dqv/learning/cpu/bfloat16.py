"""
Large layers in a row as one step in bfloat16, through autograd.

Rounding changes nothing about a ReLU, a maximum or an order, so values stay in that type from one large layer to the next.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dqv.learning.cpu.steps import Back, Step, as_pixels, as_planes


def _narrow(tensor: th.Tensor) -> th.Tensor:
    return tensor.to(th.bfloat16, memory_format=th.channels_last if tensor.dim() == 4 else th.contiguous_format)


def _of_values(x: np.ndarray) -> th.Tensor:
    return _narrow(as_planes(x) if x.ndim == 4 else th.from_numpy(x))


def _to_values(tensor: th.Tensor) -> np.ndarray:
    return as_pixels(tensor.float()) if tensor.dim() == 4 else tensor.float().numpy()


def _through(layers: list[Any], weights: list[th.Tensor], x: th.Tensor) -> th.Tensor:
    left = iter(weights)
    for before, layer in pairwise([layers[0], *layers]):
        if type(layer) is nn.Conv2d:
            x = F.conv2d(x, next(left), next(left), layer.stride, layer.padding)
        elif type(layer) is nn.Linear:
            x = F.linear(x, next(left), next(left))
        elif type(layer) is nn.ReLU:
            x = F.relu(x, inplace=type(before) in (nn.Conv2d, nn.Linear))  # their gradients do not need their outputs
        else:
            x = layer.forward(x)
    return x


def stretch(layers: list[Any], is_first: bool) -> Step:
    """
    :param layers: Convolutions, dense layers, ReLUs, max pooling and flattening
    :param is_first: No gradient is wanted at the inputs
    """
    originals = [weight.detach() for layer in layers for weight in layer.parameters()]

    def step(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
        inputs = _of_values(x).requires_grad_(taped and not is_first)
        weights = [_narrow(weight).requires_grad_(taped) for weight in originals]
        with th.set_grad_enabled(taped):
            y = _through(layers, weights, inputs)

        def back(g: np.ndarray) -> tuple[Any, ...]:
            found = th.autograd.grad(y, weights if is_first else [*weights, inputs], _of_values(g), retain_graph=True)
            of_weights = (each.to(th.float32, memory_format=th.contiguous_format).numpy() for each in found[: len(weights)])
            return None if is_first else _to_values(found[-1]), *of_weights

        return _to_values(y.detach()), back

    return step
