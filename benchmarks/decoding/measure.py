"""Measures one decoder on one back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import frontend as fe
from benchmarks import records, timing
from benchmarks.decoding import jobs
from benchmarks.records import Record
from benchmarks.steps import error, sample
from benchmarks.workers import ALONE, Measurement
from benchmarks.zoo import jobs as zoo
from benchmarks.zoo.measure import Step, captured, measured, microseconds, release_memory
from samples.llama import Llama

COPIED_BYTES = 2**29


def measure(job: str, peer: str, device: str, small: bool) -> Measurement:
    if peer == "fluent":
        yield from _fluent(device, small)
        return
    step = yield from measured(getattr(jobs, job), peer, device, small)
    if peer == "ours":
        yield _against_the_floor(step, step.job.model, len(step()), device)


class _Logits(Llama):
    """Ends with the logits, as transformers' model does."""

    def _finish(self, logits: fe.Tensor_attributes, *_: Any) -> None:
        logits.set_output(True).set_name("logits")


class FluentStep:
    """The first step of the zoo's llama_decode, on the same weights and cache."""

    parameters: tuple[Tensor, ...] = ()

    def __init__(self, device: str, small: bool) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            model = zoo.llama(small).eval()
            ids, cache = zoo.after_a_prompt(model, 1)
            self.llama = _Logits(model, fe.create_handle(device), zoo.CACHE)
            self.logits = torch.empty(1, 1, model.config.vocab_size, dtype=model.dtype)
        for number, layer in enumerate(cache.layers):
            for kind in ("keys", "values"):
                self.llama.arrays[f"model.layers.{number}.self_attn.{kind}"].copy_(getattr(layer, kind))
        self.model, self.tokens = model, ids.int()
        self.llama.graph.build(self.llama.handle)

    def __call__(self) -> Tensor:
        self.llama.graph.execute(
            self.llama.arrays | {"tokens": self.tokens, "start": zoo.PROMPT, "logits": self.logits}
        )
        return self.logits


def _fluent(device: str, small: bool) -> Measurement:
    yield {"machine": records.machine(device)}
    expected = Step(zoo.llama_decode, "eager", device, small).samples(1)["error"]
    release_memory()
    step = FluentStep(device, small)
    yield {"error": error(sample(step()), expected)}
    release_memory()
    yield ALONE
    yield {"step_us": microseconds(step, device)}
    if device == "cuda":
        yield {"replay_us": microseconds(captured(step).replay, device)}
    yield _against_the_floor(step, step.model, 1, device)


def _against_the_floor(step: Callable[[], Tensor], model: Any, batch: int, device: str) -> Record:
    found = {"layers": model.config.num_hidden_layers, "bytes": _bytes_read(model, batch)}
    if device == "cuda":
        source = torch.randn(COPIED_BYTES // 4, device=device)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
            found["launches"] = timing.count_launches(step, [])
            found["copy_bytes_per_us"] = 2 * COPIED_BYTES / timing.microseconds(torch.neg, [[source]], calls=4)
    return found


def _bytes_read(model: nn.Module, batch: int) -> int:
    """The weights, and the prompt's keys and values. The embedding counts, as it is also the last layer's matrix."""
    config: Any = model.config
    cached = 2 * config.num_hidden_layers * batch * config.num_key_value_heads * zoo.PROMPT * config.head_dim
    return sum(weight.nbytes for weight in model.parameters()) + cached * zoo.BF16.itemsize
