"""The back end around the operators: its arguments, its plans, threads, errors and fallbacks."""

import gc
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.torch_version import TorchVersion

from frontend.backends.cpu.backend import CpuBackend
from frontend.ops.contraction import Contraction
from frontend.planner.compilation import Compilation
from frontend.torch import aten, fallbacks
from frontend.torch.settings import Settings


def compiled(function, **keywords):
    return torch.compile(function, backend="frontend", **keywords)


@pytest.mark.parametrize(
    ("keywords", "tunes"),
    [
        ({"mode": "reduce-overhead"}, False),
        ({"mode": "max-autotune"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, True),
        ({"options": {"max_autotune": True}}, True),
        ({"options": {"triton.cudagraphs": True}}, False),
    ],
)
def test_modes_and_options(device, monkeypatch, keywords, tunes):
    tuned, tune = [], Compilation.tune
    monkeypatch.setattr(Compilation, "tune", lambda compilation: tuned.append(compilation) or tune(compilation))
    x = torch.randn(4, 8, device=device)
    torch.testing.assert_close(compiled(lambda x: x.relu(), **keywords)(x), x.relu())
    assert (bool(tuned), fallbacks()) == (tunes, {})


@pytest.mark.parametrize("flag", ["algorithms", "cudnn"])
def test_determinism_rules_out_autotuning(device, monkeypatch, flag):
    def step(run):
        y = run(x, torch.tensor([0, 1, 0], device=device))
        return y, *torch.autograd.grad(y.square().sum(), x)

    def function(x, rows):
        return F.interpolate(x[rows], scale_factor=2, mode="bilinear")

    x = torch.randn(2, 2, 4, 4, device=device, requires_grad=True)
    expected = step(function)
    monkeypatch.setattr(Compilation, "tune", lambda _: pytest.fail("the plan depends on timing"))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", flag == "cudnn")
    torch.use_deterministic_algorithms(flag == "algorithms")
    try:
        torch.testing.assert_close(step(compiled(function, mode="max-autotune")), expected, rtol=1e-4, atol=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert fallbacks() == {}


def test_an_old_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0+cu128"))
    with pytest.raises(ImportError, match=r"PyTorch 2.11 or newer, but this is 2.10.0"):
        importlib.reload(sys.modules["frontend.torch"])


def test_threads_bring_new_shapes(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).requires_grad_(False).to(device)
    call, ours = torch.nn.Module.__call__, compiled(model, dynamic=True)
    ours(torch.ones(5, 8, device=device))  # PyTorch's own tracing patches nn.Module, so it must not race with calls
    inputs = [torch.randn(rows, 8, device=device) for rows in range(9, 33)]
    with ThreadPoolExecutor(4) as pool:
        pairs = list(pool.map(lambda x: (ours(x), model(x)), inputs))
    for got, expected in pairs:
        torch.testing.assert_close(got, expected)
    assert torch.nn.Module.__call__ is call
    assert fallbacks() == {}


def test_symbolic_sizes_in_both_passes(device):
    def function(x, n):
        return (x[: x.shape[0] // 2].flatten() * n / x.shape[1] ** 0.5).sin().mean()

    ours = compiled(function, dynamic=True)
    for rows, columns, n in [(6, 5, 2), (9, 4, 3), (9, 4, 5)]:
        x = torch.randn(rows, columns, device=device, requires_grad=True)
        actual, expected = ((y, *torch.autograd.grad(y, x)) for y in (ours(x, n), function(x, n)))
        torch.testing.assert_close(actual, expected)
    assert fallbacks() == {}


def test_sizes_that_depend_on_data(device):
    def function(x):
        return x.exp()[x > 0].sin().sum() * x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function, fullgraph=True)
        for x in torch.randn(3, 8, device=device):
            torch.testing.assert_close(ours(x), function(x))
    assert "depends on data" in fallbacks()["aten.sin.default"]


def test_a_plan_serves_any_storage_offset(device):
    def function(x):
        return x.as_strided((2, 2), (2, 1), 0) * 2 + x.as_strided((2, 2), (2, 1))

    base, ours = torch.arange(12.0, device=device), compiled(function)
    for x in (base[:4], base[4:8], base[1:5]):
        torch.testing.assert_close(ours(x), function(x))


def test_a_long_chain_of_views(device):
    def function(x):
        for _ in range(400):
            x = x[1:]
        return x + 1, x.cummax(0).values

    x = torch.arange(500.0, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert set(fallbacks()) == {"aten.cummax.default"}


def test_unusual_tensors_do_not_crash():
    def function(x):
        return (x * 2).relu()

    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert (compiled(function)(jagged).values() == 2).all()
    assert compiled(function)(torch.eye(2).to_sparse()).to_dense().tolist() == [[2, 0], [0, 2]]
    assert compiled(function)(torch.ones(3, device="meta")).is_meta
    assert compiled(function)(torch.ones(2, dtype=torch.int16)).tolist() == [2, 2]
    assert compiled(lambda x: F.pad(x, ()) + 1)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("stage", ["translation", "build"])
def test_any_exception_falls_back(monkeypatch, stage):
    def broken(*arguments):
        raise ZeroDivisionError("planted")

    if stage == "translation":
        monkeypatch.setitem(aten.ATEN, "sin", broken)
    else:
        monkeypatch.setattr(CpuBackend, "build", broken)
    x = torch.randn(3, 2)
    torch.testing.assert_close(compiled(lambda x: x.exp().t().sin())(x), x.exp().t().sin())
    assert "planted" in fallbacks()["aten.sin.default"]
    assert ("aten.exp.default" in fallbacks()) == (stage == "build")


@pytest.mark.parametrize("index", [4, -1, 2**32])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda w, i: F.embedding(i, w),
        lambda w, i: w.index_select(1, i),
        lambda w, i: w.gather(1, i[None]),
        lambda w, i: w.index_copy(0, i, w[2:]),
        lambda w, i: w.scatter_add(1, i[None], w[:1, :2]),
        lambda w, i: F.cross_entropy(w[:2], i),
        lambda w, i: w[:, torch.where(i < 0, i - 4, i - 4 * (i == 3))],
    ],
)
def test_an_index_out_of_range_raises(lookup, index):
    table, ours = torch.randn(4, 4, requires_grad=True), compiled(lookup)
    torch.testing.assert_close(ours(table, torch.tensor([3, 0])), lookup(table, torch.tensor([3, 0])))
    with pytest.raises(IndexError, match="less than 4"):
        ours(table, torch.tensor([1, index]))


BAD_INDEX = """
import torch
from frontend.torch import backend, fallbacks
model = torch.compile(torch.nn.Embedding(4, 8).cuda(), backend=backend)
good, bad = torch.tensor([1, 3]).cuda(), torch.tensor([1, 4]).cuda()
model(good)
torch.cuda.set_sync_debug_mode("error")
model(good)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
print("good", fallbacks(), flush=True)
model(bad)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_an_index_out_of_range_asserts_on_the_device():
    """In a process of its own, as a device-side assert ends the CUDA context."""
    result = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True, timeout=120)
    assert "good {}" in result.stdout, result.stderr
    assert result.returncode and "device-side assert" in result.stderr


@pytest.mark.gpu
def test_a_captured_plan_outlives_the_cache():
    def function(x):
        return x * torch.arange(64, device="cuda")  # a constant, which the plan owns

    ours, x = compiled(function, dynamic=True), torch.ones(3, 64, device="cuda")
    ours(x)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = ours(x)
    for rows in range(4, 14):
        ours(torch.ones(rows, 64, device="cuda"))
    gc.collect()
    x.fill_(2)
    captured.replay()
    torch.testing.assert_close(y, function(x))


def test_the_plans_of_all_shapes_share_the_owner_of_captured_plans(graphs):
    ours = compiled(lambda x: x + 1, dynamic=True)
    for size in (2, 3, 2):
        ours(torch.ones(size))
    first, second = graphs
    assert first.compilation.captured is second.compilation.captured


def test_a_model_on_the_cpu_does_not_start_cuda(monkeypatch):
    def refuse():
        raise AssertionError("CUDA was started")

    ours = compiled(lambda x: x + 1, dynamic=True)
    ours(torch.ones(2))  # Dynamo itself saves CUDA's random state while it traces
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", refuse)
    assert ours(torch.ones(3)).tolist() == [2, 2, 2]
    assert fallbacks() == {}


def test_tf32_follows_the_flags_at_each_call(graphs):
    ours, x = compiled(lambda x: F.conv2d(x, x).flatten(1) @ x[0, 0]), torch.ones(2, 2, 2, 2)
    for conv, matmul in [(True, False), (False, False), (False, True)]:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, matmul
        ours(x)
        nodes = graphs[-1].compilation.declaration.lowered().nodes
        assert [node.allows_tf32 for node in nodes if isinstance(node.op, Contraction)] == [conv, matmul]


def test_tf32_follows_the_newer_flags(monkeypatch):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    try:
        conv.fp32_precision, matmul.fp32_precision = "tf32", "ieee"
        assert Settings.current(False) == (False, False, True)
        matmul.fp32_precision = "tf32"
        assert Settings.current(False) == (False, True, True)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert Settings.current(False) == (False, False, False)
    finally:
        conv.fp32_precision, matmul.fp32_precision = before


def test_the_backward_pass_can_run_twice():
    x = torch.randn(4, 4, requires_grad=True)
    loss = torch.compile(lambda x: ((x @ x) @ (x @ x.T)).sum(), backend="frontend")(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
