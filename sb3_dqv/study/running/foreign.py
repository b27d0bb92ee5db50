"""The zoo's own algorithms in a study: on our environments, and with our networks where the study names them."""

import contextlib
import math
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv.algorithms import ValueAlgorithm, defaults
from sb3_dqv.algorithms.clock import Fading
from sb3_dqv.algorithms.collector import check_finite
from sb3_dqv.errors import DivergenceError, NonFiniteError
from sb3_dqv.networks.blueprint import SETTINGS, Blueprint
from sb3_dqv.networks.centering import fit_centering
from sb3_dqv.study.arms import BY_OBSERVATION_SPACE, is_dqn_like
from sb3_dqv.zoo.entries import known_keys
from sb3_dqv.zoo.environments import EnvManager


class _FitCentering(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        if model.num_timesteps > model.learning_starts:
            n_coming = model.gradient_steps if model.gradient_steps >= 0 else self.locals["num_collected_steps"] * model.n_envs
            fit_centering(model.policy, model.replay_buffer, model._n_updates, n_coming)


class _StopAsOursDo(BaseCallback):
    """A value that is not finite is an error of the environment's, or else a divergence."""

    def _on_step(self) -> bool:
        for what, name in (("reward", "rewards"), ("observation", "new_obs")):
            check_finite(what, self.locals.get(name, 0), self.num_timesteps)
        return True

    def _on_rollout_start(self) -> None:
        if not math.isfinite(loss := self.logger.name_to_value.get("train/loss", 0)):
            raise DivergenceError(f"Training diverged: the loss is non-finite ({loss}) by step {self.num_timesteps}.")

    _on_training_end = _on_rollout_start


def _check_weights(model: Any) -> None:
    if not all(weight.isfinite().all() for weight in model.policy.parameters()):
        raise DivergenceError(f"Training diverged: a weight is non-finite by step {model.num_timesteps}.")


class ForeignManager(EnvManager):
    """Runs one of the zoo's own algorithms."""

    blueprint: Blueprint | None = None

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        by_space = {"learning_rate": hyperparams.pop("learning_rate")} if hyperparams.get("learning_rate", 0) is None else {}
        return EnvManager._preprocess_schedules(hyperparams) | by_space

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """The zoo's last look at the hyperparameters, and its only one with the environment at hand."""
        ours = defaults.hyperparameters(env.observation_space, env)
        hyperparams = hyperparams | {name: ours[name] for name in BY_OBSERVATION_SPACE if hyperparams.get(name, 0) is None}
        if (fraction := hyperparams.pop("lr_final_fraction", None)) not in (None, 1):
            rate = hyperparams.get("learning_rate", known_keys(self.algo)["learning_rate"])
            hyperparams["learning_rate"] = Fading(FloatSchedule(rate), fraction)
        policy: Any = ValueAlgorithm.policy_aliases.get(hyperparams["policy"])
        if is_dqn_like(self.algo) and policy is not None:
            kwargs = {"features_extractor_class": policy.default_extractor, **(hyperparams.get("policy_kwargs") or {})}
            shape = {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
            self.blueprint = Blueprint(env.observation_space, env.action_space, **shape)  # type: ignore[arg-type]
            hyperparams = {**hyperparams, "policy_kwargs": {**kwargs, **self.blueprint.for_sb3()}}
        return super()._preprocess_action_noise(hyperparams, saved, env)

    def learn(self, model: Any) -> None:
        callbacks = [_StopAsOursDo(), *self.callbacks]
        if self.blueprint is not None:
            online, target = model.policy.children()
            self.blueprint.initialize(online)
            target.load_state_dict(online.state_dict())
            callbacks += [_FitCentering()] if self.blueprint.center_images else []
        with contextlib.closing(model.env):
            try:
                model.learn(self.n_timesteps, callbacks)  # the zoo would save an interrupted model as if it were final
            except Exception as error:
                if not isinstance(error, NonFiniteError | DivergenceError):
                    _check_weights(model)  # a policy that samples its actions fails on them
                raise
        _check_weights(model)
        self.save_trained_model(model)
