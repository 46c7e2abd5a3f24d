"""Network files."""

import hashlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from typer.testing import CliRunner

import frontend as fe
from frontend.cli import app
from frontend.network import network_file
from frontend.network.checks import recorder
from frontend.network.network_file import MAGIC
from tests.files.test_damaged_files import STORED, check_harmless, damaged

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
# The stored files are of this model, for SIZES. It has a check, a constant output, and a size that is a sum.
TEXT = """(int64[new] ids, float[past, 4] cache, float["past + new", 1] mask) => (float[] y, int16[] z) {
    rows = Gather(table, ids) all = Concat<axis = 0>(cache, rows) y = Mul(all, mask)
    z = Constant<value = int16[2] {7, -7}>() }"""
SIZES = {"new": fe.Dim("new", 3, 4), "past": fe.Dim("past", 2, 4)}
CPU, HOPPER = STORED / "version_1_cpu.network", STORED / "version_1_sm_90.network"


def model():
    proto = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> m {TEXT}')
    proto.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    return proto


def network(handle):
    from frontend.onnx import load

    return load(model(), handle=handle)


def feeds(new, past):
    mask = np.arange(new + past, dtype=np.float32)[:, None]
    return {"ids": np.arange(new) * 2 - 1, "cache": np.ones((past, 4), np.float32), "mask": mask}


def check(loaded, new, past):
    y, z = loaded.execute(given := feeds(new, past)).values()
    np.testing.assert_array_equal(y, np.concatenate([given["cache"], TABLE[given["ids"]]]) * given["mask"], strict=True)
    np.testing.assert_array_equal(z, np.int16([7, -7]), strict=True)


def test_a_loaded_network_serves_its_ranges_and_checks_its_data(handle, tmp_path, monkeypatch):
    if handle.device == "emulator":  # It builds no custom kernel, and its flags are on the host already.
        monkeypatch.setattr(network_file, "recorder", lambda count, _: recorder(count, fe.create_handle("sm_90")))
        monkeypatch.setattr(network_file, "_recorder", lambda *_: None)
    network(handle).save(path := tmp_path / "a.network", SIZES)
    loaded = fe.Network.load(path, handle)
    for new, past in [(3, 2), (4, 3), (4, 4)]:
        check(loaded, new, past)
    with pytest.raises(fe.FrontendError, match="Gather 'rows': an index is out of range"):
        loaded.execute(feeds(3, 2) | {"ids": np.array([0, 10, 1])})


def test_every_size_is_covered(offline, tmp_path):
    network(offline).save(path := tmp_path / "a.network", {"new": fe.Dim("new", 1, 9), "past": fe.Dim("past", 0, 9)})
    loaded, plans = fe.Network.load(path, offline), set()
    for new, past in np.ndindex(9, 10):
        for name, array in feeds(new + 1, past).items():
            loaded.set_input_shape(name, array.shape)
        plans.add((call := loaded.optimize()._latest).plan)
        assert call.shapes["y"] == (new + 1 + past, 4)
    assert len(plans) < 20


def test_the_stored_model_runs(real_handle):
    check(fe.Network.load(CPU, real_handle), 5, 0)


@pytest.mark.parametrize("device", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_stored_plans_need_neither_onnx_nor_a_compiler(device):
    if fe.create_handle(device).backend.target.architecture != 90:
        pytest.skip("the file is for sm_90")
    program = f"""
import sys
sys.modules["onnx"] = sys.modules["frontend.backends.gpu.driver.nvrtc"] = None
import frontend as fe, numpy as np
network = fe.Network.load({str(HOPPER)!r}, fe.create_handle({device!r}))
print(network.describe())
if {device == "cuda"}:
    feeds = dict(ids=np.array([1, 2, 3]), cache=np.ones((2, 4), "f"), mask=np.ones((5, 1), "f"))
    assert network.execute(feeds)["y"][:, 0].tolist() == [1, 1, 4, 8, 12]
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Input 'mask': float32 (past + new, 1)\nSize 'new': from 3 to 4" in printed.stdout, printed.stderr
    assert not printed.returncode, printed.stderr


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (feeds(5, 2), "size 'new' is 5 in axis 0 of 'ids', but was saved as from 3 to 4"),
        (
            {"mask": np.ones((6, 1), np.float32)},
            r"'mask' is \(6, 1\), but was saved as \(past \+ new, 1\), which is \(5, 1\)",
        ),
        ({"ids": np.zeros(3, np.int32)}, r"'ids' is INT32 \(3,\), but the network was saved for INT64 \(new,\)"),
    ],
)
def test_a_call_outside_the_file_is_refused(changed, message):
    with pytest.raises(fe.FrontendError, match=message):
        fe.Network.load(HOPPER, fe.create_handle("sm_90")).execute(feeds(3, 2) | changed)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"new": 3}, "need a range or a number: 'past', 'past \\+ new'"),
        (SIZES | {"nwe": 3}, "unknown size 'nwe'; the nearest is 'new'"),
        (SIZES | {"new": fe.Dim("new")}, "'new' has no end"),
        (SIZES | {"new": (1, 4)}, "takes a number, a Dim"),
        (SIZES | {"new": fe.Dim("past", 1, 3)}, "'past' is both"),
        (SIZES | {"new": 2 * fe.Dim("n", 1, 3)}, "no input has an axis of just the size 'n'"),
        (SIZES | {"past + new": 9}, r"with new = 4, past = 4: Mul 'y': .* do not broadcast"),
    ],
)
def test_wrong_sizes_leave_the_old_file(offline, tmp_path, sizes, message):
    (path := tmp_path / "a.network").write_text("old")
    with pytest.raises(fe.FrontendError, match=message):
        network(offline).save(path, sizes)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_operations_added_by_name_keep_their_attributes(cpu_handle, tmp_path):
    built, x = fe.Network(fe.DataType_t.HALF, cpu_handle), np.float32([[-1, 2, 3]])
    built.add_op(
        "dense", "Dense", ["x"], ["a"], out_dim=np.int64(2), weight_1=[[1.0, 0, 0], [0, 1, 1]], bias_term=False
    )
    built.add_op("clip", "Clip", ["a"], ["b"], min=0.5, max=np.inf).add_op(
        "swap", "Transpose", ["b"], ["c"], perm=(1, 0)
    )
    built.add_op("cast", "Cast", ["c"], ["y"], to=np.float64).set_input_shape("x", x.shape)
    built.save(path := tmp_path / "a.network", {"x_0": fe.Dim("rows", 1, 8)})
    y = fe.Network.load(path, cpu_handle).execute({"x": x})["y"]
    np.testing.assert_array_equal(y, [[0.5], [5.0]], strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:30], "cut short"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:25] + b"\2" + data[26:], "format version 2.* upgrade"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends"),
        (lambda data: b"", "it is empty"),
        (lambda data: model().SerializeToString(), "it is an ONNX model"),
        (lambda data: data, "is for sm_90, but the device is the CPU"),
    ],
)
def test_a_wrong_file_is_named(cpu_handle, tmp_path, change, message):
    (path := tmp_path / "a.network").write_bytes(change(HOPPER.read_bytes()))
    with pytest.raises(fe.FrontendError, match=rf"a\.network .*{message}"):
        fe.Network.load(path, cpu_handle)


@pytest.mark.parametrize(("stored", "device"), [(CPU, "cpu"), (HOPPER, "sm_90")], ids=["model", "plans"])
def test_damage_under_a_true_checksum(stored, device, tmp_path):
    body, path = stored.read_bytes()[len(MAGIC) + 36 :], tmp_path / "a.network"
    end = 8 + int.from_bytes(body[:8], "little")

    def damage(rng):
        text = damaged(rng, body[8:end])
        changed = len(text).to_bytes(8, "little") + text + body[end:]
        return MAGIC + (1).to_bytes(4, "little") + hashlib.sha256(changed).digest() + changed

    def read(content):
        path.write_bytes(content)
        assert (loaded := fe.Network.load(path, fe.create_handle(device))).describe()
        loaded.execute(feeds(3, 2))

    check_harmless(damage, read)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_commands(tmp_path, device):
    onnx.save(model(), source := tmp_path / "m.onnx")
    listed = command("run", source, "--device", device)
    assert (listed.exit_code, listed.stdout.splitlines()[1]) == (0, "Input 'cache': float32 (past, 4)")

    sizes = ["--size", "new=3", "--size", "past=2:8:2", "--size", "past + new=past+new"]
    result = command(
        "compile", source, *sizes, "--dtype", "half", "--arch", device, "-o", path := tmp_path / "m.network"
    )
    assert (result.exit_code, result.stderr) == (0, "")
    for name, array in feeds(3, 4).items():
        np.save(tmp_path / name, array)
    inputs = (f"--input={name}={tmp_path / name}.npy" for name in feeds(3, 4))
    assert (
        "Output 'y': float16 (7, 4)" in command("run", path, *inputs, "--device", device, "--output", tmp_path).stdout
    )
    assert np.load(tmp_path / "y.npy")[-1].tolist() == (TABLE[3] * 6).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "new=3"], "need a range or a number: 'past'"),
        (["--size", "1:4"], "--size takes NAME=MIN:MAX"),
        (["--size", "new=1..4"], "not 'new=1..4'"),
        (["--size", "new=4:1"], "size 'new' has no value"),
        (["--size", "new=1", "--size", "new=2"], "'new' twice"),
        (["-o", "m.onnx"], "would replace the input"),
    ],
)
def test_compile_names_mistakes(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "m.onnx")
    result = command("compile", "m.onnx", "--arch", "sm_90", "-o", "m.network", *arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]
