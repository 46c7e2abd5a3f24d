"""Finds the tensors of a model that are not rounded to 16 bits, because of what reads them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .translation import Op

_SCORING = {"Add", "Div", "Mul", "Reshape", "Sub", "Tanh", "Where"}  # what attention may do before its softmax
_MASKING = _SCORING | {"Cast", "CastLike", "Clip", "Concat", "Expand", "Flatten", "Identity", "Max", "Min", "Neg"}
_MASKING |= {"Pad", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"}


def with_fewer_roundings(ops: Sequence[Op]) -> tuple[list[Op], frozenset[str]]:
    """Marks the operations, and also returns the names of the masks, among which may be inputs.

    A product stays unrounded until its bias is added, as in Gemm; and scores until their softmax, as in sdpa. A mask is
    what else the scores are computed from. It stays float32, whose lowest number would be -inf in 16 bits.
    """
    products = {name for op in ops if op.type in ("MatMul", "Einsum") for name in op.outputs}
    constants = {name for op in ops if op.type == "Constant" for name in op.outputs}
    readers, from_products = Counter(name for op in ops for name in op.inputs), set(products)
    for op in ops:
        if op.type in _SCORING and from_products.intersection(op.inputs):
            from_products.update(op.outputs)
    scores, masks = set[str](), {name for op in ops if op.type == "Attention" for name in op.inputs[3:4]}
    for op in reversed(ops):
        is_scoring = op.type in _SCORING and not scores.isdisjoint(op.outputs)
        if is_scoring or op.type == "Softmax":
            scores |= from_products.intersection(op.inputs)
        if is_scoring or (op.type in _MASKING and not masks.isdisjoint(op.outputs)):
            masks |= {*op.inputs} - scores
    added = (name for op in ops if op.type == "Add" and constants.intersection(op.inputs) for name in op.inputs)
    unrounded = (scores | products.intersection(added)) - {name for name in products if readers[name] > 1}

    def marked(op: Op) -> Op:
        is_mask = op.type in _MASKING and not masks.isdisjoint(op.outputs)
        return replace(op, is_unrounded=not unrounded.isdisjoint(op.outputs), is_mask=is_mask)

    return list(map(marked, ops)), frozenset(masks)
