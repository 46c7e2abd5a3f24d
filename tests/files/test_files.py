"""Graphs and plans, saved and loaded."""

import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import frontend as fe
from frontend.cli import app
from frontend.declaration.kinds import KINDS
from tests.helpers import Net, assert_close, assert_equal, channels_last, configure
from tests.ops.attention_cases import Case, Problem

STORED = Path(__file__).with_name("stored")


def stored_graph():
    """The graph of the stored files. It has constants to repack, a number by value and an output in place."""
    net = Net(np.float16)
    x, total = net.integers((2, 16, 6, 6), channels_last).set_name("x"), net.integers((2, 8, 1, 1)).set_name("total")
    gain = net.input([0.5], dtype=np.float32).set_name("gain").set_is_pass_by_value(True)
    w = net.graph.constant(net.rng.integers(-2, 3, (8, 16, 3, 3)).astype(np.float16))
    y = net.graph.relu(net.conv(x, w, padding=[1, 1]) * gain, upper_clip=6.0).set_output(True).set_name("y")
    (total + net.reduce(y, "MAX", [2, 3])).set_in_place(total).set_name("next")
    return net


def named(net):
    return {tensor.get_name(): array for tensor, array in net.feeds.items()}


def assert_runs_like_the_stored_graph(graph, handle):
    net = stored_graph()
    expected, results = net.graph.run(net.feeds, fe.create_handle("cpu")), graph.run(named(net), handle)
    assert expected["y"].any()
    for name in ("y", "next"):
        assert_equal(results[name], expected[name])


def stored_named_graph():
    """The graph of the stored files of version 2. Its sizes are in shapes, tensor maps, an operand and a guard."""
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    batch, length = fe.Dim("batch", min=2, max=3), fe.Dim("length", min=88, max=192, multiple=8)
    x = graph.tensor(fe.Tensor_attributes().set_dim([batch, length, 64]).set_name("x"))
    w = graph.constant(np.arange(64 * 64).reshape(1, 64, 64).astype(np.float16) % 3 - 1)
    (x @ w + length).set_output(True).set_name("y")
    x[:, 8:100].set_output(True).set_name("part")
    return graph


def assert_runs_like_the_stored_named_graph(graph, handle):
    for batch, length in ((2, 88), (3, 96), (2, 104), (3, 192)):
        x = np.random.default_rng(0).integers(-2, 3, (batch, length, 64)).astype(np.float16)
        results = graph.run({"x": x}, handle)
        assert_equal(results["y"], x @ (np.arange(64 * 64).reshape(64, 64).astype(np.float16) % 3 - 1) + length)
        assert_equal(results["part"], x[:, 8:100])


def test_the_stored_graph_of_version_2_opens(handle):
    graph = fe.Graph().deserialize((STORED / "version_2.json").read_bytes())
    for each in (graph, stored_named_graph()):
        assert_runs_like_the_stored_named_graph(each, handle)


def test_the_stored_plan_of_version_2_opens_whole():
    graph = fe.Graph().deserialize((STORED / "version_2_sm_90.plan").read_bytes(), fe.create_handle("sm_90"))
    assert "matmul + add" in graph.explain() and "guards: " in graph.explain()
    assert fe.Graph().deserialize(graph.serialize(), fe.create_handle("sm_90")).explain() == graph.explain()
    for batch, length in itertools.product((2, 3), range(88, 193, 8)):
        shapes = {value.name: value.dims for value in graph.compilation.runner_at((batch, length)).bound}
        assert shapes["y"] == (batch, length, 64) and shapes["part"] == (batch, min(length, 100) - 8, 64)


def test_the_stored_plan_of_version_2_runs_without_a_compiler(gpu_handle, monkeypatch):
    monkeypatch.setitem(sys.modules, "frontend.backends.gpu.driver.nvrtc", None)
    data = (STORED / "version_2_sm_90.plan").read_bytes()
    if gpu_handle.backend.target.architecture == 90:
        assert_runs_like_the_stored_named_graph(fe.Graph().deserialize(data, gpu_handle), gpu_handle)
    else:
        with pytest.raises(fe.FrontendError, match="the plan is for sm_90"):
            fe.Graph().deserialize(data, gpu_handle)


def test_the_stored_graph_of_version_1_opens(handle):
    assert_runs_like_the_stored_graph(fe.Graph().deserialize((STORED / "version_1.json").read_bytes()), handle)


def test_the_stored_plan_of_version_1_opens_whole():
    data = (STORED / "version_1_sm_90.plan").read_bytes()
    graph = fe.Graph().deserialize(data, fe.create_handle("sm_90"))
    assert "conv_fprop + mul + relu" in graph.explain()
    again = fe.Graph().deserialize(graph.serialize(), fe.create_handle("sm_90"))
    assert again.compilation.plan().binaries() == graph.compilation.plan().binaries() != {}


def test_the_stored_plan_of_version_1_runs_without_a_compiler(gpu_handle, monkeypatch):
    monkeypatch.setitem(sys.modules, "frontend.backends.gpu.driver.nvrtc", None)
    data = (STORED / "version_1_sm_90.plan").read_bytes()
    if gpu_handle.backend.target.architecture == 90:
        assert_runs_like_the_stored_graph(fe.Graph().deserialize(data, gpu_handle), gpu_handle)
    else:
        with pytest.raises(fe.FrontendError, match="the plan is for sm_90"):
            fe.Graph().deserialize(data, gpu_handle)


@pytest.mark.parametrize("form", ["to_json", "serialize"])
def test_the_originals_tensors_key_the_copy(handle, form):
    net = stored_graph()
    expected = net.graph.run(net.feeds, handle)
    copy = fe.Graph().deserialize(getattr(net.graph, form)(), handle)
    results = copy.run(net.feeds)
    for key, array in expected.items():
        assert_equal(results[key], array)
    assert copy.explain() == net.graph.explain() and copy.get_workspace_size() == net.graph.get_workspace_size()


@pytest.mark.parametrize("form", ["to_json", "serialize"])
def test_attention_survives(handle, form):
    case = Case(layout="bshd", padded=True, ragged=True, score_mod="stripes", sink=True, dropout="random", seed=1)
    problem = Problem(case)
    problem.graph.build(handle)
    saved = getattr(problem.graph, form)()
    problem.graph = fe.Graph().deserialize(as_retyped(saved) if form == "to_json" else saved, handle)
    problem.check(handle)


def as_retyped(text):
    """With its keys in the opposite order, and the names of enumerations in lower case."""
    text = json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1])))
    return re.sub(r'(?<=: )"[A-Z][A-Z_\d]+"', lambda name: name[0].lower(), text)


def test_every_kind_of_node_survives():
    net = Net()
    graph, x, channel = net.graph, net.random((2, 4, 6, 6)), net.input(net.rng.random((1, 4, 1, 1)) + 1)
    pool = configure(fe.Resample_attributes(), resampling_mode=fe.ResampleMode_t.MAXPOOL, window=[2, 2])
    indices, gather = net.input([1, 0], dtype=np.int32), fe.Gather_attributes()
    o, stats = graph.sdpa(x, x, x, fe.SDPA_attributes().set_generate_stats(True))
    pooled, moments = graph.resample(x, pool)[0], graph.genstats(x, fe.Genstats_attributes())
    normal = configure(fe.Rng_attributes(), distribution=fe.RngDistribution_t.NORMAL, dim=[5], seed=3)
    outputs = [
        *(f(x, net.random((4, 4, 3, 3))) for f in (net.conv, net.dgrad)),
        net.wgrad(x, x),
        net.reshape(net.transpose(x @ x, [3, 2, 1, 0]), [36, 8])[..., 1::2],
        net.concatenate([x, -x], 1),
        graph.broadcast(channel, fe.Broadcast_attributes().set_dim([2, 4, 6, 6])),
        net.reduce(x, "NORM2", [1]),
        *(f(x, fe.Softmax_attributes().set_axis(1)) for f in (graph.softmax, graph.log_softmax)),
        graph.pad(x, configure(fe.Pad_attributes(), pre_padding=[1], post_padding=[2], value=-np.inf)),
        graph.gather_backward(graph.gather(x, indices, gather), indices, gather).set_dim([2, 4, 6, 6]),
        graph.gather_elements(x, graph.argmax(x, fe.Argmax_attributes().set_axis(0)), gather),
        graph.scatter_elements(x, graph.argmin(x, fe.Argmin_attributes()), 0.5, fe.Scatter_attributes().set_axis(3)),
        graph.scatter(x, indices, x, fe.Scatter_attributes().set_accumulate(True)),
        graph.index(x, [indices, indices], fe.Index_attributes().set_axes([1, 3])),
        graph.index_put(x, [indices, indices], 2, fe.Index_put_attributes().set_axes([1, 2]).set_accumulate(True)),
        graph.cumsum(x, configure(fe.Cumsum_attributes(), axis=1, reverse=True, exclusive=True)),
        *graph.sort(x, fe.Sort_attributes().set_descending(True)),
        *graph.topk(x, configure(fe.Topk_attributes(), k=2, axis=1, largest=False)),
        graph.resample_backward(pooled, x, pool),
        graph.rng(normal),
        graph.sdpa_backward(x, x, x, o, x, stats, fe.SDPA_backward_attributes())[1],
        *graph.resample(x, pool.model_copy().set_generate_index(True)),
        graph.batchnorm_inference(x, *[channel] * 4, fe.Batchnorm_inference_attributes()),
        graph.bn_finalize(*moments, channel, channel, 1e-3, 72, fe.BN_finalize_attributes())[0],
        graph.rmsnorm(x, channel, fe.Rmsnorm_attributes().set_bias(channel).set_epsilon(0.5))[0],
        graph.rmsnorm_backward(x, x, channel, None, fe.Rmsnorm_backward_attributes())[1],
    ]
    rows, taps, labels = net.random((2, 4, 6)), net.random((4, 3)), net.input(np.eye(2, 4) * 3, dtype=np.int64)
    rope = configure(fe.Rope_attributes(), rope_dim=4, trailing=True, interleaved=True, output_scale=0.5)
    silu = fe.Causal_conv1d_attributes().set_activation("silu")
    loss = configure(fe.Linear_cross_entropy_attributes(), reduction="sum", ignore_index=3, label_smoothing=0.25)
    nibbles = fe.Block_scale_quantize_attributes(data_type=fe.DataType_t.UINT4, block_size=[3], has_zero_point=True)
    outputs += [
        *(quantized := graph.block_scale_quantize(x, nibbles)),
        graph.block_scale_dequantize(*quantized),
        *(f(x, x[..., :2], x[..., 4:], rope) for f in (graph.rope, graph.rope_backward)),
        graph.causal_conv1d(rows, taps, None, silu),
        *graph.causal_conv1d_backward(rows, rows, taps, net.random((4,)), silu),
        *graph.causal_conv1d_update(rows, rows, taps, None, silu),
        graph.cross_entropy(rows, labels, fe.Cross_entropy_attributes().set_reduction("none")),
        graph.cross_entropy_backward(0.5, rows, labels, fe.Cross_entropy_attributes().set_ignore_index(0)),
        *graph.linear_cross_entropy(rows, net.random((20, 6)), None, labels, loss.set_stored_bytes(0), 2.0)[:3],
        graph.sample(x, 1, 2, configure(fe.Sample_attributes(), temperature=0.5, top_k=4, top_p=0.75)),
    ]
    fp8 = graph.identity(x).set_data_type(fe.DataType_t.FP8_E4M3)
    outputs.append(graph.sdpa_fp8(fp8, fp8, fp8, 0.5, 2, 0.25)[3])
    outputs += graph.sdpa_fp8_backward(fp8, fp8, fp8, o, fp8, stats, *range(1, 13))
    tokens, ends = net.random((4, 6)), net.input([1, 3], dtype=np.int32)
    experts = fe.Moe_grouped_matmul_attributes().set_offsets("ends")
    outputs.append(graph.moe_grouped_matmul_bwd(tokens, tokens, ends, experts))
    scattering = experts.model_copy().set_mode(fe.MoeGroupedMatmulMode_t.SCATTER).set_top_k(2)
    routing = (net.input(each, dtype=np.int32) for each in ([1, 0, 1, 0], [0, 0, 1, 1]))
    outputs.append(graph.moe_grouped_matmul(tokens, net.random((2, 6, 3)), ends, *routing, scattering))
    for name in ("layernorm", "adalayernorm", "instancenorm", "groupnorm", "batchnorm"):
        settings = {"groups": 2} if name == "groupnorm" else {}
        for kind in (name, f"{name}_backward"):
            inputs = (x, channel, channel) if kind == name else (x * x, x, channel)
            outputs.append(getattr(graph, kind)(*inputs, configure(KINDS[kind].attributes(), **settings))[0])
    expected = net.run(fe.create_handle("cpu"), *outputs)

    text = graph.to_json()
    assert {node["kind"] for node in json.loads(text)["nodes"]} == KINDS.keys() - {"custom_kernel"}
    copy = fe.Graph().deserialize(as_retyped(text))
    assert copy.to_json() == text
    results = copy.run(net.feeds, fe.create_handle("cpu"))
    for tensor, array in zip(outputs, expected, strict=True):
        assert_equal(results[tensor], array)


def test_a_custom_kernel_survives_without_its_twin(gpu_handle):
    net, source = Net(), "__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    attributes = fe.Custom_kernel_attributes().set_source(source, "twice").set_reference(lambda x: 2 * x)
    x = net.random((8,))
    (y,) = net.graph.custom_kernel([x], attributes.add_output([8], fe.DataType_t.FLOAT).set_launch([1], [8]))
    y.set_output(True)
    assert_close(fe.Graph().deserialize(net.graph.to_json()).run(net.feeds, gpu_handle)[y], 2 * net.feeds[x])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    text = json.dumps(json.loads(stored_graph().graph.to_json()), indent=4, sort_keys=True).replace("\n", "\r\n")
    assert_runs_like_the_stored_graph(fe.Graph().deserialize(text.encode(encoding)), fe.create_handle("cpu"))


def changed(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


PLAN_DAMAGE = {
    "cut short: it has 10 bytes": lambda data: data[:10],
    "cut short or was changed": lambda data: data[:-1],
    "checksum does not match": lambda data: changed(data, len(data) // 2),
    "format version 5, but this release reads up to 2": lambda data: changed(data, 22),
}
GRAPH_DAMAGE = {
    "damaged: Invalid JSON": lambda text: text[:-40],
    "damaged at format": lambda text: '{"version": 1}',
    "format version 3, but": lambda text: text.replace('"version": 1', '"version": 3, "new": 0'),
    "unknown kind 'conv_f'; the nearest is 'conv_fprop'": lambda text: text.replace('"conv_fprop"', '"conv_f"'),
    "no tensor has the uid": lambda text: text.replace('"uid": 1\n', '"uid": 99\n'),
    "'conv_fprop_0': unknown key 'pre_paddin'; the nearest is 'pre_padding'": lambda text: text.replace(
        "pre_padding", "pre_paddin"
    ),
    "at nodes.0: unknown key 'input'; the nearest is 'inputs'": lambda text: text.replace('"inputs"', '"input"'),
    "unknown key 'Version'; the nearest is 'version'": lambda text: text.replace('"version"', '"Version"'),
    "constant: unknown key 'date'; the nearest is 'data'": lambda text: text.replace('"data"', '"date"'),
    "unknown output 'OUT'; the nearest is 'OUT_0'": lambda text: text.replace('"OUT_0"', '"OUT"'),
    "both have uid 1": lambda text: text.replace('"uid": 2\n', '"uid": 1\n'),
}


@pytest.mark.parametrize("message", [*PLAN_DAMAGE, *GRAPH_DAMAGE])
def test_a_damaged_file_is_refused_and_leaves_the_graph_empty(message):
    plan, text = (STORED / "version_1_sm_90.plan").read_bytes(), (STORED / "version_1.json").read_text("utf-8")
    graph, handle = fe.Graph(), fe.create_handle("sm_90")
    with pytest.raises(fe.FrontendError, match=message):
        graph.deserialize(PLAN_DAMAGE[message](plan) if message in PLAN_DAMAGE else GRAPH_DAMAGE[message](text), handle)
    assert "conv_fprop" in graph.deserialize(plan, handle).explain()


@pytest.mark.parametrize(("device", "message"), [("sm_80", "sm_80 is sm_80"), ("cpu", "the device is the CPU")])
def test_a_plan_for_another_architecture_is_refused(device, message):
    with pytest.raises(fe.FrontendError, match=f"the plan is for sm_90, but {message}"):
        fe.Graph().deserialize((STORED / "version_1_sm_90.plan").read_bytes(), fe.create_handle(device))


def test_a_loaded_plan_cannot_be_planned_again():
    graph = fe.Graph().deserialize((STORED / "version_1_sm_90.plan").read_bytes(), fe.create_handle("sm_90"))
    for method in (graph.get_engines, graph.to_json):
        with pytest.raises(fe.FrontendError, match="a loaded plan has only its kernels"):
            method()


def test_compile_needs_no_gpu_and_writes_all_or_nothing(tmp_path):
    plan, broken = tmp_path / "out.plan", tmp_path / "broken.json"
    result = CliRunner().invoke(app, ["compile", str(STORED / "version_1.json"), "--arch", "sm_80", "-o", str(plan)])
    assert result.exit_code == 0 and "implicit_gemm" in result.output
    saved = plan.read_bytes()
    assert "conv_fprop" in fe.Graph().deserialize(saved, fe.create_handle("sm_80")).explain()

    broken.write_text("{")
    result = CliRunner().invoke(app, ["compile", str(broken), "--arch", "sm_80", "-o", str(plan)])
    assert result.exit_code == 1 and "the graph file is damaged" in result.output and plan.read_bytes() == saved


@pytest.mark.emulator
def test_a_tuning_record_of_format_1_opens_whole(tmp_path, monkeypatch):
    """The record names tiles in words that have since changed."""
    from tests import emulator

    shutil.copytree(STORED / "tuning_1", tmp_path / "tuning")
    monkeypatch.setenv("FRONTEND_CACHE_DIR", str(tmp_path))
    handle, graph = emulator.create_handle(), fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    (stored,), timed = (tmp_path / "tuning").iterdir(), []
    known = json.loads(stored.read_text())["microseconds"]
    monkeypatch.setattr(type(handle.backend), "time", lambda _, plans: timed.extend(plans) or [1e9] * len(plans))
    a, b = (graph.tensor(fe.Tensor_attributes().set_dim(dims)) for dims in ([256, 64], [64, 64]))
    (a @ b).set_output(True)
    assert "[implicit_gemm_wgmma 256x64x64 cooperative by 2]" in graph.autotune(handle).explain()
    times = json.loads(stored.read_text())["microseconds"]
    assert sorted(times.values()) == sorted(known.values()) + [1e9] * len(timed)
    assert not [plan.name for plan in timed if plan.name in known or "wgmma" in plan.name]
