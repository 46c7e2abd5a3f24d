"""cuDNN's enumerations. A member means what the fluent API's member of the same name does."""

from enum import Enum
from typing import TypeVar

from frontend.errors import FrontendError, GraphNotSupportedError

E = TypeVar("E", bound=Enum)
FRONTEND_KNOB_TYPE_BASE = 1000  # the first of the knobs that cuDNN's back end lacks
_SYNONYMS = {"BYTE_BOOLEAN": "BOOLEAN"}


class _Numbered(Enum):
    def __int__(self) -> int:
        return int(self.value)

    __index__ = __int__


def fluent(member: Enum, kind: type[E]) -> E:
    if not isinstance(member, Enum):
        raise FrontendError(f"expected a member of an enumeration, not {member!r}")
    if (name := _SYNONYMS.get(member.name, member.name)) not in kind.__members__:
        raise GraphNotSupportedError(f"{member} is not supported")
    return kind[name]


class data_type(_Numbered):
    NOT_SET = 0
    FLOAT = 1
    DOUBLE = 2
    HALF = 3
    INT8 = 4
    INT32 = 5
    INT8x4 = 6
    UINT8 = 7
    UINT8x4 = 8
    INT8x32 = 9
    BFLOAT16 = 10
    INT64 = 11
    BOOLEAN = 12
    BYTE_BOOLEAN = 13
    FP8_E4M3 = 14
    FP8_E5M2 = 15
    FAST_FLOAT_FOR_FP8 = 16
    FP8_E8M0 = 17
    FP8_E5M3 = 18
    FP4_E2M1 = 19
    INT4 = 20
    UINT32 = 23


class heur_mode(_Numbered):
    A = 0
    B = 1
    FALLBACK = 2
    OPENSOURCE = 3


class build_plan_policy(_Numbered):
    HEURISTICS_CHOICE = 0
    ALL = 1


class norm_forward_phase(_Numbered):
    NOT_SET = 0
    INFERENCE = 1
    TRAINING = 2


class reduction_mode(_Numbered):
    NOT_SET = 0
    ADD = 1
    MUL = 2
    MIN = 3
    MAX = 4
    AMAX = 5
    AVG = 6
    NORM1 = 7
    NORM2 = 8
    MUL_NO_ZEROS = 9


class convolution_mode(_Numbered):
    CONVOLUTION = 0
    CROSS_CORRELATION = 1


class tensor_reordering(_Numbered):
    NONE = 0
    INT8x32 = 1
    F16x16 = 2
    F8_128x4 = 3


class scalar_type(_Numbered):
    RUNTIME_PARAM = 0
    COMPILE_TIME_CONST = 1


class reshape_mode(_Numbered):
    VIEW_ONLY = 1
    LOGICAL = 2


class diagonal_alignment(_Numbered):
    TOP_LEFT = 0
    BOTTOM_RIGHT = 1


class attention_implementation(_Numbered):
    AUTO = 0
    COMPOSITE = 1
    UNIFIED = 2


class moe_grouped_matmul_mode(_Numbered):
    NONE = 1
    GATHER = 2
    SCATTER = 3
    COMBINE = 4


class resample_mode(_Numbered):
    NOT_SET = 0
    AVGPOOL_EXCLUDE_PADDING = 1
    AVGPOOL_INCLUDE_PADDING = 2
    BILINEAR = 3
    NEAREST = 4
    MAXPOOL = 5


class numerical_note(_Numbered):
    TENSOR_CORE = 1
    DOWN_CONVERT_INPUTS = 2
    REDUCED_PRECISION_REDUCTION = 3
    FFT = 4
    NONDETERMINISTIC = 5
    WINOGRAD = 6
    WINOGRAD_TILE_4x4 = 7
    WINOGRAD_TILE_6x6 = 8
    WINOGRAD_TILE_13x13 = 9
    STRICT_NAN_PROP = 10
    FULL_PRECISION_MATH = 11
    BATCH_INVARIANT = 1000


class behavior_note(_Numbered):
    RUNTIME_COMPILATION = 1
    REQUIRES_FILTER_INT8x32_REORDER = 2
    REQUIRES_BIAS_INT8x32_REORDER = 3
    SUPPORTS_CUDA_GRAPH_NATIVE_API = 4
    CUBLASLT_DEPENDENCY = 5
    SUPPORTS_SDPA_STATS_STRIDE_OVERRIDE = 1000


class knob_type(_Numbered):
    NOT_SET = 0
    SWIZZLE = 1
    TILE_SIZE = 2
    EDGE = 3
    MULTIPLY = 4
    SPLIT_K_BUF = 5
    TILEK = 6
    STAGES = 7
    REDUCTION_MODE = 8
    SPLIT_K_SLC = 9
    IDX_MODE = 10
    SPECFILT = 11
    KERNEL_CFG = 12
    WORKSPACE = 13
    TILE_CGA_M = 14
    TILE_CGA_N = 15
    BLOCK_SIZE = 16
    OCCUPANCY = 17
    ARRAY_SIZE_PER_THREAD = 18
    SPLIT_COLS = 19
    TILE_ROWS = 20
    TILE_COLS = 21
    LOAD_SIZE = 22
    CTA_COUNT = 23
    STREAM_K = 24
    SPLIT_P_SLC = 25
    TILE_M = 26
    TILE_N = 27
    WARP_SPEC_CFG = 28
    SWAP_AB = 29
    INPUT_TMA_ENABLE = 30
    OUTPUT_TMA_ENABLE = 31
    TILE_CGA = 32
    FULL_PRECISION_MATH = 33
    SPLIT_K = 34
    USE_TEX = 35
    KBLOCK = 36
    LDGA = 37
    LDGB = 38
    CHUNK_K = 39
    SPLIT_H = 40
    WINO_TILE = 41
    CTA_SPLIT_K_MODE = 42
    SLICED = 43
    SPLIT_RS = 44
    SINGLEBUFFER = 45
    LDGC = 46
    NUM_C_PER_BLOCK = 47
    SCHED_POLICY = 1000
    PACK_GQA = 1001
    SPLIT_KV = 1002
    PIPELINE_ARCH = 1003
    MMA_TILE_M = 1004
    MMA_TILE_N = 1005
    MMA_TILE_K = 1006
    CTA_GROUP = 1007
    WARPS_M = 1008
    WARPS_N = 1009
    CLUSTER_K_REDUCE = 1010
    KV_CHUNK_SPLIT = 1011
    SPLIT_KV_RUNTIME = 1012


class NodeType(_Numbered):
    COMPOSITE = 1
    CONV_FPROP = 2
    CONV_DGRAD = 3
    CONV_WGRAD = 4
    GENSTATS = 5
    RESHAPE = 6
    SLICE = 7
    CONCATENATE = 8
    TRANSPOSE = 9
    ROPE = 10
    ROPE_BWD = 11
    MOE_GROUPED_MATMUL_BWD = 12
    MATMUL = 13
    MATMUL_FP8 = 14
    POINTWISE = 15
    REDUCTION = 16
    RMSNORM = 17
    RMSNORM_BWD = 18
    LAYERNORM = 19
    LAYERNORM_BWD = 20
    ADALAYERNORM = 21
    ADALAYERNORM_BWD = 22
    INSTANCENORM = 23
    INSTANCENORM_BWD = 24
    BATCHNORM = 25
    BATCHNORM_INFERENCE = 26
    BATCHNORM_BWD = 27
    SDPA = 28
    SDPA_BWD = 29
    SDPA_FP8 = 30
    SDPA_FP8_BWD = 31
    SDPA_MXFP8 = 32
    SDPA_MXFP8_BWD = 33
    GDN = 34
    GDN_BWD = 35
    KDA = 36
    KDA_BWD = 37
    GDN2 = 38
    GDN2_BWD = 39
    MOE_GROUPED_MATMUL = 40
    BLOCK_SCALE_QUANTIZE = 41
    BLOCK_SCALE_DEQUANTIZE = 42
    GDP = 43
    GDP_BWD = 44
    GDN_SUMMARY = 45
    KDA_SUMMARY = 46
    GDN2_SUMMARY = 47
    GDP_SUMMARY = 48
    GDN_SUMMARY_BWD = 49
    KDA_SUMMARY_BWD = 50
    GDN2_SUMMARY_BWD = 51
    GDP_SUMMARY_BWD = 52
    MAMBA2 = 53
    MAMBA2_BWD = 54
    MAMBA2_SUMMARY = 55
    MAMBA2_SUMMARY_BWD = 56
    CUSTOM_REDUCTION = 57


class cuda_graph_retention(_Numbered):
    PER_GRAPH = 0
    NONE = 1


def is_frontend_knob_type(knob_type: knob_type) -> bool:
    return int(knob_type) >= FRONTEND_KNOB_TYPE_BASE
