"""What all of a pygraph's operations share, and the record that each leaves for programs that inspect the graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, signature
from typing import Any, cast

from .arguments import bound, is_array
from .declaring import Declaring, Node
from .enums import NodeType
from .errors import F, translated
from .tensors import tensor

_WRITTEN = ("rng_dump", "score_max", "score_sum_exp", "dBias", "dSink_token")  # arguments that are outputs
_OUT_DIMS = Parameter("out_dims", Parameter.KEYWORD_ONLY, default=None, annotation=Any)


def operation(node_type: NodeType, outputs: str = "OUT_0", *other_orders: str) -> Callable[[F], F]:
    """Makes a method an operation, which converts its arguments, declares those that are arrays, and takes `out_dims`.

    `outputs` names the results. The method's parameters are in the order of 1.23; `other_orders` are those of its
    overloads and of 1.35.
    """

    def decorate(method: F) -> F:
        whole = signature(method)
        this, *parameters = whole.parameters.values()
        own = whole.replace(parameters=parameters)
        orders = [[p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD], *map(str.split, other_orders)]

        @wraps(method)
        def add(self: Declaring, *arguments: Any, out_dims: Any = None, **keywords: Any) -> Any:
            given = bound(own, orders, arguments, keywords)
            name = given["name"] = given.get("name") or self._new_name(method.__name__)
            given = {port: _declared(self, value, f"{name}::{port}") for port, value in given.items()}
            results = method(self, **given)
            listed = results if isinstance(results, list) else [results]
            made = {port: result for port, result in zip(outputs.split(), listed, strict=True) if result}
            _set_dims(made, out_dims)
            self._records.append(_record(self, node_type, method.__name__, given, made))
            return results

        vars(add).update(__signature__=whole.replace(parameters=[this, *parameters, _OUT_DIMS]), orders=orders)
        return cast(F, translated(add))

    return decorate


def _declared(graph: Declaring, value: Any, name: str) -> Any:
    """The argument with a tensor in place of each array. The array is that tensor's default buffer."""
    if type(value) in (list, tuple):
        return type(value)(_declared(graph, item, f"{name}_{position}") for position, item in enumerate(value))
    if is_array(value):
        graph._arrays[declared := graph.tensor_like(value, name)] = value
        return declared
    return value


def _set_dims(outputs: Mapping[str, tensor], out_dims: Mapping[str, Sequence[int]] | Sequence[int] | None) -> None:
    by_port = out_dims if isinstance(out_dims, Mapping) else {next(iter(outputs)): out_dims}
    for port, output in outputs.items():
        if (dims := by_port.get(port)) is not None:
            output.set_dim(dims)


def _record(graph: Declaring, kind: NodeType, method: str, given: dict[str, Any], outputs: dict[str, tensor]) -> Node:
    compute = given.pop("compute_data_type", None) or graph.context.compute_data_type
    node = Node(given.pop("name"), kind, compute, outputs=outputs)
    for port, value in given.items():
        if isinstance(value, tensor):
            port = f"IN_{len(node.inputs)}" if kind is NodeType.POINTWISE else port
            (node.outputs if port in _WRITTEN else node.inputs)[port] = value
        elif type(value) in (list, tuple) and any(isinstance(item, tensor) for item in value):
            for position, item in enumerate(value):
                (node.inputs if isinstance(item, tensor) else node.params)[f"{port}_{position}"] = item
        else:
            node.params[port] = value
    if kind is NodeType.POINTWISE:
        node.params["mode"] = method
    return node
