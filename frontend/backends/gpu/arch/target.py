"""What the planner knows of a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto

from frontend.errors import FrontendError, error_code_t
from frontend.runtime import disk_cache

from .coefficients import MODELS, Costs, stated

REGISTERS_PER_SM = 65536
RESERVED_BYTES = 1024  # of shared memory, for each block
CARD_COEFFICIENTS = ("megahertz", "bytes_per_microsecond", "launch_microseconds", "load_microseconds")


class Feature(Flag):
    NONE = 0
    FP8 = auto()  # on tensor cores
    CLUSTERS = auto()
    DEPENDENT_LAUNCH = auto()
    WGMMA = auto()  # with TMA; m64nNk32 in bytes, beside the m16n8k32 of mma.sync that all have
    FP8_MMA = auto()  # without it, the compiler widens the FP8 operands of mma.sync


@dataclass(frozen=True)
class Target:
    architecture: int
    features: Feature
    sms: int
    shared_bytes: int  # the most shared memory that one thread block can have
    l2_bytes: int
    threads_per_sm: int
    tensor_rate: int  # 16-bit multiply-adds that an SM does in a cycle
    mma_rate: int  # the same through mma.sync, which reaches only part of Hopper's
    # What all cost models share. These, and the models' own coefficients, are what `frontend calibrate` fits.
    megahertz: float  # under load, and so also cycles in a microsecond
    bytes_per_microsecond: float  # the bandwidth of device memory
    launch_microseconds: float = 1.2
    load_microseconds: float = 0.35
    costs: Costs = Costs()

    @property
    def name(self) -> str:
        """The architecture's name for NVRTC. wgmma needs sm_90a."""
        return f"sm_{self.architecture}{'a' if Feature.WGMMA in self.features else ''}"

    @property
    def max_cluster_size(self) -> int:
        """The most thread blocks in a portable cluster."""
        return 8 if Feature.CLUSTERS in self.features else 1

    @property
    def coefficients(self) -> dict[str, float]:
        """All that can be fitted, for the engines that have been imported."""
        own = {name: self.costs.values.get(name, value) for name, value in stated(*MODELS.values()).items()}
        return {name: float(getattr(self, name)) for name in CARD_COEFFICIENTS} | own

    def with_coefficients(self, values: Mapping[str, float]) -> Target:
        values = {**self.costs.values, **values}
        costs = Costs(disk_cache.digest(repr(sorted(values.items()))), values)
        return replace(self, costs=costs, **{name: values[name] for name in CARD_COEFFICIENTS if name in values})  # type: ignore[arg-type]

    def blocks_by_memory(self, shared_bytes: int) -> int:
        """How many blocks with that much shared memory an SM holds."""
        return (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)


_NEWER = Feature.FP8 | Feature.CLUSTERS | Feature.DEPENDENT_LAUNCH
# The table of architectures, each as one common card. A real device corrects the SMs, the shared memory and L2.
_TYPICAL = [
    Target(80, Feature.NONE, 108, 163 * 1024, 40 << 20, 2048, 1024, 1024, 1400, 1.7e6),
    Target(86, Feature.NONE, 82, 99 * 1024, 6 << 20, 1536, 256, 256, 1700, 0.8e6),
    Target(89, Feature.FP8 | Feature.FP8_MMA, 128, 99 * 1024, 72 << 20, 1536, 256, 256, 2500, 0.9e6),
    Target(90, _NEWER | Feature.WGMMA, 132, 227 * 1024, 50 << 20, 2048, 2048, 1280, 1700, 2.9e6),
    Target(100, _NEWER, 148, 227 * 1024, 126 << 20, 2048, 1024, 1024, 1800, 6.5e6),
    Target(120, _NEWER | Feature.FP8_MMA, 170, 99 * 1024, 96 << 20, 1536, 256, 256, 2400, 1.5e6),
]


def typical_target(architecture: int) -> Target:
    if architecture < _TYPICAL[0].architecture:
        message = f"sm_{architecture} is too old: kernels need sm_80 (A100, RTX 30) or newer"
        raise FrontendError(message, error_code_t.INVALID_CUDA_DEVICE)
    nearest = [target for target in _TYPICAL if target.architecture <= architecture][-1]
    return replace(nearest, architecture=architecture)
