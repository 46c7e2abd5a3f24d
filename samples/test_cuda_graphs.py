"""Given a workspace, `execute` neither allocates nor synchronizes, so a CUDA graph can capture it."""

import numpy as np
import pytest

import frontend as fe


@pytest.mark.gpu
def test_capture_and_replay():
    import cupy

    ones = np.ones((64, 64), np.float32)
    x, y = cupy.asarray(ones), cupy.empty(ones.shape, ones.dtype)
    graph = fe.Graph()
    X = graph.tensor_like(x)
    Y = (X @ X @ X).set_output(True)
    workspace = cupy.empty(graph.build().get_workspace_size(), np.uint8)

    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        graph.execute({X: x, Y: y}, workspace)
        captured = stream.end_capture()

        for value in (1, 2):  # a replay reads what the arrays hold by then
            x.set(value * ones)
            captured.launch(stream)
            np.testing.assert_array_equal(y.get(), 64 * 64 * value**3)
