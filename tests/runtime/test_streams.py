"""Side streams, DLPack and stream capture."""

import gc
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.backends.cpu.backend import CpuPlan
from frontend.planner.dynamic import MAX_SHAPES
from frontend.runtime.dispatch import MAX_SIZES
from tests.helpers import assert_equal

BIAS = np.arange(64, dtype=np.float32)


def biased(handle, is_dynamic=False):
    graph = fe.Graph().set_dynamic_shape_enabled(is_dynamic)
    x = graph.tensor_like(np.ones((2, 64), np.float32), "x")
    (x + graph.constant(BIAS[None])).set_output(True).set_name("y")
    return graph.build(handle)


@pytest.mark.parametrize("kind", ["graph", "network"])
def test_only_a_captured_plan_outlives_its_cache(cpu_handle, monkeypatch, kind):
    """The CPU stands in for a GPU whose stream is captured during the first call."""
    plans = []

    def capture_query(plan, stream):
        plans.append(weakref.ref(plan))
        return lambda: plans[0]() is plan

    monkeypatch.setattr(CpuPlan, "capture_query", capture_query)
    if kind == "graph":
        call = biased(cpu_handle, is_dynamic=True).run
    else:
        call = fe.Network(handle=cpu_handle).add_op("add", "Add", ["x"], ["y"], weight_1=BIAS).execute
    call({"x": np.ones((3, 64), np.float32)})
    call({"x": np.ones((4, 64), np.float32)})
    captured, other = plans[0], plans[-1]
    for rows in range(5, 6 + max(MAX_SIZES, MAX_SHAPES)):
        call({"x": np.ones((rows, 64), np.float32)})
    gc.collect()
    assert captured() and not other()
    del call
    gc.collect()
    assert not captured()


@pytest.fixture
def cupy(gpu_handle):
    return pytest.importorskip("cupy")


@contextmanager
def capturing(cupy, stream):
    """In the strictest mode, which is PyTorch's default. The list gets the CUDA graph."""
    graphs = []
    gc.collect()  # as collecting one of CuPy's own dead CUDA graphs would end the capture
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield graphs
        finally:
            graphs.append(stream.end_capture())  # raises if the capture was invalidated


def replay(graphs, stream):
    graphs[0].launch(stream)
    stream.synchronize()


def buffers(cupy, rows=2):
    return {"x": cupy.asarray(np.ones((rows, 64), np.float32)), "y": cupy.zeros((rows, 64), np.float32)}


def test_a_captured_shape_replays_after_its_cache_dropped_it(gpu_handle, cupy, monkeypatch):
    for limit in ("planner.dynamic.MAX_SHAPES", "planner.dynamic.MAX_PATTERNS"):
        monkeypatch.setattr(f"frontend.{limit}", 0)
    graph, pack, stream = biased(gpu_handle, is_dynamic=True), buffers(cupy, 3), cupy.cuda.Stream(non_blocking=True)
    with capturing(cupy, stream) as graphs:
        graph.execute(pack)
    (plan,) = (weakref.ref(each) for each in graph.compilation.captured._objects.values())
    for rows in (4, 5):
        graph.execute(buffers(cupy, rows))
    gc.collect()
    assert plan()
    replay(graphs, stream)
    assert_equal(pack["y"].get(), np.tile(BIAS + 1, (3, 1)))


@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_graph_can_be_built_during_a_capture(gpu_handle, cupy, non_blocking):
    pack, stream = buffers(cupy), cupy.cuda.Stream(non_blocking=non_blocking)
    with capturing(cupy, stream) as graphs:
        graph = biased(gpu_handle)
        graph.execute(pack)
    replay(graphs, stream)
    assert_equal(pack["y"].get(), np.tile(BIAS + 1, (2, 1)))


@pytest.mark.parametrize(("is_other_thread", "non_blocking"), [(False, True), (True, True), (False, False)])
def test_collecting_a_dead_graph_leaves_a_capture_valid(gpu_handle, cupy, monkeypatch, is_other_thread, non_blocking):
    device = gpu_handle.backend.device
    monkeypatch.setattr(device, "_latest", [])
    monkeypatch.setattr(device, "_functions", weakref.WeakValueDictionary())
    dead, x = fe.Graph(), cupy.asarray(np.ones((64, 64), np.float32))
    X = dead.tensor_like(x, "x")
    (X @ dead.constant(np.eye(64, dtype=np.float32)) @ X).set_output(True).set_name("y")
    launch = dead.bind({"x": x, "y": cupy.zeros_like(x)}, None, gpu_handle)
    launch()  # it now has modules, constants and a CUDA graph
    functions = list(map(weakref.ref, device._latest))
    doomed = [dead, X, launch, *device._latest]
    device._latest.clear()
    del dead, X, launch

    def collect():
        doomed.clear()
        gc.collect()

    graph, pack, stream = biased(gpu_handle), buffers(cupy), cupy.cuda.Stream(non_blocking=non_blocking)
    with capturing(cupy, stream) as graphs:
        if is_other_thread:
            (thread := threading.Thread(target=collect)).start()
            thread.join()
        else:
            collect()
        graph.execute(pack)
    assert functions and not any(function() for function in functions)
    replay(graphs, stream)
    assert_equal(pack["y"].get(), np.tile(BIAS + 1, (2, 1)))


def test_run_refuses_host_arrays_during_a_capture(gpu_handle, cupy):
    graph = biased(gpu_handle)
    with capturing(cupy, cupy.cuda.Stream(non_blocking=True)), pytest.raises(fe.FrontendError, match="being captured"):
        graph.run({"x": np.ones((2, 64), np.float32)})


class Foreign:
    """An array of a library such as JAX, which notes the streams of its DLPack exchanges."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **rest):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **rest)

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        import cupy

        self.streams.append(cupy.cuda.get_current_stream().ptr)  # the one that CuPy's export makes others wait for
        return array


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_dlpack_exchanges_use_the_handles_stream(gpu_handle, cupy, is_dynamic):
    side, pack = cupy.cuda.Stream(non_blocking=True), buffers(cupy)
    graph, x = biased(gpu_handle.set_stream(side.ptr), is_dynamic), Foreign(pack["x"])
    graph.execute(pack | {"x": x})
    graph.bind(pack | {"x": x})()
    result = graph.run({"x": x})["y"]
    side.synchronize()
    assert set(x.streams) == {side.ptr}
    assert_equal(result.get(), np.tile(BIAS + 1, (2, 1)))


def test_run_copies_on_the_handles_stream(gpu_handle):
    side, x = torch.cuda.Stream(), torch.zeros(64, 2, device="cuda").T
    graph = biased(gpu_handle.set_stream(side.cuda_stream))
    graph.run({"x": x})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
    result = graph.run({"x": x})["y"]
    torch.cuda.synchronize()
    assert_equal(result.cpu().numpy(), np.tile(BIAS + 1, (2, 1)))


def test_a_cooperative_kernel_is_refused_on_too_few_sms(gpu_handle):
    from cuda.bindings import driver

    from frontend.backends.gpu.arguments import Packer
    from frontend.backends.gpu.driver.context import checked
    from frontend.backends.gpu.kernel import Kernel

    gpu = gpu_handle.backend.device
    device = checked(driver.cuDeviceGet(gpu.ordinal))
    whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    _, (part,), *_ = driver.cuDevSmResourceSplitByCount(1, whole, 0, 16)
    description = checked(driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(driver.cuGreenCtxCreate(description, device, flags))
    stream = checked(driver.cuGreenCtxStreamCreate(green, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    try:
        source = 'extern "C" __global__ void wide() {}'
        kernel = Kernel("wide", source, (gpu.target.sms,), (32,), 0, (), (), (), is_cooperative=True)
        gpu.load([kernel])
        with pytest.raises(fe.FrontendError, match=f"SMs at once, but the stream's context has {part.sm.smCount}"):
            Packer(gpu, [kernel], {}).prepare({}, 0, int(stream))
    finally:
        driver.cuStreamDestroy(stream)
        driver.cuGreenCtxDestroy(green)
