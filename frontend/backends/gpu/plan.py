"""A plan on a GPU: kernels in order, and the places of the tensors between them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from frontend.enums import NumericalNote_t, PointwiseMode_t
from frontend.ir import Node, Role, Value, memory
from frontend.ir.group import Group
from frontend.ir.sizes import sizes_in
from frontend.ops.pointwise import Pointwise
from frontend.planner.candidate import Pick
from frontend.planner.plan import Plan
from frontend.planner.workspace import lay_out_workspace

from .arch.target import Target
from .driver.device import binaries
from .elementwise import kernel as elementwise
from .kernel import Kernel, Number
from .overwriting import overwriting
from .sharing import joined, shared_launches


@dataclass(frozen=True)
class CudaPlan(Plan):
    target: Target

    @cached_property
    def setup(self) -> list[Kernel]:
        """The kernels that rearrange constants. They run once, at build."""
        return list(filter(_is_setup, self._steps))

    @cached_property
    def kernels(self) -> list[Kernel]:
        """One for each launch."""
        kernels = [joined([self._members[position] for position in launch]) for launch in self._launches]
        return overwriting(kernels, lambda output: not _Uses(kernels).may_overwrite_input(output))

    @cached_property
    def _launches(self) -> list[list[int]]:
        return shared_launches(self._members)

    @cached_property
    def _members(self) -> list[Kernel]:
        """The kernels before any share a launch."""
        if not self._detours:
            return self._picked
        copies = (_copy(stand_in, output) for output, stand_in in self._detours.items())
        last = [kernel for group in copies for kernel in elementwise.pointwise(group, self.target).generate()]
        return [*(kernel.moved(self._detours) for kernel in self._picked), *last]

    @property
    def all_kernels(self) -> list[Kernel]:
        return [*self.setup, *self.kernels]

    @cached_property
    def workspace(self) -> tuple[dict[Value, int], int]:
        return lay_out_workspace([kernel.tensors for kernel in self.kernels])

    @property
    def workspace_size(self) -> int:
        return self.workspace[1]

    @property
    def length(self) -> str:
        return f"{len(self.kernels)} kernel(s) in {len(self.describe())} step(s)"

    @property
    def sources(self) -> list[tuple[str, str]]:
        return [(kernel.name, kernel.source) for kernel in self.all_kernels]

    @property
    def launched(self) -> list[str]:
        return [kernel.name for kernel in self.kernels]

    @property
    def launches(self) -> list[int]:
        owners = [n for n, pick in enumerate(self.picks) for kernel in pick.steps if not _is_setup(kernel)]
        owners += [len(self.picks) - 1] * len(self._detours)
        counts = Counter(owners[launch[0]] for launch in self._launches)
        return [counts[n] for n in range(len(self.picks))]

    @cached_property
    def titles(self) -> list[str]:
        """For each kernel: its nodes' names; or, where those are unknown, the names of what it writes."""
        nodes = [pick.names for pick in self.picks for kernel in pick.steps if not _is_setup(kernel)]
        nodes += (tuple(value.name for value in kernel.writes) for kernel in self._members[len(nodes) :])
        shared = (dict.fromkeys(name for position in launch for name in nodes[position]) for launch in self._launches)
        return [f"{', '.join(map(repr, names))}: {k.name}" for names, k in zip(shared, self.kernels, strict=True)]

    @cached_property
    def traced_sizes(self) -> Mapping[str, int]:
        numbers = tuple(a.size for kernel in self.kernels for a in kernel.arguments if isinstance(a, Number))
        shapes = tuple(
            (kernel.grid, *((v.dims, v.strides, v.offset, v.storage.dims) for v in kernel.values))
            for kernel in self.kernels
        )
        return next((size.trace.actual for size in sizes_in((numbers, shapes)) if size.trace), {})

    def describe(self) -> list[str]:
        copies = [f"copy -> {output.name!r}  [in place, once the old values are read]" for output in self._detours]
        return [*super().describe(), *copies]

    def may_share(self, source: Value, output: Value) -> bool:
        return self._uses.are_safe(source, output)

    def binaries(self) -> dict[str, bytes]:
        return binaries(self.all_kernels, self.target)

    def _details(self, pick: Pick) -> list[str]:
        size = CudaPlan((pick,), self.target).workspace_size
        kernels = (_describe(kernel) + ", in an earlier launch" * (kernel in self._guests) for kernel in pick.steps)
        return [*kernels, *([f"uses {size:,} bytes of the workspace"] if size else [])]

    @cached_property
    def _guests(self) -> set[Kernel]:
        """The picks' kernels that join another one's launch."""
        return {self._picked[n] for launch in self._launches for n in launch[1:] if n < len(self._picked)}

    @property
    def _steps(self) -> Sequence[Kernel]:
        return [kernel for pick in self.picks for kernel in pick.steps]

    @cached_property
    def _picked(self) -> list[Kernel]:
        return [kernel for kernel in self._steps if not _is_setup(kernel)]

    @cached_property
    def _uses(self) -> "_Uses":
        return _Uses(self.kernels)

    @cached_property
    def _detours(self) -> dict[Value, Value]:
        """A place in the workspace for each output that would overwrite its input too early."""
        uses, outputs = _Uses(self._picked), dict.fromkeys(v.storage for pick in self.picks for v in pick.group.results)
        early = [output for output in outputs if output.in_place_of and not uses.are_safe(output.in_place_of, output)]
        return {output: replace(output, role=Role.VIRTUAL, in_place_of=None) for output in early}


@dataclass(frozen=True)
class SavedPlan(CudaPlan):
    """One from a file, which has kernels but no picks."""

    saved_kernels: tuple[Kernel, ...]
    saved_name: str
    saved_notes: tuple[NumericalNote_t, ...]
    saved_steps: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.saved_name

    @property
    def notes(self) -> list[NumericalNote_t]:
        return list(self.saved_notes)

    def describe(self) -> list[str]:
        return list(self.saved_steps)

    @property
    def _steps(self) -> Sequence[Kernel]:
        return self.saved_kernels

    @cached_property
    def kernels(self) -> list[Kernel]:
        return self._members

    @cached_property
    def _launches(self) -> list[list[int]]:
        return [[position] for position in range(len(self._members))]


class _Uses:
    """When each tensor's parts are read and written."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._reads: dict[Value, list[tuple[int, Value, bool]]] = defaultdict(list)
        self._writes: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
        self._shared = {time for time, kernel in enumerate(kernels) if kernel.is_shared}
        for time, kernel in enumerate(kernels):
            for value in kernel.writes:
                self._writes[value.storage].append((time, value))
            for values, is_aligned in ((kernel.reads, False), (kernel.aligned_reads, True)):
                for value in values:
                    self._reads[value.storage].append((time, value, is_aligned))

    def may_overwrite_input(self, output: Value) -> bool:
        """Whether the caller may bind this output to the memory of an input."""
        inputs = (source for source in self._reads if source.role is Role.INPUT and source.lies_like(output))
        return bool(output.in_place_of) or any(self.are_safe(source, output) for source in inputs)

    def are_safe(self, source: Value, output: Value) -> bool:
        # In a shared launch, only a declared pair is known to belong to one member.
        racing = set() if output.in_place_of is source else self._shared
        return all(
            reading < writing
            or (reading == writing and is_aligned and read.lies_like(written) and reading not in racing)
            or (
                read.is_fixed and written.is_fixed and not memory.overlap(memory.view(read, 1), memory.view(written, 1))
            )
            for writing, written in self._writes.get(output, ())
            for reading, read, is_aligned in self._reads.get(source, ())
        )


def _describe(kernel: Kernel) -> str:
    shape = f"{prod(kernel.grid):,} block(s) of {prod(kernel.block)} threads"
    shared = f", {kernel.shared_bytes:,} bytes of shared memory" if kernel.shared_bytes else ""
    return f"kernel {kernel.name}: {shape}{shared}{', once at build' if _is_setup(kernel) else ''}"


def _is_setup(kernel: Kernel) -> bool:
    return any(value.role is Role.CONSTANT for value in kernel.writes)


def _copy(source: Value, target: Value) -> Group:
    node = Node(target.name, Pointwise(target.dims, PointwiseMode_t.IDENTITY), (source,), (target,), target.dtype)
    return Group(None, (node,), (target,))
