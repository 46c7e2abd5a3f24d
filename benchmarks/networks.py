"""Whole networks, with random weights."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.architectures import calibrated
from benchmarks.problem import Problem, Workload, random_tensor
from samples.resnet import SIZE, ResNet

NETWORKS = [
    {"name": f"resnet50_batch{batch}", "family": "network", "op": "resnet50", "dtype": "float16", "batch": batch}
    for batch in (64, 1)
]


def resnet50(row: Workload) -> Problem:
    model = calibrated("resnet50", random_tensor([8, 3, SIZE, SIZE], torch.float32))
    network = ResNet({name: value.cpu().numpy() for name, value in model.state_dict().items()}, row["batch"])
    images = random_tensor([row["batch"], 3, SIZE, SIZE], torch.float16, "channels_last")
    expected = model(images.float())

    fold_batch_norms(model)
    model.to(dtype=torch.float16, memory_format=torch.channels_last)
    operands = [images, torch.empty_like(expected, dtype=torch.float16)]
    return Problem(operands, network.graph, [network.images, network.logits], model, [expected], tolerance=2e-2)


def fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
