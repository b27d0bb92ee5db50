"""An agent as one ONNX file, which takes the environment's own observations and needs neither Python nor PyTorch."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dqv.envs.normalization import applied_to_observations
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.policies import DQVPolicy

OPSET = 18
UNRECORDED = "Not recorded: the model was saved by an earlier release. Load it with its environment, and export it again."


class _Input(nn.Module):
    """One entry of an observation, from the environment's form to the networks'."""

    def __init__(self, space: Any, channels_last: bool, statistics: Any, normalization: Any) -> None:
        super().__init__()
        self.channels_last, self.is_normalized = channels_last, statistics is not None
        shape = (*space.shape[1:], space.shape[0]) if channels_last else space.shape
        dtype = np.uint8 if channels_last and self.is_normalized else space.dtype  # VecNormalize makes images floats
        self.example = th.from_numpy(np.full((2, *shape), getattr(space, "start", 0), dtype))
        if self.is_normalized:
            # VecNormalize computes in float64, which many runtimes lack. A mean in two parts loses as little.
            kind = np.result_type(dtype, np.float32)
            mean, deviation = statistics.mean.astype(kind), np.sqrt(statistics.var + normalization["epsilon"])
            for name, value in (("mean", mean), ("remainder", statistics.mean - mean), ("deviation", deviation)):
                self.register_buffer(name, th.from_numpy(np.asarray(value, kind)))
            self.clip = float(normalization["clip_obs"])

    def forward(self, x: Any) -> th.Tensor:
        x = x.permute(0, 3, 1, 2) if self.channels_last else x
        if not self.is_normalized:
            return x
        return ((x.to(self.mean.dtype) - self.mean - self.remainder) / self.deviation).clamp(-self.clip, self.clip).float()


class _Agent(nn.Module):
    def __init__(self, policy: DQVPolicy, channels_last: list[Any], normalization: dict[str, Any] | None) -> None:
        super().__init__()
        space, normalization = policy.observation_space, normalization or {}
        parts: dict[Any, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        statistics = applied_to_observations(normalization)
        self.keys, self.first_action = list(parts), int(policy.action_space.start)
        self.inputs = nn.ModuleList(
            _Input(parts[key], key in channels_last, statistics.get(key), normalization) for key in parts
        )
        scales = normalization.get("norm_reward")
        self.reward_unit = float(np.sqrt(normalization["ret_rms"].var + normalization["epsilon"])) if scales else 1.0
        self.q_net = getattr(policy.q_net, "_orig_mod", policy.q_net)  # beneath torch.compile

    def forward(self, given: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
        """From each entry of the observations, and then the masks if there are any."""
        obs = {key: prepare(x) for key, prepare, x in zip(self.keys, self.inputs, given, strict=False)}
        q_values = self.q_net(obs.get(None, obs))
        legal = q_values.where(given[-1], -th.inf) if len(given) > len(self.keys) else q_values
        return legal.argmax(dim=1) + self.first_action, q_values * self.reward_unit


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on packages that it does not need, and on its own use of deprecated names."""
    logger = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", ".*axis name")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def write_onnx(
    path: PathOrStream,
    policy: DQVPolicy,
    algorithm: str,
    uses_masks: bool,
    interface: dict[str, list[Any]] | None,
    normalization: dict[str, Any] | None,
) -> None:
    """
    :param interface: What ``envs.interface.describe`` said of the environment
    :param normalization: A ``VecNormalize``'s state
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("Exporting needs onnx and onnxscript. Install them with: pip install 'sb3-dqv[onnx]'")
    if not policy.acts_by_q_alone():
        raise ValueError("This policy chooses its actions with code of its own, and the file would take the maximum of Q.")
    policy.check_finite()
    policy.set_training_mode(False)
    interface = interface or {"channels_last": [], "outside": [UNRECORDED]}
    agent = _Agent(policy, interface["channels_last"], normalization).to(policy.device).eval()
    examples: dict[str, Any] = {
        "observation" if key is None else f"observation_{key}": part.example
        for key, part in zip(agent.keys, agent.inputs, strict=True)
    }
    examples |= {"action_mask": th.ones(2, int(policy.action_space.n), dtype=th.bool)} if uses_masks else {}
    with _quiet_exporter():
        program: Any = th.onnx.export(
            agent,
            ([example.to(policy.device) for example in examples.values()],),
            input_names=list(examples),
            output_names=["action", "q_values"],
            dynamic_shapes=([{0: th.export.Dim("batch")}] * len(examples),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    if not all(each.type.tensor_type.shape.dim[0].dim_param for each in model.graph.input):
        raise ValueError("A layer of this network fixes the batch size when it is traced. Write x.shape[0], not len(x).")
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    metadata = {
        "algorithm": algorithm,
        "action_space": str(policy.action_space),
        "q_values": "Discounted returns of all actions, masked or not, in the unit of the rewards before any VecNormalize",
        "outside": json.dumps(interface["outside"]),
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    with atomic_write(path, ".onnx") as file:
        file.write(model.SerializeToString())
