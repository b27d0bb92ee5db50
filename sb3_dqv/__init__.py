"""The DQV family of deep reinforcement learning algorithms, for Stable-Baselines3."""

import importlib
from typing import TYPE_CHECKING, Any

from sb3_dqv import migrations
from sb3_dqv.algorithms import DDQN, DQV, DeepQ, DQVMax
from sb3_dqv.envs import minatar
from sb3_dqv.envs.actions import DiscretizeBox, FlattenMultiDiscrete
from sb3_dqv.envs.atari import AtariWrapper, make_atari_env
from sb3_dqv.envs.last_state import RecordFinalMask
from sb3_dqv.envs.masks import VecActionMasks
from sb3_dqv.errors import DivergenceError, FileFormatError, NonFiniteError
from sb3_dqv.evaluation.noop import NoopResult, evaluate_noop
from sb3_dqv.evaluation.value_bias import ValueBiasCallback
from sb3_dqv.replay import FrameReplayBuffer

if TYPE_CHECKING:
    from sb3_dqv.zoo.building import from_preset as from_preset

__version__ = "0.1.0"

__all__ = [
    "DDQN",
    "DQV",
    "AtariWrapper",
    "DQVMax",
    "DeepQ",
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

minatar.register()
migrations.answer_to_old_paths()


def __getattr__(name: str) -> Any:
    """These load the zoo and Optuna, so they are imported on first use."""
    if name == "zoo":
        return importlib.import_module("sb3_dqv.zoo")
    if name == "from_preset":
        return importlib.import_module("sb3_dqv.zoo.building").from_preset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
