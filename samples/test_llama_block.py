"""A Llama-style block, forward and backward, as one graph: RMSNorm, RoPE, grouped heads and a gated MLP."""

import torch
import torch.nn.functional as F

import frontend as fe

BATCH, LENGTH, HEADS, KV_HEADS, SIZE, HIDDEN = 2, 160, 4, 2, 32, 256
ROWS, WIDTH = BATCH * LENGTH, HEADS * SIZE


def declare(graph, x, dy, cos, sin, norm1, wq, wk, wv, wo, norm2, w_gate, w_up, w_down):
    """Returns the block's output, then the gradients of x and of each weight."""

    def transposed(t, axes=(1, 0)):
        return graph.transpose(t, fe.Transpose_attributes().set_permutation(axes))

    def split_heads(t):
        dims = [BATCH, LENGTH, t.get_dim()[1] // SIZE, SIZE]
        return transposed(graph.reshape(t, fe.Reshape_attributes().set_dim(dims)), [0, 2, 1, 3])

    def join_heads(t):
        dims = [ROWS, t.get_dim()[1] * SIZE]
        return graph.reshape(transposed(t, [0, 2, 1, 3]), fe.Reshape_attributes().set_dim(dims))

    def rotated(t, sin):
        a, b = t[..., : SIZE // 2], t[..., SIZE // 2 :]
        return graph.concatenate([a * cos - b * sin, b * cos + a * sin], fe.Concatenate_attributes().set_axis(3))

    def causal(attributes):
        return attributes.set_attn_scale(SIZE**-0.5).set_causal_mask(True)

    n1, _ = graph.rmsnorm(x, norm1, fe.Rmsnorm_attributes())
    q, k, v = rotated(split_heads(n1 @ wq), sin), rotated(split_heads(n1 @ wk), sin), split_heads(n1 @ wv)
    o, stats = graph.sdpa(q, k, v, causal(fe.SDPA_attributes()).set_generate_stats(True))
    h = x + join_heads(o) @ wo
    n2, _ = graph.rmsnorm(h, norm2, fe.Rmsnorm_attributes())
    gate, up = n2 @ w_gate, n2 @ w_up
    hidden = graph.swish(gate) * up
    y = h + hidden @ w_down

    d_hidden = dy @ transposed(w_down)
    d_gate, d_up = graph.swish_backward(d_hidden * up, gate), d_hidden * graph.swish(gate)
    d_n2 = d_gate @ transposed(w_gate) + d_up @ transposed(w_up)
    dh, d_norm2, _ = graph.rmsnorm_backward(d_n2, h, norm2, None, fe.Rmsnorm_backward_attributes())
    dh = dh + dy
    do = split_heads(dh @ transposed(wo))
    dq, dk, dv = graph.sdpa_backward(q, k, v, o, do, stats, causal(fe.SDPA_backward_attributes()))
    dq, dk, dv = join_heads(rotated(dq, -sin)), join_heads(rotated(dk, -sin)), join_heads(dv)
    d_n1 = dq @ transposed(wq) + dk @ transposed(wk) + dv @ transposed(wv)
    dx, d_norm1, _ = graph.rmsnorm_backward(d_n1, x, norm1, None, fe.Rmsnorm_backward_attributes())
    d_attention = [transposed(a) @ b for a, b in [(n1, dq), (n1, dk), (n1, dv), (join_heads(o), dh)]]
    d_mlp = [transposed(a) @ b for a, b in [(n2, d_gate), (n2, d_up), (hidden, dy)]]
    return [y, dx + dh, d_norm1, *d_attention, d_norm2, *d_mlp]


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
