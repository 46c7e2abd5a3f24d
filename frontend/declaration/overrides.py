"""Turns the shapes that a call overrides into named sizes, so that one plan serves all calls of that pattern."""

from collections.abc import Sequence

from frontend.errors import bad_buffer
from frontend.ir import layout
from frontend.ir.layout import Dims
from frontend.ir.sizes import variable
from frontend.ir.variables import Bounds

from .declaration import Declaration
from .reshaping import Override, order_of

Pattern = tuple[Override, ...]


def checked(graph: Declaration, overrides: Sequence[Override]) -> tuple[Override, ...]:
    """Checks overrides, and returns them in the order of the graph's tensors, each with all strides or none."""
    by_uid, found = {override.uid: override for override in overrides}, []
    for tensor in graph.tensors:
        if tensor not in graph.constants and (override := by_uid.pop(tensor.uid or 0, None)):
            before, strides = graph.known_dims(tensor), override.strides
            if tensor._ragged_offset is not None and strides and len(strides) in (3, 4):
                # Three strides are those of its array. The batch's is ignored, so it must not set calls apart.
                row, head, column = strides if len(strides) == 3 else (strides[2], strides[1], strides[3])
                strides = (row, head, row, column)
            if len(override.dims) != len(before) or len(strides or before) != len(before):
                raise bad_buffer(
                    f"{tensor.name!r} is {before}, so it cannot become {override.dims} with strides {strides}"
                )
            found.append(override._replace(strides=strides))
    if by_uid:
        raise bad_buffer(f"the graph has no tensor with the uid {min(by_uid)} to override")
    return tuple(found)


def pattern_of(graph: Declaration, overrides: Sequence[Override]) -> tuple[Pattern, dict[str, int]]:
    """The overrides with a named size for each dimension that changes, and the values of those sizes.

    Axes that change alike share a size, as do a batch and its ragged offsets, which are one more.
    """
    tensors = {tensor.uid: tensor for tensor in graph.tensors}
    sizes, changes, pattern = dict[str, int](), dict[tuple[int, int], int](), list[Override]()

    def named(before: int, after: int, is_input: bool) -> int:
        if before == after:
            return before
        if shared := [
            changes[key] + shift for shift in (0, 1, -1) if (key := (before - shift, after - shift)) in changes
        ]:
            return shared[0]
        if not is_input:
            return -1  # a reshape infers -1, and other results follow their inputs
        sizes[name := f"size{len(sizes)}"] = after
        return changes.setdefault((before, after), variable(name, Bounds()))

    for override in sorted(overrides, key=lambda each: graph.is_produced(tensors[each.uid])):
        before = graph.known_dims(tensor := tensors[override.uid])
        dims = tuple(
            named(old, new, not graph.is_produced(tensor)) for old, new in zip(before, override.dims, strict=True)
        )
        order = override.strides and _packed_order(
            override.dims, override.strides, order_of(before, tensor.stride or layout.packed(before))
        )
        pattern.append(Override(override.uid, dims, None if order else override.strides, order))
    return tuple(pattern), sizes


def _packed_order(dims: Dims, strides: Dims, declared: Dims) -> Dims | None:
    """The order of the axes in memory, if the strides leave no gap. Axes of size 1 keep their declared place."""
    orders = (declared, order_of(dims, strides))
    return next((order for order in orders if layout.same_strides(dims, strides, layout.packed(dims, order))), None)
