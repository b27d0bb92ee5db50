"""DQV, DQV-Max and Double DQN for Stable-Baselines3."""

import importlib
from types import ModuleType

from sb3_dqv.algorithms import DDQN, DQV, DQVMax
from sb3_dqv.atari import AtariWrapper, NoopResult, evaluate_noop, make_atari_env
from sb3_dqv.errors import DivergenceError, FileFormatError, NonFiniteError
from sb3_dqv.masks import RecordFinalMask, VecActionMasks
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.value_bias import ValueBiasCallback
from sb3_dqv.wrappers import DiscretizeBox, FlattenMultiDiscrete

__version__ = "0.1.0"

__all__ = [
    "DDQN",
    "DQV",
    "AtariWrapper",
    "DQVMax",
    "DiscretizeBox",
    "DivergenceError",
    "FileFormatError",
    "FlattenMultiDiscrete",
    "FrameReplayBuffer",
    "NonFiniteError",
    "NoopResult",
    "RecordFinalMask",
    "ValueBiasCallback",
    "VecActionMasks",
    "evaluate_noop",
    "make_atari_env",
]


def __getattr__(name: str) -> ModuleType:
    """``sb3_dqv.zoo`` loads the zoo and Optuna, so it is imported on first use."""
    if name == "zoo":
        return importlib.import_module("sb3_dqv.zoo")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
