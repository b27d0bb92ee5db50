"""The default replay buffer."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import migrations, settings
from sb3_dqv.callers import calling_frames
from sb3_dqv.errors import check_version
from sb3_dqv.replay import memory
from sb3_dqv.replay.logs import Log
from sb3_dqv.replay.priorities import Priorities
from sb3_dqv.replay.stores import ArrayStore, FrameStore, grow, holds_frames, plain_bytes

BUFFER_FORMAT = 2
NEXT_MASK_KEY = "next_action_mask"  # in a transition's info; see FrameReplayBuffer.add
PROJECTION_INTERVAL = 1000  # transitions between two projections of the compressed size
COLUMN_BYTES = 18  # of a transition, without its observations
COLUMNS = ("actions", "rewards", "dones", "timeouts", "continues", "usable", "next_masks")


class Samples(ReplayBufferSamples):
    """SB3's samples, with what priorities and masks add as attributes."""

    slots: np.ndarray | None = None
    weights: th.Tensor | None = None
    masks: th.Tensor | None = None  # the actions that are known to have been legal
    next_masks: th.Tensor | None = None

    def _replace(self, **fields: Any) -> Any:
        changed = super()._replace(**fields)
        vars(changed).update(vars(self))
        return changed


class DictSamples(Samples, DictReplayBufferSamples):  # type: ignore[misc]
    """The same for Dict observations."""


def _calling_model() -> OffPolicyAlgorithm | None:
    """SB3's algorithms tell their buffer neither their discount nor the length of their run."""
    owners = (frame.f_locals.get("self") for frame in calling_frames())
    return next((owner for owner in owners if isinstance(owner, OffPolicyAlgorithm)), None)


class FrameReplayBuffer(ReplayBuffer):
    """
    A replay buffer that keeps each image frame once, compressed without loss, and all else in plain arrays.

    It takes any observation space that SB3 does, and also serves as ``replay_buffer_class`` of SB3's DQN and QR-DQN.

    :param buffer_size: Capacity in transitions, over all environments
    :param observation_space: Observation space
    :param action_space: Action space
    :param device: Where samples go
    :param n_envs: Number of parallel environments
    :param optimize_memory_usage: Has no effect: frames are always shared
    :param handle_timeout_termination: Bootstrap after a time limit
    :param n_steps: Length of the returns. They end early at an episode's end, a reset, or the newest transition.
    :param gamma: Discount of n-step returns. Default: that of the model that uses the buffer.
    """

    n_logged = 0  # transitions that came from logs

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        n_rows = max(settings.count("buffer_size", buffer_size) // n_envs, 1)
        # ReplayBuffer's own constructor would allocate every image in full.
        BaseBuffer.__init__(self, n_rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = settings.count("n_steps", n_steps)
        self.follows_model = gamma is None
        self.gamma = getattr(_calling_model(), "gamma", None) if gamma is None else settings.real("gamma", gamma)
        self.rng = np.random.default_rng(np.random.randint(2**31))
        self.priorities: Priorities | None = None
        self.beta = 1.0
        self._n_added = self._n_unusable = 0

        self._row_bytes = n_envs * (
            COLUMN_BYTES + sum(2 * plain_bytes(s) for s in self._spaces().values() if not holds_frames(s))
        )
        memory.require_memory(n_rows * n_envs, n_rows * n_envs * COLUMN_BYTES)
        self._stores = self._make_stores()
        self.actions = np.zeros((n_rows, n_envs, self.action_dim), self._maybe_cast_dtype(action_space.dtype))
        self.rewards = np.zeros((n_rows, n_envs), np.float32)
        self.dones = np.zeros((n_rows, n_envs), bool)
        self.timeouts = np.zeros((n_rows, n_envs), bool)
        self.continues = np.zeros((n_rows, n_envs), bool)  # may a return run on into the next row?
        self.usable = np.zeros((n_rows, n_envs), bool)
        self.next_masks: np.ndarray | None = None

    def _spaces(self) -> dict[Any, spaces.Space]:
        space = self.observation_space
        return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}

    def _make_stores(self) -> dict[Any, ArrayStore | FrameStore]:
        # Arrays take memory only as they fill, but the kernel refuses one that could never be filled.
        self._n_rows_that_fit = min(self.buffer_size, max(memory.total_bytes() // self._row_bytes, 1))
        return {
            key: (FrameStore if holds_frames(space) else ArrayStore)(space, self._n_rows_that_fit, self.n_envs)
            for key, space in self._spaces().items()
        }

    def _arrays(self, name: str) -> Any:
        arrays = {key: getattr(store, name) for key, store in self._stores.items() if isinstance(store, ArrayStore)}
        if not arrays:
            raise AttributeError(f"Images are stored compressed, so there is no array `{name}`. Use sample().")
        return arrays.get(None, arrays)

    observations = property(lambda self: self._arrays("observations"))
    next_observations = property(lambda self: self._arrays("next_observations"))

    @property
    def n_usable(self) -> int:
        """The number of transitions that can be sampled."""
        return self.size() * self.n_envs - self._n_unusable

    def prioritize(self, alpha: float | None) -> None:
        """Sample in proportion to |TD error| ** alpha from now on, or uniformly if ``alpha`` is None."""
        if alpha is None:
            self.priorities = None
        elif self.priorities is None or self.priorities.alpha != alpha:
            self.priorities = Priorities(self.buffer_size * self.n_envs, alpha)
            self._fill_priorities(self.usable[: self.size()].reshape(-1))

    def _fill_priorities(self, values: np.ndarray, first_slot: int = 0) -> None:
        assert self.priorities is not None
        for start in range(0, len(values), 10_000):  # in pieces, as the tree copies 32 values for each
            piece = values[start : start + 10_000]
            self.priorities.tree.set(first_slot + np.arange(start, start + len(piece)), piece)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        next_masks: np.ndarray | None = None,
    ) -> None:
        """
        Store one step of every environment.

        :param next_masks: Legal actions in the next states. Default: each ``info["next_action_mask"]``, where there is one.
            A row without any legal action is no transition, and is never sampled.
        """
        row = self.pos
        if row == self._n_rows_that_fit:
            raise MemoryError(
                f"The replay buffer has filled this machine's memory. Lower buffer_size to under {row * self.n_envs:,}."
            )
        if next_masks is None and NEXT_MASK_KEY in infos[0]:
            next_masks = np.array([info[NEXT_MASK_KEY] for info in infos])
        goes_on: Any = True
        for key, store in self._stores.items():
            goes_on &= store.add(row, obs, next_obs) if key is None else store.add(row, obs[key], next_obs[key])
        self.actions[row] = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        if self.full and self._n_unusable:
            self._n_unusable -= int((~self.usable[row]).sum())
        if next_masks is None and self.next_masks is None:
            self.usable[row] = True
        else:
            self._add_masks(row, next_masks)
            goes_on &= self.usable[row]
        # Until now the newest row said whether it may be continued at all; see cut().
        if goes_on is not True:
            self.continues[row - 1] &= goes_on
        np.logical_not(done, out=self.continues[row])
        if self.priorities is not None:
            self.priorities.add(np.arange(row * self.n_envs, (row + 1) * self.n_envs), self.usable[row])
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        self._n_added += self.n_envs
        if not self.full and self._n_added % PROJECTION_INTERVAL < self.n_envs:
            model = _calling_model()
            self.expect(self.buffer_size * self.n_envs if model is None else model._total_timesteps - model.num_timesteps)

    def check_room_for_logs(self, lengths: list[int]) -> None:
        """Refuse logs of these lengths if storing them would drop anything."""
        n_rows = sum(-(-length // self.n_envs) for length in lengths)
        if n_rows and self.size() + n_rows > self.buffer_size:
            raise ValueError(
                f"{sum(lengths):,} transitions do not fit a replay buffer of {self.buffer_size * self.n_envs:,} that holds "
                f"{self.size() * self.n_envs:,}. Raise buffer_size to {(self.size() + n_rows) * self.n_envs:,} or more. "
                "Nothing was stored."
            )
        self.expect(n_rows * self.n_envs)

    def add_log(self, log: Log) -> None:
        """Store a log, one stretch of it for each environment. No return runs into it, out of it or between stretches."""
        n = len(log.actions)
        self.check_room_for_logs([n])
        n_rows = -(-n // self.n_envs)
        places = np.arange(n_rows * self.n_envs).reshape(self.n_envs, n_rows).T
        indices, rows = places.clip(max=n - 1), slice(self.pos, self.pos + n_rows)
        for key, store in self._stores.items():
            store.extend(self.pos, log.observations[key], log.next_observations[key], indices)
        self.cut()
        self.actions[rows], self.rewards[rows], self.dones[rows] = (
            log.actions[indices, None],
            log.rewards[indices],
            log.dones[indices],
        )
        self.timeouts[rows] = log.timeouts[indices] & self.handle_timeout_termination
        self.continues[rows], self.usable[rows] = log.continues()[indices], places < n
        if log.next_masks is not None:
            self._keep_masks(log.next_masks.shape[1])
        if self.next_masks is not None:
            self.next_masks[rows] = True if log.next_masks is None else log.next_masks[indices]
        if self.priorities is not None:
            self._fill_priorities(self.priorities.highest * self.usable[rows].reshape(-1), self.pos * self.n_envs)
        self._n_unusable += places.size - n
        self._n_added += places.size
        self.n_logged += n
        self.pos, self.full = rows.stop % self.buffer_size, rows.stop == self.buffer_size
        self.cut()

    def _keep_masks(self, n_actions: int) -> None:
        if self.next_masks is None:
            self._row_bytes += self.n_envs * n_actions
            self.next_masks = np.zeros((self.buffer_size, self.n_envs, n_actions), bool)
            self.next_masks[: self.size()] = True

    def _add_masks(self, row: int, masks: np.ndarray | None) -> None:
        if masks is not None:
            self._keep_masks(masks.shape[1])
        assert self.next_masks is not None
        self.next_masks[row] = True if masks is None else masks
        self.usable[row] = self.next_masks[row].any(axis=1)
        self._n_unusable += int((~self.usable[row]).sum())

    def expect(self, n_transitions: int) -> None:
        """Raise ``MemoryError`` if that many more will not fit. Images count once there are some to show their size."""
        compressed = sum(store.compressed_bytes for store in self._stores.values())
        per_row = self._row_bytes + compressed / max(self._n_added, 1) * self.n_envs
        n_rows = min(self.size() + max(n_transitions, 0) // self.n_envs, self.buffer_size)
        memory.require_memory(n_rows * self.n_envs, n_rows * per_row, held=self.size() * per_row)

    def cut(self) -> None:
        """End every return at the newest transition, because the environments are about to be reset."""
        self.continues[self.pos - 1] = False

    def reset(self) -> None:
        super().reset()
        self._stores = self._make_stores()
        self._n_added = self._n_unusable = self.n_logged = 0
        if self.priorities is not None:
            self.priorities = Priorities(self.buffer_size * self.n_envs, self.priorities.alpha)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """
        Draw transitions with replacement.

        :param batch_size: How many
        :param env: Normalises observations and rewards, if given
        """
        if self.n_usable == 0:
            raise ValueError("The replay buffer holds no transition to sample.")
        if self.priorities is not None:
            slots, weights = self.priorities.draw(batch_size, self.n_usable, self.beta, self.rng)
            samples = self.take(slots, env)
            samples.weights = self._tensor(weights[:, None])
            return samples
        n_slots = self.size() * self.n_envs
        slots = self.rng.integers(n_slots, size=batch_size)
        while self._n_unusable and (rejected := ~self.usable.take(slots)).any():
            slots[rejected] = self.rng.integers(n_slots, size=rejected.sum())
        return self.take(slots, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        return self.take(batch_inds * self.n_envs + self.rng.integers(self.n_envs, size=len(batch_inds)), env)

    def take(self, slots: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """The transitions that start in the given slots, each ``row * n_envs + env``."""
        if self.n_steps == 1:
            last, rewards, discounts = slots, self._normalize_reward(self.rewards.take(slots)[:, None], env), None
        else:
            last, rewards, discounts = self._returns(slots, env)
        pairs = {key: store.take(slots, last) for key, store in self._stores.items()}
        obs, next_obs = pairs[None] if None in pairs else ({key: pair[i] for key, pair in pairs.items()} for i in (0, 1))
        terminal = self.dones.take(last) & ~self.timeouts.take(last)
        samples: Any = (Samples if None in pairs else DictSamples)(
            observations=self._tensor(self._normalize_obs(obs, env)),
            actions=self._tensor(self.actions.reshape(-1, self.action_dim).take(slots, axis=0)),
            next_observations=self._tensor(self._normalize_obs(next_obs, env)),
            dones=self._tensor(terminal.astype(np.float32)[:, None]),
            rewards=self._tensor(rewards),
            discounts=None if discounts is None else self._tensor(discounts),
        )
        samples.slots = slots
        if self.next_masks is not None:
            next_masks = self.next_masks.reshape(-1, self.next_masks.shape[2])
            # A state's mask was stored with the transition before. Where there is none, only the action taken is known.
            before = slots - self.n_envs
            is_known = self.continues.take(before) & (slots // self.n_envs != self.pos)
            masks = next_masks[before] & is_known[:, None]
            masks[np.arange(len(slots)), self.actions.take(slots) - self.action_space.start] = True  # type: ignore[attr-defined]
            samples.masks, samples.next_masks = self._tensor(masks), self._tensor(next_masks[last])
        return samples

    def _returns(self, slots: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last slot, the return and the discount of each n-step transition."""
        if self.follows_model and (model := _calling_model()) is not None:
            self.gamma = model.gamma
        if self.gamma is None:
            raise ValueError("n-step returns need a discount, and no model uses this buffer. Pass gamma.")
        steps = np.arange(self.n_steps)
        window = (slots[:, None] + steps * self.n_envs) % self.rewards.size  # (batch, n_steps)
        goes_on = self.continues.take(window) & (window // self.n_envs != (self.pos - 1) % self.buffer_size)
        goes_on[:, -1] = False
        n_further = goes_on.argmin(axis=1)[:, None]
        rewards = self._normalize_reward(self.rewards.take(window), env)
        returns = np.where(steps <= n_further, rewards * self.gamma**steps, 0).sum(axis=1, keepdims=True)
        last = (slots + n_further[:, 0] * self.n_envs) % self.rewards.size
        return last, returns.astype(np.float32), (self.gamma ** (n_further + 1)).astype(np.float32)

    def _tensor(self, array: Any) -> Any:
        if isinstance(array, dict):
            return {key: self._tensor(entry) for key, entry in array.items()}
        # Images travel as bytes, and no copy to a device waits for it.
        tensor = th.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "format_version": BUFFER_FORMAT}
        state.update({name: state[name][: self.size()] for name in COLUMNS if state[name] is not None})
        state["_stores"] = {key: store.state(self.size()) for key, store in self._stores.items()}
        if self.priorities is not None:
            leaves = self.priorities.tree.leaves[: self.size() * self.n_envs]
            state["priorities"] = (self.priorities.alpha, self.priorities.highest, leaves)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("The replay buffer", state["format_version"], BUFFER_FORMAT)
        state = migrations.buffer_state(state)
        self.__dict__.update(state)
        self.__dict__.update({name: grow(state[name], self.buffer_size) for name in COLUMNS if state[name] is not None})
        self._stores = self._make_stores()
        for key, store in self._stores.items():
            store.restore(state["_stores"][key])
        if state["priorities"] is not None:
            alpha, highest, leaves = state["priorities"]
            self.priorities = Priorities(self.buffer_size * self.n_envs, alpha)
            self.priorities.highest = highest
            self._fill_priorities(leaves)
