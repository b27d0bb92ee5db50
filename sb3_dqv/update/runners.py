"""Ways to run a network forward and backward. They give the same results within rounding."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import nn
from torch.nn import functional as F

from sb3_dqv.networks import TinyCNN, ValueNetwork

Backward = Callable[[th.Tensor], None]
Trace = tuple[th.Tensor, Backward]

FEW_IMAGES = 4

_relu_backward = th.ops.aten.threshold_backward.default


def _alternate_with_relu(layers: list[Any], kind: type[nn.Linear | nn.Conv2d]) -> bool:
    return all(isinstance(layer, nn.ReLU) for layer in layers[1::2]) and all(
        isinstance(layer, kind) and layer.bias is not None for layer in layers[::2]
    )


def _is_dense_stack(layers: list[nn.Module]) -> bool:
    return len(layers) % 2 == 1 and _alternate_with_relu(layers, nn.Linear)


def _dense_activations(layers: list[tuple[Any, Any]], inputs: th.Tensor) -> list[th.Tensor]:
    """The input of each layer, then the output of the last."""
    activations = [inputs if inputs.dim() == 2 else inputs.reshape(len(inputs), -1)]
    for weight, bias in layers[:-1]:
        activations.append(F.linear(activations[-1], weight, bias).relu_())
    return [*activations, F.linear(activations[-1], *layers[-1])]


class Runner:
    """
    Runs any network through autograd.

    :param network: The network
    :param plain: Its inputs arrive preprocessed. Otherwise they are observations, and it gets a copy of its own.
    """

    def __init__(self, network: ValueNetwork, plain: bool) -> None:
        self.network, self.plain = network, plain
        self.parameters = list(network.parameters())

    def __call__(self, inputs: Any) -> th.Tensor:
        if self.plain:
            return self.network.from_inputs(inputs)
        return self.network({key: x.clone() for key, x in inputs.items()} if isinstance(inputs, dict) else inputs.clone())

    def trace(self, inputs: Any) -> Trace:
        """The outputs, and a function that turns the loss's gradient at the outputs into each parameter's ``grad``."""
        for parameter in self.parameters:
            parameter.grad = None
        with th.enable_grad():
            outputs = Runner.__call__(self, inputs)
        return outputs.detach(), outputs.backward if outputs.requires_grad else lambda _: None

    def gradient_norm(self) -> th.Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])


class ConvRunner(Runner):
    """Runs a plain Nature-like network on the CPU. It trains through autograd, and has a shorter way for acting."""

    def __init__(self, network: ValueNetwork) -> None:
        super().__init__(network, plain=True)
        extractor: Any = network.features_extractor
        self._convolutions = [(layer.weight, layer.bias, layer.stride[0]) for layer in extractor.cnn[:-1:2]]
        self._dense = [(layer.weight, layer.bias) for layer in [*extractor.linear, *network.head][::2]]

    @staticmethod
    def fits(network: ValueNetwork) -> bool:
        extractor: Any = network.features_extractor
        if type(extractor) not in (NatureCNN, TinyCNN):
            return False
        *convolutions, _flatten = extractor.cnn
        return (
            _alternate_with_relu(convolutions, nn.Conv2d)
            and len(convolutions) % 2 == 0
            and all(
                (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1) and conv.stride[0] == conv.stride[1]
                for conv in convolutions[::2]
            )
            and _is_dense_stack([*extractor.linear, *network.head])
        )

    def __call__(self, inputs: th.Tensor) -> th.Tensor:
        if len(inputs) > FEW_IMAGES:
            return super().__call__(inputs)
        # For a few images, oneDNN spends longer on setting up than on the convolution. Multiply the patches instead.
        images = inputs.permute(0, 2, 3, 1).contiguous()
        for weight, bias, stride in self._convolutions:
            (n, height, width, channels), (n_filters, _, tall, wide) = images.shape, weight.shape
            grid, row = (n, (height - tall) // stride + 1, (width - wide) // stride + 1), width * channels
            patches = images.as_strided(
                (*grid, tall, wide * channels), (height * row, stride * row, stride * channels, row, 1)
            )
            filters = weight.permute(0, 2, 3, 1).reshape(n_filters, -1)
            images = F.linear(patches.reshape(-1, filters.shape[1]), filters, bias).relu_().view(*grid, n_filters)
        return _dense_activations(self._dense, images.permute(0, 3, 1, 2))[-1]

    def gradient_norm(self) -> th.Tensor:
        gradients = sorted((p.grad for p in self.parameters if p.grad is not None), key=th.numel)
        if len(gradients) < 2:
            return super().gradient_norm()
        largest = gradients.pop().reshape(-1)  # nearly all of the network, and a dot product reads it three times faster
        return th.linalg.vector_norm(th.stack([*th._foreach_norm(gradients), largest.dot(largest).sqrt_()]))


class DenseRunner(Runner):
    """
    Runs a plain stack of Linear and ReLU layers without autograd or modules, whose bookkeeping costs such a network
    more than its arithmetic. All gradients lie in one tensor.
    """

    def __init__(self, network: ValueNetwork) -> None:
        super().__init__(network, plain=True)
        self._flat_gradient = th.zeros(sum(p.numel() for p in self.parameters))
        pieces = self._flat_gradient.split([p.numel() for p in self.parameters])
        self._gradients = [piece.view_as(p) for piece, p in zip(pieces, self.parameters, strict=True)]
        self._layers = list(zip(self.parameters[::2], self.parameters[1::2], strict=True))

    @staticmethod
    def fits(network: ValueNetwork) -> bool:
        hooked = any(parameter._backward_hooks for parameter in network.parameters())
        return type(network.features_extractor) is FlattenExtractor and _is_dense_stack(list(network.head)) and not hooked

    def __call__(self, inputs: th.Tensor) -> th.Tensor:
        return _dense_activations(self._layers, inputs)[-1]

    def trace(self, inputs: th.Tensor) -> Trace:
        with th.no_grad():
            *layer_inputs, outputs = _dense_activations(self._layers, inputs)

        def backward(gradient: th.Tensor) -> None:
            for i in reversed(range(len(layer_inputs))):
                th.mm(gradient.t(), layer_inputs[i], out=self._gradients[2 * i])
                th.sum(gradient, dim=0, out=self._gradients[2 * i + 1])
                if i > 0:
                    gradient = _relu_backward(gradient.mm(self._layers[i][0]), layer_inputs[i], 0)
            for parameter, own in zip(self.parameters, self._gradients, strict=True):
                if parameter.requires_grad:
                    parameter.grad = own
                else:
                    parameter.grad = None
                    own.zero_()

        return outputs, backward

    def gradient_norm(self) -> th.Tensor:
        return th.linalg.vector_norm(self._flat_gradient)


def make_runner(network: ValueNetwork, plain: bool) -> Runner:
    if plain and all(p.is_cpu and p.dtype == th.float32 for p in network.parameters()):
        for runner in (DenseRunner, ConvRunner):
            if runner.fits(network):
                return runner(network)
    return Runner(network, plain)
