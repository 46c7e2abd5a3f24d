"""Collects a kernel's constants, arguments and generated functions, and joins them to its hand-written header."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from frontend.backends.gpu.kernel import Argument, Capacity, Kernel, Number, TensorMap
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.loops import Loops, count
from frontend.ir.sizes import is_fixed

# Indices are 32 bits wide while they stay below this, which leaves room for the overhang of a tile.
NARROW_LIMIT = 2**31 - 2**20


class _Member(NamedTuple):
    declaration: str
    argument: Callable[[int], Argument]  # takes the size of Index in bytes
    order: int  # the most aligned members come first, so that Params has no padding


class Source:
    """A kernel's source in the making. A size is a constant or a launch argument; kernels write `p.name` for both."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._macros, self._constants = [f"#define KERNEL_NAME {name}"], list[str]()
        self._fixed, self._members = list[str](), list[_Member]()
        self._definitions: list[str] = []
        self._extents: dict[Hashable, str] = {}
        self._magnitudes: set[int] = set()
        self._reads, self._elementwise_reads, self._writes = list[Value](), list[Value](), list[Value]()
        self._measured: list[Value] = []  # whose capacities are arguments; they count as read, if not as written
        self._scalars: dict[Value, str] = {}
        self._prefix = ""  # of the members' names
        self.untouched_bytes = 0  # see Kernel
        self.keeps_positions = True  # otherwise an element may be written before the one at its position has been read

    @contextmanager
    def namespace(self, name: str) -> Iterator[None]:
        """Keeps the names of what is added meanwhile apart from all others."""
        outer = self._constants, self._prefix
        self._constants, self._prefix = self._definitions, f"{self._prefix}{name}_"
        self.define(f"namespace {name} {{")
        yield
        self.define(f"}}  // namespace {name}\n")
        self._constants, self._prefix = outer

    def macro(self, name: str, text: str) -> None:
        self._macros.append(f"#define {name} {text}")

    def constants(self, **values: int) -> None:
        self._constants += [f"constexpr int {name} = {int(value)};" for name, value in values.items()]

    def define(self, text: str) -> None:
        self._definitions.append(text)

    def reaches(self, *magnitudes: int) -> None:
        """Makes Index wide enough for these magnitudes."""
        self._magnitudes.update(magnitudes)

    def integer(self, name: str, value: int, is_dynamic: bool = True) -> str:
        self.reaches(value)
        if is_dynamic or not is_fixed(value):
            return self._member("Index", name, partial(_number, value, False), 2)
        self._fixed.append(f"static constexpr Index {self._prefix}{name} = {value};")
        return f"p.{self._prefix}{name}"

    def divisor(self, name: str, value: int, is_dynamic: bool = True) -> str:
        """Adds an integer by which the kernel divides, with the constants for fast division if it is dynamic."""
        if not is_dynamic and is_fixed(value):
            return self.integer(name, value, is_dynamic)
        self.reaches(value)
        return self._member("Extent", name, partial(_number, value, True), 2)

    def size(self, name: str, loops: Loops) -> str:
        return self.divisor(name, count(loops), any(loop.is_dynamic for loop in loops))

    def extent(self, loops: Loops) -> str:
        """The size of some loops, as one member for all tensors, so that the compiler shares the division by it."""
        if loops not in self._extents:
            self._extents[loops] = self.size(f"extent{len(self._extents)}", loops)
        return self._extents[loops]

    def pointer(self, name: str, value: Value, is_written: bool = False, is_elementwise: bool = False) -> str:
        self.reaches(value.nbytes)
        (self._writes if is_written else self._elementwise_reads if is_elementwise else self._reads).append(value)
        qualifier = "" if is_written else "const "
        return self._member(f"{qualifier}{TYPES[value.dtype].cuda}*", name, lambda _: value, 1)

    def scalar(self, value: Value) -> str:
        """Adds an argument for a tensor that is passed by value, and returns the expression that reads it."""
        if value not in self._scalars:
            argument = value if value.number is None else Number(value.number, 8)
            self._reads += [value] if value.number is None else []
            self._scalars[value] = self._member("u64", f"scalar{len(self._scalars)}", lambda _: argument, 1)
        return f"read<{TYPES[value.dtype].cuda}>(&{self._scalars[value]})"

    def capacity(self, name: str, value: Value) -> str:
        self._measured.append(value)
        return self._member("i64", name, lambda _: Capacity(value), 1)

    def tensor_map(self, name: str, tensor_map: TensorMap) -> str:
        self._reads.append(tensor_map.value)
        return self._member("TensorMap", name, lambda _: tensor_map, 0)

    def _member(self, type_name: str, name: str, argument: Callable[[int], Argument], order: int) -> str:
        self._members.append(_Member(f"{type_name} {self._prefix}{name};", argument, order))
        return f"p.{self._prefix}{name}"

    def kernel(self, header: str, blocks: int, threads: int, shared_bytes: int = 0) -> Kernel:
        is_wide = not all(-NARROW_LIMIT < size < NARROW_LIMIT for size in sorted(self._magnitudes, key=repr))
        members = sorted(self._members, key=lambda member: member.order)
        lines = [
            *self._macros,
            '#include "prelude.cuh"',
            "using Index = i64;\nusing Unsigned = u64;" if is_wide else "using Index = int;\nusing Unsigned = u32;",
            *self._constants,
            '#include "access.cuh"\n\nstruct Params {',
            *(f"  {line}" for line in (*self._fixed, *(member.declaration for member in members))),
            "};\n",
            *self._definitions,
            f'#include "{header}"\n',
        ]
        arguments = tuple(member.argument(8 if is_wide else 4) for member in members)
        measured = (value for value in self._measured if value not in (*self._reads, *self._writes))
        aligned, others = (self._elementwise_reads, []) if self.keeps_positions else ([], self._elementwise_reads)
        uses = tuple(self._writes), (*self._reads, *measured, *others), tuple(aligned)
        launch = (blocks,), (int(threads),), int(shared_bytes)
        return Kernel(self._name, "\n".join(lines), *launch, arguments, *uses, untouched_bytes=self.untouched_bytes)


def _number(value: int, is_divisor: bool, width: int) -> Argument:
    number = Number(value, width, is_divisor)
    return number.packed(value) if is_fixed(value) else number
