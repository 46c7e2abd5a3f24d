from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from typer.testing import CliRunner

import frontend as fe
from frontend.cli import app
from frontend.onnx import backend, load

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT_MODELS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"
WEIGHT = np.random.default_rng(0).normal(size=(12, 400)).astype(np.float32)
X = np.random.default_rng(1).normal(size=(5, 3, 4)).astype(np.float32)


def model_of(text, opset=17):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "acme" : 1]> model {text}')


def flattener():
    """Its batch is symbolic, and it computes a shape."""
    model = model_of("""(float[N, 3, 4] x) => (float[N, 400] y) {
        batch = Shape<end = 1>(x)
        rest = Constant<value = int64[1] {-1}>()
        shape = Concat<axis = 0>(batch, rest)
        rows = Reshape(x, shape)
        y = MatMul(rows, weight)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "weight"))
    return model


def check_flattened(y, x=X, tolerance=1e-4):
    np.testing.assert_allclose(y, x.reshape(len(x), -1) @ WEIGHT, atol=tolerance)


def test_symbolic_batch_and_external_weights(handle, tmp_path):
    onnx.save(flattener(), tmp_path / "a model.onnx", save_as_external_data=True, location="weights")
    network = load(tmp_path / "a model.onnx", handle=handle)
    for x in (X, X[:1]):
        check_flattened(network.execute({"x": x})["y"], x)

    (tmp_path / "weights").unlink()
    with pytest.raises(fe.FrontendError, match="weights"):
        load(tmp_path / "a model.onnx")


def test_backend():
    check_flattened(backend.run_model(flattener(), [X]).y)
    assert backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [X])[0].tolist() == (-X).tolist()
    assert backend.supports_device("CPU")
    assert not backend.is_compatible(model_of("(float[2] x) => (float[2] y) { y = Hardmax(x) }"))


def test_one_error_lists_every_unsupported_operator():
    model = model_of("(float[2] x) => (float[2] y) { a = Hardmax(x) b = Relu(a) c = acme.Relu(b) y = Det(c) }")
    with pytest.raises(fe.GraphNotSupportedError, match=r"not supported: Det, Hardmax, acme\.Relu$"):
        load(model)


def test_softmax_follows_its_opset():
    text = "(float[5, 3, 4] x) => (float[5, 3, 4] y) { y = Softmax(x) }"
    for opset, axes in [(9, (1, 2)), (13, 2)]:
        y = load(model_of(text, opset)).execute({"x": X})["y"]
        np.testing.assert_allclose(y, np.exp(X) / np.exp(X).sum(axes, keepdims=True), rtol=1e-5)


def test_log_softmax_keeps_the_digits_of_a_certain_class(handle):
    x = np.array([[0, -1, -2], [0, -3, -4], [0, -9, -10], [0, -20, -21], [0, -np.inf, -np.inf]], np.float32)
    y = load(model_of("(float[5, 3] x) => (float[5, 3] y) { y = LogSoftmax(x) }"), handle=handle).execute({"x": x})["y"]
    np.testing.assert_allclose(y, x - np.log1p(np.exp(x[:, 1:].astype(float)).sum(1, keepdims=True)), rtol=1e-4)


def test_inputs_are_checked_against_the_model():
    with pytest.raises(fe.FrontendError, match=r"has shape \(5, 4, 3\), but the model takes \('N', 3, 4\)"):
        load(flattener()).execute({"x": X.reshape(5, 4, 3)})
    with pytest.raises(fe.FrontendError, match=r"has shape \(5, 3, 4, 1\), but the model takes"):
        load(flattener()).execute({"x": X[..., None]})
    with pytest.raises(fe.FrontendError, match="is INT32, but the model takes float32"):
        load(flattener()).execute({"x": X.astype(np.int32)})


@pytest.mark.parametrize("kept", [0, 1, 40, 5000])
def test_a_truncated_file_is_refused(tmp_path, kept):
    (path := tmp_path / "model.onnx").write_bytes(flattener().SerializeToString()[:kept])
    with pytest.raises(fe.FrontendError, match=r"cannot be read|is the file whole"):
        load(path)


@pytest.mark.parametrize("name", LIGHT_MODELS.split())
def test_light_models(real_handle, name):
    expected = numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    network, size = load(LIGHT / f"light_{name}.onnx", handle=real_handle), 3 * 224 * 224
    image = (np.arange(size) / size).astype(np.float32).reshape(1, 3, 224, 224)
    (actual,) = network.execute({network.get_input_names()[0]: image}).values()
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


@pytest.mark.download
def test_minilm_gives_onnx_runtimes_embeddings():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 17))
    mask = (np.arange(17) < np.array([[17], [9], [4]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    for precision, tolerance in [(fe.DataType_t.FLOAT, 1e-4), (fe.DataType_t.HALF, 3e-2)]:
        (actual,) = load(path, precision).execute(inputs).values()
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def run(folder, *arguments):
    onnx.save(flattener(), folder / "model.onnx")
    np.save(folder / "x.npy", np.asfortranarray(X).astype(">f4"))
    return CliRunner().invoke(app, ["run", str(folder / "model.onnx"), *arguments], catch_exceptions=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command(tmp_path, device):
    options = ["--dtype", "half", "--output", str(tmp_path / "out"), "--device", device]
    result = run(tmp_path, "--input", f"x={tmp_path / 'x.npy'}", *options)
    assert result.exit_code == 0, result.output
    assert "matmul" in result.stdout
    assert "Output 'y': float16 (5, 400)" in result.stdout
    check_flattened(np.load(tmp_path / "out/y.npy"), tolerance=3e-2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["x"], "NAME=FILE.npy"),
        (["x={}/absent"], "absent"),
        (["x={}/model.onnx"], "not a .npy"),
        (["z={}/x.npy"], "no input"),
        (["x={}/x.npy"] * 2, "'x' twice"),
    ],
)
def test_the_command_names_mistakes(tmp_path, given, message):
    result = run(tmp_path, *(f"--input={each.format(tmp_path)}" for each in given), "--output", str(tmp_path / "out"))
    assert result.exit_code
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
