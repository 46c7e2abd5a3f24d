"""A Llama from Hugging Face, as one graph that reads the prompt and then decodes, with a KV cache updated in place.

Run it with `python -m samples.llama "A question"`.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import frontend as fe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Tensor = fe.Tensor_attributes
GREEDY = fe.Sample_attributes().set_temperature(0.0)


class Llama:
    """The number of new tokens is a named size, and where they start is an input, so one graph serves every step."""

    def __init__(self, model: Any, handle: fe.Handle, capacity: int = 256, sampling: fe.Sample_attributes = GREEDY):
        """Takes transformers' `LlamaForCausalLM`. The cache has room for `capacity` tokens."""
        self.config, self.handle, self.capacity = model.config, handle, capacity
        if self.config.attention_bias or self.config.mlp_bias or self.config.hidden_act != "silu":
            raise ValueError("this sample takes only a Llama that has SiLU and no biases")
        self.arrays = self._arrays(model)
        self.graph = graph = fe.Graph()
        self.inputs = {name: graph.tensor_like(array, name) for name, array in self.arrays.items()}
        dtype = self.inputs["model.embed_tokens.weight"].get_data_type()
        graph.set_io_data_type(dtype)

        self.count = fe.Dim("count", min=1, max=capacity)
        tokens = graph.tensor(Tensor(name="tokens", dim=[1, self.count], data_type=fe.DataType_t.INT32))
        start = self._number("start")
        self.positions = self._reshaped(graph.gen_index(tokens, 1) + start, [self.count])
        self.length = (start + self.count).set_data_type(fe.DataType_t.INT32)
        self.tables = [self._rows(name, self.positions) for name in ("cos", "sin")]

        x = self._rows("model.embed_tokens.weight", tokens)
        for name in (f"model.layers.{layer}" for layer in range(self.config.num_hidden_layers)):
            x = x + self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn")
            x = x + self._mlp(self._norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        head = "model.embed_tokens" if self.config.tie_word_embeddings else "lm_head"
        self._finish(self._linear(self._norm(x[:, -1:], "model.norm"), head), start, sampling)

    def generate(self, prompt: Sequence[int], seed: int = 0) -> Iterator[int]:
        """Yields the tokens that follow the prompt, until the cache is full."""
        if not 0 < len(prompt) <= self.capacity:
            raise ValueError(f"the prompt has {len(prompt)} tokens, but must have from 1 to {self.capacity}")
        self.graph.build(self.handle)
        tokens, start = torch.tensor([prompt], dtype=torch.int32, device=self.handle.device), 0
        while start + tokens.shape[1] <= self.capacity:
            following = tokens.new_empty(1, 1)
            self.graph.execute(self.arrays | {"tokens": tokens, "start": start, "seed": seed, "next": following})
            tokens, start = following, start + tokens.shape[1]
            yield int(following)

    def _arrays(self, model: Any) -> dict[str, torch.Tensor]:
        """The weights, the tables of RoPE, and the empty caches."""
        config, arrays = self.config, dict(model.named_parameters())
        tables = model.model.rotary_emb(torch.empty(0), torch.arange(self.capacity)[None])
        arrays["cos"], arrays["sin"] = (table[0, :, : config.head_dim // 2].contiguous() for table in tables)
        cache = torch.zeros(1, config.num_key_value_heads, self.capacity, config.head_dim, dtype=model.dtype)
        for layer in range(config.num_hidden_layers):
            arrays |= {f"model.layers.{layer}.self_attn.{kind}": cache for kind in ("keys", "values")}
        return {name: array.detach().to(self.handle.device, copy=True) for name, array in arrays.items()}

    def _finish(self, logits: Tensor, start: Tensor, sampling: fe.Sample_attributes) -> None:
        token = self.graph.sample(self._reshaped(logits, [1, -1]), self._number("seed"), start, sampling)
        token.set_output(True).set_name("next")

    def _attention(self, x: Tensor, name: str) -> Tensor:
        size = self.config.head_dim
        q, k, v = (self._reshaped(self._linear(x, f"{name}.{n}_proj"), [1, self.count, -1, size]) for n in "qkv")
        q, k, v = (self._transposed(each, [0, 2, 1, 3]) for each in (q, k, v))
        q, k = (self.graph.rope(each, *self.tables, fe.Rope_attributes()) for each in (q, k))
        attributes = fe.SDPA_attributes().set_attn_scale(size**-0.5)
        attributes.set_seq_len_kv(self.length).set_causal_mask_bottom_right(True)
        o, _ = self.graph.sdpa(q, self._cached(k, f"{name}.keys"), self._cached(v, f"{name}.values"), attributes)
        return self._linear(self._reshaped(self._transposed(o, [0, 2, 1, 3]), [1, self.count, -1]), f"{name}.o_proj")

    def _cached(self, new: Tensor, name: str) -> Tensor:
        """The cache, with the new rows written into it."""
        cache = self.inputs[name]
        return self.graph.scatter(cache, self.positions, new, fe.Scatter_attributes().set_axis(2)).set_in_place(cache)

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        hidden = self.graph.swish(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(hidden, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self._transposed(self.inputs[f"{name}.weight"], [1, 0])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        attributes = fe.Rmsnorm_attributes().set_epsilon(self.config.rms_norm_eps)
        return self.graph.rmsnorm(x, self.inputs[f"{name}.weight"], attributes)[0]

    def _number(self, name: str) -> Tensor:
        return self.graph.tensor(Tensor(name=name, data_type=fe.DataType_t.INT32, is_pass_by_value=True))

    def _rows(self, name: str, indices: Tensor) -> Tensor:
        return self.graph.gather(self.inputs[name], indices, fe.Gather_attributes())

    def _reshaped(self, x: Tensor, dims: list[int]) -> Tensor:
        return self.graph.reshape(x, fe.Reshape_attributes().set_dim(dims))

    def _transposed(self, x: Tensor, axes: list[int]) -> Tensor:
        return self.graph.transpose(x, fe.Transpose_attributes().set_permutation(axes))


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def main(question: str = "What is a GPU?") -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

    handle, tokenizer = fe.create_handle(), AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32 if handle.device == "cpu" else torch.bfloat16
    )
    prompt, streamer = chat_prompt(tokenizer, question), TextStreamer(tokenizer)
    sampling = fe.Sample_attributes().set_temperature(0.3).set_top_k(50).set_top_p(0.9)
    for token in Llama(model, handle, len(prompt) + 128, sampling).generate(prompt):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(torch.tensor([token]))
    streamer.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
