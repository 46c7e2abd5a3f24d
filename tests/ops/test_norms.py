"""The norms, forward and backward, against PyTorch's in float64."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe
from frontend.backends.gpu.reduction.config import RowConfig, _waves, all_configs
from tests.helpers import (
    Net,
    assert_close,
    assert_equal,
    bfloat16,
    channels_last,
    conv_reference,
    favour_configs,
    gapped,
    row_major,
)

GROUPS = 4
# The stem of the attributes' name, and the norm without its scale and bias.
NORMS = {
    "layernorm": ("Layernorm", lambda x: F.layer_norm(x, x.shape[-1:])),
    "adalayernorm": ("AdaLayernorm", lambda x: F.layer_norm(x, x.shape[-1:])),
    "rmsnorm": ("Rmsnorm", lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5)),
    "instancenorm": ("Instancenorm", F.instance_norm),
    "groupnorm": ("Groupnorm", lambda x: F.group_norm(x, GROUPS)),
    "batchnorm": ("Batchnorm", lambda x: F.batch_norm(x, None, None, training=True)),
}
CASES = [
    ("layernorm", (70, 96), (1, 96), row_major),
    ("layernorm", (2, 3, 1001), (1001,), row_major),
    ("layernorm", (9, 20), (1, 20), gapped),
    ("adalayernorm", (3, 10, 32), (3, 1, 32), row_major),
    ("rmsnorm", (33, 256), (1, 256), row_major),
    ("instancenorm", (2, 8, 5, 6), (1, 8, 1, 1), channels_last),
    ("groupnorm", (2, 16, 9, 8), (1, 16, 1, 1), channels_last),
    ("groupnorm", (2, 12, 20), (1, 12, 1), row_major),
    ("batchnorm", (5, 16, 9, 9), (1, 16, 1, 1), channels_last),
    ("batchnorm", (3, 5, 4, 4), (1, 5, 1, 1), row_major),
    ("batchnorm", (40, 6), (1, 6), row_major),
]


def attributes_of(name, suffix=""):
    attributes = getattr(fe, f"{NORMS[name][0]}{suffix}_attributes")()
    return attributes.set_groups(GROUPS) if name == "groupnorm" else attributes


def forward(graph, name, X, Scale, Bias):
    """The result, the mean and the inv_variance."""
    if name == "rmsnorm":
        Y, Inverse = graph.rmsnorm(X, Scale, attributes_of(name).set_bias(Bias))
        return Y, None, Inverse
    return getattr(graph, name)(X, Scale, Bias, attributes_of(name))[:3]


def backward(graph, name, Dy, X, Scale, Mean=None, Inverse=None):
    attributes = attributes_of(name, "_backward")
    if name == "rmsnorm":
        return graph.rmsnorm_backward(Dy, X, Scale, Inverse, attributes.has_dbias(True))
    if Inverse is not None:
        attributes.set_saved_mean_and_inv_variance(Mean, Inverse)
    return getattr(graph, f"{name}_backward")(Dy, X, Scale, attributes)


@pytest.mark.parametrize(("name", "shape", "parameters", "layout"), CASES)
def test_forward(handle, name, shape, parameters, layout):
    net = Net(np.float16 if layout is channels_last else np.float32)
    X, Scale, Bias = net.random(shape, layout), net.random(parameters), net.random(parameters)
    Y, *_ = forward(net.graph, name, X, Scale, Bias)
    x, scale, bias = net.exact(X, Scale, Bias)
    for index, results in net.each_plan(handle, Y):
        assert_close(results[Y], NORMS[name][1](x) * scale + bias, label=f"plan {index}")


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize(("name", "shape", "parameters", "layout"), CASES)
def test_backward(handle, name, shape, parameters, layout, is_saved):
    net = Net(bfloat16 if layout is channels_last else np.float32)
    Dy, X, Scale, Bias = (net.random(*each) for each in [(shape, layout), (shape, layout), [parameters], [parameters]])
    saved = []
    if is_saved:
        first = Net(net.dtype)
        _, *statistics = forward(first.graph, name, *(first.input(net.feeds[T]) for T in (X, Scale, Bias)))
        wanted = [T.set_data_type(fe.DataType_t.FLOAT).set_output(True) for T in statistics if T is not None]
        values = first.graph.run(first.feeds, handle)
        saved = [net.input(values[T], dtype=np.float32) if T in wanted else None for T in statistics]
    gradients = backward(net.graph, name, Dy, X, Scale, *saved)

    dy, *leaves = net.exact(Dy, X, Scale, Bias)
    x, scale, bias = (leaf.requires_grad_() for leaf in leaves)
    expected = torch.autograd.grad(NORMS[name][1](x) * scale + bias, leaves, dy)
    for index, results in net.each_plan(handle, *gradients):
        for T, gradient in zip(gradients, expected, strict=True):
            assert_close(results[T], gradient, label=f"{T.get_name()} of plan {index}")


def test_a_large_mean_does_not_cancel_the_variance(handle):
    net = Net()
    Y, Mean, Inverse = net.graph.layernorm(
        net.input([[10000, 10001, 10002, 10003]]), None, None, fe.Layernorm_attributes()
    )
    y, mean, inverse = net.run(handle, Y, Mean, Inverse)
    np.testing.assert_allclose(y, [[-1.34164, -0.44721, 0.44721, 1.34164]], atol=1e-5)
    assert_equal(mean, [[10001.5]])
    assert_close(inverse, [[(1.25 + 1e-5) ** -0.5]])


def test_nor_does_it_in_the_epilogue_of_a_convolution(handle):
    net = Net(np.float16)
    X, W = net.integers((3, 16, 12, 12), channels_last), net.integers((16, 16, 1, 1), channels_last)
    Shifted = (net.conv(X, W) + 30000).set_data_type(fe.DataType_t.FLOAT)
    _, _, Inverse, _, _ = net.graph.batchnorm(Shifted, None, None, fe.Batchnorm_attributes())
    variance = conv_reference(*net.exact(X, W)).var((0, 2, 3), correction=0, keepdim=True)
    for index, results in net.each_plan(handle, Inverse.set_data_type(fe.DataType_t.FLOAT)):
        # Means of 30000 are rounded to 0.002, and a sum of squares would be off by more than the variance.
        np.testing.assert_allclose(results[Inverse], (variance + 1e-5).rsqrt(), rtol=1e-3, err_msg=f"plan {index}")


def test_layernorm_over_several_axes(handle):
    net = Net()
    X, Scale = net.random((3, 4, 5, 6)), net.random((1, 4, 5, 6))
    attributes = fe.Layernorm_attributes().set_forward_phase(fe.NormFwdPhase_t.INFERENCE)
    Y, Mean, Inverse = net.graph.layernorm(X, Scale, None, attributes.set_epsilon(net.input([0.25])))
    x, scale = net.exact(X, Scale)
    assert Mean is None and Inverse is None
    assert_close(net.run(handle, Y), F.layer_norm(x, (4, 5, 6), scale[0], eps=0.25))


@pytest.mark.parametrize("route", ["batchnorm", "bn_finalize"])
def test_running_statistics(handle, route):
    net, channels = Net(), (1, 6, 1, 1)
    X, Scale, Bias, Mean = net.random((4, 6, 5, 5)), net.random(channels), net.random(channels), net.random(channels)
    Variance = net.input(net.rng.random(channels))
    if route == "batchnorm":
        attributes = fe.Batchnorm_attributes().set_previous_running_stats(Mean, Variance, 0.1)
        Y, _, _, *Next = net.graph.batchnorm(X, Scale, Bias, attributes)
    else:
        attributes = fe.BN_finalize_attributes().set_previous_running_stats(Mean, Variance, 0.1)
        sums = net.graph.genstats(X, fe.Genstats_attributes())
        Factor, Shift, _, _, *Next = net.graph.bn_finalize(*sums, Scale, Bias, 1e-5, 100, attributes)
        Y = X * Factor + Shift
    y, next_mean, next_variance = net.run(handle, Y, Next[0].set_in_place(Mean), Next[1].set_in_place(Variance))

    x, *vectors = net.exact(X, Mean, Variance, Scale, Bias)
    assert_close(y, F.batch_norm(x, *(vector.view(-1) for vector in vectors), training=True, momentum=0.1))
    assert_close(next_mean, vectors[0])
    assert_close(next_variance, vectors[1])


@pytest.mark.parametrize("is_constant", [False, True])
def test_batchnorm_inference(handle, is_constant):
    net = Net(np.float16)
    X, W = net.random((2, 8, 6, 6), channels_last), net.random((16, 8, 1, 1), channels_last)
    parameters = net.rng.standard_normal((4, 16)).astype(np.float32)
    tensors = [net.graph.constant(p) if is_constant else net.input(p, dtype=np.float32) for p in parameters]
    Y = net.graph.batchnorm_inference(net.conv(X, W), *tensors, fe.Batchnorm_inference_attributes())
    mean, inverse, scale, bias = torch.from_numpy(parameters)[:, :, None, None]
    assert_close(net.run(handle, Y), (conv_reference(*net.exact(X, W)) - mean) * inverse * scale + bias)


def test_half_batchnorm_with_odd_channels(real_handle):
    net = Net(np.float16)
    X, Scale, Bias = net.random((160, 35, 48, 24)), net.random((1, 35, 1, 1)), net.random((1, 35, 1, 1))
    x, scale, bias = net.exact(X, Scale, Bias)
    Y = forward(net.graph, "batchnorm", X, Scale, Bias)[0]
    assert_close(net.run(real_handle, Y), NORMS["batchnorm"][1](x) * scale + bias)


@pytest.mark.parametrize("length", [64, 333, 1000, 4097, 50257, 131071, 131072, 300_000, 300_001])
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "softmax"])
def test_rows_of_any_length(gpu_handle, name, length):
    net = Net(bfloat16)
    X, Scale, Bias = net.random((3 + 4_000_000 // length, length)), net.random((1, length)), net.random((1, length))
    x, scale, bias = net.exact(X, Scale, Bias)
    if name == "softmax":
        Y, expected = net.graph.softmax(X, fe.Softmax_attributes()), x.softmax(1)
    else:
        Y, expected = forward(net.graph, name, X, Scale, Bias)[0], NORMS[name][1](x) * scale + bias
    for index, results in net.each_plan(gpu_handle, Y):
        assert_close(results[Y], expected, label=f"plan {index}")


@pytest.mark.parametrize(
    ("name", "shape", "parameters", "layout"),
    [
        ("batchnorm", (5, 48, 19, 21), (1, 48, 1, 1), channels_last),
        ("batchnorm", (9, 2, 40, 40), (1, 2, 1, 1), row_major),
        ("layernorm", (2, 9001), (1, 9001), row_major),
    ],
)
@pytest.mark.parametrize("kind", [r"each, staged, \d", "each, staged, spread", "partly staged, spread"])
def test_rows_staged_in_shared_memory(device_handle, monkeypatch, name, shape, parameters, layout, kind):
    favour_configs(monkeypatch, lambda config, problem: re.search(kind, config.name))
    if kind.startswith("partly"):
        shape = (*shape[:-1], 3 * shape[-1])
        monkeypatch.setattr(RowConfig, "fitted", lambda config, *_: [config._replace(ring=config.items // 2 + 1)])
        monkeypatch.setattr("frontend.backends.gpu.reduction.config._waves", _waves.__wrapped__)
    if "spread" in kind and device_handle.device != "emulator":  # a GPU has more SMs to spread over
        shape = (*shape[:-1], 41 * shape[-1])
    net, parameters = Net(np.float16), (1, shape[-1]) if name == "layernorm" else parameters
    Dy, X, Scale, Bias = (net.random(*each) for each in [(shape, layout), (shape, layout), [parameters], [parameters]])
    outputs = [forward(net.graph, name, X, Scale, Bias)[0], backward(net.graph, name, Dy, X, Scale)[0]]

    dy, x, scale, bias = net.exact(Dy, X, Scale, Bias)
    y = NORMS[name][1](x.requires_grad_()) * scale + bias
    for index, results in net.each_plan(device_handle, *outputs):
        for T, expected in zip(outputs, [y.detach(), *torch.autograd.grad(y, x, dy, retain_graph=True)], strict=True):
            assert_close(results[T], expected, label=f"plan {index}")
        assert index or re.search(kind, net.graph.explain())


def test_clusters_merge_again_and_again(device_handle, monkeypatch):
    """Each cluster takes several rows, so its mbarriers are used more than once."""

    def ranked(problem, target):
        configs = [config for _, config in all_configs(problem, target)]
        return [(0, each._replace(block_groups=2)) for each in configs if each.cluster > 1][:3] or [(0, configs[0])]

    if device_handle.backend.target.architecture < 90:
        pytest.skip("needs clusters")
    monkeypatch.setattr("frontend.backends.gpu.reduction.engines.ranked_configs", ranked)
    net = Net()
    Dy, X, Scale = net.random((7, 4096)), net.random((7, 4096)), net.random((1, 4096))
    DX = backward(net.graph, "layernorm", Dy, X, Scale)[0]
    dy, x, scale = net.exact(Dy, X, Scale)
    (dx,) = torch.autograd.grad(NORMS["layernorm"][1](x.requires_grad_()) * scale, x, dy)
    for index, results in net.each_plan(device_handle, DX):
        assert_close(results[DX], dx, label=f"plan {index}")
        assert index or re.search(r"\dx[248] of", net.graph.explain())
