"""Matrix-vector products take in the norm before them, and a second matrix. A few rows need no split-K."""

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.driver.nvrtc import compile_source
from tests.helpers import Net, assert_equal, bfloat16, column_major, gapped


def rms_norm(net, x):
    scale = net.op("RSQRT", net.reduce(x * x, "AVG", [-1]) + 1e-5)
    return x * scale * net.random(x.get_dim())


def gated(net, x, n):
    gate, up = (net.random((x.get_dim()[-1], n), column_major, 0.05) for _ in range(2))
    return net.op("SWISH_FWD", x @ gate) * (x @ up)


def planned(net, *outputs):
    for tensor in outputs:
        tensor.set_output(True)
    return net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


def projections(net, length=2048, widths=(64, 16, 16)):
    x = rms_norm(net, net.random((1, length)))
    return [x @ net.random((length, n), column_major, 0.05) for n in widths]


def batched_projections(net):
    x = net.random((8, 2048))
    return [x @ net.random((2048, n), column_major) for n in (64, 16, 16)]


def mlp(net, length=2048, width=64):
    return [gated(net, rms_norm(net, net.random((1, length))), width)]


def softmax_first(net, length, width):
    x = net.random((1, length), gapped)
    weights = net.op("EXP", x - net.reduce(x, "MAX", [1]))
    return [
        weights / (net.reduce(weights, "ADD", [1]) * net.random((1, 1))) @ net.random((length, width), column_major)
    ]


def layer_norm_of_a_column(net, length, width):
    x = net.random((1, length)) + 3
    attributes = fe.Layernorm_attributes().set_forward_phase(fe.NormFwdPhase_t.INFERENCE).set_epsilon(1e-5)
    y, *_ = net.graph.layernorm(x, net.random((1, length)), net.random((1, length)), attributes)
    return [net.random((width, length), scale=0.05) @ net.transpose(y, [1, 0]) + net.random((width, 1))]


@pytest.mark.parametrize(
    ("model", "sizes", "engine", "launches"),
    [
        (projections, (1160, (48, 16)), "matvec", 1),
        (mlp, (132, 13), "matvec", 1),
        (mlp, (132, 13), "direct", 3),
        (softmax_first, (200, 9), "matvec", 1),
        (layer_norm_of_a_column, (300, 9), "matvec", 1),
    ],
)
def test_the_results_are_those_of_numpy(device_handle, model, sizes, engine, launches):
    ours, reference = Net(), Net()
    ours.graph.select_engines([engine])
    results = ours.run(device_handle, *model(ours, *sizes))
    expected = reference.run(fe.create_handle("cpu"), *model(reference, *sizes))
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, values, rtol=1e-4, atol=1e-5)
    assert len(ours.graph.compilation.plan().kernels) == launches


def test_a_vector_that_is_never_stored_is_still_rounded(device_handle):
    net = Net(bfloat16)
    x, w = net.input(np.full((1, 256), 1.0)), net.input(np.ones((256, 3)), column_major)
    rounded = (x + 2**-10).set_data_type(fe.DataType_t.BFLOAT16)
    net.graph.select_engines(["matvec"])
    assert_equal(net.run(device_handle, (rounded @ w).set_data_type(fe.DataType_t.FLOAT)), np.full((1, 3), 256.0))
    assert len(net.graph.compilation.plan().kernels) == 1


def test_a_norm_that_something_else_reads_stays_a_kernel():
    net = Net(bfloat16)
    x = rms_norm(net, net.random((1, 512)))
    plan = planned(net, x @ net.random((512, 512), column_major) + x)
    assert [kernel.name for kernel in plan.kernels] == ["reduce_avg", "matvec"]


@pytest.mark.parametrize(("rows", "k"), [((2,), 512), ((13, 1), 1160)])
def test_a_few_rows_need_no_second_kernel(device_handle, rows, k):
    net = Net(bfloat16)
    x, w, bias = net.integers((*rows, k)), net.integers((k, 21), column_major), net.integers((21,))
    net.graph.select_engines(["matvec"])
    result = net.run(device_handle, (x @ w + bias).set_data_type(fe.DataType_t.FLOAT))
    x, w, bias = net.exact(x, w, bias)
    assert_equal(result, x @ w + bias)
    assert net.graph.compilation.plan().launched == ["matmul_few_rows"]


@pytest.mark.nvrtc
@pytest.mark.parametrize("model", [projections, mlp, batched_projections])
def test_half_a_layer_is_one_launch_that_stays_in_registers(model):
    net = Net(bfloat16)
    net.graph.deselect_engines(["implicit_gemm_wgmma"])  # which ties on matrices this small
    plan = planned(net, *model(net))
    (kernel,) = plan.kernels
    assert " 0 bytes stack frame" in compile_source(kernel.source, plan.target)[1]
