"""The defaults that depend on the environment. docs/from-dqn.md gives the reason for each."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dqv.envs.atari import ATARI_MARK
from sb3_dqv.networks.architectures import is_board
from sb3_dqv.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_dqv.replay.stores import has_images

# The zoo's `atari` entries have the values of the first two.
FOR_IMAGES = {"learning_rate": 1e-4, "target_update_interval": 1000, "batch_size": 32}
FOR_CNN = {"he_init": True, "center_images": True}
FOR_VECTORS = {"learning_rate": 1e-3, "target_update_interval": 250, "batch_size": 64}
FOR_BOARDS = {**FOR_VECTORS, "batch_size": 128}
FOR_BOARD_CNN = {"he_init": True}
FOR_DENSE_LAYERS = {"layer_norm": True}
OFFLINE_FINAL_FRACTION = 0.05  # at a constant rate, the policy that a fixed log gives swings from update to update
OFFLINE_COPIES_PER_COPY = 5  # a value travels one step per target copy, and online only every fourth step has an update
POLICY_ARGUMENTS = (*FOR_CNN, *FOR_DENSE_LAYERS)


def hyperparameters(space: spaces.Space, env: VecEnv | None) -> dict[str, Any]:
    is_clipped_atari = env is not None and env.has_attr(ATARI_MARK) and env.get_attr("clips_rewards")[0]
    by_space = FOR_IMAGES if has_images(space) else FOR_BOARDS if is_board(space) else FOR_VECTORS
    return {**by_space, "scale_rewards": not is_clipped_atari}


def policy_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) or (is_board(space) and len(space.shape or ()) == 3) else "MlpPolicy"


def policy_kwargs(policy_class: type, given: dict[str, Any], space: spaces.Space, env: VecEnv | None) -> dict[str, Any]:
    """What a new model's policy gets on top of the ``policy_kwargs`` that it was given."""
    chosen: dict[str, Any] = {}
    # A network of the user's own may be pretrained, or expect its inputs as SB3 gives them.
    is_stock_cnn = policy_class is CnnPolicy and given.get("features_extractor_class") in (None, NatureCNN)
    is_board_cnn = is_stock_cnn and is_board(space, given.get("normalize_images", True))
    if is_stock_cnn and given.get("normalize_images", True) and is_image_space(space):
        chosen.update(FOR_CNN)
    elif is_board_cnn:
        chosen.update(FOR_BOARD_CNN)
    shapes_layers = given.keys() & {"net_arch", "activation_fn", "features_extractor_class"}
    is_mlp = policy_class in (MlpPolicy, MultiInputPolicy)
    if (is_mlp or is_board_cnn) and not shapes_layers and not has_images(space):
        chosen.update(FOR_DENSE_LAYERS)
    chosen = {name: value for name, value in chosen.items() if name not in given}
    normalizer = None if env is None else unwrap_vec_normalize(env)
    if given.get("rescale_inputs") and normalizer is not None and normalizer.norm_obs:
        # What is normalised no longer has the bounds of its space.
        keys = space.keys() if isinstance(space, spaces.Dict) else ()
        chosen["rescale_inputs"] = [key for key in keys if key not in (normalizer.norm_obs_keys or ())]
    return chosen


def lack_layer_norm(weights: dict[str, Any]) -> bool:
    """True for a policy's weights, ours or those of SB3's DQN, in which an activation follows Q's first dense layer."""
    places = [f"q_net.{layers}" for layers in ("head", "q_net", "features_extractor.linear")]
    has_hidden_layer = any(f"{place}.{index}.weight" in weights for place, index in zip(places, (2, 2, 0), strict=True))
    return has_hidden_layer and not any(f"{place}.1.weight" in weights for place in places)
