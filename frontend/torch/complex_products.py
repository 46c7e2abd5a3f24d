"""Rewrites a product of complex tensors that is read as real numbers, as RoPE often is, in real arithmetic."""

from functools import cache
from typing import Any

import torch
from torch import fx

from .editing import CASTS, Add, adding_after, is_plain, replace, value_of

_aten = torch.ops.aten
_Parts = tuple[Any, Any]  # the real and the imaginary one, each a node or a number
_PRODUCTS = (_aten.mul.Tensor, _aten.mul.Scalar)
# These only move the elements of their first operand, so they apply to each part.
_MOVES = {
    getattr(_aten, name)
    for name in """view _unsafe_view squeeze unsqueeze expand slice select permute transpose t alias detach clone index
    index_select""".split()
}


def use_real_products(graph: fx.Graph) -> None:
    for view in graph.find_nodes(op="call_function", target=_aten.view_as_real.default):
        product = view.args[0]
        # With another reader, the product would be computed twice, and the view might have to alias it.
        if _is_product(product) and len(product.users) == 1:
            with adding_after(view) as add:
                replace(view, _interleaved(add, _parts(add, product), value_of(product).dim_order()))


def _is_product(node: fx.Node) -> bool:
    return node.target in _PRODUCTS and _is_complex(node) and any(map(_is_complex, node.args))


def _is_complex(x: Any) -> bool:
    """Products of 16-bit parts are left alone, as each step would round."""
    return isinstance(x, fx.Node) and is_plain(x) and value_of(x).dtype in (torch.complex64, torch.complex128)


def _is_real_number(x: fx.Node) -> bool:
    return is_plain(x) and value_of(x).is_floating_point() and not value_of(x).dim()


def _parts(add: Add, product: fx.Node) -> _Parts:
    @cache
    def of(z: Any) -> _Parts:
        if not isinstance(z, fx.Node):
            return z.real, z.imag
        if not (torch.is_tensor(value_of(z)) and value_of(z).is_complex()):
            return z, 0.0  # PyTorch multiplies by this zero too, which makes NaN of an infinity
        if _is_product(z):
            return _product(add, *map(of, sorted(z.args, key=_is_complex, reverse=True)))
        if z.target is _aten.polar.default:
            radius, angle = z.args
            cosine, sine = add(_aten.cos.default, angle), add(_aten.sin.default, angle)
            return add(_aten.mul.Tensor, radius, cosine), add(_aten.mul.Tensor, radius, sine)
        if z.target in CASTS and _is_real_number(z.args[0]) and _is_complex(z):  # such as a float that changes
            placement = {"dtype": value_of(z).dtype.to_real(), "device": value_of(z).device}
            return add(_aten._to_copy.default, z.args[0], **placement), add(_aten.full.default, [], 0, **placement)
        if z.target is _aten._conj.default:
            return of(z.args[0])[0], add(_aten.neg.default, of(z.args[0])[1])
        if getattr(z.target, "overloadpacket", None) in _MOVES and z.target is not _aten.view.dtype and is_plain(z):
            real, imaginary = (_moved(add, z, part) for part in of(z.args[0]))
            return real, imaginary
        if z.target is _aten.cat.default and all(map(_is_complex, z.args[0])):
            real, imaginary = (add(z.target, list(each), *z.args[1:]) for each in zip(*map(of, z.args[0]), strict=True))
            return real, imaginary
        if z.target is _aten.view_as_complex.default:
            pairs = z.args[0]
        else:
            pairs = add(_aten.view_as_real.default, add(_aten.clone.default, z) if value_of(z).is_conj() else z)
        return add(_aten.select.int, pairs, -1, 0), add(_aten.select.int, pairs, -1, 1)

    return of(product)


def _moved(add: Add, move: fx.Node, part: fx.Node) -> fx.Node:
    """A part may have other strides than the complex tensor, which a view might not suit."""
    if move.target in (_aten.view.default, _aten._unsafe_view.default):
        part = add(_aten.clone.default, part, memory_format=torch.contiguous_format)
    return add(move.target, part, *move.args[1:], **move.kwargs)


def _product(add: Add, x: _Parts, y: _Parts) -> _Parts:
    ac, ad, bc, bd = (add(_aten.mul.Tensor, first, second) for first in x for second in y)
    return add(_aten.sub.Tensor, ac, bd), add(_aten.add.Tensor, ad, bc)


def _interleaved(add: Add, parts: _Parts, order: tuple[int, ...]) -> fx.Node:
    """The parts along a new last axis. The other axes lie in memory in this order."""
    columns = [add(_aten.unsqueeze.default, add(_aten.permute.default, part, list(order)), -1) for part in parts]
    pairs = add(_aten.clone.default, add(_aten.cat.default, columns, -1), memory_format=torch.contiguous_format)
    return add(_aten.permute.default, pairs, [*map(order.index, range(len(order))), len(order)])
