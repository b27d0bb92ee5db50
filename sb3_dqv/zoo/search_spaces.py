"""What ``-optimize`` searches. Every parameter has the name and the unit of its hyperparameter."""

from collections.abc import Callable, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

MLP_SPACE: dict[str, BaseDistribution] = {
    "learning_rate": FloatDistribution(2e-4, 5e-3, log=True),
    "v_learning_rate": FloatDistribution(2e-4, 5e-3, log=True),
    "buffer_size": IntDistribution(2_000, 100_000, log=True),  # V averages over the buffer, so short ones often win
    "n_steps": IntDistribution(1, 10, log=True),
    "target_update_interval": IntDistribution(10, 1_000, log=True),
    "exploration_fraction": FloatDistribution(0.05, 0.5, log=True),
    "exploration_final_eps": FloatDistribution(0.001, 0.1, log=True),
    "gamma": CategoricalDistribution([0.98, 0.99, 0.995]),
}
CNN_SPACE: dict[str, BaseDistribution] = {
    "learning_rate": FloatDistribution(3e-5, 1e-3, log=True),
    "v_learning_rate": FloatDistribution(3e-5, 1e-3, log=True),
    "buffer_size": IntDistribution(20_000, 1_000_000, log=True),
    "n_steps": IntDistribution(1, 10, log=True),
    "target_update_interval": IntDistribution(250, 10_000, log=True),
    "exploration_fraction": FloatDistribution(0.02, 0.3, log=True),
    "exploration_final_eps": FloatDistribution(0.001, 0.1, log=True),
}


def _suggest(trial: optuna.Trial, name: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    suggest: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return suggest(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)


def sampler(
    has_v: bool, own: Mapping[str, BaseDistribution]
) -> Callable[[optuna.Trial, int, int, dict[str, Any]], dict[str, Any]]:
    """
    A sampler with the zoo's signature. Its ``additional_args`` may hold ``images`` (search the space for CNNs),
    ``entry`` (the configured hyperparameters) and ``fixed`` (names not to search).

    :param own: What a user's algorithm searches as well
    """

    def sample(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
        space = {**(CNN_SPACE if additional_args.get("images") else MLP_SPACE), **own}
        entry, fixed = additional_args.get("entry", {}), set(additional_args.get("fixed", ()))
        if not has_v:
            fixed.add("v_learning_rate")
        if entry.get("replay_buffer_class") or additional_args.get("using_her_replay_buffer"):
            fixed.add("n_steps")
        if entry.get("exploration_steps") is not None:  # it would override the fraction
            shares: Any = space.pop("exploration_fraction")
            low, high = (max(int(share * entry["n_timesteps"]), 1) for share in (shares.low, shares.high))
            space["exploration_steps"] = IntDistribution(low, high, log=True)
        return {name: _suggest(trial, name, distribution) for name, distribution in space.items() if name not in fixed}

    return sample
