"""The array libraries that hold a user's data. None is imported until one of its arrays is seen."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_buffer
from frontend.ir import Value, memory
from frontend.ir.dtypes import PACKED_FP4, TYPES, Array, from_library, to_numpy
from frontend.ir.layout import Dims

from .capture import relaxed_capture_mode

# DLPack's device types: plain and pinned host memory; a GPU's own and managed memory.
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)
Mark = tuple[int, Dims, Dims, Any, int | None, bool | None]  # a plain tuple, as each call makes many
_AFTER_ADDRESS, _AFTER_LAYOUT = slice(1, None), slice(3, None)  # of a Mark


class Buffer(NamedTuple):
    address: int
    dims: Dims
    strides: Dims  # in elements
    dtype: DataType_t
    gpu: int | None
    is_writable: bool = True


class Library(ABC):
    address: Callable[[Any], int]
    layout: Callable[[Any], tuple[Dims, Dims]] = attrgetter("shape", "strides")  # as in a mark
    reserves_captured_memory = False  # whether its allocator keeps for a CUDA graph what was freed during the capture

    @abstractmethod
    def describe(self, array: Any) -> Buffer: ...

    def empty(self, value: Value, gpu: int | None, is_zeroed: bool = False) -> Any:
        """An array with a tensor's strides. Zeroing covers the gaps between its elements too."""
        with memory.room_for(value, gpu):
            return self._allocate(value, gpu, is_zeroed)

    @abstractmethod
    def _allocate(self, value: Value, gpu: int | None, is_zeroed: bool) -> Any: ...

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @staticmethod
    @abstractmethod
    def mark(array: Any) -> Mark:
        """A cheap key that changes whenever `describe` would: the address, shape, strides, type, GPU and a flag."""

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def current_stream(self, gpu: int) -> int:
        return CUPY.current_stream(gpu)

    def working_on(self, gpu: int | None, stream: int) -> AbstractContextManager[None]:
        """Orders the library's allocations, copies and DLPack exchanges on a stream. Without a GPU, it does nothing."""
        return nullcontext() if gpu is None else self._on_stream(gpu, stream)

    def _on_stream(self, gpu: int, stream: int) -> AbstractContextManager[None]:
        return nullcontext()


class Examined(NamedTuple):
    library: Library
    array: Any  # the library's own view, if the original came through DLPack
    buffer: Buffer


def _in_elements(array: Any) -> Dims:
    if any(stride % array.itemsize for stride in array.strides):
        raise bad_buffer(f"an array's strides {array.strides} are not whole elements; pass a copy of it")
    return tuple(stride // array.itemsize for stride in array.strides)


class NumPy(Library):
    address = attrgetter("ctypes.data")

    @staticmethod
    def mark(array: Any) -> Mark:
        return array.ctypes.data, array.shape, array.strides, array.dtype, None, array.flags.writeable

    def describe(self, array: Any) -> Buffer:
        if isinstance(array, np.ma.MaskedArray):
            raise bad_buffer("the mask of a masked array would be ignored; pass array.filled(value)")
        dtype = from_library(array.dtype)
        return Buffer(array.ctypes.data, array.shape, _in_elements(array), dtype, None, array.flags.writeable)

    def _allocate(self, value: Value, gpu: int | None, is_zeroed: bool) -> Any:
        return memory.allocate(value)

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)


class CuPy(Library):
    address = attrgetter("data.ptr")

    @staticmethod
    def mark(array: Any) -> Mark:
        return array.data.ptr, array.shape, array.strides, array.dtype, array.data.device_id, None

    def describe(self, array: Any) -> Buffer:
        return Buffer(array.data.ptr, array.shape, _in_elements(array), from_library(array.dtype), array.device.id)

    def _allocate(self, value: Value, gpu: int | None, is_zeroed: bool) -> Any:
        import cupy

        strides = [stride * TYPES[value.dtype].size for stride in value.strides]
        return cupy.ndarray(value.dims, to_numpy(value.dtype), self.bytes(value.nbytes, is_zeroed).data, strides)

    def bytes(self, size: int, is_zeroed: bool) -> Any:
        import cupy

        with relaxed_capture_mode():  # the allocation may grow CuPy's pool
            return (cupy.zeros if is_zeroed else cupy.empty)(size, np.uint8)

    def to_host(self, array: Any) -> Array:
        return np.asarray(array.get())

    def current_stream(self, gpu: int) -> int:
        import cupy

        return int(cupy.cuda.get_current_stream(gpu).ptr)

    @contextmanager
    def _on_stream(self, gpu: int, stream: int) -> Iterator[None]:
        import cupy

        with cupy.cuda.Device(gpu), cupy.cuda.Stream.from_external(_ForeignStream(stream)):
            yield


class _ForeignStream(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class PyTorch(Library):
    reserves_captured_memory = True

    @cached_property
    def address(self) -> Callable[[Any], int]:  # type: ignore[override]
        return sys.modules["torch"].Tensor.data_ptr  # type: ignore[no-any-return]

    @staticmethod
    def layout(array: Any) -> tuple[Dims, Dims]:
        return array.shape, array.stride()

    @staticmethod
    def mark(array: Any) -> Mark:
        return array.data_ptr(), array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg()

    def describe(self, array: Any) -> Buffer:
        if not (array.is_cuda or array.is_cpu) or array.layout is not sys.modules["torch"].strided or array.is_nested:
            raise bad_buffer(f"a PyTorch tensor on {array.device} is not plain memory on the CPU or an NVIDIA GPU")
        if array.is_neg():
            raise bad_buffer("a negated view is not plain memory, as its sign is only a flag; pass x.resolve_neg()")
        try:
            address = array.data_ptr()
        except RuntimeError as error:  # as under torch.vmap
            raise bad_buffer(f"the PyTorch tensor has no memory of its own: {error}") from error
        gpu = array.get_device() if array.is_cuda else None
        dtype = DataType_t.UINT8 if str(array.dtype) == PACKED_FP4 else from_library(array.dtype)
        return Buffer(address, tuple(array.shape), array.stride(), dtype, gpu)

    def _allocate(self, value: Value, gpu: int | None, is_zeroed: bool) -> Any:
        import torch

        dtype = getattr(torch, TYPES[value.dtype].name)
        no_room = RuntimeError if gpu is None else torch.cuda.OutOfMemoryError
        try:
            array = torch.empty_strided(value.dims, value.strides, dtype=dtype, device="cpu" if gpu is None else gpu)
        except no_room as error:
            raise MemoryError(error) from error
        if is_zeroed:
            array.untyped_storage().fill_(0)
        return array

    def assign(self, target: Any, source: Any) -> None:
        # PyTorch refuses to write through a stride of 0.
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target[once] = source.detach()[once]

    def to_host(self, array: Any) -> Array:
        import torch

        # The bits move as integers, because NumPy lacks some of the types.
        bits = array.detach().resolve_neg().cpu().view(getattr(torch, f"int{8 * array.itemsize}"))
        return np.asarray(bits.contiguous().numpy()).view(to_numpy(from_library(array.dtype)))

    def current_stream(self, gpu: int) -> int:
        # PyTorch's compiled code calls this too; torch.cuda.current_stream takes longer than a launch.
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)
        return stream

    def _on_stream(self, gpu: int, stream: int) -> AbstractContextManager[None]:
        import torch

        if stream == self.current_stream(gpu):
            return nullcontext()
        context: AbstractContextManager[None] = torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))
        return context

    def guard(self, arrays: Sequence[Any], sized: Collection[int] = ()) -> Callable[..., bool]:
        """A function that tells, in one call of C++, whether its arguments are distinct tensors like these.

        It compares types, devices, dispatch keys, which mark negated views, and the layouts of all but the `sized`
        ones. It keeps no tensor.
        """
        shapes, strides = (
            [[None] * x.ndim if number in sized else list(self.layout(x)[part]) for number, x in enumerate(arrays)]
            for part in (0, 1)
        )
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(*arrays, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
        return check

    def check_no_gradient(self, name: str, array: Any) -> None:
        """Raises if autograd would expect a derivative through this input, as it cannot see into kernels."""
        import torch

        if array.requires_grad and torch.is_grad_enabled():
            raise bad_buffer(
                f"the tensor for {name!r} requires grad, but run records no gradient; pass x.detach(), call run under "
                "torch.no_grad(), or use frontend.torch.function(graph)"
            )
        if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise bad_buffer(f"the tensor for {name!r} has a tangent, which run would drop; pass x.detach()")

    def before_writing(self, arrays: Sequence[Any]) -> None:
        """Tells autograd of writes in place, so that a backward pass that saved the old values raises."""
        torch = sys.modules["torch"]
        for array in arrays:
            if array.requires_grad and torch.is_grad_enabled():
                raise bad_buffer(
                    "an output's tensor requires grad, but autograd cannot record the write; "
                    "pass y.detach(), or call under torch.no_grad()"
                )
        torch.autograd.graph.increment_version(arrays)


NUMPY, CUPY, PYTORCH = NumPy(), CuPy(), PyTorch()


def _own_library(array: Any) -> Library | None:
    if isinstance(array, np.ndarray):
        return NUMPY
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return PYTORCH
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return CUPY
    return None


def has_library(array: Any) -> bool:
    """Whether an array belongs to a known library, and so needs no DLPack exchange."""
    return _own_library(array) is not None


def is_torch(array: Any) -> bool:
    return _own_library(array) is PYTORCH


def likeness(arrays: Sequence[Any], sized: Collection[int]) -> Callable[..., bool]:
    """A function that tells whether arrays of the same libraries differ from these only in address and content.

    Those at the `sized` positions may differ in layout too.
    """
    if all(map(is_torch, arrays)) and (guard := PYTORCH.guard(arrays, sized))(*arrays):
        return guard
    marks = [(adopt(each)[0].mark, _AFTER_LAYOUT if n in sized else _AFTER_ADDRESS) for n, each in enumerate(arrays)]

    def parts(*others: Any) -> list[Any]:
        return [mark(array)[kept] for (mark, kept), array in zip(marks, others, strict=True)]

    expected = parts(*arrays)
    return lambda *others: parts(*others) == expected


def home_of(arrays: Iterable[Any], gpu: int | None) -> Library:
    """The library whose stream and allocator a call uses: that of its first array on the plan's kind of device."""
    default = NUMPY if gpu is None else CUPY
    for array in arrays:
        if (library := _own_library(array)) is PYTORCH and array.is_cuda == (gpu is not None):
            return PYTORCH
        if library is default:
            break
        if not library and hasattr(array, "__dlpack_device__"):
            if array.__dlpack_device__()[0] in (_DLPACK_HOST if gpu is None else _DLPACK_CUDA):
                break
    return default


def adopt(array: Any, stream: int | None = None) -> tuple[Library, Any]:
    """Finds an array's library. An array of an unknown library is viewed through DLPack, by NumPy or CuPy.

    The exporter makes its data ready on `stream`, which defaults to CuPy's current one.
    """
    if library := _own_library(array):
        return library, array
    if not hasattr(array, "__dlpack_device__"):
        raise bad_buffer(f"expected a NumPy, CuPy, PyTorch or DLPack array, not {type(array).__name__}")
    kind, gpu = array.__dlpack_device__()
    if kind in _DLPACK_HOST:
        return NUMPY, np.asarray(array) if _has_added_type(array) else np.from_dlpack(array)
    if kind not in _DLPACK_CUDA:
        raise bad_buffer(f"an array on DLPack's device type {int(kind)} is neither on the CPU nor on an NVIDIA GPU")
    import cupy

    with nullcontext() if stream is None else CUPY.working_on(gpu, stream):
        return CUPY, cupy.from_dlpack(array)


def handed_to(original: Any, result: Any) -> Any:
    """A NumPy or CuPy array, as one of the library of another array that has `__array_namespace__`, such as JAX."""
    library = original.__array_namespace__()
    if isinstance(result, np.ndarray) and _has_added_type(result):
        return library.asarray(result, device=original.device)
    return library.from_dlpack(result.copy())


def _has_added_type(array: Any) -> bool:
    """Whether its type is one that ml_dtypes adds to NumPy, such as bfloat16. NumPy's DLPack refuses those."""
    return isinstance(dtype := getattr(array, "dtype", None), np.dtype) and dtype.isbuiltin == 2


def examine(name: str, array: Any, stream: int | None = None) -> Examined:
    """Adopts and describes a tensor's array. Any error names the tensor."""
    try:
        library, array = adopt(array, stream)
        return Examined(library, array, library.describe(array))
    except (FrontendError, BufferError) as error:
        raise bad_buffer(f"the buffer for {name!r} cannot be used: {error}") from error


def shape_of(name: str, array: Any, stream: int | None) -> Dims:
    return tuple(array.shape) if hasattr(array, "shape") else examine(name, array, stream).buffer.dims
