import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_same_weights
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqv import DQV, DQVMax, from_preset, make_atari_env


@pytest.mark.parametrize(
    ("env", "env_id", "preset"),
    [("Pendulum-v1", "Pendulum-v1", None), ("pong", "PongNoFrameskip-v4", "cpu")],
)
def test_it_trains_as_the_zoo_does(env, env_id, preset, script, tmp_path):
    model = from_preset("DQV-Max", env, preset, seed=3, n_timesteps=96, learning_starts=32, gamma=0.9)
    model.learn(model.remaining_timesteps)
    assert not list(tmp_path.iterdir()) and model._n_updates > 0
    conf = f"-conf sb3_dqv.presets.{preset}.dqvmax" if preset else ""
    script("train", f"--algo dqvmax --env {env_id} {conf} --seed 3 -n 96 --eval-freq -1 -params learning_starts:32 gamma:0.9")
    assert_same_weights(model, DQVMax.load(tmp_path / f"logs/dqvmax/{env_id}_1/{env_id}"))


@pytest.mark.parametrize(
    ("make_env", "budget", "n_actions"),
    [
        (lambda: gym.make("Pendulum-v1"), 50_000, 16),
        (lambda: make_vec_env("CartPole-v1", 3), 50_000, 2),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync"), 50_000, 2),
        (envs.Walk, 10**6, 3),
        (lambda: envs.Spaced(spaces.Dict(a=spaces.Discrete(2))), 10**6, 3),
        (lambda: envs.Spaced(spaces.Box(0, 1, (7, 7, 3), bool)), 10**6, 3),
        (lambda: envs.Walk(image=True), 10**7, 3),
        (lambda: gym.make("ALE/Pong-v5"), 10**7, 6),
        (lambda: make_atari_env("Pong"), 10**7, 6),
    ],
)
def test_an_environment_of_ones_own_gets_the_entry_that_fits_it(make_env, budget, n_actions):
    model = from_preset("dqv", make_env(), learning_starts=8, buffer_size=100, batch_size=4)
    assert (type(model), model.remaining_timesteps, model.action_space.n) == (DQV, budget, n_actions)
    assert model.learn(48)._n_updates > 0


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: gym.make("ALE/Pong-v5", obs_type="ram"),
        lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4),
        lambda: envs.Spaced(spaces.Box(-1, 1, (5, 5))),
    ],
)
def test_vectors_and_tables_reach_a_dense_network_as_they_are(make_env):
    env = make_env()
    model = from_preset("dqv", env)
    assert model.observation_space == env.observation_space
    assert not any(isinstance(layer, th.nn.Conv2d) for layer in model.policy.modules())


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("name", ["CartPole", "gymnasium:CartPole-v1"])
def test_an_id_may_be_written_as_for_gym_make(name):
    assert_same_weights(from_preset("dqv", name, seed=0), from_preset("dqv", "CartPole-v1", seed=0))


@pytest.mark.parametrize("n_envs", [1, 3, 8])
def test_another_number_of_environments_makes_as_many_updates(n_envs):
    model = from_preset("dqvmax", make_vec_env("Acrobot-v1", n_envs), learning_starts=0, batch_size=4).learn(96)
    assert model._n_updates == 96 * 3 / 4


@pytest.mark.parametrize(
    ("arguments", "kwargs", "message"),
    [
        (("dqvmx", "CartPole-v1"), {}, "nearest match is 'dqvmax'"),
        ((DQVMax, "CartPole-v1"), {}, "must be a name"),
        (("dqv", envs.Walk), {}, "must be an id, an environment"),
        (("dqv", "Pong", "cpus"), {}, "nearest match is 'cpu'"),
        (("dqv", "CartPole-v1", "cpu"), {}, "no settings for CartPole-v1"),
        (("dqv", "CartPole-v1"), {"gama": 0.9}, "nearest match is 'gamma'"),
        (("dqv", "Pong"), {"env_kwargs": {"obs_type": "ram"}}, "gives its RAM"),
        (("dqv", envs.Walk()), {"n_envs": np.int64(2)}, "given by its id"),
    ],
)
def test_mistakes_are_named(arguments, kwargs, message):
    with pytest.raises(ValueError, match=message):
        from_preset(*arguments, **kwargs)


def test_the_published_dqns_entry_builds_its_network():
    network = from_preset("deepq", "MinAtar/Breakout-v1").q_net
    assert sum(weight.numel() for weight in network.parameters()) == (4 * 9 * 16 + 16) + (1024 * 128 + 128) + 129 * 3
