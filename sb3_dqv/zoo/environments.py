"""How the zoo builds environments for our algorithms, and for every arm of a study."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv.envs.masks import HideMasks
from sb3_dqv.evaluation.limits import BoundedEpisodes
from sb3_dqv.evaluation.noop import MAX_FRAMES, RandomActions
from sb3_dqv.evaluation.value_bias import ValueBiasCallback


class EnvManager(ExperimentManager):
    """Adds evaluation by the no-op regime on Atari, and an end to every other evaluation episode."""

    max_eval_steps: int | None = None
    hidden_masks: Sequence[str] = ()

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        result = super()._preprocess_hyperparams(hyperparams)
        self.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs  # the zoo forgets those from YAML
        if self._is_atari:
            self.eval_env_kwargs = {"max_num_frames_per_episode": MAX_FRAMES, **self.eval_env_kwargs}
            self.deterministic_eval = True  # the evaluation environment adds the regime's ε
        return result

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        wrappers: list[Any] = [] if self.env_wrapper is None else [self.env_wrapper]
        if self.hidden_masks:
            wrappers.append(functools.partial(HideMasks, kinds=self.hidden_masks))
        if eval_env and self._is_atari:
            wrappers.append(RandomActions)
        if eval_env and (self.max_eval_steps or not self._is_atari):
            wrappers.append(functools.partial(BoundedEpisodes, max_steps=self.max_eval_steps))
        manager = copy.copy(self)  # trials on several threads share this manager
        manager.env_wrapper = lambda env: functools.reduce(lambda inner, wrapper: wrapper(inner), wrappers, env)
        return super(EnvManager, manager).create_envs(n_envs, eval_env, no_log)


def supply_value_bias(manager: ExperimentManager, callbacks: list[BaseCallback], folder: Path | None) -> None:
    """Give each ``ValueBiasCallback`` what YAML cannot: an environment, and a file in the run's folder."""
    for callback in callbacks:
        if isinstance(callback, ValueBiasCallback) and callback.eval_env is None:
            callback.eval_env = manager.create_envs(manager.n_eval_envs, eval_env=True)
            if callback.log_path is None and folder is not None:
                callback.log_path = folder / "value_bias.csv"
