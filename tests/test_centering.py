import envs
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_dqv import DDQN, DQV, make_atari_env
from sb3_dqv.centering import Centering
from sb3_dqv.study import worker
from sb3_dqv.study.spec import read_study

IMAGES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
PAIR = spaces.Box(0, 255, (1, 1, 2), np.uint8)


def pairs(*pixels):
    return th.tensor(pixels, dtype=th.uint8).view(-1, 1, 1, 2)


def make(algorithm, **kwargs):
    policy_kwargs = {"architecture": "tiny", "center_images": True}
    return algorithm("CnnPolicy", envs.Spaced(IMAGES), learning_starts=60, policy_kwargs=policy_kwargs, **kwargs)


def test_by_hand():
    centering = Centering(PAIR)
    assert centering(pairs((51, 255))).flatten().tolist() == pytest.approx([0.2, 1])
    # The first pixel has mean 40 and variance (40² + 0² + 0² + 40²) / 4 = 800, and the second is constant: √400 = 20.
    centering.fit([pairs((0, 90), (40, 90)), pairs((40, 90), (80, 90))])
    assert centering(pairs((100, 80))).flatten().tolist() == pytest.approx([3, -0.5])


def test_a_still_screen_does_not_magnify_without_bound():
    centering = Centering(PAIR)
    centering.fit([pairs((10, 90), (10, 90))])
    assert centering(pairs((10, 250))).flatten().tolist() == [0, 40]


def test_all_networks_take_the_warm_ups_statistics_once_and_keep_them_in_files(algorithm, tmp_path):
    model = make(algorithm, seed=0).learn(64)
    seen = model.replay_buffer.take(np.arange(64)).observations
    for network in model.policy.children():
        inputs = network.centering(seen)
        assert inputs.mean(dim=0).abs().max() < 0.1 and inputs.std() == pytest.approx(1, abs=0.02)
    shift = model.q_net.centering.shift.clone()
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = algorithm.load(tmp_path / "model", envs.Spaced(IMAGES))
    np.testing.assert_array_equal(loaded.q_values(seen.cpu().numpy()), model.q_values(seen.cpu().numpy()))
    other = make(algorithm, seed=1)
    other.set_parameters(model.get_parameters())
    for policy in (loaded.learn(80).policy, other.learn(80).policy, type(model.policy).load(tmp_path / "policy")):
        assert th.equal(policy.q_net.centering.shift, shift)


def test_it_needs_images():
    with pytest.raises(ValueError, match="center_images needs observations that are images"):
        DQV("MlpPolicy", "CartPole-v1", policy_kwargs={"center_images": True})


def test_a_study_gives_sb3s_dqn_the_same_network(tmp_path):
    file = tmp_path / "study.yml"
    file.write_text("""
        algos: [dqn, ddqn]
        envs: [Pong]
        n_timesteps: 48
        preset: none
        hyperparams:
          policy_kwargs: {architecture: tiny, center_images: true}
          env_kwargs: {max_num_frames_per_episode: 200}
          learning_starts: 40
        evaluation: {every: 100, final_episodes: 1}
    """)
    models = []
    for run, cls in zip(read_study(file).runs, (DQN, DDQN), strict=True):
        worker.execute(run, tmp_path, [], 1, "cpu", ())
        assert run.status(tmp_path) == "finished", run.error(tmp_path)
        models.append(cls.load(run.folder(tmp_path) / f"{run.env_name}.zip", device="cpu"))
    theirs, ours = (model.q_net for model in models)
    assert theirs.features_extractor.centering.fitted and models[0].q_net_target.features_extractor.centering.fitted
    ours.centering.load_state_dict(theirs.features_extractor.centering.state_dict())
    with th.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other)
        frames = th.as_tensor(make_atari_env("Pong").reset())
        th.testing.assert_close(ours(frames), theirs(frames), rtol=1e-4, atol=1e-5)
