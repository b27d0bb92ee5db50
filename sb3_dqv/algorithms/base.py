"""The one class that runs every algorithm. It speaks SB3's protocol, and owns a clock, a collector and a learner."""

import contextlib
import copy
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import (
    FloatSchedule,
    LinearSchedule,
    check_for_correct_spaces,
    get_device,
    update_learning_rate,
)
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import export, settings
from sb3_dqv.algorithms import buffers, defaults, exploration, storage
from sb3_dqv.algorithms.clock import BETA, EXPLORATION, Q_RATE, SCHEDULE_OF, V_RATE, Clock, Fading, Plan
from sb3_dqv.algorithms.collector import Collector, Rollout, check_finite
from sb3_dqv.algorithms.offline import LearnsFromLogs
from sb3_dqv.envs import interface, normalization, wrapping
from sb3_dqv.envs.actions import check_action_space
from sb3_dqv.envs.stepping import copy_of
from sb3_dqv.errors import DivergenceError
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.learning import Batch, Learner, Networks
from sb3_dqv.learning.batch import as_column
from sb3_dqv.learning.losses import LOSSES, conservative
from sb3_dqv.networks.centering import fit_centering
from sb3_dqv.policies import CnnPolicy, DQVPolicy, MlpPolicy, MultiInputPolicy
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.streams import borrowed_global_streams, global_streams, untouched_global_streams

Observation = np.ndarray | dict[str, np.ndarray]

UPDATES_PER_READING = 100  # reading a loss makes a GPU wait, so losses are logged and checked this seldom
DQN_POLICIES = {dqn.MlpPolicy: "MlpPolicy", dqn.CnnPolicy: "CnnPolicy", dqn.MultiInputPolicy: "MultiInputPolicy"}


def _of_the_policy(name: str) -> Any:
    """A network as an attribute of the model, as on SB3's DQN."""
    return property(lambda self: getattr(self.policy, name), lambda self, network: setattr(self.policy, name, network))


class ValueAlgorithm(LearnsFromLogs):
    """
    The base of all algorithms here.

    An algorithm is its :meth:`targets`, the networks that ``target_of`` gives a target copy, and if it wants them its own
    :meth:`q_loss` and :meth:`v_loss`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    algorithm: ClassVar[str]  # the class's name, unless it sets another. Its files and its TensorBoard logs carry it.
    label: ClassVar[str]  # the same for reports
    has_v: ClassVar[bool] = False
    target_of: ClassVar[tuple[str, ...]] = ()
    default_initial_eps: ClassVar[float] = 0.5
    policy: DQVPolicy
    action_space: spaces.Discrete
    train_freq: TrainFreq  # type: ignore[assignment]
    q_net, v_net, q_net_target, v_net_target = map(_of_the_policy, ("q_net", "v_net", "q_net_target", "v_net_target"))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.algorithm = vars(cls).get("algorithm", cls.__name__)
        cls.label = vars(cls).get("label", cls.algorithm)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int | None = None,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int | None = None,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_steps: int | None = None,
        loss: str = "mse",
        v_learning_rate: float | Schedule | None = None,
        lr_final_fraction: float | None = None,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        schedule_steps: int | None = None,
        scale_rewards: bool | None = None,
        precision: str = "float32",
        conservatism: float = 1.0,
        advantage_learning: float = 0.0,
    ) -> None:
        """
        The arguments before ``exploration_steps`` are those of SB3's ``DQN``, in the same order and unit.

        :param policy: ``MlpPolicy``, ``CnnPolicy``, ``MultiInputPolicy`` or a subclass of ``DQVPolicy``
        :param env: The environment, a vector of them (SB3's or Gymnasium's), or an id. Atari ids get the paper's wrappers.
        :param learning_rate: Q's rate, or a function of the remaining progress. Default: 1e-3; for images 1e-4.
        :param buffer_size: Capacity of the replay buffer, in transitions
        :param learning_starts: Steps of random play before the first update
        :param batch_size: Transitions per update. Default: 64; for boards 128; for images 32.
        :param tau: How far the target copy moves at each of its updates; 1 copies
        :param gamma: Discount
        :param train_freq: Steps of each environment between updates, or ``(n, "episode")``
        :param gradient_steps: Updates each time; -1 for as many as transitions were collected
        :param replay_buffer_class: Default: :class:`FrameReplayBuffer`
        :param replay_buffer_kwargs: Its arguments
        :param optimize_memory_usage: Passed to the buffer. The default buffer has no need of it.
        :param n_steps: Length of the returns
        :param target_update_interval: Environment steps between updates of the target copy. Default: 250; for images 1,000;
            and a fifth of that in :meth:`learn_offline`.
        :param exploration_fraction: Share of the run over which ε falls
        :param exploration_initial_eps: First ε. Default: 0.5, as in the paper, and 1 for DDQN and DeepQ.
        :param exploration_final_eps: Last ε
        :param max_grad_norm: Each network's gradient is clipped to this norm; None for no clipping
        :param stats_window_size: Episodes that logged means cover
        :param tensorboard_log: Folder for TensorBoard
        :param policy_kwargs: Arguments of the policy, such as ``architecture``. ``CnnPolicy`` with its default extractor gets
            ``he_init`` and ``center_images`` unless they are set to False.
        :param verbose: 0 for silence, 1 for information, 2 for debugging
        :param seed: Seed of all random streams
        :param device: PyTorch device
        :param _init_setup_model: Build the networks now
        :param exploration_steps: Steps over which ε falls. Overrides ``exploration_fraction``.
        :param loss: ``mse`` or ``huber``
        :param v_learning_rate: V's rate or schedule. Default: Q's.
        :param lr_final_fraction: Both rates fall linearly to this share of their value by the end of the run. Default: 1, but
            0.05 in :meth:`learn_offline` for a rate that is a number.
        :param prioritized_replay: Sample in proportion to Q's TD error
        :param priority_alpha: Exponent of that error
        :param priority_beta: First exponent of the importance weights. It rises to 1 by the end of the run.
        :param schedule_steps: The whole run's length, for ε, the rates and β, if it is trained in several calls of ``learn``
        :param scale_rewards: Learn alike in any unit of reward. Default: True, except on Atari with clipped rewards.
        :param precision: ``float32``; ``bfloat16`` inside large hidden layers; or ``auto``, for that where the hardware has it
        :param conservatism: How strongly :meth:`learn_offline` holds Q to the actions of the log
        :param advantage_learning: From 0 to 1. Q's target falls by this share of the action's gap to the best one, which
            widens the gaps. Q then estimates the return of the best action only.
        """
        super().__init__(
            DQN_POLICIES.get(policy, policy),  # type: ignore[arg-type]
            None if env is None else self._wrap_env(env, verbose),
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,  # type: ignore[arg-type]
            tau,
            gamma,
            train_freq,
            gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
            support_multi_env=True,
        )
        del self.replay_buffer  # uncover the property
        self.target_update_interval: int = target_update_interval  # type: ignore[assignment]
        self.exploration_fraction, self.exploration_steps = exploration_fraction, exploration_steps
        self.exploration_initial_eps: float = exploration_initial_eps  # type: ignore[assignment]
        self.exploration_final_eps = exploration_final_eps
        self.exploration_rate = 0.0
        self.max_grad_norm: float = max_grad_norm  # type: ignore[assignment]
        self.loss, self.v_learning_rate, self.lr_final_fraction = loss, v_learning_rate, lr_final_fraction
        self.prioritized_replay, self.priority_alpha, self.priority_beta = prioritized_replay, priority_alpha, priority_beta
        self.schedule_steps, self.precision, self.conservatism = schedule_steps, precision, conservatism
        self.advantage_learning = advantage_learning
        self.scale_rewards: bool = scale_rewards  # type: ignore[assignment]

        self.chosen_policy_kwargs: dict[str, Any] | None = None  # saved, so that `load` builds the networks that it had
        self.chosen_precision = "float32"
        self.chosen_target_interval: int | None = None  # the default, if the user gave none
        self.uses_masks = False
        self.v_rate_is_ours = False  # it comes from an entry that we ship, and so gives way to a learning_rate passed to load
        self.saved_normalization: dict[str, Any] | None = None  # a VecNormalize's state when the file was written
        self.interface: dict[str, list[Any]] | None = None  # between the environment and the agent, for export
        self.clock, self.learner, self._rollout = Clock(), Learner(self.device), Rollout()
        self._collector: Collector | None = None
        self._n_calls = 0  # steps of each environment, which time the target copies
        self._in_learn = self._is_offline = self._is_collecting = False
        # Training and predict() explore on separate streams, so that evaluating does not change the training.
        self._training_rng: np.random.Generator = None  # type: ignore[assignment]
        self._predict_rng: np.random.Generator = None  # type: ignore[assignment]
        self._seed_is_new = False
        self._saved_streams: dict[str, Any] | None = None  # a loaded run's own states of the global generators
        self._streams_at_stop: dict[str, Any] | None = None  # as learn() left them, whatever the program has drawn since
        if _init_setup_model:
            self._setup_model()
            self.replay_buffer  # noqa: B018  (a new model reports a buffer's faults at once)

    # The algorithm

    @abstractmethod
    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        """The target of Q, then that of V if there is one, each of shape (batch, 1). No gradient flows through them."""

    def q_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """One number per transition, from Q's values of all actions, of shape (batch, n_actions)."""
        return LOSSES[self.loss](values.gather(1, batch.actions), targets, batch.unit)

    def v_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """One number per transition, from V's values, of shape (batch, 1)."""
        return LOSSES[self.loss](values, targets, batch.unit)

    def offline_q_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """What :meth:`learn_offline` uses for :meth:`q_loss`. Nothing there would correct Q on actions that the log lacks."""
        return as_column(self.q_loss(values, targets, batch)) + self.conservatism * conservative(
            values, batch.actions, batch.unit
        )

    # Setting up

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrapping.as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        wrapped = self._like_training(env, self._normalization(), self.verbose)
        super().set_env(wrapped, force_reset)
        self.interface = interface.describe(wrapped)

    def _normalization(self) -> dict[str, Any] | None:
        normalizer = self._vec_normalize_env
        return self.saved_normalization if normalizer is None else normalization.state_of(normalizer)

    @classmethod
    def _like_training(cls, env: GymEnv | str, saved_normalization: dict[str, Any] | None, verbose: int) -> VecEnv:
        wrapped = cls._wrap_env(env, verbose)
        return wrapped if saved_normalization is None else normalization.normalized_like(wrapped, saved_normalization)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self._training_rng is None:
            root = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
            self._training_rng, self._predict_rng = root.spawn(2)
            self._saved_streams, self._seed_is_new = None, True
            if "replay_buffer" in vars(self):
                self._take_buffer(self.replay_buffer, keep_stream=False)

    @cached_property
    def replay_buffer(self) -> ReplayBuffer:  # type: ignore[override]
        """A loaded model makes its buffer only when it is needed, so that playing takes no memory for one."""
        return self._take_buffer(buffers.make_buffer(self), keep_stream=False)

    def _take_buffer(self, buffer: ReplayBuffer, keep_stream: bool = True) -> ReplayBuffer:
        buffers.configure(self, buffer, self.priority_alpha if self.prioritized_replay else None)
        if not keep_stream and isinstance(buffer, FrameReplayBuffer):
            buffer.rng = self._training_rng.spawn(1)[0]
        return buffer

    def _check_hyperparameters(self) -> None:
        """Fill in defaults, and check every value. ``load`` skips the constructor's work, but comes through here."""
        unset = {
            **defaults.hyperparameters(self.observation_space, self.env),
            "exploration_initial_eps": self.default_initial_eps,
        }
        if self.target_update_interval is None:
            self.chosen_target_interval = unset["target_update_interval"]
        for name, parse in settings.PARSERS.items():
            attribute = "_stats_window_size" if name == "stats_window_size" else name
            value = getattr(self, attribute)
            setattr(self, attribute, parse(name, unset.get(name) if value is None else value))
        if self.v_learning_rate is not None and not self.has_v:
            raise ValueError(f"v_learning_rate must be None: {self.algorithm} has no V network.")
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError(f"train_freq can count episodes only with one environment, not with {self.n_envs}.")

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = Fading(FloatSchedule(self.learning_rate), self._final_fraction)

    @property
    def _final_fraction(self) -> float:
        if self.lr_final_fraction is not None:
            return self.lr_final_fraction
        return defaults.OFFLINE_FINAL_FRACTION if self._is_offline and not callable(self.learning_rate) else 1.0

    @property
    def v_lr_schedule(self) -> Schedule:
        if self.v_learning_rate is None:
            return self.lr_schedule
        return Fading(FloatSchedule(self.v_learning_rate), self._final_fraction)

    def _setup_schedules(self) -> None:
        """Build the schedules whose settings have changed. One that the user has assigned stays until then."""
        rate = (self.learning_rate, self._final_fraction)
        fraction = self.exploration_fraction if self.exploration_steps is None else 1.0
        line = (
            self.exploration_initial_eps if fraction else self.exploration_final_eps,
            self.exploration_final_eps,
            fraction or 1.0,
        )
        old_rate, old_line = vars(self).get("_schedule_settings", (None, None))
        if rate != old_rate:
            self._setup_lr_schedule()
        if line != old_line:
            self.exploration_schedule: Schedule = LinearSchedule(*line)
        self._schedule_settings = rate, line

    def _setup_model(self) -> None:
        check_action_space(self.action_space)
        if not issubclass(self.policy_class, DQVPolicy):
            raise ValueError(f"policy must be a subclass of sb3_dqv.policies.DQVPolicy, not {self.policy_class}.")
        self._check_hyperparameters()
        self._setup_schedules()
        if self.env is not None:
            self.interface = interface.describe(self.env)
        if self.chosen_policy_kwargs is None:  # a new model
            if self.env is not None:
                wrapping.refuse_second_stack(self.env)
            self.chosen_policy_kwargs = defaults.policy_kwargs(
                self.policy_class, self.policy_kwargs, self.observation_space, self.env
            )
            self.set_random_seed(self.seed)
        self.policy = self.policy_class(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            with_v=self.has_v,
            target_of=self.target_of,
            **{**self.policy_kwargs, **self.chosen_policy_kwargs},
        ).to(self.device)
        self.chosen_precision = self.learner.choose_precision(self.precision, self.policy)

    # Acting

    def q_values(self, observation: Observation) -> np.ndarray:
        """Q for a batch of n observations, of shape (n, n_actions). A single observation counts as a batch of one."""
        return self.learner.values(self.policy, self.policy.q_net, self.policy.obs_to_tensor(observation)[0])

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose actions for one observation or a batch. Training calls this too.

        :param observation: The observation
        :param state: Passed through, for SB3's recurrent interface
        :param episode_start: The same
        :param deterministic: Play greedily, not ε-greedily
        :param action_masks: True for each legal action, of shape (n_actions,) or (n, n_actions). Training, SB3's
            ``evaluate_policy`` and ``EvalCallback``, and the zoo's commands need not pass them.
        :return: The actions, and ``state``
        """
        policy, space, collector = self.policy, self.action_space, self._collector if self._is_collecting else None
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict() was given the tuple (obs, info) from a Gymnasium reset(). Pass only obs.")
        by_q_alone = policy.acts_by_q_alone()
        needs_no_checks = by_q_alone and collector is not None and observation is self._last_obs
        obs: Any
        obs, is_batch = (observation, True) if needs_no_checks else policy.obs_to_tensor(observation)
        n_states = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        if collector is not None and action_masks is None:
            legal = collector.masks
        else:
            legal = exploration.legal_actions(observation, action_masks, (n_states, int(space.n)), self.uses_masks)

        def by_q() -> np.ndarray:
            return exploration.best_legal(self.learner.values(policy, policy.q_net, obs), legal)

        def by_policy() -> np.ndarray:
            nonlocal state
            chosen, state = policy.predict(observation, state, episode_start, deterministic)
            chosen = np.reshape(chosen, -1).astype(np.int64) - int(space.start)
            return chosen if legal is None else np.where(legal[np.arange(n_states), chosen], chosen, by_q())

        epsilon, rng = 0.0 if deterministic else self.exploration_rate, self._training_rng if collector else self._predict_rng
        actions = exploration.epsilon_greedy(by_q if by_q_alone else by_policy, n_states, space, epsilon, legal, rng)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts and self._n_updates == 0:  # an agent that has learnt never plays at random
            legal = self._collector and self._collector.masks
            actions = exploration.epsilon_greedy(list, n_envs, self.action_space, 1.0, legal, self._training_rng)
        else:
            actions, _ = self.predict(self._last_obs, deterministic=False)  # type: ignore[arg-type]
        return actions, actions

    # Collecting

    def after_step(self, action: Callable[[], None]) -> None:
        """
        From a callback's ``_on_step``, run ``action`` as soon as that step's transition is in the buffer.
        A model and a buffer that are saved then resume exactly.
        """
        assert self._collector is not None, "after_step is for callbacks"
        self._collector.deferred.append(action)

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

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = self.clock.ramps[Q_RATE].at(num_timesteps)

    def _progress(self, schedule: str) -> float:
        """What remains of a schedule. Progress that the user's code sets holds for all of them, as on SB3's DQN."""
        ramps, step = self.clock.ramps, self.num_timesteps
        progress = self._current_progress_remaining
        return ramps[schedule].at(step) if progress == ramps[Q_RATE].at(step) else progress

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.policy.update_target(self.tau)
        self.exploration_rate = self.exploration_schedule(self._progress(EXPLORATION))
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Learning

    @property
    def remaining_timesteps(self) -> int:
        """What is left of the budget of the last ``learn`` call."""
        return max(self._total_timesteps - self.num_timesteps, 0)

    def planned_clock(self, n_steps: int, reset_num_timesteps: bool) -> Clock:
        """The clock for a call of ``learn``, or the error that makes the call pointless. Nothing is changed by asking."""
        step = 0 if reset_num_timesteps else self.num_timesteps
        rates = {Q_RATE: self.lr_schedule, V_RATE: self.v_lr_schedule}
        shapes: dict[str, list[Any]] = {name: [float(rate(1.0)), self._final_fraction] for name, rate in rates.items()}
        shapes[EXPLORATION] = [self.exploration_initial_eps, self.exploration_fraction, self.exploration_steps]
        shapes[BETA] = [self.priority_beta]
        plan = Plan(step, step + n_steps, self.schedule_steps, self.exploration_steps, shapes)
        clock = self.clock.going_on(plan) if step else Clock.starting(plan)
        for name in (Q_RATE, V_RATE) if self.v_learning_rate is not None else (Q_RATE,):
            clock.check_rate(name, rates[name], plan)
        return clock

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

    def _prepare_training(self) -> ReplayBuffer:
        """Apply the settings as they are now: the user may have changed any since the last call."""
        self._check_hyperparameters()
        self._setup_schedules()
        return self._take_buffer(self.replay_buffer)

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

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        own_streams = self._saved_streams if self.num_timesteps else None
        self._saved_streams = self._streams_at_stop = None
        with borrowed_global_streams(own_streams), self.learner.training(self.policy, self.batch_size, self.chosen_precision):
            self._in_learn = True
            try:
                yield
            finally:
                self._in_learn, self._streams_at_stop = False, global_streams()
                self._saved_streams = own_streams and self._streams_at_stop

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

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates on batches from the replay buffer."""
        policy, buffer, priorities = self.policy, self.replay_buffer, None
        self._update_learning_rate(policy.optimizer)
        if self.v_learning_rate is not None:
            update_learning_rate(policy.v_optimizer, self.v_lr_schedule(self._progress(V_RATE)))
        elif self.has_v:
            self._update_learning_rate(policy.v_optimizer)
        if isinstance(buffer, FrameReplayBuffer):
            if buffer.n_usable == 0 < buffer.size():
                return
            if (priorities := buffer.priorities) is not None:
                buffer.beta = 1 - (1 - self.priority_beta) * self._progress(BETA)
        if policy.center_images:
            fit_centering(policy, buffer, self._n_updates, gradient_steps)
        for _ in range(gradient_steps):
            samples: Any = buffer.sample(batch_size, env=self._vec_normalize_env)
            td_errors = self.learner.update(self, samples, self.offline_q_loss if self._is_offline else None)
            if priorities is not None:
                priorities.update(samples.slots, td_errors().cpu().numpy()[:, 0])
            self._n_updates += 1
            if self.learner.n_unread >= UPDATES_PER_READING:
                self._log_losses()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if not self._in_learn:
            self._log_losses()

    def _log_losses(self) -> None:
        """Log the means since the last reading, and stop if they are not finite."""
        summaries = self.learner.read_losses()
        for name, (loss, mean) in summaries.items():
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"Training diverged: the loss of {name.upper()} is non-finite ({loss}) by step {self.num_timesteps}. "
                    "Try a lower learning rate, or smaller rewards and observations."
                )
            self.logger.record(f"train/{name}_loss", loss)
            self.logger.record(f"train/mean_{name}", mean)
        if summaries:
            self.logger.record("train/loss", sum(loss for loss, _ in summaries.values()))

    def dump_logs(self) -> None:
        self._log_losses()
        super().dump_logs()

    # Files

    def export(self, path: PathOrStream) -> None:
        """
        Write the greedy agent as an ONNX file. It takes ``observation`` as the environment gives it, in any batch size, and
        ``action_mask`` if the agent has masks. It gives ``action`` and ``q_values``.
        """
        export.write_onnx(path, self.policy, self.algorithm, self.uses_masks, self.interface, self._normalization())

    @property
    def moment(self) -> tuple[str, int, int]:
        """Identifies this point of this run. A saved buffer carries it, so that it is never taken for another's."""
        return self.clock.run_id, self._n_calls, self._n_updates

    def _excluded_save_params(self) -> list[str]:
        transient = ["learner", "_collector", "_in_learn", "_is_offline", "_is_collecting", "_streams_at_stop"]
        return [*super()._excluded_save_params(), *transient, "lr_schedule", "exploration_schedule", "_schedule_settings"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *(["policy.v_optimizer"] if self.has_v else [])], []

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        return {**parameters, "policy": storage.without_compile_prefixes(parameters["policy"])}

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. With ``exact_match=False``, the file or the parameters of SB3's DQN give Q their weights."""
        given = (
            load_path_or_dict if isinstance(load_path_or_dict, dict) else storage.read_parameters(load_path_or_dict, device)
        )
        chosen = self.chosen_policy_kwargs or {}
        if chosen.get("layer_norm") and defaults.lack_layer_norm(given.get("policy", {})):
            chosen["layer_norm"] = False  # a default must not stand in the way of weights that the user gives
            self.policy.drop_layer_norm()
        super().set_parameters(given, exact_match, device)
        self.learner.weights_were_replaced(self.policy)

    def save(self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """
        Save the model atomically: whatever goes wrong, an earlier file at ``path`` stays as it was.

        :param path: The file, with or without ``.zip``
        :param exclude: Further attributes to leave out
        :param include: Attributes to save that are left out by default
        """
        self.policy.check_finite()
        snapshot = copy.copy(self)
        vars(snapshot).update(storage.identity(type(self)), clock=dataclasses.asdict(self.clock), _rollout=vars(self._rollout))
        snapshot._saved_streams = self._saved_streams or self._streams_at_stop or global_streams()
        snapshot.saved_normalization = self._normalization()
        with atomic_write(path, ".zip") as file:
            super(ValueAlgorithm, snapshot).save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrStream,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model. The file is a pickle, which can run any code.

        What you pass wins, and all else goes on: the random streams unless ``seed`` is given, and the statistics of a
        ``VecNormalize`` unless ``env`` brings its own. The global generators are left alone.

        :param path: The file, with or without ``.zip``
        :param env: Needed only to learn further
        :param device: PyTorch device
        :param custom_objects: Values to use in place of saved attributes, which are then not unpickled
        :param print_system_info: Print the versions that wrote the file, and the present ones
        :param force_reset: Reset ``env`` before the next step
        :param kwargs: Hyperparameters that replace the saved ones. They are checked like new ones.
        """
        data, states, system = storage.read_model(path, cls, get_device(device), custom_objects)
        if print_system_info:
            storage.print_systems(system)
        given = storage.checked_overrides(data, kwargs, custom_objects, settings.arguments_of(cls))
        if env is None:
            env = data.pop("env", None)
        else:
            env = cls._like_training(env, data.get("saved_normalization"), data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            data.update(n_envs=env.num_envs, **({"_last_obs": None} if force_reset else {}))
        with untouched_global_streams():
            model = cls(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)
            vars(model).update({**data, **given}, clock=Clock(**data["clock"]), _rollout=Rollout(**data["_rollout"]))
            model.clock.given += [SCHEDULE_OF[name] for name in given.keys() & SCHEDULE_OF.keys() if given[name] is not None]
            model._setup_model()
            for name, variable in (states.pop("pytorch_variables", None) or {}).items():
                if variable is not None:
                    recursive_setattr(model, f"{name}.data", variable.data)
            model.set_parameters(states, exact_match=True, device=device)
        if "precision" not in given and not model.learner.backend.can_use_bfloat16(model.device):
            model.chosen_precision = "float32"
        if given.get("seed") is not None:
            model.set_random_seed(model.seed)
        elif model.env is not None and model.seed is not None:
            # The run's own seed would replay its first episodes.
            model.env.seed(int(np.random.SeedSequence([model.seed, model.num_timesteps]).generate_state(1)[0] >> 1))
        return model

    def save_replay_buffer(self, path: PathOrStream) -> None:
        """Save the replay buffer atomically, as a pickle."""
        storage.write_buffer(path, self.replay_buffer, self.moment)

    def load_replay_buffer(self, path: PathOrStream, truncate_last_traj: bool = True) -> None:
        """
        Replace the replay buffer with a saved one, which keeps its own capacity.

        :param path: The file, with or without ``.pkl``
        :param truncate_last_traj: For HER, treat the unfinished last episode as finished
        """
        buffer = storage.read_buffer(path)
        buffers.check_fit(buffer, self.observation_space, self.action_space, self.n_envs)
        buffers.attach_env(self, buffer, truncate_last_traj)
        goes_on = getattr(buffer, "moment", None) == self.moment and not self._seed_is_new
        self.replay_buffer = self._take_buffer(buffer, keep_stream=goes_on)


class DualValueAlgorithm(ValueAlgorithm):
    """An algorithm that learns V beside Q."""

    has_v = True

    def state_values(self, observation: Observation) -> np.ndarray:
        """V for a batch of n observations, of shape (n,). A single observation counts as a batch of one."""
        return self.learner.values(self.policy, self.policy.v_net, self.policy.obs_to_tensor(observation)[0])[:, 0]
