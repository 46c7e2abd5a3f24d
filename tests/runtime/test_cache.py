"""The disk cache of kernels. A handle for an architecture keeps none in memory, so every build goes to the disk."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import frontend as fe
from frontend.backends.gpu.driver import nvrtc as compiler
from frontend.planner.compilation import build_together
from frontend.planner.dynamic import plan_traced
from frontend.runtime import disk_cache
from frontend.runtime.capture import Captured
from tests.helpers import Net

# All of them have compiled before any writes the entry.
RACE = """
import multiprocessing
import frontend as fe
from frontend.backends.gpu.driver import nvrtc as compiler

def compile_then_wait(*arguments, compile_source=compiler.compile_source):
    result = compile_source(*arguments)
    barrier.wait()
    return result

context = multiprocessing.get_context("fork")
barrier, compiler.compile_source = context.Barrier(16), compile_then_wait
graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT)
graph.neg(graph.tensor(fe.Tensor_attributes().set_dim([8]))).set_output(True)
racers = [context.Process(target=graph.build, args=[fe.create_handle("sm_80")]) for _ in range(16)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
assert [racer.exitcode for racer in racers] == [0] * 16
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


def test_a_full_disk_only_costs_compiling(cache, compiled, monkeypatch):
    def write_a_part(path, content, write_bytes=Path.write_bytes):
        write_bytes(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    build()
    assert len(compiled) == 1 and not list((cache / "kernels").iterdir())


def test_a_read_only_folder_still_serves(compiled, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    build()
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    build()
    build(mode="ABS")
    assert len(compiled) == 2


def test_the_longest_unused_entries_make_room(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 32_000)
    names = [f"kernels/{disk_cache.digest(str(number))}.cubin" for number in range(100)]
    others = [f"tuning/{disk_cache.digest('')}.json", "kernels/notes.txt"]
    for age, name in enumerate([*others, *names]):
        disk_cache.write(name, bytes(1000))
        os.utime(cache / name, (age, age))
        disk_cache.read(names[0])
        assert sum(path.stat().st_size for path in cache.glob("kernels/*.cubin")) <= 32_000
    assert all(map(disk_cache.read, [*others, names[0], *names[-25:]])) and not disk_cache.read(names[1])
    assert set(cache.glob("*/*")) - set(disk_cache.entries()) == {cache / "kernels/notes.txt"}


def test_sixteen_cold_processes_race_for_one_entry(cache, compiled):
    subprocess.run([sys.executable, "-c", RACE], check=True, timeout=300)
    assert sorted(path.suffix for path in (cache / "kernels").iterdir()) == [".cu", ".cubin"]
    build()
    assert compiled == []


def test_kernels_compile_while_planning_goes_on_and_only_once(compiled, cache):
    compiler._started.cache_clear()
    cache.write_text("a file, so that no folder can be made here")
    net = Net("float32")
    net.op("NEG", net.random((8,))).set_output(True)
    compilation = plan_traced(net.graph.declaration, fe.create_handle("sm_80").backend, Captured(), compiles_ahead=True)
    (future,) = compiler._started().values()
    assert future.result() and len(compiled) == 1
    build_together([compilation])
    assert len(compiled) == 1 and not compiler._started()
