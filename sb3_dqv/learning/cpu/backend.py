"""Networks of known layers run as programs, Q and V side by side. All else goes to the reference."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.utils.hooks import RemovableHandle

from sb3_dqv.learning.cpu import adam, cores
from sb3_dqv.learning.cpu.frames import Analysis
from sb3_dqv.learning.cpu.program import Program, Taped, something_watches
from sb3_dqv.learning.reference import Backend, Descent

# In weights times batch size. Below them, handing work to another thread costs more than it saves.
WORTH_A_THREAD = 3_000_000
WORTH_SPLITTING = 30_000_000
MAX_PROGRAMS = 8
CHAINED = {f"{name}Backward0" for name in ("MseLoss", "SmoothL1Loss", "Gather", "Mul", "Div")}  # what our losses consist of


class CpuBackend(Backend):
    """Whatever a user changes or hooks in a network or an optimiser counts from the next call on."""

    name = "cpu"

    def __init__(self) -> None:
        self._programs: dict[nn.Module, Program] = {}
        self._analysis = Analysis()
        self._helper: cores.Helper | None = None
        self._n_hooks = 0  # that PyTorch had ever registered at the latest forward pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def program_of(self, network: nn.Module) -> Program | None:
        program = self._programs.get(network)
        if program is None or not program.is_current():
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.clear()
            program = self._programs[network] = Program(network, self._analysis)
        return program if program.steps and not something_watches() else None

    @contextlib.contextmanager
    def training(self, networks: Sequence[nn.Module], batch_size: int) -> Iterator[None]:
        cores.keep_freed_memory()
        programs = [program for program in map(self.program_of, networks) if program is not None]
        with contextlib.ExitStack() as stack:
            if len(programs) == 2 and programs[0].size * batch_size >= WORTH_A_THREAD and th.get_num_threads() > 1:
                self._helper = stack.enter_context(cores.second_team())
                stack.callback(setattr, self, "_helper", None)
            yield

    def _each(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        return self._helper.both(*tasks) if self._helper and len(tasks) == 2 else [task() for task in tasks]

    def evaluate(self, network: nn.Module, obs: Any) -> th.Tensor:
        program = None if th.is_grad_enabled() or not _is_plain(obs) else self.program_of(network)
        if program is None:
            return super().evaluate(network, obs)
        rows = obs.numpy()
        if self._helper is None or len(rows) < 2 or program.size * len(rows) < WORTH_SPLITTING:
            return th.from_numpy(program.forward(rows))
        halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])  # a program treats each row on its own
        return th.from_numpy(np.concatenate(self._each([partial(program.forward, half) for half in halves])))

    def values(self, network: nn.Module, obs: Any, device: th.device) -> np.ndarray:
        program = self.program_of(network) if type(obs) is np.ndarray or _is_plain(obs) else None
        return super().values(network, obs, device) if program is None else program.forward(np.asarray(obs))

    def forward(self, networks: Sequence[nn.Module], obs: Any, set_mode: Callable[[], None]) -> list[th.Tensor]:
        programs: list[Any] = [self.program_of(network) for network in networks]
        if None in programs or not _is_plain(obs):
            return super().forward(networks, obs, set_mode)
        self._n_hooks, rows = RemovableHandle.next_id, obs.numpy().copy()  # a loss may write into its batch
        tapes: list[Any] = [[] for _ in programs]
        outputs = self._each([partial(program.forward, rows, tape) for program, tape in zip(programs, tapes, strict=True)])
        made = zip(programs, outputs, tapes, strict=True)
        return [Taped.apply((program, obs, output, tape), *program.weights) for program, output, tape in made]

    def descend(self, descents: Sequence[Descent], weights: th.Tensor, max_grad_norm: float) -> None:
        if not all(adam.is_stock(optimizer) for optimizer, _ in descents):
            return super().descend(descents, weights, max_grad_norm)
        chains = [self._chain(optimizer, losses) for optimizer, losses in descents]
        if None in chains:
            return super().descend(descents, weights, max_grad_norm)

        def descend_along(optimizer: th.optim.Optimizer, chain: Any) -> None:
            *operations, (taped, _) = chain
            gradient = weights
            for operation, index in operations:
                gradients = operation(gradient)
                gradient = gradients[index] if isinstance(gradients, tuple) else gradients
            for weight, own in zip(taped.program.weights, Program.backward(taped.tape, gradient), strict=True):
                weight.grad = own if weight.requires_grad else None
            self.step(optimizer, max_grad_norm)

        with th.no_grad():
            self._each(
                [partial(descend_along, descent.optimizer, chain) for descent, chain in zip(descents, chains, strict=True)]
            )

    def _chain(self, optimizer: th.optim.Optimizer, losses: th.Tensor) -> list[tuple[Any, int]] | None:
        """
        The operations from losses back to the program of the optimiser's weights, each with the input that leads on, if they
        are a plain chain. Calling their backward kernels in turn takes less time than starting autograd's engine.
        """
        chain, node = [], losses.grad_fn
        while type(node).__name__ in CHAINED:
            edges = [(index, edge) for index, (edge, _) in enumerate(node.next_functions) if edge is not None]  # type: ignore[union-attr]
            if len(edges) != 1:
                return None
            chain.append((node, edges[0][0]))
            node = edges[0][1]
        weights = getattr(getattr(node, "program", None), "weights", ())
        if (
            list(map(id, weights)) != list(map(id, optimizer.param_groups[0]["params"]))
            or self._n_hooks != RemovableHandle.next_id
        ):
            return None
        return None if any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights) else [*chain, (node, 0)]

    def step(self, optimizer: th.optim.Optimizer, max_grad_norm: float) -> None:
        with th.no_grad() if th.is_grad_enabled() else contextlib.nullcontext():
            stepped = adam.is_stock(optimizer) and adam.step(optimizer, max_grad_norm)
        if not stepped:
            super().step(optimizer, max_grad_norm)

    def can_use_bfloat16(self, device: th.device) -> bool:
        checks = (getattr(th.cpu, name, bool) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
        return any(check() for check in checks)


def _is_plain(obs: Any) -> bool:
    return type(obs) is th.Tensor and not obs.requires_grad
