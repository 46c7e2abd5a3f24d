"""Pointwise modes. Many share a graph, because each distinct kernel costs a compile."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe
from tests.helpers import (
    FLOATS,
    Net,
    assert_close,
    assert_equal,
    bfloat16,
    channels_last,
    data_type,
    gapped,
    rounded,
    row_major,
)

ACTIVATIONS = {
    "RELU": F.relu,
    "TANH": torch.tanh,
    "SIGMOID": torch.sigmoid,
    "ELU": F.elu,
    "GELU": F.gelu,
    "SOFTPLUS": F.softplus,
    "SWISH": F.silu,
    "GELU_APPROX_TANH": lambda x: F.gelu(x, approximate="tanh"),
}
UNARY = {
    "IDENTITY": torch.clone,
    **{
        mode: getattr(torch, mode.lower())
        for mode in "ABS ASINH ATAN CEIL COS COSH ERF EXP EXP2 FLOOR NEG ROUND SIGN SIN SINH TAN TRUNC".split()
    },
}
POSITIVE = {mode: getattr(torch, mode.lower()) for mode in "LOG LOG2 LOG10 RECIPROCAL RSQRT SQRT".split()}
WITHIN_ONE = {mode: getattr(torch, mode.lower()) for mode in "ACOS ASIN ATANH".split()}
BINARY = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "DIV": torch.div,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "MOD": torch.fmod,
    "FLOOR_DIV": torch.floor_divide,
    "REMAINDER": torch.remainder,
    "ADD_SQUARE": lambda a, b: a + b * b,
}
COMPARISONS = {
    "CMP_EQ": torch.eq,
    "CMP_NEQ": torch.ne,
    "CMP_GT": torch.gt,
    "CMP_GE": torch.ge,
    "CMP_LT": torch.lt,
    "CMP_LE": torch.le,
}
BITWISE = {
    "BITWISE_AND": operator.and_,
    "BITWISE_OR": operator.or_,
    "BITWISE_XOR": operator.xor,
    "SHIFT_LEFT": operator.lshift,
    "SHIFT_RIGHT": operator.rshift,
}
PARAMETERS = [
    ("RELU", {"relu_lower_clip_slope": 0.125}, lambda x: F.leaky_relu(x, 0.125)),
    ("RELU", {"relu_upper_clip": 0.75}, lambda x: x.clamp(0, 0.75)),
    ("RELU", {"relu_lower_clip": -0.5, "relu_upper_clip": 1.0}, lambda x: x.clamp(-0.5, 1)),
    ("ELU", {"elu_alpha": 0.5}, lambda x: F.elu(x, 0.5)),
    ("SWISH", {"swish_beta": 1.5}, lambda x: x * torch.sigmoid(1.5 * x)),
    ("SOFTPLUS", {"softplus_beta": 2.0}, lambda x: F.softplus(x, 2.0)),
]


def gradient(function, dy, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, dy)[0]


def check(net, handle, cases, compare=assert_close):
    """`cases` maps a label to a tensor and its expected value."""
    results = net.run(handle, *(tensor for tensor, _ in cases.values()))
    for (label, (_, expected)), actual in zip(cases.items(), results, strict=True):
        compare(actual, expected, label=label)
    return results


def test_every_mode_is_tested_here():
    tested = {*UNARY, *POSITIVE, *WITHIN_ONE, *BINARY, *COMPARISONS, *BITWISE, "BITWISE_NOT", "ACOSH"}
    tested |= {f"{name}_{direction}" for name in ACTIVATIONS for direction in ("FWD", "BWD")}
    tested |= {"POW", "ATAN2", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "BINARY_SELECT", "GEN_INDEX"}
    assert tested == set(fe.PointwiseMode_t.__members__) - {"NOT_SET"}


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic(handle, dtype):
    net = Net(dtype)
    A, B, P = net.random((3, 16)), net.random((3, 16)), net.input(net.rng.uniform(0.1, 4, (3, 16)))
    U, L = net.input(net.rng.uniform(-0.95, 0.95, (3, 16))), net.input(net.rng.uniform(1, 9, (3, 16)))
    a, b, p, u, large = net.exact(A, B, P, U, L)
    cases = {mode: (net.op(mode, A), f(a)) for mode, f in UNARY.items()}
    cases |= {mode: (net.op(mode, U), f(u)) for mode, f in WITHIN_ONE.items()}
    cases["ACOSH"] = net.op("ACOSH", L), large.acosh()
    cases |= {mode: (net.op(mode, P), f(p)) for mode, f in POSITIVE.items()}
    cases |= {mode: (net.op(mode, A, B), f(a, b)) for mode, f in BINARY.items()}
    cases["POW"] = net.op("POW", P, B), p**b
    cases["ATAN2"] = net.op("ATAN2", A, B), a.atan2(b)
    assert all(result.dtype == dtype for result in check(net, handle, cases))


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_and_their_gradients(handle, dtype):
    net = Net(dtype)
    X, DY = net.random((3, 16), scale=2), net.random((3, 16))
    x, dy = net.exact(X, DY)
    cases = {}
    for name, settings, f in [(name, {}, f) for name, f in ACTIVATIONS.items()] + PARAMETERS:
        cases[f"{name}_FWD {settings}"] = net.op(f"{name}_FWD", X, **settings), f(x)
        cases[f"{name}_BWD {settings}"] = net.op(f"{name}_BWD", DY, X, **settings), gradient(f, dy, x)
    check(net, handle, cases)


def test_activations_do_not_overflow(handle):
    net = Net()
    X, DY = net.input([-1e4, -200, -90, 90, 200, 1e4]), net.input(np.ones(6))
    x, dy = net.exact(X, DY)
    cases = {f"{name}_FWD": (net.op(f"{name}_FWD", X), f(x)) for name, f in ACTIVATIONS.items()}
    cases |= {f"{name}_BWD": (net.op(f"{name}_BWD", DY, X), gradient(f, dy, x)) for name, f in ACTIVATIONS.items()}
    # PyTorch's s * (1 - s) cancels to 0 for large x, even in float64.
    cases["SIGMOID_BWD"] = cases["SIGMOID_BWD"][0], x.sigmoid() * (-x).sigmoid()
    check(net, handle, cases)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_comparisons_logic_and_select(handle, dtype):
    net = Net(dtype)
    A, B = (net.input(net.rng.integers(-2, 3, (4, 9))) for _ in range(2))
    M = net.input(net.rng.integers(0, 2, (4, 9)), dtype=np.bool_)
    a, b, m = net.exact(A, B, M)
    m, less = m.bool(), net.op("CMP_LT", A, B)
    cases = {mode: (net.op(mode, A, B), f(a, b)) for mode, f in COMPARISONS.items()}
    cases["and"] = net.op("LOGICAL_AND", less, M), (a < b) & m
    cases["or"] = net.op("LOGICAL_OR", less, M), (a < b) | m
    cases["not"] = net.op("LOGICAL_NOT", M), ~m
    cases["select"] = net.op("BINARY_SELECT", A, B, M), torch.where(m, a, b)
    results = check(net, handle, cases, assert_equal)
    assert all(result.dtype == np.bool_ for result in results[: len(COMPARISONS)])


def test_gen_index(handle):
    net = Net()
    X = net.random((2, 3, 4), channels_last)
    cases = {f"axis {axis}": (net.op("GEN_INDEX", X, axis=axis), np.indices((2, 3, 4))[axis]) for axis in range(3)}
    check(net, handle, cases, assert_equal)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        ((2, 8, 3, 5), (1, 8, 1, 1), channels_last),
        ((2, 3, 4, 8), (1, 3, 1, 1), row_major),
        ((2, 1, 5), (1, 3, 1), row_major),
        ((1, 1), (3, 7), row_major),
        ((2, 3, 5), (2, 3, 5), gapped),
        ((2, 1, 2, 3, 1, 2), (1, 2, 2, 1, 3, 2), row_major),
    ],
)
def test_broadcasting(handle, a_shape, b_shape, layout):
    net = Net(np.float16)
    A, B = net.random(a_shape, layout), net.random(b_shape)
    a, b = net.exact(A, B)
    assert_close(net.run(handle, net.op("SUB", A, B)), a - b)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integers(handle, dtype):
    net = Net(dtype)
    A, B = net.input([-7, 7, -7, 7, 0, 9]), net.input([2, -2, -3, 3, 5, 1])
    a, b = net.exact(A, B)
    functions = BINARY | {"DIV": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
    cases = {mode: (net.op(mode, A, B), f(a, b)) for mode, f in functions.items()}
    cases |= {mode: (net.op(mode, A), UNARY[mode](a)) for mode in ("ABS", "NEG")}
    assert all(result.dtype == dtype for result in check(net, handle, cases, assert_equal))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_operators_match_numpy(handle, dtype):
    net, limits = Net(dtype), np.iinfo(dtype)
    numbers = np.array([0, 1, -1, 3, -7, 31, 32, 63, 64, limits.max, limits.max - 2, limits.min], dtype)
    A, B = net.input(a := numbers[:, None]), net.input(b := numbers[None])
    functions = BITWISE | {"//": operator.floordiv, "%": operator.mod, "reflected": lambda a, b: (5 ^ ~a) + 100 // b}
    with np.errstate(all="ignore"):
        cases = {name: (f(A, B), f(a, b)) for name, f in functions.items()}
    cases |= {"sign": (net.graph.sign(A), np.sign(a)), "whole": (net.graph.round(net.graph.trunc(A)), a)}
    assert all(result.dtype == dtype for result in check(net, handle, cases, assert_equal))


def test_bitwise_results_keep_their_operands_type(handle):
    net = Net(np.float16)
    net.graph.set_compute_data_type(fe.DataType_t.FLOAT).set_intermediate_data_type(fe.DataType_t.FLOAT)
    arrays = [np.array([0, 1, 100, 200, 2**30 + 1]).astype(dtype) for dtype in (np.bool_, np.uint8, np.int8, np.int32)]
    tensors = [(net.input(x, dtype=x.dtype), net.input(x[::-1], dtype=x.dtype)) for x in arrays]
    for x, result in zip(arrays, net.run(handle, *(~(A & B) ^ (A | ~B) for A, B in tensors)), strict=True):
        assert result.dtype == x.dtype
        assert_equal(result, ~(x & x[::-1]) ^ (x | ~x[::-1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_and_floor_division_match_numpy_to_the_sign_of_zero(handle, dtype):
    net = Net(dtype)
    numbers = np.array([0.0, -0.0, 0.1, -0.5, 1, 1.5, 2.5, -3.5, -6, 1e-30, 1e7 + 1, np.inf, -np.inf, np.nan], dtype)
    A, B = net.input(a := numbers[:, None]), net.input(b := numbers[None])
    with np.errstate(all="ignore"):
        cases = {"//": (A // B, a // b), "%": (A % B, a % b)}
    cases |= {name: (getattr(net.graph, name)(A), getattr(np, name)(a)) for name in ("round", "trunc", "sign")}
    for result, (_, expected) in zip(check(net, handle, cases, assert_equal), cases.values(), strict=True):
        assert_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize(("dtype", "value"), [(np.int32, 2**24 + 1), (np.int64, 2**53 + 1)])
def test_integers_do_not_pass_through_floats(handle, dtype, value):
    net = Net(dtype)
    assert net.run(handle, net.op("ADD", net.input([value]), net.input([2]))).tolist() == [value + 2]


def test_narrowing_to_integers_rounds_to_even_and_saturates(handle):
    values = [-np.inf, -1e20, -129, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6, 127.5, 300, 2.0**31, 2.0**63, np.inf]
    dtypes = [np.int8, np.uint8, np.int32, np.int64]
    net = Net()
    X = net.input(values)
    results = net.run(handle, *(net.op("IDENTITY", X).set_data_type(data_type(dtype)) for dtype in dtypes))
    for dtype, result in zip(dtypes, results, strict=True):
        limits = np.iinfo(dtype)
        assert result.tolist() == [round(min(max(value, limits.min), limits.max)) for value in values]


def test_narrowing_between_integers_saturates(handle):
    net = Net(np.int32)
    Y = net.op("IDENTITY", net.input([-1000, -128, 5, 128, 1000])).set_data_type(fe.DataType_t.INT8)
    assert net.run(handle, Y).tolist() == [-128, -128, 5, 127, 127]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrowing_floats_rounds_to_even(handle, dtype):
    net = Net()
    X = net.input([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-24, 3 * 2**-25, 65519, -np.inf, np.nan])
    (x,) = net.exact(X)
    assert_equal(net.run(handle, net.op("IDENTITY", X).set_data_type(data_type(dtype))), rounded(x, dtype))


@pytest.mark.parametrize("count", [1, 3])
def test_a_power_of_one_half_is_that_of_c_whether_or_not_it_is_broadcast(handle, count):
    net = Net()
    roots = net.run(handle, net.op("POW", net.input([-np.inf, -0.0, -1]), net.input([0.5] * count)))
    assert_equal(roots, [np.inf, 0, np.nan])
    assert not np.signbit(roots[1])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_propagates(handle, dtype):
    net = Net(dtype)
    A, B = net.input([np.nan, 1, -1, np.nan]), net.input([0, np.nan, 2, np.nan])
    a, b = net.exact(A, B)
    cases = {mode: (net.op(mode, A, B), (BINARY | COMPARISONS)[mode](a, b)) for mode in ["MAX", "MIN", *COMPARISONS]}
    cases["relu"] = net.op("RELU_FWD", A), F.relu(a)
    cases["relu6"] = net.op("RELU_FWD", A, relu_upper_clip=6.0), F.relu6(a)
    check(net, handle, cases, assert_equal)


def test_subnormals_are_kept(handle):
    net = Net()
    Y = net.op("MUL", net.input([2.0**-126, 2.0**-140]), net.input([0.5]))
    assert net.run(handle, Y).tolist() == [2.0**-127, 2.0**-141]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_a_count_that_ends_inside_a_vector(handle, dtype):
    net = Net(dtype)
    X, Row, Column = (net.integers(shape) for shape in [(3, 7, 13), (1, 1, 13), (3, 7, 1)])
    x, row, column = net.exact(X, Row, Column)
    assert_equal(net.run(handle, X * Row + Column), x * row + column)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_padded_rows_that_end_inside_a_vector(device_handle, dtype):
    net = Net(dtype)
    X, Row, Column = (net.integers(shape) for shape in [(3, 2, 301), (1, 1, 301), (3, 2, 1)])
    x, row, column = net.exact(X, Row, Column)
    assert_equal(net.run(device_handle, (X * Row + Column).set_stride([640, 320, 1])), x * row + column)
    assert f"WIDEST = {16 // np.dtype(dtype).itemsize};" in net.graph.get_cuda_source(0)
