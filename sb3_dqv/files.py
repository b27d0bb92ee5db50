"""Writing files so that a reader finds either the old content or all of the new."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PathOrStream = str | os.PathLike | io.BufferedIOBase


@contextlib.contextmanager
def atomic_write(path: PathOrStream, suffix: str = "") -> Iterator[Any]:
    """
    Open a binary file that replaces ``path`` only if the block ends without an error.

    :param path: Where to write. An open stream is passed through.
    :param suffix: Added to a path that has none, as SB3 does
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = Path(path)
    if not target.suffix:
        target = target.with_name(target.name + suffix)
    target = target.resolve()  # write through a symbolic link, not over it
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a UTF-8 text file atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())
