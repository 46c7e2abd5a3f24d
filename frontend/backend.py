"""What the graph asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from .enums import HeurMode_t
from .ir import Node, Value

# Takes the address of every input and output, the workspace's address, and a stream.
Executable = Callable[[Mapping[Value, int], int, int], None]


@dataclass(frozen=True)
class Plan(ABC):
    """One way to run a graph, as immutable data."""

    name: str
    workspace_size: int

    @abstractmethod
    def describe(self) -> list[str]:
        """One entry for each step."""

    @abstractmethod
    def may_share(self, source: Value, output: Value) -> bool:
        """Whether every read of an input sees its old value if this output is bound to exactly its memory."""


P = TypeVar("P", bound=Plan)


class Backend(ABC, Generic[P]):
    """Two back ends are equal if each can run what the other built."""

    name: str

    @property
    def gpu(self) -> int | None:
        """The GPU whose memory it uses, or None for the host's."""
        return None

    def check_support(self, plan: P) -> None:  # noqa: B027
        """Raises if the plan cannot be built or run here."""

    def check_runnable(self) -> None:  # noqa: B027
        """Raises if it can only plan and compile."""

    @abstractmethod
    def plans(self, nodes: Sequence[Node], modes: Sequence[HeurMode_t]) -> list[P]:
        """The candidates, best first. There is always one."""

    @abstractmethod
    def build(self, plans: Sequence[P]) -> list[Executable]: ...
