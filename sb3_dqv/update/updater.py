"""A whole update: convert the batch once, compute both targets, then fit Q and V."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.utils import obs_as_tensor

from sb3_dqv.networks import is_plain, make_preprocessor
from sb3_dqv.policies import DQVPolicy
from sb3_dqv.update import cores
from sb3_dqv.update.batch import Outcomes
from sb3_dqv.update.regression import Fit, regress
from sb3_dqv.update.runners import Runner, make_runner

# Parameters times batch size. Below it, handing work to another thread costs more than it saves.
WORTH_A_THREAD = 3_000_000

Targets = Callable[["Updater", Outcomes], tuple[th.Tensor, ...]]


class Updater:
    """
    Runs and trains the networks of a policy. It holds no state of its own that a saved model would need.

    :param policy: The networks and their optimisers
    :param targets: Computes the target of Q, and of V if there is one
    """

    q_net: Runner
    v_net: Runner
    q_net_target: Runner
    v_net_target: Runner

    def __init__(self, policy: DQVPolicy, targets: Targets) -> None:
        self.policy, self._targets, self.device = policy, targets, policy.device
        self.plain = all(map(is_plain, policy.children()))
        for name, network in policy.named_children():
            if name.endswith(("_net", "_net_target")):
                setattr(self, name, make_runner(network, self.plain))  # type: ignore[arg-type]
        self._prepare = make_preprocessor(policy.observation_space, policy.normalize_images) if self.plain else lambda x: x
        self._first_action = int(policy.action_space.start)
        self._both: cores.Both | None = None

    @contextlib.contextmanager
    def sharing_cores(self, batch_size: int) -> Iterator[None]:
        """Within the block, fit Q and V side by side if they are independent and large enough to gain from it."""
        independent = self.plain and self.policy.with_v and set(self.q_net.parameters).isdisjoint(self.v_net.parameters)
        large = batch_size > 1 and batch_size * sum(p.numel() for p in self.q_net.parameters) >= WORTH_A_THREAD
        with contextlib.ExitStack() as stack:
            if independent and large and self.device.type == "cpu" and th.get_num_threads() > 1:
                self._both = stack.enter_context(cores.two_teams())
                stack.callback(setattr, self, "_both", None)
            yield

    def q_values(self, obs: Any) -> th.Tensor:
        """Q for observations that come straight from the training environment, and so need none of ``predict``'s checks."""
        with th.no_grad():
            return self.q_net(self._prepare(obs_as_tensor(obs, self.device)))

    def _targets_of(self, outcomes: Outcomes) -> tuple[th.Tensor, ...]:
        with th.no_grad():
            return self._targets(self, outcomes._replace(next_states=self._prepare(outcomes.next_states)))

    def update(self, samples: Any, gamma: float, loss: str, max_grad_norm: float) -> tuple[Fit, ...]:
        """
        Take one step of Q and one of V.

        :param samples: A batch from any SB3 replay buffer
        """
        discounts = (1 - samples.dones).mul_(gamma if samples.discounts is None else samples.discounts)
        outcomes = Outcomes(samples.rewards, discounts, samples.next_observations, getattr(samples, "next_masks", None))
        if self.policy.training:  # targets use no dropout, and must not move batch-norm statistics
            self.policy.set_training_mode(False)
        if self._both is None:
            targets = self._targets_of(outcomes)
        else:
            middle = len(discounts) // 2
            halves = (partial(self._targets_of, outcomes.rows(rows)) for rows in (slice(middle), slice(middle, None)))
            targets = tuple(map(th.cat, zip(*self._both(*halves), strict=True)))

        states, actions = self._prepare(samples.observations), samples.actions.long()
        if self._first_action:
            actions = actions - self._first_action
        how = (getattr(samples, "weights", None), loss, max_grad_norm)
        jobs = [partial(regress, self.q_net, self.policy.optimizer, states, actions, targets[0], *how)]
        if self.policy.with_v:
            jobs.append(partial(regress, self.v_net, self.policy.v_optimizer, states, None, targets[1], *how))
        if not self.plain:
            self.policy.set_training_mode(True)
        return self._both(*jobs) if self._both else tuple(job() for job in jobs)
