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


def pooled_convolution():
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF).set_compute_data_type(fe.DataType_t.FLOAT)
    X = graph.tensor(fe.Tensor_attributes().set_name("x").set_dim([N, C, H, W]).set_stride([H * W * C, 1, W * C, C]))
    Filter = graph.tensor(fe.Tensor_attributes().set_name("w").set_dim([64, C, 3, 3]).set_stride([9 * C, 1, 3 * C, C]))
    Activated = graph.relu(graph.conv_fprop(X, Filter, fe.Conv_attributes().set_padding([1, 1])))
    attributes = fe.Resample_attributes().set_resampling_mode(fe.ResampleMode_t.MAXPOOL).set_window([2, 2])
    return graph, graph.resample(Activated, attributes)[0].set_output(True)


def test_pooling_after_a_convolution():
    graph, Y = pooled_convolution()
    weights = np.random.default_rng(1).standard_normal((64, C, 3, 3)).astype(np.float16)

    y = graph.run({"x": IMAGE, "w": weights})[Y]

    convolved = F.conv2d(torch.from_numpy(IMAGE).float(), torch.from_numpy(weights).float(), padding=1)
    np.testing.assert_allclose(y, F.max_pool2d(convolved.relu(), 2).numpy(), rtol=1e-3, atol=1e-3)


def test_both_are_one_kernel():
    graph, _ = pooled_convolution()
    assert "1 kernel(s)" in graph.build_operation_graph(fe.create_handle("sm_90")).create_plans().explain()
