"""
The hidden layers of two dense ReLU networks of one shape, as one stack.

MKL gives each matrix of a stacked product to a thread of its own. That keeps Q on one core and V on another, and unlike
a second Python thread it never waits for Python's lock, which at this size takes as long as the products.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_dqv.learning.cpu import steps
from sb3_dqv.learning.cpu.program import Program

NARROW = 16


def _hidden_shapes(program: Program) -> list[tuple[int, ...]] | None:
    _inputs, *hidden, _output, _scale = program.steps
    plain = all(isinstance(step, steps.Dense) and step.relu for step in hidden)
    return [step.weight.shape for step in hidden] if plain else None  # type: ignore[attr-defined]


def are_twins(programs: Sequence[Program]) -> bool:
    return len(programs) == 2 and bool(shapes := _hidden_shapes(programs[0])) and shapes == _hidden_shapes(programs[1])


class TwinPass:
    """A forward pass of both. Each network gets its ``outputs`` and its ``tape``, as from a pass of its own."""

    def __init__(self, programs: Sequence[Program], rows: np.ndarray) -> None:
        self.outputs: list[np.ndarray] = []
        self.tapes: list[list[steps.Back]] = [[], []]
        self._stacked = [th.from_numpy(np.array([program.steps[0](rows, True)[0] for program in programs]))]
        self._weights = []
        pairs: list[Any] = list(zip(*(program.steps[1:-2] for program in programs), strict=True))
        for pair in pairs:
            self._weights.append(th.stack([layer.tensor for layer in pair]))
            biases = th.from_numpy(np.array([[layer.bias] for layer in pair]))
            self._stacked.append(th.baddbmm(biases, self._stacked[-1], self._weights[-1].mT).relu_())
        arrays = [tensor.numpy() for tensor in self._stacked]
        for i, (program, tape) in enumerate(zip(programs, self.tapes, strict=True)):
            tape += [partial(pair[i].back, x[i], y[i]) for pair, x, y in zip(pairs, arrays, arrays[1:], strict=False)]
            self.outputs.append(program.forward(arrays[-1][i], tape, first=len(pairs) + 1))

    def backward(self, gradients: Sequence[th.Tensor]) -> list[list[Any]]:
        """The gradients of each network's weights, given those at their outputs."""
        ends = [Program.unwind(tape[len(self._weights) :], g.numpy()) for tape, g in zip(self.tapes, gradients, strict=True)]
        g, found = th.stack([th.from_numpy(of_inputs) for of_inputs, _ in ends]), [own for _, own in ends]
        for depth, weights in reversed(list(enumerate(self._weights))):
            steps.threshold_backward(g, self._stacked[depth + 1], 0, grad_input=g)
            x = self._stacked[depth]  # MKL is slow with a narrow factor on the right
            of_weights = th.bmm(g.mT, x) if x.shape[2] > NARROW else th.bmm(x.mT, g).mT.contiguous()
            for own, *of_layer in zip(found, of_weights.unbind(), g.sum(dim=1).unbind(), strict=True):
                own[:0] = of_layer
            g = th.bmm(g, weights) if depth else g
        return found
