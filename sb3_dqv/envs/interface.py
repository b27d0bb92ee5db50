"""What lies between an environment and an agent, which an exported agent must either contain or name."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecTransposeImage,
)

from sb3_dqv.envs.actions import DiscretizeBox, FlattenMultiDiscrete
from sb3_dqv.envs.atari import AtariWrapper

WITHOUT_EFFECT = {
    *("Monitor", "TimeLimit", "PatchedTimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("RecordFinalMask", "HideMasks", "_Emulator", "VecMonitor", "VecActionMasks", "VecCheckNan", "VecVideoRecorder"),
    "VecNormalize",  # the model has its statistics
}
EXPLAINED = {
    "DiscretizeBox": "the action indexes an even grid over the Box, with both ends, the last dimension varying fastest",
    "FlattenMultiDiscrete": "the action indexes the combinations, the last entry varying fastest",
}
ATARI = (
    "each action is held for 4 frames; the brighter of the last two grey screens is shrunk by area interpolation; the latest "
    "4 such frames are stacked on the first axis, oldest first, with zeros before a game's start"
)


def first_chain(env: VecEnv) -> list[gym.Env]:
    """The first environment's wrappers from the outside in, and then itself. Empty unless they are in a ``DummyVecEnv``."""
    innermost = env.unwrapped
    chain = [innermost.envs[0]] if isinstance(innermost, DummyVecEnv) else []
    while chain and isinstance(chain[-1], gym.Wrapper):
        chain.append(chain[-1].env)
    return chain


def describe(env: VecEnv) -> dict[str, list[Any]]:
    """
    :return: ``channels_last``: the keys of the images that SB3 turns channel-first, with None for a whole observation.
        ``outside``: the wrappers that may change observations or actions, innermost first.
    """
    channels_last: list[Any] = []
    outside, explained = [], dict(EXPLAINED)
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecTransposeImage):
            channels_last = channels_last if env.skip else getattr(env, "image_space_keys", [None])
        elif isinstance(env, VecFrameStack):
            outside.append(
                f"VecFrameStack: the latest {env.stacked_obs.n_stack} observations, oldest first, padded with zeros"
            )
        else:
            outside.append(type(env).__name__)
        env = env.venv
    if chain := first_chain(env):
        outside += [type(wrapper).__name__ for wrapper in chain[:-1]]
        explained |= {"AtariWrapper": ATARI} if any(isinstance(wrapper, AtariWrapper) for wrapper in chain) else {}
    elif isinstance(env, SubprocVecEnv):
        outside += [
            kind.__name__ for kind in (AtariWrapper, DiscretizeBox, FlattenMultiDiscrete) if env.env_is_wrapped(kind)[0]
        ]
        outside.append("Any other wrappers in SubprocVecEnv's workers")
        explained |= {"AtariWrapper": ATARI}
    else:
        outside.append(f"Any wrappers inside {type(env).__name__}")
    texts = [f"{name}: {explained[name]}" if name in explained else name for name in outside if name not in WITHOUT_EFFECT]
    return {"channels_last": channels_last, "outside": texts[::-1]}
