"""The attention engines: two fused ones on tensor cores, and a direct one that stores the score matrix."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from operator import itemgetter
from typing import NamedTuple

from frontend.backends.algorithms.explicit_attention import explicit_attention
from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.subgraph import kernels_for, without_data
from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import FP8
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, packed, resized
from frontend.ir.sizes import minimum, typical
from frontend.ops.attention.dropout import DropoutMask
from frontend.ops.attention.formulas import delta_of
from frontend.ops.attention.masks import MaskSummary
from frontend.ops.attention.primitive import Attention
from frontend.ops.composite import Composite
from frontend.ops.ragged import Repack
from frontend.planner.candidate import Candidate, Declined
from frontend.planner.engines import Engine, register

from . import fused, mma, wgmma
from .dropout import dropout_mask
from .operands import HEAD_MULTIPLE, OPERANDS, Form
from .passes import MAX_ACCUMULATED, Pass, Tile
from .summary import summarize
from .varlen import repack

MAX_FORWARD_HEAD_SIZE, CANDIDATES, JOBS_PER_SM = 576, 8, 4


class AttentionConfig(NamedTuple):
    tiles: tuple[Tile, ...]  # one for each pass

    @property
    def name(self) -> str:
        return "; ".join(tile.name for tile in self.tiles)


Tiles = Callable[[Pass, Target], Iterable[Tile]]


def _on_tensor_cores(
    name: str, form_of: Callable[[Node], Form], tiles: Tiles, fused_tiles: Tiles | None, group: Group, target: Target
) -> list[Candidate]:
    assert group.anchor and isinstance(op := group.anchor.op, Attention)
    form = form_of(group.anchor)
    _check(group.anchor)
    node, copies = form.given_to(without_data(group.anchor))
    copied = [value for copy in copies for value in copy.outputs]
    stored = {name: value for name, value in op.named_outputs(node.outputs).items() if value in group.stores}
    results, sums = _in_groups(node, stored, target)
    delta = Value("delta", rows := (*op.scores[:3], 1), packed(rows), DataType_t.FLOAT)
    notes = frozenset([NumericalNote_t.TENSOR_CORE])
    if form.dtype is DataType_t.FLOAT and node.allows_tf32:
        notes |= {NumericalNote_t.DOWN_CONVERT_INPUTS}
    if form.dtype in FP8:
        notes |= {NumericalNote_t.REDUCED_PRECISION_REDUCTION}

    def candidates(passes: list[Pass]) -> Iterator[Candidate]:
        deltas = _deltas(node, delta) if op.is_backward and not passes[0].computes_delta else []
        extra = 2 * memory_microseconds(copied, target)
        extra += sum(target.launch_microseconds + memory_microseconds(each.inputs, target) for each in deltas)

        def ranked(work: Pass) -> list[tuple[float, Tile]]:
            options = (fused_tiles if fused_tiles and work.adds_dq else tiles)(work, target)
            return sorted(((tile.microseconds(work, target), tile) for tile in options), key=itemgetter(0))

        def kernels(config: AttentionConfig) -> list[Kernel]:
            main = (k for work, tile in zip(passes, config.tiles, strict=True) for k in tile.kernels(work, target))
            return [*_kernels_of([*copies, *deltas], target), *main, *_kernels_of(sums, target)]

        rankings = list(map(ranked, passes))
        for rank in range(max(map(len, rankings)) if all(rankings) else 0)[:CANDIDATES]:
            times, picks = zip(*(options[min(rank, len(options) - 1)] for options in rankings), strict=True)
            yield Candidate((name,), AttentionConfig(picks), sum(times) + extra, kernels, notes)

    found = list(candidates(passes := Pass.all_for(node, results, delta, form.dtype)))
    if not found:
        raise Declined("none of its tiles fits on an SM")
    return [*found, *candidates(together)] if fused_tiles and (together := Pass.fused(passes)) else found


def _kernels_of(nodes: list[Node], target: Target) -> list[Kernel]:
    return [kernel for node in nodes for kernel in kernels_for([node], node.outputs, target)]


def _deltas(node: Node, delta: Value) -> list[Node]:
    assert isinstance(node.op, Attention)
    o, do = (node.op.named(node.inputs)[name] for name in ("o", "do"))
    formula = Composite.of("delta", lambda *terms: [delta_of(*terms)], [o.dims, do.dims])
    return [Node(node.name, formula, (o, do), (delta,), node.compute)]


def _check(node: Node) -> None:
    assert isinstance(node.op, Attention)
    operands = [value for name, value in node.op.named(node.inputs).items() if name in OPERANDS]
    if node.arithmetic is not DataType_t.FLOAT:
        raise Declined("it computes only in FLOAT")
    largest = MAX_ACCUMULATED if node.op.is_backward or node.op.weight_type else MAX_FORWARD_HEAD_SIZE
    if any(value.dims[3] > largest for value in operands):
        raise Declined(f"it takes head sizes of up to {largest}")
    size = node.op.named(node.inputs)["v"].dims[3]
    if size > MAX_ACCUMULATED and size % (multiple := HEAD_MULTIPLE * ceil_div(size, MAX_ACCUMULATED)):
        raise Declined(f"it takes a head size of {size} for V only in equal parts, so as a multiple of {multiple}")


def _in_groups(node: Node, results: dict[str, Value], target: Target) -> tuple[dict[str, Value], list[Node]]:
    """If the scores' gradient has too few tiles to fill the GPU: one for each group of sequences, and their sum."""
    assert isinstance(node.op, Attention)
    name = "dscore" if "dscore" in results else "doperand"
    if not (dscore := results.get(name)) or dscore.dims[0] > 1:
        return results, []
    heads, queries, keys = map(typical, dscore.dims[1:])
    wanted = JOBS_PER_SM * target.sms // (heads * ceil_div(queries, 128) * ceil_div(keys, 128))
    if min(wanted, typical(node.op.scores[0])) < 2:
        return results, []
    dims = resized(dscore.dims, 0, minimum(wanted, node.op.scores[0]))
    partials, total = (
        Value("partials", dims, packed(dims), dscore.dtype),
        Composite.of("sum", lambda x: [x.sum([0])], [dims]),
    )
    return results | {name: partials}, [Node(node.name, total, (partials,), (dscore,), node.compute)]


def _direct(group: Group, target: Target) -> list[Candidate]:
    assert (node := group.anchor) and isinstance(op := node.op, Attention)
    matrices, head_dim = 16 if op.is_backward else 8, node.inputs[0].dims[3]
    each = 4 * matrices / target.bytes_per_microsecond + head_dim * matrices / (256 * target.sms * target.megahertz)
    operands = memory_microseconds([*node.inputs, *node.outputs], target)
    microseconds = matrices * (target.launch_microseconds + 1) + prod(map(typical, op.scores)) * each + 3 * operands
    return [
        Candidate(
            ("direct",),
            None,
            microseconds,
            lambda _: kernels_for(explicit_attention(without_data(node)), group.stores, target),
        )
    ]


def _is_attention(group: Group) -> bool:
    return group.is_anchored_by(Attention)


_wgmma = partial(_on_tensor_cores, "attention_wgmma", wgmma.form, wgmma.tiles, fused.tiles)
_mma = partial(_on_tensor_cores, "attention_mma", mma.form, mma.tiles, None)
register(Engine("attention_wgmma", _is_attention, _wgmma, 110))
register(Engine("attention_mma", _is_attention, _mma, 120))
register(Engine("direct", _is_attention, _direct, 190))
register(Engine("repack", lambda group: group.is_anchored_by(Repack), repack))
register(Engine("mask_summary", lambda group: group.is_anchored_by(MaskSummary), summarize))
register(Engine("dropout_mask", lambda group: group.is_anchored_by(DropoutMask), dropout_mask))
