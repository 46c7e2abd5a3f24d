"""A training step saves a few flat tensors, whose parts the kernels write and read in place."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from frontend.torch import bundles, fallbacks, pieces, planning, training
from tests.torch.conftest import close_to


class Block(nn.Module):
    """It saves statistics, transposes, and slices of one projection."""

    def __init__(self, between=torch.tanh):
        super().__init__()
        self.norm, self.qkv, self.out, self.between = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16), between

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).split(16, -1)
        return x + self.out(self.between(F.softmax(q @ k.mT / 4, -1) @ v))


def blocks(device, count=3, **keywords):
    return nn.Sequential(*(Block(**keywords) for _ in range(count))).to(device), torch.randn(2, 8, 16, device=device)


def check_gradients(model, x, y, **keywords):
    twin = deepcopy(model)
    actual = torch.autograd.grad(y.square().sum(), list(model.parameters()), **keywords)
    expected = torch.autograd.grad(twin(x).square().sum(), list(twin.parameters()))
    close_to(*(torch.cat([each.flatten() for each in gradients]) for gradients in (actual, expected)), 1e-5)


def saved_besides(y, *inputs):
    public = {x.data_ptr() for x in (y, *inputs)}
    return [x for x in y.grad_fn.saved_tensors if x.data_ptr() not in public]


def test_kernels_work_in_one_bundle(kernel_device, graphs, monkeypatch):
    model, x = blocks(kernel_device, 2)
    y = torch.compile(model, backend="frontend")(x)
    (bundle,) = saved_besides(y, x, *model.parameters())
    assert bundle.dim() == 1 and bundle.isfinite().all() and fallbacks() == {}
    for _ in range(2):
        check_gradients(model, x, y, retain_graph=True)
    bundled = [run.compilation.plan().sources for run in graphs]

    monkeypatch.setattr(training, "bundle_saved", lambda *_: None)
    torch.compiler.reset()
    graphs.clear()
    y = torch.compile(model, backend="frontend")(x)
    assert len(saved_besides(y, x, *model.parameters())) > 10
    check_gradients(model, x, y)
    assert list(map(len, bundled)) == [len(run.compilation.plan().sources) for run in graphs]


def test_pytorch_makes_no_view_or_copy(device):
    model, x = blocks(device)
    compiled = torch.compile(model, backend="frontend")
    compiled(x).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y := compiled(x), list(model.parameters()), y)
    assert not {"frontend::part", "frontend::bundle", "aten::copy_"} & {event.name for event in profile.events()}


def test_runs_share_a_bundle_across_fallbacks(device, graphs):
    model, x = blocks(device, between=torch.special.i0e)
    y = torch.compile(model, backend="frontend")(x)
    assert len(graphs) == 4 and sum(each.dim() == 1 for each in saved_besides(y, x, *model.parameters())) == 1
    check_gradients(model, x, y)


@pytest.mark.parametrize("failing", [{0}, {1}, {3}, range(99)])
def test_pytorch_fills_the_parts_of_runs_that_fail(device, monkeypatch, failing):
    count, planned = iter(range(99)), planning.Planner.planned
    monkeypatch.setattr(planning.Planner, "planned", lambda *xs: 1 / 0 if next(count) in failing else planned(*xs))
    model, x = blocks(device, between=torch.special.i0e)
    check_gradients(model, x, torch.compile(model, backend="frontend")(x))
    assert any("ZeroDivisionError" in reason for reason in fallbacks().values())


def test_views_at_any_offset_and_in_any_layout(device):
    class Sliced(nn.Linear):
        def forward(self, x):
            a, b = super().forward(x), F.linear(x.flip(0), self.weight)
            return a[1:, 1:5] @ b[3:7, ::2] + a[0, 3].expand(7, 4) @ b.t()[:4, 2:6]

    model, x = Sliced(8, 8).to(device), torch.randn(8, 8, device=device)
    y = torch.compile(model, backend="frontend")(x)
    assert any(each.dim() == 1 for each in saved_besides(y, x, *model.parameters()))
    check_gradients(model, x, y)


def test_bundles_are_freed_as_the_backward_pass_goes(device, monkeypatch):
    monkeypatch.setattr(pieces, "SLACK_BYTES", 0)
    monkeypatch.setattr(bundles, "MIN_BYTES", 2**12)
    model, x = blocks(device, 4)
    y = torch.compile(model, backend="frontend")(x)
    sizes = [each.nbytes for each in saved_besides(y, x, *model.parameters())]
    storages = [StorageWeakRef(each.untyped_storage()) for each in saved_besides(y, x, *model.parameters())]
    assert len(sizes) > 4 and max(sizes) <= 2**12
    alive, allocate = [], torch._C._dynamo.guards.__dict__[f"_empty_strided_{device}"]

    def watched(*layout):
        alive.append(sum(not each.expired() for each in storages))
        return allocate(*layout)

    monkeypatch.setattr(torch._C._dynamo.guards, f"_empty_strided_{device}", watched)
    check_gradients(model, x, y)
    assert alive[0] == len(storages) and alive[-1] <= len(storages) / 2


def test_hooks_get_each_tensor_if_they_are_on_while_compiling(device):
    (model, x), shapes = blocks(device), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or x, lambda x: x):
        y = torch.compile(model, backend="frontend")(x)
    assert (2, 8, 8) in shapes
    check_gradients(model, x, y)


@pytest.mark.parametrize("between", [torch.tanh, torch.special.i0e])
@pytest.mark.parametrize("offset", [1, 4])
def test_a_later_hook_may_move_a_bundle(device, between, offset):
    def moved(x):
        return x.new_empty(offset + x.numel())[offset:].view(x.shape).copy_(x)

    model, x = blocks(device, between=between)
    (compiled := torch.compile(model, backend="frontend"))(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, moved):
        y = compiled(x)
    check_gradients(model, x, y)


def test_sizes_that_change_beside_fixed_ones(device):
    model, _ = blocks(device, 2)
    compiled = torch.compile(model, backend="frontend", dynamic=True)
    for length in (5, 9):
        x, twin = torch.randn(2, length, 16, device=device), deepcopy(model)
        with torch.autocast(device, torch.bfloat16):  # the weights' casts have fixed sizes
            y, expected = compiled(x), twin(x)
        assert any(each.dim() == 1 for each in saved_besides(y, x, *model.parameters()))
        gradients = (torch.autograd.grad(z.sum(), each[0].qkv.weight) for z, each in ((y, model), (expected, twin)))
        close_to(*(gradient for (gradient,) in gradients), 5e-2)


def test_compiled_autograd_takes_bundles_apart(device):
    model, x = blocks(device, 1)
    y = torch.compile(model, backend="frontend")(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="frontend")):
        check_gradients(model, x, y)
