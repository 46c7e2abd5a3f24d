"""Special values, integers and type promotion, against eager PyTorch on the same device."""

import pytest
import torch
from torch import inf, nan
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from frontend.torch import fallbacks
from tests.torch.conftest import close_to

SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 4.0, -2.5]
FLOATS = {
    "pow": lambda x, y: [x**exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)] + [x**y, 2**x],
    "arithmetic": lambda x, y: [x + y, x - y, x * y, x / y, -x, x.abs(), torch.add(x, y, alpha=0), 0 - x, x * 0],
    "roots": lambda x, y: [x.sqrt(), x.rsqrt(), x.reciprocal(), x.log(), x.exp(), x.tanh(), x.sigmoid()],
    "angles": lambda x, y: [y.asin(), y.acos(), y.atan(), x.atan2(y), y.exp2(), y.log2(), y.log10()],
    "hyperbolic": lambda x, y: [y.sinh(), y.cosh(), y.asinh(), y.acosh(), y.atanh()],
    "activations": lambda x, y: [F.leaky_relu(x, 0.0), F.leaky_relu(x, -2), F.hardswish(x), F.hardsigmoid(x)],
    "rounding": lambda x, y: [x.floor(), x.ceil(), x.round(), x.trunc(), x.sign(), x // y, x.fmod(y), x.isinf()],
    "near_zero": lambda x, y: [x.log1p(), x.expm1(), (x * 1e-6).log1p() * 1e6, (x * 1e-6).expm1() * 1e6],
    "conversion": lambda x, y: [z for w in (x, x * 1e9, x.double() * 4e18) for z in (w.int(), w.long())],
    "counting": lambda x, y: [y.histc(4, -1, 1), (x * y).histc(7, -2.5, 4)],
    "searching": lambda x, y: [torch.bucketize(x, y.sort()[0]), torch.searchsorted(y.sort()[0][:6], x, right=True)],
    "comparisons": lambda x, y: [x == y, x != y, x < y, x >= y, x.bool(), torch.where(x > 0, x, y), ~x.logical_and(y)],
}
# PyTorch's devices disagree on which of two equal zeros these return.
EXTREMES = {
    "clamp": lambda x, y: [x.clamp(-1, 1), x.clamp(2, 1), x.clamp(y), x.clamp_max(y), F.relu6(x), x.relu()],
    "maximum": lambda x, y: [x.maximum(y), x.minimum(y), (x + y).amax(0)],
    "order": lambda x, y: [*y.sort(stable=True), *(x + y).min(0), (x * y).argmax(1), y.cumsum(0), x % y, x.any(1)],
}
INTEGERS = {
    "arithmetic": lambda a, b: [a + b, a * b, a * 3, a + True, torch.add(a, a, alpha=2), a / 2, a * 0.5, a.sum(0)],
    "comparisons": lambda a, b: [a == b, a < b, a >= 1, a > 0.5, (a > 0) & ~(b > 0), (a > 0) ^ (b > 0)],
    "selection": lambda a, b: [torch.where(a > b, a, b), torch.where(a > b, 1.5, -inf), a.masked_fill(a > b, 1)],
    "bits": lambda a, b: [a & b, a | b, a ^ b, ~a, a.cumsum(0), a.all(), a.max(), (a + 0) // 3, (a + 0) % 3],
    "conversion": lambda a, b: [a.to(torch.int8), a.float(), a.bool(), a.sum(dtype=torch.int32), torch.cat([a, b.T])],
}


def check(function, *inputs, signs=False):
    actual = torch.compile(function, backend="frontend", fullgraph=True)(*inputs)
    for got, expected in zip(actual, function(*inputs), strict=True):
        torch.testing.assert_close(got, expected, equal_nan=True)
        if signs:
            assert torch.equal(got[expected == 0].signbit(), expected[expected == 0].signbit())
    assert fallbacks() == {}


@pytest.mark.parametrize("name", FLOATS | EXTREMES)
def test_special_values(device, name):
    x = torch.tensor(SPECIAL, device=device)
    check((FLOATS | EXTREMES)[name], x[:, None].clone(), x, signs=name in FLOATS)


def test_signs_of_zero_on_the_cpu():
    x = torch.tensor([[-0.0], [0.0]])
    check(lambda x: [x.relu(), x.clamp(0, 1), x.clamp_max(0), F.relu6(x), x.sum(1), x.mean(1)], x, signs=True)


def test_addmm_does_not_read_an_operand_whose_factor_is_zero(device):
    def function(bad, good):
        return [
            torch.addmm(good, bad, bad, alpha=0, beta=2),
            torch.addmm(bad, good, good, beta=0),
            torch.addmm(bad, bad, bad, alpha=0, beta=0),
        ]

    bad, good = torch.tensor(SPECIAL, device=device).view(3, 3), torch.ones(3, 3, device=device)
    actual = torch.compile(function, backend="frontend")(bad, good)
    assert [y.unique().tolist() for y in actual] == [[2], [3], [0]]
    assert fallbacks() == {}


def test_max_pool_picks_the_last_nan_in_both_passes(device):
    def step(pool):
        y, indices = pool(x, 3, 2, 1, return_indices=True)
        return y, indices, *torch.autograd.grad(y, x, torch.ones_like(y))

    x = torch.tensor([nan, -inf, -inf, 1.0], device=device)[torch.randint(4, (2, 3, 7, 6))].requires_grad_()
    pool = torch.compile(lambda *arguments, **keywords: F.max_pool2d(*arguments, **keywords), backend="frontend")
    torch.testing.assert_close(step(pool), step(F.max_pool2d), equal_nan=True)
    assert fallbacks() == {}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64])
def test_integers_are_exact_and_wrap_around(device, dtype):
    a = torch.tensor([0, 1, -1, 127, -128, 2**53 + 1, 2**63 - 1], device=device).to(dtype)
    check(lambda a, b: [y for each in INTEGERS.values() for y in each(a, b)], a[:, None].clone(), a[None].clone())


def test_a_number_is_compared_in_the_type_of_the_tensor(device):
    x = torch.tensor([0.1, 0.2], device=device, dtype=torch.bfloat16)
    check(lambda x: [x == 0.1, x > 0.1, x.sum(dtype=torch.float32)], x)


def test_constants(device):
    def function(x):
        positions = torch.arange(2, 8, 2, device=device)
        mask = positions[:, None] >= positions
        return [torch.where(mask, x, -inf) + torch.full((3,), 2, device=device), positions + 1, mask.new_ones(2)]

    check(function, torch.randn(3, 3, device=device))


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d(8), torch.nn.LayerNorm(8), torch.nn.GroupNorm(2, 8)], ids=str)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_norm_with_float32_parameters_keeps_its_statistics_in_float32(norm, is_checkpointed):
    """A mean of 20 that is rounded to bfloat16 would put the gradients off by percents."""
    x, dy = (torch.randn(6, 8) + 20).bfloat16().requires_grad_(), torch.randn(6, 8).bfloat16()
    ours = torch.compile(
        lambda x: checkpoint(norm, x, use_reentrant=False) if is_checkpointed else norm(x), backend="frontend"
    )
    (actual,) = torch.autograd.grad(ours(x), x, dy)
    (expected,) = torch.autograd.grad(norm(x.float()), x, dy.float())
    close_to(actual, expected, 0.01)


def test_the_gradient_of_index_fills_value_counts_each_index_once(device):
    x, value = torch.zeros(2, 5, device=device), torch.tensor(1.0, device=device, requires_grad=True)
    filled = torch.compile(torch.index_fill, backend="frontend")(x, 1, torch.tensor([1, 1, 3], device=device), value)
    assert torch.autograd.grad(filled.sum(), value)[0].item() == 4
