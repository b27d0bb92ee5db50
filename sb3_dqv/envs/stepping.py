"""A step of a ``VecEnv`` whose results are the caller's to keep."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

IMMUTABLE = frozenset((bool, int, float, str, type(None)))


def copy_of(obs: Any) -> Any:
    """An environment may write its next observation into the same array."""
    return {key: np.array(entry) for key, entry in obs.items()} if isinstance(obs, dict) else np.array(obs)


def step_owning(venv: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    """``venv.step``. A bare ``DummyVecEnv`` is stepped here, because its deep copies take longer than a small environment."""
    if type(venv) is not DummyVecEnv or None not in venv.buf_obs or "step" in vars(venv) or "step_wait" in vars(venv):
        obs, rewards, dones, infos = venv.step(actions)
        return copy_of(obs), rewards, dones, infos
    observations, infos = venv.buf_obs[None], []  # type: ignore[index]
    for i, env in enumerate(venv.envs):
        obs, venv.buf_rews[i], terminated, truncated, info = env.step(actions[i])
        venv.buf_dones[i], info["TimeLimit.truncated"] = terminated or truncated, truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = obs
        infos.append(dict(info) if IMMUTABLE.issuperset(map(type, info.values())) else copy.deepcopy(info))
        if terminated or truncated:
            obs, venv.reset_infos[i] = env.reset()
        observations[i], venv.buf_infos[i] = obs, info
    return observations.copy(), venv.buf_rews.copy(), venv.buf_dones.copy(), infos
