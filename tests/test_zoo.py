"""The zoo's commands. Those that need no process of their own run in this one, to save its imports."""

import sys

import envs
import numpy as np
import optuna
import pandas as pd
import pytest
import yaml
from helpers import assert_same_weights, run
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS, get_saved_hyperparams
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_dqv import DDQN, DQV, DeepQ, DQVMax, FrameReplayBuffer, cli, presets
from sb3_dqv.zoo import entries, search_spaces

ALGORITHMS = {"dqv": DQV, "dqvmax": DQVMax, "ddqn": DDQN, "deepq": DeepQ}
WALK = "--env Walk-v0 --eval-freq -1"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_entry_is_valid(name):
    shipped = yaml.safe_load(presets.file_of(name).read_text())
    assert {"default", "atari", "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"} <= shipped.keys()
    for entry in shipped.values():
        assert entries.clean_entry(entry, entries.known_keys(name)) == entry


@pytest.mark.parametrize("name", ALGORITHMS)
def test_train_and_enjoy(name, script, tmp_path, capsys):
    script("train", f"--algo {name} --env Pendulum-v1 -n 240 --eval-freq 200 --eval-episodes 1 -params learning_starts:200")
    script("enjoy", f"--algo {name} --env Pendulum-v1 -f logs -n 200 --no-render --load-best")
    assert "Mean reward" in capsys.readouterr().out
    assert ALGORITHMS[name].load(tmp_path / f"logs/{name}/Pendulum-v1_1/Pendulum-v1.zip")._n_updates > 0


@pytest.mark.parametrize("name", [*ALGORITHMS, "dqn"])
def test_the_papers_settings(name, script, tmp_path):
    script("train", f"--algo {name} --env PongNoFrameskip-v4 -n 8 --eval-freq -1 -conf sb3_dqv.presets.paper.{name}")
    model = ALGOS[name].load(tmp_path / f"logs/{name}/PongNoFrameskip-v4_1/PongNoFrameskip-v4.zip")
    assert model.exploration_initial_eps == (0.5 if name.startswith("dqv") else 1) and model.exploration_final_eps == 0.1
    assert (model.learning_starts, model.target_update_interval, model.max_grad_norm) == (50_000, 10_000, np.inf)
    assert isinstance(model.replay_buffer, FrameReplayBuffer) and model.replay_buffer.buffer_size == 10**6
    assert isinstance(model.policy.optimizer, RMSpropTFLike) and model.policy.optimizer.defaults["eps"] == 0.01 / 32**2
    assert getattr(model, "loss", "huber") == "huber" and model.lr_schedule(1) == 2.5e-4
    assert name == "dqn" or not (model.policy.he_init or model.policy.center_images or model.scale_rewards)


@pytest.mark.parametrize(("name", "n_updates"), [("dqv", 4), ("dqvmax", 2)])  # in 32 steps of 8 or 16 environments
def test_the_cpu_preset_trains_plays_and_is_scored_on_its_small_frames(name, n_updates, script, tmp_path, capsys):
    game = f"--algo {name} --env BoxingNoFrameskip-v4"
    script("train", f"{game} -n 96 --eval-freq -1 -conf sb3_dqv.presets.cpu.{name} -params learning_starts:64")
    run_folder = tmp_path / f"logs/{name}/BoxingNoFrameskip-v4_1"
    model = ALGOS[name].load(run_folder / "BoxingNoFrameskip-v4.zip")
    assert (model.observation_space.shape, model.action_space.n, model._n_updates) == ((4, 42, 42), 18, n_updates)
    assert model.q_net.centering.fitted
    script("enjoy", f"{game} -f logs -n 60 --no-render --env-kwargs max_num_frames_per_episode:200")
    assert "Atari Episode Score" in capsys.readouterr().out
    assert cli.main(["evaluate", str(run_folder), "--episodes", "1", "--max-frames", "100"]) == 0
    assert "Table I" in capsys.readouterr().out


def test_atari_is_evaluated_by_the_noop_regime(script, tmp_path, capsys):
    script("train", "--algo dqv --env ALE/Breakout-v5 -n 8 --eval-freq 8 --eval-episodes 1 --seed 0")
    run_folder = tmp_path / "logs/dqv/ALE-Breakout-v5_1"
    assert 100 < np.load(run_folder / "evaluations.npz")["ep_lengths"].item() <= 4500  # a whole game, of five minutes at most
    assert cli.main(["evaluate", str(run_folder), "--episodes", "1", "--max-frames", "100"]) == 0
    assert "ALE/Breakout-v5: " in capsys.readouterr().out


def test_numbers_as_people_write_them(script, tmp_path):
    entry = (
        "policy: MlpPolicy, n_timesteps: 1e2, n_envs: 2e0, buffer_size: 1e5, learning_rate: 1e-4, v_learning_rate: lin_1e-3"
    )
    (tmp_path / "own.yml").write_text(f"default: {{{entry}}}")
    script("train", f"--algo dqv {WALK} -conf own.yml -params batch_size:1e1 learning_rate:lin_1e-2 loss:huber")
    model = DQV.load(tmp_path / "logs/dqv/Walk-v0_1/Walk-v0.zip")
    assert (model.num_timesteps, model.n_envs, model.buffer_size, model.batch_size) == (100, 2, 100_000, 10)
    assert (model.lr_schedule(0.5), model.v_lr_schedule(0.5), model.loss) == (5e-3, 5e-4, "huber")
    for bad, message in (("gamma:2", "gamma must be"), ("gama:0.9", "nearest match is 'gamma'")):
        with pytest.raises(ValueError, match=message):
            script("train", f"--algo dqv {WALK} -params {bad}")
    assert len(list(tmp_path.glob("logs/dqv/*"))) == 1


def test_no_masked_action_in_training_evaluation_or_enjoy(script, tmp_path):
    script("train", "--algo ddqn --env MaskedMDP-v0 -n 200 --eval-freq 50 --eval-episodes 20 -params learning_starts:20")
    file = tmp_path / "logs/ddqn/MaskedMDP-v0_1/MaskedMDP-v0.zip"
    model = ALGORITHMS["ddqn"].load(file)
    model.load_replay_buffer(file.with_name("replay_buffer.pkl"))
    assert model.replay_buffer.timeouts.any() and model.replay_buffer.n_usable == 200
    model.q_net.head[-1].bias.data[1] += 100
    model.save(file)
    script("enjoy", "--algo ddqn --env MaskedMDP-v0 -f logs -n 100 --no-render")


@pytest.mark.parametrize("name", ["dqvmax", "dqn", "qrdqn"])
def test_value_bias_from_yaml(name, script, tmp_path):
    entry = {"policy": "MlpPolicy", "n_timesteps": 120, "callback": [{"sb3_dqv.ValueBiasCallback": {"eval_freq": "6e1"}}]}
    (tmp_path / "own.yml").write_text(yaml.safe_dump({"default": entry}))
    script("train", f"--algo {name} {WALK} -conf own.yml")
    assert pd.read_csv(tmp_path / f"logs/{name}/Walk-v0_1/value_bias.csv")["step"].tolist() == [60, 120]


def test_the_zoos_own_algorithms_are_as_they_were(script, tmp_path):
    arguments = "--algo dqn --env CartPole-v1 -n 300 --seed 0 --eval-freq 100 -params learning_starts:10 gradient_steps:5"
    script("train", arguments)
    program = f"import rl_zoo3.train as t, sys; assert 'dqv' not in t.ALGOS; sys.argv[1:] = {arguments.split()}; t.train()"
    run([sys.executable, "-c", program], tmp_path, SB3_DQV_NO_HOOK="1")
    hooked, plain = (tmp_path / f"logs/dqn/CartPole-v1_{i}" for i in (1, 2))
    assert_same_weights(DQN.load(hooked / "CartPole-v1.zip"), DQN.load(plain / "CartPole-v1.zip"))
    assert {file.name for file in hooked.rglob("*")} == {file.name for file in plain.rglob("*")}
    assert type(ExperimentManager(None, "dqn", "CartPole-v1", "logs")) is ExperimentManager


def test_the_explicit_twin_of_the_hook(tmp_path):
    program = "import sb3_dqv; sb3_dqv.zoo.register(); sb3_dqv.zoo.register(); import rl_zoo3; print(rl_zoo3.ALGOS['dqv'])"
    assert "DQV" in run([sys.executable, "-c", program], tmp_path, SB3_DQV_NO_HOOK="1")


def test_the_hook_is_light_and_survives_a_zoo_that_it_does_not_fit(tmp_path):
    program = "import sys; print(sorted({'sb3_dqv', '_sb3_dqv_hook', 'numpy', 'torch'} & set(sys.modules)))"
    assert run([sys.executable, "-c", program], tmp_path).strip() == "['_sb3_dqv_hook']"
    (tmp_path / "rl_zoo3").mkdir()
    (tmp_path / "rl_zoo3/__init__.py").write_text("FUTURE = 'the zoo still runs'")
    output = run([sys.executable, "-c", "import rl_zoo3; print(rl_zoo3.FUTURE)"], tmp_path)
    assert "could not attach" in output and "the zoo still runs" in output


TUNE = f"{WALK} -n 150 -optimize --n-evaluations 1 --eval-episodes 1 --no-optim-plots --storage tuning.log --study-name s"


def trials(folder):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "tuning.log")))
    return optuna.load_study(study_name="s", storage=storage).trials


def test_any_trial_can_be_trained_again_exactly(script, tmp_path):
    fixed = "learning_starts:20 gamma:0.5 policy_kwargs:dict(net_arch=[5]) env_kwargs:dict(at={5:1})"
    script("train", f"--algo dqvmax {TUNE} --n-trials 2 --seed 7 --optimization-log-path trials -params {fixed}")
    first = trials(tmp_path)[0]
    assert first.params.keys() == search_spaces.MLP_SPACE.keys() - {"gamma"} and first.user_attrs["seed"] == 7
    script("train", "--algo dqvmax --env Walk-v0 --eval-freq 150 --storage tuning.log --study-name s --trial-id 0 --seed 7")
    folder = tmp_path / "logs/dqvmax/Walk-v0_1"
    assert first.params.items() <= get_saved_hyperparams(folder / "Walk-v0")[0].items()
    assert get_saved_hyperparams(folder / "Walk-v0")[0]["env_kwargs"] == {"at": {5: 1}}
    again = DQVMax.load(folder / "best_model")
    assert again.policy.net_arch == [5] and again._n_updates > 0
    assert_same_weights(again, DQVMax.load(tmp_path / "trials/trial_0/best_model"))
    with pytest.raises(ValueError, match=r"must be in \[0, 1\]"):
        script("train", f"--algo dqvmax {WALK} --storage tuning.log --study-name s --trial-id 2")


def test_images_have_a_space_of_their_own_and_ddqn_has_no_v_rate(script, tmp_path):
    script("train", f"--algo ddqn {TUNE} --n-trials 1 --env-kwargs image:True -params policy:'CnnPolicy' learning_starts:140")
    expected = {name: space for name, space in search_spaces.CNN_SPACE.items() if name != "v_learning_rate"}
    assert trials(tmp_path)[0].distributions == expected


def test_divergence_is_pruned_and_a_bug_is_raised(script, tmp_path):
    script("train", f"--algo dqv {TUNE} --n-trials 1")
    reckless = "learning_rate:1e9 learning_starts:0 max_grad_norm:None policy_kwargs:'dict(optimizer_class=th.optim.SGD)'"
    script("train", f"--algo dqv {TUNE} --n-trials 1 -params {reckless}")
    with pytest.raises(ValueError, match="a bug in the environment"):
        script("train", f"--algo dqv {TUNE} --n-trials 1 --env-kwargs fault:'bug' at:5")
    assert [trial.state.name for trial in trials(tmp_path)] == ["COMPLETE", "PRUNED", "FAIL"]


def test_after_a_search_the_latest_run_is_still_the_latest_agent(script, tmp_path, capsys):
    script("train", f"--algo dqv {WALK} -n 30")
    script("train", f"--algo dqv {TUNE} --n-trials 1")
    assert [folder.name for folder in tmp_path.glob("logs/dqv/Walk-v0_*")] == ["Walk-v0_1"]
    script("enjoy", "--algo dqv --env Walk-v0 -f logs -n 20 --no-render")
    assert "Loading logs/dqv/Walk-v0_1/Walk-v0.zip" in capsys.readouterr().out


def test_a_model_from_python_resumes_in_the_zoo(script, tmp_path):
    DQV("MlpPolicy", envs.Walk(), gamma=0.5).learn(120).save(tmp_path / "own")
    script("train", f"--algo dqv {WALK} -i own.zip -n 30")
    model = DQV.load(tmp_path / "logs/dqv/Walk-v0_1/Walk-v0.zip")
    assert (model.num_timesteps, model.gamma) == (150, 0.5)


CONFIG = """
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from sb3_dqv import FrameReplayBuffer

class Own(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
    def forward(self, x):
        return th.tanh(x)

class Buffer(FrameReplayBuffer):
    pass

hyperparams = {"default": dict(
    policy="MlpPolicy", n_timesteps=120, learning_rate=lambda left: 0.001 + 0.01 * left, replay_buffer_class=Buffer,
    policy_kwargs=dict(features_extractor_class=Own, activation_fn=th.nn.Tanh),
)}
"""


def test_a_run_from_a_python_file_with_its_own_functions_and_classes_plays_and_resumes(script, tmp_path, capsys):
    (tmp_path / "own.py").write_text(CONFIG)
    script("train", f"--algo dqv {WALK} -conf own.py -params v_learning_rate:lambda*_:0.5")
    (tmp_path / "own.py").unlink()
    script("train", f"--algo dqv {WALK} -i logs/dqv/Walk-v0_1/Walk-v0.zip -n 20")
    script("enjoy", "--algo dqv --env Walk-v0 -f logs -n 14 --no-render")
    assert "Mean reward" in (output := capsys.readouterr().out) and "refill" not in output
    model = DQV.load(tmp_path / "logs/dqv/Walk-v0_2/Walk-v0.zip")
    assert (model._n_updates, model.lr_schedule(1), model.v_lr_schedule(1)) == (10, 0.011, 0.5)


def test_a_shipped_entry_learns(script, tmp_path):
    script("train", "--algo dqvmax --env CartPole-v1 -n 12000 --seed 0 --eval-freq -1 --verbose 0")
    model = DQVMax.load(tmp_path / "logs/dqvmax/CartPole-v1_1/CartPole-v1.zip")
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=0), 10)[0] > 150  # random play scores 22


def test_a_trial_on_several_seeds_and_the_best_trial_as_an_entry(script, tmp_path, capsys):
    given = "exploration_fraction:0.3 replay_buffer_kwargs:'dict(n_steps=2)' learning_rate:0.01 learning_starts:10"
    script("train", f"--algo dqv {TUNE} --n-trials 2 --seed 5 --optimization-log-path t -params seeds_per_trial:2 {given}")
    found = trials(tmp_path)
    assert [trial.value for trial in found] == [sum(trial.user_attrs["scores"]) / 2 for trial in found]
    assert [len(trial.intermediate_values) for trial in found] == [2, 2]
    models = [DQV.load(tmp_path / f"t/trial_{(seed - 5) // 2}/seed_{seed}/best_model") for seed in range(5, 9)]
    assert [model.seed for model in models] == [5, 6, 7, 8] and models[0].buffer_size == models[1].buffer_size
    for model in models:
        assert (model.exploration_fraction, model.learning_rate, model.replay_buffer.n_steps) == (0.3, 0.01, 2)

    capsys.readouterr()
    assert cli.main(["best", "tuning.log"]) == 0
    (tmp_path / "best.yml").write_text(capsys.readouterr().out)
    best = max(found, key=lambda trial: trial.value)
    script("train", f"--algo dqv --env Walk-v0 -conf best.yml --seed {best.user_attrs['seed']} --eval-freq 150")
    assert_same_weights(DQV.load(tmp_path / "logs/dqv/Walk-v0_1/best_model"), models[2 * best.number])


def test_best_names_what_is_wrong_with_a_storage(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        optuna.create_study(storage="sqlite:///two.db", study_name=name)
    (tmp_path / "text.db").write_text("not a database")
    for arguments, message in {
        "sqlite:///missing.db": "There is no Optuna database",
        "text.db": "not a storage",
        "two.db": "--study-name: first, second",
        "two.db --study-name frist": "nearest match is 'first'",
        "sqlite:///two.db --study-name first": "No trial",
    }.items():
        assert cli.main(["best", *arguments.split()]) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "missing.db").exists()
