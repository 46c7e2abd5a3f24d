"""Small graphs that between them use every engine and every kernel header. Their sizes overhang their tiles."""

import re
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import frontend as fe
from tests.helpers import AVG_INCLUDE, Net, channels_last, column_major, favour_configs, packed, row_major
from tests.quantization.formats import FORMATS, e4m3, random_weights


class Specimen(NamedTuple):
    outputs: Callable  # adds nodes to a net
    candidate: str = ""  # a pattern for the name of the candidate to run
    dtype: type = np.float16
    config: Callable | None = None  # picks reduction configs that the cost model chooses only for larger tensors

    def planned(self, handle):
        """A net whose first plan is the one wanted."""
        net = Net(self.dtype)
        for tensor in self.outputs(net):
            tensor.set_output(True)
        with pytest.MonkeyPatch.context() as monkeypatch:
            if self.config:
                favour_configs(monkeypatch, self.config)
            choices = net.graph.build_operation_graph(handle).compilation.choices.choices
        for choice in choices:
            choice.candidates.sort(key=lambda candidate: not re.search(self.candidate, candidate.name))
        assert any(re.search(self.candidate, choice.candidates[0].name) for choice in choices), self.candidate
        return net


def conv(channels=64, filters=72, groups=1, has_statistics=False, window=3):
    def outputs(net):
        x = net.integers((2, groups * channels, 9, 11), channels_last)
        y = net.conv(x, net.integers((groups * filters, channels, window, window), channels_last), padding=[1, 1])
        y = net.graph.relu(y + net.integers(y.get_dim(), channels_last))
        return [y, *(net.graph.genstats(y, fe.Genstats_attributes()) if has_statistics else ())]

    return outputs


def pooled(layer, window, padding):
    settings = {"window": [window] * 2, "stride": [2, 2], "pre_padding": [padding] * 2}
    return lambda net: net.pool(*layer(net), **settings)[:1]


def channels_first(net):
    return [net.conv(net.integers((4, 64, 64, 64)), net.integers((8, 64, 1, 1)), stride=[8, 8])]


def planar(net):
    return [net.conv(net.integers((2, 3, 9, 11)), net.integers((8, 3, 5, 5)), padding=[2, 2])]


def sliding_wgrad(net):
    dy, x = (net.integers((3, channels, 6, 16), channels_last) for channels in (72, 40))
    return [net.wgrad(dy, x, padding=[1, 1]).set_dim((72, 40, 3, 3))]


def gradients(net):
    dy, w, x = (net.integers(shape, channels_last) for shape in [(2, 72, 5, 6), (72, 64, 3, 3), (2, 64, 9, 11)])
    settings = {"stride": [2, 2], "padding": [1, 1]}
    return [net.dgrad(dy, w, **settings), net.wgrad(dy, x, **settings).set_dim(w.get_dim())]


def experts(net):
    x, w, offsets = net.integers((150, 72)), net.integers((3, 72, 40)), net.input([3, 80, 80], dtype=np.int32)
    attributes = fe.Moe_grouped_matmul_attributes()
    y = net.graph.moe_grouped_matmul(x, w, offsets, None, None, attributes)
    return [y, net.graph.moe_grouped_matmul_bwd(net.integers((150, 40)), x, offsets, attributes)]


def depthwise_wgrad(net):
    dy, x = (net.integers((2, 24, 9, 11), channels_last) for _ in range(2))
    return [net.wgrad(dy, x, padding=[1, 1]).set_dim((24, 1, 3, 3))]


def matmul(m=130, n=72, k=208, layout=column_major):
    return lambda net: [net.graph.relu(net.integers((1, m, k))) @ net.integers((1, k, n), layout)]


def gated_mlp(net):
    x, scale = (net.integers((1, 520)) for _ in range(2))
    y, _ = net.graph.rmsnorm(x, scale, fe.Rmsnorm_attributes())
    return [(y @ net.integers((520, 35), column_major)) * (y @ net.integers((520, 35), column_major))]


def quantized(name, rows):
    def outputs(net):
        weights = net.graph.block_scale_dequantize(*random_weights(net, FORMATS[name], (35, 4224))[0])
        return [net.integers((rows, 4224)) @ weights.mT]

    return outputs


def block_scales(net):
    shapes = [(130, 384), (130, 3)], [(72, 384), (72, 3)]
    x, w = (net.graph.block_scale_dequantize(net.integers(q, dtype=e4m3), net.integers(s)) for q, s in shapes)
    return [x @ w.mT]


def keys_and_values(net):
    x, cos, sin, position = *map(net.integers, [(1, 520), (9,), (9,)]), net.input([2], dtype=np.int32)
    k, v = (net.reshape(x @ net.integers((520, 36), column_major), [2, 1, 18]) for _ in range(2))
    new, attributes = (net.graph.rope(k, cos, sin, fe.Rope_attributes()), v), fe.Scatter_attributes(axis=1)
    return [net.graph.scatter(net.integers((2, 3, 18)), position, each, attributes) for each in new]


def attention(queries=130, keys=200, is_backward=False, size=64):
    def outputs(net):
        q, do, k, v = (net.integers((1, *shape, size)) for shape in [(2, queries)] * 2 + [(1, keys)] * 2)
        settings = {"attn_scale": 0.125, "right_bound": keys - queries}
        o, stats = net.graph.sdpa(q, k, v, fe.SDPA_attributes(generate_stats=True, **settings))
        backward = fe.SDPA_backward_attributes(**settings)
        return net.graph.sdpa_backward(q, k, v, o, do, stats, backward) if is_backward else [o]

    return outputs


def tf32_attention(net):
    net.graph.set_allow_tf32(True)
    return attention()(net)


def fp8_attention(net):
    inputs = (net.integers((1, 2, length, 48), dtype=ml_dtypes.float8_e4m3fn) for length in (70, 140, 140))
    o, _, *amaxes = net.graph.sdpa_fp8(*inputs, 0.25, 0.5, 0.5)
    return [o, *amaxes]


def attention_options(net):
    q, do, k, v = (net.integers((2, 2, length, 16)) for length in (70, 70, 136, 136))
    bias, dbias, dump = net.integers((1, 1, 70, 136)), *(net.graph.tensor(fe.Tensor_attributes()) for _ in range(2))
    lengths, seed = net.input([136, 77], dtype=np.int32), net.input([5], dtype=np.int64)
    settings = {"attn_scale": 0.125, "bias": bias, "seq_len_kv": lengths}
    forward = fe.SDPA_attributes(generate_stats=True, rng_dump=dump, **settings).set_dropout(0.25, seed, 0)
    o, stats = net.graph.sdpa(q, k, v, forward)
    backward = fe.SDPA_backward_attributes(dbias=dbias, **settings).set_dropout(0.25, seed, 0)
    return net.graph.sdpa_backward(q, k, v, o, do, stats, backward)


def layernorm(rows, length):
    def outputs(net):
        return net.graph.layernorm(*map(net.integers, [(rows, length), (1, length)]), None, fe.Layernorm_attributes())

    return outputs


def layernorm_backward(net):
    dy, x, scale = (net.integers((rows, 264)) for rows in (37, 37, 1))
    return net.graph.layernorm_backward(dy, x, scale, fe.Layernorm_backward_attributes())


def batchnorm(net):
    return net.graph.batchnorm(net.integers((3, 16, 9, 11), channels_last), None, None, fe.Batchnorm_attributes())[:3]


def pooling(net):
    x, settings = net.integers((2, 24, 9, 11), channels_last), {"window": [3, 3], "pre_padding": [1, 1]}
    y, _ = net.pool(x, **settings)
    attributes = fe.Resample_attributes(resampling_mode=fe.ResampleMode_t.MAXPOOL, **settings)
    return [net.graph.resample_backward(y, x, attributes), net.pool(x, AVG_INCLUDE, **settings)[0]]


def gather(net):
    indices = net.input(net.rng.integers(-12, 12, 21), dtype=np.int32)
    y = net.graph.gather(net.integers((10, 24)), indices, fe.Gather_attributes())
    return [net.graph.gather_backward(y, indices, fe.Gather_attributes()).set_dim((10, 24))]


def scatter(net):
    rows, elements = (net.input(net.rng.integers(-12, 12, shape), dtype=np.int32) for shape in [(5,), (21, 24)])
    x, adding = net.integers((10, 24)), fe.Scatter_attributes().set_accumulate(True)
    picked = net.graph.gather_elements(x, elements, fe.Gather_attributes())
    replaced = net.graph.scatter(x, rows, net.integers((5, 24)), fe.Scatter_attributes())
    return [replaced, net.graph.scatter_elements(x, elements, picked, adding)]


def cumsum(net):
    return [net.graph.cumsum(net.integers(shape), fe.Cumsum_attributes(axis=1)) for shape in [(3, 2100), (1, 70, 33)]]


def random(net):
    attributes = fe.Rng_attributes(distribution=fe.RngDistribution_t.NORMAL, dim=(7, 33))
    return [net.graph.rng(net.input([5], dtype=np.int64), 0, attributes)]


def ragged(net):
    x = net.integers(shape := (3, 2, 4, 8), packed(shape, [0, 2, 1, 3]))
    net.feeds[x] = np.ones((6, 2, 8), net.dtype)
    return [x.set_ragged_offset(net.input([0, 64, 64, 96], dtype=np.int32)) + 1]


def custom(net):
    source = "__global__ void negated(const half* x, half* y) { y[threadIdx.x] = -x[threadIdx.x]; }"
    attributes = fe.Custom_kernel_attributes().set_source(source, "negated").set_launch([1], [33])
    return net.graph.custom_kernel([net.integers((33,))], attributes.add_output([33], fe.DataType_t.HALF))


def named_size(net):
    x = net.integers((7, 33)).set_dim([7, fe.Dim("n", min=17, max=64)])
    return [x + net.graph.gen_index(x, 1)]


SPECIMENS = {
    "wgmma convolution": Specimen(conv(), "^implicit_gemm_wgmma"),
    "wgmma statistics": Specimen(conv(has_statistics=True), "^implicit_gemm_wgmma(?!.*apart)"),
    "wgmma gradients": Specimen(gradients, "^implicit_gemm_wgmma"),
    "wgmma sliding": Specimen(conv(), "sliding"),
    "wgmma matmul": Specimen(matmul(layout=row_major), "^implicit_gemm_wgmma"),
    "wgmma splits in a cluster": Specimen(matmul(70, 40, 1160), "^implicit_gemm_wgmma.* in a cluster"),
    "wgmma multicast": Specimen(matmul(130, 136, 200), "^implicit_gemm_wgmma.*multicast"),
    "wgmma few channels": Specimen(conv(3, 24), "^implicit_gemm_wgmma patches"),
    "transposing copy": Specimen(channels_first, "^implicit_gemm_wgmma.*repacked"),
    "wgmma odd rows": Specimen(conv(filters=71), "^implicit_gemm_wgmma"),
    "wgmma fp8": Specimen(matmul(), "^implicit_gemm_wgmma", ml_dtypes.float8_e4m3fn),
    "wgmma experts": Specimen(experts, "^implicit_gemm_wgmma"),
    "mma experts": Specimen(experts, "^implicit_gemm_mma"),
    "mma convolution": Specimen(conv(has_statistics=True), "^implicit_gemm_mma(?!.*apart)"),
    "mma matmul": Specimen(matmul(33, 35, 37), "^implicit_gemm_mma(?!.*apart)"),
    "few channels": Specimen(conv(3, 24), "^implicit_gemm_mma patches"),
    "fma": Specimen(conv(5, 33), "^implicit_gemm_fma", np.float32),
    "fma in slices": Specimen(matmul(37, 72, 601), "^implicit_gemm_fma.* slices", np.float32),
    "grouped mma": Specimen(conv(1, 1, groups=24), "^narrow_groups"),
    "grouped simt": Specimen(conv(1, 1, groups=20), "^narrow_groups", np.float32),
    "grouped wgrad": Specimen(depthwise_wgrad, "^narrow_groups", np.float32),
    "grouped wgrad mma": Specimen(depthwise_wgrad, "^narrow_groups"),
    "pooled tiles": Specimen(pooled(conv(), 2, 0), "^implicit_gemm_wgmma(?!.*apart)"),
    "pooled patches": Specimen(pooled(conv(3, 24), 3, 1), "^implicit_gemm_mma patches(?!.*apart)"),
    "sliding wgrad": Specimen(sliding_wgrad, "sliding"),
    "planar": Specimen(planar, "^narrow_groups planar", np.float32),
    "explicit_gemm": Specimen(conv(8, 24), "^explicit_gemm"),
    "winograd": Specimen(conv(5, 33), "^winograd on", np.float32),
    "fused winograd": Specimen(conv(21, 70), "^winograd .*fused", np.float32),
    "fused fft": Specimen(conv(1, 1, groups=5, window=7), "^fft .*fused"),
    "fft": Specimen(conv(3, 5, window=7), "^fft .*products stored", np.float32),
    "direct": Specimen(conv(3, 5), "^direct"),
    "matvec": Specimen(matmul(1, 35, 200), "^matvec"),
    "few rows": Specimen(matmul(5, 35, 1160), r"^matvec \d+x(?!.*cluster)"),
    "few rows in clusters": Specimen(matmul(19, 35, 1160), "^matvec .* cluster"),
    "keys and values": Specimen(keys_and_values, "^matvec(?!.*apart)"),
    "streaming matvec": Specimen(gated_mlp, "^matvec"),
    "block scales": Specimen(block_scales, "^implicit_gemm_wgmma(?!.*first)"),
    "4-bit weights": Specimen(quantized("uint4", 5), "^quantized_matmul(?!.*cluster)"),
    "8-bit weights in clusters": Specimen(quantized("mxfp8", 19), "^quantized_matmul .* cluster"),
    "attention_wgmma": Specimen(attention(is_backward=True), "^attention_wgmma(?!.*with dQ)"),
    "attention's fused backward pass": Specimen(attention(is_backward=True, size=72), "^attention_wgmma.*with dQ"),
    "attention in TF32": Specimen(tf32_attention, "^attention_wgmma", np.float32),
    "attention in FP8": Specimen(fp8_attention, "^attention_wgmma"),
    "attention that widens FP8": Specimen(fp8_attention, "^attention_mma"),
    "attention_mma": Specimen(attention(is_backward=True), "^attention_mma"),
    "attention's options": Specimen(attention_options, "^attention_wgmma"),
    "decoding": Specimen(attention(1, 1000), "^attention_mma"),
    "rows": Specimen(layernorm(9, 1000)),
    "unaligned rows": Specimen(layernorm(9, 333), config=lambda config, problem: config.is_unaligned(problem)),
    "unaligned, staged rows": Specimen(
        layernorm(3, 5001), "staged", config=lambda config, problem: config.is_staged and config.is_unaligned(problem)
    ),
    "staged rows": Specimen(layernorm(3, 5000), "staged", config=lambda config, problem: config.is_staged),
    "clusters": Specimen(layernorm(2, 5000), r"x\d of", config=lambda config, problem: config.cluster > 1),
    "cooperative rows": Specimen(layernorm(1, 40000), "spread", config=lambda config, problem: config.is_cooperative),
    "sums across rows": Specimen(layernorm_backward),
    "columns": Specimen(batchnorm),
    "pooling": Specimen(pooling),
    "gather": Specimen(gather),
    "scatter": Specimen(scatter),
    "cumsum": Specimen(cumsum),
    "top-k": Specimen(lambda net: net.graph.topk(net.integers((3, 700)), fe.Topk_attributes(k=5))),
    "tail": Specimen(lambda net: [net.integers((7, 33)) + net.integers((1, 33))]),
    "random": Specimen(random),
    "named size": Specimen(named_size),
    "ragged": Specimen(ragged),
    "custom": Specimen(custom),
}
