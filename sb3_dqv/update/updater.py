"""A whole update: convert the batch once, compute both targets, then fit Q and V."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch as th
from stable_baselines3.common.utils import obs_as_tensor, update_learning_rate

from sb3_dqv.networks import is_plain
from sb3_dqv.policies import DQVPolicy
from sb3_dqv.update import cores
from sb3_dqv.update.batch import Outcomes
from sb3_dqv.update.regression import Fit, regress, summarize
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
        cores.keep_freed_memory()
        self.plain = all(map(is_plain, policy.children()))
        for name, network in policy.named_children():
            if name.endswith(("_net", "_net_target")):
                setattr(self, name, make_runner(network, self.plain))  # type: ignore[arg-type]
        self._prepare = policy.q_net.preprocessor() if self.plain else lambda x: x
        self._first_action = int(policy.action_space.start)
        self._helper: ThreadPoolExecutor | None = None
        self.v_rate = 0.0  # for V's next step. Its optimiser may still be busy with the last.
        self._v_may_lag = False
        self._v_step: Future | None = None
        self._q_fits: list[Fit] = []
        self._v_fits: list[Fit] = []

    @contextlib.contextmanager
    def sharing_cores(self, batch_size: int, v_may_lag: bool) -> Iterator[None]:
        """
        Within the block, fit Q and V side by side if they are independent and large enough to gain from it.

        :param v_may_lag: Let V's step run on while the agent acts, which needs only Q. The results are the same.
        """
        independent = self.plain and self.policy.with_v and set(self.q_net.parameters).isdisjoint(self.v_net.parameters)
        large = batch_size > 1 and batch_size * sum(p.numel() for p in self.q_net.parameters) >= WORTH_A_THREAD
        with contextlib.ExitStack() as stack:
            if independent and large and self.device.type == "cpu" and th.get_num_threads() > 1:
                self._helper, self._v_may_lag = stack.enter_context(cores.second_team()), v_may_lag
                stack.callback(setattr, self, "_helper", None)
            yield
            self.settle()

    def q_values(self, obs: Any) -> th.Tensor:
        """Q for observations that come straight from the training environment, and so need none of ``predict``'s checks."""
        with th.no_grad():
            return self.q_net(self._prepare(obs_as_tensor(obs, self.device)))

    def _targets_of(self, outcomes: Outcomes) -> tuple[th.Tensor, ...]:
        with th.no_grad():
            return self._targets(self, outcomes._replace(next_states=self._prepare(outcomes.next_states)))

    def update(self, samples: Any, gamma: float, loss: str, max_grad_norm: float) -> Fit:
        """
        Take one step of Q and one of V, and return Q's. V's may still be under way; see :meth:`settle`.

        :param samples: A batch from any SB3 replay buffer
        """
        discounts = (1 - samples.dones).mul_(gamma if samples.discounts is None else samples.discounts)
        outcomes = Outcomes(samples.rewards, discounts, samples.next_observations, getattr(samples, "next_masks", None))
        states, actions = self._prepare(samples.observations), samples.actions.long()
        if self._first_action:
            actions = actions - self._first_action
        if self.policy.training:  # targets use no dropout, and must not move batch-norm statistics
            self.policy.set_training_mode(False)
        targets = self._start_targets(outcomes)
        if not self.plain:
            self.policy.set_training_mode(True)
        how = (getattr(samples, "weights", None), loss, max_grad_norm)

        def fit_v(rate: float = self.v_rate) -> None:
            update_learning_rate(self.policy.v_optimizer, rate)
            trace = self.v_net.trace(states)
            self._v_fits.append(regress(self.v_net, self.policy.v_optimizer, trace, None, targets(1), *how))

        if self._helper:
            self._v_step = self._helper.submit(fit_v)
        trace = self.q_net.trace(states)
        self._q_fits.append(regress(self.q_net, self.policy.optimizer, trace, actions, targets(0), *how))
        if self.policy.with_v and not self._helper:
            fit_v()  # after Q's step, which may have moved layers that V shares
        if not self._v_may_lag:
            self.settle()
        return self._q_fits[-1]

    def _start_targets(self, outcomes: Outcomes) -> Callable[[int], th.Tensor]:
        """Set about both targets, and return a function that waits for both and gives Q's (0) or V's (1)."""
        if self._helper is None:
            return self._targets_of(outcomes).__getitem__
        # The shares balance the threads, given that this one also acts. They must not depend on whether V may lag,
        # or adding a callback would change the rounding.
        one_pass = self.policy.target == "v_net"
        middle = max(int(len(outcomes.rewards) * (1 / 2 if one_pass else 5 / 16)), 1)
        rest = self._helper.submit(self._targets_of, outcomes.rows(slice(middle, None)))  # queued behind V's last step
        if one_pass and self._v_may_lag:
            first = self._helper.submit(self._targets_of, outcomes.rows(slice(middle)))
            self.settle()
        else:
            self.settle()
            first = Future()
            first.set_result(self._targets_of(outcomes.rows(slice(middle))))
        return lambda which: th.cat([first.result()[which], rest.result()[which]])

    def settle(self) -> None:
        """Wait for V's last step. Whatever reads or writes V or its optimiser during training calls this first."""
        step, self._v_step = self._v_step, None
        if step is not None:
            step.result()

    @property
    def n_unread(self) -> int:
        return len(self._q_fits)

    def read_losses(self, loss: str) -> dict[str, list[float]]:
        """The mean loss and the mean prediction of ``q`` and ``v`` since the last reading."""
        self.settle()
        fits = {"q": self._q_fits, "v": self._v_fits}
        self._q_fits, self._v_fits = [], []
        return {name: summarize(steps, loss).tolist() for name, steps in fits.items() if steps}
