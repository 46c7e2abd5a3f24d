"""RoPE, the causal convolution, cross entropy and sampling, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe
from tests.helpers import Net, assert_close, assert_equal, bfloat16, column_major
from tests.ops import language_references as references

SILU = fe.Causal_conv1d_attributes().set_activation("silu")
SMOOTHED = dict(reduction="sum", label_smoothing=0.2, ignore_index=3)


def leaves(net, *tensors):
    return [values.requires_grad_() for values in net.exact(*tensors)]


def assert_all_close(actual, expected, **tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs.detach(), **tolerance)


@pytest.mark.parametrize(
    "settings", [dict(rope_dim=8, interleaved=True), dict(rope_dim=6, trailing=True, output_scale=0.5)]
)
def test_rope(handle, settings):
    net, attributes = Net(np.float16), fe.Rope_attributes(**settings)
    x, dy = (net.random((2, 5, 16)) for _ in range(2))
    tables = [net.random((5, settings["rope_dim"] // 2), dtype=np.float32) for _ in range(2)]
    results = net.run(handle, net.graph.rope(x, *tables, attributes), net.graph.rope_backward(dy, *tables, attributes))
    y = references.rope(*(values := leaves(net, x, *tables)), **settings)
    assert_all_close(results, [y, *torch.autograd.grad(y, values[0], net.exact(dy))])


@pytest.mark.parametrize(("length", "width"), [(2, 4), (11, 4), (11, 10)])
def test_causal_conv1d(real_handle, length, width):
    net = Net()
    dy, x = net.random((2, 6, length)), net.random((2, 6, length), column_major)
    inputs = x, net.random((6, width)), net.random((6,))
    gradients = net.graph.causal_conv1d_backward(dy, *inputs, SILU)
    results = net.run(real_handle, net.graph.causal_conv1d(*inputs, SILU), *gradients)
    values = leaves(net, *inputs)
    y = F.silu(F.conv1d(values[0], values[1][:, None], values[2], padding=width - 1, groups=6)[..., :length])
    assert_all_close(results, [y, *torch.autograd.grad(y, values, net.exact(dy))])


def test_one_step_shifts_the_state_in_place(handle):
    check_update(handle, length=1)


def test_many_steps_continue_from_the_state(real_handle):
    check_update(real_handle, length=5)


def check_update(handle, length):
    net = Net()
    state, x, weight = net.random((2, 6, 3)), net.random((2, 6, length)), net.random((6, 4))
    joined = torch.cat(net.exact(state, x), 2)
    y, following = net.graph.causal_conv1d_update(x, state, weight, None, SILU)
    y, following = net.run(handle, y, following.set_in_place(state))
    assert_close(y, references.causal_conv1d(joined, *net.exact(weight), activation="silu")[..., 3:])
    assert_equal(following, joined[..., -3:])


@pytest.mark.parametrize("settings", [{}, SMOOTHED | dict(reduction="none")])
def test_cross_entropy(real_handle, settings):
    net, attributes = Net(bfloat16), fe.Cross_entropy_attributes(**settings)
    logits = net.random((2, 3, 37), scale=5)
    labels = net.input([[0, 36, attributes.ignore_index], [7, 7, 20]], dtype=np.int64)
    dloss = net.random((2, 3) if settings else (1,))
    loss = net.graph.cross_entropy(logits, labels, attributes)
    results = net.run(real_handle, loss, net.graph.cross_entropy_backward(dloss, logits, labels, attributes))
    expected = references.cross_entropy(*(values := leaves(net, logits)), *net.exact(labels), **settings)
    assert results[0].dtype == np.float32
    assert_all_close(results, [expected, *torch.autograd.grad(expected, values, net.exact(dloss))])


def test_bad_labels_give_nan_and_ignored_rows_nothing(handle):
    net, attributes = Net(), fe.Cross_entropy_attributes().set_reduction("none")
    logits = net.input([[0, 0], [0, 0], [0, 0], [np.nan, 0], [-np.inf, 1e30]])
    labels = net.input([2, -1, 2**32, -100, 1], dtype=np.int64)
    loss = net.graph.cross_entropy(logits, labels, attributes)
    loss, dx = net.run(handle, loss, net.graph.cross_entropy_backward(1, logits, labels, attributes))
    assert_equal(loss, [np.nan] * 3 + [0, 0])
    assert_equal(dx, [[np.nan] * 2] * 3 + [[0, 0]] * 2)


@pytest.mark.parametrize("settings", [{}, SMOOTHED, dict(reduction="none")])
@pytest.mark.parametrize("stored_bytes", [0, 2**20], ids=["in chunks", "whole"])
def test_linear_cross_entropy(cpu_handle, settings, stored_bytes):
    check_linear(cpu_handle, np.float32, 45, stored_bytes=stored_bytes, **settings)


def test_linear_cross_entropy_in_16_bits(real_handle):
    check_linear(real_handle, bfloat16, 24, stored_bytes=2 * 16 * 8)


@pytest.mark.parametrize("rows", [9, 17])
def test_linear_cross_entropy_of_named_rows_with_one_left_over(device_handle, rows):
    graph, n = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT), fe.Dim("n")
    x, weight, labels = (graph.tensor(fe.Tensor_attributes(dim=dims)) for dims in ([n, 4], [3, 4], [n]))
    labels.set_data_type(fe.DataType_t.INT64)
    attributes = fe.Linear_cross_entropy_attributes(reduction="none", stored_bytes=0)
    doubled = (2 * graph.linear_cross_entropy(x, weight, None, labels, attributes)[0]).set_output(True)
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(rows, 4)).astype("f"), rng.normal(size=(3, 4)).astype("f"), rng.integers(3, size=rows)
    actual = graph.run(dict(zip((x, weight, labels), arrays, strict=True)), device_handle)[doubled]
    *operands, targets = map(torch.from_numpy, arrays)
    assert_close(actual, 2 * F.cross_entropy(F.linear(*operands), targets, reduction="none"))


def check_linear(handle, dtype, classes, stored_bytes, **settings):
    net, attributes = Net(dtype), fe.Linear_cross_entropy_attributes(**settings, stored_bytes=stored_bytes)
    inputs = net.integers((2, 8, 8)), net.integers((classes, 8)), net.integers((classes,))
    if not attributes.label_smoothing:
        net.feeds[inputs[2]][:8] = -np.inf
    given = np.where(np.eye(2, 8), attributes.ignore_index, net.rng.integers(8, classes, (2, 8)))
    labels, dloss = net.input(given, dtype=np.int32), net.random((2, 8) if attributes.reduction == "none" else (1,))
    results = net.run(handle, *net.graph.linear_cross_entropy(*inputs, labels, attributes, dloss))
    loss = references.cross_entropy(F.linear(*(values := leaves(net, *inputs))), *net.exact(labels), **settings)
    assert_close(results[0], loss.detach())
    assert_all_close(results[1:], torch.autograd.grad(loss, values, net.exact(dloss)), through=dtype)


@pytest.mark.parametrize(
    "settings", [dict(temperature=0.7), dict(top_k=5), dict(top_p=0.6), dict(temperature=2.0, top_k=8, top_p=0.8)]
)
def test_sample_draws_the_same_tokens_everywhere(real_handle, settings):
    net = Net(np.float16)
    logits = net.random((4, 8, 50), scale=2)
    tokens = net.graph.sample(logits, 5, net.input([3], dtype=np.int64), fe.Sample_attributes(**settings))
    assert_equal(net.run(real_handle, tokens), references.sample(*net.exact(logits), 5, 3, **settings))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.5, 0, 0.3, 0.1]),
        (dict(temperature=0.5), [0.01, 0.25, 0, 0.09, 0.01]),
        (dict(top_k=3), [0.1, 0.5, 0, 0.3, 0]),
        (dict(top_p=0.7), [0, 0.5, 0, 0.3, 0]),
        (dict(top_k=2, top_p=0.6), [0, 1, 0, 0, 0]),
        (dict(temperature=0.0), [0, 1, 0, 0, 0]),
        (dict(temperature=1e60), [1, 1, 0, 1, 1]),
        (dict(temperature=1e-60), [0, 1, 0, 0, 0]),
        (dict(top_p=1e-60), [0, 1, 0, 0, 0]),
    ],
)
def test_sample_follows_the_probabilities(cpu_handle, settings, shares):
    net, draws = Net(), 10_000
    logits = net.input(torch.tensor([0.1, 0.5, 0, 0.3, 0.1]).log().expand(draws, 5))
    tokens = net.run(cpu_handle, net.graph.sample(logits, 1, 0, fe.Sample_attributes(**settings)))
    counts, shares = np.bincount(tokens.ravel(), minlength=5), np.array(shares) / sum(shares)
    assert (abs(counts - draws * shares) <= 4 * np.sqrt(draws * shares * (1 - shares))).all()


def hopper_plan(declare, *shapes):
    """The inputs are BFLOAT16, and then come 8,192 labels."""
    graph = fe.Graph().set_io_data_type(fe.DataType_t.BFLOAT16)
    inputs = [graph.tensor(fe.Tensor_attributes(dim=shape)) for shape in shapes]
    labels = graph.tensor(fe.Tensor_attributes(dim=[8192], data_type=fe.DataType_t.INT64))
    for result in declare(graph, *inputs, labels):
        result.set_output(True)
    return graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan()


def updated(graph, x, state, weight, _):
    y, following = graph.causal_conv1d_update(x, state, weight, None, SILU)
    return y, following.set_in_place(state)


def both_passes(graph, logits, labels):
    attributes = fe.Cross_entropy_attributes().set_reduction("none")
    return graph.cross_entropy(logits, labels, attributes), graph.cross_entropy_backward(1, logits, labels, attributes)


@pytest.mark.parametrize(
    ("declare", "shapes"),
    [
        (lambda g, x, t, _: [g.rope(x, t, t, fe.Rope_attributes())], [(8, 512, 128), (512, 64)]),
        (lambda g, x, t, _: [g.rope(x, t, t, fe.Rope_attributes(rope_dim=32))], [(8, 512, 128), (512, 16)]),
        (updated, [(8, 4096, 1), (8, 4096, 3), (4096, 4)]),
        (both_passes, [(8192, 32000)]),
        (lambda g, x, _: [g.sample(x, 1, 0, fe.Sample_attributes(temperature=0.8))], [(8, 32000)]),
    ],
)
def test_one_kernel(declare, shapes):
    assert len(hopper_plan(declare, *shapes).kernels) == 1


def test_a_large_vocabulary_needs_under_half_the_memory_of_its_logits():
    def declare(graph, x, weight, labels):
        return graph.linear_cross_entropy(x, weight, None, labels, fe.Linear_cross_entropy_attributes(), 1.0)[:3]

    assert hopper_plan(declare, (8192, 2048), (128256, 2048)).workspace_size < 10**9


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g, x, i: g.rope(x, x, x, fe.Rope_attributes()), "one column for each of the 3 pairs"),
        (lambda g, x, i: g.rope(x, x, x, fe.Rope_attributes(rope_dim=5)), "needs an even number"),
        (lambda g, x, i: g.causal_conv1d(x, x, None, SILU), r"must be \(batch, channels, length\)"),
        (lambda g, x, i: g.cross_entropy(x, i[:1], fe.Cross_entropy_attributes()), "one for each row"),
        (lambda g, x, i: g.cross_entropy(x, x[:, :1], fe.Cross_entropy_attributes()), "labels are FLOAT"),
        (lambda g, x, i: g.cross_entropy_backward(x, x, i, fe.Cross_entropy_attributes()), "but its gradient is"),
        (lambda g, x, i: g.linear_cross_entropy(x, i, None, i, fe.Linear_cross_entropy_attributes())[0], "the weight"),
        (lambda g, x, i: g.sample(x, i, 0, fe.Sample_attributes()), "each must be one number"),
        (lambda g, x, i: fe.Sample_attributes().set_top_p(0.0), "greater than 0"),
    ],
)
def test_errors(cpu_handle, declare, message):
    net = Net()
    with pytest.raises(fe.FrontendError, match=message):
        net.run(cpu_handle, declare(net.graph, net.random((4, 6)), net.input([0, 1, 2, 3], dtype=np.int32)))
