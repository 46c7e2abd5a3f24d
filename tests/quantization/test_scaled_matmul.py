"""A matmul of two dequantized FP8 tensors multiplies the codes, and scales their sums."""

import numpy as np
import pytest

import frontend as fe
from frontend import DataType_t as Type
from frontend.backends.gpu.gemm import wgmma
from frontend.backends.gpu.gemm.tap_reuse import TapReuse
from tests.helpers import Net, assert_equal, bfloat16, column_major, row_major
from tests.quantization.formats import e4m3, e5m2, e8m0

# The blocks of A and of the weights, along their rows and along K. None is a whole axis.
RECIPES = {
    "tensors": ((None, None), (None, None)),
    "rows": ((1, None), (1, None)),
    "blocks": ((1, 128), (128, 128)),
    "rows of blocks": ((1, 256), (1, 128)),
    "mixed": ((64, None), (1, None)),
}


def operand(net, shape, block, codes=e4m3, scales=np.float32, layout=row_major):
    """Small integers times powers of two, so that no order of sums and no rounding changes the product."""
    block = [size or dim for size, dim in zip(block, shape[-2:], strict=True)]
    counts = (*shape[:-2], *(-(-dim // size) for dim, size in zip(shape[-2:], block, strict=True)))
    q, scale = net.integers(shape, dtype=codes), net.input(2.0 ** net.rng.integers(-2, 3, counts), layout, scales)
    spread = net.feeds[scale].astype("d").repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    attributes = fe.Block_scale_dequantize_attributes().set_block_size(block)
    return net.graph.block_scale_dequantize(q, scale, None, attributes), net.feeds[q].astype("d") * spread


def product(net, recipe, rows, n, k, **settings):
    (x, a), (w, b) = operand(net, (*rows, k), RECIPES[recipe][0], **settings), operand(net, (n, k), RECIPES[recipe][1])
    return (x @ w.mT).set_data_type(Type.FLOAT), a @ b.T


def planned(net, y, architecture="sm_90"):
    y.set_output(True)
    return net.graph.build_operation_graph(fe.create_handle(architecture)).compilation.plan()


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe(real_handle, recipe):
    """The last block of each axis is short."""
    net = Net(np.float32)
    y, expected = product(net, recipe, (70,), 136, 272, codes=e5m2, layout=column_major)
    assert_equal(net.run(real_handle, net.graph.relu(y)), np.maximum(expected, 0))


def test_a_wide_tile_is_promoted_in_halves(device_handle, monkeypatch):
    tile = wgmma.WgmmaTile(128, 256, 128, 2, 0, True, TapReuse())
    monkeypatch.setattr(wgmma, "tiles_for", lambda k, *_: [tile] * (k == tile.k))
    net = Net(np.float32)
    y, expected = product(net, "blocks", (3, 24), 136, 240, scales=e8m0)
    net.graph.select_engines([wgmma.NAME])
    assert_equal(net.run(device_handle, y), expected)


def test_batches_with_one_scale_in_the_epilogue(handle):
    net = Net(np.float32)
    (x, a), (w, b) = operand(net, (2, 1, 40, 256), (1, None)), operand(net, (3, 16, 256), (8, 128))
    if handle.device != "cpu":
        net.graph.select_engines([wgmma.NAME])
    assert_equal(net.run(handle, x @ w.mT), a @ b.mT)


def test_dequantizing_first(device_handle):
    net = Net(bfloat16)
    y, expected = product(net, "rows of blocks", (40,), 40, 512)
    net.graph.select_engines(["implicit_gemm_mma"])
    assert_equal(net.run(device_handle, y), expected)
    assert "dequantized first" in net.graph.get_plan_name_at_index(0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_plan_at_full_size(gpu_handle, recipe):
    net = Net(bfloat16)
    net.graph.select_engines([wgmma.NAME])
    y, expected = product(net, recipe, (2500,), 2000, 1168)
    for index, results in net.each_plan(gpu_handle, y):
        assert_equal(results[y], expected, net.graph.get_plan_name_at_index(index))


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_is_one_kernel_on_hopper(recipe):
    net = Net(bfloat16)
    plan = planned(net, net.graph.relu(product(net, recipe, (2, 1024), 1024, 512)[0]))
    assert len(plan.launched) == 1 and "e4m3.e4m3" in plan.kernels[0].source


def test_older_gpus_multiply_in_16_bits():
    net = Net(bfloat16)
    plan = planned(net, product(net, "rows", (1024,), 1024, 512)[0], "sm_80")
    assert "bf16.bf16" in plan.kernels[-1].source
