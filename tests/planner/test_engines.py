"""Listing, selecting and timing engines."""

import json

import numpy as np
import pytest

import frontend as fe
from tests.helpers import Net, assert_close, channels_last, conv_reference

ENGINES = [
    "implicit_gemm_wgmma",
    "implicit_gemm_mma",
    "implicit_gemm_fma",
    "narrow_groups",
    "explicit_gemm",
    "winograd",
    "fft",
    "direct",
]
DEVICES = ["cpu", "sm_80", "sm_90"]
TENSOR_CORE, WINOGRAD = fe.NumericalNote_t.TENSOR_CORE, fe.NumericalNote_t.WINOGRAD


class Convolution(Net):
    def __init__(self, dtype=np.float32, x_shape=(2, 8, 6, 6)):
        super().__init__(dtype)
        w_shape = (x_shape[1], x_shape[1], 3, 3)
        self.X, self.W = self.random(x_shape, channels_last), self.random(w_shape, channels_last)
        self.Y = self.conv(self.X, self.W, padding=[1, 1], name="layer").set_output(True)

    def check(self, y):
        assert_close(y, conv_reference(*self.exact(self.X, self.W), padding=[1, 1]))


def planned(device, dtype=np.float32):
    """A graph large enough for tensor cores to pay."""
    return Convolution(dtype, (8, 64, 28, 28)).graph.build_operation_graph(fe.create_handle(device))


def each_plan(getter):
    return [getter(index) for index in range(getter.__self__.get_execution_plan_count())]


def engines_in_plans(graph):
    return [name.split()[0] for name in each_plan(graph.get_plan_name_at_index)]


def accepting(graph):
    return {engine.name for engine in graph.get_engines() if not engine.declined}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("device", DEVICES)
def test_each_engine_offers_a_plan_or_a_reason(device, dtype):
    graph = planned(device, dtype)
    assert [engine.name for engine in graph.get_engines()] == ENGINES
    assert all((engine.workspace_size is None) == bool(engine.declined) for engine in graph.get_engines())
    assert {"direct", "explicit_gemm"} <= accepting(graph) == set(engines_in_plans(graph))


@pytest.mark.parametrize(
    "device, best", [("cpu", "direct"), ("sm_80", "implicit_gemm_mma"), ("sm_90", "implicit_gemm_wgmma")]
)
def test_heuristics_suit_the_device(device, best):
    graph = planned(device, np.float16)
    assert engines_in_plans(graph)[0] == best
    assert ("implicit_gemm_wgmma" in accepting(graph)) == (device == "sm_90")


def test_graph_without_a_product_has_no_engines():
    net = Net()
    net.op("NEG", net.random((2,))).set_output(True)
    assert net.graph.build_operation_graph(fe.create_handle("cpu")).get_engines() == []


@pytest.mark.parametrize("engine", ["direct", "explicit_gemm", "winograd"])
@pytest.mark.parametrize("device", DEVICES)
def test_select_and_deselect_engines(device, engine):
    offered = accepting(planned(device))
    assert engine in offered
    assert set(engines_in_plans(planned(device).select_engines([engine]))) == {engine}
    assert set(engines_in_plans(planned(device).deselect_engines([engine]))) == offered - {engine}


def test_a_name_stands_for_the_engines_that_it_begins():
    graph = planned("sm_90", np.float16).select_engines(["implicit_gemm"])
    assert accepting(graph) == {name for name in accepting(planned("sm_90", np.float16)) if "implicit" in name}


def test_deselected_engine_is_not_built_on():
    graph = planned("sm_90", np.float16).deselect_engines(["implicit_gemm_wgmma"])
    assert "explicit_gemm" in accepting(graph)
    assert not any("wgmma" in name for name in each_plan(graph.get_plan_name_at_index))


@pytest.mark.parametrize(
    "device, dtype, note",
    [("cpu", np.float32, WINOGRAD), ("sm_80", np.float32, WINOGRAD), ("sm_90", np.float16, TENSOR_CORE)],
)
def test_select_and_deselect_notes(device, dtype, note):
    def have_note(graph):
        return {note in notes for notes in each_plan(graph.get_numeric_notes_for_plan_at_index)}

    assert have_note(planned(device, dtype)) == {True, False}
    assert have_note(planned(device, dtype).select_numeric_notes([note])) == {True}
    assert have_note(planned(device, dtype).deselect_numeric_notes([note])) == {False}
    assert any(note in engine.numerical_notes for engine in planned(device, dtype).get_engines())


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
def test_float_takes_tensor_cores_only_when_allowed(device):
    assert not any(TENSOR_CORE in engine.numerical_notes for engine in planned(device).get_engines())
    graph = Convolution(np.float32, (8, 64, 28, 28)).graph.set_allow_tf32(True)
    assert TENSOR_CORE in graph.build_operation_graph(fe.create_handle(device)).get_numeric_notes_for_plan_at_index(0)


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
def test_mode_b_lists_more_of_the_same_ranking(device):
    a, b = (
        each_plan(planned(device, np.float16).create_plans([mode]).get_plan_name_at_index)
        for mode in (fe.HeurMode_t.A, fe.HeurMode_t.B)
    )
    assert a[0] == b[0]
    assert set(a) < set(b)


@pytest.mark.parametrize("device", DEVICES)
def test_fallback_is_the_direct_engine(device):
    assert engines_in_plans(planned(device).create_plans([fe.HeurMode_t.FALLBACK])) == ["direct"]
    assert len(engines_in_plans(planned(device).create_plans([fe.HeurMode_t.A, fe.HeurMode_t.FALLBACK]))) > 1


def test_build_all_plans_and_execute_each():
    net = Convolution()
    graph = net.graph.build_operation_graph(fe.create_handle("cpu")).deselect_numeric_notes([WINOGRAD])
    assert graph.build_plans(fe.BuildPlanPolicy_t.ALL).get_execution_plan_count() == 2
    feeds = {tensor: array.transpose(0, 2, 3, 1).ravel() for tensor, array in net.feeds.items()}
    for index in range(2):
        y = np.full((2, 6, 6, 8), np.nan, np.float32).transpose(0, 3, 1, 2)
        graph.execute_plan_at_index(feeds | {net.Y: y}, None, index)
        net.check(y)


def test_plan_built_by_index_is_the_one_that_runs(real_handle):
    net = Convolution()
    graph = net.graph.build(real_handle)
    index = engines_in_plans(graph).index("explicit_gemm")
    with pytest.raises(fe.FrontendError, match=rf"build_plan_at_index\({index}\)"):
        graph.execute_plan_at_index(net.feeds, None, index)
    net.check(graph.build_plan_at_index(index).run(net.feeds)[net.Y])
    assert graph.get_plan_name_at_index(index) in graph.explain()
    assert graph.get_workspace_size() == graph.get_workspace_size_plan_at_index(index)


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
def test_workspace_limit(device):
    needed = planned(device).select_engines(["explicit_gemm"]).get_workspace_size()
    assert needed >= (8 * 28 * 28) * (64 * 3 * 3) * 4
    assert "explicit_gemm" in accepting(planned(device).deselect_workspace_greater_than(needed))
    graph = planned(device).deselect_workspace_greater_than(0)
    assert "over the limit of 0" in graph.get_engines()[ENGINES.index("explicit_gemm")].declined
    assert set(each_plan(graph.get_workspace_size_plan_at_index)) == {0}


def test_workspace_limit_below_the_tensors_between_kernels():
    """No kernel touches more than two of them, but the skip connection keeps three alive."""
    net = Convolution()
    skip = last = net.Y.set_output(False)
    for _ in range(3):
        last = net.conv(last, net.W, padding=[1, 1])
    net.op("ADD", last, skip).set_output(True)
    net.graph.deselect_workspace_greater_than(5 * net.feeds[net.X].nbytes // 2)
    with pytest.raises(fe.GraphNotSupportedError, match="between this graph's kernels"):
        net.graph.build(fe.create_handle("sm_80"))


@pytest.mark.parametrize(
    "device, ask, reason",
    [
        ("cpu", lambda graph: graph.select_engines(["implicit_gemm"]), "needs a GPU"),
        ("cpu", lambda graph: graph.select_numeric_notes([fe.NumericalNote_t.FFT]), "lacks the selected note FFT"),
        ("sm_80", lambda graph: graph.select_engines(["implicit_gemm_wgmma"]), "not selected"),
        ("sm_90", lambda graph: graph.select_engines(["winograd"]).deselect_workspace_greater_than(9), "limit of 9"),
    ],
)
def test_impossible_request_gives_a_line_for_each_engine(device, ask, reason):
    graph = ask(planned(device))
    with pytest.raises(fe.GraphNotSupportedError, match=reason) as error:
        graph.create_plans()
    heading, *lines = str(error.value).splitlines()
    assert "'layer'" in heading
    assert lines == [f"  {engine.name}: {engine.declined}" for engine in graph.get_engines()]
    assert accepting(graph) == set()


@pytest.mark.parametrize(
    "ask, word",
    [
        (lambda graph: graph.select_engines(["strassen"]), "no engine 'strassen'"),
        (lambda graph: graph.deselect_engines("direct"), "list of str"),
        (lambda graph: graph.select_numeric_notes(["WINOGRAD"]), "list of NumericalNote_t"),
        (lambda graph: graph.create_plans([]), "one or more"),
        (lambda graph: graph.deselect_workspace_greater_than(-1), "number of bytes"),
        (lambda graph: graph.build().select_engines(["direct"]), "is built"),
        (lambda graph: graph.autotune(fe.create_handle("sm_90")), "only plans"),
    ],
)
def test_bad_request(ask, word):
    with pytest.raises(fe.FrontendError, match=word):
        ask(Convolution().graph.build_operation_graph(fe.create_handle("cpu")))


class Tuning:
    """Autotunes fresh graphs of one convolution, and counts the plans that the back end times."""

    def __init__(self, handle, cache, monkeypatch):
        self.handle, self.cache, self.timed = handle, cache, 0
        time = type(handle.backend).time

        def counted(backend, plans):
            self.timed += len(plans)
            return time(backend, plans)

        monkeypatch.setenv("FRONTEND_CACHE_DIR", str(cache))
        monkeypatch.setattr(type(handle.backend), "time", counted)

    def tune(self, **shape):
        """Checks the result, and returns the key of the candidate that won."""
        net, self.timed = Convolution(**shape), 0
        net.graph.deselect_numeric_notes([WINOGRAD]).autotune(self.handle)
        net.check(net.graph.run(net.feeds)[net.Y])
        return net.graph.compilation.plan().picks[0].candidate.key

    @property
    def record(self):
        (path,) = self.cache.glob("tuning/*.json")
        return path

    @property
    def times(self):
        return json.loads(self.record.read_text())["microseconds"]


@pytest.fixture
def tuning(real_handle, tmp_path, monkeypatch):
    return Tuning(real_handle, tmp_path, monkeypatch)


def test_autotune_keeps_the_fastest_and_records_the_times(tuning):
    plan, times = tuning.tune(), tuning.times
    assert len(times) == tuning.timed > 1
    assert min(times.values()) > 0
    assert plan == min(times, key=times.get)


def test_second_autotune_times_nothing(tuning):
    assert tuning.tune() == tuning.tune()
    assert tuning.timed == 0


def test_another_shape_is_timed_afresh(tuning):
    tuning.tune()
    tuning.tune(x_shape=(2, 8, 6, 7))
    assert tuning.timed > 1


@pytest.mark.parametrize("damage", [b"", b'{"device": "cp', b"\xff\xfe", b"[]", b'{"microseconds": {"direct": "no"}}'])
def test_damaged_record_is_timed_again_and_repaired(tuning, damage):
    tuning.tune()
    names = tuning.times.keys()
    tuning.record.write_bytes(damage)
    tuning.tune()
    assert tuning.timed == len(names)
    assert tuning.times.keys() == names


def test_only_autotune_reads_records(tuning):
    def plain():
        return Convolution().graph.build(tuning.handle).compilation.plan().picks[0].candidate.key

    before = plain()
    tuning.tune()
    underdog = next(key for key in tuning.times if key != before)
    record = json.loads(tuning.record.read_text()) | {"microseconds": tuning.times | {underdog: 1e-3}}
    tuning.record.write_text(json.dumps(record))
    assert tuning.tune() == underdog
    assert plain() == before
