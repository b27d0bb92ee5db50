"""Two small tasks of the kind that users bring, on which the classes' bare defaults are scored."""

import gymnasium as gym
import numpy as np
from scipy import stats


class Inventory(gym.Env):
    """
    For 100 days a shop orders 0, 5, ... or 30 items each morning. The shelf holds 40, and demand is Poisson with mean 10.
    An item sells for 30, costs 12, and 1 more for each night in stock. An order costs 60. All money is times `scale`.
    """

    observation_space = gym.spaces.Box(0, 40, (1,), np.float32)
    action_space = gym.spaces.Discrete(7)

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    @staticmethod
    def outcome(stock, action, demand):
        """The evening's stock, and the day's profit."""
        available = np.minimum(stock + 5 * action, 40)
        left = np.maximum(available - demand, 0)
        return left, 30 * (available - left) - 12 * 5 * action - 60 * (action > 0) - left

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.days_left = 0, 100
        return np.float32([self.stock]), {}

    def step(self, action):
        self.stock, profit = self.outcome(self.stock, action, self.np_random.poisson(10))
        self.days_left -= 1
        return np.float32([self.stock]), float(self.scale * profit), False, self.days_left == 0, {}

    @classmethod
    def best_score(cls) -> float:
        """At scale 1, by backward induction."""
        stock, action, demand = np.ogrid[:41, :7, :60]
        (left, profit), values = cls.outcome(stock, action, demand), np.zeros(41)
        for _ in range(100):
            values = ((profit + values[left]) * stats.poisson.pmf(demand, 10)).sum(axis=2).max(axis=1)
        return float(values[0])


class Grid(gym.Env):
    """
    Reach a goal on a 5×5 board within 50 steps. Arriving pays 1, and any other step costs 0.02. The three planes show the
    agent, the goal and the board.
    """

    observation_space = gym.spaces.Box(0, 1, (5, 5, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def _planes(self):
        planes = np.zeros((25, 3), np.uint8)
        planes[self.agent, 0] = planes[self.goal, 1] = planes[:, 2] = 1
        return planes.reshape(5, 5, 3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.agent, self.goal), self.steps_left = self.np_random.choice(25, 2, replace=False), 50
        return self._planes(), {}

    def step(self, action):
        row, column = np.clip(np.add(divmod(self.agent, 5), [(0, 1), (1, 0), (0, -1), (-1, 0)][action]), 0, 4)
        self.agent, self.steps_left = 5 * row + column, self.steps_left - 1
        arrived = bool(self.agent == self.goal)
        return self._planes(), 1.0 if arrived else -0.02, arrived, not arrived and self.steps_left == 0, {}
