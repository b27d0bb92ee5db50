"""Finding a hyperparameter entry, and checking it before a run starts."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rl_zoo3
from rl_zoo3.utils import ALGOS

from sb3_dqv import presets, settings
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.documents import read_document
from sb3_dqv.envs.atari import is_atari_name
from sb3_dqv.envs.minatar import is_minatar_id
from sb3_dqv.policies import DQVPolicy

ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "env_kwargs", "monitor_kwargs")
ZOO_KEYS = (*ENV_KEYS, "n_envs", "n_timesteps", "callback")
SET_BY_THE_ZOO = ("env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model")


def config_file(algo: str, preset: str = "") -> Path:
    """The file with an algorithm's own entries, or with a preset's. A user's algorithm has its nearest base's."""
    if algo not in ALGORITHMS and not preset:
        return Path(rl_zoo3.__file__).with_name("hyperparams") / f"{algo}.yml"
    cls, names = ALGORITHMS.get(algo), [algo]
    if cls is not None:
        names += [name for base in cls.__mro__ for name, known in ALGORITHMS.items() if known is base]
        names += [] if names[-1] in presets.names() else ["dqvmax" if cls.has_v else "ddqn"]
    for file in (presets.file_of(name, preset) for name in names):
        if file.exists():
            return file
    raise ValueError(f"The preset {preset!r} has no settings for {algo}.")


def read_config(config: str | Path) -> Mapping[str, Any]:
    """The entries of what ``-conf`` names: a YAML file, a Python file or a module."""
    if Path(config).suffix in (".yml", ".yaml"):
        try:
            return read_document(Path(config))
        except ValueError as error:
            raise ValueError(f"{config}: {error}") from error
    if Path(config).suffix != ".py":
        return importlib.import_module(str(config)).hyperparams
    names: dict[str, Any] = {}
    exec(Path(config).read_bytes(), names)
    return names["hyperparams"]


def find_entry(entries: Mapping[str, Any], env_id: str, source: object) -> dict[str, Any]:
    """The environment's own entry, or else its family's. Only Atari never falls back to ``default``."""
    family = ["atari"] if is_atari_name(env_id) else ["minatar", "default"] if is_minatar_id(env_id) else ["default"]
    for name in (env_id, *family):
        if isinstance(entries, Mapping) and isinstance(entries.get(name), Mapping):
            return dict(entries[name])
    raise ValueError(f"There are no settings for {env_id} in {source}: it has no entry {' or '.join((env_id, *family))}.")


def known_keys(algo: str) -> dict[str, Any]:
    """The keys that an entry for this algorithm may have, with their defaults."""
    arguments = settings.arguments_of(ALGORITHMS.get(algo) or ALGOS[algo])
    noise = ("noise_type", "noise_std") if "action_noise" in arguments else ()
    keys = {**dict.fromkeys((*noise, *ZOO_KEYS)), "n_envs": 1, "n_timesteps": 0, **arguments}
    return {name: default for name, default in keys.items() if name not in SET_BY_THE_ZOO}


def _misplaced(name: str) -> ValueError | None:
    if name in SET_BY_THE_ZOO:
        return ValueError(f"{name} cannot be set among the hyperparameters: the command or the study sets it.")
    if name in settings.arguments_of(DQVPolicy):
        return ValueError(f"{name} is an argument of the policy. Put it under `policy_kwargs`.")
    return None


def clean_entry(entry: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown keys and values out of range, and give each number the type of its setting."""
    parsers = {**settings.PARSERS, **dict.fromkeys(("n_timesteps", "n_envs", "frame_stack"), settings.count)}
    cleaned = dict(entry)
    for name, value in entry.items():
        if name not in known:
            raise _misplaced(name) or settings.unknown("hyperparameter", name, known)
        if name in parsers and (value is not None or known[name] is not None):
            parsed = parsers[name](name, value)
            if name == "train_freq":  # config.yml is to hold plain values, so these keep their written form
                cleaned[name] = parsed.frequency if parsed.unit.value == "step" else [parsed.frequency, "episode"]
            elif not callable(parsed):
                cleaned[name] = parsed
        elif isinstance(value, str | float) and type(known[name]) in (int, float):  # a setting of the user's own algorithm
            cleaned[name] = settings.number_like(known[name], value)
    return cleaned
