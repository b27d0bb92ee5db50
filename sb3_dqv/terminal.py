"""Outliving the terminal, or the pipe, that a run prints to."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any


def stop_signals() -> tuple[int, ...]:
    """Ctrl-C, a request to end, and a closed terminal unless ``nohup`` says to ignore that. Windows has no signal for it."""
    hangup: Any = getattr(signal, "SIGHUP", None)
    closes = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN
    return (signal.SIGINT, signal.SIGTERM, *([hangup] if closes else []))


class _Forgiving:
    """A text stream that goes on into nothing once nobody reads it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: str, *args: str) -> Any:
        try:
            return getattr(self._stream, method)(*args)
        except OSError:
            with open(os.devnull, "w") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())
            return getattr(self._stream, method)(*args)

    def write(self, text: str) -> int:
        return self._attempt("write", text)

    def flush(self) -> None:
        self._attempt("flush")


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    """Within the block, printing to a closed terminal or pipe raises no error."""
    out: Any = _Forgiving(sys.stdout)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(_Forgiving(sys.stderr)):
        try:
            yield
        finally:
            out.flush()
