"""Each thing that sb3_dqv/zoo assumes of rl_zoo3. When a new zoo fails one of these, the test names the code to look at."""

import ast
import inspect
from pathlib import Path

import pytest
import rl_zoo3
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dqv.study.running.foreign import ForeignManager
from sb3_dqv.zoo import patches
from sb3_dqv.zoo.manager import DQVManager


def source(script):
    """Without comments, and in one spelling."""
    return ast.unparse(ast.parse(Path(rl_zoo3.__file__).with_name(f"{script}.py").read_text()))


def in_order(text, *pieces):
    for piece in pieces:
        assert piece in text
        text = text.partition(piece)[2]


def test_the_methods_that_our_managers_override_take_the_same_arguments():
    found = set()
    for manager in (DQVManager, ForeignManager):
        for name, theirs in inspect.getmembers(ExperimentManager, inspect.isfunction):
            if (ours := getattr(manager, name)) is not theirs and not name.startswith("__"):
                found.add(name)
                assert len(inspect.signature(ours).parameters) == len(inspect.signature(theirs).parameters), name
    assert found == set(patches.OVERRIDDEN)


def test_new_manager_finds_the_algorithm_second():
    assert list(inspect.signature(ExperimentManager.__init__).parameters)[1:3] == ["args", "algo"]


def test_the_manager_sets_up_in_the_order_that_ours_rely_on():
    steps = ("read_hyperparameters", "_preprocess_hyperparams", "create_callbacks", "create_envs", "_preprocess_action_noise")
    in_order(inspect.getsource(ExperimentManager.setup_experiment), *steps, "_load_pretrained_agent", "_save_config")


def test_the_manager_looks_for_statistics_beside_trained_agent():
    in_order(inspect.getsource(ExperimentManager._maybe_normalize), "dirname(self.trained_agent)", "vecnormalize.pkl")


@pytest.mark.parametrize("script", ["train", "enjoy"])
def test_attach_imports_packages_early_because_algo_is_checked_first(script):
    in_order(source(script), "choices=list(ALGOS.keys())", "'--gym-packages'", "parse_args()", "import_module(env_module)")


def test_command_line_reads_the_seed_because_train_makes_one_up():
    in_order(source("train"), "'--seed'", "default=-1", "if args.seed < 0", "ExperimentManager(args, args.algo")


def test_train_saves_after_learn_and_reads_params_with_store_dict():
    in_order(
        source("train"), "'-params'", "action=StoreDict", "exp_manager.learn(model)", "exp_manager.save_trained_model(model)"
    )
    in_order(inspect.getsource(inspect.unwrap(utils.StoreDict.__call__)), "eval(value)", "setattr(namespace, self.dest")


@pytest.mark.parametrize("script", ["enjoy", "record_video"])
def test_the_players_choose_a_model_then_make_the_environment_and_pass_its_observations_on(script):
    text = source(script)
    in_order(
        text, "= get_model_path(", "get_saved_hyperparams(", "loaded_args['env_kwargs']", "create_test_env(", "stats_path="
    )
    in_order(text, "create_test_env(", "ALGOS[algo].load(", "obs = env.reset()", "model.predict(obs")
    assert inspect.unwrap(utils.get_model_path).__code__.co_varnames[:4] == ("exp_id", "folder", "algo", "env_name")


def test_loadable_may_write_python_tags_and_must_write_the_buffer_class_as_text():
    assert "Loader=yaml.UnsafeLoader" in inspect.getsource(utils.get_saved_hyperparams)
    assert "'HerReplayBuffer' in hyperparams.get('replay_buffer_class', '')" in source("enjoy")


def test_the_benchmark_is_entered_through_get_trained_models():
    pieces = ("args = parser.parse_args()", "get_trained_models(args.log_dir)", "join(args.benchmark_dir, trained_model)")
    in_order(
        source("benchmark"),
        *pieces,
        "'--num-threads'",
        "'--reward-log'",
        "subprocess.call(['python', 'enjoy.py', *arguments])",
    )


def test_tuning_looks_samplers_and_converters_up_by_name():
    assert {"dqn", "dqv"} <= hyperparams_opt.HYPERPARAMS_SAMPLER.keys() & hyperparams_opt.HYPERPARAMS_CONVERTER.keys()
    assert list(inspect.signature(hyperparams_opt.sample_dqn_params).parameters) == [
        "trial",
        "n_actions",
        "n_envs",
        "additional_args",
    ]
    assert "self.objective" in inspect.getsource(ExperimentManager.hyperparameters_optimization)
