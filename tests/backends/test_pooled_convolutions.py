"""Pooling in a convolution's epilogue. Small integers keep the answers exact."""

import numpy as np
import pytest

import frontend as fe
from tests.helpers import (
    AVG_EXCLUDE,
    AVG_INCLUDE,
    MAX,
    Net,
    assert_equal,
    bfloat16,
    channels_last,
    conv_reference,
    exact,
    pool_reference,
    rounded,
    row_major,
)

FUSED = "(?!.*apart)"
PADDED = dict(pre_padding=[1, 1], post_padding=[1, 1])
# The input, the filter, the convolution's settings, and the pooling's.
ADJOINING = {
    "2x2": ((3, 32, 13, 19), (72, 32, 3, 3), dict(padding=[1, 1]), dict(mode=MAX, window=[2, 2])),
    "padded": ((2, 16, 14, 15), (24, 16, 2, 3), {}, dict(mode=MAX, window=[2, 4], ceil_mode=True, **PADDED)),
    "groups": ((2, 32, 10, 18), (32, 16, 1, 3), {}, dict(mode=AVG_INCLUDE, window=[2, 2], **PADDED)),
    "sequence": ((3, 16, 75), (40, 16, 3), dict(dilation=[2]), dict(mode=AVG_EXCLUDE, window=[4])),
    "volume": ((2, 16, 5, 9, 20), (16, 16, 1, 2, 2), dict(stride=[1, 2, 1]), dict(mode=MAX, window=[2, 2, 2])),
}
PATCHES = {
    "stem": (
        (2, 3, 37, 69),
        (64, 3, 7, 7),
        dict(stride=[2, 2], padding=[3, 3]),
        dict(mode=MAX, window=[3, 3], stride=[2, 2], **PADDED),
    ),
    "gaps": ((1, 4, 23, 41), (88, 4, 3, 2), {}, dict(mode=AVG_EXCLUDE, window=[2, 3], stride=[3, 4])),
    "ceil mode": ((3, 1, 20, 22), (24, 1, 3, 3), {}, dict(mode=MAX, window=[3, 2], stride=[2, 1], ceil_mode=True)),
}


def pooled(net, x_shape, w_shape, settings, pool, layout=channels_last):
    """The bias is negative, so that padding which counted as zero would show."""
    X, W = net.integers(x_shape, layout), net.integers(w_shape, channels_last)
    Bias = net.input(net.rng.integers(-40, 0, (1, w_shape[0], *[1] * (len(x_shape) - 2))))
    y = conv_reference(*net.exact(X, W), **settings) + net.exact(Bias)[0]
    return net.pool(net.conv(X, W, **settings) + Bias, **pool)[0], pool_reference(rounded(y, net.dtype), **pool)[0]


@pytest.mark.usefixtures("all_tiles")
@pytest.mark.parametrize("kernel", [r"_mma \d+x", r"wgmma \d+x(?!.*sliding)", "wgmma.*sliding"])
@pytest.mark.parametrize("name", ADJOINING)
def test_windows_that_adjoin(check, name, kernel):
    net = Net(np.float16)
    check(net, kernel + FUSED, *pooled(net, *ADJOINING[name]))


@pytest.mark.usefixtures("all_tiles")
@pytest.mark.parametrize("tile", [r"256x\S+ ping-pong", "cooperative by 2.*sliding", "by 3", "in a cluster"])
def test_each_kind_of_tile_has_layers(check, tile):
    net, shapes = Net(bfloat16), ((2, 64, 12, 26), (48, 64, 3, 3))
    check(net, f"wgmma{FUSED}.*{tile}", *pooled(net, *shapes, dict(padding=[1, 1]), dict(mode=MAX, window=[2, 2])), 24)


@pytest.mark.parametrize("engine, warps", [("wgmma", 4), ("wgmma", 8), ("_mma", 4)])
@pytest.mark.parametrize("name", PATCHES)
def test_patches_take_any_small_window(check, name, engine, warps):
    net = Net(bfloat16)
    check(net, f"{engine} patches.* {warps} warps{FUSED}", *pooled(net, *PATCHES[name], layout=row_major))


@pytest.mark.usefixtures("all_tiles")
@pytest.mark.parametrize("kernel", [r"_mma \d+x", r"wgmma \d+x", "patches"])
def test_work_before_and_after_the_pooling(check, kernel):
    """The input is repacked, and the one pooled row leaves only the layers to move an operand."""
    net, pool = Net(np.float16), dict(mode=MAX, window=[2, 2])
    X, W = net.integers((5, 8, 2, 34), row_major), net.integers((16, 8, 1, 3))
    Residual, Rows = net.integers((5, 16, 2, 32), channels_last), net.integers((1, 16, 2, 1))
    Pixels, Scale = net.integers((5, 1, 2, 32)), net.integers((5, 16, 1, 16))
    x, w, residual, rows, pixels, scale = net.exact(X, W, Residual, Rows, Pixels, Scale)
    Y = net.graph.relu(net.pool((net.conv(X, W) + Residual + Rows) * Pixels, **pool)[0]) * Scale
    y = pool_reference((conv_reference(x, w) + residual + rows) * pixels, **pool)[0].relu() * scale
    check(net, kernel + FUSED, Y.set_stride(row_major(y.shape)), y)


@pytest.mark.usefixtures("all_tiles")
@pytest.mark.parametrize("kernel", [r"wgmma \d+x", "patches"])
def test_nan_and_infinity_stay_in_their_windows(check, kernel):
    net, pool = Net(np.float16), dict(mode=MAX, window=[2, 2], **PADDED)
    X, W = net.integers((2, 8, 10, 12), channels_last), net.integers((8, 8, 1, 1))
    for at, value in {(0, 0, 0): np.nan, (5, 4, 11): np.inf, (2, 9, 6): -np.inf}.items():
        net.feeds[X][0][at] = value
    check(
        net,
        kernel + FUSED,
        net.pool(net.conv(X, W), **pool)[0],
        pool_reference(conv_reference(*net.exact(X, W)), **pool)[0],
    )


@pytest.mark.parametrize(("channels", "padding", "kernel"), [(3, 0, "patches"), (16, 0, "wgmma"), (16, 1, "sliding")])
def test_named_batch_and_image(device_handle, select_candidates, channels, padding, kernel):
    select_candidates(kernel + FUSED)
    graph, n, side = fe.Graph().set_io_data_type(fe.DataType_t.HALF), fe.Dim("n"), fe.Dim("side", min=8)
    dims, rng = (n, channels, side, side), np.random.default_rng(0)
    X = graph.tensor(fe.Tensor_attributes(dim=dims, stride=channels_last(dims)))
    W = graph.tensor(fe.Tensor_attributes(dim=(16, channels, 3, 3)))
    pooling = fe.Resample_attributes().set_resampling_mode(fe.ResampleMode_t.MAXPOOL).set_window([2, 2])
    convolved = graph.conv_fprop(X, W, fe.Conv_attributes().set_padding([padding] * 2))
    Y = graph.resample(convolved, pooling)[0].set_output(True)
    for images, size in (3, 21), (2, 22), (4, 19):
        x, w = (
            rng.integers(-2, 3, shape).astype(np.float16) for shape in ((images, channels, size, size), W.get_dim())
        )
        y = pool_reference(conv_reference(exact(x), exact(w), padding=[padding] * 2), MAX, [2, 2])[0]
        assert_equal(graph.run({X: x, W: w}, device_handle)[Y], y)


def kernels_of(x_shape, w_shape, settings, pool, architecture, dtype=np.float16, keeps=lambda *tensors: ()):
    net = Net(dtype)
    X, W = (net.graph.tensor(fe.Tensor_attributes(dim=s, stride=channels_last(s))) for s in (x_shape, w_shape))
    Y = net.graph.relu(net.conv(X, W, **settings))
    Pooled, Index = net.pool(Y, **pool)
    for tensor in (Pooled, *keeps(Y, Index)):
        tensor.set_output(True)
    return net.graph.build_operation_graph(fe.create_handle(architecture)).compilation.plan().kernels


VGG = (16, 64, 224, 224), (64, 64, 3, 3), dict(padding=[1, 1]), dict(mode=MAX, window=[2, 2])
STEM = (64, 3, 224, 224), *PATCHES["stem"][1:]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("layer", [VGG, STEM])
def test_the_heuristics_fuse_and_store_only_the_pooled_result(layer, architecture):
    (kernel,) = kernels_of(*layer, architecture)
    assert [value.dims[2] for value in kernel.writes] == [112 if layer is VGG else 56]


@pytest.mark.parametrize(
    "changes, options",
    [
        (dict(window=[3, 3], stride=[2, 2]), {}),
        (dict(dilation=[2, 2]), {}),
        (dict(mode=AVG_EXCLUDE, **PADDED), {}),
        ({}, dict(dtype=np.float32)),
        ({}, dict(keeps=lambda Y, Index: [Y])),
        (dict(generate_index=True), dict(keeps=lambda Y, Index: [Index])),
    ],
)
def test_other_poolings_have_a_kernel_of_their_own(changes, options):
    assert kernels_of(*VGG[:3], VGG[3] | changes, "sm_90", **options)[-1].name.endswith(("maxpool", "avgpool"))
