"""Graphs of one size `n`, which may be a number or a Dim. Each takes a `Sized` and returns its outputs."""

import numpy as np

import frontend as fe
from tests.helpers import Net, channels_last, configure, data_type, row_major

FAMILIES = {}


class Sized(Net):
    """Declares inputs without data, so that their shapes may be named."""

    def __init__(self, name, n, dtype=np.float16):
        super().__init__(dtype)
        self.inputs = []
        self.outputs = [y.set_output(True) for y in FAMILIES[name](self, n)]

    def new(self, *shape, layout=row_major, dtype=None):
        attributes = configure(fe.Tensor_attributes(), name=f"input{len(self.inputs)}", dim=shape, stride=layout(shape))
        self.inputs.append(self.graph.tensor(attributes.set_data_type(data_type(dtype or self.dtype))))
        return self.inputs[-1]

    def image(self, *shape):
        return self.new(*shape, layout=channels_last)

    def arrays(self):
        """Data for the inputs, whose shapes must be numbers."""
        kinds = {data_type(dtype): dtype for dtype in (self.dtype, np.float32, np.int32)}
        return [
            self.rng.uniform(*(0, 5) if x.get_data_type().name == "INT32" else (-1, 1), x.get_dim()).astype(
                kinds[x.get_data_type()]
            )
            for x in self.inputs
        ]


def family(declare):
    FAMILIES[declare.__name__] = declare
    return declare


def attention(**settings):
    return configure(fe.SDPA_attributes(), attn_scale=0.2, **settings)


@family
def pointwise(net, n):
    return [net.graph.gelu(net.new(3, n) * net.new(1, n) + net.new(3, 1))]


@family
def size_as_operand(net, n):
    x = net.new(2, n)
    return [x * n + net.graph.gen_index(x, 1)]


@family
def matmul_rows(net, n):
    return [net.graph.relu(net.new(2, n, 64) @ net.new(1, 64, 32) + net.new(1, 1, 32))]


@family
def matmul_columns(net, n):
    return [net.new(1, 24, 32) @ net.new(1, 32, n)]


@family
def matmul_k(net, n):
    return [net.transpose(net.new(1, 16 * n, 16), [0, 2, 1]) @ net.new(1, 16 * n, 32)]


@family
def matmul_odd_k(net, n):
    return [net.new(1, 8, n) @ net.new(1, n, 8)]


@family
def conv_batch(net, n):
    y = net.conv(net.image(n, 16, 4, 4), net.image(16, 16, 3, 3), padding=[1, 1])
    return [y, *net.graph.genstats(y, fe.Genstats_attributes())]


@family
def conv_image(net, n):
    y = net.conv(net.image(1, 16, n + 3, 2 * n + 4), net.image(16, 16, 3, 3), padding=[1, 1], stride=[2, 2])
    return [net.pool(y, window=[2, 2])[0]]


@family
def resize(net, n):
    x, results = net.image(1, 8, n + 1, 3), []
    for mode in (fe.ResampleMode_t.BILINEAR, fe.ResampleMode_t.NEAREST):
        attributes = fe.Resample_attributes(resampling_mode=mode, size=[2 * n + 2, 5])
        results += [y := net.graph.resample(x, attributes)[0], net.graph.resample_backward(y, x, attributes)]
    return results


@family
def average_pool_backward(net, n):
    x, results = net.image(1, 8, 2 * n + 5), []
    sliding = dict(window=[3], stride=[2], pre_padding=[1], ceil_mode=True)
    for mode, settings in (
        ("AVGPOOL_EXCLUDE_PADDING", sliding),
        ("AVGPOOL_INCLUDE_PADDING", sliding | {"padding_mode": fe.PaddingMode_t.EDGE_VAL_PAD}),
        ("AVGPOOL_INCLUDE_PADDING", {"window": [2 * n + 5]}),
    ):
        attributes = configure(fe.Resample_attributes(), resampling_mode=fe.ResampleMode_t[mode], **settings)
        results.append(net.graph.resample_backward(net.graph.resample(x, attributes)[0], x, attributes))
    return results


@family
def conv_few_channels(net, n):
    return [net.conv(net.image(n, 3, 9, 9), net.image(16, 3, 3, 3), stride=[2, 2])]


@family
def depthwise(net, n):
    x, w = net.image(n, 16, 6, 6), net.image(16, 1, 3, 3)
    y = net.conv(x, w, padding=[1, 1])
    return [y, net.wgrad(y, x, padding=[1, 1]).set_dim([16, 1, 3, 3])]


@family
def conv_backward(net, n):
    dy, x, w = net.image(n, 16, 3, 3), net.image(n, 16, 6, 6), net.image(16, 16, 3, 3)
    settings = dict(padding=[1, 1], stride=[2, 2])
    return [net.dgrad(dy, w, **settings).set_dim([n, 16, 6, 6]), net.wgrad(dy, x, **settings).set_dim([16, 16, 3, 3])]


@family
def layernorm(net, n):
    x, dy, w = net.new(n, 64), net.new(n, 64), net.new(1, 64)
    training = fe.Layernorm_attributes().set_forward_phase(fe.NormFwdPhase_t.TRAINING)
    y, mean, inverse = net.graph.layernorm(x, w, w, training)
    saved = fe.Layernorm_backward_attributes().set_saved_mean_and_inv_variance(mean, inverse)
    return [y, *net.graph.layernorm_backward(dy, x, w, saved)]


@family
def batchnorm(net, n):
    x, w = net.image(n, 16, 3, 3), net.new(1, 16, 1, 1, dtype=np.float32)
    return [net.graph.batchnorm(x, w, w, fe.Batchnorm_attributes())[0]]


@family
def row_length(net, n):
    x = net.new(5, n)
    softmax = net.graph.softmax(x, fe.Softmax_attributes())
    return [softmax, net.reduce(x, "AVG", [1]), net.graph.rmsnorm(x, net.new(1, n), fe.Rmsnorm_attributes())[0]]


@family
def causal_attention(net, n):
    q, k, v, do = (net.new(2, 2, n, 32) for _ in range(4))
    o, stats = net.graph.sdpa(q, k, v, attention(causal_mask=True, generate_stats=True))
    backward = configure(fe.SDPA_backward_attributes(), attn_scale=0.2, causal_mask=True)
    return [o, *net.graph.sdpa_backward(q, k, v, o, do, stats, backward)[:3]]


@family
def masked_attention(net, n):
    q, k, v = net.new(2, 2, n, 32), net.new(2, 1, n + 9, 32), net.new(2, 1, n + 9, 32)
    lengths = (net.new(2, 1, 1, 1, dtype=np.int32) + n).set_data_type(fe.DataType_t.INT32)
    masks = attention(causal_mask_bottom_right=True, sliding_window_length=12, alibi_mask=True, seq_len_kv=lengths)
    return [net.graph.sdpa(q, k, v, masks.set_dropout(0.25, *(net.new(1, dtype=np.int32) for _ in range(2))))[0]]


@family
def attention_with_a_mask_tensor(net, n):
    keys = 4 * n  # With one key the bias's gradient is 0, and both results would be nothing but rounding errors.
    q, k, v, do = (net.new(2, 2, length, 32) for length in (n, keys, keys, n))
    is_seen, bias = net.new(2, 1, n, keys) > 0, net.new(1, 2, n, keys)
    settings = {"bias": bias, "score_mod": lambda graph, scores: graph.binary_select(scores, -np.inf, is_seen)}
    o, stats = net.graph.sdpa(q, k, v, attention(generate_stats=True, **settings))
    backward = configure(fe.SDPA_backward_attributes(), attn_scale=0.2, **settings)
    backward.set_dbias(dbias := net.graph.tensor(fe.Tensor_attributes()))
    return [o, net.graph.sdpa_backward(q, k, v, o, do, stats, backward)[1], dbias]


@family
def paged_attention(net, n):
    table, k, v = net.new(2, 1, n, 1, dtype=np.int32), net.new(5, 2, 4, 32), net.new(5, 2, 4, 32)
    pages = attention(paged_attention_k_table=table, paged_attention_v_table=table)
    return [net.graph.sdpa(net.new(2, 4, 1, 32), k, v, pages)[0]]


@family
def decoding(net, n):
    k, v = (net.concatenate([net.new(1, 2, n, 32), net.new(1, 2, 1, 32)], 2) for _ in range(2))
    return [k, net.graph.sdpa(net.new(1, 4, 1, 32), k, v, attention(bias=net.new(1, 1, 1, n + 1)))[0]]


@family
def shapes(net, n):
    x = net.new(n, 6, 4)
    flat = net.reshape(net.transpose(x, [1, 0, 2]), [-1, 4])
    padded = net.graph.pad(flat, fe.Pad_attributes().set_pre_padding([2, 0]).set_post_padding([1, 1]))
    cut = net.graph.slice(padded, fe.Slice_attributes().set_slices([slice(1, None, 2)]))
    return [cut + 1, net.graph.slice(padded, fe.Slice_attributes().set_slices([slice(-1, None)]))]


@family
def embedding(net, n):
    indices = net.new(2, n, dtype=np.int32)
    rows = net.graph.gather(net.new(5, 16), indices, fe.Gather_attributes())
    return [rows, net.graph.gather_backward(rows, indices, fe.Gather_attributes()).set_dim([5, 16])]


@family
def selections(net, n):
    x, indices = net.new(n, 8), net.new(n, 3, dtype=np.int32)
    elements = net.graph.gather_elements(x, indices, fe.Gather_attributes().set_axis(1))
    return [elements, net.graph.index(x, [indices, indices[:, :1]], fe.Index_attributes())]


@family
def scatters(net, n):
    cache, rows = net.new(2, n + 2, 8), net.new(n, dtype=np.int32)
    adding = fe.Scatter_attributes().set_accumulate(True)
    return [
        net.graph.scatter(cache, rows, net.new(2, n, 8), fe.Scatter_attributes().set_axis(1)),
        net.graph.scatter_elements(net.new(4, 3), net.new(n, 3, dtype=np.int32), net.new(n, 3), adding),
    ]


@family
def cumulative_sums(net, n):
    return [net.graph.cumsum(net.new(n, 40), fe.Cumsum_attributes().set_axis(axis)) for axis in (0, 1)]


@family
def ranking(net, n):
    x, labels = net.new(3, 3 * n), net.new(3, 3 * n)
    best, top = net.graph.topk(x, fe.Topk_attributes().set_k(3))
    indices = [top, net.graph.sort(x, fe.Sort_attributes())[1], net.graph.argmax(x, fe.Argmax_attributes())]
    return [best, *(net.graph.gather_elements(labels, each, fe.Gather_attributes().set_axis(1)) for each in indices)]
