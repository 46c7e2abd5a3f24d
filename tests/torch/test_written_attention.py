"""Training steps of attention that is written out: what is fused, what is not, and that the gradients are eager's."""

from math import inf

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from frontend.torch import explain, fallbacks, training, written_attention

BATCH, HEADS, QUERIES, KEYS, SIZE = 4, 2, 24, 40, 16
LOWEST = torch.finfo(torch.bfloat16).min


@pytest.fixture
def fused(monkeypatch):
    """For each traced step, the number of attentions that were fused. The cost model has no say at these sizes."""
    counts, fuse = [], training.fuse_written_attention

    def counting(joint):
        fuse(joint)
        counts.append(sum(node.target is torch.ops.frontend.written_attention.default for node in joint.graph.nodes))

    monkeypatch.setattr(training, "fuse_written_attention", counting)
    monkeypatch.setattr(written_attention, "microseconds", lambda results, given: float(is_written(results[0])))
    return counts


def is_written(node):
    return node.target is torch.ops.aten.bmm.default


def operands(device, batch=BATCH, keys=KEYS, dtype=torch.bfloat16):
    """Q, K, V, a bias, and a mask that hides every key from one query."""
    shapes = [(batch, HEADS, length, SIZE) for length in (QUERIES, keys, keys)] + [(HEADS, QUERIES, keys)]
    hidden = torch.rand(batch, 1, QUERIES, keys) < 0.4
    hidden[1, 0, 3] = True
    return [*(torch.randn(shape).to(device, dtype) for shape in shapes), hidden.to(device)]


def step(function, tensors):
    """The output and the gradients that it gives."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    y = function(*leaves)
    y.backward(torch.arange(y.numel(), device=y.device).sin().bfloat16().view(y.shape).to(y.dtype))
    return [y.detach(), *(x.grad for x in leaves if x.grad is not None)]


def check(function, tensors, compiled=None):
    """NaN must be where eager has it. Elsewhere the error from float64 may be twice eager's, plus a rounding."""
    actual = step(compiled or torch.compile(function, backend="frontend", fullgraph=True), tensors)
    exact = step(function, [x.double() if x.is_floating_point() else x for x in tensors])
    for ours, eager, wanted in zip(actual, step(function, tensors), exact, strict=True):
        assert ours.dtype == eager.dtype and torch.equal(ours.isnan(), eager.isnan())
        error, allowed = ((x - wanted).nan_to_num().abs().max() for x in (ours, eager))
        assert error <= 2 * allowed + 2**-8 * wanted.nan_to_num().abs().max()
    assert not fallbacks()


def attention(scoring, weighing=lambda weights: weights):
    def function(q, k, v, bias, hidden):
        scores = scoring(q @ k.mT / SIZE**0.5, bias, hidden)
        return weighing(scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)) @ v

    return function


def additive(hidden, number, like):
    return torch.where(hidden, number, torch.tensor(0.0, dtype=like.dtype, device=like.device))


def in_windows(scores, bias, hidden):
    """As Swin adds a mask for each window."""
    windows = (scores + bias).view(-1, 2, *scores.shape[1:]) + additive(hidden[2:], -100.0, scores)
    return windows.view(scores.shape)


def stacked(q, k, v, bias, hidden):
    """As Bloom adds its bias, to matrices that have one outer axis."""
    slopes = bias[:, :1].repeat(len(q), 1, 1)
    scores = slopes.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25).view(*q.shape[:3], -1)
    return scores.masked_fill(hidden, LOWEST).softmax(-1).flatten(0, 1).bmm(v.flatten(0, 1))


def by_einsum(q, k, v, bias, hidden):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) / 4 + additive(hidden, -inf, q)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


FORMS = {
    "lowest float added": attention(lambda s, bias, hidden: s + additive(hidden, LOWEST, s)),
    "-inf filled": attention(lambda s, bias, hidden: s.masked_fill(hidden, -inf)),
    "bias, then a fill": attention(lambda s, bias, hidden: (s + bias).masked_fill(hidden, -1e9)),
    "-inf added, with einsum": by_einsum,
    "capped and selected": attention(lambda s, bias, hidden: torch.where(~hidden, 3 * (s / 3).tanh(), LOWEST)),
    "bias as large as the scores": attention(lambda s, bias, hidden: (s + bias * ~hidden) * 0.5),
    "windows": attention(in_windows),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_fused_step_matches_eager(device, fused, form):
    check(FORMS[form], operands(device))
    assert fused == [1]


def test_the_kernels_attend_evenly_where_every_key_has_the_lowest_float(kernel_device, fused):
    check(FORMS["lowest float added"], operands(kernel_device))
    assert fused == [1]


class Halved(torch.autograd.Function):
    """Its backward pass is not its derivative."""

    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, dy):
        return dy * 0.5


def with_weights(q, k, v, bias, hidden):
    weights = (q @ k.mT).softmax(-1)
    return torch.cat([weights @ v, weights], -1)


DECLINED = {
    "weights that are read": with_weights,
    "a custom gradient": attention(lambda s, bias, hidden: Halved.apply(s)),
    "two learned biases": attention(lambda s, bias, hidden: (s + bias) * 0.5 + bias[0]),
    "a learned scale": attention(lambda s, bias, hidden: s * bias[:, :1, :1]),
}


@pytest.mark.parametrize("form", DECLINED)
def test_other_steps_stay_as_written(device, fused, form):
    check(DECLINED[form], operands(device))
    assert fused == [0]


def test_float32_is_fused_only_with_tf32(fused):
    for allows_tf32 in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allows_tf32
        tensors = [x.requires_grad_(x.is_floating_point()) for x in operands("cpu", dtype=torch.float32)]
        torch.compile(FORMS["-inf filled"], backend="frontend")(*tensors)
    assert fused == [0, 1]


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_dropout_has_one_mask_in_both_passes_and_in_inference(device, fused):
    """Reentrant checkpointing takes the output from an inference graph. With V = I, that output is the weights."""
    q, k, _, bias, hidden = operands(device, keys=SIZE)
    tensors = q, k, torch.eye(SIZE).expand(k.shape).to(k), bias, hidden
    scoring = lambda s, bias, hidden: s + bias  # noqa: E731
    compiled = torch.compile(attention(scoring, lambda weights: F.dropout(weights, 0.25)), backend="frontend")

    def checkpointed(*leaves):
        torch.manual_seed(1)
        return checkpoint(compiled, *leaves, use_reentrant=True)

    kept = step(checkpointed, tensors)[0] != 0
    assert 0.7 < kept.float().mean() < 0.8
    check(attention(scoring, lambda weights: weights * kept / 0.75), tensors, checkpointed)
    assert fused == [1]


def test_one_trace_serves_changing_sizes_under_checkpointing(device, fused):
    def function(*tensors):
        return checkpoint(FORMS["bias, then a fill"], *tensors, use_reentrant=False)

    compiled = torch.compile(function, backend="frontend", dynamic=True)
    for batch, keys in ((3, 40), (5, 33)):
        check(function, operands(device, batch, keys), compiled)
    assert fused == [1]


def test_a_fused_step_starts_warm(device, fused, monkeypatch, tmp_path):
    monkeypatch.setenv("FRONTEND_CACHE_DIR", str(tmp_path))
    with torch.compiler.config.patch(force_disable_caches=False):
        for _ in range(2):
            torch.compiler.reset()
            check(stacked, operands(device))
    assert fused == [1]  # the second call traced nothing


def test_the_cost_model_decides_and_a_fused_step_stores_no_scores():
    def plans(length, size):
        q = torch.empty(8, 8, length, size, dtype=torch.bfloat16, device="meta", requires_grad=True)
        hidden = torch.empty(length, length, dtype=torch.bool, device="meta")
        found = explain(FORMS["-inf filled"], q, q * 2, q * 3, None, hidden, device="sm_90")
        return [graph for each in found.passes for graph in each.graphs]

    forward, backward = plans(2048, 64)
    assert "sdpa" in forward.plan and "sdpa_backward" in backward.plan and "mask_summary" in backward.plan
    assert forward.workspace_size + backward.workspace_size < 8 * 8 * 2048**2 / 2
    assert not any("sdpa" in graph.plan for graph in plans(64, 512))  # no fused backward pass takes such heads
