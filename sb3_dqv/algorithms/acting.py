"""Choosing actions and collecting experience."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import masks
from sb3_dqv.errors import NonFiniteError
from sb3_dqv.policies import DQVPolicy
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.update.updater import Updater


def epsilon_greedy(
    q_values: Callable[[], np.ndarray],
    shape: tuple[int, int],
    epsilon: float,
    legal: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """
    One action index for each state, each exploring on a draw of its own.

    :param q_values: Computes Q, of shape (n_states, n_actions). Not called if every state explores.
    :param legal: The action masks, if any
    """
    n_states, n_actions = shape
    explores = [row for row in range(n_states) if rng.random() < epsilon] if epsilon else []
    if len(explores) == n_states:
        actions = np.empty(n_states, dtype=np.int64)
    elif legal is None:
        actions = q_values().argmax(axis=1)
    else:  # nan_to_num keeps even a diverged network's choice legal
        actions = np.where(legal, np.nan_to_num(q_values()), -np.inf).argmax(axis=1)
    for row in explores:
        actions[row] = rng.integers(n_actions) if legal is None else rng.choice(np.flatnonzero(legal[row]))
    return actions


class ActingAlgorithm(OffPolicyAlgorithm):
    """The layer that plays ε-greedily, and lets only sound transitions into the buffer."""

    policy: DQVPolicy
    action_space: spaces.Discrete
    exploration_rate: float
    # Training and predict() explore on separate streams, so that evaluating does not change the training.
    _training_rng: np.random.Generator
    _predict_rng: np.random.Generator
    _updater: Updater | None = None  # exists during learn()
    _masks: np.ndarray | None = None  # of _last_obs
    _deferred: tuple[Callable[[], None], ...] = ()
    # Collected since the last update. They outlive a call of learn(), so that stopping never shifts the updates.
    _rollout_steps = 0
    _rollout_episodes = 0

    def _settle(self) -> None:
        if self._updater is not None:
            self._updater.settle()

    def _values(self, network: th.nn.Module, obs_tensor: Any) -> np.ndarray:
        if self.policy.training:
            self.policy.set_training_mode(False)
        with th.no_grad():
            return network(obs_tensor).cpu().numpy()

    def q_values(self, observation: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """Q for a batch of n observations, of shape (n, n_actions). A single observation counts as a batch of one."""
        return self._values(self.policy.q_net, self.policy.obs_to_tensor(observation)[0])

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose actions for one observation or a batch.

        :param observation: The observation
        :param state: Passed through, for SB3's recurrent interface
        :param episode_start: Unused
        :param deterministic: Play greedily, not ε-greedily
        :param action_masks: True for each legal action, of shape (n_actions,) or (n, n_actions)
        :return: The actions, and ``state``
        """
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict() was given the tuple (obs, info) from a Gymnasium reset(). Pass only obs.")
        obs, is_batch = self.policy.obs_to_tensor(observation)
        shape = (len(next(iter(obs.values())) if isinstance(obs, dict) else obs), int(self.action_space.n))
        given = masks.published_masks(observation) if action_masks is None else action_masks
        legal = None if given is None else masks.check_masks(given, *shape)
        epsilon = 0.0 if deterministic else self.exploration_rate
        actions = epsilon_greedy(lambda: self._values(self.policy.q_net, obs), shape, epsilon, legal, self._predict_rng)
        actions = self._to_env(actions)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def _to_env(self, indices: np.ndarray) -> np.ndarray:
        return (indices + int(self.action_space.start)).astype(self.action_space.dtype, copy=False)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        def q_values() -> np.ndarray:
            if self._updater is None:
                return self.q_values(self._last_obs)  # type: ignore[arg-type]
            return self._updater.q_values(self._last_obs).cpu().numpy()

        if self.policy.training:
            self.policy.set_training_mode(False)
        epsilon = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        shape = (n_envs, int(self.action_space.n))
        actions = self._to_env(epsilon_greedy(q_values, shape, epsilon, self._masks, self._training_rng))
        return actions, actions

    def after_step(self, action: Callable[[], None]) -> None:
        """
        From a callback's ``_on_step``, run ``action`` as soon as that step's transition is in the buffer.
        A model and a buffer that are saved then resume exactly.
        """
        self._deferred += (action,)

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
        by_steps = train_freq.unit == TrainFrequencyUnit.STEP
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        callback.on_rollout_start()
        while continue_training and not self._update_is_due(train_freq):
            if by_steps and self._updater is not None and self.num_timesteps >= self._total_timesteps:
                break
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            try:
                new_obs, rewards, dones, infos = env.step(actions)
                self._check_step(new_obs, rewards, dones, infos)
                next_masks = self._advance_masks(dones, infos)
            except BaseException:
                self._last_obs = None  # the environment has moved on without us, so the next learn() resets it
                raise
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            try:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())
            finally:
                self._update_info_buffer(infos, dones)
                self._rollout_steps += 1
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos, next_masks)
                self._on_step()
            for _ in range(np.count_nonzero(dones)):
                num_collected_episodes += 1
                self._rollout_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
            if self._deferred:
                deferred, self._deferred = self._deferred, ()
                for action in deferred:
                    action()
        if continue_training:
            callback.on_rollout_end()
        steps = self._rollout_steps
        if continue_training and self._update_is_due(train_freq):
            self._rollout_steps = self._rollout_episodes = 0
        return RolloutReturn(steps * env.num_envs, num_collected_episodes, continue_training)

    def _update_is_due(self, train_freq: TrainFreq) -> bool:
        collected = self._rollout_steps if train_freq.unit == TrainFrequencyUnit.STEP else self._rollout_episodes
        return collected >= train_freq.frequency

    def _check_finite(self, what: str, batch: Any, step: int, first_env: int = 0) -> None:
        if isinstance(batch, dict):
            for key, entry in batch.items():
                self._check_finite(f"{what} {key!r}", entry, step, first_env)
            return
        batch = np.asarray(batch)
        if batch.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(batch)) != batch.size:
            env = first_env + (int(np.argwhere(~finite)[0, 0]) if batch.ndim else 0)
            raise NonFiniteError(
                f"Environment {env} returned a non-finite {what} ({batch[~finite][0]}) at step {step}. "
                "Training stopped before it reached the replay buffer."
            )

    def _check_step(self, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        step = self.num_timesteps + self.n_envs
        if (normalizer := self._vec_normalize_env) is not None:
            # One bad value spoils the running statistics, and with them every environment's normalised values.
            new_obs, rewards = normalizer.old_obs, normalizer.old_reward
        self._check_finite("reward", rewards, step)
        self._check_finite("observation", new_obs, step)
        for env in dones.nonzero()[0].tolist():
            final = infos[env].get("terminal_observation", 0)
            rows = {key: [entry] for key, entry in final.items()} if isinstance(final, dict) else [final]
            self._check_finite("observation", rows, step, first_env=env)

    def _read_masks(self) -> np.ndarray:
        assert self.env is not None
        given = self.env.env_method(masks.METHOD)
        return masks.check_masks(given, self.n_envs, int(self.action_space.n), f" after step {self.num_timesteps}")

    def _advance_masks(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray | None:
        """Read the masks to act on, and return those of the states that the step led to: all False where unknown."""
        if self._masks is None:
            return None
        self._masks = self._read_masks()
        reached = self._masks.copy()
        for env in dones.nonzero()[0].tolist():
            if not infos[env].get("TimeLimit.truncated", False):
                reached[env] = True  # nothing is bootstrapped from a terminal state
            elif (final := infos[env].get(masks.FINAL_MASK_KEY)) is None:
                reached[env] = False
            else:
                reached[env] = final
                if not reached[env].any():
                    raise ValueError(
                        f"Environment {env} has no legal action at its time limit, in a state that is not terminal."
                    )
        return reached

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
        next_masks: np.ndarray | None = None,
    ) -> None:
        if next_masks is not None:
            replay_buffer = _MaskedAdd(replay_buffer, next_masks)  # type: ignore[arg-type, assignment]
        if self._vec_normalize_env is None and not isinstance(new_obs, dict) and not np.count_nonzero(dones):
            # The common step needs none of SB3's copies.
            obs, self._last_obs = self._last_obs, new_obs
            replay_buffer.add(obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)


class _MaskedAdd:
    """Carries masks through SB3's ``_store_transition``, which knows nothing of them."""

    def __init__(self, buffer: FrameReplayBuffer, next_masks: np.ndarray) -> None:
        self.add = lambda *transition: buffer.add(*transition, next_masks=next_masks)  # type: ignore[misc]
