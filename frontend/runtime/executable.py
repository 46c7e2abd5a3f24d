"""A built plan, as a back end hands it to the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType

from frontend.ir import Value

Launch = Callable[[], None]
Capacities = Mapping[Value, int]  # the elements in each ragged tensor's array; a raw address has no entry
NO_CAPACITIES: Capacities = MappingProxyType({})
NamedSizes = Mapping[str, int]
NO_SIZES: NamedSizes = MappingProxyType({})


class Executable(ABC):
    @property
    @abstractmethod
    def workspace_size(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """The GPU whose memory the plan uses, or None for the host. Raises if it was built without a device."""
        return None

    @property
    def may_skip_elements(self) -> bool:
        """Whether a kernel, such as a user's own, may leave elements of a dense output unwritten."""
        return False

    @property
    def repays_recording(self) -> bool:
        """Whether the plan has so many kernels that a CUDA graph pays for any launch that repeats."""
        return False

    @abstractmethod
    def may_share(self, source: Value, output: Value) -> bool:
        """Whether every read of an input sees its old value if this output is bound to exactly its memory."""

    @abstractmethod
    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> Launch:
        """Packs the arguments, from the address of every input and output. The function returned only launches."""

    def warm(self) -> None:  # noqa: B027
        """Does now what the first `prepare` would have to do."""

    def recorded(self, prepare: Callable[[int], Launch], stream: int) -> Launch:
        """As `prepare(stream)`, but may record a CUDA graph, which takes longer to make and is quicker to launch."""
        return prepare(stream)

    def stages(self) -> "tuple[list[tuple[Executable, Collection[Value]]], Executable]":
        """Parts that do the plan's work, if each output that may be in place is. Early ones name what they touch."""
        return [], self

    def capture_query(self, stream: int) -> Callable[[], bool] | None:
        """A function that tells whether the stream is being captured, or None if it never can be."""
        return None
