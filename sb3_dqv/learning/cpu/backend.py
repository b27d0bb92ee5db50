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
from sb3_dqv.learning.cpu.program import Program, as_taped
from sb3_dqv.learning.reference import Backend, Descent
from sb3_dqv.learning.watching import Watches, have_hooks

# In weights or multiplications, times batch size. Below them, handing work to another thread costs more than it saves.
WORTH_A_THREAD = 3_000_000
WORTH_SPLITTING = 10_000_000
# What our losses consist of. Only autograd's engine can undo broadcasting, so the second two count only with a scalar.
CHAINED = {f"{name}Backward0" for name in ("MseLoss", "SmoothL1Loss", "Gather")}
SCALINGS = {"MulBackward0", "DivBackward0"}


class CpuBackend(Backend):
    """Whatever a user changes or hooks in a network or an optimiser counts from the next call on."""

    name = "cpu"

    def __init__(self) -> None:
        self.program_of = Watches(partial(Program, analysis=Analysis())).of
        self._helper: cores.Helper | None = None
        self._is_small = False  # PyTorch's other threads would only spin, and starve other processes
        self._n_hooks = 0  # that PyTorch had ever registered at the latest forward pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @contextlib.contextmanager
    def training(self, networks: Sequence[nn.Module], batch_size: int, in_pairs: bool) -> Iterator[None]:
        cores.keep_freed_memory()
        programs = [program for program in map(self.program_of, networks) if program is not None]
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).update, _helper=None, _is_small=False)
            if len(programs) == len(networks) and th.get_num_threads() > 1:
                self._is_small = max(map(Program.most_multiplications, programs)) * batch_size < WORTH_SPLITTING
                if in_pairs and programs[0].size * batch_size >= WORTH_A_THREAD:
                    self._helper = stack.enter_context(cores.second_team())
            yield

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return cores.on_one_torch_thread(function, *args) if self._is_small else function(*args)

    def _each(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        if self._helper is None or len(tasks) != 2:
            return [task() for task in tasks]
        # NumPy's limit is the process's, so each thread would lift it under the other. PyTorch's is each thread's own.
        return cores.on_one_numpy_thread(self._helper.both, tasks[0], partial(self.run, tasks[1]))

    def evaluate(self, network: nn.Module, obs: Any, precision: str) -> th.Tensor:
        program = None if th.is_grad_enabled() or not _is_plain(obs) else self.program_of(network, precision)
        if program is None:
            return super().evaluate(network, obs, precision)
        rows = obs.numpy()
        if self._helper is None or len(rows) < 2 or program.size * len(rows) < WORTH_SPLITTING:
            return th.from_numpy(program.forward(rows))
        halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])  # a program treats each row on its own
        return th.from_numpy(np.concatenate(self._each([partial(program.forward, half) for half in halves])))

    def values(self, network: nn.Module, obs: Any, device: th.device) -> np.ndarray:
        program = self.program_of(network) if type(obs) is np.ndarray or _is_plain(obs) else None
        if program is None:
            return super().values(network, obs, device)
        return program.forward(np.asarray(obs)) if len(obs) == 1 else self.run(program.forward, np.asarray(obs))

    def forward(
        self, networks: Sequence[nn.Module], obs: Any, precision: str, set_mode: Callable[[], None]
    ) -> list[th.Tensor]:
        programs: list[Any] = [self.program_of(network, precision) for network in networks]
        if None in programs or not _is_plain(obs):
            return super().forward(networks, obs, precision, set_mode)
        self._n_hooks, rows = RemovableHandle.next_id, obs.numpy().copy()  # a loss may write into its batch
        tapes: list[Any] = [[] for _ in programs]
        passes = [partial(program.forward, rows, tape) for program, tape in zip(programs, tapes, strict=True)]
        made = zip(programs, self._each(passes), tapes, strict=True)
        return [as_taped((program, obs, output, tape), *program.weights) for program, output, tape in made]

    def descend(self, descents: Sequence[Descent], weights: th.Tensor, max_grad_norm: float) -> None:
        chains: list[Any] = [self._chain(*descent) if adam.is_stock(descent.optimizer) else None for descent in descents]
        if None in chains:
            return super().descend(descents, weights, max_grad_norm)

        def finish(optimizer: th.optim.Optimizer, taped: Any, at_outputs: th.Tensor) -> None:
            for weight, own in zip(taped.program.weights, Program.unwind(taped.tape, at_outputs), strict=True):
                weight.grad = own if weight.requires_grad else None
            if not adam.step(optimizer, max_grad_norm):
                Backend.step(self, optimizer, max_grad_norm)

        th._C._set_grad_enabled(False)
        try:
            optimizers, ends = [optimizer for optimizer, _ in descents], [chain[-1][0] for chain in chains]
            at_outputs = [_back_along(chain[:-1], weights) for chain in chains]
            self._each([partial(finish, *each) for each in zip(optimizers, ends, at_outputs, strict=True)])
        finally:
            th._C._set_grad_enabled(True)

    def _chain(self, optimizer: th.optim.Optimizer, losses: th.Tensor) -> list[tuple[Any, int]] | None:
        """
        The operations from losses back to the program of the optimiser's weights, each with the input that leads on, if they
        are a plain chain. Calling their backward kernels in turn takes less time than starting autograd's engine.
        """
        node: Any = losses.grad_fn if losses.dtype == th.float32 else None
        chain = []
        while (kind := type(node).__name__) in CHAINED or (kind in SCALINGS and _is_scalar(node._saved_other)):
            edges = [(index, edge) for index, (edge, _) in enumerate(node.next_functions) if edge is not None]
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
        return None if have_hooks(weights) else [*chain, (node, 0)]

    def zero_grad(self, optimizer: th.optim.Optimizer) -> None:
        if not adam.is_stock(optimizer):
            return optimizer.zero_grad()
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = None

    def step(self, optimizer: th.optim.Optimizer, max_grad_norm: float) -> None:
        with th.no_grad():
            stepped = adam.is_stock(optimizer) and adam.step(optimizer, max_grad_norm)
        if not stepped:
            super().step(optimizer, max_grad_norm)

    def knows(self, network: nn.Module) -> bool:
        return self.program_of(network) is not None

    def can_use_bfloat16(self, device: th.device) -> bool:
        has_kernels = th.backends.mkldnn.is_available() and bool(th.backends.mkldnn.enabled)
        return has_kernels and getattr(th.cpu, "_is_avx512_bf16_supported", bool)()


def _back_along(chain: list[tuple[Any, int]], gradient: th.Tensor) -> th.Tensor:
    for operation, index in chain:
        gradients = operation(gradient)
        gradient = gradients[index] if isinstance(gradients, tuple) else gradients
    return gradient


def _is_scalar(tensor: th.Tensor | None) -> bool:
    return tensor is not None and tensor.dim() == 0


def _is_plain(obs: Any) -> bool:
    return type(obs) is th.Tensor and not obs.requires_grad
