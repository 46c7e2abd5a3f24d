"""A pygraph's norms. Each returns a list, in which the statistics are None for INFERENCE.

An `adaptive` norm has a scale and a bias for each sample.
"""

from collections.abc import Sequence
from typing import Any

import frontend as fe
from frontend.declaration.kinds import KINDS
from frontend.errors import GraphNotSupportedError

from . import enums
from .datatypes import DataType
from .declaring import Declaring, configured
from .enums import NodeType
from .nodes import operation
from .tensors import tensor, unwrapped

_Phase = enums.norm_forward_phase
_FORWARD, _BACKWARD = "Y mean inv_var", "DX DScale DBias"
_PHASE_LAST = "input scale bias epsilon norm_forward_phase adaptive"  # the order of 1.35


class Norms(Declaring):
    @operation(NodeType.LAYERNORM, _FORWARD, _PHASE_LAST)
    def layernorm(
        self,
        norm_forward_phase: _Phase,
        input: tensor,
        scale: tensor | None = None,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        kind, axes = "adalayernorm" if adaptive else "layernorm", _axes(input, scale, adaptive)
        attributes = _forward(kind, norm_forward_phase, compute_data_type, name, epsilon=epsilon, axes=axes)
        return self._norm(kind, attributes, input, scale, bias)

    @operation(NodeType.INSTANCENORM, _FORWARD, _PHASE_LAST)
    def instancenorm(
        self,
        norm_forward_phase: _Phase,
        input: tensor,
        scale: tensor | None = None,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        kind, axes = ("adalayernorm", _spatial(input)) if adaptive else ("instancenorm", None)
        attributes = _forward(kind, norm_forward_phase, compute_data_type, name, epsilon=epsilon, axes=axes)
        return self._norm(kind, attributes, input, scale, bias)

    @operation(NodeType.ADALAYERNORM, _FORWARD, _PHASE_LAST.removesuffix(" adaptive"))
    def adalayernorm(
        self,
        norm_forward_phase: _Phase,
        input: tensor,
        scale: tensor | None = None,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        attributes = _forward("adalayernorm", norm_forward_phase, compute_data_type, name, epsilon=epsilon)
        return self._norm("adalayernorm", attributes, input, scale, bias)

    @operation(NodeType.COMPOSITE, _FORWARD)
    def groupnorm(
        self,
        norm_forward_phase: _Phase,
        input: tensor,
        scale: tensor | None,
        bias: tensor | None,
        epsilon: tensor | None,
        groups: int,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        attributes = _forward("groupnorm", norm_forward_phase, compute_data_type, name, epsilon=epsilon, groups=groups)
        return self._norm("groupnorm", attributes, input, scale, bias)

    @operation(NodeType.RMSNORM, "Y inv_var", _PHASE_LAST)
    def rmsnorm(
        self,
        norm_forward_phase: _Phase,
        input: tensor,
        scale: tensor | None = None,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        settings = dict(epsilon=epsilon, bias=bias, axes=_axes(input, scale, adaptive))
        attributes = _forward("rmsnorm", norm_forward_phase, compute_data_type, name, **settings)
        return self._norm("rmsnorm", attributes, input, scale)

    @operation(NodeType.BATCHNORM, f"{_FORWARD} next_running_mean next_running_var")
    def batchnorm(
        self,
        input: tensor,
        scale: tensor | None = None,
        bias: tensor | None = None,
        in_running_mean: tensor | None = None,
        in_running_var: tensor | None = None,
        epsilon: tensor | None = None,
        momentum: tensor | None = None,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        _check_alone(peer_stats)
        attributes = configured(fe.Batchnorm_attributes(), compute_data_type, name, epsilon=epsilon)
        if in_running_mean or in_running_var:
            attributes.set_previous_running_stats(*map(unwrapped, (in_running_mean, in_running_var, momentum)))
        return self._norm("batchnorm", attributes, input, scale, bias)

    @operation(NodeType.BATCHNORM_INFERENCE, "Y")
    def batchnorm_inference(
        self,
        input: tensor,
        mean: tensor,
        inv_variance: tensor,
        scale: tensor,
        bias: tensor,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> tensor:
        attributes = configured(fe.Batchnorm_inference_attributes(), compute_data_type, name)
        arguments: list[Any] = [*map(unwrapped, (input, mean, inv_variance, scale, bias)), attributes]
        return self._wrapped(self._graph.batchnorm_inference(*arguments))

    @operation(NodeType.LAYERNORM_BWD, _BACKWARD)
    def layernorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor | None = None,
        mean: tensor | None = None,
        inv_variance: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        kind, axes = "adalayernorm_backward" if adaptive else "layernorm_backward", _axes(input, scale, adaptive)
        attributes = _backward(kind, mean, inv_variance, compute_data_type, name, axes=axes)
        return self._gradients(kind, attributes, grad, input, scale)

    @operation(NodeType.ADALAYERNORM_BWD, _BACKWARD)
    def adalayernorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        attributes = _backward("adalayernorm_backward", mean, inv_variance, compute_data_type, name)
        return self._norm("adalayernorm_backward", attributes, grad, input, scale)

    @operation(NodeType.INSTANCENORM_BWD, _BACKWARD, "grad input scale mean inv_variance adaptive")
    def instancenorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor | None = None,
        inv_variance: tensor | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        kind, axes = ("adalayernorm_backward", _spatial(input)) if adaptive else ("instancenorm_backward", None)
        attributes = _backward(kind, mean, inv_variance, compute_data_type, name, axes=axes)
        return self._norm(kind, attributes, grad, input, scale)

    @operation(NodeType.BATCHNORM_BWD, _BACKWARD)
    def batchnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: DataType = None,
        name: str = "",
    ) -> list[Any]:
        _check_alone(peer_stats)
        attributes = _backward("batchnorm_backward", mean, inv_variance, compute_data_type, name)
        return self._norm("batchnorm_backward", attributes, grad, input, scale)

    @operation(NodeType.RMSNORM_BWD, _BACKWARD, "grad input scale inv_variance has_dbias adaptive")
    def rmsnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor | None = None,
        inv_variance: tensor | None = None,
        has_dbias: bool = True,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        adaptive: bool = False,
    ) -> list[Any]:
        attributes = configured(
            fe.Rmsnorm_backward_attributes(), compute_data_type, name, axes=_axes(input, scale, adaptive)
        )
        return self._gradients("rmsnorm_backward", attributes.has_dbias(has_dbias), grad, input, scale, inv_variance)

    def _norm(self, kind: str, attributes: Any, *inputs: tensor | None) -> list[Any]:
        return self._all_wrapped(getattr(self._graph, kind)(*map(unwrapped, inputs), attributes))

    def _gradients(
        self, kind: str, attributes: Any, grad: tensor, x: tensor, scale: tensor | None, *saved: tensor | None
    ) -> list[Any]:
        """Without a scale, only x has a gradient."""
        if scale:
            return self._norm(kind, attributes, grad, x, scale, *saved)
        dx, *_ = getattr(self._graph, kind)(*map(unwrapped, (grad, x, 1.0, *saved)), attributes)
        return [self._wrapped(dx), None, None]


def _axes(x: tensor, scale: tensor | None, is_adaptive: bool) -> Sequence[int] | None:
    """The axes of a layer norm or an RMS norm, where the scale's shape does not tell them."""
    return [-1] if is_adaptive else None if scale else list(range(1, len(x.get_dim())))


def _spatial(x: tensor) -> Sequence[int]:
    return list(range(2, len(x.get_dim())))


def _forward(kind: str, phase: _Phase, compute_data_type: DataType, name: str, **settings: Any) -> Any:
    settings["forward_phase"] = enums.fluent(phase, fe.NormFwdPhase_t)
    return configured(KINDS[kind].attributes(), compute_data_type, name, **settings)


def _backward(
    kind: str, mean: tensor | None, inv_variance: tensor | None, compute_data_type: DataType, name: str, **settings: Any
) -> Any:
    attributes: Any = configured(KINDS[kind].attributes(), compute_data_type, name, **settings)
    return attributes.set_saved_mean_and_inv_variance(unwrapped(mean), unwrapped(inv_variance))


def _check_alone(peer_stats: Sequence[tensor]) -> None:
    if peer_stats:
        raise GraphNotSupportedError("peer_stats, for a batch norm across GPUs, is not supported")
