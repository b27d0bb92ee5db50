"""Ways to run a network forward and backward. They give the same results within rounding."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import nn

from sb3_dqv.networks import SMALL_NETWORKS, ConvStack, ValueNetwork
from sb3_dqv.update import layers

Backward = Callable[[th.Tensor], None]
Trace = tuple[th.Tensor, Backward]


def _alternate_with_relu(layers: list[Any], kind: type[nn.Linear | nn.Conv2d]) -> bool:
    return all(isinstance(layer, nn.ReLU) for layer in layers[1::2]) and all(
        type(layer) is kind and layer.bias is not None for layer in layers[::2]
    )


def _is_dense_stack(layers: list[nn.Module]) -> bool:
    return len(layers) % 2 == 1 and _alternate_with_relu(layers, nn.Linear)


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
            outputs = self(inputs)
        return outputs.detach(), outputs.backward if outputs.requires_grad else lambda _: None

    def gradient_norm(self) -> th.Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])


class DenseRunner(Runner):
    """
    Runs a plain stack of Linear and ReLU layers on the CPU without autograd or modules, whose bookkeeping costs a small
    network more than its arithmetic. All gradients lie in one tensor, which is never allocated again.
    """

    def __init__(self, network: ValueNetwork, stack: list[Any] | None = None) -> None:
        super().__init__(network, plain=True)
        self._dense = [(layer.weight, layer.bias) for layer in (stack or list(network.head))[::2]]
        self._flat_gradient = th.zeros(sum(p.numel() for p in self.parameters))
        pieces = self._flat_gradient.split([p.numel() for p in self.parameters])
        self._gradients = {p: piece.as_strided(p.shape, p.stride()) for p, piece in zip(self.parameters, pieces, strict=True)}

    @staticmethod
    def fits(network: ValueNetwork) -> bool:
        return type(network.features_extractor) is FlattenExtractor and _is_dense_stack(list(network.head))

    def _activations(self, inputs: th.Tensor) -> list[th.Tensor]:
        """The input of each layer, then the output of the last."""
        activations = [inputs if inputs.dim() == 2 else inputs.reshape(len(inputs), -1)]
        for weight, bias in self._dense[:-1]:
            activations.append(layers.dense(activations[-1], weight, bias).relu_())
        return [*activations, layers.dense(activations[-1], *self._dense[-1])]

    def _backward(self, activations: list[th.Tensor], gradient: th.Tensor) -> th.Tensor:
        """Fill in the layers' gradients, and return the one at the first layer's output."""
        for i, (weight, bias) in reversed(list(enumerate(self._dense))):
            layers.dense_gradients(gradient, activations[i], self._gradients[weight], self._gradients[bias])
            if i > 0:
                gradient = layers.through_relu(layers.dense_input_gradient(gradient, weight), activations[i])
        return gradient

    def __call__(self, inputs: th.Tensor) -> th.Tensor:
        return self._activations(inputs)[-1]

    def trace(self, inputs: th.Tensor) -> Trace:
        with th.no_grad():
            activations = self._activations(inputs)

        def backward(gradient: th.Tensor) -> None:
            self._backward(activations, gradient)
            for parameter, own in self._gradients.items():
                if parameter.requires_grad:
                    parameter.grad = own
                else:
                    parameter.grad = None
                    own.zero_()

        return activations[-1], backward

    def gradient_norm(self) -> th.Tensor:
        return self._flat_gradient.dot(self._flat_gradient).sqrt_()


class ConvRunner(DenseRunner):
    """The same for a Nature-like network."""

    def __init__(self, network: ValueNetwork) -> None:
        extractor: Any = network.features_extractor
        super().__init__(network, [*extractor.linear, *network.head])
        self._convolutions = [(layer.weight, layer.bias, layer.stride[0]) for layer in extractor.cnn[:-1:2]]

    @staticmethod
    def fits(network: ValueNetwork) -> bool:
        extractor: Any = network.features_extractor
        if type(extractor) not in (NatureCNN, ConvStack, *SMALL_NETWORKS.values()):
            return False
        *convolutions, _flatten = extractor.cnn
        return (
            _alternate_with_relu(convolutions, nn.Conv2d)
            and len(convolutions) % 2 == 0
            and all(
                (conv.padding, conv.dilation, conv.groups, conv.stride[0]) == ((0, 0), (1, 1), 1, conv.stride[1])
                and conv.weight.is_contiguous(memory_format=th.channels_last)
                for conv in convolutions[::2]
            )
            and _is_dense_stack([*extractor.linear, *network.head])
        )

    def _activations(self, inputs: th.Tensor) -> list[th.Tensor]:
        images = [inputs]
        for weight, bias, stride in self._convolutions:
            images.append(layers.convolve(images[-1], weight, bias, stride).relu_())
        return images + super()._activations(images[-1])

    def _backward(self, activations: list[th.Tensor], gradient: th.Tensor) -> th.Tensor:
        images, dense = activations[: len(self._convolutions) + 1], activations[len(self._convolutions) + 1 :]
        gradient = layers.dense_input_gradient(super()._backward(dense, gradient), self._dense[0][0]).view(images[-1].shape)
        for i, (weight, bias, stride) in reversed(list(enumerate(self._convolutions))):
            gradient = layers.through_relu(gradient.contiguous(memory_format=th.channels_last), images[i + 1])
            layers.convolution_gradients(gradient, images[i], weight, stride, self._gradients[weight], self._gradients[bias])
            if i > 0:
                gradient = layers.convolution_input_gradient(gradient, images[i], weight, stride)
        return gradient


def make_runner(network: ValueNetwork, plain: bool) -> Runner:
    if plain and all(p.is_cpu and p.dtype == th.float32 and not p._backward_hooks for p in network.parameters()):
        for runner in (DenseRunner, ConvRunner):
            if runner.fits(network):
                return runner(network)
    return Runner(network, plain)
