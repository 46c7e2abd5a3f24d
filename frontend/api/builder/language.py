"""The operations of language models: rotary embedding, causal convolution, cross entropy and sampling."""

from frontend.declaration.attributes import Ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.ops.language.causal_conv1d import Causal_conv1d_attributes
from frontend.ops.language.cross_entropy import Cross_entropy_attributes
from frontend.ops.language.linear_cross_entropy import Linear_cross_entropy_attributes
from frontend.ops.language.rope import Rope_attributes
from frontend.ops.language.sample import Sample_attributes

from .core import Core, MaybeTensor, or_default


class Language(Core):
    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, attributes: Rope_attributes | None = None) -> Tensor:
        """Turns pairs of elements along x's last axis. cos and sin have one column for each pair, and broadcast."""
        return self._node("rope", attributes, [x, cos, sin])

    def rope_backward(self, dy: Tensor, cos: Tensor, sin: Tensor, attributes: Rope_attributes | None = None) -> Tensor:
        """The gradient of rope's x."""
        return self._node("rope_backward", attributes, [dy, cos, sin], "DX")

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, attributes: Causal_conv1d_attributes | None = None
    ) -> Tensor:
        """Filters each channel over its present and past positions. The weight's last column is for the present."""
        return self._node("causal_conv1d", attributes, [x, weight, *_optional(bias)])

    def causal_conv1d_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        attributes: Causal_conv1d_attributes | None = None,
    ) -> tuple[Tensor, Tensor, MaybeTensor]:
        """Returns the gradients of x, of the weight and of the bias, which is None if the bias is."""
        inputs, ports = [dy, x, weight, *_optional(bias)], ["DX", "DWEIGHT", "DBIAS"]
        dx, dweight, *dbias = self._nodes("causal_conv1d_backward", attributes, inputs, ports[: len(inputs) - 1])
        return dx, dweight, dbias[0] if dbias else None

    def causal_conv1d_update(
        self,
        x: Tensor,
        state: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        attributes: Causal_conv1d_attributes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Continues from a state, which holds the latest columns of x. Returns the result and the next state."""
        inputs = [x, state, weight, *_optional(bias)]
        y, following = self._nodes("causal_conv1d_update", attributes, inputs, ["Y", "NEXT_STATE"])
        return y, following

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, attributes: Cross_entropy_attributes | None = None
    ) -> Tensor:
        """The loss of logits (..., classes) for labels (...). A label that is no class, and not ignored, gives NaN."""
        return self._node("cross_entropy", attributes, [logits, labels], "LOSS")

    def cross_entropy_backward(
        self, dloss: Tensor | float, logits: Tensor, labels: Tensor, attributes: Cross_entropy_attributes | None = None
    ) -> Tensor:
        """The gradient of the logits. That of the loss may be a number."""
        return self._node("cross_entropy_backward", attributes, [self.declaration.operand(dloss), logits, labels], "DX")

    def linear_cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        attributes: Linear_cross_entropy_attributes | None = None,
        dloss: Tensor | float | None = None,
    ) -> tuple[Tensor, MaybeTensor, MaybeTensor, MaybeTensor]:
        """The cross entropy of `x @ weight.T + bias`, in bounded memory.

        Returns the loss, and the gradients of x, of the weight and of the bias. Those are None without `dloss`.
        """
        attributes = or_default(attributes, Linear_cross_entropy_attributes, "linear_cross_entropy")
        operands = dict(x=x, weight=weight, labels=labels) | ({} if bias is None else dict(bias=bias))
        outputs = ("LOSS", "DX", "DWEIGHT", "DBIAS")[: 1 if dloss is None else len(operands)]
        operands |= {} if dloss is None else dict(dloss=self.declaration.operand(dloss))
        ports = Ports(tuple(operands), outputs)
        loss, *gradients = self.declaration.add_node("linear_cross_entropy", attributes, [*operands.values()], ports)
        dx, dweight, dbias = [*gradients, None, None, None][:3]
        return loss, dx, dweight, dbias

    def sample(
        self, logits: Tensor, seed: Tensor | int, offset: Tensor | int, attributes: Sample_attributes | None = None
    ) -> Tensor:
        """Draws an index along the last axis, which stays with size 1. Each offset gives independent draws."""
        return self._node("sample", attributes, [logits, *map(self.declaration.operand, (seed, offset))], "Index")


def _optional(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor]
