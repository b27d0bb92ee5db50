"""Proportional priorities (Schaul et al., 2016)."""

import numpy as np

FAN_OUT = 32  # a wide tree has few levels, and each level costs a handful of NumPy calls
ERROR_FLOOR = 0.01  # keeps every transition in play, and bounds its importance weight


class SumTree:
    """Non-negative values from which to draw indices in proportion."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first; each level has shape (parents, FAN_OUT)
        while not self._levels or size > 1:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, indices: np.ndarray, values: np.ndarray) -> None:
        # Parents are summed anew, not adjusted, so that rounding errors never pile up.
        for level in self._levels:
            level.reshape(-1)[indices] = values
            indices = indices // FAN_OUT
            values = level[indices].sum(axis=1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The indices at which the running sum passes these fractions, in [0, 1), of the total."""
        rows = np.arange(len(fractions))
        nodes = np.zeros(len(fractions), dtype=np.int64)
        remainder = fractions * self.total
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(axis=1)
            # Rounding must not carry a draw past the last child that has any weight.
            remainder = remainder.clip(0, np.nextafter(ends[:, -1], 0))
            child = (ends > remainder[:, None]).argmax(axis=1)
            remainder = remainder - (ends[rows, child] - children[rows, child])
            nodes = nodes * FAN_OUT + child
        return nodes


class Priorities:
    """
    The sampling probabilities of a buffer's slots.

    :param size: Number of slots
    :param alpha: Exponent of the TD error; 0 samples uniformly
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.tree = SumTree(size)
        self.alpha = alpha
        self.highest = 1.0

    def add(self, slots: np.ndarray, usable: np.ndarray) -> None:
        """Give new transitions the highest priority so far, so that they are seen soon."""
        self.tree.set(slots, self.highest * usable)

    def update(self, slots: np.ndarray, td_errors: np.ndarray) -> None:
        values = (np.abs(td_errors, dtype=np.float64) + ERROR_FLOOR) ** self.alpha
        if np.isfinite(values).all():  # otherwise the run has diverged, which the algorithm reports
            self.tree.set(slots, values)
            self.highest = max(self.highest, float(values.max()))

    def draw(self, batch_size: int, n_usable: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """
        Draw slots, one from each equal share of the total priority, with their importance weights (N·P)^-β.

        The weights are not divided by the batch's largest. That divisor depends on what was drawn, so it would leave
        V's average over actions biased even at β = 1.
        """
        slots = self.tree.find((np.arange(batch_size) + rng.random(batch_size)) / batch_size)
        return slots, ((n_usable * self.tree.leaves[slots] / self.tree.total) ** -beta).astype(np.float32)
