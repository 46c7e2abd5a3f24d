"""How many kernels a graph becomes on Hopper, and how long planning takes."""

import sys
import time

import numpy as np
import pytest

import frontend as fe
from benchmarks.builds import plan_a_tower
from tests.helpers import Net, channels_last

ROWS, IMAGE, CHANNELS = (4096, 1024), (32, 64, 28, 28), (1, 64, 1, 1)


def declare(net, shape, layout=None):
    attributes = fe.Tensor_attributes().set_dim(shape)
    return net.graph.tensor(attributes.set_stride(layout(shape)) if layout else attributes)


def conv(net, filters=64):
    return net.conv(
        declare(net, IMAGE, channels_last), declare(net, (filters, 64, 3, 3), channels_last), padding=[1, 1]
    )


def add_and_rmsnorm(net):
    total = declare(net, ROWS) + declare(net, ROWS)
    return total, net.graph.rmsnorm(total, declare(net, (1, 1024)), fe.Rmsnorm_attributes())[0]


def gated_silu(net):
    both = declare(net, ROWS)
    return [net.graph.swish(both[:, :512]) * both[:, 512:]]


def rope(net):
    x, cos, sin = declare(net, (4, 32, 512, 128)), declare(net, (512, 128)), declare(net, (512, 128))
    return [x * cos + net.concatenate([-x[..., 64:], x[..., :64]], -1) * sin]


def scaled_softmax(net):
    return [net.graph.softmax(declare(net, ROWS) * 0.125 + declare(net, (1, 1024)), fe.Softmax_attributes())]


def layernorm_and_gelu(net):
    y, *statistics = net.graph.layernorm(*(declare(net, s) for s in (ROWS, [1024], [1024])), fe.Layernorm_attributes())
    return net.graph.gelu(y), *statistics


def several_outputs(net):
    x = declare(net, ROWS)
    return net.graph.relu(x), x > 0, x * x


def around_a_gather(net):
    indices = declare(net, [300]).set_data_type(fe.DataType_t.INT32)
    return [net.graph.gather(declare(net, ROWS) * 2, indices, fe.Gather_attributes()) + declare(net, (300, 1024))]


def around_pooling(net):
    return [net.pool(net.graph.relu(declare(net, IMAGE, channels_last)), window=[2, 2])[0] * 2]


def views(net):
    return [-net.transpose(net.reshape(declare(net, ROWS), [64, 64, 1024])[1:, ::2], [1, 0, 2])]


def constant_batchnorm(net):
    parameters = [net.graph.constant(net.rng.random(CHANNELS, np.float32)) for _ in range(4)]
    return [net.graph.relu(net.graph.batchnorm_inference(conv(net), *parameters, fe.Batchnorm_inference_attributes()))]


def concatenated_convolutions(net):
    return [net.concatenate([conv(net), net.graph.relu(conv(net, 32))], 1)]


def convolution_with_statistics(net):
    y = conv(net)
    return y, *net.graph.genstats(y, fe.Genstats_attributes())


KERNELS = {
    add_and_rmsnorm: 1,
    gated_silu: 1,
    rope: 1,
    scaled_softmax: 1,
    layernorm_and_gelu: 1,
    several_outputs: 1,
    around_a_gather: 1,
    around_pooling: 1,
    views: 1,
    constant_batchnorm: 1,
    concatenated_convolutions: 2,
    convolution_with_statistics: 3,  # two merge the tiles' sums, as so few columns would give one too few blocks
}


@pytest.mark.parametrize("outputs", KERNELS, ids=lambda function: function.__name__)
def test_kernel_count(outputs):
    net = Net(np.float16)
    for tensor in outputs(net):
        tensor.set_output(True)
    explanation = net.graph.build(fe.create_handle("sm_90")).explain()
    assert f" {KERNELS[outputs]} kernel" in explanation.splitlines()[0], explanation
    assert "apart" not in explanation


def test_planning_is_linear_and_does_not_recurse():
    def seconds(nodes):
        start = time.process_time()
        plan_a_tower(nodes)
        return time.process_time() - start

    assert sys.getrecursionlimit() < 5000
    plan_a_tower(50)
    assert seconds(5000) < 20 * seconds(500)  # a square law would give 100
