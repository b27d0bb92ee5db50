"""Checking a hyperparameter entry before a run starts."""

import inspect
from collections.abc import Mapping
from typing import Any

from rl_zoo3.utils import ALGOS

from sb3_dqv import settings
from sb3_dqv.algorithms import ALGORITHMS

ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "env_kwargs", "monitor_kwargs")
ZOO_KEYS = (*ENV_KEYS, "n_envs", "n_timesteps", "callback")
MAY_BE_NONE = ("learning_rate", "target_update_interval", "exploration_initial_eps", "frame_stack")  # for their default
SET_BY_THE_ZOO = ("self", "env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model")


def known_keys(algo: str) -> set[str]:
    """The keys that an entry for this algorithm may have."""
    arguments = set(inspect.signature((ALGORITHMS.get(algo) or ALGOS[algo]).__init__).parameters)
    noise = {"noise_type", "noise_std"} if "action_noise" in arguments else set()
    return (arguments | noise | set(ZOO_KEYS)) - set(SET_BY_THE_ZOO)


def clean_entry(entry: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    """Refuse unknown keys and values out of range, and turn numbers that YAML read as text into numbers."""
    parsers = {**settings.PARSERS, **dict.fromkeys(("n_timesteps", "n_envs", "frame_stack"), settings.count)}
    cleaned = dict(entry)
    for name, value in entry.items():
        if name not in known:
            raise settings.unknown("hyperparameter", name, known)
        if name in parsers and (value is not None or name not in MAY_BE_NONE):
            parsed = parsers[name](name, value)
            if name == "train_freq":  # config.yml is to hold plain values, so these keep their written form
                cleaned[name] = parsed.frequency if parsed.unit.value == "step" else [parsed.frequency, "episode"]
            elif not callable(parsed):
                cleaned[name] = parsed
    return cleaned
