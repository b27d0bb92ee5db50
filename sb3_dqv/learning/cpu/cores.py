"""Making the most of the CPU's cores and memory."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch as th
from threadpoolctl import ThreadpoolController

_BLAS = ThreadpoolController().select(user_api="blas").lib_controllers
_BLAS = [library for library in _BLAS if "numpy" in library.filepath] or _BLAS  # SciPy's and OpenCV's wheels bring their own
Result = TypeVar("Result")


def keep_freed_memory() -> None:
    """
    glibc hands large freed blocks back to the kernel, so that each update would fault in megabytes anew. It keeps up to
    twice the largest block of under 32 MB that was ever freed, so free such a block. Its pages are never touched.
    """
    th.empty(31 * 2**20, dtype=th.uint8, device="cpu")


def on_one_blas_thread(function: Callable[..., Result]) -> Callable[..., Result]:
    """
    NumPy's BLAS knows nothing of how many threads the user allowed PyTorch. The limit holds for the call alone, so that an
    environment keeps them all. threadpoolctl's own ``limit`` would take longer than many a product.
    """

    @functools.wraps(function)
    def limited(*args: Any) -> Result:
        threaded = [(library, n_threads) for library in _BLAS if (n_threads := library.get_num_threads()) != 1]
        try:
            for library, _ in threaded:
                library.set_num_threads(1)
            return function(*args)
        finally:
            for library, n_threads in threaded:
                library.set_num_threads(n_threads)

    return limited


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

    @on_one_blas_thread  # or each thread would lift the limit under the other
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
