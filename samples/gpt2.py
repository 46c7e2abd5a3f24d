"""GPT-2 as two graphs: one reads the prompt, and one takes a token at a time from the cache of keys and values.

Run it with `python -m samples.gpt2 "Some text"`.
"""

import sys
from collections.abc import Mapping

import torch

import frontend as fe

MODEL, HEAD_SIZE = "openai-community/gpt2", 64
Tensor, Weights = fe.Tensor_attributes, Mapping[str, torch.Tensor]


class Step:
    """The graph for so many new tokens. Where they start is an input, so one graph serves every position."""

    def __init__(self, weights: Weights, caches: Weights, count: int) -> None:
        self.graph = graph = fe.Graph()
        self.arrays = {**weights, **caches}
        self.inputs = {name: graph.tensor_like(array, name) for name, array in self.arrays.items()}
        graph.set_io_data_type(self.inputs["wte.weight"].get_data_type())
        tokens = graph.tensor(Tensor(name="tokens", dim=[1, count], data_type=fe.DataType_t.INT64))
        self.start = graph.tensor(Tensor(name="start", data_type=fe.DataType_t.INT64, is_pass_by_value=True))
        self.length = (self.start + count).set_data_type(fe.DataType_t.INT32)

        x = self._rows("wte", tokens) + self._rows("wpe", graph.gen_index(tokens, 1) + self.start)
        for layer in range(len(caches) // 2):
            x = x + self._attention(self._norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
            hidden = graph.gelu_approx_tanh(self._dense(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"))
            x = x + self._dense(hidden, f"h.{layer}.mlp.c_proj")
        logits = self._norm(x, "ln_f") @ self._transposed(self.inputs["wte.weight"], [1, 0])
        self.logits = logits.set_output(True).set_name("logits").set_data_type(fe.DataType_t.FLOAT)

    def __call__(self, tokens: torch.Tensor, start: int, handle: fe.Handle) -> torch.Tensor:
        logits = tokens.new_empty(self.logits.get_dim(), dtype=torch.float32)
        self.graph.build(handle).execute(self.arrays | {"tokens": tokens, "start": start, "logits": logits})
        return logits[0]

    def _attention(self, x: Tensor, name: str) -> Tensor:
        _, count, width = x.get_dim()
        heads, qkv = width // HEAD_SIZE, self._dense(x, f"{name}.c_attn")
        qkv = self._transposed(self._reshaped(qkv, [1, count, 3 * heads, HEAD_SIZE]), [0, 2, 1, 3])
        q, k, v = (qkv[:, part * heads : (part + 1) * heads] for part in range(3))
        attributes = fe.SDPA_attributes().set_attn_scale(HEAD_SIZE**-0.5)
        attributes.set_seq_len_kv(self.length).set_causal_mask_bottom_right(True)
        o, _ = self.graph.sdpa(q, self._cached(k, f"{name}.keys"), self._cached(v, f"{name}.values"), attributes)
        return self._dense(self._reshaped(self._transposed(o, [0, 2, 1, 3]), [1, count, width]), f"{name}.c_proj")

    def _cached(self, new: Tensor, name: str) -> Tensor:
        """The cache, with the new rows written into it."""
        graph, cache = self.graph, self.inputs[name]
        row = graph.constant(torch.arange(cache.get_dim()[2])) - self.start
        moved = graph.gather(new, row, fe.Gather_attributes().set_axis(2))
        is_old = self._reshaped(row < 0, [cache.get_dim()[2], 1])
        return graph.binary_select(cache, moved, is_old).set_in_place(cache)

    def _rows(self, name: str, indices: Tensor) -> Tensor:
        return self.graph.gather(self.inputs[f"{name}.weight"], indices, fe.Gather_attributes())

    def _dense(self, x: Tensor, name: str) -> Tensor:
        return x @ self.inputs[f"{name}.weight"] + self.inputs[f"{name}.bias"]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        scale, bias = self.inputs[f"{name}.weight"], self.inputs[f"{name}.bias"]
        return self.graph.layernorm(x, scale, bias, fe.Layernorm_attributes())[0]

    def _reshaped(self, x: Tensor, dims: list[int]) -> Tensor:
        return self.graph.reshape(x, fe.Reshape_attributes().set_dim(dims))

    def _transposed(self, x: Tensor, axes: list[int]) -> Tensor:
        return self.graph.transpose(x, fe.Transpose_attributes().set_permutation(axes))


def generate(weights: Weights, prompt: list[int], count: int, handle: fe.Handle) -> tuple[list[int], torch.Tensor]:
    """Appends the likeliest token so many times. Returns all the tokens, and the logits after each but the last."""
    weights = {name: array.to(handle.device, copy=True) for name, array in weights.items()}  # so that they are aligned
    table, layers = weights["wte.weight"], sum(name.endswith("ln_1.weight") for name in weights)
    shape = (1, table.shape[1] // HEAD_SIZE, len(prompt) + count, HEAD_SIZE)
    caches = {f"h.{n}.attn.{kind}": table.new_zeros(shape) for n in range(layers) for kind in ("keys", "values")}
    prefill, decode = Step(weights, caches, len(prompt)), Step(weights, caches, 1)

    tokens, logits = list(prompt), []
    for step, start in [(prefill, 0), *((decode, len(prompt) + n) for n in range(count - 1))]:
        logits.append(step(torch.tensor([tokens[start:]], device=handle.device), start, handle))
        tokens.append(int(logits[-1][-1].argmax()))
    return tokens, torch.cat(logits).cpu()


def main(text: str = "A graph of kernels is") -> None:
    from transformers import AutoModel, AutoTokenizer

    handle, tokenizer = fe.create_handle(), AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32 if handle.device == "cpu" else torch.float16)
    tokens, _ = generate(model.state_dict(), tokenizer.encode(text), 20, handle)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
