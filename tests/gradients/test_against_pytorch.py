"""Gradients are PyTorch's: for each operation, on random graphs, with named sizes, and on kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe
from frontend.declaration.backward import RULES
from tests.helpers import channels_last

from .steps import STEPS, both, is_suitable, tensors
from .twins import Twin, Twins

SHAPE, NAMED = (2, 4, 5, 8), (fe.Dim("n"), 4, fe.Dim("s", min=1), 8)


def grown(twins, names, shape):
    """Applies steps, mostly to the latest result. Returns the results that have gradients of their own."""
    twins.results, outputs = [twins.leaf(*shape)], []
    for name in names:
        y, *others = STEPS[name](twins, twins.pick(*twins.results[-1:] * 3, twins.pick(*twins.results)))
        twins.results += [y] * bool(is_suitable(y))
        outputs += [y] * twins.pick(0, 1) + others
    return [*outputs, y]


def check(twins, names, shape, handle, **how):
    outputs = grown(twins, names, shape)
    twins.check([*outputs, *twins.gradients(outputs)], handle, **how)


@pytest.mark.parametrize("name", STEPS)
def test_each_operation(cpu_handle, name):
    check(Twins(0, sizes={"n": 2, "s": 5}), [name], NAMED, cpu_handle, is_saved=True)


def test_the_steps_cover_every_rule():
    twins = Twins(0)
    for step in STEPS.values():
        step(twins, twins.leaf(*SHAPE))
    assert RULES.keys() - {node.kind for node in twins.graph.declaration.nodes} == {"argmax", "argmin", "rng", "sample"}


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(cpu_handle, seed):
    twins = Twins(seed, sizes={"n": 1 + seed % 3, "s": 1 + seed % 5})
    check(twins, twins.rng.choices(list(STEPS), k=6), NAMED if seed % 4 == 3 else SHAPE, cpu_handle)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_on_a_gpu(gpu_handle, seed):
    """Between them, the graphs have every step."""
    twins = Twins(seed, sizes={"n": 3, "s": 4})
    check(twins, list(STEPS)[seed::12], NAMED if seed % 4 == 3 else SHAPE, gpu_handle)


def test_gradients_of_gradients(cpu_handle):
    twins = Twins(0)
    names = ["conv_fprop", "activation-gelu", "slices", "matmul-weight", "softmax-softmax", "gather", "rope-rope"]
    twins.check(twins.gradients(twins.gradients(grown(twins, names, SHAPE))), cpu_handle)


def test_where_a_function_has_a_kink_or_a_zero(cpu_handle):
    twins = Twins(0)
    twins.numbers = SimpleNamespace(normal=lambda shift, scale, size: numbers.integers(-1, 3, size).astype(float))
    numbers, names = np.random.default_rng(0), [name for name in STEPS if name.startswith(("reduction", "binary"))]
    x, base, exponent = twins.leaf(6, 3, 2, 2), twins.leaf(40), twins.leaf(40)
    outputs = [STEPS[name](twins, x)[0] for name in (*names, "unary-abs", "unary-relu")]
    outputs.append(both(lambda a, b: (a * a) ** (b * b), base, exponent))
    twins.check(twins.gradients(outputs), cpu_handle)


def transformer_block(twins):
    graph, (batch, length, heads, size) = twins.graph, (2, 64, 2, 64)
    width = heads * size
    x, scale, bias = twins.leaf(batch, length, width), twins.leaf(width, scale=0.1, shift=1), twins.leaf(width)
    w_in, w_out = twins.leaf(3 * width, width, scale=0.08), twins.leaf(width, width, scale=0.08)
    y = Twin(graph.layernorm(*tensors(x, scale, bias))[0], F.layer_norm(x.value, [width], scale.value, bias.value))
    qkv = both(lambda y, w: (y @ w.T).reshape(batch, length, 3, heads, size), y, w_in)
    q, k, v = (both(lambda qkv, n=n: qkv[:, :, n].permute(0, 2, 1, 3), qkv) for n in range(3))
    o, _ = graph.sdpa(*tensors(q, k, v), fe.SDPA_attributes().set_attn_scale(size**-0.5).set_causal_mask(True))
    o = Twin(o, F.scaled_dot_product_attention(q.value, k.value, v.value, is_causal=True))
    return both(lambda x, o, w: x + o.permute(0, 2, 1, 3).reshape(x.shape) @ w, x, o, w_out)


def residual_block(twins):
    graph, x, scale, bias = twins.graph, twins.leaf(2, 64, 8, 8), twins.leaf(64), twins.leaf(64)
    w = twins.leaf(64, 64, 3, 3, scale=0.04)
    for each in (x, w):
        each.tensor.set_stride(channels_last(each.shape))
    y, *_ = graph.batchnorm(
        graph.conv_fprop(*tensors(x, w), fe.Conv_attributes().set_padding([1, 1])), scale.tensor, bias.tensor
    )
    value = F.batch_norm(F.conv2d(x.value, w.value, padding=1), None, None, scale.value, bias.value, training=True)
    return Twin(graph.swish(y + x.tensor), F.silu(value + x.value))


@pytest.mark.parametrize("block", [transformer_block, residual_block])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(real_handle, block, dtype):
    twins = Twins(0, dtype)
    twins.check(twins.gradients([block(twins)]), real_handle, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("block", "products"), [(transformer_block, 6 + 2), (residual_block, 3)])
def test_the_backward_pass_takes_the_fused_engines(block, products):
    twins = Twins(0, torch.bfloat16)
    for twin in [y := block(twins), *twins.gradients([y])]:
        twin.tensor.set_output(True)
    picks = twins.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().picks
    engines = [pick.candidate.engines[-1] for pick in picks if pick.group.anchor]
    assert len(engines) == products and all(engine.endswith("mma") for engine in engines)
    assert not [pick.group.label for pick in picks if set(pick.group.label.split(" + ")) == {"copy"}]
