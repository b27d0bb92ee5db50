"""An agent's value estimates beside the returns that it really collects (the paper's Fig. 2)."""

import contextlib
import csv
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize

from sb3_dqv import settings
from sb3_dqv.envs.masks import MaskReader, check_masks
from sb3_dqv.streams import untouched_global_streams

NEGLIGIBLE = 1e-3  # a return counts as complete once the discount has fallen to this
TIME_LIMIT = "_max_episode_steps"  # of Gymnasium's TimeLimit


class ValueBias(NamedTuple):
    """Means over the states whose return is complete; NaN if there is none. ``mean_v`` is NaN for an agent without V."""

    mean_max_q: float
    mean_v: float
    mean_return: float
    n_states: int


def _estimates(model: Any, obs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Q and V of any value-based agent."""
    policy = model.policy
    tensor = policy.obs_to_tensor(obs)[0]
    with th.no_grad():
        q = policy.quantile_net(tensor).mean(dim=1) if hasattr(policy, "quantile_net") else policy.q_net(tensor)
    return q.cpu().numpy(), model.state_values(obs) if hasattr(model, "state_values") else np.full(len(q), math.nan)


@contextlib.contextmanager
def _longer_time_limit(env: VecEnv, extra_steps: float) -> Iterator[int | None]:
    """Let episodes roll on past Gymnasium's time limit, if there is one, and yield that limit."""
    limit = env.get_attr(TIME_LIMIT)[0] if env.has_attr(TIME_LIMIT) else None
    if limit is None or extra_steps == math.inf:
        yield None
        return
    env.env_method("set_wrapper_attr", TIME_LIMIT, limit + int(extra_steps))
    try:
        yield limit
    finally:
        env.env_method("set_wrapper_attr", TIME_LIMIT, limit)


def _complete_states(steps: list[tuple[float, float, float]], gamma: float, n_incomplete: float) -> np.ndarray:
    """Turn an episode's rows of (max Q, V, reward) into rows of (max Q, V, return), without the last ``n_incomplete``."""
    rows = np.array(steps)
    for t in reversed(range(len(rows) - 1)):
        rows[t, 2] += gamma * rows[t + 1, 2]
    return rows[: int(max(len(rows) - n_incomplete, 0))]


def measure_value_bias(model: Any, env: VecEnv, n_episodes: int = 5) -> ValueBias:
    """
    Play greedily, and compare the estimates for the visited states with the discounted returns from them.

    Returns are in the units of training, so ``env`` must be wrapped like the training environment. The last states
    before a time limit have no complete return. Episodes therefore roll on past Gymnasium's ``TimeLimit``, and before
    any other truncation those states are left out.

    :param model: One of our agents, or SB3's DQN or QR-DQN
    :param env: The evaluation environment
    :param n_episodes: Number of episodes; on Atari, of whole games
    """
    gamma, trained_with, normalizer = model.gamma, model.get_vec_normalize_env(), unwrap_vec_normalize(env)
    horizon = math.inf if gamma == 1 else math.ceil(math.log(NEGLIGIBLE) / math.log(gamma)) if gamma else 0
    masks, monitored = MaskReader(env), env.env_is_wrapped(Monitor)[0]
    to_play = [(n_episodes + i) // env.num_envs for i in range(env.num_envs)]
    running: list[list[tuple[float, float, float]]] = [[] for _ in to_play]
    finished = [np.empty((0, 3))]
    model.policy.set_training_mode(False)
    with _longer_time_limit(env, horizon) as limit, untouched_global_streams():
        obs, dones, infos = env.reset(), None, None
        while any(to_play):
            q, v = _estimates(model, obs)
            if (legal := masks.read(dones, infos)) is not None:
                q = np.where(check_masks(legal, *q.shape), q, -np.inf)
            obs, rewards, dones, infos = env.step(q.argmax(axis=1) + int(model.action_space.start))
            if trained_with is not None:
                rewards = trained_with.normalize_reward(rewards if normalizer is None else normalizer.get_original_reward())
            for i in np.flatnonzero(to_play):
                running[i].append((float(q[i].max()), float(v[i]), float(rewards[i])))
                if dones[i]:
                    n_incomplete = horizon if infos[i].get("TimeLimit.truncated") else 0
                    finished.append(_complete_states(running[i], gamma, n_incomplete)[:limit])
                    running[i] = []
                    to_play[i] -= not monitored or "episode" in infos[i]  # a lost life does not end the game
    states = np.concatenate(finished)
    mean_max_q, mean_v, mean_return = states.mean(axis=0).tolist() if len(states) else [math.nan] * 3
    return ValueBias(mean_max_q, mean_v, mean_return, len(states))


class ValueBiasCallback(BaseCallback):
    """
    Log mean max-Q, mean V and the mean discounted return under ``value_bias/``, regularly and when training ends.

    :param eval_env: An environment of its own, wrapped like the training one. The zoo supplies it.
    :param eval_freq: Environment steps between two measurements
    :param n_episodes: Episodes in each
    :param log_path: A CSV file to append the measurements to. In the zoo, ``value_bias.csv`` in the run's folder.
    :param n_final_episodes: Episodes in the measurement of the finished agent. Default: ``n_episodes``.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv | None = None,
        eval_freq: int = 10_000,
        n_episodes: int = 5,
        log_path: str | Path | None = None,
        n_final_episodes: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.eval_env, self.log_path = eval_env, log_path
        self.eval_freq = settings.count("eval_freq", eval_freq)
        self.n_episodes = settings.count("n_episodes", n_episodes)
        self.n_final_episodes = settings.count("n_final_episodes", n_final_episodes or n_episodes)
        self.history: dict[int, ValueBias] = {}

    def _init_callback(self) -> None:
        if self.eval_env is None:
            raise ValueError("ValueBiasCallback needs eval_env: an environment of its own, wrapped like the training one.")
        if not any(hasattr(self.model.policy, network) for network in ("q_net", "quantile_net")):
            raise ValueError(f"ValueBiasCallback needs an agent with Q values, not {type(self.model).__name__}.")
        self._env = self.model._wrap_env(self.eval_env)

    def _on_step(self) -> bool:
        due = self.num_timesteps % self.eval_freq < self.model.n_envs
        if due and self.num_timesteps < self.model._total_timesteps:
            self._measure(self.n_episodes)
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps >= self.model._total_timesteps and self.model.num_timesteps not in self.history:
            self._measure(self.n_final_episodes)

    def _measure(self, n_episodes: int) -> None:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self._env)
        step = self.model.num_timesteps
        bias = self.history[step] = measure_value_bias(self.model, self._env, n_episodes)
        for name, value in {**bias._asdict(), "overestimate": bias.mean_max_q - bias.mean_return}.items():
            if not math.isnan(value):
                self.logger.record(f"value_bias/{name}", value)
        self.logger.dump(step)
        if self.log_path is not None:
            Path(self.log_path).parent.mkdir(parents=True, exist_ok=True)
            with open(self.log_path, "a", newline="") as file:
                header = [] if file.tell() else [("step", *bias._fields)]
                csv.writer(file).writerows([*header, (step, *bias)])
