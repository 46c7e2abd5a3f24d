"""The disk cache of kernels. A handle for an architecture keeps none in memory, so every build goes to the disk."""

import subprocess
import sys

import pytest

import frontend as fe
from frontend.cuda import compiler
from tests.helpers import Net

# Says when it has compiled, and waits for a word before it writes the entry.
RACER = """
import frontend as fe
from frontend.cuda import compiler

def compile_then_wait(*arguments, compile_source=compiler.compile_source):
    result = compile_source(*arguments)
    print("compiled", flush=True)
    input()
    return result

compiler.compile_source = compile_then_wait
graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT)
X = graph.tensor(fe.Tensor_attributes().set_name("input0").set_dim([8]))
graph.pointwise(X, fe.Pointwise_attributes().set_mode(fe.PointwiseMode_t.NEG)).set_output(True)
graph.build(fe.create_handle("sm_80"))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRONTEND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The sources that have gone to NVRTC."""
    sources, compile_source = [], compiler.compile_source

    def spy(source, target):
        sources.append(source)
        return compile_source(source, target)

    monkeypatch.setattr(compiler, "compile_source", spy)
    return sources


def build(device="sm_80", mode="NEG", dtype="float32", stride=1, alignment=16):
    net = Net(dtype)
    net.op(mode, net.random((8,), [stride]).set_alignment(alignment)).set_output(True)
    net.graph.build(fe.create_handle(device))


def test_second_build_compiles_nothing(compiled):
    build()
    build()
    assert len(compiled) == 1


def test_source_lies_beside_the_cubin(cache, compiled):
    build()
    (cubin,) = cache.rglob("*.cubin")
    assert cubin.read_bytes().startswith(b"\x7fELF")
    assert [cubin.with_suffix(".cu").read_text()] == compiled


@pytest.mark.parametrize(
    "change",
    [dict(device="sm_90"), dict(mode="ABS"), dict(dtype="float16"), dict(stride=2), dict(alignment=4)],
    ids=str,
)
def test_any_change_gives_a_new_entry(cache, change):
    build()
    build(**change)
    assert len(list(cache.rglob("*.cubin"))) == 2


@pytest.mark.parametrize("length", [0, 10, 1000, -1])
def test_truncated_entry_is_compiled_again_and_repaired(cache, compiled, length):
    build()
    (cubin,) = cache.rglob("*.cubin")
    cubin.write_bytes(cubin.read_bytes()[:length])
    build()
    assert len(compiled) == 2
    build()
    assert len(compiled) == 2


def test_unwritable_folder_only_costs_compiling(cache, compiled):
    cache.write_text("in the way")  # unlike permissions, this also stops root
    build()
    build()
    assert len(compiled) == 2
    assert cache.read_text() == "in the way"


def test_failed_write_leaves_no_draft(cache, compiled):
    build()
    (cubin,) = cache.rglob("*.cubin")
    cubin.unlink()
    cubin.mkdir()
    build()
    assert len(compiled) == 2
    assert set(cubin.parent.iterdir()) == {cubin, cubin.with_suffix(".cu")}


def test_two_processes_race_for_one_entry(cache, compiled):
    def start():
        return subprocess.Popen([sys.executable, "-c", RACER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with start() as first, start() as second:
        assert first.stdout.readline() == second.stdout.readline() == "compiled\n"
        for racer in (first, second):
            print("go", file=racer.stdin, flush=True)
    assert first.returncode == second.returncode == 0
    assert sorted(path.suffix for path in (cache / "kernels").iterdir()) == [".cu", ".cubin"]
    build()
    assert compiled == []
