"""The three convolutions of training: forward, the gradient of the input, and the gradient of the filter."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import frontend as fe

# Small whole numbers, so that sums are exact in any order.
rng = np.random.default_rng(0)
SHAPES = {"x": (2, 8, 10, 10), "w": (16, 8, 3, 3), "dy": (2, 16, 10, 10)}
ARRAYS = {name: rng.integers(-2, 3, shape).astype(np.float16) for name, shape in SHAPES.items()}


def patches(images):
    """The 3x3 neighbourhood of each pixel."""
    return sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


def test_forward_and_both_gradients():
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    X, W, DY = (graph.tensor_like(array, name) for name, array in ARRAYS.items())
    same = fe.Conv_attributes().set_padding([1, 1])
    Y = graph.conv_fprop(X, W, same).set_output(True)
    DX = graph.conv_dgrad(DY, W, same).set_output(True)
    DW = graph.conv_wgrad(DY, X, same).set_output(True)

    results = graph.run(ARRAYS)

    x, w, dy = ARRAYS.values()
    np.testing.assert_array_equal(results[Y], np.einsum("nchwrs,kcrs->nkhw", patches(x), w))
    np.testing.assert_array_equal(results[DX], np.einsum("nkhwrs,kcrs->nchw", patches(dy), w[..., ::-1, ::-1]))
    np.testing.assert_array_equal(results[DW], np.einsum("nchwrs,nkhw->kcrs", patches(x), dy))


def test_a_long_causal_filter_by_fft():
    x, w = rng.standard_normal((2, 4, 1024), np.float32), rng.standard_normal((4, 1, 1024), np.float32)
    graph = fe.Graph()
    causal = fe.Conv_attributes().set_pre_padding([1023]).set_post_padding([0])
    Y = graph.conv_fprop(graph.tensor_like(x, "x"), graph.tensor_like(w, "w"), causal).set_output(True)

    # FFT lets later inputs change the rounding of earlier outputs, so the heuristics take it only if that is allowed.
    y = graph.allow_numeric_notes([fe.NumericalNote_t.FFT]).run({"x": x, "w": w})[Y]

    expected = [[np.convolve(row, taps[0, ::-1])[:1024] for row, taps in zip(rows, w, strict=True)] for rows in x]
    np.testing.assert_allclose(y, expected, atol=1e-3)
