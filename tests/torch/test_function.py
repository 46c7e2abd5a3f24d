"""A graph as a PyTorch operator, in eager mode and compiled."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import frontend as fe
from frontend.torch import fallbacks, function

from .conftest import close_to


def declared(dtype=torch.float32, **shapes):
    graph = fe.Graph().set_io_data_type(dtype)
    return graph, *(graph.tensor(fe.Tensor_attributes(name=name, dim=dim)) for name, dim in shapes.items())


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def block():
    n, s = fe.Dim("n"), fe.Dim("s", min=1)
    graph, x, w, scale, gain = declared(x=(n, s, 16), w=(32, 16), scale=(32,), gain=(1,))
    h = graph.layernorm(graph.gelu(x @ w.T), scale, None)[0].reshape(n, s, 2, 16).permute(0, 2, 1, 3)
    o, _ = graph.sdpa(h, h, h, fe.SDPA_attributes().set_attn_scale(0.125).set_score_mod(lambda g, s: g.tanh(s)))
    (o.sum(1) * gain.set_is_pass_by_value(True)).set_output(True)
    graph.argmax(x).set_output(True)
    return function(graph)


def block_in_pytorch(x, w, scale, gain):
    h = F.layer_norm(F.gelu(x @ w.T), [32], scale).unflatten(2, (2, 16)).transpose(1, 2)
    return ((h @ h.mT * 0.125).tanh().softmax(3) @ h).sum(1) * gain, x.argmax(2, True)


@pytest.mark.parametrize("backend", [None, "frontend", "inductor"])
def test_results_and_gradients_at_several_sizes(device, backend):
    ours, counter = block(), CompileCounterWithBackend(backend)

    def model(x, w, scale, gain):
        return ours(x, w, gain=gain, scale=scale)

    model = torch.compile(model, backend=counter, fullgraph=True, dynamic=True) if backend else model
    for n, s, gain in [(3, 5, 0.5), (4, 7, 0.25), (6, 9, 0.75)]:
        inputs = leaves(device, (n, s, 16), (32, 16), (32,))
        (y, index), (expected, indices) = model(*inputs, gain), block_in_pytorch(*inputs, gain)
        assert torch.equal(index.long(), indices)
        gradients = (torch.autograd.grad(each.sin().sum(), inputs) for each in (y, expected))
        for pair in [(y, expected), *zip(*gradients, strict=True)]:
            close_to(*pair, 1e-4)
    assert counter.frame_count == bool(backend) and not fallbacks()


def test_it_saves_only_what_the_wanted_gradients_need():
    graph, x, w, v = declared(x=(6, 4), w=(4, 5), v=(5, 3))
    (graph.relu(x @ w) @ v).set_output(True)
    mlp, inputs = function(graph), leaves("cpu", (6, 4), (4, 5), (5, 3))

    def saved(*wanted):
        y = mlp(*(each.detach().requires_grad_(is_wanted) for each, is_wanted in zip(inputs, wanted, strict=True)))
        return y.grad_fn and sorted(tuple(each.shape) for each in y.grad_fn.saved_tensors)

    assert saved(True, True, True) == [(4, 5), (5, 3), (6, 4), (6, 5)]
    assert saved(False, False, True) == [(6, 5)]
    assert saved(False, False, False) is None


def test_any_layout_and_any_choice_of_outputs(device):
    graph, x, y = declared(torch.float64, x=(3, 4), y=(4,))
    graph.sqrt(x * x).set_output(True)  # whose gradient is NaN at 0, even where that of its result is 0
    graph.exp(x * y).set_output(True)
    both, x = function(graph), torch.zeros(4, 3, dtype=torch.float64, device=device).T.requires_grad_()
    y = torch.arange(5.0, dtype=torch.float64, device=device)[1:].requires_grad_()
    both(x, y)[1].sum().backward()
    assert torch.equal(x.grad, y.expand(3, 4)) and not y.grad.any()
    assert torch.autograd.gradcheck(both, (x + 0.5, y / 4))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_results_in_place_update_their_inputs(device, is_compiled):
    graph, x, state = declared(x=(4,), state=(4,))
    (x * state).set_output(True)
    (state + x).set_in_place(state)
    step, (x,), state = function(graph), leaves(device, (4,)), torch.ones(4, device=device)
    with pytest.raises(fe.FrontendError, match="writes over 'state', which requires grad"):
        step(state, x)
    y, _ = (torch.compile(step, backend="frontend", fullgraph=True) if is_compiled else step)(x, state)
    y.sum().backward()
    assert torch.equal(state, 1 + x) and not state.requires_grad and torch.equal(x.grad, torch.ones_like(x))


def test_a_later_change_of_the_graph_or_of_a_saved_tensor():
    graph, x = declared(x=(2,))
    y = graph.exp(x).set_output(True)
    exponential, (x,) = function(graph), leaves("cpu", (2,))
    (y * 2).set_output(True)
    close_to(result := exponential(x), x.exp(), 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()
    result = exponential(x)
    del exponential
    gc.collect()
    (gradient,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_an_output_without_a_gradient_raises_only_if_it_is_differentiated():
    graph, x = declared(x=(2,))
    kernel = fe.Custom_kernel_attributes().set_source("", "twice").add_output([2], torch.float32)
    graph.custom_kernel([x], kernel.set_launch([1], [2]).set_reference(lambda x: 2 * x))[0].set_output(True)
    (x * x).set_output(True)
    twice, square = function(graph)(*(inputs := leaves("cpu", (2,))))
    assert torch.equal(torch.autograd.grad(square.sum(), inputs, retain_graph=True)[0], twice)
    with pytest.raises(fe.GraphNotSupportedError, match="custom_kernel .* has no gradient"):
        twice.sum().backward()


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(ONES), "takes the 2 input.* x, y, but got 1 by position"),
        (lambda f: f(ONES, z=ONES), "but got 1 by position and z by name"),
        (lambda f: f(ONES, 2.0), "input 'y' takes a PyTorch tensor, not float"),
        (lambda f: f(ONES, ONES.half()), r"'y' must be torch.float32 \(2, 3\) on cpu, but is torch.float16"),
        (lambda f: f(ONES, ONES[:, :2]), r"'y' must be torch.float32 \(2, 3\) on cpu, but is torch.float32 \(2, 2\)"),
        (lambda f: f(ONES, ONES.to("meta")), "on meta"),
        (lambda f: f(ONES, ONES[:1]), "size 'n' is 2 in axis 0 of 'x', but 1 in axis 0 of 'y'"),
        (lambda f: f(ONES[0], ONES[0]), "give 'x' an array of the shape"),
        (lambda f: function(f), "expected a Graph"),
        (lambda f: function(fe.Graph()), "the graph has no output"),
    ],
)
def test_mistakes(call, message):
    graph, x, y = declared(x=(fe.Dim("n"), 3), y=(fe.Dim("n"), 3))
    (x + y).set_output(True)
    with pytest.raises(fe.FrontendError, match=message):
        call(function(graph))
