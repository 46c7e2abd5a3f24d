"""Random numbers."""

import numpy as np
import pytest
from scipy import stats

import frontend as fe
from tests.helpers import Net, assert_close, assert_equal, column_major, configure, favour_configs, row_major


def draw(handle, distribution, shape, seed=1, offset=0, **settings):
    net = Net()
    attributes = configure(fe.Rng_attributes(), distribution=fe.RngDistribution_t[distribution], dim=shape, **settings)
    return net.run(handle, net.graph.rng(*(net.input([n], dtype=np.int64) for n in (seed, offset)), attributes))


def test_the_generator_is_philox(handle):
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # Random123's answer for a zero key and counter
    assert_equal(draw(handle, "UNIFORM", [4], seed=0), (words >> 8) / 2**24)


@pytest.mark.parametrize(
    ("shape", "layout"), [([6, 32], row_major), ([5, 7], row_major), ([5, 31], row_major), ([8, 12], column_major)]
)
def test_every_back_end_and_layout_has_one_stream(handle, shape, layout):
    cpu, count, start = fe.create_handle("cpu"), int(np.prod(shape)), {"seed": -(2**40) - 3, "offset": 2**33 + 1}
    for distribution, check in (("UNIFORM", assert_equal), ("NORMAL", assert_close)):
        expected = draw(cpu, distribution, [count], **start).reshape(shape)
        check(draw(handle, distribution, shape, stride=layout(shape), **start), expected)


@pytest.mark.parametrize(("distribution", "name"), [("UNIFORM", "uniform"), ("NORMAL", "norm")])
def test_distributions(real_handle, distribution, name):
    first, other_offset, other_seed = (draw(real_handle, distribution, [10**5], *n) for n in [(1, 0), (1, 1), (2, 0)])
    assert stats.kstest(first, name).pvalue > 0.01
    assert np.abs(np.corrcoef([first, other_offset, other_seed, np.roll(first, 1)]) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_bernoulli(handle, probability):
    ones = draw(handle, "BERNOULLI", [500], bernoulli_probability=probability)
    assert_equal(ones, draw(handle, "UNIFORM", [500]) < probability)


def test_a_seed_in_the_attributes(handle):
    net = Net()
    attributes = fe.Rng_attributes().set_distribution(fe.RngDistribution_t.UNIFORM).set_dim([9]).set_seed(1)
    assert_equal(net.run(handle, net.graph.rng(attributes)), draw(handle, "UNIFORM", [9]))


# Each takes a net and a function that applies dropout to a tensor, and has one kernel.
FUSED = {
    "vectors": lambda net, drop: drop(net.integers([6, 32])),
    "a tail": lambda net, drop: drop(net.integers([5, 31])),
    "columns": lambda net, drop: drop(net.integers([8, 12], column_major)),
    "epilogue": lambda net, drop: drop(net.integers([70, 32]) @ net.integers([32, 48])),
    "odd epilogue": lambda net, drop: drop(net.integers([70, 32]) @ net.integers([32, 47])),
    "rows": lambda net, drop: net.reduce(drop(net.integers([6, 64])), "ADD", [1]),
    "unaligned rows": lambda net, drop: net.reduce(drop(net.integers([6, 128], [129, 1])), "ADD", [1]),
    "across rows": lambda net, drop: net.reduce(drop(net.integers([6, 64])), "ADD", [0]),
    "prologue": lambda net, drop: net.pool(drop(net.integers([2, 8, 4, 4])), window=[2, 2])[0],
}


@pytest.mark.parametrize("name", FUSED)
def test_dropout_fuses(device_handle, name, monkeypatch):
    if name == "unaligned rows":
        favour_configs(monkeypatch, lambda config, problem: config.is_unaligned(problem))

    def run(handle):
        net = Net(np.float16)
        seed = net.input([[[[[7]]]]], dtype=np.int64)
        mask = fe.Rng_attributes(distribution=fe.RngDistribution_t.BERNOULLI, bernoulli_probability=0.5)
        y = FUSED[name](net, lambda x: x * net.graph.rng(seed, 1, mask.set_dim(x.get_dim())))
        if "epilogue" in name and handle is device_handle:
            net.graph.select_engines(["implicit_gemm_mma"])
        return net.run(handle, y), net.graph

    actual, graph = run(device_handle)
    assert_equal(actual, run(fe.create_handle("cpu"))[0])
    assert len(graph.compilation.plan().picks) == 1
