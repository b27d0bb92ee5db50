import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_dqv import DDQN, DQV, make_atari_env
from sb3_dqv.networks.centering import Centering
from sb3_dqv.study.running import worker
from sb3_dqv.study.spec import read_study

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
PAIR = spaces.Box(0, 255, (1, 1, 2), np.uint8)


def pairs(*pixels):
    return th.tensor(pixels, dtype=th.uint8).view(-1, 1, 1, 2)


def make(algorithm, env=None, center_images=True, learning_starts=60, **kwargs):
    policy_kwargs = {"architecture": "tiny", "center_images": center_images}
    return algorithm(
        "CnnPolicy", env or envs.Spaced(IMAGES), learning_starts=learning_starts, policy_kwargs=policy_kwargs, **kwargs
    )


def test_by_hand():
    centering = Centering(PAIR)
    assert centering(pairs((51, 255))).flatten().tolist() == pytest.approx([0.2, 1])
    # The first pixel has mean 40 and variance (40² + 0² + 0² + 40²) / 4 = 800, and the second is constant: √400 = 20.
    centering.fit(pairs((0, 90), (40, 90)))
    centering.fit(pairs((40, 90), (80, 90)))
    assert centering(pairs((100, 80))).flatten().tolist() == pytest.approx([3, -0.5])


def test_a_still_screen_does_not_magnify_without_bound():
    centering = Centering(PAIR)
    centering.fit(pairs((10, 90), (10, 90)))
    assert centering(pairs((10, 250))).flatten().tolist() == [0, 40]


def test_batch_by_batch_equals_all_at_once():
    rng, centering = np.random.default_rng(0), Centering(IMAGES)
    batches = [rng.integers(low, low + 60, (n, *IMAGES.shape), np.uint8) for low, n in ((190, 64), (0, 7), (90, 30))]
    for batch in batches:
        centering.fit(th.as_tensor(batch))
    images = np.concatenate(batches)
    offsets = images - images.mean(axis=0)
    np.testing.assert_allclose(centering(th.as_tensor(images)), offsets / offsets.std(), atol=1e-4)


def test_all_networks_take_the_warm_ups_statistics_and_keep_them_in_files(algorithm, tmp_path):
    model = make(algorithm, seed=0, learning_starts=1020).learn(1024)
    seen = model.replay_buffer.take(np.arange(1024)).observations
    for network in model.policy.children():
        inputs = network.centering(seen)
        assert inputs.mean(dim=0).abs().max() < 0.2 and inputs.std().item() == pytest.approx(1, abs=0.02)
    shift = model.q_net.centering.shift.clone()
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = algorithm.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.q_values(seen.cpu().numpy()), model.q_values(seen.cpu().numpy()))
    assert th.equal(type(model.policy).load(tmp_path / "policy").q_net.centering.shift, shift)
    other = make(algorithm, seed=1)
    other.set_parameters(model.get_parameters())
    assert other.learn(80).q_net.centering.fitted == 1024 + 64  # its first update adds to them


def test_extract_features_sees_what_the_network_sees():
    model = make(DQV, seed=0).learn(64)
    network, images = model.q_net, model.replay_buffer.sample(3).observations
    features = network.extract_features(images, network.features_extractor)
    th.testing.assert_close(network.scale(network.head(features)), network(images))


def test_a_new_screen_is_not_magnified_for_long():
    env = envs.Spaced(spaces.Box(0, 255, IMAGES.shape, np.uint8))
    level = {"grey": 0}
    model = make(DQV, gym.wrappers.TransformObservation(env, lambda obs: obs * 0 + level["grey"], None), seed=0).learn(64)
    bright = th.full((1, *IMAGES.shape), 200, dtype=th.uint8, device=model.device)
    assert model.q_net.centering(bright).max() == 50
    level["grey"] = 200
    model.learn(420, reset_num_timesteps=False)
    assert all(0 < network.centering(bright).max() < 2 for network in model.policy.children())


def test_weights_that_were_trained_without_it_keep_their_inputs():
    plain, model = make(DQV, center_images=False, seed=0).learn(64), make(DQV, seed=1).learn(64)
    model.set_parameters(plain.get_parameters())
    images = np.stack([IMAGES.sample() for _ in range(3)])
    np.testing.assert_allclose(model.q_values(images), plain.q_values(images), atol=1e-5)
    assert model.learn(300).q_net.centering(th.tensor(images, device=model.device)).cpu().numpy() == pytest.approx(
        images / 255
    )


@pytest.mark.parametrize("fitted", [False, True])
def test_the_statistics_of_format_1_stay_fixed_once_they_are_taken(fitted):
    centering = Centering(PAIR)
    centering.load_state_dict({"shift": th.zeros(1, 1, 1, 2), "scale": th.tensor(0.5), "fitted": th.tensor(fitted)})
    centering.fit(pairs((10, 90), (10, 90)))
    assert centering(pairs((10, 250))).flatten().tolist() == ([5, 125] if fitted else [0, 40])


def test_it_needs_images():
    with pytest.raises(ValueError, match="center_images needs observations that are images"):
        DQV("MlpPolicy", "CartPole-v1", policy_kwargs={"center_images": True})


@pytest.mark.parametrize("architecture", ["tiny", "micro", "pooled"])
def test_a_study_gives_sb3s_dqn_the_same_network(architecture, tmp_path):
    file = tmp_path / "study.yml"
    file.write_text(
        """
        algos: [dqn, ddqn]
        envs: [Pong]
        n_timesteps: 248
        preset: none
        hyperparams:
          policy_kwargs: {architecture: ARCHITECTURE, center_images: true}
          env_kwargs: {max_num_frames_per_episode: 200}
          learning_starts: 40
        evaluation: {every: 1000, final_episodes: 1}
    """.replace("ARCHITECTURE", architecture)
    )
    models = []
    for run, cls in zip(read_study(file).runs, (DQN, DDQN), strict=True):
        worker.execute(run, tmp_path, [], 1, "cpu", ())
        assert run.status(tmp_path) == "finished", run.error(tmp_path)
        models.append(cls.load(run.folder(tmp_path) / f"{run.env_name}.zip", device="cpu"))
    theirs, ours = (model.q_net for model in models)
    both = (theirs.features_extractor, models[0].q_net_target.features_extractor, ours)
    assert [network.centering.fitted for network in both] == [128] * 3  # before the 1st and the 51st update
    ours.centering.load_state_dict(theirs.features_extractor.centering.state_dict())
    with th.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other)
        frames = th.as_tensor(make_atari_env("Pong").reset())
        th.testing.assert_close(ours(frames), theirs(frames), rtol=1e-4, atol=1e-5)
