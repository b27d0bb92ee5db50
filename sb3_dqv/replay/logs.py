"""Logged transitions, from arrays or from Minari, checked against an agent's spaces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from sb3_dqv.envs.masks import INFO_KEY

CHUNK_BYTES = 200_000_000  # of a data set's observations that are in memory at a time


class Log(NamedTuple):
    """
    Arrays with a row per transition. Observations are dicts by a Dict's keys, and otherwise have the one key None.

    :param timeouts: Truncated and not terminated
    :param next_masks: Legal actions in the next states, if the log has masks
    """

    observations: dict[Any, np.ndarray]
    next_observations: dict[Any, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    next_masks: np.ndarray | None

    def continues(self) -> np.ndarray:
        """True for a row whose episode goes on in the next, with nothing missing between them."""
        goes_on = ~self.dones[:-1]
        for key, after in self.next_observations.items():
            goes_on &= (after[:-1] == self.observations[key][1:]).all(axis=tuple(range(1, after.ndim)))
        return np.append(goes_on, False)


def _refuse(name: str, bad: np.ndarray, fault: str, values: np.ndarray | None = None) -> None:
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        found = "" if values is None else f" It holds {values[place]}."
        raise ValueError(f"Row {place[0]} of {name} {fault}.{found} Nothing was stored.")


def _is_numeric(row: Any, shape: tuple[int, ...]) -> bool:
    try:
        return np.asarray(row, float).shape == shape
    except (TypeError, ValueError):
        return False


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
        array = array if array.dtype.kind in "biuf" else np.asarray(array.tolist(), float)
    except (TypeError, ValueError) as error:
        rows = list(given.to_numpy() if hasattr(given, "to_numpy") else given) if hasattr(given, "__len__") else [given]
        bad = np.array([not _is_numeric(row, np.shape(np.asarray(rows[0], object))) for row in rows])
        _refuse(name, bad, "is not made of numbers, or has another shape than row 0")
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each transition, and is the single value {given!r}.")
    return array


def _rows(name: str, given: Any, shape: tuple[int, ...], dtype: Any, bounds: tuple[Any, Any] | None = None) -> np.ndarray:
    """:param bounds: Of whole numbers. Default: those of their type."""
    array, dtype = _numbers(name, given), np.dtype(dtype)
    if len(array) and [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"Each row of {name} must have the shape {shape}, not {array.shape[1:]}.")
    array = array.reshape(len(array), *shape)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, copy=False)
        _refuse(name, ~np.isfinite(converted), "is not finite", array)
        return converted
    if array.dtype.kind == "f":
        _refuse(name, ~np.isfinite(array), "is not finite", array)
        _refuse(name, array != array.round(), "is not a whole number", array)
    if bounds is not None or array.dtype != dtype:
        low, high = bounds or ((0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max))
        _refuse(name, (array < low) | (array > high), f"is outside the range from {low} to {high}", array)
    return array.astype(dtype, copy=False)


def _of_space(name: str, given: Any, space: Any) -> np.ndarray:
    bounds: Any = (0, 1) if isinstance(space, spaces.MultiBinary) else None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        bounds = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    shape: Any = get_obs_shape(space)
    if is_image_space(space) and (given := _numbers(name, given)).shape[1:] == (*shape[1:], shape[0]) != shape:
        given = given.transpose(0, 3, 1, 2)  # as SB3 turns an environment's own
    return _rows(name, given, shape, space.dtype, bounds)


def _observations(name: str, given: Any, space: spaces.Space) -> dict[Any, np.ndarray]:
    if not isinstance(space, spaces.Dict):
        return {None: _of_space(name, given, space)}
    if isinstance(given, Sequence | np.ndarray) and all(isinstance(row, Mapping) for row in given):
        _refuse(name, np.array([not row.keys() >= space.keys() for row in given], bool), f"lacks one of {list(space)}")
        given = {key: [row[key] for row in given] for key in space}
    if missing := [key for key in space if key not in getattr(given, "keys", tuple)()]:
        raise ValueError(f"{name} must be a dict of arrays or a list of dicts, and has no {missing[0]!r}.")
    return {key: _of_space(f"{name}[{key!r}]", given[key], entry) for key, entry in space.items()}


def checked_log(observation_space: spaces.Space, action_space: spaces.Discrete, given: Mapping[str, Any]) -> Log:
    """From the arguments of ``add_transitions``. An error names the argument and the row."""
    before, after = (_observations(name, given[name], observation_space) for name in ("observations", "next_observations"))
    arrays = {
        "actions": _of_space("actions", given["actions"], action_space)[:, 0],
        "rewards": _rows("rewards", given["rewards"], (), np.float32),
        **{name: _rows(name, given[name], (), bool) for name in ("terminations", "truncations")},
    }
    for name in (name for name in ("action_masks", "next_action_masks") if given.get(name) is not None):
        arrays[name] = _rows(name, given[name], (int(action_space.n),), bool)
    for name, parts in (("observations", before), ("next_observations", after)):
        arrays |= {name if key is None else f"{name}[{key!r}]": part for key, part in parts.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise ValueError(f"The numbers of rows disagree: {lengths}. Nothing was stored.")

    terminations, truncations = arrays["terminations"], arrays["truncations"]
    log = Log(
        before, after, arrays["actions"], arrays["rewards"], terminations | truncations, truncations & ~terminations, None
    )
    masks, next_masks = arrays.get("action_masks"), arrays.get("next_action_masks")
    if masks is not None and len(masks):
        _refuse(
            "actions",
            ~masks[np.arange(len(masks)), log.actions - action_space.start],
            "is masked in action_masks",
            log.actions,
        )
        if next_masks is None:  # where the next state's is not in the log, the last one known stands in
            next_masks = masks[np.arange(len(masks)) + log.continues()]
    if next_masks is None:
        return log
    next_masks = next_masks | terminations[:, None]  # nothing is bootstrapped from a terminal state
    _refuse("next_action_masks", ~next_masks.any(axis=1), "has no legal action, in a state that is not terminal")
    return log._replace(next_masks=next_masks)


def open_dataset(dataset: Any) -> Any:
    """A Minari data set, or the local one of that id."""
    if not isinstance(dataset, str):
        return dataset
    if not find_spec("minari"):
        raise ImportError("Minari is not installed. Install it with: pip install 'sb3-dqv[minari]'")
    import minari

    return minari.load_dataset(dataset)


def _each(function: Callable[..., Any], *values: Any) -> Any:
    if isinstance(values[0], Mapping):
        return {key: function(*(value[key] for value in values)) for key in values[0]}
    return function(*values)


def _episode_log(episode: Any, observation_space: spaces.Space, action_space: spaces.Discrete) -> Log:
    given = {name: getattr(episode, name) for name in ("actions", "rewards", "terminations")}
    given["truncations"] = np.arange(1, len(episode) + 1) == len(episode)  # also where the recording just stopped
    masks = (episode.infos or {}).get(INFO_KEY)
    given |= {"observations": _each(lambda rows: rows[:-1], episode.observations)}
    given |= {"next_observations": _each(lambda rows: rows[1:], episode.observations)}
    if masks is not None:  # with or without that of the reset
        given["next_action_masks"] = masks[-len(episode) :]
    try:
        return checked_log(observation_space, action_space, given)
    except ValueError as error:
        raise ValueError(f"Episode {episode.id}: {error}") from error


def _joined(logs: list[Log], n_actions: int) -> Log:
    if any(log.next_masks is not None for log in logs):
        anything = (np.ones((len(log.actions), n_actions), bool) for log in logs)
        logs = [
            log if log.next_masks is not None else log._replace(next_masks=own)
            for log, own in zip(logs, anything, strict=True)
        ]
    fields = zip(*logs, strict=True)
    return Log(*(None if parts[0] is None else _each(lambda *rows: np.concatenate(rows), *parts) for parts in fields))  # type: ignore[arg-type]


def dataset_logs(dataset: Any, observation_space: spaces.Space, action_space: spaces.Discrete) -> Iterator[Log]:
    """A Minari data set in pieces of whole episodes."""
    if dataset.action_space != action_space:
        raise ValueError(f"The data set's action space is {dataset.action_space}, and the agent's is {action_space}.")
    logs, n_bytes = [], 0
    for episode in filter(len, dataset.iterate_episodes()):
        logs.append(_episode_log(episode, observation_space, action_space))
        n_bytes += sum(rows.nbytes for rows in logs[-1].observations.values())
        if n_bytes > CHUNK_BYTES:
            yield _joined(logs, int(action_space.n))
            logs, n_bytes = [], 0
    if logs:
        yield _joined(logs, int(action_space.n))
