"""
The CPU's back end: the same layers through faster kernels, with less of PyTorch's bookkeeping.

It uses private names of PyTorch. On a version where they do not fit, the reference runs.
"""

import functools

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dqv.learning.losses import squared
from sb3_dqv.learning.reference import Backend, Descent
from sb3_dqv.networks.architectures import ConvStack
from sb3_dqv.networks.value import ValueNetwork


def _weights_after_two_steps(backend: Backend) -> th.Tensor:
    """Of a network that takes every private name's path."""
    space, nn = spaces.Box(0, 1, (2, 3, 3), np.float32), th.nn
    with th.random.fork_rng(devices=[]), th.enable_grad():
        th.default_generator.manual_seed(0)
        extractor = ConvStack(space, [nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 2, 2)], 4)
        network = ValueNetwork(space, spaces.Discrete(1), extractor, nn.Sequential(nn.Linear(4, 1))).cpu()
        optimizer = th.optim.Adam(network.parameters(), 0.1, eps=0.1, fused=True)
        images, ones = th.randn(8, *space.shape).cpu(), th.ones(8, 1).cpu()
        for _ in range(2):
            (values,) = backend.forward([network], images, "float32", lambda: None)
            backend.descend([Descent(optimizer, squared(values, ones))], ones, 0.5)
    return nn.utils.parameters_to_vector(network.parameters())


@functools.cache
def fits_this_torch() -> bool:
    try:
        from sb3_dqv.learning.cpu.backend import CpuBackend

        return th.allclose(_weights_after_two_steps(Backend()), _weights_after_two_steps(CpuBackend()), atol=1e-5)
    except (AttributeError, ImportError, KeyError, TypeError, RuntimeError):
        return False


def choose() -> Backend:
    if not fits_this_torch():
        return Backend()
    from sb3_dqv.learning.cpu.backend import CpuBackend

    return CpuBackend()
