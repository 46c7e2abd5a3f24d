"""Tensors of (batch, heads, rows, columns) whose rows a kernel finds one by one, as they may be ragged or paged."""

from dataclasses import dataclass
from math import prod

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, struct
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.kernel import Kernel, TensorMap
from frontend.ir import Value
from frontend.ir.dtypes import FP8, SIXTEEN_BIT, TYPES
from frontend.ir.group import Group
from frontend.ir.layout import broadcast_strides, ceil_div, round_up
from frontend.ir.sizes import gcd
from frontend.ops import ragged
from frontend.planner.candidate import Candidate

from .scores import SLAB_BYTES

MIN_BOX_ROWS = 8  # the period of the swizzle


@dataclass(frozen=True)
class Sequences:
    value: Value
    heads: int  # the number that kernels index; if the tensor has fewer, neighbouring heads share one
    table: Value | None = None  # the page table

    @property
    def vector(self) -> int:
        """How many elements of a row one access can move."""
        return ragged.vector_width(self.value)

    def box_rows(self, tile_rows: int) -> int:
        """The rows that one TMA load brings of such a tile, or 0 if the pages do not allow any."""
        rows = gcd(self.value.dims[2], tile_rows) if self.table else tile_rows
        return rows if rows % MIN_BOX_ROWS == 0 else 0

    @property
    def _strides(self) -> tuple[int, ...]:
        return broadcast_strides(self.value.dims, self.value.strides, 4)

    def define(self, source: Source, name: str, is_written: bool = False, parts: int = 1) -> None:
        """Defines a struct: `row` gives a row's address, or null if it has no page; `rows` counts the stored rows.

        A job takes one of so many `parts` of the columns.
        """
        prefix = name.lower()
        members = [*self._common(source, prefix, parts), *self._addressing(source, prefix, is_written)]
        source.define(struct(name, members))

    def define_scores(self, source: Source, name: str) -> None:
        """Defines a struct for a result whose columns are the keys, and so may be a named size."""
        members = [f"using Type = {TYPES[self.value.dtype].cuda};", *self._addressing(source, name.lower(), True)]
        source.define(struct(name, members))

    def define_for_tma(self, source: Source, name: str, box_rows: int, has_lengths: bool) -> None:
        """Defines a struct with a tensor map, unless `box_rows` is 0, and with `row` if some tiles need that."""
        prefix = name.lower()
        members = [f"static constexpr int BOX_ROWS = {box_rows}, HAS_LENGTHS = {int(has_lengths)};"]
        members += self._common(source, prefix)
        members += self._addressing(source, prefix) if has_lengths or not box_rows else []
        members += self._map(source, prefix, box_rows) if box_rows else []
        source.define(struct(name, members))

    def define_transposed(self, source: Source, name: str) -> None:
        """Defines a struct with a tensor map, for an operand whose last two axes are swapped. A box is one slab."""
        columns = self.value.dims[2]
        members = [
            f"using Type = {TYPES[self.value.dtype].cuda};",
            f"static constexpr int COLUMNS = {columns}, BOX_ROWS = {round_up(columns, 16)}, HAS_LENGTHS = 0;",
        ]
        source.define(struct(name, [*members, *self._map(source, name.lower(), round_up(columns, 16))]))

    def _common(self, source: Source, prefix: str, parts: int = 1) -> list[str]:
        value, columns = self.value, self.value.dims[3] // parts
        has_vectors = value.dtype in (*SIXTEEN_BIT, *FP8) and self.vector > 1 and columns % self.vector == 0
        members = [
            f"using Type = {TYPES[value.dtype].cuda};",
            f"static constexpr int COLUMNS = {columns}, HAS_VECTORS = {int(has_vectors)};",
        ]
        if value.ragged_offset:
            members.append(self._define_start(source, prefix))
        if self.table:
            table, pages = (
                source.pointer(f"{prefix}_table", self.table),
                source.integer(f"{prefix}_pages", value.dims[0]),
            )
            across, along = (source.integer(f"{prefix}_table{n}", self.table.strides[n]) for n in (0, 2))
            members += [
                "static DEVICE int page(const Params& p, Index batch, Index row) {  // -1 if there is no such page",
                f"  i64 page = {table}[batch * {across} + u32(row) / {value.dims[2]} * {along}];",
                f"  page += page < 0 ? {pages} : 0;",
                f"  return u64(page) < u64({pages}) ? page : -1;",
                "}",
            ]
        return members

    def _addressing(self, source: Source, prefix: str, is_written: bool = False) -> list[str]:
        value = self.value
        batch, head, row, column = (source.integer(f"{prefix}_stride{n}", s) for n, s in enumerate(self._strides))
        start, paging = "start(p, batch)" if value.ragged_offset else f"batch * {batch}", ""
        if self.table:
            paging = f"if ((batch = page(p, batch, row)) < 0) return nullptr; row = u32(row) % {value.dims[2]}; "
        address = f"{source.pointer(prefix, value, is_written)} + {start} + ({self._own_head} * {head} + row * {row})"
        qualifier = "" if is_written else "const "
        return [
            self._row_count(source, prefix),
            f"static DEVICE Index step(const Params& p) {{ return {1 if self._strides[3] == 1 else column}; }}",
            f"static DEVICE {qualifier}Type* row(const Params& p, Index batch, Index head, Index row) "
            f"{{ {paging}return {address}; }}",
        ]

    def _map(self, source: Source, prefix: str, box_rows: int) -> list[str]:
        """A ragged tensor's last coordinate counts the vectors before its sequence.

        Such a map has no end, so the kernel must ask only for rows that `define_row_count` says are stored.
        """
        value, size = self.value, TYPES[self.value.dtype].size
        dims = [dim if stride else 1 for dim, stride in zip(value.dims[2::-1], self._strides[2::-1], strict=True)]
        strides = [stride * size or VECTOR_BYTES for stride in self._strides[2::-1]]
        row, head, batch = "row", self._own_head if dims[1] > 1 else "0", "batch" if dims[2] > 1 else "0"
        if value.ragged_offset:
            dims[2], strides[2], batch = 2**31 - 1, VECTOR_BYTES, f"int(start(p, batch) / {self.vector})"
        if self.table:  # TMA fills the page -1 with zeros
            row, batch = f"int(u32(row) % {value.dims[2]})", "page(p, batch, row)"
            batch = batch if dims[2] > 1 else f"smaller({batch}, 0)"
        tensor_map = TensorMap(value, (value.dims[3], *dims), tuple(strides), (SLAB_BYTES // size, box_rows, 1, 1))
        member = source.tensor_map(f"{prefix}_map", tensor_map)
        return [
            f"static DEVICE const TensorMap& map(const Params& p) {{ return {member}; }}",
            "static DEVICE Vec<int, 4> coordinates(const Params& p, int batch, int head, int row) "
            f"{{ return {{0, {row}, int({head}), {batch}}}; }}",
        ]

    def define_row_count(self, source: Source, name: str) -> str:
        """Returns an expression for the number of rows that are stored of the sequence `batch`."""
        source.define(struct(name, [*self._common(source, name.lower()), self._row_count(source, name.lower())]))
        return f"{name}::rows(p, batch)"

    def _row_count(self, source: Source, prefix: str) -> str:
        value = self.value
        rows = source.integer(f"{prefix}_rows", value.dims[2])
        if value.ragged_offset:
            source.define('#include "ragged.cuh"')
            source.reaches(value.nbytes)
            step = source.divisor(f"{prefix}_step", value.strides[2])
            row_span = source.integer(f"{prefix}_row_span", ragged.row_span(value))
            bounds = f"{rows}, {step}, {row_span}, {source.capacity(f'{prefix}_capacity', value)}"
            rows = f"stored_rows<{self.vector}>(start(p, batch), start(p, batch + 1), {bounds})"
        return f"static DEVICE Index rows(const Params& p, Index batch) {{ return {rows}; }}"

    @property
    def _own_head(self) -> str:
        return f"Index(u32(head) / {self.heads // self.value.dims[1]})"

    def _define_start(self, source: Source, prefix: str) -> str:
        assert self.value.ragged_offset
        start = element_of(source, f"{prefix}_offsets", self.value.ragged_offset, "batch")
        if self.value.ragged_multiplier != 1:  # unsigned, as any offset may come; `stored_rows` bounds the result
            start = f"i64(u64({start}) * {source.integer(f'{prefix}_multiplier', self.value.ragged_multiplier)})"
        return f"static DEVICE i64 start(const Params& p, Index batch) {{ return {start}; }}"


def element_of(source: Source, name: str, vector: Value, index: str) -> str:
    """An element of a tensor that has at most one axis longer than 1."""
    stride = source.integer(f"{name}_stride", max(broadcast_strides(vector.dims, vector.strides, len(vector.dims))))
    return f"{source.pointer(name, vector)}[{index} * {stride}]"


def repack(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    tensors = (*group.anchor.inputs, *group.anchor.outputs)
    given, made = (Sequences(value, group.dims[1]) for value in tensors)

    def kernels(config: None) -> list[Kernel]:
        source, width = Source("repack"), min(given.vector, made.vector)
        source.constants(THREADS=elementwise.THREADS, WIDTH=width)
        source.integer("threads", prod(group.dims) // width)
        source.divisor("heads", group.dims[1])
        source.divisor("rows", group.dims[2])
        given.define(source, "From")
        made.define(source, "To", is_written=True)
        return [
            source.kernel("varlen.cuh", ceil_div(prod(group.dims) // width, elementwise.THREADS), elementwise.THREADS)
        ]

    return [Candidate(("repack",), None, target.launch_microseconds + memory_microseconds(tensors, target), kernels)]
