"""What a model writes to files, and how it goes on from them. ``storage.py`` has the formats."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_device

from sb3_dqv import export, settings
from sb3_dqv.algorithms import buffers, defaults, storage
from sb3_dqv.algorithms.clock import SCHEDULE_OF, Clock
from sb3_dqv.algorithms.collector import Rollout
from sb3_dqv.algorithms.model import Model
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.streams import global_streams, untouched_global_streams


class Saves(Model):
    """The part of ``ValueAlgorithm`` that saves, loads and exports."""

    def save(self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """
        Save the model atomically: whatever goes wrong, an earlier file at ``path`` stays as it was.

        :param path: The file, with or without ``.zip``
        :param exclude: Further attributes to leave out
        :param include: Attributes to save that are left out by default
        """
        self.policy.check_finite()
        snapshot = copy.copy(self)
        vars(snapshot).update(storage.identity(type(self)), clock=dataclasses.asdict(self.clock), _rollout=vars(self._rollout))
        snapshot._saved_streams = self._saved_streams or self._streams_at_stop or global_streams()
        snapshot.saved_normalization = self._normalization()
        with atomic_write(path, ".zip") as file:
            super(Saves, snapshot).save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrStream,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model. The file is a pickle, which can run any code.

        What you pass wins, and all else goes on: the random streams unless ``seed`` is given, and the statistics of a
        ``VecNormalize`` unless ``env`` brings its own. The global generators are left alone.

        :param path: The file, with or without ``.zip``
        :param env: Needed only to learn further
        :param device: PyTorch device
        :param custom_objects: Values to use in place of saved attributes, which are then not unpickled
        :param print_system_info: Print the versions that wrote the file, and the present ones
        :param force_reset: Reset ``env`` before the next step
        :param kwargs: Hyperparameters that replace the saved ones. They are checked like new ones.
        """
        data, states, system = storage.read_model(path, cls, get_device(device), custom_objects)
        if print_system_info:
            storage.print_systems(system)
        given = storage.checked_overrides(data, kwargs, custom_objects, settings.arguments_of(cls))
        if env is None:
            env = data.pop("env", None)
        else:
            env = cls._like_training(env, data.get("saved_normalization"), data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            data.update(n_envs=env.num_envs, **({"_last_obs": None} if force_reset else {}))
        with untouched_global_streams():
            model = cls(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)
            vars(model).update({**data, **given}, clock=Clock(**data["clock"]), _rollout=Rollout(**data["_rollout"]))
            model.clock.given += [SCHEDULE_OF[name] for name in given.keys() & SCHEDULE_OF.keys() if given[name] is not None]
            model._setup_model()
            for name, variable in (states.pop("pytorch_variables", None) or {}).items():
                if variable is not None:
                    recursive_setattr(model, f"{name}.data", variable.data)
            model.set_parameters(states, exact_match=True, device=device)
        if "precision" not in given and not model.learner.backend.can_use_bfloat16(model.device):
            model.chosen_precision = "float32"
        if model.seed is not None and model.device.type == "cuda":  # as seeding did when the run began
            th.backends.cudnn.deterministic, th.backends.cudnn.benchmark = True, False
        if given.get("seed") is not None:
            model.set_random_seed(model.seed)
        elif model.env is not None and model.seed is not None:
            # The run's own seed would replay its first episodes.
            model.env.seed(int(np.random.SeedSequence([model.seed, model.num_timesteps]).generate_state(1)[0] >> 1))
        return model

    def _excluded_save_params(self) -> list[str]:
        transient = ["learner", "_collector", "_in_learn", "_is_offline", "_is_collecting", "_streams_at_stop"]
        return [*super()._excluded_save_params(), *transient, "lr_schedule", "exploration_schedule", "_schedule_settings"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *(["policy.v_optimizer"] if self.has_v else [])], []

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        return {**parameters, "policy": storage.without_compile_prefixes(parameters["policy"])}

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. With ``exact_match=False``, the file or the parameters of SB3's DQN give Q their weights."""
        given = (
            load_path_or_dict if isinstance(load_path_or_dict, dict) else storage.read_parameters(load_path_or_dict, device)
        )
        chosen = self.chosen_policy_kwargs or {}
        if chosen.get("layer_norm") and defaults.lack_layer_norm(given.get("policy", {})):
            chosen["layer_norm"] = False  # a default must not stand in the way of weights that the user gives
            self.policy.drop_layer_norm()
        super().set_parameters(given, exact_match, device)
        self.learner.weights_were_replaced(self.policy)

    @property
    def moment(self) -> tuple[str, int, int]:
        """Identifies this point of this run. A saved buffer carries it, so that it is never taken for another's."""
        return self.clock.run_id, self._n_calls, self._n_updates

    def save_replay_buffer(self, path: PathOrStream) -> None:
        """Save the replay buffer atomically, as a pickle."""
        storage.write_buffer(path, self.replay_buffer, self.moment)

    def load_replay_buffer(self, path: PathOrStream, truncate_last_traj: bool = True) -> None:
        """
        Replace the replay buffer with a saved one, which keeps its own capacity.

        :param path: The file, with or without ``.pkl``
        :param truncate_last_traj: For HER, treat the unfinished last episode as finished
        """
        buffer = storage.read_buffer(path)
        buffers.check_fit(buffer, self.observation_space, self.action_space, self.n_envs)
        buffers.attach_env(self, buffer, truncate_last_traj)
        goes_on = getattr(buffer, "moment", None) == self.moment and not self._seed_is_new
        self.replay_buffer = self._take_buffer(buffer, keep_stream=goes_on)

    def export(self, path: PathOrStream) -> None:
        """
        Write the greedy agent as an ONNX file. It takes ``observation`` as the environment gives it, in any batch size, and
        ``action_mask`` if the agent has masks. It gives ``action`` and ``q_values``.
        """
        export.write_onnx(path, self.policy, self.algorithm, self.uses_masks, self.interface, self._normalization())
