"""FlexAttention through the back end, against its definition in float64."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import frontend.torch
from frontend.torch import planning
from tests.torch.conftest import close_to

B, H, Q, K, D = 2, 4, 40, 72, 16


@pytest.fixture(autouse=True)
def trains_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def operands(device, dtype=torch.float32, keys=K):
    shapes = (B, Q, H, D), (B, keys, 2, D), (B, keys, 2, D)
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def positions(q, k):
    sizes = (*q.shape[:3], k.shape[2])
    return torch.meshgrid(*(torch.arange(size, device=q.device) for size in sizes), indexing="ij")


def defined(q, k, v, score_mod=None, mask_mod=None):
    """The output and the log-sum-exp."""
    q, k, v = (x.double().repeat_interleave(H // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(D)
    scores = score_mod(scores, *positions(q, k)) if score_mod else scores
    scores = scores.where(mask_mod(*positions(q, k)), -math.inf) if mask_mod else scores
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def check(inputs, score_mod=None, mask_mod=None, block_mask=None, learned=(), share=1e-5):
    q, k, _ = inputs
    if mask_mod and not block_mask:
        block_mask = flex.create_block_mask(mask_mod, B, None, Q, k.shape[2], q.device, BLOCK_SIZE=16)
    compiled = torch.compile(flex.flex_attention, backend="frontend", fullgraph=True)
    actual = compiled(*inputs, score_mod, block_mask, enable_gqa=True)
    expected, tangent = defined(*inputs, score_mod, mask_mod)[0], torch.randn_like(actual)
    gradients = [torch.autograd.grad(o, [*inputs, *learned], tangent.to(o.dtype)) for o in (actual, expected)]
    for pair in [(actual, expected), *zip(*gradients, strict=True)]:
        close_to(*pair, share)


def test_functions_with_captured_tensors(device):
    document, near = torch.randint(3, (B, K + 5), device=device), torch.randn(Q + K, device=device)
    table, temperature = torch.randn(K, 3, H, device=device), torch.tensor(0.7, device=device)

    def score_mod(score, b, h, query, key):
        score = 5 * torch.tanh(score * temperature / 5) + torch.exp2(-(h + 1) * 8.0 / H) * (key - query)
        return score + table[key, 1, h] + near[query - key + K]

    def mask_mod(b, h, query, key):  # The first query sees no key.
        return (document[b, query] == document[b, key]) & (key < 2 * query)

    check(operands(device), score_mod, mask_mod)
    assert not frontend.torch.fallbacks()


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_bias_gets_its_gradient(device, is_relative):
    bias = torch.randn((H, Q + K) if is_relative else (K, H, Q), device=device, requires_grad=True)

    def score_mod(score, b, h, query, key):
        return score * 2 + (bias[h, query - key + K] if is_relative else bias[key, h, query])

    check(operands(device, torch.float16), score_mod, learned=[bias], share=4e-3)
    assert not frontend.torch.fallbacks()


@pytest.mark.parametrize("fails_to_plan", [False, True])
def test_blocks_decide_before_mask_mod(device, fails_to_plan, monkeypatch):
    """Blocks that are not listed are hidden, and full ones are seen. A row of 36 blocks takes two words."""
    if fails_to_plan:
        monkeypatch.setattr(planning.Planner, "planned", None)
    states = torch.randint(3, (B, 1, Q // 8, K // 2), device=device)
    lists = [
        part.int()
        for is_listed in (states == 1, states == 2)
        for part in (is_listed.sum(3), is_listed.int().argsort(dim=3, descending=True))
    ]
    mask = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(8, 2), mask_mod=lambda b, h, query, key: key <= query)

    def is_seen(b, h, query, key):
        return states[b, 0, query // 8, key // 2] + (key <= query) >= 2

    check(operands(device), mask_mod=is_seen, block_mask=mask)
    assert bool(frontend.torch.fallbacks()) == fails_to_plan


def test_inference_with_lengths_that_change_and_keys_that_the_batch_shares(device):
    compiled = torch.compile(flex.flex_attention, backend="frontend")
    seen = torch.rand(B, 1, Q, 2 * K, device=device) < 0.7

    def mask_mod(b, h, query, key):
        return seen[b, 0, query, key]

    for keys in (K, K + 3):
        q, k, v = (x.detach() for x in operands(device, keys=keys))
        k, v, mask = k[:1].clone(), v[:1].clone(), flex.create_block_mask(mask_mod, B, None, Q, keys, device)
        for x in (k, v):
            torch._dynamo.maybe_mark_dynamic(x, 2)
        o, extra = compiled(q, k, v, None, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        for pair in zip((o, extra.lse), defined(q, k, v, None, mask_mod), strict=True):
            close_to(*pair, 1e-5)
    assert not frontend.torch.fallbacks()


def test_what_cannot_be_stated_runs_in_pytorch_with_its_gradients(device):
    logarithms = torch.randn(H, device=device, requires_grad=True)
    factors = logarithms.exp()
    check(operands(device), lambda score, b, h, query, key: score * factors[h], learned=[factors])
    assert "needs a gradient" in frontend.torch.fallbacks()["flex_attention_backward"]
