"""Gives a group the later groups that its kernel can finish with, though they are no plain epilogue.

- Pointwise work may read two parts of a product's result, as RoPE reads both halves of each head. The kernel then
  computes both parts side by side. With one part, the work may be a copy that puts the heads first.
- A scatter, such as the write into a KV cache, only changes where a kernel stores its results.
- Pooling needs a window of a convolution's results, which its kernel may hold together in shared memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.enums import DataType_t
from frontend.ir import Node, Role, Value, layout
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES, promote
from frontend.ir.group import Group
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.conv.primitive import Fprop
from frontend.ops.matmul import Matmul
from frontend.ops.resample.primitive import Pool
from frontend.ops.scatter import Scatter

from .products import Products, ThinProduct
from .rules import MAX_NODES, has_random
from .views import fills
from .windows import Window

MAX_PARTS = 2  # of products, whose sums a kernel holds at once
FRAGMENT_COLUMNS = 8  # of an MMA's accumulators
MAX_POOLED_CELLS = 16


def attach_followers(groups: Sequence[Group], products: Products) -> list[Group]:
    """A group and its followers run no earlier than the last of them would."""
    if not any(group.is_anchored_by(Matmul | Scatter | Pool) for group in groups):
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
        is_tiled = not product and _is_plain_product(group)
        if not (reader := only_reader(group)) or joined[reader] is not reader:
            continue
        if product or is_tiled or not (group.anchor or group.reductions):
            follows = _scatters(reader, group) or bool(group.anchor and _combines_parts(reader, group, product))
        else:
            follows = _pools(reader, group)
        if follows and not has_random((*whole.nodes, *reader.nodes)):
            joined[reader] = replace(joined.pop(group), followers=(*whole.followers, reader))
    times = {group: time for time, group in enumerate(groups)}

    def time(last: Group) -> float:
        if last.anchor or joined[last].anchor not in products:
            return times[last]
        # A thin product waits until it is needed, to share a launch with those that wait for their scatters' indices.
        later = (times[reader] for value in last.stores for reader in readers[value.storage] if reader is not last)
        return min(later, default=len(groups)) - 0.5

    return [joined[last] for last in sorted(joined, key=time)]


def pointwise_follower(group: Group) -> Group | None:
    return next((follower for follower in group.followers if not follower.anchor), None)


def for_parts(maker: Group, reader: Group) -> tuple[Group, list[Window]]:
    """A product's epilogue for each part that `reader` reads, and then the reader's work; and where those parts lie.

    The group's anchor gives the sums of each part.
    """
    assert maker.anchor
    (result,), (total,), sums, nodes = maker.stores, maker.anchor.outputs, list[Value](), list[Node]()
    parts = _parts_read(reader, result)
    for part, window in parts.items():
        values = (total, *(value for node in maker.epilogue for value in node.values))
        views = {value: window.onto(value) for value in values} | {result: part}
        sums.append(views[total])
        nodes += (replace(node.given(views), op=replace(node.op, dims=reader.dims)) for node in maker.epilogue)
    anchor = replace(maker.anchor, op=replace(maker.anchor.op, dims=reader.dims), outputs=tuple(sums))
    return Group(anchor, (*nodes, *reader.nodes), reader.stores), list(parts.values())


def _parts_read(reader: Group, result: Value) -> dict[Value, Window]:
    """In the order of their starts. Empty if the reader loads the result in any other way too."""
    loads = [value for value in reader.loads if value.storage is result.storage]
    parts = {part: window for part in loads if fills(part, reader.dims) and (window := Window.of(part, result))}
    return dict(sorted(parts.items(), key=lambda item: item[1].starts)) if len(parts) == len(loads) else {}


def _is_plain_product(group: Group) -> bool:
    """One that loads a whole tensor may be half of a gate, which saves more; see partners.py."""
    is_alone = group.is_anchored_by(Matmul) and not (group.inner or group.reductions)
    return is_alone and not any(fills(value, group.dims) for value in group.loads)


def _combines_parts(reader: Group, maker: Group, product: ThinProduct | None) -> bool:
    """Whether pointwise work reads only parts of a product that differ in nothing but their first column."""
    result, *others = maker.stores
    if reader.anchor or reader.reductions or others or maker.partners:
        return False
    windows = list(_parts_read(reader, result).values())
    if not 0 < len(windows) <= MAX_PARTS or len(windows) * len(maker.epilogue) + len(reader.nodes) > MAX_NODES:
        return False
    if not product:
        return _suit_tiles(windows, result, reader)
    return (
        len({(window.moves, window.onto(product.vectors, kept=1).offset) for window in windows}) == 1
        and len(windows) * typical(prod(reader.dims)) <= typical(prod(result.dims))  # or sums would be computed twice
    )


def _suit_tiles(windows: Sequence[Window], result: Value, reader: Group) -> bool:
    """Whether the parts alternate along the columns, in runs that keep each element's sums in one thread."""
    first, last, columns = windows[0], windows[-1], len(result.dims) - 1
    if first.moves != last.moves or any(last.starts[:-1]) or not (axes := first.axes_along(columns)):
        return False
    run = first.dims[axes[-1]]
    return (
        first.covers(result.dims, (last.starts[-1], len(windows)))
        and is_multiple(run, FRAGMENT_COLUMNS)
        and last.starts[-1] in (0, run)
        and first.moves[axes[-1]][1] == 1
        and all(value.strides[axes[-1]] == 1 for value in reader.stores)
    )


def _pools(reader: Group, maker: Group) -> bool:
    """Whether a pooling takes small, dense windows of a convolution's 16-bit result, with no index or count."""
    if not (maker.anchor and isinstance(conv := maker.anchor.op, Fprop)) or maker.reductions:
        return False
    if not (reader.anchor and isinstance(pool := reader.anchor.op, Pool)) or reader.prologue:
        return False
    (result,), windows = reader.anchor.inputs, [axis.window for axis in pool.axes]
    return (
        maker.stores == (result,)
        and result.dtype in SIXTEEN_BIT
        and is_multiple(conv.geometry.filters, FRAGMENT_COLUMNS)
        and all(value.storage is not result.storage for value in reader.loads)
        and is_fixed(*windows, *(axis.stride for axis in pool.axes))
        and prod(windows) <= MAX_POOLED_CELLS
        and all(axis.reach == axis.window for axis in pool.axes)
        and not pool.has_index
        and (pool.is_max or (pool.counts_every_cell and reader.anchor.arithmetic is DataType_t.FLOAT))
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
