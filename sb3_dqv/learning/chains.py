"""Finding the layers of a module whose ``forward`` only hands its input from child to child, whoever wrote it."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

INHERITED = ("__call__", "_call_impl", "__getattr__", "__getattribute__", "train", "eval")


class _Trail:
    """Stands for a tensor that has been through these children. It allows nothing else."""

    __bool__ = __eq__ = __hash__ = None  # type: ignore[assignment]

    def __init__(self, *children: nn.Module) -> None:
        self._children = children


def _children_in_turn(module: nn.Module) -> tuple[nn.Module, ...] | None:
    forward, children = type(module).forward, module._modules
    if not inspect.isfunction(forward) or any(
        getattr(type(module), name) is not getattr(nn.Module, name) for name in INHERITED
    ):
        return None
    # A function that names nothing but its children can read no setting and have no side effect, so one call tells all.
    code = forward.__code__
    if forward.__closure__ or forward.__defaults__ or forward.__kwdefaults__ or any(map(inspect.iscode, code.co_consts)):
        return None
    if any(name not in children or getattr(module, name) is not children[name] for name in code.co_names):
        return None
    called = []

    def call(child: nn.Module, trail: _Trail) -> _Trail:
        called.append(child)
        return _Trail(*trail._children, child)

    try:
        trail = forward(SimpleNamespace(**{name: partial(call, children[name]) for name in code.co_names}), _Trail())  # type: ignore[arg-type]
        return trail._children if list(trail._children) == called else None
    except Exception:
        return None


def layers_of(module: nn.Module) -> list[Any]:
    """The layers that a module runs, in their order. One that does anything more is a layer itself."""
    children = module if type(module) is nn.Sequential else _children_in_turn(module)
    return [module] if children is None else [layer for child in children for layer in layers_of(child)]
