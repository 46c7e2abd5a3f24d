"""Trains a small residual CNN on scikit-learn's digits: `python -m samples.digits`.

A step is one graph, with the forward pass, the loss, the backward pass and the SGD update.
"""

from __future__ import annotations

import numpy as np

import frontend as fe

Tensor = fe.Tensor_attributes
State = dict[str, np.ndarray]

CHANNELS, CLASSES, BATCH, EPOCHS, LEARNING_RATE = 16, 10, 32, 6, 0.1
LAYERS = {"stem": 1, "first": CHANNELS, "second": CHANNELS}  # and their input channels
SAME = fe.Conv_attributes().set_padding([1, 1])
POOL = fe.Resample_attributes().set_resampling_mode(fe.ResampleMode_t.MAXPOOL).set_window([2, 2])


def initial_state(rng: np.random.Generator) -> State:
    state = {"dense": rng.normal(0, 0.02, (CHANNELS * 16, CLASSES))}
    for layer, inputs in LAYERS.items():
        state[f"{layer}.filter"] = rng.normal(0, (2 / (9 * inputs)) ** 0.5, (CHANNELS, inputs, 3, 3))
        for name, value in {"scale": 1, "bias": 0, "mean": 0, "variance": 1}.items():
            state[f"{layer}.{name}"] = np.full(CHANNELS, value)
    return {name: array.astype(np.float32) for name, array in state.items()}


class Network:
    """The forward pass."""

    def __init__(self, state: State, batch: int, is_training: bool) -> None:
        self.graph = graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT)
        self.is_training = is_training
        self.state = {name: graph.tensor_like(array, name) for name, array in state.items()}
        self.gradients: dict[str, Tensor] = {}

        images = graph.tensor(Tensor().set_name("images").set_dim([batch, 1, 8, 8]))
        stem = graph.relu(self.layer("stem", images))
        block = graph.relu(self.layer("second", graph.relu(self.layer("first", stem))) + stem)
        pooled, _ = graph.resample(block, POOL)
        self.logits = pooled.reshape(batch, -1) @ self.state["dense"]

    def layer(self, layer: str, x: Tensor) -> Tensor:
        """A convolution and a batch norm."""
        graph, names = self.graph, ("filter", "scale", "bias", "mean", "variance")
        w, scale, bias, mean, variance = (self.state[f"{layer}.{name}"] for name in names)
        convolved = graph.conv_fprop(x, w, SAME)
        if not self.is_training:
            return graph.batchnorm_inference(convolved, mean, graph.rsqrt(variance + 1e-5), scale, bias)
        running = fe.Batchnorm_attributes().set_previous_running_stats(mean, variance, momentum=0.1)
        y, _, _, next_mean, next_variance = graph.batchnorm(convolved, scale, bias, running)
        next_mean.set_in_place(mean)
        next_variance.set_in_place(variance)
        return y


def training_step(state: State) -> Network:
    """Its graph takes the state, "images", "labels" and the number "rate". It gives "loss", and updates the state."""
    network = Network(state, BATCH, is_training=True)
    graph = network.graph
    labels = graph.tensor(Tensor().set_name("labels").set_dim([BATCH]).set_data_type(fe.DataType_t.INT32))
    rate = graph.tensor(Tensor().set_name("rate").set_dim([1]).set_is_pass_by_value(True))
    loss = graph.cross_entropy(network.logits, labels).set_output(True).set_name("loss")

    weights = {name: tensor for name, tensor in network.state.items() if not name.endswith(("mean", "variance"))}
    network.gradients = dict(zip(weights, graph.gradients(loss, weights.values()), strict=True))
    for name, weight in weights.items():
        (weight - rate * network.gradients[name]).set_in_place(weight)
    return network


def train(images: np.ndarray, labels: np.ndarray, handle: fe.Handle) -> State:
    if handle.device == "cpu":
        to_device = to_host = np.asarray
    else:
        from cupy import asarray as to_device
        from cupy import asnumpy as to_host

    rng = np.random.default_rng(0)
    state = {name: to_device(array) for name, array in initial_state(rng).items()}
    graph, loss = training_step(state).graph.build(handle), to_device(np.zeros(1, np.float32))
    for epoch in range(EPOCHS):
        order, rate = rng.permutation(len(images)), LEARNING_RATE * (1 - epoch / EPOCHS)
        for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            examples = {"images": to_device(images[batch]), "labels": to_device(labels[batch])}
            graph.execute({**state, **examples, "rate": rate, "loss": loss})
        print(f"epoch {epoch + 1}: loss {loss.item():.4f}")
    return {name: to_host(array) for name, array in state.items()}


def predict(state: State, images: np.ndarray, handle: fe.Handle) -> np.ndarray:
    network = Network(state, len(images), is_training=False)
    network.logits.set_output(True)
    return network.graph.run({**state, "images": images}, handle)[network.logits].argmax(axis=1)


def load_digits() -> list[np.ndarray]:
    """The training and the held-out images, then their labels."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int32)
    return model_selection.train_test_split(images, labels, test_size=0.25, random_state=0)


def held_out_accuracy(handle: fe.Handle) -> float:
    images, held_out_images, labels, held_out_labels = load_digits()
    return float((predict(train(images, labels, handle), held_out_images, handle) == held_out_labels).mean())


if __name__ == "__main__":
    print(f"accuracy on held-out images: {held_out_accuracy(fe.create_handle()):.1%}")
