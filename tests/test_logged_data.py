"""Putting logs into the buffer, and learning from them."""

import sys

import envs
import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_same_weights, record, stop_at, through_files
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqv import DQV, DQVMax
from sb3_dqv.learning.losses import conservative
from sb3_dqv.replay import logs

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
LINE, CHOICES = spaces.Box(-99, 99, (1,)), spaces.Discrete(3, start=-1)


def play(env, n_steps, policy=None):
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(n_steps):
        action = policy(obs) if policy else env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    return dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))


def seven_rows():
    """An episode that terminates, one that is truncated where the next begins, and one with a gap."""
    return {
        "observations": [0, 1, 10, 11, 12, 13, 20],
        "actions": [-1, 0, 1, -1, 0, 1, 0],
        "rewards": [1, 2, 4, 8, 16, 32, 64],
        "next_observations": [1, 10, 11, 12, 13, 14, 21],
        "terminations": [0, 1, 0, 0, 0, 0, 0],
        "truncations": [0, 0, 0, 1, 0, 0, 0],
    }


def everything(model):
    buffer = model.replay_buffer
    return buffer.take(np.flatnonzero(buffer.usable[: buffer.size()]))


def test_no_return_crosses_an_end_a_gap_or_two_logs():
    model = DQV.from_spaces(LINE, CHOICES, n_steps=3, gamma=0.5).add_transitions(**seven_rows())
    model.add_transitions([21], [0], [128], [22], [False], [False])
    samples = everything(model)
    assert samples.rewards[:, 0].tolist() == [2, 2, 8, 8, 32, 32, 64, 128]
    assert samples.next_observations[:, 0].tolist() == [10, 10, 12, 12, 14, 14, 21, 22]
    assert ((1 - samples.dones) * samples.discounts)[:, 0].tolist() == [0, 0, 0.25, 0.5, 0.25, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("prioritized", [False, True])
def test_several_environments_share_a_log_and_their_padding_is_never_drawn(prioritized):
    env = make_vec_env(lambda: envs.Spaced(LINE, CHOICES), 3)
    model = DQV("MlpPolicy", env, n_steps=3, gamma=0.5, prioritized_replay=prioritized, buffer_size=12)
    samples = model.add_transitions(**seven_rows()).replay_buffer.sample(700)
    pairs, counts = np.unique(th.cat([samples.observations, samples.rewards], dim=1).cpu(), axis=0, return_counts=True)
    assert pairs[:, 1].tolist() == [2, 2, 4, 8, 32, 32, 64] and counts.max() < 140
    assert model.learn(24).replay_buffer.n_usable == 12


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (36, 38, 3), np.uint8),
        spaces.Box(0, 1, (5, 5, 2), bool),
        spaces.Discrete(4, start=2),
        spaces.MultiDiscrete([2, 3]),
        spaces.Dict(image=spaces.Box(0, 255, (36, 36, 1), np.uint8), level=spaces.Discrete(3), bits=spaces.MultiBinary(2)),
    ],
    ids=["image", "board", "discrete", "multi", "dict"],
)
def test_a_log_gives_the_buffer_that_playing_gives(space):
    class Recording(gym.Wrapper):
        def reset(self, **kwargs):
            self.obs, info = super().reset(**kwargs)
            return self.obs, info

        def step(self, action):
            after, *outcome, info = super().step(action)
            rows.append((self.obs, action, outcome[0], after, *outcome[1:]))
            self.obs = after
            return after, *outcome, info

    rows, logged = [], DQVMax.from_spaces(space, spaces.Discrete(3), n_steps=3)
    played = DQVMax(logged.policy_class, Recording(envs.Spaced(space)), n_steps=3).learn(30)
    logged.add_transitions(*zip(*rows, strict=True))
    th.testing.assert_close(tuple(everything(logged)), tuple(everything(played)), rtol=0, atol=0)
    assert logged.learn_offline(2)._n_updates == 2 and logged.predict(space.sample())[0].shape == ()


def with_row(name, value, row=4):
    rows = seven_rows()[name]
    return {name: [*rows[:row], value, *rows[row + 1 :]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, 2]}, "rewards has 2, terminations has 7"),
        (with_row("rewards", np.nan), "Row 4 of rewards is not finite"),
        (with_row("rewards", None), "Row 4 of rewards is not finite"),
        (with_row("rewards", "n/a"), "Row 4 of rewards is not made of numbers"),
        (with_row("next_observations", 1e60), "Row 4 of next_observations is not finite"),
        (with_row("observations", [1, 2]), "Row 4 of observations .* another shape"),
        ({"observations": np.zeros((7, 2))}, r"observations must have the shape \(1,\), not \(2,\)"),
        (with_row("actions", 2), "Row 4 of actions is outside the range from -1 to 1"),
        (with_row("actions", 0.5), "Row 4 of actions is not a whole number"),
        (with_row("terminations", np.nan), "Row 4 of terminations is not finite"),
        (with_row("truncations", "no"), "Row 4 of truncations is not made of numbers"),
        ({"truncations": False}, "truncations must have a row for each"),
        ({"action_masks": [[1, 1, 0]] * 7}, "Row 2 of actions is masked"),
        ({"next_action_masks": [[1, 1, 1]] + [[0, 0, 0]] * 6}, "Row 2 of next_action_masks has no legal action"),
    ],
)
def test_a_faulty_log_is_refused_by_name_and_row(change, message):
    model = DQV.from_spaces(LINE, CHOICES)
    with pytest.raises(ValueError, match=message):
        model.add_transitions(**seven_rows() | change)
    assert model.replay_buffer.size() == 0 and not model.uses_masks


def test_images_that_are_not_bytes_are_refused():
    model, images = DQV.from_spaces(spaces.Box(0, 255, (1, 36, 36), np.uint8), CHOICES), np.full((1, 1, 36, 36), 0.5)
    with pytest.raises(ValueError, match="Row 0 of observations is not a whole number"):
        model.add_transitions(images, [0], [0], images, [0], [0])


def test_nothing_is_dropped_for_lack_of_room_and_a_table_serves_as_arrays():
    table, model = pd.DataFrame(seven_rows(), index=range(7, 0, -1)), DQV.from_spaces(LINE, CHOICES, buffer_size=14)
    model.add_transitions(**table).add_transitions(**table[:0]).add_transitions(**table.astype(object))
    with pytest.raises(ValueError, match="Raise buffer_size to 21"):
        model.add_transitions(**table)
    assert everything(model).rewards[:, 0].tolist() == seven_rows()["rewards"] * 2
    with pytest.raises(ValueError, match="default replay buffer"):
        DQV.from_spaces(LINE, CHOICES, replay_buffer_class=ReplayBuffer).add_transitions(**table)
    with pytest.raises(ValueError, match="is empty"):
        DQV.from_spaces(LINE, CHOICES).learn_offline(1)


def test_next_masks_follow_from_the_masks():
    masks = np.eye(3, dtype=bool)[np.add(seven_rows()["actions"], 1)]
    model = DQV.from_spaces(LINE, CHOICES).add_transitions(**seven_rows(), action_masks=masks)
    assert np.array_equal(everything(model).next_masks.cpu(), [masks[1], [True] * 3, *masks[[3, 3, 5, 5, 6]]])
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.zeros(1))


def test_the_conservative_term_by_hand():
    values, actions = th.tensor([[0.0, np.log(3)]]).float(), th.tensor([[0]])
    assert conservative(values, actions).item() == pytest.approx(np.log(4))
    assert conservative(10 * values + 7, actions, th.tensor(10.0)).item() == pytest.approx(100 * np.log(4))


def test_without_that_term_a_log_gives_each_algorithms_exact_values(algorithm):
    rows = [(s, a, envs.REWARD[s, a], max(envs.NEXT[s, a], 0), envs.NEXT[s, a] < 0, False) for s in range(3) for a in range(2)]
    kwargs = {"policy_kwargs": {"net_arch": []}, "learning_rate": 0.03, "lr_final_fraction": 0, "target_update_interval": 10}
    model = algorithm.from_spaces(spaces.Discrete(3), spaces.Discrete(2), gamma=envs.GAMMA, conservatism=0, seed=0, **kwargs)
    model.add_transitions(*zip(*rows, strict=True)).learn_offline(700)
    np.testing.assert_allclose(model.q_values(np.arange(3)), envs.exact_values(algorithm.__name__)[0], atol=0.03)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_by_default_an_action_that_the_log_lacks_is_not_chosen_and_the_better_of_two_rare_ones_is(unit):
    actions = np.repeat([0, 1], [70, 30])  # every reward is below the value that Q starts from
    rewards, states = np.where(actions, -1, -3) * unit, np.zeros(100)
    model = DQVMax.from_spaces(LINE, spaces.Discrete(3), seed=0)
    model.add_transitions(states, actions, rewards, states, np.ones(100), np.zeros(100)).learn_offline(400)
    assert np.argsort(model.q_values(np.zeros(1))[0]).tolist() == [2, 0, 1]


def walker(**kwargs):
    env = envs.Walk()
    return DQVMax.from_spaces(env.observation_space, env.action_space, seed=0, **kwargs).add_transitions(**play(env, 70))


def test_updates_drive_callbacks_logs_schedules_and_the_target_copy(tmp_path, capsys):
    model, seen = walker(learning_rate=1e-2, lr_final_fraction=0, target_update_interval=4, verbose=1), []

    def read(model):
        return model.policy.optimizer.param_groups[0]["lr"], th.equal(
            model.q_net.head[0].bias, model.q_net_target.head[0].bias
        )

    model.learn_offline(10, record(seen, read), log_interval=5, progress_bar=True)
    assert [rate for rate, _ in seen] == pytest.approx(np.linspace(1e-2, 1e-3, 10))
    assert [update for update, (_, copied) in enumerate(seen, 1) if copied] == [4, 8]
    printed = capsys.readouterr()
    assert printed.out.count("q_loss") == 2 and "10/10" in printed.err

    evaluation = EvalCallback(make_vec_env(envs.Walk), eval_freq=3, n_eval_episodes=1, log_path=tmp_path)
    model.learn_offline(6, [evaluation, CheckpointCallback(6, tmp_path, save_replay_buffer=True)])
    assert evaluation.evaluations_timesteps == [3, 6] and DQVMax.load(tmp_path / "rl_model_6_steps")._n_updates == 16
    assert model.env is None


@pytest.mark.parametrize(
    ("kwargs", "last"), [({}, 0.05 + 0.95 / 10), ({"lr_final_fraction": 1}, 1), ({"learning_rate": lambda _: 1e-3}, 1)]
)
def test_only_offline_does_a_plain_rate_fall_unasked(kwargs, last):
    model = walker(**kwargs).learn_offline(10)
    assert model.policy.v_optimizer.param_groups[0]["lr"] == pytest.approx(last * 1e-3)
    model.set_env(envs.Walk())
    assert model.learn(40, reset_num_timesteps=False).policy.optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize(("given", "n_copies"), [(None, 5), (250, 1)])
def test_by_default_the_target_is_copied_more_often_offline(given, n_copies):
    model, copies = walker(target_update_interval=given), []
    model.policy.update_target = copies.append
    model.learn_offline(250)
    assert len(copies) == n_copies


def test_a_stopped_run_resumes_exactly(tmp_path):
    kwargs = {"target_update_interval": 7, "prioritized_replay": True}
    resumed = through_files(walker(**kwargs).learn_offline(40, stop_at(17)), tmp_path, None)
    resumed.learn_offline(resumed.remaining_timesteps, reset_num_timesteps=False)
    assert_same_weights(resumed, walker(**kwargs).learn_offline(40))


@pytest.mark.parametrize("keeps_buffer", [True, False])
def test_fine_tuning_plays_the_policy_from_its_first_step(keeps_buffer, tmp_path):
    env = envs.Walk()
    model = DQVMax.from_spaces(env.observation_space, env.action_space, learning_starts=60, seed=0)
    model.add_transitions(**play(envs.Walk(), 70, lambda _: 2)).learn_offline(100)
    model = through_files(model, tmp_path, env, keeps_buffer, exploration_initial_eps=0, exploration_final_eps=0).learn(12)
    assert env.actions == [2] * 12 and model._n_updates == 100 + (3 if keeps_buffer else 2)


def test_demonstrations_count_toward_the_warm_up():
    model, updates = DQV("MlpPolicy", envs.Walk(), learning_starts=100, train_freq=1), []
    model.add_transitions(**play(envs.Walk(), 70)).learn(40, record(updates, lambda model: model._n_updates))
    assert updates.index(1) == 31


def test_normalisation_covers_the_log_and_goes_on_without_the_environment(tmp_path):
    def make():
        return DQV("MlpPolicy", VecNormalize(make_vec_env(envs.Walk)), seed=0).add_transitions(**log).learn_offline(5)

    log = play(envs.Walk(), 70)
    model = make()
    np.testing.assert_allclose(model.env.obs_rms.mean, np.mean(log["observations"], axis=0), atol=1e-4)
    resumed = through_files(model, tmp_path, None).learn_offline(5, reset_num_timesteps=False)
    assert_same_weights(resumed, make().learn_offline(5, reset_num_timesteps=False))


@pytest.fixture
def make_dataset(tmp_path, monkeypatch):
    def make(rewards):
        masks = np.eye(3, dtype=bool)[[0, 1, 2]]
        episodes = [
            EpisodeBuffer(
                id=i,
                observations={"x": np.array([[0], [1], [0]], np.float32)},
                actions=[-1, 0],
                rewards=pair,
                terminations=[False, i == 0],
                truncations=[False, False],
                infos={"action_mask": masks},
            )
            for i, pair in enumerate(rewards)
        ]
        arguments = {"observation_space": spaces.Dict(x=LINE), "action_space": CHOICES}
        with pytest.warns(UserWarning, match="None"):
            return minari.create_dataset_from_buffers("test/made-v0", episodes, **arguments)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return make


@pytest.mark.parametrize("chunk_bytes", [0, logs.CHUNK_BYTES])
def test_a_minari_data_set(make_dataset, chunk_bytes, monkeypatch):
    monkeypatch.setattr(logs, "CHUNK_BYTES", chunk_bytes)
    dataset = make_dataset([[1, 2], [4, 8], [16, 32]])
    for given in (dataset, "test/made-v0"):
        samples = everything(model := DQVMax.from_dataset(given, n_steps=3, gamma=0.5))
        assert samples.rewards[:, 0].tolist() == [2, 2, 8, 8, 32, 32] and samples.dones[:, 0].tolist() == [1, 1, 0, 0, 0, 0]
        assert samples.next_masks[2:].tolist() == [[False, False, True]] * 4
    assert model.learn_offline(2)._n_updates == 2
    with pytest.raises(ValueError, match="Raise buffer_size to 6"):
        DQVMax.from_dataset(dataset, buffer_size=5)


def test_a_fault_in_a_late_episode_stores_nothing(make_dataset, monkeypatch):
    monkeypatch.setattr(logs, "CHUNK_BYTES", 0)
    model = DQV.from_spaces(spaces.Dict(x=LINE), CHOICES)
    with pytest.raises(ValueError, match="Episode 2: Row 1 of rewards is not finite"):
        model.add_dataset(make_dataset([[1, 2], [4, 8], [16, np.nan]]))
    assert model.replay_buffer.size() == 0


def test_without_minari_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3-dqv\[minari\]'"):
        DQV.from_dataset("shop/expert-v0")
