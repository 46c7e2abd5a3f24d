"""A step for each differentiable operation. It takes a twin of rank 4 and gives some, the first of rank 4 again."""

import torch
import torch.nn.functional as F

import frontend as fe
from frontend.ir.sizes import is_fixed
from tests.helpers import POOLING_MODES, configure, conv_reference, edge_padded, pad, pool_reference

from .twins import Twin

STEPS = {}
SMOOTH = {name: getattr(torch, name) for name in "neg exp sin cos atan asinh erf tanh sigmoid".split()}
SMOOTH |= {"identity": torch.clone, "gelu": F.gelu, "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh")}
POSITIVE = {name: getattr(torch, name) for name in "sqrt rsqrt log log2 log10 reciprocal".split()}
KINKED = {name: getattr(torch, name) for name in "abs relu floor ceil round trunc sign".split()}
ACTIVATIONS = {
    "relu": ({"negative_slope": 0.25, "upper_clip": 0.7}, lambda x: F.leaky_relu(x, 0.25).clamp(max=0.7)),
    "elu": ({"elu_alpha": 0.5}, lambda x: F.elu(x, 0.5)),
    "softplus": ({"softplus_beta": 2.0}, lambda x: F.softplus(x, 2, 700)),
    "swish": ({"swish_beta": 1.5}, lambda x: x * torch.sigmoid(1.5 * x)),
    **{name: ({}, SMOOTH[name]) for name in ("tanh", "sigmoid", "gelu", "gelu_approx_tanh")},
}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}
BINARY |= {"add_square": lambda a, b: a + b * b, "atan2": torch.atan2}
DIVISIONS = {"div": torch.div, "mod": torch.fmod, "remainder": torch.remainder}
DIVISIONS |= {"floor_div": lambda a, b: (a / b).floor()}
REDUCTIONS = {
    "ADD": torch.sum,
    "AVG": torch.mean,
    "MIN": torch.amin,
    "MAX": torch.amax,
    "AMAX": lambda x, axes, keep: x.abs().amax(axes, keep),
    "NORM1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "NORM2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "MUL": lambda x, axes, keep: x.prod(axes[0], keep),
    "MUL_NO_ZEROS": lambda x, axes, keep: x.where(x != 0, 1).prod(axes[0], keep),
}


def step(*variants):
    def register(function):
        for variant in variants or [None]:
            arguments = [variant] if variants else []
            name = "-".join([function.__name__, *map(str, arguments)])
            STEPS[name] = lambda twins, x, arguments=arguments: function(twins, twins.graph, x, *arguments)
        return function

    return register


def both(function, *twins):
    """For what is written alike on both sides."""
    return Twin(function(*(twin.tensor for twin in twins)), function(*(twin.value for twin in twins)))


def positive(x):
    return both(lambda x: x * x + 0.5, x)


def tensors(*twins):
    return [twin and twin.tensor for twin in twins]


# Pointwise


@step(*SMOOTH, *POSITIVE, *KINKED)
def unary(twins, graph, x, name):
    x = positive(x) if name in POSITIVE else x
    return [Twin(getattr(graph, name)(x.tensor), (SMOOTH | POSITIVE | KINKED)[name](x.value))]


@step(*"tan asin acos atanh acosh sinh cosh exp2".split())
def bounded(twins, graph, x, name):
    """These have a pole or a bound on their domain, or grow too fast to be chained."""
    x = both(lambda x: x * 0.9 + 2 * (name == "acosh"), Twin(graph.sin(x.tensor), x.value.sin()))
    return [Twin(getattr(graph, name)(x.tensor), getattr(torch, name)(x.value))]


@step(*ACTIVATIONS)
def activation(twins, graph, x, name):
    settings, reference = ACTIVATIONS[name]
    return [Twin(getattr(graph, name)(x.tensor, **settings), reference(x.value))]


@step(*ACTIVATIONS)
def activation_backward(twins, graph, x, name):
    (settings, reference), dy = ACTIVATIONS[name], twins.other(x.shape)
    inner = x.value.clone()
    (slope,) = torch.autograd.grad(reference(inner).sum(), inner, create_graph=True)
    return [Twin(getattr(graph, f"{name}_backward")(dy.tensor, x.tensor, **settings), dy.value * slope)]


@step(*BINARY)
def binary(twins, graph, x, name):
    a, b = twins.rng.sample([x, twins.other(x.shape)], 2)
    return [Twin(getattr(graph, name)(a.tensor, b.tensor), BINARY[name](a.value, b.value))]


@step(*DIVISIONS)
def division(twins, graph, x, name):
    b = positive(twins.leaf(*x.shape[2:]))
    return [Twin(getattr(graph, name)(x.tensor, b.tensor), DIVISIONS[name](x.value, b.value))]


@step()
def power(twins, graph, x):
    return [both(lambda a, b: a**b + b**2 + 2**b, positive(x), twins.leaf(x.shape[3], scale=0.5))]


@step()
def select(twins, graph, x):
    other, mask = twins.other(x.shape), twins.leaf(*x.shape[1:])
    chosen = graph.binary_select(x.tensor, other.tensor, mask.tensor > 0) * graph.gen_index(x.tensor, 3)
    return [Twin(chosen, x.value.where(mask.value > 0, other.value) * torch.arange(x.value.shape[3]))]


# Products


@step("weight", "batched", "left", "heads")
def matmul(twins, graph, x, form):
    n, c, h, w = x.shape
    if form == "left":
        return [both(lambda a, b: a @ b, twins.leaf(twins.pick(1, n), 1, 5, h, scale=0.4), x)]
    batch = {"weight": (), "batched": (n, c), "heads": (c,)}[form]
    return [both(lambda a, b: a @ b.mT, x, twins.leaf(*batch, 8, w, scale=0.4))]


def window_settings(twins):
    return dict(stride=[twins.pick(1, 2), 1], pre_padding=[twins.pick(1, 2), 1], post_padding=[1, twins.pick(1, 2)])


@step()
def conv_fprop(twins, graph, x):
    groups, settings = twins.pick(1, x.shape[1]), window_settings(twins) | {"dilation": [1, twins.pick(1, 2)]}
    w, is_flipped = twins.leaf(2 * groups, x.shape[1] // groups, 3, 2, scale=0.3), twins.pick(False, True)
    attributes = configure(fe.Conv_attributes(), **settings)
    attributes.set_convolution_mode(fe.ConvolutionMode_t.CONVOLUTION) if is_flipped else None
    y = conv_reference(x.value, w.value.flip(2, 3) if is_flipped else w.value, **settings)
    return [Twin(graph.conv_fprop(x.tensor, w.tensor, attributes), y)]


@step()
def conv_dgrad(twins, graph, x):
    w, settings = twins.leaf(x.shape[1], 2, 3, 3, scale=0.3), dict(stride=[2, 1], padding=[1, 1], output_padding=[1, 0])
    y = graph.conv_dgrad(x.tensor, w.tensor, configure(fe.Conv_attributes(), **settings))
    return [Twin(y, F.conv_transpose2d(x.value, w.value, **settings))]


@step()
def conv_wgrad(twins, graph, x):
    n, c, h, w = x.shape
    dy, dims = twins.leaf(n, 4, h, w, scale=0.2), (4, c, 3, 3)
    dw = graph.conv_wgrad(dy.tensor, x.tensor, fe.Conv_attributes().set_padding([1, 1])).set_dim(dims)
    return [x, Twin(dw, torch.nn.grad.conv2d_weight(x.value, dims, dy.value, padding=1))]


@step("plain", "bias", "score_mod", "table", "stats", "dropout")
def sdpa(twins, graph, q, form):
    n, heads, length, size = q.shape
    k, v = (twins.leaf(n, twins.pick(1, heads), 5, each, scale=0.5) for each in (size, 8))
    attributes, scale, keep = fe.SDPA_attributes(), twins.leaf(1, scale=0.1, shift=0.5), 1
    scores = q.value @ k.value.mT * scale.value
    attributes.set_attn_scale(scale.tensor).set_generate_stats(form == "stats")
    distances = torch.arange(scores.shape[2])[:, None] - torch.arange(5)
    if form == "plain":
        attributes.set_causal_mask(True)
        scores = scores.masked_fill(distances < 0, -torch.inf)
    if form == "score_mod":  # One operand also reaches the scores through another, and as the bias.
        cap = twins.leaf(heads, 1, 1, scale=0.2, shift=2)
        slope = both(lambda cap: cap * 0.1, cap)
        attributes.set_bias(cap.tensor).set_score_mod(
            lambda graph, s: graph.tanh(s / cap.tensor) * cap.tensor + slope.tensor * graph.gen_index(s, 3)
        )
        scores = (scores / cap.value).tanh() * cap.value + slope.value * torch.arange(5) + cap.value
    if form == "table":
        table = twins.leaf(7)
        attributes.set_score_mod(lambda graph, s: s + table.tensor[(graph.gen_index(s, 2) - graph.gen_index(s, 3)) % 7])
        scores = scores + table.value[distances % 7]
    if form in ("bias", "stats"):
        bias, sink = twins.leaf(twins.pick(1, heads), length, 5), twins.leaf(1, heads, 1, 1)
        attributes.set_bias(bias.tensor).set_sink_token(sink.tensor)
        scores = torch.cat([scores + bias.value, sink.value.expand(*scores.shape[:3], 1)], 3)
    if form == "dropout":
        mask = twins.indices((n, heads, length, 5), 2)
        attributes.set_dropout(mask.tensor, 2.0)
        keep = 2 * mask.value
    o, stats = graph.sdpa(q.tensor, k.tensor, v.tensor, attributes)
    results = [Twin(o, (scores.softmax(3)[..., :5] * keep) @ v.value), Twin(stats, scores.logsumexp(3, True))]
    return results[: 1 + (form == "stats")]


# Reductions and norms


@step(*REDUCTIONS)
def reduction(twins, graph, x, mode):
    axes = twins.rng.sample(range(-3, 1), 1 if "MUL" in mode else twins.pick(1, 2))
    y = graph.reduction(x.tensor, fe.Reduction_attributes(mode=mode, axes=axes))
    return [both(lambda x, y: x + y, x, Twin(y, REDUCTIONS[mode](x.value, axes, True)))]


@step("softmax", "log_softmax")
def softmax(twins, graph, x, name):
    axis = twins.pick(-1, 1, 2)
    return [Twin(getattr(graph, name)(x.tensor, fe.Softmax_attributes(axis=axis)), getattr(x.value, name)(axis))]


def moments(x, axes, is_centered=True):
    mean = x.mean(axes, True)
    return mean, (x - mean * is_centered).square().mean(axes, True)


def running_statistics(twins, attributes, mean, variance, count):
    """Sets them on the attributes, and returns the values of the next ones."""
    old, momentum = [twins.leaf(mean.shape[1]) for _ in range(2)], twins.leaf(1, scale=0.1)
    attributes.set_previous_running_stats(*tensors(*old, momentum))
    new = mean.flatten(), variance.flatten() * count / max(count - 1, 1)
    return [a.value + momentum.value * (b - a.value) for a, b in zip(old, new, strict=True)]


@step(*(f"{kind}norm{more}" for kind in "layer adalayer rms instance group batch".split() for more in ("", "+all")))
def norm(twins, graph, x, variant):
    """With "+all", the statistics have gradients too, and perhaps epsilon."""
    (n, c, _, w), kind, has_all = x.shape, variant.removesuffix("+all"), "+" in variant
    attributes = getattr(fe, f"{kind.capitalize().replace('Adal', 'AdaL')}_attributes")()
    is_per_channel, groups = kind in ("instancenorm", "groupnorm", "batchnorm"), 2 - c % 2
    shapes = [(c,), (1, c, 1, 1)] if is_per_channel else [(n, 1, 1, w)] if kind == "adalayernorm" else [(w,), (1, w)]
    scale, bias = (twins.leaf(*twins.pick(*shapes)) if twins.pick(1, 1, 1, 0) else None for _ in range(2))
    epsilon = (twins.leaf if has_all and twins.pick(0, 1) else lambda *dims, **k: twins.random(dims, **k))(
        1, scale=0.01, shift=0.25
    )
    attributes.set_epsilon(epsilon.tensor)

    rows = x.value.unflatten(1, (groups, -1)).flatten(2, 3) if kind == "groupnorm" else x.value
    mean, variance = moments(
        rows, (0, 2, 3) if kind == "batchnorm" else (2, 3) if is_per_channel else 3, kind != "rmsnorm"
    )
    inverse = (variance + epsilon.value).rsqrt()
    y = ((rows - mean * (kind != "rmsnorm")) * inverse).reshape(x.value.shape)
    factor, shift = (each and (each.value.reshape(c, 1, 1) if is_per_channel else each.value) for each in (scale, bias))
    y = y * (1 if factor is None else factor) + (0 if shift is None else shift)
    values, operands = [y, mean, inverse], [x, scale, bias]
    if kind == "rmsnorm":
        values, operands = [y, inverse], [x, scale]
        attributes.set_bias(bias.tensor) if bias else None
    if kind == "groupnorm":
        attributes.set_groups(groups)
    if kind == "batchnorm":
        values += running_statistics(twins, attributes, mean, variance, y.numel() // c)
    results = list(map(Twin, getattr(graph, kind)(*tensors(*operands), attributes), values))
    return results if has_all else results[:1]


@step()
def batchnorm_inference(twins, graph, x):
    given = [twins.leaf(x.shape[1]) for _ in range(4)]
    mean, inverse, scale, bias = (each.value[:, None, None] for each in given)
    return [Twin(graph.batchnorm_inference(*tensors(x, *given)), (x.value - mean) * inverse * scale + bias)]


@step()
def bn_finalize(twins, graph, x):
    (n, c, h, w), attributes = x.shape, fe.BN_finalize_attributes()
    scale, bias, (mean, variance) = twins.leaf(c), twins.leaf(1, c, 1, 1), moments(x.value, (0, 2, 3))
    running = running_statistics(twins, attributes, mean, variance, twins.actual(n * h * w))
    results = graph.bn_finalize(*graph.genstats(x.tensor), scale.tensor, bias.tensor, 0.25, n * h * w, attributes)
    factor = (inverse := (variance + 0.25).rsqrt()) * scale.value[:, None, None]
    factor, shift, *others = map(Twin, results, [factor, bias.value - mean * factor, mean, inverse, *running])
    return [both(lambda x, a, b: x * a + b, x, factor, shift), *others]


# Moving elements


@step()
def views(twins, graph, x):
    n, c, h, w = x.shape
    y = graph.broadcast(
        x.tensor.permute(0, 3, 1, 2).reshape(n, w, c * h), fe.Broadcast_attributes(dim=(2, n, w, c * h))
    )
    value = x.value.permute(0, 3, 1, 2).flatten(2).expand(2, -1, -1, -1)
    return [both(lambda y: y.permute(1, 2, 3, 0), Twin(y, value))]


@step()
def slices(twins, graph, x):
    keys = [(..., slice(1, None, 2)), (..., slice(-2, None)), (..., slice(2)), (slice(-1, None), 0, slice(None, 3))]
    keys += [(..., slice(1, 3)), (slice(None, None, 2), None, slice(1, None))]
    return [
        x,
        *(both(lambda x, key=key: x[key], x) for key in twins.rng.sample(keys, 4)),
        Twin(x.tensor[:, ::-1], x.value.flip(1)),
    ]


@step()
def concatenate(twins, graph, x):
    axis = twins.pick(0, 1, 2, 3)
    parts = [x, twins.leaf(*x.shape[:axis], 2, *x.shape[axis + 1 :]), x]
    y = graph.concatenate(tensors(*parts), fe.Concatenate_attributes(axis=axis))
    return [Twin(y, torch.cat([part.value for part in parts], axis))]


@step("value", "edge")
def padding(twins, graph, x, form):
    attributes = fe.Pad_attributes(pre_padding=(2, 0), post_padding=(1, 3))
    if form == "edge":
        attributes.set_padding_mode(fe.PaddingMode_t.EDGE_VAL_PAD)
        return [Twin(graph.pad(x.tensor, attributes), edge_padded(x.value, (2, 0), (1, 3)))]
    return [Twin(graph.pad(x.tensor, attributes.set_value(0.5)), pad(x.value, (2, 0), (1, 3), 0.5))]


@step(*POOLING_MODES)
def pool(twins, graph, x, mode):
    settings = window_settings(twins) | {"window": [3, 3]}
    x = both(lambda a, b: a + b, x, twins.random(x.shape))  # without ties
    y, _ = graph.resample(x.tensor, fe.Resample_attributes(resampling_mode=mode, **settings))
    return [Twin(y, pool_reference(x.value, mode, **settings)[0])]


@step("nearest", "bilinear")
def resize(twins, graph, x, mode):
    size = (2 * x.shape[2], 4)
    y, _ = graph.resample(x.tensor, fe.Resample_attributes(resampling_mode=mode, size=size))
    return [Twin(y, F.interpolate(x.value, twins.actual(size), mode=mode))]


@step()
def gather(twins, graph, x):
    return [both(lambda x, i: x[:, :, i], x, twins.indices((6,), x.shape[2]))]


@step()
def gather_backward(twins, graph, x):
    i, dims = twins.indices(x.shape[3:], 3), (*x.shape[:3], 3)
    y = graph.gather_backward(x.tensor, i.tensor, fe.Gather_attributes(axis=3)).set_dim(dims)
    return [Twin(y, x.value.new_zeros(twins.actual(dims)).index_add(3, i.value, x.value))]


@step(*fe.MoeGroupedMatmulMode_t.__members__, "bwd")
def experts(twins, graph, x, mode):
    """Two sets of groups for two experts. One row is in no group, and routing drops another."""
    picked = twins.indices((6,), x.shape[2])
    rows, starts = both(lambda x, i: x[0, 0][i], x, picked), twins.given((4,), torch.tensor([1, 2, 2, 4]))
    groups, other = torch.tensor([-1, 0, 2, 2, 3, 3]), twins.leaf(*((6, 3) if mode == "bwd" else (2, x.shape[3], 3)))
    if mode == "bwd":
        value = torch.stack([rows.value[groups == n].T @ other.value[groups == n] for n in range(4)])
        return [Twin(graph.moe_grouped_matmul_bwd(other.tensor, rows.tensor, starts.tensor)[None], value[None])]
    index, ks = (twins.given((6,), torch.tensor(each)) for each in ([2, 2, -1, 1, 0, 0], [0, 1, 0, 1, 0, 1]))
    scores = twins.leaf(3, 2) if mode == "COMBINE" else None
    attributes = fe.Moe_grouped_matmul_attributes(mode=fe.MoeGroupedMatmulMode_t[mode], top_k=2)
    routing = [*[index.tensor, ks.tensor][: len(attributes.routing)], None, None][:2]
    y = graph.moe_grouped_matmul(
        rows.tensor, other.tensor, starts.tensor, *routing, attributes, scores and scores.tensor
    )
    given = rows.value[index.value] if mode == "GATHER" else rows.value
    value = (given[:, None] @ other.value[groups % 2])[:, 0] * (groups >= 0)[:, None]
    if len(attributes.routing) > 1:
        value = F.pad(value, (0, 0, 0, 1))[[4, 5, 6, 3, 0, 1]]
    value = (value.view(3, 2, 3) * scores.value[..., None]).sum(1) if scores else value
    return [Twin(y[None, None], value[None, None])]


@step()
def gather_elements(twins, graph, x):
    i = twins.indices((*x.shape[:2], 3, x.shape[3]), x.shape[2])
    return [Twin(graph.gather_elements(x.tensor, i.tensor, fe.Gather_attributes(axis=2)), x.value.gather(2, i.value))]


@step()
def index(twins, graph, x):
    return [both(lambda x, i, j: x[:, i, j], x, twins.indices((2, 1), x.shape[1]), twins.indices((5,), x.shape[2]))]


@step(*(f"{kind}{more}" for kind in ("scatter", "scatter_elements", "index_put") for more in ("", "+")))
def scatters(twins, graph, x, variant):
    """With "+" it accumulates, and an index repeats."""
    kind, accumulates, (n, c, h, w) = variant.rstrip("+"), "+" in variant, x.shape
    i = twins.given((2,), torch.tensor([w - 1, w - 1 if accumulates else 0]))
    updates = twins.leaf(*twins.pick((n, c, h, 2), (h, 2), (1,)))
    spread, attributes = updates.value.expand(*x.value.shape[:3], 2), fe.Scatter_attributes(axis=3)
    if kind == "index_put":
        indices, attributes = [i.tensor], fe.Index_put_attributes(axes=[3])
    else:
        indices = (
            i.tensor if kind == "scatter" else graph.broadcast(i.tensor, fe.Broadcast_attributes(dim=(n, c, h, 2)))
        )
    y = getattr(graph, kind)(x.tensor, indices, updates.tensor, attributes.set_accumulate(accumulates))
    return [Twin(y, (torch.index_add if accumulates else torch.index_copy)(x.value, 3, i.value, spread))]


@step()
def cumsum(twins, graph, x):
    axis, reverse, exclusive = twins.pick(1, 2, -1), twins.pick(False, True), twins.pick(False, True)
    y = x.value.flip(axis).cumsum(axis).flip(axis) if reverse else x.value.cumsum(axis)
    attributes = fe.Cumsum_attributes(axis=axis, reverse=reverse, exclusive=exclusive)
    return [Twin(graph.cumsum(x.tensor, attributes), y - x.value * exclusive)]


@step("sort", "topk")
def ranking(twins, graph, x, kind):
    x = both(lambda a, b: a + b, x, twins.random(x.shape))  # without ties
    if kind == "sort":
        return [Twin(graph.sort(x.tensor, fe.Sort_attributes(axis=2))[0], x.value.sort(2).values)]
    return [Twin(graph.topk(x.tensor, fe.Topk_attributes(k=2))[0], x.value.topk(2).values)]


# Language models


@step("rope", "rope_backward")
def rope(twins, graph, x, kind):
    w, trailing, interleaved = x.shape[3], twins.pick(False, True), twins.pick(False, True)
    half = twins.pick(1, w // 2)
    cos, sin, start = twins.leaf(x.shape[2], half), twins.leaf(half), (w - 2 * half) * trailing
    first = start + torch.arange(half) * (1 + interleaved)
    second, s = first + (1 if interleaved else half), sin.value * (1 if kind == "rope" else -1)
    a, b, y = x.value[..., first], x.value[..., second], x.value.clone()
    y[..., first], y[..., second] = a * cos.value - b * s, b * cos.value + a * s
    attributes = fe.Rope_attributes(rope_dim=2 * half, trailing=trailing, interleaved=interleaved, output_scale=0.5)
    return [Twin(getattr(graph, kind)(*tensors(x, cos, sin), attributes), y * 0.5)]


@step("block_scale_dequantize")
def dequantized(twins, graph, x, kind):
    (_, c, _, w), block = x.shape, twins.pick(2, 3)
    operands = [twins.leaf(twins.pick(c, 1), 1, -(-w // block)) for _ in range(twins.pick(1, 2))]
    scale, *zero = (each.value.repeat_interleave(block, 2)[..., :w] for each in operands)
    attributes = fe.Block_scale_dequantize_attributes().set_block_size(block)
    y = graph.block_scale_dequantize(*tensors(x, *operands), attributes=attributes)
    return [Twin(y, (x.value - sum(zero)) * scale)]


@step("causal_conv1d", "causal_conv1d_update")
def causal(twins, graph, x, kind):
    (n, c, h, w), is_silu = x.shape, twins.pick(False, True)
    rows = Twin(x.tensor.reshape(n, c, h * w), x.value.flatten(2))
    weight, bias = twins.leaf(c, 3, scale=0.5), twins.leaf(c) if twins.pick(0, 1) else None
    state = [twins.leaf(n, c, 4)] if "update" in kind else []
    whole = torch.cat([state[0].value if state else rows.value.new_zeros(*rows.value.shape[:2], 4), rows.value], 2)
    y = F.conv1d(whole[..., 2:], weight.value[:, None], bias and bias.value, groups=c)
    attributes = fe.Causal_conv1d_attributes(activation="silu" if is_silu else "identity")
    results = getattr(graph, kind)(*tensors(rows, *state, weight, bias), attributes)
    result, *following = results if state else [results]
    y = (F.silu(y) if is_silu else y).reshape(x.value.shape)
    return [Twin(result.reshape(x.shape), y), *(Twin(each, whole[..., -4:]) for each in following)]


@step(*(f"{kind}-{how}" for kind in ("plain", "linear") for how in ("mean", "sum", "none")))
def cross_entropy(twins, graph, x, variant):
    (kind, reduction), w = variant.split("-"), x.shape[3]
    labels, settings = (
        twins.indices(x.shape[:3], w),
        dict(reduction=reduction, ignore_index=w - 1, label_smoothing=0.25),
    )
    labels.value.view(-1)[0] = 0  # so that one counts
    if kind == "plain":
        loss, logits = graph.cross_entropy(*tensors(x, labels), fe.Cross_entropy_attributes(**settings)), x.value
    else:
        weight, bias = twins.leaf(w + 1, w, scale=0.4), twins.leaf(w + 1) if twins.pick(0, 1) else None
        attributes = fe.Linear_cross_entropy_attributes(stored_bytes=twins.pick(2000, 2**20), **settings)
        loss, *_ = graph.linear_cross_entropy(*tensors(x, weight, bias, labels), attributes)
        logits = F.linear(x.value, weight.value, bias and bias.value)
    return [x, Twin(loss, torch.atleast_1d(F.cross_entropy(logits.movedim(3, 1), labels.value, **settings)))]


def is_suitable(x):
    """Whether every step can take it."""
    return is_fixed(x.shape[1], x.shape[3]) and x.shape[3] > 1 and x.value.numel() < 3000 and x.value.abs().max() < 20
