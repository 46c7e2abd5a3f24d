"""The engines that only do convolutions."""

from frontend.backends.gpu.gemm.registration import register_contraction

from . import fft, narrow_groups, via_matmul

register_contraction(narrow_groups.NAME, 40, narrow_groups.candidates)
register_contraction("explicit_gemm", 50, via_matmul.explicit_gemm_candidates)
register_contraction("winograd", 60, via_matmul.winograd_candidates)
register_contraction(fft.NAME, 65, fft.candidates)
