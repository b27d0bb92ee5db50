"""
The algorithms. ``dqv.py`` has their equations, and three layers on ``OffPolicyAlgorithm`` do the rest:
``acting.py`` collects experience, ``resuming.py`` saves and continues a run, and ``base.py`` sets up and trains.
"""

from sb3_dqv.algorithms.dqv import DDQN, DQV, DQVMax

ALGORITHMS = {"dqv": DQV, "dqvmax": DQVMax, "ddqn": DDQN}

__all__ = ["ALGORITHMS", "DDQN", "DQV", "DQVMax"]
