"""The grouped matmul of a mixture of experts."""

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import not_set
from frontend.ops.experts import Moe_grouped_matmul_attributes

from .core import Core


class Experts(Core):
    def moe_grouped_matmul(
        self,
        token: Tensor,
        weight: Tensor,
        first_token_offset: Tensor,
        token_index: Tensor | None = None,
        token_ks: Tensor | None = None,
        attributes: Moe_grouped_matmul_attributes | None = None,
        top_k_scores: Tensor | None = None,
    ) -> Tensor:
        """Multiplies each group of consecutive rows by its expert's weight. The offsets are read on the device."""
        optional = [token_index, token_ks, top_k_scores]
        routing = [each for each in optional if each is not None]
        if any(each is None for each in optional[: len(routing)]):
            raise not_set("token_ks needs token_index, and top_k_scores needs both")
        return self._node("moe_grouped_matmul", attributes, [token, weight, first_token_offset, *routing], "Output")

    def moe_grouped_matmul_bwd(
        self,
        doutput: Tensor,
        token: Tensor,
        first_token_offset: Tensor,
        attributes: Moe_grouped_matmul_attributes | None = None,
    ) -> Tensor:
        """The gradient of each group's weight. That of the tokens is a forward product with the weight transposed."""
        return self._node("moe_grouped_matmul_bwd", attributes, [doutput, token, first_token_offset], "DWeight")
