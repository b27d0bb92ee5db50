"""An agent's value estimates beside the returns that it really collects (the paper's Fig. 2)."""

import contextlib
import csv
import itertools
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
from sb3_dqv.envs.interface import first_chain
from sb3_dqv.envs.masks import MaskReader, check_masks
from sb3_dqv.evaluation.limits import MAX_STEPS, TIME_LIMIT
from sb3_dqv.streams import untouched_global_streams

NEGLIGIBLE = 1e-3  # a return counts as complete once the discount has fallen to this
# Modules of environments that go on past a time limit just as before it
TIMELESS = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.box2d.lunar", "minatar.", "ale_py.")
# So many episodes or steps without a truncation show that it is rare, and that no luck has spared a measurement one.
WITNESS_EPISODES, WITNESS_STEPS = 20, 5000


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


def _is_timeless(env: VecEnv) -> bool:
    """True for an environment that we know, unless a wrapper shows the agent a clock."""
    chain = [type(part) for part in first_chain(env)]
    shows_time = any("Time" in kind.__name__ and "TimeLimit" not in kind.__name__ for kind in chain)
    return bool(chain) and chain[-1].__module__.startswith(TIMELESS) and not shows_time


@contextlib.contextmanager
def _longer_time_limit(env: VecEnv, limit: int | None, extra_steps: int) -> Iterator[None]:
    if limit is not None:
        env.env_method("set_wrapper_attr", TIME_LIMIT, limit + extra_steps)
    try:
        yield
    finally:
        if limit is not None:
            env.env_method("set_wrapper_attr", TIME_LIMIT, limit)


class _Game(NamedTuple):
    rows: np.ndarray  # max Q, V and the return so far as it is known, for each step
    truncated: bool

    @classmethod
    def of(cls, steps: list[tuple[float, ...]], gamma: float, truncated: bool) -> "_Game":
        """From max Q, V, the reward and whether the return ends there, as it does at a lost life."""
        rows = np.array(steps)
        for t in reversed(range(len(rows) - 1)):
            rows[t, 2] += 0 if rows[t, 3] else gamma * rows[t + 1, 2]
        return cls(rows[:, :3], truncated)


def _games(model: Any, env: VecEnv, max_steps: float) -> Iterator[_Game]:
    """Greedy games without end. Each round plays one in every environment, so that the short ones do not come first."""
    trained_with, normalizer = model.get_vec_normalize_env(), unwrap_vec_normalize(env)
    masks, has_lives = MaskReader(env), env.env_is_wrapped(Monitor)[0]
    while True:
        obs, dones, infos = env.reset(), None, None
        running: dict[int, list[tuple[float, ...]]] = {i: [] for i in range(env.num_envs)}
        games = {}
        while running:
            q, v = _estimates(model, obs)
            if (legal := masks.read(dones, infos)) is not None:
                q = np.where(check_masks(legal, *q.shape), q, -np.inf)
            obs, rewards, dones, infos = env.step(q.argmax(axis=1) + int(model.action_space.start))
            if trained_with is not None:
                rewards = trained_with.normalize_reward(rewards if normalizer is None else normalizer.get_original_reward())
            for i, steps in list(running.items()):
                steps.append((float(q[i].max()), float(v[i]), float(rewards[i]), float(dones[i])))
                is_over = dones[i] and ("episode" in infos[i] or not has_lives)
                truncated = bool(infos[i].get("TimeLimit.truncated")) or (not is_over and len(steps) >= max_steps)
                if is_over or truncated:
                    games[i] = _Game.of(running.pop(i), model.gamma, truncated)
        yield from (games[i] for i in range(env.num_envs))


def measure_value_bias(model: Any, env: VecEnv, n_episodes: int = 5, roll_on: bool | None = None) -> ValueBias:
    """
    Play greedily, and compare the estimates for the visited states with the discounted returns from them.

    Returns are in the units of training, so ``env`` must be wrapped like the training environment. The last states before a
    truncation have no complete return. To drop just those would favour episodes that terminate, so every episode counts
    with its first states only: those whose return is complete at the earliest truncation.

    :param model: One of our agents, or SB3's DQN or QR-DQN
    :param env: The evaluation environment
    :param n_episodes: Number of episodes; on Atari, of whole games
    :param roll_on: Let episodes run past Gymnasium's ``TimeLimit``, so that all states before it count. The environment
        must go on there as before. Default: only for classic control, toy text, LunarLander and MinAtar in this process.
    """
    gamma, timeless = model.gamma, _is_timeless(env)
    horizon = math.inf if gamma == 1 else math.ceil(math.log(NEGLIGIBLE) / math.log(gamma)) if gamma else 0
    limit = env.get_attr(TIME_LIMIT)[0] if env.has_attr(TIME_LIMIT) else None
    rolls = (timeless if roll_on is None else roll_on) and gamma < 1
    model.policy.set_training_mode(False)
    with _longer_time_limit(env, limit if rolls else None, int(horizon) if rolls else 0), untouched_global_streams():
        games = _games(model, env, MAX_STEPS if limit is None else math.inf)
        played = list(itertools.islice(games, n_episodes))
        while not (timeless or any(game.truncated for game in played)):
            if len(played) >= WITNESS_EPISODES or sum(len(game.rows) for game in played) >= WITNESS_STEPS:
                break
            played.append(next(games))
    ends = [len(game.rows) - horizon for game in played if game.truncated] + ([limit] if limit else [])
    n_complete = int(max(min(ends), 0)) if ends else None
    states = np.concatenate([game.rows[:n_complete] for game in played[:n_episodes]])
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
    :param verbose: As for any SB3 callback
    :param roll_on: The environment goes on past its ``TimeLimit`` as before it, so late states get whole returns.
        Default: True for Gymnasium's classic control, toy text and LunarLander, and for MinAtar and Atari.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv | None = None,
        eval_freq: int = 10_000,
        n_episodes: int = 5,
        log_path: str | Path | None = None,
        n_final_episodes: int | None = None,
        verbose: int = 0,
        roll_on: bool | None = None,
    ) -> None:
        super().__init__(verbose)
        self.eval_env, self.log_path, self.roll_on = eval_env, log_path, roll_on
        self.eval_freq = settings.count("eval_freq", eval_freq)
        self.n_episodes = settings.count("n_episodes", n_episodes)
        self.n_final_episodes = settings.count("n_final_episodes", n_final_episodes or n_episodes)
        self.history: dict[int, ValueBias] = {}
        self._measured: Any = None

    def _init_callback(self) -> None:
        if self.eval_env is None:
            raise ValueError("ValueBiasCallback needs eval_env: an environment of its own, wrapped like the training one.")
        if not any(hasattr(self.model.policy, network) for network in ("q_net", "quantile_net")):
            raise ValueError(f"ValueBiasCallback needs an agent with Q values, not {type(self.model).__name__}.")
        self._env = self.model._wrap_env(self.eval_env)

    def _on_training_start(self) -> None:
        """The history is that of one run: it goes on only where the same model does."""
        step, is_same = self.model.num_timesteps, self._measured is self.model
        self.history = {when: bias for when, bias in self.history.items() if is_same and when <= step}
        self._measured, self._step = self.model, step

    def _on_step(self) -> bool:
        due, self._step = self.num_timesteps // self.eval_freq > self._step // self.eval_freq, self.num_timesteps
        if due and self.num_timesteps < self.model._total_timesteps:
            self._measure(self.n_episodes)
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps not in self.history:
            self._measure(self.n_final_episodes)

    def _measure(self, n_episodes: int) -> None:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self._env)
        step = self.model.num_timesteps
        bias = self.history[step] = measure_value_bias(self.model, self._env, n_episodes, self.roll_on)
        for name, value in {**bias._asdict(), "overestimate": bias.mean_max_q - bias.mean_return}.items():
            if not math.isnan(value):
                self.logger.record(f"value_bias/{name}", value)
        self.logger.dump(step)
        if self.log_path is not None:
            Path(self.log_path).parent.mkdir(parents=True, exist_ok=True)
            with open(self.log_path, "a", newline="") as file:
                header = [] if file.tell() else [("step", *bias._fields)]
                csv.writer(file).writerows([*header, (step, *bias)])
