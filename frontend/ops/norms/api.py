"""The attributes of the norms. A formula takes its operands by name, so that the optional ones can be absent."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, InstanceOf

from frontend.declaration.attributes import Axes, Finite, Flag, NodeAttributes, Ports, Positive, Same, distinct_axes
from frontend.declaration.kinds import register_with_ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import NormFwdPhase_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation, Role
from frontend.ir.layout import Dims
from frontend.ops.composite import Composite, Term
from frontend.ops.reduction import all_but_channels

from .formulas import Norm, Statistics

_Tensor = InstanceOf[Tensor]


class NormAttributes(NodeAttributes):
    _label: ClassVar[str]
    _inputs: ClassVar[str]  # the names of all the inputs that the norm can take
    _outputs: ClassVar[str]  # the names of its formula's outputs, in order

    def _operands(self) -> dict[str, Tensor | float | None]:
        """The tensor operands that are set on the attributes."""
        return {}

    @abstractmethod
    def _formula(self, *arguments: Any, **terms: Any) -> list[Term]: ...


def operation(attributes: NormAttributes, inputs: Sequence[Dims], output: Dims | None, ports: Ports) -> Operation:
    def formula(*terms: Term) -> list[Term]:
        return attributes._formula(**dict(zip(ports.inputs, terms, strict=True)))

    return Composite.of(attributes._label, formula, inputs)


class _WithEpsilon(NormAttributes):
    epsilon: Annotated[Finite, Field(ge=0)] | _Tensor = 1e-5

    def set_epsilon(self: Same, epsilon: Tensor | float) -> Same:
        """Takes a number, or a tensor of one element. The default is 1e-5."""
        return self._set(epsilon=epsilon)

    def _operands(self) -> dict[str, Tensor | float | None]:
        return {"epsilon": self.epsilon}

    @abstractmethod
    def _norm(self, x: Term, scale: Term | None) -> Norm: ...


# Which elements are normalized together


class _Layer(_WithEpsilon):
    axes: Axes | None = None

    def set_axes(self: Same, axes: Sequence[int]) -> Same:
        """Sets the axes to normalize over. The default is those along which the scale varies, or else the last."""
        return self._set(axes=axes)

    def _norm(self, x: Term, scale: Term | None) -> Norm:
        if self.axes:
            return Norm(x, distinct_axes(self.axes, x.dims))
        dims = Norm(x, ()).parameter(scale).dims if scale else ()
        varying = [axis for axis, dim in enumerate(dims, len(x.dims) - len(dims)) if dim > 1]
        return Norm(x, tuple(filter(self._is_normalized, varying)) or (len(x.dims) - 1,))

    def _settled(self, inputs: Mapping[str, Dims]) -> Self:
        x, scale = (Term.trial(inputs[port]) if port in inputs else None for port in ("x", "scale"))
        assert x
        return self.model_copy(update={"axes": self._norm(x, scale).axes})

    def _is_normalized(self, axis: int) -> bool:
        return True


class _AdaLayer(_Layer):
    def _is_normalized(self, axis: int) -> bool:
        return axis > 0  # the scale varies with the sample too


class _Rms(_Layer):
    def _norm(self, x: Term, scale: Term | None) -> Norm:
        return replace(super()._norm(x, scale), is_centered=False)


class _Instance(_WithEpsilon):
    def _norm(self, x: Term, scale: Term | None) -> Norm:
        if len(x.dims) < 3:
            raise bad_shape(f"the input is {x.dims}, but must have a batch, channels and spatial dimensions")
        return Norm(x, tuple(range(2, len(x.dims))), per_channel=True)


class _Group(_Instance):
    groups: Positive | None = None

    def set_groups(self: Same, groups: int) -> Same:
        """Sets the number of equal groups that the channels form."""
        return self._set(groups=groups)

    def _norm(self, x: Term, scale: Term | None) -> Norm:
        norm = super()._norm(x, scale)
        if self.groups is None:
            raise not_set("there is no number of groups; call set_groups")
        if x.dims[1] % self.groups or not x.dims[1]:
            raise bad_shape(f"the {x.dims[1]} channels of {x.dims} do not make {self.groups} equal groups")
        return replace(norm, groups=self.groups)


class _Batch(_WithEpsilon):
    def _norm(self, x: Term, scale: Term | None) -> Norm:
        return batch_norm(x)


def batch_norm(x: Term) -> Norm:
    return Norm(x, all_but_channels(x.dims), per_channel=True)


# Forward and backward passes


class Forward(_WithEpsilon):
    _inputs = "x scale bias epsilon"
    _outputs = "Y MEAN INV_VARIANCE"
    forward_phase: NormFwdPhase_t = NormFwdPhase_t.NOT_SET

    def set_forward_phase(self: Same, phase: NormFwdPhase_t) -> Same:
        """With INFERENCE, the norm returns None for its statistics."""
        return self._set(forward_phase=phase)

    def _formula(self, x: Term, epsilon: Term, scale: Term | None = None, bias: Term | None = None) -> list[Term]:
        norm = self._norm(x, scale)
        statistics = norm.statistics(_number(epsilon, "epsilon"))
        return [norm.forward(statistics, scale, bias), *filter(None, statistics)]


class Backward(_WithEpsilon):
    _inputs = "x dy scale epsilon mean inv_variance"
    _outputs = "DX DSCALE DBIAS"
    mean: _Tensor | None = None
    inv_variance: _Tensor | None = None

    def set_saved_mean_and_inv_variance(self: Same, mean: Tensor, inv_variance: Tensor) -> Same:
        """Takes the forward pass's statistics. Without them they are computed again, with the epsilon set here."""
        return self._set(mean=mean, inv_variance=inv_variance)

    def _operands(self) -> dict[str, Tensor | float | None]:
        return super()._operands() | {"mean": self.mean, "inv_variance": self.inv_variance}

    def _formula(
        self, x: Term, dy: Term, scale: Term, epsilon: Term, mean: Term | None = None, inv_variance: Term | None = None
    ) -> list[Term]:
        norm = self._norm(x, scale)
        if inv_variance is None or (mean is None and norm.is_centered):
            return norm.backward(dy, norm.statistics(_number(epsilon, "epsilon")), scale)
        saved = Statistics(norm.statistic(mean) if mean and norm.is_centered else None, norm.statistic(inv_variance))
        return norm.backward(dy, saved, scale)


class Running(NormAttributes):
    running_mean: _Tensor | None = None
    running_variance: _Tensor | None = None
    momentum: Finite | _Tensor | None = None

    def set_previous_running_stats(self: Same, mean: Tensor, variance: Tensor, momentum: Tensor | float) -> Same:
        """The momentum is the weight of the new batch, as in PyTorch. The running variance is unbiased."""
        return self._set(running_mean=mean, running_variance=variance, momentum=momentum)

    def _operands(self) -> dict[str, Tensor | float | None]:
        running = {"running_mean": self.running_mean, "running_variance": self.running_variance}
        return super()._operands() | running | {"momentum": self.momentum}


def _next_running(
    norm: Norm, mean: Term, variance: Term, count: Term, running_mean: Term, running_variance: Term, momentum: Term
) -> list[Term]:
    def moved(previous: Term, new: Term) -> Term:
        old = norm.statistic(previous)
        if not norm.size:  # an empty batch leaves the running statistics unchanged
            return previous
        return ((new - old) * _number(momentum, "momentum") + old).reshaped(previous.dims)

    count = count.broadcast(variance.dims) if count.value.data is None else count
    return [moved(running_mean, mean), moved(running_variance, variance * count / (count - 1).map(Mode.MAX, 1))]


def _number(term: Term, name: str) -> Term:
    if prod(term.dims) != 1:
        raise bad_shape(f"{name} is {term.dims}, but must be one number")
    return term


class Layernorm_attributes(_Layer, Forward):
    """Normalizes over some axes, by default those along which the scale varies."""

    _label = "layernorm"


class Layernorm_backward_attributes(_Layer, Backward):
    """The attributes of `layernorm_backward`, which must repeat the settings of the forward pass."""

    _label = "layernorm_backward"


class AdaLayernorm_attributes(_AdaLayer, Forward):
    """The attributes of a layer norm whose default axes never include the batch."""

    _label = "adalayernorm"


class AdaLayernorm_backward_attributes(_AdaLayer, Backward):
    """The attributes of `adalayernorm_backward`, which must repeat the settings of the forward pass."""

    _label = "adalayernorm_backward"


class Instancenorm_attributes(_Instance, Forward):
    """Normalizes each channel of each sample over its spatial axes."""

    _label = "instancenorm"


class Instancenorm_backward_attributes(_Instance, Backward):
    """The attributes of `instancenorm_backward`, which must repeat the settings of the forward pass."""

    _label = "instancenorm_backward"


class Groupnorm_attributes(_Group, Forward):
    """Normalizes each group of channels of each sample. It needs `set_groups`."""

    _label = "groupnorm"


class Groupnorm_backward_attributes(_Group, Backward):
    """The attributes of `groupnorm_backward`, which must repeat the settings of the forward pass."""

    _label = "groupnorm_backward"


class Rmsnorm_attributes(_Rms, Forward):
    """Normalizes as a layer norm does, but subtracts no mean."""

    _label = "rmsnorm"
    _outputs = "Y INV_VARIANCE"
    bias: _Tensor | None = None

    def set_bias(self, bias: Tensor) -> Self:
        """Takes a tensor that is added after the scale."""
        return self._set(bias=bias)

    def _operands(self) -> dict[str, Tensor | float | None]:
        return super()._operands() | {"bias": self.bias}


class Rmsnorm_backward_attributes(_Rms, Backward):
    """The attributes of `rmsnorm_backward`, which must repeat the settings of the forward pass."""

    _label = "rmsnorm_backward"
    wants_dbias: Flag = False

    def has_dbias(self, has_dbias: bool) -> Self:
        """Asks for the gradient of the bias too."""
        return self._set(wants_dbias=has_dbias)


class Batchnorm_attributes(_Batch, Running):
    """Normalizes each channel over the batch and the spatial axes, with the batch's own statistics."""

    _label = "batchnorm"
    _inputs = "x scale bias epsilon running_mean running_variance momentum"
    _outputs = "Y MEAN INV_VARIANCE NEXT_RUNNING_MEAN NEXT_RUNNING_VAR"

    def _operands(self) -> dict[str, Tensor | float | None]:
        return _Batch._operands(self) | Running._operands(self)

    def _formula(
        self, x: Term, epsilon: Term, scale: Term | None = None, bias: Term | None = None, **running: Term
    ) -> list[Term]:
        norm = self._norm(x, scale)
        mean, variance = norm.moments()
        assert mean
        statistics = Statistics(mean, (variance + _number(epsilon, "epsilon")).map(Mode.RSQRT))
        following = _next_running(norm, mean, variance, x.lift(norm.size), **running) if running else []
        return [norm.forward(statistics, scale, bias), mean, statistics.inv_deviation, *following]


class Batchnorm_backward_attributes(_Batch, Backward):
    """The attributes of `batchnorm_backward`, which must repeat the settings of the forward pass."""

    _label = "batchnorm_backward"


class Batchnorm_inference_attributes(NormAttributes):
    """Normalizes each channel with statistics that are given."""

    _label = "batchnorm_inference"
    _inputs = "x mean inv_variance scale bias"
    _outputs = "Y"

    def _formula(self, x: Term, mean: Term, inv_variance: Term, scale: Term, bias: Term) -> list[Term]:
        norm = batch_norm(x)
        is_constant = all(term.value.role is Role.CONSTANT for term in (mean, inv_variance, scale, bias))
        mean, inv_variance = norm.statistic(mean), norm.statistic(inv_variance)
        scale, bias = norm.parameter(scale), norm.parameter(bias)
        if not is_constant:  # combining the parameters first would take a kernel of its own
            return [(x - mean) * inv_variance * scale + bias]
        factor = inv_variance * scale
        return [x * factor + (bias - mean * factor)]


class BN_finalize_attributes(Running):
    """Turns each channel's sum and sum of squares into a batch norm's scale and bias."""

    _label = "bn_finalize"
    _inputs = "total squares scale bias epsilon count running_mean running_variance momentum"
    _outputs = "EQ_SCALE EQ_BIAS MEAN INV_VARIANCE NEXT_RUNNING_MEAN NEXT_RUNNING_VAR"

    def _formula(
        self, total: Term, squares: Term, scale: Term, bias: Term, epsilon: Term, count: Term, **running: Term
    ) -> list[Term]:
        norm = batch_norm(total)
        mean = norm.statistic(total) / _number(count, "accum_count")
        variance = (norm.statistic(squares) / count - mean * mean).map(Mode.MAX, 0)
        inv_deviation = (variance + _number(epsilon, "epsilon")).map(Mode.RSQRT)
        factor = inv_deviation * norm.parameter(scale)
        following = _next_running(norm, mean, variance, count, **running) if running else []
        return [factor, norm.parameter(bias) - mean * factor, mean, inv_deviation, *following]


NORMS: tuple[type[NormAttributes], ...] = (
    Layernorm_attributes,
    Layernorm_backward_attributes,
    AdaLayernorm_attributes,
    AdaLayernorm_backward_attributes,
    Instancenorm_attributes,
    Instancenorm_backward_attributes,
    Groupnorm_attributes,
    Groupnorm_backward_attributes,
    Rmsnorm_attributes,
    Rmsnorm_backward_attributes,
    Batchnorm_attributes,
    Batchnorm_backward_attributes,
    Batchnorm_inference_attributes,
    BN_finalize_attributes,
)


for _norm in NORMS:
    register_with_ports(_norm._label, _norm, operation, _norm._inputs, _norm._outputs)
