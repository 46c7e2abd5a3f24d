"""GridSample, as a weighted sum of gathers."""

from functools import reduce
from itertools import product
from operator import add, mul

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError, bad_shape
from frontend.ir.dtypes import TYPES

from .dtypes import INT64
from .indexing import indexed, positions
from .model_tensor import ModelTensor
from .operators import choice, operator

_CUBIC = -0.75  # the free parameter of Keys's kernel


@operator("GridSample")
def grid_sample(
    x: ModelTensor, grid: ModelTensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> ModelTensor:
    mode = choice("mode", mode, ["nearest", "linear", "cubic", "bilinear", "bicubic"]).removeprefix("bi")
    choice("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    if x.rank < 3 or grid.shape != (x.shape[0], *grid.shape[1 : x.rank - 1], x.rank - 2) or 0 in x.shape[2:]:
        raise bad_shape(f"the grid {grid.shape} does not sample the input {x.shape}")
    if mode != "nearest" and not x.is_floating:
        raise GraphNotSupportedError(f"mode {mode!r} is not supported for {x.dtype.name}")
    if 0 in (shape := (*x.shape[:2], *grid.shape[1:-1])):
        return x.scope.filled(shape, 0, x.dtype)

    taps = []
    for back, size in enumerate(reversed(x.shape[2:])):
        unit = grid.sliced(grid.rank - 1, back, back + 1).reshaped([shape[0], 1, *shape[2:]])
        unit = unit.held_in(TYPES[unit.held].arithmetic) + 1
        coordinate = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        taps.append(
            [(_padded(at, size, padding_mode, align_corners), weight) for at, weight in _taps(coordinate, mode)]
        )
    terms = []
    for corner in product(*reversed(taps)):
        pixels = indexed(x, [positions(x, 0), positions(x, 1), *(at for at, _ in corner)])
        terms.append(reduce(mul, (weight for _, weight in corner if weight), pixels))
    return reduce(add, terms)


def _taps(coordinate: ModelTensor, mode: str) -> list[tuple[ModelTensor, ModelTensor | None]]:
    """The pixels around a coordinate along one axis, with their weights."""
    if mode == "nearest":
        return [(coordinate.map("round"), None)]
    below = coordinate.map("floor")
    t, rest = coordinate - below, below + 1 - coordinate
    if mode == "linear":
        return [(below, rest), (below + 1, t)]
    near_below, near_above = (((d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1) for d in (t, rest))
    weights = [t * rest * rest * _CUBIC, near_below, near_above, rest * t * t * _CUBIC]
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def _padded(at: ModelTensor, size: int, padding_mode: str, align_corners: int) -> ModelTensor:
    """The index of the pixel that stands in for a position. For zeros it is out of range."""
    if padding_mode == "reflection" and size > 1:
        # The mirrors lie on the outermost pixels' centres, or else on their edges.
        period = 2 * size - 2 if align_corners else 2 * size
        at = at.map("remainder", period)
        at = at.map("min", at.lift(2 * size - (2 if align_corners else 1)) - at)
    at = (at < 0).select(at.lift(size), at) if padding_mode == "zeros" else at.map("max", 0).map("min", size - 1)
    return at.held_in(DataType_t.INT32).retyped(INT64)
