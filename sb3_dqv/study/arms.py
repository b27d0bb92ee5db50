"""Each arm's zoo entry, made so that all arms of a study are compared on equal terms."""

import functools
from typing import Any

from rl_zoo3 import exp_manager
from rl_zoo3.utils import ALGOS, get_callback_list, get_wrapper_class
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from sb3_dqv import settings
from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm, defaults
from sb3_dqv.envs.minatar import is_minatar_id
from sb3_dqv.networks.architectures import ARCHITECTURES, UNSHARED
from sb3_dqv.networks.blueprint import ONLY_OURS
from sb3_dqv.zoo.entries import ENV_KEYS, clean_entry, config_file, find_entry, known_keys, read_config

NO_PRESET = "none"  # start from the defaults of the classes
PREPROCESSING_OF = "dqv"  # every arm's environment is built as this algorithm's entry says
FRAME_BUFFER = "__import__('sb3_dqv').FrameReplayBuffer"  # the zoo evaluates this in a namespace of its own

_entries = functools.cache(read_config)


def is_dqn_like(algo: str) -> bool:
    """True for the zoo's own value-based algorithms."""
    return algo in ALGOS and issubclass(ALGOS[algo], DQN | QRDQN)


def _zoo_entry(algo: str, env: str, preset: str) -> dict[str, Any]:
    if preset == NO_PRESET:
        entry = _zoo_entry(PREPROCESSING_OF, env, "")
        return {key: value for key, value in entry.items() if key in (*ENV_KEYS, "policy", "n_timesteps")}
    if is_dqn_like(algo) and is_minatar_id(env) and not preset:
        # The zoo has no entry, and ours for DeepQ is the published DQN's.
        return {key: value for key, value in _zoo_entry("deepq", env, "").items() if key not in ("loss", "scale_rewards")}
    return find_entry(_entries(config_file(algo, preset)), env, f"the {preset or 'default'} settings of {algo}")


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


def _merge(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """``policy_kwargs`` and ``env_kwargs`` merge, so that naming one argument drops no other. All else is replaced."""
    merged, both = {**below, **above}, [layer.get("policy_kwargs") for layer in (below, above)]
    if all(isinstance(layer.get("env_kwargs"), dict) for layer in (below, above)):
        merged["env_kwargs"] = below["env_kwargs"] | above["env_kwargs"]
    if all(both):
        as_code = "{" + ", ".join(f"**{kwargs if isinstance(kwargs, str) else repr(kwargs)}" for kwargs in both) + "}"
        merged["policy_kwargs"] = both[0] | both[1] if all(isinstance(kwargs, dict) for kwargs in both) else as_code  # type: ignore[operator]
    return merged


def implied_by(preset: str) -> dict[str, Any]:
    """Switches off defaults that only our classes have: those for networks, and without a preset the others too."""
    bare = {"scale_rewards": False, "batch_size": known_keys("dqn")["batch_size"]} if preset == NO_PRESET else {}
    return {"policy_kwargs": dict.fromkeys(defaults.POLICY_ARGUMENTS, False), **bare}


def spelled_out(algo: str, entry: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    """An entry with the settings that a study implies for our algorithms, where the entry does not name them."""
    return (
        _merge(implied, {**entry, "policy_kwargs": entry.get("policy_kwargs") or implied["policy_kwargs"]})
        if algo in ALGORITHMS
        else entry
    )


def make_entry(algo: str, env: str, preset: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The algorithm's own entry, with our preprocessing for the environment, and the study's settings on top."""
    overrides = functools.reduce(_merge, layers)
    entry = {key: value for key, value in _zoo_entry(algo, env, preset).items() if key not in ENV_KEYS}
    entry.update({key: value for key, value in _zoo_entry(PREPROCESSING_OF, env, preset).items() if key in ENV_KEYS})
    ours, dqn_like = ALGORITHMS.get(algo), is_dqn_like(algo)
    known = known_keys(algo) | ({"exploration_steps": None, "loss": "huber"} if dqn_like else {})
    if not (ours and ours.has_v):
        known.pop("v_learning_rate", None)
    for name in (overrides.keys() - known) & {name for other in ALGORITHMS for name in known_keys(other)}:
        raise ValueError(f"{algo} has no hyperparameter {name!r}. Set it under the algorithms that do, in `algos`.")
    if isinstance(overrides.get("loss"), str):
        overrides = {**overrides, "loss": overrides["loss"].lower()}
    displaced = settings.displaced_by(overrides, v_rate_is_ours=True)
    entry = clean_entry(_merge({key: value for key, value in entry.items() if key not in displaced}, overrides), known)
    if dqn_like:
        _for_dqn(algo, entry)
    if (ours or dqn_like) and "." not in str(entry["policy"]):
        aliases = {name.lower(): name for name in ValueAlgorithm.policy_aliases}
        if str(entry["policy"]).lower() not in aliases:
            raise settings.unknown("policy", entry["policy"], aliases.values())
        entry["policy"] = aliases[entry["policy"].lower()]
    try:
        policy_kwargs = policy_kwargs_of(entry)
        get_wrapper_class(entry), get_wrapper_class(entry, "vec_env_wrapper"), get_callback_list(entry)
    except Exception as error:
        raise ValueError(f"Cannot read the policy_kwargs, wrappers or callbacks of {algo} on {env}: {error!r}") from error
    for name in ONLY_OURS:
        if policy_kwargs.get(name) and not ours:
            raise ValueError(f"{algo} has no policy argument {name!r}. Set it under the algorithms that do, in `algos`.")
    options = ARCHITECTURES if ours and ours.has_v else UNSHARED
    settings.choice(f"The architecture of {algo}", policy_kwargs.get("architecture", "separate"), options)
    return entry
