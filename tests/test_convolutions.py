"""Each way in which the CPU's back end convolves, against autograd."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from sb3_dqv import DQVMax
from sb3_dqv.learning.cpu.convolutions import Convolution
from sb3_dqv.learning.cpu.patches import Geometry
from sb3_dqv.learning.cpu.program import Program


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("way", ["_of_patches", "_by_onednn", "_of_sparse_boards"])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 3), st.sampled_from([0, 0.2, 1]))
def test_outputs_and_gradients_equal_autograds(way, sides, kernel, stride, padding, counts, share):
    assume(all(side + 2 * pad >= size for side, pad, size in zip(sides, padding, kernel, strict=True)))
    (n, channels), rng, is_sparse = counts, np.random.default_rng(0), way == "_of_sparse_boards"
    shape = (n, *sides, channels)
    pixels = (rng.integers(-3, 4, shape) * (rng.random(shape) < share)).astype(np.int8 if is_sparse else np.float32)
    th.manual_seed(0)
    layer = nn.Conv2d(channels, 5, kernel, stride, padding)
    inputs = th.tensor(pixels, dtype=th.float32, requires_grad=True)
    wanted = layer(inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    gradient = th.randn(wanted.shape)
    wanted.backward(gradient)

    outputs, back = getattr(Convolution(layer, is_sparse), way)(pixels, *([np.flatnonzero(pixels)] if is_sparse else []))
    of_inputs, of_weight, of_bias = back(gradient.numpy())
    np.testing.assert_allclose(outputs, wanted.detach().numpy(), atol=1e-5)
    for found, tensor in [(of_weight, layer.weight), (of_bias, layer.bias), *([] if is_sparse else [(of_inputs, inputs)])]:
        np.testing.assert_allclose(found, tensor.grad.numpy(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_network_on_real_sparse_boards_has_autograds_gradients(channels_first, monkeypatch):
    env, used, sparse = gym.make("MinAtar/Seaquest-v1"), [], Geometry.sparse
    if channels_first:  # and a channel fewer, since a cube has its channels last
        space = gym.spaces.Box(0, 1, (9, 10, 10), bool)
        env = gym.wrappers.TransformObservation(env, lambda board: board.transpose(2, 0, 1)[:9], space)
    model = DQVMax("CnnPolicy", env, policy_kwargs={"architecture": "pooled-board"}, seed=0, device="cpu").learn(120)
    boards, gradient, tape = model.replay_buffer.sample(64).observations, th.randn(64, 6), []
    monkeypatch.setattr(Geometry, "sparse", lambda *args: used.append(1) or sparse(*args))

    values = model.learner.backend.program_of(model.q_net).forward(boards.numpy(), tape)
    wanted = model.q_net(boards)
    assert used
    th.testing.assert_close(th.from_numpy(values), wanted)
    gradients = th.autograd.grad(wanted, list(model.q_net.parameters()), gradient)
    with th.no_grad():
        th.testing.assert_close(Program.unwind(tape, gradient), gradients, rtol=1e-4, atol=1e-5)
