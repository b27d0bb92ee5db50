"""Two ways to run a network forward and backward, with the same results: autograd, and by hand for small dense stacks."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_dqv.networks import ValueNetwork

Backward = Callable[[th.Tensor], None]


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

    def trace(self, inputs: Any) -> tuple[th.Tensor, Backward]:
        """The outputs, and a function that turns the loss's gradient at the outputs into each parameter's ``grad``."""
        for parameter in self.parameters:
            parameter.grad = None
        with th.enable_grad():
            outputs = Runner.__call__(self, inputs)
        return outputs.detach(), outputs.backward if outputs.requires_grad else lambda _: None

    def gradient_norm(self) -> th.Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=None)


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
        layers = list(network.head)
        return (
            type(network.features_extractor) is FlattenExtractor
            and len(layers) % 2 == 1
            and all(isinstance(layer, nn.Linear) and layer.bias is not None for layer in layers[::2])
            and all(isinstance(layer, nn.ReLU) for layer in layers[1::2])
            and all(p.is_cpu and p.dtype == th.float32 and not p._backward_hooks for p in network.parameters())
        )

    def _activations(self, inputs: th.Tensor) -> list[th.Tensor]:
        activations = [inputs if inputs.dim() == 2 else inputs.reshape(len(inputs), -1)]
        for weight, bias in self._layers[:-1]:
            activations.append(nn.functional.linear(activations[-1], weight, bias).relu_())
        return [*activations, nn.functional.linear(activations[-1], *self._layers[-1])]

    def __call__(self, inputs: th.Tensor) -> th.Tensor:
        return self._activations(inputs)[-1]

    def trace(self, inputs: th.Tensor) -> tuple[th.Tensor, Backward]:
        *layer_inputs, outputs = self._activations(inputs)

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


_relu_backward = th.ops.aten.threshold_backward.default


def make_runner(network: ValueNetwork, plain: bool) -> Runner:
    return DenseRunner(network) if plain and DenseRunner.fits(network) else Runner(network, plain)
