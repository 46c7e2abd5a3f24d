"""What the planner asks of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from frontend.ir import Node
from frontend.ir.group import Group
from frontend.runtime.executable import Executable

from .candidate import Pick
from .engines import Platform
from .plan import Plan

P = TypeVar("P", bound=Plan)


class Backend(ABC, Generic[P]):
    """A device as the planner sees it. Two back ends are equal if each can run what the other built."""

    name: str
    platform: ClassVar[Platform]
    target: Any  # the description of the hardware that engines are given
    has_symbolic_plans: ClassVar[bool] = False  # whether one plan can serve many values of a named size

    @property
    @abstractmethod
    def model(self) -> str:
        """The kind of hardware, under which tuning records are kept."""

    @property
    def can_run(self) -> bool:
        return True

    def check_support(self, plan: P) -> None:  # noqa: B027
        """Raises if the plan cannot be built or run here."""

    def check_limits(self, plan: P) -> None:  # noqa: B027
        """Raises if a launch exceeds a limit of the device."""

    def check_runnable(self) -> None:  # noqa: B027
        """Raises if the back end has no device, and so can only plan and compile."""

    @abstractmethod
    def groups(self, nodes: Sequence[Node]) -> list[Group]:
        """Cuts the graph into the parts for which engines compete."""

    @abstractmethod
    def plan(self, picks: Sequence[Pick]) -> P: ...

    def anticipate(self, pick: Pick) -> None:  # noqa: B027
        """May start to compile steps that will most likely be built."""

    @abstractmethod
    def build(self, plans: Sequence[P]) -> list[Executable]: ...

    @abstractmethod
    def time(self, plans: Sequence[P]) -> list[float]:
        """The microseconds that each plan takes on scratch buffers; infinite if those do not fit."""

    def kernel_times(self, pick: Pick, microseconds: float) -> list[tuple[str, float]]:
        """How the time of a step divides among its kernels."""
        return []

    def floor(self, group: Group) -> float | None:
        """The microseconds that a group would take at the hardware's rated speeds, if those are known."""
        return None
