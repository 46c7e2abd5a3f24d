"""Generates the kernel of matvec.cuh, for a matrix-vector product with its feeders."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES
from frontend.backends.gpu.codegen.expressions import (
    Statements,
    declared,
    define_totals,
    indented,
    instructions,
    total_words,
)
from frontend.backends.gpu.codegen.fused import define_loads
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.reduction.kernel import Rows
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Side, Walk, affine, axis_loops

from .streamed import STREAMING, Streamed

MAX_THREADS, ROWS = (256, 512), (8, 4, 2, 1)
MAX_LOADS = 16  # of matrix vectors that a thread has in flight, each in four registers
ISSUE_RATE = 96  # instructions of threads that an SM sustains in a cycle
PRODUCT, MERGE = 2, 14  # instructions: for an element of a matrix, and for a thread's part in summing a row
SPARE_REGISTERS = 40  # beyond those that hold operands


class Model(Coefficients, name="streaming"):
    """Fitted on an H100."""

    # Small blocks keep memory busy as a kernel starts and ends, but each must load the vector.
    REFETCH = 0.01  # the time of reading as many bytes from a cache as the matrices have, relative to a copy's
    START_MICROSECONDS = 1.2e-3  # for each block
    BLOCK_MICROSECONDS = 3.5e-5  # for each byte of the matrices that one block loads


class Config(NamedTuple):
    threads: int
    rows: int  # of each matrix, for a block

    @property
    def name(self) -> str:
        return f"{self.rows} row(s) for {self.threads} threads"


@dataclass(frozen=True)
class Streaming:
    work: Streamed
    target: Target

    @property
    def _vector(self) -> Value:
        return self.work.vectors.viewed((self._length,), self.work.vectors.strides[-1:])

    @cached_property
    def _making(self) -> Group | None:
        """The feeder that gives the vector."""
        return next((feeder for feeder in self.work.group.feeders if not feeder.anchor), None)

    @property
    def _length(self) -> int:
        return self.work.size(Side.K)

    @property
    def _width(self) -> int:
        return VECTOR_BYTES // TYPES[self.work.matrices[0].dtype].size

    def _items(self, threads: int) -> int:
        """The loads along a row that each of so many threads makes."""
        return ceil_div(self._length, self._width * threads)

    def configs(self) -> list[Config]:
        sizes = dict.fromkeys(
            round_up(ceil_div(self._length, self._width * self._items(most)), 32) for most in MAX_THREADS
        )
        every = (Config(threads, rows) for threads in sizes for rows in ROWS)
        return [each for each in every if each.rows * self._items(each.threads) * len(self.work.matrices) <= MAX_LOADS]

    @cached_property
    def _vector_bytes(self) -> int:
        """What each block loads for an element of the vector."""
        loads = self._making.loads if self._making else [self._vector]
        return sum(TYPES[value.dtype].size for value in loads)

    def _blocks_per_sm(self, config: Config) -> int:
        """By an estimate of the registers. Unbounded, the compiler takes so many that no two blocks overlap."""
        held = (
            self._items(config.threads)
            * (config.rows * len(self.work.matrices) * VECTOR_BYTES + self._width * self._vector_bytes)
            // 4
        )
        is_wide = any(TYPES[node.arithmetic].size > 4 for node in self.work.group.nodes) or self._width > 8
        registers = round_up(held + SPARE_REGISTERS * (1 + is_wide), 8)
        return max(1, REGISTERS_PER_SM // (registers * round_up(config.threads, 128)))

    def microseconds(self, config: Config) -> float:
        model = self.target.costs.of(Model)
        target, lines = self.target, self.work.lines_in_launch(self.target)
        share = self.work.lines / lines
        memory = memory_microseconds(self.work.matrices, target) / share
        shared = self._vector_bytes * self._width / (VECTOR_BYTES * config.rows * len(self.work.matrices))
        memory *= STREAMING + model.REFETCH * shared
        vector = PRODUCT + (instructions(self._making.epilogue) if self._making else 0)
        row = self._length * (PRODUCT * len(self.work.matrices) + vector / config.rows)
        row += MERGE * config.threads * len(self.work.matrices)
        rows = lines / len(self.work.matrices)
        issuing = rows * row / (ISSUE_RATE * target.sms * target.megahertz)
        issuing = soft_maximum(issuing, rows / config.rows * model.START_MICROSECONDS)
        block = (
            model.BLOCK_MICROSECONDS * config.rows * len(self.work.matrices) * self._length * VECTOR_BYTES / self._width
        )
        fixed = target.launch_microseconds + (1 - share) * target.load_microseconds
        return fixed + share * (block + soft_maximum(memory, issuing))

    def kernels(self, config: Config) -> list[Kernel]:
        assert self.work.group.anchor
        source, arithmetic = Source("matvec"), TYPES[self.work.group.anchor.arithmetic]
        # In bytes for each warp. The states of a norm may need padding.
        states = 8 * total_words(self._making.reductions) if self._making else 0
        shared_bytes = config.threads // 32 * max(states, len(self.work.matrices) * config.rows * arithmetic.size)
        source.constants(THREADS=config.threads, ROWS=config.rows, ITEMS=self._items(config.threads), WIDTH=self._width)
        source.constants(LENGTH=self._length, SHARED_BYTES=shared_bytes, BLOCKS_PER_SM=self._blocks_per_sm(config))
        source.integer("prefetching", self.target.sms * self._blocks_per_sm(config) // 2)
        source.define(f"using Accumulator = {arithmetic.cuda};\n")
        _define_vector(source, self._making, self._vector)
        self.work.define(source, self._width)
        blocks = ceil_div(self.work.size(Side.COLUMN), config.rows)
        return [self.work.sharing(source.kernel("matvec.cuh", blocks, config.threads, shared_bytes))]


def _define_vector(source: Source, making: Group | None, vector: Value) -> None:
    """Defines `fetch_vector(block)`, which starts the loads, and returns a function for the thread's part of X."""
    loops = axis_loops(making.dims if making else vector.dims)
    walk = Walk(((), (), (), loops), tuple(map(affine, loops)))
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
