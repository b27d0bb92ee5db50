"""
Where the observations of one space are kept.

A slot is ``row * n_envs + env``. Both stores hold the observation and the next observation of every slot.
"""

import math
import sys
from typing import Any

import lz4.block
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

Frames = tuple[bytes, ...]


def holds_frames(space: spaces.Space) -> bool:
    """True for SB3's images and for other pictures: 2-D bytes, float images, stacks of RGB frames."""
    if not isinstance(space, spaces.Box):
        return False
    picture_rank = 2 if space.dtype == np.uint8 else 3
    return is_image_space(space) or (len(space.shape) >= picture_rank and math.prod(space.shape) >= 1024)


def has_images(space: spaces.Space) -> bool:
    """True for a space of pictures, and for a Dict with one among its entries."""
    return any(map(holds_frames, space.values() if isinstance(space, spaces.Dict) else [space]))


def plain_bytes(space: spaces.Space) -> int:
    """The size of one uncompressed observation."""
    if isinstance(space, spaces.Dict):
        return sum(map(plain_bytes, space.values()))
    return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def grow(filled: np.ndarray, n_rows: int) -> np.ndarray:
    """Pad stored rows to a buffer's capacity. Untouched zeros take no memory."""
    if len(filled) >= n_rows:
        return np.require(filled, requirements="W")
    array = np.zeros((n_rows, *filled.shape[1:]), filled.dtype)
    array[: len(filled)] = filled
    return array


class ArrayStore:
    """Plain arrays of shape (rows, n_envs, ...), as in SB3's buffer."""

    compressed_bytes = 0

    def __init__(self, space: spaces.Space, n_rows: int, n_envs: int) -> None:
        shape = get_obs_shape(space)
        self.observations = np.zeros((n_rows, n_envs, *shape), space.dtype)
        self.next_observations = np.zeros(self.observations.shape, space.dtype)

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray | bool:
        """Store one row, and return for each environment whether ``obs`` is where the row before ended."""
        shape = self.observations.shape[1:]
        self.observations[row] = np.asarray(obs).reshape(shape)
        now, before = self.observations[row], self.next_observations[row - 1]
        follows = True if now.tobytes() == before.tobytes() else (now == before).reshape(shape[0], -1).all(axis=1)
        self.next_observations[row] = np.asarray(next_obs).reshape(shape)
        return follows

    def extend(self, row: int, obs: np.ndarray, next_obs: np.ndarray, indices: np.ndarray) -> None:
        """Store the rows of a log that ``indices`` names, which has the shape (rows, n_envs), from ``row`` on."""
        self.observations[row : row + len(indices)] = obs[indices]
        self.next_observations[row : row + len(indices)] = next_obs[indices]

    def take(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations of the slots ``first``, and the next observations of the slots ``last``."""
        flat = (-1, *self.observations.shape[2:])
        return self.observations.reshape(flat).take(first, axis=0), self.next_observations.reshape(flat).take(last, axis=0)

    def state(self, n_filled: int) -> dict[str, Any]:
        return {"observations": self.observations[:n_filled], "next_observations": self.next_observations[:n_filled]}

    def restore(self, state: dict[str, Any]) -> None:
        n_rows = len(self.observations)
        self.observations = grow(state.pop("observations"), n_rows)
        self.next_observations = grow(state.pop("next_observations"), n_rows)


class FrameStore:
    """
    Images as tuples of LZ4-compressed frames, one frame per channel.

    A frame that equals one of the observation before it is the same ``bytes`` object. Frames are matched by content,
    so nothing is assumed about stacking, padding or resets, and Python frees each one when its last slot is overwritten.
    """

    def __init__(self, space: spaces.Space, n_rows: int, n_envs: int) -> None:
        assert space.shape is not None
        self.shape, self.dtype, self.n_envs = space.shape, np.dtype(space.dtype), n_envs
        # The axis that counts frames. Like SB3, take the short axis of an image for its channels.
        self.axis = -1 if len(self.shape) == 3 and self.shape[2] < self.shape[0] else 0
        self.first: list[Frames] = []
        self.last: list[Frames] = []
        self.compressed_bytes = 0  # of all that was ever added, index included
        self._recent: list[dict[bytes, bytes]] = [{} for _ in range(n_envs)]  # raw frame -> compressed frame

    def _pack(self, image: np.ndarray, env: int, previous: Frames) -> Frames:
        if image.shape != self.shape:
            raise ValueError(f"The replay buffer holds images of shape {self.shape}, and was given {image.shape}.")
        planes = image[None] if image.ndim == 2 else image.transpose(2, 0, 1) if self.axis else image
        known, recent, frames = self._recent[env], {}, []
        for plane in planes:
            raw = plane.tobytes()
            frame = known.get(raw)
            if frame is None:
                # The high-compression mode makes frames about a fifth smaller and no slower to unpack.
                frame = known[raw] = lz4.block.compress(raw, mode="high_compression", compression=4)
                self.compressed_bytes += sys.getsizeof(frame) + 16  # the allocator's header and padding
            recent[raw] = frame
            frames.append(frame)
        self._recent[env] = recent
        packed = tuple(frames)
        if packed == previous:
            return previous
        self.compressed_bytes += sys.getsizeof(packed) + 8
        return packed

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """Store one row, and return for each environment whether ``obs`` is where the row before ended."""
        obs, next_obs = (np.asarray(batch, self.dtype) for batch in (obs, next_obs))
        if obs.shape == self.shape:  # SB3's buffer also takes a lone environment's image without a batch axis
            obs, next_obs = obs[None], next_obs[None]
        start = row * self.n_envs
        before = [self.last[start + env - self.n_envs] if self.last else () for env in range(self.n_envs)]
        first = [self._pack(obs[env], env, frames) for env, frames in enumerate(before)]
        last = [self._pack(next_obs[env], env, frames) for env, frames in enumerate(first)]
        self.first[start : start + self.n_envs], self.last[start : start + self.n_envs] = first, last
        self.compressed_bytes += 16 * self.n_envs
        return np.array([old is new for old, new in zip(before, first, strict=True)])

    def extend(self, row: int, obs: np.ndarray, next_obs: np.ndarray, indices: np.ndarray) -> None:
        for offset, of_envs in enumerate(indices):
            self.add(row + offset, obs[of_envs], next_obs[of_envs])

    def take(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations of the slots ``first``, and the next observations of the slots ``last``."""
        images = [self.first[slot] for slot in first.tolist()] + [self.last[slot] for slot in last.tolist()]
        raw = {frame: lz4.block.decompress(frame) for frame in {frame for image in images for frame in image}}
        if self.axis:
            height, width = self.shape[:2]
            planes = [
                np.frombuffer(b"".join([raw[frame] for frame in channel]), self.dtype).reshape(-1, width)
                for channel in zip(*images, strict=True)
            ]
            batch = np.stack(planes, axis=-1).reshape(len(images), height, width, -1)
        else:
            joined = bytearray().join([raw[frame] for image in images for frame in image])
            batch = np.frombuffer(joined, self.dtype).reshape(len(images), *self.shape)
        return batch[: len(first)], batch[len(first) :]

    def state(self, n_filled: int) -> dict[str, Any]:
        # Pickle streams these lists and writes each shared frame once.
        return {"first": self.first, "last": self.last, "compressed_bytes": self.compressed_bytes}

    def restore(self, state: dict[str, Any]) -> None:
        self.first, self.last, self.compressed_bytes = state["first"], state["last"], state["compressed_bytes"]
