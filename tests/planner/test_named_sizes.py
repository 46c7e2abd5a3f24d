"""Graphs with named sizes: a few plans serve every size, and give what a graph built for that size gives."""

import gc
import operator
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.ir import Value
from frontend.ir.sizes import actual, variable
from frontend.ir.variables import Bounds, Pinned, Trace
from frontend.planner.compilation import BEST, Compilation
from frontend.planner.workspace import lay_out_workspace
from frontend.runtime.dispatch import MAX_SIZES
from tests.helpers import assert_close, assert_equal, favour_configs, packed

from .families import FAMILIES, Sized

FLOAT, INT32 = fe.DataType_t.FLOAT, fe.DataType_t.INT32


def check(net, name, size, handle):
    """Holds a graph at one size to the CPU's results for a graph of that very size."""
    fixed = Sized(name, size)
    arrays = fixed.arrays()
    expected = fixed.graph.run(dict(zip(fixed.inputs, arrays, strict=True)), fe.create_handle("cpu"))
    results = net.graph.run(dict(zip(net.inputs, arrays, strict=True)), handle)
    for number, (y, reference) in enumerate(zip(net.outputs, fixed.outputs, strict=True)):
        assert_close(results[y], expected[reference], np.float16, f"output {number} at {size}")
    return [results[y] for y in net.outputs]


def graph_of(*shapes):
    graph = fe.Graph().set_io_data_type(FLOAT)
    return graph, *(graph.tensor(fe.Tensor_attributes().set_dim(dim).set_name(n)) for n, dim in zip("xyz", shapes))  # noqa: B905


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def compiled(monkeypatch):
    """The sources that reach the compiler, in the batches in which they do."""
    batches = []
    monkeypatch.setattr("frontend.backends.gpu.driver.nvrtc.cubins", lambda sources, _: batches.append(sources) or {})
    return batches


@pytest.fixture
def planned(monkeypatch):
    calls, plan = [], Compilation.of.__func__
    monkeypatch.setattr(Compilation, "of", classmethod(lambda *given: calls.append(None) or plan(*given)))
    return calls


@pytest.mark.parametrize("name", FAMILIES)
def test_one_class_serves_both_of_its_ends(handle, name):
    net = Sized(name, fe.Dim("n", min=17, max=32))
    for size in (17, 32, 23):
        check(net, name, size, handle)


def test_a_short_row_leaves_some_splits_without_a_chunk(device_handle, monkeypatch):
    favour_configs(monkeypatch, lambda config, problem: config.splits == config.chunks(problem) > 3)
    graph, x = graph_of([2, fe.Dim("n", min=4200, max=8192)])
    attributes = fe.Reduction_attributes().set_mode(fe.ReductionMode_t.ADD).set_axes([1])
    total = graph.reduction(x, attributes).set_output(True)
    for size in (8192, 4200):
        assert_equal(graph.run({x: ones(2, size)}, device_handle)[total], size * ones(2, 1))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_class_and_boundary(real_handle, name):
    net = Sized(name, fe.Dim("n", max=300))
    for size in (1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 127, 128, 129, 256, 257, 300):
        check(net, name, size, real_handle)


@pytest.mark.parametrize("name", ["matmul_k", "layernorm", "row_length", "causal_attention", "conv_backward"])
def test_every_plan_serves_its_class(gpu_handle, name):
    net = Sized(name, fe.Dim("n", min=129, max=256))
    graph = net.graph.build_operation_graph(gpu_handle).create_plans()
    for index in range(min(12, graph.get_execution_plan_count())):
        if fe.NumericalNote_t.WINOGRAD not in graph.get_numeric_notes_for_plan_at_index(index):
            graph.build_plan_at_index(index)
            for size in (129, 256):
                check(net, name, size, gpu_handle)


@pytest.mark.parametrize(
    ("name", "is_wanted"),
    [
        ("row_length", lambda config, _: config.splits > 1),
        ("row_length", lambda config, _: config.is_staged),
        ("layernorm", lambda config, problem: problem.column_words and config.block_groups > 2),
    ],
    ids=["more splits than chunks", "staged", "more blocks than tiles"],
)
def test_reductions_with_fixed_grids(device_handle, monkeypatch, name, is_wanted):
    favour_configs(monkeypatch, is_wanted)
    net = Sized(name, fe.Dim("n", min=129, max=256))
    for size in (129, 256):
        check(net, name, size, device_handle)


@pytest.mark.parametrize("name", ["pointwise", "matmul_rows", "matmul_odd_k", "layernorm", "decoding", "shapes"])
def test_size_zero(handle, name):
    check(Sized(name, fe.Dim("n", max=1)), name, 0, handle)


@pytest.mark.parametrize(("name", "architecture"), list(zip(FAMILIES, cycle(["sm_90", "sm_90", "sm_80"]))))
def test_bounded_sizes_are_compiled_at_once_and_never_planned_again(name, architecture, compiled, planned):
    net = Sized(name, fe.Dim("n", min=1, max=2048))
    largest = net.graph.build(fe.create_handle(architecture)).get_workspace_size()
    assert len(compiled) == 1
    planned.clear()
    for size in range(1, 2049, 7):
        assert net.graph.compilation.runner_at((size,)).workspace_size <= largest
    assert len(compiled) == 1 and not planned


def test_the_plan_for_a_size_does_not_depend_on_earlier_sizes(compiled):
    def sources_at(sizes):
        net = Sized("matmul_k", fe.Dim("n"))
        compilation = net.graph.build(fe.create_handle("sm_90")).compilation
        plans = {size: compilation.dispatchers[compilation.chosen].variant_at((size,)).built.plan for size in sizes}
        return {size: [(k.source, repr(k.grid)) for k in plan.kernels] for size, plan in plans.items()}

    sizes = [3, 70, 200, 255, 1000, 70_000]
    assert sources_at(sizes) == sources_at(sizes[::-1])


def test_memory_levels_off(compiled):
    net = Sized("layernorm", fe.Dim("n", min=1, max=4096))
    compilation = net.graph.build(fe.create_handle("sm_90")).compilation

    def used_after(sizes):
        for size in sizes:
            compilation.runner_at((size,))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        _, first, later = (used_after(range(start, start + 4 * MAX_SIZES)) for start in (1025, 2049, 3073))
    finally:
        tracemalloc.stop()
    assert later < 1.05 * first


def test_classes_share_constants_and_their_repacked_forms(device_handle, monkeypatch):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    x = graph.tensor(fe.Tensor_attributes().set_dim([fe.Dim("n", min=2, max=16), 128]))
    weights = np.random.default_rng(0).integers(-2, 3, (128, 255)).astype(np.float16)
    y = (x @ graph.constant(weights)).set_output(True)
    graph.build_operation_graph(device_handle).create_plans().select_engines(["implicit_gemm_mma"])
    device, sizes = device_handle.backend.device, []
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda size, *content: sizes.append(size) or allocate(size, *content))
    graph.build_plans()
    assert len(graph.compilation.variants()) > 1 and 1 <= sum(size >= weights.nbytes for size in sizes) <= 2
    for rows in (2, 16):
        assert_equal(graph.run({x: np.ones((rows, 128), np.float16)})[y], np.ones((rows, 128)) @ weights)


def test_two_sizes_and_a_multiple(handle):
    batch, length = fe.Dim("b", min=2, max=3), fe.Dim("s", min=12, max=16, multiple=4)
    graph, x = graph_of([batch, length, 3])
    y = graph.reshape(x * 2, fe.Reshape_attributes().set_dim([batch * (length // 4), -1])).set_output(True)
    assert y.get_dim() == [batch * (length // 4), 12]
    for shape in ((2, 16, 3), (3, 12, 3)):
        array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        assert_equal(graph.run({x: array}, handle)[y], 2 * array.reshape(-1, 12))


def test_ragged_attention_takes_any_batch_and_length(handle):
    def declare(batch, length):
        graph, x = graph_of(dims := (batch, 2, length, 16))
        offsets, lengths = (graph.tensor(fe.Tensor_attributes(dim=[n], data_type=INT32)) for n in (batch + 1, batch))
        x.set_stride(strides := packed(dims, [0, 2, 1, 3])).set_ragged_offset(offsets)
        y, _ = graph.sdpa(x, x, x, fe.SDPA_attributes(attn_scale=0.2, seq_len_q=lengths, seq_len_kv=lengths))
        y.set_stride(strides).set_ragged_offset(offsets).set_output(True)
        inputs = x, offsets, lengths
        return lambda arrays, handle, sizes: graph.run(dict(zip(inputs, arrays, strict=True)) | sizes, handle)[y]

    length = fe.Dim("s", min=9, max=20)
    named = declare(fe.Dim("b", min=2, max=3), length)
    for lengths in ([9, 4], [20, 0, 7], [3, 17]):
        rows = np.random.default_rng(0).standard_normal((sum(lengths), 2, 16), np.float32)
        arrays = rows, 32 * np.cumsum([0, *lengths], dtype=np.int32), np.array(lengths, np.int32)
        expected = declare(len(lengths), max(lengths))(arrays, fe.create_handle("cpu"), {})
        assert_close(named(arrays, handle, {length: max(lengths)}), expected)


def test_tensors_in_units_that_happen_to_be_1_keep_their_own_workspace():
    n = variable("n", Bounds(8, 16, 8), trace := Trace({"n": 8}, {"n": 16}))
    named, fixed = (Value("", (length,), (1,), FLOAT) for length in (n, 64))
    with trace.planning():
        offsets, total = lay_out_workspace([[named, fixed]])
    assert actual(offsets[named] + named.nbytes) <= actual(offsets[fixed]) <= actual(total) - fixed.nbytes


def test_a_class_may_have_typical_sizes_at_which_the_graph_is_invalid():
    graph, x, w = graph_of([1, 16, fe.Dim("h"), fe.Dim("w")], [16, 16, 5, 1])
    graph.conv_fprop(x, w, fe.Conv_attributes()).set_output(True)
    compilation = graph.build_operation_graph(fe.create_handle("sm_90")).compilation
    assert compilation._tracer(BEST).at((6, 3)).result.plan().kernels


def test_a_custom_kernel_follows_its_input(real_handle):
    n = fe.Dim("n", min=33, max=200)
    graph, x = graph_of([n, 32])
    source = (
        "__global__ void twice(const float* x, float* y) { int i = blockIdx.x * 32 + threadIdx.x; y[i] = 2 * x[i]; }"
    )
    attributes = fe.Custom_kernel_attributes().set_source(source, "twice").add_output([n, 32], FLOAT)
    y = graph.custom_kernel([x], attributes.set_launch([n], [32]).set_reference(lambda x: 2 * x))[0]
    y.set_output(True)
    for rows in (200, 33, 70):
        assert_equal(graph.run({x: ones(rows, 32)}, real_handle)[y], 2 * ones(rows, 32))


def test_a_size_that_no_array_shows_is_given_by_value(handle):
    n = fe.Dim("n", min=2, max=4)
    graph, x = graph_of([8])
    y = graph.slice(x, fe.Slice_attributes().set_slices([slice(n, 2 * n)])).set_output(True)
    assert_equal(graph.run({x: np.arange(8, dtype=np.float32), n: 3}, handle)[y], [3, 4, 5])
    with pytest.raises(fe.FrontendError, match="no array's shape gives size 'n'"):
        graph.run({x: ones(8)})


def test_execute_bind_and_execute_at_index_agree(cpu_handle):
    graph, x = graph_of([fe.Dim("n"), 2])
    y = (x + 1).set_output(True)
    graph.build(cpu_handle)
    for way in (
        graph.execute,
        lambda pack: graph.bind(pack)(),
        lambda pack: graph.execute_plan_at_index(pack, None, 0),
    ):
        for rows in (5, 2):
            way({x: ones(rows, 2), y: (result := np.zeros((rows, 2), np.float32))})
            assert_equal(result, 2 * ones(rows, 2))
        with pytest.raises(fe.FrontendError, match=r"\(5, 2\)"):
            way({x: ones(5, 2), y: ones(4, 2)})


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "message"),
    [
        ((4, 3), (6, 3), "'n' is 4 in axis 0 of 'x', but 6 in axis 0 of 'y'"),
        ((10, 3), (10, 3), "'n' is 10 in axis 0 of 'x', but must be from 2 to 8, in multiples of 2"),
        ((3, 3), (3, 3), "'n' is 3 in axis 0 of 'x'"),
        ((4, 2), (4, 3), r"'x'.*\(4, 3\)"),
    ],
)
def test_bad_sizes_are_named(cpu_handle, x_shape, y_shape, message):
    n = fe.Dim("n", min=2, max=8, multiple=2)
    graph, x, y = graph_of([n, 3], [n, 3])
    (x + y).set_output(True)
    with pytest.raises(fe.FrontendError, match=message):
        graph.run({x: ones(*x_shape), y: ones(*y_shape)}, cpu_handle)


def test_a_new_number_takes_the_shortcut_too(handle, monkeypatch):
    graph, x = graph_of([fe.Dim("n", min=17, max=32), 4])
    step = graph.tensor(fe.Tensor_attributes(name="step", data_type=INT32, is_pass_by_value=True))
    total = (x + step).set_in_place(x)
    device = "cuda" if handle.device.startswith("cuda") else "cpu"
    graph.build(handle).execute({step: 1, x: (array := torch.zeros(20, 4, device=device))})
    if handle.device != "cpu":  # whose plans are for one size each
        monkeypatch.setattr("frontend.runtime.execution.Runner.execute", None)
    for number in (10, -100, 10):
        graph.execute({step: number, x: array})
    assert array.unique().tolist() == [-79]
    with pytest.raises(fe.FrontendError, match="cannot hold"):
        graph.execute({step: 2**31, x: array})
    monkeypatch.undo()
    shared = torch.zeros(21, 4, device=device)
    graph.execute({step: 1, x: shared[1:], total: shared[1:]})
    with pytest.raises(fe.FrontendError, match="overlaps"):
        graph.execute({step: 1, x: shared[1:], total: shared[:20]})


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_packs_like_the_last_are_checked_as_strictly(handle, library):
    """They take a shortcut, which must hand on whatever it cannot vouch for."""
    graph, x, y = graph_of(*[[fe.Dim("n", min=17, max=64), 4]] * 2)
    z = (graph.softmax(x + y, fe.Softmax_attributes().set_axis(0)) + x).set_output(True)
    device = "cuda" if handle.device.startswith("cuda") else "cpu"

    def array(*shape, dtype=torch.float32):
        made = torch.ones(shape, dtype=dtype, device=device)
        return (
            made
            if library == "torch"
            else made.numpy()
            if device == "cpu"
            else pytest.importorskip("cupy").asarray(made)
        )

    workspace = array(16 + graph.build(handle).get_workspace_size(), dtype=torch.uint8)
    for rows in (20, 33, 64, 33):
        graph.execute({x: array(rows, 4), y: array(rows, 4), z: (result := array(rows, 4))}, workspace)
        assert_close(np.array(result.tolist(), np.float32), np.full((rows, 4), 1 + 1 / rows))
    shared = array(21, 4)
    for change, message in [
        ({y: array(21, 4)}, "'n' is 20"),
        ({x: array(20, 8)[:, :4]}, "strides"),
        ({y: array(20, 4, dtype=torch.int32)}, "INT32"),
        ({y: array(81)[1:].reshape(20, 4)}, "alignment"),
        ({x: shared[:20], z: shared[1:]}, "overlaps"),
        ({key: array(65, 4) for key in (x, y, z)}, "from 17 to 64"),
    ]:
        with pytest.raises(fe.FrontendError, match=message):
            graph.execute({key: array(20, 4) for key in (x, y, z)} | change, workspace)


@pytest.mark.parametrize("has_workspace", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_new_sizes_skip_the_full_checks_but_see_a_changed_weight(device_handle, monkeypatch, library, has_workspace):
    graph, x, w = graph_of([fe.Dim("n", min=17, max=64), 4], [4, 4])
    (graph.softmax(x @ w, fe.Softmax_attributes().set_axis(0)) + x).set_output(True).set_in_place(x)
    device, size = (
        "cuda" if device_handle.device.startswith("cuda") else "cpu",
        graph.build(device_handle).get_workspace_size(),
    )

    def array(*shape, dtype=torch.float32):
        made = torch.ones(shape, dtype=dtype, device=device)
        return (
            made if library == "torch" else pytest.importorskip("cupy").asarray(made) if made.is_cuda else made.numpy()
        )

    workspace, fitting, checks = (
        array(size, dtype=torch.uint8) if has_workspace else None,
        graph.compilation.fitting,
        [],
    )
    monkeypatch.setattr(graph.compilation, "fitting", lambda *arguments: checks.append(1) or fitting(*arguments))
    for rows in (20, 21, 22, 21):
        graph.execute({x: (result := array(rows, 4)), w: array(4, 4)}, workspace)
        assert_close(np.array(result.tolist(), np.float32), np.full((rows, 4), 1 + 1 / rows))
    assert size and len(checks) == 1
    for weight, message in [
        (array(4, 4).T, "strides"),
        (array(2, 4), "shape"),
        (array(4, 4, dtype=torch.int32), "INT32"),
        (array(17)[1:].reshape(4, 4), "alignment"),
        (result[:4], "overlaps"),
    ]:
        with pytest.raises(fe.FrontendError, match=message):
            graph.execute({x: result, w: weight}, workspace)


def test_bad_declarations():
    for settings in (dict(name="two words"), dict(min=-1), dict(min=5, max=4), dict(multiple=0), dict(max=2.5)):
        with pytest.raises(fe.FrontendError):
            fe.Dim(**{"name": "n", **settings})
    graph, x, y = graph_of([fe.Dim("n", max=4)], [fe.Dim("n", max=8)])
    with pytest.raises(fe.FrontendError, match="'n'"):
        (x + y).set_output(True), graph.validate()
    graph, x, y = graph_of([fe.Dim("a")], [fe.Dim("b")])
    with pytest.raises(fe.FrontendError, match=r"\(a,\).*\(b,\)"):
        (x + y).set_output(True), graph.validate()
    with pytest.raises(TypeError, match="not known until the graph runs"):
        range(fe.Dim("n"))


def test_explain_shows_classes_and_guards(compiled):
    text = Sized("embedding", fe.Dim("n", max=64)).graph.build(fe.create_handle("sm_90")).explain()
    assert "For n = 1\n" in text and "For n from " in text and "to 64" in text and "guards: " in text


def test_threads_bring_new_sizes(real_handle):
    net = Sized("matmul_rows", fe.Dim("n"))
    net.graph.build(real_handle)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: check(net, "matmul_rows", size, real_handle), [1, 3, 900, 40, 3, 900, 1, 17]))


def test_autotune_tunes_each_class(gpu_handle):
    net = Sized("matmul_rows", fe.Dim("n", min=2, max=64))
    net.graph.autotune(gpu_handle)
    for size in (2, 16, 64):
        check(net, "matmul_rows", size, gpu_handle)


@pytest.mark.parametrize("name", ["matmul_k", "decoding", "embedding", "size_as_operand"])
def test_a_saved_plan_serves_its_range_without_planning(handle, name, planned):
    net = Sized(name, fe.Dim("n", min=17, max=40))
    data = net.graph.build(handle).serialize()
    expected = {size: check(net, name, size, handle) for size in (17, 33, 40)}
    net.graph = fe.Graph().deserialize(data, handle)
    planned.clear()
    for size, outputs in expected.items():
        results = net.graph.run(dict(zip(net.inputs, Sized(name, size).arrays(), strict=True)))
        for y, output in zip(net.outputs, outputs, strict=True):
            assert_equal(results[y], output)
    assert handle.device == "cpu" or not planned


def test_a_saved_plan_needs_bounds(compiled):
    with pytest.raises(fe.FrontendError, match="'n' has no end"):
        Sized("pointwise", fe.Dim("n")).graph.build(fe.create_handle("sm_90")).serialize()


@pytest.mark.parametrize("name", FAMILIES)
def test_graph_files_keep_named_sizes(cpu_handle, name):
    net = Sized(name, fe.Dim("n", max=99))
    text = net.graph.to_json()
    net.graph = fe.Graph().deserialize(text)
    assert net.graph.to_json() == text
    check(net, name, 7, cpu_handle)


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod lt le gt ge eq ne".split())
def test_arithmetic_with_an_array_pins_a_size(name):
    function, array = getattr(operator, name), np.array([3, 7, 20])
    for order in (1, -1):
        size = variable("n", Bounds(2, 9), trace := Trace({"n": 7}, {"n": 5}))
        with trace.planning(), pytest.raises(Pinned):
            function(*(size, array)[::order])
        assert trace.pinned == {"n"}


def test_the_declared_shape_of_ceil_mode_holds_at_every_size():
    graph, x = graph_of([1, 1, fe.Dim("n")])
    attributes = fe.Resample_attributes(resampling_mode=fe.ResampleMode_t.MAXPOOL, window=[2], stride=[3])
    positions = graph.resample(x, attributes.set_ceil_mode(True))[0].get_dim()[2]
    assert [positions.at({"n": size}) for size in range(2, 10)] == [1, 1, 2, 2, 2, 3, 3, 3]


def test_sizes_can_be_pickled():
    size = 2 * fe.Dim("n", max=9) + 1
    assert pickle.loads(pickle.dumps(size)) == size
