"""Calling the kernel behind a fused Adam's ``step``, whose Python preamble costs a small network ten times the kernel."""

import torch as th

_ONE = th.tensor(1.0, device="cpu")


def is_direct(optimizer: th.optim.Optimizer) -> bool:
    """True for a stock fused Adam that has taken its first step, and whose parameters all had a gradient in the last."""
    if type(optimizer) is not th.optim.Adam or "step" in vars(optimizer) or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    if not group["fused"] or group["amsgrad"] or group["decoupled_weight_decay"]:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    return all(p.requires_grad and p.grad is not None and optimizer.state.get(p) for p in group["params"])


def fingerprint(optimizer: th.optim.Optimizer) -> tuple:
    """Changes whenever :func:`step` would touch other memory or use other constants, the rate aside."""
    group = optimizer.param_groups[0]
    memory = [tensor.data_ptr() for p in group["params"] for tensor in (p, *optimizer.state[p].values())]
    return memory, *(group[name] for name in ("betas", "weight_decay", "eps", "maximize"))


def step(optimizer: th.optim.Optimizer, divisor: th.Tensor | None, rate: th.Tensor | None) -> None:
    """
    Take the step of an optimiser for which :func:`is_direct` holds.

    :param divisor: Of the gradient. Clipping inside the kernel saves a large network a pass over its gradient.
    :param rate: Replaces the optimiser's own
    """
    group = optimizer.param_groups[0]
    parameters = group["params"]
    states = [optimizer.state[parameter] for parameter in parameters]
    steps, means, squares = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))
    if parameters[0].is_cpu:
        th._foreach_add_(steps, [_ONE] * len(steps))
        if divisor is not None and divisor <= 1:
            divisor = None  # or the kernel would write the gradient back
    else:
        th._foreach_add_(steps, 1)
    th._fused_adam_(
        *(parameters, [parameter.grad for parameter in parameters], means, squares, [], steps),
        lr=group["lr"] if rate is None else rate,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
        grad_scale=divisor,
    )
