"""The episodes that give a run its final score."""

import contextlib
import copy
from typing import Any

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_dqv.envs.masks import masks_at_hand
from sb3_dqv.evaluation.limits import CUT_KEY
from sb3_dqv.study.folder import Run

MAX_EVAL_ENVS = 10
FINAL_SEED_OFFSET = 2**31  # the final episodes start in states that no run of a study trained on


class RandomAgent:
    """Stands in for an agent that has diverged."""

    def __init__(self, space: Any, seed: int) -> None:
        self.space = copy.deepcopy(space)
        self.space.seed(seed)

    def predict(self, obs: Any, episode_start: np.ndarray, **_: Any) -> tuple[np.ndarray, None]:
        if (masks := masks_at_hand(obs)) is None:
            return np.array([self.space.sample() for _ in episode_start]), None
        return np.array([self.space.sample(np.asarray(mask, np.int8)) for mask in masks]), None


def final_scores(run: Run, manager: Any, agent: Any) -> dict[str, Any]:
    n_episodes, cut = run.evaluation["final_episodes"], []

    def note_cuts(names: dict[str, Any], _: object) -> None:
        cut.extend(names["info"].keys() & {CUT_KEY})

    manager.seed = (run.seed * 16 + FINAL_SEED_OFFSET) % (2**32 - 16)
    with contextlib.closing(manager.create_envs(min(n_episodes, MAX_EVAL_ENVS), eval_env=True)) as env:
        if not isinstance(agent, RandomAgent) and agent.get_vec_normalize_env() is not None:
            sync_envs_normalization(agent.get_env(), env)
        scores: Any = evaluate_policy(agent, env, n_episodes, callback=note_cuts, return_episode_rewards=True)[0]
    return {"scores": [float(score) for score in scores], "n_cut": len(cut)}
