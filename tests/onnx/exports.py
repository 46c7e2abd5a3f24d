"""Tiny transformers, exported by `torch.onnx.export` with dynamic axes, and inputs for them."""

import warnings

import numpy as np
import torch
import transformers
from torch.export import Dim

WIDTH, HEADS, KV_HEADS, WORDS = 64, 4, 2, 50
COMMON = dict(hidden_size=WIDTH, num_attention_heads=HEADS, num_hidden_layers=1, intermediate_size=96)
COMMON |= dict(initializer_range=0.2)  # so that attention is far from uniform


class Encoder(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


class Decoder(Encoder):
    def forward(self, *inputs):
        ids, mask, keys, values = inputs
        cache = transformers.DynamicCache(config=self.model.config)
        cache.update(keys, values, 0)
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def feeds_of(name, batch, length=0, past=0):
    """All sequences but the first are padded: BERT's on the right, and Llama's on the left."""
    rng = np.random.default_rng(batch + length + past)
    if name == "vit":
        return {"pixel_values": rng.standard_normal((batch, 3, 32, 32), np.float32)}
    mask = (np.arange(past + length) >= np.arange(batch)[:, None] * 2 % (past + length)).astype(np.int64)
    feeds = {"input_ids": rng.integers(0, WORDS, (batch, length)), "attention_mask": mask}
    if name == "bert":
        return feeds | {"attention_mask": mask[:, ::-1].copy()}
    cache = rng.standard_normal((2, batch, KV_HEADS, past, WIDTH // HEADS), np.float32)
    return feeds | {"keys": cache[0], "values": cache[1]}


def exported(name, opset=None):
    torch.manual_seed(0)
    batch, length, past, feeds = Dim("batch"), Dim("length"), Dim("past"), feeds_of(name, 3, 7, 5 * (name == "llama"))
    if name == "bert":
        model = Encoder(transformers.BertModel(transformers.BertConfig(vocab_size=WORDS, **COMMON)), feeds)
        axes = [{0: batch, 1: length}] * 2
    elif name == "vit":
        model = Encoder(transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **COMMON)), feeds)
        axes = [{0: batch}]
    else:
        config = transformers.LlamaConfig(vocab_size=WORDS, num_key_value_heads=KV_HEADS, **COMMON)
        model = Decoder(transformers.LlamaForCausalLM(config), feeds)
        axes = [{0: batch, 1: length}, {0: batch, 1: Dim.DYNAMIC}, *[{0: batch, 2: past}] * 2]
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            model.eval(),
            tuple(map(torch.from_numpy, feeds.values())),
            input_names=list(feeds),
            dynamic_shapes={"inputs": tuple(axes)},
            opset_version=opset,
            verbose=False,
        ).model_proto
