"""Ragged tensors in operations other than attention, and the arrays that they take."""

import numpy as np
import pytest

import frontend as fe
from tests.helpers import Net, assert_equal, packed
from tests.runtime.devices import on_device, to_host

DIMS = (3, 2, 4, 8)
STRIDES = packed(DIMS, [0, 2, 1, 3])
ROWS = np.arange(6 * 2 * 8, dtype=np.float32).reshape(6, 2, 8)


def ragged_input(net, rows=ROWS, starts=(0, 4, 4, 6)):
    x, offsets = net.random(DIMS, STRIDES), net.input(np.array(starts) * 16, dtype=np.int32)
    net.feeds[x] = rows
    return x.set_ragged_offset(offsets), offsets


def test_missing_rows_read_as_zeros_and_are_not_written(handle):
    net = Net()
    x, offsets = ragged_input(net)
    y = (x + 1).set_stride(STRIDES).set_ragged_offset(offsets)
    flat, sums = net.run(handle, y, net.reduce(x, "ADD", [2]))
    assert_equal(flat[: ROWS.size], ROWS.ravel() + 1)
    assert_equal(sums[:, :, 0], [ROWS[:4].sum(0), np.zeros((2, 8)), ROWS[4:].sum(0)])


def test_offsets_may_count_rows_of_different_widths(handle):
    net = Net()
    x, starts = net.random(DIMS, STRIDES), net.input(np.array([0, 4, 4, 6]), dtype=np.int32)
    net.feeds[x] = ROWS
    y = x.set_ragged_offset(starts).set_ragged_offset_multiplier(16)[:, :1] + 1
    flat = net.run(handle, y.set_stride([32, 8, 8, 1]).set_ragged_offset(starts).set_ragged_offset_multiplier(8))
    assert_equal(flat[: 6 * 8], ROWS[:, 0].ravel() + 1)


def test_execute_stays_inside_an_array_of_only_the_real_rows():
    net, memory = Net(), np.full((8, 2, 8), -1, np.float32)
    x, offsets = ragged_input(net)
    y = (x * 2).set_stride(STRIDES).set_ragged_offset(offsets).set_output(True)
    net.graph.build(fe.create_handle("cpu")).execute(net.feeds | {y: memory[:6]})
    assert_equal(memory, np.concatenate([ROWS * 2, np.full((2, 2, 8), -1)]))


def test_an_array_with_other_strides_is_refused():
    net = Net()
    x, _ = ragged_input(net, np.asfortranarray(ROWS))
    with pytest.raises(fe.FrontendError, match="takes a contiguous array"):
        net.run(fe.create_handle("cpu"), x + 1)


def test_offsets_need_an_end():
    net = Net()
    x, _ = ragged_input(net, starts=(0, 4, 4))
    with pytest.raises(fe.FrontendError, match="must be 4 INT32 or INT64 numbers"):
        net.run(fe.create_handle("cpu"), x + 1)


def doubling(starts, strides=STRIDES):
    """A dense input, and twice that as a ragged output."""
    net = Net()
    x, offsets = net.random(DIMS), net.input(np.array(starts), dtype=np.int64)
    return net, net.feeds[x], (x * 2).set_stride(strides).set_ragged_offset(offsets).set_output(True)


def test_run_returns_an_output_that_holds_every_sequence_and_zeros_between(handle):
    net, x, y = doubling([32, 1024, 1040, 1040])
    expected = np.zeros(1040, np.float32)
    expected[32:96], expected[1024:] = 2 * x[0].swapaxes(0, 1).ravel(), 2 * x[1, :, 0].ravel()
    assert_equal(net.run(handle, y), expected)
    feeds = {tensor: on_device(handle, array) for tensor, array in net.feeds.items()}
    assert_equal(to_host(net.graph.run(feeds)[y]), expected)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([-16, 0, 16, 32], "elements -16 to -1"),
        ([0, 17, 48, 64], "no multiple of 4"),
        ([0, 0, 2**62, 2**63 - 1], "bytes"),
    ],
)
def test_run_refuses_impossible_offsets(handle, starts, message):
    net, _, y = doubling(starts)
    with pytest.raises(fe.FrontendError, match=message):
        net.run(handle, y)


def test_run_refuses_an_input_that_lacks_rows(handle):
    net = Net()
    x, _ = ragged_input(net, ROWS[:5])
    with pytest.raises(fe.FrontendError, match=r"sequence 2 .* elements 64 to 95, but its array has 80"):
        net.run(handle, x + 1)


def test_the_cpu_checks_the_offsets_at_every_launch(cpu_handle):
    net, _, y = doubling([0, 16, 32, 48])
    memory = np.zeros(96, np.float32)
    launch = net.graph.bind(net.feeds | {y: memory[:48]}, None, cpu_handle)
    launch()
    list(net.feeds.values())[1][-1], memory[:] = 64, 0
    with pytest.raises(fe.FrontendError, match="its array has 48"):
        launch()
    assert not memory.any()


def test_a_raw_address_is_trusted(handle):
    net, x, y = doubling([-16, 0, 0, 0])
    memory = on_device(handle, np.zeros(32, np.float32))
    address = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data.ptr
    net.graph.build(handle).execute({t: on_device(handle, a) for t, a in net.feeds.items()} | {y: address + 64})
    assert_equal(to_host(memory), [*(2 * x[0, :, 0].ravel()), *[0] * 16])


# Offsets in rows, for an array of 6 rows; and the rows of each sequence that lie inside it.
WILD_OFFSETS = [
    ([0, 4, 8, 12], [4, 2, 0]),
    ([-2, 2, 3, 3], [0, 1, 0]),
    ([5, 1, 3, -7], [0, 2, 0]),
    ([-(2**56), 2**56, 5, 2**56], [0, 0, 1]),
    ([2**28, 2**28 + 4, 2**32, 2**32 + 4], [0, 0, 0]),
]


def amid(handle, array, filler):
    """A device's copy of a flat array, and the larger one in whose middle it lies."""
    whole = on_device(handle, np.pad(array, 1024, constant_values=filler))
    return whole[1024:-1024], whole


@pytest.mark.parametrize("is_loaded", [False, pytest.param(True, marks=pytest.mark.nvrtc)])
def test_kernels_stay_inside_ragged_arrays(device_handle, is_loaded):
    net = Net()
    x, offsets = net.random(DIMS, STRIDES), net.input(np.zeros(4), dtype=np.int64)
    y = (x.set_ragged_offset(offsets) + 1).set_stride(STRIDES).set_ragged_offset(offsets).set_output(True)
    sums = net.reduce(x, "ADD", [1, 2, 3]).set_output(True)
    graph = net.graph.build(device_handle)
    graph = fe.Graph().deserialize(graph.serialize(), device_handle) if is_loaded else graph
    for starts, counts in WILD_OFFSETS:
        (source, _), (target, whole) = (
            amid(device_handle, ROWS.ravel(), np.nan),
            amid(device_handle, 0 * ROWS.ravel(), 0),
        )
        totals = on_device(device_handle, np.zeros((3, 1, 1, 1), np.float32))
        graph.execute({x: source, offsets: on_device(device_handle, 16 * np.array(starts)), y: target, sums: totals})
        parts = [slice(start, start + count) for start, count in zip(starts, counts, strict=False)]
        expected = np.zeros_like(ROWS)
        for part in parts:
            expected[part] = ROWS[part] + 1
        assert_equal(to_host(whole), np.pad(expected.ravel(), 1024))
        assert_equal(to_host(totals).ravel(), [ROWS[part].sum() for part in parts])


@pytest.mark.parametrize("engine", ["attention_wgmma", "attention_mma"])
def test_attention_stays_inside_ragged_arrays(device_handle, engine):
    net = Net(np.float16)
    offsets, lengths = net.input(np.zeros(4), dtype=np.int64), net.input(np.full(3, 4), dtype=np.int32)
    x = net.random(DIMS, STRIDES).set_ragged_offset(offsets)
    o, _ = net.graph.sdpa(x, x, x, fe.SDPA_attributes().set_seq_len_q(lengths).set_seq_len_kv(lengths))
    o.set_stride(STRIDES).set_ragged_offset(offsets).set_output(True)
    graph = net.graph.select_engines([engine]).build(device_handle)
    ones = np.ones(ROWS.size, np.float16)
    for starts, counts in WILD_OFFSETS:
        (source, _), (target, whole) = amid(device_handle, ones, np.nan), amid(device_handle, 0 * ones, 0)
        pack = {offsets: 16 * np.array(starts), lengths: net.feeds[lengths]}
        graph.execute({t: on_device(device_handle, a) for t, a in pack.items()} | {x: source, o: target})
        expected = np.zeros_like(ROWS)  # a mean of ones, unless a NaN from outside the array got in
        for start, count in zip(starts, counts, strict=False):
            expected[start : start + count] = 1
        assert_equal(to_host(whole), np.pad(expected.ravel(), 1024))
