"""Formulas that are written out as models write them, with casts and views, fuse as the named operations do."""

import numpy as np
import pytest
import torch

import frontend as fe
from frontend import DataType_t as Type
from tests.helpers import Net, assert_close, assert_equal, bfloat16, column_major, rounded
from tests.passes.test_fusion import declare


def cast(net, x, dtype=Type.BFLOAT16):
    return net.graph.identity(x).set_data_type(dtype)


def wide(x):
    return x.set_data_type(Type.FLOAT)


def linear_and_rmsnorm(net, new, batch, length, width):
    product = (new((batch * length, width)) @ new((width, width))).set_data_type(Type.BFLOAT16)
    stream = cast(net, wide(net.reshape(product, [batch, length, width]) + new((batch, length, width))))
    x = cast(net, stream, Type.FLOAT)
    return [stream, cast(net, wide(x * wide(net.graph.rsqrt(wide(net.reduce(wide(x * x), "AVG", [2])) + 1e-5))))]


def rmsnorm_backward(net, new, batch, length, width):
    """The scale's gradient comes first, as in PyTorch's graphs, and is summed in another shape."""
    dy, x = (cast(net, new((batch, length, width)), Type.FLOAT) for _ in range(2))
    normalized, scaled = wide(x * new((batch, length, 1))), wide(dy * new((width,)))
    dscale = net.reduce(net.reshape(wide(dy * normalized), [batch * length, width]), "ADD", [0])
    return [dscale, scaled - wide(normalized * wide(net.reduce(wide(scaled * normalized), "AVG", [2])))]


def swiglu_backward(net, new, batch, length, width):
    dy = (new((batch * length, width)) @ new((width, width))).set_data_type(Type.BFLOAT16)
    dy, gate, up = net.reshape(dy, [batch, length, width]), new((batch, length, width)), new((batch, length, width))
    active = wide(net.graph.swish(gate))
    return [dy * active, net.op("SWISH_BWD", wide(dy * up), gate), active * up]


def rope_backward(net, new, batch, length, width):
    dy, half = new((batch, length, width)), width // 2
    turned = (dy * new((length, width))).set_data_type(Type.BFLOAT16)
    return [wide(dy * new((length, width))) + net.concatenate([turned[..., half:], -turned[..., :half]], -1)]


KERNELS = {linear_and_rmsnorm: 2, rmsnorm_backward: 2, swiglu_backward: 1, rope_backward: 1}


def planned(net, outputs):
    for tensor in outputs:
        tensor.set_output(True)
    return net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


@pytest.mark.parametrize("batch", [4, fe.Dim("batch", min=4, max=4096)], ids=["fixed", "named"])
@pytest.mark.parametrize("formula", KERNELS, ids=lambda function: function.__name__)
def test_nothing_full_size_is_stored_between_kernels(formula, batch):
    net = Net(bfloat16)
    plan = planned(net, formula(net, lambda shape: declare(net, shape), batch, 1024, 2048))
    assert len(plan.kernels) == KERNELS[formula]
    assert all(value.role.name == "OUTPUT" for pick in plan.picks for value in pick.group.stores)


@pytest.mark.parametrize("formula", KERNELS, ids=lambda function: function.__name__)
def test_kernels_give_what_numpy_does(device_handle, formula):
    def results(handle):
        net = Net(bfloat16)
        if handle is device_handle:
            net.graph.select_engines(["implicit_gemm_wgmma", "implicit_gemm_mma"])
        outputs = formula(net, net.integers, 2, 36, 80)
        results = net.run(handle, *outputs)
        return results if len(outputs) > 1 else [results]

    for actual, expected in zip(results(device_handle), results(fe.create_handle("cpu")), strict=True):
        assert_close(actual, expected)


def test_a_widened_copy_is_not_stored_for_distant_readers():
    net = Net(bfloat16)
    x = declare(net, (4096, 1024))
    widened = cast(net, x, Type.FLOAT)
    first = cast(net, widened * 2) @ declare(net, (1024, 1024))
    plan = planned(net, [cast(net, first) @ declare(net, (1024, 1024)) + widened])
    assert {value.dtype for pick in plan.picks for value in pick.group.stores} == {Type.BFLOAT16}


@pytest.mark.parametrize("is_given", [False, True])
def test_odd_rows_are_padded_once_for_all_their_matmuls(is_given):
    net = Net(bfloat16)
    gradient = declare(net, (4096, 50257))
    gradient = gradient if is_given else net.graph.exp(gradient)
    products = gradient @ declare(net, (50257, 768)), net.transpose(gradient, [1, 0]) @ declare(net, (4096, 768))
    names = [kernel.name for kernel in planned(net, products).kernels]
    assert names.count("pointwise") == 1 and "repack" not in names


def test_padded_rows_give_the_same_products(device_handle):
    net = Net(np.float16)
    x, right, left = net.integers((5, 1027)), net.integers((1027, 8)), net.integers((8, 5))
    results = net.run(device_handle, x @ right, left @ x)
    x, right, left = net.exact(x, right, left)
    assert_equal(results[0], x @ right)
    assert_equal(results[1], left @ x)


def test_random_numbers_keep_their_places_across_a_transpose(device_handle):
    def result(handle):
        net = Net()
        seed, offset = (net.input([n], dtype=np.int64) for n in (7, 0))
        numbers = net.graph.rng(seed, offset, fe.Rng_attributes(distribution=fe.RngDistribution_t.UNIFORM, dim=(6, 8)))
        return net.run(handle, net.transpose(numbers * 2, [1, 0]) + net.integers((8, 6)))

    assert_equal(result(device_handle), result(fe.create_handle("cpu")))


def test_a_matrix_vector_product_is_one_kernel_with_its_epilogue(device_handle):
    net = Net(bfloat16)
    x, w, residual = net.integers((1, 520)), net.integers((520, 37), column_major), net.integers((1, 1, 37))
    net.graph.select_engines(["matvec"])
    result = net.run(device_handle, net.reshape(x @ w, [1, 1, 37]) + residual)
    a, b, c = net.exact(x, w, residual)
    assert_equal(result, rounded(torch.matmul(a, b) + c, bfloat16))
    assert ": 1 kernel(s)" in net.graph.explain()
