"""How the zoo builds environments for our algorithms, and for every arm of a study."""

import copy
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv.evaluation.noop import MAX_FRAMES, RandomActions
from sb3_dqv.evaluation.value_bias import ValueBiasCallback


class EnvManager(ExperimentManager):
    """Adds evaluation by the no-op regime on Atari."""

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        result = super()._preprocess_hyperparams(hyperparams)
        self.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs  # the zoo forgets those from YAML
        if self._is_atari:
            self.eval_env_kwargs = {"max_num_frames_per_episode": MAX_FRAMES, **self.eval_env_kwargs}
            self.deterministic_eval = True  # the evaluation environment adds the regime's ε
        return result

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        manager, configured = copy.copy(self), self.env_wrapper  # trials on several threads share this manager
        if eval_env and self._is_atari:
            manager.env_wrapper = lambda env: RandomActions(env if configured is None else configured(env))
        return super(EnvManager, manager).create_envs(n_envs, eval_env, no_log)


def supply_value_bias(manager: ExperimentManager, callbacks: list[BaseCallback], folder: Path | None) -> None:
    """Give each ``ValueBiasCallback`` what YAML cannot: an environment, and a file in the run's folder."""
    for callback in callbacks:
        if isinstance(callback, ValueBiasCallback) and callback.eval_env is None:
            callback.eval_env = manager.create_envs(manager.n_eval_envs, eval_env=True)
            if callback.log_path is None and folder is not None:
                callback.log_path = folder / "value_bias.csv"
