"""``-optimize`` and ``--trial-id`` for our algorithms."""

import contextlib
import copy
import json
import signal
import statistics
import tempfile
import threading
from pathlib import Path
from typing import Any

import optuna
from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_callback_list

from sb3_dqv.documents import for_json
from sb3_dqv.errors import DivergenceError
from sb3_dqv.replay.stores import has_images
from sb3_dqv.terminal import stop_signals
from sb3_dqv.zoo.environments import EnvManager, supply_value_bias
from sb3_dqv.zoo.trials import entry_of, open_storage

SEEDS_PER_TRIAL = "seeds_per_trial"  # a key of an entry, since the zoo's command takes no option of ours


class TuningManager(EnvManager):
    """Runs seeded trials that record their whole entry, so that any of them can be trained again."""

    entry: dict[str, Any]  # the hyperparameters as config.yml will have them
    seeds_per_trial = 1

    def trial_entry(self, configured: dict[str, Any]) -> dict[str, Any]:
        """The entry of the trial that ``--trial-id`` names."""
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs --storage and --study-name.")
        trials = optuna.load_study(study_name=self.study_name, storage=open_storage(self.storage)).trials
        if self.trial_id is None or self.trial_id not in range(len(trials)):
            raise ValueError(f"--trial-id must be in [0, {len(trials) - 1}] for this study, not {self.trial_id}.")
        trial = trials[self.trial_id]
        print(f"Using the settings of trial {trial.number}, which ran with --seed {trial.user_attrs.get('seed')}")
        return entry_of(trial) or {**configured, **trial.params}

    def setup_experiment(self) -> Any:
        """The zoo would give a search an empty run folder, which ``enjoy`` and ``benchmark`` take for the latest run."""
        if not self.optimize_hyperparameters:
            return super().setup_experiment()
        with tempfile.TemporaryDirectory() as scratch:
            self.save_path = self.params_path = scratch
            return super().setup_experiment()

    def hyperparameters_optimization(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                signal.signal(number, signal.default_int_handler)
        super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        manager = copy.copy(self)  # trials on several threads share this manager
        manager.seed = (self.seed + trial.number * self.seeds_per_trial) % 2**32
        # Two workers that were given one seed would otherwise propose the same trials.
        trial.study.sampler = manager._create_sampler(self.sampler)
        with contextlib.closing(self.create_envs(1, no_log=True)) as probe:
            images = has_images(probe.observation_space)
        fixed = set(self.custom_hyperparams or ())
        if "replay_buffer_kwargs" in fixed:  # these may hold n_steps and gamma
            fixed.update(self._hyperparams["replay_buffer_kwargs"] or ())
        context = {"images": images, "entry": self.entry, "fixed": fixed}
        sampled = HYPERPARAMS_SAMPLER[self.algo](trial, self.n_actions, self.n_envs, context)
        trial.set_user_attr("seed", manager.seed)
        trial.set_user_attr("env", self.env_name.gym_id)
        with contextlib.suppress(TypeError):  # an entry from a Python file may hold objects that no storage takes
            trial.set_user_attr("entry", json.loads(json.dumps(for_json({**self.entry, **sampled}))))
        if "gamma" in sampled:
            manager.normalize_kwargs = {**self.normalize_kwargs, "gamma": sampled["gamma"]}
        scores = []
        for index in range(self.seeds_per_trial):
            scores.append(manager._run_trial(trial, index, {**self._hyperparams, **sampled}))
            trial.set_user_attr("scores", list(scores))
            manager.seed = (manager.seed + 1) % 2**32
        return statistics.fmean(scores)

    def _run_trial(self, trial: optuna.Trial, index: int, hyperparams: dict[str, Any]) -> float:
        """Train and score the trial's ``index``-th seed."""
        name = f"trial_{trial.number}" + (f"/seed_{self.seed}" if self.seeds_per_trial > 1 else "")
        folder = self.optimization_log_path and str(Path(self.optimization_log_path, name))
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
            # The pruner compares trials report by report, so a later seed's come after those of the earlier ones.
            evaluation.eval_idx = index * (self.n_timesteps // self.n_envs // evaluation.eval_freq + 1)
            callbacks = get_callback_list({"callback": self.specified_callbacks})
            supply_value_bias(self, callbacks, Path(folder) if folder else None)
            try:
                model.learn(self.n_timesteps, callback=[*callbacks, evaluation])
            except DivergenceError as error:
                raise optuna.TrialPruned(str(error)) from error
        if evaluation.is_pruned:
            raise optuna.TrialPruned
        return float(evaluation.last_mean_reward)
