"""What ONNX's node tests leave out of the operators that exported transformers use."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import frontend as fe
from frontend.onnx import load
from tests.onnx.one_node import onnx_runtime, ours, theirs

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def model_of(text, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> m {text}')
    lists = {f"l{n}": [n] for n in (0, 1, 2)} | {"i0": 0, "i1": 1} | constants
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), key) for key, x in lists.items())
    return model


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...j", [(4, 1, 2, 3), (5, 3)]),
        ("iij,jk->ik", [(3, 3, 2), (1, 4)]),
        ("Ba,Ab", [(2, 3), (4, 5)]),
        ("ij,ij,k->", [(2, 3), (2, 3), (4,)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(cpu_handle, equation, shapes):
    operands = [random(*shape) for shape in shapes]
    y = ours(cpu_handle, "Einsum", *operands, fed=len(shapes), equation=equation)
    np.testing.assert_allclose(y, np.einsum(equation, *operands), atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["ij,jk->iz", "ij->i", "ij,jk->ii", "ijk,jk", "ij,kj", "i.j,jk", "ii,jk"])
def test_a_wrong_equation_is_named(cpu_handle, equation):
    with pytest.raises(fe.FrontendError, match="^Einsum 'node'"):
        ours(cpu_handle, "Einsum", random(2, 3), random(3, 4), equation=equation)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_far_outside_the_image(cpu_handle, mode, padding):
    x, grid = random(2, 3, 4, 5), random(2, 6, 7, 2) * 2
    for align in (False, True):
        y = ours(cpu_handle, "GridSample", x, grid, fed=2, mode=mode, padding_mode=padding, align_corners=int(align))
        name = mode if mode == "nearest" else f"bi{mode}"
        expected = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), name, padding, align)
        np.testing.assert_allclose(y, expected, atol=1e-4)


def test_added_integers_wrap_around(cpu_handle):
    node = "ScatterND", np.int8([100, 1]), [[0], [0], [-1]], np.int8([100, 1, 2])
    assert ours(cpu_handle, *node, reduction="add").tolist() == theirs(*node, reduction="add").tolist() == [-55, 3]


@pytest.mark.parametrize("op", ["GatherND", "ScatterND", "ScatterElements"])
def test_an_index_out_of_range_is_an_error(cpu_handle, op):
    updates = {"GatherND": [], "ScatterND": [random(1)], "ScatterElements": [random(1, 2)]}[op]
    with pytest.raises(fe.FrontendError, match=f"{op} 'node': an index is out of range along axis"):
        ours(cpu_handle, op, random(2, 3), [[2, 3]], *updates, fed=2)


def nothing(*shape, dtype=np.float32):
    return np.zeros((0, *shape), dtype)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (("GatherND", random(2, 3), nothing(1, dtype=np.int64)), nothing(3)),
        (("ScatterND", nothing(3), nothing(1, dtype=np.int64), nothing(3)), nothing(3)),
        (("ScatterElements", nothing(3), nothing(2, dtype=np.int64), nothing(2)), nothing(3)),
        (("GridSample", nothing(3, 4, 5), nothing(6, 7, 2)), nothing(3, 6, 7)),
        (("RotaryEmbedding", nothing(2, 3, 4), nothing(3, 2), nothing(3, 2)), nothing(2, 3, 4)),
        (("QuantizeLinear", nothing(3), random(3), np.int8([1, 2, 3])), nothing(3, dtype=np.int8)),
        (("DequantizeLinear", nothing(3, dtype=np.int8), random(3)), nothing(3)),
    ],
)
def test_an_empty_batch(cpu_handle, node, expected):
    np.testing.assert_array_equal(ours(cpu_handle, *node, opset=23), expected, strict=True)


GRID = """(float[?, ?] x, float[rows, columns] like) => (float[] y) {
    shape = Shape(like) m = Gather(shape, i0) n = Gather(shape, i1) down = Range(i0, m, i1) across = Range(i0, n, i1)
    column = Unsqueeze(down, l1) i = Expand(column, shape) j = Expand(across, shape)
    a = Unsqueeze(i, l2) b = Unsqueeze(j, l2) pairs = Concat<axis = -1>(%s) y = GatherND(x, pairs) }"""


@pytest.mark.usefixtures("only_own_class")
def test_a_grid_of_ranges_is_a_slice_only_while_it_fits(handle):
    network, x = load(model_of(GRID % "a, b"), handle=handle), random(5, 6)
    np.testing.assert_array_equal(network.execute({"x": x, "like": random(3, 4)})["y"], x[:3, :4])
    assert not network._latest.plan.messages and "index" not in network.explain()
    with pytest.raises(fe.FrontendError, match="out of range along axis 1"):
        network.execute({"x": random(5, 4), "like": random(3, 6)})


@pytest.mark.parametrize("pair", ["b, a", "a, a"])
def test_other_grids_are_gathered(cpu_handle, pair):
    model, feeds = model_of(GRID % pair), {"x": random(5, 6), "like": random(3, 3)}
    np.testing.assert_array_equal(load(model, handle=cpu_handle).execute(feeds)["y"], onnx_runtime(model, feeds)[0])


def test_positions_and_scores_keep_their_digits_in_half(cpu_handle):
    text = """(int64[1, n] positions, float[n, 8] x) => (float[] y, float[] z) {
        real = Cast<to = 1>(positions) angles = MatMul(speeds, real) both = Concat<axis = 0>(angles, angles)
        y = Cos(both) keys = Transpose(x)
        scores = MatMul(x, keys) scaled = Mul(scores, small) z = Softmax(scaled) }"""
    model = model_of(text, speeds=np.float32([[1], [0.3]]), small=np.float32(1e-5))
    feeds = {"positions": np.array([[4099, 70001]]), "x": (random(2, 8) * 200).round()}
    results = load(model, fe.DataType_t.HALF, cpu_handle).execute(feeds).values()
    for result, expected in zip(results, onnx_runtime(model, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)


WRITTEN = "keys = Transpose<perm = [0, 1, 3, 2]>(x) scores = MatMul(x, keys) %s w = Softmax(s) y = MatMul(w, x)"
ATTENTIONS = {
    "added": WRITTEN % "s = Add(scores, mask)",
    "reshaped": WRITTEN % "a = Add(scores, mask) shape = Shape(a) s = Reshape(a, shape)",
    "node": "shape = Constant<value_ints = [5, 5]>() whole = Expand(mask, shape) y = Attention(x, x, x, whole)",
}
MASKS = {
    "selected": "mask = Where(seen, zero, lowest)",
    "from booleans": "hidden = Not(seen) real = Cast<to = 1>(hidden) mask = Mul(real, lowest)",
    "from floats": "hidden = Sub(one, ones) mask = Mul(hidden, lowest)",
    "given": "p, q = Split<axis = 3, num_outputs = 2>(bias) mask = Concat<axis = 3>(p, q)",
}


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("mask", MASKS)
def test_a_query_whose_keys_all_have_the_lowest_float_attends_to_them(real_handle, attention, mask):
    inputs = "float[2, 2, 5, 8] x, bool[2, 1, 1, 5] seen, float[2, 1, 1, 5] ones, float[2, 1, 1, 5] bias"
    lowest, seen = np.finfo(np.float32).min, np.arange(5) < np.reshape([0, 3], (2, 1, 1, 1))
    numbers = dict(zero=np.float32(0), one=np.float32(1), lowest=lowest)
    model = model_of(f"({inputs}) => (float[] y) {{ {MASKS[mask]} {ATTENTIONS[attention]} }}", **numbers)
    feeds = {"x": random(2, 2, 5, 8) / 2, "seen": seen, "ones": np.float32(seen), "bias": ~seen * lowest}
    expected = ReferenceEvaluator(model).run(None, feeds)[0]
    np.testing.assert_allclose(expected[0, :, 0], feeds["x"][0].mean(1), atol=1e-6)
    for precision in (fe.DataType_t.HALF, fe.DataType_t.BFLOAT16):
        np.testing.assert_allclose(
            np.float32(load(model, precision, real_handle).execute(feeds)["y"]), expected, atol=0.02
        )
