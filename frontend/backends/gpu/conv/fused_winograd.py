"""Winograd's F(2x2, 3x3) in one kernel, after the filter's transform; see fused_winograd.cuh.

Unlike F(4x4, 3x3), it computes each output from that output's own window alone, and its factors are powers of two.
"""

from enum import Enum

from frontend.backends.algorithms.winograd import Matrix, Tiles
from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Nest, Side, Walk, affine, count, flat
from frontend.ir.sizes import typical
from frontend.planner.candidate import Candidate

FILTER: Matrix = ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1))
NOTES = frozenset({NumericalNote_t.WINOGRAD, NumericalNote_t.WINOGRAD_TILE_4x4})
THREADS, TILES, FILTERS, CHANNELS = 256, 32, 64, 8  # of a thread block; the channels are those of one step
SHARED_BYTES = 2 * 16 * CHANNELS * (TILES + FILTERS) * 4


class Model(Coefficients, name="fused_winograd"):
    """In cycles, from the times of a few layers on Hopper."""

    STEP = 3200.0  # of the mainloop
    BLOCK = 6000.0  # to start and to finish one
    INSTRUCTION = 64.0  # of the epilogue


class Route(Enum):
    FUSED = "4x4 tiles, fused"


def candidates(group: Group, target: Target) -> list[Candidate]:
    model = target.costs.of(Model)
    assert group.anchor
    tiles, x = Tiles.of(group.anchor, FILTER), group.anchor.inputs[0]
    if {x.dtype, group.anchor.arithmetic} != {DataType_t.FLOAT}:
        return []
    first = tiles.transformed_filter()
    blocks = ceil_div(typical(count(tiles.places)), TILES) * ceil_div(typical(tiles.produced.extent), FILTERS)
    each = ceil_div(typical(tiles.summed.extent), CHANNELS) * model.STEP + model.BLOCK
    cycles = ceil_div(blocks, target.sms) * (each + instructions(group.epilogue) * model.INSTRUCTION)
    memory = memory_microseconds([x, *first.outputs, *group.loads, *group.stores], target)
    microseconds = target.launch_microseconds + soft_maximum(cycles / target.megahertz, memory)
    fused = Candidate(("winograd",), None, microseconds, lambda _: [_kernel(group, tiles, first.outputs[0])], NOTES)
    return [fused.via(Route.FUSED).between([elementwise.copy(first, target)])]


def _kernel(group: Group, tiles: Tiles, u: Value) -> Kernel:
    node, places, produced, summed = tiles.node, tiles.places, tiles.produced, tiles.summed
    source, x, filter_blocks = Source(f"{node.op.label}_winograd"), node.inputs[0], ceil_div(produced.extent, FILTERS)
    source.constants(THREADS=THREADS, TILES=TILES, FILTERS=FILTERS, CHANNELS=CHANNELS, SMEM_BYTES=SHARED_BYTES)
    source.constants(IS_CHANNELS_LAST=x.order[-1] == 1)
    source.integer("tiles", count(places))
    source.integer("filters", produced.extent)
    source.integer("channels", summed.extent)
    source.divisor("filter_blocks", filter_blocks)
    down, across = tiles.cells
    Access(x, Walk((places, (down,), (across,), (summed,)), tuple(tiles.x_at))).define_input(source, "A", Side.K, 1)
    u_at = flat(tiles.points), affine(produced), affine(summed)
    Access(u, Walk((tiles.points, (), (produced,), (summed,)), u_at)).define_input(source, "B", Side.COLUMN, 1)
    *operands, result = map(tiles.by_output, (*tiles.nest.inputs, tiles.nest.output))
    nest = Nest.of(operands, result, places, tiles.outputs, [produced], tiles.nest.sides[Side.K])
    elementwise.define_plain_sum(source, node.inputs, nest.inputs)
    define_epilogue(source, group, nest.output)
    return source.kernel("fused_winograd.cuh", ceil_div(count(places), TILES) * filter_blocks, THREADS, SHARED_BYTES)
