import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dqv import DDQN, DQV, DQVMax

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)
DICT = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), vector=spaces.Box(-1, 1, (2,)))


def count(*networks):
    return sum(parameter.numel() for parameter in {p for network in networks for p in network.parameters()})


@pytest.mark.parametrize("cls", [DQV, DQVMax])
@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("separate", 3_371_847),
        ("hard", 1_687_719),
        ("dueling-3rd", 3_293_863),
        ("dueling-2nd", 4_342_439),
        ("dueling-1st", 8_241_831),
        ("tiny", 214_743),
    ],
)
def test_parameter_counts(cls, architecture, expected):
    model = cls("CnnPolicy", envs.Spaced(ATARI, spaces.Discrete(6)), policy_kwargs={"architecture": architecture})
    assert count(model.q_net, model.v_net) == expected
    online, target = getattr(model, cls.target_of[0]), getattr(model, f"{cls.target_of[0]}_target")
    assert count(model.policy) == expected + count(online) == expected + count(target)


@pytest.mark.parametrize(
    ("architecture", "side", "expected"),
    [("micro", 6, 309_991), ("pooled", 4, 146_151)],  # frames shrink to 13 and 6, or to 19, 10, 8 and 4
)
def test_the_parameters_of_the_networks_for_small_frames(architecture, side, expected):
    env = envs.Spaced(spaces.Box(0, 255, (4, 42, 42), np.uint8), spaces.Discrete(6))
    model = DQV("CnnPolicy", env, policy_kwargs={"architecture": architecture})
    body = 16 * (4 * 6 * 6 + 1) + 32 * (16 * 3 * 3 + 1) + 128 * (32 * side * side + 1)
    assert count(model.q_net, model.v_net) == 2 * body + (6 + 1) * 129 == expected


@pytest.mark.parametrize("cls", [DQV, DQVMax, DDQN])
def test_the_advantage_head_adds_zero_mean_advantages_to_a_level(cls, tmp_path):
    model = cls("MlpPolicy", envs.Spaced(spaces.Box(-9, 9, (2,))), policy_kwargs={"net_arch": [], "advantage_head": True})
    weight = th.tensor([[1.0, 0], [0, 1], [0, 2], [0, 6]])
    model.q_net.head[0].load_state_dict({"weight": weight, "bias": th.zeros(4)})
    model.save(tmp_path / "model.zip")
    model.policy.save(tmp_path / "policy.pt")
    states, expected = np.float32([[5, 1], [-1, 0]]), [[3, 4, 8], [-1, -1, -1]]
    assert model.q_values(states).tolist() == cls.load(tmp_path / "model.zip").q_values(states).tolist() == expected
    assert type(model.policy).load(tmp_path / "policy.pt", "cpu").q_net(th.tensor(states)).tolist() == expected


@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", spaces.Box(-1, 1, (3,))), ("MultiInputPolicy", DICT)])
def test_hard_shares_all_but_the_output(policy, space):
    model = DQV(policy, envs.Spaced(space), policy_kwargs={"architecture": "hard"})
    assert count(model.q_net, model.v_net) == count(model.q_net) + 65


@pytest.mark.parametrize(
    ("cls", "policy", "space", "architecture", "message"),
    [
        (DQV, "MlpPolicy", spaces.Box(-1, 1, (3,)), "tiny", "needs CnnPolicy"),
        (DQV, "MultiInputPolicy", DICT, "dueling-3rd", "needs CnnPolicy"),
        (DDQN, "CnnPolicy", ATARI, "hard", "this algorithm has no V"),
        (DQV, "CnnPolicy", ATARI, "dueling", "must be one of"),
    ],
)
def test_meaningless_combinations_are_refused(cls, policy, space, architecture, message):
    with pytest.raises(ValueError, match=message):
        cls(policy, envs.Spaced(space), policy_kwargs={"architecture": architecture})


def test_rescaling_touches_only_bounded_entries():
    space = spaces.Box(np.float32([0, -np.inf, 3]), np.float32([4, np.inf, 3]))
    model = DQV("MlpPolicy", envs.Spaced(space), policy_kwargs={"net_arch": [], "rescale_inputs": True})
    model.q_net.head[0].load_state_dict({"weight": th.eye(3), "bias": th.zeros(3)})
    assert model.q_values(np.float32([[0, 7, 3], [3, -7, 3]])).tolist() == [[-1, 7, 3], [0.5, -7, 3]]


def test_he_initialisation():
    model = DQV("CnnPolicy", envs.Spaced(ATARI), policy_kwargs={"architecture": "tiny", "he_init": True}, seed=0)
    for network in (model.q_net, model.v_net, model.v_net_target):
        assert network.features_extractor.linear[0].weight.std().item() == pytest.approx((2 / 784) ** 0.5, rel=0.02)


def test_parameter_vectors():
    first, second = (DQV("CnnPolicy", envs.Walk(image=True), seed=seed).policy for seed in (0, 1))
    second.load_from_vector(first.parameters_to_vector())
    th.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("architecture", "n_weights"),
    # The convolution has 4·9·16 + 16 weights, the dense layer 1,024·128 + 128, and the outputs 129·3 and 129.
    [
        ("separate", 2 * 131_792 + 516),
        ("hard", 131_792 + 516),
        ("dueling-1st", 592 + 2 * 131_200 + 516),
        ("tiny", 2 * 8372 + 132),
        ("pooled-board", 2 * (1184 + 9248 + 36_992) + 516),  # 3·3·32 numbers reach its dense layer
    ],
)
def test_what_q_and_v_share_on_a_board(architecture, n_weights):
    model = DQV("CnnPolicy", "MinAtar/Breakout-v1", policy_kwargs={"architecture": architecture, "layer_norm": False})
    assert sum(weight.numel() for weight in {*model.q_net.parameters(), *model.v_net.parameters()}) == n_weights


@pytest.mark.parametrize("architecture", ["separate", "hard", "dueling-1st", "pooled-board"])
def test_layer_norm_covers_a_boards_dense_layer_by_default(architecture):
    model = DQV("CnnPolicy", "MinAtar/Breakout-v1", policy_kwargs={"architecture": architecture})
    obs = model.env.reset()
    before = model.q_values(obs), model.state_values(obs)
    with th.no_grad():
        for layer in {network.features_extractor.linear[0] for network in (model.q_net, model.v_net)}:
            layer.weight *= 10
            layer.bias *= 10
    np.testing.assert_allclose(np.append(model.q_values(obs), model.state_values(obs)), np.append(*before), atol=2e-3)


@pytest.mark.parametrize("architecture", ["separate", "hard"])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_board_model_takes_weights_with_or_without_layer_norm(layer_norm, architecture, tmp_path):
    env, network = envs.Spaced(spaces.Box(0, 1, (5, 5, 2))), {"architecture": architecture}
    giver = DQV("CnnPolicy", env, policy_kwargs={**network, "layer_norm": layer_norm}).learn(120)
    taker, obs = DQV("CnnPolicy", env, policy_kwargs=network).learn(120), env.observation_space.sample()
    taker.set_parameters(giver.get_parameters())
    taker.save(tmp_path / "model")
    for model in (taker, DQV.load(tmp_path / "model")):
        assert model.policy.layer_norm == layer_norm
        np.testing.assert_allclose(model.q_values(obs), giver.q_values(obs), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 8, 8), (19, 19, 3)])
def test_the_pooled_network_takes_any_board(shape):
    model = DQV("CnnPolicy", envs.Spaced(spaces.Box(0, 1, shape)), policy_kwargs={"architecture": "pooled-board"})
    assert model.learn(120)._n_updates == 5


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (4,)), spaces.Box(0, 255, (4, 42, 42), np.uint8), spaces.Box(0, 1, (70, 70))]
)
def test_the_pooled_network_refuses_what_is_no_board(space):
    with pytest.raises(ValueError, match="needs a board"):
        DQV("CnnPolicy", envs.Spaced(space), policy_kwargs={"architecture": "pooled-board"})
