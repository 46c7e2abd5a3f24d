"""Finds the nodes that dequantize the weights of a matmul of few rows, whose kernel can run them in registers.

Other passes leave those alone: the weights stay quantized even if they are constant, and the matmul stays whole.
"""

from collections.abc import Mapping, Sequence
from math import prod

from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ops.matmul import Matmul
from frontend.ops.nibbles import Unpack
from frontend.ops.pointwise import Pointwise
from frontend.ops.views import View

from .fuse.expansions import has_few_rows

MAX_NODES = 16


def dequantizing(matmul: Node, makers: Mapping[Value, Node]) -> list[Node]:
    """The views and pointwise nodes between codes of 8 or 4 bits and such a matmul; else nothing."""
    chain, value = list[Node](), matmul.inputs[1]
    while len(chain) < MAX_NODES and (node := makers.get(value)) and isinstance(node.op, View | Pointwise):
        chain.append(node)
        value = max(node.inputs, key=lambda each: prod(each.dims) == prod(node.op.dims))
    has_codes = any(TYPES[each.dtype].size == 1 for each in (value, *(node.outputs[0] for node in chain)))
    return chain if has_codes and has_few_rows(matmul) else []


def kept_quantized(nodes: Sequence[Node]) -> set[Node]:
    """Only weights that are declared as quantized. Any other formula of constants is folded as usual."""
    makers = {value: node for node in nodes for value in node.outputs}
    chains = (dequantizing(node, makers) for node in nodes if isinstance(node.op, Matmul))
    return {node for chain in chains if any(map(_is_declared, chain)) for node in chain}


def _is_declared(node: Node) -> bool:
    return isinstance(node.op, Unpack) or (node.origin or node).op.label == "block_scale_dequantize"
