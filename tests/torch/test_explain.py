"""`frontend.torch.explain`."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import frontend as fe
from frontend.torch import backend, explain, fallbacks


def test_both_passes_are_timed_as_the_back_end_would_run_them(device, graphs):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(device), torch.randn(4, 8, device=device)
    compiled = torch.compile(model, backend=backend)
    compiled(x).sum().backward()
    built = [run.compilation.explain() for run in graphs]
    explanation = explain(compiled, x)
    assert [each.kind for each in explanation.passes] == ["forward", "backward"]
    assert [graph.plan for graph in explanation.graphs] == built
    assert all(not graph.is_modelled and graph.steps[0].microseconds > 0 for graph in explanation.graphs)
    graphs.clear()
    compiled(x)
    assert not graphs  # the compiled model keeps its plans


@pytest.mark.parametrize("without_memory", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_terabyte_is_planned_for_a_gpu_that_is_absent(without_memory):
    def attention(q, *, scale):
        return F.scaled_dot_product_attention(q, q, q, scale=scale) + torch.ones(64, device=q.device)

    with without_memory(), torch.autocast("cpu", torch.bfloat16):
        q = torch.empty(2**14, 2**6, 2**12, 64)
        explanation = explain(attention, q, scale=0.5, device="sm_90")
    (graph,) = explanation.graphs
    (step,) = (step for step in graph.steps if "sdpa" in step.operations)
    assert graph.is_modelled
    assert (step.dims, step.engine.split()[0]) == (q.shape, "attention_wgmma")
    assert "sm_90 (modelled)" in str(explanation)
    assert step.kernels[0] in explanation.plans()


def test_fallbacks_breaks_and_repeated_calls_are_counted():
    def layer(x):
        x = torch.special.bessel_j0(x.sin()).cos()
        torch._dynamo.graph_break()
        return x + 1

    @torch.compiler.disable(recursive=False)
    def model(x):
        return layer(layer(layer(x)))

    for _ in range(2):  # the second time, Dynamo may have the graphs already
        explanation = explain(lambda x: model(x), torch.randn(8), device="sm_80")
        assert [(each.calls, len(each.graphs)) for each in explanation.passes] == [(3, 2), (3, 1)]
        assert explanation.kernel_count == 9
        assert explanation.fallbacks == {"aten.special_bessel_j0.default": "it has no translation"}
        assert len(explanation.graph_breaks) == 1
        assert "PyTorch runs 1 x aten.special_bessel_j0.default" in str(explanation)
    assert not fallbacks()


def test_a_dynamic_size_is_explained_at_its_value():
    for rows in (5, 7000):
        torch._dynamo.mark_dynamic(x := torch.empty(rows, 8, device="meta"), 0)
        (graph,) = explain(torch.sin, x, device="sm_90").graphs
        assert graph.steps[0].dims == (rows, 8)


def test_bad_arguments_are_named():
    with pytest.raises(fe.FrontendError, match="a model or a function"):
        explain(torch.ones(1))
    with pytest.raises(fe.FrontendError, match="unknown device 'h100'"):
        explain(torch.sin, torch.ones(1), device="h100")
    with pytest.raises(fe.FrontendError, match="only plans and compiles"):
        explain(torch.sin, torch.ones(1), device="sm_90", autotune=True)
