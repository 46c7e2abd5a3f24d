"""Rewrites the `_foreach_` operators of PyTorch's optimizers as one operator for each tensor.

The whole update of a parameter then fuses into one kernel, instead of passing over memory for each operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _scaled(function: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return function(x, a, b, value=value)


def _add(x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    """PyTorch recompiles for each new `alpha`, such as a learning rate, but takes a factor of `mul` as an input."""
    if isinstance(alpha, torch.SymFloat) and isinstance(y, Tensor):
        return (x + y.to(torch.promote_types(y.dtype, torch.float32)) * alpha).to(torch.result_type(x, y))
    return torch.add(x, y, alpha=alpha)


# By its name after `_foreach_`, what an operator does to each tensor.
_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in "sub mul div pow neg abs sign sqrt rsqrt reciprocal exp lerp".split()},
    **dict.fromkeys(["maximum", "clamp_min"], torch.clamp_min),
    **dict.fromkeys(["minimum", "clamp_max"], torch.clamp_max),
    "add": _add,
    "addcmul": partial(_scaled, torch.addcmul),
    "addcdiv": partial(_scaled, torch.addcdiv),
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "copy": _aten.copy.default,
    "zero": torch.zeros_like,
}
# These take one tensor on the host that holds a factor for each tensor of the lists.
_LEFT_WHOLE = (_aten._foreach_addcmul.Tensor, _aten._foreach_addcdiv.Tensor)


def _mapped(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
    """A list has an argument for each call, and anything else is shared."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    lists = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*each, **keywords) for each in zip(*lists, strict=True)]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    overload: partial(_mapped, function)
    for name, function in _FOR_EACH.items()
    for packet in [getattr(_aten, f"_foreach_{name}")]
    for overload in map(partial(getattr, packet), packet.overloads())
    if not overload._schema.is_mutable and overload not in _LEFT_WHOLE
}
