"""Finding what SB3 has at hand but does not pass on: the environment to ``predict``, and the model to its buffer."""

import sys
from collections.abc import Iterator
from types import FrameType

DEPTH = 8  # room for the overrides and wrappers that users put between SB3 and us


def calling_frames() -> Iterator[FrameType]:
    """The frames of the calls that led to our caller, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(DEPTH):
        if frame is None:
            return
        yield frame
        frame = frame.f_back
