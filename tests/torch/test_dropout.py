"""Dropout: its masks, in both passes, and the kernels that draw them."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

import frontend as fe
from frontend.files import graph_file
from frontend.torch import aten, fallbacks
from tests.torch.conftest import close_to
from tests.torch.test_attention import ON_GPU

KEYS = 32


def compiled(function, **options):
    return torch.compile(function, backend="frontend", fullgraph=True, **options)


def several(x):
    """Each result is x times a mask, so its sum has that mask as its gradient."""
    return F.dropout(x, 0.25), F.dropout(x, 0.25), F.dropout(x * 1, 0.25, inplace=True), F.dropout1d(x, 0.25)


def masks_of(function, x):
    """The scaled masks of the forward pass, having checked that the backward pass uses the same."""
    results = function(x)
    x.grad = None
    sum((y * 2**n).sum() for n, y in enumerate(results)).backward()
    masks = torch.stack(results).detach() / x.detach()
    close_to(x.grad, sum(mask * 2**n for n, mask in enumerate(masks)), 1e-5)
    return masks


def test_masks_are_independent_fresh_and_reproducible(device, graphs):
    function, x = compiled(several, dynamic=True), torch.ones(50, 40, 3, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = masks_of(function, x), masks_of(function, x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    kept = torch.cat([first, second]).flatten(1).bool().double()
    assert (kept.mean(1) - 0.75).abs().max() < 0.04
    assert (kept.corrcoef().cpu() - torch.eye(8)).abs().max() < 0.09
    torch.manual_seed(1)
    assert torch.equal(masks_of(function, x), first)
    assert fallbacks() == {}


def test_the_edges_of_the_probability(device):
    def function(x):
        return [torch.native_dropout(x, p, train) for p, train in [(0.0, True), (1.0, True), (0.5, False)]]

    x = torch.tensor([1, -2, torch.inf], device=device)
    torch.testing.assert_close(compiled(function)(x), function(x), equal_nan=True)
    assert compiled(F.dropout)(x[0]).item() in (0, 2)


def test_only_the_seeds_are_saved(device):
    saved, x = [], torch.ones(9, 40, 3, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        masks_of(lambda x: compiled(several)(x)[:], x)
    assert [(each.shape, each.dtype) for each in saved] == [((4,), torch.int64)]


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpointing(device, is_reentrant, is_inside):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=is_reentrant)

    def squared(x):
        F.dropout(x)  # unused
        return (F.dropout(x) * F.dropout(x),)

    function = compiled(checkpointed(squared)) if is_inside else checkpointed(compiled(squared))
    x = torch.ones(99, device=device, requires_grad=True)
    (y,) = function(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4] and torch.equal(x.grad, 2 * y)
    assert fallbacks() == {}


def test_a_mask_is_the_same_when_pytorch_runs_its_operator(device, monkeypatch):
    x, found = torch.ones(7, 9, 3, device=device, requires_grad=True), []
    for _ in range(2):
        torch.compiler.reset()
        torch.manual_seed(1)
        found.append(masks_of(compiled(several), x))
        monkeypatch.delitem(aten.ATEN, "random_mask", raising=False)
    assert torch.equal(*found) and set(fallbacks()) == {"frontend.random_mask.default"}


def test_a_memory_budget_of_zero_is_refused():
    with torch._functorch.config.patch(activation_memory_budget=0), pytest.raises(Exception, match="other dropout"):
        compiled(several)(torch.ones(2, 3, 4, requires_grad=True))


def test_no_mask_is_stored(graphs):
    def block(x, w, scale):
        return F.layer_norm(x + F.dropout(F.dropout((x @ w).relu()) @ w), [64], scale)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(256, 64), (64, 64), (64,)]]
    compiled(block)(*inputs).sum().backward()
    for run in graphs:
        graph = fe.Graph().deserialize(graph_file.dump(run.compilation.declaration))
        groups = [
            pick.group for pick in graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().picks
        ]
        drawing = [group for group in groups if "rng" in group.label]
        assert drawing and not any(x.dtype.name == "BOOLEAN" for group in drawing for x in group.stores)


def attend(q, k, v, bias=None):
    if q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.25)
    # PyTorch never picks this operator with dropout, but it stands for those of a GPU.
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.25, attn_mask=bias)[0]


def check_attention(function, device, dtype=torch.float32):
    """The values start with an identity matrix, so the output shows which weights were kept."""
    q, k, dy = (torch.randn(2, 2, KEYS, 2 * KEYS, device=device, dtype=dtype) / 2 for _ in range(3))
    v = torch.cat([torch.eye(KEYS, device=device, dtype=dtype).expand(2, 2, -1, -1), dy[..., :KEYS]], 3)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    y = function(*inputs)
    y.backward(dy)
    kept, wide = y[..., :KEYS] != 0, [x.detach().double().requires_grad_() for x in inputs]
    assert abs(kept.double().mean() - 0.75) < 0.04
    expected = (wide[0] @ wide[1].mT / 8).softmax(3) * kept / 0.75 @ wide[2]
    for got, wanted in zip(
        [y, q.grad, k.grad, v.grad], [expected, *torch.autograd.grad(expected, wide, dy.double())], strict=True
    ):
        close_to(got, wanted, 1e-4 if dtype == torch.float32 else 3e-2)
    return kept


def test_attention(device):
    function = compiled(attend)
    assert not torch.equal(check_attention(function, device), check_attention(function, device))
    check_attention(lambda *xs: checkpoint(function, *xs, use_reentrant=True), device)
    check_attention(compiled(lambda *xs: checkpoint(attend, *xs, use_reentrant=False)), device)
    x = torch.randn(1, 2, 8, 16, device=device)
    assert not torch.equal(*compiled(lambda x: (attend(x, x, x), attend(x, x, x)))(x))
    assert fallbacks() == {}


@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_either_pass_of_attention_may_fall_back(device, monkeypatch, name):
    monkeypatch.delitem(aten.ATEN, name)
    check_attention(compiled(attend), device)
    assert set(fallbacks()) == {f"frontend.{name}.default"}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ON_GPU)
def test_each_of_pytorchs_attention_kernels(kernel):
    with sdpa_kernel(kernel):
        check_attention(lambda *xs: checkpoint(compiled(attend), *xs, use_reentrant=True), "cuda", torch.bfloat16)
    assert fallbacks() == {}


@pytest.mark.gpu
def test_every_replay_draws_new_masks():
    @compiled
    def chain(x):
        for _ in range(12):  # enough kernels to be replayed
            x = F.dropout(x, 0.01).softmax(1).T
        return F.dropout(x) != 0

    def distinct(masks):
        return len(torch.stack(masks).unique(dim=0)) == len(masks)

    x = torch.ones(64, 64, device="cuda")
    assert distinct([chain(x).cpu() for _ in range(8)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = chain(x)
    assert distinct([graph.replay() or mask.cpu() for _ in range(4)])
