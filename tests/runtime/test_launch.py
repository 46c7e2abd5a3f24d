"""What reaches the driver's cuLaunchKernelEx, read back through NVIDIA's own description of its structures."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import frontend as fe
from frontend.backends.gpu.kernel import Kernel

driver = pytest.importorskip("cuda.bindings.driver")
launch = pytest.importorskip("frontend.backends.gpu.driver.launch")

KERNELS = [
    Kernel("first", "", (1,), (128,), 4096, (bytes(4), bytes(8)), (), ()),
    Kernel("second", "", (1,), (8, 4), 0, (bytes(4),), (), (), is_cooperative=True),
]
FUNCTIONS = [SimpleNamespace(handle=2**40 + number) for number in range(2)]
GRIDS, STREAM = (7, 1, 1, 2**31 - 1, 3, 2), 2**41


def mock_driver(monkeypatch, result=driver.CUresult.CUDA_SUCCESS):
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
    def launch_kernel(address, function, parameters, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        attributes = ctypes.c_void_p.from_address(address + 40).value  # the bindings keep a list of their own
        names = [driver.CUlaunchAttribute(_ptr=attributes).id.name] * config.numAttrs
        first = ctypes.string_at(parameters[0], 4)
        seen.append((function, shape, config.sharedMemBytes, int(config.hStream), names, first, extra))
        return int(result)

    untyped = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(launch_kernel, ctypes.c_void_p).value)
    monkeypatch.setattr(launch, "direct", lambda name, _alive=launch_kernel: untyped)
    return seen


@pytest.mark.parametrize("is_dependent", [False, True])
def test_each_kernel_gets_its_own_shape_and_arguments(monkeypatch, is_dependent):
    seen, launches = mock_driver(monkeypatch), launch.Launches(KERNELS, FUNCTIONS, is_dependent)
    launches.launch((1,) * 6, bytes(16), 0)
    launches.launch(GRIDS, b"abcdefghijklmnop", STREAM)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launches.launch, GRIDS, b"abcdefghijklmnop", STREAM).result()
    dependent = ["CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"] * is_dependent
    assert seen[2:] == 2 * [
        (2**40, [7, 1, 1, 128, 1, 1], 4096, STREAM, dependent, b"abcd", None),
        (2**40 + 1, [2**31 - 1, 3, 2, 8, 4, 1], 0, STREAM, ["CU_LAUNCH_ATTRIBUTE_COOPERATIVE"], b"mnop", None),
    ]


@pytest.mark.parametrize(
    ("error", "message"), [("INVALID_VALUE", "INVALID_VALUE"), ("COOPERATIVE_LAUNCH_TOO_LARGE", "second needs 6 SMs")]
)
def test_a_refused_launch_raises_and_is_the_last(monkeypatch, error, message):
    seen = mock_driver(monkeypatch, getattr(driver.CUresult, f"CUDA_ERROR_{error}"))
    with pytest.raises(fe.FrontendError, match=message):
        launch.Launches(KERNELS, FUNCTIONS, True).launch((1, 1, 1, 3, 2, 1), bytes(16), 0)
    assert len(seen) == 1
