"""What a training step saves, and when it frees that."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from frontend.torch import assembly, fallbacks, pieces
from tests.torch.conftest import close_to


def saved_by(function, *inputs, share=1e-4, **compiling):
    """Checks the result and the gradients. Returns the bytes of each saved storage, other than an input's."""
    saved, outcomes = {}, []

    def pack(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    for run in (function, torch.compile(function, backend="frontend", fullgraph=True, **compiling)):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            y = run(*inputs)
        dy = torch.linspace(1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
        outcomes.append([y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)])
    for expected, actual in zip(*outcomes, strict=True):
        close_to(actual, expected, share)
    assert fallbacks() == {}
    return [size for address, size in saved.items() if address not in {x.data_ptr() for x in inputs}]


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


NORMS = {
    "batch": lambda x, w, b, *running: F.batch_norm(x, *(each.clone() for each in running), w, b, training=True),
    "frozen": lambda x, w, b, *running: F.batch_norm(x, *running, w, b),
    "group": lambda x, w, b, *running: F.group_norm(x, 2, w, b),
    "layer": lambda x, w, b, *running: F.layer_norm(x, [6], w, b),
}


@pytest.mark.parametrize(
    ("norm", "activation", "dynamic"),
    [("batch", F.silu, True), ("frozen", F.relu, False), ("group", F.hardswish, False), ("layer", F.relu6, False)],
)
def test_a_norm_and_its_activation_save_only_statistics(device, norm, activation, dynamic):
    inputs = *leaves(device, (5, 6, 7, 6), 6, 6), torch.randn(6, device=device), torch.rand(6, device=device) + 1
    saved = saved_by(lambda *xs: activation(NORMS[norm](*xs)).mean(2), *inputs, dynamic=dynamic)
    assert sum(saved) < inputs[0].nbytes / 2


@pytest.mark.parametrize(
    ("shape", "options"),
    [((9, 40), {"dynamic": True}), ((3, 40, 2, 5), {"reduction": "none"}), ((9, 40), {"label_smoothing": 0.1})],
)
def test_cross_entropy_saves_only_statistics(device, shape, options):
    (x,), weight, options = leaves(device, shape), torch.rand(40, device=device), dict(options)
    labels, dynamic = torch.randint_like(x[:, 0], 40, dtype=torch.int64), options.pop("dynamic", False)
    labels[1] = -100
    saved = saved_by(lambda *xs: F.cross_entropy(*xs, **options), x, labels, weight, dynamic=dynamic)
    assert sum(saved) < x.nbytes / 4


def test_a_gated_mlp_does_not_save_its_product(device):
    inputs = leaves(device, (2, 8, 4), (4, 32), (4, 32), (32, 4))
    assert sum(saved_by(lambda x, gate, up, down: (F.silu(x @ gate) * (x @ up)) @ down, *inputs)) == 2 * 4 * 16 * 32


def test_repeated_heads_are_not_saved(device):
    def attend(q, k, v):
        k = k[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(q, k.to(q.dtype), v.repeat_interleave(3, 1), is_causal=True)

    q, v = leaves(device, (2, 6, 24, 16), (2, 2, 24, 16), dtype=torch.bfloat16)
    (k,) = leaves(device, v.shape)
    assert sum(saved_by(attend, q, k, v, share=3e-2)) < 1.5 * q.nbytes  # the result, its statistics, and k in 16 bits


def layers(count, width):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()) for _ in range(count))
    )


def test_the_backward_pass_frees_saved_tensors_as_it_goes(device, monkeypatch):
    alive, saved, make = [], [], assembly.Run

    def watched(*arguments):
        function = (run := make(*arguments)).function
        run.function = lambda *inputs: alive.append(sum(not each.expired() for each in saved)) or function(*inputs)
        return run

    def pack(x):
        saved.extend([StorageWeakRef(x.untyped_storage())] * (x.shape == (40, 32)))
        return x

    monkeypatch.setattr(pieces, "SLACK_BYTES", 0)
    monkeypatch.setattr(assembly, "Run", watched)
    model, x = layers(3, 32).to(device), torch.randn(40, 32, device=device)
    twin = deepcopy(model)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        y = torch.compile(model, backend="frontend", dynamic=True)(x)
    alive.clear()
    y[0].sum().backward()
    twin(x)[0].sum().backward()
    assert alive[0] == len(saved) and alive[-1] <= 4  # x, y, and the two results of the first layer
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), rtol=0, atol=1e-4)
    assert fallbacks() == {}


def test_a_cache_is_updated_in_place_before_a_cut(device, monkeypatch, graphs):
    def step(cache, position, x, narrow, wide):
        cache.index_copy_(0, position, x[:1])
        return ((x @ cache.t()).relu() @ narrow) @ wide

    monkeypatch.setattr(pieces, "SLACK_BYTES", 0)
    cache, *others = (torch.randn(shape, device=device) for shape in [(64, 4), (32, 4), (64, 2), (2, 256)])
    twin, position = cache.clone(), torch.tensor([3], device=device)
    y = torch.compile(step, backend="frontend")(cache, position, *others)
    close_to(y, step(twin, position, *others), 1e-5)
    assert torch.equal(cache, twin)
    nodes = graphs[0].compilation.declaration.lowered().nodes
    assert len(graphs) == 2 and next(n for n in nodes if n.op.label == "scatter").outputs[0].in_place_of


def test_a_small_step_is_one_graph_in_each_pass(graphs):
    torch.compile(layers(2, 16), backend="frontend")(torch.randn(8, 16)).sum().backward()
    assert len(graphs) == 2


@pytest.mark.gpu
def test_gradients_take_the_place_of_saved_tensors():
    count, width = 12, 4096
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).to("cuda", torch.bfloat16)
    ours, x = torch.compile(model, backend="frontend"), torch.randn(width, width, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours(x).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1.6 * count * x.nbytes  # all of both would be twice


def test_pointwise_work_stays_after_a_product_that_it_reads_through_a_split(monkeypatch, graphs):
    def step(x, wide, narrow, last):
        early = (x * 2) @ narrow[:4]
        late, _ = ((x @ wide).relu() @ narrow @ last).chunk(2, 1)
        return (early + late) @ wide

    monkeypatch.setattr(pieces._Memory, "peaks_from", lambda *_: iter([0]))  # a piece for each step
    inputs = [torch.randn(shape) for shape in [(32, 4), (4, 256), (256, 4), (4, 8)]]
    close_to(torch.compile(step, backend="frontend")(*inputs), step(*inputs), 1e-5)
    assert len(graphs) > 1 and fallbacks() == {}
