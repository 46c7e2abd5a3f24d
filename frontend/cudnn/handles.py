"""Handles, which programs hold as integers; kernel caches; and device properties."""

import json
import sys
from dataclasses import replace
from itertools import count
from typing import Any, Self

from frontend.api import handle as fluent
from frontend.errors import FrontendError, error_code_t
from frontend.files.records import Record, reading
from frontend.runtime.arrays import PYTORCH

from .arguments import integer
from .errors import translated, with_translated_errors

_handles: dict[int, fluent.Handle] = {}
_numbers = count(1)


def new_handle() -> fluent.Handle:
    return fluent.create_handle().set_stream(0)


class Handle(int):
    """A handle, which is an integer as in 1.23 and has the attributes of 1.35's.

    It cannot wrap a handle of NVIDIA's library, so it makes its own for that GPU and stream.
    """

    @translated
    def __new__(cls, backend_handle: int | None, ordinal: int | None = None, stream: int | None = None) -> Self:
        own = new_handle() if ordinal is None else fluent.create_handle(f"cuda:{integer(ordinal)}")
        _handles[number := next(_numbers)] = own.set_stream(integer(stream or 0))
        return super().__new__(cls, number)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same handle, as a copy of an integer is."""
        return int.__new__, (Handle, int(self))

    @property
    def backend_handle(self) -> int | None:
        return int(self) if self in _handles else None

    @property
    def stream(self) -> int | None:
        return get_stream(self) if self in _handles else None


def handle_of(number: int) -> fluent.Handle:
    if number not in _handles:
        raise FrontendError(f"{number!r} is no handle from create_handle, or was destroyed", error_code_t.HANDLE_ERROR)
    return _handles[number]


def create_handle() -> Handle:
    """A handle for the current GPU, or else for the CPU."""
    return Handle(None)


@translated
def destroy_handle(handle: int) -> None:
    if not isinstance(handle, Handle):  # one of those may be destroyed twice
        handle_of(handle)
    _handles.pop(handle, None)


@translated
def set_stream(handle: int, stream: int) -> None:
    handle_of(handle).set_stream(integer(stream or 0))


@translated
def get_stream(handle: int) -> int:
    return handle_of(handle).get_stream() or 0


def callers_stream(gpu: int) -> int:
    """The stream for a graph that was given no handle: PyTorch's current one, if that uses CUDA."""
    torch = sys.modules.get("torch")
    return PYTORCH.current_stream(gpu) if torch and torch.cuda.is_initialized() else 0


@with_translated_errors
class kernel_cache:
    """Giving one to a graph turns dynamic shapes on. It holds nothing, as all graphs share their compiled kernels."""

    def serialize(self) -> str:
        return "{}"

    def deserialize(self, text: str) -> None:
        with reading("kernel cache", Record):
            json.loads(text)


def create_kernel_cache() -> kernel_cache:
    return kernel_cache()


class device_properties(Record):
    """Describes a GPU, to compile for it without having it. The CPU has the architecture 0."""

    architecture: int = 0
    sms: int = 0
    shared_bytes: int = 0

    def serialize(self) -> str:
        return self.model_dump_json()

    def handle(self) -> fluent.Handle:
        if not self.architecture:
            return fluent.create_handle("cpu")
        from frontend.backends.gpu.backend import offline_backend

        typical = offline_backend(self.architecture)
        return fluent.Handle(replace(typical, target=replace(typical.target, **self.model_dump())))


@translated
def create_device_properties(device_id: int | str) -> device_properties:
    """Takes a GPU's number, or what `serialize` gave."""
    if isinstance(device_id, str):
        with reading("device properties", device_properties):
            return device_properties.model_validate_json(device_id)
    has_gpu = (device_id := integer(device_id)) or fluent.create_handle().device != "cpu"
    target = getattr(fluent.create_handle(f"cuda:{device_id}" if has_gpu else "cpu").backend, "target", None)
    return device_properties(**{name: getattr(target, name) for name in device_properties.model_fields if target})
