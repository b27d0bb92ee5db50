"""Updating and acting through CUDA graphs. On a GPU, launching their hundred small kernels costs more than running them."""

import threading
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.utils import obs_as_tensor, update_learning_rate
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_dqv.policies import DQVPolicy
from sb3_dqv.update import adam
from sb3_dqv.update.batch import Batch
from sb3_dqv.update.regression import Fit, regress
from sb3_dqv.update.updater import Targets, Updater

REHEARSALS = 2  # ordinary calls before a capture, in which the libraries choose kernels and allocate
_CPU = th.device("cpu")
_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # Optuna may train in several threads


class Replayer:
    """Calls a function of tensors, and replays a graph of it once the calls keep their form."""

    def __init__(self, device: th.device) -> None:
        self._device, self._stream = device, th.cuda.Stream(device)
        self._form: Any = None
        self.graph: th.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[Any], th.Tensor], inputs: Any, key: Any = None) -> th.Tensor:
        """
        :param function: Must do the same work whenever ``key`` and the shapes of the inputs are the same
        :param inputs: Tensors on any device and Nones, in tuples and dicts
        :return: The result, in memory that the next call may overwrite
        """
        given = tree_leaves(inputs)
        form = key, [None if x is None else (x.shape, x.dtype) for x in given]
        if form != self._form:
            self._form, self._n_rehearsals, self.graph = form, 0, None
            self._inputs = tree_map_only(th.Tensor, lambda x: th.empty_like(x, device=self._device), inputs)
            self._slots = tree_leaves(self._inputs)
        for slot, tensor in zip(self._slots, given, strict=True):
            if slot is not None:
                slot.copy_(tensor, non_blocking=True)
        if self._n_rehearsals < REHEARSALS:
            self._n_rehearsals += 1
            self._stream.wait_stream(th.cuda.current_stream(self._device))
            with th.cuda.stream(self._stream):
                self._output = function(self._inputs)
            th.cuda.current_stream(self._device).wait_stream(self._stream)
            return self._output
        if self.graph is None:
            graph = th.cuda.CUDAGraph()
            with _ONE_CAPTURE_AT_A_TIME, th.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._output = function(self._inputs)
            self.graph = graph
        self.graph.replay()
        return self._output


class GraphUpdater(Updater):
    """The updater for plain networks on a CUDA device. With any optimiser but a stock Adam, only acting is replayed."""

    def __init__(self, policy: DQVPolicy, targets: Targets) -> None:
        super().__init__(policy, targets)
        self.acting, self.updating = Replayer(self.device), Replayer(self.device)
        self._optimizers = [policy.optimizer, policy.v_optimizer] if policy.with_v else [policy.optimizer]
        self._v_stream = th.cuda.Stream(self.device)

    def q_values(self, obs: Any) -> th.Tensor:
        with th.no_grad():
            memory = [parameter.data_ptr() for parameter in self.q_net.parameters]
            return self.acting(lambda x: self.q_net(self._prepare(x)), obs_as_tensor(obs, _CPU), memory)

    def update(self, samples: Any, gamma: float, loss: str, max_grad_norm: float) -> Fit:
        if not all(map(adam.is_direct, self._optimizers)):
            return super().update(samples, gamma, loss, max_grad_norm)
        if self.policy.with_v:
            update_learning_rate(self.policy.v_optimizer, self.v_rate)
        rates = th.tensor([optimizer.param_groups[0]["lr"] for optimizer in self._optimizers], dtype=th.float32, device=_CPU)
        batch, settings = Batch.of(samples), (gamma, loss, max_grad_norm)
        key = settings, [adam.fingerprint(optimizer) for optimizer in self._optimizers]
        results = self.updating(lambda x: self._fit_both(x[0], x[1], *settings), (batch, rates), key).clone().unbind()
        self._q_fits.append(Fit(results[0], results[1], batch.weights))
        if self.policy.with_v:
            self._v_fits.append(Fit(results[2], results[3], batch.weights))
        return self._q_fits[-1]

    def _fit_both(self, batch: Batch, rates: th.Tensor, gamma: float, loss: str, max_grad_norm: float) -> th.Tensor:
        """The predictions and the targets of Q, then those of V."""
        states, actions = self._prepare(batch.states), batch.action_indices(self._first_action)
        targets, how = self._targets_of(batch.outcomes(gamma)), (batch.weights, loss, max_grad_norm)
        main = th.cuda.current_stream(self.device)
        if self.independent:
            self._v_stream.wait_stream(main)
        fits = [regress(self.q_net, self.policy.optimizer, self.q_net.trace(states), actions, targets[0], *how, rates[0])]
        if self.policy.with_v:
            with th.cuda.stream(self._v_stream if self.independent else main):
                trace = self.v_net.trace(states)
                fits.append(regress(self.v_net, self.policy.v_optimizer, trace, None, targets[1], *how, rates[1]))
        if self.independent:
            main.wait_stream(self._v_stream)
        return th.stack([tensor for fit in fits for tensor in (fit.predictions, fit.targets)])
