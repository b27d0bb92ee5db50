"""Running a study in processes on this machine."""

import multiprocessing
import multiprocessing.connection
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch as th

from sb3_dqv.files import write_text
from sb3_dqv.study.folder import ERROR, Run
from sb3_dqv.study.running import worker


def _work(*arguments: Any) -> None:
    stopped_by = worker.execute(*arguments)
    for number in worker.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(0 if stopped_by is None else 128 + stopped_by)


def run_locally(runs: list[Run], root: Path, gym_packages: list[str], jobs: int | None, device: str) -> Iterator[None]:
    """
    Give each run a process of its own, so that a crash takes no other with it. Yields about once a second.

    :param jobs: Runs at a time. Default: one per core, which trains more per second than sharing cores does.
    """
    cores = th.get_num_threads()
    jobs = min(jobs or cores, len(runs))
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([worker.__name__, "torch._dynamo"])  # seconds of imports, paid once
    waiting = runs[::-1]
    running: dict[Any, tuple[Any, Run]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                run = waiting.pop()
                process = context.Process(target=_work, args=(run, root, gym_packages, max(cores // jobs, 1), device))
                process.start()
                running[process.sentinel] = process, run
            for sentinel in multiprocessing.connection.wait(list(running), timeout=1):
                process, run = running.pop(sentinel)
                process.join()
                if run.status(root) == "unfinished" and process.exitcode - 128 not in worker.STOP_SIGNALS:
                    write_text(run.folder(root) / ERROR, f"The process ended with status {process.exitcode}.\n")
            yield
    finally:
        for process, _ in running.values():
            process.terminate()  # it saves its state first
        for process, _ in running.values():
            process.join()
