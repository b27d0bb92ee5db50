"""Refusing a buffer that the machine cannot hold, before the kernel kills the run."""

import contextlib
from pathlib import Path

import psutil


def total_bytes() -> int:
    return psutil.virtual_memory().total


def available_bytes() -> int:
    """What this process can still take: free memory, or less under a container's or a Slurm job's limit (cgroup v2)."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for folder in (group, *group.parents):
            limit = Path("/sys/fs/cgroup", folder, "memory.max")
            if limit.exists() and (text := limit.read_text().strip()) != "max":
                available = min(available, int(text) - psutil.Process().memory_info().rss)
    return available


def require_memory(n_transitions: int, needed: float, held: float = 0) -> None:
    """
    Raise ``MemoryError`` if a buffer will not fit.

    :param n_transitions: How many it will hold
    :param needed: Their size in bytes
    :param held: The bytes that it has already taken
    """
    available = available_bytes() + held
    if needed > available:
        raise MemoryError(
            f"A replay buffer of {n_transitions:,} transitions needs {needed / 1e9:,.2f} GB, but only "
            f"{available / 1e9:,.2f} GB of memory is available. Lower buffer_size to under "
            f"{max(int(n_transitions * available / needed), 1):,}."
        )
