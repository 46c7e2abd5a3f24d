"""Joins the engines, the compiler and a device into a back end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import inf

from frontend.enums import DataType_t
from frontend.errors import FrontendError, error_code_t
from frontend.ir import ALIGNMENT, Node, Role
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.sizes import actual
from frontend.passes.pipeline import kernel_groups
from frontend.planner import roofline
from frontend.planner.backend import Backend
from frontend.planner.candidate import Pick
from frontend.runtime.executable import Executable, Launch

from .arch.tables import with_table
from .arch.target import Target, typical_target
from .driver.device import Device, binaries
from .limits import check_limits
from .plan import CudaPlan, SavedPlan
from .program import Compiled, Program, no_device

# Timing rotates through copies of the operands, several times as large as L2, so that it does not serve them.
ROTATED_L2S, TIMED_CALLS = 4, 8


def gpu_backend(ordinal: int | None) -> "CudaBackend":
    """For the GPU with this number, or else for the current one."""
    from .driver.gpu import open_gpu

    gpu = open_gpu(ordinal)
    return CudaBackend(f"cuda:{gpu.ordinal}", gpu.target, gpu)


def offline_backend(architecture: int) -> "CudaBackend":
    return CudaBackend(f"sm_{architecture}", with_table(typical_target(architecture), None), None)


@dataclass(frozen=True)
class CudaBackend(Backend[CudaPlan]):
    name: str
    target: Target
    device: Device | None  # without one, it only plans and compiles
    platform, has_symbolic_plans = "gpu", True

    @property
    def model(self) -> str:
        """A candidate's inner choices follow the table of costs, so each table has its own tuning records."""
        digest = self.target.costs.digest
        return f"{self._device.model}, costs {digest[:12]}" if digest else self._device.model

    @property
    def can_run(self) -> bool:
        return self.device is not None

    def check_support(self, plan: CudaPlan) -> None:
        if not isinstance(plan, SavedPlan):
            self._check_compiler()
        self.check_limits(plan)

    def check_limits(self, plan: CudaPlan) -> None:
        for kernel in plan.all_kernels:
            check_limits(kernel, self.target)

    def check_runnable(self) -> None:
        _ = self._device

    def groups(self, nodes: Sequence[Node]) -> list[Group]:
        return kernel_groups(nodes)

    def plan(self, picks: Sequence[Pick]) -> CudaPlan:
        return CudaPlan(tuple(picks), self.target)

    def anticipate(self, pick: Pick) -> None:
        if self.device is None or self.device.runs_cubins:
            with suppress(FrontendError):  # `build` will say that there is no compiler
                self._check_compiler()
                from .driver import nvrtc

                nvrtc.start([kernel.source for kernel in pick.steps], self.target)

    def build(self, plans: Sequence[CudaPlan]) -> list[Executable]:
        if self.device is None:
            binaries([kernel for plan in plans for kernel in plan.all_kernels], self.target)
            return [Compiled(plan, self.name) for plan in plans]
        self.device.load([kernel for plan in plans for kernel in plan.all_kernels])
        return [Program(self.device, plan) for plan in plans]

    def time(self, plans: Sequence[CudaPlan]) -> list[float]:
        self._device.load([kernel for plan in plans for kernel in plan.all_kernels])
        return [self._microseconds(plan) for plan in plans]

    def kernel_times(self, pick: Pick, microseconds: float) -> list[tuple[str, float]]:
        """A kernel may need what those before it wrote, so it is timed behind them."""
        steps, setup = pick.steps, self.plan([pick]).setup
        ends = [end for end, kernel in enumerate(steps, 1) if kernel not in setup]
        heads = [pick._replace(steps=steps[:end]) for end in ends[:-1]]
        totals = accumulate([0, *self.time([self.plan([head]) for head in heads]), microseconds], max)
        return [(steps[end - 1].name, b - a) for end, (a, b) in zip(ends, pairwise(totals), strict=False)]

    def floor(self, group: Group) -> float:
        rated = self._device.rated
        cycles = sum(
            count / (2 * _multiply_adds(node, rated)) for node in group.nodes if (count := roofline.flops(node))
        )
        return max(cycles / rated.sms / rated.megahertz, roofline.traffic(group) / rated.bytes_per_microsecond)

    def _check_compiler(self) -> None:
        try:
            from .driver.nvrtc import check_architecture

            check_architecture(self.target)
        except (ImportError, RuntimeError) as error:  # the bindings are missing, or the library behind them
            message = f"compiling for {self.name} needs NVRTC ({error}); `frontend doctor` says how to install it"
            raise FrontendError(message, error_code_t.NVRTC_COMPILATION_FAILED) from error

    def _microseconds(self, plan: CudaPlan) -> float:
        if not plan.kernels:
            return 0
        nodes = (node for pick in plan.picks for node in pick.group.nodes)
        if any(value.ragged_offset for node in nodes for value in (*node.inputs, *node.outputs)):
            return inf  # the scratch buffers hold noise, and such offsets would lead out of them
        touched = (value for kernel in plan.kernels for value in kernel.tensors)
        bound = list(dict.fromkeys(value for value in touched if value.role in (Role.INPUT, Role.OUTPUT)))
        sizes = [
            round_up(actual(size), ALIGNMENT) for size in (plan.workspace_size, *(value.nbytes for value in bound))
        ]
        *offsets, size = accumulate(sizes)
        copies = min(TIMED_CALLS, ceil_div(ROTATED_L2S * self.target.l2_bytes, size))
        try:
            program, scratch = Program(self._device, plan), self._device.allocate(copies * size)
        except MemoryError:
            return inf

        def launcher(start: int) -> Callable[[int], Launch]:
            addresses = {value: start + at for value, at in zip(bound, offsets, strict=True)}
            return partial(program.prepare, addresses, start, sizes=plan.traced_sizes)

        return self._device.microseconds([launcher(scratch.address + n % copies * size) for n in range(TIMED_CALLS)])

    @property
    def _device(self) -> Device:
        if self.device is None:
            raise no_device(self.name)
        return self.device


def _multiply_adds(node: Node, target: Target) -> int:
    """The most that an SM does in a cycle on such operands: on tensor cores, or else in its 128 FLOAT lanes."""
    dtype = node.inputs[0].dtype
    size, is_tf32 = TYPES[dtype].size, dtype is DataType_t.FLOAT and node.allows_tf32
    return (2 * target.tensor_rate if size <= 2 or is_tf32 else 4 * 128) // size
