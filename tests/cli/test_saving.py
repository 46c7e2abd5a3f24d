"""`frontend run` and `frontend compile` destroy no file, and name what is wrong with an input."""

import errno
import io
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import frontend as fe
from frontend.cli import app

from .test_cli import invoke, output_of

RUN, COMPILE = "run m.onnx --device cpu --input x=x.npy", "compile g.json --arch sm_80"
PLAN = b"opgraph-frontend plan\n"


def save_model(outputs=("y",), **options):
    x, *results = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3]) for name in ("x", *outputs))
    nodes = [helper.make_node("Add", ["x", "w"], [name]) for name in outputs]
    weights = numpy_helper.from_array(np.ones(3, "f4"), "w")
    onnx.save(helper.make_model(helper.make_graph(nodes, "model", [x], results, [weights])), "m.onnx", **options)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    np.save("x.npy", np.ones((2, 3), "f4"))
    graph = fe.Graph()
    (-graph.tensor_like(np.ones(4, "f4"))).set_output(True)
    Path("g.json").write_text(graph.to_json())


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(command, cause):
    before, result = snapshot(), invoke(command)
    assert result.exit_code == 1 and cause in result.stderr, result.output
    assert "pickle" not in result.stderr and snapshot() == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("source", ["x.npy", "m.onnx", "weights.bin"])
def test_run_does_not_replace_an_input(source, link):
    save_model(["a", "y"], save_as_external_data=True, location="weights.bin", size_threshold=0)
    link(source, "y.npy")
    # onnx itself refuses weights that have a second hard link.
    assert_refused(f"{RUN} --output .", source if link is os.link else "would replace the input")


def test_an_input_is_known_under_another_spelling():
    os.rename("x.npy", "y.npy")
    os.symlink(".", "here")
    assert_refused("run m.onnx --device cpu --input x=y.npy --output here", "would replace the input y.npy")
    assert_refused(f"{COMPILE} -o here/g.json", "would replace the input g.json")
    assert_refused(f"{COMPILE} -o absent/../g.json", "would replace the input g.json")


def test_a_link_and_a_mode_are_kept():
    Path("kept").write_text("old")
    os.chmod("kept", 0o640)
    os.symlink("kept", "y.npy")
    output_of(f"{RUN} --output .")
    assert Path("y.npy").is_symlink() and stat.S_IMODE(os.stat("kept").st_mode) == 0o640
    assert np.load("kept").tolist() == [[2, 2, 2]] * 2


def test_a_pipe_is_written_into():
    os.mkfifo("y.npy")
    with open(os.open("y.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        output_of(f"{RUN} --output .")
        assert np.load(io.BytesIO(reader.read())).tolist() == [[2, 2, 2]] * 2
    assert Path("y.npy").is_fifo()


def test_a_plan_on_standard_output_comes_alone():
    os.symlink("/dev/stdout", "stdout")
    environment = os.environ | {"PYTHONPATH": str(Path(fe.__file__).parents[1])}
    command = [sys.executable, "-m", "frontend", *COMPILE.split(), "-o", "stdout"]
    done = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert fe.Graph().deserialize(done.stdout, fe.create_handle("sm_80")).explain() in done.stderr.decode()


def test_outputs_that_are_one_file_are_refused():
    save_model(["a", "y"])
    os.symlink("a.npy", "y.npy")
    assert_refused(f"{RUN} --output .", "same file as another output")


def test_a_failed_write_changes_no_file(monkeypatch):
    def fill_the_disk_at_the_second_file(descriptor):
        if next(calls):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_model(["a", "y"])
    Path("a.npy").write_text("old")
    calls = iter(range(2))
    monkeypatch.setattr(os, "fsync", fill_the_disk_at_the_second_file)
    assert_refused(f"{RUN} --output .", "y.npy cannot be written: No space")
    os.mkdir("y.npy")
    assert_refused(f"{RUN} --output .", "y.npy cannot be written: it is a folder")


def test_outputs_that_need_no_kernel_are_saved():
    np.save("x.npy", np.ones((0, 3), "f4"))
    output_of(f"{RUN} --output out")
    assert np.load("out/y.npy").shape == (0, 3)


def test_a_name_that_the_terminal_cannot_show_is_escaped():
    save_model(["重"])
    result = CliRunner(charset="latin-1").invoke(app, RUN, catch_exceptions=False)
    assert r"Output '\u91cd'" in result.stdout


def saved(array, save=np.save):
    save(stream := io.BytesIO(), array)
    return stream.getvalue()


WHOLE = saved(np.ones((2, 3), "f4"))
BAD_ARRAYS = {
    "it is empty": b"",
    "zip archive": saved(np.ones(3), np.savez),
    "such as .npz": b"PK\x03\x04 cut",
    "saved Python object": pickle.dumps(np.ones(3)),
    "holds Python objects": saved(np.array([{}, 1])),
    "of the type <U1": saved(np.array(["a"])),
    "takes 24 bytes, but it has 20": WHOLE[:-4],
    "header is cut short": WHOLE[:30],
    "or malformed": WHOLE.replace(b"(2, 3)", b"(2, 3 "),
    "is damaged": WHOLE[:8] + b"\xff\xff" + b" " * 70000,
    "write one with numpy.save": b"1,2,3\n",
}


@pytest.mark.parametrize("cause", BAD_ARRAYS)
def test_a_bad_array_is_named(cause):
    Path("x.npy").write_bytes(BAD_ARRAYS[cause])
    assert_refused(f"{RUN} --output out", cause)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("run g.json", "g.json cannot be read as an ONNX model"),
        ("run x.npy", "x.npy cannot be read as an ONNX model"),
        ("run empty", "empty cannot be read as an ONNX model"),
        ("run cut.onnx", "cut.onnx cannot be read as an ONNX model"),
        ("run other.json", "other.json cannot be read as an ONNX model"),
        ("run m.onnx --input x=.", "Is a directory"),
        ("compile cut.onnx --arch sm_80 -o out", "cut.onnx cannot be read as an ONNX model"),
        ("compile g.json --arch sm_80 --size n=1 -o out", "--size and --dtype are for ONNX models"),
        ("compile plan --arch sm_80 -o out", "it is a compiled plan"),
        ("compile empty --arch sm_80 -o out", "it is empty"),
        ("compile other.json --arch sm_80 -o out", "the graph file is damaged"),
    ],
)
def test_a_wrong_kind_of_file_is_named(command, cause):
    files = {"plan": PLAN, "empty": b"", "cut.onnx": Path("m.onnx").read_bytes()[:40], "other.json": b'{"a": 1}'}
    for name, content in files.items():
        Path(name).write_bytes(content)
    assert_refused(command, cause)
