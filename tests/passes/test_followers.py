"""RoPE and the write into a cache run in the kernel of the product before them."""

from itertools import pairwise

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.driver.nvrtc import compile_source
from tests.helpers import Net, assert_equal, bfloat16, column_major, row_major

K, SIZE, CAPACITY = 512, 16, 6


def by_concatenation(net, x, tokens):
    cos, sin = (net.integers((tokens, SIZE)) for _ in range(2))
    return x * cos + net.concatenate([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1) * sin


def by_rope(net, x, tokens, **settings):
    cos, sin = (net.integers((tokens, SIZE // 2)) for _ in range(2))
    return net.graph.rope(x, cos, sin, fe.Rope_attributes(**settings))


def interleaved(net, x, tokens):
    return by_rope(net, x, tokens, interleaved=True)


def cached(net, new, positions, in_place=True):
    cache = net.integers((*new.get_dim()[:2], CAPACITY, SIZE))
    result = net.graph.scatter(cache, positions, new, fe.Scatter_attributes(axis=2))
    return result.set_in_place(cache) if in_place else result


def projections(net, turned, batch, positions, is_one_matrix=False):
    """Every virtual tensor is BFLOAT16, which rounds many of these sums."""
    net.graph.set_intermediate_data_type(fe.DataType_t.BFLOAT16)
    tokens, positions = len(positions), net.input(positions, dtype=np.int64)
    x = net.input(net.rng.integers(-30, 31, (batch, tokens, K)))

    def linear(heads):
        return x @ net.transpose(net.integers((heads * SIZE, K)), [1, 0]) + net.integers((heads * SIZE,))

    if is_one_matrix:
        whole = linear(7)
        parts = [whole[..., start * SIZE : end * SIZE] for start, end in pairwise((0, 3, 5, 7))]
    else:
        parts = map(linear, (3, 2, 2))
    q, k, v = (net.transpose(net.reshape(y, [batch, tokens, -1, SIZE]), [0, 2, 1, 3]) for y in parts)
    return [turned(net, q, tokens), cached(net, turned(net, k, tokens), positions), cached(net, v, positions)]


def prompt(net, turned, batch, tokens, layout=column_major):
    """Too many rows for a thin product. Few tokens go into caches; of more, V is only copied with its heads first."""
    net.graph.set_intermediate_data_type(fe.DataType_t.BFLOAT16)
    x = net.input(net.rng.integers(-30, 31, (batch, tokens, 72)))
    sums = (x @ net.integers((72, heads * SIZE), layout) + net.integers((heads * SIZE,)) for heads in (2, 9, 2))
    k, q, v = (net.transpose(net.reshape(y, [batch, tokens, -1, SIZE]), [0, 2, 1, 3]) for y in sums)
    q, k = turned(net, q, tokens), turned(net, k, tokens)
    if tokens > CAPACITY:
        return [q, k, (v + 1).set_stride([2 * tokens * SIZE, tokens * SIZE, SIZE, 1])]
    positions = net.input([-1, 2, CAPACITY - 1, CAPACITY][:tokens], dtype=np.int64)
    return [q, cached(net, k, positions), cached(net, v, positions)]


def turned_keys(net):
    x = net.integers((2, 3, 2, SIZE))
    return [cached(net, by_concatenation(net, x, 2), net.input([4, 1], dtype=np.int32), in_place=False)]


def launched_for(handle, model, *arguments, engine="matvec"):
    """Holds the results to the CPU's, exactly."""
    ours, reference = Net(bfloat16), Net(bfloat16)
    ours.graph.select_engines([engine])
    results = ours.run(handle, *model(ours, *arguments))
    for result, expected in zip(
        results, reference.run(fe.create_handle("cpu"), *model(reference, *arguments)), strict=True
    ):
        assert_equal(result, expected)
    return [name for name in ours.graph.compilation.plan().launched if name != "copy_if_apart"]


@pytest.mark.parametrize(
    ("turned", "batch", "positions", "is_one_matrix"),
    [
        (by_concatenation, 1, [3], False),
        (interleaved, 1, [CAPACITY], False),
        (by_rope, 3, [-1, 2, CAPACITY - 1], True),
    ],
)
def test_a_projection_turns_and_stores_its_heads(device_handle, turned, batch, positions, is_one_matrix):
    """A position out of range writes nothing, and the last of those that repeat wins."""
    launched = launched_for(device_handle, projections, turned, batch, positions, is_one_matrix)
    assert set(launched) == {"matvec" if batch == 1 else "matmul_few_rows"}


@pytest.mark.parametrize(
    ("turned", "batch", "tokens", "layout"), [(by_concatenation, 3, 50, column_major), (by_rope, 19, 4, row_major)]
)
def test_grouped_heads_of_many_rows_are_one_kernel(device_handle, turned, batch, tokens, layout):
    launched = launched_for(device_handle, prompt, turned, batch, tokens, layout, engine="implicit_gemm_wgmma")
    assert launched == ["matmul_wgmma"]


def test_adjacent_pairs_of_many_rows_turn_apart(device_handle):
    launched = launched_for(device_handle, prompt, interleaved, 1, 40, engine="implicit_gemm_wgmma")
    assert launched.count("matmul_wgmma") == 1 and "pointwise" in launched


def test_other_engines_run_the_followers_apart(device_handle):
    assert "scatter" in launched_for(device_handle, projections, by_rope, 1, [0], engine="direct")
    assert "scatter" in launched_for(device_handle, prompt, by_rope, 19, 2, engine="direct")


def test_pointwise_work_stores_into_a_cache(device_handle):
    assert launched_for(device_handle, turned_keys) == ["pointwise"]


def planned(net, outputs):
    for tensor in outputs:
        tensor.set_output(True)
    return net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


def test_updates_that_something_else_reads_reach_memory():
    net = Net(bfloat16)
    y = net.reshape(net.integers((1, K)) @ net.integers((K, SIZE), column_major), [1, 1, 1, SIZE])
    assert "scatter" in planned(net, [y, cached(net, y, net.input([0], dtype=np.int32))]).launched


@pytest.mark.nvrtc
@pytest.mark.parametrize("batch", [1, 32])
def test_the_three_projections_share_a_launch_that_stays_in_registers(batch):
    net = Net(bfloat16)
    plan = planned(net, projections(net, by_concatenation, batch, [0]))
    copies, kernel = plan.kernels
    assert copies.name == "copy_if_apart" and kernel.grid[1] == 3
    assert " 0 bytes stack frame" in compile_source(kernel.source, plan.target)[1]
