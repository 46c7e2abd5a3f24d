"""FP8 attention through the drop-in. tests/ops/test_attention_fp8.py checks its rounding."""

import torch

from .test_cudnn import FLOAT, declared, new_graph, run

E4M3 = torch.float8_e4m3fn


def assert_within_rounding(actual, expected):
    assert (actual.double() - expected).norm() < 2**-4 * expected.norm()


def test_both_passes_take_their_scales_and_bounds_by_cudnns_names(device):
    torch.manual_seed(0)
    stored = [(torch.randn(1, 2, 24, 16) * scale).to(E4M3) for scale in (2, 4, 8, 16)]
    q, k, v, do = ((x.double() / scale).requires_grad_() for x, scale in zip(stored, (2, 4, 8, 16), strict=True))
    scores = (q @ k.mT / 4).masked_fill(~torch.ones(24, 24).tril(1).triu(-4).bool(), -torch.inf)
    o = scores.softmax(3) @ v
    settings = {"attn_scale": 0.25, "left_bound": 5, "right_bound": 1}

    def call(method, arrays, numbers, **more):
        graph = new_graph()
        feeds = declared(graph, *arrays)
        scales = {name: graph.tensor([1] * 4, None, FLOAT) for name in numbers}
        outputs = getattr(graph, method)(*feeds, **scales, **settings, **more)
        feeds |= {scales[name]: torch.full([1] * 4, float(number)) for name, number in numbers.items()}
        return run(graph, feeds, *(x.set_data_type(FLOAT) for x in outputs))

    numbers = dict(descale_q=1 / 2, descale_k=1 / 4, descale_v=1 / 8, descale_s=1 / 256, scale_s=256)
    out, stats, amax_s, amax_o = call("sdpa_fp8", stored[:3], numbers | dict(scale_o=3), generate_stats=True)
    for actual, expected in ((out, 3 * o), (amax_s, scores.softmax(3).max()), (amax_o, o.abs().max())):
        assert_within_rounding(actual, expected)

    numbers |= dict(descale_o=1 / 3, descale_dO=1 / 16, descale_dP=1 / 64, scale_dP=64)
    numbers |= dict(scale_dQ=2, scale_dK=3, scale_dV=5)
    found = call("sdpa_fp8_backward", [*stored[:3], out, stored[3], stats], numbers)
    for number, (gradient, scale) in enumerate(zip(torch.autograd.grad(o, (q, k, v), do), (2, 3, 5), strict=True)):
        assert_within_rounding(found[number], scale * gradient)
        assert_within_rounding(found[3 + number], gradient.abs().max())
