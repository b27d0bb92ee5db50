"""Choosing the one entry that all arms on an environment start from, and saying what that means."""

import dataclasses
from typing import Any

from sb3_dqv import settings
from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm
from sb3_dqv.envs import masks
from sb3_dqv.envs.atari import is_atari_name
from sb3_dqv.study import arms
from sb3_dqv.study.arms import DQN_HAS_ONLY, OWN, Start, fitted, is_dqn_like, is_value_based, label_of
from sb3_dqv.zoo.entries import known_keys

DEFAULTS_DIFFER = (
    *arms.BY_OBSERVATION_SPACE,
    "max_grad_norm",
    "exploration_fraction",
    "exploration_initial_eps",
    "exploration_final_eps",
)


def _whole_entry(algo: str, env: str, preset: str) -> dict[str, Any]:
    """An algorithm's entry, and its class's defaults where another class has others."""
    arguments = settings.arguments_of(ValueAlgorithm) | known_keys(algo)  # a user's class may pass on only some
    entry = {name: arguments[name] for name in DEFAULTS_DIFFER} | DQN_HAS_ONLY
    if algo in ALGORITHMS:
        entry |= {"loss": arguments["loss"], "scale_rewards": not is_atari_name(env)}
        if entry["exploration_initial_eps"] is None:
            entry["exploration_initial_eps"] = ALGORITHMS[algo].default_initial_eps
    entry |= {name: value for name, value in arms.implied_by(preset).items() if name != "policy_kwargs"}
    return entry | {key: value for key, value in arms.zoo_entry(algo, env, preset).items() if value != arms.FRAME_BUFFER}


def _new_start(env: str, preset: str, asked: str, algos: list[str]) -> Start:
    """
    :param asked: Whose entry all arms get. Default: that of the first value-based algorithm that has one. The paper gives
        each algorithm settings of its own.
    """
    if asked == OWN or (preset == "paper" and not asked):
        return Start([preset, asked], OWN)
    lenders = [asked] if asked else list(filter(is_value_based, algos))
    for lender in lenders:
        try:
            entry, given_up = _whole_entry(lender, env, preset), list[str]()
        except ValueError:
            if lender == lenders[-1]:
                raise
            continue
        if any(map(is_dqn_like, algos)):
            entry, given_up = fitted("qrdqn", entry)
        neutral = [name for name, off in arms.OFF_FOR_ALL.items() if entry[name] == off]
        return Start([preset, asked], lender, {key: entry[key] for key in entry if key not in neutral}, given_up)
    return Start([preset, asked], OWN)


def choose_start(env: str, preset: str, lender: str, algos: list[str], earlier: Start | None) -> Start:
    """The folder's, if it was made for the same request. Masks are hidden from all arms if one could not obey them."""
    if earlier is not None and earlier.asked is None and lender in ("", OWN):
        return earlier
    start = earlier if earlier and earlier.asked == [preset, lender] else _new_start(env, preset, lender, algos)
    hides = not set(algos) <= ALGORITHMS.keys() or (earlier is not None and earlier.hidden_masks)
    return dataclasses.replace(start, hidden_masks=list(masks.KINDS) if hides else [])


def describe_start(start: Start, algos: list[str]) -> str:
    """What a reader must know of it."""
    sentences = [f"Arms start from the settings of {label_of(start.lender)}."]
    if start.lender == OWN:
        sentences, algos = ["Each arm starts from its own algorithm's entry."], []
    for algo in algos:
        if not is_value_based(algo):
            sentences.append(f"{label_of(algo)} cannot take them, and has its own entry with their number of steps.")
        elif missed := fitted(algo, start.entry)[1]:
            sentences.append(f"{label_of(algo)} cannot take {', '.join(missed)}, with which the earlier arms began.")
    if start.given_up:
        sentences.append(f"SB3's DQN and QR-DQN cannot take {', '.join(start.given_up)}, so no arm gets that.")
    if "method" in start.hidden_masks:
        sentences.append("If there are action masks, no arm sees them: the zoo's algorithms cannot obey them.")
    return " ".join(sentences)
