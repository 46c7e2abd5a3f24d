"""Every kind of node, by the name of the method that declares it. Graph files use these names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..attributes import NodeAttributes, Ports
from ..ir import Operation
from ..layout import Dims
from . import norms, sdpa_formulas
from .conv import Conv_attributes
from .custom import Custom_kernel_attributes
from .gather import Gather_attributes
from .matmul import Matmul_attributes
from .pad import Pad_attributes
from .pointwise import Pointwise_attributes
from .reduction import Genstats_attributes, Reduction_attributes, Softmax_attributes
from .resample import Resample_attributes
from .rng import Rng_attributes
from .sdpa import SDPA_attributes, SDPA_backward_attributes
from .views import Concatenate_attributes, Reshape_attributes, Slice_attributes, Transpose_attributes


class Kind(NamedTuple):
    attributes: type[NodeAttributes]
    # Takes the attributes, the inputs' dimensions, what the user set on the first output, and the ports.
    rule: Callable[[Any, Sequence[Dims], Dims | None, Ports], Operation]


def _by_position(attributes: Any, rule: Callable[..., Operation] | None = None) -> Kind:
    return Kind(attributes, lambda given, inputs, output, _: (rule or attributes._operation)(given, inputs, output))


KINDS = {
    "conv_fprop": _by_position(Conv_attributes),
    "conv_dgrad": _by_position(Conv_attributes, Conv_attributes._dgrad),
    "conv_wgrad": _by_position(Conv_attributes, Conv_attributes._wgrad),
    "matmul": _by_position(Matmul_attributes),
    "pointwise": _by_position(Pointwise_attributes),
    "reduction": _by_position(Reduction_attributes),
    "genstats": _by_position(Genstats_attributes),
    "softmax": _by_position(Softmax_attributes),
    "log_softmax": _by_position(Softmax_attributes, Softmax_attributes._logarithm),
    "reshape": _by_position(Reshape_attributes),
    "slice": _by_position(Slice_attributes),
    "transpose": _by_position(Transpose_attributes),
    "concatenate": _by_position(Concatenate_attributes),
    "pad": _by_position(Pad_attributes),
    "gather": _by_position(Gather_attributes),
    "gather_backward": _by_position(Gather_attributes, Gather_attributes._backward),
    "resample": _by_position(Resample_attributes),
    "resample_backward": _by_position(Resample_attributes, Resample_attributes._backward),
    "rng": _by_position(Rng_attributes),
    "custom_kernel": _by_position(Custom_kernel_attributes),
    "sdpa": Kind(SDPA_attributes, sdpa_formulas.operation),
    "sdpa_backward": Kind(SDPA_backward_attributes, sdpa_formulas.operation),
    **{norm._label: Kind(norm, norms.operation) for norm in norms.NORMS},
}
