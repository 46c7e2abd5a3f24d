"""A transposed convolution as a matmul, and a kernel of our own that sums the overlapping patches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe

BATCH, CHANNELS, FILTERS = 16, 448, 256  # 2x2 pixels become 4x4, through a 4x4 filter with stride 2 and padding 1

SOURCE = """
// A block for each image and filter, and a thread for each of its 4x4 pixels.
__global__ void sum_patches(const float* patches, float* y) {
  const int filter = blockIdx.x, image = blockIdx.y, filters = gridDim.x;
  float sum = 0;
  for (int pixel = 0; pixel < 4; ++pixel) {
    const unsigned row = threadIdx.y + 1 - pixel / 2 * 2, column = threadIdx.x + 1 - pixel % 2 * 2;
    if (row < 4 && column < 4) sum += patches[((image * 4 + pixel) * filters + filter) * 16 + row * 4 + column];
  }
  y[(image * filters + filter) * 16 + threadIdx.y * 4 + threadIdx.x] = sum;
}
"""


def sum_patches(patches):
    """The kernel's twin, which runs where there is no GPU."""
    y = np.zeros((BATCH, FILTERS, 6, 6), np.float32)
    for row, column in np.ndindex(2, 2):
        patch = patches[:, 2 * row + column].reshape(BATCH, FILTERS, 4, 4)
        y[..., 2 * row : 2 * row + 4, 2 * column : 2 * column + 4] += patch
    return y[..., 1:5, 1:5]


@pytest.mark.parametrize("with_prelu", [False, True])
def test_matmul_and_custom_kernel(with_prelu):
    rng = np.random.default_rng(0)
    x = rng.integers(-8, 9, (BATCH, CHANNELS, 2, 2)).astype(np.float32)
    w = rng.integers(-8, 9, (CHANNELS, FILTERS, 4, 4)).astype(np.float32) / 8

    graph = fe.Graph()
    X, W = graph.tensor_like(x), graph.tensor_like(w)
    Pixels = graph.reshape(X, fe.Reshape_attributes().set_dim([BATCH, CHANNELS, 4]))
    Pixels = graph.transpose(Pixels, fe.Transpose_attributes().set_permutation([0, 2, 1]))
    Patches = Pixels @ graph.reshape(W, fe.Reshape_attributes().set_dim([1, CHANNELS, FILTERS * 16]))
    [Y] = graph.custom_kernel(
        [Patches],
        fe.Custom_kernel_attributes()
        .set_source(SOURCE, "sum_patches")
        .add_output([BATCH, FILTERS, 4, 4], fe.DataType_t.FLOAT)
        .set_launch(grid=[FILTERS, BATCH], block=[4, 4])
        .set_reference(sum_patches),
    )
    if with_prelu:
        Y = graph.relu(Y, negative_slope=0.25)
    Y.set_output(True)

    y = graph.run({X: x, W: w})[Y]

    expected = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(w).double(), stride=2, padding=1)
    np.testing.assert_array_equal(y, F.leaky_relu(expected, 0.25 if with_prelu else 1))
