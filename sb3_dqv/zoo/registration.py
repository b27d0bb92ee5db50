"""The few places at which we attach to the zoo. None of them changes what the zoo's own algorithms do."""

import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import rl_zoo3
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.masks import publish_masks
from sb3_dqv.zoo import benchmark, search_spaces
from sb3_dqv.zoo.environments import EnvManager, supply_value_bias
from sb3_dqv.zoo.manager import DQVManager
from sb3_dqv.zoo.runs import saved_arguments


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


def _with_masks(create_test_env: Any) -> Any:
    @functools.wraps(create_test_env)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        env = create_test_env(*args, **kwargs)
        stats_path = inspect.signature(create_test_env).bind(*args, **kwargs).arguments.get("stats_path")
        return publish_masks(env) if stats_path and saved_arguments(Path(stats_path)).get("algo") in ALGORITHMS else env

    return wrapper


def _with_bare_schedules(store: Any) -> Any:
    """The zoo evaluates each value of ``-params`` as Python, so ``lin_1e-3`` would need quotes."""

    @functools.wraps(store)
    def wrapper(self: Any, parser: Any, namespace: Any, values: list[str], option_string: str | None = None) -> None:
        if any(word.removeprefix("--algo=") in ALGORITHMS for word in sys.argv):
            values = [re.sub(r"^(\w+):(lin_[\d.eE+-]+|huber|mse)$", r"\1:'\2'", value) for value in values]
        store(self, parser, namespace, values, option_string)

    return wrapper


@functools.cache
def attach() -> None:
    # Look everything up before changing anything, so that a zoo that we do not fit stays whole.
    for name in ("read_hyperparameters", "create_envs", "_load_pretrained_agent", "save_trained_model", "objective"):
        getattr(ExperimentManager, name)
    create_test_env, get_trained_models = _with_masks(utils.create_test_env), benchmark.redirecting(utils.get_trained_models)
    replacements = [
        (ExperimentManager, "__new__", staticmethod(_new_manager)),
        (ExperimentManager, "create_callbacks", _with_value_bias(ExperimentManager.create_callbacks)),
        (utils.StoreDict, "__call__", _with_bare_schedules(utils.StoreDict.__call__)),
        *((module, "create_test_env", create_test_env) for module in (rl_zoo3, utils)),
        *((module, "get_trained_models", get_trained_models) for module in (rl_zoo3, utils)),
    ]
    additions: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (utils.ALGOS, ALGORITHMS),
        (hyperparams_opt.HYPERPARAMS_SAMPLER, {name: search_spaces.sampler(cls.has_v) for name, cls in ALGORITHMS.items()}),
        (hyperparams_opt.HYPERPARAMS_CONVERTER, dict.fromkeys(ALGORITHMS, dict)),  # parameters are hyperparameters
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    for table, entries in additions:
        table.update(entries)
