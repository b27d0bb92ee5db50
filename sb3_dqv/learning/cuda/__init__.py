"""The back end for NVIDIA's GPUs: the same kernels, launched many at a time as CUDA graphs."""

import torch as th

from sb3_dqv.learning.reference import Backend


def choose(device: th.device) -> Backend:
    try:
        from sb3_dqv.learning.cuda.backend import CudaBackend

        return CudaBackend(device) if th.version.cuda and CudaBackend.fits_this_torch() else Backend()
    except (AttributeError, KeyError):  # a private name of PyTorch's has gone
        return Backend()
