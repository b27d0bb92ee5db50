"""One optimiser step of one network toward given targets."""

import math
from typing import NamedTuple

import torch as th
from torch.nn import functional as F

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
) -> Fit:
    """
    Take one step on the weighted mean loss between the network's predictions and ``targets``.

    :param trace: The runner's forward pass
    :param actions: The output to fit in each row, for Q. None for V.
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
        if not _step_adam_directly(optimizer, excess):
            if excess is not None:
                for parameter in runner.parameters:
                    if parameter.grad is not None:
                        parameter.grad.div_(excess)
            optimizer.step()
    return Fit(predictions, targets, weights)


def _step_adam_directly(optimizer: th.optim.Optimizer, divisor: th.Tensor | None) -> bool:
    """
    Call the kernel behind a fused Adam's ``step``, whose Python preamble costs a small network ten times the kernel.
    The kernel also clips, which saves a large network a pass over its gradient.

    :return: False, with nothing done, unless this is a stock fused Adam on the CPU that has taken its first step
    """
    if type(optimizer) is not th.optim.Adam or "step" in vars(optimizer) or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    if not group["fused"] or group["amsgrad"] or group["decoupled_weight_decay"]:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    parameters = group["params"]
    gradients = [parameter.grad for parameter in parameters]
    states = [optimizer.state.get(parameter) for parameter in parameters]
    if not (parameters[0].is_cpu and all(states)) or any(gradient is None for gradient in gradients):
        return False
    steps, means, squares = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))  # type: ignore[index]
    th._foreach_add_(steps, [_ONE] * len(steps))
    th._fused_adam_(
        *(parameters, gradients, means, squares, [], steps),
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
        grad_scale=divisor if divisor is not None and divisor > 1 else None,  # it would write the gradient back
    )
    return True


_ONE = th.tensor(1.0, device="cpu")


def summarize(fits: list[Fit], loss: str) -> th.Tensor:
    """The mean loss and the mean prediction of several steps."""
    predictions = th.cat([fit.predictions for fit in fits])
    losses = LOSSES[loss](predictions, th.cat([fit.targets for fit in fits]), reduction="none")
    if weights := [fit.weights for fit in fits if fit.weights is not None]:
        losses *= th.cat(weights)
    return th.stack([losses.mean(), predictions.mean()])
