"""What is updated in place, read where it lies, recomputed, or never stored."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from frontend.torch import fallbacks


def compiled(function, **keywords):
    return torch.compile(function, backend="frontend", fullgraph=True, **keywords)


def check_updates(function, make):
    """Calls it twice, and compares the results and the updated arguments."""
    ours, outcomes = compiled(function), []
    for run in (ours, function):
        torch.manual_seed(0)
        arguments = make()
        outcomes.append([run(*arguments), run(*arguments), arguments])
    torch.testing.assert_close(*outcomes)


def test_a_cache_is_updated_in_place(device, graphs):
    def step(cache, length, row):
        cache.index_copy_(1, length, row)
        length += 1
        return cache.sum(1), length

    def make():
        return torch.randn(2, 9, 8, device=device), torch.tensor([3], device=device), torch.randn(2, 1, 8).to(device)

    check_updates(step, make)
    (run,) = graphs
    scatter = next(node for node in run.compilation.declaration.lowered().nodes if node.op.label == "scatter")
    assert scatter.outputs[0].in_place_of is scatter.inputs[0]
    assert fallbacks() == {}


def test_a_cache_that_starts_empty_cuts_no_graph(device, graphs):
    def step(x):
        return torch.cat([torch.tensor([], device=device), x.sin()], -2).cos()

    x = torch.randn(2, 3, 4, device=device)
    torch.testing.assert_close(compiled(step)(x), step(x))
    assert len(graphs) == 1 and fallbacks() == {}


def swap(a, b):
    old = a.clone()
    a.copy_(b.t())
    b.copy_(old)
    return old


def read_by_pytorch_later(a, b):
    later = torch.linalg.solve_triangular(a, b.exp(), upper=True, unitriangular=True)
    a.mul_(2)
    return later


def result_is_no_alias(a, b):
    new = a + b
    a.copy_(new)
    return new


def read_through_views_of_pytorch(a, b):
    old = a.view(torch.int32) + 1, b.unbind()[0].unfold(0, 2, 2).sum(1)
    a.add_(1)
    b.mul_(3)
    return old


UPDATES = [
    swap,
    read_by_pytorch_later,
    read_through_views_of_pytorch,
    result_is_no_alias,
    lambda a, b: a.copy_(a.flip(0) + b.zero_()).sum(),
]


@pytest.mark.parametrize("function", UPDATES)
def test_old_values_are_read_before_an_update(device, function):
    check_updates(function, lambda: [torch.randn(4, 4, device=device) for _ in range(2)])


@pytest.mark.parametrize("part", [lambda x: x[1:], lambda x: x[::2]], ids=["misaligned", "with gaps"])
def test_an_update_reaches_any_layout(device, part):
    x, expected = (torch.arange(9.0, device=device) for _ in range(2))
    compiled(lambda x: x.add_(1).sum())(part(x))
    part(expected).add_(1)
    torch.testing.assert_close(x, expected)
    assert fallbacks() == {}


def test_a_view_of_a_detached_result_needs_no_gradient():
    results = compiled(lambda x: (y := x.exp(), y.detach().view(-1)))(torch.randn(4, 4, requires_grad=True))
    assert [each.requires_grad for each in results] == [True, False]


def test_autograd_sees_an_update():
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    y = (x * weight).sum()
    compiled(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_expanded_inputs_and_results(device, dynamic):
    def function(x, y):
        return x * y, y.sin().expand(3, -1, -1)

    row, y = torch.randn(6, device=device), torch.randn(4, 5, device=device, requires_grad=True)
    weights, ours = (
        [torch.randn(shape, device=device) for shape in [(4, 5), (3, 4, 5)]],
        compiled(function, dynamic=dynamic),
    )
    for x in (row[:5].expand(4, 5), row[1:].expand(4, 5)):
        actual, expected = ((*ys, *torch.autograd.grad(ys, y, weights)) for ys in (ours(x, y), function(x, y)))
        torch.testing.assert_close(actual, expected)


def test_the_backward_pass_recomputes_pointwise_values(device):
    def function(x):
        return F.gelu(x.cos() * 2).sin()

    x, saved = torch.randn(64, 64, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(function)(x)
    assert sum(each.numel() for each in saved) == x.numel()
    torch.testing.assert_close(*(torch.autograd.grad(each, x, x) for each in (y, function(x))), rtol=1e-4, atol=1e-4)


def test_kernels_compute_large_constants(device, graphs):
    def function(x):
        positions = torch.arange(300, device=device)
        mask = (positions[:, None] >= positions) & torch.ones_like(x, dtype=torch.bool).triu(-7)
        return torch.where(mask, x, torch.full_like(x, 2)) + torch.arange(90000, device=device).view(300, 300)

    x = torch.randn(300, 300, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x))
    (run,) = graphs
    assert max(array.size for array in run.compilation.declaration.constants.values()) <= 300
    assert fallbacks() == {}


@pytest.mark.gpu
def test_an_element_of_a_tensor_on_the_host():
    x, scales = torch.randn(8, device="cuda"), torch.tensor([2.0, 3.0])
    torch.testing.assert_close(compiled(lambda x, scales: (x * scales[1]).abs())(x, scales), (x * 3).abs())


def recomputed_from_the_input(weight, x):
    y = weight * x.exp()
    x.add_(1)
    return y


def recomputed_from_a_view(weight, x):
    y = weight @ x.clone().t() + weight * x[1].cos()
    x.zero_()
    return y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [recomputed_from_the_input, recomputed_from_a_view, lambda w, x: x.mul_(w).sin()])
def test_gradients_come_from_the_values_before_an_update(device, function, dynamic):
    weight, x = torch.randn(4, 4, device=device, requires_grad=True), torch.randn(4, 4, device=device)
    runs = compiled(function, dynamic=dynamic), function
    actual, expected = (torch.autograd.grad(run(weight, x.clone()).sum(), weight) for run in runs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first", [8, 6], ids=["apart", "overlapping"])
def test_inputs_that_overlap_otherwise_in_a_later_call(device, first):
    def function(a, b):
        before = b * 2
        a.add_(1)
        return before, a + b

    ours = compiled(function)
    for start in (first, 4, 8, 0, 2):
        x, y = (torch.arange(16.0, device=device) for _ in range(2))
        actual, expected = ours(x[:8], x[start:][:8]), function(y[:8], y[start:][:8])
        torch.testing.assert_close((actual, x), (expected, y))


def test_inputs_that_grow_into_each_other_at_the_same_addresses(device):
    def function(a, b):
        a.add_(1)
        return b * 2

    ours, (x, y) = compiled(function, dynamic=True), (torch.arange(16.0, device=device) for _ in range(2))
    ours(*(torch.zeros(9, device=device)[start:][:3] for start in (2, 5)))
    for length in (4, 7):
        actual, expected = (run(z[2:][:length], z[8:][:length]) for run, z in ((ours, x), (function, y)))
        torch.testing.assert_close((actual, x), (expected, y))


def test_a_zero_tensor_without_memory():
    zeros, y = torch._efficientzerotensor(4), torch.randn(4)
    torch.testing.assert_close(compiled(lambda x, y: x * 2 + y)(zeros, y), y)


def test_a_weight_may_be_swapped_between_calls_and_between_the_passes(device):
    weight, x = torch.nn.Parameter(torch.randn(4, 4, device=device)), torch.randn(4, 4, device=device).requires_grad_()
    ours, values = compiled(lambda x: x @ weight), torch.randn(17, device=device)
    aligned, misaligned = values[:16].view(4, 4), values[1:].view(4, 4)
    for other in (aligned, misaligned, aligned.t(), aligned._neg_view(), aligned):
        weight.data = aligned.clone()
        y = ours(x)
        torch.testing.assert_close(y, x @ aligned)
        weight.data = other
        torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], x @ other.t())


def test_a_saved_tensor_dies_at_its_last_use():
    alive = []

    @torch.library.custom_op("frontend_tests::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        alive.append([not each.expired() for each in saved])
        return x.clone()

    probe.register_fake(torch.empty_like)
    probe.register_autograd(lambda _, gradient: probe(gradient))

    def pack(x):
        saved.append(StorageWeakRef(x.untyped_storage()))
        return x

    x, saved = torch.randn(8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        y = compiled(lambda x: probe(x).sin())(x)
    y.sum().backward()
    assert alive[-1] == [False]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_only_view_of_a_result_is_a_plain_tensor(device, dynamic):
    def function(x):
        y, z = x.exp(), x.sin()
        return y.t().unsqueeze(0), x.cos()[1:], z, z.t()

    x = torch.randn(5, 7, device=device)
    results, expected = compiled(function, dynamic=dynamic)(x), function(x)
    torch.testing.assert_close(results, expected)
    assert [each.stride() for each in results] == [each.stride() for each in expected]
    assert not results[0]._is_view() and results[3]._base is results[2]


def test_autograd_sees_an_update_of_a_result_whose_view_is_saved():
    def function(x, w):
        y = x @ w
        return y, y.t() @ x

    y, z = compiled(function)(*(torch.randn(4, 4, requires_grad=True) for _ in range(2)))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()
