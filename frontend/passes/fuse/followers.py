"""Gives a group the later groups that its kernel can finish with, though they are no plain epilogue.

- Pointwise work may read two parts of a thin product's result, as RoPE reads both halves of each head. The kernel then
  computes both parts side by side.
- A scatter, such as the write into a KV cache, only changes where a kernel stores its results.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Role, Value, layout
from frontend.ir.dtypes import TYPES, promote
from frontend.ir.group import Group
from frontend.ir.sizes import typical
from frontend.ops.scatter import Scatter

from .products import Products, ThinProduct
from .rules import MAX_NODES, has_random
from .views import fills
from .windows import Window

MAX_PARTS = 2  # of products, whose sums a kernel holds at once


def attach_followers(groups: Sequence[Group], products: Products) -> list[Group]:
    """A group and its followers run no earlier than the last of them would."""
    if not products and not any(group.is_anchored_by(Scatter) for group in groups):
        return list(groups)
    readers, writers = defaultdict[Value, list[Group]](list), defaultdict[Value, list[Group]](list)
    for group in groups:
        made = {value for node in group.nodes for value in node.outputs}
        for storage in {value.storage for node in group.nodes for value in node.inputs if value not in made}:
            readers[storage].append(group)
        for storage in {value.storage for value in group.stores}:
            writers[storage].append(group)

    def only_reader(group: Group) -> Group | None:
        storage, *others = {value.storage for value in group.stores}
        is_private = not others and storage.role is Role.VIRTUAL and len(readers[storage]) == len(writers[storage]) == 1
        return readers[storage][0] if is_private else None

    joined = {group: group for group in groups}  # by the group whose place each takes
    for group in groups:
        whole, product = joined[group], products.get(group.anchor)
        if (product or not (group.anchor or group.reductions)) and (reader := only_reader(group)):
            is_free = joined[reader] is reader and not has_random((*whole.nodes, *reader.nodes))
            if is_free and (_scatters(reader, group) or (product and _combines_parts(reader, group, product))):
                joined[reader] = replace(joined.pop(group), followers=(*whole.followers, reader))
    times = {group: time for time, group in enumerate(groups)}

    def time(last: Group) -> float:
        if last.anchor or joined[last] is last:
            return times[last]
        # A product waits until it is needed, to share a launch with those that wait for their scatters' indices.
        later = (times[reader] for value in last.stores for reader in readers[value.storage] if reader is not last)
        return min(later, default=len(groups)) - 0.5

    return [joined[last] for last in sorted(joined, key=time)]


def parts_read(reader: Group, result: Value) -> dict[Value, Window | None]:
    return {value: Window.of(value, result) for value in reader.loads if value.storage is result.storage}


def _combines_parts(reader: Group, maker: Group, product: ThinProduct) -> bool:
    """Whether pointwise work reads only parts of a product that differ in nothing but their first column."""
    result, *others = maker.stores
    if reader.anchor or reader.reductions or others or maker.partners:
        return False
    parts = parts_read(reader, result)
    windows = [window for part, window in parts.items() if window and fills(part, reader.dims)]
    return (
        len(windows) == len(parts) <= MAX_PARTS
        and len({(window.moves, window.onto(product.vectors, kept=1).offset) for window in windows}) == 1
        and len(parts) * typical(prod(reader.dims)) <= typical(prod(result.dims))  # or sums would be computed twice
        and len(parts) * len(maker.epilogue) + len(reader.nodes) <= MAX_NODES
    )


def _scatters(reader: Group, maker: Group) -> bool:
    """Whether a scatter takes all of a group's results as its updates, and rounds them at most once."""
    if not (reader.anchor and isinstance(op := reader.anchor.op, Scatter)) or op.accumulates or op.is_sorted:
        return False
    (data, updates, *tables), storage = reader.anchor.inputs, maker.stores[0].storage
    return (
        updates.storage is storage
        and all(value.storage is not storage for value in (data, *tables))
        and (updates.dims, updates.offset, updates.nbytes) == (op.selection.dims, 0, storage.nbytes)
        and layout.same_strides(updates.dims, updates.strides, layout.packed(updates.dims, updates.order))
        and reader.anchor.arithmetic is TYPES[promote([updates.dtype])].arithmetic
    )
