"""Quantized products: ONNX Runtime's results, from tensor cores."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import frontend as fe
from frontend.importing import quantization
from frontend.onnx import load
from tests.onnx.one_node import onnx_runtime

RNG = np.random.default_rng(0)
CONSTANTS = {
    "scale": np.float32(0.03),
    "zero": np.uint8(120),
    # ONNX Runtime's sums of pairs of products saturate on some CPUs, unless weights have 7 bits.
    "w": RNG.integers(-64, 64, (64, 32), np.int8),
    "filters": RNG.integers(-64, 64, (32, 16, 3, 3), np.int8),
    "scales": RNG.uniform(0.001, 0.002, 32).astype(np.float32),
    "along": RNG.uniform(0.001, 0.002, 64).astype(np.float32),
    "zeros": RNG.integers(-5, 5, 32, np.int8),
    "bias": RNG.normal(size=32).astype(np.float32),
    "nibbles": RNG.integers(-8, 8, (64, 32)).astype(ml_dtypes.int4),
    "by_block": RNG.uniform(0.01, 0.02, (4, 32)).astype(np.float32),
}
CONSTANTS["rows"] = CONSTANTS["w"].T.copy()
QDQ = "q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)"
INTEGER = {
    "dynamic": """q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, z, zeros) real = Cast<to = 1>(sums)
        both = Mul(s, scales) y = Mul(real, both)""",
    "matmul": f"{QDQ} b = DequantizeLinear(w, scales, zeros) y = MatMul(a, b)",
    "gemm": f"{QDQ} b = DequantizeLinear<axis = 0>(rows, scales) y = Gemm<transB = 1>(a, b, bias)",
    "transposed": f"{QDQ} t = DequantizeLinear<axis = 0>(rows, scales) b = Transpose(t) y = MatMul(a, b)",
    "conv": f"{QDQ} b = DequantizeLinear<axis = 0>(filters, scales) y = Conv<pads = [1, 0, 2, 1]>(a, b, bias)",
}
FLOATING = {
    "scales along the sum": f"{QDQ} b = DequantizeLinear(rows, along) y = Gemm<transB = 1>(a, b)",
    "4-bit blocks": "b = DequantizeLinear<axis = 0, block_size = 16>(nibbles, by_block) y = MatMul(x, b)",
}


def case(name):
    text = f'<ir_version: 10, opset_import: ["" : 21]> m (float[] x) => (float[] y) {{ {(INTEGER | FLOATING)[name]} }}'
    model = parser.parse_model(text)
    read = {each for node in model.graph.node for each in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(CONSTANTS[key], key) for key in read & CONSTANTS.keys())
    shape = (2, 16, 9, 8) if name == "conv" else (70, 64)
    return model, {"x": RNG.normal(size=shape).astype(np.float16).astype(np.float32)}


@pytest.mark.parametrize("name", INTEGER | FLOATING)
@pytest.mark.parametrize(("precision", "tolerance"), [(fe.DataType_t.FLOAT, 1e-5), (fe.DataType_t.HALF, 5e-3)])
def test_results(real_handle, name, precision, tolerance):
    """In HALF, the sums of integers would overflow, and the product of the scales would underflow."""
    model, feeds = case(name)
    y = load(model, precision, real_handle).execute(feeds)["y"]
    np.testing.assert_allclose(y, onnx_runtime(model, feeds, optimizes=False)[0], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", INTEGER)
@pytest.mark.usefixtures("only_own_class")
def test_tensor_cores_multiply_the_integers(offline, name):
    model, feeds = case(name)
    network = load(model, handle=offline).set_input_shape(
        "x", (*(8 * n for n in feeds["x"].shape[:1]), *feeds["x"].shape[1:])
    )
    assert any(".s32.u8.s8" in source for _, source in network.optimize()._latest.plan.compilation.plan().sources)


def n_bits(bits, zeros, rows=5, K=72, N=24, block_size=16):
    blocks = -(-K // block_size)
    arrays = {"b": RNG.integers(0, 256, (N, blocks, block_size * bits // 8), np.uint8)}
    arrays |= {
        "scales": RNG.uniform(1, 2, (N, blocks)).astype(np.float32) / 2**bits,
        "bias": np.resize(CONSTANTS["bias"], N),
    }
    if zeros == "packed":
        arrays["zeros"] = RNG.integers(0, 256, (N, -(-blocks * bits // 8)), np.uint8)
    elif zeros:
        arrays["zeros"] = RNG.uniform(0, 2**bits, (N, blocks)).astype(np.float32)
    inputs, sizes = ["x", "b", "scales", "zeros" * bool(zeros), "", "bias"], dict(K=K, N=N, block_size=block_size)
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> m (float[] x) => (float[] y) {}'
    )
    model.graph.node.append(helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", bits=bits, **sizes))
    model.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in arrays.items())
    return model, {"x": RNG.normal(size=(2, rows, K)).astype(np.float32)}


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, "packed")])
def test_matmul_n_bits(real_handle, bits, zeros):
    model, feeds = n_bits(bits, zeros)
    np.testing.assert_allclose(
        load(model, handle=real_handle).execute(feeds)["y"], onnx_runtime(model, feeds)[0], atol=1e-4
    )


@pytest.mark.usefixtures("only_own_class")
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "floats"), (8, "packed")])
def test_a_few_rows_in_half(real_handle, bits, zeros):
    model, feeds = n_bits(bits, zeros, K=512, N=256, block_size=32)
    np.testing.assert_allclose(
        load(model, fe.DataType_t.HALF, real_handle).execute(feeds)["y"], onnx_runtime(model, feeds)[0], atol=0.06
    )


@pytest.mark.usefixtures("only_own_class")
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "floats"), (8, "packed")])
def test_weights_stay_quantized_for_a_few_rows(offline, bits, zeros):
    model, feeds = n_bits(bits, zeros, K=512, N=256, block_size=32)
    network = load(model, fe.DataType_t.HALF, offline).set_input_shape("x", feeds["x"].shape).optimize()
    assert "matmul_quantized" in network._latest.plan.compilation.plan().launched


@pytest.mark.usefixtures("only_own_class")
def test_weights_are_unpacked_once_for_all_plans(offline, monkeypatch):
    calls, unpacked = [], quantization._unpacked
    monkeypatch.setattr(quantization, "_unpacked", lambda *given: calls.append(given) or unpacked(*given))
    network = load(n_bits(4, None)[0], fe.DataType_t.HALF, offline)
    for rows in (5, 500):
        (pick,) = network.set_input_shape("x", (2, rows, 72)).optimize()._latest.plan.compilation.plan().picks
    assert len(calls) == 1 and fe.NumericalNote_t.TENSOR_CORE in pick.candidate.notes
