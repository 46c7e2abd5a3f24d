"""Independent launches of one kernel share a launch."""

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.driver.nvrtc import compile_source
from frontend.inspection.explanation import ExplainedGraph
from tests.helpers import Net, assert_equal, column_major


def grids(net):
    return [kernel.grid for kernel in net.graph.compilation.plan().kernels]


def test_tensors_of_several_sizes_share_a_launch(device_handle):
    net = Net()
    inputs = [net.integers((size,)) for size in (2048, 256, 1024)]
    results = net.run(device_handle, *(x * 3 for x in inputs))
    for result, x in zip(results, net.exact(*inputs), strict=True):
        assert_equal(result, x * 3)
    assert grids(net) == [(4, 3)]


def test_a_kernel_does_not_join_the_launch_that_makes_its_input(device_handle):
    net = Net()
    x, first, second, third = net.integers((1, 64)), *(net.integers((64, 64), column_major) for _ in range(3))
    net.graph.select_engines(["matvec"])
    chained, beside = net.run(device_handle, x @ first @ second, x @ third)
    x, first, second, third = net.exact(x, first, second, third)
    assert_equal(chained, x @ first @ second)
    assert_equal(beside, x @ third)
    assert [len(grid) for grid in grids(net)] == [2, 1]


def test_an_update_in_place_waits_for_the_readers_of_the_old_values():
    net = Net()
    a, b = net.integers((256,)), net.integers((16, 32))
    (a * 3).set_output(True)
    (b @ net.integers((32, 8))).set_output(True)
    (b * 3).set_in_place(b)
    net.graph.build_operation_graph(fe.create_handle("sm_90"))
    assert [len(grid) for grid in grids(net)] == [1, 1, 1]


@pytest.mark.nvrtc
def test_the_array_of_parameters_is_not_copied_to_the_stack():
    net = Net(np.float16)
    x = net.integers((1, 2048))
    for _ in range(2):
        (x @ net.integers((2048, 512), column_major)).set_output(True)
    plan = net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()
    (kernel,) = plan.kernels
    assert kernel.is_shared and " 0 bytes stack frame" in compile_source(kernel.source, plan.target)[1]


def test_a_shared_launch_is_counted_once():
    net = Net()
    for size in (2048, 256, 1024):
        (net.integers((size,)) * 3).set_output(True)
    compilation = net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation
    assert [step.launches for step in ExplainedGraph.of(compilation.backend, compilation.plan()).steps] == [1, 0, 0]
    assert ": 1 kernel(s)" in net.graph.explain() and net.graph.explain().count("in an earlier launch") == 2
