"""The zoo's own algorithms in a study: on our environments, and with our networks where the study names them."""

import contextlib
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN

from sb3_dqv.centering import Centering, fit_centering
from sb3_dqv.networks import SMALL_NETWORKS, he_initialize
from sb3_dqv.study import arms
from sb3_dqv.zoo.environments import EnvManager


class CenteredExtractor(BaseFeaturesExtractor):
    """Another extractor, behind the preprocessing of ``center_images``. Saved models name this class by its path."""

    def __init__(self, observation_space: spaces.Space, extractor_class: type[BaseFeaturesExtractor], **kwargs: Any) -> None:
        centering, extractor = Centering(observation_space), extractor_class(observation_space, **kwargs)
        super().__init__(observation_space, extractor.features_dim)
        self.centering, self.extractor = centering, extractor

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.extractor(self.centering(observations))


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

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        kwargs = hyperparams["policy_kwargs"] = arms.policy_kwargs_of(hyperparams)
        self.he_init, self.center_images = kwargs.pop("he_init", False), kwargs.pop("center_images", False)
        if small := SMALL_NETWORKS.get(kwargs.pop("architecture", "")):
            kwargs.update(features_extractor_class=small, net_arch=kwargs.get("net_arch", []))
        if self.center_images:
            inner = kwargs.get("features_extractor_class", NatureCNN)
            kwargs.update(features_extractor_class=CenteredExtractor, normalize_images=False)
            kwargs["features_extractor_kwargs"] = {**kwargs.get("features_extractor_kwargs", {}), "extractor_class": inner}
            if inner is NatureCNN:
                kwargs.setdefault("net_arch", [])  # as SB3 does when it sees that class
        return super()._preprocess_hyperparams(hyperparams)

    def learn(self, model: Any) -> None:
        if self.he_init:
            online, target = model.policy.children()
            he_initialize(online)
            target.load_state_dict(online.state_dict())
        callbacks = [*self.callbacks, _FitCentering()] if self.center_images else self.callbacks
        with contextlib.closing(model.env):
            model.learn(self.n_timesteps, callbacks)  # the zoo would save an interrupted model as if it were final
        self.save_trained_model(model)
