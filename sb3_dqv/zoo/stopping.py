"""Callbacks that stop a zoo run at a safe point, and keep its state while it trains."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_dqv.algorithms import ValueAlgorithm
from sb3_dqv.zoo.state import save_state

SAVE_SECONDS = 15 * 60
PATIENCE_SECONDS = 10  # after which another Ctrl-C gives up on an environment that hangs


class StopOnSignal(CallbackList):
    """
    Ends training after the step during which a signal arrived.

    :param callbacks: Evaluations. They can take minutes and change nothing, so a signal cuts them short.
    """

    def __init__(self, callbacks: list[BaseCallback]) -> None:
        super().__init__(callbacks)
        self.signal: int | None = None
        self.interruptible = False
        self._signalled_at = 0.0

    @contextlib.contextmanager
    def listening(self, signals: tuple[int, ...]) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._receive) for number in signals if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
        if self.interruptible or (number == signal.SIGINT and time.monotonic() > self._signalled_at + PATIENCE_SECONDS):
            self.interruptible = False
            raise KeyboardInterrupt

    def _on_step(self) -> bool:
        try:
            self.interruptible = True
            go_on = self.signal is None and super()._on_step()
            self.interruptible = False
        except KeyboardInterrupt:
            go_on = False
        finally:
            self.interruptible = False
        return go_on and self.signal is None

    def _on_training_end(self) -> None:
        if self.signal is None:
            super()._on_training_end()


class KeepState(BaseCallback):
    """
    Saves the run's state every 15 minutes, or every ``save_freq`` steps together with the zoo's usual model checkpoint.

    :param folder: The run's folder
    :param env_name: The zoo's name for the environment
    :param save_freq: Environment steps between two saves, or a negative number
    """

    model: ValueAlgorithm

    def __init__(self, folder: Path, env_name: str, save_freq: int) -> None:
        super().__init__()
        self.folder, self.env_name, self.save_freq = folder, env_name, save_freq

    def _on_training_start(self) -> None:
        self._saved_at = time.monotonic()

    def _on_step(self) -> bool:
        if self.save_freq > 0 and self.num_timesteps % self.save_freq < self.model.n_envs:
            self.model.after_step(lambda: self._save(checkpoint=True))
        elif time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.model.after_step(lambda: self._save(checkpoint=False))
        return True

    def _save(self, checkpoint: bool) -> None:
        try:
            save_state(self.model, self.folder, self.env_name)
            if checkpoint:
                self.model.save(self.folder / f"rl_model_{self.num_timesteps}_steps.zip")
        except OSError as error:  # a full disk may be cleared by the next time
            print(f"Could not save the state at step {self.num_timesteps}; training goes on. {error}", file=sys.stderr)
        self._saved_at = time.monotonic()
