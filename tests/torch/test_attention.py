"""Fused attention in training, and the operands that reach our kernels."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from frontend.torch import aten, fallbacks, running
from tests.torch.conftest import close_to

ON_GPU = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def heads(x):
    return x.unflatten(2, (-1, 16)).transpose(1, 2)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), **options).transpose(1, 2).flatten(2)


def check(function, device, dtype=torch.float32, key_heads=4, keys=24, **compiling):
    shapes = [(2, 24, 64), (2, keys, 16 * key_heads), (2, keys, 16 * key_heads), (2, 24, 64)]
    *inputs, dy = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)

    def step(run, inputs):
        y = run(*(x.requires_grad_() for x in inputs))
        return y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))

    actual = step(torch.compile(function, backend="frontend", fullgraph=True, **compiling), inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected = step(function, [x.detach().double() for x in inputs])
    for got, wanted in zip(actual, expected, strict=True):
        close_to(got, wanted, 1e-4 if dtype == torch.float32 else 3e-2)


def masked(device, keys=24):
    mask = torch.rand(2, 1, 24, keys, device=device) < 0.7
    mask[0, 0, 3] = False
    return lambda *xs: attend(*xs, attn_mask=mask, scale=0.3)


def test_both_passes(device):
    check(lambda *xs: attend(*xs, is_causal=True), device, dynamic=True)
    check(lambda *xs: attend(*xs, enable_gqa=True), device, torch.bfloat16, key_heads=2, keys=40)
    check(masked(device, 19), device, keys=19)
    check(lambda *xs: checkpoint(attend, *xs, use_reentrant=False), device)
    assert fallbacks() == {}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ON_GPU)
def test_each_of_pytorchs_kernels(kernel):
    with sdpa_kernel(kernel):
        check(lambda *xs: attend(*xs, is_causal=True), "cuda", torch.bfloat16)
        if kernel is not SDPBackend.FLASH_ATTENTION:
            check(masked("cuda"), "cuda", torch.bfloat16)
    assert fallbacks() == {}


@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_either_pass_may_fall_back(device, monkeypatch, name):
    monkeypatch.delitem(aten.ATEN, name)
    check(masked(device), device)
    check(lambda *xs: attend(*xs, is_causal=True, enable_gqa=True), device, torch.bfloat16, key_heads=2)
    assert set(fallbacks()) == {f"frontend.{name}.default"}


def test_saved_slices_of_a_packed_qkv_are_not_copied(device, monkeypatch):
    def step(x, w):
        return attend(*(x @ w).chunk(3, 2), is_causal=True).square().sum()

    copied, conformed = [], running._conformed
    monkeypatch.setattr(
        running, "_conformed", lambda x, steps: copied.append(x.stride() != steps) or conformed(x, steps)
    )
    x, w = (torch.randn(shape, device=device).div(4).requires_grad_() for shape in [(2, 24, 16), (16, 96)])
    actual, expected = (torch.autograd.grad(f(x, w), w)[0] for f in (torch.compile(step, backend="frontend"), step))
    close_to(actual, expected, 1e-4)
    assert copied and not any(copied)


def test_an_oblong_causal_mask_leaves_both_passes_to_pytorch(device):
    check(lambda *xs: attend(*xs, is_causal=True), device, keys=40)
    assert sorted(name.endswith("backward.default") for name in fallbacks() if "dot_product" in name) == [False, True]


def test_masks_and_shared_heads_are_not_copied(device, graphs):
    def function(q, k, padding):
        k = k[:, :, None].expand(2, 2, 3, 32, 16).reshape(2, 6, 32, 16)
        return F.scaled_dot_product_attention(q, k, k, padding.expand(2, 6, 8, 32))

    q, k = torch.randn(2, 6, 8, 16, device=device), torch.randn(2, 2, 32, 16, device=device)
    padding = (torch.rand(2, 1, 1, 32, device=device) < 0.7).expand(2, 1, 8, 32)
    close_to(torch.compile(function, backend="frontend")(q, k, padding), function(q, k, padding), 1e-4)
    (run,) = graphs
    nodes = run.compilation.declaration.lowered().nodes
    (attention,) = (
        node for node in nodes if node.op.label == "sdpa" and len(node.inputs) > 3 and node.outputs[0].dims == q.shape
    )
    assert [x.dims for x in attention.inputs[1:3]] == [k.shape] * 2
    assert {x.dims for node in nodes for x in node.inputs if x.dtype.name == "BOOLEAN"} == {(2, 1, 1, 32)}


@pytest.mark.parametrize("falls_back", [False, True])
def test_the_gradient_of_a_bias(device, monkeypatch, falls_back):
    """On the CPU, PyTorch never gives such a bias to a fused operator, so the pair is called directly."""

    def gradients(dy, q, bias):
        settings, order = (bias, False, None, 0.0, None, 0), [0, 1, 2, 3]
        y, stats = torch.ops.frontend.attention(q, q, q, order, *settings)
        return torch.ops.frontend.attention_backward(dy, q, q, q, y, stats, order * 4, *settings)

    if falls_back:
        monkeypatch.delitem(aten.ATEN, "attention_backward")
    dy, q, bias = torch.randn(3, 2, 2, 16, 16, device=device)
    *_, actual = torch.compile(gradients, backend="frontend")(dy, q, bias[:1].expand_as(bias))
    bias = bias[:1].repeat(2, 1, 1, 1).requires_grad_()
    close_to(actual, *torch.autograd.grad((q @ q.mT / 4 + bias).softmax(3) @ q, bias, dy), 1e-4)
    assert bool(fallbacks()) == falls_back


@pytest.mark.gpu
def test_a_learned_bias():
    def function(q, k, v):
        return attend(q, k, v, attn_mask=v[:1, None, :, :24])

    check(function, "cuda", torch.bfloat16)
    assert fallbacks() == {}
