"""Generates the kernel of reduction.cuh for a group that reduces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from frontend.backends.gpu.arch.costs import stored_bytes
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.expressions import (
    Statements,
    declared,
    define_totals,
    indented,
    instructions,
    total_words,
)
from frontend.backends.gpu.codegen.fused import define_loads, define_partial_totals, define_stores
from frontend.backends.gpu.codegen.random import define_generators
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Node, Value, leading_to
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import Dims
from frontend.ir.loops import Affine, Loop, LoopKind, Side, Walk, affine, axis_loops, count
from frontend.ir.sizes import interval, is_fixed, typical
from frontend.ops.monoid import Reduce
from frontend.ops.nested import temporary

from . import unaligned
from .config import RowConfig, RowProblem

MAX_WIDTH = 8
SMALLEST_COPY, FAST_ACCESS = 4, 8  # bytes; aligned accesses of FAST_ACCESS beat unaligned sweeps with 16


@dataclass(frozen=True)
class Rows:
    """A group seen as rows to reduce. The axes that `shape` keeps number the rows, and the others are K."""

    group: Group
    shape: Dims

    @staticmethod
    def of(group: Group) -> Rows:
        """Of two kinds of reductions, the rows' is that whose result is broadcast, or else the contiguous one."""
        made = {value for node in group.epilogue for value in node.outputs}
        broadcast = {
            v.dims for node in group.epilogue if node.op.domain == group.dims for v in node.inputs if v in made
        }
        options = (Rows(group, shape) for shape in dict.fromkeys(node.op.dims for node in group.reductions))
        return max(options, key=lambda rows: (rows.shape in broadcast, rows.along is Side.K))

    @cached_property
    def column_reductions(self) -> tuple[Node, ...]:
        """The reductions across the rows, which keep K, such as the gradient of a layer norm's scale."""
        return tuple(node for node in self.group.reductions if node.op.dims != self.shape)

    @cached_property
    def levels(self) -> list[list[Node]]:
        """For each sweep that reduces: its reductions, then the nodes that work on one value for each row."""
        level, levels = dict[Value, int](), list[list[Node]]()
        for node in self.group.epilogue:
            known = max(level.get(value, 0) for value in node.inputs) + isinstance(node.op, Reduce)
            level |= dict.fromkeys(node.outputs, known)
            if node.op.dims == self.shape:
                levels += [[] for _ in range(known - len(levels))]
                levels[known - 1].append(node)
        return [sorted(nodes, key=lambda node: not isinstance(node.op, Reduce)) for nodes in levels]

    def following(self, reductions: Sequence[Node]) -> list[Node]:
        """These reductions, and the nodes that work on their results."""
        return [node for node in self.group.epilogue if node.op.dims == reductions[0].op.dims]

    @cached_property
    def reduced(self) -> set[Value]:
        return {value for nodes in self.levels for node in nodes for value in node.outputs}

    @cached_property
    def element_stores(self) -> list[Value]:
        full = {value for node in self.group.epilogue if node.op.dims == self.group.dims for value in node.outputs}
        return [value for value in self.group.stores if value in full]

    @cached_property
    def has_last_sweep(self) -> bool:
        """Whether anything full-size has to wait for a reduction."""
        needed = leading_to(self.group.epilogue, self.element_stores)
        return bool(self.column_reductions) or not self.levels or any(isinstance(node.op, Reduce) for node in needed)

    @cached_property
    def sweeps(self) -> list[tuple[list[Node], list[Value]]]:
        """The reductions and stores of each sweep. Only the last stores, so that an output may overwrite an input."""
        reducing = [[node for node in nodes if isinstance(node.op, Reduce)] for nodes in self.levels]
        *early, last = [*reducing, *([list(self.column_reductions)] if self.has_last_sweep else [])]
        return [*((reductions, []) for reductions in early), (last, self.element_stores)]

    def swept_nodes(self, reductions: Sequence[Node], stores: Sequence[Value]) -> tuple[Node, ...]:
        summed = [value for node in reductions for value in node.inputs]
        return leading_to(self.group.epilogue, [*summed, *stores], self.reduced)

    @cached_property
    def _largest(self) -> Value:
        full = [value for node in self.group.epilogue for value in node.inputs if value.dims == self.group.dims]
        stored = [value for value in (*self.group.loads, *self.element_stores) if value.dims == self.group.dims]
        return max(stored or full, key=stored_bytes)

    @cached_property
    def walk(self) -> Walk:
        loops = axis_loops(self.group.dims)
        ordered = [loops[axis] for axis in self._largest.order if loops[axis].extent > 1]
        rows, length = (
            [x for x in ordered if (self.shape[loops.index(x)] > 1) is is_kept] for is_kept in (True, False)
        )
        return Walk(((), tuple(rows), (), tuple(length)), tuple(map(affine, loops)))

    @cached_property
    def along(self) -> Side:
        innermost = [axis for axis in self._largest.order if self.group.dims[axis] > 1][-1]
        return Side.ROW if self.shape[innermost] > 1 else Side.K

    @cached_property
    def k_loads(self) -> list[Access]:
        """The operands that vary along a row."""
        loads = (Access.broadcast(value, self.walk) for value in self.group.loads)
        return [access for access in loads if access.moves_with(Side.K)]

    def _is_streamed(self, access: Access) -> bool:
        """Whether an operand is streamed from DRAM, rather than cached because all the rows share it."""
        return access.moves_with(Side.ROW) or not self.walk.sides[Side.ROW]

    @cached_property
    def streamed(self) -> list[Access]:
        return list(filter(self._is_streamed, self.k_loads))

    @cached_property
    def cached(self) -> list[Access]:
        return [access for access in self.k_loads if not self._is_streamed(access)]

    @cached_property
    def _widths(self) -> tuple[int, int]:
        """The widest vector of an aligned sweep, and of a sweep that may start before its row."""
        largest, stores = Access(self._largest, self.walk), [Access(value, self.walk) for value in self.element_stores]
        full = min(MAX_WIDTH, VECTOR_BYTES // largest.size)
        aligned = largest.contiguous(self.along, full)
        may_misalign = self.along is Side.K and not self.column_reductions and aligned * largest.size < FAST_ACCESS
        may_misalign &= unaligned.is_possible(largest, [*self.streamed, *stores], self.cached)
        return aligned, full if may_misalign else aligned

    @cached_property
    def stageable(self) -> list[Access]:
        """The operands whose widest vectors one asynchronous copy can bring to shared memory."""
        aligned, width = self._widths
        return [
            access
            for access in self.streamed
            if access.size * width >= SMALLEST_COPY and (width > aligned or access.vector(self.along, width) == width)
        ]

    @cached_property
    def problem(self) -> RowProblem:
        sweeps = [self.swept_nodes(*sweep) for sweep in self.sweeps]
        swept = {node for nodes in sweeps for node in nodes}
        merged = [node for nodes in self.levels for node in nodes]
        rows, length = count(self.walk.sides[Side.ROW]), count(self.walk.sides[Side.K])
        return RowProblem(
            rows=typical(rows),
            length=typical(length),
            longest=int(min(interval(length)[1], 2**62)),
            are_rows_fixed=is_fixed(rows),
            is_k_contiguous=self.along is Side.K,
            aligned_width=self._widths[0],
            unaligned_width=self._widths[1],
            streamed=tuple(access.size for access in self.streamed),
            cached=tuple(access.size for access in self.cached if access.value.counts_from is None),
            stageable=sum(access.size for access in self.stageable),
            stored=sum(TYPES[value.dtype].size for value in self.element_stores),
            sweeps=len(sweeps),
            instructions=instructions({*swept, *self.group.reductions}),
            recomputed=sum(map(instructions, sweeps)) - instructions(swept),
            row_instructions=instructions(merged),
            row_operands=len(self.group.loads) - len(self.k_loads),
            state_words=tuple(total_words(reductions) for reductions, _ in self.sweeps[: len(self.levels)]),
            column_words=total_words(self.column_reductions),
            may_split=len(sweeps) == 1,
        )

    def kernels(self, config: RowConfig, target: Target) -> list[Kernel]:
        whole = next((node.origin for node in self.group.reductions or self.group.epilogue if node.origin), None)
        source, problem = Source(whole.op.label if whole else "reduction"), self.problem
        source.constants(K_CONTIGUOUS=problem.is_k_contiguous)
        if config.cluster > 1:
            source.macro("CLUSTER_SIZE", str(config.cluster))
        if config.is_cooperative:
            source.macro("COOPERATING_BLOCKS", str(config.block_groups * config.row_blocks))
        memory = config.shared_memory(problem)
        source.constants(BUFFER_BYTES=memory.buffer, FIXED_BYTES=memory.fixed, CHUNK_BYTES=memory.chunk)
        source.constants(
            THREADS=config.threads, ROW_THREADS=config.row_threads, ROW_BLOCKS=config.row_blocks, ITEMS=config.items
        )
        source.constants(
            WIDTH=config.width, RESIDENT=config.is_resident(problem), PERSISTENT=config.is_persistent(problem)
        )
        source.constants(BACKWARDS=len(self.levels) == len(self.sweeps) == 1, UNALIGNED=config.is_unaligned(problem))
        source.constants(WAVE=target.sms * config.resident_blocks(problem, target))
        source.constants(
            STAGED_BYTES=problem.stageable, COOPERATIVE=config.is_cooperative, SCRATCH_WORDS=config.state_words(problem)
        )
        source.constants(RING=config.ring, START_ALIGNMENT=problem.start_alignment(config.width))
        source.constants(MAY_UPDATE_ROWS=bool(problem.row_operands and self.reduced.intersection(self.group.stores)))
        source.constants(BLOCKS_PER_SM=1 if config.is_cooperative else config.blocks_by_registers(problem))
        exact = problem._replace(rows=count(self.walk.sides[Side.ROW]), length=count(self.walk.sides[Side.K]))
        block_groups, tiles = config.launch(exact)
        source.integer("rows", exact.rows)
        source.integer("k", exact.length)
        source.integer("chunks", config.chunks(exact))
        source.integer("splits", config.splits)
        source.divisor("tiles", tiles)
        source.reaches(3 * tiles * config.threads * config.width)
        is_unaligned = config.is_unaligned(problem)
        unaligned.define_misalignment(source, Access(self._largest, self.walk) if is_unaligned else None)
        unaligned.define_end(source, self.streamed if is_unaligned else (), config.width)
        before, copies = (
            unaligned.copies(self.cached, config.width, target) if is_unaligned and self.cached else ([], {})
        )
        _Generator(self, config, source, copies).define()
        kernel = source.kernel(
            "reduction.cuh", block_groups * config.row_blocks, config.threads, config.shared_bytes(problem)
        )
        spare = not config.is_persistent(problem)
        return [*before, replace(kernel, is_cooperative=config.is_cooperative, allows_spare_blocks=spare)]

    def walk_of_partials(self, side: Side, splits: int) -> Walk:
        """A walk through partial results of reducing a side. BATCH numbers the splits, on that side's first axis."""
        split, gone = (
            Loop("split", splits, LoopKind.DYNAMIC),
            sorted(self.walk.axes(x)[0] for x in self.walk.sides[side]),
        )
        indices = [Affine() if axis in gone else index for axis, index in enumerate(self.walk.indices)]
        indices[gone[0]] = affine(split)
        return Walk(self.walk.with_side(side, ()).with_side(Side.BATCH, [split]).sides, tuple(indices))


class _Generator:
    """Writes `compute(group)`: the sweeps, and the per-row work between them."""

    def __init__(self, rows: Rows, config: RowConfig, source: Source, copies: Mapping[Value, Access]) -> None:
        self._rows, self._config, self._source = rows, config, source
        along_k = [access.value for access in rows.k_loads]
        self._staged = rows.stageable if config.is_staged else []
        self._fragments = {value: f"In{number}" for number, value in enumerate(along_k)}
        for access in rows.k_loads:
            self._define_operand(self._fragments[access.value], access, copies.get(access.value))
        per_row = [value for value in rows.group.loads if value not in along_k]
        traits = dict.fromkeys(per_row, "static constexpr bool PER_ROW = true;")
        self._fragments |= define_loads(source, "PerRow", per_row, rows.walk, Side.ROW, traits)
        self._row_vectors = {value: f"{self._fragments[value].lower()}.items[0]" for value in per_row}
        is_aligned = not config.is_unaligned(rows.problem)
        self._generators = define_generators(source, "", rows.group.epilogue, rows.walk, rows.along, is_aligned)
        is_resident = config.is_resident(rows.problem)
        self._resident = [access.value for access in rows.streamed if is_resident] + per_row

    def _define_operand(self, name: str, access: Access, copies: Access | None) -> None:
        """STAGED_AFTER is the bytes per element that earlier operands stage, or -1 if this one is not staged."""
        after = sum(a.size for a in self._staged[: self._staged.index(access)]) if access in self._staged else -1
        traits = f"static constexpr int PER_ROW = 0, IS_REALIGNED = {int(copies is not None)}, STAGED_AFTER = {after};"
        access = copies or access
        pointer = self._source.pointer(name.lower(), access.value, is_elementwise=True)
        access.define(self._source, name, self._rows.along, VECTOR_BYTES, pointer, traits)

    def define(self) -> None:
        rows, source = self._rows, self._source
        before = [f"Fragment<{name}> {name.lower()};" for name in self._fragments.values()]
        source.macro("STREAMED", ", ".join(self._fragments[access.value] for access in rows.streamed))
        after = []
        if rows.column_reductions:
            walk = rows.walk_of_partials(Side.ROW, self._config.block_groups)
            define_partial_totals(source, rows.column_reductions, walk, Side.K)
            before.append("ColumnPartials<Totals> columns;")
            after.append("group.put_columns(columns);")

        if self._config.is_cooperative:
            cells = (
                self._config.block_groups * self._config.row_blocks * self._config.threads // self._config.row_threads
            )
            scratch = temporary((2, cells * self._config.state_words(rows.problem)), DataType_t.INT32)
            before.append(f"u32* const scratch = (u32*){source.pointer('scratch', scratch, is_written=True)};")

        tile = []
        for number in range(len(rows.sweeps)):
            tile += self._reduce(number) if number < len(rows.levels) else self._sweep(number, "Totals", "columns")
        stored = [value for value in rows.group.stores if value in rows.reduced]
        stores = define_stores(source, "RowOut", stored, rows.walk_of_partials(Side.K, self._config.splits), Side.ROW)
        tile += [f"group.template put<{name}>({self._row_vectors[value]});" for value, name in stores.items()]

        body = [*before, "group.each_tile([&] {", *indented(tile), f"}}{self._listed(self._resident)});", *after]
        head = "template <template <class> class Fragment, template <class> class ColumnPartials, int THREAD_ROWS>"
        lines = [head, "DEVICE void compute(auto& group) {", *indented(["const Params& p = group.p;", *body]), "}\n"]
        source.define("\n".join(lines))

    def _reduce(self, number: int) -> list[str]:
        reductions, _ = self._rows.sweeps[number]
        struct, partials, nodes = f"State{number}", f"partials{number}", self._rows.levels[number]
        define_totals(self._source, struct, reductions)
        sweep = self._sweep(number, struct, partials)
        statements = Statements(self._source, {value: f"{name}[i]" for value, name in self._row_vectors.items()})
        statements.unpack(partials, reductions)
        statements.compute(nodes)
        made = [value for node in nodes for value in node.outputs]
        vectors = {value: f"row{number}_{n}" for n, value in enumerate(made)}
        statements.assign(vectors)
        self._row_vectors |= vectors
        merging = (
            f"group.all_reduce_grid({partials}, scratch);"
            if self._config.is_cooperative
            else f"group.all_reduce({partials});"
        )
        return [
            f"Vec<{struct}, THREAD_ROWS> {partials};",
            *sweep,
            merging,
            *declared(vectors, "THREAD_ROWS"),
            *statements.loop("THREAD_ROWS"),
        ]

    def _sweep(self, number: int, struct: str, partials: str) -> list[str]:
        reductions, stores = self._rows.sweeps[number]
        rows, nodes = self._rows, self._rows.swept_nodes(reductions, stores)
        names = {value: f"{name.lower()}.items[site.item][i]" for value, name in self._fragments.items()}
        names |= {value: f"{name}[i % THREAD_ROWS]" for value, name in self._row_vectors.items()}
        structs = define_stores(self._source, "Out", stores, rows.walk, rows.along)
        statements = Statements(self._source, names, self._generators)
        vectors = {value: name.lower() for value, name in structs.items()}
        statements.compute(nodes)
        statements.assign(vectors)
        before = declared(vectors, "WIDTH")
        after = [f"site.template put<{name}>({name.lower()});" for name in structs.values()]
        if reductions:
            statements.assign_terms("terms", reductions)
            before.append(f"Vec<{struct}, WIDTH> terms;")
            after.append(f"site.{'fold_columns' if partials == 'columns' else 'fold'}({partials}, terms);")
        read = {value for node in (*nodes, *reductions) for value in node.inputs}
        fresh = [value for value in self._fragments if value in read and value not in self._resident]
        body = indented([*before, *statements.loop("WIDTH"), *after])
        staging = ", ".join([str(number), *(self._fragments[access.value] for access in self._staged)])
        return [f"group.template sweep<{staging}>([&](const auto& site) {{", *body, f"}}{self._listed(fresh)});"]

    def _listed(self, values: Sequence[Value]) -> str:
        return "".join(f", {self._fragments[value].lower()}" for value in values)
