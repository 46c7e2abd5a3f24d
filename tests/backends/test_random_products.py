"""Seeded random convolutions and matmuls, on every engine that takes them, against PyTorch in float64.

The data are small integers, so every engine but Winograd and FFT must give exactly the rounded answer.
"""

import random

import ml_dtypes
import numpy as np
import pytest
import torch

import frontend as fe
from tests.helpers import (
    TRANSFORM_EPSILONS,
    TRANSFORMS,
    Net,
    assert_equal,
    bfloat16,
    channels_last,
    column_major,
    conv_reference,
    data_type,
    exact,
    gapped,
    row_major,
)

TF32 = "tf32"
TYPES = [np.float16] * 4 + [bfloat16] * 2 + [np.float32, np.float32, TF32, np.float64]
TYPES += [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
QUICK_SEEDS, MORE_SEEDS = range(12), range(12, 160)  # the emulator builds each kernel with g++


def start(rng):
    """A net of a random type, and the type of its output."""
    dtype = rng.choice(TYPES)
    net = Net(np.float32 if dtype == TF32 else dtype)
    net.graph.set_allow_tf32(dtype == TF32).set_compute_data_type(
        fe.DataType_t.DOUBLE if dtype is np.float64 else fe.DataType_t.FLOAT
    )
    return net, np.float32 if np.dtype(net.dtype).itemsize == 1 else net.dtype


def with_prologue(rng, net, A, a):
    if rng.random() < 0.8:
        return A, a
    S = net.integers([size if axis == 1 else 1 for axis, size in enumerate(a.shape)])
    return net.op("RELU_FWD", net.op("ADD", A, S)), (a + net.exact(S)[0]).relu()


def check(rng, handle, net, Y, y, dtype, layout):
    """Adds an epilogue, and runs every plan."""
    for _ in range(rng.choice([0, 1, 1, 2])):
        axes = rng.choice([[1], [y.ndim - 1], range(y.ndim), range(y.ndim), [0], []])
        B = net.integers([size if axis in axes else 1 for axis, size in enumerate(y.shape)], layout, dtype)
        Y, y = net.op("ADD", Y, B), y + net.exact(B)[0]
    if rng.random() < 0.3:
        Y, y = net.op("RELU_FWD", Y), y.relu()
    Y.set_data_type(data_type(dtype)).set_stride(layout(y.shape))
    expected = y.numpy().astype(dtype)
    for index, results in net.each_plan(handle, Y):
        label = net.graph.explain()
        if set(TRANSFORMS).intersection(net.graph.get_numeric_notes_for_plan_at_index(index)):
            # A 16-bit result that lies half way between two numbers may then round to either, as may the epilogue's.
            rounding = 2 * ml_dtypes.finfo(dtype).eps if np.dtype(dtype).itemsize == 2 else 0
            noise = TRANSFORM_EPSILONS * np.finfo(np.promote_types(dtype, np.float32)).eps
            tolerance = (noise + float(rounding)) * max(1, float(np.abs(expected).max()))
            np.testing.assert_allclose(exact(results[Y]), exact(expected), rtol=0, atol=tolerance, err_msg=label)
        else:
            assert_equal(results[Y], expected, label)


def geometry(rng, scale):
    """The shapes of x and w, and the settings."""
    rank = rng.choice([1, 2, 2, 2, 3])
    groups = rng.choice([1, 1, 1, 1, 2, 3, 16])
    widths = [1, 1, 2, 4, 8] if groups == 16 else [1, 3, 5, 8, 16, 24, 32, 33, 64, 72, 64 * scale]
    channels, filters = rng.choice(widths), rng.choice(widths)
    if rank == 2 and rng.random() < 0.3:
        window, stride, dilation = [3, 3], [1, 1], [1, 1]
    else:
        window = [rng.choice([1, 1, 2, 3, 3, 4, 5, 7][: 11 - 2 * rank]) for _ in range(rank)]
        stride, dilation = ([rng.choice(options) for _ in range(rank)] for options in ([1, 1, 2, 2, 3], [1, 1, 1, 2]))
    pre, post = ([rng.randint(0, size) for size in window] for _ in range(2))
    least = [max(1, (r - 1) * d + 1 - a - b) for r, d, a, b in zip(window, dilation, pre, post, strict=True)]
    image = [size + rng.randint(0, round((50 * scale**2) ** (1 / rank))) for size in least]
    settings = dict(stride=stride, dilation=dilation, pre_padding=pre, post_padding=post)
    return (rng.randint(1, 3), groups * channels, *image), (groups * filters, channels, *window), settings


def check_convolution(handle, seed, scale):
    rng = random.Random(seed)
    net, dtype = start(rng)
    x_shape, w_shape, settings = geometry(rng, scale)
    layout, is_flipped = rng.choice([channels_last] * 4 + [row_major] * 2 + [gapped]), rng.random() < 0.25

    def forward(x, w):
        return conv_reference(x, w.flip(*range(2, w.ndim)) if is_flipped else w, **settings)

    x, w = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in (x_shape, w_shape))
    y_shape = forward(x, w).shape
    shapes = [(x_shape, w_shape), (y_shape, w_shape), (y_shape, x_shape)][seed % 3]
    A, B = (net.integers(shape, layout) for shape in shapes)
    a, b = net.exact(A, B)
    A, a = with_prologue(rng, net, A, a)
    mode = dict(convolution_mode=fe.ConvolutionMode_t.CONVOLUTION) if is_flipped else {}
    if seed % 3 == 0:
        Y, y = net.conv(A, B, **settings, **mode), forward(a, b)
    elif seed % 3 == 1:
        Y, (y,) = net.dgrad(A, B, **settings, **mode).set_dim(x_shape), torch.autograd.grad(forward(x, b), x, a)
    else:
        Y, (y,) = net.wgrad(A, B, **settings, **mode).set_dim(w_shape), torch.autograd.grad(forward(b, w), w, a)
    check(rng, handle, net, Y, y, dtype, layout)


def check_matmul(handle, seed, scale):
    rng = random.Random(seed)
    net, dtype = start(rng)
    batch = rng.choice([1, 1, 3])
    m, n, k = (rng.choice([1, 7, 16, 40, 64, 65, 72 * scale, 128 * scale, 129 * scale]) for _ in range(3))
    A, B = (
        net.integers((rng.choice([1, batch]), *shape), rng.choice([row_major, row_major, column_major, gapped]))
        for shape in ((m, k), (k, n))
    )
    a, b = net.exact(A, B)
    A, a = with_prologue(rng, net, A, a)
    check(rng, handle, net, net.matmul(A, B), a @ b, dtype, rng.choice([row_major] * 3 + [column_major]))


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_convolution(handle, seed):
    check_convolution(handle, seed, scale=1)


@pytest.mark.parametrize("seed", MORE_SEEDS)
def test_larger_convolution(real_handle, seed):
    check_convolution(real_handle, seed, scale=3)


@pytest.mark.parametrize("seed", QUICK_SEEDS[::2])
def test_matmul(handle, seed):
    check_matmul(handle, seed, scale=1)


@pytest.mark.parametrize("seed", MORE_SEEDS[::4])
def test_larger_matmul(real_handle, seed):
    check_matmul(real_handle, seed, scale=5)
