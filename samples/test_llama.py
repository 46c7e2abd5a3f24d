"""A Llama's greedy tokens, from the prompt and then from the cache, are those of transformers.

The ninth notebook checks the same for the pretrained model.
"""

import torch

from samples.llama import Llama


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def test_a_seeded_model(real_handle):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=200, hidden_size=128, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.2, eos_token_id=None)).eval()
    llama = Llama(model, real_handle, capacity=24)

    for prompt in (list(range(3, 23)), [7, 5, 9]):  # the second finds the first's rows in the cache
        assert list(llama.generate(prompt)) == greedy(model, prompt, 25 - len(prompt))
