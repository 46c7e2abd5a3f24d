"""Generates the kernels of elementwise.cuh: pointwise work, direct sums, copies and transforms, on any strides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from string import ascii_uppercase

from frontend.backends.gpu.arch.costs import SECTOR_BYTES, memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import Storing, define_epilogue, define_prologue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Loop, Loops, Nest, Side, Walk, axis_loops, count
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.contraction import Contraction
from frontend.ops.nested import Remap, Transform
from frontend.passes.fuse.rules import has_random
from frontend.planner.candidate import Candidate

THREADS = 128
MAX_INPUTS = len(ascii_uppercase)  # each input's struct is named by a letter
FULL_UNROLL, PARTIAL_UNROLL = 64, 8
ENOUGH_THREADS = 2**15  # to hide the latency of long sums
LONG_GRID_THREADS = 2**19  # about two waves
NARROW_BYTES = 4  # of one thread
MAX_PATCH, PATCH_LANES, MIN_TRANSPOSED = 64, 8, 2**20  # a thread's elements; threads in a row; a copy's elements


def pointwise(group: Group, target: Target, storing: Storing | None = None) -> Candidate:
    loops = axis_loops(group.dims)
    work = Work("pointwise", group, Nest.of([], loops, column=loops), storing=storing)
    return work.candidate(target)


def summation(group: Group, nest: Nest, target: Target) -> Candidate:
    """Sums the anchor's one input, or the product of its two, over the K loops of a nest."""

    def configure(source: Source) -> None:
        source.constants(IS_PRODUCT=len(nest.inputs) == 2)
        if len(nest.inputs) == 1:
            source.define("using B = A;")

    work = Work("sum", group, nest)
    if (height := _transposed_rows(work)) > 1:
        return replace(work, header="transpose", height=height).candidate(target, engine="direct")
    return work.candidate(target, configure, engine="direct")


def _transposed_rows(work: "Work") -> int:
    """The rows of a large copy that one load brings, if its input is contiguous across them; see transpose.cuh."""
    is_copy = len(work.operands) == 1 and not (work.k_loops or work.group.prologue or work.group.epilogue)
    if not is_copy or prod(map(typical, work.group.dims)) < MIN_TRANSPOSED:
        return 1
    return Access(work.operands[0], work.arranged.inputs[0]).vector(Side.ROW, MAX_PATCH // work.width)


def direct_candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor and isinstance(group.anchor.op, Contraction)
    return [summation(group, group.anchor.op.nest, target)]


def moved(group: Group, target: Target) -> Candidate:
    """Runs a Remap or a Transform."""
    assert group.anchor
    op = group.anchor.op
    if isinstance(op, Remap):
        return summation(group, op.nest, target)
    assert isinstance(op, Transform)

    tiles, *operands = group.anchor.inputs
    transform = replace(group, anchor=replace(group.anchor, inputs=(tiles,)))
    work = Work("transform", transform, replace(op.nest, inputs=op.nest.inputs[:1]), owns_rows=True, widest=1)

    def configure(source: Source) -> None:
        source.constants(NEW_SIZE=len(op.matrix), SIZE=len(op.matrix[0]))
        source.macro("MATRIX", repr(op.matrix).replace("(", "{").replace(")", "}"))
        if op.plain:
            source.macro("IS_LAST", "1")
            define_plain_sum(source, operands, op.nest.with_free_sides(*work.arranged.sides[: Side.K]).inputs[1:])

    return work.candidate(target, configure)


def define_plain_sum(source: Source, operands: Sequence[Value], walks: Sequence[Walk]) -> None:
    """Defines what plain_sum.cuh expects."""
    source.integer("terms", count(walks[0].sides[Side.K]))
    for name, value, walk in zip("XW", operands, walks, strict=True):
        Access(value, walk).define_input(source, name, Side.COLUMN, 1)


def copy(node: Node, target: Target) -> Candidate:
    return moved(Group.of(node), target)


def copy_together(nodes: Sequence[Node], nest: Nest, target: Target) -> Candidate:
    """Runs in one kernel several Remaps that share this nest, which has no K loops."""
    inputs, outputs = tuple(node.inputs[0] for node in nodes), tuple(node.outputs[0] for node in nodes)
    group = Group.of(replace(nodes[0], inputs=inputs, outputs=outputs))
    work = Work("copies", group, replace(nest, inputs=nest.inputs * len(nodes)))
    return work.candidate(target, lambda source: source.macro("INPUTS", ", ".join(work.names)))


@dataclass(frozen=True)
class Work:
    """A kernel made of elementwise.cuh and the header that defines its `compute`."""

    header: str
    group: Group
    nest: Nest
    owns_rows: bool = False  # one thread computes all the rows of its column
    follows_input: bool = False  # a thread's columns must be one vector of the first input
    steps: Loops | None = None  # a thread's inner loops, if they are not the first input's K loops
    widest: int = VECTOR_BYTES
    height: int = 1  # a thread's rows, which one load of the input brings
    storing: Storing | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.group.anchor.inputs if self.group.anchor else ()

    @property
    def names(self) -> str:
        return ascii_uppercase[: len(self.operands)]

    @property
    def k_loops(self) -> Loops:
        return self.nest.sides[Side.K] if self.steps is None else self.steps

    @property
    def _typical_k(self) -> int:
        return typical(count(self.k_loops))

    @cached_property
    def arranged(self) -> Nest:
        """The nest with threads in the result's memory order. Loops up to the input's contiguous one become rows."""
        batch, row, column, _ = self.nest.output.sides
        store = Access(self.group.stores[0], self.nest.output)
        free = [loop for loop in (column if self.owns_rows else (*batch, *row, *column)) if loop.extent > 1]
        free.sort(key=lambda loop: -store.stride(loop))
        cut = 0 if self.owns_rows else self._input_loop(free)
        nest = self.nest.with_free_sides((), row if self.owns_rows else free[:cut], free[cut:])
        if nest.sizes[Side.ROW] != 1 or typical(nest.sizes[Side.COLUMN]) <= THREADS:
            return nest
        return nest.with_tail() if self.owns_rows else self._by_padded_rows(nest.with_tail())

    def _by_padded_rows(self, nest: Nest) -> Nest:
        """If the result's long rows end inside a vector but each starts on one, then each row has a tail."""
        store, columns = Access(self.group.stores[0], nest.output), nest.output.sides[Side.COLUMN]
        inner, *outer = store.merged_loops[Side.COLUMN]
        if not outer or not is_fixed(length := count(inner.loops)) or length <= THREADS:
            return nest
        by_rows = nest.with_free_sides((), columns[: -len(inner.loops)], inner.loops)
        return by_rows if replace(store, walk=by_rows.output).vector(Side.COLUMN) > store.vector(Side.COLUMN) else nest

    def _input_loop(self, free: list[Loop]) -> int:
        """The number of loops up to and including the input's contiguous one; 0 if the result's is the same."""
        inputs = [*map(Access, self.operands, self.nest.inputs)]
        inputs += [Access.broadcast(value, self.nest.output) for value in self.group.loads]
        largest = max(inputs, key=lambda access: typical(access.value.nbytes), default=None)
        strides = [largest.stride(loop) for loop in free] if largest else []
        return strides.index(1) + 1 if 1 in strides[:-1] and strides[-1] > 1 and len(self.operands) < 2 else 0

    @cached_property
    def width(self) -> int:
        tensors = (*self.operands, *self.group.loads, *self.group.stores)
        most = min(self.widest, VECTOR_BYTES // min(TYPES[value.dtype].size for value in tensors))
        width = Access(self.group.stores[0], self.arranged.output).contiguous(Side.COLUMN, most)
        if self.follows_input or count(self.k_loops) > 1:
            inputs = self._inputs[:1] if self.follows_input else self._inputs
            width = max(access.contiguous(Side.COLUMN, width) for access in inputs)
        elements = prod(map(typical, self.group.dims))
        while width > 1 and self._typical_k > PARTIAL_UNROLL and elements < width * ENOUGH_THREADS:
            width //= 2
        return width

    @property
    def _block(self) -> int:
        """Threads per block. A GPU starts about one block per nanosecond, so blocks with little work are larger."""
        tensors = (*self.operands[:1], *self.group.loads, *self.group.stores)
        thread_bytes = self.width * max(TYPES[value.dtype].size for value in tensors)
        is_long = prod(map(typical, self.group.dims)) >= self.width * self.height * LONG_GRID_THREADS
        is_light = self._typical_k <= 2 * PARTIAL_UNROLL and not self.owns_rows
        if not is_light or (thread_bytes >= VECTOR_BYTES and not is_long):
            return THREADS
        return (4 if is_long and thread_bytes * self.height <= NARROW_BYTES and not self.k_loops else 2) * THREADS

    @property
    def _inputs(self) -> list[Access]:
        return list(map(Access, self.operands, self.arranged.inputs))

    def candidate(
        self, target: Target, configure: Callable[[Source], None] = lambda source: None, engine: str = ""
    ) -> Candidate:
        name = engine or self.header
        return Candidate((name,), None, self._microseconds(target), lambda _: [self._kernel(configure)])

    def _microseconds(self, target: Target) -> float:
        if self.group.stores[0].role is Role.CONSTANT:
            return 0  # it runs at build
        (_, rows, columns, _), k, prologue = map(typical, self.arranged.sizes), self._typical_k, self.group.prologue
        memory = memory_microseconds([*self.operands, *self.group.loads, *self.group.stores], target)
        per_load = sum(2 + 10 / access.vector(Side.COLUMN, self.width) for access in self._inputs)
        per_load += instructions(prologue.epilogue) + 2 * len(prologue.loads) if prologue else 0
        per_column = k * per_load + rows * 8 if self.owns_rows else rows * (k * per_load + 20 / self.width)
        issued = (
            (per_column + rows * instructions(self.group.epilogue)) * columns / (target.sms * 96 * target.megahertz)
        )
        return (
            target.launch_microseconds + max(memory, issued) + target.load_microseconds * (1 + k / (2 * PARTIAL_UNROLL))
        )

    def _kernel(self, configure: Callable[[Source], None]) -> Kernel:
        nest, width, anchor = self.arranged, self.width, self.group.anchor
        source = Source(anchor.op.label if anchor else "pointwise")
        rows, k = () if self.owns_rows else nest.sides[Side.ROW], count(self.k_loops)
        whole, tail = divmod(nest.sizes[Side.COLUMN], width)
        vectors, block = whole + tail, self._block
        sector = max(1, SECTOR_BYTES // (width * TYPES[self.group.stores[0].dtype].size))
        lanes = min(typical(vectors), PATCH_LANES if self.height > 1 else sector) if rows else 1
        lanes = vectors if rows and nest.output.has_tail else lanes
        total = count(rows) // self.height * round_up(vectors, lanes)
        is_short = is_fixed(k) and 0 < k <= FULL_UNROLL // (4 if len(self.operands) > 1 else 1)
        source.constants(
            THREADS=block, WIDEST=width, HAS_TAIL=not is_multiple(nest.sizes[Side.COLUMN], width), LANES=lanes
        )
        source.constants(UNROLL=k if is_short else PARTIAL_UNROLL)
        source.integer("threads", total)
        source.integer("vectors", vectors)
        source.integer("whole", whole)
        source.divisor("rows", count(rows) // self.height, any(loop.is_dynamic for loop in rows))
        source.size("k", self.k_loops)
        if anchor:
            source.define(f"using Accumulator = {TYPES[anchor.arithmetic].cuda};\n")
        for name, access in zip(self.names, self._inputs, strict=True):
            if name == "A" and self.group.prologue:
                access.define(source, name, Side.COLUMN, width, None, "static constexpr bool IS_COMPUTED = true;")
                define_prologue(source, self.group.prologue, access.walk, Side.COLUMN)
            elif self.height > 1:
                access.define_input(source, name, Side.ROW, self.height)
            else:
                access.define_input(source, name, Side.COLUMN, width)
        configure(source)
        define_epilogue(source, self.group, nest.output, storing=self.storing)
        kernel = source.kernel(f"{self.header}.cuh", ceil_div(total, block), block)
        return replace(kernel, allows_spare_blocks=True, allows_variants=not (anchor or has_random(self.group.nodes)))
