"""The algorithms. ``dqv.py`` has their equations, and ``base.py`` the one class that runs them."""

from sb3_dqv.algorithms.base import DualValueAlgorithm, ValueAlgorithm
from sb3_dqv.algorithms.dqv import DDQN, DQV, DeepQ, DQVMax

# By the name that the zoo and studies know them by. `sb3_dqv.zoo.register` adds a user's own.
ALGORITHMS: dict[str, type[ValueAlgorithm]] = {"dqv": DQV, "dqvmax": DQVMax, "ddqn": DDQN, "deepq": DeepQ}

__all__ = ["ALGORITHMS", "DDQN", "DQV", "DQVMax", "DeepQ", "DualValueAlgorithm", "ValueAlgorithm"]
