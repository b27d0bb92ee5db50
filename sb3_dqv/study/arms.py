"""Each arm's zoo entry, made so that all arms of a study are compared on equal terms."""

import functools
from dataclasses import dataclass, field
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
from sb3_dqv.policies import DQVPolicy
from sb3_dqv.zoo.entries import ENV_KEYS, clean_entry, config_file, find_entry, known_keys, read_config

NO_PRESET = "none"  # start from the defaults of the classes
OWN = "own"  # each arm starts from its own algorithm's entry
PREPROCESSING_OF = "dqv"  # every arm's environment is built as this algorithm's entry says
FRAME_BUFFER = "__import__('sb3_dqv').FrameReplayBuffer"  # the zoo evaluates this in a namespace of its own

OFF_FOR_ALL = {"prioritized_replay": False, "precision": "float32", "advantage_learning": 0}  # unless a study names them
DQN_HAS_ONLY = {"loss": "huber", "scale_rewards": False, **OFF_FOR_ALL}
BY_OBSERVATION_SPACE = tuple(defaults.FOR_VECTORS)  # None stands for our default, also in an entry for DQN
# A report must name an arm alike with and without the module that registers a user's algorithm, so only ours have a label.
LABELS = {"qrdqn": "QR-DQN", **{name: cls.label for name, cls in ALGORITHMS.items() if cls.__module__.startswith("sb3_dqv.")}}

_entries = functools.cache(read_config)


@dataclass(frozen=True)
class Start:
    """
    Where the arms on one environment start. A folder keeps it, so that arms that are added later start there too.

    :param asked: The study's ``preset`` and ``settings``; None if that is not known
    :param lender: The algorithm whose entry all arms get, or ``own``
    :param entry: That entry
    :param given_up: What was taken out of it because one arm cannot take it
    :param hidden_masks: The kinds of action masks that no arm sees
    """

    asked: list[str] | None
    lender: str
    entry: dict[str, Any] = field(default_factory=dict)
    given_up: list[str] = field(default_factory=list)
    hidden_masks: list[str] = field(default_factory=list)


def label_of(algo: str) -> str:
    return LABELS.get(algo, algo.upper())


def is_dqn_like(algo: str) -> bool:
    """True for the zoo's own value-based algorithms."""
    return algo in ALGOS and issubclass(ALGOS[algo], DQN | QRDQN)


def is_value_based(algo: str) -> bool:
    return algo in ALGORITHMS or is_dqn_like(algo)


def _known_keys(algo: str) -> dict[str, Any]:
    """What a study may set for an algorithm. DQN and QR-DQN understand some of our names."""
    known = known_keys(algo)
    if is_dqn_like(algo):
        known |= {**DQN_HAS_ONLY, **dict.fromkeys(("exploration_steps", "lr_final_fraction", *BY_OBSERVATION_SPACE))}
    if not (algo in ALGORITHMS and ALGORITHMS[algo].has_v):
        known.pop("v_learning_rate", None)
    return known


def zoo_entry(algo: str, env: str, preset: str) -> dict[str, Any]:
    if preset == NO_PRESET:
        entry = zoo_entry(PREPROCESSING_OF, env, "")
        return {key: value for key, value in entry.items() if key in (*ENV_KEYS, "policy", "n_timesteps")}
    if is_dqn_like(algo) and is_minatar_id(env) and not preset:
        # The zoo has no entry, and ours for DeepQ is the published DQN's.
        return {key: value for key, value in zoo_entry("deepq", env, "").items() if key not in ("loss", "scale_rewards")}
    return find_entry(_entries(config_file(algo, preset)), env, f"the {preset or 'default'} settings of {algo}")


def policy_kwargs_of(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry's ``policy_kwargs``. The zoo takes text there for Python code."""
    given = entry.get("policy_kwargs") or {}
    return dict(eval(given, vars(exp_manager)) if isinstance(given, str) else given)


def _for_dqn(algo: str, entry: dict[str, Any]) -> None:
    """Say in DQN's terms what the study says in ours, and give DQN the frame buffer."""
    if (steps := entry.pop("exploration_steps", None)) is not None:
        entry["exploration_fraction"] = max(steps, 1) / entry["n_timesteps"]
    for name, value in DQN_HAS_ONLY.items():
        if entry.pop(name, value) != value:
            only = "the Huber loss" if name == "loss" else f"{name}: {str(value).lower()}"
            raise ValueError(f"{algo} has only {only}. Set `{name}` under the algorithms that have a choice, or use deepq.")
    if entry.setdefault("replay_buffer_class", FRAME_BUFFER) == FRAME_BUFFER and (n_steps := entry.pop("n_steps", 1)) > 1:
        returns = {"n_steps": n_steps, "gamma": entry.get("gamma", 0.99)}
        entry["replay_buffer_kwargs"] = returns | (entry.get("replay_buffer_kwargs") or {})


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
    """
    Switches off defaults that only our classes have: those for networks, and without a preset the others too. The precision
    is fixed, or it would depend on the machine that a run lands on.
    """
    bare = {"scale_rewards": False, "batch_size": known_keys("dqn")["batch_size"]} if preset == NO_PRESET else {}
    return {"policy_kwargs": dict.fromkeys(defaults.POLICY_ARGUMENTS, False), "precision": "float32", **bare}


def spelled_out(algo: str, entry: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    """An entry with the settings that a study implies for our algorithms, where the entry does not name them."""
    return (
        _merge(implied, {**entry, "policy_kwargs": entry.get("policy_kwargs") or implied["policy_kwargs"]})
        if algo in ALGORITHMS
        else entry
    )


def fitted(algo: str, entry: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Another algorithm's entry without what this one cannot take, and the names of what a comparison would miss."""
    kwargs, lacks = policy_kwargs_of(entry), ["n_quantiles"] if algo != "qrdqn" else []
    missed = []
    if is_dqn_like(algo):
        lacks += ONLY_OURS
        missed = [f"{name}: {entry[name]}" for name, only in DQN_HAS_ONLY.items() if entry.get(name, only) != only]
        missed += [name for name in ONLY_OURS if kwargs.get(name)]
        entry = {**entry, **DQN_HAS_ONLY}
    if kwargs.keys() & lacks:
        entry = {**entry, "policy_kwargs": {name: value for name, value in kwargs.items() if name not in lacks}}
    return entry, missed


def _base_entry(algo: str, env: str, preset: str, start: Start) -> dict[str, Any]:
    if start.lender == OWN:
        return zoo_entry(algo, env, preset)
    if not is_value_based(algo):
        return {**zoo_entry(algo, env, preset), "n_timesteps": start.entry["n_timesteps"]}
    known = _known_keys(algo)
    entry = {key: value for key, value in fitted(algo, start.entry)[0].items() if key in known}
    # Unless it is named an optimiser, QR-DQN replaces the arguments of Adam with its own.
    return (
        _merge({"policy_kwargs": "dict(optimizer_class=th.optim.Adam)"}, entry) if algo == "qrdqn" != start.lender else entry
    )


def make_entry(algo: str, env: str, preset: str, start: Start, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The entry that an arm starts from, with our preprocessing for the environment, and the study's settings on top."""
    overrides = functools.reduce(_merge, layers)
    entry = {key: value for key, value in _base_entry(algo, env, preset, start).items() if key not in ENV_KEYS}
    preprocessing = start.entry if start.lender in ALGORITHMS else zoo_entry(PREPROCESSING_OF, env, preset)
    entry.update({key: value for key, value in preprocessing.items() if key in ENV_KEYS})
    ours, dqn_like, known = ALGORITHMS.get(algo), is_dqn_like(algo), _known_keys(algo)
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
    if ours or dqn_like:
        settings.refuse_text(policy_kwargs, settings.arguments_of(DQVPolicy))
    for name in ONLY_OURS:
        if policy_kwargs.get(name) and not ours:
            raise ValueError(f"{algo} has no policy argument {name!r}. Set it under the algorithms that do, in `algos`.")
    options = ARCHITECTURES if ours and ours.has_v else UNSHARED
    settings.choice(f"The architecture of {algo}", policy_kwargs.get("architecture", "separate"), options)
    return entry
