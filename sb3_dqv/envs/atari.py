"""The preprocessing of the paper, which is that of Nature DQN."""

import functools
import re
from typing import Any, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import settings
from sb3_dqv.settings import squash

FRAMES_PER_ACTION = 4
SCREEN_SIZE = 84
MAX_SCREEN_SIZE = 210  # the height of ALE's own screen
STACK_SIZE = 4
ATARI_MARK = "stacks_atari_frames"  # an attribute of AtariWrapper
GAME_KEY = "game_episode"  # in the info of an episode's end: the whole game's record, or None if the game goes on

Step = tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]


def _is_atari_spec(spec: gym.envs.registration.EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


@functools.cache
def _ids_by_spelling() -> dict[str, str]:
    specs = [spec for spec in gym.registry.values() if _is_atari_spec(spec)]
    ids = {squash(spec.id): spec.id for spec in specs}
    for spec in specs:
        if spec.namespace == "ALE":
            ids[squash(f"{spec.name}-v{spec.version}")] = spec.id
            ids[squash(spec.name)] = ids.get(squash(f"{spec.name}NoFrameskip-v4"), spec.id)
    return ids


def is_atari_name(name: str) -> bool:
    """True for an Atari id or the name of a game, unless another environment is registered under that name."""
    name = name.removeprefix("ale_py:")
    # What gym.make(name) could mean. An environment in a namespace, like MinAtar's Breakout, does not own the bare name.
    registered = [spec for key, spec in gym.registry.items() if name in (key, key.removesuffix(f"-v{spec.version}"))]
    return all(map(_is_atari_spec, registered)) if registered else squash(name) in _ids_by_spelling()


def resolve_atari(name: str) -> tuple[str, dict[str, Any]]:
    """The registered id for any spelling, and the arguments that give a bare game name no sticky actions."""
    name, ids = name.removeprefix("ale_py:"), _ids_by_spelling()
    if name in gym.registry and _is_atari_spec(gym.spec(name)):
        return name, {}
    if squash(name) not in ids:
        games = [spec.name for spec in gym.registry.values() if spec.namespace == "ALE"]
        raise settings.unknown("Atari game", name, [*games, *ids.values()])
    return ids[squash(name)], {} if re.search(r"v\d$", squash(name)) else {"repeat_action_probability": 0.0}


def shows_its_screen(env: gym.Env) -> bool:
    """True for an Atari game whose observations are not its RAM."""
    return isinstance(env.unwrapped, ale_py.AtariEnv) and len(env.unwrapped.observation_space.shape or ()) > 1


class _Emulator(gym.Wrapper):
    """
    Drives ALE directly: no-op starts, four frames per action, and a stack of small grey screens.

    The id's own frame skip never runs, and its sticky actions, which live inside ALE, apply once.
    """

    def __init__(self, env: ale_py.AtariEnv, noop_max: int, screen_size: int) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (STACK_SIZE, screen_size, screen_size), np.uint8)
        self._ale, self._noop_max = env.ale, noop_max
        self._actions = [getattr(ale_py.Action, meaning) for meaning in env.get_action_meanings()]
        self._screens = np.zeros((2, *env.ale.getScreenDims()), np.uint8)
        self._stack = np.zeros(self.observation_space.shape, np.uint8)
        self._unreported_reward = 0.0

    def _play(self, action: ale_py.Action, n_frames: int) -> float:
        """Hold an action, and push the brighter of the last two screens onto the stack."""
        reward = 0.0
        for frames_left in reversed(range(n_frames)):
            reward += self._ale.act(action, 1.0)
            if self._ale.game_over():
                self._ale.getScreenGrayscale(self._screens[0])
                if frames_left:  # the screen before this one was not kept
                    self._screens[1] = self._screens[0]
                break
            if frames_left < 2:
                self._ale.getScreenGrayscale(self._screens[frames_left])
        import cv2  # here, so that a server without OpenCV's graphics libraries can use all else

        screen = cv2.resize(np.maximum(*self._screens), self._stack.shape[1:], interpolation=cv2.INTER_AREA)
        self._stack = np.concatenate([self._stack[1:], screen[None]])
        return reward

    def _info(self) -> dict[str, Any]:
        return {"lives": self._ale.lives(), "episode_frame_number": self._ale.getEpisodeFrameNumber()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        self._ale.getScreenGrayscale(self._screens[0])
        self._screens[1] = self._screens[0]
        self._stack = np.zeros_like(self._stack)
        n_noops = int(self.np_random.integers(1, self._noop_max + 1)) if self._noop_max else 0
        self._unreported_reward = self._play(ale_py.Action.NOOP, n_noops)
        return self._stack, self._info()

    def step(self, action: Any) -> Step:
        reward = self._play(self._actions[int(action)], FRAMES_PER_ACTION) + self._unreported_reward
        self._unreported_reward = 0.0
        return self._stack, reward, self._ale.game_over(with_truncation=False), self._ale.game_truncated(), self._info()


class AtariWrapper(gym.Wrapper):
    """
    The paper's preprocessing for an ALE environment of any version: stacks of four 84×84 grey frames, four emulator
    frames per action, no-op starts, and no FIRE pressed for the agent.

    The frame handling goes beneath the wrappers that ``env`` already has. A ``Monitor`` among them therefore logs whole
    games in raw points, with their length in agent steps. If there is none, one is added.

    :param env: An ALE environment
    :param noop_max: Each game starts with 1 to this many no-op frames; 0 for none
    :param terminal_on_life_loss: Report a lost life as a termination. The following ``reset`` lets the game go on.
    :param clip_reward: Clip rewards to ±1
    :param screen_size: Height and width of a frame
    """

    stacks_atari_frames = True

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        screen_size: int = SCREEN_SIZE,
    ) -> None:
        ale_env, noop_max = env.unwrapped, settings.count("noop_max", noop_max, low=0)
        screen_size = settings.count("screen_size", screen_size, high=MAX_SCREEN_SIZE)
        if not isinstance(ale_env, ale_py.AtariEnv) or ale_env.continuous:
            raise ValueError(f"AtariWrapper needs an ALE environment with discrete actions, not {env}.")
        if not shows_its_screen(ale_env):
            raise ValueError(
                "This Atari environment gives its RAM, and AtariWrapper would replace that with frames. "
                "Drop obs_type='ram', or train on it with MlpPolicy and no AtariWrapper."
            )
        if env.observation_space != ale_env.observation_space:
            raise ValueError("This Atari environment is already preprocessed. AtariWrapper must come first.")
        super().__init__(env if is_wrapped(env, Monitor) else Monitor(env))
        innermost: gym.Wrapper = self
        while isinstance(innermost.env, gym.Wrapper):
            innermost = innermost.env
        innermost.env = _Emulator(ale_env, noop_max, screen_size)
        self._terminal_on_life_loss, self.clips_rewards = terminal_on_life_loss, clip_reward
        self._lives = 0
        self._next_life: tuple[np.ndarray, dict[str, Any]] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        next_life, self._next_life = self._next_life, None
        obs, info = next_life if next_life and seed is None else self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._next_life = None
        # Some games show no lives left for a few frames before they end.
        if self._terminal_on_life_loss and 0 < info["lives"] < self._lives:
            if not (terminated or truncated):
                self._next_life = (obs, {"lives": info["lives"], "episode_frame_number": info["episode_frame_number"]})
            terminated = True
        self._lives = info["lives"]
        if terminated or truncated:
            info[GAME_KEY] = info.get("episode")  # a Monitor further out would replace it with one life's clipped score
        return obs, min(max(float(reward), -1.0), 1.0) if self.clips_rewards else reward, terminated, truncated, info


def make_atari_env(
    env_id: str, n_envs: int = 1, seed: int | None = None, *, env_kwargs: dict[str, Any] | None = None, **kwargs: Any
) -> VecEnv:
    """
    Make monitored Atari environments with the paper's preprocessing, frame stack included.

    :param env_id: A game ("Pong", "ms_pacman") or any of its ids. v0 and v5 ids keep their sticky actions.
    :param n_envs: Number of environments
    :param seed: Seed of the first one
    :param env_kwargs: Arguments for ALE, such as ``full_action_space``
    :param kwargs: Further arguments of SB3's ``make_vec_env``. ``wrapper_kwargs`` go to :class:`AtariWrapper`.
    """
    registered_id, defaults = resolve_atari(env_id)
    return make_vec_env(
        f"ale_py:{registered_id}",  # the prefix registers the id in worker processes too
        settings.count("n_envs", n_envs),
        seed,
        wrapper_class=AtariWrapper,
        env_kwargs={**defaults, **(env_kwargs or {})},
        **kwargs,
    )
