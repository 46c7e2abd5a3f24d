"""Whole networks, with random weights."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.problem import Problem, Workload, random_tensor
from samples.resnet import SIZE, ResNet

NETWORKS = [
    {"name": f"resnet50_batch{batch}", "family": "network", "op": "resnet50", "dtype": "float16", "batch": batch}
    for batch in (64, 1)
]


def resnet50(row: Workload) -> Problem:
    import torchvision

    model = torchvision.models.resnet50().cuda()
    calibrate(model)
    network = ResNet({name: value.cpu().numpy() for name, value in model.state_dict().items()}, row["batch"])
    images = random_tensor([row["batch"], 3, SIZE, SIZE], torch.float16, "channels_last")
    expected = model(images.float())

    fold_batch_norms(model)
    model.to(dtype=torch.float16, memory_format=torch.channels_last)
    operands = [images, torch.empty_like(expected, dtype=torch.float16)]
    return Problem(operands, network.graph, [network.images, network.logits], model, [expected], tolerance=2e-2)


def calibrate(model: nn.Module) -> None:
    """Gives the batch norms real statistics, which keep activations in fp16's range."""
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            if name.endswith("bn3"):  # At full strength, random residual branches amplify rounding errors.
                nn.init.constant_(module.weight, 0.2)
    model.train()(random_tensor([8, 3, SIZE, SIZE], torch.float32))
    model.eval()


def fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
