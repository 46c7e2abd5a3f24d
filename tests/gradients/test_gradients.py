"""What `gradients` takes, what it returns, what it leaves of the graph, and what it refuses."""

from functools import reduce
from operator import matmul

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.declaration.backward import RULES, WITHOUT_RULE
from frontend.declaration.declaration import Declaration
from frontend.declaration.kinds import KINDS
from tests.helpers import Net, assert_close, assert_equal, bfloat16

Type = fe.DataType_t


def test_every_kind_has_a_rule_or_is_listed_as_having_none():
    assert RULES.keys() | WITHOUT_RULE.keys() == KINDS.keys() and not RULES.keys() & WITHOUT_RULE.keys()
    assert {kind for kind in WITHOUT_RULE if not kind.endswith("_backward")} == {
        "custom_kernel",
        "block_scale_quantize",
        "sdpa_fp8",
    }


def test_the_gradient_of_an_output_may_be_left_out_or_a_number_or_smaller(real_handle):
    net = Net()
    x, row = net.integers((2, 3)), net.integers((3,))
    y, gradients = x * x, net.graph.gradients
    found = net.run(
        real_handle,
        gradients(y.sum(), x),
        gradients(y, x, 3),
        gradients(y, x, row),
        gradients([y, y, x], x, [1, row, 1]),
    )
    a, b = net.exact(x, row)
    for actual, expected in zip(found, [2 * a, 6 * a, 2 * a * b, 2 * a * (1 + b) + 1], strict=True):
        assert_equal(actual, expected)


def test_an_input_may_be_a_result_a_constant_or_a_number_from_the_host(cpu_handle):
    net = Net()
    x, c, rate = net.input([1, 2]), net.graph.constant(np.float32([3, 5])), net.input([2]).set_is_pass_by_value(True)
    h = x * c
    found = net.run(cpu_handle, *net.graph.gradients((h * h * rate).sum(), [h, x, c, rate]))
    assert [each.tolist() for each in found] == [[12, 40], [36, 200], [12, 80], [109]]


def test_an_input_that_no_output_follows_has_zeros(real_handle):
    net = Net()
    graph, (x, unused, compared, rounded) = net.graph, (net.random((2, 3)) for _ in range(4))
    y = (
        x * (compared > 0)
        + graph.identity(rounded).set_data_type(Type.INT8)
        + graph.argmax(rounded).set_data_type(Type.FLOAT)
    )
    y += graph.add(rounded, 1, compute_data_type=Type.INT32).set_data_type(Type.FLOAT)
    for gradient in net.run(real_handle, *graph.gradients(y, [unused, compared, rounded], 1)):
        assert_equal(gradient, np.zeros((2, 3)))


def test_each_result_is_a_tensor_of_its_own(cpu_handle):
    net = Net()
    a, b, dy = (net.random((3,)) for _ in range(3))
    da, db, again, dsum = net.graph.gradients(total := a + b, [a, b, a, total], dy)
    da.set_data_type(Type.HALF).set_output(True)
    assert len({da, db, again, dsum, dy}) == 5 and db.name == "input1::grad"
    for gradient in net.run(cpu_handle, db, again, dsum):
        assert_equal(gradient, net.feeds[dy])


def test_a_gradient_has_its_inputs_type_whatever_the_defaults(cpu_handle):
    net = Net(np.float16)
    net.graph.set_intermediate_data_type(Type.HALF).set_compute_data_type(Type.HALF)
    x, weight = net.input([[300, 1]] * 400), net.input([1 + 2**-20, 1], dtype=np.float32)
    small = net.graph.identity(x[0, 1:]).set_data_type(Type.FP8_E4M3)
    dx, dweight, dsmall = net.graph.gradients([x * weight, small, weight.max()], [x, weight, small], [1, 1000, 1])
    assert (dx.dtype, dweight.dtype, dsmall.dtype) == (Type.HALF, Type.FLOAT, Type.FLOAT)
    assert [each.tolist() for each in net.run(cpu_handle, dweight, dsmall)] == [[120_001, 400], [1000]]


def test_the_forward_pass_keeps_its_types_and_its_results(cpu_handle):
    def forward(has_gradients):
        net = Net(bfloat16)
        q = net.random((1, 2, 6, 8))
        o, _ = net.graph.sdpa(q, q, q)
        y, mean, _ = net.graph.layernorm(net.pool(o * 3, window=[2, 2])[0], None, None)
        if has_gradients:
            net.graph.gradients(y, q, y * 2).set_output(True)
        return o.dtype, net.run(cpu_handle, y).tobytes()

    assert forward(True) == forward(False)


def test_statistics_are_saved_unless_they_are_rounded():
    for is_rounded in (False, True):
        net = Net(np.float16)
        y, mean, _ = net.graph.layernorm(x := net.random((4, 8)), None, None)
        mean.set_output(is_rounded)
        net.graph.gradients(y, x, y)
        assert (mean in net.graph.declaration.nodes[-1].inputs) is not is_rounded
        assert mean.set_output(True).dtype is (Type.HALF if is_rounded else Type.FLOAT)


def test_dropout_has_one_mask_in_both_passes(real_handle):
    net = Net()
    graph, q, do = net.graph, net.random((1, 2, 6, 8)), net.random((1, 2, 6, 8))
    seed, dump = net.input([7], dtype=np.int64), graph.tensor(fe.Tensor_attributes())
    o, _ = graph.sdpa(q, q, q, fe.SDPA_attributes().set_dropout(0.5, seed, 0).set_rng_dump(dump))
    keep = graph.rng(seed, 1, fe.Rng_attributes(distribution="BERNOULLI", bernoulli_probability=0.5, dim=o.shape))
    dq, inner, outer = net.run(real_handle, graph.gradients(o * keep, q, do), dump, keep)
    x, dy = net.exact(q, do)
    y = ((x.requires_grad_() @ x.mT).softmax(3) * torch.tensor(inner) * 2) @ x * torch.tensor(outer)
    assert 0 < inner.mean() < 1 and 0 < outer.mean() < 1
    assert_close(dq, torch.autograd.grad(y, x, dy)[0])


def test_a_loaded_graph_has_the_gradients_of_its_score_mod(cpu_handle):
    net = Net()
    q = net.random((1, 1, 4, 8))
    o, _ = net.graph.sdpa(q, q, q, fe.SDPA_attributes().set_score_mod(lambda graph, s: graph.sin(s)))
    o.set_output(True)
    copy = fe.Graph().deserialize(net.graph.to_json())
    own = {tensor.name: tensor for tensor in copy.declaration.tensors}
    copy.gradients(own[o.name], own[q.name], 1).set_output(True)
    assert_equal(copy.run(net.feeds, cpu_handle)["input0::grad"], net.run(cpu_handle, net.graph.gradients(o, q, 1)))


def test_the_gradient_sees_the_values_from_before_a_write_in_place(real_handle):
    net = Net()
    w = net.input([1, 2, 3])
    cube = (w * w * w).set_in_place(w)
    assert_equal(net.run(real_handle, net.graph.gradients(cube, w, 1)), [3, 12, 27])


def test_one_graph_serves_all_sizes_and_the_empty_batch(cpu_handle):
    graph = fe.Graph().set_io_data_type(np.float32)
    X, W = (graph.tensor(fe.Tensor_attributes(dim=dim)) for dim in [(fe.Dim("n"), fe.Dim("s"), 3), (3, 2)])
    dW = graph.gradients((X @ W)[:, :2].mean(1).sum(), W).set_output(True)
    for n, s in [(4, 5), (1, 1), (0, 3)]:
        x = np.random.default_rng(0).random((n, s, 3), np.float32)
        assert_close(
            graph.run({X: x, W: np.ones((3, 2), np.float32)}, cpu_handle)[dW], np.outer(x[:, :2].mean(1).sum(0), [1, 1])
        )


def test_linear_cross_entropy_takes_the_memory_and_the_matmuls_of_its_own_gradients():
    def planned(is_derived):
        graph = fe.Graph().set_io_data_type(bfloat16)
        x, w = (graph.tensor(fe.Tensor_attributes(dim=(rows, 256))) for rows in (2048, 8192))
        labels = graph.tensor(fe.Tensor_attributes(dim=(2048,), data_type=np.int32))
        attributes = fe.Linear_cross_entropy_attributes().set_stored_bytes(2**23)
        loss, *given = graph.linear_cross_entropy(x, w, None, labels, attributes, None if is_derived else 1.0)
        for tensor in (loss, *(graph.gradients(loss, [x, w]) if is_derived else given[:2])):
            tensor.set_output(True)
        plan = graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()
        return sum("gemm" in pick.candidate.engines[0] for pick in plan.picks), plan.workspace_size

    (matmuls, workspace), (own_matmuls, own_workspace) = planned(True), planned(False)
    assert matmuls == own_matmuls and workspace < 1.25 * own_workspace


def test_a_loss_scale_keeps_small_gradients_in_half(cpu_handle):
    net = Net(np.float16)
    x, w, labels = net.random((64, 8)), net.random((16, 8), scale=1e-6), net.input([0] * 64, dtype=np.int32)
    fused, plain = net.graph.linear_cross_entropy(x, w, None, labels)[0], net.graph.cross_entropy(x @ w.T, labels)
    found = net.run(cpu_handle, *(net.graph.gradients(loss, x, 2**15) for loss in (fused, fused, plain)))
    a, b = net.exact(x, w)
    for dx in found:
        assert_close(dx, ((a @ b.T).softmax(1) @ b - b[0]) * 2**15 / 64, np.float16)


def test_ragged_sequences(real_handle):
    net, lengths = Net(np.float16), [3, 5]
    graph, offsets, lengths = net.graph, net.input([0, 24, 64], dtype=np.int32), net.input(lengths, dtype=np.int32)
    q = graph.tensor(fe.Tensor_attributes(dim=(2, 1, 5, 8), stride=(40, 8, 8, 1))).set_ragged_offset(offsets)
    net.feeds[q] = rows = net.rng.standard_normal((8, 1, 8)).astype(np.float16)
    o, _ = graph.sdpa(q, q, q, fe.SDPA_attributes().set_seq_len_q(lengths).set_seq_len_kv(lengths))
    dq = net.run(real_handle, graph.gradients(o, q, 1).set_stride(q.get_stride()).set_ragged_offset(offsets))
    x = torch.tensor(rows[:, 0]).double().requires_grad_()
    sum(((part @ part.T).softmax(1) @ part).sum() for part in x.split([3, 5])).backward()
    assert_close(dq[:64].reshape(8, 8), x.grad, np.float16)


def test_overridden_shapes_are_refused_in_either_order():
    for is_first in (True, False):
        net = Net()
        net.graph.set_dynamic_shape_enabled(is_first)
        with pytest.raises(fe.FrontendError, match="name the sizes with fe.Dim"):
            net.graph.gradients((x := net.random((1, 3))).mean(), x)
            net.graph.set_dynamic_shape_enabled(True)


def custom(graph, x):
    attributes = fe.Custom_kernel_attributes().set_source("", "mine").add_output(x.shape, np.float32)
    return graph.custom_kernel([x], attributes.set_launch([1], [1]).set_name("own"))[0]


def paged(graph, x):
    table = graph.constant(np.zeros((1, 1, 1, 1), np.int32))
    return graph.sdpa(x, x, x, fe.SDPA_attributes().set_paged_attention_k_table(table))[0]


def greatest_score(graph, x):
    graph.sdpa(x, x, x, fe.SDPA_attributes().set_logit_max(peak := graph.tensor(fe.Tensor_attributes())))
    return peak


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (custom, "custom_kernel 'own' of 'input0': it has no gradient: .* a backward kernel of your own"),
        (lambda graph, x: graph.layernorm_backward(x, x, x[0, 0, 0])[0], "cannot be differentiated again"),
        (paged, "only the forward pass takes pages"),
        (greatest_score, "its logit_max has no gradient"),
        (lambda graph, x: graph.sdpa(x, x, x, fe.SDPA_attributes().set_dropout(x, 2.0))[0], "dropout_mask has no"),
    ],
)
def test_what_has_no_gradient_is_named_and_leaves_the_graph_as_it_was(declare, message):
    net = Net()
    h = declare(net.graph, x := net.random((1, 1, 8, 8)))
    y = net.pool(h, window=[2, 1])[0].set_output(True)  # whose rule adds an output to the forward node
    before = net.graph.to_json()
    with pytest.raises(fe.GraphNotSupportedError, match=message):
        net.graph.gradients(y, x, 1)
    assert net.graph.to_json() == before
    net.graph.gradients(y, h, 1)  # which does not pass through it


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, i: f(x * 2, x), r"is \(2, 3\), not one number, so it needs a gradient in grad_outputs"),
        (lambda f, x, i: f(x.sum(), i), "'input1' is INT32, but only floating"),
        (lambda f, x, i: f(x > 0, x, 1), "is BOOLEAN, but only floating"),
        (lambda f, x, i: f(x, x, x.T), r"is \(2, 3\), but its gradient .* is \(3, 2\)"),
        (lambda f, x, i: f([x, x], x, 1), "2 output.* but 1 grad_outputs"),
        (lambda f, x, i: f(x, x, np.ones((2, 3))), "tensors and numbers, not ndarray"),
        (lambda f, x, i: f(x.sum(), []), "the list of inputs is empty"),
        (lambda f, x, i: f(x.sum(), "input0"), "expected a Tensor_attributes, not str"),
        (lambda f, x, i: f(x.sum(), Net().random((2,))), "belongs to another graph"),
    ],
)
def test_mistakes(call, message):
    net = Net()
    with pytest.raises(fe.FrontendError, match=message):
        call(net.graph.gradients, net.random((2, 3)), net.integers((2,), dtype=np.int32))


def test_shapes_are_inferred_a_few_times_for_each_node_however_many_inputs_there_are(monkeypatch):
    calls, infer = [], Declaration._operation_of
    monkeypatch.setattr(Declaration, "_operation_of", lambda *arguments: calls.append(1) or infer(*arguments))
    net = Net()
    weights = [net.random((2, 2)) for _ in range(60)]
    net.graph.gradients(reduce(matmul, weights), weights, 1)
    assert len(calls) < 5 * len(net.graph.declaration.nodes)


def test_a_built_graph_takes_no_gradients(cpu_handle):
    net = Net()
    net.run(cpu_handle, y := (x := net.random((2,))).sum())
    with pytest.raises(fe.FrontendError, match="the graph is built"):
        net.graph.gradients(y, x)
