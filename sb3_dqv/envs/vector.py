"""A Gymnasium ``VectorEnv`` as an SB3 ``VecEnv``."""

import copy
import time
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

RESET_STEP_KEY = "reset_step"  # in the info of a step that only reset its environment, and so is no transition


def _row(batch: Any, index: int) -> Any:
    return {key: entry[index] for key, entry in batch.items()} if isinstance(batch, dict) else batch[index]


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of Gymnasium's dictionary of arrays."""
    return {
        key: _info_of(entry, index) if isinstance(entry, dict) else entry[index] if np.ndim(entry) else entry
        for key, entry in infos.items()
        if not key.startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


class GymnasiumVecEnv(VecEnv):
    """
    Steps a ``VectorEnv`` of any autoreset mode, and logs its episodes as a ``Monitor`` would.

    In the mode ``NEXT_STEP`` an environment spends the step after its episode's end on resetting, and not every
    ``VectorEnv`` can be reset in part to avoid that. Such a step is marked in its ``info``.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        # The attribute comes first, because vectors of one environment class may share their metadata.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self.spends_a_step_on_resets = self.mode == AutoresetMode.NEXT_STEP
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._start = time.time()

    def reset(self) -> VecEnvObs:
        obs, infos = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [_info_of(infos, i) for i in range(self.num_envs)]
        self._scores, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._resetting = np.zeros(self.num_envs, bool)
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, batched = self.env.step(self._actions)
        infos, dones = [_info_of(batched, i) for i in range(self.num_envs)], np.logical_or(terminated, truncated)
        self._scores += rewards
        self._lengths += ~self._resetting
        for i in np.flatnonzero(self._resetting).tolist():
            infos[i][RESET_STEP_KEY] = True
        for i in np.flatnonzero(dones).tolist():
            if self.mode == AutoresetMode.SAME_STEP:
                self.reset_infos[i] = infos[i]
                infos[i] = {**infos[i].pop("final_info", {}), "terminal_observation": infos[i].pop("final_obs")}
            else:
                self.reset_infos[i], infos[i]["terminal_observation"] = {}, copy.deepcopy(_row(obs, i))
            episode = {"r": float(self._scores[i]), "l": int(self._lengths[i]), "t": round(time.time() - self._start, 6)}
            infos[i].update({"TimeLimit.truncated": not terminated[i], "episode": infos[i].get("episode", episode)})
            self._scores[i] = self._lengths[i] = 0
        if self.spends_a_step_on_resets:
            self._resetting = dones
        elif self.mode == AutoresetMode.DISABLED and dones.any():
            obs, batched = self.env.reset(options={"reset_mask": dones})
            self.reset_infos = [_info_of(batched, i) for i in range(self.num_envs)]
        return obs, np.array(rewards, np.float32), dones, infos

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def _select(self, values: Any, indices: VecEnvIndices) -> list[Any]:
        return [values[i] for i in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        # Asking an AsyncVectorEnv for an attribute that it lacks would end its workers.
        return hasattr(self.env.unwrapped, "call") and all(self.env_method("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self.has_attr(attr_name):
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return self._select([getattr(self.env, attr_name)] * self.num_envs, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        chosen = set(self._get_indices(indices))
        values = [value if i in chosen else self.get_attr(attr_name, i)[0] for i in range(self.num_envs)]
        self.env.unwrapped.set_attr(attr_name, values)  # type: ignore[attr-defined]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Gymnasium calls the method in every environment, so ``indices`` only selects among the results."""
        return self._select(self.env.unwrapped.call(method_name, *args, **kwargs), indices)  # type: ignore[attr-defined]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._select([False] * self.num_envs, indices)
