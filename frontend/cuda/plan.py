"""A plan on a GPU: kernels in order, and the places of the tensors between them."""

from dataclasses import dataclass
from functools import cached_property

from ..backend import Plan
from ..ir import Role, Value
from ..planning.workspace import lay_out_workspace
from .kernel import Kernel


@dataclass(frozen=True)
class CudaPlan(Plan):
    @cached_property
    def all_kernels(self) -> list[Kernel]:
        return [kernel for pick in self.picks for kernel in pick.candidate.steps]

    @cached_property
    def setup(self) -> list[Kernel]:
        """The kernels that rearrange constants. They run once, at build."""
        return [kernel for kernel in self.all_kernels if any(value.role is Role.CONSTANT for value in kernel.writes)]

    @cached_property
    def kernels(self) -> list[Kernel]:
        setup = set(self.setup)
        return [kernel for kernel in self.all_kernels if kernel not in setup]

    @cached_property
    def workspace(self) -> tuple[dict[Value, int], int]:
        return lay_out_workspace([kernel.tensors for kernel in self.kernels])

    @property
    def workspace_size(self) -> int:
        return self.workspace[1]

    def may_share(self, source: Value, output: Value) -> bool:
        first = next(number for number, kernel in enumerate(self.kernels) if output in kernel.writes)
        writer, *later = self.kernels[first:]
        is_safe = source not in writer.reads or source in writer.may_overwrite
        return is_safe and not any(source in kernel.reads for kernel in later)
