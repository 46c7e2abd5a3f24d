"""Single operators through torch.compile, and the seams between our work and PyTorch's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from frontend.torch import fallbacks
from tests.torch.conftest import close_to


def running_batch_norm(x, w, b):
    mean, variance = b.detach().clone(), w.detach().exp()
    return F.batch_norm(x, mean, variance, w, b, True, 0.3), mean, variance


def indices(like, count):
    """From 0 to 3, with repeats."""
    return torch.arange(count, device=like.device) * 3 % 4


def assigned(x, y):
    x = x.sin()
    x[1, ..., 2:5], x[0, 1, ::2] = y, 7
    return x


def cross_entropies(rows, images):
    weight, pixels = indices(rows, 4).to(rows.dtype) + 1, indices(rows, 144).view(2, 9, 8)
    return F.cross_entropy(rows, indices(rows, 6), weight, ignore_index=3), F.cross_entropy(
        images, pixels, reduction="none"
    )


def through_views(x):
    x = x.sin()
    x.diagonal(-1, 2, 3).mul_(2)
    x.unfold(3, 2, 2)[..., 1].add_(1)
    x[:, 2:2] = x[:, 4:] * 2
    return x, x.diagonal(2, 3, 1).cos(), x.unfold(2, 3, 2).cos(), x.unfold(-1, 2, 5).cos()


def placed(x, rows):
    is_image = indices(x, 9)[:, None] == 0
    where = indices(x, 24).view(3, 8) % 3
    means = rows.scatter_reduce(0, where, x[0, 0, :3], "mean", include_self=False)
    return x[0].masked_scatter(is_image.expand(4, 9, 8), rows), means, rows.scatter_reduce(0, where, rows[:3], "sum")


def complex_rope(x):
    angles = torch.linspace(0, 3, 36, dtype=x.dtype, device=x.device).view(9, 4)
    turns = torch.polar(torch.ones_like(angles), angles)[None, :4, None] * 1.5
    return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (4, 2))) * turns).flatten(3)


def weight_norms(v, g):
    return torch._weight_norm(v, g[:, None], 0), torch._weight_norm(v[:, 0].contiguous(), g, 0)


IMAGE = (2, 4, 9, 8)
# Each is a function, and the shapes of its arguments.
CASES = {
    "conv": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=3), (2, 4, 11), (5, 4, 3)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGE, (4, 3, 3, 3), (6,)),
    "linear": (lambda x, w, b: F.linear(x, w, b) @ x.transpose(-1, -2), IMAGE, (8, 8), (8,)),
    "max_pool": (lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, return_indices=True), IMAGE),
    "avg_pool": (lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2)), IMAGE),
    "adaptive_pool": (
        lambda x: (F.adaptive_avg_pool3d(x, (3, 4, 11)), F.adaptive_avg_pool3d(x[None], (2, 3, 2))),
        IMAGE,
    ),
    "columns": (lambda x: F.fold(F.unfold(x, 3, 1, 1, 2).sin(), (9, 8), 3, 1, 1, 2), IMAGE),
    "weight_norm": (weight_norms, (4, 6), (4,)),
    "layer_norm": (lambda x, w, b: (F.layer_norm(x, (9, 8), w, b), F.layer_norm(x, [8])), IMAGE, (9, 8), (9, 8)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), IMAGE, (4,), (4,)),
    "running_batch_norm": (running_batch_norm, IMAGE, (4,), (4,)),
    "frozen_batch_norm": (lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w.cos()), IMAGE, (4,)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1)), IMAGE),
    "activations": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu6(4 * x), x.relu()), IMAGE),
    "arithmetic": (lambda x, y: (torch.sub(x, y, alpha=3) / y.exp(), 1 - x.tanh() ** 2, x.sigmoid()), IMAGE, (9, 1)),
    "reductions": (lambda x: (x.sum(), x.mean((0, 2)), x.sum(-1, True)), IMAGE),
    "views": (lambda x: x.permute(0, 2, 3, 1).reshape(18, 32).t().unsqueeze(0).expand(3, -1, -1).sin(), IMAGE),
    "split_axes": (lambda x: x.reshape(8, 72).t().reshape(3, 1, 24, 2, 4).sin(), IMAGE),
    "split": (lambda x: torch.cat([part.cos() for part in x.split(4, 2)[::-1]], 2), IMAGE),
    "pad": (lambda x: F.pad(x, (1, 2, -1, 0), value=3), IMAGE),
    "slices": (lambda x: (x[1, :, -7::3, 2:].exp(), x[..., :3] * x[..., 5:], x.roll((2, -3), (2, 3))), IMAGE),
    "movement": (lambda x: (x.flip(1, 3), x.repeat(2, 1, 2, 1, 3), torch.stack([x, x.tril()], 2)), IMAGE),
    "assignment": (assigned, IMAGE, (4, 9, 3)),
    "through_views": (through_views, IMAGE),
    "placed": (placed, IMAGE, (13, 8)),
    "complex_rope": (complex_rope, IMAGE),
    "upsampling": (lambda x: [F.interpolate(x, (13, 16), mode=mode) for mode in ("nearest", "bilinear")], IMAGE),
    "embedding": (lambda w: F.embedding(indices(w, 40).view(5, 8), w, padding_idx=2), (4, 8)),
    "indexing": (lambda x: (x[:, indices(x, 20), :, -indices(x, 20)], x.index_select(2, indices(x, 5))), IMAGE),
    "scatters": (
        lambda x, y: x.index_add(1, indices(x, 6), y).gather(3, indices(x, 6).view(1, 2, 1, 3)),
        IMAGE,
        (2, 6, 9, 8),
    ),
    "order": (lambda x: (*x.sort(1), *x.topk(3), *x.max(2), x.argmin(), x.cumsum(2)), IMAGE),
    "cross_entropy": (cross_entropies, (6, 4), IMAGE),
    "losses": (lambda x, y: (F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid())), IMAGE, IMAGE),
    "rms_norm": (lambda x, w: F.rms_norm(x, [8], w, 1e-5), IMAGE, (8,)),
}
FORWARD_CASES = {
    "slices": (lambda x: x[1, :, -7::3, 2:].exp() + x.unbind(0)[0][:, :3, :6], IMAGE),
    "more_activations": (lambda x: (F.leaky_relu(x, 0.2), F.hardswish(x), F.hardsigmoid(x), x.abs() ** 1.5), IMAGE),
    "statistics": (lambda x: (*torch.var_mean(x, 1), x.amax((1, 3)), F.adaptive_avg_pool2d(x, (3, 2))), IMAGE),
    "causal": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), IMAGE, IMAGE, IMAGE),
    "biased": (lambda q, b: F.scaled_dot_product_attention(q, q, q, b, scale=0.1), (2, 4, 16, 8), (16, 16)),
}


def compiled(function):
    return torch.compile(function, backend="frontend", fullgraph=True)


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in CASES), ("layer_norm", torch.float64)], ids=str
)
def test_results_and_gradients(device, name, dtype):
    function, *shapes = CASES[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]

    def everything(run, inputs):
        results = listed(run(*(x.requires_grad_() for x in inputs)))
        loss = sum((y * torch.arange(y.numel()).cos().reshape(y.shape).to(y.device)).sum() for y in results)
        return results + [dx for dx in torch.autograd.grad(loss, inputs, allow_unused=True) if dx is not None]

    actual = everything(compiled(function), [x.clone().to(device) for x in inputs])
    for got, expected in zip(actual, everything(function, [x.double() for x in inputs]), strict=True):
        close_to(got, expected, 1e-4 if dtype == torch.float32 else 1e-11)
    assert fallbacks() == {}


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", FORWARD_CASES)
def test_results(device, name, dtype, share):
    function, *shapes = FORWARD_CASES[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    actual = listed(compiled(function)(*(x.to(device) for x in inputs)))
    for got, expected in zip(actual, listed(function(*(x.double() for x in inputs))), strict=True):
        assert got.dtype == dtype
        close_to(got, expected, share)
    assert fallbacks() == {}


def test_a_draw_of_pytorchs_own_samples():
    pytest.importorskip("expecttest")  # OpInfo imports it
    command = [sys.executable, "-m", "tests.torch.opinfo", "--samples=1", "--share=0.06"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


def test_the_rest_stays_with_pytorch(device):
    def function(x, n):
        y = x.exp().t().cumprod(0)
        return (y / n).sin(), n // n, (x * 9).long(), n / 2, x.view(torch.int32).float() * 0.5

    x, n = torch.randn(3, 5, device=device), torch.tensor([1, 2, 3], device=device)
    torch.testing.assert_close(compiled(function)(x, n), function(x, n), rtol=1e-4, atol=1e-4)
    assert fallbacks()["aten.cumprod.default"] == "it has no translation"
    assert "may be 0" in fallbacks()["aten.floor_divide.default"]
    assert "aten.sin.default" not in fallbacks()


def test_mixed_and_complex_types():
    def function(x, y, z):
        return torch.cat([x, y]).exp(), x * y, y * 1j, z.conj().imag * 2

    inputs = torch.randn(3).half(), torch.randn(3).double(), torch.randn(3, dtype=torch.cfloat)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))


def test_as_strided_is_a_reshape_only_if_it_keeps_the_order(device):
    def function(x):
        return x.exp().as_strided((3, 2), (2, 1)).sin() + x.exp().as_strided((3, 2), (1, 3))

    x = torch.randn(2, 3, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-4, atol=1e-4)


def test_aliasing_and_mutation_are_kept(device):
    def function(x):
        y = x.mul_(2).exp()
        return x[1:], y, y.t()

    x = torch.ones(3, 2, device=device)
    rest, y, transposed = compiled(function)(x)
    assert x.tolist() == [[2, 2]] * 3
    assert (rest.data_ptr(), transposed.data_ptr()) == (x[1:].data_ptr(), y.data_ptr())


def test_an_update_through_windows_keeps_what_they_leave_out(device):
    def function(x):
        x.unfold(0, 2, 3).mul_(2)
        return x + 1

    x = torch.ones(6, device=device)
    assert (compiled(function)(x).tolist(), x.tolist()) == ([3, 3, 2] * 2, [2, 2, 1] * 2)
    assert "leave elements out" in fallbacks()["aten.unfold.default"]


def test_masked_scatter_refuses_a_source_that_is_too_short():
    with pytest.raises(IndexError, match="fewer elements than its mask selects"):
        compiled(lambda x: x.masked_scatter(x > 0, x[1:]))(torch.ones(4))


def test_any_size_layout_or_alignment(device):
    function, base = compiled(lambda x: x.flatten(1).softmax(1) * x.shape[0]), torch.randn(6, 3, 5, device=device)
    for x in (base, base[:2], base[1:], base.transpose(1, 2), base[:, ::2], base[:1].expand(4, 3, 5), base[:0]):
        torch.testing.assert_close(function(x), x.flatten(1).softmax(1) * len(x))


def test_embedding_and_autocast(device):
    model = torch.nn.Sequential(torch.nn.Embedding(10, 16), torch.nn.Linear(16, 8), torch.nn.LayerNorm(8)).to(device)
    ids = torch.randint(10, (3, 5), device=device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        actual, expected = compiled(model)(ids), model(ids)
    assert actual.dtype == expected.dtype
    close_to(actual, expected, 2e-2)
    assert fallbacks() == {}


@pytest.mark.parametrize("shapes", [[(32, 16), (3, 16, 8)], [(8, 32), (32, 16)], [(3, 8, 16), (16, 32)]], ids=str)
def test_grouped_mm_in_both_passes(device, shapes):
    ends = torch.tensor([8, 8, 32], dtype=torch.int32, device=device)
    inputs = [torch.randint(-2, 3, shape).to(device, torch.bfloat16).requires_grad_() for shape in shapes]

    def everything(function):
        y = function(*inputs, ends)
        return y, *torch.autograd.grad(y, inputs, torch.arange(y.numel()).remainder(3).to(y).reshape(y.shape))

    actual, expected = map(everything, [compiled(lambda *given: torch._grouped_mm(*given)), torch._grouped_mm])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert fallbacks() == {}
