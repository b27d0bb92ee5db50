"""Splitting PyTorch's threads into two teams."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch as th


@contextlib.contextmanager
def second_team() -> Iterator[ThreadPoolExecutor]:
    """Yield a helper thread. Within the block, it and the caller each use half of the threads that the user allowed."""
    allowed = th.get_num_threads()
    th.set_num_threads(allowed // 2)
    try:
        with ThreadPoolExecutor(1, "sb3-dqv", th.set_num_threads, (allowed // 2,)) as helper:
            yield helper
    finally:
        th.set_num_threads(allowed)
