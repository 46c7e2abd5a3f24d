"""The enumerations of the fluent API. A member's value is its name, which is also its JSON form."""

from enum import Enum, auto
from typing import Any


class _Named(Enum):
    __hash__ = object.__hash__  # Enum's own runs in Python, and planning looks types up all the time

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return name

    @classmethod
    def _missing_(cls, value: object) -> Any:
        """People type names in any case."""
        return next((member for member in cls if member.name.lower() == str(value).lower()), None)


class DataType_t(_Named):
    """The type of a tensor's elements, or of a node's arithmetic."""

    NOT_SET = auto()
    FLOAT = auto()
    DOUBLE = auto()
    HALF = auto()
    BFLOAT16 = auto()
    INT8 = auto()
    UINT8 = auto()
    INT32 = auto()
    INT64 = auto()
    BOOLEAN = auto()
    FP8_E4M3 = auto()
    FP8_E5M2 = auto()
    FP8_E8M0 = auto()
    FP4_E2M1 = auto()
    INT4 = auto()
    UINT4 = auto()


class HeurMode_t(_Named):
    """Which plans to list: A ranks by modelled time, B lists more of that ranking, FALLBACK only direct kernels."""

    A = auto()
    B = auto()
    FALLBACK = auto()


class NumericalNote_t(_Named):
    """A way in which a plan's arithmetic differs from a plain sum of products. Not all of them occur."""

    TENSOR_CORE = auto()
    DOWN_CONVERT_INPUTS = auto()
    REDUCED_PRECISION_REDUCTION = auto()
    FFT = auto()
    NONDETERMINISTIC = auto()
    WINOGRAD = auto()
    WINOGRAD_TILE_4x4 = auto()
    WINOGRAD_TILE_6x6 = auto()
    WINOGRAD_TILE_13x13 = auto()


class BuildPlanPolicy_t(_Named):
    """Which plans to compile: the first, or all of them."""

    HEURISTICS_CHOICE = auto()
    ALL = auto()


class ConvolutionMode_t(_Named):
    """CONVOLUTION flips the filter; CROSS_CORRELATION, the convolution of deep learning, does not."""

    CROSS_CORRELATION = auto()
    CONVOLUTION = auto()


class ResampleMode_t(_Named):
    """Pooling, or resizing. BILINEAR is linear along each of 1 to 3 spatial axes."""

    NOT_SET = auto()
    MAXPOOL = auto()
    AVGPOOL_INCLUDE_PADDING = auto()
    AVGPOOL_EXCLUDE_PADDING = auto()
    NEAREST = auto()
    BILINEAR = auto()


class PaddingMode_t(_Named):
    """What lies outside a tensor."""

    NOT_SET = auto()
    NEG_INF_PAD = auto()
    ZERO_PAD = auto()
    EDGE_VAL_PAD = auto()


class ReductionMode_t(_Named):
    """How many numbers become one. AMAX is the largest magnitude; MUL_NO_ZEROS leaves out the zeros."""

    NOT_SET = auto()
    ADD = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    AMAX = auto()
    AVG = auto()
    NORM1 = auto()
    NORM2 = auto()
    MUL_NO_ZEROS = auto()


class DiagonalAlignment_t(_Named):
    """Whether attention's diagonal pairs the first query with the first key, or the last with the last."""

    TOP_LEFT = auto()
    BOTTOM_RIGHT = auto()


class MoeGroupedMatmulMode_t(_Named):
    """GATHER picks the rows before the product. SCATTER puts them in token order after it; COMBINE also adds them."""

    NONE = auto()
    GATHER = auto()
    SCATTER = auto()
    COMBINE = auto()


class NormFwdPhase_t(_Named):
    """In INFERENCE a norm returns None for its statistics."""

    NOT_SET = auto()
    INFERENCE = auto()
    TRAINING = auto()


class RngDistribution_t(_Named):
    """UNIFORM lies in [0, 1), NORMAL has mean 0 and variance 1, and BERNOULLI gives 0 or 1."""

    NOT_SET = auto()
    BERNOULLI = auto()
    UNIFORM = auto()
    NORMAL = auto()


class PointwiseMode_t(_Named):
    """An elementwise function."""

    NOT_SET = auto()
    IDENTITY = auto()
    ADD = auto()
    ADD_SQUARE = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MOD = auto()
    POW = auto()
    MAX = auto()
    MIN = auto()
    NEG = auto()
    ABS = auto()
    CEIL = auto()
    FLOOR = auto()
    RECIPROCAL = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ERF = auto()
    RELU_FWD = auto()
    RELU_BWD = auto()
    TANH_FWD = auto()
    TANH_BWD = auto()
    SIGMOID_FWD = auto()
    SIGMOID_BWD = auto()
    ELU_FWD = auto()
    ELU_BWD = auto()
    GELU_FWD = auto()
    GELU_BWD = auto()
    GELU_APPROX_TANH_FWD = auto()
    GELU_APPROX_TANH_BWD = auto()
    SOFTPLUS_FWD = auto()
    SOFTPLUS_BWD = auto()
    SWISH_FWD = auto()
    SWISH_BWD = auto()
    CMP_EQ = auto()
    CMP_NEQ = auto()
    CMP_GT = auto()
    CMP_GE = auto()
    CMP_LT = auto()
    CMP_LE = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    LOGICAL_NOT = auto()
    BINARY_SELECT = auto()
    GEN_INDEX = auto()
    FLOOR_DIV = auto()
    REMAINDER = auto()
    SIGN = auto()
    ROUND = auto()
    TRUNC = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    BITWISE_NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    ATAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    EXP2 = auto()
    LOG2 = auto()
    LOG10 = auto()
