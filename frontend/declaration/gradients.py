"""Reverse-mode differentiation: adds a backward pass to a declaration, by the rules that `backward.py` describes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from functools import partial, reduce
from math import prod
from numbers import Real
from operator import add, attrgetter

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, GraphNotSupportedError, bad_shape
from frontend.ir.dtypes import FLOATING, SIXTEEN_BIT, TYPES
from frontend.ir.layout import Dims, resized

from .attributes import broadcast_dims
from .backward import RULES, WITHOUT_RULE, Backward, Declaring, Gradients, Part
from .declaration import Declaration
from .declared_graph import nodes_leading_to
from .tensor import Tensor_attributes as Tensor

Seed = Tensor | float | None
VIEWS = ("reshape", "transpose", "slice", "broadcast")
_NARROWER = {DataType_t.FLOAT: SIXTEEN_BIT, DataType_t.DOUBLE: (*SIXTEEN_BIT, DataType_t.FLOAT)}
NEEDS_NAMED_SIZES = "gradients state their shapes, so they cannot follow overridden ones; name the sizes with fe.Dim"


def add_gradients(
    graph: Declaration, outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Seed]
) -> list[Tensor]:
    """Returns a new tensor for each input. If it raises, the graph is as it was."""
    _check(graph, outputs, inputs, seeds)
    nodes, tensors, before = list(graph.nodes), set(graph.tensors), graph.lowered().values
    graph.will_change()
    try:
        backward = _BackwardPass(graph, inputs)
        gradients = backward.gradients(outputs, seeds)
        new = nodes_leading_to(graph.nodes[len(nodes) :], gradients)
        used = {tensor for node in (*graph.nodes[: len(nodes)], *new) for tensor in (*node.inputs, *node.outputs)}
        graph.keep_only([*graph.nodes[: len(nodes)], *new], tensors | used)
        after = graph.lowered().values
    except BaseException:
        graph.keep_only(nodes, tensors)
        raise
    # A tensor's default type depends on its readers, and the new ones must not change the forward pass.
    for tensor in backward.kept.union(each for each in before if before[each].dtype is not after[each].dtype):
        tensor.set_data_type(backward.types[tensor])
    graph.has_gradients = True
    return gradients


def _check(graph: Declaration, outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Seed]) -> None:
    if graph.attributes.is_dynamic_shape_enabled:
        raise FrontendError(NEEDS_NAMED_SIZES)
    for tensor in (*outputs, *inputs):
        graph.check_own(tensor, "gradients")
        if (dtype := graph.lowered().values[tensor].dtype) not in FLOATING:
            raise FrontendError(f"gradients: {tensor.name!r} is {dtype.name}, but only floating tensors take part")
    if len(seeds) != len(outputs):
        raise FrontendError(f"gradients: there are {len(outputs)} output(s) but {len(seeds)} grad_outputs")
    for y, seed in zip(outputs, seeds, strict=True):
        if seed is None and prod(y.shape) != 1:
            raise bad_shape(
                f"gradients: {y.name!r} is {y.shape}, not one number, so it needs a gradient in grad_outputs; "
                "1 gives the gradient of its sum"
            )
        if isinstance(seed, Tensor):
            graph.check_own(seed, "gradients")
            sizes = zip(seed.shape[::-1], y.shape[::-1], strict=False)
            if seed.ndim > y.ndim or any(own not in (1, whole) for own, whole in sizes):
                raise bad_shape(f"gradients: {y.name!r} is {y.shape}, but its gradient {seed.name!r} is {seed.shape}")
        elif not isinstance(seed, Real | None):
            raise FrontendError(
                f"gradients: grad_outputs takes the graph's tensors and numbers, not {type(seed).__name__}"
            )


class _BackwardPass(Declaring):
    """A gradient is rounded to its tensor's type. What lies between two has the forward node's arithmetic type."""

    def __init__(self, graph: Declaration, inputs: Sequence[Tensor]) -> None:
        lowered = graph.lowered()
        types = {tensor: value.dtype for tensor, value in lowered.values.items()}
        super().__init__(graph, types, {index: node.compute for index, node in enumerate(lowered.nodes)}, {}, set())
        self._inputs, self._forward_count, self._forward_tensors = inputs, len(graph.nodes), set(graph.tensors)
        self._find_narrowed()

    def gradients(self, outputs: Sequence[Tensor], seeds: Sequence[Seed]) -> list[Tensor]:
        seeded = []
        for y, seed in zip(outputs, seeds, strict=True):
            with self._declaring_for(y):
                if isinstance(seed, Tensor) and seed.shape == y.shape:
                    seeded.append((y, self.cast(seed, self.gradient_type(y))))
                else:
                    seeded.append((y, self._full_like(y, 1.0 if seed is None else seed)))
        found = dict(self._propagated(range(self._forward_count), self._inputs, seeded))

        # The user may retype or rename a result, so nothing else may depend on it.
        live = nodes_leading_to(self.graph.nodes[self._forward_count :], found.values())
        taken, results = self._forward_tensors.union(*(node.inputs for node in live)), []
        for x in self._inputs:
            with self._declaring_for(x):
                gradient = found[x] if x in found else self._full_like(x, 0.0)
                taken.add(result := self.map(Mode.IDENTITY, gradient) if gradient in taken else gradient)
                results.append(result)
        # This comes last, as after a change of a tensor the shapes of all later nodes are inferred again.
        pairs = zip(self._inputs, results, strict=True)
        return [result.set_data_type(self.result_type(x)).set_name(f"{x.name}::grad") for x, result in pairs]

    def _propagated(
        self, span: range, inputs: Collection[Tensor], seeded: Iterable[tuple[Tensor, Tensor]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Takes gradients back through some nodes. Yields the inputs that they reach, each with its gradient."""
        asked, wanted, found = set(inputs), set(inputs), defaultdict[Tensor, list[Part]](list)
        for node in self.graph.nodes[span.start : span.stop]:
            if not wanted.isdisjoint(node.inputs):
                wanted.update(tensor for tensor in node.outputs if self.types[tensor] in FLOATING)
        for y, gradient in seeded:
            found[y].append(Part(gradient))

        def total(x: Tensor) -> Tensor:
            found[x] = [Part(gradient := self._total(x, found[x]))]
            return gradient

        for index in reversed(span):
            node = self.graph.nodes[index]
            if not wanted.isdisjoint(node.inputs) and any(y in found for y in node.outputs):
                gradients = [total(y) if y in found else None for y in node.outputs]
                for x, share in self._by_rule(index, gradients, asked, wanted):
                    found[x].append(share)
        return iter([(x, total(x)) for x in dict.fromkeys(inputs) if x in found])

    def _by_rule(
        self, index: int, gradients: Sequence[Tensor | None], asked: set[Tensor], wanted: set[Tensor]
    ) -> list[tuple[Tensor, Part]]:
        """A node's shares in the gradients of its inputs."""
        node, arithmetic = self.graph.nodes[index], TYPES[self.computes[index]].arithmetic
        with node.blamed(), self._declaring(node.name, arithmetic, node.attributes.allow_tf32) as start:
            if node.kind not in RULES:
                raise GraphNotSupportedError(f"it has no gradient: {WITHOUT_RULE.get(node.kind, 'it has no rule')}")
            if arithmetic not in FLOATING:  # it rounds its inputs to integers
                return []
            if self.graph.operations()[index].typing.wants_io_type:  # its fast kernels need operands of one type
                pairs = zip(gradients, node.outputs, strict=True)
                gradients = [None if each is None else self.cast(each, self.gradient_type(y)) for each, y in pairs]
            through = partial(self._through, start, [x for x in node.inputs if x in wanted], arithmetic)
            shared = {field.name: getattr(self, field.name) for field in fields(Declaring)}
            backward = Backward(**shared, index=index, asked=asked, wanted=wanted, through=through)
            shares = [
                (x, share if isinstance(share, Part) else Part(self._fitted(share, x.shape)))
                for x, share in RULES[node.kind](backward, *gradients)
                if x in wanted
            ]
            uses = Counter(share.gradient for _, share in shares)
            uses.update([x for new in nodes_leading_to(self.graph.nodes[start:], uses) for x in new.inputs])
            return [(x, share._replace(gradient=self._rounded(share.gradient, x, uses))) for x, share in shares]

    def _through(
        self, start: int, inputs: list[Tensor], arithmetic: DataType_t, seeded: Iterable[tuple[Tensor, Tensor | None]]
    ) -> Gradients:
        pairs = [(y, self._fitted(gradient, y.shape)) for y, gradient in seeded if gradient is not None]
        self._settle(start, arithmetic, None)
        return self._propagated(range(start, len(self.graph.nodes)), inputs, pairs)

    # Gradients of one tensor

    def _total(self, x: Tensor, shares: Sequence[Part]) -> Tensor:
        with self._declaring_for(x):
            summands = [share.gradient for share in shares if share.gradient.shape == x.shape]
            parts = sorted((each for each in shares if each.gradient.shape != x.shape), key=attrgetter("axis", "start"))
            while parts:
                summands.append(self._joined(x, parts))
            return reduce(add, summands).set_data_type(self.gradient_type(x)) if len(summands) > 1 else summands[0]

    def _joined(self, x: Tensor, parts: list[Part]) -> Tensor:
        """Takes parts that do not overlap out of a sorted list, and concatenates them, with zeros in the gaps."""
        axis, end, pieces, others = parts[0].axis, 0, list[Tensor](), []

        def zeros(size: int) -> list[Tensor]:
            return [self.full(resized(x.shape, axis, size), 0.0, self.gradient_type(x))] if size else []

        for part in parts:
            if part.axis == axis and part.start >= end:
                pieces += *zeros(part.start - end), part.gradient
                end = part.start + part.gradient.shape[axis]
            else:
                others.append(part)
        parts[:] = others
        return self.concatenate(pieces + zeros(x.shape[axis] - end), axis).set_data_type(self.gradient_type(x))

    def _fitted(self, gradient: Tensor, dims: Dims) -> Tensor:
        """Sums a gradient over the axes along which its tensor was broadcast, and repeats it along the reduced ones."""
        if gradient.shape == dims:
            return gradient
        whole = broadcast_dims(gradient.shape, dims)
        own = ((1,) * len(whole) + dims)[-gradient.ndim :]
        if axes := [axis for axis, size in enumerate(gradient.shape) if own[axis] == 1 and size != 1]:
            gradient = gradient.sum(axes, keepdims=True)
        if gradient.ndim > len(dims):
            gradient = gradient.reshape(gradient.shape[-len(dims) :])
        return gradient if gradient.shape == dims else self.graph.add_operator("broadcast", [gradient], dim=dims)

    def _full_like(self, x: Tensor, number: Tensor | float) -> Tensor:
        return self.full(x.shape, number, self.gradient_type(x))

    # Types

    def _find_narrowed(self) -> None:
        """The results of products of 16 bits, and their views: rounding those gradients early spares a kernel."""
        for node, op in zip(self.graph.nodes, self.graph.operations(), strict=True):
            known = self.types if op.typing.wants_io_type else self.narrowed if op.typing.passes_io_type else {}
            dtypes = {known.get(x) for x in node.inputs[: op.typing.io_inputs]}
            if len(dtypes) == 1 and (dtype := dtypes.pop()) in SIXTEEN_BIT:
                self.narrowed |= {y: dtype for port, y in enumerate(node.outputs) if port not in op.typing.unrounded}

    def _rounded(self, gradient: Tensor, x: Tensor, uses: Counter[Tensor]) -> Tensor:
        """A share in x's gradient, in that one's type. Copying it to a wider type would gain nothing, so that waits."""
        dtype, source = self.gradient_type(x), gradient
        while source not in self.types and uses[source] == 1 and (node := self.graph.producer(source)):
            if node.kind not in VIEWS:
                source.set_data_type(dtype)  # nothing else reads it, so it can be written in that type at once
                return gradient
            source = node.inputs[0]
        is_narrow = source in self.types and self.types[source] in (dtype, *_NARROWER.get(dtype, ()))
        return gradient if is_narrow else self.cast(gradient, dtype)

    def _declaring_for(self, x: Tensor) -> AbstractContextManager[int]:
        return self._declaring(f"{x.name}::grad", TYPES[self.types[x]].arithmetic, None)

    @contextmanager
    def _declaring(self, name: str, arithmetic: DataType_t, allows_tf32: bool | None) -> Iterator[int]:
        """Names the nodes that are declared within, and then settles them. Gives the index of the first."""
        start, outer, self.graph.prefix = len(self.graph.nodes), self.graph.prefix, f"{name}::"
        try:
            yield start
        finally:
            self.graph.prefix = outer
        self._settle(start, arithmetic, allows_tf32)

    def _settle(self, start: int, arithmetic: DataType_t, allows_tf32: bool | None) -> None:
        """States the types of new nodes, as the graph's defaults are meant for its forward pass."""
        operations = self.graph.operations()[start:]
        for index, (node, op) in enumerate(zip(self.graph.nodes[start:], operations, strict=True), start):
            if index in self.computes:
                continue
            types = [self.types.setdefault(x, x.data_type) for x in node.inputs]  # a new constant states its own
            if (compute := node.attributes.compute_data_type) is DataType_t.NOT_SET:
                compute = TYPES[op.compute_type(types, None)].arithmetic
                node.attributes.compute_data_type = compute = arithmetic if compute in FLOATING else compute
            if allows_tf32 is not None:
                node.attributes.allow_tf32 = allows_tf32
            self.computes[index], op = compute, op.computed_in(compute)
            for port, y in enumerate(node.outputs):
                if y.data_type is DataType_t.NOT_SET:
                    y.set_data_type(
                        op.fixed_type(port) or (types[0] if op.typing.repeats else TYPES[compute].arithmetic)
                    )
                self.types[y] = y.data_type
