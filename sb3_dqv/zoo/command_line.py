"""What the zoo's scripts were told, and either read too late or do not pass on."""

import argparse
import contextlib
import sys


def options() -> argparse.Namespace:
    """``algo``, ``seed`` and ``gym_packages``, as far as the command has them."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--algo")
    parser.add_argument("--seed", type=int, default=-1)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    with contextlib.suppress(argparse.ArgumentError):  # the program's own parser reports it
        return parser.parse_known_args(sys.argv[1:])[0]
    return parser.parse_args([])
