"""What DQV, DQV-Max and DDQN have in common: their arguments, their set-up and the training loop."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import masks, settings
from sb3_dqv.algorithms import buffers
from sb3_dqv.algorithms.resuming import ResumableAlgorithm
from sb3_dqv.atari.env import is_atari_name, make_atari_env
from sb3_dqv.centering import fit_centering
from sb3_dqv.errors import DivergenceError
from sb3_dqv.networks import ValueNetwork
from sb3_dqv.policies import CnnPolicy, DQVPolicy, MlpPolicy, MultiInputPolicy
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.replay.stores import has_images
from sb3_dqv.streams import global_streams
from sb3_dqv.update.batch import Outcomes
from sb3_dqv.update.updater import Updater

SelfValueAlgorithm = TypeVar("SelfValueAlgorithm", bound="ValueAlgorithm")

# The zoo's `atari` entries have the values of the first two.
IMAGE_DEFAULTS = {"learning_rate": 1e-4, "target_update_interval": 1000}
CNN_DEFAULTS = {"he_init": True, "center_images": True}
VECTOR_DEFAULTS = {"learning_rate": 1e-3, "target_update_interval": 250}
UPDATES_PER_READING = 100  # reading a loss makes a GPU wait, so losses are logged and checked this seldom
QUIET_CALLBACKS = {
    *(callbacks.CallbackList, callbacks.ConvertCallback, callbacks.ProgressBarCallback),
    *(callbacks.CheckpointCallback, callbacks.EvalCallback),
}
DQN_POLICIES = {dqn.MlpPolicy: "MlpPolicy", dqn.CnnPolicy: "CnnPolicy", dqn.MultiInputPolicy: "MultiInputPolicy"}


def _check_action_space(space: spaces.Space) -> None:
    if isinstance(space, spaces.Discrete):
        return
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        advice = "Wrap the environment in sb3_dqv.FlattenMultiDiscrete."
    elif isinstance(space, spaces.Box):
        advice = "Wrap the environment in sb3_dqv.DiscretizeBox."
    else:
        advice = "sb3_dqv.DiscretizeBox and sb3_dqv.FlattenMultiDiscrete convert Box and MultiDiscrete spaces."
    raise ValueError(f"The action space must be Discrete, not {space}. {advice}")


def _leaves_v_alone(callback: Any) -> bool:
    """
    True if a callback is known to reach V only through the model's methods, which wait for V's last step.
    A class says so of itself, and not of its subclasses, with ``leaves_v_alone = True``.
    """
    if callback is None:
        return True
    known = type(callback) in QUIET_CALLBACKS or vars(type(callback)).get("leaves_v_alone", False)
    children = [
        *getattr(callback, "callbacks", []),
        *(getattr(callback, n, None) for n in ("callback", "callback_on_new_best")),
    ]
    return known and all(map(_leaves_v_alone, children))


class ValueAlgorithm(ResumableAlgorithm):
    """
    Base of :class:`DQV`, :class:`DQVMax` and :class:`DDQN`. It takes every argument of SB3's ``DQN``, in the same unit.

    :param policy: ``MlpPolicy``, ``CnnPolicy``, ``MultiInputPolicy`` or a subclass of ``DQVPolicy``
    :param env: The environment or its id. An Atari id gets the paper's preprocessing.
    :param learning_rate: Q's rate, or a function of the remaining progress. Default: by observation space.
    :param buffer_size: Capacity of the replay buffer, in transitions
    :param learning_starts: Steps of random play before the first update
    :param batch_size: Transitions per update
    :param tau: How far the target copy moves at each of its updates; 1 copies
    :param gamma: Discount
    :param train_freq: Steps of each environment between updates, or ``(n, "episode")``
    :param gradient_steps: Updates each time; -1 for as many as transitions were collected
    :param replay_buffer_class: Default: :class:`FrameReplayBuffer`
    :param replay_buffer_kwargs: Its arguments
    :param optimize_memory_usage: Passed to the buffer. The default buffer has no need of it.
    :param n_steps: Length of the returns
    :param target_update_interval: Environment steps between updates of the target copy. Default: by observation space.
    :param exploration_fraction: Share of the first ``learn`` call over which ε falls
    :param exploration_initial_eps: First ε. Default: 0.5, as in the paper, and 1 for DDQN.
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
    :param lr_final_fraction: Both rates fall linearly to this share of their value by the end of the run
    :param prioritized_replay: Sample in proportion to Q's TD error
    :param priority_alpha: Exponent of that error
    :param priority_beta: First exponent of the importance weights. It rises to 1 by the end of the run.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    has_v: ClassVar[bool] = False
    target_of: ClassVar[str]
    default_initial_eps: ClassVar[float] = 0.5
    train_freq: TrainFreq  # type: ignore[assignment]
    q_net: ValueNetwork
    q_net_target: ValueNetwork

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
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
        lr_final_fraction: float = 1.0,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
    ) -> None:
        super().__init__(
            DQN_POLICIES.get(policy, policy),  # type: ignore[arg-type]
            None if env is None else self._wrap_env(env, verbose),
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,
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
        self.default_policy_kwargs: dict[str, Any] = {}  # saved, so that `load` builds the networks that the model had
        if _init_setup_model:
            self.default_policy_kwargs = dict(CNN_DEFAULTS) if self._has_stock_cnn() else {}
            self._setup_model()
            self.replay_buffer = buffers.make_buffer(self)

    @staticmethod
    @abstractmethod
    def targets(nets: Updater, batch: Outcomes) -> tuple[th.Tensor, ...]:
        """The target of Q, then that of V if there is one, each of shape (batch, 1)."""

    @cached_property
    def replay_buffer(self) -> ReplayBuffer:  # type: ignore[override]
        """A loaded model makes its buffer only when it is needed, so that playing takes no memory for one."""
        return buffers.make_buffer(self)

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = make_atari_env(env) if isinstance(env, str) and is_atari_name(env) else maybe_make_env(env, verbose)
        if isinstance(env, gym.Env):
            env = masks.record_final_mask(env)
        return ResumableAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _has_stock_cnn(self) -> bool:
        """False for a network of the user's own, which may be pretrained or expect its inputs as SB3 gives them."""
        return (
            self.policy_class is CnnPolicy
            and self.policy_kwargs.get("features_extractor_class") in (None, NatureCNN)
            and self.policy_kwargs.get("normalize_images", True)
            and is_image_space(self.observation_space)
        )

    def _settle_hyperparameters(self) -> None:
        """Fill in defaults, and check every value. ``load`` skips the constructor's work, but comes through here."""
        defaults = {
            **(IMAGE_DEFAULTS if has_images(self.observation_space) else VECTOR_DEFAULTS),
            "exploration_initial_eps": self.default_initial_eps,
        }
        for name, parse in settings.PARSERS.items():
            attribute = "_stats_window_size" if name == "stats_window_size" else name
            value = getattr(self, attribute)
            setattr(self, attribute, parse(name, defaults.get(name) if value is None else value))
        if self.v_learning_rate is not None and not self.has_v:
            raise ValueError(f"v_learning_rate must be None: {self.algorithm} has no V network.")
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError(f"train_freq can count episodes only with one environment, not with {self.n_envs}.")

    def _setup_model(self) -> None:
        _check_action_space(self.action_space)
        if not issubclass(self.policy_class, DQVPolicy):
            raise ValueError(f"policy must be a subclass of sb3_dqv.policies.DQVPolicy, not {self.policy_class}.")
        self._settle_hyperparameters()
        self._setup_lr_schedule()
        fraction = self.exploration_fraction if self.exploration_steps is None else 1.0
        first_eps = self.exploration_initial_eps if fraction else self.exploration_final_eps
        self.exploration_schedule = LinearSchedule(first_eps, self.exploration_final_eps, fraction or 1.0)
        if not hasattr(self, "_training_rng"):  # a loaded model has its streams
            self.set_random_seed(self.seed)
        self.policy = self.policy_class(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            with_v=self.has_v,
            target=self.target_of,
            **{**self.default_policy_kwargs, **self.policy_kwargs},
        ).to(self.device)
        for name in ("q_net", "v_net", f"{self.target_of}_target"):
            if hasattr(self.policy, name):
                setattr(self, name, getattr(self.policy, name))

    def learn(
        self: SelfValueAlgorithm,
        total_timesteps: int | float,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfValueAlgorithm:
        """
        Train for ``total_timesteps`` steps. The arguments are SB3's.

        With ``reset_num_timesteps=False`` the run goes on from where it stopped, in this process or in another.
        """
        total_timesteps, callback = self._setup_learn(
            total_timesteps,  # type: ignore[arg-type]
            callback,
            reset_num_timesteps,
            tb_log_name or self.algorithm,
            progress_bar,
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None
        self._updater = Updater(self.policy, self.targets)
        try:
            with self._updater.sharing_cores(self.batch_size, v_may_lag=_leaves_v_alone(callback)):
                while self.num_timesteps < total_timesteps or self._update_is_due(self.train_freq):
                    rollout = self.collect_rollouts(
                        self.env, callback, self.train_freq, self.replay_buffer, None, self.learning_starts, log_interval
                    )
                    if not rollout.continue_training:
                        break
                    # The budget may have ended the rollout early. Its update then belongs to the next call.
                    if self._rollout_steps == 0 and self.num_timesteps > max(self.learning_starts, self._refill_until):
                        steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                        self.train(gradient_steps=steps, batch_size=self.batch_size)
            self._read_losses(self._updater)
        finally:
            self._updater, self._streams_at_stop = None, global_streams()
        callback.on_training_end()
        return self

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._settle()
            self.policy.update_target(self.tau)
        self._advance_schedules()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates on batches from the replay buffer."""
        updater, buffer = self._updater or Updater(self.policy, self.targets), self.replay_buffer
        progress = self._current_progress_remaining
        self._update_learning_rate(self.policy.optimizer)
        if self.has_v:
            updater.v_rate = self.v_lr_schedule(progress)
        priorities = None
        if isinstance(buffer, FrameReplayBuffer):
            if buffer.n_usable == 0 < buffer.size():
                return
            buffer.channels_last, priorities = updater.plain, buffer.priorities
            buffer.beta = 1 - (1 - self.priority_beta) * progress
        if self.policy.center_images:
            fit_centering(self.policy, buffer, self._n_updates, gradient_steps)
        for _ in range(gradient_steps):
            samples: Any = buffer.sample(batch_size, env=self._vec_normalize_env)
            fit = updater.update(samples, self.gamma, self.loss, self.max_grad_norm)
            if priorities is not None:
                priorities.update(samples.slots, (fit.targets - fit.predictions).cpu().numpy()[:, 0])
            self._n_updates += 1
            if updater.n_unread >= UPDATES_PER_READING:
                self._read_losses(updater)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._updater is None:
            self._read_losses(updater)

    def _read_losses(self, updater: Updater) -> None:
        """Log the means since the last reading, and stop if they are not finite."""
        summaries = updater.read_losses(self.loss)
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
        if self._updater is not None:
            self._read_losses(self._updater)
        super().dump_logs()


class DualValueAlgorithm(ValueAlgorithm):
    """An algorithm that learns V beside Q."""

    has_v = True
    v_net: ValueNetwork
    v_net_target: ValueNetwork

    def state_values(self, observation: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """V for a batch of n observations, of shape (n,). A single observation counts as a batch of one."""
        self._settle()
        return self._values(self.policy.v_net, self.policy.obs_to_tensor(observation)[0])[:, 0]
