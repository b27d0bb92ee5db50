"""A network of known layers as a list of steps."""

import math
from itertools import takewhile
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dqv.learning.chains import layers_of
from sb3_dqv.learning.cpu import bfloat16, frames, steps
from sb3_dqv.learning.cpu.convolutions import Convolution, flat_convolution
from sb3_dqv.learning.precision import large_layers
from sb3_dqv.learning.reference import gradients_by_autograd
from sb3_dqv.learning.watching import ACTIVATIONS, Watch, is_untouched
from sb3_dqv.networks.architectures import Planes
from sb3_dqv.networks.centering import Centering
from sb3_dqv.networks.heads import AdvantageHead, OutputScale
from sb3_dqv.networks.value import ValueNetwork

TO_PIXELS = {None: lambda x: x[..., None], 0: lambda x: x.transpose(0, 2, 3, 1), 2: lambda x: x}  # by the channels' axis


class _Unknown(Exception):
    """The network has something that a program would not reproduce."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unknown


def _is_flatten(layer: Any) -> bool:
    return type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)


def _is_plain(layer: Any) -> bool:
    """True for a dense layer or a convolution that has a bias, and no setting but its geometry."""
    if type(layer) is nn.Conv2d and not isinstance(layer.padding, str):
        return layer.bias is not None and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    return type(layer) is nn.Linear and layer.bias is not None


def _convolution(layer: Any, is_first: bool) -> Convolution:
    _require(type(layer) is nn.Conv2d and _is_plain(layer))
    return Convolution(layer, is_first)


def _dense(layers: list[Any], is_first: bool) -> list[steps.Step]:
    """The next layer, and a ReLU after it. It takes both off the list."""
    layer = layers.pop(0)
    _require(type(layer) in (nn.Linear, AdvantageHead) and layer.bias is not None)
    if type(layer) is AdvantageHead:
        return [steps.Dense(layer, is_first, relu=False), steps.advantages]
    relu = bool(layers) and type(layers[0]) is nn.ReLU
    del layers[:relu]
    return [steps.Dense(layer, is_first, relu)]


def _stretch(layers: list[Any], large: list[Any], is_first: bool) -> steps.Step:
    """The next layer, which is large, and those after it that can stay in bfloat16. It takes them off the list."""
    taken = list(
        takewhile(lambda layer: layer in large or type(layer) in (nn.ReLU, nn.MaxPool2d) or _is_flatten(layer), layers)
    )
    del layers[: len(taken)]
    _require(all(_is_plain(layer) for layer in taken if layer in large))
    return bfloat16.stretch(taken, is_first)


def _first_steps(network: Any, layers: list[Any], analysis: frames.Analysis, large: list[Any]) -> list[steps.Step]:
    """From observations through the first layer with weights. It takes the layers that it covers off the list."""
    centering, preprocessor = network.centering, network.preprocessor
    _require(centering is None or type(centering) is Centering)

    def inputs(obs: np.ndarray) -> np.ndarray:
        if centering is None and preprocessor.only_converts:
            return obs
        return (preprocessor if centering is None else centering.forward)(th.from_numpy(obs)).numpy()

    if _is_flatten(layers[0]):
        layers.pop(0)
        first = [_stretch(layers, large, True)] if layers[0] in large else _dense(layers, True)
        return [lambda obs, _: (inputs(obs).reshape(len(obs), -1).astype(np.float32, copy=False), None), *first]
    axis = layers.pop(0).axis if type(layers[0]) is Planes else 0
    _require(type(layers[0]) is nn.Conv2d)
    are_frames = axis == 0 and (centering is not None or preprocessor.divides)
    line = (lambda: (1 / 255, None)) if centering is None else (lambda: (centering.scale.item(), centering.shift))

    def pixels(obs: np.ndarray, taped: bool) -> tuple[np.ndarray, None]:
        return frames.on_line(frames.interleaved(obs), *line()) if are_frames else TO_PIXELS[axis](inputs(obs)), None

    if layers[0] in large:
        return [pixels, _stretch(layers, large, is_first=True)]
    convolution = _convolution(layers.pop(0), is_first=True)
    if are_frames:
        return [frames.first_convolution(convolution, analysis, line)]
    if len(layers) > 1 and type(layers[0]) is nn.ReLU and _is_flatten(layers[1]):
        del layers[1]
        return [pixels, flat_convolution(convolution)]
    return [pixels, convolution]


def _steps(network: Any, analysis: frames.Analysis, precision: str) -> list[steps.Step]:
    _require(type(network) is ValueNetwork and type(network.scale) is OutputScale)
    _require(is_untouched(network, "cpu"))
    _require(all(each.dtype == th.float32 and each.is_contiguous() for each in (*network.parameters(), *network.buffers())))
    layers = [*layers_of(network.features_extractor), *layers_of(network.head)]
    # A layer that is used twice, or weights that none of these layers has, would break this.
    _require([id(weight) for layer in layers for weight in layer.parameters()] == list(map(id, network.parameters())))
    space = network.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) == 1:  # flattening does nothing, so it may be missing
        layers = [nn.Flatten(), *(layer for layer in layers if not _is_flatten(layer))]
    _require(sum(map(_is_flatten, layers)) == 1)
    large = [] if precision == "float32" else large_layers(network)
    found = _first_steps(network, layers, analysis, large)
    while layers:
        are_images = any(map(_is_flatten, layers))
        if layers[0] in large:
            found.append(_stretch(layers, large, is_first=False))
            continue
        if not are_images and type(layers[0]) in (nn.Linear, AdvantageHead):
            found += _dense(layers, is_first=False)
            continue
        layer = layers.pop(0)
        if type(layer) is nn.ReLU:
            found.append(steps.relu)
        elif type(layer) in ACTIVATIONS or (are_images and type(layer) is nn.MaxPool2d):
            _require(not getattr(layer, "inplace", False))
            found.append(steps.by_pytorch(layer))
        elif are_images:
            found.append(steps.flatten if _is_flatten(layer) else _convolution(layer, is_first=False))
        else:
            _require(type(layer) is nn.LayerNorm and layer.bias is not None and layer.bias.dim() == 1)
            found.append(steps.layer_norm(layer))
    return [*found, steps.scale(network.scale)]


class Program(Watch):
    """
    :param network: Any module. If it has a layer that is not known, or a hook, ``steps`` is empty.
    :param precision: Of its large layers
    :param analysis: Shared by the programs of one agent
    """

    def __init__(self, network: nn.Module, precision: str, analysis: frames.Analysis) -> None:
        try:
            self.steps = _steps(network, analysis, precision)
        except _Unknown:
            self.steps = []
        super().__init__(network, bool(self.steps))
        self.size = sum(map(th.numel, self.weights)) if self.steps else 0

    def most_multiplications(self) -> int:
        """For one observation. A convolution uses each weight once for each pixel, or less."""
        n_pixels = math.prod(sorted(self.network.observation_space.shape or ())[-2:])  # type: ignore[arg-type]
        return sum(weight.numel() * (n_pixels if weight.dim() == 4 else 1) for weight in self.weights)

    def forward(self, x: np.ndarray, tape: list[steps.Back] | None = None) -> np.ndarray:
        """:param tape: Receives the way back"""
        if tape is None:
            for step in self.steps:
                x = step(x, False)[0]
            return x
        for step in self.steps:
            x, back = step(x, True)
            if back is not None:
                tape.append(back)
        return x

    @staticmethod
    def unwind(tape: list[steps.Back], at_outputs: th.Tensor) -> list[th.Tensor]:
        """The gradients of a tape's weights, given the one at its outputs."""
        g, gradients = at_outputs.numpy(), list[np.ndarray]()
        for back in reversed(tape):
            g, *own = back(g)
            gradients[:0] = own
        return list(map(th.from_numpy, gradients))


class Taped(th.autograd.Function):
    """A forward pass that a program has made, as one operation of autograd."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Program, th.Tensor, np.ndarray, list[steps.Back]], *weights: th.Tensor) -> th.Tensor:
        ctx.program, ctx.obs, outputs, ctx.tape = made
        return th.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[Any, ...]:
        if th.is_grad_enabled():  # a loss differentiates this gradient
            return None, *gradients_by_autograd(ctx.program.network, ctx.obs, gradient)
        return None, *Program.unwind(ctx.tape, gradient)


as_taped = super(th.autograd.Function, Taped).apply  # without the Python that serves torch.func
