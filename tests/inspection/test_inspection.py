"""Seeing inside: the table, the drawing, explain, CUDA source, profiles, NVTX ranges and the log."""

import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.backend import CudaBackend
from frontend.backends.gpu.program import Compiled
from tests.helpers import Net, channels_last

NAMES = ['a"b', "back\\slash\\", "\\N\\l", "<b>bold</b>", "&amp; [red]", "two\nlines", "\x1b[31m\0", "*/ }", "größe"]
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's program, dot")


def block(name="conv", shape=(2, 16, 8, 8), layout=channels_last):
    """Two steps, as a dilated pooling does not fuse."""
    net = Net(np.float16)
    x, w = net.random(shape, layout).set_name("x"), net.random((shape[1], shape[1], 3, 3), layout).set_name("w")
    convolved = net.conv(x, w, padding=[1, 1], name=name).set_name(name)
    y, _ = net.pool(net.graph.relu(convolved + 0.5), window=[2, 2], dilation=[2, 2], pre_padding=[1, 1], name="pool")
    y.set_output(True).set_name("y")
    return net


def planned(net):
    return net.graph.build_operation_graph(fe.create_handle("sm_90")).create_plans()


def rows(text):
    return [re.split(r"  +", line.strip()) for line in str(text).splitlines()]


def boxes(graph):
    """The operations in each."""
    source = graph.to_dot()
    labels = dict(re.findall(r'^\t(node\d+) \[label="?(?:.*\\n)?(\w+)', source, re.MULTILINE))
    clusters = re.findall(r"subgraph cluster(\d+) {(.*?)\n\t}", source, re.DOTALL)
    return {int(step): sorted(labels[node] for node in re.findall(r"node\d+", body)) for step, body in clusters}


def test_table():
    table = rows(block().graph)
    assert table[0] == ["Tensor", "Role", "Type", "Dims", "Strides", "Made by"]
    assert table[2] == ["x", "input", "HALF", "[2, 16, 8, 8]", "[1024, 1, 128, 16]"]
    assert table[4] == ["conv", "virtual", "FLOAT", "[2, 16, 8, 8]", "free", "conv: conv_fprop(x, w)"]
    assert table[5][-1] == "add(conv, 0.5)"
    assert table[-1][:4] == ["y", "output", "HALF", "[2, 16, 4, 4]"] and len(table) == 8


def test_an_unfinished_or_wrong_graph_shows_what_is_known():
    graph = fe.Graph()
    x = graph.tensor(fe.Tensor_attributes().set_name("x"))
    x @ x
    assert rows(graph)[2] == ["x", "input", "?", "?", "?"] and "call set_dim" in str(graph)
    x.set_dim([2, 3])
    assert rows(graph)[2][3] == "[2, 3]" and "3 columns" in str(graph)
    assert "matmul" in graph.to_dot() and boxes(graph) == {}


def test_looking_changes_nothing():
    net = block()
    str(net.graph), net.graph.to_dot()
    assert not any(tensor.has_uid() for tensor in net.feeds)
    assert "Plan on sm_90" in planned(net).explain()


def test_a_loaded_plan_shows_what_it_has():
    saved = Path(__file__).parents[1] / "files/stored/version_1_sm_90.plan"
    graph = fe.Graph().deserialize(saved.read_bytes(), fe.create_handle("sm_90"))
    assert ["y", "output"] in [row[:2] for row in rows(graph)] and "y" in graph.to_dot()
    assert "#define KERNEL_NAME conv_fprop" in graph.get_cuda_source()
    with pytest.raises(fe.FrontendError, match="cannot be profiled"):
        graph.profile()


def test_boxes_are_the_steps_of_the_plan():
    graph = planned(block())
    assert boxes(graph) == {0: ["add", "conv_fprop", "relu"], 1: ["maxpool"]}
    assert "GPU step 1\\n" + graph.get_plan_name_at_index(0).split()[0] in graph.to_dot()


def test_boxes_hold_score_mod_but_no_view_or_folded_node():
    net = Net(np.float16)
    q = net.transpose(net.random((1, 32, 2, 16)), [0, 2, 1, 3])
    gain = net.graph.exp(net.graph.constant(np.ones(1, np.float32)))
    o, _ = net.graph.sdpa(q, q, q, fe.SDPA_attributes().set_score_mod(lambda graph, s: graph.tanh(s) * gain))
    o.set_output(True)
    assert [set(operations) for operations in boxes(net.graph).values()] == [{"sdpa", "tanh", "mul"}]


@needs_dot
def test_a_notebook_draws_names_as_text():
    net = Net()
    for name in NAMES:
        net.graph.neg(net.random([4]).set_name(name), name=name).set_output(True)
    svg = net.graph.set_name(NAMES[3])._repr_mimebundle_()["image/svg+xml"]
    texts = [text.text for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]
    for shown in [*NAMES[:5], "two\\nlines", "\\x1b[31m\\x00", *NAMES[7:]]:
        assert texts.count(shown) >= 2, shown


def test_without_dot_a_notebook_gets_the_table(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = block().graph
    assert graph._repr_mimebundle_() == {"text/plain": str(graph)}


def test_names_break_no_line_and_reach_no_source():
    plain = planned(block())
    for name in NAMES:
        graph = planned(block(name))
        for text, usual in [(str(graph), str(plain)), (graph.explain(), plain.explain())]:
            assert text.count("\n") == usual.count("\n") and text.replace("\n", "").isprintable()
        assert graph.get_cuda_source() == plain.get_cuda_source()


def test_explain_gives_kernels_workspace_and_refusals():
    text = planned(block()).explain()
    assert re.search(r"1\. conv_fprop \+ add \+ relu -> .*\[implicit_gemm_\w+ \d+x\d+x\d+", text)
    assert re.search(r"kernel conv_fprop_\w+: \d+ block\(s\) of \d+ threads, [\d,]+ bytes of shared memory", text)
    assert text.count(f"uses {2 * 16 * 8 * 8 * 2:,} bytes of the workspace") == 2
    assert "winograd declined: it needs FLOAT or DOUBLE operands" in text
    assert "winograd" not in planned(block()).deselect_engines(["winograd"]).explain()


def test_cuda_source_is_that_of_the_plan():
    graph = planned(block())
    last = graph.get_execution_plan_count() - 1
    assert graph.get_plan_name_at_index(last) == "direct"
    assert re.findall(r"// Kernel \d: (\w+)", graph.get_cuda_source(last)) == ["conv_fprop", "maxpool"]
    assert "relu(" in graph.get_cuda_source() != graph.get_cuda_source(last)
    with pytest.raises(fe.FrontendError, match="sm_90"):
        block().graph.build(fe.create_handle("cpu")).get_cuda_source()


def test_profile_counts_work_and_divides_by_time(real_handle):
    profile = block().graph.profile(real_handle)
    first, last = profile.steps[0], profile.steps[-1]
    assert (first.nodes[0], first.flops, last.flops) == ("conv", 2 * (2 * 16 * 8 * 8) * (16 * 9), 0)
    assert last.bytes == 2 * (2 * 16 * 8 * 8 + 2 * 16 * 4 * 4)
    assert first.tflops * 1e12 * first.microseconds * 1e-6 == pytest.approx(first.flops)
    assert last.gigabytes_per_second * 1e9 * last.microseconds * 1e-6 == pytest.approx(last.bytes)
    assert (first.share_of_floor is None) == (real_handle.device == "cpu")
    assert 0 < profile.microseconds < np.inf and "TFLOP/s" in str(profile) and "maxpool" in str(profile)


def test_profile_counts_only_what_must_be_touched():
    net = Net()
    net.graph.gather(net.random((1000, 8)), net.input([1, 2, 3], dtype=np.int32), fe.Gather_attributes()).set_output(
        True
    )
    q = net.random((1, 2, 10, 8))
    net.graph.sdpa(q, q, q, fe.SDPA_attributes().set_causal_mask(True))[0].set_output(True)
    net.dgrad(net.random((1, 4, 5)), net.random((4, 3, 2)), stride=[2]).set_output(True)
    gather, *_, attention, transposed = net.graph.profile(fe.create_handle("cpu")).steps
    assert gather.bytes == 2 * 3 * 8 * 4 + 3 * 4
    assert attention.flops == 2 * 55 * 4 * 8
    assert transposed.flops == 2 * (4 * 5) * (3 * 2)


def test_profile_shares_a_step_among_its_kernels(monkeypatch):
    """With a clock by which each kernel takes 10 us, on a card with the typical rates."""
    from tests import emulator

    monkeypatch.setattr(CudaBackend, "build", lambda self, plans: [Compiled(plan, "") for plan in plans])
    monkeypatch.setattr(CudaBackend, "time", lambda self, plans: [10.0 * len(plan.kernels) for plan in plans])
    handle = emulator.create_handle()
    profile = block(shape=(8, 64, 32, 32)).graph.select_engines(["explicit_gemm"]).profile(handle)
    (conv, pool), target = profile.steps, handle.backend.target
    assert [time for _, time in conv.kernels] == [10] * round(conv.microseconds / 10) and len(conv.kernels) > 1
    assert conv.floor_microseconds == pytest.approx(conv.flops / (4096 * target.sms * target.megahertz))
    assert pool.share_of_floor == pytest.approx(pool.bytes / target.bytes_per_microsecond / 10)
    assert str(profile).count("  kernel ") == len(conv.kernels)


@pytest.mark.gpu
def test_large_steps_come_near_their_floor_but_not_past_it(gpu_handle):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    a, b = (graph.tensor(fe.Tensor_attributes().set_dim(dim)) for dim in ([4096, 4096], [2**27]))
    (a @ a).set_output(True), graph.relu(b).set_output(True)
    profile = graph.profile(gpu_handle)
    assert all(0.4 < step.share_of_floor < 1 for step in profile.steps), profile


def test_a_handle_that_only_plans_cannot_profile():
    with pytest.raises(fe.FrontendError, match="only plans"):
        planned(block()).profile()


def test_nvtx_ranges_carry_node_names(device_handle, monkeypatch):
    events = []
    if device_handle.device == "emulator":
        recorder = SimpleNamespace(RangePush=events.append, RangePop=lambda: events.append(None))
        monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nvtx=recorder))
    else:
        from cupy.cuda import nvtx

        push, pop = nvtx.RangePush, nvtx.RangePop
        monkeypatch.setattr(nvtx, "RangePush", lambda title: (events.append(title), push(title)))
        monkeypatch.setattr(nvtx, "RangePop", lambda: (events.append(None), pop()))

    def run():
        net = Net()
        net.graph.neg(net.input([1, 2]), name="two\nlines").set_output(True).set_name("y")
        return net.graph.run(net.feeds, device_handle)["y"].tolist()

    assert run() == [-1, -2] and events == []
    monkeypatch.setenv("FRONTEND_NVTX", "1")
    assert run() == [-1, -2] and events == ["'two\\nlines': pointwise", None]


def test_building_logs_the_plan_and_running_logs_nothing(real_handle, caplog):
    net = block()
    with caplog.at_level(logging.DEBUG, "frontend"):
        net.graph.build(real_handle)
        assert f"Plan on {real_handle.device}" in caplog.text and "winograd declined" in caplog.text
        caplog.clear()
        net.graph.run(net.feeds)
    assert caplog.records == []


@pytest.mark.parametrize("level, printed", [("info", "frontend: Plan on cpu: 1 step"), ("loud", "is no level")])
def test_one_variable_prints_the_log(level, printed):
    script = (
        "import frontend as fe; g = fe.Graph(); (-g.constant(1)).set_output(True); g.build(fe.create_handle('cpu'))"
    )
    environment = os.environ | {"FRONTEND_LOG": level}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert printed in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
