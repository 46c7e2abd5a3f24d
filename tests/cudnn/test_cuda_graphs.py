"""Plans in a user's CUDA graph."""

import gc
import weakref

import pytest
import torch
from cuda.bindings import driver

import frontend as fe
import frontend.cudnn as cudnn
from frontend.backends.gpu.driver.context import checked

from .test_cudnn import A, assert_near, new_graph


def two_products(**settings):
    """It has several kernels, a workspace, and a constant."""
    graph = new_graph(**settings)
    X = graph.tensor([1, 128, 128], uid=1)
    scores = graph.matmul(X, X)
    mask = graph.cmp_ge(graph.gen_index(scores, 1), graph.gen_index(scores, 2))
    graph.matmul(graph.softmax(graph.mul(scores, mask), 2), X).set_output(True).set_uid(2)
    graph.build(A)
    return graph


def buffers():
    x = torch.randn(1, 128, 128, device="cuda").half() / 8
    return x, torch.zeros_like(x), (x.double() @ x.double()).tril().softmax(2) @ x.double()


def replay(instance):
    checked(driver.cuGraphLaunch(instance, 0))
    torch.cuda.synchronize()


def test_a_plan_on_the_host_is_refused(cpu_handle):
    graph = fe.Graph()
    (-graph.tensor_like(x := torch.ones(4), "x")).set_output(True).set_name("y")
    with pytest.raises(fe.GraphNotSupportedError, match="needs a plan for a GPU"):
        graph.build(cpu_handle).populate_cuda_graph({"x": x, "y": torch.ones(4)}, None, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_nested", [False, True])
def test_populate_and_update(is_nested):
    (x, y, expected), handle = buffers(), cudnn.create_handle()
    graph, own = two_products(handle=handle), checked(driver.cuGraphCreate(0))
    assert cudnn.behavior_note.SUPPORTS_CUDA_GRAPH_NATIVE_API in graph.get_behavior_notes()
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    with pytest.raises(RuntimeError, match="as populate_cuda_graph left it"):
        graph.update_cuda_graph(handle, {1: x, 2: y}, workspace, own)
    with pytest.raises(ValueError, match="missing a buffer"):
        graph.populate_cuda_graph(handle, {1: x}, workspace, own)
    graph.populate_cuda_graph(handle, {1: x.data_ptr(), 2: y.data_ptr()}, workspace.data_ptr(), int(own))
    with pytest.raises(RuntimeError, match="must be empty"):
        graph.populate_cuda_graph(handle, {1: x, 2: y}, workspace, own)
    whole = checked(driver.cuGraphCreate(0)) if is_nested else own
    if is_nested:
        node = checked(driver.cuGraphAddChildGraphNode(whole, None, 0, own))
        own = checked(driver.cuGraphChildGraphNodeGetGraph(node))
    instance = checked(driver.cuGraphInstantiate(whole, 0))
    assert not y.any()
    replay(instance)
    assert_near(y, expected)

    x, y, expected = buffers()
    graph.update_cuda_graph(handle, {1: x, 2: y}, workspace, own)
    if is_nested:
        checked(driver.cuGraphExecChildGraphNodeSetParams(instance, node, own))
    else:
        checked(driver.cuGraphExecUpdate(instance, whole))
    replay(instance)
    assert_near(y, expected)


@pytest.mark.gpu
def test_an_update_may_come_from_another_plan():
    (x, y, _), own, negation = buffers(), checked(driver.cuGraphCreate(0)), new_graph()
    negation.neg(negation.tensor_like(x)).set_output(True)
    two_products().populate_cuda_graph(None, {1: x, 2: y}, torch.empty(2**20, device="cuda"), own)
    negation.update_cuda_graph(None, {1: x, 2: y}, None, own)
    replay(checked(driver.cuGraphInstantiate(own, 0)))
    assert torch.equal(y, -x)


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_plan_alive_and_no_longer(gpu_handle):
    def populated():
        graph, own = fe.Graph().set_io_data_type(fe.DataType_t.HALF), checked(driver.cuGraphCreate(0))
        X = graph.tensor_like(x, "x")
        masked = (X @ X) * graph.constant(torch.ones_like(x).tril())
        (masked @ X).set_output(True).set_name("y")
        with pytest.raises(fe.FrontendError, match="needs a workspace"):
            graph.build(gpu_handle).populate_cuda_graph({"x": x, "y": y}, None, int(own))
        graph.populate_cuda_graph({"x": x, "y": y}, workspace, int(own))
        graph.update_cuda_graph({"x": x, "y": y}, workspace, int(own))
        return own, weakref.ref(graph.compilation.runner())

    (x, y, _), workspace = buffers(), torch.empty(2**22, dtype=torch.uint8, device="cuda")
    own, plan = populated()
    instance = checked(driver.cuGraphInstantiate(own, 0))
    checked(driver.cuGraphDestroy(own))
    populated(), gc.collect()  # each recording lets go of what the CUDA graphs that are gone had kept
    assert plan()
    replay(instance)
    assert_near(y, (x.double() @ x.double()).tril() @ x.double())
    checked(driver.cuGraphExecDestroy(instance))
    for _ in range(10):  # the driver reports from a thread of its own
        populated(), gc.collect()
        if not plan():
            break
    assert not plan()


@pytest.mark.gpu
@pytest.mark.parametrize("retention", cudnn.cuda_graph_retention)
def test_a_captured_execute_runs_on_pytorchs_stream_and_may_outlive_its_graph(retention):
    (x, y, expected), graph = buffers(), two_products(cuda_graph_retention=retention)
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        graph.execute({1: x, 2: y}, workspace), graph.execute({1: x, 2: y}, workspace)
    assert not y.any()
    captured.replay()
    assert_near(y, expected)
    plan = weakref.ref(graph._graph.compilation)
    del graph
    gc.collect()
    assert bool(plan()) == (retention is cudnn.cuda_graph_retention.PER_GRAPH)
