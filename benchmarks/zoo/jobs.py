"""Whole models as their libraries define them, with random weights.

Each job is built on the current default device. With `small` it has tiny sizes, which only test the benchmark.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

BF16 = torch.bfloat16
PROMPT, CACHE = 512, 1024  # tokens, in decoding
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99}


@dataclass
class Job:
    model: nn.Module
    call: Callable[[Any], Tensor]  # takes the model, compiled or not; gives the result, or the loss
    training: bool = False  # a step is then both passes
    autocast: bool = False  # to bfloat16, over float32 weights


def tokens(config: Any, *shape: int) -> Tensor:
    return torch.randint(config.vocab_size, shape)


def causal_lm(config: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(config, dtype=BF16)


def llama(small: bool, layers: int = 16) -> nn.Module:
    """The sizes of Llama 3.2 1B."""
    from transformers import LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": layers, "vocab_size": 128256}
    sizes |= TINY | {"num_key_value_heads": 2} if small else {}
    return causal_lm(LlamaConfig(**sizes, tie_word_embeddings=True, max_position_embeddings=8192))


def bert(small: bool) -> nn.Module:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(**TINY if small else {})).to(BF16).eval()


def prefill(model: nn.Module, batch: int, length: int) -> Job:
    ids = tokens(model.config, batch, length)
    return Job(model.eval(), lambda m: m(ids, use_cache=False, logits_to_keep=1).logits)


def lm_training(model: nn.Module, batch: int, length: int, autocast: bool = False) -> Job:
    ids = tokens(model.config, batch, length)
    return Job(model.train(), lambda m: m(ids, labels=ids, use_cache=False).loss, training=True, autocast=autocast)


def llama_prefill(small: bool) -> Job:
    return prefill(llama(small), 2, 16 if small else 2048)


def after_a_prompt(model: nn.Module, batch: int) -> tuple[Tensor, Any]:
    """The next token of each sequence, and a static cache that holds their prompts."""
    from transformers import StaticCache

    cache, ids = StaticCache(config=model.config, max_cache_len=CACHE), tokens(model.config, batch, 1)
    with torch.no_grad():
        model(tokens(model.config, batch, PROMPT), past_key_values=cache, logits_to_keep=1)
    return ids, cache


def decoding(model: nn.Module, batch: int) -> Job:
    """One token after a prompt. Each step fills a slot of the cache."""
    (ids, cache), positions = after_a_prompt(model.eval(), batch), torch.full((batch, 1), PROMPT)
    return Job(model, lambda m: m(ids, position_ids=positions, past_key_values=cache).logits)


def llama_decode(small: bool) -> Job:
    return decoding(llama(small), 1)


def llama_training(small: bool) -> Job:
    return lm_training(llama(small, layers=8), 2, 16 if small else 2048)


def gpt2_training(small: bool) -> Job:
    """With its default dropout of 0.1, in attention too."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**{"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 99} if small else {})
    return lm_training(GPT2LMHeadModel(config), 4, 16 if small else 1024, autocast=True)


def mixtral_prefill(small: bool) -> Job:
    from transformers import MixtralConfig

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16}
    config = MixtralConfig(
        **TINY if small else sizes, num_key_value_heads=4, num_local_experts=16, num_experts_per_tok=2
    )
    return prefill(causal_lm(config), 2, 16 if small else 2048)


def bert_padded(small: bool) -> Job:
    model, (batch, length) = bert(small), (2, 40) if small else (32, 384)
    ids = tokens(model.config, batch, length)
    mask = (torch.arange(length) < torch.randint(32, length + 1, (batch, 1))).long()
    return Job(model, lambda m: m(ids, attention_mask=mask).last_hidden_state)


def stable_diffusion_unet(small: bool) -> Job:
    from diffusers import UNet2DConditionModel

    tiny = {"block_out_channels": [32], "layers_per_block": 1}
    tiny |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    side = 8 if small else 64
    model = UNet2DConditionModel(sample_size=side, cross_attention_dim=768, **tiny if small else {}).to(BF16).eval()
    x, time, text = torch.randn(2, 4, side, side).to(BF16), torch.tensor([500.0]), torch.randn(2, 77, 768).to(BF16)
    return Job(model, lambda m: m(x, time, text, return_dict=False)[0])


def swin_tiny(small: bool) -> Job:
    import timm

    tiny = {"depths": [2], "num_heads": [3], "img_size": 56}
    model = timm.create_model("swin_tiny_patch4_window7_224", **tiny if small else {})
    x = torch.randn((2, 3, 56, 56) if small else (64, 3, 224, 224)).to(BF16, memory_format=torch.channels_last)
    return Job(model.to(BF16, memory_format=torch.channels_last).eval(), lambda m: m(x))


def efficientnet_training(small: bool) -> Job:
    import timm

    model = timm.create_model("test_efficientnet" if small else "efficientnet_b0")
    x = torch.randn((2, 3, 64, 64) if small else (64, 3, 224, 224)).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (len(x),))
    model = model.to(memory_format=torch.channels_last).train()
    return Job(model, lambda m: nn.functional.cross_entropy(m(x), labels), training=True, autocast=True)


def resnet50_defaults(small: bool) -> Job:
    """As a newcomer runs it: float32, channels first, PyTorch's default flags."""
    from torchvision.models import resnet

    x = torch.randn((2, 3, 32, 32) if small else (32, 3, 224, 224))
    model = resnet.ResNet(resnet.Bottleneck, [1] * 4) if small else resnet.resnet50()
    return Job(model.eval(), lambda m: m(x))


# The gigabytes of GPU memory to set aside for each job's process. Those that compile the longest come first.
GIGABYTES = {
    "efficientnet_training": 5,
    "stable_diffusion_unet": 5,
    "llama_training": 16,
    "gpt2_training": 9,
    "swin_tiny": 2.5,
    "llama_decode": 4,
    "llama_prefill": 4.5,
    "mixtral_prefill": 3,
    "bert_padded": 2,
    "resnet50_defaults": 2,
}
