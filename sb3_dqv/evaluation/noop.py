"""The no-op evaluation regime of the paper."""

import contextlib
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from sb3_dqv import settings
from sb3_dqv.envs.atari import MAX_SCREEN_SIZE, SCREEN_SIZE, STACK_SIZE, AtariWrapper, resolve_atari
from sb3_dqv.evaluation.reference import human_normalized, table_row
from sb3_dqv.streams import untouched_global_streams

NOOP_MAX = 30
EPSILON = 0.05
MAX_FRAMES = 18_000  # five minutes


class RandomActions(gym.ActionWrapper):
    """Replace each action with a random one with probability ``epsilon``, so that any agent plays ε-greedily."""

    def __init__(self, env: gym.Env, epsilon: float = EPSILON) -> None:
        super().__init__(env)
        self.epsilon = epsilon

    def action(self, action: Any) -> Any:
        return self.action_space.sample() if self.np_random.random() < self.epsilon else action


@dataclass(frozen=True)
class NoopResult:
    """
    What :func:`evaluate_noop` found.

    :param env_id: The game
    :param scores: Raw points of each game
    :param frames: Emulator frames of each game, no-ops included
    :param steps: Agent steps of each game
    """

    env_id: str
    scores: list[float]
    frames: list[int]
    steps: list[int]

    @property
    def mean(self) -> float:
        """Of the scores."""
        return float(np.mean(self.scores))

    @property
    def std(self) -> float:
        """Of the scores."""
        return float(np.std(self.scores))

    @property
    def human_normalized(self) -> float | None:
        """The mean, where Table I's random player has 0 and its human 1. None for a game outside the table."""
        return human_normalized(self.env_id, self.mean)

    def __str__(self) -> str:
        lines = [f"{self.env_id}: {self.mean:.2f} ± {self.std:.2f} over {len(self.scores)} games"]
        if (row := table_row(self.env_id)) is not None:
            lines.append(f"Human-normalised, with Table I's human: {self.human_normalized:.1%}")
            cells = (f"{name} {'(misprint)' if score is None else f'{score:.2f}'}" for name, score in row.items())
            lines.append("Table I: " + ", ".join(cells))
        return "\n".join(lines)


def _frames_seen(model: BaseAlgorithm) -> tuple[int, int]:
    """How many frames of the stack the agent takes, and of what size."""
    shape = model.observation_space.shape or ()
    if len(shape) != 3 or shape[0] > STACK_SIZE or not shape[1] == shape[2] <= MAX_SCREEN_SIZE:
        raise ValueError(f"The agent takes {model.observation_space}, not stacks of up to four square Atari frames.")
    return shape[0], shape[1]


def evaluate_noop(
    model: BaseAlgorithm | None,
    env_id: str,
    n_episodes: int = 30,
    epsilon: float = EPSILON,
    max_frames: int = MAX_FRAMES,
    seed: int | None = 0,
    progress_bar: bool = True,
    verbose: bool = True,
    env_kwargs: dict[str, Any] | None = None,
) -> NoopResult:
    """
    Score an SB3 Atari agent as the paper does: whole games with all lives and raw points, each after up to 30 no-ops.

    :param model: Any SB3 agent. It plays its deterministic action, except with probability ``epsilon``.
        None plays at random.
    :param env_id: The game, in any spelling that :func:`make_atari_env` takes
    :param n_episodes: Number of games
    :param epsilon: Probability of a random action
    :param max_frames: Emulator frames after which a game is cut off, no-ops included; the default is five minutes
    :param seed: Seeds the no-ops, the random actions and the emulator
    :param progress_bar: Show progress on standard error
    :param verbose: Print the result, beside Table I's row and human-normalised
    :param env_kwargs: Arguments for ALE, such as ``full_action_space``
    """
    n_episodes, epsilon = settings.count("n_episodes", n_episodes), settings.real("epsilon", epsilon)
    max_frames = settings.count("max_frames", max_frames, low=NOOP_MAX + 1)
    registered_id, defaults = resolve_atari(env_id)
    result = NoopResult(registered_id, [], [], [])
    n_frames, size = (STACK_SIZE, SCREEN_SIZE) if model is None else _frames_seen(model)
    game = gym.make(registered_id, **{**defaults, **(env_kwargs or {}), "max_num_frames_per_episode": max_frames})
    env = RandomActions(
        AtariWrapper(game, NOOP_MAX, terminal_on_life_loss=False, clip_reward=False, screen_size=size), epsilon
    )
    env.action_space.seed(seed)
    with contextlib.closing(env), untouched_global_streams():
        if model is not None and model.action_space != env.action_space:
            raise ValueError(f"The agent's actions are {model.action_space}, but this game's are {env.action_space}.")
        normalizer = None if model is None else model.get_vec_normalize_env()
        for episode in tqdm(range(n_episodes), desc=env_id, unit="game", leave=False, disable=not progress_bar):
            obs, info = env.reset(seed=None if episode else seed)
            score, steps, state, done = 0.0, 0, None, False
            while not done:
                if model is None:
                    action = env.action_space.sample()
                else:
                    seen = obs[-n_frames:] if normalizer is None else normalizer.normalize_obs(obs[-n_frames:])
                    action, state = model.predict(seen, state, np.array([steps == 0]), deterministic=True)
                obs, reward, terminated, truncated, info = env.step(action)
                score, steps, done = score + float(reward), steps + 1, terminated or truncated
            result.scores.append(score)
            result.frames.append(info["episode_frame_number"])
            result.steps.append(steps)
    if verbose:
        print(result)
    return result
