"""The decoders, with random weights. Each is a job as the zoo's are."""

from torch import nn

from benchmarks.zoo import jobs
from benchmarks.zoo.jobs import Job


def qwen3(small: bool, layers: int = 28) -> nn.Module:
    """The sizes of Qwen3 1.7B. Unlike a Llama, it normalizes each head of Q and K."""
    from transformers import Qwen3Config

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": layers, "vocab_size": 151936, "head_dim": 128}
    sizes |= jobs.TINY | {"num_key_value_heads": 2, "head_dim": 16} if small else {}
    return jobs.causal_lm(Qwen3Config(**sizes, tie_word_embeddings=True))


def qwen3_batch1(small: bool) -> Job:
    return jobs.decoding(qwen3(small), 1)


def llama_batch1(small: bool) -> Job:
    return jobs.llama_decode(small)


def llama_batch8(small: bool) -> Job:
    return jobs.decoding(jobs.llama(small), 8)


def llama_batch32(small: bool) -> Job:
    return jobs.decoding(jobs.llama(small), 32)


# The gigabytes of GPU memory to set aside for each job's process. Those that compile the longest come first.
GIGABYTES = {"qwen3_batch1": 5.5, "llama_batch32": 7, "llama_batch8": 5, "llama_batch1": 6}
FLUENT_JOB = "llama_batch1"  # the one that samples/llama.py declares too
