"""A fast path for launching at new named sizes, for packs that are like one that has passed every check."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from math import inf
from operator import call
from typing import Any, NamedTuple

from frontend.errors import FrontendError
from frontend.ir.dtypes import TYPES
from frontend.ir.size_text import evaluator

from .addresses import picker
from .arrays import PYTORCH, examine, has_library, home_of, likeness
from .binding import Pack, bits_of, has_layout, size_of
from .dispatch import MAX_SIZES, Point
from .executable import Launch
from .execution import Runner
from .named_sizes import SizeReader

MAX_SHORTCUTS = 32


class Shortcuts:
    """A shortcut for each plan's index and each kind of pack: its keys, and the types of its arrays and workspace."""

    def __init__(self, runner_for: Callable[[int, Point], Runner | None]) -> None:
        """`runner_for` finds a runner whose tensors are expressions of the sizes, if one has been planned."""
        self._runner_for, self._known = runner_for, dict[Hashable, _Shortcut]()

    def execute(self, index: int, pack: Pack, workspace: Any, stream: int | None) -> bool:
        """Launches if the pack fits a shortcut, and returns whether it did. Errors are left to the runner's checks."""
        shortcut = self._known.get(_kind(index, pack, workspace))
        return shortcut is not None and shortcut.execute(_arrays(pack, workspace), stream)

    def learn(self, index: int, pack: Pack, workspace: Any, checked: Runner, reader: SizeReader) -> None:
        """`checked` has just run this pack. It serves if each tensor has a number, or a known library's array."""
        matched = checked.signature.match(pack, ())
        tensors = {checked.signature.tensors[value] for value in matched}
        if (
            len(matched) == len(pack)
            and reader.sources is not None
            and tensors.issuperset(tensor for tensor, _ in reader.sources.values())
            and not any(value.ragged_offset for value in matched)
            and all(type(x) in (int, float) if value.is_by_value else has_library(x) for value, x in matched.items())
            and (workspace is None or has_library(workspace))
        ):
            known = self._known.get(kind := _kind(index, pack, workspace))
            if not (known and known.point_of(_arrays(pack, workspace)) and known.capacity >= checked.workspace_size):
                if len(self._known) >= MAX_SHORTCUTS:
                    self._known.clear()
                self._known[kind] = _Shortcut(pack, workspace, checked, reader, partial(self._runner_for, index))


def _kind(index: int, pack: Pack, workspace: Any) -> Hashable:
    return (index, *pack, *map(type, pack.values()), type(workspace))


def _arrays(pack: Pack, workspace: Any) -> tuple[Any, ...]:
    return (*pack.values(),) if workspace is None else (*pack.values(), workspace)


class _Fit(NamedTuple):
    """How a pack serves the runner of one size class."""

    expected: Callable[..., list[Any]]  # from the named sizes: the sized arrays' layouts, and the workspace's bytes
    bound: Callable[[Sequence[int]], tuple[int, ...]]  # puts the arrays' addresses in the order of `Runner.bound`
    torch_outputs: Callable[[Sequence[Any]], tuple[Any, ...]]


class _Shortcut:
    """Launches packs that differ from a checked one only in their arrays' addresses, named sizes and by-value numbers.

    An array is *sized* if its tensor's layout depends on those sizes. The others, and the workspace, are *fixed*.
    """

    def __init__(
        self,
        pack: Pack,
        workspace: Any,
        checked: Runner,
        reader: SizeReader,
        runner_for: Callable[[Point], Runner | None],
    ) -> None:
        sources, arrays = reader.sources or {}, _arrays(pack, workspace)
        values = list(checked.signature.match(pack, ()))
        numbers = {n: partial(bits_of, value) for n, value in enumerate(values) if value.is_by_value}
        examined = {n: examine("", array) for n, array in enumerate(arrays) if n not in numbers}
        self._names, self._runner_for = list(sources), runner_for
        self._tensors = [checked.signature.tensors[value] for value in values]
        self._is_torch = [n in examined and examined[n].library is PYTORCH for n in range(len(arrays))]
        self._home = home_of((arrays[n] for n in examined if n < len(values)), checked.executable.gpu)
        self._address_of = [numbers.get(n) or examined[n].library.address for n in range(len(arrays))]
        self._allocates = workspace is None
        # A runner that needs no workspace has not checked the one that it was given.
        self.capacity = (
            inf if self._allocates else size_of(examined[len(values)].buffer) if checked.workspace_size else 0
        )

        sized_tensors = {tensor for value, tensor in reader.signature.tensors.items() if not value.is_fixed}
        sized = [number for number, tensor in enumerate(self._tensors) if tensor in sized_tensors]
        fixed = [n for n in examined if n not in sized]
        self._sized, self._fixed, self._without_numbers = picker(sized), picker(fixed), picker(list(examined))
        self._sources = [(sized.index(self._tensors.index(tensor)), axis) for tensor, axis in sources.values()]
        self._layout_of = [examined[n].library.layout for n in sized]
        self._are_alike = likeness(self._without_numbers(arrays), [list(examined).index(n) for n in sized])
        self._fixed_buffers = [examined[n].buffer for n in fixed]

        self._fit_for = lru_cache(MAX_SIZES)(self._new_fit)
        self._launch_for = lru_cache(MAX_SIZES)(self._new_launch)

    def point_of(self, arrays: Sequence[Any]) -> tuple[Point, tuple[Any, ...]] | None:
        """The named sizes and the sized arrays' layouts; None if anything else differs from the checked pack."""
        try:
            if not self._are_alike(*self._without_numbers(arrays)):
                return None
            layouts = tuple(map(call, self._layout_of, self._sized(arrays)))
            return tuple([layouts[number][0][axis] for number, axis in self._sources]), layouts
        except (AttributeError, TypeError, RuntimeError, IndexError):
            return None

    def execute(self, arrays: Sequence[Any], stream: int | None) -> bool:
        if not (seen := self.point_of(arrays)):
            return False
        point, layouts = seen
        if not (runner := self._runner_for(point)) or not (fit := self._fit_for(runner)):
            return False
        expected, size = fit.expected(*point)
        if layouts != expected or size > self.capacity:
            return False
        addresses, stream = list(map(call, self._address_of, arrays)), runner.stream_of(self._home, stream)
        if self._allocates:
            workspace = runner.new_workspace(size, self._home, stream) if size else None
            addresses.append(self._home.address(workspace) if size else 0)
        try:
            launch = self._launch_for(runner, point, fit.bound(addresses), addresses[-1], stream)
        except FrontendError:
            return False
        if written := fit.torch_outputs(arrays):
            PYTORCH.before_writing(written)
        launch()
        return True

    def _new_launch(self, runner: Runner, point: Point, addresses: Sequence[int], scratch: int, stream: int) -> Launch:
        return runner.prepare(dict(zip(self._names, point, strict=True)), addresses, scratch, stream)

    def _new_fit(self, runner: Runner) -> _Fit | None:
        """None if the pack lacks a tensor that this class reads, or if a fixed array has not its tensor's layout."""
        by_tensor = {tensor: value for value, tensor in runner.signature.tensors.items()}
        values = [by_tensor[tensor] for tensor in self._tensors]
        positions = {value: number for number, value in enumerate(values)}
        for output in runner.signature.outputs:
            if (home := output.in_place_of) in positions and (home.dims, home.strides) == (output.dims, output.strides):
                positions.setdefault(output, positions[home])
        fixed = zip(self._fixed([*values, None]), self._fixed_buffers, strict=True)
        if not positions.keys() >= set(runner.bound) or not all(
            v.is_fixed and has_layout(v, buffer) for v, buffer in fixed if v
        ):
            return None
        is_torch = self._is_torch
        # The layouts of other libraries have strides in bytes.
        units = [1 if is_torch[number] else TYPES[value.dtype].size for number, value in enumerate(values)]
        layouts = [(v.dims, tuple(step * unit for step in v.strides)) for v, unit in zip(values, units, strict=True)]
        return _Fit(
            evaluator([self._sized(layouts), runner.workspace_size], self._names),
            picker([positions[value] for value in runner.bound]),
            picker([positions[value] for value in runner.signature.outputs if is_torch[positions[value]]]),
        )
