"""A Llama's greedy tokens, from the prompt and then from the cache, are those of transformers."""

from itertools import islice

import pytest
import torch

from samples.llama import MODEL, Llama


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.download
def test_the_pretrained_model(cpu_handle):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode("One, two, three, four,")

    tokens = list(islice(Llama(model, cpu_handle, capacity=16).generate(prompt), 3))

    assert tokens == greedy(model, prompt, 3)
    assert tokenizer.decode(tokens) == " five, six"


def test_a_seeded_model(real_handle):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=200, hidden_size=128, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.2, eos_token_id=None)).eval()
    llama = Llama(model, real_handle, capacity=24)

    for prompt in (list(range(3, 23)), [7, 5, 9]):  # the second finds the first's rows in the cache
        assert list(llama.generate(prompt)) == greedy(model, prompt, 25 - len(prompt))
