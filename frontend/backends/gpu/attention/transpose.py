"""The copy of V that wgmma needs for TF32; see attention_transpose.cuh."""

from math import prod

from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import THREADS
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.layout import ceil_div, packed, round_up

from .varlen import Sequences

SLAB, KEYS_PER_THREAD = 32, 8


def transposed_tiles(v: Value, columns: int) -> tuple[Value, Kernel]:
    """The copy for steps of so many columns, and the kernel that makes it."""
    batch, heads, keys, size = v.dims
    tiles = ceil_div(keys, columns)
    dims = batch, heads, tiles * columns, round_up(size, SLAB)
    copy, source = Value("transposed tiles", dims, packed(dims), v.dtype), Source("transpose_tiles")
    source.constants(THREADS=THREADS, TILE_COLUMNS=columns)
    source.integer("threads", threads := prod(dims) // KEYS_PER_THREAD)
    source.divisor("heads", heads)
    source.divisor("tiles", tiles)
    Sequences(v, heads).define(source, "From")
    Sequences(copy, heads).define(source, "To", is_written=True)
    return copy, source.kernel("attention_transpose.cuh", ceil_div(threads, THREADS), THREADS)
