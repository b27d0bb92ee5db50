"""From what a user passes as ``env`` to the ``VecEnv`` that a model steps."""

from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_wrapper

from sb3_dqv.envs.atari import ATARI_MARK, is_atari_name, make_atari_env
from sb3_dqv.envs.last_state import keep_last_states
from sb3_dqv.envs.vector import GymnasiumVecEnv


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    if isinstance(env, str):
        env = make_atari_env(env) if is_atari_name(env) else maybe_make_env(env, verbose)
    elif isinstance(env, VectorEnv):
        env = GymnasiumVecEnv(env)
    env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    keep_last_states(env)
    return env


def refuse_second_stack(env: VecEnv) -> None:
    stack: Any = unwrap_vec_wrapper(env, VecFrameStack)
    stacks = stack is not None and stack.observation_space != stack.venv.observation_space
    if env.has_attr(ATARI_MARK) and (stacks or any(env.env_is_wrapped(FrameStackObservation))):
        raise ValueError(
            "The frames are stacked twice: sb3_dqv's AtariWrapper and make_atari_env already give stacks of four. "
            "Remove VecFrameStack, FrameStackObservation or the entry's frame_stack."
        )
