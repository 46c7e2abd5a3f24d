"""The copy of V that wgmma needs for TF32 and FP8; see attention_transpose.cuh."""

from math import prod

from frontend.backends.gpu.codegen.access import VECTOR_BYTES
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import THREADS
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.layout import ceil_div, packed

from .jobs import define_counts
from .passes import Pass
from .varlen import Sequences

GROUPS_IN_RUN = 4


def transposed_values(work: Pass) -> tuple[Sequences, Kernel]:
    """The copy, and the kernel that makes it."""
    (batch, query_heads, _, keys), (_, heads, _, size) = work.op.scores, work.inputs["v"].dims
    group = 8 if work.is_float else 16
    runs, vectors = ceil_div(keys, GROUPS_IN_RUN * group), size * work.element_bytes // VECTOR_BYTES
    dims = batch, heads, size, runs * GROUPS_IN_RUN * group
    copy, source = Value("transposed values", dims, packed(dims), work.dtype), Source("transpose_values")
    source.constants(THREADS=THREADS, GROUP=group, GROUPS_IN_RUN=GROUPS_IN_RUN)
    source.integer("threads", threads := prod((batch, heads, runs, GROUPS_IN_RUN, vectors)))
    source.divisor("heads", heads)
    source.divisor("runs", runs)
    define_counts(work, source)
    Sequences(work.inputs["v"], heads, work.inputs.get("v_table")).define(source, "From")
    Sequences(copy, heads).define_scores(source, "To")
    return Sequences(copy, query_heads), source.kernel("attention_transpose.cuh", ceil_div(threads, THREADS), THREADS)
