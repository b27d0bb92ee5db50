"""The reference against an update written out by hand, and the CPU's back end against the reference."""

import copy

import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noisy, assert_same_weights
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn
from torch.nn import functional as F

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax
from sb3_dqv.learning import cpu
from sb3_dqv.learning.cpu import adam, backend, convolutions, cores, frames, steps
from sb3_dqv.learning.cpu.program import Program
from sb3_dqv.learning.reference import Backend
from sb3_dqv.networks.architectures import ARCHITECTURES
from sb3_dqv.networks.centering import fit_centering

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
VECTORS = spaces.Box(-1, 1, (5,))
BOARDS = [spaces.Box(0, 1, shape, dtype) for shape, dtype in (((9, 9, 2), bool), ((3, 5, 6), np.uint8), ((4, 4), np.float32))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"))]
NARROW = {"features_extractor_kwargs": {"features_dim": 32}}  # with 512 units, nearly every batch meets a kink


class Sprite(envs.Spaced):
    """Noise in one small place, on a background that stays."""

    def __init__(self):
        super().__init__(IMAGES)
        self.rng = np.random.default_rng(0)
        self.background = self.rng.integers(256, size=IMAGES.shape, dtype=np.uint8)

    def _obs(self):
        image, (top, left) = self.background.copy(), self.rng.integers(41, size=2)
        image[:, top : top + 4, left : left + 4] = self.rng.integers(256, size=(4, 4, 4))
        return image

    def reset(self, **kwargs):
        return self._obs(), super().reset(**kwargs)[1]

    def step(self, action):
        return self._obs(), *super().step(action)[1:]


def by_hand(model, batch):
    """The paper's update in plain PyTorch, with no code of ours but the networks."""
    policy, after = model.policy, batch.next_observations

    def backup(values):
        return batch.rewards + (1 - batch.dones) * batch.discounts * values

    policy.set_training_mode(False)
    with th.no_grad():
        if type(model) is DQV:
            targets = [backup(policy.v_net_target(after.clone()))] * 2
        else:
            next_q = policy.q_net_target(after.clone())
            best = (policy.q_net(after.clone()) if type(model) is DDQN else next_q).argmax(1, keepdim=True)
            targets = [backup(policy.v_net(after.clone()))] if model.has_v else []
            targets.append(backup(next_q.gather(1, best)))
    policy.set_training_mode(True)
    fits = [(policy.q_net, policy.optimizer), *([(policy.v_net, policy.v_optimizer)] if model.has_v else [])]
    for (network, optimizer), target in zip(fits, targets, strict=True):
        values = network(batch.observations.clone())
        values = values.gather(1, batch.actions) if network is policy.q_net else values
        losses = {"huber": F.huber_loss, "mse": F.mse_loss}[model.loss](values, target, reduction="none")
        optimizer.zero_grad()
        (batch.weights * losses).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), model.max_grad_norm)
        optimizer.step()


def by_learner(model, batch):
    model.learner.update(model, batch)


def closest_tie(pool, images):
    """The least gap between the two largest values of any window."""
    largest, where = F.max_pool2d(images, pool.kernel_size, ceil_mode=pool.ceil_mode, return_indices=True)
    others = images.flatten(2).scatter(2, where.flatten(2), -th.inf).view(images.shape)
    return (largest - F.max_pool2d(others, pool.kernel_size, ceil_mode=pool.ceil_mode)).min()


def twin(model):
    """The same agent on the reference."""
    other = copy.copy(model)
    other.policy, other.learner = copy.deepcopy(model.policy), copy.deepcopy(model.learner)
    other.learner.backend = Backend()
    return other


def meets_a_kink(model, batch):
    """Where rounding decides the sign of a ReLU's input or a pool's winner, two right gradients differ by more than it."""
    model, found = twin(model), []
    for layer in model.policy.modules():
        if type(layer) in (nn.ReLU, nn.LeakyReLU):
            layer.register_forward_pre_hook(
                lambda _, x: found.append(
                    x[0].requires_grad and x[0][x[0] != 0].abs().min() < (2e-6 if x[0].dim() == 4 else 1e-5)
                )
            )
        elif type(layer) is nn.MaxPool2d:
            layer.register_forward_pre_hook(lambda pool, x: found.append(x[0].requires_grad and closest_tie(pool, *x) < 1e-6))
    by_learner(model, batch)
    return any(found)


def make(cls, space, policy_kwargs, **kwargs):
    # A large eps keeps Adam from blowing rounding errors in tiny gradients up to whole steps.
    optimizer_kwargs = {"eps": 1e-3, **policy_kwargs.get("optimizer_kwargs", {})}
    env = Sprite() if space is Sprite else envs.Spaced(copy.deepcopy(space))
    model = cls(
        "CnnPolicy" if len(env.observation_space.shape) > 1 else "MlpPolicy",
        env,
        **{"n_steps": 2, "learning_rate": 1e-3, "seed": 0, "device": "cpu", **kwargs},
        policy_kwargs={**policy_kwargs, "optimizer_kwargs": optimizer_kwargs},
    ).learn(40)
    with th.no_grad():
        for name in cls.target_of:
            for parameter in getattr(model, f"{name}_target").parameters():
                parameter.mul_(1.3)
    if model.policy.center_images:
        fit_centering(model.policy, model.replay_buffer, 0, 1)
        if space is Sprite:  # or its centred background would be nearly zero, and so on every kink
            for network in model.policy.children():
                network.centering.shift += th.randn_like(network.centering.shift)
    return model


def assert_updates_agree(model, other, update_other, n_updates=4):
    before = model.policy.parameters_to_vector()
    with model.learner.training(model.policy, 16, "float32"):
        for step in range(n_updates):
            for _ in range(60):
                batch = model.replay_buffer.sample(16)
                batch.weights = th.linspace(0.5, 2, 16, device=model.device)[:, None]
                if not meets_a_kink(other, batch):
                    break
            else:
                pytest.fail("Every batch met a kink, so there was none to compare on.")
            for agent, update in ((model, by_learner), (other, update_other)):
                th.manual_seed(step)
                update(agent, batch)
                agent._n_updates += 1
    th.testing.assert_close(model.policy.state_dict(), other.policy.state_dict(), rtol=1e-4, atol=2e-6)
    assert np.abs(model.policy.parameters_to_vector() - before).max() > 5e-4
    for n in (1, 16):
        obs = batch.observations[:n].cpu().numpy().reshape(n, *model.observation_space.shape)
        np.testing.assert_allclose(model.q_values(obs), other.q_values(obs), atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("loss", "max_norm"), [("huber", 10), ("mse", 0.05)])
@pytest.mark.parametrize(
    ("cls", "space", "policy_kwargs"),
    [
        *(
            (cls, VECTORS, kwargs)
            for cls in (DQV, DQVMax, DDQN, DeepQ)
            for kwargs in ({}, {"features_extractor_class": Noisy})
        ),
        *((cls, VECTORS, {"architecture": "hard"}) for cls in (DQV, DQVMax)),
        *((DQVMax, IMAGES, {"architecture": name, **NARROW}) for name in ("separate", "dueling-2nd")),
        (DQV, IMAGES, {"features_extractor_class": Noisy}),
    ],
)
def test_the_reference_equals_plain_pytorch(cls, space, policy_kwargs, loss, max_norm, device, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    model = make(cls, space, policy_kwargs, loss=loss, max_grad_norm=max_norm, scale_rewards=False, device=device)
    model.learner.backend = Backend()
    assert_updates_agree(model, twin(model), by_hand)


@pytest.fixture
def ran(monkeypatch):
    """The parts of the CPU's back end that have done work. Small networks take the paths of large ones too."""
    found = set()

    def spy(owner, name, label):
        original = getattr(owner, name)

        def wrapper(*args):
            result = original(*args)
            found.update([label] if result else [])
            return result

        monkeypatch.setattr(owner, name, staticmethod(wrapper) if owner is Program else wrapper)

    assert cpu.fits_this_torch()
    spy(Program, "unwind", "program")
    spy(adam, "step", "adam")
    spy(cores.Helper, "both", "helper")
    spy(frames, "find_changes", "background")
    spy(backend.CpuBackend, "_chain", "chain")
    monkeypatch.setattr(backend, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(backend, "WORTH_SPLITTING", 0)
    return found


class InARow(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        images = [nn.Conv2d(space.shape[0], 3, 9, 7), nn.Tanh(), nn.Flatten()] if len(space.shape) == 3 else []
        self.front, self.act = nn.Sequential(*images), nn.ELU()
        self.dense = nn.Linear(108 if images else space.shape[0], 8)

    def forward(self, x):
        """Named steps and a docstring change nothing."""
        x = self.front(x)
        return self.act(self.dense(x))


class Residual(InARow):
    def forward(self, x):
        x = self.dense(x)
        return x + self.act(x)


class ByMode(InARow):
    def forward(self, x):
        return self.act(self.dense(x)) if self.training else self.dense(x)


class Wasteful(InARow):
    def forward(self, x):
        x = self.dense(x)
        self.act(x)
        return x


class CalledDifferently(InARow):
    def __call__(self, x):
        return -super().__call__(x)


FOR_IMAGES = [name for name in ARCHITECTURES if name != "pooled-board"]
ALL = {"program", "chain", "adam"}
CASES = [
    *((cls, IMAGES, {"architecture": name, **NARROW}, ALL) for cls in (DQV, DQVMax) for name in FOR_IMAGES),
    *((DQVMax, space, {"architecture": "pooled-board", "layer_norm": True}, ALL) for space in BOARDS),
    *((DDQN, IMAGES, {"architecture": name, **NARROW}, ALL) for name in ("separate", "tiny", "micro", "pooled")),
    *((DQVMax, Sprite, {"architecture": name, **NARROW}, {*ALL, "background"}) for name in ("separate", "micro")),
    (DQV, Sprite, {"architecture": "pooled", "center_images": False, "he_init": False, **NARROW}, {*ALL, "background"}),
    *((cls, VECTORS, {"architecture": "hard"}, ALL) for cls in (DQV, DQVMax)),
    *(
        (cls, VECTORS, kwargs, ALL)
        for cls in (DQV, DQVMax, DDQN, DeepQ)
        for kwargs in ({}, {"net_arch": [8, 6]}, {"activation_fn": nn.Tanh})
    ),
    *((DQV, VECTORS, {"activation_fn": kind}, ALL) for kind in (nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid)),
    *((DQVMax, space, {"net_arch": [16], "layer_norm": True}, ALL) for space in (VECTORS, *BOARDS)),
    *((DQV, space, {"rescale_inputs": True}, ALL) for space in (spaces.Box(0, 9, (3,)), spaces.Discrete(4, start=1))),
    *((DQV, BOARDS[0], {"architecture": name}, ALL) for name in ("hard", "dueling-1st", "tiny")),
    (DQVMax, IMAGES, {"architecture": "pooled", "advantage_head": True, **NARROW}, ALL),
    *((DQV, VECTORS, {"architecture": name, "advantage_head": True}, ALL) for name in ("separate", "hard")),
    (DQV, VECTORS, {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}, ALL),
    *((DQV, VECTORS, {"optimizer_class": kind}, {"program"}) for kind in (th.optim.RMSprop, th.optim.AdamW)),
    *((cls, space, {"features_extractor_class": Noisy}, {"adam"}) for cls in (DQV, DDQN) for space in (VECTORS, IMAGES)),
    *((DQV, space, {"features_extractor_class": InARow, "net_arch": []}, ALL) for space in (VECTORS, IMAGES)),
    *(
        (DQV, VECTORS, {"features_extractor_class": kind}, {"adam"})
        for kind in (Residual, ByMode, Wasteful, CalledDifferently)
    ),
]


@pytest.mark.parametrize(("threads", "loss", "max_norm"), [(1, "huber", 10), (2, "mse", 0.05)])
@pytest.mark.parametrize(("cls", "space", "policy_kwargs", "expected"), CASES)
def test_the_cpu_back_end_equals_the_reference(cls, space, policy_kwargs, expected, threads, loss, max_norm, ran, monkeypatch):
    th.set_num_threads(threads)
    if threads == 2:
        for name in ("LARGE_WEIGHT", "SMALL_PRODUCT", "MANY_VALUES"):
            monkeypatch.setattr(steps, name, 4000 if name == "LARGE_WEIGHT" else 100)
        monkeypatch.setattr(convolutions, "MANY_PATCH_VALUES", 100)
    model = make(cls, space, policy_kwargs, loss=loss, max_grad_norm=max_norm)
    assert model.learner.backend.name == "cpu"
    assert_updates_agree(model, twin(model), by_learner)
    side_by_side = threads == 2 and cls.has_v and "program" in expected and not model.learner.shares_weights(model.policy)
    assert ran == expected | ({"helper"} if side_by_side else set())


class Demanding(DQVMax):
    """Reads a setting that changes, statistics of the whole batch, the states, the weights and the other network."""

    target_of = ("q_net", "v_net")

    def targets(self, nets, batch):
        next_v = nets.v_net_target(batch.next_states)
        return batch.backup(next_v - next_v.mean() * self._n_updates), nets.q_net_target(batch.states).amax(dim=1)

    def q_loss(self, values, targets, batch):
        decay = sum(weight.square().sum() for weight in self.q_net.parameters())
        agreement = (values.amax(dim=1, keepdim=True) - self.v_net(batch.states)).square()
        return super().q_loss(values, targets, batch) / values.std().detach() + 0.01 * decay + agreement

    def v_loss(self, values, targets, batch):
        slopes = th.autograd.grad(values.sum(), list(self.v_net.parameters()), create_graph=True)
        return (values - targets).abs().pow(1.5)[:, 0] + 0.01 * sum(slope.square().sum() for slope in slopes)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("space", [VECTORS, BOARDS[0]])
def test_a_users_targets_and_losses_compute_the_same_on_both(space, threads, ran):
    th.set_num_threads(threads)
    model = make(Demanding, space, {"layer_norm": False})
    assert_updates_agree(model, twin(model), by_learner)
    assert ran == {"program", "adam", *(["helper"] if threads == 2 else [])}


def test_a_loss_that_broadcasts_and_images_that_are_not_bytes():
    class Broadcasting(DQV):
        def v_loss(self, values, targets, batch):
            return F.mse_loss((values * th.arange(1.0, 4).expand(16, 3)).gather(1, batch.actions), targets, reduction="none")

    model = make(Broadcasting, Sprite, {"architecture": "tiny", **NARROW})
    assert_updates_agree(model, twin(model), by_learner)
    images = model.replay_buffer.sample(16).observations.numpy()
    np.testing.assert_allclose(model.q_values(images.astype(np.float32)), model.q_values(images), atol=1e-5)


def halve(module, inputs, output):
    return output / 2


def replace_data(model):
    model.q_net.head[0].weight.data = model.q_net.head[0].weight.data * 2


def replace_layer(model):
    model.q_net.head[1] = nn.Softsign()


def replace_forward(model):
    model.v_net.head[1].forward = th.sin


def reset_statistics(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg"] = th.ones_like(state["exp_avg"])


@pytest.mark.parametrize(
    "change",
    [
        *(replace_data, replace_layer, replace_forward, reset_statistics),
        lambda model: model.q_net.head[0].register_forward_hook(halve),
        lambda model: model.v_net.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
        lambda model: model.q_net.head[2].weight.register_hook(lambda gradient: -gradient),
        lambda model: model.v_net.head[2].weight.requires_grad_(False),
        lambda model: model.policy.optimizer.state.clear(),
        lambda model: model.q_net.head[0].weight.data.mul_(3),
        lambda model: nn.utils.parametrize.register_parametrization(model.q_net.head[0], "weight", nn.Tanh()),
    ],
)
def test_a_change_in_the_middle_of_a_run_counts_at_once(change):
    model = make(DQVMax, VECTORS, {"layer_norm": False})
    other = twin(model)
    assert_updates_agree(model, other, by_learner, 2)
    change(model), change(other)
    assert_updates_agree(model, other, by_learner, 2)


def test_a_hook_on_all_modules_is_called():
    model, seen = DQV("MlpPolicy", envs.Walk()).learn(120), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model.learn(4, reset_num_timesteps=False)
    assert {model.q_net, model.v_net, model.v_net_target} <= set(seen)


@pytest.mark.parametrize("fault", [None, lambda *args, **kwargs: None], ids=["gone", "changed"])
def test_on_a_torch_whose_private_names_do_not_fit_the_reference_runs(fault, monkeypatch):
    monkeypatch.setattr(adam, "th", type("Torch", (), {**vars(th), "_fused_adam_": fault}))
    monkeypatch.setattr(cpu, "fits_this_torch", cpu.fits_this_torch.__wrapped__)
    model = DQV("MlpPolicy", envs.Walk(), device="cpu").learn(120)
    assert model.learner.backend.name == "reference" and model._n_updates == 5


def train_on_two_threads(algorithm, callback=None):
    th.set_num_threads(2)
    kwargs = {"learning_starts": 20, "target_update_interval": 16, "lr_final_fraction": 0.5, "seed": 3}
    return algorithm("CnnPolicy", envs.Spaced(IMAGES), **kwargs).learn(90, callback)


def test_a_seeded_run_repeats_bit_for_bit_with_or_without_a_callback(algorithm):
    first = train_on_two_threads(algorithm)
    assert_same_weights(first, train_on_two_threads(algorithm))
    assert_same_weights(first, train_on_two_threads(algorithm, lambda *_: True))
    assert th.get_num_threads() == 2


def test_a_users_callback_never_sees_v_in_the_middle_of_a_step():
    def check(names, _):
        model = names["self"]
        steps = {int(state["step"]) for state in model.policy.v_optimizer.state.values()}
        assert steps == ({model._n_updates} if model._n_updates else set())
        return True

    assert train_on_two_threads(DQV, check)._n_updates == 17


def test_one_thread_means_one_thread(monkeypatch):
    monkeypatch.setattr(cores, "second_team", None)
    assert DQV("CnnPolicy", envs.Spaced(IMAGES)).learn(110)._n_updates == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_numpy_starts_no_threads_for_us_and_keeps_them_for_the_environment(threads, monkeypatch):
    def numpy_threads():
        return next(pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"])

    def limited(dot, right):
        return cores.on_one_numpy_thread(lambda: seen.add(("product", numpy_threads())) or dot(right))

    seen = set()
    monkeypatch.setattr(steps, "on_one_numpy_thread", limited)
    th.set_num_threads(threads)
    with threadpool_limits(2, "blas"):
        model = DQV("MlpPolicy", envs.Spaced(VECTORS), learning_starts=4, policy_kwargs={"net_arch": [600, 600]}, device="cpu")
        model.learn(12, lambda *_: seen.add(("step", numpy_threads())) or True)
        model.predict(np.zeros((64, 5)))
        assert numpy_threads() == 2
    assert seen == {("product", 1), ("step", 2)}


@pytest.mark.parametrize(
    ("base", "space", "kwargs", "expected"),
    [
        (DQV, VECTORS, {}, 1),
        (DDQN, BOARDS[0], {"batch_size": 32}, 1),
        (DDQN, IMAGES, {"policy_kwargs": {"architecture": "tiny"}}, 4),  # few weights, each used many times
        (DQV, IMAGES, {}, 2),
        (DQV, VECTORS, {"policy_kwargs": {"features_extractor_class": Residual}}, 4),  # its work is not known
    ],
)
def test_only_the_update_of_a_small_network_gives_up_pytorchs_threads(base, space, kwargs, expected):
    in_updates, in_steps = set(), set()

    class Spy(base):
        def targets(self, nets, batch):
            in_updates.add(th.get_num_threads())
            return super().targets(nets, batch)

    th.set_num_threads(4)
    model = Spy(
        "MlpPolicy" if space is VECTORS else "CnnPolicy", envs.Spaced(space), learning_starts=4, device="cpu", **kwargs
    )
    model.learn(12, lambda *_: in_steps.add(th.get_num_threads()) or True)
    assert (in_updates, in_steps, th.get_num_threads()) == ({expected}, {2 if expected == 2 else 4}, 4)


def test_the_second_thread_keeps_to_a_limit_from_its_first_task_on():
    th.set_num_threads(8)
    with cores.second_team() as helper:
        assert helper.both(th.get_num_threads, lambda: cores.on_one_torch_thread(th.get_num_threads)) == [4, 1]
        assert helper.both(th.get_num_threads, th.get_num_threads) == [4, 4]


def test_a_dead_units_statistics_never_turn_subnormal_and_its_weights_move_as_in_pytorch():
    ours, theirs = (th.optim.Adam([nn.Parameter(th.ones(3))], betas=(0.9, 0.98), fused=True) for _ in range(2))
    (weight,), (their_weight,) = ours.param_groups[0]["params"], theirs.param_groups[0]["params"]

    def has_subnormals(optimizer):
        (state,) = optimizer.state.values()
        return [bool(((state[name] != 0) & (state[name].abs() < th.finfo().tiny)).any()) for name in ("exp_avg", "exp_avg_sq")]

    cpu_backend = backend.CpuBackend()
    for step in range(5000):
        weight.grad, their_weight.grad = (th.tensor([1.0, step == 0, -1e-3 * (step == 0)]) for _ in range(2))
        cpu_backend.step(ours, float("inf"))
        theirs.step()
        assert has_subnormals(ours) == [False, False]
    assert has_subnormals(theirs) == [True, True]
    assert th.equal(weight, their_weight)


def test_frozen_layers_and_hooks_are_respected():
    model = DQV("MlpPolicy", envs.Walk())
    frozen, free = model.q_net.head[0].weight.requires_grad_(False), model.q_net.head[-1].weight
    before = frozen.clone(), free.clone()
    model.learn(130)
    assert th.equal(frozen, before[0]) and not th.equal(free, before[1])
    calls = []
    model.v_net.register_forward_hook(lambda *_: calls.append("forward"))
    model.policy.v_optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    model.learn(8, reset_num_timesteps=False)
    assert calls == ["forward", "step"] * 2


def test_training_goes_on_from_set_parameters(algorithm):
    source = algorithm("MlpPolicy", envs.Walk(), seed=0).learn(140)
    other = algorithm("MlpPolicy", envs.Walk(), seed=1).learn(140)
    other.set_parameters(copy.deepcopy(source.get_parameters()))
    other.replay_buffer = copy.deepcopy(source.replay_buffer)
    for model in (source, other):
        model.set_logger(Logger(None, []))
        model.train(3, 32)
    assert_same_weights(source, other)
