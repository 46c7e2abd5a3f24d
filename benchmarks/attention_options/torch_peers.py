"""A row in PyTorch's fused attention, and in compiled FlexAttention. Autograd runs their backward passes."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.attention_options.problem import Arrays, Call, Problem, Statement, tokens

BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
FLEX_BLOCK = 128
# FlexAttention's default tiles do not fit in shared memory with heads of more than 256.
SMALL_TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1}


def sdpa(problem: Problem) -> list[Statement]:
    """`scaled_dot_product_attention` on each fused back end; and `varlen_attn`, which has documents and windows."""
    warnings.filterwarnings("ignore", category=UserWarning, module=__name__)  # Each back end explains its refusals.
    row = problem.row
    if row.cap:
        return []
    mask = problem.additive_mask() if row.mask or row.window or row.documents or row.page else None

    def fused(backend: SDPBackend, arrays: Arrays) -> Tensor:
        q, k, v = _folded(problem, arrays["q"]), problem.gathered(arrays["k"]), problem.gathered(problem.values(arrays))
        settings = {"is_causal": row.causal and mask is None, "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, arrays.get("bias", mask), row.dropout, **settings)

    def varlen(arrays: Arrays) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        lengths = problem.starts, problem.starts, problem.longest, problem.longest
        window = (row.window - 1 if row.window else -1, 0)
        grouping = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}  # after 2.11
        o = varlen_attn(*(tokens(arrays[name]) for name in "qkv"), *lengths, window_size=window, **grouping)
        return o.unflatten(0, (row.batch, -1)).transpose(1, 2)

    functions = {backend.name.lower(): partial(fused, backend) for backend in BACKENDS}
    if row.causal and (row.documents or row.window):
        functions["varlen_attn"] = varlen
    return [partial(_with_autograd, problem, *each) for each in functions.items()]


def flex(problem: Problem) -> list[Statement]:
    """Its block mask is made beforehand, as a model's layers share one."""
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    row = problem.row
    if row.dropout:
        return []
    config.donated_buffer = False  # or the backward pass could run only once
    block_mask, options = _block_mask(problem), SMALL_TILES if row.head_size > 256 else None

    @torch.compile(dynamic=False, fullgraph=True)
    def compiled(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = row.cap * torch.tanh(score * (1 / row.cap)) if row.cap else score
            return score if bias is None else score + bias[h, query, key]

        is_grouped = q.shape[1] != k.shape[1]
        return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=is_grouped, kernel_options=options)

    def function(arrays: Arrays) -> Tensor:
        k, v = arrays["k"], problem.values(arrays)
        if row.page:  # All pages are one sequence, from which the block mask picks.
            k, v = (tokens(x).transpose(0, 1)[None] for x in (k, v))
        return compiled(_folded(problem, arrays["q"]), k, v, arrays["bias"].squeeze(0) if row.has_bias else None)

    return [partial(_with_autograd, problem, "flex_attention", function)]


def _block_mask(problem: Problem) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    row, document, window = problem.row, problem.document, problem.row.window
    mask = problem.arrays["mask"].flatten(0, 2) if row.mask else None
    create = partial(create_block_mask, H=None, Q_LEN=problem.queries, KV_LEN=row.keys, device=problem.device)
    if row.mask == "padding":
        return create(lambda b, h, query, key: mask[b, key], row.batch)
    if row.mask:
        return create(lambda b, h, query, key: mask[query, key], None)
    if row.documents:
        return create(lambda b, h, query, key: (key <= query) & (document[b, query] == document[b, key]), row.batch)
    if row.window:
        return create(lambda b, h, query, key: (key <= query) & (key > query - window), None)
    if row.page:
        places, page = problem.arrays["table"].flatten().argsort().int(), row.page
        owner, start = places // (row.keys // page), places % (row.keys // page) * page
        earlier = (problem.lengths - problem.queries).int()

        def is_seen(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (owner[key // page] == b) & (start[key // page] + key % page <= query + earlier[b])

        return create(is_seen, row.batch, KV_LEN=row.batch * row.keys, BLOCK_SIZE=(FLEX_BLOCK, page))
    return create(lambda b, h, query, key: key <= query, None) if row.causal else None


def _folded(problem: Problem, q: Tensor) -> Tensor:
    """In decoding, the heads that share the only key head are given as queries, so that the keys are read once."""
    return q.transpose(1, 2) if problem.queries == problem.row.kv_heads == 1 else q


def _with_autograd(
    problem: Problem, label: str, function: Callable[[Arrays], Tensor], arrays: Arrays
) -> Iterator[tuple[str, Call]]:
    leaves = {name: arrays[name].detach().requires_grad_() for name in problem.learned if problem.row.trains}
    arrays = arrays | leaves
    yield label, lambda: [_folded(problem, function(arrays))]
    o = function(arrays)
    yield label, lambda: torch.autograd.grad(o, list(leaves.values()), arrays["do"], retain_graph=True)
