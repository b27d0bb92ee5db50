"""What ``-i`` takes over from the earlier run: all that the command does not say otherwise."""

from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dqv.algorithms import ValueAlgorithm, storage
from sb3_dqv.zoo import command_line, entries, runs, state

# A buffer is of no use once one of these has changed.
SHAPE_THE_BUFFER = {"buffer_size", "n_envs", "replay_buffer_class", *entries.ENV_KEYS} - {"normalize", "monitor_kwargs"}


class EarlierRun:
    """
    :param model_file: The model to go on from, in a run's folder or on its own
    :param algorithm: The class that is to load it
    :param env_id: The environment to go on in
    """

    def __init__(self, model_file: Path, algorithm: type[ValueAlgorithm], env_id: str) -> None:
        self.model_file, self.algorithm = model_file, algorithm
        state.finish_move(model_file.parent)
        self.header = storage.read_model_header(model_file)
        storage.check_algorithm(model_file, self.header, algorithm)
        params = runs.params_folder(model_file.parent)
        self.arguments = runs.saved_arguments(params) if params else {}
        self.config = runs.read_saved(params / "config.yml") if params else {}
        self.same_env = self.arguments.get("env", env_id) == env_id

    def entry(self, configured: Any) -> dict[str, Any]:
        """
        A run keeps its own settings, not today's YAML.

        :param configured: Reads today's entry, which says how to build an environment that the run knows nothing of
        """
        if self.config and self.same_env:
            print(f"Going on with the settings of {self.model_file.parent}. Only -params changes those of a resumed run.")
            return dict(self.config)
        keys = entries.ENV_KEYS if self.config else (*entries.ZOO_KEYS, "policy")
        kept = {key: value for key, value in self.config.items() if key not in keys or key == "normalize"}
        return {**{key: value for key, value in configured().items() if key in keys}, **kept, "n_envs": self.header["n_envs"]}

    def load(self, env: VecEnv, changed: set[str], truncate_last_trajectory: bool, **overrides: Any) -> ValueAlgorithm:
        """The model, with its buffer if that is of its moment and still fits."""
        if "policy" in changed:
            raise ValueError(f"The policy of {self.model_file} cannot change, because its weights would not fit another.")
        normalizes = unwrap_vec_normalize(env) is not None
        if normalizes != (self.header.get("saved_normalization") is not None):
            raise ValueError(f"{self.model_file} was trained with{'out' * normalizes} `normalize`; set it the same.")
        if (seed := command_line.options().seed) not in (-1, self.header["seed"]) and seed >= 0:
            overrides["seed"] = seed
        model = self.algorithm.load(self.model_file, env, **overrides)
        buffer_file = self.model_file.with_name(state.BUFFER)
        if not buffer_file.exists():
            print(f"There is no {buffer_file}: the loaded policy will refill the replay buffer before any update.")
        elif changed & SHAPE_THE_BUFFER or not self.same_env:
            print("The environment or the buffer's settings have changed: the loaded policy will refill a new buffer.")
        else:
            model.load_replay_buffer(buffer_file, truncate_last_trajectory)
            if getattr(model.replay_buffer, "moment", None) != model.moment:
                del model.replay_buffer
                print(f"{buffer_file} is from another moment than the model: the loaded policy will refill a new one.")
        return model
