"""Grouped matmuls through the drop-in."""

import pytest
import torch

from frontend import cudnn
from frontend.cudnn.experimental.ops import moe_grouped_matmul


def operands(device):
    token, weight = (torch.randint(-2, 3, shape).float().to(device) for shape in [(1, 8, 16), (2, 16, 4)])
    return token, weight, torch.cat([token[:, :3] @ weight[0], token[:, 3:] @ weight[1]], 1)


def column(numbers, shape, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device).view(shape)


@pytest.mark.parametrize("offsets", [[0, 3], [0, 3, 8]])
def test_both_passes_in_a_pygraph(device, offsets):
    token, weight, expected = operands(device)
    arrays = token, weight, column(offsets, (-1, 1, 1), device), column(offsets[:2], (-1, 1, 1), device)
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT, compute_data_type=cudnn.data_type.FLOAT)
    X, W, Offsets, Starts = tensors = list(map(graph.tensor_like, arrays))
    Y = graph.moe_grouped_matmul(X, W, Offsets, mode=cudnn.moe_grouped_matmul_mode.NONE).set_output(True)
    DW = graph.moe_grouped_matmul_bwd(Y, X, Starts).set_output(True)
    graph.build([cudnn.heur_mode.A])
    y, dw = torch.empty_like(expected), torch.empty(2, 4, 16, device=device).mT  # cuDNN's default is column-major
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    graph.execute(dict(zip([*tensors, Y, DW], [*arrays, y, dw], strict=True)), workspace)
    assert torch.equal(y, expected)
    assert torch.equal(dw, torch.stack([token[0, :3].T @ y[0, :3], token[0, 3:].T @ y[0, 3:]]))


@pytest.mark.parametrize("mode", ["none", "gather", "scatter"])
def test_the_operator(device, mode):
    token, weight, expected = operands(device)
    slots = torch.tensor([5, 0, 3, 2, 7, 6, 1, 4], device=device)
    index, ks = (each.int().view(1, 8, 1) for each in (slots if mode == "gather" else slots // 2, slots % 2))
    token = token[:, slots.argsort()] if mode == "gather" else token
    y = moe_grouped_matmul(token, weight, column([0, 3], (2, 1, 1), device), index, ks, mode, top_k=2)
    assert torch.equal(y, expected[:, slots.argsort()] if mode == "scatter" else expected)
