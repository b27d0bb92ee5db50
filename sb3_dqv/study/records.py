"""What a run really had, as plain data that can be compared with another run's: its environment and its model."""

import contextlib
import hashlib
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import nn

from sb3_dqv import settings
from sb3_dqv.algorithms.clock import Fading
from sb3_dqv.algorithms.storage import read_model_header
from sb3_dqv.errors import FileFormatError
from sb3_dqv.networks.blueprint import Blueprint
from sb3_dqv.study import arms
from sb3_dqv.zoo.entries import ENV_KEYS, known_keys

MAX_DEPTH = 6
MAX_CHARACTERS = 200  # of an argument. A longer one, such as a data set, is recorded by its digest.
OF_THE_BLUEPRINT = ("architecture", "he_init", "center_images", "rescale_inputs", "advantage_head")
OF_PRIORITIES = ("priority_alpha", "priority_beta")
NO_SETTINGS = (
    "conservatism",
    "stats_window_size",
    "optimize_memory_usage",
    "lr_final_fraction",
    "exploration_fraction",
    "policy",
)


def _as_text(value: Any, depth: int = 0) -> str:
    """The same for equal values in every process, which ``repr`` is not for a set or for an object's address."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bytes | numbers.Number | Path | range | None):
        return repr(value)
    if hasattr(value, "__qualname__") or depth == MAX_DEPTH:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return _as_text(array.tolist(), depth + 1) if array.dtype == object else f"{array.shape}{array.tobytes().hex()}"
    if isinstance(value, Mapping | set | frozenset):
        return "{" + ", ".join(sorted(_as_text(item, depth + 1) for item in getattr(value, "items", value.__iter__)())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_as_text(item, depth + 1) for item in value) + "]"
    parts = [getattr(value, name, None) for name in ("__dict__", "func", "args", "keywords")]  # an object, or a partial
    return f"{type(value).__qualname__}{_as_text([part for part in parts if part], depth + 1)}"


def registration(env_id: str) -> dict[str, Any]:
    """All that Gymnasium's registry says of how an environment is made."""
    spec = gym.spec(env_id)
    wrappers = [(wrapper.name, wrapper.kwargs) for wrapper in spec.additional_wrappers]
    record = {"entry point": spec.entry_point, "time limit": spec.max_episode_steps, "wrappers": wrappers}
    record |= {f"argument {name}": value for name, value in spec.kwargs.items()}
    for name, value in record.items():
        if not (_is_plain(value) and value == value):  # NaN is not equal to its own record
            text = _as_text(value)
            record[name] = text if len(text) <= MAX_CHARACTERS else f"sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return record


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _comparable(algo: str, values: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """One name and one form for what the classes say in different ways."""
    values = {**values, "n_timesteps": entry["n_timesteps"], **{key: str(entry.get(key) or "none") for key in ENV_KEYS}}
    if arms.is_value_based(algo) and "exploration_fraction" in values:
        values = {**arms.DQN_HAS_ONLY, **values, "max_grad_norm": values.get("max_grad_norm") or math.inf}
        if values.get("exploration_steps") is None:
            values["exploration_steps"] = round(values["exploration_fraction"] * entry["n_timesteps"])
    unused = (*NO_SETTINGS, *(() if values.get("prioritized_replay") else OF_PRIORITIES))
    return {name: value for name, value in values.items() if name not in unused and value is not None}


def _rates(schedule: Schedule) -> dict[str, float]:
    return {"learning_rate": float(schedule(1.0)), "final learning rate": float(schedule(0.0))}


def _hidden_layers(network: nn.Module) -> str:
    kinds = (nn.modules.activation.__name__, nn.modules.pooling.__name__)
    layers = [layer for layer in network.modules() if list(layer.parameters(False)) or type(layer).__module__ in kinds]
    sizes = ([str(len(weight)) for weight in layer.parameters(False)][:1] for layer in layers)
    return (
        ", ".join(" ".join([type(layer).__name__, *size]) for layer, size in zip(layers[:-1], sizes, strict=False)) or "none"
    )


def of_model(algo: str, model: Any, entry: dict[str, Any], blueprint: Blueprint | None) -> dict[str, Any]:
    """The settings of a model that is about to learn."""
    values = {name: value for name in known_keys(algo) if _is_plain(value := getattr(model, name, None))}
    values |= _rates(model.lr_schedule)
    if getattr(model, "v_learning_rate", None) is not None or getattr(model, "has_v", False):
        values["v_learning_rate"] = float(model.v_lr_schedule(1.0))
    values["action masks"] = getattr(model, "uses_masks", False)
    if arms.is_value_based(algo):
        policy, (frequency, unit) = model.policy, model.train_freq
        values["train_freq"] = frequency if unit.value == "step" else f"{frequency} episodes"
        values["n_steps"] = getattr(model.replay_buffer, "n_steps", 1)
        values["optimizer"] = f"{type(policy.optimizer).__name__}, eps {policy.optimizer.defaults.get('eps')}"
        values["hidden layers"] = _hidden_layers(getattr(policy, "quantile_net", None) or policy.q_net)
        values |= {name: getattr(blueprint, name) for name in OF_THE_BLUEPRINT if blueprint is not None}
    return _comparable(algo, values, entry)


def of_model_file(algo: str, file: Path, entry: dict[str, Any]) -> dict[str, Any]:
    """The same for a run that has no record, as far as its entry and its model's file tell without being unpickled."""
    header = {}
    with contextlib.suppress(FileNotFoundError, FileFormatError):
        header = read_model_header(file)
    names = known_keys(algo if arms.is_dqn_like(algo) else "dqv") if "exploration_fraction" in header else entry
    values: dict[str, Any] = {name: str(value) if not _is_plain(value) else value for name, value in entry.items()}
    values |= {name: header[name] for name in names if name in header and _is_plain(header[name])}
    if isinstance(rate := values.get("learning_rate"), float) or str(rate).startswith("lin_"):
        fraction = values.get("lr_final_fraction")
        schedule = Fading(FloatSchedule(settings.rate("learning_rate", rate)), 1 if fraction is None else fraction)
        values |= _rates(schedule)
    if "n_steps" in (entry.get("replay_buffer_kwargs") or {}):
        values["n_steps"] = entry["replay_buffer_kwargs"]["n_steps"]
    return _comparable(algo, {**values, "action masks": header.get("uses_masks", False if header else None)}, entry)
