"""
Every place at which we change the zoo. None of them changes what the zoo's own algorithms do.

tests/test_zoo_assumptions.py has a test for each thing that this file, and our subclasses of its manager, assume of it.
"""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import rl_zoo3
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm
from sb3_dqv.envs.masks import VecActionMasks
from sb3_dqv.zoo import benchmark, command_line, runs, search_spaces
from sb3_dqv.zoo.environments import EnvManager, supply_value_bias
from sb3_dqv.zoo.manager import DQVManager

OVERRIDDEN = (
    *("read_hyperparameters", "_preprocess_hyperparams", "_preprocess_schedules", "_preprocess_action_noise", "_save_config"),
    *("setup_experiment", "create_envs", "_maybe_normalize", "create_callbacks", "_load_pretrained_agent", "learn"),
    *("save_trained_model", "objective", "hyperparameters_optimization"),
)
_chosen_models: dict[Path, Path] = {}  # by run folder, the file that a script is about to play


def _new_manager(cls: type, *args: Any, **kwargs: Any) -> Any:
    """``ExperimentManager(...)`` makes our subclass for our algorithms, beneath any subclass of the user's."""
    if not issubclass(cls, EnvManager) and kwargs.get("algo", args[1] if len(args) > 1 else None) in ALGORITHMS:
        cls = DQVManager if cls is ExperimentManager else type(cls.__name__, (cls, DQVManager), {})
    return object.__new__(cls)


def _with_value_bias(create_callbacks: Any) -> Any:
    @functools.wraps(create_callbacks)
    def wrapper(self: ExperimentManager) -> None:
        create_callbacks(self)
        supply_value_bias(self, self.callbacks, Path(self.save_path))

    return wrapper


def _remembering(get_model_path: Any) -> Any:
    @functools.wraps(get_model_path)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = get_model_path(*args, **kwargs)
        _chosen_models[Path(result[2])] = Path(result[1])
        return result

    return wrapper


def _as_in_training(create_test_env: Any) -> Any:
    """Our agents play with their masks, and with the statistics in their own file: the folder's are the latest model's."""

    @functools.wraps(create_test_env)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        env = create_test_env(*args, **kwargs)
        stats_path = inspect.signature(create_test_env).bind(*args, **kwargs).arguments.get("stats_path")
        if not stats_path or runs.saved_arguments(Path(stats_path)).get("algo") not in ALGORITHMS:
            return env
        if (normalizer := unwrap_vec_normalize(env)) and (model_file := _chosen_models.get(Path(stats_path).parent)):
            runs.take_statistics(normalizer, model_file)
        return VecActionMasks(env)

    return wrapper


def _reading_all_params(store: Any) -> Any:
    """The zoo evaluates each value as Python, so ``lin_1e-3`` would need quotes, and a second ``-params`` drops the first."""

    @functools.wraps(store)
    def wrapper(self: Any, parser: Any, namespace: Any, values: list[str], option_string: str | None = None) -> None:
        if command_line.options().algo not in ALGORITHMS:
            return store(self, parser, namespace, values, option_string)
        words = r"lin_[\d.eE+-]+|huber|mse|auto|b?float\d\d"
        earlier = getattr(namespace, self.dest, None) or {}
        store(self, parser, namespace, [re.sub(rf"^(\w+):({words})$", r"\1:'\2'", value) for value in values], option_string)
        setattr(namespace, self.dest, {**earlier, **getattr(namespace, self.dest)})

    return wrapper


def _entering_benchmark(get_trained_models: Any) -> Any:
    """The benchmark is a script without functions. Its call of ``get_trained_models`` is the one way into it."""

    @functools.wraps(get_trained_models)
    def wrapper(log_folder: str) -> dict[str, tuple[str, str]]:
        models, script = get_trained_models(log_folder), sys._getframe(1).f_globals
        if getattr(script.get("__spec__"), "name", None) == "rl_zoo3.benchmark":
            script["subprocess"] = SimpleNamespace(call=benchmark.score)
            for name, (algo, env_id) in models.items():
                if algo in ALGORITHMS:
                    models[name] = algo, EnvironmentName(env_id)  # it would look for "ALE/Pong-v5" in a subfolder
                    # It would report the scores that an earlier agent left there, and fails on a folder without any.
                    benchmark.clear_scores(Path(script["args"].benchmark_dir, name))
        return models

    return wrapper


def add_algorithm(name: Any, algorithm: Any, search_space: Mapping[str, Any] | None = None) -> None:
    if not (isinstance(algorithm, type) and issubclass(algorithm, ValueAlgorithm)):
        raise TypeError(f"register needs a subclass of one of sb3_dqv's algorithms, not {algorithm!r}.")
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise ValueError(
            f"An algorithm's name is also a folder's, so it must be in lower case letters, digits and _, not {name!r}."
        )
    # A class of the same name is the same algorithm again: a notebook's cell, or a script that is also imported.
    if name in utils.ALGOS and (name not in ALGORITHMS or ALGORITHMS[name].__name__ != algorithm.__name__):
        raise ValueError(f"The name {name!r} is taken by {utils.ALGOS[name].__name__}.")
    ALGORITHMS[name] = utils.ALGOS[name] = algorithm
    hyperparams_opt.HYPERPARAMS_SAMPLER[name] = search_spaces.sampler(algorithm.has_v, search_space or {})  # type: ignore[assignment]
    hyperparams_opt.HYPERPARAMS_CONVERTER[name] = lambda sampled_params: dict(sampled_params)  # they are hyperparameters


@functools.cache
def _patch() -> None:
    # Look everything up before changing anything, so that a zoo that we do not fit stays whole.
    for name in OVERRIDDEN:
        getattr(ExperimentManager, name)
    functions = {
        "create_test_env": _as_in_training(utils.create_test_env),
        "get_trained_models": _entering_benchmark(utils.get_trained_models),
        "get_model_path": _remembering(utils.get_model_path),
    }
    replacements = [
        (ExperimentManager, "__new__", staticmethod(_new_manager)),
        (ExperimentManager, "create_callbacks", _with_value_bias(ExperimentManager.create_callbacks)),
        (utils.StoreDict, "__call__", _reading_all_params(utils.StoreDict.__call__)),
        *(
            (module, name, function)
            for name, function in functions.items()
            for module in (rl_zoo3, utils)
            if hasattr(module, name)
        ),
    ]
    for name, algorithm in list(ALGORITHMS.items()):
        add_algorithm(name, algorithm)
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def attach() -> None:
    _patch()
    # The zoo checks --algo before it imports the package that registers it.
    if (options := command_line.options()).algo not in (None, *utils.ALGOS):
        for package in options.gym_packages:
            importlib.import_module(package)
