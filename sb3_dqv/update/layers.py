"""The forward and backward passes of single layers, each by the CPU kernel that is fastest at the sizes of Q and V."""

import math

import torch as th
from torch.nn import functional as F

FEW_IMAGES = 4
LARGE_WEIGHT = 1_000_000

_threshold_backward = th.ops.aten.threshold_backward.grad_input
_convolution_backward = th.ops.aten.convolution_backward.default


def through_relu(gradient: th.Tensor, outputs: th.Tensor) -> th.Tensor:
    """Pass a gradient back through a ReLU, in place."""
    return _threshold_backward(gradient, outputs, 0, grad_input=gradient)


def _blocks(weight: th.Tensor) -> th.Tensor | None:
    """A large weight as one block of rows per thread. MKL barely gains from threads when a batch is this small."""
    if weight.numel() < LARGE_WEIGHT or (n_blocks := math.gcd(th.get_num_threads(), len(weight))) == 1:
        return None
    return weight.view(n_blocks, -1, weight.shape[1])


def dense(inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    if (blocks := _blocks(weight)) is None:
        return F.linear(inputs, weight, bias)
    return th.bmm(inputs.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1).add_(bias)


def dense_gradients(gradient: th.Tensor, inputs: th.Tensor, of_weight: th.Tensor, of_bias: th.Tensor) -> None:
    """Write the gradients of the weight and the bias, given the one at the outputs."""
    if (blocks := _blocks(of_weight)) is None:
        th.mm(gradient.t(), inputs, out=of_weight)
    else:
        th.bmm(gradient.t().unflatten(0, (len(blocks), -1)), inputs.expand(len(blocks), -1, -1), out=blocks)
    th.sum(gradient, dim=0, out=of_bias)


def dense_input_gradient(gradient: th.Tensor, weight: th.Tensor) -> th.Tensor:
    if (blocks := _blocks(weight)) is None:
        return gradient.mm(weight)
    return th.bmm(gradient.unflatten(1, (len(blocks), -1)).transpose(0, 1), blocks).sum(dim=0)


def _patches(images: th.Tensor, weight: th.Tensor, stride: int) -> th.Tensor:
    """What a convolution sees, of shape (batch, rows, columns, inputs), in the order of a channels-last weight."""
    pixels = images.permute(0, 2, 3, 1).contiguous()
    (n, height, width, channels), (tall, wide) = pixels.shape, weight.shape[2:]
    grid, row = (n, (height - tall) // stride + 1, (width - wide) // stride + 1), width * channels
    return pixels.as_strided((*grid, tall, wide * channels), (height * row, stride * row, stride * channels, row, 1)).flatten(
        3
    )


def _filters(weight: th.Tensor) -> th.Tensor:
    return weight.permute(0, 2, 3, 1).view(len(weight), -1)


def convolve(images: th.Tensor, weight: th.Tensor, bias: th.Tensor, stride: int) -> th.Tensor:
    if len(images) > FEW_IMAGES:
        return F.conv2d(images, weight, bias, stride)
    # When acting, oneDNN would spend longer on setting up than on the convolution.
    return F.linear(_patches(images, weight, stride), _filters(weight), bias).permute(0, 3, 1, 2)


def _by_onednn(gradient: th.Tensor, images: th.Tensor, weight: th.Tensor, stride: int, wanted: list[bool]) -> list[th.Tensor]:
    return _convolution_backward(
        gradient, images, weight, [len(weight)], [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1, wanted
    )


def convolution_gradients(
    gradient: th.Tensor, images: th.Tensor, weight: th.Tensor, stride: int, of_weight: th.Tensor, of_bias: th.Tensor
) -> None:
    """Write the gradients of a channels-last weight and the bias, given the one at the outputs."""
    if weight.shape[2] <= 4 and th.get_num_threads() == 1:  # wider kernels have too many patches to copy
        rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
        dense_gradients(rows, _patches(images, weight, stride).flatten(0, 2), _filters(of_weight), of_bias)
    else:
        th._foreach_copy_([of_weight, of_bias], _by_onednn(gradient, images, weight, stride, [False, True, True])[1:])


def convolution_input_gradient(gradient: th.Tensor, images: th.Tensor, weight: th.Tensor, stride: int) -> th.Tensor:
    return _by_onednn(gradient, images, weight, stride, [True, False, False])[0]
