"""The operations that depend on the order of elements along an axis: cumulative sums, sorting and searching."""

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.ops.scan import Cumsum_attributes
from frontend.ops.sort import Argmax_attributes, Sort_attributes, Topk_attributes

from .core import Core


class Ordering(Core):
    def cumsum(self, x: Tensor, attributes: Cumsum_attributes | None = None) -> Tensor:
        """The cumulative sums along an axis."""
        return self._node("cumsum", attributes, [x])

    def argmax(self, x: Tensor, attributes: Argmax_attributes | None = None) -> Tensor:
        """The index of the first greatest element along an axis, or of the first NaN."""
        return self._node("argmax", attributes, [x], "Index")

    def argmin(self, x: Tensor, attributes: Argmax_attributes | None = None) -> Tensor:
        """The index of the first least element along an axis, or of the first NaN."""
        return self._node("argmin", attributes, [x], "Index")

    def sort(self, x: Tensor, attributes: Sort_attributes | None = None) -> tuple[Tensor, Tensor]:
        """Returns the sorted elements and their indices. Equal elements keep their order."""
        values, indices = self._nodes("sort", attributes, [x], ["Y", "Index"])
        return values, indices

    def topk(self, x: Tensor, attributes: Topk_attributes) -> tuple[Tensor, Tensor]:
        """Returns the k greatest elements, in descending order, and their indices. The first of equal elements wins."""
        values, indices = self._nodes("topk", attributes, [x], ["Y", "Index"])
        return values, indices
