"""Reading hyperparameters as people write them, and refusing those that are out of range."""

import contextlib
import difflib
import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

Parser = Callable[[str, Any], Any]
MAX_LISTED = 20  # names in one error message


def _as_float(value: Any) -> float:
    """NaN, which fails every range, for what is not a number, also as text."""
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return float(value)
    return math.nan


def count(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """A whole number from ``low`` to ``high``."""
    number = _as_float(value)
    if not (low <= number <= high and number.is_integer()):
        allowed = f">= {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return int(number)


def real(name: str, value: Any, low: float = 0, high: float = 1) -> float:
    """A finite number from ``low`` to ``high``."""
    number = _as_float(value)
    if not (low <= number <= high and math.isfinite(number)):
        allowed = f">= {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be a number {allowed}, not {value!r}.")
    return number


def number_like(example: float, value: str | float) -> Any:
    """The value as a number, if it is one: a whole one where ``example`` is and it can be."""
    number = _as_float(value)
    return value if math.isnan(number) else int(number) if isinstance(example, int) and number.is_integer() else number


def rate(name: str, value: Any) -> float | Schedule:
    """A learning rate: a number, a schedule, or the zoo's ``lin_1e-3``."""
    if callable(value):
        real(f"{name} at the start of its schedule", float(value(1.0)), high=math.inf)
        return value
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(real(name, value.removeprefix("lin_"), high=math.inf), 0.0, 1.0)
    return real(name, value, high=math.inf)


def choice(name: str, value: Any, options: Iterable[Any]) -> Any:
    """One of ``options``."""
    options = list(options)
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def unknown(kind: str, name: Any, known: Iterable[str]) -> ValueError:
    """The error for a misspelt name, with the nearest known one, or else with all if they are few."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    listed = f" Known are: {', '.join(sorted(by_lower_case.values()))}." if 0 < len(by_lower_case) <= MAX_LISTED else ""
    hint = f" The nearest match is {by_lower_case[nearest[0]]!r}." if nearest else listed
    return ValueError(f"Unknown {kind} {name!r}.{hint}")


def squash(name: str) -> str:
    """A name without case and punctuation: "Ms. Pac-Man", "ms_pacman" and "MsPacman" are one game."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def named(kind: str, name: str, known: Collection[str]) -> str:
    """The known name that this spelling stands for."""
    found = name if name in known else {squash(option): option for option in known}.get(squash(name))
    if found is None:
        raise unknown(kind, name, known)
    return found


def _train_freq(name: str, value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = choice(f"The unit of {name}", getattr(unit, "value", unit), ("step", "episode"))
    return TrainFreq(count(name, frequency), TrainFrequencyUnit(unit))


def _gradient_norm(name: str, value: Any) -> float:
    number = math.inf if value is None else _as_float(value)
    if not number > 0:
        raise ValueError(f"{name} must be a number > 0, or None for no clipping, not {value!r}.")
    return number


def _optional(parser: Parser) -> Parser:
    return lambda name, value: None if value is None else parser(name, value)


PARSERS: dict[str, Parser] = {
    "learning_rate": rate,
    "v_learning_rate": _optional(rate),
    "lr_final_fraction": _optional(real),
    "buffer_size": count,
    "learning_starts": partial(count, low=0),
    "batch_size": count,
    "tau": real,
    "gamma": real,
    "train_freq": _train_freq,
    "gradient_steps": partial(count, low=-1),
    "n_steps": count,
    "target_update_interval": count,
    "exploration_fraction": partial(real, high=math.inf),
    "exploration_steps": _optional(partial(count, low=0)),
    "exploration_initial_eps": real,
    "exploration_final_eps": real,
    "max_grad_norm": _gradient_norm,
    "loss": partial(choice, options=("huber", "mse")),
    "prioritized_replay": partial(choice, options=(False, True)),
    "priority_alpha": real,
    "priority_beta": real,
    "schedule_steps": _optional(count),
    "scale_rewards": partial(choice, options=(False, True)),
    "precision": partial(choice, options=("float32", "bfloat16", "auto")),
    "conservatism": partial(real, high=math.inf),
    "advantage_learning": real,
    "stats_window_size": count,
    "seed": _optional(partial(count, low=0, high=2**32 - 1)),
}


def refuse_text(given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """Text for a switch would count as True, and text for a class would fail far from here."""
    for name, value in given.items():
        if isinstance(value, str) and isinstance(known.get(name), bool):
            raise ValueError(f"{name} must be True or False, not the text {value!r}.")
        if isinstance(value, str) and name.endswith(("_class", "_fn")):
            example = '`policy_kwargs: "dict(activation_fn=nn.Tanh)"`'
            raise ValueError(f"{name} must be a class, not the text {value!r}. In YAML, write Python, as in {example}.")


def displaced_by(given: Collection[str], v_rate_is_ours: bool) -> set[str]:
    """
    The settings of an entry or a file that fall back to their default when these are given, or the given would be in vain.

    :param v_rate_is_ours: V's rate comes from an entry that we ship. One that the user chose stays.
    """
    losers = {"exploration_fraction": "exploration_steps", **({"learning_rate": "v_learning_rate"} if v_rate_is_ours else {})}
    return {loser for winner, loser in losers.items() if winner in given and loser not in given}


def arguments_of(cls: type) -> dict[str, Any]:
    """A class's arguments with their defaults, including those that it passes on to its bases as ``**kwargs``."""
    found: dict[str, Any] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [
            parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        found = {**{parameter.name: parameter.default for parameter in named}, **found}
        if len(named) == len(parameters):
            break
    return found
