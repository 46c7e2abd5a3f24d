"""Graphs and plans in the disk cache. Resetting Dynamo stands for a new process, as nothing else keeps them."""

from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from frontend.runtime import disk_cache
from frontend.torch import backend, compiler, fallbacks, partition, planning


@pytest.fixture
def device(kernel_device, monkeypatch):
    monkeypatch.setattr("frontend.planner.tracing.points_near", lambda *_: ())  # on a GPU too
    return kernel_device


@pytest.fixture(autouse=True)
def work(fresh_compiler, monkeypatch, tmp_path):
    """Counts the graphs that are traced and the runs that are planned, from an empty cache."""
    monkeypatch.setenv("FRONTEND_CACHE_DIR", str(tmp_path))
    counts = Counter()
    for owner, name, key in ((compiler.CompiledPass, "__init__", "traced"), (planning, "plan_traced", "planned")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, _f=original, _key=key, **k: counts.update([_key]) or _f(*a, **k))
    with torch.compiler.config.patch(force_disable_caches=False):
        yield counts


def start(work, function, *arguments, **options):
    """Checks a first call against eager PyTorch, and gives the work that it took."""
    torch.compiler.reset()
    work.clear()
    torch.testing.assert_close(torch.compile(function, backend=backend, **options)(*arguments), function(*arguments))
    return dict(work)


def doubled(x):
    return x * 2


def test_a_training_step_starts_warm(device, work):
    def loss(w, x):
        return torch.special.bessel_j0(x.detach() + 1) * (w * x).sin() * torch.tensor([1.0, 2.0], device=device)

    w, x = (torch.randn(3, 2, device=device, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad(loss(w, x).sum(), (w, x))
    for is_cold in (True, False):
        torch.compiler.reset()
        work.clear()
        partition._fallbacks.clear()
        result = torch.compile(loss, backend=backend)(w, x).sum()
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(result, (w, x), retain_graph=True), expected)
        assert set(work) == ({"traced", "planned"} if is_cold else set())
        assert "aten.special_bessel_j0.default" in fallbacks()


def test_a_plan_is_loaded_for_the_sizes_that_pass_its_guards(device, work):
    def cut(x):
        return x[:40] * 2

    def run(size):
        return start(work, cut, torch.randn(size, device=device), dynamic=True)

    assert [bool(run(size)) for size in (50, 51, 35, 36, 52, 5000)] == [True, False, True, False, False, True]


def test_a_loaded_graph_keeps_the_guards_that_made_its_sizes_equal(device, work):
    def added(x, y):
        return x.flatten() + y.flatten()

    def run(*shapes):
        inputs = [torch.randn(shape, device=device) for shape in shapes]
        with torch.fx.experimental._config.patch(use_duck_shape=False):
            return "traced" in start(work, added, *inputs, dynamic=True)

    assert [run((3, 8), (3, 8)), run((4, 6), (4, 6)), run((4, 6), (6, 4))] == [True, False, True]
    assert fallbacks() == {}


def test_a_loaded_plan_serves_its_whole_class(device, work):
    def joined(x):
        return torch.cat([x * 2, x + 1])

    start(work, joined, torch.randn(50, device=device), dynamic=True)
    torch.compiler.reset()
    work.clear()
    compiled = torch.compile(joined, backend=backend, dynamic=True)
    for size in (51, 60):
        x = torch.randn(size, device=device)
        torch.testing.assert_close(compiled(x), joined(x))
    assert not work


def test_whatever_changes_a_plan_changes_its_key(device, work, monkeypatch):
    x = torch.randn(8, device=device)
    both = {"traced": 1, "planned": 1}
    assert start(work, doubled, x) == both
    assert start(work, lambda x: x * 3, x) == both
    assert start(work, doubled, x.double()) == both
    with torch.compiler.config.patch(force_disable_caches=True):
        assert start(work, doubled, x) == both
    assert not start(work, doubled, x)
    monkeypatch.setattr(disk_cache, "sources", lambda: "another release")
    assert start(work, doubled, x) == both


def test_damaged_and_foreign_entries_are_made_again(device, work):
    x = torch.randn(8, device=device)
    start(work, lambda x: x * 3, x)
    foreign = {path.parent: path.read_bytes() for path in disk_cache.entries("graphs", "plans")}
    start(work, doubled, x)
    for damage in (lambda path, data: data[:-40] + b"\xff" + data[-39:], lambda path, data: foreign[path.parent]):
        for path in disk_cache.entries("graphs", "plans"):
            path.write_bytes(damage(path, path.read_bytes()))
        assert start(work, doubled, x) == {"traced": 1, "planned": 1}
    assert not start(work, doubled, x)


def test_a_plan_follows_its_tuning_records(device, work, monkeypatch):
    backend_type = type(planning.handle_for(device).backend)
    monkeypatch.setattr(backend_type, "time", lambda _, plans: [1.0] * len(plans))
    x = torch.randn(4, 8, device=device)
    assert start(work, lambda x: x.sum(1), x, mode="max-autotune")
    assert not start(work, lambda x: x.sum(1), x, mode="max-autotune")
    (record,) = disk_cache.entries("tuning")
    record.unlink()
    assert start(work, lambda x: x.sum(1), x, mode="max-autotune") == {"planned": 1}


def test_a_loaded_graph_is_guarded_against_inputs_that_overlap(work):
    def update(a, b):
        a.add_(1)
        return b * 2

    for overlaps in ([False], [False, True], [True, False]):
        torch.compiler.reset()
        compiled = torch.compile(update, backend=backend)
        for overlap in overlaps:
            a = torch.zeros(4)
            assert compiled(a, a[:] if overlap else torch.zeros(4)).tolist() == [2 * overlap] * 4


def test_a_float_that_tracing_fixed_is_never_stale(work):
    """The product takes the float as an input, while the activation holds its value."""
    x = torch.randn(4)
    for slope in (0.5, 0.25):
        start(work, lambda x, slope: F.leaky_relu(x, slope) * slope, x, slope, dynamic=True)


def test_autocast_and_custom_operators_are_never_stale(work):
    x = torch.ones(2, 2)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            start(work, lambda x: F.linear(x, x), x)
    for factor in (2, 3):
        with torch.library._scoped_library("warm_start", "FRAGMENT") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            start(work, lambda x: torch.ops.warm_start.scaled.default(x), x)
