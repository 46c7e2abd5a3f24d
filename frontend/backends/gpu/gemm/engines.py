"""The implicit GEMM engines, matrix-vector products, and the plain loop that takes every contraction."""

from frontend.backends.gpu.elementwise.kernel import direct_candidates
from frontend.ops.matmul import Matmul
from frontend.planner.engines import Engine, register

from . import fma, matvec, mma, quantized, sliding_wgrad, wgmma
from .registration import register_contraction, register_grouped

register_contraction(
    wgmma.NAME,
    10,
    sliding_wgrad.with_wgmma,
    fuses_reductions=True,
    fuses_feeders=True,
    fuses_followers=True,
    fuses_siblings=True,
    fuses_block_scales=True,
)
register_contraction(mma.NAME, 20, mma.candidates, fuses_prologue=True, fuses_reductions=True, fuses_followers=True)
register_contraction(fma.NAME, 30, fma.candidates)
register_contraction("direct", 90, direct_candidates)
register_contraction(matvec.NAME, 95, matvec.candidates, fuses_feeders=True, fuses_followers=True, kind=Matmul)
register(Engine(quantized.NAME, lambda group: group.expansion is not None, quantized.candidates, 96))
register_grouped(wgmma.NAME, 10, wgmma.candidates, fuses_feeders=True)
register_grouped(mma.NAME, 20, mma.candidates)
register_grouped(fma.NAME, 30, fma.candidates)
register_grouped("direct", 90, lambda group, target: fma.candidates(group, target)[:1])  # no plain loop has segments
