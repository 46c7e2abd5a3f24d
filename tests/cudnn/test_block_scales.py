"""Block scaling, as cudnn-frontend's programs declare it."""

import pytest
import torch

import frontend.cudnn as cudnn

from .test_cudnn import FLOAT, A, declared, new_graph, run

Type = cudnn.data_type
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def numbers(pairs):
    return E2M1.to(pairs.device)[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def test_a_product_of_fp4(device):
    graph, (m, n, k) = new_graph(Type.BFLOAT16), (3, 16, 64)
    a, b = (torch.randint(256, (1, rows, k // 2), dtype=torch.uint8) for rows in (m, n))
    scales = [torch.randint(1, 3, (1, rows, k // 16)).to(torch.float8_e4m3fn) for rows in (m, n)]
    feeds = declared(graph, a.view(torch.float4_e2m1fn_x2), scales[0], scales[1].mT)
    (first, scale_a, scale_b), second = feeds, graph.tensor([1, k, n], [n * k, 1, k], Type.FP4_E2M1)
    left, right = (
        graph.block_scale_dequantize(first, scale_a, [1, 16]),
        graph.block_scale_dequantize(second, scale_b, [16, 1]),
    )
    (c,) = run(graph, feeds | {second: b}, graph.matmul(left, right).set_data_type(FLOAT))
    x, w = (
        numbers(pairs) * scale.float().repeat_interleave(16, 2) for pairs, scale in zip((a, b), scales, strict=True)
    )
    assert torch.equal(c, x @ w.mT)


@pytest.mark.parametrize("transpose", [False, True])
def test_the_results_types_give_the_format(device, transpose):
    graph, x = new_graph(), numbers(torch.randint(256, (1, 32, 4), dtype=torch.uint8)).half() * 4
    x[:, 0] = 24
    Y, Scale = graph.block_scale_quantize(*(feeds := declared(graph, x)), block_size=32, axis=1, transpose=transpose)
    Y.set_output(True).set_data_type(Type.FP4_E2M1), Scale.set_output(True).set_data_type(Type.FP8_E8M0)
    graph.build(A)
    assert (Y.get_dim(), Y.get_stride()[1:], Scale.get_dim()) == (
        [1, 32, 8],
        [1, 32] if transpose else [8, 1],
        [1, 1, 8],
    )
    y, scale, workspace = (torch.empty(size, dtype=torch.uint8) for size in (128, 8, graph.get_workspace_size()))
    graph.execute(feeds | {Y: y, Scale: scale}, workspace)
    assert scale.tolist() == [129] * 8 and torch.equal(numbers(y).as_strided(x.shape, Y.get_stride()) * 4, x.float())
