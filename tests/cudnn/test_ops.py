"""cuDNN's operators on PyTorch tensors, with their gradients."""

import pytest
import torch
import torch.nn.functional as F

import frontend as fe
import frontend.cudnn as cudnn
from frontend.planner.compilation import BEST
from frontend.planner.dynamic import compile_graph
from frontend.planner.selection import Selection
from frontend.torch.graph_passes import Pass


def assert_agree(ours, theirs, *shapes):
    """In their results, and in the gradients of all their arguments."""
    found, arguments = [], [torch.randn(shape, requires_grad=True) for shape in shapes]
    for function, dtype in [(ours, torch.float32), (theirs, torch.float64)]:
        results = function(*(x.to(dtype) for x in arguments))
        results = [y.float() for y in (results if isinstance(results, tuple) else [results])]
        found.append([*results, *torch.autograd.grad(sum(y.sin().sum() for y in results), arguments)])
    torch.testing.assert_close(*found, rtol=2e-4, atol=2e-4)


def convolved(x, weight, bias=None, past=None):
    x = F.pad(x, [weight.shape[1] - 1, 0]) if past is None else torch.cat([past, x], 2)
    return F.conv1d(x, weight[:, None], bias, groups=len(weight))


def test_causal_conv1d_in_both_layouts(device):
    def theirs(*arguments):
        return F.silu(convolved(*arguments))

    def channels_last(x, *rest):
        y = cudnn.ops.causal_conv1d(x.mT.contiguous().mT, *rest, "swish")
        assert y.mT.is_contiguous()
        return y

    def nwh(x, weight, bias):
        return cudnn.ops.causal_conv1d_nwh(x.mT, weight.T, bias, "silu").mT

    for ours in (lambda *arguments: cudnn.ops.causal_conv1d(*arguments, activation="silu"), channels_last, nwh):
        assert_agree(ours, theirs, (2, 6, 9), (6, 4), (6,))


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("lengths", [None, [5, 0, 1, 3]])
def test_causal_conv1d_with_states_and_packed_sequences(device, lengths, has_states):
    def ours(x, weight, states=None):
        starts = lengths and torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0).int()
        return cudnn.ops.causal_conv1d(x, weight, cu_seqlens=starts, initial_states=states, return_final_states=True)

    def theirs(x, weight, states=None):
        parts = x.split(lengths, 2) if lengths else x.split(1)
        pasts = (x.new_zeros(4, 6, 2) if states is None else states).split(1)
        ys = [convolved(part, weight, None, past) for part, past in zip(parts, pasts, strict=True) if part.numel()]
        finals = [torch.cat(pair, 2)[..., -2:] for pair in zip(pasts, parts, strict=True)]
        return torch.cat(ys, 2 if lengths else 0), torch.cat(finals)

    assert_agree(ours, theirs, (1 if lengths else 4, 6, 9), (6, 3), *[(4, 6, 2)] * has_states)


@pytest.mark.parametrize("slots", [None, [4, -1, 0]])
def test_causal_conv1d_update_shifts_the_state_in_place(device, slots):
    x, weight, bias, state = (
        torch.randn(3, 6),
        torch.randn(6, 4),
        torch.randn(6),
        torch.randn(5 if slots else 3, 3, 6).mT,
    )
    expected, ys = state.clone(), torch.zeros(3, 6)
    for row, slot in enumerate(slots or range(3)):
        if slot >= 0:
            window = torch.cat([expected[slot], x[row, :, None]], 1)
            ys[row], expected[slot] = F.silu((window * weight).sum(1) + bias), window[:, 1:]
    indices = slots and torch.tensor(slots, dtype=torch.int32)
    y = cudnn.ops.causal_conv1d_update(x, state, weight, bias, "silu", conv_state_indices=indices)
    torch.testing.assert_close([y, state], [ys, expected])


def test_b2b_causal_conv1d(device):
    def theirs(x, projection, mixer, skip):
        gate, a, b = convolved(x, projection).unflatten(1, (-1, 3)).unbind(2)
        return gate * (convolved(a * b, mixer) + skip[:, None] * a * b)

    assert_agree(cudnn.ops.b2b_causal_conv1d, theirs, (2, 6, 9), (6, 2), (2, 3), (2,))


def test_the_experimental_operators(device):
    ops = cudnn.experimental.ops
    assert_agree(
        lambda x, *rest: ops.layer_norm(x, (8,), *rest), lambda x, *rest: F.layer_norm(x, (8,), *rest), (2, 3, 8), 8, 8
    )
    assert_agree(lambda x: ops.layer_norm(x, (8,), eps=0.5), lambda x: F.layer_norm(x, (8,), eps=0.5), 8)
    assert_agree(ops.rms_norm, lambda x, weight, bias: F.rms_norm(x, (8,), weight, 1e-5) + bias, (2, 3, 8), 8, 8)
    assert_agree(
        ops.swiglu_mlp, lambda x, g, u, d: (F.silu(x @ g.T) * (x @ u.T)) @ d.T, (2, 3, 4), (5, 4), (5, 4), (4, 5)
    )


def test_they_compile_whole_for_any_length(device):
    def step(x, weight, state, eps):
        y = cudnn.experimental.ops.rms_norm(conv(x, weight).mT, weight[:, 0], eps=eps)
        return y, cudnn.ops.causal_conv1d_update(x[..., 0].detach(), state, weight.detach())

    conv, weight, found = cudnn.ops.causal_conv1d, torch.randn(6, 4, requires_grad=True), []
    xs, start = [torch.randn(2, 6, length) for length in (9, 12)], torch.randn(2, 6, 3)
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)):
        state = start.clone()
        results = [y for x in xs for y in function(x, weight, state, 0.25)]
        found.append([*results, state, *torch.autograd.grad(results[0].sin().sum() + results[2].sum(), weight)])
    torch.testing.assert_close(*found)


def test_misfits_are_named():
    x, weight = torch.ones(2, 6, 9), torch.ones(6, 4)
    for cause, call in {
        r"weight is \(5, 4\), but must be \(channels=6, width": lambda: cudnn.ops.causal_conv1d(x, weight[:5]),
        "the activation is 'relu'": lambda: cudnn.ops.causal_conv1d(x, weight, None, "relu"),
        "a batch of 1": lambda: cudnn.ops.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 9])),
        "one narrower": lambda: cudnn.ops.causal_conv1d(x, weight, initial_states=torch.ones(2, 6, 4)),
        "normalized_shape": lambda: cudnn.experimental.ops.layer_norm(x, (6, 9)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_backward_pass_of_b2b_is_planned_for_a_gpu_at_the_shortest_lengths(monkeypatch):
    """There a slice of `length - 2` columns is also one column."""
    run, plans = Pass.run, []

    def planned_too(self, tensors, sizes, device):
        named = compile_graph(self._graph.copy()[0], fe.create_handle("sm_90").backend, Selection())
        point = tuple(dict(zip(self._names, sizes, strict=True))[name] for name in named.bounds)
        plans.append(named._tracer(BEST).at(point).result.plan())
        return run(self, tensors, sizes, device)

    monkeypatch.setattr(Pass, "run", planned_too)
    arguments = [torch.randn(shape, requires_grad=True) for shape in [(2, 6, 3), (6, 2), (2, 3), (2,)]]
    cudnn.ops.b2b_causal_conv1d(*arguments).sum().backward()
    assert len(plans) == 2 and all(plan.kernels for plan in plans)
