"""Which FX nodes have a translation, judged by their operator and the types of their tensors."""

from collections.abc import Set
from math import prod
from operator import getitem

import torch
from torch import fx
from torch._ops import OpOverload

from frontend.ir.layout import Dims, packed, same_strides
from frontend.ir.sizes import sizes_in

from . import flex, float8, indexing
from .aten import ANY_TYPE, ATEN, RESHAPES, VIEWS, WITH_FLOAT8
from .symbols import TensorMeta, has_meta, meta_of

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def refusal(node: fx.Node, constants: Set[fx.Node]) -> str:
    """Why PyTorch must run an operator, or "". The `constants` are the nodes whose values are known already."""
    if (name := name_of(node)) not in ATEN:
        return flex.refusal(node) or "it has no translation"
    results = results_of(node)
    if not (results and all(map(has_meta, node.all_input_nodes + results))):
        return "a tensor is not plain and strided, or a size or a number depends on data"
    given, made = (list(map(meta_of, nodes)) for nodes in (node.all_input_nodes, results))
    variables = [each for each in node.all_input_nodes if each not in constants]
    in_memory = [meta_of(each) for each in variables if not _may_go_by_value(each, node)]
    if len({x.device for x in in_memory + made}) > 1 or made[0].device.type not in ("cpu", "cuda"):
        return "its tensors are not all on one GPU, or all on the CPU"
    needed = given[:1] if name == "native_batch_norm_backward" else given  # a frozen one saves empty statistics
    if not (all(x.size for x in needed) and any(x.size for x in made)):
        return "a tensor is empty"
    if name in RESHAPES and given[0].size != made[0].size:
        return "it splits a size that changes between calls, and is not known to divide it"
    known = _INTEGERS + _FLOATS + float8.TYPES * (name in WITH_FLOAT8)
    if unknown := [x.dtype for x in given + made if x.dtype not in known]:
        return f"the type {unknown[0]} is not supported"
    if name not in ANY_TYPE and any(x.dtype in _INTEGERS for x in given):
        return "an operand is not floating-point"
    if name == "copy_" and not _may_write_in_place(node):
        return (
            "its destination is not a plain input, or is read later, on another device or through a view of PyTorch's"
        )
    if node.kwargs.get("pin_memory"):
        return "its result is in pinned memory"
    return ""


def does_no_work(node: fx.Node) -> bool:
    """Whether it only makes or views an empty tensor, or views a complex input as real. Such a node cuts no graph."""
    if node.target is torch.ops.aten.view_as_real.default:
        return bool(node.args[0].op == "placeholder")
    is_free = is_view(node) or (name_of(node) in ATEN and not node.all_input_nodes)
    return is_free and has_meta(node) and not meta_of(node).size


def is_sized_on_cpu(node: fx.Node) -> bool:
    """Whether it works on the CPU with a named size, which a plan for the CPU would pin."""
    results = [meta_of(each) for each in results_of(node) if has_meta(each)]
    if not results or results[0].device.type != "cpu":
        return False
    found: list[object] = [meta_of(each) for each in node.all_input_nodes if has_meta(each)]
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return bool(sizes_in((*results, *found)))


def name_of(node: fx.Node) -> str:
    """The key of an operator's translation. Overloads share one, except the view that reinterprets bits."""
    if node.target is torch.ops.aten.as_strided.default:
        return "view" if _covers_in_order(node, *node.args) else ""
    if node.target is torch.ops.aten.as_strided_scatter.default:
        return "as_strided_scatter" if _covers_in_order(node, node.args[0], *node.args[2:]) else ""
    if str(node.target) in ("prims.convert_element_type.default", "prims.fma.default"):
        return str(node.target.overloadpacket.__name__)
    is_known = getattr(node.target, "namespace", "") in ("aten", "frontend")
    return str(node.target.overloadpacket.__name__) if is_known and node.target is not torch.ops.aten.view.dtype else ""


def device_of(node: fx.Node) -> torch.device:
    return meta_of(results_of(node)[0]).device


def is_by_value(x: TensorMeta, device: torch.device) -> bool:
    """Whether it is a number on the host that an operator on a GPU takes. PyTorch passes floats that change so."""
    return not x.shape and x.device.type == "cpu" and device.type == "cuda"


def is_view(node: fx.Node) -> bool:
    return name_of(node) in VIEWS


def is_alias(node: fx.Node) -> bool:
    """Whether it is a view of any kind, translated or not, or picks one of several views."""
    operator = node.args[0].target if node.target is getitem else node.target
    return getattr(operator, "is_view", False) or operator is torch.ops.aten._unsafe_view.default


def is_mutation(node: fx.Node) -> bool:
    """AOTAutograd leaves only those that update the graph's inputs."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def results_of(node: fx.Node) -> list[fx.Node]:
    """The node itself or, if it gives several tensors, the nodes that pick those that are used."""
    return [user for user in node.users if user.target is getitem] or [node]


def _may_go_by_value(operand: fx.Node, reader: fx.Node) -> bool:
    """A view would bring its whole source into the reader's graph."""
    is_scalar = is_by_value(meta_of(operand), device_of(reader))
    return is_scalar and not is_view(operand) and name_of(reader) not in indexing.OPERATORS


def _may_write_in_place(copy: fx.Node) -> bool:
    """Within one graph, every reader of the destination would see its old values."""
    destination = copy.args[0]
    if any(user > copy and user.op != "output" for user in destination.users):
        return False
    if _has_view_in_pytorch(destination):
        return False
    readers = [result for user in destination.users for result in results_of(user) if has_meta(result)]
    is_local = all(device_of(reader) == device_of(copy) for reader in readers)
    return destination.op == "placeholder" and is_local and not copy.users and 0 not in meta_of(destination).strides


def _has_view_in_pytorch(x: fx.Node) -> bool:
    """Such a view would enter a graph as another input, which the graph takes for separate memory."""
    views = [user for user in x.users if is_alias(user)]
    return any((view.target is not getitem and refusal(view, set())) or _has_view_in_pytorch(view) for view in views)


def _covers_in_order(node: fx.Node, source: fx.Node, shape: Dims, strides: Dims, offset: int | None = None) -> bool:
    """Whether a strided window reshapes its source. That must be a new tensor, as others may start at any offset."""
    if not (has_meta(source) and has_meta(node)) or offset or node.kwargs:
        return False
    if source.target is torch.ops.aten.as_strided.default or name_of(source) not in ATEN or is_view(source):
        return False
    old, layouts = meta_of(source), [meta_of(source)[:2], (tuple(shape), tuple(strides))]
    is_packed = all(same_strides(*each, packed(each[0])) for each in layouts)
    return old.starts_storage and old.size == prod(shape) and is_packed
