"""Making the most of the CPU's cores and memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import torch as th


def keep_freed_memory() -> None:
    """
    glibc hands large freed blocks back to the kernel, so that each update would fault in megabytes anew. It keeps up to
    twice the largest block of under 32 MB that was ever freed, so free such a block. Its pages are never touched.
    """
    th.empty(31 * 2**20, dtype=th.uint8, device="cpu")


class Helper:
    """A second thread, which works without gradients. It hands work over through bare queues, with no futures."""

    def __init__(self, n_threads: int) -> None:
        self.tasks: SimpleQueue[Any] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, args=(n_threads,), name="sb3-dqv", daemon=True)
        self.thread.start()

    def _serve(self, n_threads: int) -> None:
        th.set_num_threads(n_threads)
        th.set_grad_enabled(False)
        for task, answer in iter(self.tasks.get, None):
            try:
                answer.put((task(), None))
            except BaseException as error:
                answer.put((None, error))

    def both(self, own: Callable[[], Any], other: Callable[[], Any]) -> list[Any]:
        """The results of two tasks that run side by side."""
        answer: SimpleQueue[Any] = SimpleQueue()
        self.tasks.put((other, answer))
        try:
            mine = own()
        finally:
            theirs, error = answer.get()
        if error is not None:
            raise error
        return [mine, theirs]


@contextlib.contextmanager
def second_team() -> Iterator[Helper]:
    """Within the block, a helper and the caller each use half of the threads that the user allowed."""
    allowed = th.get_num_threads()
    th.set_num_threads(allowed // 2)
    helper = Helper(allowed // 2)
    try:
        yield helper
    finally:
        helper.tasks.put(None)
        helper.thread.join()
        th.set_num_threads(allowed)
