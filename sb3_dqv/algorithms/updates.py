"""Updates from the replay buffer, and what ``learn`` and ``learn_offline`` both do around them."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import update_learning_rate

from sb3_dqv.algorithms.clock import BETA, V_RATE
from sb3_dqv.algorithms.model import Model
from sb3_dqv.errors import DivergenceError
from sb3_dqv.learning import Batch, Networks
from sb3_dqv.learning.batch import as_column
from sb3_dqv.learning.losses import LOSSES, conservative
from sb3_dqv.networks.centering import fit_centering
from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.streams import borrowed_global_streams, global_streams

UPDATES_PER_READING = 100  # reading a loss makes a GPU wait, so losses are logged and checked this seldom


class Updates(Model):
    """The part of ``ValueAlgorithm`` that hands batches to the learner, with the methods that an algorithm overrides."""

    @abstractmethod
    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        """The target of Q, then that of V if there is one, each of shape (batch, 1). No gradient flows through them."""

    def q_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """One number per transition, from Q's values of all actions, of shape (batch, n_actions)."""
        return LOSSES[self.loss](values.gather(1, batch.actions), targets, batch.unit)

    def v_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """One number per transition, from V's values, of shape (batch, 1)."""
        return LOSSES[self.loss](values, targets, batch.unit)

    def offline_q_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        """What :meth:`learn_offline` uses for :meth:`q_loss`. Nothing there would correct Q on actions that the log lacks."""
        return as_column(self.q_loss(values, targets, batch)) + self.conservatism * conservative(
            values, batch.actions, batch.unit
        )

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates on batches from the replay buffer."""
        policy, buffer, priorities = self.policy, self.replay_buffer, None
        self._update_learning_rate(policy.optimizer)
        if self.v_learning_rate is not None:
            update_learning_rate(policy.v_optimizer, self.v_lr_schedule(self._progress(V_RATE)))
        elif self.has_v:
            self._update_learning_rate(policy.v_optimizer)
        if isinstance(buffer, FrameReplayBuffer):
            if buffer.n_usable == 0 < buffer.size():
                return
            if (priorities := buffer.priorities) is not None:
                buffer.beta = 1 - (1 - self.priority_beta) * self._progress(BETA)
        if policy.center_images:
            fit_centering(policy, buffer, self._n_updates, gradient_steps)
        for _ in range(gradient_steps):
            samples: Any = buffer.sample(batch_size, env=self._vec_normalize_env)
            td_errors = self.learner.update(self, samples, self.offline_q_loss if self._is_offline else None)
            if priorities is not None:
                priorities.update(samples.slots, td_errors().cpu().numpy()[:, 0])
            self._n_updates += 1
            if self.learner.n_unread >= UPDATES_PER_READING:
                self._log_losses()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if not self._in_learn:
            self._log_losses()

    def _log_losses(self) -> None:
        """Log the means since the last reading, and stop if they are not finite."""
        summaries = self.learner.read_losses()
        for name, (loss, mean) in summaries.items():
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"Training diverged: the loss of {name.upper()} is non-finite ({loss}) by step {self.num_timesteps}. "
                    "Try a lower learning rate, or smaller rewards and observations."
                )
            self.logger.record(f"train/{name}_loss", loss)
            self.logger.record(f"train/mean_{name}", mean)
        if summaries:
            self.logger.record("train/loss", sum(loss for loss, _ in summaries.values()))

    def dump_logs(self) -> None:
        self._log_losses()
        super().dump_logs()

    def _starts_afresh(self, reset_num_timesteps: bool | None) -> bool:
        """The rule of both ``learn`` and ``learn_offline``: by default, only a run with ``schedule_steps`` goes on."""
        return self.schedule_steps is None if reset_num_timesteps is None else reset_num_timesteps

    def _prepare_training(self) -> ReplayBuffer:
        """Apply the settings as they are now: the user may have changed any since the last call."""
        self._check_hyperparameters()
        self._setup_schedules()
        if self.precision != self.learner.wanted_precision:
            self.chosen_precision = self.learner.choose_precision(self.precision, self.policy)
        return self._take_buffer(self.replay_buffer)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        own_streams = self._saved_streams if self.num_timesteps else None
        self._saved_streams = self._streams_at_stop = None
        with borrowed_global_streams(own_streams), self.learner.training(self.policy, self.batch_size):
            self._in_learn = True
            try:
                yield
            finally:
                self._in_learn, self._streams_at_stop = False, global_streams()
                self._saved_streams = own_streams and self._streams_at_stop
