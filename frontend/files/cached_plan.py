"""A plan in the disk cache: a plan file's records without machine code, which the cache has already."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from frontend.backends.gpu.plan import CudaPlan
from frontend.declaration.declaration import Declaration
from frontend.planner.backend import Backend
from frontend.planner.compilation import Compilation, LoadedCompilation
from frontend.runtime.binding import Signature
from frontend.runtime.capture import Captured

from .plan_records import PlanRecord, Writer, read_plan


class CachedPlan(NamedTuple):
    record: str
    blobs: bytes


def dump(compilation: Compilation) -> CachedPlan:
    writer = Writer()
    record = writer.plan(cast(CudaPlan, compilation.plan()), compilation.signature, with_binaries=False)
    return CachedPlan(record.model_dump_json(exclude_defaults=True), b"".join(writer.blobs))


def load(cached: CachedPlan, backend: Backend[Any], sizes: Mapping[str, int], captured: Captured) -> Compilation:
    """A compilation whose one plan is still to be built.

    It is not checked: this very code has written it, and checks would guard or pin the sizes that are being traced.
    """
    record = PlanRecord.model_validate_json(cached.record)
    plan, tensors, required = read_plan(record, backend.target, memoryview(cached.blobs), sizes, lambda _: None)
    declaration, bound = Declaration.of_values(tensors)
    loaded = LoadedCompilation(declaration, backend, [], Signature(bound, required, is_copy=True), captured=captured)
    loaded.ranking, loaded.plans = [()], {0: plan}
    return loaded
