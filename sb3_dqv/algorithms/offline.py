"""Logged data: putting it into a model's buffer, and learning from that alone."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecNormalize
from tqdm.auto import tqdm

from sb3_dqv import settings
from sb3_dqv.algorithms import defaults
from sb3_dqv.algorithms.updates import Updates
from sb3_dqv.envs.normalization import applied_to_observations, normalized_like, state_of
from sb3_dqv.envs.placeholder import placeholder
from sb3_dqv.replay import FrameReplayBuffer, logs


def _update_statistics(normalizer: VecNormalize, log: logs.Log) -> None:
    """As if the log had been played. Else an agent would learn from raw inputs, and then be given normalised ones."""
    for key, rms in applied_to_observations(state_of(normalizer)).items():
        rows = log.observations[key]
        for piece in np.array_split(rows, -(-rows.size // 10**7)):
            rms.update(piece.astype(np.float64))
    steps = zip(log.rewards.tolist(), np.roll(log.continues(), 1).tolist(), strict=True)
    returns = itertools.accumulate(steps, lambda total, step: step[0] + step[1] * normalizer.gamma * total, initial=0.0)
    normalizer.ret_rms.update(np.fromiter(returns, float)[1:])


class LearnsFromLogs(Updates):
    """The part of ``ValueAlgorithm`` that needs no environment."""

    @classmethod
    def from_spaces(
        cls, observation_space: spaces.Space, action_space: spaces.Space, policy: Any = None, **kwargs: Any
    ) -> Self:
        """
        A model without an environment, to learn from logs.

        :param observation_space: What the log's observations belong to
        :param action_space: What its actions belong to, a ``Discrete``
        :param policy: Default: the one that fits the observations
        :param kwargs: The class's other arguments
        """
        env = placeholder(observation_space, action_space)
        model = cls(policy or defaults.policy_for(observation_space), env, **kwargs)
        model.env = None
        return model

    @classmethod
    def from_dataset(cls, dataset: Any, **kwargs: Any) -> Self:
        """:meth:`from_spaces` and :meth:`add_dataset`. By default the buffer is large enough."""
        dataset = logs.open_dataset(dataset)
        if dataset.total_steps > settings.arguments_of(cls).get("buffer_size", math.inf):
            kwargs.setdefault("buffer_size", dataset.total_steps)
        return cls.from_spaces(dataset.observation_space, dataset.action_space, **kwargs).add_dataset(dataset)

    def add_transitions(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminations: Any,
        truncations: Any,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> Self:
        """
        Put logged transitions into the replay buffer: all of them, or with an error none. Each argument has a row for each.

        An n-step return ends with its episode, and where a row's observation is not the next observation of the row before.

        :param observations: As the environment gives them, before any ``VecNormalize``. For a Dict, a dict of arrays.
        :param actions: Members of the action space
        :param rewards: In your own unit
        :param next_observations: The observations that the actions led to
        :param terminations: True where the episode reached its end
        :param truncations: True where it was cut short
        :param action_masks: True for each legal action, of shape (rows, n_actions)
        :param next_action_masks: The same for the next observations. Default: from the following rows of ``action_masks``.
        """
        log = logs.checked_log(self.observation_space, self.action_space, locals())
        self._store_logs(lambda: iter([log]))
        return self

    def add_dataset(self, dataset: Any) -> Self:
        """:meth:`add_transitions` for a Minari data set, or the id of a local one. Masks come from its infos."""
        dataset = logs.open_dataset(dataset)
        self._store_logs(lambda: logs.dataset_logs(dataset, self.observation_space, self.action_space))
        return self

    def learn_offline(
        self,
        n_updates: int | float,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """
        Learn from the replay buffer alone. The arguments are those of :meth:`learn`, and each update counts as a step: for
        callbacks, ``log_interval``, the target copy and the schedules.
        """
        resets = self._starts_afresh(reset_num_timesteps)
        n_updates = settings.count("n_updates", n_updates, low=0)
        with self._offline():
            self._setup_offline(n_updates, tb_log_name or self.algorithm, resets)
            total_timesteps, callback = self._total_timesteps, self._init_callback(callback)
            with self._training(), tqdm(total=n_updates, unit="update", disable=not progress_bar) as bar:
                callback.on_training_start(locals(), globals())
                while self.num_timesteps < total_timesteps:
                    self._step_offline(log_interval)
                    bar.update()
                    if not callback.on_step():
                        break
                self._log_losses()
            callback.on_training_end()
        return self

    def _store_logs(self, read: Callable[[], Iterator[logs.Log]]) -> None:
        """:param read: Gives the logs. If there are several, it is called again, so that they are never in memory together."""
        buffer, normalizer = self.replay_buffer, self.get_vec_normalize_env()
        if not isinstance(buffer, FrameReplayBuffer):
            raise ValueError(f"Logged data needs the default replay buffer, not {type(buffer).__name__}.")
        lengths = []
        for last in read():
            lengths.append(len(last.actions))
        buffer.check_room_for_logs(lengths)
        for log in (log for log in ([last] if len(lengths) == 1 else read()) if len(log.actions)):
            buffer.add_log(log)
            self.uses_masks |= log.next_masks is not None
            if normalizer is not None and normalizer.training:
                _update_statistics(normalizer, log)

    @contextlib.contextmanager
    def _offline(self) -> Iterator[None]:
        """Callbacks ask for the model's environment, and a loaded model's normalisation needs one to hang on."""
        own, state = self.env, self._normalization()
        if own is None:
            self.env = placeholder(self.observation_space, self.action_space)
            if state is not None:
                self.env = self._vec_normalize_env = normalized_like(self.env, state)
                self._vec_normalize_env.training = False  # the weights were trained for these statistics
        self._is_offline = True
        try:
            yield
        finally:
            self.env, self._is_offline = own, False

    def _setup_offline(self, n_updates: int, tb_log_name: str, reset_num_timesteps: bool) -> None:
        if self._prepare_training().size() == 0:
            raise ValueError("The replay buffer is empty. Fill it with add_transitions, add_dataset or load_replay_buffer.")
        self.clock = dataclasses.replace(self.planned_clock(n_updates, reset_num_timesteps), refill_until=0)
        self.num_timesteps = self._num_timesteps_at_start = 0 if reset_num_timesteps else self.num_timesteps
        self._total_timesteps, self.start_time, self._seed_is_new = self.num_timesteps + n_updates, time.time_ns(), False
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)

    def _step_offline(self, log_interval: int | None) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self.train(gradient_steps=1, batch_size=self.batch_size)
        self.num_timesteps += 1
        interval = self.target_update_interval
        if interval == self.chosen_target_interval:
            interval //= defaults.OFFLINE_COPIES_PER_COPY
        if self.num_timesteps % interval == 0:
            self.policy.update_target(self.tau)
        if log_interval and self.num_timesteps % log_interval == 0:
            self._log_losses()
            seconds = (time.time_ns() - self.start_time) / 1e9
            self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / max(seconds, 1e-9)))
            self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
            self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
            self.logger.dump(self.num_timesteps)
