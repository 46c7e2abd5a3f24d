"""Quantization: a linear layer with weights of 4 bits, and one whose input and weights are both FP8."""

import numpy as np

import frontend as fe


def test_a_linear_layer_in_4_bits():
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape).astype(np.float16) for shape in [(256, 512), (2, 512)])

    graph = fe.Graph()
    attributes = fe.Block_scale_quantize_attributes().set_data_type(fe.DataType_t.UINT4).set_block_size(64)
    attributes.set_scale_data_type(fe.DataType_t.HALF).set_has_zero_point(True)
    outputs = [each.set_output(True) for each in graph.block_scale_quantize(graph.tensor_like(w, "w"), attributes)]
    results = graph.run({"w": w})
    codes, scales, zeros = (results[each] for each in outputs)
    assert codes.shape == (256, 256) and codes.nbytes + scales.nbytes + zeros.nbytes < 0.28 * w.nbytes

    # On a GPU this is one kernel, which expands the weights in registers.
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    X, Scales, Zeros = map(graph.tensor_like, (x, scales, zeros))
    Codes = graph.tensor_like(codes, packed=fe.DataType_t.UINT4)
    Y = (X @ graph.block_scale_dequantize(Codes, Scales, Zeros).T).set_output(True)
    y = graph.run({X: x, Codes: codes, Scales: scales, Zeros: zeros})[Y]

    expected = x.astype(np.float32) @ w.T
    assert np.linalg.norm(y - expected) < 0.1 * np.linalg.norm(expected)


def test_fp8_with_a_scale_for_each_block():
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape).astype(np.float16) for shape in [(256, 512), (64, 512)])
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)

    def in_fp8(array, name, block):
        attributes = fe.Block_scale_quantize_attributes().set_data_type(fe.DataType_t.FP8_E4M3).set_block_size(block)
        return graph.block_scale_dequantize(*graph.block_scale_quantize(graph.tensor_like(array, name), attributes))

    # Hopper's tensor cores multiply the codes, and no dequantized tensor is stored.
    Y = (in_fp8(x, "x", [1, 128]) @ in_fp8(w, "w", [128, 128]).T).set_output(True)
    y = graph.run({"x": x, "w": w})[Y]

    expected = x.astype(np.float32) @ w.T
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)
