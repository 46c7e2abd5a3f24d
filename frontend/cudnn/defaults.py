"""Gives outputs the strides and types that cuDNN would. Programs pass only addresses, so they rely on these."""

from collections.abc import Mapping
from functools import lru_cache

from frontend.declaration.declaration import Declaration
from frontend.declaration.declared_graph import DeclaredNode, unless_incomplete
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.ir import Operation, layout, memory
from frontend.ir.layout import Dims
from frontend.ops.views import Slice, Transpose

Strides = Mapping[Tensor, Dims]
_NORMS = ("layernorm", "adalayernorm", "rmsnorm", "batchnorm", "batchnorm_inference", "instancenorm", "groupnorm")


def inferred_strides(graph: Declaration) -> Strides:
    """The strides of every tensor: those that were set, or else cuDNN's. A virtual tensor passes its layout on."""
    operations, strides = graph.operations(), dict[Tensor, Dims]()
    for tensor in graph.tensors:
        if not graph.is_produced(tensor):
            strides[tensor] = tensor.stride or layout.packed(graph.known_dims(tensor))
    for node, op in zip(graph.nodes, operations, strict=True):
        for port, tensor in zip(node.ports.outputs, node.outputs, strict=True):
            strides[tensor] = tensor.stride or _default_strides(graph, node, op, port, tensor, strides)
    return strides


def coming_strides(graph: Declaration, tensor: Tensor) -> Dims:
    """The strides that a result gets as an output; none while something that they depend on is not set."""
    with unless_incomplete():
        strides = _strides_at(graph, graph.revision)[tensor]
        return _writable(graph.known_dims(tensor), strides)
    return ()


@lru_cache(maxsize=1)
def _strides_at(graph: Declaration, revision: int) -> Strides:
    return inferred_strides(graph)


def _writable(dims: Dims, strides: Dims) -> Dims:
    return layout.packed(dims) if memory.overlaps_itself(dims, strides) else strides


def apply_defaults(graph: Declaration, strides: Strides) -> None:
    """Sets the strides and the type of each output that has none."""
    # Shapes are read first, because each change to a tensor makes the graph infer them again.
    shapes, io_type = {tensor: graph.known_dims(tensor) for tensor in strides}, graph.attributes.io_data_type
    for node in graph.nodes:
        for port, tensor in zip(node.ports.outputs, node.outputs, strict=True):
            if tensor.is_virtual:
                continue
            if not tensor.stride:
                tensor.set_stride(_writable(shapes[tensor], strides[tensor]))
            if tensor.data_type is DataType_t.NOT_SET is not io_type and port not in ("Index", "Stats"):
                tensor.set_data_type(io_type)
        if node.kind == "block_scale_quantize":  # cuDNN takes the format from the results
            codes, scale = (_type_of(graph, tensor) for tensor in node.outputs)
            node.attributes.data_type, node.attributes.scale_data_type = codes, scale
            for tensor, dtype in zip(node.outputs, (codes, scale), strict=True):
                tensor.set_data_type(dtype)


def _type_of(graph: Declaration, tensor: Tensor) -> DataType_t:
    return graph.attributes.intermediate_data_type if tensor.data_type is DataType_t.NOT_SET else tensor.data_type


def _default_strides(
    graph: Declaration, node: DeclaredNode, op: Operation, port: str, output: Tensor, strides: Strides
) -> Dims:
    dims, first = graph.known_dims(output), node.inputs[0]
    if isinstance(op, Slice):
        return tuple(stride * step for stride, step in zip(strides[first], op.steps, strict=True))
    if isinstance(op, Transpose):
        return tuple(strides[first][axis] for axis in op.axes)

    def like(source: Tensor) -> Dims:
        """For outputs that cuDNN lacks, or whose strides it does not infer."""
        if (source_dims := graph.known_dims(source)) == dims:
            return strides[source]
        is_same_rank = len(source_dims) == len(dims)
        return layout.packed(dims, layout.axis_order(source_dims, strides[source]) if is_same_rank else None)

    match node.kind, port:
        case "pointwise", _:
            if full_size := [tensor for tensor in node.inputs if graph.known_dims(tensor) == dims]:
                return strides[full_size[-1]]
            return _in_order_of(strides[first], dims) if output.is_virtual else like(first)
        case "block_scale_quantize", "SCALE":
            return _in_order_of(strides[first], dims)
        case kind, "Y" if kind in _NORMS or kind.startswith("block_scale"):
            return strides[first]
        case "moe_grouped_matmul_bwd", _:
            return layout.packed(dims, (0, 2, 1))
        case "rope" | "rope_backward", _:
            return strides[first]
        case "layernorm" | "adalayernorm" | "rmsnorm" | "concatenate", _:
            return _in_order_of(strides[first], dims)
        case "softmax" | "groupnorm", _:
            return like(first)
        case "rmsnorm_backward", _ if vars(node.attributes)["axes"] == (-1,):  # an adaptive one
            return layout.packed(dims)
        case "matmul" | "moe_grouped_matmul" | "gather" | "adalayernorm_backward", _:
            return layout.packed(dims)
        case "sdpa" | "sdpa_backward" | "sdpa_fp8" | "sdpa_fp8_backward", _:
            return layout.packed(dims)
    return layout.packed(dims, layout.channels_last(len(dims)) if len(dims) > 1 else None)


def _in_order_of(strides: Dims, dims: Dims) -> Dims:
    """Packs `dims` in the order of `strides`. As in cuDNN, ties put the earlier axis inside; extra axes go outside."""
    known = range(min(len(strides), len(dims)))
    inner_to_outer = [*sorted(known, key=strides.__getitem__), *range(len(known), len(dims))]
    return layout.packed(dims, inner_to_outer[::-1])
