"""The zoo's ``ExperimentManager`` for our algorithms: reading entries, training, stopping and resuming."""

import argparse
import contextlib
import copy
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from typing import Any

import numpy as np
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import presets, settings, terminal
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.envs import normalization
from sb3_dqv.errors import DivergenceError
from sb3_dqv.evaluation.value_bias import ValueBiasCallback
from sb3_dqv.zoo import entries, runs, state
from sb3_dqv.zoo.resuming import EarlierRun
from sb3_dqv.zoo.stopping import KeepState, StopOnSignal
from sb3_dqv.zoo.tuning import SEEDS_PER_TRIAL, TuningManager


class _SaveFirstNormalization(SaveVecNormalizeCallback):
    """``enjoy`` needs this file to exist, but the best model must not overwrite the statistics of the saved state."""

    def _on_step(self) -> bool:
        return Path(self.save_path, "vecnormalize.pkl").exists() or super()._on_step()


class DQVManager(TuningManager):
    """What ``ExperimentManager(...)`` gives for our algorithms and for those that users register."""

    may_be_finished = False  # resume even a run that has no steps left

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not kwargs.get("config"):
            self.config = str(entries.config_file(self.algo))
        self.stop_signals = terminal.stop_signals()
        self.stopper = StopOnSignal([])
        self._save_every = self.save_freq  # the zoo goes on to divide its own by n_envs
        self._saved_at: tuple[str, int, int] | None = None

    def _configured_entry(self) -> dict[str, Any]:
        """The entry of the hyperparameter file alone."""
        print(f"Loading hyperparameters from: {self.config}")
        return entries.find_entry(entries.read_config(self.config), self.env_name.gym_id, self.config)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        known = entries.known_keys(self.algo) | {SEEDS_PER_TRIAL: 1}
        if self.continue_training:
            self._earlier = EarlierRun(Path(self.trained_agent), ALGORITHMS[self.algo], self.env_name.gym_id)
            base = self._earlier.entry(self._configured_entry)
            self._v_rate_is_ours = self._earlier.header["v_rate_is_ours"]
            before = self._earlier.arguments.get("eval_env_kwargs") if self._earlier.same_env else None
            self._eval_env_kwargs_args = {**(before or {}), **(self._eval_env_kwargs_args or {})} or None
        else:
            base = self._configured_entry()
            base = base if self.trial_id is None else self.trial_entry(base)
            self._v_rate_is_ours = self.trial_id is not None or presets.are_ours(self.config)
        overrides = entries.clean_entry(self.custom_hyperparams or {}, known)
        if self.env_kwargs or "env_kwargs" in overrides:
            kept = base.get("env_kwargs") if self.continue_training else None
            overrides["env_kwargs"] = {**(kept or {}), **(overrides.get("env_kwargs") or {}), **self.env_kwargs}
        self._v_rate_is_ours = self._v_rate_is_ours and "v_learning_rate" not in overrides
        displaced = settings.displaced_by(overrides, self._v_rate_is_ours)
        entry = entries.clean_entry({**{name: base[name] for name in base.keys() - displaced}, **overrides}, known)
        self.seeds_per_trial = settings.count(SEEDS_PER_TRIAL, entry.pop(SEEDS_PER_TRIAL, 1))
        self._given = set(overrides)
        self._changed = {name for name, value in overrides.items() if base.get(name, known[name]) != value}
        if self.continue_training:
            entry["n_timesteps"] = self._resumed_budget(entry["n_timesteps"] if "n_timesteps" in self._changed else None)
        elif self.n_timesteps > 0:
            entry["n_timesteps"] = self.n_timesteps
        for name in {"policy", "n_timesteps"} - entry.keys():
            raise ValueError(f"The entry for {self.env_name.gym_id} in {self.config} has no {name}.")
        self.entry = OrderedDict(sorted(entry.items()))
        pprint(self.entry)
        # The zoo changes what it is given, and must not change what is saved.
        return {name: dict(value) if isinstance(value, dict) else value for name, value in entry.items()}, self.entry

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        budget = self.n_timesteps
        result = super()._preprocess_hyperparams(hyperparams)
        if self.continue_training:  # the zoo takes a budget of 0 for none
            self.n_timesteps = budget
        return result

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        return hyperparams  # our algorithms read "lin_1e-3" themselves

    def _resumed_budget(self, new_total: int | None) -> int:
        """Set the steps that are to be trained now, and return the run's total."""
        done = self._earlier.header["num_timesteps"]
        if self.n_timesteps <= 0:
            self.n_timesteps = (new_total or self._earlier.header["_total_timesteps"]) - done
        if self.n_timesteps <= 0 and not self.may_be_finished:
            print(f"{self.trained_agent} has finished its {done} steps. To train it further, say how many more with -n.")
            sys.exit(0)
        return done + self.n_timesteps

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        fresh = copy.copy(self)  # statistics come from the model's file, which is sure to be of its moment
        fresh.trained_agent = str(Path(self.save_path, "none", "model.zip"))
        return super(DQVManager, fresh)._maybe_normalize(env, eval_env)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        names = self._given - {"policy"} - ({"policy_kwargs", "replay_buffer_class"} - self._changed)
        overrides = {name: value for name, value in hyperparams.items() if name in names}
        overrides.update(device=self.device, tensorboard_log=self.tensorboard_log, verbose=self.verbose)
        model = self._earlier.load(env, self._changed, self.truncate_last_trajectory, **overrides)
        print(f"Resuming from step {model.num_timesteps}, for {self.n_timesteps} more")
        return model

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        # enjoy takes the environment's arguments from args.yml, and a resumed run those of its evaluation.
        used = {"env_kwargs": self.entry.get("env_kwargs"), "eval_env_kwargs": self._eval_env_kwargs_args}
        writer = copy.copy(self)
        writer.args = argparse.Namespace(**runs.loadable("", {**vars(self.args), **used}))
        entry = OrderedDict((name, runs.loadable(name, value)) for name, value in saved_hyperparams.items())
        super(DQVManager, writer)._save_config(entry)

    def setup_experiment(self) -> Any:
        """A run that cannot start leaves no folder, which ``enjoy`` would take for the latest run."""
        is_new = not Path(self.save_path).exists()
        try:
            result: Any = super().setup_experiment()
            if result is not None:
                result[0].v_rate_is_ours = self._v_rate_is_ours
            if result is not None and self.continue_training:
                result[0].planned_clock(self.n_timesteps, reset_num_timesteps=False)
        except Exception:
            if is_new:
                shutil.rmtree(self.save_path, ignore_errors=True)
            raise
        return result

    def create_callbacks(self) -> None:
        own = list(self.callbacks)
        super().create_callbacks()
        keep_state = KeepState(Path(self.save_path), self.env_name, self._save_every)
        rest: list[BaseCallback] = []
        for callback in self.callbacks:
            if isinstance(callback, EvalCallback) and callback not in own:
                callback.callback_on_new_best = _SaveFirstNormalization(1, self.params_path)
                callback.n_calls = self._earlier.header["_n_calls"] if self.continue_training else 0
            if isinstance(callback, EvalCallback | ValueBiasCallback):
                self.stopper.callbacks.append(callback)
            elif callback in own or not isinstance(callback, CheckpointCallback):
                rest.append(callback)
        self.callbacks = [*rest, keep_state, self.stopper]

    def learn(self, model: Any) -> None:
        """Train, and save before the signal handlers are lifted, so that a second signal cannot cut the saving short."""
        log_interval = 4 if self.log_interval == -1 else self.log_interval if self.log_interval > 0 else None
        start = model.num_timesteps
        with terminal.forgiving_output(), self.stopper.listening(self.stop_signals):
            try:
                model.learn(self.n_timesteps, self.callbacks, log_interval, reset_num_timesteps=not self.continue_training)
            except DivergenceError:
                raise  # the last good state stays
            except (Exception, KeyboardInterrupt) as error:
                if model.num_timesteps > start and _has_sound_statistics(model):
                    self.save_trained_model(model)
                # A signal to the process group also ends the workers of a SubprocVecEnv.
                if self.stopper.signal is None and not isinstance(error, KeyboardInterrupt):
                    raise
            else:
                self.save_trained_model(model)
            finally:
                with contextlib.suppress(EOFError, ConnectionError):
                    model.env.close()
            if model.remaining_timesteps:
                print(f"Stopped at step {model.num_timesteps}. Resume with -i {self.save_path}/{self.env_name}.zip")

    def save_trained_model(self, model: Any) -> None:
        if self._saved_at == model.moment:
            return
        print(f"Saving to {self.save_path}")
        try:
            state.save_state(model, Path(self.save_path), self.env_name)
        except OSError:  # the disk may still have room for the weights
            model.save(Path(self.save_path, f"rl_model_{model.num_timesteps}_steps.zip"))
            raise
        self._saved_at = model.moment


def _has_sound_statistics(model: Any) -> bool:
    """A non-finite reward or observation reaches VecNormalize before it reaches us."""
    if (normalizer := model.get_vec_normalize_env()) is None:
        return True
    of_observations = normalization.applied_to_observations(normalization.state_of(normalizer)).values()
    return all(np.isfinite(rms.var).all() for rms in (normalizer.ret_rms, *of_observations))
