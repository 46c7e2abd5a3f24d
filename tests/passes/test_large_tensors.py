"""What keeps the logits of a language model, and their gradient, from filling the memory."""

import numpy as np

import frontend as fe
from frontend.backends.gpu import overwriting
from frontend.passes import chunk_operands
from tests.helpers import Net, assert_equal, bfloat16

ROWS, WIDTH, CLASSES = 8192, 2048, 128256
LOGITS_BYTES = 2 * ROWS * CLASSES


def declared(*shapes):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.BFLOAT16)
    return graph, [graph.tensor(fe.Tensor_attributes(dim=shape)) for shape in shapes]


def planned(graph, outputs):
    for output in outputs:
        output.set_output(True)
    return graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


def test_a_linear_layer_with_cross_entropy_takes_three_matmuls_and_one_chunk():
    graph, (x, weight, labels) = declared((ROWS, WIDTH), (CLASSES, WIDTH), (ROWS,))
    labels.set_data_type(fe.DataType_t.INT64)
    plan = planned(
        graph, graph.linear_cross_entropy(x, weight, None, labels, fe.Linear_cross_entropy_attributes(), 1)[:3]
    )
    products = [pick.group.anchor.op for pick in plan.picks if pick.group.anchor]
    assert sum(op.dims[0] * op.dims[1] * op.a[1] for op in products) == 3 * ROWS * WIDTH * CLASSES
    assert plan.workspace_size < 0.4 * LOGITS_BYTES


def gradients(graph, logits, scale, x, weight):
    dlogits = graph.reshape(logits * scale + 1, fe.Reshape_attributes().set_dim([-1, weight.get_dim()[0]]))
    transposed = graph.transpose(dlogits, fe.Transpose_attributes().set_permutation([1, 0]))
    total = fe.Reduction_attributes().set_mode(fe.ReductionMode_t.ADD).set_axes([0])
    return graph.relu(transposed @ x), dlogits @ weight, graph.reduction(dlogits, total)


def test_a_huge_operand_is_never_stored_whole():
    graph, inputs = declared((2, ROWS // 2, CLASSES), (CLASSES,), (ROWS, WIDTH), (CLASSES, WIDTH))
    assert planned(graph, gradients(graph, *inputs)).workspace_size < 0.35 * LOGITS_BYTES


def test_an_operand_stays_whole_if_the_partial_sums_would_be_large():
    graph, (x, weight) = declared((ROWS, 4096), (CLASSES, 4096))
    transposed = graph.transpose(weight * 2, fe.Transpose_attributes().set_permutation([1, 0]))
    assert sum(bool(pick.group.anchor) for pick in planned(graph, [x @ transposed]).picks) == 1


def test_chunks_of_an_operand_give_the_same_products(device_handle, monkeypatch):
    monkeypatch.setattr(chunk_operands, "MIN_BYTES", 0)
    monkeypatch.setattr(chunk_operands, "TILE_COLUMNS", 16)
    monkeypatch.setattr(chunk_operands, "CHUNKS", 2)
    monkeypatch.setattr(chunk_operands, "MAX_SUMS", 1)
    net = Net(np.float16)
    inputs = [net.integers(shape) for shape in [(2, 12, 56), (56,), (24, 8), (56, 8)]]
    logits, scale, x, weight = net.exact(*inputs)
    dlogits, results = (logits * scale + 1).flatten(0, 1), net.run(device_handle, *gradients(net.graph, *inputs))
    for actual, expected in zip(results, [(dlogits.T @ x).relu(), dlogits @ weight, dlogits.sum(0, True)], strict=True):
        assert_equal(actual, expected.numpy().astype(np.float16))
    assert net.graph.explain().count(". matmul") == 4


def test_results_overwrite_the_temporaries_that_they_replace(device_handle, monkeypatch):
    """The logits become their gradient, and the first chunk's term of the weight's gradient lies in that output."""
    outcomes = []
    for least in (overwriting.MIN_BYTES, 0):
        monkeypatch.setattr(overwriting, "MIN_BYTES", least)
        net, attributes = Net(bfloat16), fe.Linear_cross_entropy_attributes().set_stored_bytes(2 * 8 * 128)
        x, weight, labels = net.integers((16, 8)), net.integers((128, 8)), net.input(np.arange(16), dtype=np.int32)
        results = net.run(device_handle, *net.graph.linear_cross_entropy(x, weight, None, labels, attributes, 1)[:3])
        outcomes.append((net.graph.get_workspace_size(), results))
    (apart, expected), (overwritten, actual) = outcomes
    assert overwritten <= apart - 2 * 8 * 128
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


def test_an_output_that_may_be_bound_to_an_input_holds_no_temporary():
    graph, (x, weight) = declared((2**16, 2048), (2048, 2048))
    y = graph.softmax(x @ weight, fe.Softmax_attributes())
    assert planned(graph, [y]).workspace_size >= 2**28


def test_a_constant_that_counts_is_not_loaded(device_handle):
    """The two groups are equal but for their constants, of which the second does not count."""
    net, counting = Net(np.int32), np.arange(5, 25, dtype=np.int32)
    inputs, tables = [net.integers((3, 20)) for _ in range(2)], [counting, counting[::-1].copy()]
    outputs = [
        net.graph.cumsum(x, fe.Cumsum_attributes()) + net.graph.constant(table)
        for x, table in zip(inputs, tables, strict=True)
    ]
    for actual, x, table in zip(net.run(device_handle, *outputs), inputs, tables, strict=True):
        assert_equal(actual, (net.feeds[x].cumsum(-1) + table).astype(np.int32))
    assert net.graph.get_cuda_source().count("Type counted") == 1
