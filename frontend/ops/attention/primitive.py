"""The primitive behind both passes of attention. It holds the pointwise work on its scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import nan
from typing import NamedTuple, TypeVar

from frontend.enums import DataType_t
from frontend.ir import Node, Operation, Value, leading_to
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims

T = TypeVar("T")

# The inputs that are as large as the scores: what enters the softmax, the factor by which dropout multiplies its
# result, and the gradient of the products. Kernels compute them as they go, from two placeholders.
SCORE, KEEP, GRADIENT = "score", "keep", "gradient"
PRODUCTS, SCORE_GRADIENT = "products", "score_gradient"
SCALE_S, SCALE_DP = "scale_s", "scale_dp"  # numbers that multiply the weights and GRADIENT before they are rounded
WEIGHT_SCALE = 32  # does so in the forward pass. It leaves room for weights above 1, which a lazy softmax has
OPERAND = "operand"  # a tensor that the scores depend on. With this input, GRADIENT is with respect to it


@dataclass(frozen=True)
class Placeholder(Operation):
    """Stands for a matrix that exists only inside attention: Q times K, or the gradient of the scores."""

    kind: str

    label = "placeholder"

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        raise AssertionError("attention absorbs its placeholders")


@dataclass(frozen=True, eq=False)
class Scoring:
    """Pointwise nodes, indices and dropout's mask, as a function of its parameters and of the placeholders."""

    nodes: tuple[Node, ...] = ()
    parameters: tuple[Value, ...] = ()
    results: Mapping[str, Value] = field(default_factory=dict)

    @staticmethod
    def leading_to(nodes: Sequence[Node], results: Mapping[str, Value]) -> Scoring:
        """The nodes that the results need. What they read from elsewhere is a parameter."""
        needed = leading_to(nodes, results.values())
        made = {node.outputs[0] for node in needed}
        read = (*(value for node in needed for value in node.inputs), *results.values())
        return Scoring(needed, tuple(dict.fromkeys(value for value in read if value not in made)), results)

    def __repr__(self) -> str:
        """A description without tensors' names, as it is part of the key of tuning records."""
        values = [*self.parameters, *(node.outputs[0] for node in self.nodes)]
        return repr([(node.op, node.outputs[0].dtype, [*map(values.index, node.inputs)]) for node in self.nodes])

    @property
    def structure(self) -> str:
        """What `repr` leaves out of `Operation.structure`."""
        values = [*self.parameters, *(node.outputs[0] for node in self.nodes)]
        return repr(
            ({name: values.index(v) for name, v in self.results.items()}, [node.compute for node in self.nodes])
        )

    def given(self, values: Mapping[Value, Value]) -> Scoring:
        """A copy with some tensors replaced. The nodes that produced those tensors are left out."""
        kept = (node for node in self.nodes if node.outputs[0] not in values)
        return Scoring(
            tuple(node.given(values) for node in kept),
            tuple(values.get(value, value) for value in self.parameters),
            {name: values.get(value, value) for name, value in self.results.items()},
        )

    def given_results(self, values: Mapping[Value, Value]) -> Scoring:
        return replace(self, results={name: values.get(value, value) for name, value in self.results.items()})

    def called_with(self, arguments: Sequence[Value]) -> Scoring:
        return self.given(dict(zip(self.parameters, arguments, strict=True)))

    def maker(self, value: Value) -> Node | None:
        return next((node for node in self.nodes if node.outputs[0] is value), None)

    def loads(self, results: Iterable[Value]) -> list[Value]:
        """The tensors in memory that these results read."""
        needed = Scoring.leading_to(self.nodes, {str(number): value for number, value in enumerate(results)})
        return [value for value in needed.parameters if not value.is_scalar]

    def placeholders(self, kind: str) -> list[Value]:
        return [node.outputs[0] for node in self.nodes if isinstance(node.op, Placeholder) and node.op.kind == kind]


class Band(NamedTuple):
    """A query sees the keys whose distance past the diagonal is from `low` to `high`."""

    low: int | None
    high: int | None
    is_bottom_right: bool


@dataclass(frozen=True)
class Attention(Operation):
    """Attention or its gradient. The named inputs are followed by the arguments of its `Scoring`.

    Forward it gives "o", "stats" and perhaps "peak", each row's greatest score. Backward it also takes "o", "do"
    and "stats", and gives "dq", "dk", "dv" and perhaps "dscore", whose batch may be summed over. For an
    OPERAND it gives "doperand" alone, which is as large as "dscore".

    With a `weight_type`, the weights are rounded to that FP8 type before KEEP multiplies them; likewise GRADIENT, with
    a `gradient_type`. The results "o_amax" and "gradient_amax" are each row's greatest magnitude, before any rounding.
    """

    scores: Dims  # batch, heads, queries, keys
    band: Band
    ports: tuple[str, ...]
    results: tuple[tuple[str, Dims], ...]
    scoring: Scoring = Scoring()
    gives_nan: bool = field(default=False, repr=False)  # for a query that sees nothing, as a softmax does; else zeros
    hides_nan: bool = field(default=False, repr=False)  # whether a query whose weights are NaN gives zeros
    weight_type: DataType_t | None = field(default=None, repr=False)
    gradient_type: DataType_t | None = field(default=None, repr=False)

    takes_epilogue = False

    @property
    def structure(self) -> str:
        return repr(
            (self, self.scoring.structure, self.gives_nan, self.hides_nan, self.weight_type, self.gradient_type)
        )

    @property
    def unseen(self) -> float:
        """The output for a query that sees nothing."""
        return nan if self.gives_nan else 0

    @property
    def is_backward(self) -> bool:
        return "do" in self.ports

    @property
    def label(self) -> str:
        return "sdpa_backward" if self.is_backward else "sdpa"

    def output_dims(self, output: int) -> Dims:
        return self.results[output][1]

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.ports, inputs, strict=False))

    def named_outputs(self, outputs: Sequence[T]) -> dict[str, T]:
        return {name: output for (name, _), output in zip(self.results, outputs, strict=True)}

    def scoring_of(self, inputs: Sequence[Value]) -> Scoring:
        return self.scoring.called_with(inputs[len(self.ports) :])

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        raise AssertionError("NumPy runs attention as backends/algorithms/explicit_attention.py spells it out")
