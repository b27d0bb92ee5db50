"""Each arm's zoo entry, made so that all arms of a study are compared on equal terms."""

import functools
from pathlib import Path
from typing import Any

import rl_zoo3
import yaml
from rl_zoo3 import exp_manager
from rl_zoo3.utils import get_callback_list, get_wrapper_class

from sb3_dqv import presets, settings
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.algorithms.base import CNN_DEFAULTS
from sb3_dqv.atari.env import is_atari_name
from sb3_dqv.networks import ARCHITECTURES, UNSHARED
from sb3_dqv.zoo.entries import ENV_KEYS, clean_entry, known_keys

NO_PRESET = "none"  # start from the defaults of the classes
PLAIN = dict.fromkeys(CNN_DEFAULTS, False)
DQN_LIKE = ("dqn", "qrdqn")
ONLY_OURS = ("advantage_head", "rescale_inputs")  # policy arguments that the zoo's algorithms cannot be given
FRAME_BUFFER = "__import__('sb3_dqv').FrameReplayBuffer"  # the zoo evaluates this in a namespace of its own


@functools.cache
def _entries(algo: str, preset: str) -> dict[str, dict[str, Any]]:
    folder = presets.FOLDER / preset if preset or algo in ALGORITHMS else Path(rl_zoo3.__file__).with_name("hyperparams")
    if not (file := folder / f"{algo}.yml").exists():
        raise ValueError(f"The preset {preset!r} has no settings for {algo}.")
    return yaml.safe_load(file.read_bytes())


def _zoo_entry(algo: str, env: str, preset: str) -> dict[str, Any]:
    if preset == NO_PRESET:
        return {key: value for key, value in _zoo_entry("dqv", env, "").items() if key in (*ENV_KEYS, "policy", "n_timesteps")}
    entries = _entries(algo, preset)
    entry = entries.get(env) or entries.get("atari" if is_atari_name(env) else "default")
    if entry is None:
        raise ValueError(f"There are no {preset or 'default'} settings for {algo} on {env}.")
    return dict(entry)


def policy_kwargs_of(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry's ``policy_kwargs``. The zoo takes text there for Python code."""
    given = entry.get("policy_kwargs") or {}
    return dict(eval(given, vars(exp_manager)) if isinstance(given, str) else given)


def _for_dqn(algo: str, entry: dict[str, Any]) -> None:
    """Say in DQN's terms what the study says in ours, and give DQN the frame buffer."""
    if (steps := entry.pop("exploration_steps", None)) is not None:
        entry["exploration_fraction"] = max(steps, 1) / entry["n_timesteps"]
    if entry.pop("loss", "huber") != "huber":
        raise ValueError(f"{algo} has only the Huber loss. Set `loss` under the algorithms that have a choice.")
    if entry.setdefault("replay_buffer_class", FRAME_BUFFER) == FRAME_BUFFER and (n_steps := entry.pop("n_steps", 1)) > 1:
        entry["replay_buffer_kwargs"] = {"n_steps": n_steps, "gamma": entry.get("gamma", 0.99)}


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """``policy_kwargs`` merge, so that naming an architecture does not drop a preset's optimiser. All else is replaced."""
    merged, both = {**below, **above}, [layer.get("policy_kwargs") for layer in (below, above)]
    if all(both):
        as_code = "{" + ", ".join(f"**{kwargs if isinstance(kwargs, str) else repr(kwargs)}" for kwargs in both) + "}"
        merged["policy_kwargs"] = both[0] | both[1] if all(isinstance(kwargs, dict) for kwargs in both) else as_code  # type: ignore[operator]
    return merged


def spelled_out(algo: str, entry: dict[str, Any]) -> dict[str, Any]:
    """An entry that switches off what our classes would add for images unasked, and the zoo's algorithms would not."""
    if algo not in ALGORITHMS:
        return entry
    return _overlay({"policy_kwargs": PLAIN}, {**entry, "policy_kwargs": entry.get("policy_kwargs") or PLAIN})


def means_the_same(algo: str, *entries: dict[str, Any]) -> bool:
    """True if two entries differ at most in whether they spell that out."""
    first, second = (
        {**entry, "policy_kwargs": policy_kwargs_of(entry)} for entry in map(functools.partial(spelled_out, algo), entries)
    )
    return first == second


def make_entry(algo: str, env: str, preset: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The algorithm's own entry, with our preprocessing for the environment, and the study's settings on top."""
    overrides = functools.reduce(_overlay, layers)
    entry = {key: value for key, value in _zoo_entry(algo, env, preset).items() if key not in ENV_KEYS}
    entry.update({key: value for key, value in _zoo_entry("dqv", env, preset).items() if key in ENV_KEYS})
    if "exploration_fraction" in overrides:
        entry.pop("exploration_steps", None)  # or the entry's would override the study's
    known = known_keys(algo) | ({"exploration_steps", "loss"} if algo in DQN_LIKE else set())
    known -= {"v_learning_rate"} if algo == "ddqn" else set()
    for name in (overrides.keys() - known) & known_keys("dqv"):
        raise ValueError(f"{algo} has no hyperparameter {name!r}. Set it under the algorithms that do, in `algos`.")
    if isinstance(overrides.get("loss"), str):
        overrides = {**overrides, "loss": overrides["loss"].lower()}
    entry = clean_entry(_overlay(entry, overrides), known)
    if algo in DQN_LIKE:
        _for_dqn(algo, entry)
    if algo in (*ALGORITHMS, *DQN_LIKE) and "." not in str(entry["policy"]):
        aliases = {name.lower(): name for name in ALGORITHMS["dqv"].policy_aliases}
        if str(entry["policy"]).lower() not in aliases:
            raise settings.unknown("policy", entry["policy"], aliases.values())
        entry["policy"] = aliases[entry["policy"].lower()]
    try:
        policy_kwargs = policy_kwargs_of(entry)
        get_wrapper_class(entry), get_wrapper_class(entry, "vec_env_wrapper"), get_callback_list(entry)
    except Exception as error:
        raise ValueError(f"Cannot read the policy_kwargs, wrappers or callbacks of {algo} on {env}: {error!r}") from error
    for name in ONLY_OURS:
        if name in policy_kwargs and algo not in ALGORITHMS:
            raise ValueError(f"{algo} has no policy argument {name!r}. Set it under the algorithms that do, in `algos`.")
    options = ARCHITECTURES if algo in ("dqv", "dqvmax") else UNSHARED
    settings.choice(f"The architecture of {algo}", policy_kwargs.get("architecture", "separate"), options)
    return entry
