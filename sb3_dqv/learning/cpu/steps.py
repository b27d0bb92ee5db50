"""
Layers as steps on NumPy views of their own weights.

Before it computes anything, a PyTorch operation costs several times a NumPy one, and in a small network that is most of
the time. So only work for several threads, and the kernels that NumPy lacks, go through PyTorch. Images lie channels last.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_dqv.learning.cpu.cores import on_one_numpy_thread

SMALL_PRODUCT = 262_144  # multiplications. Beyond it OpenBLAS starts threads of its own, whatever the user allowed.
MANY_VALUES = 8000
LARGE_WEIGHT = 500_000

# From the gradient at a step's outputs to the one at its inputs, then those of its weights. It may write into its argument.
Back = Callable[[np.ndarray], tuple[Any, ...]]
# From inputs, and whether a way back is wanted, to outputs and that way
Step = Callable[[np.ndarray, bool], tuple[np.ndarray, Any]]

_ZERO = np.zeros((), np.float32)
_threshold_backward = th.ops.aten.threshold_backward.grad_input
_layer_norm_backward = th.ops.aten.native_layer_norm_backward.default


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.size * right.shape[1] <= SMALL_PRODUCT:
        return left.dot(right)
    if th.get_num_threads() == 1:  # on AMD, NumPy's OpenBLAS is up to a quarter faster than PyTorch's MKL
        return on_one_numpy_thread(left.dot, right)
    return th.mm(th.from_numpy(left), th.from_numpy(right)).numpy()


@functools.lru_cache(16)
def _ones(n: int) -> np.ndarray:
    return np.ones(n, np.float32)


def column_sums(rows: np.ndarray) -> np.ndarray:
    return _ones(len(rows)).dot(rows) if rows.size < SMALL_PRODUCT // 4 else th.from_numpy(rows).sum(dim=0).numpy()


def as_planes(pixels: np.ndarray) -> th.Tensor:
    return th.from_numpy(pixels.transpose(0, 3, 1, 2))


def as_pixels(planes: th.Tensor) -> np.ndarray:
    return np.ascontiguousarray(planes.numpy().transpose(0, 2, 3, 1))


def affine(rows: np.ndarray, weight: np.ndarray, bias: np.ndarray, relu: bool) -> np.ndarray:
    """``rows @ weight.T + bias``"""
    # A large weight is faster as the left factor, by more than rearranging the outputs costs.
    outputs = product(rows, weight.T) if weight.size < LARGE_WEIGHT else np.ascontiguousarray(product(weight, rows.T).T)
    if outputs.size < MANY_VALUES:
        outputs += bias
    else:
        th.from_numpy(outputs).add_(th.from_numpy(bias))
    return rectified(outputs) if relu else outputs


def rectified(x: np.ndarray) -> np.ndarray:
    np.maximum(x, _ZERO, out=x) if x.size < MANY_VALUES else th.from_numpy(x).relu_()
    return x


def through_relu(g: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if g.size < MANY_VALUES:
        return np.multiply(g, outputs > _ZERO, out=g)
    tensor = th.from_numpy(g)
    _threshold_backward(tensor, th.from_numpy(outputs), 0, grad_input=tensor)
    return g


class Dense:
    """A dense layer, with the ReLU after it if there is one."""

    def __init__(self, layer: Any, is_first: bool, relu: bool) -> None:
        self.tensor, self.is_first, self.relu = layer.weight.detach(), is_first, relu
        self.weight, self.bias = self.tensor.numpy(), layer.bias.detach().numpy()

    def __call__(self, x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back | None]:
        if (blocks := self._blocks()) is None:
            y = affine(x, self.weight, self.bias, self.relu)
        else:
            y = th.bmm(th.from_numpy(x).expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1).numpy() + self.bias
            y = rectified(y) if self.relu else y
        return y, functools.partial(self.back, x, y) if taped else None

    def _blocks(self) -> th.Tensor | None:
        """A large weight as one block of rows per thread. MKL by itself barely gains from threads when a batch is small."""
        if self.weight.size < LARGE_WEIGHT or (n_blocks := math.gcd(th.get_num_threads(), len(self.weight))) == 1:
            return None
        return self.tensor.view(n_blocks, -1, self.weight.shape[1])

    def back(self, x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[Any, ...]:
        g = through_relu(g, y) if self.relu else g
        if (blocks := self._blocks()) is None:
            return None if self.is_first else product(g, self.weight), product(g.T, x), column_sums(g)
        parts = th.from_numpy(g).unflatten(1, (len(blocks), -1)).transpose(0, 1)
        of_weight = th.bmm(parts.mT, th.from_numpy(x).expand(len(blocks), -1, -1)).flatten(0, 1)
        return None if self.is_first else th.bmm(parts, blocks).sum(dim=0).numpy(), of_weight.numpy(), column_sums(g)


def layer_norm(layer: Any) -> Step:
    """By PyTorch's kernels, except for the single state of acting."""
    weight, bias = layer.weight.detach(), layer.bias.detach()
    gain, offset, mean_of = weight.numpy(), bias.numpy(), np.full(len(weight), 1 / len(weight), np.float32).dot

    def step(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back | None]:
        if len(x) == 1 and not taped:
            row = x[0] - mean_of(x[0])
            row *= gain * (float(row.dot(row)) / len(row) + layer.eps) ** -0.5
            return (row + offset)[None], None
        inputs, shape = th.from_numpy(x), weight.shape
        y, mean, inverse = th.native_layer_norm(inputs, shape, weight, bias, layer.eps)

        def back(g: np.ndarray) -> tuple[Any, ...]:
            gradients = _layer_norm_backward(th.from_numpy(g), inputs, shape, mean, inverse, weight, bias, [True] * 3)
            return tuple(gradient.numpy() for gradient in gradients)

        return y.numpy(), back

    return step


def relu(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
    return rectified(x), lambda g: (through_relu(g, x),)


def by_pytorch(layer: nn.Module) -> Step:
    """A layer without weights that is one operation of PyTorch's, through its kernels for both ways."""

    def step(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
        to_torch, to_numpy = (as_planes, as_pixels) if x.ndim == 4 else (th.from_numpy, th.Tensor.numpy)
        with th.set_grad_enabled(taped):
            y = layer.forward(to_torch(x).requires_grad_(taped))

        def back(g: np.ndarray) -> tuple[Any, ...]:
            return (to_numpy(y.grad_fn(to_torch(g))),)

        outputs = to_numpy(y.detach())
        # An activation's kernel may need its outputs, into which a ReLU after it would write.
        return outputs.copy() if taped and type(layer) is not nn.MaxPool2d else outputs, back

    return step


def flatten(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
    """In the order of ``nn.Flatten`` on channel-first images."""
    n, *sides, channels = x.shape
    flat = x.transpose(0, 3, 1, 2).reshape(n, -1)
    return flat, lambda g: (np.ascontiguousarray(g.reshape(n, channels, *sides).transpose(0, 2, 3, 1)),)


def advantages(x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
    """What ``AdvantageHead`` does after its dense layer."""
    y = x[:, 1:] + (x[:, :1] - x[:, 1:].mean(axis=1, keepdims=True))
    return y, lambda g: (np.hstack([g.sum(axis=1, keepdims=True), g - g.mean(axis=1, keepdims=True)]),)


def scale(layer: Any) -> Step:
    level, unit = layer.level.numpy(), layer.unit.numpy()
    back = lambda g: (g * unit,)  # noqa: E731
    return lambda x, taped: (x * unit + level, back)
