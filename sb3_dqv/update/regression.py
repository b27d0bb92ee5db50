"""One optimiser step of one network toward given targets."""

import math
from typing import NamedTuple

import torch as th
from torch.nn import functional as F

from sb3_dqv.update import adam
from sb3_dqv.update.runners import Runner, Trace

LOSSES = {"huber": F.smooth_l1_loss, "mse": F.mse_loss}
SLOPES = {"huber": lambda error: error.clamp(-1, 1), "mse": lambda error: error + error}  # d loss / d prediction


class Fit(NamedTuple):
    """What a step saw. The loss itself is only needed for logging, so it is computed later, for many steps at once."""

    predictions: th.Tensor  # (batch, 1)
    targets: th.Tensor
    weights: th.Tensor | None


def regress(
    runner: Runner,
    optimizer: th.optim.Optimizer,
    trace: Trace,
    actions: th.Tensor | None,
    targets: th.Tensor,
    weights: th.Tensor | None,
    loss: str,
    max_grad_norm: float,
    rate: th.Tensor | None = None,
) -> Fit:
    """
    Take one step on the weighted mean loss between the network's predictions and ``targets``.

    :param trace: The runner's forward pass
    :param actions: The output to fit in each row, for Q. None for V.
    :param rate: For a CUDA graph, which could not follow the optimiser's own
    """
    with th.no_grad():  # the mode is per thread, and this may run on another
        outputs, backward = trace
        predictions = outputs if actions is None else outputs.gather(1, actions)
        slope = SLOPES[loss](predictions - targets).div_(len(targets))
        if weights is not None:
            slope.mul_(weights)
        backward(slope if actions is None else th.zeros_like(outputs).scatter_(1, actions, slope))
        # What to divide the gradient by, as in clip_grad_norm_.
        excess = None if max_grad_norm == math.inf else runner.gradient_norm().div_(max_grad_norm).clamp_min_(1)
        if (rate is not None or outputs.is_cpu) and adam.is_direct(optimizer):
            adam.step(optimizer, excess, rate)
        else:
            if excess is not None:
                for parameter in runner.parameters:
                    if parameter.grad is not None:
                        parameter.grad.div_(excess)
            optimizer.step()
    return Fit(predictions, targets, weights)


def summarize(fits: list[Fit], loss: str) -> th.Tensor:
    """The mean loss and the mean prediction of several steps."""
    predictions = th.cat([fit.predictions for fit in fits])
    losses = LOSSES[loss](predictions, th.cat([fit.targets for fit in fits]), reduction="none")
    if weights := [fit.weights for fit in fits if fit.weights is not None]:
        losses *= th.cat(weights)
    return th.stack([losses.mean(), predictions.mean()])
