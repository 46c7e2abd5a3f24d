"""The network of digits.py learns, and its first step has PyTorch's gradients."""

import numpy as np
import torch
import torch.nn.functional as F

from samples.digits import BATCH, held_out_accuracy, initial_state, load_digits, training_step


def test_it_learns(real_handle):
    assert held_out_accuracy(real_handle) >= 0.95


def pytorch_loss(state, images, labels):
    def layer(name, x):
        convolved = F.conv2d(x, state[f"{name}.filter"], padding=1)
        return F.batch_norm(convolved, None, None, state[f"{name}.scale"], state[f"{name}.bias"], training=True)

    stem = layer("stem", images).relu()
    block = (layer("second", layer("first", stem).relu()) + stem).relu()
    return F.cross_entropy(F.max_pool2d(block, 2).flatten(1) @ state["dense"], labels)


def test_the_first_gradients_are_those_of_pytorch(handle):
    images, _, labels, _ = (array[:BATCH] for array in load_digits())
    state = initial_state(np.random.default_rng(0))
    network = training_step(state)
    for gradient in network.gradients.values():
        gradient.set_output(True)

    results = network.graph.run({**state, "images": images, "labels": labels, "rate": 0.1}, handle)

    leaves = {name: torch.tensor(array).double().requires_grad_() for name, array in state.items()}
    loss = pytorch_loss(leaves, torch.tensor(images).double(), torch.tensor(labels).long())
    loss.backward()
    np.testing.assert_allclose(results["loss"], loss.item(), rtol=1e-5)
    assert network.gradients.keys() == {name for name, leaf in leaves.items() if leaf.grad is not None}
    for name, gradient in network.gradients.items():
        np.testing.assert_allclose(results[gradient], leaves[name].grad, atol=1e-6, err_msg=name)
