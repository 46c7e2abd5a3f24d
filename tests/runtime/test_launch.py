"""What reaches the driver's cuLaunchKernelEx, read back through NVIDIA's own description of its structures."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.arguments import Packer
from frontend.backends.gpu.kernel import Kernel, Number
from frontend.backends.gpu.residency import residency
from frontend.ir import Role, Value

driver = pytest.importorskip("cuda.bindings.driver")
launch = pytest.importorskip("frontend.backends.gpu.driver.launch")

N, X = fe.Dim("n"), Value("x", (4,), (1,), fe.DataType_t.FLOAT, Role.INPUT)
KERNELS = [
    Kernel("first", "", (N + 4,), (128,), 4096, (X, b"tail"), (), ()),
    Kernel("second", "", (N, 2), (8, 4), 0, (Number(2 * N, 4),), (), (), is_cooperative=True),
]
ADDRESS, STREAM = 2**42 + 256, 2**41


def prepared(is_dependent, n):
    functions = [SimpleNamespace(handle=2**40 + number) for number in range(len(KERNELS))]
    launches = launch.Launches(KERNELS, functions)
    device = SimpleNamespace(
        resources=lambda kernel: (kernel.shared_bytes, *launch.attributes_of(kernel, is_dependent, None)),
        launcher=lambda _: lambda packed, stream: partial(launches.launch, packed, stream),
    )
    return Packer(device, KERNELS, {}).prepare({X: ADDRESS}, 0, STREAM, sizes={"n": n})


def mock_driver(monkeypatch, result=driver.CUresult.CUDA_SUCCESS):
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
    def launch_kernel(address, function, parameters, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        attributes = ctypes.c_void_p.from_address(address + 40).value  # the bindings keep a list of their own
        names = [driver.CUlaunchAttribute(_ptr=attributes).id.name] * config.numAttrs
        first = ctypes.c_uint32.from_address(parameters[0]).value
        seen.append((function, shape, config.sharedMemBytes, int(config.hStream), names, first, extra))
        return int(result)

    untyped = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(launch_kernel, ctypes.c_void_p).value)
    monkeypatch.setattr(launch, "direct", lambda name, _alive=launch_kernel: untyped)
    return seen


@pytest.mark.parametrize("is_dependent", [False, True])
def test_each_kernel_gets_its_own_shape_and_arguments(monkeypatch, is_dependent):
    seen, call = mock_driver(monkeypatch), prepared(is_dependent, 3)
    call()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    dependent = ["CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"] * is_dependent
    assert seen == 2 * [
        (2**40, [7, 1, 1, 128, 1, 1], 4096, STREAM, dependent, 256, None),
        (2**40 + 1, [3, 2, 1, 8, 4, 1], 0, STREAM, ["CU_LAUNCH_ATTRIBUTE_COOPERATIVE"], 6, None),
    ]


@pytest.mark.parametrize(
    ("error", "message"), [("INVALID_VALUE", "INVALID_VALUE"), ("COOPERATIVE_LAUNCH_TOO_LARGE", "second needs 6 SMs")]
)
def test_a_refused_launch_raises_and_is_the_last(monkeypatch, error, message):
    seen = mock_driver(monkeypatch, getattr(driver.CUresult, f"CUDA_ERROR_{error}"))
    with pytest.raises(fe.FrontendError, match=message):
        prepared(True, 3)()
    assert len(seen) == 1


def test_a_carveout_follows_the_other_attribute():
    address, count = launch.attributes_of(KERNELS[0], True, 29)
    first, second = (driver.CUlaunchAttribute(_ptr=address + 72 * n) for n in range(count))
    assert first.value.programmaticStreamSerializationAllowed == 1
    assert (second.id.name, second.value.sharedMemCarveout) == (
        "CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT",
        29,
    )


def resident(blocks, shared_bytes):
    """The blocks that an H100's SM holds, or None if the launch keeps the default."""
    kernel = Kernel("k", "", (blocks,), (128,), shared_bytes, (), (), ())
    asked, percent = residency(kernel, fe.create_handle("sm_90").backend.target)
    assert asked >= shared_bytes
    return percent and min(n for n in (8, 16, 32, 64, 100, 132, 164, 196, 228) if 100 * n >= 228 * percent) * 1024 // (
        asked + 1024
    )


def test_an_sm_has_room_only_for_its_share_of_a_small_grid():
    assert [resident(blocks, 60_000) for blocks in (1, 132, 133, 264, 265, N)] == [None, 1, 2, 2, None, None]
    assert [resident(132 * share, 128) for share in range(1, 17)] == [2, *range(2, 16), None]
    assert resident(132 * 7, 4096) is None


def test_nodes_are_laid_out_as_the_driver_reads_them():
    from frontend.backends.gpu.driver.patched_graph import _NODE

    node = np.array([(2**40, range(1, 8), 2**41, [0] * 3)], _NODE)
    seen = driver.CUDA_KERNEL_NODE_PARAMS(_ptr=node.ctypes.data)
    assert [getattr(seen, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"] == [1, 2, 3, 4, 5, 6]
    assert (int(seen.func), seen.sharedMemBytes, int(seen.kernelParams), int(seen.ctx)) == (2**40, 7, 2**41, 0)


@pytest.mark.parametrize("is_own_stream", [False, True])
def test_a_patched_graph_keeps_each_queued_launch_apart(gpu_handle, monkeypatch, is_own_stream):
    """The GPU is held back, so that every launch is still queued when the next one patches the graph."""
    import torch

    from frontend.backends.gpu.driver.cuda_graph import CudaGraph

    graph, w = fe.Graph().set_io_data_type(fe.DataType_t.HALF), torch.eye(64).roll(1, 1).half().cuda()
    y = X = graph.tensor(fe.Tensor_attributes(dim=(fe.Dim("n", min=257, max=1024), 64)))
    W = graph.tensor_like(w)
    for _ in range(10):
        y = y @ W
    y.set_output(True)
    graph.build(gpu_handle)
    replays, replay = [], CudaGraph.launch
    monkeypatch.setattr(CudaGraph, "launch", lambda *given: replays.append(replay(*given)))
    inputs = [torch.randn(n, 64).half().cuda() for n in range(300, 1000, 14)]
    outputs = [torch.full_like(x, torch.nan) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if is_own_stream else None):
        torch.cuda._sleep(200_000_000)
        for x, result in zip(inputs, outputs, strict=True):
            graph.execute({X: x, W: w, y: result})
    torch.cuda.synchronize()
    assert all(torch.equal(result, x.roll(10, 1)) for x, result in zip(inputs, outputs, strict=True))
    assert len(replays) > len(inputs) // 2
