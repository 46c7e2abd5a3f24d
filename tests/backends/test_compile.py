"""Kernels compile for each architecture without spills, stack frames or ptxas's performance notes."""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import ml_dtypes
import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.driver.nvrtc import _headers, compile_source
from tests.helpers import Net, bfloat16, channels_last, column_major, row_major
from tests.passes.test_fusion import KERNELS, declare

pytestmark = pytest.mark.nvrtc
ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]


def conv(x, w, layout=channels_last, **settings):
    def outputs(net):
        y = net.conv(declare(net, x, layout), declare(net, w, layout), **settings)
        return [net.graph.relu(y + declare(net, (1, w[0], 1, 1)) + declare(net, y.get_dim(), layout))]

    return outputs


def pooled(net):
    def layer(x, w, stride, window, padding):
        image, weights = declare(net, x, channels_last), declare(net, w, channels_last)
        y = net.graph.relu(net.conv(image, weights, stride=[stride] * 2, padding=[w[-1] // 2] * 2))
        return net.pool(y, window=[window] * 2, stride=[2, 2], pre_padding=[padding] * 2, post_padding=[padding] * 2)[0]

    return [layer((16, 3, 224, 224), (64, 3, 7, 7), 2, 3, 1), layer((16, 128, 56, 56), (128, 128, 3, 3), 1, 2, 0)]


def gradients(net):
    shapes = (32, 128, 14, 14), (128, 64, 3, 3), (32, 64, 27, 27)
    dy, w, x = (declare(net, shape, channels_last) for shape in shapes)
    settings = {"stride": [2, 2], "padding": [1, 1]}
    return [net.dgrad(dy, w, **settings), net.wgrad(dy, x, **settings).set_dim(w.get_dim())]


def sliding_wgrad(net):
    dy, x = (declare(net, (64, 64, 56, 56), channels_last) for _ in range(2))
    return [net.wgrad(dy, x, padding=[1, 1]).set_dim((64, 64, 3, 3))]


def depthwise_wgrad(net):
    dy, x = (declare(net, (32, 96, 56, 56), channels_last) for _ in range(2))
    return [net.wgrad(dy, x, padding=[1, 1]).set_dim((96, 1, 3, 3))]


def odd_matmul(net):
    product = declare(net, (1, 2048, 512)) @ declare(net, (1, 512, 3071), column_major)
    return [product + declare(net, (1, 1, 3071)) + declare(net, (1, 2048, 3071))]


def matmul(net):
    product = declare(net, (1, 2048, 512)) @ declare(net, (1, 512, 3072), column_major)
    return [net.graph.gelu(product * 0.01)]


def tf32(net):
    net.graph.set_allow_tf32(True)
    return matmul(net)


def rows(net):
    outputs = []
    for shape in [(2048, 333), (2047, 4097), (2048, 8192), (2047, 50257)]:  # an odd count ends inside a vector
        x, scale = declare(net, shape), declare(net, (1, shape[1]))
        outputs.append(net.graph.layernorm(x, scale, scale, fe.Layernorm_attributes())[0])
        outputs.append(net.graph.softmax(declare(net, shape), fe.Softmax_attributes()))
    return outputs


def norms_backward(net):
    layer = (declare(net, shape) for shape in [(8192, 1024), (8192, 1024), (1, 1024)])
    batch = (declare(net, shape, channels_last) for shape in [(32, 64, 28, 28), (32, 64, 28, 28), (1, 64, 1, 1)])
    return [
        *net.graph.layernorm_backward(*layer, fe.Layernorm_backward_attributes()),
        *net.graph.batchnorm_backward(*batch, fe.Batchnorm_backward_attributes()),
    ]


def attention(size, kv_heads, queries=2048):
    def outputs(net):
        q, do = (declare(net, (4, 16, queries, size)) for _ in range(2))
        k, v = (declare(net, (4, kv_heads, 2048, size)) for _ in range(2))
        o, stats = net.graph.sdpa(q, k, v, fe.SDPA_attributes().set_generate_stats(True).set_causal_mask(queries > 1))
        backward = fe.SDPA_backward_attributes().set_causal_mask(True)
        return [o, *(net.graph.sdpa_backward(q, k, v, o, do, stats, backward) if queries > 1 else ())]

    return outputs


def experts(net):
    x, w, dy = (declare(net, shape) for shape in [(8192, 1024), (16, 1024, 2048), (8192, 2048)])
    offsets, attributes = declare(net, (16,)).set_data_type(fe.DataType_t.INT32), fe.Moe_grouped_matmul_attributes()
    y = net.graph.moe_grouped_matmul(x, w, offsets, None, None, attributes)
    return [net.graph.swish(y) * dy, net.graph.moe_grouped_matmul_bwd(dy, x, offsets, attributes)]


def indexing(net):
    def integers(*shape):
        return declare(net, shape).set_data_type(fe.DataType_t.INT64)

    graph, cache, logits = net.graph, declare(net, (4, 8, 2048, 128)), declare(net, (64, 50257))
    adding = fe.Scatter_attributes(axis=1, accumulate=True)
    return [
        graph.scatter(cache, integers(1), declare(net, (4, 8, 1, 128)), fe.Scatter_attributes(axis=2)),
        graph.scatter_elements(logits, integers(64, 100), 1, adding),
        graph.index(cache, [integers(9, 1), integers(7)], fe.Index_attributes(axes=[0, 2])),
        *(graph.cumsum(x, fe.Cumsum_attributes(axis=axis)) for x, axis in [(logits, 1), (integers(64, 999), 0)]),
        graph.argmax(logits, fe.Argmax_attributes()),
        *graph.topk(logits, fe.Topk_attributes(k=50)),
    ]


def integer_functions(net):
    a, b, x = declare(net, (4096,)), declare(net, (4096,)), declare(net, (4096,)).set_data_type(fe.DataType_t.FLOAT)
    graph = net.graph
    return [(a // b ^ a % b) << (~a >> b), graph.sign(graph.round(x) // graph.trunc(x) % x), graph.sign(a)]


def quantized_weights(net):
    def product(rows, n, k, codes, block, *types):
        shapes = [(n, k), *[(n, k // block)] * len(types)]
        operands = (
            declare(net, shape).set_data_type(each) for shape, each in zip(shapes, (codes, *types), strict=True)
        )
        return declare(net, (rows, k)) @ net.graph.block_scale_dequantize(*operands).mT

    return [
        product(16, 14336, 4096, "INT8", 4096, "BFLOAT16"),
        product(1, 4096, 14336, "FP8_E4M3", 128, "FLOAT"),
        product(16, 14336, 4096, "UINT4", 128, "BFLOAT16", "UINT8"),
        product(32, 4096, 4096, "FP4_E2M1", 16, "FP8_E4M3"),
    ]


def scaled_products(net):
    def operand(rows, scales):
        codes, scale = declare(net, (rows, 4096)).set_data_type("FP8_E4M3"), declare(net, scales).set_data_type("FLOAT")
        return net.graph.block_scale_dequantize(codes, scale)

    pairs = [((4096, 1), (4096, 1)), ((4096, 32), (32, 32)), ((4096, 32), (4096, 32))]
    return [operand(4096, a) @ operand(4096, b).mT + declare(net, (4096,)) for a, b in pairs]


def grouped_heads(net):
    x, cos, sin = (declare(net, shape) for shape in [(2, 2048, 2048), (2048, 32), (2048, 32)])
    q, k, v = ((x @ declare(net, (2048, n), column_major)).reshape(2, 2048, -1, 64) for n in (2048, 512, 512))
    return [*(net.graph.rope(y.permute(0, 2, 1, 3), cos, sin, fe.Rope_attributes()) for y in (q, k)), v]


# The type, the graph, and the engine that it must use, if any.
CASES = {
    "3x3": (np.float16, conv((64, 128, 28, 28), (128, 128, 3, 3), padding=[1, 1]), None),
    "1x1": (bfloat16, conv((64, 256, 14, 14), (1024, 256, 1, 1)), None),
    "320 filters": (np.float16, conv((8, 320, 64, 64), (320, 320, 3, 3), padding=[1, 1]), None),
    "stem": (np.float16, conv((16, 3, 224, 224), (64, 3, 7, 7), stride=[2, 2], padding=[3, 3]), None),
    "depthwise": (np.float16, conv((32, 96, 56, 56), (96, 1, 3, 3), padding=[1, 1]), "narrow_groups"),
    "depthwise 7x7": (bfloat16, conv((64, 96, 56, 56), (96, 1, 7, 7), padding=[3, 3]), "narrow_groups"),
    "strips": (np.float16, conv((32, 100, 56, 56), (100, 1, 3, 3), padding=[1, 1]), "narrow_groups"),
    "fma": (np.float32, conv((16, 64, 28, 28), (128, 64, 3, 3), row_major), "implicit_gemm_fma"),
    "winograd": (np.float32, conv((16, 64, 28, 28), (128, 64, 3, 3)), "winograd"),
    "fft": (np.float16, conv((16, 64, 28, 28), (64, 1, 13, 13), row_major, padding=[6, 6]), "fft"),
    "sliding wgrad": (np.float16, sliding_wgrad, None),
    "planar": (np.float32, conv((16, 3, 99, 99), (32, 3, 5, 5), row_major), "narrow_groups"),
    "explicit": (np.float16, conv((4, 64, 14, 14), (128, 64, 3, 3)), "explicit_gemm"),
    "direct": (np.float32, conv((4, 6, 14, 14), (10, 6, 3, 3)), "direct"),
    "pooled": (np.float16, pooled, None),
    "gradients": (np.float16, gradients, None),
    "depthwise wgrad": (np.float16, depthwise_wgrad, "narrow_groups"),
    "odd matmul": (np.float16, odd_matmul, None),
    "matmul": (bfloat16, matmul, None),
    "float matmul": (np.float32, odd_matmul, "implicit_gemm_fma"),
    "tf32": (np.float32, tf32, None),
    "int8": (np.int8, matmul, None),
    "fp8": (ml_dtypes.float8_e4m3fn, matmul, None),
    "double": (np.float64, lambda net: [declare(net, (1, 512, 512)) @ declare(net, (1, 512, 512))], None),
    "rows": (bfloat16, rows, None),
    "attention 64": (np.float16, attention(64, 16), None),
    "attention 128": (bfloat16, attention(128, 4), None),
    "attention 256": (bfloat16, attention(256, 16), None),
    "decoding": (bfloat16, attention(128, 2, queries=1), None),
    "quantized weights": (bfloat16, quantized_weights, None),
    "scaled products": (bfloat16, scaled_products, None),
    "experts": (bfloat16, experts, None),
    "indexing": (bfloat16, indexing, None),
    "integer functions": (np.int64, integer_functions, None),
    "norms backward": (bfloat16, norms_backward, None),
    **{outputs.__name__: (np.float16, outputs, None) for outputs in KERNELS},
    "grouped heads": (bfloat16, grouped_heads, None),
}


@functools.cache
def report_of(source, target):
    """ptxas's report. It is cached, as several cases share kernels."""
    return compile_source(source, target)[1]


def best_plan(name, architecture):
    dtype, outputs, engine = CASES[name]
    net = Net(dtype)
    for tensor in outputs(net):
        tensor.set_output(True)
    if engine:
        net.graph.select_engines([engine])
    return net.graph.build_operation_graph(fe.create_handle(architecture)).compilation.plan()


def architectures_for(number, name):
    """All architectures but Hopper share their engines, so they take turns: compiling is much of the tests' time."""
    others = [each for each in ARCHITECTURES if each != "sm_90"]
    is_all = "fp8" in name or os.environ.get("FRONTEND_TEST_ARCHITECTURES") == "all"
    return ["sm_90", *(others if is_all else others[number % (2 * len(others)) :][:1])]


@pytest.mark.parametrize(
    ("name", "architecture"), [(name, each) for n, name in enumerate(CASES) for each in architectures_for(n, name)]
)
def test_compiles_cleanly(name, architecture):
    plan = best_plan(name, architecture)
    for source in {kernel.source for kernel in plan.all_kernels}:
        report = report_of(source, plan.target)
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 3, report
        assert not re.search(r"warning|performance", report, re.IGNORECASE), report


def test_no_asynchronous_copy_has_a_cache_hint():
    """The ptxas of CUDA 13 can give one an odd descriptor register, and the kernel then traps."""
    assert not [name for name, text in dict(_headers()).items() if re.search(r"cp\.async\.c[ag]\S*cache_hint", text)]


def test_wgmma_is_not_serialized():
    """CI also runs this with NVRTC 12.8, the oldest supported version, which serializes wgmma most readily."""
    plans = [best_plan(name, "sm_90") for name in CASES]
    sources = {kernel.source: kernel.name for plan in plans for kernel in plan.all_kernels if "WGMMA" in kernel.source}
    assert {"matmul_wgmma", "conv_fprop_wgmma", "conv_dgrad_wgmma", "conv_wgrad_wgmma"} < set(sources.values())
    reports = ThreadPoolExecutor().map(report_of, sources, repeat(plans[0].target))
    for name, report in zip(sources.values(), reports, strict=True):
        assert "serialized" not in report and " 0 bytes spill stores" in report, f"{name}: {report}"
