import pytest
import torch

from frontend.torch import assembly, partition, planning
from tests import emulator


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.emulator), pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where our kernels run. The emulator takes the CPU's tensors, and plans nothing ahead, as it compiles slowly."""
    if request.param == "cpu":
        handle = emulator.create_handle()
        monkeypatch.setattr(planning, "handle_for", lambda _: handle)
        monkeypatch.setattr("frontend.planner.tracing.points_near", lambda *_: ())
    return request.param


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    partition._fallbacks.clear()
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False  # the tolerances are those of strict float32
    with (
        torch.compiler.config.patch(force_disable_caches=True),  # or a test may load another's plans
        # In PyTorch 2.11, threads that call a function with dynamic=True can leave its settings behind.
        torch._dynamo.config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True),
    ):
        yield
    cudnn.allow_tf32, matmul.allow_tf32 = before


@pytest.fixture
def graphs(monkeypatch):
    """Every run that the back end plans."""
    built, run = [], assembly.Run
    monkeypatch.setattr(assembly, "Run", lambda *arguments: built.append(run(*arguments)) or built[-1])
    return built


def close_to(actual, expected, share):
    """Within a share of the largest expected magnitude."""
    assert actual.shape == expected.shape
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * expected.abs().max().item())
