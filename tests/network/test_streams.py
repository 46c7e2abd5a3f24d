"""Networks on arrays that stay on a GPU: streams, captures, and failures that are reported later."""

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.network import checks

BUSY_CYCLES = 400_000_000  # about 0.2 s
TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)
OUT_OF_RANGE = "Gather 'lookup': an index is out of range"


def embedding(handle):
    network = fe.Network(handle=handle).add_op("table", "Constant", [], ["rows"], value=TABLE)
    return network.add_op("lookup", "Gather", ["rows", "ids"], ["y"])


def ids(*numbers):
    return torch.tensor(numbers, device="cuda")


@pytest.mark.nvrtc
def test_the_kernel_that_logs_failures_compiles():
    assert "1 kernel(s)" in checks.recorder(2, fe.create_handle("sm_90")).explain()


def test_a_logged_failure_outlasts_later_runs_and_is_raised_once(gpu_handle):
    log = checks.FailureLog(["first", "second"], checks.recorder(2, gpu_handle), 0)
    for passed in ([True, False], [True, True]):
        log.record(torch.tensor(passed, device="cuda"))
    torch.cuda.synchronize()
    with pytest.raises(fe.FrontendError, match="second"):
        log.raise_if_failed()
    log.raise_if_failed()


@pytest.mark.usefixtures("only_own_class")
def test_a_failed_call_fills_no_output(handle):
    y = np.full((2, 2), 9, np.float32)
    with pytest.raises(fe.FrontendError, match=OUT_OF_RANGE):
        embedding(handle).execute({"ids": np.array([1, 4])}, {"y": y})
    assert (y == 9).all()


def test_a_bad_index_on_a_gpu_is_raised_later_without_waiting(gpu_handle):
    network, good, bad = embedding(gpu_handle), {"ids": ids(1, -1)}, {"ids": ids(1, 4)}
    network.execute(good)
    torch.cuda._sleep(BUSY_CYCLES)
    y = network.execute(bad)["y"]
    assert not torch.cuda.current_stream().query()
    y.cpu()
    with pytest.raises(fe.FrontendError, match=OUT_OF_RANGE):
        network.execute(good)
    assert network.execute(good)["y"].tolist() == [[2, 3], [6, 7]]

    network.synchronize().execute(bad)
    with pytest.raises(fe.FrontendError, match=OUT_OF_RANGE):
        network.synchronize()
    with pytest.raises(fe.FrontendError, match=OUT_OF_RANGE):
        network.execute(bad, {"y": np.zeros((2, 2), np.float32)})


def test_a_captured_network_is_still_checked(gpu_handle):
    network, indices = embedding(gpu_handle), ids(1, 2)
    network.execute({"ids": indices})
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = network.execute({"ids": indices})["y"]
    captured.replay()
    network.synchronize()
    assert y.tolist() == [[2, 3], [4, 5]]
    indices.fill_(4)
    captured.replay()
    with pytest.raises(fe.FrontendError, match=OUT_OF_RANGE):
        network.synchronize()


class Foreign:
    """An array of another library, which notes the streams that it is exported to."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **settings):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **settings)


def test_copies_and_dlpack_use_the_handles_stream(gpu_handle):
    side = torch.cuda.Stream()
    network = fe.Network(handle=gpu_handle.set_stream(side.cuda_stream)).add_op("negate", "Neg", ["x"], ["y"])
    x, other, y = (torch.full((4, 8), number, device="cuda") for number in (1.0, 7.0, 0.0))
    torch.cuda.synchronize()
    network.execute({"x": other}, {"y": y})
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
    network.execute({"x": x}, {"y": y})
    network.synchronize()
    assert (y == -1).all()

    network.execute({"x": (foreign := Foreign(x))})
    network.synchronize()
    assert set(foreign.streams) == {side.cuda_stream}
