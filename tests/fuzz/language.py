"""Adds the operations of language models to a case."""

import math

import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.ir.sizes import is_fixed
from tests.fuzz.bounds import TORCH_TYPES, Bound, largest
from tests.fuzz.norms import formula
from tests.ops import language_references as references

PLAIN = dict(exact=True, finite=True)


def leaves(case, *operands):
    return [bound.value.clone().requires_grad_() for bound in case.computing(*operands, is_floating=True)[2:]]


def tensors(*operands):
    return [None if known is None else known.tensor for known in operands]


def rope(case):
    shape = (*case.shape(case.pick(1, 2, 3))[1:], 2 * case.size(16))
    x = case.operand(shape, lambda known: is_fixed(known.shape[-1]) and known.shape[-1] % 2 == 0, **PLAIN)
    half = case.pick(x.shape[-1] // 2, case.size(x.shape[-1] // 2))
    settings = dict(rope_dim=2 * half, trailing=case.chance(0.5), interleaved=case.chance(0.5))
    settings["output_scale"] = case.pick(1.0, 0.5)
    operands = [x, *(case.shaped((*case.broadcastable(x.shape)[:-1], half), **PLAIN) for _ in range(2))]
    values, name = leaves(case, *operands), case.pick("rope", "rope_backward")
    y = references.rope(*values, **settings)
    expected = [y] if name == "rope" else torch.autograd.grad(y, values[0], values[0].detach())
    formula(case, [getattr(case.graph, name)(*tensors(*operands), fe.Rope_attributes(**settings))], expected, operands)


def causal_conv1d(case):
    shape = case.pick(case.shape(3), (*case.shape(2), 1))
    x = case.operand(shape, lambda known: len(known.shape) == 3, **PLAIN)
    (batch, channels, _), width = x.shape, case.pick(1, 2, 3, 4, 4, 9)
    case.require(case.actual(channels))
    weight, bias = case.shaped((channels, width), **PLAIN), case.pick(None, (channels,))
    bias = bias and case.shaped(bias, **PLAIN)
    kind, activation = case.pick("forward", "backward", "update"), case.pick("identity", "silu")
    attributes, operands = fe.Causal_conv1d_attributes(activation=activation), [x, weight, *filter(None, [bias])]
    if kind == "forward":
        y = case.graph.causal_conv1d(*tensors(x, weight, bias), attributes)
        expected = references.causal_conv1d(*leaves(case, *operands), activation=activation)
        return formula(case, [y], [expected], operands, terms=width**2)
    other = case.shaped(x.shape if kind == "backward" else (batch, channels, max(1, width - case.pick(0, 1))), **PLAIN)
    first, *values = leaves(case, other, *operands)
    if kind == "backward":
        results = case.graph.causal_conv1d_backward(*tensors(other, x, weight, bias), attributes)
        expected = torch.autograd.grad(references.causal_conv1d(*values, activation=activation), values, first)
        terms = width**2 * first.numel() / first.shape[1]
        return formula(case, results[: len(values)], expected, [other, *operands], terms=terms)
    joined, kept = torch.cat([first, values[0]], 2), first.shape[2]
    y = references.causal_conv1d(joined, *values[1:], activation=activation)[..., kept:]
    results = case.graph.causal_conv1d_update(*tensors(x, other, weight, bias), attributes)
    formula(case, results, [y, joined[..., -kept:]], [other, *operands], terms=width**2)


def targets(case, rows, classes):
    """Labels, some of them ignored, the loss's settings, and its gradient."""
    settings = dict(reduction=case.pick("mean", "sum", "none"), ignore_index=case.pick(-100, 0))
    settings["label_smoothing"], shape = case.pick(0.0, 0.0, 0.25), case.pick(rows or (1,), (*rows, 1))
    case.require(count := case.actual(classes))
    given = case.numbers().integers(-1, count, case.actual(shape))
    given[given < 0] = settings["ignore_index"]
    labels = case.input(given, case.pick(Type.INT32, Type.INT64), shape)
    return labels, settings, case.integers(shape if settings["reduction"] == "none" else (1,))


def cross_entropy(case):
    x = case.operand(**PLAIN)
    labels, settings, dloss = targets(case, x.shape[:-1], x.shape[-1])
    attributes, is_backward = fe.Cross_entropy_attributes(**settings), case.chance(0.5)
    logits, *weights = leaves(case, x, *[dloss] * is_backward)
    loss = references.cross_entropy(logits, labels.bound.value, **settings)
    if is_backward:
        dx = case.graph.cross_entropy_backward(*tensors(dloss, x, labels), attributes)
        return formula(case, [dx], torch.autograd.grad(loss, logits, weights), [x, dloss], terms=logits.shape[-1])
    result = case.graph.cross_entropy(*tensors(x, labels), attributes)
    formula(case, [result], [loss], [x], terms=logits.numel())


def linear_cross_entropy(case):
    """The operands are few small integers, so the logits are exact in every type, and only their gradient rounds."""
    rows, depth, classes = (case.extent(64), *case.pick((), (2,))), case.size(16), case.extent(24, 0.2)
    x, weight, bias = case.integers((*rows, depth)), case.integers((classes, depth)), case.pick(None, (classes,))
    bias = bias and case.integers(bias)
    labels, settings, dloss = targets(case, rows, classes)
    operands, dloss = [x, weight, *filter(None, [bias])], case.pick(None, dloss, dloss)
    arithmetic, epsilon, *_ = case.computing(*operands, *filter(None, [dloss]), is_floating=True)
    values = leaves(case, *operands)
    logits = torch.nn.functional.linear(*values)
    loss = references.cross_entropy(logits, labels.bound.value, **settings)
    attributes = fe.Linear_cross_entropy_attributes(**settings, stored_bytes=case.pick(0, 2**10, 2**30))
    given = tensors(x, weight, bias, labels)
    results = case.graph.linear_cross_entropy(*given, attributes.set_allow_tf32(False), *tensors(dloss))
    noise = 16 * epsilon * (largest(logits.abs()) + 1 + math.sqrt(logits.numel()))
    case.result(results[0], Bound.around(loss, noise * (1 + loss.abs())), arithmetic, arithmetic)
    if dloss:
        dlogits, *expected = torch.autograd.grad(loss, [logits, *values], dloss.bound.value)
        is_narrow = x.dtype is weight.dtype and x.dtype in (Type.HALF, Type.BFLOAT16)
        rounding = dlogits.abs() * (torch.finfo(TORCH_TYPES[x.dtype]).eps if is_narrow else 0)
        sizes = [value.detach().abs().requires_grad_() for value in values]
        spread = [*torch.autograd.grad(torch.nn.functional.linear(*sizes), sizes, rounding + 2 * noise)]
        if attributes.stored_bytes < 2**30:  # the weight's gradient is also rounded after each of up to 3 early chunks
            spread[1] += torch.autograd.grad(torch.nn.functional.linear(*sizes), sizes[1], rounding)[0]
        for tensor, value, error in zip(results[1:], expected, spread, strict=False):
            case.result(tensor, Bound.around(value, error), arithmetic)


def sample(case):
    """A row whose winner or whose top-p cut is too close to call may give any token."""
    x, seed, offset = case.operand(**PLAIN), case.rng.getrandbits(40), case.pick(0, 7)
    settings = dict(temperature=case.pick(0.0, 0.5, 1.0, 4.0), top_k=case.pick(None, None, 1, 5))
    settings["top_p"], (logits,) = case.pick(1.0, 1.0, 0.7), leaves(case, x)
    case.require(count := logits.shape[-1])
    tensor = case.graph.sample(x.tensor, seed, offset, fe.Sample_attributes(**settings))
    if settings["temperature"] == 0:
        return case.result(tensor, Bound.around(logits.argmax(-1, keepdim=True)), Type.INT32, Type.INT32)
    scores, _, room = references.sampling_scores(logits, seed, offset, **settings)
    scores = scores.where(room > 0, -torch.inf)
    rivals = (scores > scores.amax(-1, keepdim=True) - 1e-3).sum(-1, keepdim=True)
    is_close = (rivals > 1) | (room.abs() < 1e-5).any(-1, keepdim=True)
    expected = Bound.around(references.sample(logits, seed, offset, **settings), is_close * count)
    case.result(tensor, expected, Type.INT32, Type.INT32)
