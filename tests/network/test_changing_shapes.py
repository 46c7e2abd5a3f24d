"""Models whose inputs change shape: which sizes stay free, and that each class gives ONNX Runtime's results."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import frontend as fe
from frontend.importing import weights
from frontend.ir import Role
from frontend.network import planning
from frontend.onnx import load
from tests.onnx.one_node import onnx_runtime

RNG = np.random.default_rng(0)
CONSTANTS = {
    "matrix": RNG.normal(size=(8, 8)).astype(np.float32),
    "filters": RNG.normal(size=(4, 3, 3, 3)).astype(np.float32),
    "table": RNG.normal(size=(40, 8)).astype(np.float32),
    "doubling": np.array([1, 1, 2, 2], np.float32),
    "i0": np.array(0),
    "i1": np.array(1),
    **{f"l{n}": np.array([n]) for n in (0, 1, 2, 4)},
    "rest": np.array([-1]),
}
# Each has a model, the shapes of its inputs in some calls of one class, and the sizes that stay free.
MODELS = {
    "attention": (
        """(float[batch, length, 8] x) => (float[] y) {
        shape = Shape(x) length = Gather(shape, i1) positions = Range(i0, length, i1)
        learned = Gather(table, positions) placed = Add(x, learned) q = MatMul(placed, matrix)
        outer = Slice(shape, l0, l2) by_head = Concat<axis = 0>(outer, l2, rest) heads = Reshape(q, by_head)
        a = Transpose<perm = [0, 2, 1, 3]>(heads) b = Transpose<perm = [0, 2, 3, 1]>(heads) scores = MatMul(a, b)
        lengths = Unsqueeze(length, l0) wanted = Concat<axis = 0>(lengths, rest)
        is_open = Equal(wanted, rest) square = Where(is_open, lengths, wanted)
        lowest = ConstantOfShape<value = float[1] {-3e38}>(square)
        rows = Unsqueeze(positions, l1) is_later = Less(rows, positions) later = Cast<to = 1>(is_later)
        mask = Mul(lowest, later) masked = Add(scores, mask) shares = Softmax(masked) y = MatMul(shares, a)
        }""",
        [[(2, 9, 8)], [(3, 11, 8)]],
        ["batch", "length"],
    ),
    "unnamed axes that must agree": (
        "(float[?, ?, ?] x, float[?, ?, ?] z) => (float[] y) { sum = Add(x, z) y = MatMul(sum, matrix) }",
        [[(8, 8, 8)] * 2, [(3, 7, 8)] * 2],
        ["x_0", "x_1"],
    ),
    "a sum of lengths": (
        """(float[past] x, float[new] z, float["past + new"] mask) => (float[] y) {
        all = Concat<axis = 0>(x, z) y = Mul(all, mask) }""",
        [[(5,), (4,), (9,)], [(3,), (7,), (10,)]],
        ["past", "new"],
    ),
    "one name for two sizes": (
        "(float[n, 8] x, float[n, 8] z) => (float[] y) { y = Concat<axis = 0>(x, z) }",
        [[(5, 8), (4, 8)], [(9, 8), (3, 8)]],
        ["n", "n_2"],
    ),
    "an image that is halved and doubled": (
        """(float[1, ?, h, w] x) => (float[] y) {
        small = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, filters)
        large = Resize(small, "", doubling) y = Concat<axis = 1>(large, x) }""",
        [[(1, 3, 8, 12)], [(1, 3, 10, 14)]],
        ["h", "w"],
    ),
    "an image that is resized to another's size": (
        """(float[n, 3, h, w] x, float[n, 3, rows, columns] z) => (float[] y) {
        shape = Shape(z) large = Resize<mode = "linear">(x, "", "", shape) y = Add(large, z) }""",
        [[(2, 3, 4, 5), (2, 3, 7, 9)], [(2, 3, 6, 4), (2, 3, 5, 11)]],
        ["n", "h", "w", "rows", "columns"],
    ),
    "sizes as data": (
        """(float[n, m] x) => (float[] y, int64[] z) {
        shape = Shape(x) count = ReduceProd(shape) divisor = Cast<to = 1>(count) y = Div(x, divisor)
        negative = Neg(shape) half = Div(negative, l2) wrapped = Mod(negative, l4) cut = Mod<fmod = 1>(negative, l4)
        most = Max(shape, l4) z = Concat<axis = 0>(half, wrapped, cut, most) }""",
        [[(5, 7)], [(6, 9)]],
        ["n", "m"],
    ),
    "slices and pads": (
        """(float[n, 8] x) => (float[] y) {
        n = Shape<end = 1>(x) fewer = Sub(n, l2) parts = Concat<axis = 0>(fewer, l2) head, tail = Split(x, parts)
        last = Gather(x, rest) shape = Shape(head) wide = Expand(last, shape) sum = Add(head, wide)
        pads = Concat<axis = 0>(l1, l0, l1, l0) padded = Pad(sum, pads) both = Add(padded, x)
        y = Flatten<axis = 0>(both) }""",
        [[(7, 8)], [(12, 8)]],
        ["n"],
    ),
    "a shape through floats": (
        """(float[n] x) => (float[] y) {
        n = Shape(x) real = Cast<to = 1>(n) root = Sqrt(real) end = Cast<to = 7>(root) y = Slice(x, l0, end) }""",
        [[(9,)], [(16,)]],
        [],
    ),
}


def model_of(name):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> model {MODELS[name][0]}')
    model.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in CONSTANTS.items())
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def optimized(network, *shapes):
    for name, shape in zip(network.get_input_names(), shapes, strict=True):
        network.set_input_shape(name, shape)
    return network.optimize()._latest


@pytest.mark.usefixtures("only_own_class")
@pytest.mark.parametrize("name", MODELS)
def test_results_and_free_sizes(handle, name):
    model, (_, calls, free) = model_of(name), MODELS[name]
    network = load(model, handle=handle)
    for shapes in calls:
        feeds = {
            n: RNG.normal(size=s).astype(np.float32) for n, s in zip(network.get_input_names(), shapes, strict=True)
        }
        for ours, theirs in zip(network.execute(feeds).values(), onnx_runtime(model, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3, strict=True)
        bounds = network._latest.region.bounds
        assert [name for name, each in bounds.items() if each.min != each.max] == free * (handle.device != "cpu")


@pytest.mark.usefixtures("only_own_class")
def test_a_mask_made_from_sizes_is_not_rounded_to_infinity(handle):
    model, feeds = model_of("attention"), {"x": RNG.normal(size=(2, 9, 8)).astype(np.float32) / 4}
    y = load(model, fe.DataType_t.HALF, handle).execute(feeds)["y"]
    np.testing.assert_allclose(y, onnx_runtime(model, feeds)[0], atol=0.1)


def test_nearby_shapes_plan_nothing_and_share_the_weights(offline, monkeypatch):
    casts, cast = [], weights.cast
    monkeypatch.setattr(weights, "cast", lambda array, held: casts.append(array.shape) or cast(array, held))
    network = fe.Network(fe.DataType_t.HALF, offline)
    network.add_op("product", "Gemm", ["x"], ["y"], transB=1, weight_1=CONSTANTS["table"])
    optimized(network, (100, 8))
    with monkeypatch.context() as no_planning:
        no_planning.setattr(planning, "Plan", None)
        no_planning.setattr(planning, "form_of", None)
        plans = {optimized(network, (rows, 8)).plan for rows in range(2, 1002)}
    assert 1 < len(plans) < 12
    read = (value for plan in plans for node in plan.compilation.nodes for value in node.inputs)
    assert len({id(value.data) for value in read if value.role is Role.CONSTANT}) == 1
    assert casts.count((8, 40)) <= 2
    assert network.explain().startswith("For x_0 from 257 to 1024")


@pytest.mark.usefixtures("only_own_class")
def test_grouped_channels_are_fixed_even_if_no_weight_says_so(offline):
    network = fe.Network(handle=offline).add_op("norm", "GroupNormalization", ["x", "s", "b"], ["y"], num_groups=2)
    assert "x_1" not in optimized(network, (3, 4, 2, 2), (4,), (4,)).region.bounds


def test_a_static_model_has_one_plan(offline, monkeypatch):
    built = []
    monkeypatch.setattr(planning, "build_together", lambda each: [c.choose(0) or built.append(c) for c in each])
    model = parser.parse_model('<ir_version: 8, opset_import: ["" : 18]> m (float[9] x) => (float[9] y) { y = Neg(x) }')
    assert not load(model, handle=offline).optimize().explain().startswith("For")
    assert len(built) == 1


@pytest.mark.usefixtures("only_own_class")
def test_a_plan_does_not_depend_on_earlier_shapes(offline):
    used, fresh = (load(model_of("unnamed axes that must agree"), handle=offline) for _ in range(2))
    for earlier in ([(8, 8, 8)] * 2, [(5, 1, 8), (5, 9, 8)]):
        optimized(used, *earlier)
    for network in (used, fresh):
        optimized(network, (5, 9, 8), (5, 9, 8))
    assert used.explain() == fresh.explain()
    with pytest.raises(fe.FrontendError, match=r"\(5, 9, 8\) and \(5, 7, 8\) do not broadcast"):
        optimized(used, (5, 9, 8), (5, 7, 8))


@pytest.mark.usefixtures("only_own_class")
def test_an_exact_plan_serves_only_its_own_shape(offline):
    network = fe.Network(handle=offline).add_op("product", "MatMul", ["x"], ["y"], weight_1=CONSTANTS["matrix"])
    network.set_input_shape("x", (20, 8)).optimize(exact=True)
    assert [list(optimized(network, (rows, 8)).region.bounds) for rows in (30, 20)] == [["x_0"], []]


def test_a_disagreement_that_matters_names_both_inputs(offline):
    text = "m (float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }"
    network = load(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}'), handle=offline)
    with pytest.raises(fe.FrontendError, match="size 'n' is 3 in axis 0 of 'x', but 4 in axis 0 of 'z'; Add"):
        optimized(network, (3,), (4,))


@pytest.mark.usefixtures("only_own_class")
def test_the_profile_is_of_the_latest_shapes(handle):
    network = fe.Network(handle=handle).add_op("product", "MatMul", ["x"], ["y"], weight_1=CONSTANTS["matrix"])
    for rows in (20, 30):
        network.execute({"x": np.ones((rows, 8), np.float32)})
        assert sum(step.flops for step in network.profile().steps) == 2 * rows * 8 * 8
