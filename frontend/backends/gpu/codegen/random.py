"""Generates the types with which fused work draws random numbers; see random.cuh."""

from collections.abc import Iterable

from frontend.ir import Node
from frontend.ir.loops import Side, Walk
from frontend.ops.rng import Random

from .access import Access
from .source import Source

BLOCK_WORDS = 4


def define_generators(
    source: Source, prefix: str, nodes: Iterable[Node], walk: Walk, along: Side, is_aligned: bool = True
) -> dict[Node, str]:
    """The type of each random node's generator. `is_aligned`: every vector starts at a multiple of its width."""
    randoms = {node: node.op for node in nodes if isinstance(node.op, Random)}
    if randoms:
        counter = Access.counter(next(iter(randoms)).op.dims, walk)
        source.define('#include "random.cuh"\n')
        counter.define(source, f"{prefix}Counter", along, BLOCK_WORDS if is_aligned else 1, None)
    return {node: f"Random<{prefix}Counter, {int(op.is_normal)}>" for node, op in randoms.items()}
