"""Runs a built plan on a user's arrays."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from typing import Any, NamedTuple

from frontend.declaration.reshaping import Override
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import bad_buffer
from frontend.ir import Role, Value, layout
from frontend.ir.dtypes import Array
from frontend.ops import ragged

from . import binding
from .addresses import AddressCheck
from .arrays import PYTORCH, Examined, Library, examine, handed_to, home_of, is_torch, shape_of
from .binding import Pack, Signature
from .capture import Captured
from .executable import NO_CAPACITIES, NO_SIZES, Capacities, Executable, Launch, NamedSizes
from .replay import Replays
from .staging import DeviceBytes, Staging

MAX_CALLS = 256  # sets of arrays whose checks and packed arguments are kept
# For each type of argument, a function that gives its mark: a cheap key that changes when the argument does.
_MARKS: dict[type, Callable[[Any], Hashable]] = {int: int, float: float.hex, type(None): id}


class _Memory(NamedTuple):
    """The addresses of a call's tensors and workspace."""

    addresses: tuple[int, ...]  # in the order of `Runner.bound`
    workspace: int
    capacities: tuple[tuple[Value, int], ...]


class _Call(NamedTuple):
    """The outcome of checking a variant pack, which holds for every pack with the same mark."""

    memory: _Memory
    home: Library
    torch_outputs: tuple[Any, ...]  # the pack's keys for the PyTorch tensors that are written


class Runner:
    """Checks arrays and launches one built plan. It holds no state of a call in progress, so threads can share it."""

    def __init__(self, signature: Signature, executable: Executable, captured: Captured) -> None:
        self.executable, self._captured = executable, captured
        self._replays = Replays()
        self._use(signature, executable.workspace_size, NO_SIZES)
        self._check_addresses = AddressCheck(executable, self.bound)
        # The executable's own values, in which the named sizes stay expressions. It gets no empty ones.
        self._planned, self._empty = self.bound, [value for value in self.bound if value.is_empty]

    def at(self, sizes: NamedSizes, sized: Mapping[Value, Value], workspace_size: int) -> "Runner":
        """The runner for one set of named sizes, given its tensors that depend on those."""
        other = copy(self)
        other._use(self.signature.with_sized(sized), workspace_size, sizes)
        return other

    def warm(self) -> None:
        """Generates the code that packs a launch, so that the first call in a size class is nearly as quick as any."""
        self.executable.warm()

    def stages(self) -> list["Runner"]:
        """Runners that, one after the other on one workspace, do this one's work. The last binds every tensor.

        The first of a long plan binds few, so its caller can ready the others while the GPU is at work. Each output
        that is declared in place must be bound so.
        """
        early, last = self.executable.stages()
        runners = [Runner(self.signature.only(touched), part, self._captured) for part, touched in early]
        return [*runners, self if last is self.executable else Runner(self.signature, last, self._captured)]

    def _use(self, signature: Signature, workspace_size: int, sizes: NamedSizes) -> None:
        self.signature, self.workspace_size, self._sizes = signature, workspace_size, sizes
        self.bound = (*signature.inputs, *signature.outputs)
        self._ragged = {value: offsets for value in self.bound if (offsets := value.ragged_offset)}
        self._prepared = lru_cache(maxsize=MAX_CALLS)(self._prepare)
        self._calls: dict[Hashable, _Call] = {}

    def execute(self, pack: Pack, workspace: Any, stream: int | None) -> None:
        workspace = workspace if self.workspace_size else None
        try:
            call = self._calls.get(_mark(pack, workspace))
        except (KeyError, AttributeError, TypeError, RuntimeError):
            call = None  # a type not seen before, or a mistake that the checks will report
        if call is None:
            call, _alive = self._check_and_remember(pack, workspace, stream)
        where, home, torch_outputs = call
        stream = self.stream_of(home, stream)
        if workspace is None and self.workspace_size:
            where, workspace = self._with_workspace(where, home, stream)
        launch = self._prepared(where, stream)
        if torch_outputs:
            PYTORCH.before_writing([pack[key] for key in torch_outputs])
        launch()

    def prepare(
        self,
        sizes: NamedSizes,
        addresses: Sequence[int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
    ) -> Launch:
        """For a caller that vouches for its arrays' types and layouts, so that only their addresses are checked.

        The addresses, or by-value bits, are in the order of `bound`.
        """
        prepare = self._launcher(sizes, addresses, workspace, capacities)
        launch = prepare(stream)
        if self.executable.repays_recording:
            launch = self._replays.of(launch, partial(self.executable.recorded, prepare, stream))
        return self._watched(launch, stream)

    def bind(self, pack: Pack, workspace: Any, chosen_stream: Callable[[], int | None]) -> Launch:
        (where, home, torch_outputs), owners = self._check_pack(pack, workspace, chosen_stream())
        written, stream = [pack[key] for key in torch_outputs], self.stream_of(home, chosen_stream())
        if workspace is None and self.workspace_size:
            where, workspace = self._with_workspace(where, home, stream)
        prepare = self._launcher(self._sizes, where.addresses, where.workspace, self._capacities(where))

        @lru_cache(maxsize=8)
        def recorded(stream: int) -> Launch:
            return self._watched(self.executable.recorded(prepare, stream), stream)

        def launch() -> None:
            if written:
                PYTORCH.before_writing(written)
            recorded(self.stream_of(home, chosen_stream()))()

        recorded(stream)  # so that a launch which cannot be prepared raises now
        launch.owners = (*pack.values(), *owners, workspace)  # type: ignore[attr-defined]
        return launch

    def shapes_in(self, pack: Pack, stream: int | None = None) -> tuple[Override, ...]:
        """If any array has its tensor's rank but another shape: the shapes of those, and of all the outputs."""
        found, is_other = [], False
        for value, array in self.signature.match(pack, ()).items():
            if not hasattr(array, "__dlpack__") or value.is_by_value or value.ragged_offset:
                continue
            dims = shape_of(value.name, array, stream)
            if len(dims) == len(value.dims) and (dims != value.dims or value.role is Role.OUTPUT):
                strides, is_other = examine(value.name, array, stream).buffer.strides, is_other or dims != value.dims
                is_usable = min(strides) >= 0 and 0 not in dims
                found.append(Override(self.signature.tensors[value].uid or 0, dims, strides if is_usable else None))
        return tuple(found) if is_other else ()

    def run(self, feeds: Pack, stream: int | None) -> dict[Any, Any]:
        gpu, signature = self.executable.gpu, self.signature
        given = signature.match(feeds, signature.inputs)
        if outputs := [value.name for value in given if value.role is Role.OUTPUT]:
            raise bad_buffer(f"run allocates output {outputs[0]!r} itself; use execute to fill an array of your own")
        for value in signature.inputs:
            if is_torch(given[value]):
                PYTORCH.check_no_gradient(value.name, given[value])
        originals = {value: given[value] for value in signature.inputs if not value.is_by_value}
        if not originals:  # An input whose shape alone is read still says which library's arrays to return.
            originals = {v: array for v, array in given.items() if hasattr(array, "__dlpack__") and not v.is_by_value}
        home = home_of(originals.values(), gpu)
        stream = self.stream_of(home, stream)
        inputs = {value: examine(value.name, array, stream) for value, array in originals.items()}
        with home.working_on(gpu, stream):
            results = self._run(given, inputs, home, stream)
            if home is not PYTORCH and (first := next(iter(inputs), None)):
                results = {value: _like(originals[first], inputs[first], array) for value, array in results.items()}
        by_tensor = {signature.tensors[value]: array for value, array in results.items()}
        by_name = {value.name: array for value, array in results.items() if signature.has_unique_name(value)}
        return (_ByUid if signature.is_copy else dict)(by_tensor | by_name)

    def _run(
        self, given: dict[Value, Any], inputs: dict[Value, Examined], home: Library, stream: int
    ) -> dict[Value, Any]:
        gpu, is_zeroed = self.executable.gpu, self.executable.may_skip_elements
        staging = Staging(gpu, stream, self._is_capturing(stream))
        returns_to_host = gpu is not None and all(each.buffer.gpu is None for each in inputs.values())
        if returns_to_host:
            staging.check_not_capturing("return its results to the host", "pass arrays that are on the GPU")
        copies = {value: staging.input(value, each) for value, each in inputs.items()}
        # Reading offsets from a GPU synchronizes, so it is done only to size an output.
        offsets = {
            value: staging.offsets(value, inputs[tensor]) if tensor.data is None else tensor.data
            for value, tensor in self._ragged.items()
            if tensor not in inputs or value.role is Role.OUTPUT or inputs[tensor].buffer.gpu is None
        }
        results = {
            value: staging.output(value, None if returns_to_host else home, is_zeroed, offsets.get(value))
            for value in self.signature.outputs
        }
        where, _ = self._check_arrays(given | copies | results, None, stream)
        if self.workspace_size:
            where, _alive = self._with_workspace(where, home, stream, is_zeroed)
        self._check_offsets(offsets, where)
        if staging.is_capturing:
            made = (copy for value, copy in copies.items() if copy is not inputs[value].array)
            self._captured.keep(*(copy for copy in made if not is_torch(copy)))
        self._prepared(where, stream)()
        return {value: array.download() for value, array in results.items()} if returns_to_host else results

    # Checking

    def _check_and_remember(self, pack: Pack, workspace: Any, stream: int | None) -> tuple[_Call, list[Any]]:
        call, owners = self._check_pack(pack, workspace, stream)
        arrays = self.signature.match(pack, self.bound)
        # A number in an array may change without its mark.
        if all(type(arrays[value]) in (int, float) for value in self.bound if value.is_by_value):
            if len(self._calls) >= MAX_CALLS:
                self._calls.clear()
            with suppress(KeyError):  # an array that came through DLPack
                self._calls[_mark(pack, workspace)] = call
        return call, owners

    def _check_pack(self, pack: Pack, workspace: Any, stream: int | None) -> tuple[_Call, list[Any]]:
        """Also returns what must live until the launch."""
        arrays = self.signature.match(pack, self.bound)
        home = home_of((arrays[value] for value in self.bound if not value.is_by_value), self.executable.gpu)
        where, owners = self._check_arrays(arrays, workspace, self.stream_of(home, stream))
        written = {id(arrays[value]) for value in self.signature.outputs if is_torch(arrays[value])}
        torch_outputs = tuple(key for key, array in pack.items() if id(array) in written)
        return _Call(where, home, torch_outputs), owners

    def _check_arrays(self, arrays: dict[Value, Any], workspace: Any, stream: int) -> tuple[_Memory, list[Any]]:
        gpu, addresses, capacities, owners = self.executable.gpu, [], [], []
        for value in self.bound:
            array = arrays[value]
            if value.is_by_value or binding.is_address(array):
                addresses.append(binding.bits_of(value, array) if value.is_by_value else int(array))
                continue
            if isinstance(array, DeviceBytes):
                address, dims, strides = array.address, array.value.dims, array.value.strides
            else:
                _, array, buffer = _examine_and_learn(value.name, array, stream)
                binding.check_buffer(value, buffer, gpu)
                address, dims, strides = buffer[:3]
            addresses.append(address)
            owners.append(array)
            if value.ragged_offset:
                capacities.append((value, layout.span(dims, strides)))
        scratch = self._workspace_address(workspace, stream) if self.workspace_size and workspace is not None else 0
        return _Memory(tuple(addresses), scratch, tuple(capacities)), [*owners, workspace]

    def _workspace_address(self, workspace: Any, stream: int) -> int:
        if binding.is_address(workspace):
            return int(workspace)
        buffer = _examine_and_learn("workspace", workspace, stream).buffer
        binding.check_workspace(buffer, self.workspace_size, self.executable.gpu)
        return buffer.address

    def _check_offsets(self, offsets: Mapping[Value, Array], where: _Memory) -> None:
        """Raises if ragged offsets on the host lead outside their array. On a GPU, kernels skip such rows."""
        capacities = dict(where.capacities)
        for value, numbers in offsets.items():
            ragged.check_offsets(value, numbers, capacities.get(value))

    # Launching

    def _prepare(self, where: _Memory, stream: int) -> Launch:
        return self.prepare(self._sizes, where.addresses, where.workspace, stream, self._capacities(where))

    def _capacities(self, where: _Memory) -> Capacities:
        """Checks constant ragged offsets, and gives the capacities as the executable takes them."""
        self._check_offsets({value: o.data for value, o in self._ragged.items() if o.data is not None}, where)
        return {self._planned[self.bound.index(value)]: count for value, count in where.capacities}

    def _launcher(
        self, sizes: NamedSizes, addresses: Sequence[int], workspace: int, capacities: Capacities
    ) -> Callable[[int], Launch]:
        """Checks the addresses. The function returned prepares the launch for a stream."""
        self._check_addresses(addresses, workspace, sizes)
        places = dict(zip(self._planned, addresses, strict=True))
        for value in self._empty:
            del places[value]
        return lambda stream: self.executable.prepare(places, workspace, stream, capacities, sizes)

    def _watched(self, launch: Launch, stream: int) -> Launch:
        """A launch that hands the plan to its `Captured` if the stream is being captured."""
        if not (is_capturing := self.executable.capture_query(stream)):
            return launch

        def watched_launch() -> None:
            if is_capturing():
                self._captured.keep(self.executable)
            launch()

        return watched_launch

    def _with_workspace(
        self, where: _Memory, home: Library, stream: int, is_zeroed: bool = False
    ) -> tuple[_Memory, Any]:
        """Also returns the new workspace, which must live until the launch."""
        workspace = self.new_workspace(self.workspace_size, home, stream, is_zeroed)
        return where._replace(workspace=home.address(workspace)), workspace

    def new_workspace(self, size: int, home: Library, stream: int, is_zeroed: bool = False) -> Any:
        # The library's pool then reuses the memory only after our kernels.
        with home.working_on(self.executable.gpu, stream):
            workspace = home.empty(binding.workspace_value(size), self.executable.gpu, is_zeroed)
        if not home.reserves_captured_memory and self._is_capturing(stream):
            self._captured.keep(workspace)
        return workspace

    def _is_capturing(self, stream: int) -> bool:
        query = self.executable.capture_query(stream)
        return bool(query and query())

    def stream_of(self, home: Library, chosen: int | None) -> int:
        if self.executable.gpu is None:
            return 0
        return home.current_stream(self.executable.gpu) if chosen is None else chosen


def _mark(pack: Pack, workspace: Any) -> Hashable:
    return (*pack, *[_MARKS[type(array)](array) for array in pack.values()], _MARKS[type(workspace)](workspace))


def _examine_and_learn(name: str, array: Any, stream: int) -> Examined:
    examined = examine(name, array, stream)
    _MARKS[type(examined.array)] = examined.library.mark
    return examined


class _ByUid(dict[Any, Any]):
    """The results of a graph from a file, which the saved graph's tensors also key, by uid."""

    def __missing__(self, key: object) -> Any:
        for own, result in self.items():
            if isinstance(key, Tensor) and isinstance(own, Tensor) and own.uid == key.uid:
                return result
        raise KeyError(key)


def _like(original: Any, examined: Examined, result: Any) -> Any:
    """Hands a result to the library of an input that came in through DLPack, such as JAX."""
    if examined.array is original or not hasattr(original, "__array_namespace__"):
        return result
    return handed_to(original, result)
