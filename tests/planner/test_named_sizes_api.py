"""The methods of Graph, other than running, on graphs with named sizes."""

import itertools
import zlib

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.ir.sizes import variable
from frontend.ir.variables import Bounds
from frontend.planner import coverage, size_classes
from frontend.runtime.dispatch import Region
from tests.helpers import assert_close

from .families import Sized
from .test_named_sizes import compiled, graph_of, ones  # noqa: F401


def layers(rows, handle):
    graph, x, w = graph_of([rows, 64], [64, 64])
    (graph.softmax(x @ w, fe.Softmax_attributes()) @ w).set_output(True)
    return graph.build_operation_graph(handle)


def test_a_drawing_has_the_steps_and_their_engines():
    text = layers(fe.Dim("n"), fe.create_handle("sm_90")).create_plans().to_dot()
    assert "[n, 64]" in text and r"GPU step 3\nimplicit_gemm_fma" in text


def test_explain_and_profile_say_at_which_sizes_their_numbers_hold(cpu_handle):
    text = layers(fe.Dim("n", min=17, max=50), fe.create_handle("sm_90")).explain()
    assert text.startswith("For n from 17 to 50\n") and "counted at n = 50\n" in text and "Other sizes" not in text
    assert "Other sizes are planned" in layers(fe.Dim("n"), fe.create_handle("sm_90")).explain()
    assert "at n = 9:" in repr(layers(fe.Dim("n", max=9), cpu_handle).profile())


def test_a_profile_holds_plain_numbers(device_handle, monkeypatch):
    monkeypatch.setattr(type(device_handle.backend), "floor", lambda *_: None)  # the emulator has no rated speeds
    step = layers(fe.Dim("n", min=5, max=9), device_handle).profile().steps[0]
    assert type(step.flops) is type(step.bytes) is int and step.flops == 2 * 9 * 64 * 64


def test_a_workspace_limit_holds_at_every_size(compiled):  # noqa: F811
    graph = layers(fe.Dim("n", min=1, max=1000), fe.create_handle("sm_90"))
    limit = graph.get_workspace_size() // 2
    assert not compiled
    assert graph.deselect_workspace_greater_than(limit).build().get_workspace_size() <= limit
    assert graph.compilation.runner_at((300,)).workspace_size <= limit
    with pytest.raises(fe.FrontendError, match=r"(?s)with n = 1000.*over the limit"):
        graph.compilation.runner_at((1000,))


@pytest.mark.parametrize("rows", [fe.Dim("n"), 8], ids=["named", "overridden"])
def test_sizes_that_no_engine_may_run_give_the_reasons(rows, compiled):  # noqa: F811
    graph, x, w = graph_of([rows, 64], [64, 64])
    (graph.set_dynamic_shape_enabled(True).softmax(x @ w, fe.Softmax_attributes()) @ w).set_output(True)
    graph.deselect_workspace_greater_than(2**18).build(fe.create_handle("sm_90"))
    with pytest.raises(fe.FrontendError, match="over the limit"):
        graph.get_workspace_size([x], [[2**16, 64]])


def test_autotune_times_each_class_once(device_handle, monkeypatch):
    backend, timed, records = type(device_handle.backend), [], {}

    def time(_, plans):
        timed.append({plan.traced_sizes.get("n") for plan in plans})
        return [zlib.crc32(plan.name.encode()) for plan in plans]

    monkeypatch.setattr("frontend.runtime.disk_cache.read", lambda name: records.get(name, b""))
    monkeypatch.setattr("frontend.runtime.disk_cache.write", records.__setitem__)
    monkeypatch.setattr(backend, "time", time)
    compilation = (
        Sized("matmul_rows", fe.Dim("n", min=5, max=64)).graph.build_operation_graph(device_handle).compilation
    )
    regions = [each.region for each in compilation._trace_ahead(None)]
    assert {(each.bounds["n"].min, each.bounds["n"].max) for each in regions} == {(5, 16), (17, 64)}
    assert timed == [{64}, {16}] and len(records) == 2
    compilation._tracer(None).at((23,))
    assert len(timed) == 2
    Sized("matmul_rows", 64).graph.build_operation_graph(device_handle).compilation.tune()
    assert len(records) == 3


def test_a_workspace_that_one_size_ignored_is_checked_for_the_next(device_handle):
    graph, x = graph_of([fe.Dim("n"), 4])
    y = graph.reduction(x, fe.Reduction_attributes().set_mode(fe.ReductionMode_t.ADD)).set_dim([1, 4]).set_output(True)
    small, large = (graph.build(device_handle).get_workspace_size([x], [[rows, 4]]) for rows in (1, 2**16))
    assert small == 0 < large
    device = "cuda" if device_handle.device.startswith("cuda") else "cpu"
    workspace, result = torch.empty(2 * large, dtype=torch.uint8, device=device)[::2], torch.empty(1, 4, device=device)
    graph.execute({x: torch.ones(1, 4, device=device), y: result}, workspace)
    with pytest.raises(fe.FrontendError, match="contiguous"):
        graph.execute({x: torch.ones(2**16, 4, device=device), y: result}, workspace)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        ({}, r"give 'x' an array of the shape \(n, 4\)"),
        ({"x": ones(4)}, r"give 'x' an array of the shape \(n, 4\)"),
        ({"typo": ones(3, 4)}, "no tensor with the name or uid 'typo'"),
        ({"x": ones(3, 4), fe.Dim("n"): 2}, "'n' is 2 in the variant pack, but 3"),
        ({"x": ones(3, 4), 2 * fe.Dim("n"): 6}, "none of the graph's named sizes"),
    ],
)
def test_a_bad_pack_is_told_what_it_lacks(cpu_handle, pack, message):
    graph, x = graph_of([fe.Dim("n", max=9), 4])
    (x + 1).set_output(True)
    with pytest.raises(fe.FrontendError, match=message):
        graph.run(pack, cpu_handle)


def test_bad_expressions_and_overrides(cpu_handle):
    graph, x = graph_of([(n := fe.Dim("n")) - 5])
    (x + 1).set_output(True)
    with pytest.raises(fe.FrontendError, match="with n = 2: tensor 'x' has a negative dimension"):
        graph.run({x: ones(0), n: 2}, cpu_handle)
    with pytest.raises(fe.FrontendError, match="a list of sizes for each tensor"):
        graph.get_workspace_size([x], [5])


def test_a_large_multiple_is_not_profiled_at_zero(cpu_handle):
    assert layers(fe.Dim("n", multiple=1024), cpu_handle).compilation.example == {"n": 1024}


def test_every_axis_may_be_named(cpu_handle):
    graph, x = graph_of(list(map(fe.Dim, "abcdef")))
    y = (x + 1).set_output(True)
    assert_close(graph.run({x: ones(1, 2, 3, 4, 5, 2)}, cpu_handle)[y], 2 * ones(1, 2, 3, 4, 5, 2))
    with pytest.raises(fe.FrontendError, match="exceeds the limit of 1 TiB"):
        graph.get_workspace_size([x], [[256] * 6])


def test_a_saved_class_whose_launches_are_fixed_opens(device_handle):
    graph, x = graph_of([fe.Dim("n", min=5, max=16)])
    y = x[2:9].set_output(True)
    loaded = fe.Graph().deserialize(graph.build(device_handle).serialize(), device_handle)
    for size in (5, 9, 16):
        assert_close(loaded.run({x: (array := np.arange(size, dtype=np.float32))})[y], array[2:9])


def test_covering_finds_every_narrow_region():
    bounds = {"a": Bounds(0, 30), "b": Bounds(1, 60, 3), "c": Bounds(2, 9)}
    a, b, c = (variable(name, Bounds()) for name in bounds)
    tests, regions = (a * b - 100, a * b - 103, b % 4 - 1, a - c, c - a), []

    def region_at(point):
        sizes = dict(zip(bounds, point, strict=True))
        own = size_classes.class_of(bounds, point)
        guards = [each if each.at(sizes) >= 0 else -each - 1 for each in tests] if sizes["a"] > 1 else []
        regions.append(own.guarded(guards))
        return regions[-1]

    for size_class in size_classes.all_classes(bounds):
        coverage.cover(size_class, region_at)
    for point in itertools.product(range(31), range(3, 61, 3), range(2, 10)):
        assert sum(region.holds(*point) for region in regions) == 1, point


def test_covering_finds_one_size_among_billions():
    n, points = variable("n", Bounds()), []
    size_class, odd = Region({"n": Bounds(2**30 + 1, 2**32)}, (2**30 + 1, 2**32)), 3_000_000_019

    def region_at(point):
        points.append(size := point[0])
        return size_class.guarded([n - odd - 1] if size > odd else [odd - 1 - n] if size < odd else [n - odd, odd - n])

    coverage.cover(size_class, region_at)
    assert len(points) == 3 and odd in points
