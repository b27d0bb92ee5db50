"""The model and the environment that the zoo would build, for a Python program."""

import argparse
import contextlib
import io
from fractions import Fraction
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv import presets, settings
from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm, defaults
from sb3_dqv.envs.atari import is_atari_name, resolve_atari, shows_its_screen
from sb3_dqv.envs.interface import first_chain
from sb3_dqv.envs.wrapping import as_vec_env
from sb3_dqv.networks.architectures import is_board
from sb3_dqv.zoo import entries
from sb3_dqv.zoo.manager import DQVManager

MAKE_ENVIRONMENTS = (*entries.ENV_KEYS, "n_envs")


class _Builder(DQVManager):
    """Reads an entry that it is handed, for an environment that need not be registered, and writes nothing."""

    is_atari = staticmethod(is_atari_name)  # type: ignore[assignment]
    is_minigrid = staticmethod(lambda _: False)  # type: ignore[assignment]

    def __init__(self, algo: str, env_id: str, file: str, entry: dict[str, Any], overrides: dict[str, Any], seed: Any) -> None:
        super().__init__(argparse.Namespace(), algo, env_id, "", hyperparams=overrides, seed=seed, verbose=0, config=file)
        self._chosen = entry

    def _configured_entry(self) -> dict[str, Any]:
        return self._chosen

    def arguments(self) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):
            arguments, self.env_wrapper, _, self.vec_env_wrapper = self._preprocess_hyperparams(self.read_hyperparameters()[0])
        return arguments


def _registered_id(name: str, env_kwargs: dict[str, Any]) -> str:
    """``gym.make`` also takes an id without its version, and one with a module before it."""
    if name in gym.registry:
        return name
    with contextlib.closing(gym.make(name, **env_kwargs)) as env:
        return env.spec.id  # type: ignore[union-attr]


def _is_raw(env: Any) -> bool:
    """True for a single environment whose spaces no wrapper has changed."""
    spaces = ("observation_space", "action_space")
    return isinstance(env, gym.Env) and all(getattr(env, name) == getattr(env.unwrapped, name) for name in spaces)


def _entry_for_object(env: Any, known: Any, source: object) -> dict[str, Any]:
    """The entry of its id, or else of its kind of observations. What it is wrapped in stays."""
    space = getattr(env, "single_observation_space", env.observation_space)
    if _is_raw(env) and shows_its_screen(env):
        return entries.find_entry(known, "Pong", source)
    innermost = next(reversed(first_chain(env)), None) if isinstance(env, VecEnv) else env.unwrapped
    spec, policy = getattr(innermost, "spec", None), defaults.policy_for(space)
    family = "default" if policy != "CnnPolicy" else "minatar" if is_board(space) else "atari"
    if (name := spec.id if spec is not None and spec.id in known and family == "default" else family) not in known:
        raise ValueError(f"There are no settings for observations like {space} in {source}: it has no entry {name}.")
    entry = {key: value for key, value in known[name].items() if key != "env_wrapper" or (name != family and _is_raw(env))}
    return entry | ({"policy": policy} if isinstance(space, gym.spaces.Dict) else {})


def _with_equal_updates(arguments: dict[str, Any], n_planned: int, n_envs: int) -> dict[str, Any]:
    """``train_freq`` and ``gradient_steps`` that give another number of environments as many updates per step."""
    train_freq, n_updates = arguments.get("train_freq", 4), arguments.get("gradient_steps", 1)
    if n_planned == n_envs or not isinstance(train_freq, int) or n_updates <= 0:
        return {}
    per_round = Fraction(n_updates * n_envs, train_freq * n_planned)
    return {"train_freq": per_round.denominator, "gradient_steps": per_round.numerator}


def from_preset(algo: str, env: Any, preset: str | None = None, **kwargs: Any) -> ValueAlgorithm:
    """
    Build the model and the environment that ``python -m rl_zoo3.train`` would. ``model.learn(model.remaining_timesteps)``
    then trains for the entry's budget.

    :param algo: The zoo's name of one of our algorithms, or of one that you have registered
    :param env: An id or an Atari game, or an environment or a vector of your own. That gets the entry of its id, or else the
        one for its observations: ``minatar`` for boards with channels, ``atari`` for images and ``default`` for the rest.
        It is not copied, so ``train_freq`` is set for the entry's number of updates per step.
    :param preset: ``paper`` or ``cpu``. Default: the algorithm's own entries.
    :param kwargs: Arguments of the class and keys of an entry, such as ``n_timesteps``. They replace the entry's, as
        ``-params`` do.
    """
    if not isinstance(algo, str):
        raise ValueError(f"algo must be a name, such as 'dqvmax', not {algo!r}.")
    if not isinstance(env, str | gym.Env | gym.vector.VectorEnv | VecEnv):
        raise ValueError(f"env must be an id, an environment or a vector of environments, not {env!r}.")
    algo = settings.named("algorithm", algo, ALGORITHMS)
    if preset and preset not in presets.families():
        raise settings.unknown("preset", preset, presets.families())
    if "callback" in kwargs:
        raise ValueError("Pass callbacks to learn().")
    own = {name: kwargs.pop(name) for name in entries.SET_BY_THE_ZOO if name in kwargs}
    file = entries.config_file(algo, preset or "")
    known, source = entries.read_config(file), f"the {preset or 'default'} settings of {algo}"
    if isinstance(env, str):
        env, needed = resolve_atari(env) if is_atari_name(env) else (_registered_id(env, kwargs.get("env_kwargs", {})), {})
        if needed:
            kwargs["env_kwargs"] = needed | kwargs.get("env_kwargs", {})
        builder = _Builder(algo, env, str(file), entries.find_entry(known, env, source), kwargs, own.get("seed"))
        arguments, env = builder.arguments(), builder.create_envs(builder.n_envs, no_log=True)
    else:
        for name in kwargs.keys() & MAKE_ENVIRONMENTS:
            raise ValueError(f"{name} is for an environment that is given by its id. Make your own object as you want it.")
        builder = _Builder(algo, "own", str(file), _entry_for_object(env, known, source), kwargs, own.get("seed"))
        arguments = builder.arguments()
        env = as_vec_env(env if builder.env_wrapper is None else builder.env_wrapper(env))
        if not kwargs.keys() & {"train_freq", "gradient_steps"}:
            arguments |= _with_equal_updates(arguments, builder.n_envs, env.num_envs)
    model = ALGORITHMS[algo](env=env, **arguments, **own)
    model._total_timesteps, model.v_rate_is_ours = builder.n_timesteps, builder._v_rate_is_ours
    return model
