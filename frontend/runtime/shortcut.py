"""A fast path for launching at new named sizes, for packs that are like one that has passed every check."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import call
from typing import Any, NamedTuple

from frontend.errors import FrontendError
from frontend.ir.dtypes import TYPES
from frontend.ir.size_text import evaluator

from .addresses import picker
from .arrays import PYTORCH, examine, has_library, home_of
from .binding import Pack, size_of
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
        return shortcut is not None and shortcut.execute(tuple(pack.values()), workspace, stream)

    def learn(self, index: int, pack: Pack, workspace: Any, checked: Runner, reader: SizeReader) -> None:
        """`checked` has just run this pack. It serves if it has one array of a known library for each tensor."""
        matched = checked.signature.match(pack, ())
        tensors = {checked.signature.tensors[value] for value in matched}
        if (
            len(matched) == len(pack)
            and reader.sources is not None
            and tensors.issuperset(tensor for tensor, _ in reader.sources.values())
            and not any(value.is_by_value or value.ragged_offset for value in matched)
            and all(map(has_library, pack.values()))
            and (workspace is None or has_library(workspace))
        ):
            new = _Shortcut(pack, workspace, checked, reader, partial(self._runner_for, index))
            if len(self._known) >= MAX_SHORTCUTS:
                self._known.clear()
            if new.learned != self._known.setdefault(kind := _kind(index, pack, workspace), new).learned:
                self._known[kind] = new


def _kind(index: int, pack: Pack, workspace: Any) -> Hashable:
    return (index, *pack, *map(type, pack.values()), type(workspace))


class _Fit(NamedTuple):
    """How a pack serves the runner of one size class."""

    expected: Callable[..., list[Any]]  # from the named sizes: the arrays' shapes, their strides, the workspace's bytes
    bound: Callable[[Sequence[int]], tuple[int, ...]]  # puts the arrays' addresses in the order of `Runner.bound`
    torch_outputs: Callable[[Sequence[Any]], tuple[Any, ...]]


class _Shortcut:
    """Launches packs that differ from a checked one only in their arrays' addresses and named sizes."""

    def __init__(
        self,
        pack: Pack,
        workspace: Any,
        checked: Runner,
        reader: SizeReader,
        runner_for: Callable[[Point], Runner | None],
    ) -> None:
        sources = reader.sources or {}
        self._tensors = [checked.signature.tensors[value] for value in checked.signature.match(pack, ())]
        self._names, self._runner_for = list(sources), runner_for
        self._sources = [(self._tensors.index(tensor), axis) for tensor, axis in sources.values()]
        self._libraries = [examine("", array).library for array in pack.values()]
        self._marks = [library.mark for library in self._libraries]
        self._home = home_of(pack.values(), checked.executable.gpu)
        self._workspace_mark: Callable[[Any], tuple[Any, ...]] = lambda _: (0,)
        self._capacity = 0
        if workspace is not None:
            library, _, buffer = examine("workspace", workspace)
            # A runner that needs no workspace has not checked the one that it was given.
            self._workspace_mark, self._capacity = library.mark, size_of(buffer) if checked.workspace_size else 0
        _, _, _, *rest = zip(*map(call, self._marks, pack.values()), strict=True)
        self.learned = rest, self._workspace_mark(workspace)[1:], self._capacity
        self._fit_for = lru_cache(MAX_SIZES)(self._new_fit)
        self._launch_for = lru_cache(MAX_SIZES)(self._new_launch)

    def execute(self, arrays: Sequence[Any], workspace: Any, stream: int | None) -> bool:
        try:
            addresses, shapes, strides, *rest = zip(*map(call, self._marks, arrays), strict=True)
            scratch = self._workspace_mark(workspace)
            point = tuple([shapes[number][axis] for number, axis in self._sources])
        except (AttributeError, TypeError, RuntimeError, IndexError):
            return False
        if (rest, scratch[1:], self._capacity) != self.learned:
            return False
        if not (runner := self._runner_for(point)) or not (fit := self._fit_for(runner)):
            return False
        *layouts, size = fit.expected(*point)
        if layouts != [shapes, strides] or (workspace is not None and size > self._capacity):
            return False
        stream = runner.stream_of(self._home, stream)
        if workspace is None and size:
            scratch = self._home.mark(workspace := runner.new_workspace(size, self._home, stream))
        try:
            launch = self._launch_for(runner, fit.bound(addresses), scratch[0], stream, point)
        except FrontendError:
            return False
        if written := fit.torch_outputs(arrays):
            PYTORCH.before_writing(written)
        launch()
        return True

    def _new_launch(self, runner: Runner, addresses: Sequence[int], scratch: int, stream: int, point: Point) -> Launch:
        return runner.prepare(dict(zip(self._names, point, strict=True)), addresses, scratch, stream)

    def _new_fit(self, runner: Runner) -> _Fit | None:
        """None if the pack lacks a tensor that this class reads."""
        by_tensor = {tensor: value for value, tensor in runner.signature.tensors.items()}
        values = [by_tensor[tensor] for tensor in self._tensors]
        positions = {value: number for number, value in enumerate(values)}
        for output in runner.signature.outputs:
            if (home := output.in_place_of) in positions and (home.dims, home.strides) == (output.dims, output.strides):
                positions.setdefault(output, positions[home])
        if not positions.keys() >= set(runner.bound):
            return None
        is_torch = [library is PYTORCH for library in self._libraries]
        units = (1 if in_elements else TYPES[v.dtype].size for v, in_elements in zip(values, is_torch, strict=True))
        strides = tuple(tuple(step * unit for step in v.strides) for v, unit in zip(values, units, strict=True))
        return _Fit(
            evaluator([tuple(value.dims for value in values), strides, runner.workspace_size], self._names),
            picker([positions[value] for value in runner.bound]),
            picker([positions[value] for value in runner.signature.outputs if is_torch[positions[value]]]),
        )
