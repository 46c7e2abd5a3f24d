"""The gradient rules of the norms. The result's is the fused backward operation; the others follow from formulas."""

from collections.abc import Mapping

from frontend.declaration.backward import SECOND_ORDER, Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir.sizes import using_examples
from frontend.ops.composite import Term

from .api import batch_norm
from .formulas import Norm

_FUSED = ("layernorm", "adalayernorm", "instancenorm", "groupnorm", "rmsnorm", "batchnorm")


@gradient_of(*_FUSED)
def _norm_gradient(node: Backward, dy: Tensor | None, *others: Tensor | None) -> Gradients:
    given = node.named_inputs
    with using_examples():
        norm = node.attributes._norm(Term.trial(given["x"].shape), _trial(given.get("scale")))
    if dy is not None and given["epsilon"] not in node.wanted:
        yield from _fused(node, norm, dy)
        dy = None
    if any(gradient is not None for gradient in (dy, *others)):
        yield from node.through(zip(_written_out(node, norm), (dy, *others), strict=True))


def _fused(node: Backward, norm: Norm, dy: Tensor) -> Gradients:
    given = node.named_inputs
    x, scale, bias = given["x"], given.get("scale"), given.get("bias")
    ones = node.full((1,) if bias is None else bias.shape, 1.0, node.arithmetic)
    inputs = {"x": x, "dy": dy, "scale": ones if scale is None else scale, "epsilon": given["epsilon"]}
    # Statistics that the forward pass rounds are computed again.
    statistics = dict(zip(node.declared.ports.outputs[1 : 2 + norm.is_centered], node.outputs[1:], strict=False))
    if all(node.types[tensor] is node.arithmetic for tensor in statistics.values()):
        inputs |= {port.lower(): node.saved(port, node.arithmetic) for port in statistics}
    axes = {"axes": norm.axes} if hasattr(node.attributes, "axes") else {}
    dx, dscale, dbias = node.add_several(f"{node.declared.kind}_backward", inputs, ["DX", "DSCALE", "DBIAS"], **axes)
    yield x, dx
    if scale is not None:
        yield scale, dscale
    if bias is not None and bias.shape == dbias.shape:
        yield bias, dbias
    elif bias is not None:
        yield from node.through([(_parameter(norm, bias), dy)])


def _written_out(node: Backward, norm: Norm) -> list[Tensor]:
    """The node's outputs, from simpler operations."""
    given = node.named_inputs
    x = given["x"]
    rows, axes = (x.reshape(x.shape[0], norm.groups, norm.size), (2,)) if norm.groups else (x, norm.axes)
    mean = rows.mean(axes, keepdims=True)
    centered = rows - mean if norm.is_centered else rows
    variance = (centered * centered).mean(axes, keepdims=True)
    inverse = node.map(Mode.RSQRT, variance + given["epsilon"].reshape(1))
    y = (centered * inverse).reshape(x.shape)
    y = y * _parameter(norm, given["scale"]) if "scale" in given else y
    y = y + _parameter(norm, given["bias"]) if "bias" in given else y
    statistics = [each.reshape(norm.statistics_dims) for each in (mean, inverse)[not norm.is_centered :]]
    return [y, *statistics, *_next_running(node, given, mean, variance, norm.size)]


@gradient_of("batchnorm_inference")
def _inference_gradient(node: Backward, dy: Tensor) -> Gradients:
    x, mean, inverse, scale, bias = node.inputs
    norm = batch_norm(Term.trial(x.shape))
    mean, inverse = mean.reshape(norm.statistics_dims), inverse.reshape(norm.statistics_dims)
    return node.through([((x - mean) * inverse * _parameter(norm, scale) + _parameter(norm, bias), dy)])


@gradient_of("bn_finalize")
def _finalize_gradient(node: Backward, *gradients: Tensor | None) -> Gradients:
    given = node.named_inputs
    norm, count = batch_norm(Term.trial(given["total"].shape)), given["count"]
    mean, square = (
        node.map(Mode.DIV, given[name].reshape(norm.statistics_dims), count, compute_data_type=node.arithmetic)
        for name in ("total", "squares")
    )
    variance = square - mean * mean
    variance = node.where(variance >= 0, variance)
    inverse = node.map(Mode.RSQRT, variance + given["epsilon"])
    factor = inverse * _parameter(norm, given["scale"])
    results = [factor, _parameter(norm, given["bias"]) - mean * factor, mean, inverse]
    return node.through(zip([*results, *_next_running(node, given, mean, variance, count)], gradients, strict=True))


def _next_running(
    node: Backward, given: Mapping[str, Tensor], mean: Tensor, variance: Tensor, count: Tensor | int
) -> list[Tensor]:
    if "momentum" not in given:
        return []
    unbiased = variance * count / node.map(Mode.MAX, count - 1, 1)
    pairs = (given["running_mean"], mean), (given["running_variance"], unbiased)
    return [(new.reshape(old.shape) - old) * given["momentum"].reshape(1) + old for old, new in pairs]


def _parameter(norm: Norm, tensor: Tensor) -> Tensor:
    with using_examples():
        dims = norm.parameter(Term.trial(tensor.shape)).dims
    return tensor.reshape(dims)


def _trial(tensor: Tensor | None) -> Term | None:
    return None if tensor is None else Term.trial(tensor.shape)


no_gradient(*(f"{kind}_backward" for kind in _FUSED), reason=SECOND_ORDER)
