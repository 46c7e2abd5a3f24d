"""The operations that move elements: views, padding, gathers, scatters and resampling."""

from collections.abc import Sequence

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError
from frontend.ops.broadcast import Broadcast_attributes
from frontend.ops.gather import Gather_attributes, Index_attributes
from frontend.ops.pad import Pad_attributes
from frontend.ops.resample.api import Resample_attributes
from frontend.ops.scatter import Index_put_attributes, Scatter_attributes
from frontend.ops.views import Concatenate_attributes, Reshape_attributes, Slice_attributes, Transpose_attributes

from .core import Core, MaybeTensor


class Indexing(Core):
    def reshape(self, x: Tensor, attributes: Reshape_attributes) -> Tensor:
        """The same elements in the same row-major order, with other dimensions."""
        y = self._node("reshape", attributes, [x])
        return y.set_stride(attributes.stride) if attributes.stride else y

    def slice(self, x: Tensor, attributes: Slice_attributes) -> Tensor:
        """A part of x. `x[..., 1:9:2]` is the short way."""
        return self._node("slice", attributes, [x])

    def transpose(self, x: Tensor, attributes: Transpose_attributes) -> Tensor:
        """x with its axes in another order."""
        return self._node("transpose", attributes, [x])

    def broadcast(self, x: Tensor, attributes: Broadcast_attributes) -> Tensor:
        """x repeated along its axes of size 1. Pointwise operations need none, as they broadcast by themselves."""
        return self._node("broadcast", attributes, [x])

    def concatenate(self, inputs: Sequence[Tensor], attributes: Concatenate_attributes) -> Tensor:
        """Joins tensors along one axis. Their producers write straight into the result."""
        return self._node("concatenate", attributes, _listed(inputs, "concatenate"))

    def pad(self, x: Tensor, attributes: Pad_attributes) -> Tensor:
        """x with more elements around its last axes."""
        return self._node("pad", attributes, [x])

    def gather(self, data: Tensor, indices: Tensor, attributes: Gather_attributes | None = None) -> Tensor:
        """Selects along one axis, as NumPy's `take` does: the axes of the indices replace that axis."""
        return self._node("gather", attributes, [data, indices])

    def gather_backward(self, dy: Tensor, indices: Tensor, attributes: Gather_attributes | None = None) -> Tensor:
        """The gradient of gather's data. Call `set_dim` on the result, with the data's dimensions."""
        return self._node("gather_backward", attributes, [dy, indices], "DX")

    def gather_elements(self, data: Tensor, indices: Tensor, attributes: Gather_attributes | None = None) -> Tensor:
        """One element for each index, as in torch.gather: on axis 1, `data[i, indices[i, j]]`."""
        return self._node("gather_elements", attributes, [data, indices])

    def index(self, data: Tensor, indices: Sequence[Tensor], attributes: Index_attributes | None = None) -> Tensor:
        """NumPy's `data[i, j]`, for index tensors that broadcast together."""
        return self._node("index", attributes, [data, *_listed(indices, "index")])

    def scatter(
        self, data: Tensor, indices: Tensor, updates: Tensor | float, attributes: Scatter_attributes | None = None
    ) -> Tensor:
        """The data, with updates at the elements that `gather` would read."""
        return self._node("scatter", attributes, [data, indices, self.declaration.operand(updates)])

    def scatter_elements(
        self, data: Tensor, indices: Tensor, updates: Tensor | float, attributes: Scatter_attributes | None = None
    ) -> Tensor:
        """The data, with updates at the elements that `gather_elements` would read."""
        return self._node("scatter_elements", attributes, [data, indices, self.declaration.operand(updates)])

    def index_put(
        self,
        data: Tensor,
        indices: Sequence[Tensor],
        updates: Tensor | float,
        attributes: Index_put_attributes | None = None,
    ) -> Tensor:
        """The data, with updates at the elements that `index` would read."""
        inputs = [data, *_listed(indices, "index_put"), self.declaration.operand(updates)]
        return self._node("index_put", attributes, inputs)

    def resample(self, x: Tensor, attributes: Resample_attributes) -> tuple[Tensor, MaybeTensor]:
        """Returns the result and the index, which is None unless max pooling was asked for one."""
        has_index = isinstance(attributes, Resample_attributes) and attributes._has_index()
        y, *index = self._nodes("resample", attributes, [x], ["Y", "Index"][: 1 + has_index])
        return y, index[0] if index else None

    def resample_backward(
        self, dy: Tensor, x: Tensor, attributes: Resample_attributes, index: Tensor | None = None
    ) -> Tensor:
        """The gradient of resample's input. Only max pooling without an index reads x; otherwise it gives the shape."""
        inputs = [dy, x] if index is None else [dy, x, index]
        return self._node("resample_backward", attributes, inputs, "DX")


def _listed(tensors: Sequence[Tensor], method: str) -> Sequence[Tensor]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise FrontendError(f"{method} takes a list of one or more tensors")
    return tensors
