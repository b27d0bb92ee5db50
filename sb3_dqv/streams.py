"""The global random generators, which belong to the user's program as much as to us."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th


def global_streams() -> dict[str, Any]:
    """The generators that dropout, custom buffers and some environments draw from. A GPU has one once it is in use."""
    gpus = [generator.get_state().numpy() for generator in th.cuda.default_generators]
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy(), "gpus": gpus}


def set_global_streams(streams: dict[str, Any]) -> None:
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    th.set_rng_state(th.tensor(streams["torch"]))
    for generator, state in zip(th.cuda.default_generators, streams.get("gpus", ()), strict=False):
        generator.set_state(th.tensor(state))


@contextlib.contextmanager
def untouched_global_streams() -> Iterator[None]:
    """Leave Python's, NumPy's and PyTorch's global generators as they were before the block."""
    streams = global_streams()
    try:
        yield
    finally:
        set_global_streams(streams)


@contextlib.contextmanager
def borrowed_global_streams(streams: dict[str, Any] | None) -> Iterator[None]:
    """Let the block draw from these states, if any, and leave the program's own as they were."""
    with contextlib.nullcontext() if streams is None else untouched_global_streams():
        if streams is not None:
            set_global_streams(streams)
        yield
