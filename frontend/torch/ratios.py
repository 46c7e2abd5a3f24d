"""Has kernels compute a quotient of sizes that scales a tensor, as in resizing to a size that changes.

A named size is an integer, so the quotient as a Python float would pin both sizes.
"""

from operator import truediv
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .editing import adding_after, is_plain, replace, value_of

_aten = torch.ops.aten


def divide_sizes_in_kernels(graph: fx.Graph) -> None:
    for ratio in graph.find_nodes(op="call_function", target=truediv):
        if not _is_of_sizes(*fx.map_arg(ratio.args, value_of)):
            continue
        for product in list(ratio.users):
            x = product.args[0]
            # With 16-bit floats, PyTorch keeps a Python number in float32 but would round a tensor.
            if product.target is _aten.mul.Tensor and is_plain(x) and _is_wide(value_of(x).dtype):
                with adding_after(product) as add:
                    placement = {"dtype": value_of(x).dtype, "device": value_of(x).device}
                    scale = add(
                        _aten.div.Tensor, add(_aten.full.default, [], ratio.args[0], **placement), ratio.args[1]
                    )
                    replace(product, add(_aten.mul.Tensor, x, scale))
                if not product.users:  # it would still pin the sizes
                    graph.erase_node(product)


def _is_of_sizes(a: Any, b: Any) -> bool:
    """A divisor that may be 0 stays with Python, which raises."""
    return all(isinstance(each, int | torch.SymInt) for each in (a, b)) and statically_known_true(b > 0)


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.float64)
