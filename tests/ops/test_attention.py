"""Attention against PyTorch, on every engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ml_dtypes import float8_e4m3fn

import frontend as fe
from conftest import create_handle
from frontend.backends.gpu.attention import mma, wgmma
from frontend.backends.gpu.attention.fused import FusedTile
from frontend.ops.attention.dropout import DropoutMask
from tests.helpers import Net, assert_close, assert_equal, bfloat16, configure, row_major
from tests.ops.attention_cases import TORCH_TYPES, Case, Problem

WGMMA, MMA, DIRECT = ENGINES = ["attention_wgmma", "attention_mma", "direct"]


def random_case(engine, seed, longest, largest):
    return Case.random(100 * ENGINES.index(engine) + seed, longest, largest)


@pytest.mark.parametrize("seed", range(60))
def test_random_cases_on_numpy(seed):
    Problem(Case.random(seed, longest=200, largest=256)).check(create_handle("cpu"))


@pytest.mark.parametrize(("engine", "seed"), [(e, n) for e in ENGINES for n in range(2 if e == DIRECT else 7)])
def test_random_cases_in_the_emulator(engine, seed):
    Problem(random_case(engine, seed, longest=200, largest=80)).check(create_handle("emulator"), engine)


@pytest.mark.parametrize(("engine", "seed"), [(e, n) for e in ENGINES for n in range(6 if e == DIRECT else 32)])
def test_random_cases_on_a_gpu(gpu_handle, engine, seed):
    Problem(random_case(engine, seed, longest=700, largest=256)).check(gpu_handle, engine)


@pytest.fixture(params=[WGMMA, MMA])
def engine(request):
    return request.param


def on(net, handle, engine):
    net.graph.select_engines([engine, *([DIRECT] if handle.device == "cpu" else [])])
    return net


def both_passes(net, q, k, v, do, **settings):
    o, stats = net.graph.sdpa(q, k, v, configure(fe.SDPA_attributes(), generate_stats=True, **settings))
    return o, *net.graph.sdpa_backward(q, k, v, o, do, stats, configure(fe.SDPA_backward_attributes(), **settings))


def pytorch(q, k, v, do, **settings):
    inputs = [x.requires_grad_() for x in (q, k, v)]
    o = F.scaled_dot_product_attention(*inputs, **settings)
    return [x.detach() for x in (o, *torch.autograd.grad(o, inputs, do))]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("length", "size", "is_causal"), [(2500, 128, True), (1000, 64, False), (777, 256, True)])
def test_error_is_at_most_twice_that_of_pytorchs_fused_kernel(gpu_handle, engine, dtype, length, size, is_causal):
    net = on(Net(dtype), gpu_handle, engine)
    inputs = [net.random((3, 8, length, size)) for _ in range(4)]  # more jobs than SMs
    outputs = both_passes(net, *inputs, attn_scale=size**-0.5, causal_mask=is_causal)
    results = net.run(gpu_handle, *outputs)
    exact, theirs = (
        pytorch(*(x.to("cuda", to) for x in net.exact(*inputs)), is_causal=is_causal)
        for to in (torch.float64, TORCH_TYPES[dtype])
    )
    for ours, other, expected in zip(results, theirs, exact, strict=True):
        assert (
            np.abs(ours.astype(np.float64) - expected.cpu().numpy()).max() <= 2 * (other - expected).abs().max().item()
        )
    again = net.graph.run(net.feeds)
    for tensor, first in zip(outputs, results, strict=True):
        assert_equal(again[tensor], first)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_types_and_odd_head_sizes(real_handle, dtype):
    net = Net(dtype)
    inputs = [net.random((2, 3, 21, 5)) for _ in range(4)]
    results = net.run(real_handle, *both_passes(net, *inputs, attn_scale=0.3, causal_mask=True))
    for actual, expected in zip(results, pytorch(*net.exact(*inputs), scale=0.3, is_causal=True), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        (WGMMA, {"sizes": (26, 67), "layout": "bshd", "padded": True, "ragged": True}),
        (MMA, {"sizes": (100, 3), "padded": True, "page": 16, "backward": False, "fp8": float8_e4m3fn}),
    ],
)
def test_any_head_size_is_fused(device_handle, engine, options):
    Problem(Case(**options)).check(device_handle, engine)


@pytest.mark.parametrize("seed", range(3))
def test_decoding_splits_the_keys(device_handle, seed):
    case = Case(batch=1, heads=(4, 1, 1), queries=1 + seed, keys=3000, backward=False, seed=seed)
    options = [{"sink": True}, {"padded": True, "page": 16}, {"padded": True, "ragged": True, "layout": "bshd"}]
    problem = Problem(replace(case, bottom_right=True, right=0, **options[seed]))
    problem.check(device_handle)
    assert "keys split" in problem.graph.explain()


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": (72, 24), "layout": "gapped", "mask": (1, 0, 0, 1)},
        {"padded": True, "page": 8},
        {"padded": True, "ragged": True, "layout": "bshd", "dtype": bfloat16},
    ],
)
def test_long_decoding_streams_by_tma(device_handle, monkeypatch, options):
    """Steps that a length cuts fall to cp.async, between the others."""
    for name, only in dict(ROWS=32, COLUMNS=32, STAGES=3, FEWEST_STEPS=mma.MIN_TMA_STEPS).items():
        monkeypatch.setattr(mma, name, [only])
    problem = Problem(Case(batch=3, heads=(4, 2, 2), queries=2, keys=555, backward=False, **options))
    problem.check(device_handle, MMA)
    assert any("STREAMS_BY_TMA" in source for _, source in problem.graph.compilation.plan().sources)


def test_views_of_a_packed_qkv_are_read_where_they_lie(handle, engine):
    net = on(Net(np.float16), handle, engine)
    qkv = net.random((2, 50, 6, 16))
    heads = net.transpose(qkv, [0, 2, 1, 3])
    o, stats = net.graph.sdpa(heads[:, :2], heads[:, 2:4], heads[:, 4:], fe.SDPA_attributes().set_attn_scale(0.25))
    result = net.run(handle, o)
    assert_close(result, F.scaled_dot_product_attention(*net.exact(qkv)[0].transpose(1, 2).chunk(3, 1)), np.float16)
    assert stats is None and net.graph.get_workspace_size() == 0


def test_declared_strides_of_statistics_and_shared_heads(handle, engine):
    def gradients(stats_strides, kv_strides):
        net = on(Net(np.float16), handle, engine)
        q, o, do = (net.random((2, 3, 4, 16)) for _ in range(3))
        k, v = (net.input(net.rng.standard_normal((2, 1, 33, 16)).repeat(3, 1), kv_strides) for _ in range(2))
        stats = net.input(5 + net.rng.random((2, 3, 4, 1)), stats_strides, np.float32)
        attributes = fe.SDPA_backward_attributes().set_attn_scale(0.25)
        return net.run(handle, *net.graph.sdpa_backward(q, k, v, o, do, stats, attributes))

    for strided, packed in zip(gradients([12, 1, 3, 1], [528, 0, 16, 1]), gradients(row_major, row_major), strict=True):
        assert np.abs(packed).max() > 0
        assert_equal(strided, packed)


def test_fully_masked_rows_give_zeros_and_finite_gradients(handle, engine):
    net = on(Net(np.float16), handle, engine)
    inputs = [net.random((1, 1, 8, 8)) for _ in range(4)]
    bias = net.input(np.where(np.arange(8)[:, None] < 4, np.zeros(8), -np.inf))
    o, dq, dk, dv = net.run(handle, *both_passes(net, *inputs, bias=bias))
    q, k, v, do = net.exact(*inputs)
    assert not o[:, :, 4:].any() and not dq[:, :, 4:].any()
    unmasked = pytorch(q[:, :, :4], k, v, do[:, :, :4], scale=1)
    for actual, expected in zip([o[:, :, :4], dq[:, :, :4], dk, dv], unmasked, strict=True):
        assert_close(actual, expected, np.float16)


def test_nan_queries_give_nan(handle, engine):
    net = on(Net(np.float16), handle, engine)
    q, kv = net.input(np.full((1, 1, 8, 8), np.nan)), net.random((1, 1, 8, 8))
    assert np.isnan(net.run(handle, net.graph.sdpa(q, kv, kv, fe.SDPA_attributes())[0])).all()


def test_the_lowest_float_masks_and_a_negative_scale_works(handle, engine):
    net = on(Net(np.float16), handle, engine)
    q, k, v = (net.random((1, 2, 9, 16)) for _ in range(3))
    bias = net.input(np.triu(np.full((9, 9), np.finfo(np.float32).min), 1), dtype=np.float32)
    masked, _ = net.graph.sdpa(q, k, v, fe.SDPA_attributes().set_attn_scale(-0.25).set_bias(bias))
    causal, _ = net.graph.sdpa(q, k, v, fe.SDPA_attributes().set_attn_scale(-0.25).set_causal_mask(True))
    q, k, v = net.exact(q, k, v)
    for actual in net.run(handle, masked, causal):
        assert_close(actual, F.scaled_dot_product_attention(-q, k, v, is_causal=True), np.float16)


def test_the_dump_is_the_mask_that_dropout_applies(handle):
    net = Net(np.float16)
    x, dump = net.random((2, 2, 41, 8)), net.graph.tensor(fe.Tensor_attributes())
    o, _ = net.graph.sdpa(x, x, x, fe.SDPA_attributes().set_dropout(0.3, 3, 4).set_rng_dump(dump))
    same, _ = net.graph.sdpa(x, x, x, fe.SDPA_attributes().set_dropout(dump, 1 / 0.7))
    o, same, dump = net.run(handle, o, same, dump)
    assert_equal(dump, DropoutMask(dump.shape, 0.3).evaluate(np.array(3), np.array(4))[0])
    assert_close(o, same)


@pytest.mark.parametrize("probability", [0, 0.001, 0.1, 0.5, 0.999])
def test_dropout_drops_its_share_independently(probability):
    masks = [DropoutMask((2, 4, 512, 512), probability).evaluate(*np.array(key))[0] for key in [(1, 0), (1, 1), (2, 0)]]
    dropped, variance = ~masks[0] - probability, probability * (1 - probability)
    assert abs(dropped.mean()) <= 4 * (variance / dropped.size) ** 0.5
    others = [np.roll(dropped, shift, axis) for axis in range(4) for shift in (1, 3, 9)]
    for other in [*others, *(~mask - probability for mask in masks[1:])]:
        assert abs((dropped * other).mean()) <= 0.01 * variance


def masked(net, q, mask, as_bias=False):
    if as_bias:
        return net.graph.sdpa(q, q, q, fe.SDPA_attributes().set_bias(mask))[0]
    attributes = fe.SDPA_attributes().set_score_mod(lambda graph, scores: graph.binary_select(scores, -np.inf, mask))
    return net.graph.sdpa(q, q, q, attributes)[0]


@pytest.mark.parametrize("as_bias", [False, True])
def test_hidden_blocks_are_not_read(device_handle, engine, as_bias):
    net, is_seen = on(Net(np.float16), device_handle, engine), np.arange(300) < 100
    x = net.rng.standard_normal((1, 2, 300, 8)).astype(np.float16)
    x[:, :, 192:] = np.nan
    o = masked(net, net.input(x), net.input(np.where(is_seen, 0, -np.inf) if as_bias else is_seen), as_bias)
    q = torch.tensor(x[:, :, :192]).double()
    expected = F.scaled_dot_product_attention(q, q[:, :, :100], q[:, :, :100], scale=1)
    assert_close(net.run(device_handle, o)[:, :, :192], expected, np.float16)


def test_layers_share_the_summary_of_their_mask():
    net = Net(np.float16)
    x, masks = net.random((1, 2, 256, 64)), [net.input(np.ones((256, 256), bool)) for _ in range(2)]
    for number in (0, 1, 0, 0):
        x = masked(net, x, masks[number])
    x.set_output(True)
    picks = net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().picks
    assert sorted(pick.group.label for pick in picks) == ["mask_summary"] * 2 + ["sdpa"] * 4


def test_a_mask_of_more_steps_than_a_warp_has_lanes(device_handle):
    Problem(Case(batch=1, queries=20, keys=4500, sizes=(8, 8), mask=(0, 0, 0, 1), backward=False)).check(
        device_handle, WGMMA
    )


def test_a_mask_whose_bits_would_be_too_large_is_evaluated_in_the_kernel(device_handle, engine, monkeypatch):
    monkeypatch.setattr("frontend.passes.summarize_masks.SMALL_BYTES", 0)
    problem = Problem(Case(batch=1, heads=(1, 1, 1), queries=200, keys=200, sizes=(8, 8), score_mod="stripes"))
    problem.check(device_handle, engine)
    ports = [
        pick.group.anchor.op.ports for pick in problem.graph.compilation.plan().picks if "sdpa" in pick.group.label
    ]
    assert ports and all(each[-1] == "flags" for each in ports)


def test_the_operands_of_a_score_mod_get_gradients(handle, engine):
    net = on(Net(np.float16), handle, engine)
    q, k, v, do = (net.random((3, 2, 40, 8)) for _ in range(4))
    operands = [net.input(0.5 + net.rng.random(shape), dtype=np.float32) for shape in [(2, 1, 1), (3, 1, 1, 40), (1,)]]
    gradients = [net.graph.tensor_like(net.feeds[operand]) for operand in operands]

    def score_mod(module, scores, cap, gate):
        return module.tanh(scores / module.exp(cap)) * cap * gate

    settings = {
        "attn_scale": operands[2],
        "score_mod": lambda graph, s: score_mod(graph, s, *operands[:2]),
        "right_bound": 0,
    }
    o, stats = net.graph.sdpa(q, k, v, fe.SDPA_attributes(generate_stats=True, **settings))
    backward = fe.SDPA_backward_attributes(**settings)
    for pair in zip(operands, gradients, strict=True):
        backward.add_operand_gradient(*pair)
    net.graph.set_intermediate_data_type(fe.DataType_t.FLOAT).sdpa_backward(q, k, v, o, do, stats, backward)
    results = net.run(handle, *gradients)
    q, k, v, do, *learned = (x.requires_grad_() for x in net.exact(q, k, v, do, *operands))
    scores = score_mod(torch, q @ k.mT * learned[2], *learned[:2]) + torch.full((40, 40), -np.inf).triu(1)
    for actual, expected in zip(results, torch.autograd.grad(scores.softmax(3) @ v, learned, do), strict=True):
        assert_close(actual, expected, np.float16)
    assert len(fe.Graph().deserialize(net.graph.to_json()).declaration.nodes) == len(net.graph.declaration.nodes)


@pytest.mark.parametrize(("is_read", "message"), [(True, "through reshape"), (False, "no score reads it")])
def test_an_operand_that_cannot_get_a_gradient_is_refused(is_read, message):
    net = Net(np.float16)
    x, stats, operand = net.random((1, 2, 8, 8)), net.random((1, 2, 8, 1), dtype=np.float32), net.random((8, 1))
    row = net.graph.reshape(operand, fe.Reshape_attributes().set_dim([1, 8]))
    backward = fe.SDPA_backward_attributes().set_score_mod(lambda graph, s: s * operand + row if is_read else s)
    backward.add_operand_gradient(operand, net.graph.tensor(fe.Tensor_attributes()))
    net.graph.sdpa_backward(x, x, x, x, x, stats, backward)
    with pytest.raises(fe.GraphNotSupportedError, match=message):
        net.graph.build(create_handle("cpu"))


def test_blocks_claim_jobs_whose_lengths_only_the_gpu_knows(device_handle, monkeypatch):
    monkeypatch.setattr("frontend.backends.gpu.attention.wgmma.DYNAMIC_ROUNDS", 2)
    batch, length = (3, 140) if device_handle.device == "emulator" else (40, 700)
    problem = Problem(
        Case(batch=batch, queries=length, keys=length, sizes=(8, 8), padded=True, ragged=True, layout="bshd")
    )
    problem.check(device_handle, WGMMA)
    assert sum("IS_DYNAMIC = 1" in kernel.source for kernel in problem.graph.compilation.plan().kernels) == 3


@pytest.fixture
def fused(monkeypatch):
    """Makes the heuristics choose the backward pass of one kernel, with its widest tile."""
    monkeypatch.setattr(FusedTile, "microseconds", lambda tile, *_: -1e3 * tile.columns)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": (2, 1, 1), "sizes": (72, 16), "right": 0},
        {"dropout": "random", "queries": 140},
        {"mask": (1, 0, 1, 1), "padded": True, "batch": 2, "heads": (1, 1, 1), "keys": 400},
        {"left": 17, "right": 0, "keys": 150, "bottom_right": True, "score_mod": "softcap"},
    ],
    ids=["grouped", "dropout", "masked", "window"],
)
def test_jobs_add_up_dq_between_them(device_handle, fused, options):
    problem = Problem(replace(Case(batch=1, queries=270, keys=270), **options))
    problem.check(device_handle, WGMMA)
    assert "sdpa_backward_dq_dk_dv" in problem.graph.explain()


def test_one_backward_kernel_serves_named_sizes(device_handle, fused):
    net = Net(np.float16)
    dims = fe.Dim("batch"), 1, fe.Dim("length"), 16
    inputs = [net.graph.tensor(fe.Tensor_attributes(dim=dims)) for _ in range(4)]
    _, dq, *_ = [each.set_output(True) for each in both_passes(net, *inputs, attn_scale=0.25, causal_mask=True)]
    graph = net.graph.select_engines([WGMMA]).build(device_handle)
    for batch, length in [(2, 150), (3, 130)]:
        arrays = net.rng.standard_normal((4, batch, 1, length, 16)).astype(np.float16)
        expected = pytorch(*(torch.tensor(each).double() for each in arrays), is_causal=True)[1]
        assert_close(graph.run(dict(zip(inputs, arrays, strict=True)), device_handle)[dq], expected, np.float16)
    assert "sdpa_backward_dq_dk_dv" in graph.explain()


@pytest.mark.parametrize("seed", range(16))
def test_random_cases_with_one_backward_kernel(gpu_handle, fused, seed):
    case = Case.random(1000 + seed, longest=900, largest=128)
    Problem(replace(case, ragged=False, page=0, backward=True)).check(gpu_handle, WGMMA, index=0)


@pytest.mark.parametrize(("size", "kv_heads", "is_causal"), [(128, 2, True), (64, 8, True), (128, 8, False)])
def test_dq_has_the_same_bits_in_every_run(gpu_handle, fused, size, kv_heads, is_causal):
    net = on(Net(bfloat16), gpu_handle, WGMMA)
    q, k, v, do = (net.random((3, heads, 2100, size)) for heads in (8, kv_heads, kv_heads, 8))
    _, dq, *_ = outputs = both_passes(net, q, k, v, do, attn_scale=size**-0.5, causal_mask=is_causal)
    first = net.run(gpu_handle, *outputs)[1]
    assert "sdpa_backward_dq_dk_dv" in net.graph.explain()
    exact = pytorch(*(x.cuda() for x in net.exact(q, k, v, do)), is_causal=is_causal, enable_gqa=True)[1]
    assert_close(first, exact.cpu(), bfloat16)
    for _ in range(10):
        assert_equal(net.graph.run(net.feeds)[dq], first)


@pytest.mark.parametrize(("size", "kind"), [(72, "IS_LAZY"), (72, "ALTERNATES"), (32, "CHECKS_FIRST")])
@pytest.mark.parametrize(("level", "rise"), [(0, 0), (0, 3), (0, 12), (0, 200), (-40, 20), (-200, 198)])
def test_scores_may_rise_far_above_the_running_maximum(device_handle, monkeypatch, size, kind, level, rise):
    monkeypatch.setattr(wgmma, "ALTERNATING_STEPS", 1 if kind == "ALTERNATES" else 99)
    net, keys = on(Net(np.float16), device_handle, WGMMA), 512 if rise in (3, 200) else 640
    q, k, v = (net.rng.standard_normal((1, 1, length, size)) for length in (128, keys, keys))
    q[..., 0], k[..., 0] = 8, level + rise * (np.arange(keys) == 100)  # the steps go backwards
    inputs = [net.input(x) for x in (q, k, v)]
    o, _ = net.graph.sdpa(*inputs, fe.SDPA_attributes().set_attn_scale(0.125))
    assert_close(
        net.run(device_handle, o), F.scaled_dot_product_attention(*net.exact(*inputs), scale=0.125), np.float16
    )
    assert any(f"{kind} = 1" in kernel.source for kernel in net.graph.compilation.plan().kernels)


@pytest.mark.parametrize("size", [32, 72])
def test_runs_of_plain_steps_end_at_masks_and_bands(device_handle, size):
    """The mask hides one block wholly and two in part, between runs that it leaves alone."""
    net, (queries, keys) = on(Net(np.float16), device_handle, WGMMA), (200, 1500)
    inputs = [net.input(net.rng.standard_normal((1, 2, length, size))) for length in (queries, keys, keys)]
    mask = np.ones((1, 1, queries, keys), bool)
    mask[..., 512:640], mask[..., 70:, 900:905], mask[..., :9, 300] = False, False, False
    attributes = fe.SDPA_attributes().set_attn_scale(0.125).set_causal_mask_bottom_right(True)
    attributes.set_sliding_window_length(1200).set_bias(net.input(np.where(mask, 0, -np.inf)))
    distance = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    visible = torch.from_numpy(mask & (distance >= 0) & (distance < 1200))
    expected = F.scaled_dot_product_attention(*net.exact(*inputs), visible, scale=0.125)
    assert_close(net.run(device_handle, net.graph.sdpa(*inputs, attributes)[0]), expected, np.float16)
    assert any("HAS_PLAIN_STEPS = 1" in kernel.source for kernel in net.graph.compilation.plan().kernels)


@pytest.mark.parametrize(("size", "is_causal"), [(40, True), (64, False)])
def test_tf32_runs_on_wgmma(device_handle, size, is_causal):
    net = on(Net(np.float32), device_handle, WGMMA)
    inputs = [net.random((2, *shape, size)) for shape in [(2, 130), (1, 203), (1, 203)]]
    attributes = fe.SDPA_attributes().set_attn_scale(0.15).set_causal_mask(is_causal)
    o, _ = net.graph.set_allow_tf32(True).sdpa(*inputs, attributes)
    expected = F.scaled_dot_product_attention(*net.exact(*inputs), scale=0.15, is_causal=is_causal, enable_gqa=True)
    assert_close(net.run(device_handle, o), expected, np.float16)


def test_small_windows_get_dq_with_the_gradient_of_their_bias(device_handle, engine):
    problem = Problem(Case(batch=7, queries=49, keys=49, bias=(0, 1, 1, 1)))
    problem.check(device_handle, engine)
    assert "sdpa_backward_dq_dscore" in problem.graph.explain()


def test_a_bprop_need_not_be_linear(handle, engine):
    net = on(Net(np.float16), handle, engine)
    q, k, v, do = (net.random((1, 1, 20, 8)) for _ in range(4))
    attributes = fe.SDPA_backward_attributes().set_score_mod(lambda graph, scores: scores)
    attributes.set_score_mod_bprop(lambda graph, gradient: graph.relu(gradient))
    o, stats = net.graph.sdpa(q, k, v, fe.SDPA_attributes().set_generate_stats(True))
    dq = net.run(handle, net.graph.sdpa_backward(q, k, v, o, do, stats, attributes)[0])
    q, k, v, do = net.exact(q, k, v, do)
    scores = (q @ k.mT).requires_grad_()
    assert_close(dq, torch.autograd.grad(scores.softmax(3) @ v, scores, do)[0].relu() @ k, np.float16)


@pytest.mark.parametrize("keys", [70, 700])
def test_latent_attention(device_handle, keys):
    case = Case(batch=1, heads=(16, 1, 1), queries=1, keys=keys, sizes=(576, 512), backward=False, padded=keys > 99)
    Problem(case).check(device_handle, MMA)


@pytest.mark.parametrize("allows_tf32", [False, True])
def test_float_attention_is_fused(device_handle, allows_tf32):
    net = on(Net(np.float32), device_handle, MMA)
    net.graph.set_allow_tf32(allows_tf32)
    inputs = [net.random((1, 2, 90, size)) for size in (40, 40, 24, 24)]
    results = net.run(device_handle, *both_passes(net, *inputs, attn_scale=0.15, causal_mask=True))
    for actual, expected in zip(results, pytorch(*net.exact(*inputs), scale=0.15, is_causal=True), strict=True):
        assert_close(actual, expected, np.float16 if allows_tf32 else np.float32)
    assert (fe.NumericalNote_t.DOWN_CONVERT_INPUTS in net.graph.compilation.plan().notes) == allows_tf32


def test_float_attention_keeps_an_infinite_value(handle):
    net = on(Net(np.float32), handle, MMA)
    q, v = net.random((1, 1, 9, 8)), np.ones((1, 1, 9, 8))
    v[..., 3, :2] = np.inf, -np.inf
    o = net.run(handle, net.graph.sdpa(q, q, net.input(v), fe.SDPA_attributes())[0])
    np.testing.assert_allclose(o, np.broadcast_to(v[:, :, 3:4], o.shape), 1e-6)


def test_a_score_mod_reads_a_table_by_distance(handle):
    net = Net(np.float16)
    q, table = net.random((1, 2, 12, 8)), net.random((23,))

    def relative(graph, scores):
        distance = graph.gen_index(scores, 3) - graph.gen_index(scores, 2) + 11
        return scores + graph.gather(table, distance, fe.Gather_attributes())

    o = net.run(handle, net.graph.sdpa(q, q, q, fe.SDPA_attributes().set_score_mod(relative))[0])
    x, bias = net.exact(q, table)
    mask = bias[torch.arange(12) - torch.arange(12)[:, None] + 11]
    assert_close(o, F.scaled_dot_product_attention(x, x, x, mask, scale=1), np.float16)


# Each is applied to the scores s, and to a positive function t of them.
DERIVED = {
    **{
        name: lambda m, s, t, name=name: getattr(m, name)(s)
        for name in ["neg", "abs", "exp", "sin", "cos", "erf", "tanh", "sigmoid", "floor"]
    },
    **{name: lambda m, s, t, name=name: getattr(m, name)(t) for name in ["sqrt", "rsqrt", "log", "reciprocal"]},
    **{name: lambda m, s, t, name=name: getattr(m, name)(t, s * 3) for name in ["sub", "mul", "max", "min", "pow"]},
    "div": lambda m, s, t: s / t,
    "tan": lambda m, s, t: m.tan(m.tanh(s)),
    "atan": lambda m, s, t: m.atan(s),
    "mod": lambda m, s, t: (torch.fmod if m is torch else m.mod)(s * 9, t),
    "add_square": lambda m, s, t: s + t * t if m is torch else m.add_square(s, t),
    "select": lambda m, s, t: s.where(s > 0, t) if m is torch else m.binary_select(s, t, s > 0),
    "leaky": lambda m, s, t: F.leaky_relu(s, 0.5) if m is torch else m.relu(s, negative_slope=0.5),
}


@pytest.mark.parametrize("name", DERIVED)
def test_the_derivative_of_a_score_mod_is_derived(name):
    def score_mod(module, scores):
        return DERIVED[name](module, scores, scores * scores + 0.5)

    net = Net(np.float64)
    inputs = [net.random((1, 1, 6, 4)) for _ in range(4)]
    _, dq, *_ = net.run(create_handle("cpu"), *both_passes(net, *inputs, attn_scale=0.25, score_mod=score_mod))
    q, k, v, do = net.exact(*inputs)
    o = score_mod(torch, q.requires_grad_() @ k.mT * 0.25).softmax(3) @ v
    np.testing.assert_allclose(dq, torch.autograd.grad(o, q, do)[0], atol=1e-10)


def long_graph(queries, keys, architecture):
    graph = (net := Net(bfloat16)).graph
    q, k = (graph.tensor(fe.Tensor_attributes().set_dim([2, 8, length, 128])) for length in (queries, keys))

    def banded(graph, scores):
        return graph.binary_select(scores, -np.inf, graph.gen_index(scores, 2) - graph.gen_index(scores, 3) < 99)

    for tensor in both_passes(net, q, k, k, q, score_mod=banded, alibi_mask=True, causal_mask=True):
        tensor.set_output(True)
    return graph.build_operation_graph(fe.create_handle(architecture))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_scores_take_no_memory_and_lengths_no_new_kernels(architecture):
    plans = [
        long_graph(*lengths, architecture).compilation.plan() for lengths in [(2**17, 2**17), (2**17 + 40, 2**17 + 9)]
    ]
    # The statistics, the deltas and the mask's flags; and on Hopper, dQ in FLOAT, its turns and a counter of jobs.
    for_dq = 4 * (16 * 2**17 * 128 + 16 * 2**11 + 1) * (architecture == "sm_90")
    assert plans[0].workspace_size == 2 * 4 * 16 * 2**17 + 2**24 + for_dq
    assert all(value.nbytes < 100 for kernel in plans[0].kernels for value in kernel.tensors if value.data is not None)
    first, second = ([k.source for k in plan.kernels if "attention_" in k.source] for plan in plans)
    assert len(first) == (3 if architecture == "sm_90" else 4) and first == second


def test_selecting_attentions_engine_leaves_matmuls_free():
    net = Net(np.float16)
    x = net.random((1, 2, 256, 64))
    o, _ = net.graph.sdpa(x, x, x, fe.SDPA_attributes())
    (o @ net.random((64, 64))).set_output(True)
    graph = net.graph.select_engines([MMA]).build_operation_graph(fe.create_handle("sm_90"))
    assert MMA in graph.explain() and "implicit_gemm" in graph.explain()
    assert {e.name: e.declined for e in graph.get_engines()}[WGMMA] == "it is not selected"
