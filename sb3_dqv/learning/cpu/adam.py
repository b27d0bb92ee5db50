"""Clipping, and Adam's kernel without the Python before it, which costs a small network ten times the kernel."""

import math
from collections.abc import Iterable
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch as th
from torch.optim import optimizer as optimizers

_ONE = th.tensor(1.0, device="cpu")
_STATISTICS = itemgetter("step", "exp_avg", "exp_avg_sq")
STEPS_PER_FLUSH = 100
# Too small to move a weight, and far enough above float32's subnormal numbers not to decay into them between two flushes
LEAST_MEAN, LEAST_SQUARE = 1e-25, 1e-33


def is_stock(optimizer: th.optim.Optimizer) -> bool:
    """True for a fused Adam whose ``step`` and ``zero_grad`` nobody has replaced or hooked."""
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) != 1:
        return False
    own, group = vars(optimizer), optimizer.param_groups[0]
    hooked = own["_optimizer_step_pre_hooks"] or own["_optimizer_step_post_hooks"] or "step" in own or "zero_grad" in own
    hooked = hooked or optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks
    return bool(group["fused"]) and not (hooked or group["amsgrad"] or group["decoupled_weight_decay"])


def _norm(gradients: list[th.Tensor]) -> float:
    """BLAS's dot product is several times as fast as PyTorch's norm."""
    arrays = [(each if each.dtype is th.float32 else each.double()).numpy().ravel() for each in gradients]
    return math.sqrt(sum(map(np.dot, arrays, arrays)))


def _flush(means: Iterable[th.Tensor], squares: Iterable[th.Tensor]) -> None:
    """A dead unit's statistics decay into subnormal numbers, and rounding keeps them there. CPUs are slow with those."""
    for mean, square in zip(means, squares, strict=True):
        mean.masked_fill_(mean.abs() < LEAST_MEAN, 0)
        square.clamp_min_(LEAST_SQUARE)


def step(optimizer: th.optim.Optimizer, max_grad_norm: float) -> bool:
    """Step a stock Adam. Return False, with nothing done, unless each of its weights has a gradient and statistics."""
    group, state = optimizer.param_groups[0], optimizer.state
    weights = group["params"]
    gradients: list[Any] = [weight.grad for weight in weights]
    if len(state) != len(weights) or not all(map(is_, state, weights)) or not all(state.values()):
        return False
    if any(gradient is None for gradient in gradients):
        return False
    # What to divide the gradient by, as in clip_grad_norm_. The kernel does it, which saves a pass over the gradient.
    excess = 0.0 if max_grad_norm == math.inf else (_norm(gradients) + 1e-6) / max_grad_norm
    steps, means, squares = zip(*map(_STATISTICS, state.values()), strict=True)
    if steps[0].item() % STEPS_PER_FLUSH == STEPS_PER_FLUSH - 1:
        _flush(means, squares)
    th._foreach_add_(steps, [_ONE] * len(steps))
    th._fused_adam_(
        *(weights, gradients, means, squares, [], steps),
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
        grad_scale=None if excess <= 1 else _ONE * excess,
    )
    return True
