"""A linear layer with cross entropy, as causal language models spell it; and outputs that get no gradient."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from frontend.torch import compiler, fallbacks, linear_loss, planning, tangents
from tests.torch.conftest import close_to

BATCH, LENGTH, WIDTH, CLASSES = 2, 12, 8, 40


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr(linear_loss, "MIN_BYTES", 0)
    monkeypatch.setattr(tangents, "MIN_BYTES", 64)


@pytest.fixture
def translated(monkeypatch):
    """The operators and the inputs of every run that is translated."""
    found, translate = [], planning.Translation

    def noting(run, *arguments):
        translation = translate(run, *arguments)
        found.extend([*(str(node.target) for node in run), *(node.name for node in translation.inputs)])
        return translation

    monkeypatch.setattr(planning, "Translation", noting)
    return found


def model(ids, table, bias, reduction="mean", between=lambda logits: logits, head=F.linear):
    """The weights are tied, and the last label of each sequence is ignored."""
    logits = head(F.embedding(ids, table).tanh(), table, bias)
    labels = F.pad(ids, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(between(logits).float().view(-1, CLASSES), labels.view(-1), reduction=reduction), logits


def operands(device, dtype=torch.float32, length=LENGTH):
    table, bias = (
        torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in [(CLASSES, WIDTH), CLASSES]
    )
    return torch.randint(CLASSES, (BATCH, length), device=device), table, bias


def check(function, compiled, inputs, share=1e-5, scale=3.0, autocast=None):
    """Two backward passes through one graph, with a loss that is scaled afterwards."""
    outcomes, leaves = [], [x for x in inputs if x is not None and x.requires_grad]
    for run in (function, compiled):
        with torch.autocast(inputs[0].device.type, autocast, enabled=bool(autocast)):
            loss = run(*inputs)
        first = torch.autograd.grad(loss * scale, leaves, retain_graph=True)
        outcomes.append([loss, *first, *torch.autograd.grad(loss * (scale / 7), leaves)])
    for expected, actual in zip(*outcomes, strict=True):
        assert actual.dtype == expected.dtype
        close_to(actual, expected, share)


def compiled(function, **options):
    return torch.compile(function, backend="frontend", fullgraph=True, **options)


FUSED = "frontend.linear_loss.default"


@pytest.mark.parametrize(
    ("dtype", "autocast", "options"),
    [
        (torch.float32, None, dict(reduction="sum", head=lambda x, w, b: x @ w.t().contiguous())),
        (torch.bfloat16, None, {}),
        (torch.float32, torch.float16, {}),
    ],
)
def test_the_loss_alone_saves_no_logits(device, translated, dtype, autocast, options):
    def loss(*inputs):
        return model(*inputs, **options)[0]

    ids, table, bias = operands(device, dtype)
    share = 2e-2 if autocast or dtype == torch.bfloat16 else 1e-5
    check(loss, compiled(loss), (ids, table, None if options else bias), share, 1000.0, autocast)
    assert FUSED in translated and "aten.mm.default" not in translated and fallbacks() == {}


def test_changing_lengths_frozen_weights_and_no_grad(device, translated):
    def loss(x, labels, weight):
        return F.cross_entropy(F.linear(x, weight), labels, ignore_index=3)

    weight, function = torch.randn(CLASSES, WIDTH, device=device), compiled(loss)
    for rows in (20, 33):
        x, labels = torch.randn(rows, WIDTH, device=device, requires_grad=True), torch.arange(rows, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(labels, 0)
        check(loss, function, (x, labels, weight))
    assert torch.autograd.grad(function(x, torch.full_like(labels, 3), weight), x)[0].count_nonzero() == 0
    with torch.no_grad():
        close_to(function(x, labels, weight), loss(x, labels, weight), 1e-5)
    assert FUSED in translated and "aten.mm.default" not in translated and fallbacks() == {}
    if device == "cpu":
        with pytest.raises(IndexError):
            function(x, labels + CLASSES, weight)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, dy: -dy)


@pytest.mark.parametrize(
    "loss",
    [
        lambda *inputs: model(*inputs, between=Reversed.apply)[0],
        lambda *inputs: model(*inputs, between=torch.Tensor.half)[0],
        lambda *inputs: (lambda loss, logits: loss + logits.square().mean())(*model(*inputs)),
    ],
)
def test_other_uses_of_the_logits_are_kept(device, translated, loss):
    check(loss, compiled(loss), operands(device), 1e-3)
    assert FUSED not in translated


def test_pytorch_can_run_the_operator(device, monkeypatch):
    def loss(*inputs):
        return model(*inputs)[0]

    monkeypatch.setattr(compiler, "build_together", lambda _: 1 / 0)
    check(loss, compiled(loss), operands(device))
    assert FUSED in fallbacks()


def test_returned_logits_need_no_zeros_and_may_get_a_gradient(device, translated):
    def loss(run, uses, *inputs):
        return sum(result.square().mean() for result, is_used in zip(run(*inputs), uses, strict=True) if is_used)

    function = compiled(model, dynamic=True)
    for uses, length in [((True, False), LENGTH), ((True, False), LENGTH + 1), ((True, True), LENGTH)]:
        check(partial(loss, model, uses), partial(loss, function, uses), operands(device, length=length))
        assert ("tangents_2" in translated) is uses[1]
    assert fallbacks() == {}


def test_missing_tangents_are_zeros_where_pytorch_runs_the_pass(device, monkeypatch):
    function, inputs = compiled(model), operands(device)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (traced,) = torch.autograd.grad(function(*inputs)[0], inputs[1])
    close_to(traced, torch.autograd.grad(model(*inputs)[0], inputs[1])[0], 1e-5)
    monkeypatch.setattr(compiler, "build_together", lambda _: 1 / 0)
    check(lambda *xs: model(*xs)[1].sum(), lambda *xs: function(*xs)[1].sum(), inputs)
    check(lambda *xs: model(*xs)[0], lambda *xs: function(*xs)[0], inputs)
