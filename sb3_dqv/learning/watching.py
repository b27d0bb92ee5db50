"""What a back end must notice before it runs anything in place of a network's own code. It reads PyTorch's private names."""

from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any, Generic, TypeVar

import torch as th
from torch import nn
from torch.nn.modules import module as modules

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(modules, f"_global{name}") for name in HOOKS]
REPLACEABLE = ("forward", "extract_features", "_compiled_call_impl")
ACTIVATIONS = (nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid)
USES_PER_RETRY = 1000
MAX_WATCHES = 12


def something_watches() -> bool:
    """True while a hook applies to every module, or autocasting or a mode, as for ``precision``, to every operation."""
    return any(GLOBAL_HOOKS) or th._C._is_any_autocast_enabled() or th._C._is_torch_function_mode_enabled()


def have_hooks(weights: Iterable[th.Tensor]) -> bool:
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


def is_untouched(network: nn.Module, device_type: str) -> bool:
    """True if no layer has a hook or a method of its own, and all tensors are plain ones on such a device."""
    owns, tensors = map(vars, network.modules()), (*network.parameters(), *network.buffers())
    if any(any(own[name] for name in HOOKS) or not own.keys().isdisjoint(REPLACEABLE) for own in owns):
        return False
    return all(type(tensor) in (nn.Parameter, th.Tensor) and tensor.device.type == device_type for tensor in tensors)


class Watch:
    """
    A network as it is now.

    :param is_known: The back end can run it
    """

    def __init__(self, network: nn.Module, is_known: bool) -> None:
        self.network, self.weights, self.is_known = network, list(network.parameters()), is_known
        layers = list(network.modules()) if is_known else []
        known = list(map(vars, layers))
        self._dicts = [*known, *(own[name] for own in known for name in HOOKS)]
        self._children = [own["_modules"] for own in known if own["_modules"]]
        holders = [own[kind] for own in known for kind in ("_parameters", "_buffers")]
        tensors = [(holder, name) for holder in holders for name, tensor in holder.items() if tensor is not None]
        settings = [(vars(layer), name) for layer in layers for name in _settings_of(layer)]
        self._tensors, self._settings = (([each for each, _ in at], [name for _, name in at]) for at in (tensors, settings))
        self._children_then, self._state_then = [dict(children) for children in self._children], self._state()
        self._n_uses = 0

    def _state(self) -> tuple[list[Any], ...]:
        """Changes with a new hook, method or setting, and with a tensor that is replaced or given other memory."""
        tensors: list[Any] = list(map(getitem, *self._tensors))
        places = list(map(id, tensors)), list(map(th.Tensor.data_ptr, tensors))
        return list(map(len, self._dicts)), list(map(getitem, *self._settings)), *places

    def is_current(self) -> bool:
        if not self.is_known:  # stepping aside is always right, so look again only now and then
            self._n_uses += 1
            return self._n_uses < USES_PER_RETRY
        try:
            return self._children == self._children_then and self._state() == self._state_then
        except (KeyError, TypeError):  # a tensor has gone
            return False


def _settings_of(layer: nn.Module) -> list[str]:
    """Such as a stride or a slope. A dense layer's are only the shape of its weights."""
    names = () if isinstance(layer, nn.Linear) else getattr(layer, "__constants__", ())
    return [name for name in names if name in vars(layer)]


AnyWatch = TypeVar("AnyWatch", bound=Watch)


class Watches(Generic[AnyWatch]):
    """The watches of one agent's networks, each made anew when its network has changed."""

    def __init__(self, make: Callable[[nn.Module, str], AnyWatch]) -> None:
        self._make, self._watches = make, dict[tuple[nn.Module, str], AnyWatch]()

    def of(self, network: nn.Module, precision: str = "float32") -> AnyWatch | None:
        """None if the network has to run its own code."""
        watch = self._watches.get((network, precision))
        if watch is None or not watch.is_current():
            if len(self._watches) > MAX_WATCHES:
                self._watches.clear()
            watch = self._watches[network, precision] = self._make(network, precision)
        return watch if watch.is_known and not something_watches() else None
