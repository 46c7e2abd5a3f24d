"""The interface of a device that runs kernels."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Kernel, TensorMap
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims
from frontend.runtime.executable import Launch

T = TypeVar("T")
MIN_GRAPH_KERNELS = 8  # fewer are launched one by one
# The fields of a CUlaunchConfig: the grid, the block, shared bytes, the stream, and the attributes with their count.
CONFIG_FORMATS = (*"IIIIII", "I4x", "Q", "Q", "I4x")
CONFIG = struct.Struct("<" + "".join(CONFIG_FORMATS))
Launcher = Callable[[bytes, int], Launch]  # takes each kernel's CONFIG followed by each one's arguments, and the stream
Encoder = Callable[[Dims, int], bytes]  # takes a tensor map's geometry and its address


@dataclass(frozen=True, eq=False)
class Allocation:
    address: int
    owner: Any  # the memory lives as long as this does
    sources: object = None  # what a constant was made from


class Device(ABC):
    """A GPU, or the tests' emulator, which runs kernels on the host."""

    target: Target
    model: str
    ordinal: int | None
    runs_cubins = True

    def __init__(self) -> None:
        self.constants: WeakValueDictionary[Hashable, Allocation] = WeakValueDictionary()  # shared by plans

    @property
    def rated(self) -> Target:
        """The target with this device's own highest clock and bandwidth, which no kernel can beat."""
        return self.target

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> object:
        """The kernels stay loaded at least as long as the object returned lives."""

    @abstractmethod
    def allocate(self, size: int, content: Array | None = None) -> Allocation:
        """The content is ready for every stream on return. Raises MemoryError if there is no room."""

    @abstractmethod
    def encoder(self, tensor_map: TensorMap) -> Encoder:
        """It is called `within` the device, by one thread at a time."""

    def within(self, function: Callable[..., T]) -> Callable[..., T]:
        """The function, with this device current while it runs."""
        return function

    def resources(self, kernel: Kernel) -> tuple[int, int, int]:
        """The shared bytes of a kernel's launch, and the address and the count of its attributes."""
        return kernel.shared_bytes, 0, 0

    @abstractmethod
    def launcher(self, kernels: Sequence[Kernel]) -> Launcher:
        """What it prepares launches these kernels in order. They must be loaded."""

    def record(self, prepare: Callable[[int], Launch], stream: int) -> Launch:
        """Joins many kernels into one launch."""
        return prepare(stream)

    def run(self, prepare: Callable[[int], Launch]) -> None:
        """Launches kernels apart from the user's streams, and waits for them."""
        prepare(0)()

    def capture_query(self, stream: int) -> Callable[[], bool] | None:
        """A function that tells whether the stream is being captured, or None if it never can be."""
        return None

    @abstractmethod
    def microseconds(self, launchers: Sequence[Callable[[int], Launch]]) -> float:
        """The mean time of the launches that these functions prepare for a stream."""


def binaries(kernels: Collection[Kernel], target: Target) -> dict[str, bytes]:
    """Each kernel's machine code, by its source."""
    found = {kernel.source: kernel.binary for kernel in kernels if kernel.binary}
    if missing := [kernel.source for kernel in kernels if not kernel.binary]:
        from .nvrtc import cubins

        found |= cubins(missing, target)
    return found
