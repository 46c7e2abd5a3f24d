"""Generates the part of a pass's source that is the same on every architecture."""

from __future__ import annotations

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.source import Source
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import broadcast_strides
from frontend.ir.sizes import typical
from frontend.ops.attention.primitive import WEIGHT_SCALE

from .jobs import define_lengths, define_schedule
from .passes import Pass, Tile
from .summary import define_summary
from .varlen import Sequences

FEW_KEYS = 32  # among so few, the errors of rounding the weights do not average out


def source_of(
    work: Pass, tile: Tile, target: Target, packed: int, splits: int = 1, counter: Value | None = None
) -> tuple[Source, int]:
    """The source without the operands' structs and the work on the scores, and the number of jobs."""
    source = Source("_".join([work.op.label, *(work.results if work.op.is_backward else ())]))
    source.macro("PASS", f'"attention_{"backward" if work.op.is_backward else "forward"}.cuh"')
    source.constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, STAGES=tile.stages)
    source.constants(IS_TRANSPOSED=work.is_transposed, HAS_GRADIENT=work.has_gradient, HAS_DV="dv" in work.results)
    source.constants(IS_3XTF32=work.scores.is_strict, ADDS_DQ=work.adds_dq, DQ_COLUMNS=tile.dq_columns(work))
    types = dict(Element=work.dtype, Weight=work.op.weight_type, Gradient=work.op.gradient_type)
    source.define("\n".join(f"using {name} = {TYPES[dtype or work.dtype].cuda};" for name, dtype in types.items()))
    jobs = define_schedule(work, source, tile, target, packed, splits, counter)
    define_lengths(work, source)
    define_summary(source, work.inputs, work.is_transposed)
    source.constants(SUMMARY_HAS_BIAS=work.summary_has_bias)
    (_define_backward if work.op.is_backward else _define_forward)(work, source)
    return source, jobs


def _define_forward(work: Pass, source: Source) -> None:
    source.constants(GIVES_NAN=work.op.gives_nan, HIDES_NAN=work.op.hides_nan)
    is_few = typical(work.lengths[1]) <= FEW_KEYS and not work.op.weight_type
    source.constants(SUMS_ROUNDED=is_few and not work.is_float and "stats" not in work.results)
    source.constants(WEIGHT_EXPONENT=WEIGHT_SCALE.bit_length() - 1 if work.op.weight_type else 0)
    source.integer("zero", 0)  # which the compiler cannot know
    sink = "-infinity()"
    if value := work.inputs.get("sink"):
        strides = broadcast_strides(value.dims, value.strides, 4)
        batch, head = (source.integer(f"sink_stride{axis}", strides[axis]) for axis in (0, 1))
        sink = f"cast<float>({source.pointer('sink', value)}[batch * {batch} + head * {head}])"
    source.define(f"DEVICE float sink(const Params& p, int batch, int head) {{ return {sink}; }}\n")
    _define_results(work, source, Out="o", Stats="stats", RowMax="peak", Amax="o_amax")
    source.define("using Delta = void;\nusing Output = void;")


def _define_backward(work: Pass, source: Source) -> None:
    work.sequences("stats").define(source, "Stats")
    Sequences(work.delta, work.op.scores[1]).define(source, "Delta", is_written=work.computes_delta)
    if work.computes_delta:
        work.sequences("o").define(source, "Output")
        work.sequences("do").define(source, "OutputGradient")
    else:
        source.define("using Output = void;\nusing OutputGradient = void;")
    _define_results(work, source, Out="dk" if work.is_transposed else "dq", OutSecond="dv", Amax="gradient_amax")
    if work.score_gradient:
        Sequences(work.score_gradient, work.op.scores[1]).define_scores(source, "ScoreGradient")
    else:
        source.define("using ScoreGradient = void;")


def _define_results(work: Pass, source: Source, **roles: str) -> None:
    for role, name in roles.items():
        if name in work.results:
            Sequences(work.results[name], work.op.scores[1]).define(
                source, role, True, work.value_parts if name == "o" else 1
            )
        else:
            source.define(f"using {role} = void;")
