"""Turning a study file into its runs. Everything that can be checked without training is checked here."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3.utils import ALGOS

from sb3_dqv import presets, settings, zoo
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.documents import Loader, for_json, from_json, read_document
from sb3_dqv.envs.atari import is_atari_name, resolve_atari
from sb3_dqv.study import arms, records
from sb3_dqv.study.folder import Run, Study, import_packages
from sb3_dqv.study.starts import choose_start, describe_start
from sb3_dqv.zoo.entries import known_keys

MAX_RUNS = 10_000
KEYS = (
    *("title", "algos", "envs", "seeds", "n_timesteps", "preset", "settings", "hyperparams"),
    *("variants", "grid", "tuning_seeds", "evaluation", "gym_packages"),
)
EVALUATION_KEYS = ("every", "episodes", "final_episodes", "max_steps", "value_bias")
FIRST_TUNING_SEED = 1000


class _Loader(Loader):
    """Dates and names stay as they were written: the variant 1.10 is not 1.1, and the preset None is one."""

    def construct_document(self, node: Any) -> Any:
        for key, section in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value).strip().lower() in ("variants", "preset", "title"):
                for item in section.value if isinstance(section, yaml.SequenceNode) else [section]:
                    for name in [name for name, _ in item.value] if isinstance(item, yaml.MappingNode) else [item]:
                        if name.tag.endswith(("int", "float", "bool")) or name.value == "None":
                            name.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _section(name: str, value: Any, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """A mapping, with its keys in lower case."""
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a mapping of `key: value` lines, not {value!r}.")
    section = {str(key).strip().lower(): entry for key, entry in (value or {}).items()}
    for key in section:
        if keys is not None and key not in keys:
            if key in known_keys("dqv"):
                raise ValueError(f"{key} is a hyperparameter. Put it under `hyperparams`.")
            raise settings.unknown("key", key, keys)
    return section


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    return value if isinstance(value, list) else [value]


def _named(kind: str, value: Any, resolve: Callable[[str], Any]) -> dict[Any, dict[str, Any]]:
    """A list of names, or a mapping from names to hyperparameters of their own."""
    if not value:
        raise ValueError(f"The study needs `{kind}`, with at least one entry.")
    items = [value] if isinstance(value, dict) else _listed(value)
    named = {}
    for name, own in (pair for item in items for pair in (item.items() if isinstance(item, dict) else [(item, None)])):
        if (resolved := resolve(str(name).strip())) in named:
            raise ValueError(f"`{kind}` has {name!r} twice.")
        named[resolved] = _section(f"The entry {name!r} of `{kind}`", own)
    return named


def _algorithm(name: str) -> str:
    return settings.named("algorithm", name, [*ALGORITHMS, *ALGOS])


def _environment(name: str) -> str:
    by_lower_case = {env_id.lower(): env_id for env_id in gym.registry}
    if name in gym.registry or name.lower() in by_lower_case:
        return name if name in gym.registry else by_lower_case[name.lower()]
    if not is_atari_name(name):
        raise settings.unknown("environment", name, gym.registry)
    env_id, arguments = resolve_atari(name)
    if any(gym.spec(env_id).kwargs[key] != value for key, value in arguments.items()):
        raise ValueError(f"{name!r} has no id without sticky actions. Write {env_id}.")
    return env_id


def _seeds(name: str, value: Any, first: int = 0) -> range | list[int]:
    if not isinstance(value, list):
        return range(first, first + settings.count(name, value, high=2**32 - first))
    seeds = [settings.count("Each seed", seed, low=0, high=2**32 - 1) for seed in value]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"{name} must be a count or a list of different seeds, not {value}.")
    return seeds


def _evaluation(given: dict[str, Any], env: str, n_timesteps: int) -> dict[str, Any]:
    atari = is_atari_name(env)
    defaults = {"every": max(n_timesteps // 20, 1), "episodes": 1 if atari else 3, "final_episodes": 30 if atari else 100}
    counts = {name: settings.count(f"evaluation: {name}", n) for name, n in (defaults | given).items() if name != "value_bias"}
    return {**counts, "value_bias": settings.choice("value_bias", given.get("value_bias", True), (True, False, "roll_on"))}


def _score_range(value: Any) -> list[float]:
    ends = [settings.real("Each end of score_range", end, -math.inf, math.inf) for end in _listed(value)]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"score_range must be a low score and a higher one, such as [-500, -80], not {value!r}.")
    return ends


def _lender(value: Any) -> str:
    name = str(value or "").strip().lower()
    if name not in ("", arms.OWN) and not arms.is_value_based(name := _algorithm(name)):
        raise ValueError(f"`settings` must be `own` or name a value-based algorithm, not {value!r}.")
    return name


def _own_algos(kind: str, parts: dict[str, dict[str, Any]], algos: dict[str, Any]) -> dict[str, dict[str, dict[str, Any]]]:
    """Take ``algos`` out of each environment or variant: the algorithms it is limited to, with their settings there."""
    own = {name: _named("algos", part.pop("algos", list(algos)), _algorithm) for name, part in parts.items()}
    for algo in set().union(*own.values()) - algos.keys():
        raise ValueError(f"One {kind} names {algo}, which is not among the study's `algos`.")
    return own


def _located(package: str, study_file: Path) -> str:
    """A module that lies beside the study file or in the working directory, with that folder, so that workers find it too."""
    top = package.partition(".")[0]
    for folder in (study_file.resolve().parent, Path.cwd()):
        if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
            return str(folder / package)
    return package


def _expand(document: dict[str, Any], path: Path, earlier: dict[str, arms.Start]) -> Study:
    packages = [_located(str(package), path) for package in _listed(document.get("gym_packages") or [])]
    zoo.register()
    import_packages(packages)
    algos, envs = _named("algos", document.get("algos"), _algorithm), _named("envs", document.get("envs"), _environment)
    variants = _named("variants", document["variants"], str) if document.get("variants") else {"": {}}
    env_algos, variant_algos = _own_algos("environment", envs, algos), _own_algos("variant", variants, algos)
    n_arms = {
        algo: sum(algo in own for own in env_algos.values()) * sum(algo in own for own in variant_algos.values())
        for algo in algos
    }
    for algo in (algo for algo, count in n_arms.items() if not count):
        raise ValueError(f"Every variant or every environment leaves out {algo}, so it would never run.")
    grid = {name: v if isinstance(v, list) else [v] for name, v in _section("grid", document.get("grid")).items()}
    seeds = _seeds("seeds", document.get("seeds", 1))
    tuning = _seeds("tuning_seeds", document["tuning_seeds"], FIRST_TUNING_SEED) if "tuning_seeds" in document else []
    n_runs = sum(n_arms.values()) * math.prod(map(len, grid.values())) * (len(seeds) + len(tuning))
    if not 0 < n_runs <= MAX_RUNS:
        raise ValueError(f"The study has {n_runs:,} runs. It must have at least one, and the limit is {MAX_RUNS:,}.")
    if tuning and not grid:
        raise ValueError("tuning_seeds choose each arm's point of a `grid`, and the study has none.")
    if both := sorted(set(tuning) & set(seeds)):
        raise ValueError(f"A seed that tunes an arm must not also judge it, and {both} are in both seeds and tuning_seeds.")

    preset = str(document.get("preset") or "").lower()
    if preset and preset not in (known := {arms.NO_PRESET, *presets.families()}):
        raise settings.unknown("preset", preset, known)
    common = {key: document[key] for key in ("n_timesteps",) if key in document}
    common.update(_section("hyperparams", document.get("hyperparams")))
    evaluation = _section("evaluation", document.get("evaluation"), EVALUATION_KEYS)
    targets = {
        env: settings.real("target_score", own.pop("target_score"), -math.inf, math.inf)
        for env, own in envs.items()
        if "target_score" in own
    }
    ranges = {env: _score_range(own.pop("score_range")) for env, own in envs.items() if "score_range" in own}
    lender, present = _lender(document.get("settings")), {env: [a for a in algos if a in env_algos[env]] for env in envs}
    starts = {env: choose_start(env, preset, lender, present[env], earlier.get(env)) for env in envs}
    notes = {env: describe_start(starts[env], present[env]) for env in envs}
    registrations = {env: records.registration(env) for env in envs}
    cells, implied = [], arms.implied_by(preset)
    for env, variant, values in itertools.product(envs, variants, itertools.product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        for algo, narrowest in variant_algos[variant].items():
            if algo not in env_algos[env]:
                continue
            layers = [common, algos[algo], envs[env], env_algos[env][algo], variants[variant], narrowest, point]
            entry = from_json(json.dumps(for_json(arms.make_entry(algo, env, preset, starts[env], layers))))
            label = ", ".join(
                f"{name}={value if isinstance(value, dict) else entry.get(name, value)}" for name, value in point.items()
            )
            scoring = _evaluation(evaluation, env, entry["n_timesteps"])
            cells.append(
                Run(algo, env, 0, variant, label, entry, scoring, implied, registrations[env], starts[env].hidden_masks)
            )
    if len({run.cell for run in cells}) < len(cells):
        raise ValueError("The grid has a value twice.")
    # Seed by seed, so that a study that is still running already compares all its arms.
    runs = [dataclasses.replace(run, seed=seed, tunes=seed in tuning) for seed in (*tuning, *seeds) for run in cells]
    return Study(str(document.get("title") or path.stem), runs, targets, packages, starts, notes, ranges)


def read_study(path: Path, root: Path | None = None) -> Study:
    """
    Read and check a study file. Every error names the file and its cause.

    :param root: The folder that it is to run in. Its arms start where those that are already there did.
    """
    earlier = Study.starts_in(root) if root else {}
    try:
        return _expand(_section("A study file", read_document(path, _Loader, str.lower), KEYS), path, earlier)
    except (ValueError, ImportError) as error:
        raise ValueError(f"{path}: {error}") from error
