"""Declare a graph of deep-learning operations, and run it on generated CUDA kernels or on NumPy.

The names in `__all__` are public. So are those of the integrations `cudnn`, `onnx` and `torch`; all else is private.
"""

from .api.graph import Graph
from .api.handle import Handle, create_handle
from .declaration.dim import Dim
from .declaration.tensor import Tensor_attributes
from .enums import (
    BuildPlanPolicy_t,
    ConvolutionMode_t,
    DataType_t,
    DiagonalAlignment_t,
    HeurMode_t,
    MoeGroupedMatmulMode_t,
    NormFwdPhase_t,
    NumericalNote_t,
    PaddingMode_t,
    PointwiseMode_t,
    ReductionMode_t,
    ResampleMode_t,
    RngDistribution_t,
)
from .errors import FrontendError, GraphNotSupportedError, error_code_t
from .inspection.profile import Profile, StepProfile
from .network import Network
from .ops.attention.api import SDPA_attributes, SDPA_backward_attributes
from .ops.broadcast import Broadcast_attributes
from .ops.conv.api import Conv_attributes
from .ops.custom import Custom_kernel_attributes
from .ops.experts import Moe_grouped_matmul_attributes
from .ops.gather import Gather_attributes, Index_attributes
from .ops.language.causal_conv1d import Causal_conv1d_attributes
from .ops.language.cross_entropy import Cross_entropy_attributes
from .ops.language.linear_cross_entropy import Linear_cross_entropy_attributes
from .ops.language.rope import Rope_attributes
from .ops.language.sample import Sample_attributes
from .ops.matmul import Matmul_attributes
from .ops.norms.api import (
    AdaLayernorm_attributes,
    AdaLayernorm_backward_attributes,
    Batchnorm_attributes,
    Batchnorm_backward_attributes,
    Batchnorm_inference_attributes,
    BN_finalize_attributes,
    Groupnorm_attributes,
    Groupnorm_backward_attributes,
    Instancenorm_attributes,
    Instancenorm_backward_attributes,
    Layernorm_attributes,
    Layernorm_backward_attributes,
    Rmsnorm_attributes,
    Rmsnorm_backward_attributes,
)
from .ops.pad import Pad_attributes
from .ops.pointwise import Pointwise_attributes
from .ops.quantization import Block_scale_dequantize_attributes, Block_scale_quantize_attributes
from .ops.reduction import Genstats_attributes, Reduction_attributes, Softmax_attributes
from .ops.resample.api import Resample_attributes
from .ops.rng import Rng_attributes
from .ops.scan import Cumsum_attributes
from .ops.scatter import Index_put_attributes, Scatter_attributes
from .ops.sort import Argmax_attributes, Sort_attributes, Topk_attributes
from .ops.views import Concatenate_attributes, Reshape_attributes, Slice_attributes, Transpose_attributes
from .planner.choices import EngineInfo

__version__ = "0.2.0"

Conv_fprop_attributes = Conv_dgrad_attributes = Conv_wgrad_attributes = Conv_attributes
Argmin_attributes = Argmax_attributes

__all__ = [
    "AdaLayernorm_attributes",
    "AdaLayernorm_backward_attributes",
    "BN_finalize_attributes",
    "Batchnorm_attributes",
    "Batchnorm_backward_attributes",
    "Batchnorm_inference_attributes",
    "Block_scale_dequantize_attributes",
    "Block_scale_quantize_attributes",
    "BuildPlanPolicy_t",
    "Broadcast_attributes",
    "Causal_conv1d_attributes",
    "Concatenate_attributes",
    "Conv_attributes",
    "Conv_dgrad_attributes",
    "Conv_fprop_attributes",
    "Conv_wgrad_attributes",
    "ConvolutionMode_t",
    "Cross_entropy_attributes",
    "Custom_kernel_attributes",
    "DataType_t",
    "DiagonalAlignment_t",
    "Dim",
    "Argmax_attributes",
    "Argmin_attributes",
    "Cumsum_attributes",
    "Index_attributes",
    "Index_put_attributes",
    "Scatter_attributes",
    "Sort_attributes",
    "Topk_attributes",
    "EngineInfo",
    "FrontendError",
    "Gather_attributes",
    "Genstats_attributes",
    "Graph",
    "GraphNotSupportedError",
    "Groupnorm_attributes",
    "Groupnorm_backward_attributes",
    "Handle",
    "HeurMode_t",
    "Instancenorm_attributes",
    "Instancenorm_backward_attributes",
    "Layernorm_attributes",
    "Layernorm_backward_attributes",
    "Linear_cross_entropy_attributes",
    "Matmul_attributes",
    "Network",
    "MoeGroupedMatmulMode_t",
    "Moe_grouped_matmul_attributes",
    "NormFwdPhase_t",
    "NumericalNote_t",
    "Pad_attributes",
    "PaddingMode_t",
    "PointwiseMode_t",
    "Pointwise_attributes",
    "Profile",
    "ReductionMode_t",
    "Reduction_attributes",
    "ResampleMode_t",
    "Resample_attributes",
    "Reshape_attributes",
    "Rmsnorm_attributes",
    "Rmsnorm_backward_attributes",
    "RngDistribution_t",
    "Rng_attributes",
    "Rope_attributes",
    "SDPA_attributes",
    "SDPA_backward_attributes",
    "Sample_attributes",
    "Slice_attributes",
    "Softmax_attributes",
    "StepProfile",
    "Tensor_attributes",
    "Transpose_attributes",
    "__version__",
    "create_handle",
    "error_code_t",
]
