"""A convolution's inputs as a matrix with a row for each patch, and the way back from it. Images lie channels last."""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch as th

if TYPE_CHECKING:
    from scipy.sparse import coo_array


def windows(pixels: np.ndarray, kernel: tuple[int, ...], stride: tuple[int, ...]) -> np.ndarray:
    """
    A view of what a convolution sees, of shape (batch, rows, columns, kernel rows). Each kernel row is one item, which
    NumPy copies in one go.
    """
    n, height, width, channels = pixels.shape
    column = channels * pixels.itemsize
    shape = (n, (height - kernel[0]) // stride[0] + 1, (width - kernel[1]) // stride[1] + 1, kernel[0])
    strides = (height * width * column, stride[0] * width * column, stride[1] * column, width * column)
    return np.ndarray(shape, f"V{kernel[1] * column}", pixels, strides=strides)


class Geometry(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def outputs(self, height: int, width: int) -> list[int]:
        return [(side + 2 * pad - size) // step + 1 for side, size, step, pad in zip((height, width), *self, strict=True)]

    def dense(self, pixels: np.ndarray) -> np.ndarray:
        """Of shape (batch, rows, columns, inputs of a filter)."""
        if self.padding != (0, 0):
            (n, height, width, channels), (top, left) = pixels.shape, self.padding
            pixels, inner = np.zeros((n, height + 2 * top, width + 2 * left, channels), pixels.dtype), pixels
            pixels[:, top : top + height, left : left + width] = inner
        return np.ascontiguousarray(windows(np.ascontiguousarray(pixels), self.kernel, self.stride)).view(pixels.dtype)

    def sparse(self, pixels: np.ndarray, filled: np.ndarray) -> "coo_array":
        """
        Of shape (patches, inputs of a filter).

        :param filled: The flat indices of the values that are not zero
        """
        return _sparse(self, pixels.shape, filled.tobytes(), pixels.take(filled).astype(np.float32).tobytes())

    def back(self, g: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """From the gradient at the patches to the one at images of this shape: each pixel sums what its copies got."""
        sums = th.embedding_bag(th.from_numpy(g.reshape(-1, shape[3])), *_copies(self, *shape[:3]))[0]
        return sums.numpy().reshape(shape)

    def origins(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices in ``dense`` of the copies of each value in turn, and how many copies each has."""
        sources = self.dense(np.arange(1, math.prod(shape) + 1).reshape(shape)).ravel()
        counts = np.bincount(sources, minlength=math.prod(shape) + 1)
        return sources.argsort(kind="stable")[counts[0] :], counts[1:]


@functools.lru_cache(1)  # Q and V are given the same boards
def _sparse(geometry: Geometry, shape: tuple[int, ...], filled: bytes, values: bytes) -> "coo_array":
    from scipy.sparse import coo_array

    indices, size, n_places = np.frombuffer(filled, np.intp), math.prod(shape[1:]), math.prod(geometry.outputs(*shape[1:3]))
    images = indices // size
    rows, columns, entries = (table.take(indices - images * size, axis=0) for table in _uses(geometry, *shape[1:]))
    rows += (images * n_places).astype(np.int32)[:, None]
    entries *= np.frombuffer(values, np.float32)[:, None]
    return coo_array(
        (entries.ravel(), (rows.ravel(), columns.ravel())), (shape[0] * n_places, math.prod(geometry.kernel) * shape[3])
    )


@functools.lru_cache(16)
def _copies(geometry: Geometry, n: int, height: int, width: int) -> tuple[th.Tensor, th.Tensor]:
    indices, counts = geometry.origins((n, height, width, 1))
    return th.from_numpy(indices), th.from_numpy(counts.cumsum() - counts)


@functools.lru_cache(16)
def _uses(geometry: Geometry, height: int, width: int, channels: int) -> tuple[np.ndarray, ...]:
    """The rows and columns of the copies of each value of an image, and which of them exist: the edges have fewer."""
    indices, counts = geometry.origins((1, height, width, channels))
    exists = np.arange(counts.max()) < counts[:, None]
    table = np.zeros(exists.shape, np.int32)
    table[exists] = indices
    return *np.divmod(table, math.prod(geometry.kernel) * channels), exists.astype(np.float32)
