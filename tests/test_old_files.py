"""Files that released versions wrote. fixtures/format-2/write.py says how the later ones were made."""

import json
import pickle
import shutil
import sys

import envs
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, run
from stable_baselines3 import DQN

import sb3_dqv
from sb3_dqv import DDQN, DQV, DQVMax, cli, migrations
from sb3_dqv.policies import CnnPolicy, MlpPolicy
from sb3_dqv.study.folder import write_json
from sb3_dqv.study.spec import read_study

FIRST, SECOND = (ROOT / f"tests/fixtures/format-{version}" for version in (1, 2))
EXPECTED = json.loads((SECOND / "expected.json").read_text())
REST = "he_init=True, center_images=True, optimizer_kwargs=dict(eps=1e-5)"
MODELS = {
    "vectors": (DQV, envs.Walk),
    "images": (DQVMax, lambda: envs.Walk(image=True)),
    "priorities": (DQVMax, envs.Walk),
    "masks": (DDQN, lambda: gym.make("MaskedMDP-v0")),
}


@pytest.mark.parametrize("cls", [DQV, DQVMax, DDQN])
def test_files_of_format_1_load_and_resume(cls):
    name = cls.__name__.lower()
    expected = json.loads((FIRST / "expected.json").read_text())[name]
    model = cls.load(FIRST / name, envs.Walk(image=name == "dqv"))
    model.load_replay_buffer(FIRST / name)
    samples = model.replay_buffer.take(np.arange(3, 6))
    np.testing.assert_allclose(model.q_values(samples.next_observations.cpu().numpy()), expected["q"], atol=1e-5)
    np.testing.assert_allclose(samples.rewards.cpu(), expected["rewards"])
    assert model.learn(8, reset_num_timesteps=False)._n_updates == expected["n_updates"] + 2


def test_a_policy_of_format_1_loads():
    weights = MlpPolicy.load(FIRST / "policy.pt").parameters_to_vector()
    assert weights.tolist() == DQVMax.load(FIRST / "dqvmax").policy.parameters_to_vector().tolist()


@pytest.mark.parametrize("name", MODELS)
def test_files_of_format_2_open_whole_and_train_on_as_they_did(name, tmp_path):
    cls, make_env = MODELS[name]
    model = cls.load(SECOND / name, make_env())
    model.load_replay_buffer(SECOND / name)
    samples = model.replay_buffer.take(np.arange(3, 9))
    states = samples.next_observations.reshape(6, *model.observation_space.shape).cpu()
    np.testing.assert_allclose(samples.rewards.cpu(), EXPECTED[name]["rewards"])
    np.testing.assert_allclose(model.q_values(states.numpy()), EXPECTED[name]["q"], atol=1e-5)
    policy = (CnnPolicy if name == "images" else MlpPolicy).load(SECOND / f"{name}.pt", "cpu")
    for network in (policy.q_net, type(policy.q_net).load(SECOND / f"{name}-q.pt", "cpu")):
        np.testing.assert_allclose(network(states).detach(), EXPECTED[name]["q"], atol=1e-5)
    model.learn(model.remaining_timesteps, reset_num_timesteps=False).save(tmp_path / "again")
    at_the_end = cls.load(tmp_path / "again").q_values(states.numpy())
    np.testing.assert_allclose(at_the_end, EXPECTED[name]["q at the end"], atol=1e-4)
    assert np.abs(at_the_end - EXPECTED[name]["q"]).max() > 1e-3


def test_sb3s_dqn_with_our_buffer():
    model = DQN.load(SECOND / "dqn", envs.Walk())
    model.load_replay_buffer(SECOND / "dqn")
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 48


def test_a_stopped_zoo_run_plays_and_resumes(script, tmp_path, capsys):
    shutil.copytree(SECOND / "zoo", tmp_path / "logs")
    script("enjoy", "--algo dqvmax --env Walk-v0 -f logs -n 14 --no-render --load-best")
    script("train", "--algo dqvmax --env Walk-v0 --eval-freq -1 -i logs/dqvmax/Walk-v0_1/Walk-v0.zip --env-kwargs at:70")
    assert "Resuming from step 70, for 70 more" in (output := capsys.readouterr().out) and "refill" not in output
    model = DQVMax.load(tmp_path / "logs/dqvmax/Walk-v0_2/Walk-v0.zip")
    assert (model.num_timesteps, model.scale_rewards) == (140, False)
    assert model.saved_normalization["ret_rms"].count == pytest.approx(140, abs=0.01)


def test_a_centred_dqn_of_a_study_loads_in_a_program_that_never_imports_us(tmp_path):
    program = (
        "import envs; from stable_baselines3 import DQN\n"
        f"model = DQN.load({str(SECOND / 'study/dqn/Walk-v0_1/Walk-v0.zip')!r}, envs.Walk(image=True))\n"
        "print(model.q_net(model.policy.obs_to_tensor(envs.Walk(image=True).reset()[0])[0]).tolist())\n"
        "model.learn(30)"
    )
    printed = json.loads(run([sys.executable, "-c", program], tmp_path).splitlines()[-1])
    np.testing.assert_allclose(printed, EXPECTED["centred dqn"], atol=1e-5)


def test_a_study_folder_is_finished_with_the_defaults_that_it_began_with(tmp_path):
    shutil.copytree(SECOND / "study", tmp_path / "study")
    assert cli.main(["report", str(tmp_path / "study")]) == 0
    assert cli.main(["study", str(SECOND / "study.yml"), "-f", str(tmp_path / "study")]) == 0
    assert cli.main(["report", str(tmp_path / "study")]) == 0
    assert pd.read_csv(tmp_path / "study/runs.csv")["status"].tolist() == ["finished"] * 4
    old, new = (DQV.load(tmp_path / f"study/dqv/Walk-v0_{i}/Walk-v0.zip") for i in (1, 2))
    for name in sb3_dqv.settings.PARSERS.keys() - {"seed", "stats_window_size"}:
        assert getattr(new, name) == getattr(old, name), name
    assert new.policy.blueprint == old.policy.blueprint


def test_every_old_path_finds_its_class():
    for module, moves in migrations.MOVED.items():
        for entry in (entry for names in moves.values() for entry in names):
            old, new = entry if isinstance(entry, tuple) else (entry, entry)
            assert pickle.loads(f"csb3_dqv.{module}\n{old}\n.".encode()).__name__ == new


@pytest.mark.parametrize(
    ("text", "then"),
    [
        ("envs: [CartPole-v1]\nhyperparams: {learning_rate: 0.5}", {"v_learning_rate": 2e-3}),
        ("envs: [Pong]\npreset: cpu", {"policy_kwargs": f"dict(architecture='pooled', advantage_head=True, {REST})"}),
    ],
)
def test_a_study_folder_goes_on_though_our_entries_have_changed(text, then, tmp_path):
    file, text = tmp_path / "study.yml", f"algos: [dqv, dqvmax]\nseeds: 2\n{text}"
    file.write_text(f"{text}\nsettings: own")
    run = read_study(file).runs[1]
    stored = {name: getattr(run, name) for name in ("algo", "env", "seed", "variant", "grid_point", "evaluation")}
    stored["hyperparams"] = {**{k: v for k, v in run.hyperparams.items() if k != "scale_rewards"}, **then}
    write_json(run.folder(tmp_path) / "run.json", stored)
    manifest = {"format_version": 1, "title": "", "runs": [stored], "target_scores": {}, "gym_packages": []}
    write_json(tmp_path / "study.json", manifest)
    file.write_text(text)
    for _ in range(2):  # the second time, the folder has today's format
        assert stored["hyperparams"].items() <= read_study(file, tmp_path).claim(tmp_path).runs[3].hyperparams.items()
