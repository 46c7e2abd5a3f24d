"""Attention that is written out runs as one node, where that keeps its meaning."""

import io
import math
import warnings

import numpy as np
import pytest
import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.backends.cpu.backend import CpuBackend
from frontend.ir.sizes import is_fixed
from frontend.ops.attention.primitive import Attention
from frontend.passes.find_attention import find_attention
from tests.helpers import Net, assert_close, bfloat16

B, H, M, N, D = 2, 4, 24, 40, 16
HOPPER, LOWEST = fe.create_handle("sm_90"), float(np.finfo(np.float32).min)


class Model(Net):
    def __init__(self, dtype=np.float16):
        super().__init__(dtype)
        self.q, self.k, self.v = (self.random((B, H, length, D)) for length in (M, N, N))

    def swapped(self, x):
        return self.transpose(x, [*range(len(x.get_dim()) - 2), -1, -2])

    def scores(self):
        return self.q @ self.swapped(self.k) * 0.25

    def softmax(self, x, axis=-1):
        return self.graph.softmax(x, fe.Softmax_attributes().set_axis(axis))

    def flags(self, shape):
        return self.input(self.rng.random(shape) < 0.7, dtype=bool)

    def masked(self, hidden):
        """The first query sees no key."""
        seen = np.tril(np.ones((M, N), bool), -1)
        return self.graph.binary_select(self.scores(), hidden, self.input(seen, dtype=bool))


def plain(net):
    return net.softmax(net.scores()) @ net.v


def scaled_operands(net):
    return net.softmax((net.q * 0.3) @ (net.swapped(net.k) / 1.7)) @ net.v


def rounded_scores(net):
    """Near 2,000, HALF holds only whole numbers, so the roundings decide the result."""
    return net.softmax(((net.q @ net.swapped(net.k)).set_data_type(Type.HALF) + 2000).set_data_type(Type.HALF)) @ net.v


def bias_from_a_matmul(net):
    return net.softmax(net.random((B, H, M, 8)) @ net.random((8, N), scale=0.3) + net.scores()) @ net.v


def capped(net):
    return net.softmax(net.graph.tanh(net.scores() / 2) * 2 + net.random((H, 1, N))) @ net.v


def hidden_row(net):
    return net.softmax(net.masked(-math.inf)) @ net.v


def row_of_the_lowest_float(net):
    return net.softmax(net.masked(LOWEST)) @ net.v


def added_lowest_float(net):
    seen = net.input(np.tril(np.ones((M, N), bool), -1), dtype=bool)
    return net.softmax(net.scores() + net.graph.binary_select(0.0, LOWEST, seen).set_data_type(Type.FLOAT)) @ net.v


def two_lowest_floats(net):
    """The first query attends to the keys that only one of the masks lowers."""
    hiding = (np.triu(np.ones((M, N), bool)), np.arange(N) % 2 == 0)
    a, b = (net.graph.binary_select(LOWEST / 2, 0.0, net.input(each, dtype=bool)) for each in hiding)
    return net.softmax(net.scores() + a.set_data_type(Type.FLOAT) + b.set_data_type(Type.FLOAT)) @ net.v


def padding_of_two_numbers(net):
    """HALF rounds 2,049 to 2,048, and -1e9 to -inf."""
    padding = net.graph.binary_select(2049.0, -1e9, net.flags((B, 1, 1, N))).set_data_type(Type.FLOAT)
    others = net.graph.binary_select(-2047.0, -2049.0, net.flags((N,))).set_data_type(Type.HALF)
    return net.softmax(net.scores() + net.graph.identity(padding).set_data_type(Type.HALF) + others) @ net.v


def hidden_row_made_zero(net):
    weights = net.softmax(net.masked(-math.inf))
    return net.graph.binary_select(0.0, weights, net.graph.cmp_neq(weights, weights)) @ net.v


def dropout(net):
    weights = net.softmax(net.scores()) * net.flags((B, H, M, N)) / 0.7
    return net.graph.binary_select(weights, 0.0, net.flags((H, 1, 1))) @ net.v


def expanded_softmax(net):
    scores = net.scores()
    odds = net.graph.exp(scores - net.reduce(scores, "MAX", [3]))
    return odds / net.reduce(odds, "ADD", [3]) @ net.v


def rank_3(net):
    q, k, v = (net.reshape(x, (B * H, -1, D)) for x in (net.q, net.k, net.v))
    scores = net.reshape(q @ net.swapped(k), (B, H, M, N)) / 4 + net.random((B, 1, 1, N))
    return net.reshape(net.softmax(net.reshape(scores, (-1, N))), (B * H, M, N)) @ v


def shifted_windows(net):
    """As in Swin, the mask repeats along the batch."""
    q, k, v = (net.random((6, 2, length, D)) for length in (M, N, N))
    scores = net.reshape(q @ net.swapped(k) / 4, (2, 3, 2, M, N)) + net.random((1, 3, 1, M, N))
    return net.softmax(net.reshape(scores, (6, 2, M, N))) @ v


def repeated_heads(net):
    def repeated():
        copies = net.graph.broadcast(net.random((B, 2, 1, N, D)), fe.Broadcast_attributes().set_dim((B, 2, 2, N, D)))
        return net.reshape(copies, (B, H, N, D))

    return net.softmax(net.q @ net.swapped(repeated()) / 4) @ repeated()


def broadcast_heads(net):
    q, k, v = net.reshape(net.q, (B, 2, 2, M, D)), net.random((B, 2, 1, D, N)), net.random((2, N, D))
    return net.softmax(q @ k / 4) @ v


def keys_first(net):
    return net.swapped(net.v) @ net.softmax(net.k @ net.swapped(net.q) / 4 + net.random((N, 1)), axis=-2)


def one_matrix(net):
    return net.softmax(net.random((M, D)) @ net.random((D, N)) / 4) @ net.random((N, 8))


def two_layers(net):
    net.q = plain(net)
    return plain(net)


def weights_as_an_output(net):
    return net.softmax(net.scores()).set_output(True) @ net.v


def scores_read_again(net):
    scores = net.scores()
    return net.softmax(scores) @ net.v + net.reduce(scores, "AVG", [3])


def softmax_over_queries(net):
    return net.softmax(net.scores(), axis=-2) @ net.v


def wider_weights(net):
    return net.softmax(net.scores()).set_data_type(Type.FLOAT) @ net.v


def narrower_weights(net):
    return net.graph.identity(net.softmax(net.scores()).set_data_type(Type.FP8_E4M3)) @ net.v


def squared_weights(net):
    weights = net.softmax(net.scores())
    return weights * weights @ net.v


def shifted_weights(net):
    return (net.softmax(net.scores()) + 1) @ net.v


def scores_as_values(net):
    scores = net.q @ net.swapped(net.q)
    return net.softmax(scores) @ scores


def mixed_rows(net):
    return net.softmax(net.reshape(net.scores(), (B, H, N, M))) @ net.q


def weights_by_column(net):
    return net.swapped(net.softmax(net.scores())) @ net.q


FOUND = [plain, scaled_operands, rounded_scores, bias_from_a_matmul, capped, hidden_row, row_of_the_lowest_float]
FOUND += [hidden_row_made_zero, dropout, expanded_softmax, rank_3, shifted_windows, repeated_heads, broadcast_heads]
FOUND += [added_lowest_float, two_lowest_floats, padding_of_two_numbers, keys_first, one_matrix, two_layers]
LEFT = [weights_as_an_output, scores_read_again, softmax_over_queries, wider_weights, narrower_weights]
LEFT += [squared_weights, shifted_weights, scores_as_values, mixed_rows, weights_by_column]


def declared(write, dtype=np.float16):
    net = Model(dtype)
    return net, write(net).set_output(True)


def attentions(graph):
    picks = graph.compilation.plan().picks
    return [pick.group.anchor for pick in picks if pick.group.is_anchored_by(Attention)]


def as_written(write, dtype=np.float16):
    net, o = declared(write, dtype)
    return net.run(fe.create_handle("cpu"), o)


@pytest.mark.parametrize("write", FOUND)
def test_the_rewrite_keeps_the_meaning(write, cpu_handle, monkeypatch):
    expected, groups = as_written(write), CpuBackend.groups
    monkeypatch.setattr(CpuBackend, "groups", lambda self, nodes: groups(self, find_attention(nodes, lambda _: True)))
    net, o = declared(write)
    assert_close(net.run(cpu_handle, o), expected, through=np.float16)
    assert len(attentions(net.graph)) == 1 + (write is two_layers)


@pytest.mark.parametrize("write", LEFT)
def test_what_is_not_attention_stays(write, cpu_handle):
    nodes = declared(write)[0].graph.build_operation_graph(cpu_handle).compilation.nodes
    assert find_attention(nodes, lambda _: True) == nodes


@pytest.mark.parametrize("write", [hidden_row, row_of_the_lowest_float])
def test_kernels_give_a_masked_row_what_a_softmax_does(write, device_handle):
    expected, (net, o) = as_written(write, bfloat16), declared(write, bfloat16)
    assert np.isnan(expected[:, :, 0].astype(float)).all() == (write is hidden_row)
    assert_close(net.run(device_handle, o), expected, through=bfloat16)
    assert attentions(net.graph)


def test_a_mask_of_the_lowest_float_skips_tiles_but_not_a_query_that_has_no_other_keys(device_handle):
    net, lengths = Model(), np.array([0, 70])
    q, k, v = (net.random((2, 2, length, D)) for length in (M, 300, 300))
    seen = net.input(np.arange(300) < lengths.reshape(2, 1, 1, 1), dtype=bool)
    mask = net.graph.binary_select(0.0, LOWEST, seen).set_data_type(Type.FLOAT)
    net.feeds[v][1, :, 256:] = math.nan
    o = net.run(device_handle, net.softmax(q @ net.swapped(k) / 4 + mask) @ v)
    q, k, v = net.exact(q, k, v)
    assert_close(o[0], v[0].mean(1, keepdim=True).expand(2, M, D), through=np.float16)
    assert_close(o[1], (q[1] @ k[1, :, :70].mT / 4).softmax(2) @ v[1, :, :70], through=np.float16)


@pytest.mark.parametrize("keys", [N, 600])
def test_kernels_zero_the_rows_whose_weights_are_nan(keys, device_handle):
    """With many keys and few queries, a kernel splits the keys."""
    net, bias = Model(), np.zeros((4, keys), np.float32)
    bias[0], bias[1, -1], bias[2, 3] = -math.inf, math.nan, math.inf
    q, k, v = (net.random((1, 1, length, D)) for length in (4, keys, keys))
    weights = net.softmax(q @ net.swapped(k) + net.input(bias, dtype=np.float32))
    o = net.run(device_handle, net.graph.binary_select(0.0, weights, net.graph.cmp_neq(weights, weights)) @ v)
    q, k, v = net.exact(q, k, v)
    assert not o[0, 0, :3].any()
    assert_close(o[:, :, 3:], (q @ k.mT).softmax(3)[:, :, 3:] @ v, through=np.float16)
    assert net.graph.compilation.plan().picks[-1].group.is_anchored_by(Attention)


@pytest.mark.parametrize("allows_tf32", [False, True])
def test_float_matmuls_stay_unless_tf32_is_allowed(allows_tf32, cpu_handle):
    graph = declared(plain, np.float32)[0].graph.set_allow_tf32(allows_tf32)
    nodes = find_attention(graph.build_operation_graph(cpu_handle).compilation.nodes, lambda _: True)
    assert [node.allows_tf32 for node in nodes if isinstance(node.op, Attention)] == [True] * allows_tf32


def test_repeated_heads_are_not_copied():
    graph = declared(repeated_heads)[0].graph.build_operation_graph(HOPPER)
    (node,) = attentions(graph)
    assert all(node.op.named(node.inputs)[name].storage.dims == (B, 2, 1, N, D) for name in "kv")
    assert graph.to_dot().count("GPU step") == len(graph.compilation.plan().picks)


@pytest.mark.parametrize(
    "restrict",
    [
        lambda graph: graph.deselect_engines(["attention"]),
        lambda graph: graph.select_engines(["implicit_gemm"]),
        lambda graph: graph.deselect_numeric_notes([fe.NumericalNote_t.TENSOR_CORE]),
    ],
)
def test_a_selection_can_keep_the_matmuls(restrict):
    assert not attentions(restrict(declared(plain)[0].graph).build_operation_graph(HOPPER))


def test_named_sizes_stay_named():
    graph, batch, length = fe.Graph().set_io_data_type(Type.HALF), fe.Dim("batch"), fe.Dim("length")
    q, k, v = (graph.tensor(fe.Tensor_attributes(dim=(batch * H, length, 64))) for _ in range(3))
    scores = q @ graph.transpose(k, fe.Transpose_attributes().set_permutation([0, 2, 1]))
    scores = graph.reshape(scores, fe.Reshape_attributes().set_dim((batch, H, length, length)))
    weights = graph.softmax(
        scores + graph.tensor(fe.Tensor_attributes(dim=(batch, 1, 1, length))), fe.Softmax_attributes()
    )
    (graph.reshape(weights, fe.Reshape_attributes().set_dim((batch * H, length, length))) @ v).set_output(True)
    (node,) = attentions(graph.build_operation_graph(HOPPER))
    assert list(map(is_fixed, node.op.scores)) == [False, True, False, False]


class Layer(torch.nn.Module):
    def __init__(self, is_written_out):
        super().__init__()
        self.qkv, self.is_written_out = torch.nn.Linear(64, 192), is_written_out

    def forward(self, x, seen):
        q, k, v = self.qkv(x).reshape(x.shape[0], -1, 3, 2, 32).permute(2, 0, 3, 1, 4).unbind()
        if not self.is_written_out:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
        scores = (q @ k.transpose(-2, -1) * 32**-0.5).masked_fill(~seen, -math.inf)
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def test_through_the_torch_back_end():
    import frontend.torch

    x, seen = torch.empty(4, 100, 64, dtype=torch.half), torch.ones(4, 1, 1, 100, dtype=torch.bool)
    with torch.no_grad():
        text = str(frontend.torch.explain(Layer(True).half(), x, seen, device="sm_90"))
    assert "sdpa" in text and "softmax" not in text


@pytest.mark.parametrize("is_written_out, opset", [(True, 11), (False, 17)])
def test_in_an_onnx_export(is_written_out, opset, monkeypatch):
    import onnx

    import frontend.onnx

    monkeypatch.setattr("frontend.backends.gpu.backend.binaries", lambda kernels, target: None)  # planning is enough
    arguments, file = (torch.zeros(4, 100, 64), torch.ones(4, 1, 1, 100, dtype=torch.bool)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Layer(is_written_out), arguments, file, opset_version=opset, dynamo=False)
    assert "kernel sdpa" in frontend.onnx.load(onnx.load_from_string(file.getvalue()), Type.HALF, HOPPER).explain()
