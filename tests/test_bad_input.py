import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_dqv import DDQN, DQV, DiscretizeBox, DivergenceError, FlattenMultiDiscrete, NonFiniteError

VECTORS = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("gamma", 1.5), ("gamma", np.nan), ("tau", -0.1), ("batch_size", 0), ("batch_size", True), ("buffer_size", 0)),
        *(("buffer_size", 10.5), ("learning_starts", -1), ("learning_rate", -1e-3), ("learning_rate", "fast")),
        *(("v_learning_rate", "lin_x"), ("n_steps", 0), ("train_freq", 0), ("train_freq", (1, "day")), ("loss", "l1")),
        *(("gradient_steps", -2), ("target_update_interval", 0), ("exploration_final_eps", 2), ("max_grad_norm", 0)),
        *(("exploration_initial_eps", -1), ("exploration_fraction", -1), ("exploration_steps", -1), ("seed", -1)),
        *(("priority_beta", 2), ("prioritized_replay", "no"), ("stats_window_size", 0), ("lr_final_fraction", 2)),
    ],
)
def test_out_of_range_arguments_are_refused_by_name(name, value, tmp_path):
    with pytest.raises(ValueError, match=f"{name} must be"):
        DQV("MlpPolicy", envs.Walk(), **{name: value})
    DQV("MlpPolicy", envs.Walk()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"{name} must be"):
        DQV.load(tmp_path / "model", **{name: value})
    with pytest.raises(ValueError, match="nearest match is 'batch_size'"):
        DQV.load(tmp_path / "model", batchsize=3)


@pytest.mark.parametrize("name", ["layer_norm", "normalize_images", "rescale_inputs", "activation_fn", "optimizer_class"])
def test_text_is_no_switch_and_no_class(name):
    with pytest.raises(ValueError, match=f"{name} must be .* not the text 'false'"):
        DQV("MlpPolicy", envs.Walk(), policy_kwargs={name: "false"})


def test_ddqn_has_no_v_rate():
    with pytest.raises(ValueError, match="DDQN has no V"):
        DDQN("MlpPolicy", envs.Walk(), v_learning_rate=1e-3)


def test_counts_may_be_floats_or_text():
    kwargs = {"buffer_size": 1e5, "batch_size": "1e1", "train_freq": 2.0, "learning_rate": "1e-4", "exploration_steps": 1e2}
    model = DQV("MlpPolicy", envs.Walk(), **kwargs).learn(1.1e2)
    assert repr((model.buffer_size, model.batch_size, model.learning_rate, model._n_updates)) == "(100000, 10, 0.0001, 5)"


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(("fault", "at"), [("reward", 60), ("observation", 60), ("observation", 63)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_input_never_reaches_the_buffer(fault, at, normalized):
    env = DummyVecEnv([envs.Walk, lambda: envs.Walk(fault, at)])  # step 63 ends an episode
    model = DQV("MlpPolicy", VecNormalize(env, clip_obs=np.inf) if normalized else env)
    with pytest.raises(NonFiniteError, match=rf"Environment 1 returned a non-finite {fault} .* at step {2 * at}\."):
        model.learn(500)
    buffer = model.replay_buffer
    assert buffer.size() == at - 1 and np.isfinite(buffer.rewards).all() and np.isfinite(buffer.next_observations).all()


def test_a_non_finite_first_observation():
    env = envs.Walk()
    env._obs = lambda: np.full(2, np.nan, np.float32)
    with pytest.raises(NonFiniteError, match=r"observation .* at step 0"):
        DQV("MlpPolicy", env).learn(10)


def test_divergence_stops_training_and_is_never_saved(algorithm, tmp_path):
    model = algorithm("MlpPolicy", envs.Walk(), 1e9, max_grad_norm=None, policy_kwargs={"optimizer_class": th.optim.SGD})
    model.save(tmp_path / "model")
    with pytest.raises(DivergenceError, match="loss of Q is non-finite"):
        model.learn(10_000, log_interval=None)
    assert model._n_updates == 100
    for save in (model.save, model.policy.save):
        with pytest.raises(DivergenceError, match="Nothing was saved"):
            save(tmp_path / "model.zip")
    assert np.isfinite(algorithm.load(tmp_path / "model").policy.parameters_to_vector()).all()


@pytest.mark.parametrize(
    ("space", "wrapper"),
    [
        (VECTORS, DiscretizeBox),
        (spaces.MultiDiscrete([2, 3]), FlattenMultiDiscrete),
        (spaces.MultiBinary(2), FlattenMultiDiscrete),
    ],
)
def test_other_action_spaces_name_their_wrapper(space, wrapper):
    env = envs.Spaced(VECTORS, space)
    with pytest.raises(ValueError, match=wrapper.__name__):
        DQV("MlpPolicy", env)
    DQV("MlpPolicy", wrapper(env)).learn(5)
    assert space.contains(env.last_action)


def test_discretize_box_includes_both_ends():
    env = DiscretizeBox(envs.Spaced(VECTORS, spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))), [3, 2])
    assert [env.action(i).tolist() for i in range(env.action_space.n)] == [[-2, 0], [-2, 1], [0, 0], [0, 1], [2, 0], [2, 1]]
    for space, bins, message in [
        (VECTORS, 1, "bins"),
        (spaces.Box(0, np.inf, (1,)), 3, "bounded"),
        (spaces.Box(0, 1, (17,)), 16, "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            DiscretizeBox(envs.Spaced(VECTORS, space), bins)


@pytest.mark.parametrize("illegal", [-np.inf, -1e9, -1, np.nan])
def test_a_mask_for_logits_is_not_read_inverted(illegal):
    env = envs.Walk()
    env.action_masks = lambda: [0, illegal, 0]
    with pytest.raises(ValueError, match="must hold True or 1 for a legal action"):
        DQV("MlpPolicy", env).learn(1)
    env.action_space = spaces.MultiDiscrete([3])
    with pytest.raises(ValueError, match="must hold True or 1 for a legal action"):
        FlattenMultiDiscrete(env).action_masks()


def test_flatten_multi_discrete_with_starts_and_masks():
    inner = envs.Spaced(VECTORS, spaces.MultiDiscrete([2, 3], start=[5, -1]))
    assert not FlattenMultiDiscrete(inner).has_wrapper_attr("action_masks")
    inner.action_masks = lambda: [False, True, True, False, True]
    env = FlattenMultiDiscrete(inner)
    assert [env.action(i).tolist() for i in np.flatnonzero(env.action_masks())] == [[6, -1], [6, 1]]


@pytest.mark.parametrize(
    ("space", "reshape", "is_automatic"),
    [
        (spaces.Box(0, 255, (40, 40, 3), np.uint8), VecTransposeImage, True),
        (spaces.Dict(image=spaces.Box(0, 255, (40, 40, 3), np.uint8)), VecTransposeImage, True),
        (spaces.Box(-1, 1, (2,)), lambda env: VecFrameStack(env, 2), False),
    ],
)
def test_reshaping_after_vec_normalize_is_refused_with_an_order_that_works(space, reshape, is_automatic):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    wrong = VecNormalize(DummyVecEnv([lambda: envs.Spaced(space)]), norm_obs=False)
    with pytest.raises(ValueError, match="change their shape after VecNormalize"):
        DQV(policy, wrong if is_automatic else reshape(wrong)).learn(110)
    right = VecNormalize(reshape(DummyVecEnv([lambda: envs.Spaced(space)])), norm_obs=False)
    assert DQV(policy, right).learn(110)._n_updates == 2
