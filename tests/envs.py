"""Small environments whose exact values are known. Importing this registers them, also as ``--gym-packages envs``."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# The small MDP: NEXT[s, a] is the next state, and -1 ends the episode.
NEXT = np.array([[1, 2], [2, -1], [0, -1]])
REWARD = np.array([[0.0, 0.3], [0.5, -0.4], [-0.2, 0.8]])
GAMMA = 0.8
LEGAL = np.array([[True, True], [True, True], [True, False]])  # forbids the best action of all


def exact_values(algorithm, legal=None):
    """Q and V at each algorithm's fixed point under uniform play, by iterating its equations on tables."""
    legal = np.ones((3, 2), bool) if legal is None else legal
    discount = GAMMA * (NEXT >= 0)
    q, v = np.zeros((3, 2)), np.zeros(3)
    for _ in range(500):
        by_max = REWARD + discount * np.where(legal, q, -np.inf).max(axis=1)[NEXT]
        by_v = REWARD + discount * v[NEXT]
        q = by_max if algorithm in ("DDQN", "DeepQ") else by_v
        v = ((by_v if algorithm == "DQV" else by_max) * legal).sum(axis=1) / legal.sum(axis=1)
    return q, v


class SmallMDP(gym.Env):
    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        reward, state = REWARD[self.state, action], NEXT[self.state, action]
        self.state = max(int(state), 0)
        return self.state, float(reward), bool(state < 0), False, {}


class MaskedMDP(SmallMDP):
    def action_masks(self):
        return LEGAL[self.state]

    def step(self, action):
        assert LEGAL[self.state, action], "a masked action was played"
        return super().step(action)


class Walk(gym.Env):
    """Deterministic, with episodes of seven steps. At its ``at``-th step it misbehaves as ``fault`` says."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, fault=None, at=0, image=False, action_space=None, render_mode=None):
        self.fault, self.at, self.image, self.n_steps, self.render_mode = fault, at, image, 0, render_mode
        self.observation_space = spaces.Box(0, 255, (2, 36, 36), np.uint8) if image else spaces.Box(-9, 9, (2,))
        self.action_space = action_space or spaces.Discrete(3)
        self.actions = []

    def _obs(self):
        if self.image:
            return np.full((2, 36, 36), np.array([self.t * 30, 120 + self.x * 15])[:, None, None], np.uint8)
        return np.array([self.t, self.x], np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = self.x = 0
        return self._obs(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(int(action))
        self.t, self.n_steps = self.t + 1, self.n_steps + 1
        self.x += int(action - self.action_space.start) % 3 - 1
        obs, reward = self._obs(), self.x / 7
        fault = self.fault if self.n_steps == self.at else None
        if fault == "reward":
            reward = np.nan
        elif fault == "observation":
            obs[1] = np.inf
        elif fault == "bug":
            raise ValueError("a bug in the environment")
        elif fault:
            os.kill(os.getpid(), getattr(signal, fault))
        return obs, reward, self.t == 7, False, {}


class Treadmill(gym.Env):
    """Pays 1 a step and never ends, so that every true return is 1 / (1 - γ). It may cut itself off."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, truncate_at=None, terminate_at=None):
        self.truncate_at, self.terminate_at = truncate_at, terminate_at

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), 1.0, self.t == self.terminate_at, self.t == self.truncate_at, {}


class Lottery(gym.Env):
    """Half of its episodes pay 1 and end at their third step. The others pay nothing, and it truncates them at their fifth."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.wins = 0, self.np_random.random() < 0.5
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        won = bool(self.wins and self.t == 3)
        return np.zeros(1, np.float32), float(won), won, self.t == 5, {}


class OneLegal(Treadmill):
    """Pays 1 for the only legal one of its 50 actions, in ten steps. It tells which by a method, or in its info."""

    action_space = spaces.Discrete(50)

    def __init__(self, by="method"):
        super().__init__(terminate_at=10)
        self.by = by
        if by == "method":
            self.action_masks = lambda: np.arange(50) == self.t

    def _info(self):
        return {"action_mask": np.arange(50) == self.t} if self.by == "info" else {}

    def reset(self, **kwargs):
        return super().reset()[0], self._info()

    def step(self, action):
        reward, (obs, _, *ends, _) = float(action == self.t), super().step(action)
        return obs, reward, *ends, self._info()


class Spaced(gym.Env):
    """Random observations from any space."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t, self.last_action = self.t + 1, action
        return self.observation_space.sample(), float(np.sum(action) == 1), self.t == 9, False, {}


gym.register("Walk-v0", "envs:Walk", disable_env_checker=True)
gym.register("MaskedMDP-v0", "envs:MaskedMDP", max_episode_steps=4)
gym.register("Broken-v0", "envs:Walk", kwargs={"fault": "bug", "at": 20})
gym.register("OneLegal-v0", "envs:OneLegal")
gym.register("Treadmill-v0", "envs:Treadmill")
