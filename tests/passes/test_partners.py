"""Matmuls of one input run side by side in one kernel."""

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.gemm import wgmma
from tests.helpers import Net, assert_equal, column_major, row_major


def hopper(net):
    return net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


def side_by_side(net, handle, *outputs, rank=0):
    """The results of the plan of this rank among those that have one kernel."""
    for tensor in outputs:
        tensor.set_output(True)
    graph = net.graph.select_engines([wgmma.NAME]).build_operation_graph(handle).create_plans([fe.HeurMode_t.B])
    names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
    index = [index for index, name in enumerate(names) if "apart" not in name][rank]
    results = graph.build_plan_at_index(index).run(net.feeds, handle)
    assert graph.compilation.plan().launched == ["matmul_wgmma"]
    return [results[tensor] for tensor in outputs]


@pytest.mark.parametrize(("layout", "rank"), [(column_major, 0), (column_major, -1), (row_major, 0)])
def test_three_projections_with_biases(device_handle, layout, rank):
    net = Net(np.float16)
    x, layers = net.integers((2, 70, 96)), [(net.integers((96, 72), layout), net.integers((72,))) for _ in range(3)]
    results = side_by_side(net, device_handle, *(x @ w + bias for w, bias in layers), rank=rank)
    for result, layer in zip(results, layers, strict=True):
        a, w, bias = net.exact(x, *layer)
        assert_equal(result, a @ w + bias)


@pytest.mark.parametrize(("layout", "rank"), [(column_major, 0), (row_major, -1)])
def test_products_of_different_widths_each_have_their_epilogue(device_handle, layout, rank):
    net = Net(np.float16)
    x, weights = net.integers((2, 70, 96)), [net.integers((96, n), layout) for n in (40, 200, 40)]
    bias, residual = net.integers((200,)), net.integers((2, 70, 40))
    k, q, v = (x @ w for w in weights)
    results = side_by_side(net, device_handle, k + residual, q + bias, net.graph.relu(v), rank=rank)
    x, bias, residual, *weights = net.exact(x, bias, residual, *weights)
    k, q, v = (x @ w for w in weights)
    for result, expected in zip(results, (k + residual, q + bias, v.relu()), strict=True):
        assert_equal(result, expected)


def test_a_sibling_does_not_overwrite_what_another_still_reads():
    net = Net(np.float16)
    x, residual = net.integers((2048, 512)), net.integers((2048, 256))
    q, k, v = (x @ net.integers((512, n), column_major) for n in (1024, 256, 256))
    for output in (q, k + residual, v.set_in_place(residual)):
        output.set_output(True)
    assert hopper(net).launched == ["matmul_wgmma", "pointwise"]


def test_a_narrow_product_does_not_part_a_gate():
    net, x, first, second = square_net()
    (x @ net.integers((64, 8))).set_output(True)
    assert products_in_groups(net, (x @ first) * (x @ second)) == [1, 2]


def test_a_gate_that_is_kept_for_the_backward_pass(device_handle):
    net = Net(np.float16)
    x, first, second = net.integers((100, 64)), *(net.integers((64, 200), column_major) for _ in range(2))
    gate, up = x @ first, x @ second
    results = side_by_side(net, device_handle, gate, up, net.graph.relu(gate) * up)
    x, first, second = net.exact(x, first, second)
    for result, expected in zip(results, (x @ first, x @ second, (x @ first).relu() * (x @ second)), strict=True):
        assert_equal(result, expected)


def test_a_gate_that_nothing_else_reads_is_not_stored():
    net = Net(np.float16)
    x, first, second = net.integers((2048, 512)), *(net.integers((512, 2048), column_major) for _ in range(2))
    (net.graph.relu(x @ first) * (x @ second)).set_output(True)
    plan = hopper(net)
    assert (plan.launched, plan.workspace_size) == (["matmul_wgmma"], 0)


def test_other_engines_run_the_products_apart(device_handle):
    net = Net(np.float16)
    x, first, second = net.integers((40, 32)), net.integers((32, 24)), net.integers((32, 24))
    net.graph.select_engines(["direct"])
    gate = x @ first
    kept, gated = net.run(device_handle, gate, gate * (x @ second))
    x, first, second = net.exact(x, first, second)
    assert_equal(kept, x @ first)
    assert_equal(gated, (x @ first) * (x @ second))


def square_net():
    net = Net(np.float16)
    return net, *(net.integers((64, 64)) for _ in range(3))


def products_in_groups(net, output):
    output.set_output(True)
    return [1 + len(pick.group.partners) for pick in hopper(net).picks if pick.group.anchor]


def test_a_product_waits_for_the_matrix_of_its_partner():
    net, x, first, second = square_net()
    (x @ first).set_output(True)
    assert products_in_groups(net, x @ net.graph.relu(second)) == [2]


def test_a_product_that_needs_all_of_another_is_not_its_partner():
    net, x, first, _ = square_net()
    assert products_in_groups(net, x @ (x @ first)) == [1, 1]
    net, x, first, second = square_net()
    assert products_in_groups(net, x @ net.graph.softmax(x @ first) + x @ second) == [2, 1]
    net, x, first, second = square_net()
    assert products_in_groups(net, (x @ first).T + x @ second) == [1, 1]
