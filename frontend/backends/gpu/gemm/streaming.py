"""Generates the kernel of matvec.cuh, for a matrix-vector product with its feeders."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from frontend.backends.gpu.arch.costs import LAUNCH_MICROSECONDS, LOAD_MICROSECONDS, memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.expressions import (
    Statements,
    declared,
    define_totals,
    indented,
    instructions,
    total_words,
)
from frontend.backends.gpu.codegen.fused import define_epilogue, define_loads
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.reduction.kernel import Rows
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import Dims, ceil_div, round_up
from frontend.ir.loops import Side, Walk, affine, axis_loops
from frontend.ir.sizes import typical
from frontend.passes.fuse.feeders import VectorProduct

MAX_THREADS, ROWS = 256, (8, 4, 2, 1)
MAX_LOADS = 16  # of matrix vectors that a thread has in flight, each in four registers
ISSUE_RATE = 96  # instructions of threads that an SM sustains in a cycle
PRODUCT, MERGE = 2, 14  # instructions: for an element of a matrix, and for a thread's part in summing a row
SPARE_REGISTERS = 40  # beyond those that hold operands
# Costs relative to streaming the same bytes: the gaps between blocks if an SM holds only one, and reading from a cache.
GAPS, REFETCH = 0.05, 0.02


class Config(NamedTuple):
    threads: int
    rows: int  # of each matrix, for a block

    @property
    def name(self) -> str:
        return f"{self.rows} row(s) for {self.threads} threads"


@dataclass(frozen=True)
class Streaming:
    group: Group
    products: tuple[VectorProduct, ...]  # the anchor's, then that of any feeder

    @cached_property
    def _making(self) -> Group | None:
        """The feeder that gives the vector."""
        return next((feeder for feeder in self.group.feeders if not feeder.anchor), None)

    @property
    def _length(self) -> int:
        return self.products[0].vector.dims[0]

    @property
    def _width(self) -> int:
        return VECTOR_BYTES // TYPES[self.products[0].matrix.dtype].size

    @property
    def _items(self) -> int:
        return ceil_div(self._length, self._width * MAX_THREADS)

    def configs(self) -> list[Config]:
        threads = round_up(ceil_div(self._length, self._width * self._items), 32)
        return [Config(threads, rows) for rows in ROWS if rows * self._items * len(self.products) <= MAX_LOADS]

    @cached_property
    def _vector_bytes(self) -> int:
        """What each block loads for an element of the vector."""
        loads = self._making.loads if self._making else [self.products[0].vector]
        return sum(TYPES[value.dtype].size for value in loads)

    def _blocks_per_sm(self, config: Config) -> int:
        """By an estimate of the registers. Unbounded, the compiler takes so many that no two blocks overlap."""
        held = self._items * (config.rows * len(self.products) * VECTOR_BYTES + self._width * self._vector_bytes) // 4
        is_wide = any(TYPES[node.arithmetic].size > 4 for node in self.group.nodes) or self._width > 8
        registers = round_up(held + SPARE_REGISTERS * (1 + is_wide), 8)
        return max(1, REGISTERS_PER_SM // (registers * round_up(config.threads, 128)))

    def microseconds(self, config: Config, target: Target) -> float:
        """The ranking does not depend on N, so that projections of several widths can share a launch."""
        memory = memory_microseconds([product.matrix for product in self.products], target)
        shared = self._vector_bytes * self._width / (VECTOR_BYTES * config.rows * len(self.products))
        memory *= 1 + GAPS / self._blocks_per_sm(config) + REFETCH * shared
        vector = PRODUCT + (instructions(self._making.epilogue) if self._making else 0)
        row = self._length * (PRODUCT * len(self.products) + vector / config.rows)
        row += MERGE * config.threads * len(self.products)
        issuing = typical(self.products[0].matrix.dims[0]) * row / (ISSUE_RATE * target.sms * target.megahertz)
        return LAUNCH_MICROSECONDS + LOAD_MICROSECONDS + soft_maximum(memory, issuing)

    def kernels(self, config: Config) -> list[Kernel]:
        assert self.group.anchor
        source, arithmetic = Source("matvec"), TYPES[self.group.anchor.arithmetic]
        rows, k = axis_loops(self.products[0].matrix.dims)
        # In bytes for each warp. The states of a norm may need padding.
        states = 8 * total_words(self._making.reductions) if self._making else 0
        shared_bytes = config.threads // 32 * max(states, len(self.products) * config.rows * arithmetic.size)
        source.constants(THREADS=config.threads, ROWS=config.rows, ITEMS=self._items, WIDTH=self._width)
        source.constants(LENGTH=self._length, SHARED_BYTES=shared_bytes, BLOCKS_PER_SM=self._blocks_per_sm(config))
        source.integer("rows", rows.extent)
        source.define(f"using Accumulator = {arithmetic.cuda};\n")
        walk = Walk(((), (), (rows,), (k,)), (affine(rows), affine(k)))
        names = [f"Matrix{number}" for number in range(len(self.products))]
        for name, product in zip(names, self.products, strict=True):
            Access(product.matrix, walk).define_input(source, name, Side.K, self._width)
        source.macro("MATRICES", ", ".join(names))
        _define_vector(source, self._making, self.products[0].vector)
        define_epilogue(source, self._finishing(), _walk(self.group.dims, Side.COLUMN))
        kernel = source.kernel("matvec.cuh", ceil_div(rows.extent, config.rows), config.threads, shared_bytes)
        return [replace(kernel, allows_spare_blocks=True)]

    def _finishing(self) -> Group:
        """The work on the sums, as the epilogue of an anchor that has an output for each matrix."""
        assert self.group.anchor
        sums, nodes = self.group.anchor.outputs, self.group.epilogue
        for feeder in self.group.feeders:
            if feeder.anchor:
                sums, nodes = sums + feeder.anchor.outputs, feeder.epilogue + nodes
        return Group(replace(self.group.anchor, outputs=sums), nodes, self.group.stores)


def _walk(dims: Dims, side: Side) -> Walk:
    """A walk along one side, through a tensor that is a vector."""
    loops = axis_loops(dims)
    return Walk(((), (), (), ()), tuple(map(affine, loops))).with_side(side, loops)


def _define_vector(source: Source, making: Group | None, vector: Value) -> None:
    """Defines `fetch_vector(block)`, which starts the loads, and returns a function for the thread's part of X."""
    walk = _walk(making.dims if making else vector.dims, Side.K)
    loads = define_loads(source, "Early", making.loads if making else [vector], walk, Side.K, is_elementwise=False)
    body = [f"const auto {name.lower()} = block.template get<{name}>();" for name in loads.values()]
    later = ["const Params& p = block.p;", *_computation(source, making, loads)] if making else ["return early0;"]
    body += ["return [=] {", *indented(later), "};"]
    source.define("\n".join(["DEVICE auto fetch_vector(const auto& block) {", *indented(body), "}\n"]))


def _computation(source: Source, group: Group, loads: dict[Value, str]) -> list[str]:
    """A sweep for each level of reductions, then one for the result. Every operand is already in registers."""
    rows, lines = Rows(group, (1,) * len(group.dims)), list[str]()
    known: dict[Value, str] = {}  # the values that follow from reductions

    def statements(element: str) -> Statements:
        names = {value: name.lower() + element for value, name in loads.items()}
        return Statements(source, names | {value: f"{name}[0]" for value, name in known.items()})

    def sweep(work: Statements) -> list[str]:
        return ["block.sweep([&](int item) {", *indented(work.loop("WIDTH")), "});"]

    for number, nodes in enumerate(rows.levels):
        reductions: list[Node] = [node for node in nodes if node.op.is_reduction]
        state, totals = f"State{number}", f"totals{number}"
        define_totals(source, state, reductions)
        folding, following = statements("[item][i]"), statements("[0][0]")
        folding.compute(rows.swept_nodes(reductions, []))
        folding.lines.append(f"Vec<{state}, WIDTH> terms;")
        folding.assign_terms("terms", reductions)
        folding.lines.append(f"{totals}[0] = {totals}[0].with(terms[i]);")
        following.unpack(totals, reductions)
        following.compute(nodes)
        made = {v: f"row{number}_{n}" for n, v in enumerate(value for node in nodes for value in node.outputs)}
        following.assign(made)
        known |= made
        lines += [f"Vec<{state}, 1> {totals};", *sweep(folding), f"{totals}[0] = block.all_reduce({totals}[0]);"]
        lines += [*declared(made, "1"), *following.loop("1")]

    last, (result,) = statements("[item][i]"), group.stores
    last.compute(rows.swept_nodes([], [result]))
    last.assign({result: "result[item]"})
    return [*lines, f"Vec<Vec<{TYPES[result.dtype].cuda}, WIDTH>, ITEMS> result{{}};", *sweep(last), "return result;"]
