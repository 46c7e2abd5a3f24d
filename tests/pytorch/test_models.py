"""Whole models through torch.compile."""

import copy

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn import functional
from torchvision import models

from frontend import pytorch
from tests.pytorch.conftest import close_to


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU())

        self.downs = nn.ModuleList([block(3, 16), block(16, 32)])
        self.bottom, self.head = block(32, 64), nn.Conv2d(16, 2, 1)
        self.ups = nn.ModuleList([nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)])
        self.merges = nn.ModuleList([block(64, 32), block(32, 16)])

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def vit():
    model = models.vit_b_16(image_size=64)
    nn.init.normal_(model.heads.head.weight, std=0.05)  # it starts as zeros
    return model


MODELS = {
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "convnext_tiny": lambda: models.convnext_tiny(layer_scale=0.5),
    "unet": UNet,
    "vit_b_16": vit,
}


def calibrated(model, x):
    """With the statistics that they start with, batch norms would let the signal die out."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    model(x)
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference_is_all_ours(device, name):
    x = torch.randn(4, 3, 64, 64)
    model = calibrated(MODELS[name](), x)
    expected = copy.deepcopy(model).double()(x.double())
    close_to(torch.compile(model.to(device), backend="frontend")(x.to(device)), expected, 1e-3)
    assert pytorch.fallbacks() == {}


def gradients(model, run, x, labels):
    functional.cross_entropy(run(x), labels).backward()
    return [parameter.grad for parameter in model.parameters()] + list(model.buffers())


def test_resnet50_gradients(device):
    """In float64, as this deep a network of batch norms magnifies float32's rounding to percents."""
    model, x, labels = models.resnet50().double(), torch.randn(4, 3, 64, 64).double(), torch.arange(4)
    ours = copy.deepcopy(model).to(device)
    actual = gradients(ours, torch.compile(ours, backend="frontend"), x.to(device), labels.to(device))
    for got, expected in zip(actual, gradients(model, model, x, labels), strict=True):
        close_to(got, expected, 1e-8)
    assert set(pytorch.fallbacks()) <= {"aten.add.Tensor"}  # which counts the batches, in integers


def problem():
    torch.manual_seed(0)
    return UNet(), torch.randn(4, 3, 8, 8), torch.randint(2, (4, 8, 8))


def train_half(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, x, labels = problem()
    parallel = torch.compile(nn.parallel.DistributedDataParallel(model), backend="frontend")
    torch.save(gradients(model, parallel, x[rank::2], labels[rank::2]), folder / f"{rank}.pt")
    assert pytorch.fallbacks() == {}
    distributed.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(train_half, (tmp_path,), nprocs=2)
    model, x, labels = problem()
    whole = gradients(model, model, x, labels)
    for rank in range(2):
        for got, expected in zip(torch.load(tmp_path / f"{rank}.pt"), whole, strict=True):
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-6)
