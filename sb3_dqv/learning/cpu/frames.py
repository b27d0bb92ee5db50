"""
The first convolution of images that share a background.

A convolution is linear, so that of an image is that of the background plus that of the difference. In a game with a
still screen, the difference is zero in most patches, and only the others need to be multiplied.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch as th

from sb3_dqv.learning.cpu import steps
from sb3_dqv.learning.cpu.convolutions import Convolution
from sb3_dqv.learning.cpu.patches import Geometry, windows

MIN_IMAGES = 8
MAX_CHANGED = 0.5  # the share of patches beyond which the plain convolution is as fast


class Changes(NamedTuple):
    background: np.ndarray  # (1, height, width, channels)
    places: np.ndarray  # of the changed patches, among all of the batch
    differences: np.ndarray  # (changed patches, inputs of a filter), in grey levels


def interleaved(images: np.ndarray) -> np.ndarray:
    """Channel-first bytes as pixels. OpenCV does that about 15 times faster than NumPy or PyTorch."""
    n, channels, height, width = images.shape
    if not 1 < channels <= 4 or images.dtype != np.uint8:
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    return cv2.merge(list(images.reshape(n, channels, -1).swapaxes(0, 1))).reshape(n, height, width, channels)


def find_changes(pixels: np.ndarray, geometry: Geometry) -> Changes | None:
    """For a convolution without padding. None if too much differs."""
    (n, height, width, channels), (kernel, stride, _) = pixels.shape, geometry
    first, second, third = pixels[0], pixels[n // 2], pixels[-1]
    background = np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))[None]  # their median
    if channels in (1, 2, 4):
        changed = (pixels.view(f"u{channels}") != background.view(f"u{channels}"))[..., 0]
    else:
        changed = (pixels != background).any(axis=3)
    flat = changed.reshape(-1)
    for size, step in zip(kernel, (width, 1), strict=True):  # each pixel takes in the window that starts at it
        covered = 1
        while reach := min(covered, size - covered):
            flat[: -reach * step] = flat[: -reach * step] | flat[reach * step :]
            covered += reach
    changed = flat.reshape(n, height, width)[
        :, : height - kernel[0] + 1 : stride[0], : width - kernel[1] + 1 : stride[1]
    ].copy()
    places = np.flatnonzero(changed)
    if not 0 < len(places) <= MAX_CHANGED * changed.size:
        return None
    seen = windows(pixels, kernel, stride)[np.unravel_index(places, changed.shape)].view(np.uint8)
    usual = geometry.dense(background).reshape(changed[0].size, -1)
    return Changes(background, places, cv2.subtract(seen, usual.take(places % len(usual), axis=0), dtype=cv2.CV_32F))


class Analysis:
    """Remembers the latest batch of images, because Q and V are given the same."""

    def __init__(self) -> None:
        self._latest: tuple[Any, ...] = (None, None, None)

    def of(self, images: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Changes | None]:
        if len(images) < MIN_IMAGES or geometry.padding != (0, 0) or images.dtype != np.uint8:
            return interleaved(images), None
        old_images, old_geometry, result = self._latest
        if geometry != old_geometry or not (np.array_equal(images[0], old_images[0]) and np.array_equal(images, old_images)):
            pixels = interleaved(images)
            result = pixels, find_changes(pixels, geometry)
            self._latest = images.copy(), geometry, result
        return result


def on_line(pixels: np.ndarray, scale: float, shift: th.Tensor | None) -> np.ndarray:
    """``pixels · scale + shift``, where the shift is a channel-first image."""
    inputs = th.from_numpy(pixels).to(th.float32, copy=True).mul_(scale)
    return (inputs if shift is None else inputs.add_(shift.permute(0, 2, 3, 1).contiguous())).numpy()


def first_convolution(layer: Convolution, analysis: Analysis, line: Callable[[], tuple[float, Any]]) -> steps.Step:
    """From channel-first bytes to the outputs of a convolution. ``line`` gives the arguments of :func:`on_line`."""

    def step(images: np.ndarray, taped: bool) -> tuple[np.ndarray, steps.Back]:
        (scale, shift), (pixels, changes) = line(), analysis.of(images, layer.geometry)
        usual, usual_back = layer(on_line(pixels if changes is None else changes.background, scale, shift), taped)
        if changes is None:
            return usual, usual_back
        n_filters = usual.shape[3]
        rows = steps.product(changes.differences, layer.filters().T * np.float32(scale))
        rows += usual.reshape(-1, n_filters).take(changes.places % (usual.size // n_filters), axis=0)
        outputs = th.from_numpy(usual).expand(len(images), -1, -1, -1).contiguous().numpy()
        whole_row = f"V{rows.itemsize * n_filters}"
        outputs.view(whole_row).reshape(-1)[changes.places] = rows.view(whole_row)[:, 0]

        def back(g: np.ndarray) -> tuple[Any, ...]:
            _, of_weight, of_bias = usual_back(steps.column_sums(g.reshape(len(g), -1)).reshape(usual.shape))
            changed = g.reshape(-1, n_filters).take(changes.places, axis=0)
            return (
                None,
                of_weight + layer.of_weight(steps.product(changed.T, changes.differences)) * np.float32(scale),
                of_bias,
            )

        return outputs, back

    return step
