"""Making a model's replay buffer, and fitting any buffer to its settings."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dqv.replay import FrameReplayBuffer
from sb3_dqv.replay.memory import require_memory
from sb3_dqv.replay.stores import plain_bytes


def _env_for_her(model: OffPolicyAlgorithm) -> Any:
    if model.env is None:
        raise ValueError("HerReplayBuffer needs the environment: pass env to load().")
    return model.env


def make_buffer(model: OffPolicyAlgorithm) -> ReplayBuffer:
    buffer_class = model.replay_buffer_class or FrameReplayBuffer
    kwargs = dict(model.replay_buffer_kwargs)
    if issubclass(buffer_class, HerReplayBuffer):
        kwargs["env"] = _env_for_her(model)
    return buffer_class(
        model.buffer_size,
        model.observation_space,
        model.action_space,
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=model.optimize_memory_usage,
        **kwargs,
    )


def configure(model: OffPolicyAlgorithm, buffer: ReplayBuffer, priority_alpha: float | None) -> None:
    """Apply the model's returns and priorities, which a buffer from a file may not have been made with."""
    buffer.device = model.device
    if isinstance(buffer, FrameReplayBuffer | NStepReplayBuffer):
        buffer.n_steps = int(model.replay_buffer_kwargs.get("n_steps", model.n_steps))
        buffer.gamma = model.replay_buffer_kwargs.get("gamma", model.gamma)
    elif model.n_steps > 1:
        warnings.warn(f"n_steps={model.n_steps} is ignored: {type(buffer).__name__} sets its own returns.", stacklevel=2)
    if isinstance(buffer, FrameReplayBuffer):
        buffer.follows_model = False
        buffer.prioritize(priority_alpha)
    elif priority_alpha is not None:
        raise ValueError(f"prioritized_replay needs the default replay buffer, not {type(buffer).__name__}.")


def attach_env(model: OffPolicyAlgorithm, buffer: ReplayBuffer, truncate_last_trajectory: bool) -> None:
    """Give a buffer from a file the environment, if it needs one."""
    if isinstance(buffer, HerReplayBuffer):
        buffer.set_env(_env_for_her(model))
        if truncate_last_trajectory:
            buffer.truncate_last_trajectory()


def check_room(buffer: ReplayBuffer, n_transitions: int) -> None:
    """Raise ``MemoryError`` if that many more will not fit."""
    if isinstance(buffer, FrameReplayBuffer):
        buffer.expect(n_transitions)
    elif type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer):
        each = (1 if buffer.optimize_memory_usage else 2) * plain_bytes(buffer.observation_space) + 20
        held = buffer.size() * buffer.n_envs
        total = min(held + n_transitions, buffer.buffer_size * buffer.n_envs)
        require_memory(total, total * each, held * each)


def check_fit(buffer: ReplayBuffer, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int) -> None:
    for what, stored, wanted in (
        ("observation space", buffer.observation_space, observation_space),
        ("action space", buffer.action_space, action_space),
        ("number of environments (n_envs)", buffer.n_envs, n_envs),
    ):
        if stored != wanted:
            raise ValueError(f"The replay buffer does not fit the environment: its {what} is {stored}, not {wanted}.")


def cut_returns(buffer: ReplayBuffer) -> None:
    """Keep returns and hindsight goals from running across a reset of the environments."""
    if isinstance(buffer, FrameReplayBuffer):
        buffer.cut()
    elif isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size() > 0:
        newest = buffer.pos - 1
        running = np.logical_not(buffer.dones[newest])
        buffer.dones[newest, running] = buffer.timeouts[newest, running] = True
