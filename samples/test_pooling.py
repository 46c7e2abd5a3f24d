"""Pooling with uneven padding, so wide that some windows hold nothing else."""

import numpy as np
import torch
import torch.nn.functional as F

import frontend as fe

N, C, H, W = 8, 8, 56, 56
WINDOW, STRIDE, PRE, POST = [2, 3], [4, 5], [2, 3], [4, 5]
IMAGE = np.random.default_rng(0).standard_normal((N, C, H, W)).astype(np.float16)


def pooling_graph(mode: fe.ResampleMode_t, padding: fe.PaddingMode_t, generate_index: bool):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF).set_compute_data_type(fe.DataType_t.FLOAT)
    X = graph.tensor(fe.Tensor_attributes().set_name("x").set_dim([N, C, H, W]).set_stride([H * W * C, 1, W * C, C]))
    Y, Index = graph.resample(
        X,
        fe.Resample_attributes()
        .set_resampling_mode(mode)
        .set_padding_mode(padding)
        .set_window(WINDOW)
        .set_stride(STRIDE)
        .set_pre_padding(PRE)
        .set_post_padding(POST)
        .set_generate_index(generate_index),
    )
    Y.set_output(True)
    return graph, Y, Index


def padded(value: float) -> torch.Tensor:
    """PyTorch's pooling takes neither uneven padding nor this much of it."""
    return F.pad(torch.from_numpy(IMAGE).float(), (PRE[1], POST[1], PRE[0], POST[0]), value=value)


def test_max_pooling():
    graph, Y, Index = pooling_graph(fe.ResampleMode_t.MAXPOOL, fe.PaddingMode_t.NEG_INF_PAD, generate_index=False)
    assert Index is None

    y = graph.run({"x": IMAGE})[Y]

    assert y.shape == (8, 8, 16, 13)
    np.testing.assert_array_equal(y, F.max_pool2d(padded(-np.inf), WINDOW, STRIDE).numpy())


def test_max_pooling_with_index():
    graph, Y, Index = pooling_graph(fe.ResampleMode_t.MAXPOOL, fe.PaddingMode_t.NEG_INF_PAD, generate_index=True)
    Index.set_output(True).set_data_type(fe.DataType_t.INT8)

    outputs = graph.run({"x": IMAGE})

    image = padded(-np.inf)
    y, position = F.max_pool2d(image, WINDOW, STRIDE, return_indices=True)
    # PyTorch counts positions in the image; ours are inside the window.
    row, column = np.divmod(position.numpy(), image.shape[-1])
    assert outputs[Index].dtype == np.int8
    np.testing.assert_array_equal(outputs[Index], row % STRIDE[0] * WINDOW[1] + column % STRIDE[1])
    np.testing.assert_array_equal(outputs[Y], y.numpy())


def test_average_pooling_has_no_index():
    mode = fe.ResampleMode_t.AVGPOOL_INCLUDE_PADDING
    graph, Y, Index = pooling_graph(mode, fe.PaddingMode_t.ZERO_PAD, generate_index=True)
    assert Index is None

    y = graph.run({"x": IMAGE})[Y]

    assert y.shape == (8, 8, 16, 13)
    np.testing.assert_allclose(y, F.avg_pool2d(padded(0), WINDOW, STRIDE).numpy(), rtol=1e-3, atol=1e-6)
