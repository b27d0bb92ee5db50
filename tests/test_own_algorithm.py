"""An algorithm that a user writes: in Python, in the zoo and in studies."""

import importlib
import shutil
import sys

import envs
import numpy as np
import pandas as pd
import pytest
import torch as th
from helpers import ROOT, SB3_DQV, assert_same_weights, run, zoo
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import BaseCallback
from test_equations import assert_values, fit, play_uniformly
from test_zoo import TUNE, WALK, trials

import sb3_dqv
from sb3_dqv import DQV, DeepQ, DQVMax, FileFormatError
from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm

EXAMPLE = ROOT / "examples/custom_algorithm.py"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    yield importlib.import_module(EXAMPLE.stem)
    del sys.modules[EXAMPLE.stem], ALGOS["insample"], ALGORITHMS["insample"]


def test_the_example_is_short_and_runs(example, capsys):
    example.main(200)
    assert "Score after 200 steps" in capsys.readouterr().out and len(EXAMPLE.read_text().splitlines()) <= 50


def test_the_example_reaches_its_exact_fixed_point(example):
    q, v = np.zeros((3, 2)), np.zeros(3)
    for _ in range(200):  # the expectile of two equally likely values
        q = envs.REWARD + envs.GAMMA * (envs.NEXT >= 0) * v[envs.NEXT]
        v = 0.9 * q.max(axis=1) + 0.1 * q.min(axis=1)
    env = envs.SmallMDP()
    assert_values(fit(example.InSampleDQV, env, play_uniformly(DQV, env), expectile=0.9), q, v)


def test_its_file_keeps_its_setting_and_is_not_its_parents(example, tmp_path):
    example.InSampleDQV("MlpPolicy", envs.Walk(), expectile=0.6).save(tmp_path / "model")
    assert example.InSampleDQV.load(tmp_path / "model").expectile == 0.6
    assert example.InSampleDQV.load(tmp_path / "model", expectile=0.9, gamma=0.5).expectile == 0.9
    with pytest.raises(FileFormatError, match="holds a InSampleDQV model, not a DQVMax"):
        DQVMax.load(tmp_path / "model")


def test_a_subclass_with_the_same_equations_and_its_parent_share_files(tmp_path):
    class Talkative(DQV):
        pass

    DQV("MlpPolicy", envs.Walk()).save(tmp_path / "parent")
    Talkative.load(tmp_path / "parent").save(tmp_path / "child")
    with pytest.warns(UserWarning, match="holds a Talkative model"):
        assert_same_weights(DQV.load(tmp_path / "child"), DQV.load(tmp_path / "parent"))


def test_targets_and_losses_are_in_the_users_unit():
    class Fixed(ValueAlgorithm):
        def targets(self, nets, batch):
            return batch.rewards + 500  # one tensor, and no target copy

        def q_loss(self, values, targets, batch):
            return (values - targets - th.tensor([0, 100], device=values.device)).square().sum(dim=1)

    model = Fixed("MlpPolicy", envs.Treadmill(), 0.02, train_freq=1, lr_final_fraction=0, seed=0).learn(900)
    assert model.q_values(np.zeros(1))[0] == pytest.approx([501, 601], abs=1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"targets": lambda self, nets, batch: (batch.rewards,)}, "two tensors, for Q and for V"),
        ({"targets": lambda self, nets, batch: [nets.q_net_target(batch.states)] * 2}, "no network 'q_net_target'"),
        ({"v_loss": lambda self, values, targets, batch: (values - targets[:, 0]) ** 2}, r"v_loss must give one number per"),
        ({"q_loss": lambda self, values, targets, batch: values.mean()}, r"q_loss must give one number per"),
        ({"v_loss": lambda self, values, targets, batch: (values.detach() - targets) ** 2}, "v_loss has no gradient"),
        ({"target_of": ("q",)}, "Each name in target_of must be one of"),
    ],
)
def test_mistakes_are_named(members, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        type("Wrong", (DQV,), members)("MlpPolicy", envs.Walk()).learn(110)


def test_classes_written_for_the_released_version_run_as_before():
    class Static(DQVMax):
        target_of = "q_net"

        @staticmethod
        def targets(nets, batch):
            return DQVMax.targets(None, nets, batch)

    class Quiet(BaseCallback):
        leaves_v_alone = True

        def _on_step(self):
            return True

    assert_same_weights(*(cls("MlpPolicy", envs.Walk(), seed=0).learn(140, Quiet()) for cls in (Static, DQVMax)))


def test_what_register_refuses():
    for name, cls, message in (("dqn", DeepQ, "taken by DQN"), ("dqv", DeepQ, "taken by DQV"), ("../x", DeepQ, "lower case")):
        with pytest.raises(ValueError, match=message):
            sb3_dqv.zoo.register(name, cls)
    with pytest.raises(TypeError, match="needs a subclass"):
        sb3_dqv.zoo.register("mine", ALGOS["dqn"])


def test_it_resumes_plays_and_is_tuned_in_the_zoo(example, script, tmp_path, capsys):
    script("train", f"--algo insample {WALK} -n 60 -params expectile:'6e-1' learning_starts:20")
    script("train", f"--algo insample {WALK} -n 20 -i logs/insample/Walk-v0_1/Walk-v0.zip")
    script("enjoy", "--algo insample --env Walk-v0 -f logs -n 14 --no-render")
    assert "Mean reward" in (output := capsys.readouterr().out) and "refill" not in output
    model = example.InSampleDQV.load(tmp_path / "logs/insample/Walk-v0_2/Walk-v0.zip")
    assert (model.expectile, model.num_timesteps, model.policy.net_arch) == (0.6, 80, [128, 128])  # from DQV-Max's entry
    script("train", f"--algo insample {TUNE} --n-trials 1")
    assert {"expectile", "v_learning_rate"} <= trials(tmp_path)[0].params.keys()


def test_the_zoos_command_and_a_studys_workers_find_it_by_its_module(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    run(zoo("train", f"--algo insample {WALK} -n 10 --gym-packages envs custom_algorithm"), tmp_path)
    (tmp_path / "study.yml").write_text(
        "gym_packages: [envs, custom_algorithm]\nalgos: {insample: {expectile: 0.9}, deepq: }\nenvs: [Walk-v0]\n"
        "n_timesteps: 140\npreset: none\nevaluation: {every: 70, episodes: 1, final_episodes: 1}"
    )
    run([*SB3_DQV, "study", "study.yml", "-f", "out"], tmp_path)
    assert sb3_dqv.cli.main(["report", str(tmp_path / "out")]) == 0  # here, without the module
    assert pd.read_csv(tmp_path / "out/value_bias.csv")["arm"].tolist() == ["INSAMPLE", "DeepQ"]
