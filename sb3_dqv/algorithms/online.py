"""SB3's loop of playing, storing and updating."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import settings
from sb3_dqv.algorithms import buffers
from sb3_dqv.algorithms.acting import Acts, Observation
from sb3_dqv.algorithms.clock import EXPLORATION
from sb3_dqv.algorithms.collector import Collector, Rollout, check_finite
from sb3_dqv.algorithms.updates import Updates
from sb3_dqv.envs import normalization
from sb3_dqv.envs.stepping import copy_of
from sb3_dqv.replay import FrameReplayBuffer


class LearnsOnline(Acts, Updates):
    """The part of ``ValueAlgorithm`` that needs an environment."""

    def learn(
        self,
        total_timesteps: int | float,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """
        Play and learn.

        :param total_timesteps: Steps to take, over all environments
        :param callback: SB3's callbacks, called at each step
        :param log_interval: Episodes between two logs
        :param tb_log_name: The run's name in TensorBoard. Default: the algorithm's.
        :param reset_num_timesteps: True starts the step count and the schedules afresh. False goes on from where the run
            stopped, in this process or in another. Default: True, unless ``schedule_steps`` is set.
        :param progress_bar: Show a progress bar
        """
        reset_num_timesteps = self._starts_afresh(reset_num_timesteps)
        total_timesteps, callback = self._setup_learn(
            total_timesteps,  # type: ignore[arg-type]
            callback,
            reset_num_timesteps,
            tb_log_name or self.algorithm,
            progress_bar,
        )
        with self._training():
            callback.on_training_start(locals(), globals())
            self._collect_and_train(callback, log_interval)
        callback.on_training_end()
        return self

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
        n_steps = settings.count("total_timesteps", total_timesteps, low=0)
        normalization.check_order(self.env)
        buffer = self._prepare_training()
        buffers.check_room(buffer, n_steps)
        self.clock = self.planned_clock(n_steps, reset_num_timesteps)
        step = 0 if reset_num_timesteps else self.num_timesteps
        if buffer.size() == 0 < step or step == 0 < self._n_updates:
            # However short the call, half of it is left for learning.
            self.clock.refill_until = step + min(self._less_logged(max(self.learning_starts, self.batch_size)), n_steps // 2)
        resets = reset_num_timesteps or self._last_obs is None
        if resets:
            buffers.cut_returns(buffer)
        # Statistics that go on have already seen the start of the episode that was under way.
        with normalization.frozen(self._vec_normalize_env if step else None):
            result = super()._setup_learn(n_steps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._last_obs = copy_of(self._last_obs)
        check_finite("observation", self._last_obs if self._vec_normalize_env is None else self._last_original_obs, step)
        self._collector = Collector(self.env, step, None if resets or self._collector is None else self._collector.masks)
        self._check_buffer_fits(buffer)
        self._seed_is_new = False
        self._update_current_progress_remaining(step, max(self._total_timesteps, 1))
        self.exploration_rate = self.exploration_schedule(self._progress(EXPLORATION))
        self.logger.record("train/precision", self.chosen_precision, exclude="tensorboard")
        return result

    def _check_buffer_fits(self, buffer: ReplayBuffer) -> None:
        assert self._collector is not None
        has_masks = self._collector.masks is not None
        if not isinstance(buffer, FrameReplayBuffer):
            if has_masks:
                raise ValueError(f"Action masks need the default replay buffer: {type(buffer).__name__} cannot store them.")
            if self._collector.spends_a_step_on_resets:
                raise ValueError(
                    f"{type(buffer).__name__} would store this VectorEnv's resets. Make it with the autoreset mode SAME_STEP."
                )
        self.uses_masks = has_masks

    def _less_logged(self, n_steps: int) -> int:
        """Logged transitions count toward a warm-up."""
        return max(n_steps - getattr(self.replay_buffer, "n_logged", 0), 0)

    def _collect_and_train(self, callback: BaseCallback, log_interval: int | None) -> None:
        while self.num_timesteps < self._total_timesteps or self._rollout.is_complete(self.train_freq):
            learning_starts = self._less_logged(self.learning_starts)
            rollout = self.collect_rollouts(
                self.env,  # type: ignore[arg-type]
                train_freq=self.train_freq,
                action_noise=None,
                callback=callback,
                learning_starts=learning_starts,
                replay_buffer=self.replay_buffer,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            # For an agent that has learnt, a refill takes the place of the warm-up.
            refill_until = self.clock.refill_until
            first_update = refill_until if refill_until and self._n_updates else max(learning_starts, refill_until)
            n_updates = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
            # The budget may have ended the rollout early. Its update then belongs to the next call.
            if self._rollout.steps == 0 and self.num_timesteps > first_update and n_updates:
                self.train(gradient_steps=n_updates, batch_size=self.batch_size)
        self._log_losses()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """
        Collect until an update is due, the budget is spent or a callback says stop. Unlike SB3's loop, this one
        stores the transition of the step that stops it. Callbacks find the same local names.
        """
        if self._collector is None or self._collector.env is not env:
            self._collector = Collector(env, self.num_timesteps)
        collector, rollout = self._collector, self._rollout
        ends_with_budget = self._in_learn and train_freq.unit is TrainFrequencyUnit.STEP
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        callback.on_rollout_start()
        while continue_training and not rollout.is_complete(train_freq):
            if ends_with_budget and self.num_timesteps >= self._total_timesteps:
                break
            self._is_collecting = True  # predict() then takes the collector's masks, and the training's random stream
            try:
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            finally:
                self._is_collecting = False
            try:
                new_obs, rewards, dones, infos = collector.step(actions, self.num_timesteps + env.num_envs)
            except BaseException:
                self._last_obs = None  # the environment has moved on without us, so the next learn() resets it
                raise
            if collector.masks is not None and not self.uses_masks:
                self._check_buffer_fits(replay_buffer)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            try:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())
            finally:
                self._update_info_buffer(infos, dones)
                rollout.steps += 1
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._on_step()
            for _ in range(np.count_nonzero(dones)):
                num_collected_episodes += 1
                rollout.episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
            while collector.deferred:
                collector.deferred.pop(0)()
        if continue_training:
            callback.on_rollout_end()
            if rollout.is_complete(train_freq):
                self._rollout = Rollout()
        return RolloutReturn(rollout.steps * env.num_envs, num_collected_episodes, continue_training)

    def after_step(self, action: Callable[[], None]) -> None:
        """
        From a callback's ``_on_step``, run ``action`` as soon as that step's transition is in the buffer.
        A model and a buffer that are saved then resume exactly.
        """
        assert self._collector is not None, "after_step is for callbacks"
        self._collector.deferred.append(action)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._vec_normalize_env is None and type(replay_buffer) is FrameReplayBuffer and not np.count_nonzero(dones):
            # The common step needs none of SB3's copies.
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
            replay_buffer.add(self._last_original_obs, new_obs, buffer_action, reward, dones, infos)
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.policy.update_target(self.tau)
        self.exploration_rate = self.exploration_schedule(self._progress(EXPLORATION))
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
