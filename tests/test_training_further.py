"""One rule: what the user passes wins, and all else goes on."""

import pickle
import random

import envs
import numpy as np
import pytest
import torch as th
import yaml
from helpers import Noisy, assert_same_weights, record, stop_at, through_files
from rl_zoo3 import utils
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import DQV, DQVMax

COMMON = {"learning_starts": 20, "target_update_interval": 22, "batch_size": 8, "buffer_size": 90, "seed": 1}
WALK = "--algo dqv --env Walk-v0 --eval-freq -1 --verbose 0"
FIRST, SECOND = (f"logs/dqv/Walk-v0_{i}/Walk-v0.zip" for i in (1, 2))


def rates(model):
    return [optimizer.param_groups[0]["lr"] for optimizer in (model.policy.optimizer, model.policy.v_optimizer)]


@pytest.mark.parametrize("kwargs", [{}, {"reset_num_timesteps": False}])
def test_with_schedule_steps_three_calls_are_one(algorithm, kwargs, tmp_path):
    settings = {**COMMON, "learning_rate": "lin_1e-2", "exploration_fraction": 0.8, "prioritized_replay": True}
    whole = algorithm("MlpPolicy", envs.Walk(), **settings).learn(210)
    pieces = algorithm("MlpPolicy", envs.Walk(), schedule_steps=210, **settings).learn(70, **kwargs).learn(70, **kwargs)
    assert_same_weights(whole, through_files(pieces, tmp_path, envs.Walk()).learn(70, **kwargs))
    with pytest.raises(ValueError, match="has reached zero by step 210"):
        pieces.learn(71, **kwargs)


def test_resuming_leaves_the_programs_generators_to_the_program(tmp_path):
    DQV("MlpPolicy", envs.Walk(), policy_kwargs={"features_extractor_class": Noisy}, **COMMON).learn(42).save(
        tmp_path / "model"
    )
    draws, models = [], []
    for _ in range(3):
        draws.append((random.random(), np.random.rand(), th.rand(1).item()))
        models.append(DQV.load(tmp_path / "model", envs.Walk()).learn(40, reset_num_timesteps=False))
    assert all(len(set(column)) == 3 for column in zip(*draws, strict=True))
    assert_same_weights(models[0], models[2])  # while the run's own dropout goes on as it would have


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("learning_starts", [100, 5000])
def test_a_loaded_agent_refills_by_its_policy_and_learns_within_the_call(learning_starts, reset, tmp_path):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = DQV("MlpPolicy", envs.Walk(), **COMMON, **greedy).learn(100)
    loaded = through_files(model, tmp_path, envs.Walk(), with_buffer=False, learning_starts=learning_starts)
    buffer = loaded.learn(80, reset_num_timesteps=reset).replay_buffer
    assert buffer.actions[:40, 0, 0].tolist() == model.q_values(buffer.observations[:40, 0]).argmax(axis=1).tolist()
    assert loaded._n_updates == model._n_updates + 10


def test_instalments_as_long_as_the_warm_up_come_to_learn(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), learning_starts=100).learn(100)
    assert (
        through_files(model, tmp_path, envs.Walk(), with_buffer=False).learn(100, reset_num_timesteps=False)._n_updates == 13
    )


def test_a_seed_also_holds_for_a_loaded_buffer(tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), **COMMON).learn(60)
    loaded = [through_files(model, tmp_path, envs.Walk(), **kwargs) for kwargs in ({"seed": 5}, {"seed": 5}, {"seed": 6}, {})]
    for seed in (5, 6):
        loaded.append(DQV("MlpPolicy", envs.Walk(), seed=seed))
        loaded[-1].load_replay_buffer(tmp_path / "buffer")
    slots = [each.replay_buffer.sample(20).slots.tolist() for each in (*loaded, model)]
    assert slots[0] == slots[1] != slots[2] and slots[4] != slots[5] and slots[3] == slots[6] != slots[0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [0.05, 0.05]),
        ({"exploration_initial_eps": 0.85}, [0.85, 0.45]),  # over the saved 20 steps
        ({"exploration_fraction": 0.5}, [0.5, 0.41]),  # which displaces the saved steps
        ({"exploration_steps": 10}, [0.5, 0.05]),
        ({"exploration_final_eps": 0.2}, [0.2, 0.2]),
    ],
)
def test_new_exploration_settings_take_effect(given, expected, tmp_path):
    model, seen = DQV("MlpPolicy", envs.Walk(), exploration_steps=20, **COMMON).learn(100), []
    loaded = through_files(model, tmp_path, envs.Walk(), **given)
    loaded.learn(100, record(seen, lambda model: model.exploration_rate), reset_num_timesteps=False)
    assert [seen[0], seen[10]] == pytest.approx(expected)


@pytest.mark.parametrize("stop", [200, 196])
@pytest.mark.parametrize("rate", [1e-2, 3e-3])
@pytest.mark.parametrize("way", ["keyword", "custom_objects", "attribute"])
def test_a_given_rate_starts_at_its_value(way, rate, stop, tmp_path):
    model = DQV("MlpPolicy", envs.Walk(), 1e-2, lr_final_fraction=0.02, **COMMON).learn(200, stop_at(stop))
    given = {"keyword": {"learning_rate": rate}, "custom_objects": {"custom_objects": {"learning_rate": rate}}}.get(way, {})
    loaded = through_files(model, tmp_path, envs.Walk(), **given)
    if way == "attribute":
        rate = loaded.learning_rate = rate / 2
    assert rates(loaded.learn(4000, stop_at(210), reset_num_timesteps=False)) == pytest.approx([rate] * 2, rel=0.01)


def test_a_given_final_fraction_starts_the_fall_anew(tmp_path):
    loaded = through_files(
        DQV("MlpPolicy", envs.Walk(), 1e-2, **COMMON).learn(100), tmp_path, envs.Walk(), lr_final_fraction=0.2
    )
    assert rates(loaded.learn(200, stop_at(201), reset_num_timesteps=False)) == pytest.approx([6e-3] * 2)


def test_the_same_settings_given_again_to_finish_a_budget_change_nothing(tmp_path):
    settings = {"learning_rate": "lin_1e-2", "exploration_fraction": 0.8, "priority_beta": 0.4}
    whole, stopped = (DQV("MlpPolicy", envs.Walk(), **COMMON, **settings).learn(140, stop_at(stop)) for stop in (999, 70))
    assert_same_weights(whole, through_files(stopped, tmp_path, envs.Walk(), **settings).learn(70, reset_num_timesteps=False))


def test_the_statistics_in_the_file_go_on_unless_the_environment_brings_its_own(tmp_path):
    model = DQV("MlpPolicy", VecNormalize(make_vec_env(envs.Walk), clip_obs=3), **COMMON).learn(60)
    model.save(tmp_path / "model")
    used = VecNormalize(make_vec_env(envs.Walk))
    DQV("MlpPolicy", used).learn(10)
    later = DQV.load(tmp_path / "model")
    later.set_env(VecNormalize(make_vec_env(envs.Walk)))
    loaded = [DQV.load(tmp_path / "model", env) for env in (VecNormalize(make_vec_env(envs.Walk)), envs.Walk(), used)]
    normalizers = [each.get_vec_normalize_env() for each in (later, *loaded)]
    assert [round(each.obs_rms.count) for each in normalizers] == [61, 61, 61, 11]
    assert normalizers[1].obs_rms.mean.tolist() == model.env.obs_rms.mean.tolist() and normalizers[2].clip_obs == 3


def test_a_given_rate_also_holds_for_v(script, tmp_path):
    script(
        "train", "--algo dqvmax --env CartPole-v1 -n 20 --eval-freq -1 -params learning_rate:1e-6 -params learning_starts:0"
    )
    file = tmp_path / "logs/dqvmax/CartPole-v1_1/CartPole-v1.zip"
    model = DQVMax.load(file)
    assert model.v_lr_schedule(1) == 1e-6 and rates(model)[1] <= 1e-6 and model.learning_starts == 0
    script("train", "--algo dqvmax --env Pendulum-v1 -n 20 --eval-freq -1")
    file = tmp_path / "logs/dqvmax/Pendulum-v1_1/Pendulum-v1.zip"
    script("train", f"--algo dqvmax --env Pendulum-v1 -n 20 --eval-freq -1 -i {file} -params learning_rate:1e-6")
    loaded = [DQVMax.load(file), DQVMax.load(file, learning_rate=1e-6), DQVMax.load(str(file).replace("v1_1", "v1_2"))]
    assert [model.v_lr_schedule(1) for model in loaded] == [2.33e-4, 1e-6, 1e-6]
    DQV("MlpPolicy", envs.Walk(), v_learning_rate=0.5).save(tmp_path / "own")
    assert DQV.load(tmp_path / "own", learning_rate=0.25).v_lr_schedule(1) == 0.5  # a rate that the user chose goes on


def test_a_key_that_stands_twice_in_an_entry_is_refused(script, tmp_path):
    (tmp_path / "own.yml").write_text("default:\n  policy: MlpPolicy\n  gamma: 0.9\n  n_timesteps: 10\n  gamma: 0.5\n")
    with pytest.raises(ValueError, match=r"own\.yml: The key 'gamma' appears twice \(line 5\)"):
        script("train", f"{WALK} -conf own.yml")


def test_the_zoos_seed_holds_for_a_resumed_run(script, tmp_path):
    script("train", f"{WALK} -n 70 --seed 3 -params learning_starts:20")
    for option in ("", "--seed 3", "--seed 4"):
        script("train", f"{WALK} -n 70 -i {FIRST} {option}")
    unseeded, repeated, other = (DQV.load(tmp_path / f"logs/dqv/Walk-v0_{i}/Walk-v0.zip") for i in (2, 3, 4))
    assert_same_weights(unseeded, repeated)
    assert other.seed == 4 and other.policy.parameters_to_vector().tolist() != unseeded.policy.parameters_to_vector().tolist()


@pytest.mark.parametrize(
    ("option", "expected", "n_stored"),
    [
        ("", {"at": 5, "fault": None}, 84),
        ("--env-kwargs at:5", {"at": 5, "fault": None}, 84),
        ("--env-kwargs at:6", {"at": 6, "fault": None}, 14),
        ("-params env_kwargs:dict(at=7)", {"at": 7, "fault": None}, 14),
    ],
)
def test_a_resumed_runs_environment(option, expected, n_stored, script, tmp_path, monkeypatch):
    script("train", f"{WALK} -n 70 --env-kwargs at:5 fault:None --eval-env-kwargs at:9")
    made, construct = [], envs.Walk.__init__
    monkeypatch.setattr(envs.Walk, "__init__", lambda self, **kwargs: made.append(kwargs) or construct(self, **kwargs))
    script("train", f"{WALK} --eval-freq 100 -n 14 -i {FIRST} {option}")
    script("enjoy", "--algo dqv --env Walk-v0 -f logs -n 1 --no-render")
    assert made == [{"at": 9}, expected, expected]  # for evaluation, for training and for enjoy
    assert pickle.loads((tmp_path / SECOND).with_name("replay_buffer.pkl").read_bytes()).size() == n_stored


def test_a_resumed_run_refuses_another_policy(script):
    script("train", f"{WALK} -n 7")
    with pytest.raises(ValueError, match="cannot change"):
        script("train", f"{WALK} -n 7 -i {FIRST} -params policy:'CnnPolicy'")


def test_another_environment_gets_a_new_buffer(script, tmp_path):
    script("train", f"{WALK} -n 70 -params gamma:0.5")
    script("train", f"{WALK} --env Broken-v0 -n 14 -i {FIRST}")
    folder = tmp_path / "logs/dqv/Broken-v0_1"
    assert pickle.loads((folder / "replay_buffer.pkl").read_bytes()).size() == 14
    assert yaml.unsafe_load((folder / "Broken-v0/config.yml").read_text())["gamma"] == 0.5


@pytest.mark.parametrize(("option", "n_steps"), [("--load-checkpoint 35", 35), ("--load-best", None), ("", 70)])
def test_enjoy_plays_each_model_with_its_own_statistics(option, n_steps, script, tmp_path, monkeypatch):
    script("train", f"{WALK} -n 70 --eval-freq 14 --save-freq 35 -params normalize:True")
    n_steps = n_steps or DQV.load((tmp_path / FIRST).with_name("best_model.zip")).num_timesteps
    counts, reset = [], VecNormalize.reset
    monkeypatch.setattr(VecNormalize, "reset", lambda self: counts.append(round(self.ret_rms.count)) or reset(self))
    script("enjoy", f"--algo dqv --env Walk-v0 -f logs -n 1 --no-render {option}")
    assert counts == [n_steps] and utils.get_latest_run_id("logs/dqv", "Walk-v0") == 1
