"""Making the most of the CPU's cores and memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch as th
from threadpoolctl import ThreadpoolController

_POOLS = ThreadpoolController()
_OPENMP, _BLAS = (_POOLS.select(user_api=api).lib_controllers for api in ("openmp", "blas"))
_BLAS = [pool for pool in _BLAS if "numpy" in pool.filepath] or _BLAS  # SciPy's and OpenCV's wheels bring their own
Result = TypeVar("Result")


def keep_freed_memory() -> None:
    """
    glibc hands large freed blocks back to the kernel, so that each update would fault in megabytes anew. It keeps up to
    twice the largest block of under 32 MB that was ever freed, so free such a block. Its pages are never touched.
    """
    th.empty(31 * 2**20, dtype=th.uint8, device="cpu")


def _on_one_thread(pools: list[Any], function: Callable[..., Result], *args: Any) -> Result:
    """
    The limit holds for the call alone, so that a user's environment keeps all its threads. threadpoolctl's own ``limit``
    takes longer than many a product.
    """
    threaded = [(pool, n_threads) for pool in pools if (n_threads := pool.get_num_threads()) != 1]
    try:
        for pool, _ in threaded:
            pool.set_num_threads(1)
        return function(*args)
    finally:
        for pool, n_threads in threaded:
            pool.set_num_threads(n_threads)


on_one_numpy_thread = partial(_on_one_thread, _BLAS)  # NumPy knows nothing of how many the user allowed PyTorch
on_one_torch_thread = partial(_on_one_thread, _OPENMP)


class Helper:
    """A second thread, which works without gradients. It hands work over through bare queues, with no futures."""

    def __init__(self, n_threads: int) -> None:
        self.tasks: SimpleQueue[Any] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, args=(n_threads,), name="sb3-dqv", daemon=True)
        self.thread.start()

    def _serve(self, n_threads: int) -> None:
        th.set_num_threads(n_threads)
        th.get_num_threads()  # a thread's first question sets the number again, which would lift a limit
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
