"""float8 through torch.compile, and weights that are quantized as torchao does it."""

import pytest
import torch
from torch.nn import functional as F

import frontend as fe
from frontend.files import graph_file
from frontend.torch import fallbacks
from tests.torch.conftest import close_to

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compiled(function, *arguments):
    with torch.no_grad():
        return torch.compile(function, backend="frontend", fullgraph=True)(*arguments)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def launched_on_hopper(run):
    graph = fe.Graph().deserialize(graph_file.dump(run.compilation.declaration))
    return graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().launched


def test_casts_are_exact(device):
    def casts(x, a, b):
        return x.to(E4M3), x.float().to(E4M3), a.float(), b.T.contiguous(), b.bfloat16()

    halves = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    arguments = halves, *(torch.arange(256, device=device).byte().view(16, 16).view(each) for each in (E4M3, E5M2))
    for actual, expected in zip(compiled(casts, *arguments), casts(*arguments), strict=True):
        assert_same(actual, expected)
    assert not fallbacks()


def test_a_cast_that_can_give_infinity_is_left_to_pytorch(device):
    x = torch.tensor([1, 61439, 61440], device=device)
    assert_same(compiled(lambda x: (x * 1.0).to(E5M2), x), x.float().to(E5M2))
    assert "saturates" in str(fallbacks())


@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_mm(device, graphs, by_rows):
    def linear(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.T, scale_a, scale_b, bias, out_dtype=torch.bfloat16).relu()

    a, b = (torch.randn(rows, 128, device=device).to(E4M3) for rows in (48, 64))
    scales = [torch.rand(shape if by_rows else (), device=device) + 0.5 for shape in [(48, 1), (1, 64)]]
    bias = torch.randn(64, device=device).bfloat16()
    close_to(
        compiled(linear, a, b, *scales, bias), (a.float() @ b.float().T * scales[0] * scales[1] + bias).relu(), 0.005
    )
    assert not fallbacks() and launched_on_hopper(*graphs) == ["matmul_wgmma"]


@pytest.mark.parametrize(("rows_a", "rows_b", "is_v2"), [(1, 128, False), (1, 128, True), (128, 1, True)])
def test_scaled_mm_by_blocks(device, graphs, rows_a, rows_b, is_v2):
    recipes = {1: F.ScalingType.BlockWise1x128.value, 128: F.ScalingType.BlockWise128x128.value}

    def linear(a, b, scale_a, scale_b):
        if not is_v2:
            return torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.bfloat16)
        scale_a, scale_b = (x if rows == 1 else x.T for x, rows in ((scale_a, rows_a), (scale_b, rows_b)))
        scaling = [scale_a], [recipes[rows_a]], [0], [scale_b], [recipes[rows_b]], [0]
        return torch.ops.aten._scaled_mm_v2(a, b.T, *scaling, None, torch.bfloat16)  # which `F.scaled_mm` calls

    def operand(size, rows):
        codes, scale = torch.randn(size, 512, device=device).to(E4M3), torch.rand(size // rows, 4, device=device) + 0.5
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(128, 1)
        return codes, scale.T.contiguous().T if rows == 1 else scale, codes.float() * spread

    codes, scales, (a, b) = zip(operand(256, rows_a), operand(384, rows_b), strict=True)
    close_to(compiled(linear, *codes, *scales), a @ b.T, 0.005)
    assert not fallbacks() and launched_on_hopper(*graphs) == ["scaled_matmul_wgmma"]


WEIGHT_ONLY = {
    torch.int8: lambda x, q, scale, bias: x @ q.T.to(x.dtype) * scale.to(x.dtype).flatten() + bias,
    E4M3: lambda x, q, scale, bias: F.linear(x, (q.float() * scale).to(x.dtype), bias),
}


@pytest.mark.parametrize("dtype", WEIGHT_ONLY)
def test_quantized_weights_are_streamed(device, graphs, dtype):
    x, bias = (torch.randn(shape, device=device).bfloat16() for shape in [(4, 2048), (1024,)])
    arguments = x, (torch.randn(1024, 2048, device=device) * 20).to(dtype), torch.rand(1024, 1, device=device), bias
    close_to(compiled(WEIGHT_ONLY[dtype], *arguments), WEIGHT_ONLY[dtype](*arguments), 0.01)
    assert not fallbacks() and launched_on_hopper(*graphs)[-1] == "matmul_quantized"
