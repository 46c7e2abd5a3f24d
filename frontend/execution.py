"""Runs a built plan on a user's arrays."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, Self

import numpy as np

from . import binding, layout, memory
from .arrays import CUPY, NUMPY, PYTORCH, Buffer, Library, adopt
from .backend import Backend, Executable, Plan
from .binding import Pack, Signature
from .dtypes import Array
from .errors import FrontendError, bad_buffer
from .ir import Role, Value


class Runner:
    """Holds no state of a call, so threads can share it."""

    def __init__(self, backend: Backend[Any], signature: Signature, plan: Plan, executable: Executable) -> None:
        self._backend, self._signature, self._plan, self._executable = backend, signature, plan, executable
        self._bound = (*signature.inputs, *signature.outputs)
        self._checked = lru_cache(maxsize=64)(self._check)

    def execute(self, pack: Pack, workspace: Any, stream: int | None) -> None:
        self._backend.check_runnable()
        self._execute(self._signature.match(pack, self._bound), workspace, stream)

    def run(self, feeds: Pack, stream: int | None) -> dict[Any, Any]:
        self._backend.check_runnable()
        gpu, given = self._backend.gpu, self._signature.match(feeds, self._signature.inputs)
        if outputs := [value.name for value in given if value.role is Role.OUTPUT]:
            raise bad_buffer(f"run allocates output {outputs[0]!r} itself; use execute to fill an array of your own")
        adopted = {v: _examined(v.name, given[v]) for v in self._signature.inputs if not v.is_by_value}
        originals = [given[value] for value in adopted]
        resident = [library for library, _, buffer in adopted.values() if buffer.gpu == gpu]
        home = self._home(resident)
        stream = self._stream(home, stream)
        with home.working_on(gpu, stream):
            arrays = {value: self._staged(value, *adopted[value], stream) for value in adopted}
            returns_to_host = gpu is not None and not resident
            shapes = {value: _as_returned(value) for value in self._signature.outputs}
            results = {
                v: _DeviceBytes(like) if returns_to_host else home.empty(like, gpu) for v, like in shapes.items()
            }
            bound = {value: a.address if isinstance(a, _DeviceBytes) else a for value, a in (arrays | results).items()}
            self._execute(given | bound, None, stream)
            if returns_to_host:
                results = {value: array.download() for value, array in results.items()}
        if originals and (home is not PYTORCH):
            results = {value: _like(originals[0], array) for value, array in results.items()}
        by_tensor = {self._signature.tensors[value]: array for value, array in results.items()}
        return by_tensor | {v.name: array for v, array in results.items() if self._signature.has_unique_name(v)}

    def _execute(self, arrays: dict[Value, Any], workspace: Any, stream: int | None) -> None:
        gpu, size = self._backend.gpu, self._plan.workspace_size
        addresses, libraries = [], []
        for value in self._bound:
            if value.is_by_value or binding.is_address(arrays[value]):
                addresses.append(binding.bits_of(value, arrays[value]) if value.is_by_value else int(arrays[value]))
                continue
            library, _, buffer = _examined(value.name, arrays[value])
            binding.check_buffer(value, buffer, gpu)
            addresses.append(buffer.address)
            libraries.append(library)
        home = self._home(libraries)
        stream = self._stream(home, stream)
        if size and workspace is None:
            with home.working_on(gpu, stream):  # the library's pool then reuses it only behind our kernels
                workspace = home.empty(binding.workspace_value(size), gpu)
        scratch = self._workspace_address(workspace) if size else 0
        self._executable(self._checked(tuple(addresses), scratch), scratch, stream)

    def _check(self, addresses: tuple[int, ...], workspace: int) -> dict[Value, int]:
        by_value = dict(zip(self._bound, addresses, strict=True))
        binding.check_addresses(self._plan, by_value, workspace)
        return by_value

    def _workspace_address(self, workspace: Any) -> int:
        if binding.is_address(workspace):
            return int(workspace)
        *_, buffer = _examined("workspace", workspace)
        binding.check_workspace(buffer, self._plan.workspace_size, self._backend.gpu)
        return buffer.address

    def _home(self, libraries: Iterable[Library]) -> Library:
        """The library whose stream and allocator a call uses."""
        return next(iter(libraries), NUMPY if self._backend.gpu is None else CUPY)

    def _stream(self, home: Library, chosen: int | None) -> int:
        if self._backend.gpu is None:
            return 0
        return home.current_stream(self._backend.gpu) if chosen is None else chosen

    def _staged(self, value: Value, library: Library, array: Any, buffer: Buffer, stream: int) -> Any:
        """The array, or a copy of it with the tensor's device, strides and alignment."""
        gpu = self._backend.gpu
        binding.check_contents(value, buffer)
        if buffer.dims != value.dims or value.ragged_offset:  # plain storage, which is copied as it lies
            value = Value(value.name, buffer.dims, buffer.strides, value.dtype, alignment=value.alignment)
        if buffer.gpu is None and gpu is not None:
            with CUPY.working_on(gpu, stream):
                return _DeviceBytes(value).upload(library.to_host(array))
        binding.check_device(f"the array for {value.name!r}", buffer, gpu)
        is_declared = binding.has_layout(value, buffer) and (len(buffer.dims) > 1 or buffer.strides == value.strides)
        if is_declared and buffer.address % value.alignment == 0:
            return array
        with library.working_on(gpu, stream) if gpu is not None else nullcontext():
            copy = library.empty(value, gpu)
            library.assign(copy, array)
        return copy


class _DeviceBytes:
    """The GPU's copy of a host array. It is plain bytes, as CuPy lacks some of our types."""

    def __init__(self, value: Value) -> None:
        import cupy

        self._value, self._bytes = value, cupy.empty(value.nbytes, np.uint8)
        self.address = int(self._bytes.data.ptr)

    def upload(self, array: Array) -> Self:
        self._bytes.set(memory.to_bytes(self._value, array))
        return self

    def download(self) -> Array:
        return memory.typed(self._value, self._bytes.get())


def _as_returned(value: Value) -> Value:
    """A ragged output comes as flat storage."""
    return value.viewed((layout.span(value.dims, value.strides),), (1,)) if value.ragged_offset else value


def _examined(name: str, array: Any) -> tuple[Library, Any, Buffer]:
    try:
        library, array = adopt(array)
        return library, array, library.describe(array)
    except FrontendError as error:
        raise bad_buffer(f"the buffer for {name!r} cannot be used: {error}") from error


def _like(original: Any, result: Any) -> Any:
    """Hands a result to the library of an input that came in through DLPack, such as JAX."""
    if adopt(original)[1] is original or not hasattr(original, "__array_namespace__"):
        return result
    return original.__array_namespace__().from_dlpack(result.copy())
