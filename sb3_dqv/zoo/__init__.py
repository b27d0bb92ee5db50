"""Everything that knows rl_zoo3."""


def register() -> None:
    """
    Add ``dqv``, ``dqvmax`` and ``ddqn`` to the zoo. The start-up hook calls this; without the hook, call it before
    importing the zoo's scripts. Calling it again does nothing.
    """
    from sb3_dqv.zoo import registration

    registration.attach()


# Last, because the hook then calls register(), and first of this package, so that it meets no half-imported module.
import rl_zoo3  # noqa: E402, F401
