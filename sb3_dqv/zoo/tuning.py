"""``-optimize`` and ``--trial-id`` for our algorithms."""

import contextlib
import copy
import json
import signal
import threading
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend
from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_callback_list

from sb3_dqv.documents import for_json, from_json
from sb3_dqv.errors import DivergenceError
from sb3_dqv.replay.stores import has_images
from sb3_dqv.terminal import stop_signals
from sb3_dqv.zoo.environments import EnvManager, supply_value_bias


class TuningManager(EnvManager):
    """Runs seeded trials that record their whole entry, so that any of them can be trained again."""

    entry: dict[str, Any]  # the hyperparameters as config.yml will have them

    def trial_entry(self, configured: dict[str, Any]) -> dict[str, Any]:
        """The entry of the trial that ``--trial-id`` names."""
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs --storage and --study-name.")
        storage: Any = self.storage
        if storage.endswith(".log"):
            if not Path(storage).is_file():
                raise FileNotFoundError(f"There is no Optuna journal {storage}.")
            storage = optuna.storages.JournalStorage(JournalFileBackend(storage))
        trials = optuna.load_study(study_name=self.study_name, storage=storage).trials
        if self.trial_id is None or self.trial_id not in range(len(trials)):
            raise ValueError(f"--trial-id must be in [0, {len(trials) - 1}] for this study, not {self.trial_id}.")
        trial = trials[self.trial_id]
        print(f"Using the settings of trial {trial.number}, which ran with --seed {trial.user_attrs.get('seed')}")
        return from_json(json.dumps(trial.user_attrs.get("entry"))) or {**configured, **trial.params}

    def hyperparameters_optimization(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                signal.signal(number, signal.default_int_handler)
        super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        manager = copy.copy(self)  # trials on several threads share this manager
        manager.seed = (self.seed + trial.number) % 2**32
        # Two workers that were given one seed would otherwise propose the same trials.
        trial.study.sampler = manager._create_sampler(self.sampler)
        with contextlib.closing(self.create_envs(1, no_log=True)) as probe:
            images = has_images(probe.observation_space)
        context = {"images": images, "entry": self.entry, "fixed": self.custom_hyperparams or ()}
        sampled = HYPERPARAMS_SAMPLER[self.algo](trial, self.n_actions, self.n_envs, context)
        trial.set_user_attr("seed", manager.seed)
        with contextlib.suppress(TypeError):  # an entry from a Python file may hold objects that no storage takes
            trial.set_user_attr("entry", json.loads(json.dumps(for_json({**self.entry, **sampled}))))
        if "gamma" in sampled:
            manager.normalize_kwargs = {**self.normalize_kwargs, "gamma": sampled["gamma"]}
        return manager._run_trial(trial, {**self._hyperparams, **sampled})

    def _run_trial(self, trial: optuna.Trial, hyperparams: dict[str, Any]) -> float:
        folder = self.optimization_log_path and str(Path(self.optimization_log_path, f"trial_{trial.number}"))
        with (
            contextlib.closing(self.create_envs(self.n_envs, no_log=True)) as env,
            contextlib.closing(self.create_envs(self.n_eval_envs, eval_env=True)) as eval_env,
        ):
            verbose = self.verbose if self.verbose > 1 else 0
            model = ALGOS[self.algo](env=env, seed=self.seed, verbose=verbose, device=self.device, **hyperparams)
            evaluation = TrialEvalCallback(
                eval_env,
                trial,
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(self.n_timesteps // self.n_evaluations // self.n_envs, 1),
                deterministic=self.deterministic_eval,
                best_model_save_path=folder,
                log_path=folder,
            )
            callbacks = get_callback_list({"callback": self.specified_callbacks})
            supply_value_bias(self, callbacks, Path(folder) if folder else None)
            try:
                model.learn(self.n_timesteps, callback=[*callbacks, evaluation])
            except DivergenceError as error:
                raise optuna.TrialPruned(str(error)) from error
        if evaluation.is_pruned:
            raise optuna.TrialPruned
        return evaluation.last_mean_reward
