"""Implicit GEMM on Hopper: TMA, wgmma and a persistent, warp-specialized kernel."""

from collections.abc import Iterator
from dataclasses import replace
from math import lcm

from frontend.backends.gpu.arch.costs import SECTOR_BYTES
from frontend.backends.gpu.arch.target import Feature, Target
from frontend.enums import DataType_t
from frontend.ir.dtypes import FP8, TYPES
from frontend.ir.group import Group
from frontend.ir.layout import round_up
from frontend.ir.loops import Nest, Side, count
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.conv.primitive import Dgrad, Fprop
from frontend.ops.matmul import Matmul
from frontend.passes.fuse.partners import are_partners
from frontend.passes.fuse.products import ThinProduct
from frontend.planner.candidate import Candidate, Declined

from . import few_channels, tensor_cores, tiling
from .block_scales import BlockScaled
from .operand_layouts import (
    LINE_BYTES,
    SWIZZLE_BYTES,
    ContiguousRun,
    Route,
    Variant,
    aligned_routes,
    is_pixels,
    swizzle_bytes,
    whole_line_routes,
    with_k_padded,
)
from .pooling import pool_of, with_windows_in_layers
from .segments import Segmented
from .tap_reuse import TapReuse, with_channel_blocks_outermost, with_tap_reuse
from .tiling import Cluster, Gemm
from .wgmma_tiles import WIDTHS, WgmmaTile, multicasting, splitting, tiles_for, tma_operands

NAME = "implicit_gemm_wgmma"
MAX_HALO = 32


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    if Feature.WGMMA not in target.features:
        raise Declined("it needs a Hopper GPU")
    if not are_partners(group):
        raise Declined("it takes no feeders but equal products")
    if group.followers and ThinProduct.of(group):
        raise Declined("it does not take the followers of a thin product, whose parts may lie anywhere")
    accumulator, notes = tensor_cores.arithmetic(group.anchor, target)
    found, reasons = few_channels.candidates(NAME, group, target, uses_wgmma=True), []
    is_matmul = group.is_anchored_by(Matmul | BlockScaled)
    routes = [*aligned_routes(group, target), *whole_line_routes(group, target)]
    for route in (variant for each in routes for variant in _with_joined_phases(each)):
        try:
            for variants, gemms, tiles in _prepare(route, accumulator, is_matmul, target):
                named = replace(route, variants=(*route.variants, *variants))
                found += tiling.candidates(NAME, named, gemms, tiles, target, notes=notes)
        except Declined as reason:
            reasons.append(reason)
    if not found:
        raise reasons[0]
    return found


def _is_misaligned(route: Route, is_matmul: bool) -> bool:
    """Whether multicast may ease the loads. It helps a convolution only if rows start inside sectors."""
    alignment = min(ContiguousRun.of(value).alignment for value in route.anchor.inputs)
    return alignment < (LINE_BYTES if is_matmul else SECTOR_BYTES)


def _clusters(gemm: Gemm, is_matmul: bool, is_misaligned: bool) -> list[Cluster]:
    """Those that may multicast. The count of tiles that lie side by side must be known to be even."""
    across = [Cluster(columns=2)] if is_fixed(*gemm.widths) else []
    if gemm.segmented:
        return across if gemm.segmented.side is Side.ROW else [Cluster(rows=2)]
    if is_misaligned:
        return [Cluster(rows=2), *across, *(each._replace(rows=2) for each in across)]
    return [Cluster(rows=2)] if is_matmul else []


def _with_joined_phases(route: Route) -> list[Route]:
    """The route, and for a strided dgrad also one that runs all phases in one launch, as the batch."""
    op = route.anchor.op
    nest = op.phases_as_batch if isinstance(op, Dgrad) and not route.group.reductions else None
    return [route, replace(route, nests=(nest,))] if nest else [route]


def _prepare(
    route: Route, accumulator: DataType_t, is_matmul: bool, target: Target
) -> Iterator[tuple[tuple[Variant, ...], list[Gemm], list[WgmmaTile]]]:
    """The ways to run a route: for each, its further variants, the GEMM of each launch, and the tiles to rank."""
    op, x = route.anchor.op, route.anchor.inputs[0]
    size, (batch, _, columns, k_loops) = TYPES[x.dtype].size, route.nests[0].sides
    if size != 2 and set(route.along) != {Side.K}:
        raise Declined("it transposes only 16-bit operands")
    pool = pool_of(route.group)
    if (route.group.feeders or route.group.siblings or route.group.followers) and route.before and not pool:
        raise Declined("it takes several matrices, and followers, only where it reads all operands in place")
    nests = [with_windows_in_layers(nest, pool) if pool else nest for nest in route.nests]
    swizzle, box = SWIZZLE_BYTES[0] // size, 0
    if not is_pixels(k_loops):
        swizzle = _swizzle_elements(nests[0], Side.K, size)
        nests = [with_channel_blocks_outermost(with_k_padded(nest, swizzle), swizzle) for nest in nests]
    if isinstance(op, BlockScaled):
        op.check_blocks(swizzle)
    if route.along[1] is Side.COLUMN:
        box = _swizzle_elements(nests[0], Side.COLUMN, size)
        if len(columns) > 1 and not is_multiple(columns[-1].extent, box):
            nests = [_with_columns_padded(nest, box) for nest in nests]

    def prepared(nests: list[Nest], reuse: TapReuse, density: float = 1.0) -> tuple[list[Gemm], list[WgmmaTile]]:
        gemms = [Gemm(route.group, nest, route.along, accumulator, density) for nest in nests]
        for gemm in gemms:
            for operand in tma_operands(gemm) if gemm.nest.sizes[Side.K] else ():
                operand.check()
        sizes = tuple(map(typical, gemms[0].sizes))
        step = lcm(*(each.parts * lcm(each.run or box or 1, WIDTHS.step) for each in gemms[0].epilogues), box or 1)
        widths = tuple(map(typical, gemms[0].widths))
        tiles = tiles_for(swizzle, box, x.dtype in FP8, reuse, gemms[0].layers, min(sizes[Side.ROW], 512), widths, step)
        is_misaligned = not isinstance(op, Segmented) and _is_misaligned(route, is_matmul)
        shared = multicasting(tiles, _clusters(gemms[0], is_matmul, is_misaligned), sizes, is_misaligned, target)
        return gemms, [*tiles, *splitting(tiles, sizes, target), *shared]

    if isinstance(op, Dgrad) and len(batch) > 1:
        yield (
            (Variant.IN_ONE_LAUNCH,),
            *prepared(nests, TapReuse(), count(op.geometry.taps) / count([*batch[1:], *k_loops[:-1]])),
        )
        return
    yield (), *prepared(nests, TapReuse())
    may_slide = isinstance(op, Fprop | Dgrad) and op.phase_count == 1
    reusing = with_tap_reuse(nests[0], x.dims[-1], pool.axes[-1].window if pool else 1) if may_slide else None
    # FP8 is promoted once for each K tile, so its K tiles must not grow by several taps.
    if reusing and reusing[1].halo <= MAX_HALO and x.dtype not in FP8:
        yield (Variant.SLIDING,), *prepared([reusing[0]], reusing[1])


def _with_columns_padded(nest: Nest, box: int) -> Nest:
    """Pads each tap's channels, so that no box straddles two taps. The added columns are out of the output's range."""
    batch, rows, (*taps, channels), _ = nest.sides
    output = nest.output
    shares_an_axis = any(output.axes(loop) == output.axes(channels) for loop in output.loops if loop != channels)
    if shares_an_axis or output.sides[: Side.K] != nest.sides[: Side.K]:
        raise Declined("it pads only channels that have an axis of the output to themselves")
    return nest.with_free_sides(batch, rows, [*taps, replace(channels, extent=round_up(channels.extent, box))])


def _swizzle_elements(nest: Nest, side: Side, size: int) -> int:
    """The swizzle width, in elements, for an operand that is contiguous along this side."""
    extent, lengths = nest.sides[side][-1].extent, [swizzle // size for swizzle in SWIZZLE_BYTES]
    if side is Side.K:
        lengths = [n for n in lengths if is_multiple(with_k_padded(nest, n).sides[side][-1].extent, n)]
    if not lengths:
        raise Declined("it needs each group's channels to fill a multiple of 32 bytes")
    return swizzle_bytes(extent * size, [length * size for length in lengths]) // size
