"""Reductions, softmax and the norms. As in cuDNN, `inv_variance` is 1 / sqrt(variance + epsilon)."""

from collections.abc import Sequence
from typing import Any

from frontend.declaration.attributes import Ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import NormFwdPhase_t
from frontend.ops.norms import api as norms
from frontend.ops.reduction import Genstats_attributes, Reduction_attributes, Softmax_attributes

from .core import Core, MaybeTensor, or_default

Normalized = tuple[Tensor, MaybeTensor, MaybeTensor]  # the result, the mean and the inv_variance
Gradients = tuple[Tensor, Tensor, Tensor]  # of x, of the scale and of the bias
_STATISTICS, _RUNNING = ("MEAN", "INV_VARIANCE"), ("NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR")


class Norms(Core):
    def reduction(self, x: Tensor, attributes: Reduction_attributes) -> Tensor:
        """x with some axes reduced to size 1."""
        return self._node("reduction", attributes, [x])

    def genstats(self, x: Tensor, attributes: Genstats_attributes | None = None) -> tuple[Tensor, Tensor]:
        """Each channel's sum, and its sum of squares."""
        total, squares = self._nodes("genstats", attributes, [x], ["SUM", "SQ_SUM"])
        return total, squares

    def softmax(self, x: Tensor, attributes: Softmax_attributes | None = None) -> Tensor:
        """exp(x) over its sum along one axis, computed so that it cannot overflow."""
        return self._node("softmax", attributes, [x])

    def log_softmax(self, x: Tensor, attributes: Softmax_attributes | None = None) -> Tensor:
        """The logarithm of softmax, which stays accurate where that is tiny."""
        return self._node("log_softmax", attributes, [x])

    def layernorm(
        self, x: Tensor, scale: Tensor | None, bias: Tensor | None, attributes: norms.Layernorm_attributes | None = None
    ) -> Normalized:
        """Returns the result, the mean and the inv_variance."""
        return self._forward(attributes, norms.Layernorm_attributes, x, scale, bias)

    def adalayernorm(
        self,
        x: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        attributes: norms.AdaLayernorm_attributes | None = None,
    ) -> Normalized:
        """A layer norm whose scale and bias may differ from sample to sample."""
        return self._forward(attributes, norms.AdaLayernorm_attributes, x, scale, bias)

    def instancenorm(
        self,
        x: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        attributes: norms.Instancenorm_attributes | None = None,
    ) -> Normalized:
        """Returns the result, and the mean and inv_variance of each sample's channels."""
        return self._forward(attributes, norms.Instancenorm_attributes, x, scale, bias)

    def groupnorm(
        self, x: Tensor, scale: Tensor | None, bias: Tensor | None, attributes: norms.Groupnorm_attributes
    ) -> Normalized:
        """Returns the result, the mean and the inv_variance. The statistics are (batch, groups, 1, ...)."""
        return self._forward(attributes, norms.Groupnorm_attributes, x, scale, bias)

    def rmsnorm(
        self, x: Tensor, scale: Tensor | None, attributes: norms.Rmsnorm_attributes | None = None
    ) -> tuple[Tensor, MaybeTensor]:
        """Returns the result, and 1 / sqrt(mean square + epsilon)."""
        y, inverse = self._norm(attributes, norms.Rmsnorm_attributes, ["Y", "INV_VARIANCE"], x=x, scale=scale)
        return y, None if _is_inference(attributes) else inverse

    def batchnorm(
        self, x: Tensor, scale: Tensor | None, bias: Tensor | None, attributes: norms.Batchnorm_attributes | None = None
    ) -> tuple[Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor]:
        """Training. Returns the result, the mean, the inv_variance, and the next running mean and variance if any."""
        ports = ["Y", *_STATISTICS, *_running(attributes)]
        y, mean, inverse, *running = self._norm(
            attributes, norms.Batchnorm_attributes, ports, x=x, scale=scale, bias=bias
        )
        next_mean, next_variance = running or (None, None)
        return y, mean, inverse, next_mean, next_variance

    def batchnorm_inference(
        self,
        x: Tensor,
        mean: Tensor,
        inv_variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        attributes: norms.Batchnorm_inference_attributes | None = None,
    ) -> Tensor:
        """(x - mean) * inv_variance * scale + bias, with one of each for a channel."""
        operands = dict(x=x, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
        return self._norm(attributes, norms.Batchnorm_inference_attributes, ["Y"], optional=(), **operands)[0]

    def bn_finalize(
        self,
        sum: Tensor,
        sq_sum: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Tensor | float,
        accum_count: Tensor | int,
        attributes: norms.BN_finalize_attributes | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor]:
        """From genstats: the scale and bias that normalize x, then the statistics as `batchnorm` returns them."""
        ports = ["EQ_SCALE", "EQ_BIAS", *_STATISTICS, *_running(attributes)]
        operands = dict(total=sum, squares=sq_sum, scale=scale, bias=bias, epsilon=epsilon, count=accum_count)
        factor, shift, mean, inverse, *running = self._norm(
            attributes, norms.BN_finalize_attributes, ports, optional=(), **operands
        )
        next_mean, next_variance = running or (None, None)
        return factor, shift, mean, inverse, next_mean, next_variance

    def layernorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: norms.Layernorm_backward_attributes | None = None
    ) -> Gradients:
        """Returns the gradients of x, of the scale and of the bias."""
        return self._backward(attributes, norms.Layernorm_backward_attributes, dy, x, scale)

    def adalayernorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: norms.AdaLayernorm_backward_attributes | None = None
    ) -> Gradients:
        """Returns the gradients of x, of the scale and of the bias."""
        return self._backward(attributes, norms.AdaLayernorm_backward_attributes, dy, x, scale)

    def instancenorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: norms.Instancenorm_backward_attributes | None = None
    ) -> Gradients:
        """Returns the gradients of x, of the scale and of the bias."""
        return self._backward(attributes, norms.Instancenorm_backward_attributes, dy, x, scale)

    def groupnorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: norms.Groupnorm_backward_attributes
    ) -> Gradients:
        """Returns the gradients of x, of the scale and of the bias."""
        return self._backward(attributes, norms.Groupnorm_backward_attributes, dy, x, scale)

    def batchnorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: norms.Batchnorm_backward_attributes | None = None
    ) -> Gradients:
        """Returns the gradients of x, of the scale and of the bias."""
        return self._backward(attributes, norms.Batchnorm_backward_attributes, dy, x, scale)

    def rmsnorm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        scale: Tensor,
        inv_variance: Tensor | None,
        attributes: norms.Rmsnorm_backward_attributes | None = None,
    ) -> tuple[Tensor, Tensor, MaybeTensor]:
        """The gradient of the bias is None unless `has_dbias(True)` asks for it."""
        kind = norms.Rmsnorm_backward_attributes
        dx, dscale, dbias = self._backward(attributes, kind, dy, x, scale, inv_variance=inv_variance)
        return dx, dscale, dbias if attributes and attributes.wants_dbias else None

    def _forward(self, attributes: norms.Forward | None, kind: type, x: Tensor, scale: Any, bias: Any) -> Normalized:
        y, mean, inverse = self._norm(attributes, kind, ["Y", *_STATISTICS], x=x, scale=scale, bias=bias)
        return (y, None, None) if _is_inference(attributes) else (y, mean, inverse)

    def _backward(
        self, attributes: norms.Backward | None, kind: type, dy: Tensor, x: Tensor, scale: Tensor, **saved: Any
    ) -> Gradients:
        ports, operands = ["DX", "DSCALE", "DBIAS"], dict(x=x, dy=dy, scale=scale, **saved)
        dx, dscale, dbias = self._norm(attributes, kind, ports, optional=list(saved), **operands)
        return dx, dscale, dbias

    def _norm(
        self,
        attributes: norms.NormAttributes | None,
        kind: Any,
        ports: Sequence[str],
        optional: Sequence[str] = ("scale", "bias"),
        **given: Any,
    ) -> tuple[Tensor, ...]:
        attributes = or_default(attributes, kind, kind._label)
        operands = {name: tensor for name, tensor in given.items() if tensor is not None or name not in optional}
        operands |= {name: tensor for name, tensor in attributes._operands().items() if tensor is not None}
        inputs = list(map(self.declaration.operand, operands.values()))
        return self.declaration.add_node(kind._label, attributes, inputs, Ports(tuple(operands), tuple(ports)))


def _is_inference(attributes: norms.Forward | None) -> bool:
    return attributes is not None and attributes.forward_phase is NormFwdPhase_t.INFERENCE


def _running(attributes: norms.Running | None) -> Sequence[str]:
    return () if getattr(attributes, "running_mean", None) is None else _RUNNING
