"""
Training on a device that is not the CPU, on a machine that has none. Registering one changes PyTorch for good, so
test_devices.py runs this as a script.

Like a GPU, the device refuses to mix its tensors with the CPU's. It counts each read that would make a GPU wait.
"""

import collections
import json

import envs
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from sb3_dqv import DDQN, DQV, DQVMax

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = th.device("standin", 0), th.ops.aten
th.__future__.set_swap_module_params_on_conversion(True)  # `to` then keeps each parameter object, as it does for a GPU
reads = collections.Counter()


class Remote(th.Tensor):
    __torch_function__ = th._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data):
        tensor = th.Tensor._make_wrapper_subclass(
            cls, data.shape, strides=data.stride(), storage_offset=data.storage_offset(), dtype=data.dtype, device=DEVICE
        )
        tensor.data_on_cpu = data
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = func is aten._to_copy.default and kwargs.get("device", DEVICE).type == "cpu"
        if leaves or func is aten._local_scalar_dense.default or (func is aten.copy_.default and args[0].is_cpu):
            reads["all"] += 1
        if func is not aten.copy_.default:
            for tensor in tree_flatten((args, kwargs))[0]:
                assert not (type(tensor) is th.Tensor and tensor.dim()), f"{func} mixes devices"
        if "device" in kwargs:
            kwargs["device"] = th.device("cpu")
        unwrap = lambda x: x.data_on_cpu if isinstance(x, Remote) else x  # noqa: E731
        if func is aten.convolution_overrideable.default:
            func = aten.convolution.default
        if func is aten.convolution_backward_overrideable.default:
            func, args = aten.convolution_backward.default, (*args[:3], [len(args[2])], *args[3:])
        result = func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if func._schema.is_mutable and isinstance(result, th.Tensor):
            return kwargs.get("out", args[0])
        with th.inference_mode(False):
            return result if leaves else tree_map(lambda x: Remote(x) if isinstance(x, th.Tensor) else x, result)


library = th.library.Library("aten", "IMPL")
library.impl(
    "empty_strided", lambda size, stride, dtype=None, **_: Remote(th.empty_strided(size, stride, dtype=dtype)), "PrivateUse1"
)
library.impl("empty.memory_format", lambda size, dtype=None, **_: Remote(th.empty(size, dtype=dtype)), "PrivateUse1")


def _copy_from(source, destination, non_blocking=False):
    destination.data_on_cpu.copy_(source)
    return destination


library.impl("_copy_from", _copy_from, "PrivateUse1")

IMAGES = spaces.Box(0, 255, (2, 36, 36), np.uint8)
MIXED = spaces.Dict(cell=spaces.Discrete(3, start=1), vector=spaces.Box(0, 4, (2,)))
CASES = {
    "vectors": (DQV, "MlpPolicy", envs.Walk, {"n_steps": 3, "loss": "huber"}),
    "images": (DQVMax, "CnnPolicy", lambda: envs.Spaced(IMAGES), {"policy_kwargs": {"architecture": "pooled"}}),
    "boards": (DQVMax, "CnnPolicy", lambda: envs.Spaced(spaces.Box(0, 1, (5, 5, 2), bool)), {}),
    "dict": (DQV, "MultiInputPolicy", lambda: envs.Spaced(MIXED), {"policy_kwargs": {"rescale_inputs": True}}),
    "masks": (DDQN, "MlpPolicy", envs.MaskedMDP, {}),
    "priorities": (DQVMax, "MlpPolicy", envs.Walk, {"prioritized_replay": True}),
}

results = {}
for name, (cls, policy, make_env, kwargs) in CASES.items():
    common = {"learning_starts": 20, "batch_size": 4, "seed": 0, **kwargs}
    local, remote = (cls(policy, make_env(), device=device, **common).learn(32) for device in ("cpu", DEVICE))
    gap = np.abs(local.policy.parameters_to_vector() - remote.policy.parameters_to_vector()).max()
    remote.set_logger(Logger(None, []))
    remote._in_learn, before = True, reads["all"]
    remote.train(40, 4)
    results[name] = {"backend": remote.learner.backend.name, "gap": float(gap), "reads": reads["all"] - before}
    remote.save("model")
    assert cls.load("model", make_env(), "cpu").learn(8, reset_num_timesteps=False)._n_updates == 44
print(json.dumps(results))
