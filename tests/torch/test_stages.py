"""A long plan launches its head before the tensors of its other kernels are readied."""

import pytest
import torch

import frontend as fe
from frontend.backends.gpu import program
from frontend.backends.gpu.backend import CudaBackend
from frontend.backends.gpu.head import head_length
from frontend.runtime.replay import REPEATS
from frontend.torch import fallbacks, planning
from tests import emulator


@pytest.fixture
def device(kernel_device, monkeypatch):
    """A plan's head is its first half."""
    monkeypatch.setattr(program, "head_length", lambda kernels, _: len(kernels) // 2)
    monkeypatch.setattr(program, "MIN_GRAPH_KERNELS", 1)
    if kernel_device == "cpu":  # without the guard bands, which copy the workspace
        emulated = emulator.create_handle().backend.device
        handle = fe.Handle(CudaBackend("emulator", emulated.target, emulated))
        monkeypatch.setattr(planning, "handle_for", lambda _: handle)
    return kernel_device


def test_both_stages_get_their_tensors(device, graphs):
    def step(state, x, weights, scale):
        state.copy_(state.softmax(0))
        results = [state.clone()]
        for weight in weights:
            results.append(((results[-1] + x) * weight * scale).softmax(len(results) % 2))
        return results

    ours, kept = torch.compile(step, backend="frontend", fullgraph=True), []
    state, memory = torch.randn(8, 8, device=device), torch.randn(65, device=device)
    expected_state, weights = state.clone(), list(torch.randn(4, 8, 8, device=device))
    for number in range(2 * REPEATS + 2):
        x, scale = memory[number == 1 :][:64].view(8, 8), torch.tensor(2.0 + (number == 2))
        weights[-1].add_(1)
        actual, expected = ours(state, x, weights, scale), step(expected_state, x, weights, scale)
        kept = kept or [(actual, expected)]
        torch.testing.assert_close((actual, state), (expected, expected_state))
    torch.testing.assert_close(*kept[0])
    ((head, tail),) = (run.compilation.runner().stages() for run in graphs)
    assert len(head.bound) < len(tail.bound) and fallbacks() == {}


@pytest.mark.parametrize("offset", [0, 1])  # with 1, the cache is updated through an aligned copy
def test_an_update_in_place_launches_no_copy(device, graphs, monkeypatch, offset):
    monkeypatch.setattr(program, "head_length", lambda *_: 0)
    cache, positions = torch.randn(41, device=device)[offset:][:40].view(5, 8), torch.tensor([3, 1], device=device)
    rows = torch.randn(2, 8, device=device)
    expected = cache.index_copy(0, positions, rows)
    torch.compile(lambda x, *update: x.index_copy_(0, *update), backend="frontend")(cache, positions, rows)
    assert torch.equal(cache, expected) and fallbacks() == {}
    (run,) = graphs
    (stage,) = run.compilation.runner().stages()
    assert "copy_if_apart" in set(run.compilation.plan().launched) - {k.name for k in stage.executable._kernels}


def test_the_head_is_longer_where_kernels_are_shorter():
    def length(rows, layers=80):
        graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
        x = graph.tensor(fe.Tensor_attributes(dim=(rows, 256)))
        for _ in range(layers):
            x = x @ graph.tensor(fe.Tensor_attributes(dim=(256, 256)))
        x.set_output(True)
        plan = graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()
        return head_length(plan.kernels, plan.target)

    assert 0 == length(64, layers=20) < length(2**18) < length(2**14) < length(64) == 80 // 3
