"""
Networks of known layers run as graphs, Q and V side by side. All else goes to the reference.

Only the networks are captured: their values, and their gradients. Targets, losses and optimisers run as they were written.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn
from torch.autograd.graph import GradientEdge

from sb3_dqv.learning.chains import layers_of
from sb3_dqv.learning.cuda import graphs
from sb3_dqv.learning.reference import Backend, Descent, clip, gradients_by_autograd, own_copy, weights_of
from sb3_dqv.learning.watching import ACTIVATIONS, Watch, Watches, have_hooks, is_untouched, something_watches
from sb3_dqv.networks.architectures import Planes
from sb3_dqv.networks.centering import Centering
from sb3_dqv.networks.heads import AdvantageHead, OutputScale
from sb3_dqv.networks.value import ValueNetwork

# These have no mode, no randomness and no state beyond their tensors and settings.
CONTAINERS = (ValueNetwork, CombinedExtractor, nn.ModuleDict)
LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d, nn.Flatten, nn.Identity),
    *(nn.ReLU, *ACTIVATIONS, AdvantageHead, OutputScale, Centering, Planes),
)
MAX_VALUES = 2**24  # of a batch. A graph keeps its memory, and with more, launches are not what takes the time.


def _is_known(module: nn.Module) -> bool:
    if type(module) in CONTAINERS:
        return all(map(_is_known, module.children()))
    return all(type(layer) in LAYERS for layer in layers_of(module))


def _watch(device: th.device, network: nn.Module, precision: str) -> Watch:
    return Watch(network, precision == "float32" and _is_known(network) and is_untouched(network, device.type))


def _entries(obs: Any) -> list[Any]:
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def _names(obs: Any) -> tuple[str, ...] | None:
    return tuple(obs) if isinstance(obs, dict) else None


def _observations(names: tuple[str, ...] | None, inputs: list[th.Tensor]) -> Any:
    return own_copy(inputs[0] if names is None else dict(zip(names, inputs, strict=False)))


def _values(watch: Watch, names: tuple[str, ...] | None, inputs: list[th.Tensor]) -> th.Tensor:
    with th.no_grad():
        return watch.network(_observations(names, inputs))


def _gradients(watch: Watch, names: Any, place: int, max_grad_norm: float, inputs: list[th.Tensor]) -> list[th.Tensor | None]:
    """
    The clipped gradients of a network's weights, from the one at its outputs, which is ``inputs[place]``. It runs the
    network again, on stand-ins for its weights: autograd has tied the weights themselves to a stream that is not captured.
    """
    weights = {name: each.detach().requires_grad_(each.requires_grad) for name, each in watch.network.named_parameters()}
    with th.enable_grad(), th.autograd.set_multithreading_enabled(False):
        th.func.functional_call(watch.network, weights, (_observations(names, inputs),)).backward(inputs[place])
    clip(list(weights.values()), max_grad_norm)
    return [each.grad for each in weights.values()]


class _Replayed(th.autograd.Function):
    """A forward pass that a graph has made, as one operation of autograd."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Watch, Any, th.Tensor], *weights: th.Tensor) -> th.Tensor:
        ctx.watch, ctx.obs, outputs = made
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[Any, ...]:
        return None, *gradients_by_autograd(ctx.watch.network, ctx.obs, gradient)


def _only_source(optimizer: th.optim.Optimizer, losses: th.Tensor) -> Any:
    """The forward pass of the optimiser's weights, if the losses' gradient flows into it and nowhere else."""
    ends, seen, nodes = list[Any](), {None}, list[Any]([losses.grad_fn])
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            onward = () if hasattr(node, "watch") else node.next_functions
            nodes.extend(each for each, _ in onward)
            ends.extend(() if onward else [node])
    if len(ends) != 1 or not hasattr(ends[0], "watch"):
        return None
    clears = getattr(optimizer.zero_grad, "__func__", None) is th.optim.Optimizer.zero_grad
    return ends[0] if clears and set(map(id, ends[0].watch.weights)) == set(map(id, weights_of(optimizer))) else None


class CudaBackend(Backend):
    """Whatever a user changes or hooks in a network or an optimiser counts from the next call on."""

    name = "cuda"

    def __init__(self, device: th.device) -> None:
        self._graphs = graphs.Graphs(device)
        self._watches = Watches(partial(_watch, device))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._graphs.device,)

    @staticmethod
    def fits_this_torch() -> bool:
        """Reads each private name that this back end needs."""
        watch = Watch(nn.Sequential(nn.LayerNorm(1)), True)
        return isinstance(something_watches(), bool) and _is_known(watch.network) and not have_hooks(watch.weights)

    def _watches_of(self, networks: Sequence[nn.Module], entries: list[Any], precision: str) -> tuple[Watch, ...] | None:
        if not all(type(each) is th.Tensor and not each.requires_grad and 0 < each.numel() <= MAX_VALUES for each in entries):
            return None
        watches: Any = tuple(self._watches.of(network, precision) for network in networks)
        return watches if None not in watches and graphs.is_on_default_stream(self._graphs.device) else None

    def _run_forward(self, watches: tuple[Watch, ...], names: Any, entries: list[th.Tensor]) -> list[th.Tensor]:
        return self._graphs.run((watches, names), [partial(_values, watch, names) for watch in watches], entries)

    def evaluate(self, network: nn.Module, obs: Any, precision: str) -> th.Tensor:
        with graphs.LOCK:
            if not th.is_grad_enabled() and (watches := self._watches_of([network], _entries(obs), precision)):
                return self._run_forward(watches, _names(obs), _entries(obs))[0].clone()
        return super().evaluate(network, obs, precision)

    def values(self, network: nn.Module, obs: Any, device: th.device) -> np.ndarray:
        entries = [th.from_numpy(entry) if type(entry) is np.ndarray else entry for entry in _entries(obs)]
        with graphs.LOCK:
            if watches := self._watches_of([network], entries, "float32"):
                return self._run_forward(watches, _names(obs), entries)[0].to("cpu", copy=True).numpy()
        return super().values(network, obs, device)

    def forward(
        self, networks: Sequence[nn.Module], obs: Any, precision: str, set_mode: Callable[[], None]
    ) -> list[th.Tensor]:
        with graphs.LOCK:
            watches = self._watches_of(networks, _entries(obs), precision)
            if watches and not any(have_hooks(watch.weights) for watch in watches):
                states = own_copy(obs)  # a loss may write into its batch
                made = zip(watches, self._run_forward(watches, _names(obs), _entries(obs)), strict=True)
                return [_Replayed.apply((watch, states, outputs), *watch.weights) for watch, outputs in made]
        return super().forward(networks, obs, precision, set_mode)

    def descend(self, descents: Sequence[Descent], weights: th.Tensor, max_grad_norm: float) -> None:
        sources = [_only_source(*descent) for descent in descents]
        if not sources or None in sources:
            return super().descend(descents, weights, max_grad_norm)
        with th.autograd.set_multithreading_enabled(False):  # waking autograd's thread takes longer than a loss does
            edges = [GradientEdge(source, 0) for source in sources]
            at_outputs = th.autograd.grad([losses for _, losses in descents], edges, [weights] * len(sources))
        watches, obs = tuple(source.watch for source in sources), sources[0].obs
        names, all_weights = _names(obs), [weight for watch in watches for weight in watch.weights]
        key = (watches, names, max_grad_norm, *(weight.requires_grad for weight in all_weights))
        tasks = [partial(_gradients, watch, names, place, max_grad_norm) for place, watch in enumerate(watches, -len(watches))]
        with graphs.LOCK:
            found = self._graphs.run(key, tasks, [*_entries(obs), *at_outputs])
        for weight, gradient in zip(all_weights, (each for own in found for each in own), strict=True):
            weight.grad = gradient
        for optimizer, _ in descents:
            optimizer.step()
