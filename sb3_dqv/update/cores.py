"""Making the most of the CPU's cores and memory."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch as th


def keep_freed_memory() -> None:
    """
    glibc hands large freed blocks back to the kernel, so that each update would fault in megabytes anew. It keeps up to
    twice the largest block of under 32 MB that was ever freed, so free such a block. Its pages are never touched.
    """
    th.empty(31 * 2**20, dtype=th.uint8, device="cpu")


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
