"""Declare a graph of deep-learning operations, and run it on generated CUDA kernels or on NumPy.

The names in `__all__` are public. Every module of the package is private.
"""

from .enums import (
    BuildPlanPolicy_t,
    ConvolutionMode_t,
    DataType_t,
    HeurMode_t,
    NumericalNote_t,
    PaddingMode_t,
    PointwiseMode_t,
    ResampleMode_t,
)
from .errors import FrontendError, GraphNotSupportedError, error_code_t
from .graph import Graph
from .handle import Handle, create_handle
from .ops.conv import Conv_attributes
from .ops.matmul import Matmul_attributes
from .ops.pointwise import Pointwise_attributes
from .ops.resample import Resample_attributes
from .ops.reshape import Reshape_attributes
from .planning.choices import EngineInfo
from .tensor import Tensor_attributes

__version__ = "0.1.0"

Conv_fprop_attributes = Conv_dgrad_attributes = Conv_wgrad_attributes = Conv_attributes

__all__ = [
    "BuildPlanPolicy_t",
    "Conv_attributes",
    "Conv_dgrad_attributes",
    "Conv_fprop_attributes",
    "Conv_wgrad_attributes",
    "ConvolutionMode_t",
    "DataType_t",
    "EngineInfo",
    "FrontendError",
    "Graph",
    "GraphNotSupportedError",
    "Handle",
    "HeurMode_t",
    "Matmul_attributes",
    "NumericalNote_t",
    "PaddingMode_t",
    "PointwiseMode_t",
    "Pointwise_attributes",
    "ResampleMode_t",
    "Resample_attributes",
    "Reshape_attributes",
    "Tensor_attributes",
    "__version__",
    "create_handle",
    "error_code_t",
]
