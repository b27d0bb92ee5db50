import pickle
import sys
import tracemalloc

import envs
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import run
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dqv import DQV, FrameReplayBuffer, make_atari_env
from sb3_dqv.learning import Batch
from sb3_dqv.replay import memory
from sb3_dqv.replay.priorities import SumTree

ACTIONS = spaces.Discrete(3)
SPACES = [
    spaces.Box(0, 255, (4, 6, 6), np.uint8),
    spaces.Box(0, 255, (1, 5, 7), np.uint8),
    spaces.Box(0, 255, (6, 7, 3), np.uint8),
    spaces.Box(0, 255, (6, 8, 8), np.uint8),
    spaces.Box(0, 255, (32, 32), np.uint8),
    spaces.Box(0, 255, (2, 14, 14, 3), np.uint8),
    spaces.Box(0, 1, (2, 24, 24), np.float32),
    spaces.Box(-1, 1, (3,)),
    spaces.Dict(image=spaces.Box(0, 255, (3, 6, 6), np.uint8), vector=spaces.Box(-1, 1, (2,))),
]
EVENTS = st.sampled_from(["step"] * 4 + ["still", "terminate", "time limit", "lost life", "reset"])


def following(space, obs):
    """An observation that shares all but one slice with ``obs``, as a frame stack does."""
    if isinstance(space, spaces.Dict):
        return {key: following(entry, obs[key]) for key, entry in space.items()}
    return np.concatenate([obs[1:], space.sample()[:1]])


def batched(observations):
    if isinstance(observations[0], dict):
        return {key: np.stack([obs[key] for obs in observations]) for key in observations[0]}
    return np.stack(observations)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    space=st.sampled_from(SPACES),
    script=st.integers(1, 3).flatmap(lambda n: st.lists(st.lists(EVENTS, min_size=n, max_size=n), min_size=1, max_size=30)),
    n_rows=st.integers(1, 12),
    n_steps=st.integers(1, 5),
    channels_last=st.booleans(),
    reload_at=st.integers(0, 30),
)
def test_equal_to_plain_storage(space, script, n_rows, n_steps, channels_last, reload_at):
    n_envs, gamma = len(script[0]), 0.9
    space.seed(0)
    buffer = FrameReplayBuffer(n_rows * n_envs, space, ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=gamma)
    obs, history = [space.sample() for _ in range(n_envs)], []
    for t, events in enumerate(script):
        if t == reload_at:
            buffer = pickle.loads(pickle.dumps(buffer, 5))
        after = [old if event == "still" else following(space, old) for old, event in zip(obs, events, strict=True)]
        actions, rewards = (t + np.arange(n_envs)) % 3, t + np.arange(n_envs) / 4
        dones = np.isin(events, ["terminate", "time limit", "lost life"])
        infos = [{"TimeLimit.truncated": event == "time limit"} for event in events]
        buffer.add(batched(obs), batched(after), actions, rewards, dones, infos)
        history.append((obs, after, actions, rewards, events))
        obs = [space.sample() if e in ("terminate", "time limit", "reset") else o for o, e in zip(after, events, strict=True)]

    buffer.channels_last = channels_last
    kept = [(t, env) for t in range(len(script))[-n_rows:] for env in range(n_envs)]
    samples = buffer.take(np.array([t % n_rows * n_envs + env for t, env in kept]))
    expected = []
    for t, env in kept:
        end = t
        while end + 1 < min(t + n_steps, len(script)) and script[end][env] in ("step", "still"):
            end += 1
        total = sum(gamma ** (k - t) * history[k][3][env] for k in range(t, end + 1))
        terminal = script[end][env] in ("terminate", "lost life")
        expected.append(
            (history[t][0][env], history[end][1][env], history[t][2][env], total, terminal, gamma ** (end - t + 1))
        )
    first, last, actions, totals, terminals, discounts = zip(*expected, strict=True)
    for got, wanted in ((samples.observations, batched(first)), (samples.next_observations, batched(last))):
        np.testing.assert_equal({k: v.numpy() for k, v in got.items()} if isinstance(got, dict) else got.numpy(), wanted)
    assert (samples.actions[:, 0].tolist(), samples.dones[:, 0].tolist()) == (list(actions), list(terminals))
    np.testing.assert_allclose(samples.rewards[:, 0], totals, rtol=1e-6)
    np.testing.assert_allclose(gamma if n_steps == 1 else samples.discounts[:, 0], discounts, rtol=1e-6)
    assert set(buffer.sample(50).slots) <= set(samples.slots)


def stacked_envs(kind):
    frame = spaces.Box(0, 255, (12, 12) if kind == "FrameStackObservation" else (1, 12, 12), np.uint8)
    if kind == "VecFrameStack":
        return VecFrameStack(make_vec_env(lambda: gym.wrappers.TimeLimit(envs.Spaced(frame), 6)), 4)
    if kind == "FrameStackObservation":
        return make_vec_env(lambda: gym.wrappers.FrameStackObservation(envs.Spaced(frame), 4))
    return make_atari_env("Breakout", seed=0)


@pytest.mark.parametrize("kind", ["VecFrameStack", "FrameStackObservation", "Breakout"])
def test_equal_to_sb3s_buffer_and_each_frame_is_kept_once(kind):
    env, models = stacked_envs(kind), []
    env.seed(0)
    for buffer_class in (NStepReplayBuffer, FrameReplayBuffer):
        kwargs = {"replay_buffer_class": buffer_class, "replay_buffer_kwargs": {"n_steps": 3}, "buffer_size": 200}
        models.append(
            DQN("MlpPolicy", env, learning_starts=10**6, seed=0, policy_kwargs={"net_arch": []}, **kwargs).learn(332)
        )
    theirs, ours = (model.replay_buffer._get_samples(np.arange(200)) for model in models)
    assert models[0].replay_buffer.dones.sum() > 3
    th.testing.assert_close(tuple(ours), tuple(theirs))
    store = models[1].replay_buffer._stores[None]
    n_frames = len({id(frame) for image in store.first + store.last for frame in image})
    assert n_frames <= 200 + 4 + 2 * models[0].replay_buffer.dones.sum()


@pytest.mark.parametrize("cls", [DQN, QRDQN])
def test_serves_sb3s_algorithms(cls, tmp_path):
    model = cls("CnnPolicy", envs.Walk(image=True), replay_buffer_class=FrameReplayBuffer).learn(120)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 128 and model._n_updates == 7


def test_ms_pacman_takes_under_2000_bytes_a_transition():
    model = DQV("CnnPolicy", make_atari_env("MsPacman"), learning_starts=10**6, buffer_size=2000, seed=0).learn(1)
    tracemalloc.start()
    model.replay_buffer = FrameReplayBuffer(2000, model.observation_space, model.action_space)
    model.learn(4500)  # past the wrap-around, so that old frames must have been freed
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 500 < used / 2000 <= 2000


MEMORY_SCRIPT = """
import ctypes, numpy as np, psutil, resource, sys
from sb3_dqv.learning import Batch
from sb3_dqv import DQV
rss = lambda: psutil.Process().memory_info().rss
model = DQV("CnnPolicy", "Pong", buffer_size=1, policy_kwargs=dict(architecture="tiny"))
ctypes.CDLL(None).malloc_trim(0)  # or the buffer would fill memory that the imports have freed
start = rss()
if sys.argv[1] == "save":
    model.buffer_size = 10**6
    del model.replay_buffer
    buffer, obs, rng = model.replay_buffer, np.zeros((1, 4, 84, 84), np.uint8), np.random.default_rng(0)
    assert rss() - start < 5e6
    for _ in range(40_000):
        after = np.roll(obs, -1, axis=1)
        after[0, -1, :16] = rng.integers(256, size=(16, 84))
        buffer.add(obs, after, np.zeros(1), 0, False, [{}])
        obs = after
    model.save_replay_buffer("buffer")
else:
    model.load_replay_buffer("buffer")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - start) / 40_000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_memory_is_taken_as_it_fills_and_files_do_not_double_it(tmp_path):
    for mode in ("save", "load"):
        # The peak is inherited through exec, so a small shell stands between this process and that one.
        output = run(["sh", "-c", '"$0" -c "$1" "$2"; exit $?', sys.executable, MEMORY_SCRIPT, mode], tmp_path)
        assert 16 * 84 < float(output.split()[-1]) < 1.6 * 16 * 84


def test_a_buffer_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"needs 8\.02 GB, but only 1\.00 GB"):
        DQV("MlpPolicy", envs.Spaced(spaces.Box(-1, 1, (1000,)))).learn(10**7)
    model = DQV("CnnPolicy", envs.Spaced(spaces.Box(0, 255, (1, 40, 40), np.uint8)), learning_starts=10**6)
    with pytest.raises(MemoryError, match=r"needs 1\.9\d GB, but only 1\.00 GB"):
        model.learn(10**7)
    assert model.num_timesteps == 1000


@pytest.mark.parametrize(("cls", "kwargs"), [(DQV, {}), (DQN, {"replay_buffer_class": FrameReplayBuffer})])
def test_memory_is_judged_by_what_the_run_will_store(cls, kwargs):
    wide = envs.Spaced(spaces.Box(-1, 1, (50_000,)))  # 400 GB for a full buffer
    model = cls("MlpPolicy", wide, learning_starts=10**6, policy_kwargs={"net_arch": []}, **kwargs).learn(1004)
    assert model.replay_buffer.size() == 1004 and model.replay_buffer.buffer_size == 10**6
    with pytest.raises(MemoryError, match=r"needs 400\.0\d GB"):
        model.learn(10**7)
    assert model.replay_buffer.size() <= 2000


def test_n_step_returns_have_the_discount_of_sb3s_model(tmp_path):
    kwargs = {"replay_buffer_class": FrameReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2}}
    model = DQN("MlpPolicy", envs.Treadmill(), gamma=0.5, **kwargs).learn(8)
    assert model.replay_buffer.take(np.arange(1))[4:] == (1.5, 0.25)
    model.gamma = 0.25
    assert model.learn(104).replay_buffer.take(np.arange(1))[4:] == (1.25, 0.0625)
    alone = FrameReplayBuffer(8, spaces.Discrete(3), ACTIONS, n_steps=2)
    alone.add(*np.zeros((3, 1)), 0, False, [{}])
    with pytest.raises(ValueError, match="Pass gamma"):
        alone.sample(1)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(size=st.integers(1, 3000), seed=st.integers(0, 100))
def test_sum_tree_agrees_with_a_running_sum(size, seed):
    rng, tree = np.random.default_rng(seed), SumTree(size)
    values = rng.random(size) * (rng.random(size) < 0.5)
    values[rng.integers(size)] = 1
    tree.set(np.arange(size), rng.random(size))
    tree.set(np.arange(size), values)
    fractions = np.append(rng.random(100), 0)
    assert tree.find(fractions).tolist() == np.searchsorted(values.cumsum(), fractions * values.sum(), "right").tolist()
    assert values[tree.find(np.array([1.0]))] > 0


def test_priorities_and_weights_by_hand():
    buffer = FrameReplayBuffer(8, spaces.Discrete(3), ACTIONS)
    buffer.prioritize(0.5)
    for state in range(3):
        buffer.add(*np.full((3, 1), state), 0, False, [{}])
    buffer.priorities.update(np.arange(3), np.array([0.99, -3.99, 24.99]))  # priorities 1, 2 and 5
    buffer.beta = 0.5
    samples = pickle.loads(pickle.dumps(buffer)).sample(800)
    assert np.bincount(samples.slots).tolist() == [100, 200, 500]
    np.testing.assert_allclose(samples.weights[:, 0], ((3 * np.array([1, 2, 5]) / 8) ** -0.5)[samples.slots], rtol=1e-6)
    buffer.add(*np.zeros((3, 1)), 0, False, [{}])
    assert buffer.priorities.tree.leaves[3] == pytest.approx(5)


def test_returns_stop_before_a_row_that_is_no_transition():
    buffer = FrameReplayBuffer(8, spaces.Discrete(5), ACTIONS, n_steps=3, gamma=1)
    for state, mask in enumerate([[1, 0, 0], [0, 1, 0], [0, 0, 0]]):
        limit = state == 2
        buffer.add(
            np.array([state]), np.array([state + 1]), np.zeros(1), 1, limit, [{"TimeLimit.truncated": limit}], np.bool([mask])
        )
    samples = buffer.take(np.array([0]))
    assert (samples.rewards.item(), samples.next_observations.item(), samples.next_masks.tolist()) == (2, 2, [[0, 1, 0]])
    assert set(buffer.sample(100).slots) == {0, 1}


@pytest.mark.parametrize("n_added", [5, 7])
def test_a_states_mask_is_known_only_from_the_step_that_led_to_it(n_added):
    """State s allows actions 0 and 1 + s % 2. An episode ends at step 3, and after 7 steps the first two are overwritten."""
    buffer = FrameReplayBuffer(5, spaces.Discrete(9), spaces.Discrete(3, start=5), "cpu")
    for state in range(n_added):
        next_mask = np.array([[True, state % 2 == 1, state % 2 == 0]])
        buffer.add(*map(np.array, ([state], [state + 1], [5], [0.0], [state == 3])), [{}], next_mask)
    samples = buffer.take(np.arange(5))
    for state, mask in zip(samples.observations.ravel().tolist(), samples.masks.tolist(), strict=True):
        is_known = state not in (n_added - 5, 4)
        assert mask == [True, is_known and state % 2 == 0, is_known and state % 2 == 1]
    batch, q = Batch.of(samples, 0.9, 5, None), th.tensor([[1.0, 3.0, 7.0]] * 5)
    gaps = dict(zip(samples.observations.ravel().tolist(), batch.advantages(q).ravel().tolist(), strict=True))
    assert gaps == ({0: 0, 1: -6, 2: -2, 3: -6, 4: 0} if n_added == 5 else {2: 0, 3: -6, 4: 0, 5: -6, 6: -2})
