"""PyTorch's symbolic sizes as named sizes: one plan for each class, and no planning at a new size."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import frontend as fe
from frontend.planner.tracing import Tracer
from frontend.runtime.capture import Captured
from frontend.torch import backend, compiler, explaining, fallbacks
from frontend.torch.partition import Partition
from frontend.torch.settings import Settings
from frontend.torch.symbols import SymbolicGraph


@pytest.fixture
def device(kernel_device):
    return kernel_device


def check(function, calls, graphs, allowed=()):
    """The calls have sizes of one class, so we plan only when PyTorch's own guards give us a new graph."""
    traced = []
    ours = torch.compile(function, backend=lambda *given: traced.append(None) or backend(*given), dynamic=True)
    for arguments in calls:
        before = len(traced)
        torch.testing.assert_close(ours(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
        assert bool(graphs) == (len(traced) > before)
        graphs.clear()
    assert len(traced) < len(calls)
    assert set(fallbacks()) == set(allowed)


def test_positions_masks_and_a_growing_cache(device, graphs):
    table = torch.randn(64, 8, device=device)

    def step(x, cache):
        past, new = cache.shape[1], x.shape[1]
        positions = torch.arange(past, past + new, device=device)
        keys = torch.cat([cache, x + table[past : past + new]], 1)
        visible = torch.arange(past + new, device=device) <= positions[:, None]
        scores = (x @ keys.transpose(1, 2)).masked_fill(~visible, -1e9) / keys.shape[1]
        return keys, scores.softmax(-1) @ keys + torch.ones(new, 1, device=device), keys[:, -1]

    shapes = [(3, 7), (4, 11), (5, 6)]
    table = nn.Parameter(table, requires_grad=False)
    with torch._dynamo.config.patch(force_parameter_static_shapes=True):
        calls = [[torch.randn(1, n, 8, device=device) for n in lengths] for lengths in shapes]
        for arguments in calls:
            for x in arguments:
                torch._dynamo.mark_static(x, 2)
        check(step, calls, graphs)


def test_images(device, graphs):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 5)).to(device).eval().requires_grad_(False)
    shapes = [(2, 3, 13, 14), (2, 3, 16, 11), (4, 3, 9, 10), (2, 3, 17, 14), (2, 3, 20, 11)]
    check(model, [[torch.randn(shape, device=device)] for shape in shapes], graphs)


def test_both_passes(device, graphs):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(device)
    ours = torch.compile(lambda x: model(x).square().mean(), backend="frontend", dynamic=True)
    for number, shape in enumerate([(3, 7, 8), (5, 11, 8), (2, 9, 8)]):
        x = torch.randn(shape, device=device)
        losses = ours(x), model(x).square().mean()
        torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))
        assert bool(graphs) == (number == 0)
        graphs.clear()
    assert fallbacks() == {}


def test_attention_and_a_loss_in_both_passes(device, graphs):
    table = nn.Embedding(11, 32).to(device)

    def loss(ids):
        x = table(ids).unflatten(2, (2, 16)).transpose(1, 2)
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy((y[:, :-1] @ table.weight.T).flatten(0, 1), ids[:, 1:].flatten())

    ours = torch.compile(loss, backend="frontend", dynamic=True)
    for number, shape in enumerate([(3, 7), (4, 9)]):
        ids = torch.randint(11, shape, device=device)
        actual, expected = ((y, *torch.autograd.grad(y, table.weight)) for y in (ours(ids), loss(ids)))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        assert bool(graphs) == (number == 0)
        graphs.clear()
    assert fallbacks() == {}


def test_a_view_splits_a_size_that_changes(device, graphs):
    calls = [[torch.randn(n, device=device)] for n in (18, 30, 24)]
    check(lambda x: x.view(2, -1).sum(0).sin().sum() + x.view(-1, 3).amax(), calls, graphs)


def test_a_view_that_may_not_divide_its_size_falls_back_alone(device, graphs):
    calls = [[torch.randn(n, device=device)] for n in (19, 31)]
    check(lambda x: x[1:].sin().view(2, -1).sum(0), calls, graphs, allowed=["aten.view.default"])


def test_labels_that_have_as_many_rows_as_the_logits(device, graphs):
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())

    shapes = [((3, 7), (3, 7)), ((4, 6), (4, 6)), ((4, 6), (6, 4))]
    calls = [(torch.randn(*a, 5, device=device), torch.randint(5, b, device=device)) for a, b in shapes]
    check(loss, calls, graphs)


def patches(x):
    return F.avg_pool2d(x, 4).flatten(2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, mask: patches(x) * mask, [[(1, 1, 13, 21), (15,)], [(1, 1, 17, 18), (16,)]]),
        (lambda x: x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2), [[(1, 1, 8, 12)], [(1, 1, 10, 14)]]),
        (lambda x: x.reshape(x.shape[0] // 4, 4, x.shape[1] // 2, 2).sum((1, 3)), [[(8, 12)], [(12, 10)]]),
        (lambda x: torch.cat([part.sin() for part in x.split(16)]), [[(37,)], [(41,)]]),
    ],
    ids=["a mask for each patch", "a skip connection", "whole patches", "a fixed number of parts"],
)
def test_sizes_that_only_a_guard_makes_equal(device, graphs, function, shapes):
    check(function, [[torch.randn(shape, device=device) for shape in call] for call in shapes], graphs)


def test_a_fixed_number_of_patches(device):
    def function(x):
        return patches(x) + torch.arange(6, device=device)

    ours = torch.compile(function, backend="frontend", dynamic=True)
    for x in (torch.randn(1, 1, 8, 12, device=device), torch.randn(1, 1, 13, 9, device=device)):
        torch.testing.assert_close(ours(x), function(x))
    assert fallbacks() == {}


def test_positions_are_resized_to_the_number_of_patches(device, graphs):
    table = nn.Parameter(torch.randn(1, 1, 3, 3, device=device), requires_grad=False)
    calls = [[torch.randn(1, 1, *shape, device=device)] for shape in [(5, 7), (6, 9)]]
    check(lambda x: x + F.interpolate(table, x.shape[2:]), calls, graphs)


def test_windows_diagonals_and_masks(device, graphs):
    def function(x, rows):
        placed = x.masked_scatter(x[:, :1] > 0, rows)
        return F.adaptive_avg_pool1d(x, 3), x.unfold(1, 3, 2) + 1, placed.diagonal_scatter(x.diagonal(-1) * 2, -1)

    calls = [[torch.randn(m, n, device=device), torch.randn(m, n, device=device)] for m, n in [(5, 7), (6, 10)]]
    check(function, calls, graphs)


def test_work_on_the_cpu_pins_no_size_of_a_graph_for_a_gpu():
    def function(x, lengths):
        return x + torch.scalar_tensor(x.shape[0]), lengths * lengths.shape[0] ** 0.5 + 1

    traced = make_fx(function, tracing_mode="symbolic")(torch.empty(9), torch.empty(9))
    for node in traced.graph.nodes:
        if node.name in ("x_1", "add"):
            node.meta["val"].fake_device = torch.device("cuda", 0)
    symbolic, gpu = SymbolicGraph(traced.graph), fe.create_handle("sm_90").backend

    def partition(sizes):
        planner = explaining._PlannerFor(list(sizes), Settings.current(False), Captured(), gpu)
        return Partition(symbolic.with_sizes(sizes, compiler.is_translated), planner)

    planned = Tracer(symbolic.bounds, partition).at((9,))
    assert planned.region.holds(12) and len(planned.result.runs) == 1
    assert set(planned.result.fallbacks) >= {"aten.mul.Tensor", "aten.add.Tensor"}
    assert "aten.scalar_tensor.default" not in planned.result.fallbacks


def test_updates_in_place(device):
    def step(cache, position, rows):
        old = cache.sum(1)
        cache.index_copy_(1, position, rows)
        position += 1
        return old * cache.sum(1)

    ours = torch.compile(step, backend="frontend", dynamic=True)
    for length in (9, 13):
        given = torch.randn(2, length, 8), torch.tensor([3]), torch.randn(2, 1, 8)
        actual, expected = ([x.to(device, copy=True) for x in given] for _ in range(2))
        torch.testing.assert_close((ours(*actual), actual), (step(*expected), expected), rtol=1e-4, atol=1e-4)
    assert fallbacks() == {}


def test_floats_that_change_are_passed_by_value(device, graphs):
    x = torch.randn(5, 7, device=device)
    check(lambda x, scale: (x * scale).sin(), [(x, scale) for scale in (0.5, 1.25, -3.0)], graphs)


def test_an_integer_that_turns_negative(device):
    ours, x = torch.compile(lambda x, n: x * n, backend="frontend", dynamic=True), torch.randn(6, device=device)
    for n in (3, -3, 0, 5):
        torch.testing.assert_close(ours(x, n), x * n)
    assert "negative" in fallbacks()["aten.mul.Tensor"]


def test_an_integer_as_an_exponent(device):
    ours, x = torch.compile(lambda x, n: x * 2**n, backend="frontend", dynamic=True), torch.randn(6, device=device)
    for n in (3, 5):
        torch.testing.assert_close(ours(x, n), x * 2**n)
    assert fallbacks() == {}


def test_an_operator_of_pytorch_gets_the_sizes_of_each_call(device, graphs):
    def function(x):
        return torch.fft.rfft(x.exp(), 2 * x.shape[0] + 1).abs().sin()

    calls = [[torch.randn(n, device=device)] for n in (17, 40, 64)]
    ours = torch.compile(function, backend="frontend", dynamic=True)
    for (x,) in calls:
        torch.testing.assert_close(ours(x), function(x), rtol=1e-3, atol=1e-3)


def test_a_size_whose_value_is_needed_gets_a_plan_of_its_own(device):
    def function(x):
        return F.avg_pool2d(x, (1, x.shape[3] // 2)) * x.shape[2] ** 0.5

    ours = torch.compile(function, backend="frontend", dynamic=True)
    for shape in [(1, 1, 5, 6), (1, 1, 7, 4)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(ours(x), function(x))
    assert fallbacks() == {}


@pytest.mark.gpu
def test_replayed_steps_give_results_of_their_own_and_see_new_weights():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))).cuda().requires_grad_(False)
    ours, x, kept = torch.compile(model, backend="frontend"), torch.randn(8, 32, device="cuda"), []
    for step in range(40):
        model[-1].bias.add_(1)
        y = ours(x)
        torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)
        kept += [(y, y.clone())] if step % 15 == 0 else []
    assert all(torch.equal(*pair) for pair in kept)
