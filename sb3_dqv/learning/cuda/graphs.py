"""Work on tensors as CUDA graphs. Launching one kernel takes longer than most of a small network's kernels run."""

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch as th

USES_BEFORE_CAPTURE = 2  # a capture takes as long as a hundred uses, and a shape that comes once may never come again
MAX_GRAPHS = 24
LOCK = threading.RLock()  # for whoever runs a graph, until its outputs are copied: they are the same tensors each time

Task = Callable[[], Any]


@functools.cache
def _stream(device: th.device, index: int) -> th.cuda.Stream:
    return th.cuda.Stream(device)


def _side_by_side(tasks: Sequence[Task], device: th.device) -> list[Any]:
    """
    Each task on a stream of its own. None runs on the one that captures: on PyTorch 2.13, deleting a graph frees
    that stream's cuBLAS workspace under all other graphs.
    """
    trunk, branches, outputs = th.cuda.current_stream(device), [_stream(device, 1 + i) for i in range(len(tasks))], []
    for task, branch in zip(tasks, branches, strict=True):
        branch.wait_stream(trunk)
        with th.cuda.stream(branch):
            outputs.append(task())
    for branch in branches:
        trunk.wait_stream(branch)
    return outputs


def capture(tasks: Sequence[Task], device: th.device) -> tuple[Callable[[], None], list[Any]]:
    """A function that launches the tasks' kernels again, and the outputs that it writes."""
    graph, collects = th.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # deleting an old graph would break the capture
    try:
        with th.cuda.device(device):
            _side_by_side(tasks, device)  # cuBLAS and cuDNN set themselves up for these streams
            with th.cuda.graph(graph, stream=_stream(device, 0), capture_error_mode="thread_local"):
                return graph.replay, _side_by_side(tasks, device)
    finally:
        if collects:
            gc.enable()


def is_on_default_stream(device: th.device) -> bool:
    """Graphs share their inputs between uses, and workspaces with each other, so two must never run at once."""
    return th.cuda.current_stream(device).cuda_stream == 0


class _Graph(NamedTuple):
    inputs: list[th.Tensor]
    replay: Callable[[], None]
    outputs: list[Any]


class Graphs:
    """Runs tasks as they are at first, and as a graph once they recur."""

    def __init__(self, device: th.device) -> None:
        self.device = device
        self._known: dict[Hashable, _Graph | int] = {}  # or the number of uses so far. The least recently used comes first.

    def run(self, key: Hashable, tasks: Sequence[Callable[[list[th.Tensor]], Any]], inputs: Sequence[th.Tensor]) -> list[Any]:
        """
        Each task's outputs, which hold until the next call with that key.

        :param key: Tells apart all that the tasks depend on, but for the inputs and the values in other tensors
        :param tasks: Functions of the inputs that change nothing, read nothing back and draw no random numbers
        :param inputs: On any device
        """
        key = (key, *((each.shape, each.dtype) for each in inputs))
        known = self._known.pop(key, 0)
        self._known[key] = known + 1 if isinstance(known, int) else known
        if len(self._known) > MAX_GRAPHS:
            del self._known[next(iter(self._known))]
        if isinstance(known, int):
            with th.inference_mode(False):
                own = [each.to(self.device, memory_format=th.contiguous_format, copy=True) for each in inputs]
                if known < USES_BEFORE_CAPTURE:
                    return [task(own) for task in tasks]
                known = self._known[key] = _Graph(own, *capture([functools.partial(task, own) for task in tasks], self.device))
        for fixed, given in zip(known.inputs, inputs, strict=True):
            fixed.copy_(given, non_blocking=True)
        known.replay()
        return known.outputs
