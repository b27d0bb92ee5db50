"""A ``VecNormalize``'s statistics and settings, which a model's file carries so that they are always of its moment."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

STATISTICS = ("obs_rms", "ret_rms")
SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def state_of(normalizer: VecNormalize) -> dict[str, Any]:
    return {name: value for name, value in vars(normalizer).items() if name in (*STATISTICS, *SETTINGS)}


def applied_to_observations(state: dict[str, Any]) -> dict[Any, Any]:
    """The running mean and variance of each key that is normalised. None stands for a whole observation."""
    statistics = state["obs_rms"] if state.get("norm_obs") else {}
    return statistics if isinstance(statistics, dict) else {None: statistics}


def check_order(env: VecEnv) -> None:
    """The buffer stores what the ``VecNormalize`` was given, so no wrapper above it may change an observation's shape."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and get_obs_shape(normalizer.observation_space) != get_obs_shape(env.observation_space):
        raise ValueError(
            "Observations change their shape after VecNormalize. Put VecFrameStack beneath it, and for channel-last images "
            "VecTransposeImage too: VecNormalize(VecTransposeImage(env))."
        )


def restore_statistics(normalizer: VecNormalize, state: dict[str, Any]) -> None:
    vars(normalizer).update({name: copy.deepcopy(state[name]) for name in STATISTICS if name in state})


@contextlib.contextmanager
def frozen(normalizer: VecNormalize | None) -> Iterator[None]:
    """Within the block, the statistics do not move."""
    with contextlib.ExitStack() as stack:
        if normalizer is not None:
            stack.callback(setattr, normalizer, "training", normalizer.training)
            normalizer.training = False
        yield


def normalized_like(env: VecEnv, state: dict[str, Any]) -> Any:
    """
    An environment that is normalised as in training. A ``VecNormalize`` that is there keeps its settings, and keeps its
    statistics too if it has any: those come from steps or from a file, while a mere reset gives none.
    """
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        arguments = {"norm_obs": "obs_rms" in state, **{name: state[name] for name in SETTINGS if name in state}}
        env = normalizer = VecNormalize(env, **arguments)
    if normalizer.ret_rms.count < 1:
        restore_statistics(normalizer, state)
    return env
