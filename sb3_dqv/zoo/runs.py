"""The zoo's run folders."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import yaml
from huggingface_sb3 import EnvironmentName
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import settings
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.algorithms.storage import read_attribute, read_model_header
from sb3_dqv.envs.normalization import restore_statistics


def read_saved(file: Path) -> dict[str, Any]:
    """A run's ``config.yml`` or ``args.yml``, which the zoo writes with Python tags. Empty if there is none."""
    return dict(yaml.unsafe_load(file.read_bytes())) if file.is_file() else {}


def saved_arguments(params_folder: Path) -> dict[str, Any]:
    return read_saved(params_folder / "args.yml")


def params_folder(run_folder: Path) -> Path | None:
    """Where a run keeps its settings, if the folder is that of one run."""
    found = list(run_folder.glob("*/args.yml"))
    return found[0].parent if len(found) == 1 else None


class _Pickled:
    def __init__(self, value: Any) -> None:
        self.data = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def loadable(name: str, value: Any) -> Any:
    """
    A value for ``config.yml`` or ``args.yml``. YAML writes a class or a function as its name, which finds nothing if it
    came from a configuration file or the command line.
    """
    if name == "replay_buffer_class" and isinstance(value, type):  # enjoy takes this one for text
        return f"__import__('pickle').loads({cloudpickle.dumps(value)!r})"
    if type(value) is dict:
        return {key: loadable("", entry) for key, entry in value.items()}
    try:
        yaml.safe_dump(value)
    except yaml.YAMLError:
        return value if isinstance(value, str) else _Pickled(value)
    return value


def take_statistics(normalizer: VecNormalize, model_file: Path) -> None:
    """Give a normaliser the statistics that a model was saved with, if its file has them."""
    restore_statistics(normalizer, read_attribute(model_file, "saved_normalization") or {})


def _algorithm_of(model_file: Path) -> type[BaseAlgorithm]:
    """The class that can play a lone model file, judged by its policy's module."""
    header = read_model_header(model_file)
    if "algorithm" in header:
        by_name = {cls.algorithm: cls for cls in ALGORITHMS.values()}
        if header["algorithm"] not in by_name:
            raise ValueError(
                f"{model_file} holds a {header['algorithm']} model. Name the module that registers it with --gym-packages."
            )
        return by_name[header["algorithm"]]
    module = header.get("policy_class", {}).get("__module__", "")
    for name, pattern in (("qrdqn", r"\.qrdqn\."), ("dqn", r"\.dqn\."), ("ppo_lstm", "recurrent"), ("ppo", r"\.common\.")):
        if re.search(pattern, module):  # A2C and TRPO have PPO's policy
            return ALGOS[name]
    raise ValueError(f"Cannot tell which algorithm made {model_file}. Name it with --algo.")


@dataclass
class SavedAgent:
    """A model file, and what its run's folder says of it, if it lies in one."""

    model_file: Path
    algo: str | None = None
    env_id: str | None = None
    env_kwargs: dict[str, Any] | None = None
    normalization: Path | None = None

    @classmethod
    def find(cls, path: Path) -> "SavedAgent":
        """From a run's folder, or from a model file with or without ``.zip``."""
        if not path.exists() and not (path := Path(f"{path}.zip")).exists():
            raise FileNotFoundError(f"There is no run folder or model file {str(path).removesuffix('.zip')}.")
        if (params := params_folder(path if path.is_dir() else path.parent)) is None:
            if path.is_dir():
                raise ValueError(f"{path} is not the folder of one zoo run, such as logs/dqv/PongNoFrameskip-v4_1.")
            return cls(path)
        arguments, config = saved_arguments(params), read_saved(params / "config.yml")
        return cls(
            path / f"{EnvironmentName(arguments['env'])}.zip" if path.is_dir() else path,
            arguments["algo"],
            arguments["env"],
            arguments.get("env_kwargs") or config.get("env_kwargs"),
            params / "vecnormalize.pkl" if config.get("normalize") else None,
        )

    def load(self, device: str = "auto") -> BaseAlgorithm:
        read_model_header(self.model_file)
        known: dict[str, Any] = {**ALGOS, **ALGORITHMS}
        if self.algo and self.algo not in known:
            raise settings.unknown("algorithm", self.algo, known)
        algorithm = known[self.algo] if self.algo else _algorithm_of(self.model_file)
        model = algorithm.load(self.model_file, device=device, custom_objects={"buffer_size": 1})
        if self.normalization is not None:
            model._vec_normalize_env = normalizer = load_from_pkl(self.normalization)
            take_statistics(normalizer, self.model_file)
        return model
