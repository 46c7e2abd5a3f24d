"""A whole ResNet as one graph. `python -m samples.resnet` classifies two photographs."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

import frontend as fe

Weights = Mapping[str, np.ndarray]

SIZE = 224
BATCH_NORM_EPSILON = 1e-5
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
PHOTOGRAPHS = ("chelsea", "coffee")


class ResNet:
    """The fp16 graph of a state dict with timm's or torchvision's names; the keys decide the blocks."""

    def __init__(self, weights: Weights, batch: int) -> None:
        self.weights = weights
        self.graph = (
            fe.Graph()
            .set_io_data_type(fe.DataType_t.HALF)
            .set_intermediate_data_type(fe.DataType_t.FLOAT)
            .set_compute_data_type(fe.DataType_t.FLOAT)
        )
        self.images = self.graph.tensor(
            fe.Tensor_attributes()
            .set_name("images")
            .set_dim([batch, 3, SIZE, SIZE])
            .set_stride([SIZE * SIZE * 3, 1, SIZE * 3, 3])
        )
        x = self.graph.relu(self.conv_norm(self.images, "conv1", "bn1", stride=2))
        x = self.pool(x, fe.ResampleMode_t.MAXPOOL, window=[3, 3], stride=2, padding=1)
        for stage in range(1, 5):
            index = 0
            while f"layer{stage}.{index}.conv1.weight" in weights:
                x = self.block(x, f"layer{stage}.{index}", stride=2 if stage > 1 and index == 0 else 1)
                index += 1
        self.logits = self.classifier(x).set_output(True).set_name("logits")

    def block(self, x: fe.Tensor_attributes, name: str, stride: int) -> fe.Tensor_attributes:
        shortcut = x
        if f"{name}.downsample.0.weight" in self.weights:
            shortcut = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            shortcut.set_data_type(fe.DataType_t.HALF)  # It waits in memory, where FLOAT would double the traffic.
        strides = [1, stride, 1] if f"{name}.conv3.weight" in self.weights else [stride, 1]
        for i, conv_stride in enumerate(strides, start=1):
            x = self.conv_norm(x, f"{name}.conv{i}", f"{name}.bn{i}", conv_stride)
            if i == len(strides):
                x = x + shortcut
            x = self.graph.relu(x)
        return x

    def conv_norm(self, x: fe.Tensor_attributes, conv: str, norm: str, stride: int) -> fe.Tensor_attributes:
        w = self.weights[f"{conv}.weight"].astype(np.float16)
        attributes = fe.Conv_attributes().set_name(conv).set_stride([stride] * 2).set_padding([w.shape[-1] // 2] * 2)
        x = self.graph.conv_fprop(x, self.graph.constant(w), attributes)

        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{key}"].astype(np.float32).reshape(1, -1, 1, 1)
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
        return x * self.graph.constant(scale) + self.graph.constant(beta - mean * scale)

    def classifier(self, x: fe.Tensor_attributes) -> fe.Tensor_attributes:
        batch, channels, *window = x.get_dim()
        x = self.pool(x, fe.ResampleMode_t.AVGPOOL_INCLUDE_PADDING, window, stride=1, padding=0)
        x = self.graph.reshape(x, fe.Reshape_attributes().set_dim([batch, channels]))
        w = self.graph.constant(self.weights["fc.weight"].astype(np.float16).T)
        bias = self.graph.constant(self.weights["fc.bias"].astype(np.float32).reshape(1, -1))
        return self.graph.matmul(x, w, fe.Matmul_attributes().set_name("fc")) + bias

    def pool(
        self, x: fe.Tensor_attributes, mode: fe.ResampleMode_t, window: list[int], stride: int, padding: int
    ) -> fe.Tensor_attributes:
        y, _ = self.graph.resample(
            x,
            fe.Resample_attributes()
            .set_resampling_mode(mode)
            .set_window(window)
            .set_stride([stride] * 2)
            .set_pre_padding([padding] * 2)
            .set_post_padding([padding] * 2),
        )
        return y


def pretrained_resnet18() -> Weights:
    """Reads the file that RESNET18_WEIGHTS names, or else downloads timm's."""
    from safetensors.numpy import load_file

    if path := os.environ.get("RESNET18_WEIGHTS"):
        return load_file(path)

    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def photograph(name: str) -> np.ndarray:
    """The centre square of one of scikit-image's photographs, as the network expects it."""
    from skimage import data, transform

    image = getattr(data, name)()
    height, width, _ = image.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    image = transform.resize(image[top : top + side, left : left + side], (SIZE, SIZE))
    return ((image - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1).astype(np.float16)


def classify(weights: Weights, images: np.ndarray, handle: fe.Handle | None = None) -> np.ndarray:
    """Each image's probability of each ImageNet class."""
    network = ResNet(weights, batch=len(images))
    logits = network.graph.run({"images": images}, handle)["logits"].astype(np.float32)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def main() -> None:
    images = np.stack([photograph(name) for name in PHOTOGRAPHS])
    for name, probabilities in zip(PHOTOGRAPHS, classify(pretrained_resnet18(), images), strict=True):
        print(f"{name}: ImageNet class {probabilities.argmax()}, probability {probabilities.max():.3f}")


if __name__ == "__main__":
    main()
