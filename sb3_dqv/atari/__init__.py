"""Atari environments, the no-op evaluation regime and the paper's scores."""

from sb3_dqv.atari.env import AtariWrapper, make_atari_env
from sb3_dqv.atari.evaluation import NoopResult, evaluate_noop

__all__ = ["AtariWrapper", "NoopResult", "evaluate_noop", "make_atari_env"]
