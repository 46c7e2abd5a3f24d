"""The calls that Thunder and FlashInfer make, in their order and with their kinds of arguments."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend.cudnn as cudnn

from .test_cudnn import FLOAT, HALF, A, assert_near, new_graph

INT32, UNIT = cudnn.data_type.INT32, (1, 1, 1, 1)


class Proxy:
    """A tracer's stand-in for a size, which is no int."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def traced(sizes):
    return tuple(map(Proxy, sizes))


def scratch(graph):
    return torch.empty(graph.get_workspace_size(), dtype=torch.uint8)


def thunders_attention(arrays, sizes, dropout_p):
    """Both passes, as graphs with their tensors by name."""

    def start(names):
        graph = cudnn.pygraph(intermediate_data_type=FLOAT, compute_data_type=FLOAT, handle=cudnn.create_handle())
        t = {
            name: graph.tensor(name=name, dim=sizes(x.shape), stride=sizes(x.stride()), data_type=x.dtype)
            for name, x in arrays.items()
            if name in names.split()
        }
        t["scale"] = graph.tensor(dim=UNIT, stride=UNIT, data_type=FLOAT, is_pass_by_value=True)
        for name in ("seed", "offset"):
            t[name] = graph.tensor(dim=UNIT, stride=UNIT, data_type=cudnn.data_type.INT64) if dropout_p else None
        dropout = (dropout_p, t["seed"], t["offset"]) if t["seed"] else None
        return graph, t, dict(q=t["q"], k=t["k"], v=t["v"], bias=t["bias"], attn_scale=t["scale"], dropout=dropout)

    def finish(t, **results):
        for name, result in results.items():
            x = arrays[name]
            t[name] = (
                result.set_output(True).set_data_type(x.dtype).set_dim(sizes(x.shape)).set_stride(sizes(x.stride()))
            )

    forward, t, common = start("q k v bias")
    o, stats = forward.scaled_dot_product_flash_attention(is_inference=False, use_causal_mask=True, **common)
    finish(t, o=o, stats=stats)
    backward, u, common = start("q k v bias o stats")
    u["do"], u["dbias"] = backward.tensor_like(u["o"]), backward.tensor_like(u["bias"])
    dq, dk, dv = backward.scaled_dot_product_flash_attention_backward(
        o=u["o"], dO=u["do"], stats=u["stats"], dBias=u["dbias"], use_causal_mask=True, **common
    )
    finish(u, dq=dq, dk=dk, dv=dv)
    return (forward, t), (backward, u)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_thunders_attention(device, dropout_p):
    shapes = {
        "q": (2, 2, 16, 16),
        "k": (2, 2, 16, 16),
        "v": (2, 2, 16, 16),
        "bias": (1, 2, 16, 16),
        "o": (2, 2, 16, 16),
    }
    arrays = {prefix + name: torch.randn(shape).half() / 2 for name, shape in shapes.items() for prefix in ("", "d")}
    arrays["v"] = torch.eye(16).half().expand(2, 2, 16, 16).contiguous()  # so that O shows the weights that were kept
    arrays |= {"stats": torch.empty(2, 2, 16, 1), "scale": torch.full(UNIT, 0.25, device="cpu")}
    # It gives 32-bit arrays for these 64-bit tensors, and so draws on whatever lies behind them.
    arrays |= {name: torch.tensor([7, 1], dtype=torch.int32)[:1] for name in ("seed", "offset")}

    # It builds while it traces, and then finds those graphs by the keys of the ones that it declares for real arrays.
    cache = {graph.key(): (graph, t) for graph, t in thunders_attention(arrays, traced, dropout_p)}
    for graph, _ in cache.values():
        graph.build(A)
    for declared, _ in thunders_attention(arrays, tuple, dropout_p):
        graph, t = cache[declared.key()]
        graph.execute({own: arrays[name] for name, own in t.items()}, scratch(graph), handle=cudnn.create_handle())

    q, k, v, bias = leaves = [arrays[name].double().requires_grad_() for name in ("q", "k", "v", "bias")]
    weights = (q @ k.mT / 4 + bias).masked_fill(torch.ones(16, 16).triu(1) > 0, -math.inf).softmax(3)
    is_kept = arrays["o"] != 0
    assert abs(is_kept.sum() / (weights > 0).sum() - (1 - dropout_p)) < 0.1
    o = (weights * is_kept / (1 - dropout_p)) @ v
    expected = [o, *torch.autograd.grad(o, leaves, arrays["do"].double())]
    for name, wanted in zip(["o", "dq", "dk", "dv", "dbias"], expected, strict=True):
        assert_near(arrays[name], wanted.detach())


def test_thunders_layer_norm(device):
    """It has no handle, its sizes are NumPy's, and its arrays have other ranks than its tensors."""
    x, dy, weight, bias = (torch.randn(shape).half() for shape in [(6, 32), (6, 32), (32,), (32,)])
    rows, width = np.prod(x.shape[:1], dtype=int), np.prod(x.shape[1:])

    def declared(graph, count, dtype=HALF):
        return graph.tensor(dim=(count, width, 1, 1), stride=(width, 1, 1, 1), data_type=dtype)

    graph = cudnn.pygraph(intermediate_data_type=FLOAT, compute_data_type=FLOAT)
    X, Weight, Bias = declared(graph, rows), declared(graph, 1), declared(graph, 1)
    Epsilon = graph.tensor(dim=UNIT, stride=UNIT, data_type=FLOAT, is_pass_by_value=True)
    phase = cudnn.norm_forward_phase.TRAINING
    Y, Mean, Inverse = graph.layernorm(norm_forward_phase=phase, input=X, scale=Weight, bias=Bias, epsilon=Epsilon)
    Y.set_output(True).set_data_type(HALF).set_stride((width, 1, 1, 1))
    Mean.set_output(True).set_data_type(torch.float32), Inverse.set_output(True).set_data_type(torch.float32)
    graph.build(A)
    y, mean, inverse = torch.empty_like(x), torch.empty(6, 1, 1, 1), torch.empty(6, 1, 1, 1)
    inputs = {X: x, Weight: weight, Bias: bias, Epsilon: torch.full(UNIT, 1e-5, device="cpu")}
    graph.execute(inputs | {Y: y, Mean: mean, Inverse: inverse}, scratch(graph))

    graph = cudnn.pygraph(intermediate_data_type=FLOAT, compute_data_type=FLOAT)
    inputs = {declared(graph, count): array for count, array in [(rows, dy), (rows, x), (1, weight)]}
    inputs |= {graph.tensor_like(array): array for array in (mean, inverse)}
    gradients = [torch.empty_like(array) for array in (x, weight, bias)]
    outputs = [each.set_output(True).set_data_type(HALF) for each in graph.layernorm_backward(*inputs)]
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.execute(inputs | dict(zip(outputs, gradients, strict=True)), scratch(graph))

    wanted, backward = torch.func.vjp(
        lambda x, *rest: F.layer_norm(x, [32], *rest), x.double(), weight.double(), bias.double()
    )
    for actual, expected in zip([y, *gradients], [wanted, *backward(dy.double())], strict=True):
        assert_near(actual, expected)


def attention_of(q, k, v, window=None, sinks=None):
    """One sequence, as (tokens, heads, head size), whose last query sees the last key. Also gives the log-sum-exp."""
    q, k, v = (x.double().transpose(0, 1).repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (q, k, v))
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    scores = (q @ k.mT / 4).masked_fill((ahead > 0) | (ahead <= -(window or k.shape[1])), -math.inf)
    total = scores.logsumexp(2, True)
    total = total if sinks is None else total.logaddexp(sinks.double().view(-1, 1, 1))
    return ((scores - total).exp() @ v).transpose(0, 1), total[..., 0].T


def starts_of(lengths):
    """As a slice of a larger array, so at an address that is no multiple of 16."""
    return torch.tensor([-1, 0, *itertools.accumulate(lengths)], dtype=torch.int32)[1:]


def paged_cache(lengths):
    """K and V as views of one array, a table of pages of 8, and each sequence's keys and values."""
    cache = torch.randn(3 * len(lengths), 2, 8, 2, 16).half()
    table = torch.randperm(len(cache), dtype=torch.int32).view(-1, 3)
    sequences = [cache[pages].transpose(0, 1).flatten(1, 2)[:, :n] for pages, n in zip(table, lengths, strict=True)]
    return *cache.permute(1, 0, 3, 2, 4), table, sequences


def paging(graph, table):
    names = "paged_attention_k_table", "paged_attention_v_table"
    tables = {name: graph.tensor_like(table[:, None, :, None]).set_uid(uid) for uid, name in enumerate(names, 201)}
    return tables | {"paged_attention_max_seq_len_kv": 24, "use_padding_mask": True, "attn_scale": 0.25}


@pytest.mark.parametrize("in_base_2", [False, True])
def test_flashinfers_decode(device, in_base_2):
    lengths, handle = [20, 5, 24], cudnn.create_handle()
    k, v, table, sequences = paged_cache(lengths)
    q, sinks = torch.randn(3, 2, 4, 16).half(), torch.randn(1, 4, 1, 1)
    counts = [torch.tensor(each, dtype=torch.int32).view(3, 1, 1, 1) for each in ([2] * 3, lengths)]

    @cudnn.graph_cache(key_fn=lambda: ())
    @cudnn.jit(heur_modes=A)
    def decoding():
        with cudnn.graph(handle, is_cuda_graph_replay_expected=True) as (graph, _):
            arrays = [q.transpose(1, 2), k, v, sinks, *counts]
            Q, K, V, Sinks, *Counts = [graph.tensor_like(x).set_uid(uid) for uid, x in enumerate(arrays, 1)]
            settings = dict(seq_len_q=Counts[0], seq_len_kv=Counts[1], sink_token=Sinks, **paging(graph, table))
            settings |= dict(use_causal_mask_bottom_right=True, diagonal_band_left_bound=10, stats_use_log2=in_base_2)
            o, stats = graph.sdpa(name="sdpa", q=Q, k=K, v=V, generate_stats=True, **settings)
            o.set_uid(1000).set_output(True).set_dim([3, 4, 2, 16]).set_stride([128, 16, 64, 1]).set_data_type(HALF)
            stats.set_uid(1001).set_output(True).set_data_type(FLOAT).set_dim([3, 4, 2, 1]).set_stride([8, 1, 4, 1])
        if in_base_2:
            graph.validate(), graph.build_operation_graph(), graph.create_execution_plans(A)
            assert graph.backend_plan_entries()
            graph.check_support(), graph.build_plans()
        return graph, [Q, K, V, Sinks, *Counts, o, stats]

    (graph, uids), out, lse = decoding(), torch.empty_like(q), torch.empty(3, 2, 4)
    buffers = [q, k, v, sinks, *counts, out, lse, table, table]
    graph.execute(buffers, workspace=scratch(graph), handle=handle, tensor_uids=(*uids, 201, 202))
    for n, (keys, values) in enumerate(sequences):
        o, total = attention_of(q[n], keys, values, 10, sinks)
        assert_near(out[n], o)
        assert_near(lse[n], total / math.log(2) if in_base_2 else total)


def packed_layout(batch, rows, heads, width):
    return [batch, heads, rows, width], [rows * heads * width, width, heads * width, 1]


def ragged(graph, tensor, uid, batch, rows, heads, width):
    """The offsets count tokens, and have the tensor's uid plus 50."""
    dims, strides = packed_layout(batch, rows, heads, width)
    offsets = graph.tensor(dim=(batch + 1, 1, 1, 1), stride=UNIT, data_type=INT32).set_uid(uid + 50)
    tensor = tensor.set_output(True).set_dim(dims).set_stride(strides) if tensor else graph.tensor(dims, strides)
    return tensor.set_uid(uid).set_ragged_offset(offsets).set_ragged_offset_multiplier(heads * width)


def test_flashinfers_paged_prefill_mixes_both_forms_of_lengths(device):
    lengths, starts = [20, 5, 24], starts_of([7, 5, 1])
    (k, v, table, sequences), q = paged_cache(lengths), torch.randn(13, 4, 16).half()
    counts, graph = torch.tensor(lengths, dtype=torch.int32).view(3, 1, 1, 1), new_graph()
    K, V, Starts, Counts = feeds = {graph.tensor_like(x): x for x in (k, v, starts, counts)}
    settings = dict(cu_seq_len_q=Starts, seq_len_kv=Counts, use_causal_mask_bottom_right=True, **paging(graph, table))
    settings |= dict(implementation=cudnn.attention_implementation.UNIFIED, max_total_seq_len_q=13)
    o, _ = graph.sdpa(q=ragged(graph, None, 1, 3, 7, 4, 16), k=K, v=V, generate_stats=False, **settings)
    ragged(graph, o, 2, 3, 7, 4, 16)
    graph.deselect_engines(["sdpa_fwd_prefill_sm120"]).deselect_workspace_greater_than(2**20).build(A)
    pack = {1: q, 2: (out := torch.empty_like(q)), 51: starts, 52: starts, 201: table, 202: table}
    graph.execute(feeds | pack, workspace=scratch(graph))
    expected = [attention_of(part, *sequence)[0] for part, sequence in zip(q.split([7, 5, 1]), sequences, strict=True)]
    assert_near(out, torch.cat(expected))


WIDTHS = {1: (32, 128), 2: (8, 128), 3: (8, 128), 4: (32, 128), 5: (32, 1)}  # of Q, K, V, O and the statistics


def ragged_prefill(**settings):
    """It is declared for 4,096 sequences of 65,536 tokens, which would take 2 TiB, and runs only with overrides."""
    graph = new_graph(is_override_shape_enabled=True, **settings)
    Q, K, V = (ragged(graph, None, uid, 4096, 65536, *WIDTHS[uid]) for uid in (1, 2, 3))
    starts = [graph.tensor(dim=(4097, 1, 1, 1), stride=UNIT, data_type=INT32, uid=uid) for uid in (100, 101)]
    lengths = dict(cu_seq_len_q=starts[0], cu_seq_len_kv=starts[1], use_padding_mask=True)
    o, stats = graph.sdpa(Q, K, V, attn_scale=0.25, generate_stats=True, use_causal_mask_bottom_right=True, **lengths)
    ragged(graph, o, 4, 4096, 65536, *WIDTHS[4]), ragged(graph, stats, 5, 4096, 65536, *WIDTHS[5])
    return graph


def prefill_overrides(batch, queries, keys):
    layouts = {uid: packed_layout(batch, keys if uid in (2, 3) else queries, *WIDTHS[uid]) for uid in WIDTHS}
    layouts |= dict.fromkeys([51, 52, 53, 54, 55, 100, 101], ([batch + 1, 1, 1, 1], UNIT))
    shapes, strides = zip(*layouts.values(), strict=True)
    return dict(override_uids=list(layouts), override_shapes=shapes, override_strides=strides)


def test_flashinfers_ragged_prefill_serves_every_batch_from_one_graph(device):
    graph = ragged_prefill()
    graph.build(A)
    for queries, keys in [([3, 9], [10, 9]), ([6, 2, 4], [6, 30, 5]), ([5], [11])]:
        q, k, v = (torch.randn(sum(n), *WIDTHS[uid]).half() / 2 for uid, n in enumerate([queries, keys, keys], 1))
        out, lse, q_starts, k_starts = torch.empty_like(q), torch.empty(len(q), 32), *map(starts_of, (queries, keys))
        pack = dict(enumerate([q, k, v, out, lse], 1)) | dict.fromkeys([51, 54, 55, 100], q_starts)
        overrides = prefill_overrides(len(queries), max(queries), max(keys))
        graph.execute(pack | dict.fromkeys([52, 53, 101], k_starts), torch.empty(2**20, dtype=torch.uint8), **overrides)
        expected = zip(*map(attention_of, q.split(queries), k.split(keys), v.split(keys)), strict=True)
        for actual, wanted in zip([out, lse], expected, strict=True):
            assert_near(actual, torch.cat(wanted))


def test_flashinfers_ragged_prefill_fits_its_workspace_on_a_gpu():
    """It would declare a graph for each shape if this one's workspace exceeded its own."""
    card = cudnn.create_device_properties('{"architecture": 90, "sms": 132, "shared_bytes": 232448}')
    graph = ragged_prefill(device_property=card)
    graph.create_execution_plans(A)
    assert graph.get_workspace_size_plan_at_index(0) < 2**20


def test_flashinfers_gemm_tactics_and_overrides(device):
    def product(tactic=None):
        graph = new_graph(handle=handle, is_override_shape_enabled=True)
        a, b = graph.tensor([1, 512, 64], [512 * 64, 64, 1]), graph.tensor([1, 64, 32], [64 * 32, 1, 64])
        graph.matmul(name="matmul", A=a, B=b).set_name("c").set_output(True).set_uid(0)
        a.set_uid(2), b.set_uid(1)
        graph.validate(), graph.build_operation_graph()
        if tactic:
            graph.create_execution_plan(tactic[0], {cudnn.knob_type(kind): value for kind, value in tactic[1]})
        else:
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_engines(["eng0"])
        graph.check_support(), graph.build_plans()
        return graph

    handle, a, b = cudnn.create_handle(), torch.randn(1, 7, 64).half(), torch.randn(1, 32, 64).half().mT
    listing = product()
    for index in sorted({0, listing.get_execution_plan_count() - 1}):
        engine, knobs = listing.get_engine_and_knobs_at_index(index)
        graph, c = (
            product((int(engine), [(int(kind), value) for kind, value in knobs.items()])),
            torch.empty(1, 7, 32).half(),
        )
        assert graph.get_plan_name_at_index(0) == listing.get_plan_name_at_index(index)
        overrides = [2, 1, 0], [list(x.shape) for x in (a, b, c)], [list(x.stride()) for x in (a, b, c)]
        size = graph.get_workspace_size_plan_at_index(0, handle, *overrides)
        assert size == graph.get_workspace_size(handle, *overrides)
        graph.execute_plan_at_index({2: a, 1: b, 0: c}, torch.empty(size, dtype=torch.uint8), 0, handle, *overrides)
        assert_near(c, a.double() @ b.double())
