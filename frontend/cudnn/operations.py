"""A pygraph's convolutions, matmul, rope, reductions and views, and the operations that cuDNN's Python API lacks."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import frontend as fe
from frontend.errors import bad_shape
from frontend.ir import layout

from . import enums
from .arguments import integer
from .datatypes import DataType
from .declaring import Declaring, configured
from .defaults import Strides
from .enums import NodeType, fluent
from .errors import F, unsupported
from .nodes import operation
from .tensors import tensor, unwrapped

_Sizes = Sequence[int]
_CROSS_CORRELATION = enums.convolution_mode.CROSS_CORRELATION


def _convolution(node_type: NodeType, output: str, operands: str) -> Callable[[F], F]:
    """The orders are those of 1.23's overload with two paddings, and of 1.35."""
    rest = "pre_padding post_padding stride dilation convolution_mode"
    return operation(node_type, output, f"{operands} {rest} compute_data_type name", f"{operands} padding {rest}")


def _conv_attributes(given: dict[str, Any]) -> fe.Conv_attributes:
    sizes = {name: given[name] or None for name in ("stride", "dilation")}
    sizes |= {name: given[name] or given["padding"] or None for name in ("pre_padding", "post_padding")}
    mode = fluent(given["convolution_mode"], fe.ConvolutionMode_t)
    return configured(fe.Conv_attributes(), given["compute_data_type"], given["name"], convolution_mode=mode, **sizes)


def check_view(source: fe.Tensor_attributes, view: fe.Tensor_attributes, strides: Strides) -> None:
    """cuDNN's VIEW_ONLY reshape reads the source's memory through the view's strides, which can permute elements."""
    source_dims, dims = tuple(source.get_dim()), tuple(view.get_dim())
    if view.stride and 0 not in dims:
        in_order = layout.reshaped_strides(source_dims, strides[source], dims)
        if in_order is None or not layout.same_strides(dims, in_order, view.stride):
            raise fe.GraphNotSupportedError(
                f"a VIEW_ONLY reshape of {source.name!r} to the strides {view.stride} would reorder its elements; "
                "use transpose for that, or reshape_mode.LOGICAL to keep their row-major order"
            )


class Operations(Declaring):
    @_convolution(NodeType.CONV_FPROP, "Y", "image weight")
    def conv_fprop(
        self,
        image: tensor,
        weight: tensor,
        padding: _Sizes = (),
        stride: _Sizes = (),
        dilation: _Sizes = (),
        convolution_mode: enums.convolution_mode = _CROSS_CORRELATION,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        pre_padding: _Sizes = (),
        post_padding: _Sizes = (),
    ) -> tensor:
        return self._apply("conv_fprop", image, weight, _conv_attributes(locals()))

    @_convolution(NodeType.CONV_DGRAD, "DX", "loss filter")
    def conv_dgrad(
        self,
        loss: tensor,
        filter: tensor,
        padding: _Sizes = (),
        stride: _Sizes = (),
        dilation: _Sizes = (),
        convolution_mode: enums.convolution_mode = _CROSS_CORRELATION,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        pre_padding: _Sizes = (),
        post_padding: _Sizes = (),
    ) -> tensor:
        return self._apply("conv_dgrad", loss, filter, _conv_attributes(locals()))

    @_convolution(NodeType.CONV_WGRAD, "DW", "image loss")
    def conv_wgrad(
        self,
        image: tensor,
        loss: tensor,
        padding: _Sizes = (),
        stride: _Sizes = (),
        dilation: _Sizes = (),
        convolution_mode: enums.convolution_mode = _CROSS_CORRELATION,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        pre_padding: _Sizes = (),
        post_padding: _Sizes = (),
    ) -> tensor:
        return self._apply("conv_wgrad", loss, image, _conv_attributes(locals()))

    @operation(NodeType.MATMUL, "C")
    def matmul(
        self,
        A: tensor,
        B: tensor,
        compute_data_type: DataType = None,
        padding: float = 0.0,
        name: str = "",
        *,
        enable_pdl: bool = False,
    ) -> tensor:
        """`padding` fills what lies past overridden sizes, which only cuDNN's C++ API can set."""
        return self._apply("matmul", A, B, configured(fe.Matmul_attributes(), compute_data_type, name))

    @operation(NodeType.ROPE)
    def rope(
        self,
        input: tensor,
        freqs: tensor,
        output_scale: float = 1.0,
        rope_dim: int = 0,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> tensor:
        """The input is (batch, heads, length, head size), and its last `rope_dim` elements turn.

        `freqs` is (length or more, 1, 1, rope_dim), and the first half of each row holds the angles.
        """
        return self._turned("rope", input, freqs, output_scale, rope_dim, compute_data_type, name)

    @operation(NodeType.ROPE_BWD)
    def rope_backward(
        self,
        dY: tensor,
        freqs: tensor,
        output_scale: float = 1.0,
        rope_dim: int = 0,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> tensor:
        return self._turned("rope_backward", dY, freqs, output_scale, rope_dim, compute_data_type, name)

    @operation(NodeType.REDUCTION, "OUT_0", "input group_offset mode")
    def reduction(
        self,
        input: tensor,
        mode: enums.reduction_mode,
        compute_data_type: DataType = None,
        name: str = "",
        group_offset: tensor | None = None,
    ) -> tensor:
        if group_offset:
            raise fe.GraphNotSupportedError("group_offset, for a reduction over each expert's rows, is not supported")
        attributes = configured(fe.Reduction_attributes(), compute_data_type, name)
        return self._apply("reduction", input, attributes.set_mode(fluent(mode, fe.ReductionMode_t)))

    @operation(NodeType.GENSTATS, "SUM SQ_SUM")
    def genstats(self, input: tensor, compute_data_type: DataType = None, name: str = "") -> list[tensor]:
        attributes = configured(fe.Genstats_attributes(), compute_data_type, name)
        return self._all_wrapped(self._graph.genstats(unwrapped(input), attributes))

    @operation(NodeType.SLICE)
    def slice(
        self, input: tensor, slices: Sequence[builtins.slice] = (), compute_data_type: DataType = None, name: str = ""
    ) -> tensor:
        bounds = [tuple(None if n is None else integer(n) for n in (s.start, s.stop, s.step)) for s in slices]
        return self._view("slice", input, configured(fe.Slice_attributes(), compute_data_type, name, slices=bounds))

    @operation(NodeType.RESHAPE, "OUT_0", "input reshape_mode")
    def reshape(
        self,
        input: tensor,
        name: str = "",
        reshape_mode: enums.reshape_mode = enums.reshape_mode.VIEW_ONLY,
        *,
        compute_data_type: DataType = None,
    ) -> tensor:
        """Elements keep their row-major order. `validate` refuses a VIEW_ONLY reshape that means something else."""
        result = self._view("reshape", input, configured(fe.Reshape_attributes(), None, name))
        if reshape_mode is enums.reshape_mode.VIEW_ONLY:
            self._views.append((unwrapped(input), unwrapped(result)))
        return result

    @operation(NodeType.TRANSPOSE)
    def transpose(
        self, input: tensor, permutation: _Sizes, compute_data_type: DataType = None, name: str = ""
    ) -> tensor:
        attributes = configured(fe.Transpose_attributes(), compute_data_type, name, permutation=permutation)
        return self._view("transpose", input, attributes)

    @operation(NodeType.CONCATENATE)
    def concatenate(
        self,
        inputs: Sequence[tensor],
        axis: int,
        in_place_index: int | None = None,
        name: str = "",
        *,
        compute_data_type: DataType = None,
    ) -> tensor:
        """`in_place_index` only permits reusing that input's memory. Here every input is copied."""
        if in_place_index is not None and not 0 <= in_place_index < len(inputs):
            raise fe.FrontendError(f"in_place_index is {in_place_index}, but there are {len(inputs)} inputs")
        attributes = configured(fe.Concatenate_attributes(), None, name, axis=axis)
        return self._wrapped(self._graph.concatenate(list(map(unwrapped, inputs)), attributes))

    @operation(NodeType.COMPOSITE, "Y Index")
    def resample(
        self,
        input: tensor,
        mode: enums.resample_mode,
        window: _Sizes,
        stride: _Sizes,
        pre_padding: _Sizes,
        post_padding: _Sizes,
        generate_index: bool = False,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        """Pools, and returns the result and the index, which is None unless max pooling was asked for one."""
        attributes = configured(fe.Resample_attributes(), compute_data_type, name, window=window, stride=stride)
        attributes.set_resampling_mode(fluent(mode, fe.ResampleMode_t)).set_generate_index(generate_index)
        attributes.set_pre_padding(pre_padding).set_post_padding(post_padding)
        return self._all_wrapped(self._graph.resample(unwrapped(input), attributes))

    @operation(NodeType.COMPOSITE, "Y")
    def gather(
        self, input: tensor, indices: tensor, axis: int, compute_data_type: DataType = None, name: str = ""
    ) -> tensor:
        return self._apply(
            "gather", input, indices, configured(fe.Gather_attributes(), compute_data_type, name, axis=axis)
        )

    @operation(NodeType.COMPOSITE, "Y")
    def softmax(self, input: tensor, axis: int, compute_data_type: DataType = None, name: str = "") -> tensor:
        return self._apply("softmax", input, configured(fe.Softmax_attributes(), compute_data_type, name, axis=axis))

    def _turned(
        self, method: str, x: tensor, freqs: tensor, scale: float, size: int, compute_data_type: DataType, name: str
    ) -> tensor:
        dims, table = x.get_dim(), freqs.get_dim()
        if len(dims) != 4 or table[1:] != [1, 1, size := size or dims[3]] or table[0] < dims[2]:
            raise bad_shape(
                f"{method} {name!r} got {dims} and the freqs {table}, "
                "but takes (batch, heads, length, head size) and (length or more, 1, 1, rope_dim)"
            )
        rows = builtins.slice(None if table[0] == dims[2] else dims[2])  # all of them, at any overridden length
        angles = self._graph.transpose(
            unwrapped(freqs)[rows, :, :, : size // 2], fe.Transpose_attributes(permutation=(1, 2, 0, 3))
        )
        wide = fe.DataType_t.DOUBLE if freqs.get_data_type() is enums.data_type.DOUBLE else fe.DataType_t.FLOAT
        cos, sin = (f(angles, compute_data_type=wide).set_data_type(wide) for f in (self._graph.cos, self._graph.sin))
        attributes = configured(fe.Rope_attributes(trailing=True), compute_data_type, name, output_scale=scale)
        attributes = attributes.set_rope_dim(size) if size != dims[3] else attributes
        return self._wrapped(getattr(self._graph, method)(unwrapped(x), cos, sin, attributes))

    def _view(self, method: str, x: tensor, attributes: Any) -> tensor:
        """A view has its input's type, also as an output."""
        view = self._apply(method, x, attributes)
        unwrapped(view).set_data_type(unwrapped(x).data_type)
        return view

    def _apply(self, method: str, *arguments: Any) -> tensor:
        *inputs, attributes = arguments
        return self._wrapped(getattr(self._graph, method)(*map(unwrapped, inputs), attributes))


_LINEAR_ATTENTION = [
    family + part
    for family in ("gdn", "gdn2", "gdp", "kda", "mamba2")
    for part in ("", "_bwd", "_summary", "_summary_bwd")
]
REFUSED = [
    *("sdpa_mxfp8", "sdpa_mxfp8_backward"),
    "custom_reduction",
    *_LINEAR_ATTENTION,
]
for _name in REFUSED:
    setattr(Operations, _name, unsupported(_name))
