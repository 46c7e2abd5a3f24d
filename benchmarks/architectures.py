"""Five well-known networks in PyTorch, with random weights."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 1000


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def conv(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)


def conv_norm(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(before, after, size, stride, groups), nn.BatchNorm2d(after))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_norm(before, width, 1)
        self.conv2, self.bn2 = conv_norm(width, width, 3, stride)
        self.conv3, self.bn3 = conv_norm(width, 4 * width, 1)
        self.downsample = nn.Identity() if before == 4 * width else conv_norm(before, 4 * width, 1, stride)
        nn.init.constant_(self.bn3.weight, 0.2)  # At full strength, random branches amplify rounding errors.

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


def resnet50() -> nn.Module:
    """Its parameters have the names that samples/resnet.py reads."""
    stages, before = {}, 64
    for number, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        first = Bottleneck(before, width, 2 if number > 1 else 1)
        before = 4 * width
        stages[f"layer{number}"] = nn.Sequential(first, *(Bottleneck(before, width, 1) for _ in range(blocks - 1)))
    stem = {"conv1": conv(3, 64, 7, 2), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    return named(**stem, **stages, mean=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(before, CLASSES))


def mobilenet_v2() -> nn.Module:
    def block(before: int, wide: int, after: int, stride: int) -> nn.Module:
        layers = [conv_norm(before, wide, 1), nn.ReLU6()] if wide > before else []
        layers += [conv_norm(wide, wide, 3, stride, wide), nn.ReLU6(), conv_norm(wide, after, 1)]
        return (Residual if before == after else nn.Sequential)(*layers)

    layers, before = [conv_norm(3, 32, 3, 2), nn.ReLU6(), block(32, 32, 16, 1)], 16
    for after, blocks, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        layers += [block(before, 6 * before, after, stride)]
        layers += [block(after, 6 * after, after, 1) for _ in range(blocks - 1)]
        before = after
    head = [conv_norm(before, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, CLASSES)]
    return nn.Sequential(*layers, *head)


def perceptron(width: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class PerPixel(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width, 1, 1), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x


def convnext_tiny() -> nn.Module:
    def block(width: int) -> nn.Module:
        depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        return Residual(depthwise, PerPixel(perceptron(width)), ChannelScale(width))

    def norm(width: int) -> nn.Module:
        return PerPixel(nn.LayerNorm(width, 1e-6))

    layers = [nn.Conv2d(3, 96, 4, 4), norm(96)]
    for width, blocks in [(96, 3), (192, 3), (384, 9)]:
        layers += [*(block(width) for _ in range(blocks)), norm(width), nn.Conv2d(width, 2 * width, 2, 2)]
    head = [nn.AdaptiveAvgPool2d(1), norm(768), nn.Flatten(), nn.Linear(768, CLASSES)]
    return nn.Sequential(*layers, *(block(768) for _ in range(3)), *head)


class UNet(nn.Module):
    """Each level has two convolutions, with a norm and a ReLU after each."""

    def __init__(
        self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), norm: Callable[[int], nn.Module] = nn.BatchNorm2d
    ) -> None:
        super().__init__()

        def level(before: int, after: int) -> nn.Module:
            first, second = conv(before, after, 3), conv(after, after, 3)
            return nn.Sequential(first, norm(after), nn.ReLU(), second, norm(after), nn.ReLU())

        self.downs = nn.ModuleList(level(*pair) for pair in pairwise((3, *widths)))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.merges = nn.ModuleList(level(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.downs:
            skips.append(down(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x, x, x, need_weights=False)[0]


class VisionTransformer(nn.Module):
    """ViT-B/16."""

    def __init__(self, size: int) -> None:
        super().__init__()
        width, patch = 768, 16
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + (size // patch) ** 2, width))
        self.encoder = nn.Sequential()
        for _ in range(12):
            self.encoder.append(Residual(nn.LayerNorm(width, 1e-6), SelfAttention(width, 12, batch_first=True)))
            self.encoder.append(Residual(perceptron(width)))
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.norm(self.encoder(tokens + self.positions))[:, 0])


def calibrated(name: str, images: Tensor) -> nn.Module:
    """A model for such images, whose batch norms have real statistics: with their first ones the signal dies out."""
    model = ARCHITECTURES[name](images.shape[-1]).to(images.device)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(images)
    return model.eval()


# By the size of the images.
ARCHITECTURES: dict[str, Callable[[int], nn.Module]] = {
    "resnet50": lambda size: resnet50(),
    "mobilenet_v2": lambda size: mobilenet_v2(),
    "convnext_tiny": lambda size: convnext_tiny(),
    "unet": lambda size: UNet(),
    "vit_b_16": VisionTransformer,
}
