"""A Llama-style block, forward and backward, as one graph: RMSNorm, RoPE, grouped heads and a gated MLP."""

import torch
import torch.nn.functional as F

import frontend as fe

BATCH, LENGTH, HEADS, KV_HEADS, SIZE, HIDDEN = 2, 160, 4, 2, 32, 256
ROWS, WIDTH = BATCH * LENGTH, HEADS * SIZE


def declare(graph, x, dy, cos, sin, norm1, wq, wk, wv, wo, norm2, w_gate, w_up, w_down):
    """Returns the block's output, then the gradients of x and of each weight."""

    def split_heads(t):
        return t.reshape(BATCH, LENGTH, -1, SIZE).permute(0, 2, 1, 3)

    n1, _ = graph.rmsnorm(x, norm1)
    q, k, v = (split_heads(n1 @ w) for w in (wq, wk, wv))
    causal = fe.SDPA_attributes().set_attn_scale(SIZE**-0.5).set_causal_mask(True)
    o, _ = graph.sdpa(graph.rope(q, cos, sin), graph.rope(k, cos, sin), v, causal)
    h = x + o.permute(0, 2, 1, 3).reshape(ROWS, WIDTH) @ wo
    n2, _ = graph.rmsnorm(h, norm2)
    y = h + (graph.swish(n2 @ w_gate) * (n2 @ w_up)) @ w_down
    return [y, *graph.gradients(y, [x, norm1, wq, wk, wv, wo, norm2, w_gate, w_up, w_down], dy)]


def reference(x, dy, cos, sin, norm1, wq, wk, wv, wo, norm2, w_gate, w_up, w_down):
    def rotated(t):
        a, b = t.chunk(2, 3)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 3)

    n1 = F.rms_norm(x, [WIDTH], norm1, 1e-5)
    q, k, v = ((n1 @ w).view(BATCH, LENGTH, -1, SIZE).transpose(1, 2) for w in (wq, wk, wv))
    o = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    h = x + o.transpose(1, 2).reshape(ROWS, WIDTH) @ wo
    n2 = F.rms_norm(h, [WIDTH], norm2, 1e-5)
    y = h + (F.silu(n2 @ w_gate) * (n2 @ w_up)) @ w_down
    return [y, *torch.autograd.grad(y, [x, norm1, wq, wk, wv, wo, norm2, w_gate, w_up, w_down], dy)]


def test_llama_block(real_handle):
    torch.manual_seed(0)
    angles = torch.outer(torch.arange(LENGTH), 10000 ** -(torch.arange(0, SIZE, 2) / SIZE))
    attention = [torch.randn(WIDTH, heads * SIZE) / WIDTH**0.5 for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    mlp = [torch.randn(shape) / shape[0] ** 0.5 for shape in [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]]
    data = [torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH), angles.cos(), angles.sin()]
    arrays = [a.half() for a in [*data, torch.rand(WIDTH) + 0.5, *attention, torch.rand(WIDTH) + 0.5, *mlp]]

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    feeds = {graph.tensor_like(array): array.to(real_handle.device) for array in arrays}
    outputs = [tensor.set_output(True) for tensor in declare(graph, *feeds)]
    results = graph.run(feeds, real_handle)

    for tensor, expected in zip(outputs, reference(*(a.double().requires_grad_() for a in arrays)), strict=True):
        error = (results[tensor].cpu() - expected).abs().max()
        assert error < 3e-3 * expected.abs().max(), tensor.get_name()
