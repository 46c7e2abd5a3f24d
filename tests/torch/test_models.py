"""Whole models through torch.compile."""

import copy

import pytest
import torch
from torch.nn import functional

from benchmarks.architectures import ARCHITECTURES, calibrated, resnet50
from frontend.torch import fallbacks
from tests.torch.conftest import close_to


def without_repeats(model):
    """Drops each block that is built like the one before it, as it would only trace and run the same again."""
    for stack in [each for each in model.modules() if isinstance(each, torch.nn.Sequential)]:
        for index in range(len(stack) - 1, 0, -1):
            if repr(stack[index]) == repr(stack[index - 1]):
                del stack[index]
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_inference_is_all_ours(device, name):
    x = torch.randn(4, 3, 64, 64)
    model = without_repeats(calibrated(name, x))
    expected = copy.deepcopy(model).double()(x.double())
    close_to(torch.compile(model.to(device), backend="frontend")(x.to(device)), expected, 1e-3)
    assert fallbacks() == {}


def gradients(model, run, x, labels):
    functional.cross_entropy(run(x), labels).backward()
    return [parameter.grad for parameter in model.parameters()] + list(model.buffers())


def test_resnet50_gradients(device):
    """In float64, as this deep a network of batch norms magnifies float32's rounding to percents."""
    model, x, labels = without_repeats(resnet50()).double(), torch.randn(4, 3, 64, 64).double(), torch.arange(4)
    ours = copy.deepcopy(model).to(device)
    actual = gradients(ours, torch.compile(ours, backend="frontend"), x.to(device), labels.to(device))
    for got, expected in zip(actual, gradients(model, model, x, labels), strict=True):
        close_to(got, expected, 1e-8)
    assert fallbacks() == {}


TINY = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=100)


@pytest.mark.parametrize("name", ["Bert", "Llama"])
@torch.no_grad()
def test_a_padded_transformer_keeps_its_arithmetic_on_masks(device, name):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(use_cache=False, **TINY)
    model = getattr(transformers, f"{name}Model")(config).eval().to(device)
    ids, mask = torch.randint(100, (2, 8)).to(device), (torch.arange(8) < torch.tensor([[5], [8]])).long().to(device)
    actual, expected = (run(ids, attention_mask=mask)[0] for run in (torch.compile(model, backend="frontend"), model))
    close_to(actual, expected, 1e-4)
    assert fallbacks() == {}
