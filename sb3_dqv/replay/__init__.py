"""Transition storage: shared frames, n-step returns, priorities."""

from sb3_dqv.replay.buffer import FrameReplayBuffer

__all__ = ["FrameReplayBuffer"]
