"""Giving two independent jobs half of PyTorch's threads each."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch as th

Both = Callable[[Callable[[], Any], Callable[[], Any]], tuple[Any, Any]]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Limit PyTorch's threads within a block."""
    before = th.get_num_threads()
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(before)


@contextlib.contextmanager
def two_teams() -> Iterator[Both]:
    """Yield a function that runs two jobs at once. Together they use no more threads than the user allowed."""
    half = th.get_num_threads() // 2
    with threads(half), ThreadPoolExecutor(1, "sb3-dqv", th.set_num_threads, (half,)) as helper:

        def both(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
            future = helper.submit(second)
            try:
                result = first()
            finally:
                other = future.result()  # never leave the helper writing weights
            return result, other

        yield both
