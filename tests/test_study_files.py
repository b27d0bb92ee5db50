import pytest
from helpers import ROOT

from sb3_dqv import cli
from sb3_dqv.study.folder import Study
from sb3_dqv.study.spec import read_study

SMALLEST = """\
algos: [dqn, qrdqn, ddqn, dqv, dqvmax]
envs: [CartPole-v1]
seeds: 15
n_timesteps: 50000
hyperparams:
  learning_starts: 200
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "study.yml").write_bytes(text.encode(encoding))
        return read_study(tmp_path / "study.yml")

    return read_text


def test_a_file_as_people_type_and_save_it(read):
    clean = read(SMALLEST)
    assert len(clean.runs) == 75 and {run.hyperparams["learning_starts"] for run in clean.runs} == {200}
    typed = "Algos: [DQN, QR-DQN, DDQN, DQV, DQV-Max]\nENVS: cartpole-V1\nseeds: 15.0\nn_timesteps: 5e4\n"
    typed += "Hyperparams:\n  Learning_Starts: 2e2\n"
    assert read("\ufeff" + typed.replace("\n", "\r\n")) == read(typed, "utf-16") == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "Unknown key 'seed'. The nearest match is 'seeds'"),
        ("dqvmax", "dqvmx", "Unknown algorithm 'dqvmx'. The nearest match is 'dqvmax'"),
        ("CartPole", "CartPol", "nearest match is 'CartPole-v1'"),
        ("learning_starts", "learning_start", "nearest match is 'learning_starts'"),
        ("200", "-1", "learning_starts must be"),
        ("200", "200\n  learning_starts: 5", r"appears twice \(line 7\)"),
        ("learning_starts: 200", "v_learning_rate: 0.1", "dqn has no hyperparameter 'v_learning_rate'"),
        ("learning_starts: 200", "loss: mse", "only the Huber loss"),
        ("learning_starts: 200", "policy_kwargs: {advantage_head: true}", "dqn has no policy argument 'advantage_head'"),
        ("learning_starts: 200", "policy_kwargs: {rescale_inputs: true}", "dqn has no policy argument 'rescale_inputs'"),
        ("learning_starts: 200", "env_wrapper: no.Such", "wrappers"),
        ("learning_starts: 200", "policy: MLP", "nearest match is 'MlpPolicy'"),
        ("learning_starts: 200", "net_arch: [8]", "net_arch is an argument of the policy"),
        ("learning_starts: 200", "seed: 3", "the command or the study sets it"),
        ("learning_starts: 200", "xyz: 3", r"Unknown hyperparameter 'xyz'\.$"),
        ("seeds: 15", "xyz: 3", "Known are: algos, envs, "),
        ("seeds: 15", "gamma: 0.9", "Put it under `hyperparams`"),
        ("learning_starts: 200", "policy_kwargs: {he_init: 'false'}", "he_init must be True or False"),
        ("learning_starts: 200", "policy_kwargs: {activation_fn: nn.Tanh}", "activation_fn must be a class"),
        ("50000", "50.000", r"may mean 50 or 50000 \(line 4\)"),
        ("seeds: 15", "grid: {buffer_size: [500, 1.000]}", "may mean 1 or 1000"),
        ("15", "1e9", "5,000,000,000 runs"),
        ("15", "[1, 1]", "different seeds"),
        ("seeds: 15", "grid: {gamma: [0.9, 0.90]}", "a value twice"),
        ("seeds: 15", "variants: {a: {algos: [ppo]}}", "not among"),
        ("[CartPole-v1]", "{CartPole-v1: {algos: [ppo]}}", "not among"),
        ("[CartPole-v1]", "{CartPole-v1: {algos: [dqn]}}", "leaves out qrdqn"),
        ("seeds: 15", "a: &a [*a]", "values, which is the limit"),
        ("seeds: 15", "tuning_seeds: 2", "the study has none"),
        ("seeds: 15", "tuning_seeds: [0]\ngrid: {tau: [1]}", "in both"),
        ("seeds: 15", "settings: ppo", "value-based"),
        ("learning_starts: 200", "prioritized_replay: true", "dqn has only prioritized_replay: false"),
        ("[CartPole-v1]", "{CartPole-v1: {score_range: [5, 1]}}", "a low score and a higher"),
        ("dqn, qrdqn", "dqn, DQN", "twice"),
        ("[CartPole-v1]", "[", "not valid YAML"),
        (SMALLEST, "", "empty"),
    ],
)
def test_mistakes_are_named(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(SMALLEST.replace(old, new))


def test_narrower_settings_win(read):
    study = read("""
        algos: {dqv: {tau: 0.2, gamma: 0.2}, dqn: }
        envs: {CartPole-v1: {gamma: 0.3}, Acrobot-v1: }
        hyperparams: {tau: 0.1, gamma: 0.1}
        variants: {plain: , long: {algos: [dqn], n_steps: 3, gamma: 0.4}}
        grid: {batch_size: [8, 1e1]}
    """)
    cells = {(run.arm, run.env[0]): run.hyperparams for run in study.runs if run.grid_point == "batch_size=10"}
    assert len(study.runs) == 12 and len({run.folder(ROOT) for run in study.runs}) == 12
    assert {key: (entry["tau"], entry["gamma"]) for key, entry in cells.items()} == {
        ("DQV (plain)", "C"): (0.2, 0.3),
        ("DQV (plain)", "A"): (0.2, 0.2),
        ("DQN (plain)", "C"): (0.1, 0.3),
        ("DQN (plain)", "A"): (0.1, 0.1),
        ("DQN (long)", "C"): (0.1, 0.4),
        ("DQN (long)", "A"): (0.1, 0.4),
    }
    assert cells["DQN (long)", "A"]["replay_buffer_kwargs"] == {"n_steps": 3, "gamma": 0.4}


def test_dqns_returns_drop_none_of_the_buffers_other_arguments(read):
    study = read(f"{SMALLEST}  n_steps: 3\n  replay_buffer_kwargs: {{handle_timeout_termination: false}}")
    assert {run.hyperparams["replay_buffer_kwargs"]["handle_timeout_termination"] for run in study.runs} == {False}
    assert study.runs[0].hyperparams["replay_buffer_kwargs"]["n_steps"] == 3


def test_an_environment_can_choose_its_algorithms_and_their_settings(read):
    study = read("""
        algos: [dqn, dqv, ddqn]
        envs: {CartPole-v1: {tau: 0.3, algos: {dqn: {tau: 0.4}, dqv: }}, Acrobot-v1: }
        hyperparams: {tau: 0.1}
    """)
    assert {(run.algo, run.env[0]): run.hyperparams["tau"] for run in study.runs} == {
        ("dqn", "C"): 0.4,
        ("dqv", "C"): 0.3,
        **{(algo, "A"): 0.1 for algo in ("dqn", "dqv", "ddqn")},
    }


def test_every_arm_gets_the_same_preprocessing(read):
    for run in read(SMALLEST.replace("CartPole-v1", "pong")).runs:
        assert run.env == "PongNoFrameskip-v4" and run.hyperparams["env_wrapper"] == ["sb3_dqv.AtariWrapper"]
        assert "frame_stack" not in run.hyperparams
        assert ("FrameReplayBuffer" in run.hyperparams.get("replay_buffer_class", "")) == (run.algo in ("dqn", "qrdqn"))


def test_what_the_user_wrote_reaches_the_environment_and_the_folder(read, tmp_path):
    study = read("""
        algos: [dqv]
        envs: {CartPole-v1: {env_kwargs: {prizes: {5: 10.0}, size: 1}}}
        variants: {1.1: {env_kwargs: {size: 2}}, 1.10: , no: }
    """)
    assert [run.variant for run in study.runs] == ["1.1", "1.10", "no"]
    assert study.runs[0].hyperparams["env_kwargs"] == {"prizes": {5: 10.0}, "size": 2}
    assert study.claim(tmp_path) == Study.open(tmp_path) == study


def test_numbers_and_none_are_read_as_in_python_at_any_depth(read):
    study = read("""
        algos: {dqv: {max_grad_norm: None, gamma: 1.000}, ppo: {n_epochs: 1e1, target_kl: 1e-2}}
        envs: {CartPole-v1: {env_kwargs: {a: [1e-1, -2.5E3, 1_0e2], b: None, c: "1e-1", d: "None", e: 1e, f: Nonesuch}}}
        variants: {None: , 1e-3: }
    """)
    ours, ppo = (run.hyperparams for run in study.runs[:2])
    assert ours["env_kwargs"] == {"a": [0.1, -2500, 1000], "b": None, "c": "1e-1", "d": "None", "e": "1e", "f": "Nonesuch"}
    assert repr((ours["max_grad_norm"], ours["gamma"], ppo["n_epochs"], ppo["target_kl"])) == "(inf, 1.0, 10, 0.01)"
    assert [run.variant for run in study.runs[::2]] == ["None", "1e-3"]
    assert read(SMALLEST + "preset: None") == read(SMALLEST + "preset: none") != read(SMALLEST)


@pytest.mark.parametrize("algo", ["dqn", "dqv"])
def test_check_builds_each_model(algo, tmp_path, capsys):
    for key, status in (("net_arch", 0), ("net_arc", 2)):
        (tmp_path / "study.yml").write_text(
            f"algos: [{algo}]\nenvs: [CartPole-v1]\nhyperparams: {{policy_kwargs: {{{key}: [8]}}}}"
        )
        assert cli.main(["study", str(tmp_path / "study.yml"), "--check"]) == status
    assert "net_arc" in capsys.readouterr().err
