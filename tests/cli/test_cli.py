import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import frontend as fe
from frontend.backends.cpu.backend import CpuBackend
from frontend.cli import app
from tests.helpers import conv_reference

SMALL = "find conv --batch 2 --height 29 --width 29"


def invoke(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


def output_of(command):
    result = invoke(command)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_of(command):
    return json.loads(output_of(f"{command} --json"), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def ramp(shape, start, period):
    return (torch.arange(start, start + np.prod(shape), dtype=torch.float64) % period).reshape(shape)


def test_version():
    assert output_of("--version") == f"frontend {fe.__version__}\n"


def test_demo(real_handle):
    text = output_of(f"demo --device {real_handle.device}")
    assert re.search(rf"Device: +{real_handle.device}", text)
    assert all(step in text for step in ["conv_fprop", "add", "relu", "maxpool"])
    assert re.search(r"Workspace: [\d,]+ bytes\nTime: +[\d.,]+ [um]s", text)
    assert float(re.search(r"Error: +(\S+)", text)[1]) <= np.finfo(np.float16).eps


@pytest.mark.parametrize("command", ["demo", SMALL])
def test_commands_run_as_a_module_without_torch(command):
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('frontend', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", script, *command.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "conv_fprop" in result.stdout


def test_find_prints_each_algorithm():
    text = output_of(f"{SMALL} --device cpu")
    assert "x (2, 3, 29, 29), w (32, 3, 5, 5), y (2, 32, 29, 29)" in text
    assert set(re.findall(r"^\d\. (\w+)", text, re.MULTILINE)) == {"direct", "explicit_gemm", "fft"}
    assert text.count("digest 185650012523\n") == 2 and text.count("GFLOP/s, workspace of 0 bytes") == 3
    assert ". fft (FFT)\n" in text
    assert "winograd: it needs a 3x3 filter" in text


def test_find_accounts_for_every_engine_fastest_first(real_handle):
    report = report_of(f"{SMALL} --device {real_handle.device}")
    times = [algorithm["microseconds"] for algorithm in report["algorithms"]]
    assert len(times) > 1 and times == sorted(times)
    assert len(times) + len(report["declined"]) == 8
    for algorithm in report["algorithms"]:
        assert algorithm["plan"].startswith(algorithm["engine"])
        assert algorithm["digest"] == pytest.approx(185650012523, rel=1e-6 * ("FFT" in algorithm["notes"]))
        assert algorithm["gflops"] * algorithm["microseconds"] * 1000 == pytest.approx(2 * (2 * 32 * 29 * 29) * 75)


@pytest.mark.parametrize("layout", ["nchw", "NHWC"])
@pytest.mark.parametrize("conv_pass", ["fprop", "dgrad", "wgrad"])
def test_find_obeys_its_flags(real_handle, conv_pass, layout):
    """The stride leaves a row over, so neither gradient's shape follows from its operands."""
    sizes = "--batch 3 --channels 4 --height 8 --width 7 --filters 6 --filter-size 3 --stride 2 --padding 1 --groups 2"
    report = report_of(f"find conv {sizes} --pass {conv_pass} --layout {layout} --device {real_handle.device}")

    x = ramp((3, 4, 8, 7), 1 if conv_pass == "fprop" else 2, 71).requires_grad_()
    w = ramp((6, 2, 3, 3), 2, 71).requires_grad_()
    y = conv_reference(x, w, stride=2, padding=[1, 1])
    y.backward(ramp(y.shape, 1, 71))
    expected = {"fprop": y.detach(), "dgrad": x.grad, "wgrad": w.grad}[conv_pass]
    assert list(report["shapes"].values())[-1] == list(expected.shape)
    assert len(report["algorithms"]) > 1
    for algorithm in report["algorithms"]:
        assert algorithm["first"] == expected.ravel()[:3].tolist()
        assert algorithm["last"] == expected.ravel()[-3:].tolist()
        assert algorithm["digest"] == (ramp(expected.shape, 1, 83) * expected).sum().item()


@pytest.mark.parametrize(
    "name, first", [("float", 26692), ("tf32", 26692), ("double", 26692), ("half", 26688), ("bfloat16", 26752)]
)
def test_find_rounds_to_the_type(name, first):
    report = report_of(f"find conv --batch 1 --filters 1 --type {name} --device cpu")
    firsts = {algorithm["engine"]: algorithm["first"][0] for algorithm in report["algorithms"]}
    assert firsts == {"direct": first, "explicit_gemm": first, "fft": pytest.approx(first, rel=1e-5)}


def test_find_reports_overflow():
    command = f"{SMALL} --type half --device cpu"
    assert [algorithm["digest"] for algorithm in report_of(command)["algorithms"]] == [None] * 3
    assert "overflow HALF" in output_of(command)


def test_find_goes_on_when_an_engine_runs_out_of_memory(monkeypatch):
    def time(self, plans):
        return [np.inf if plan.name == "explicit_gemm" else 1.0 for plan in plans]

    monkeypatch.setattr(CpuBackend, "time", time)
    report = report_of(f"{SMALL} --device cpu")
    assert {algorithm["engine"] for algorithm in report["algorithms"]} == {"direct", "fft"}
    assert "memory" in report["declined"]["explicit_gemm"]


@pytest.mark.parametrize("flags", ["--batch 0", "--padding -1", "--stride two", "--type int4", "--groups 2"])
def test_bad_flag_is_named(flags):
    result = invoke(f"find conv {flags}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert flags.split()[0] in re.sub(r"\x1b\[[\d;]*m", "", result.stderr)


@pytest.mark.parametrize(
    "command, word",
    [
        ("demo --device abacus", "abacus"),
        (f"{SMALL} --device sm_90", "only plans"),
        (f"{SMALL} --filter-size 40", "40"),
        ("find conv --batch 1000000000", "1 TiB"),
    ],
)
def test_library_error_is_one_line(command, word):
    result = invoke(command)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(rf"error: .*{word}.*\n", result.stderr)


@pytest.mark.parametrize("command", ["", "demo", "doctor", "compile", "run", "find conv", "cache", "cache clear"])
def test_help_has_an_example(command):
    assert f"Example: frontend {command}" in re.sub(r"\x1b\[[\d;]*m", "", output_of(f"{command} --help"))
