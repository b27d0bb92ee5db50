"""Everything that knows rl_zoo3."""

from collections.abc import Mapping
from typing import Any


def register(name: str | None = None, algorithm: type | None = None, search_space: Mapping[str, Any] | None = None) -> None:
    """
    Add our algorithms to the zoo, and one of your own if you name it.

    The start-up hook calls this without arguments. Without the hook, call it before importing the zoo's scripts.
    Calling it again does no harm.

    :param name: What ``--algo`` and study files are to call your algorithm
    :param algorithm: A subclass of one of ours, or of their bases. It starts from the entries of its nearest registered base.
    :param search_space: Optuna distributions by hyperparameter, which ``-optimize`` searches beside ours
    """
    from sb3_dqv.zoo import patches

    patches.attach()
    if name is not None or algorithm is not None:
        patches.add_algorithm(name, algorithm, search_space)


# Last, because the hook then calls register(), and first of this package, so that it meets no half-imported module.
import rl_zoo3  # noqa: E402, F401
