"""Saving a run, and going on from where it stopped."""

import contextlib
import copy
import inspect
import pickle
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_dqv import masks, settings
from sb3_dqv.algorithms import buffers, storage
from sb3_dqv.algorithms.acting import ActingAlgorithm
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.replay.buffer import BUFFER_FORMAT
from sb3_dqv.streams import global_streams, set_global_streams, untouched_global_streams

SelfResumable = TypeVar("SelfResumable", bound="ResumableAlgorithm")


@dataclass
class _Fading:
    schedule: Schedule
    final_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        return self.schedule(progress_remaining) * (self.final_fraction + (1 - self.final_fraction) * progress_remaining)


class ResumableAlgorithm(ActingAlgorithm):
    """The layer that keeps the clocks of a run, and its files."""

    algorithm: ClassVar[str]
    exploration_schedule: Schedule
    exploration_steps: int | None
    v_learning_rate: float | Schedule | None
    lr_final_fraction: float
    _n_calls = 0  # the target network's clock
    _run_id = ""
    _first_budget = 1  # ε decays over a share of the first learn() call, however the run is extended
    _progress_line = (0, 1.0, 1)  # progress_remaining falls from (this step, this value) to 0 at this step
    _refill_until = 0
    _saved_streams: dict[str, Any] | None = None  # from a file, until learn() takes them up
    _streams_at_stop: dict[str, Any] | None = None  # as learn() left them, whatever the program has drawn since
    saved_normalization: dict[str, Any] | None = None  # VecNormalize's statistics when the file was written

    @property
    def moment(self) -> tuple[str, int, int]:
        """Identifies this point of this run. A saved buffer carries it, so that it is never taken for another's."""
        return self._run_id, self._n_calls, self._n_updates

    @property
    def remaining_timesteps(self) -> int:
        """What is left of the budget of the last ``learn`` call."""
        return max(self._total_timesteps - self.num_timesteps, 0)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_training_rng"):
            root = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
            self._training_rng, self._predict_rng = root.spawn(2)
            self._saved_streams = None
            if isinstance(buffer := vars(self).get("replay_buffer"), FrameReplayBuffer):
                buffer.rng = self._training_rng.spawn(1)[0]

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = _Fading(FloatSchedule(self.learning_rate), self.lr_final_fraction)

    @property
    def v_lr_schedule(self) -> Schedule:
        if self.v_learning_rate is None:
            return self.lr_schedule
        return _Fading(FloatSchedule(self.v_learning_rate), self.lr_final_fraction)

    def _advance_schedules(self) -> None:
        start, value, end = self._progress_line
        self._current_progress_remaining = value * max(end - self.num_timesteps, 0) / max(end - start, 1)
        horizon = self._first_budget if self.exploration_steps is None else self.exploration_steps
        self.exploration_rate = self.exploration_schedule(max(1 - self.num_timesteps / horizon, 0) if horizon else 0)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("The model has no environment to learn in. Pass env to load(), or call set_env().")
        total_timesteps = settings.count("total_timesteps", total_timesteps, low=0)
        buffer = self.replay_buffer
        assert buffer is not None
        buffers.configure_buffer(self, buffer)  # type: ignore[arg-type]
        has_masks = self.env.has_attr(masks.METHOD)
        if has_masks and not isinstance(buffer, FrameReplayBuffer):
            raise ValueError(f"Action masks need the default replay buffer: {type(buffer).__name__} cannot store them.")
        resuming = not reset_num_timesteps and self.num_timesteps > 0
        if resuming:
            self._extend_run(total_timesteps)
        else:
            self._run_id, self._refill_until = uuid.uuid4().hex, 0
            self._first_budget, self._progress_line = total_timesteps, (0, 1.0, total_timesteps)

        resets = reset_num_timesteps or self._last_obs is None
        if resets:
            buffers.cut_returns(buffer)
        with contextlib.ExitStack() as stack:
            if resuming and (normalizer := self._vec_normalize_env) is not None:
                # The statistics have already seen the start of the episode that was under way.
                stack.callback(setattr, normalizer, "training", normalizer.training)
                normalizer.training = False
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resuming and self._saved_streams is not None:
            set_global_streams(self._saved_streams)
        self._saved_streams, self._streams_at_stop, self._deferred = None, None, ()
        first_obs = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        self._check_finite("observation", first_obs, self.num_timesteps)
        self._masks = self._read_masks() if has_masks else None
        self._advance_schedules()
        return result

    def check_extension(self, n_steps: int) -> None:
        """Refuse to go on past the end of a learning rate schedule that has reached zero."""
        extends = self.num_timesteps + n_steps > self._progress_line[2]
        for name, schedule in (("learning_rate", self.lr_schedule), ("v_learning_rate", self.v_lr_schedule)):
            if extends and schedule(self._current_progress_remaining) <= 0 < schedule(1.0):
                raise ValueError(
                    f"The learning rate schedule ({name}) has reached zero, so more steps would learn nothing. "
                    f"Give a new one: load(..., {name}=1e-4), or -params {name}:1e-4 in the zoo."
                )

    def _extend_run(self, n_steps: int) -> None:
        self.check_extension(n_steps)
        if (end := self.num_timesteps + n_steps) > self._progress_line[2]:
            self._progress_line = (self.num_timesteps, self._current_progress_remaining, end)
        assert self.replay_buffer is not None
        if self.replay_buffer.size() == 0:
            self._refill_until = self.num_timesteps + max(self.learning_starts, self.batch_size)

    def _excluded_save_params(self) -> list[str]:
        transient = ["q_net", "v_net", "q_net_target", "v_net_target", "_updater", "_masks", "_deferred", "_streams_at_stop"]
        return [*super()._excluded_save_params(), *transient, "lr_schedule", "exploration_schedule"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *(["policy.v_optimizer"] if self.policy.with_v else [])], []

    def save(self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """
        Save the model atomically: whatever goes wrong, an earlier file at ``path`` stays as it was.

        :param path: The file, with or without ``.zip``
        :param exclude: Further attributes to leave out
        :param include: Attributes to save that are left out by default
        """
        self._settle()
        self.policy.check_finite()
        extras = {"format_version": storage.MODEL_FORMAT, "algorithm": self.algorithm}
        extras["_saved_streams"] = self._saved_streams or self._streams_at_stop or global_streams()
        if (normalizer := self._vec_normalize_env) is not None:
            extras["saved_normalization"] = {k: v for k, v in vars(normalizer).items() if k in ("obs_rms", "ret_rms")}
        snapshot = copy.copy(self)
        vars(snapshot).update(extras)
        with atomic_write(path, ".zip") as file:
            super(ResumableAlgorithm, snapshot).save(file, exclude, include)

    @classmethod
    def load(
        cls: type[SelfResumable],
        path: PathOrStream,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfResumable:
        """
        Load a model. The arguments are SB3's. ``kwargs`` override saved hyperparameters, and are checked like new ones.

        The model keeps its random streams, unless ``seed`` is given, and the global generators are left alone.
        """
        header = storage.read_model_header(path)
        storage.check_algorithm(path, header, cls.algorithm)
        known = {*header, *inspect.signature(cls.__init__).parameters, "replay_buffer", "stats_window_size"}
        for name in kwargs.keys() - known:
            raise settings.unknown("hyperparameter", name, known)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        with untouched_global_streams(), storage.open_stored(path, ".zip") as file:
            model = super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)  # type: ignore[arg-type]
        if kwargs.get("seed") is not None:
            model.set_random_seed(model.seed)
        elif model.env is not None and model.seed is not None:
            # The run's own seed would replay its first episodes.
            model.env.seed(int(np.random.SeedSequence([model.seed, model.num_timesteps]).generate_state(1)[0] >> 1))
        if model._current_progress_remaining == 0 and kwargs.keys() & {"learning_rate", "v_learning_rate"}:
            model._current_progress_remaining = 1.0  # a new schedule for a finished run starts at its beginning
        return model

    def save_replay_buffer(self, path: PathOrStream) -> None:
        """Save the replay buffer atomically, as a pickle."""
        vars(self.replay_buffer).update(format_version=BUFFER_FORMAT, moment=self.moment)
        with atomic_write(path, ".pkl") as file:
            pickle.dump(self.replay_buffer, file, protocol=5)

    def load_replay_buffer(self, path: PathOrStream, truncate_last_traj: bool = True) -> None:
        """
        Replace the replay buffer with a saved one, which keeps its own capacity.

        :param path: The file, with or without ``.pkl``
        :param truncate_last_traj: For HER, treat the unfinished last episode as finished
        """
        buffer = storage.read_buffer(path)
        buffers.check_fit(buffer, self.observation_space, self.action_space, self.n_envs)
        buffers.configure_buffer(self, buffer)  # type: ignore[arg-type]
        if isinstance(buffer, HerReplayBuffer):
            if self.env is None:
                raise ValueError("HerReplayBuffer needs the environment: pass env to load().")
            buffer.set_env(self.env)
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        self.replay_buffer = buffer
