"""The zoo's own algorithms in a study: on our environments, and with our networks where the study names them."""

import contextlib
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqv.algorithms import ValueAlgorithm
from sb3_dqv.networks.blueprint import SETTINGS, Blueprint
from sb3_dqv.networks.centering import fit_centering
from sb3_dqv.study.arms import is_dqn_like
from sb3_dqv.zoo.environments import EnvManager


class _FitCentering(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        if model.num_timesteps > model.learning_starts:
            n_coming = model.gradient_steps if model.gradient_steps >= 0 else self.locals["num_collected_steps"] * model.n_envs
            fit_centering(model.policy, model.replay_buffer, model._n_updates, n_coming)


class ForeignManager(EnvManager):
    """Runs one of the zoo's own algorithms."""

    blueprint: Blueprint | None = None

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """The zoo's last look at the hyperparameters, and its only one with the environment at hand."""
        policy: Any = ValueAlgorithm.policy_aliases.get(hyperparams["policy"])
        if is_dqn_like(self.algo) and policy is not None:
            kwargs = {"features_extractor_class": policy.default_extractor, **(hyperparams.get("policy_kwargs") or {})}
            shape = {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
            self.blueprint = Blueprint(env.observation_space, env.action_space, **shape)  # type: ignore[arg-type]
            hyperparams = {**hyperparams, "policy_kwargs": {**kwargs, **self.blueprint.for_sb3()}}
        return super()._preprocess_action_noise(hyperparams, saved, env)

    def learn(self, model: Any) -> None:
        callbacks = list(self.callbacks)
        if self.blueprint is not None:
            online, target = model.policy.children()
            self.blueprint.initialize(online)
            target.load_state_dict(online.state_dict())
            callbacks += [_FitCentering()] if self.blueprint.center_images else []
        with contextlib.closing(model.env):
            model.learn(self.n_timesteps, callbacks)  # the zoo would save an interrupted model as if it were final
        self.save_trained_model(model)
