"""Attention on Hopper; see kernels/attention_wgmma.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ....backend import Declined
from ....enums import DataType_t
from ....layout import ceil_div, round_up
from ....loops import Side
from ...kernel import Kernel
from ...target import Target
from .. import tensor_cores, threads
from .passes import Pass, Tile

COLUMNS = (32, 64, 80, 96, 128, 160, 176, 192)
MAX_STAGES, BARRIER_BYTES = 4, 384
REGISTERS = {2: 208, 3: 132}  # for sums and weights, by the number of warpgroups


class Model:
    """In cycles, fitted to the times of all candidates."""

    STEP = 120.0
    JOB = 900.0
    EXPONENTIAL = 8.0
    INSTRUCTION = 1.3


def tiles(work: Pass, target: Target) -> Iterator[Tile]:
    if target.architecture != 90:
        raise Declined("it needs a Hopper GPU")
    if any(operand.table for operand in work.operands.values()):
        raise Declined("it does not read pages")
    if "dscore" in work.results:
        raise Declined("it gives no gradient of a bias")
    # The assembler refuses a wider product in a block of three warpgroups and the producer.
    for groups, columns in product((2, 3) if max(work.sum_widths) <= 192 else (2,), COLUMNS):
        held = sum(work.sum_widths) / 2 + columns * (1 if work.op.is_backward else 3 / 4)
        if held + min(work.instructions - 5, 40) * columns / 64 > REGISTERS[groups] and (groups, columns) != (2, 32):
            continue
        rows = 64 * groups
        for own_stages in (2, 1):
            room = target.shared_bytes - own_stages * work.own_bytes(rows) - 128 * rows - BARRIER_BYTES
            if (stages := min(MAX_STAGES, room // work.stage_bytes(columns))) >= 2:
                yield HopperTile(rows, columns, stages, own_stages)
                break


@dataclass(frozen=True)
class HopperTile(Tile):
    own_stages: int
    knobs: tuple[tuple[str, int], ...] = ()

    def microseconds(self, work: Pass, target: Target) -> float:
        (batch, heads, *_), groups = work.op.scores, self.rows // 64
        products = groups * self.columns * (sum(work.score_depths) + sum(work.sum_widths)) / 32
        arithmetic = groups * self.columns / 2 * max(Model.EXPONENTIAL, work.instructions * Model.INSTRUCTION)
        step = threads.soft_maximum(products, arithmetic) + Model.STEP
        serial = work.sharing if work.is_transposed else 1
        job = work.steps(self.rows, self.columns) * serial * step + Model.JOB
        jobs = batch * heads // serial * ceil_div(work.lengths[0], self.rows)
        rounds = ceil_div(jobs, target.sms) if work.is_even or jobs < target.sms else jobs / target.sms + 0.25
        return threads.LAUNCH_MICROSECONDS + rounds * job / target.megahertz

    def kernels(self, work: Pass, target: Target) -> list[Kernel]:
        operands = work.operands
        # A tile that started with its rows could reach past the end of a ragged tensor.
        is_ragged = any(operand.value.ragged_offset for role, operand in operands.items() if role.startswith("Own"))
        source, jobs = work.source(self, target, ends_on_tile=is_ragged)
        knobs = dict(OVERLAPS=1, TAKE_TURNS=1, PRODUCER_REGISTERS=24) | dict(self.knobs)
        source.constants(PERSISTENT=True, OWN_STAGES=self.own_stages, **knobs)
        types = tensor_cores.spell(source, [work.inputs["q"]] * 2, DataType_t.FLOAT)
        tensor_cores.define_wgmma(source, self.columns, 2, types, [Side.DEPTH] * 2)
        tensor_cores.define_wgmmas_from_registers(source, work.sum_widths, types)
        for role, operand in operands.items():
            operand.define_map(source, role, self.rows if role.startswith("Own") else self.columns)
        if not work.has_gradient:
            source.define("using OwnSecond = Own;")
        rings = self.own_stages * work.own_bytes(self.rows) + self.stages * work.stage_bytes(self.columns)
        shared_bytes = round_up(rings, 128) + 128 * self.rows + 64 * MAX_STAGES
        return [source.kernel("attention_wgmma.cuh", min(jobs, target.sms), 128 + 2 * self.rows, shared_bytes)]
