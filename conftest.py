"""Fixtures that run one test body on each back end."""

import functools
import gc
import os
import tempfile

import pytest

# The tensors are small and the workers many, so thread pools would only compete. NumPy reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import frontend as fe

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
EMULATOR = pytest.param("emulator", marks=pytest.mark.emulator)


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def create_handle(device):
    if device == "emulator":
        from tests import emulator

        return emulator.create_handle()
    return fe.create_handle(device)


def pytest_configure(config):
    gc.set_threshold(50_000)  # importing and tracing make many objects, and few cycles
    if hasattr(config, "workerinput"):
        return  # Workers inherit the controller's environment, and so share its cache.
    if not (cache := os.environ.get("FRONTEND_TEST_CACHE")):  # a folder that keeps compiled kernels between runs
        config.add_cleanup((temporary := tempfile.TemporaryDirectory(prefix="frontend-cache-")).cleanup)
        cache = temporary.name
    os.makedirs(cache, exist_ok=True)
    os.environ["FRONTEND_CACHE_DIR"] = os.environ["EMULATOR_LIBRARIES"] = cache


def is_on_the_default_device(item):
    """Examples take no fixture, so that they can be copied."""
    is_example = item.path.parent.name == "samples" or item.path.stem in ("test_docs", "test_notebooks")
    return is_example and not any(name.endswith("handle") for name in item.fixturenames)


def pytest_collection_modifyitems(items):
    for item in items:
        if is_on_the_default_device(item) and has_gpu():
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of PyTorch


@pytest.fixture(params=["cpu", EMULATOR, CUDA])
def handle(request):
    """Every back end, including the portable kernels built for the host."""
    return create_handle(request.param)


@pytest.fixture(params=[EMULATOR, CUDA])
def device_handle(request):
    """The back ends that run our kernels."""
    return create_handle(request.param)


@pytest.fixture(params=["cpu", CUDA])
def real_handle(request):
    """The back ends that users have, for work too large for the emulator."""
    return fe.create_handle(request.param)


@pytest.fixture
def cpu_handle():
    return fe.create_handle("cpu")


@pytest.fixture(params=[CUDA])
def gpu_handle(request):
    return fe.create_handle(request.param)
