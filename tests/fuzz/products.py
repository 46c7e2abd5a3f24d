"""Adds matmuls, convolutions and attention to a case."""

import math

import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.backends.algorithms.fft import LEAST_TAPS
from frontend.ir.sizes import gcd
from tests.fuzz.bounds import FLOATS, FP8, TORCH_TYPES, Bound, largest, summed
from tests.fuzz.moving import transposed, windows
from tests.helpers import TRANSFORM_EPSILONS, channels_last, column_major, configure, conv_reference, row_major

FP8_EPSILON, TF32_EPSILON = 2.0**-12, 2.0**-10  # of the tensor cores' sums, and of their operands
IMAGES, MATRICES = [channels_last] * 3 + [row_major], [row_major, row_major, column_major]


def is_usual(case, known):
    """Tensor cores take no mixed types, so those should be rare."""
    return known.dtype is case.dtype or case.chance(0.2)


def multiplied(case, tensor, function, *operands, may_be_transformed=False):
    arithmetic, epsilon, *bounds = case.computing(*operands)
    is_fp8 = arithmetic is Type.FLOAT and all(operand.dtype in FP8 for operand in operands)
    if case.allows_tf32 and arithmetic is Type.FLOAT:
        bounds = [bound if bound.is_whole else bound.widened(TF32_EPSILON * bound.size) for bound in bounds]
    bound = summed(function, *bounds, epsilon=FP8_EPSILON if is_fp8 else epsilon)
    if may_be_transformed:
        reaches = [operand.size + operand.error for operand in bounds]
        scale = max(largest(function(*reaches)), math.prod(map(largest, reaches)))
        bound = bound.widened(TRANSFORM_EPSILONS * epsilon * scale)
    dtype = Type.FLOAT if TORCH_TYPES[case.dtype].itemsize == 1 and case.chance(0.6) else None
    case.result(tensor, bound, arithmetic, dtype)


def matmul(case):
    side = 2 * math.sqrt(case.elements)
    batch, (m, k) = (
        case.pick((), (1,), (1,), (case.batch(3),), (2, 2)),
        (case.extent(side, 0.7), case.extent(side, 0.3)),
    )
    a = case.operand((*batch, m, k), lambda known: len(known.shape) > 1 and is_usual(case, known), layout=MATRICES)
    *batch, m, k = a.shape
    batch = case.broadcastable(batch) if batch else case.pick((), (2,))
    n = case.extent(max(1, 4 * case.elements / max(case.typical(*batch, k), case.typical(*a.shape[:-1]))), 0.3)
    b = case.shaped((*batch, k, n), layout=MATRICES)
    multiplied(case, a.tensor @ b.tensor, torch.matmul, a, b)


def large_windows(case, rank):
    """Filters that FFT takes, with enough padding for an input of any size."""
    window = [case.pick(*[(16, 17, 31, 70), (4, 5, 9), (3, 3, 4)][rank - 1]) for _ in range(rank)]
    pre = [case.pick(0, size // 2, size - 1, size + 1) for size in window]
    post = [max(size - 1 - before, case.pick(0, 0, 3)) for size, before in zip(window, pre, strict=True)]
    return dict(window=window, stride=[1] * rank, dilation=[1] * rank, pre_padding=pre, post_padding=post)


def convolution(case):
    kind, rank = case.pick("fprop", "fprop", "dgrad", "wgrad"), case.pick(1, 2, 2, 2, 2, 3)
    groups = case.pick(1, 1, 1, 1, 2, 3, 8, 16, 17)
    channels = case.pick(1, 1, 2, 4, 8) if groups >= 8 else case.size(math.sqrt(case.elements) / groups)
    batch = case.batch(1, 2, 3)
    side = (2 * case.elements / case.typical(batch, groups, channels)) ** (1 / rank)
    shape = (batch, groups * channels, *(case.extent(max(1, min(side, 130)), 0.8 / rank) for _ in range(rank)))
    x = (
        None
        if kind == "dgrad"
        else case.operand(shape, lambda known: 3 <= len(known.shape) <= 5 and is_usual(case, known), layout=IMAGES)
    )
    shape = x.shape if x else shape
    groups = gcd(groups, shape[1])
    channels, settings = shape[1] // groups, windows(case, shape[2:])
    if case.allows_transforms and case.chance(0.4):
        settings = large_windows(case, len(shape) - 2)
    elif len(shape) == 4 and case.chance(0.8 if case.allows_transforms else 0.2):
        settings = dict(window=[3, 3], stride=[1, 1], dilation=[1, 1], pre_padding=[1, 1], post_padding=[1, 1])
    window, is_flipped = settings.pop("window"), case.chance(0.2)
    most = case.elements * min(2 / case.typical(shape[0], groups, *shape[2:]), 8 / case.typical(shape[1], *window))
    is_narrow = groups >= 8 and case.typical(channels) <= 8
    w_shape = (groups * (channels if is_narrow else case.size(max(1, most))), channels, *window)
    mode = fe.ConvolutionMode_t.CONVOLUTION if is_flipped else fe.ConvolutionMode_t.CROSS_CORRELATION
    attributes = configure(fe.Conv_attributes(), convolution_mode=mode, **settings)

    def forward(x, w):
        return conv_reference(x, w.flip(*range(2, w.ndim)) if is_flipped else w, **settings)

    # Whether padding is multiplied is open, so only an operand that never meets any may hold infinities.
    no_x, no_w = (torch.zeros(case.actual(dims), dtype=torch.float64) for dims in (shape, w_shape))
    y_shape = case.shape_after(lambda graph, x, w: graph.conv_fprop(x, w, attributes), shape, w_shape)
    w = None if kind == "wgrad" else case.shaped(w_shape, finite=True, layout=IMAGES)
    if kind == "fprop":
        y, function, operands = case.graph.conv_fprop(x.tensor, w.tensor, attributes), forward, (x, w)
    elif kind == "dgrad":
        operands = dy, _ = case.shaped(y_shape, layout=IMAGES), w
        y = case.graph.conv_dgrad(dy.tensor, w.tensor, attributes).set_dim(shape)
        function = lambda dy, w: transposed(lambda x: forward(x, w), no_x)(dy)  # noqa: E731
    else:
        operands = dy, _ = case.shaped(y_shape, finite=True, layout=IMAGES), x
        y = case.graph.conv_wgrad(dy.tensor, x.tensor, attributes).set_dim(w_shape)
        function = lambda dy, x: transposed(lambda w: forward(x, w), no_w)(dy)  # noqa: E731
    may_be_transformed = case.allows_transforms and (window == [3, 3] or math.prod(window) >= LEAST_TAPS)
    multiplied(case, y, function, *operands, may_be_transformed=may_be_transformed)


def attention(case):
    """tests/ops/attention_cases.py draws from all of the options. Here it meets other nodes, types and layouts."""
    is_fp8 = case.chance(0.2)
    dtype = case.pick(*FP8) if is_fp8 else case.dtype if case.dtype in FLOATS else Type.HALF
    needs = {"exact": True, "finite": True, "dtype": dtype, "layout": [row_major]}
    side = math.sqrt(case.elements)
    shape = (case.batch(1, 2), case.pick(1, 2, 4), case.extent(side, 0.7), case.pick(8, 16, 32, 64, 128, case.size(72)))

    def operand(shape, fits=None):
        def suits(known):
            is_shaped = known.dtype in (FP8 if is_fp8 else FLOATS) and (fits or shape.__eq__)(known.shape)
            return is_shaped and case.allows(largest(known.bound.size) <= 8)

        return case.operand(shape, suits, **needs)

    q = operand(
        shape, lambda dims: len(dims) == 4 and case.typical(*dims[:3]) <= 8 * side and case.typical(dims[3]) <= 257
    )
    batch, heads, queries, size = q.shape
    keys, shared = case.extent(2 * side, 0.7), case.pick(1, gcd(heads, 2), heads)
    k, v = (operand((batch, shared, keys, n)) for n in (size, case.pick(size, size, case.size(72))))
    scale, settings, declared = 2.0 ** -case.typical(size).bit_length(), {}, (batch, heads, queries, keys)
    batch, heads, queries, keys, size = case.actual((*declared, size))
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    visible = torch.ones(batch, 1, queries, keys, dtype=torch.bool)
    if case.chance(0.4):
        settings["causal_mask"], visible = True, visible & (column <= row)
    if case.chance(0.2):
        settings["sliding_window_length"] = reach = case.size(case.typical(declared[3]))
        visible = visible & (column > row - reach)
    for name, places, most in (("q", row, queries), ("kv", column, keys)) if case.chance(0.3) else ():
        lengths = case.input(case.numbers().integers(0, most + 1, (batch, 1, 1, 1)), Type.INT32, (declared[0], 1, 1, 1))
        settings[f"seq_len_{name}"], visible = lengths.tensor, visible & (places < lengths.bound.value)
    bias = case.integers(case.broadcastable(declared), dtype) if case.chance(0.2) else None
    settings |= {"attn_scale": scale} | ({"bias": bias.tensor} if bias else {})

    arithmetic, epsilon, *bounds = case.computing(q, k, v)
    queried, keyed, valued = (x.value.repeat_interleave(heads // x.value.shape[1], 1) for x in bounds)
    scores = (queried @ keyed.mT * scale + (bias.bound.value if bias else 0)).where(visible, -math.inf)
    noise = epsilon * (keys + 8 + (size + 8) * scale * largest(queried.abs() @ keyed.abs().mT))
    stats = scores.logsumexp(3, keepdim=True)
    weights = (scores - stats).exp().where(visible, 0)
    # Tensor cores round the weights and their gradients to 16 bits, and the least of those to nothing.
    is_narrow = arithmetic is Type.FLOAT and TORCH_TYPES[q.dtype].itemsize <= 2
    narrow = torch.bfloat16 if Type.BFLOAT16 in (dtype, q.dtype, k.dtype, v.dtype) else torch.float16
    relative = 4 * noise + is_narrow * torch.finfo(narrow).eps + 2**-9 * case.allows_tf32
    least = 2.0**-24 if is_narrow else 2.0**-120
    if is_fp8:  # which rounds them to FP8 on every engine, after a scale of 32 or more
        relative, least = relative + max(torch.finfo(TORCH_TYPES[x]).eps for x in (dtype, q.dtype)) * 0.6, 2.0**-14

    def product(left, right, left_size=None):
        reach = relative * (left.abs() if left_size is None else left_size) + least
        return left @ right, reach @ right.abs()

    if case.chance(0.65):
        attributes = configure(fe.SDPA_attributes(), generate_stats=case.chance(0.5), **settings)
        arguments = q.tensor, k.tensor, v.tensor, *[0.5, 2, 4, 0.125, 8, 0.25] * is_fp8, attributes
        o, statistics, *_ = (case.graph.sdpa_fp8 if is_fp8 else case.graph.sdpa)(*arguments)
        if statistics is not None:
            case.result(statistics, Bound.around(stats, relative * (1 + stats.abs())), arithmetic, arithmetic)
        return case.result(o, Bound.around(*product(weights, valued)), arithmetic, case.pick(dtype, dtype, None))

    o = case.input(weights @ valued, dtype, (*declared[:3], v.shape[3]))
    statistics = case.input(stats, arithmetic, (*declared[:3], 1))
    do = case.integers(o.shape, dtype, layout=[row_major])
    outer, terms = do.bound.value, o.bound.value * do.bound.value
    change = weights * (outer @ valued.mT - terms.sum(3, keepdim=True)) * scale
    reach = weights * (outer.abs() @ valued.abs().mT + terms.abs().sum(3, keepdim=True)) * scale
    relative += epsilon * queries * heads
    expected = [product(change, keyed, reach), product(change.mT, queried, reach.mT), product(weights.mT, outer)]
    tensors = (x.tensor for x in (q, k, v, o, do, statistics))
    scales = [0.5, 2, 4, 4, 0.25, 1 / 32, 1 / 32, 32, 0.5, 2, 4, 32] * is_fp8  # which cancel, as do those above
    case.require(not is_fp8 or largest(change) <= 448 / 32)
    method = case.graph.sdpa_fp8_backward if is_fp8 else case.graph.sdpa_backward
    gradients = method(*tensors, *scales, configure(fe.SDPA_backward_attributes(), **settings))[:3]
    for tensor, x, parts in zip(gradients, (q, k, v), expected, strict=True):
        own = case.actual(x.shape[1])
        merged = (part.unflatten(1, (own, heads // own)).sum(2) for part in parts)
        case.result(tensor, Bound.around(*merged), arithmetic, case.pick(dtype, dtype, None))
