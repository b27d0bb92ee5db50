"""A model's settings, and what is built from them: the networks, the buffer, the random streams and the schedules."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import settings
from sb3_dqv.algorithms import buffers, defaults
from sb3_dqv.algorithms.clock import BETA, EXPLORATION, Q_RATE, V_RATE, Clock, Fading, Plan
from sb3_dqv.algorithms.collector import Collector, Rollout
from sb3_dqv.envs import interface, normalization, wrapping
from sb3_dqv.envs.actions import check_action_space
from sb3_dqv.learning import Learner
from sb3_dqv.policies import CnnPolicy, DQVPolicy, MlpPolicy, MultiInputPolicy
from sb3_dqv.replay import FrameReplayBuffer

DQN_POLICIES = {dqn.MlpPolicy: "MlpPolicy", dqn.CnnPolicy: "CnnPolicy", dqn.MultiInputPolicy: "MultiInputPolicy"}


def _of_the_policy(name: str) -> Any:
    """A network as an attribute of the model, as on SB3's DQN."""
    return property(lambda self: getattr(self.policy, name), lambda self, network: setattr(self.policy, name, network))


class Model(OffPolicyAlgorithm):
    """The state that all parts of ``ValueAlgorithm`` share."""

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
        precision: str = "auto",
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
        :param precision: ``float32``; ``bfloat16`` inside large hidden layers; or ``auto``, for that where it is faster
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
            settings.refuse_text(self.policy_kwargs, settings.arguments_of(DQVPolicy))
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

    # The environment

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

    # The random streams and the buffer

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

    # The schedules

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

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = self.clock.ramps[Q_RATE].at(num_timesteps)

    def _progress(self, schedule: str) -> float:
        """What remains of a schedule. Progress that the user's code sets holds for all of them, as on SB3's DQN."""
        ramps, step = self.clock.ramps, self.num_timesteps
        progress = self._current_progress_remaining
        return ramps[schedule].at(step) if progress == ramps[Q_RATE].at(step) else progress
