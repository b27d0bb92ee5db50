"""What people override, hook, wrap and plug in on SB3's DQN. Each test expects the same of that class and ours."""

import copy

import cloudpickle
import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noisy, assert_same_weights
from stable_baselines3 import DQN, dqn
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecCheckNan, VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from sb3_dqv import DQV, DeepQ, DQVMax, FrameReplayBuffer, policies

SHORT = {"learning_starts": 20, "buffer_size": 200, "batch_size": 8, "target_update_interval": 16, "seed": 0}
GREEDY = {**SHORT, "exploration_initial_eps": 0, "exploration_final_eps": 0}


@pytest.fixture(params=[DQN, DQVMax, DeepQ], ids=lambda cls: cls.__name__)
def cls(request):
    return request.param


def policy_class(cls):
    return dqn.MlpPolicy if cls is DQN else policies.MlpPolicy


def assert_learns(model, n_steps=60):
    before = copy.deepcopy(model.q_net.state_dict())
    model.learn(n_steps)
    assert model._n_updates > 0 and any(not th.equal(value, before[name]) for name, value in model.q_net.state_dict().items())


def test_predict(cls):
    class Stubborn(cls):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return np.full_like(super().predict(observation, state, episode_start, deterministic)[0], 2), state

    env = envs.Walk()
    Stubborn("MlpPolicy", env, **SHORT).learn(60)
    assert set(env.actions[:20]) == {0, 1, 2} and env.actions[20:] == [2] * 40


@pytest.mark.parametrize("owner", ["policy class", "policy", "q_net"])
def test_the_policys_choice(cls, owner):
    def worst(network, obs):
        return network(obs).argmin(dim=1)

    class Pessimist(policy_class(cls)):
        def _predict(self, obs, deterministic=True):
            return worst(self.q_net, obs)

    env = envs.Walk()
    model = cls(Pessimist if owner == "policy class" else "MlpPolicy", env, learning_rate=0, **GREEDY)
    if owner != "policy class":
        getattr(model, owner)._predict = lambda obs, deterministic=True: worst(model.q_net, obs)
    states = th.as_tensor(model.learn(40).replay_buffer.observations[20:40, 0], device=model.device)
    assert env.actions[20:] == worst(model.q_net, states).tolist()


def test_each_protected_method_is_called_with_sb3s_arguments(cls):
    calls = []

    class Watched(cls):
        def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
            calls.append("act")
            return super()._sample_action(learning_starts, action_noise, n_envs)

        def _store_transition(self, replay_buffer, buffer_action, new_obs, reward, dones, infos):
            calls.append("store")
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward + 100, dones, infos)

        def _update_current_progress_remaining(self, num_timesteps, total_timesteps):
            calls.extend(["progress"] if num_timesteps else [])
            super()._update_current_progress_remaining(num_timesteps, total_timesteps)

        def _on_step(self):
            calls.append("step")
            super()._on_step()

        def collect_rollouts(self, env, callback, train_freq, replay_buffer, **kwargs):
            calls.append("collect")
            return super().collect_rollouts(env, callback, train_freq, replay_buffer, **kwargs)

        def train(self, gradient_steps, batch_size=100):
            calls.append(("train", gradient_steps, batch_size))
            super().train(gradient_steps, batch_size)

    model = Watched("MlpPolicy", envs.Walk(), **{**SHORT, "learning_starts": 4}).learn(8)
    assert calls == ["collect", *["act", "store", "progress", "step"] * 4] * 2 + [("train", 1, 8)]
    assert model.replay_buffer.rewards[:8].min() > 99


def test_overrides_keep_the_masks():
    class Shaped(DQVMax):
        def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
            return [self.predict(self._last_obs)[0]] * 2

        def _store_transition(self, replay_buffer, buffer_action, new_obs, reward, dones, infos):
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward * 2, dones, infos)

    samples = Shaped("MlpPolicy", "MaskedMDP-v0", **SHORT).learn(60).replay_buffer.take(np.arange(60))
    running = samples.dones[:, 0] == 0
    assert samples.next_masks[running].tolist() == envs.LEGAL[samples.next_observations[running, 0].cpu()].tolist()


def test_schedules_and_rates_of_ones_own(cls):
    class Slow(cls):
        def _update_learning_rate(self, optimizer):
            optimizer.param_groups[0]["lr"] = 0.125

        def _update_current_progress_remaining(self, num_timesteps, total_timesteps):
            self._current_progress_remaining = 0.25

    model = Slow("MlpPolicy", envs.Walk(), **SHORT)
    model.exploration_schedule = lambda progress: progress / 2
    assert model.learn(40).exploration_rate == model.policy.optimizer.param_groups[0]["lr"] == 0.125
    model = cls("MlpPolicy", envs.Walk(), **SHORT)
    model.lr_schedule = lambda _: 0.5
    assert model.learn(24).policy.optimizer.param_groups[0]["lr"] == 0.5


def test_a_subclass_that_sets_itself_up_and_saves_more(cls, tmp_path):
    class Curious(cls):
        def __init__(self, *args, bonus=1.0, _init_setup_model=True, **kwargs):
            super().__init__(*args, _init_setup_model=False, **kwargs)
            self.bonus = bonus
            if _init_setup_model:
                self._setup_model()

        def _setup_model(self):
            super()._setup_model()
            self.novelty, self.temperature = nn.Linear(2, 1), th.rand(1)

        def _get_torch_save_params(self):
            return [*super()._get_torch_save_params()[0], "novelty"], ["temperature"]

    model = Curious("MlpPolicy", envs.Walk(), bonus=3.0, **SHORT).learn(40)
    model.temperature += 1
    model.save(tmp_path / "model")
    loaded = Curious.load(tmp_path / "model", envs.Walk(), "cpu")
    assert loaded.bonus == 3 and th.equal(loaded.novelty.weight, model.novelty.weight) and loaded.temperature > 1
    assert_learns(loaded)


def test_a_training_loop_of_ones_own(cls):
    model = cls("MlpPolicy", envs.Walk(), **SHORT)
    _, callback = model._setup_learn(40)
    for _ in range(10):
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer, learning_starts=20)
        model.train(1, 8)
    assert (model.num_timesteps, model._n_updates) == (40, 10) and "train/loss" in model.logger.name_to_value


def test_a_callback_finds_sb3s_local_names_and_can_change_the_reward(cls):
    class Shaping(BaseCallback):
        def _on_step(self):
            assert {"actions", "buffer_actions", "new_obs", "dones", "infos", "env", "replay_buffer"} <= self.locals.keys()
            assert self.locals["total_timesteps"] == 40 and self.locals["self"] is self.model
            self.locals["rewards"] += 100
            return True

    assert cls("MlpPolicy", envs.Walk(), **SHORT).learn(40, Shaping()).replay_buffer.rewards[:40].min() > 99


@pytest.mark.parametrize("image", [False, True])
def test_a_hook_added_in_a_run_is_called_and_what_it_keeps_stays_as_it_was(cls, image):
    kept = []

    def add_hook(names, _):
        model = names["self"]
        if model.num_timesteps == 40:
            layer = next(layer for layer in model.q_net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
            layer.register_forward_hook(lambda _, __, output: kept.append((output, output.clone())))
        return True

    cls("CnnPolicy" if image else "MlpPolicy", envs.Walk(image=image), **GREEDY).learn(48, add_hook)
    assert len(kept) == 8 + 3  # for acting, and for the updates
    assert all(th.equal(output, then) and output.min() < 0 and output.is_contiguous() for output, then in kept)


def test_weights_and_gradients_can_be_read_as_usual(cls):
    model = cls("CnnPolicy", envs.Walk(image=True), **SHORT).learn(24)
    assert all(weight.view(-1).shape == weight.grad.view(-1).shape for weight in model.q_net.parameters())
    assert model.replay_buffer.sample(2).observations.view(2, -1).shape == (2, 2 * 36 * 36)


@pytest.mark.parametrize("part", ["policy", "q_net"])
def test_torch_compile(cls, part, tmp_path):
    model, graphs = cls("MlpPolicy", envs.Walk(), **SHORT), []
    th.compiler.reset()
    setattr(model, part, th.compile(getattr(model, part), backend=lambda graph, _: graphs.append(graph) or graph.forward))
    assert_learns(model)
    model.save(tmp_path / "model")
    obs = th.ones(1, 2, device=model.device)
    assert part == "policy" or graphs
    th.testing.assert_close(cls.load(tmp_path / "model").q_net(obs), model.q_net(obs))


class Unusual(BaseFeaturesExtractor):
    """A layer that cannot be deep-copied, and a closure over itself."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.utils.weight_norm(nn.Linear(2, 4))
        self.run = lambda x: self.layer(x)

    def forward(self, x):
        return self.run(x)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(th.ones(1))

    def forward(self, x):
        return x * th.sigmoid(self.slope * x)


class SignDescent(th.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @th.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.param_groups[0]["lr"] * weight.grad.sign()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "policy_kwargs",
    [
        *({"features_extractor_class": extractor} for extractor in (Noisy, Unusual)),
        *({"activation_fn": activation} for activation in (Swish, nn.PReLU, lambda: nn.ReLU(inplace=True))),
        *({"optimizer_class": optimizer} for optimizer in (SignDescent, th.optim.SGD, th.optim.RAdam)),
        {"optimizer_kwargs": {"amsgrad": True}},
        {"optimizer_kwargs": {"foreach": True}},
    ],
)
def test_layers_and_optimisers_of_ones_own(cls, policy_kwargs, tmp_path):
    model = cls("MlpPolicy", envs.Walk(), policy_kwargs=dict(policy_kwargs), **{**SHORT, "target_update_interval": 1000})
    model.learn(24)
    obs = th.ones(2, 2, device=model.device)
    target = model.q_net_target(obs.clone()).detach()
    assert_learns(model)
    th.testing.assert_close(model.q_net_target(obs.clone()), target)
    model.save(tmp_path / "model")
    assert_same_weights(model, cls.load(tmp_path / "model"))


def test_an_optimiser_that_is_replaced_or_scheduled(cls):
    model = cls("MlpPolicy", envs.Walk(), **SHORT)
    model.policy.optimizer = th.optim.AdamW(model.policy.parameters())
    assert_learns(model)
    assert len(model.policy.optimizer.state) == len(list(model.q_net.parameters()))  # it steps nothing but Q
    model, steps = cls("MlpPolicy", envs.Walk(), **SHORT), []
    step = model.policy.optimizer.step
    model.policy.optimizer.step = lambda: steps.append(step())
    assert model.learn(40)._n_updates == len(steps) == 5


@pytest.mark.parametrize("base", [ReplayBuffer, FrameReplayBuffer])
def test_a_buffer_of_ones_own(cls, base):
    class Hopeful(base):
        def add(self, obs, next_obs, action, reward, done, infos):
            super().add(obs, next_obs, action, reward * 0, done, infos)

        def sample(self, batch_size, env=None):
            samples = super().sample(batch_size, env)
            return samples._replace(rewards=samples.rewards + 5, dones=th.ones_like(samples.dones))

    extra = {"prioritized_replay": True} if cls is not DQN and base is FrameReplayBuffer else {}
    model = cls("MlpPolicy", envs.Treadmill(), 0.02, train_freq=1, replay_buffer_class=Hopeful, **SHORT, **extra).learn(400)
    assert model.q_net(th.zeros(1, 1, device=model.device)).max().item() == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("wrap", [VecMonitor, VecNormalize, VecCheckNan, lambda env: VecFrameStack(env, 3)])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_vector_wrappers(cls, wrap):
    env = wrap(make_vec_env(envs.Walk, 2))
    model = cls("MlpPolicy", env, **SHORT)
    assert_learns(model, 64)
    assert model.get_env() is env and [episode["l"] for episode in model.ep_info_buffer] == [7] * 8


def test_worker_processes(cls):
    env = make_vec_env(envs.Walk, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    assert_learns(cls("MlpPolicy", env, **SHORT))
    env.close()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))])
def test_a_copy_of_a_model_trains_on_its_own(cls, duplicate):
    model = cls("MlpPolicy", envs.Walk(), **SHORT).learn(40)
    before, other = model.policy.parameters_to_vector(), duplicate(model)
    assert_learns(other)
    assert model.policy.parameters_to_vector().tolist() == before.tolist() and model.env.get_attr("n_steps") == [40]


def test_deep_q_makes_the_update_of_sb3s_dqn():
    common = {**SHORT, "learning_rate": 1e-2, "replay_buffer_class": ReplayBuffer, "learning_starts": 100}
    theirs = DQN("MlpPolicy", envs.Walk(), **common).learn(60)
    ours = DeepQ("MlpPolicy", envs.Walk(), loss="huber", scale_rewards=False, **common).learn(1)
    ours.set_parameters(copy.deepcopy(theirs.get_parameters()), exact_match=False)
    ours.replay_buffer = theirs.replay_buffer
    for model in (theirs, ours):
        np.random.seed(0)
        model.train(5, 16)
    th.testing.assert_close(list(ours.q_net.parameters()), list(theirs.q_net.parameters()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("policy", "space"), [("MlpPolicy", spaces.Box(0, 9, (3,))), ("CnnPolicy", envs.Walk(image=True).observation_space)]
)
@pytest.mark.parametrize("ours", [DQV, DQVMax])
def test_the_weights_of_sb3s_dqn_become_those_of_q(ours, policy, space, tmp_path):
    theirs = DQN(policy, envs.Spaced(space), **SHORT).learn(40)
    theirs.save(tmp_path / "dqn")
    model = ours(policy, envs.Spaced(space), **SHORT).learn(40)
    model.set_parameters(tmp_path / "dqn", exact_match=False)
    obs = space.sample()
    expected = theirs.q_net(theirs.policy.obs_to_tensor(obs)[0]).detach().cpu()
    np.testing.assert_allclose(model.q_values(obs), expected, atol=1e-5)
    model.learning_rate = 0
    np.testing.assert_allclose(model.learn(40).q_values(obs), expected, atol=1e-5)  # no statistic upsets them
