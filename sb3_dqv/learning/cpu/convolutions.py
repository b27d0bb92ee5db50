"""Convolutions as steps, each through the kernels that suit its inputs."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_dqv.learning.cpu.patches import Geometry
from sb3_dqv.learning.cpu.steps import Back, Step, affine, as_pixels, as_planes, column_sums, flatten, product

MANY_PATCH_VALUES = 2_000_000  # beyond which oneDNN, which copies no patches, makes up for its set-up
WORTH_A_SPARSE_MATRIX = 4_000_000  # multiplications
MAX_FILLED = 0.1  # the share of a board's values beyond which the dense product is as fast

_convolution_backward = th.ops.aten.convolution_backward.default


class Convolution:
    """A product of patches, which the weight's gradient uses again, or else oneDNN's convolution."""

    def __init__(self, layer: Any, is_first: bool) -> None:
        self.weight, self.bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
        self.geometry, self.is_first = Geometry(layer.kernel_size, layer.stride, layer.padding), is_first
        self._arranged: tuple[Any, Any] = (None, None)

    def filters(self) -> np.ndarray:
        """The weight channels last, with a row for each filter. It is arranged anew only when it has changed."""
        source, filters = self._arranged
        if (now := self.weight.tobytes()) != source:
            filters = np.ascontiguousarray(self.weight.transpose(0, 2, 3, 1)).reshape(len(self.weight), -1)
            self._arranged = now, filters
        return filters

    def patches(self, pixels: np.ndarray) -> np.ndarray:
        return self.geometry.dense(np.asarray(pixels.view(np.uint8) if pixels.dtype == bool else pixels, np.float32))

    def of_weight(self, of_filters: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(of_filters.reshape(len(self.weight), *self.geometry.kernel, -1).transpose(0, 3, 1, 2))

    def __call__(self, x: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
        n_values = x.size * math.prod(self.geometry.kernel) // math.prod(self.geometry.stride)
        if self.is_first and x.dtype != np.float32 and n_values * len(self.weight) > WORTH_A_SPARSE_MATRIX:
            filled = np.flatnonzero(x.astype(bool, copy=False))
            if len(filled) < MAX_FILLED * x.size:
                return self._of_sparse_boards(x, filled)
        if n_values > MANY_PATCH_VALUES * (1 if taped and th.get_num_threads() == 1 else 0.25):
            return self._by_onednn(x)
        return self._of_patches(x)

    def _of_patches(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        filters, patches = self.filters(), self.patches(x)
        rows = patches.reshape(-1, patches.shape[3])

        def back(g: np.ndarray) -> tuple[Any, ...]:
            g = g.reshape(len(rows), -1)
            of_inputs = None if self.is_first else self.geometry.back(product(g, filters), x.shape)
            return of_inputs, self.of_weight(product(g.T, rows)), column_sums(g)

        return affine(rows, filters, self.bias, relu=False).reshape(*patches.shape[:3], -1), back

    def _of_sparse_boards(self, x: np.ndarray, filled: np.ndarray) -> tuple[np.ndarray, Back]:
        rows = self.geometry.sparse(x, filled)
        y = rows @ np.ascontiguousarray(self.filters().T)
        th.from_numpy(y).add_(th.from_numpy(self.bias))

        def back(g: np.ndarray) -> tuple[Any, ...]:
            g = g.reshape(y.shape)
            return None, self.of_weight((rows.T @ g).T), column_sums(g)

        return y.reshape(len(x), *self.geometry.outputs(*x.shape[1:3]), -1), back

    def _by_onednn(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        kernel, stride, padding = self.geometry
        planes, weight = (
            as_planes(x.astype(np.float32, copy=False)),
            as_planes(self.filters().reshape(len(self.weight), *kernel, -1)),
        )

        def back(g: np.ndarray) -> tuple[Any, ...]:
            arguments = ([len(weight)], stride, padding, [1, 1], False, [0, 0], 1, [not self.is_first, True, True])
            of_inputs, of_weight, of_bias = _convolution_backward(as_planes(g), planes, weight, *arguments)
            return None if self.is_first else as_pixels(of_inputs), of_weight.contiguous().numpy(), of_bias.numpy()

        return as_pixels(th.conv2d(planes, weight, th.from_numpy(self.bias), stride, padding)), back


def flat_convolution(layer: Convolution) -> Step:
    """A network's only convolution and ``nn.Flatten``. With the filters first, a product gives whole planes to rearrange."""

    def step(pixels: np.ndarray, taped: bool) -> tuple[np.ndarray, Back]:
        if pixels.size * math.prod(layer.geometry.kernel) > MANY_PATCH_VALUES:
            images, convolve_back = layer(pixels, taped)
            flat, flatten_back = flatten(images, taped)
            return flat, lambda g: convolve_back(*flatten_back(g))
        n, filters = len(pixels), layer.filters()
        rows = layer.patches(pixels).reshape(-1, filters.shape[1])
        y = product(filters, rows.T)
        y += layer.bias[:, None]

        def back(g: np.ndarray) -> tuple[Any, ...]:
            g = g.reshape(n, len(y), -1).swapaxes(0, 1).reshape(y.shape)
            return None, layer.of_weight(product(g, rows)), column_sums(g.T)

        return y.reshape(len(y), n, -1).swapaxes(0, 1).reshape(n, -1), back

    return step
