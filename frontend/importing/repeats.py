"""Remembers what expanded tensors were made from, so that readers can take the smaller tensor and copy nothing."""

from frontend.ir.layout import Dims

from .model_tensor import ModelTensor


class Repeats:
    def __init__(self) -> None:
        self._unexpanded: dict[ModelTensor, ModelTensor] = {}
        self._grouped: dict[ModelTensor, ModelTensor] = {}

    def expanded(self, x: ModelTensor, shape: Dims) -> ModelTensor:
        if x.shape == shape:
            return x
        y = x.expanded(shape)
        self._unexpanded[y] = x.reshaped((1,) * (y.rank - x.rank) + x.shape)
        return y

    def unexpanded(self, x: ModelTensor) -> ModelTensor:
        """A tensor of the same rank that broadcasts to x."""
        return self._unexpanded.get(x, x)

    def note_reshape(self, x: ModelTensor, y: ModelTensor) -> None:
        """`repeat_interleave` along axis 1 is a new axis 2, expanded and then merged into axis 1."""
        if x in self._unexpanded and x.rank > 2 and y.shape == (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]):
            if self._unexpanded[x].shape == (*x.shape[:2], 1, *x.shape[3:]):
                self._grouped[y] = self._unexpanded[x].reshaped(x.shape[:2] + x.shape[3:])

    def grouped(self, x: ModelTensor) -> ModelTensor:
        """A tensor that gives x if each entry of its axis 1 is repeated, like the keys' heads in grouped attention."""
        return self._grouped.get(x, x)
