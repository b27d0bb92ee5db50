"""The zoo's ``ExperimentManager`` for our algorithms: reading entries, training, stopping and resuming."""

import contextlib
import copy
import io
import shutil
import signal
import sys
from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from typing import Any

import numpy as np
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import presets
from sb3_dqv.algorithms import ALGORITHMS, storage
from sb3_dqv.errors import DivergenceError
from sb3_dqv.value_bias import ValueBiasCallback
from sb3_dqv.zoo import entries, state
from sb3_dqv.zoo.runs import read_saved, saved_arguments
from sb3_dqv.zoo.stopping import KeepState, StopOnSignal
from sb3_dqv.zoo.tuning import TuningManager


class _SaveFirstNormalization(SaveVecNormalizeCallback):
    """The best model needs statistics to play with, but must not overwrite those of the saved state."""

    leaves_v_alone = True

    def _on_step(self) -> bool:
        return Path(self.save_path, "vecnormalize.pkl").exists() or super()._on_step()


class DQVManager(TuningManager):
    """What ``ExperimentManager(...)`` gives for ``dqv``, ``dqvmax`` and ``ddqn``."""

    stop_signals: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
    may_be_finished = False  # resume even a run that has no steps left

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not kwargs.get("config"):
            self.config = str(presets.FOLDER / f"{self.algo}.yml")
        self.stopper = StopOnSignal([])
        self._save_every = self.save_freq  # the zoo goes on to divide its own by n_envs
        self._changed: set[str] = set()
        self._saved_at: tuple[str, int, int] | None = None

    def _configured_entry(self) -> dict[str, Any]:
        """The entry of the hyperparameter file alone."""
        reader = copy.copy(self)
        reader.trial_id = reader.custom_hyperparams = None
        print(f"Loading hyperparameters from: {self.config}")
        with contextlib.redirect_stdout(io.StringIO()):
            return dict(super(DQVManager, reader).read_hyperparameters()[0])

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        known = entries.known_keys(self.algo)
        base = self._resumed_entry() if self.continue_training else self._configured_entry()
        if self.trial_id is not None and not self.continue_training:
            base = self.trial_entry(base)
        overrides = entries.clean_entry(self.custom_hyperparams or {}, known)
        entry = entries.clean_entry({**base, **overrides}, known)
        self._changed = {name for name, value in overrides.items() if name not in base or base[name] != value}
        if self.env_kwargs:
            entry["env_kwargs"] = self.env_kwargs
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

    def _resumed_entry(self) -> dict[str, Any]:
        """A resumed run keeps its own settings, not today's YAML."""
        model_file = Path(self.trained_agent)
        state.finish_move(model_file.parent)
        self._header = storage.read_model_header(model_file)
        storage.check_algorithm(model_file, self._header, ALGORITHMS[self.algo].algorithm)
        params = model_file.parent / self.env_name
        self.env_kwargs = self.env_kwargs or saved_arguments(params).get("env_kwargs") or {}
        if saved := read_saved(params / "config.yml"):
            print(f"Loading hyperparameters from: {params / 'config.yml'}. Only -params changes those of a resumed run.")
            return saved
        # A model from outside the zoo: the YAML says only how to build the environment.
        configured = {key: value for key, value in self._configured_entry().items() if key in (*entries.ZOO_KEYS, "policy")}
        return {**configured, "n_envs": self._header["n_envs"]}

    def _resumed_budget(self, new_total: int | None) -> int:
        """Set the steps that are to be trained now, and return the run's total."""
        done = self._header["num_timesteps"]
        if self.n_timesteps <= 0:
            self.n_timesteps = (new_total or self._header["_total_timesteps"]) - done
        if self.n_timesteps <= 0 and not self.may_be_finished:
            print(f"{self.trained_agent} has finished its {done} steps. To train it further, say how many more with -n.")
            sys.exit(0)
        return done + self.n_timesteps

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        fresh = copy.copy(self)  # statistics come from the model's file, which is sure to be of its moment
        fresh.trained_agent = str(Path(self.save_path, "none", "model.zip"))
        return super(DQVManager, fresh)._maybe_normalize(env, eval_env)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        overrides = {name: value for name, value in hyperparams.items() if name in self._changed - {"policy"}}
        model = ALGORITHMS[self.algo].load(
            self.trained_agent, env, self.device, tensorboard_log=self.tensorboard_log, verbose=self.verbose, **overrides
        )
        normalizer = model.get_vec_normalize_env()
        if (normalizer is None) != (model.saved_normalization is None):
            raise ValueError(f"{self.trained_agent} was trained with{'out' * bool(normalizer)} `normalize`; set it the same.")
        if normalizer is not None:
            vars(normalizer).update(model.saved_normalization or {})
        buffer_file = Path(self.trained_agent).with_name(state.BUFFER)
        if not buffer_file.exists():
            print(f"There is no {buffer_file}: the loaded policy will refill the replay buffer before any update.")
        elif self._changed & {"buffer_size", "n_envs", "replay_buffer_class"}:
            print("The replay buffer's settings have changed: the loaded policy will refill a new one before any update.")
        else:
            model.load_replay_buffer(buffer_file, self.truncate_last_trajectory)
            if getattr(model.replay_buffer, "moment", None) != model.moment:
                del model.replay_buffer
                print(f"{buffer_file} is from another moment than the model: the loaded policy will refill a new one.")
        print(f"Resuming from step {model.num_timesteps}, for {self.n_timesteps} more")
        return model

    def setup_experiment(self) -> Any:
        """A run that cannot start leaves no folder, which ``enjoy`` would take for the latest run."""
        is_new = not Path(self.save_path).exists()
        try:
            result: Any = super().setup_experiment()
            if result is not None and self.continue_training:
                result[0].check_extension(self.n_timesteps)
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
                callback.n_calls = self._header["_n_calls"] if self.continue_training and "_n_calls" in self._header else 0
            if isinstance(callback, EvalCallback | ValueBiasCallback):
                self.stopper.callbacks.append(callback)
            elif callback in own or not isinstance(callback, CheckpointCallback):
                rest.append(callback)
        self.callbacks = [*rest, keep_state, self.stopper]

    def learn(self, model: Any) -> None:
        """Train, and save before the signal handlers are lifted, so that a second signal cannot cut the saving short."""
        log_interval = 4 if self.log_interval == -1 else self.log_interval if self.log_interval > 0 else None
        start = model.num_timesteps
        with self.stopper.listening(self.stop_signals):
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
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return True
    of_observations = vars(normalizer).get("obs_rms", {})
    statistics = [normalizer.ret_rms, *(of_observations.values() if isinstance(of_observations, dict) else [of_observations])]
    return all(np.isfinite(rms.var).all() for rms in statistics)
