"""Generates a pass's schedule and lengths; see attention_jobs.cuh."""

from __future__ import annotations

from itertools import product
from math import ceil

import numpy as np

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.source import Source
from frontend.ir import Value
from frontend.ir.dtypes import TYPES, Array
from frontend.ir.layout import broadcast_strides, ceil_div
from frontend.ir.sizes import gcd, typical
from frontend.ops.attention.masks import BIAS
from frontend.ops.attention.primitive import GRADIENT, SCORE

from .passes import Pass, Tile
from .varlen import Sequences, element_of

SECTION_BYTES = 24e6  # of streamed operands that L2 should hold at once
SPILL_COST = 0.03  # of the time, for each further SECTION_BYTES
STAGGER = 2.6  # steps by which a job should trail the one whose turn at dq comes before its own; more would miss L2
_SEQUENCES = {"queries": ("q", "o", "do", "stats"), "keys": ("k", "v")}


def define_schedule(
    work: Pass, source: Source, tile: Tile, target: Target, packed: int, splits: int, counter: Value | None
) -> int:
    batch, heads = work.batches, work.op.scores[1] // (packed * work.serial_heads)
    sweeps = _sweeps(work, tile) if work.adds_dq else 1
    tiles = ceil_div(work.lengths[0] * packed, tile.rows * sweeps)
    section, alternates = _sections(work, tile, heads, target, bool(counter))
    # A bias that all sequences share stays in L2 while they take their turns.
    strides = (broadcast_strides(v.dims, v.strides, 4) for v in work.scores.loads(SCORE, BIAS, GRADIENT))
    is_batch_inner = any(not each[0] and all(each[1:]) for each in strides)
    is_by_blocks = (
        tile.steps_by_tiles(work) or "flags" in work.inputs or any(operand.table for operand in work.operands.values())
    )
    splits = ceil_div(work.lengths[1], tile.columns) if work.sums_scores else splits
    source.constants(PACKED_HEADS=packed, SERIAL_HEADS=work.serial_heads, SUMS_SCORES=work.sums_scores)
    source.constants(
        IS_BATCH_INNER=is_batch_inner, IS_SPLIT=not work.sums_scores and splits > 1, VALUE_PARTS=work.value_parts
    )
    source.constants(IS_DYNAMIC=bool(counter), MAY_PREFETCH=not counter and _is_static(work))
    address = source.pointer("counter", counter, is_written=True) if counter else "nullptr"
    source.define(f"DEVICE int* job_counter(const Params& p) {{ return {address}; }}")
    source.constants(STEP_ALIGNMENT=tile.columns if is_by_blocks else 16)
    for name, size in dict(batches=batch, heads=heads, tiles=tiles, splits=splits, section=section).items():
        source.divisor(name, size)
    source.integer("alternates", int(alternates))
    source.divisor("sections", sections := ceil_div(batch * heads, section))
    source.integer("sequences", work.op.scores[0])
    source.integer("jobs", jobs := sweeps * sections * section * tiles * splits * work.value_parts)
    return jobs


def define_lengths(work: Pass, source: Source) -> None:
    source.constants(IS_BOTTOM_RIGHT=work.op.band.is_bottom_right)
    for name, bound in zip(("low", "high"), work.bounds, strict=True):
        source.integer(name, bound)
    define_counts(work, source)
    results, stored = [Sequences(value, work.op.scores[1]) for value in work.results.values()], "0"
    stored = "count_queries(p, batch)" if work.computes_delta else stored  # the other passes read every delta
    if skips := all(each.value.ragged_offset for each in results):
        for number, each in enumerate(results):
            stored = f"maximum<Index>({stored}, {each.define_row_count(source, f'Room{number}')})"
    source.constants(SKIPS_JOBS=skips)
    source.define(f"DEVICE int count_stored(const Params& p, int batch) {{ return {stored}; }}")


def define_counts(work: Pass, source: Source) -> None:
    """Defines count_queries() and count_keys(), which give a sequence's lengths."""
    for noun, port, most in zip(("queries", "keys"), ("seq_len_q", "seq_len_kv"), work.op.scores[2:], strict=True):
        count = source.integer(noun, most)
        if port in work.inputs:
            count = f"maximum<i64>(0, smaller<i64>({count}, {element_of(source, port, work.inputs[port], 'batch')}))"
        for name in _SEQUENCES[noun]:  # no kernel reads past a length, so this keeps it inside ragged arrays
            if name in work.inputs and work.inputs[name].ragged_offset:
                stored = work.sequences(name).define_row_count(source, f"Stored_{name}")
                count = f"smaller<i64>({count}, {stored})"
        source.define(f"DEVICE int count_{noun}(const Params& p, int batch) {{ return {count}; }}")


def _is_static(work: Pass) -> bool:
    """Whether this is a forward pass whose jobs, and their operands' addresses, follow from its arguments alone."""
    tensors = (*work.inputs.values(), *work.results.values())
    is_indirect = any(value.ragged_offset for value in tensors) or any(each.table for each in work.operands.values())
    return not (work.op.is_backward or work.depends_on_data or is_indirect)


def staggering_section(work: Pass, tile: Tile, target: Target) -> int:
    """The heads per section with which neighbouring jobs of one head start STAGGER steps apart."""
    total = typical(work.op.scores[0] * work.op.scores[1]) // work.serial_heads
    steps = float(_likely_steps(work, tile).mean()) * work.serial_heads
    return ceil_div(total, max(1, round(total * steps / (STAGGER * target.sms))))


def _sweeps(work: Pass, tile: Tile) -> int:
    """The sweeps through the sections, each over a share of the tiles, after which no long job remains for the end."""
    steps = _likely_steps(work, tile) * work.serial_heads
    spread = float(steps.max() - steps.min())
    return max(1, min(len(steps) // 4, ceil(1.25 * spread / (STAGGER * len(steps)))))


def _likely_steps(work: Pass, tile: Tile) -> Array:
    """The steps of each tile. Of the masks that only the GPU sees, the causal one is the commonest."""
    return work.steps_of_tiles(tile.rows, tile.columns, is_causal="flags" in work.inputs)


def _sections(work: Pass, tile: Tile, heads: int, target: Target, is_dynamic: bool) -> tuple[int, bool]:
    """The heads per section, and whether sections alternate in direction, which balance the SMs best.

    A section's operands should fit in L2.
    """
    if work.adds_dq:
        return staggering_section(work, tile, target), False
    if work.is_balanced:
        return 1, False
    streamed = [work.operands[role].value for role in ("Streamed0", "Streamed1")]
    row_bytes = sum(v.dims[1] * v.dims[3] * TYPES[v.dtype].size for v in streamed)
    fitting = max(1, int(SECTION_BYTES * typical(heads) / typical(row_bytes * work.lengths[1])))
    total, common = typical(work.op.scores[0] * heads), gcd(work.op.scores[0] * heads)
    sizes = [n for n in range(min(total, fitting * (1 if is_dynamic else 4)), 0, -1) if common % n == 0]
    if is_dynamic:
        return sizes[0], False
    steps = _likely_steps(work, tile)
    longest_first = (steps if work.is_transposed else steps[::-1]) + 0.5

    def cost(option: tuple[int, bool]) -> float:
        spilling = 1 + SPILL_COST * max(0, option[0] / fitting - 1)
        return spilling * _busiest(longest_first, *option, total, target.sms)

    return min(product(sizes, (True, False)), key=cost)


def _busiest(costs: Array, section: int, alternates: bool, heads: int, blocks: int) -> float:
    """The work of the busiest persistent block, under the schedule of Job::next."""
    jobs = np.concatenate([costs[::-1] if alternates else costs, costs]).repeat(section)
    jobs = np.tile(jobs, ceil_div(heads // section, 2))[-len(costs) * heads :]
    rounds = np.pad(jobs, (0, -len(jobs) % (2 * blocks))).reshape(-1, 2, blocks).sum(0)
    return float((rounds[0] + rounds[1, ::-1]).max())
