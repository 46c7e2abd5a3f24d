"""Convolution by FFT and by Winograd's transforms: their results, their errors, and when the heuristics take them."""

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.backends.gpu.conv import fft
from tests.helpers import Net, assert_close, assert_equal, bfloat16, channels_last, conv_reference, gapped, row_major

Note = fe.NumericalNote_t


def declared(net, kind, x_shape, w_shape, pre, post, layout=row_major, draw=Net.random, spoil=None):
    """One pass of a convolution, and its result in float64. `spoil` changes the arrays of its two operands."""
    settings = dict(pre_padding=pre, post_padding=post)
    x, w = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in (x_shape, w_shape))
    y_shape = conv_reference(x, w, **settings).shape
    shapes = {"fprop": (x_shape, w_shape), "dgrad": (y_shape, w_shape), "wgrad": (y_shape, x_shape)}[kind]
    A, B = (draw(net, shape, layout) for shape in shapes)
    if spoil:
        spoil(net.feeds[A], net.feeds[B])
    a, b = net.exact(A, B)
    if kind == "fprop":
        return net.conv(A, B, **settings), conv_reference(a, b, **settings)
    if kind == "dgrad":
        return net.dgrad(A, B, **settings).set_dim(x_shape), torch.autograd.grad(
            conv_reference(x, b, **settings), x, a
        )[0]
    return net.wgrad(A, B, **settings).set_dim(w_shape), torch.autograd.grad(conv_reference(b, w, **settings), w, a)[0]


@pytest.fixture
def results(handle, monkeypatch, select_candidates):
    """The results of the best candidate whose name matches a pattern, or on a GPU of several."""

    def run(net, pattern, Y):
        pattern = pattern.split()[0] if handle.device == "cpu" else pattern
        plans = 6 if handle.device.startswith("cuda") else 1
        select_candidates(pattern)
        monkeypatch.setattr("frontend.planner.choices.RANKED_PLANS", {fe.HeurMode_t.A: plans})
        return [found[Y] for _, found in net.each_plan(handle, Y)]

    return run


def poison(a, b):
    a.flat[3], a.flat[a.size // 2], a.flat[-2] = np.inf, np.nan, -np.inf


FFTS = {
    "causal": ("fft .*fused", np.float32, "fprop", (2, 3, 300), (3, 1, 300), [299], [0], row_major),
    "depthwise": ("fft .*fused", np.float16, "dgrad", (2, 8, 14, 19), (8, 1, 13, 7), [6, 0], [6, 9], channels_last),
    "overlap-save": ("fft .*spectra", np.float64, "fprop", (1, 4, 3000, 1), (6, 2, 17, 1), [3, 0], [1, 0], gapped),
    "long pattern": ("fft .*products", bfloat16, "wgrad", (3, 9, 2, 900), (5, 9, 1, 16), [0, 8], [0, 7], row_major),
    "volume": (
        "fft .*products",
        np.float32,
        "dgrad",
        (1, 2, 5, 9, 6),
        (3, 2, 2, 3, 4),
        [1, 1, 0],
        [0, 1, 5],
        row_major,
    ),
}


@pytest.mark.parametrize("name", FFTS)
def test_fft(results, name):
    pattern, dtype, *convolution = FFTS[name]
    net = Net(dtype)
    Y, y = declared(net, *convolution)
    Scale = net.input(2.0 ** net.rng.integers(-1, 2, y.shape), convolution[-1])
    for result in results(net, pattern, Y * Scale):
        assert_close(result, y * net.exact(Scale)[0])


def test_fft_cuts_both_the_outputs_and_the_taps_where_neither_fit(results, monkeypatch):
    tiles = fft.tiles
    monkeypatch.setattr(fft, "tiles", lambda axes, most_points: tiles(axes, 32))
    net = Net()
    Y, y = declared(net, "fprop", (2, 2, 150), (2, 1, 100), [60], [9])
    for result in results(net, "fft ", Y):
        assert_close(result, y)


@pytest.mark.parametrize(
    "pattern, case",
    [
        ("fft .*fused", ("fprop", (2, 3, 300), (3, 1, 300), [299], [0])),
        ("winograd on", ("fprop", (2, 5, 9, 11), (7, 5, 3, 3), [1, 1], [1, 1])),
        ("winograd 4x4", ("dgrad", (2, 70, 9, 15), (11, 70, 3, 3), [2, 0], [1, 1], channels_last)),
    ],
    ids=["fft", "6x6", "4x4"],
)
def test_an_infinity_or_nan_reaches_only_the_outputs_that_depend_on_it(results, pattern, case):
    net = Net()
    Y, y = declared(net, *case, spoil=poison)
    assert y.isfinite().any() and y.isnan().any() and y.isinf().any()
    for result in results(net, pattern, Y):
        np.testing.assert_allclose(result, y, atol=1e-3)


@pytest.mark.parametrize(
    "handle",
    [pytest.param("emulator", marks=pytest.mark.emulator), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_small_winograd_is_exact_on_integers_and_keeps_to_each_window(results):
    def add_outliers(x, w):
        x[:, :, -1], x[:, :, :, 0] = 1e30, -1e30

    net = Net()
    Y, y = declared(
        net, "fprop", (3, 19, 10, 13), (66, 19, 3, 3), [2, 1], [0, 1], row_major, Net.integers, add_outliers
    )
    for result in results(net, "winograd 4x4", Y):
        assert_equal(result[:, :, :-1, 2:], y[:, :, :-1, 2:].numpy())


LARGE = {
    Note.FFT: (fe.DataType_t.HALF, (8, 64, 4096), (64, 1, 4096), [4095], [0]),
    Note.WINOGRAD_TILE_6x6: (fe.DataType_t.DOUBLE, (64, 256, 28, 28), (256, 256, 3, 3), [1, 1], [1, 1]),
    Note.WINOGRAD_TILE_4x4: (fe.DataType_t.FLOAT, (64, 128, 28, 28), (128, 128, 3, 3), [1, 1], [1, 1]),
}


def planned(dtype, x_shape, w_shape, pre, post):
    graph = fe.Graph().set_io_data_type(dtype)
    X, W = (graph.tensor(fe.Tensor_attributes(dim=shape)) for shape in (x_shape, w_shape))
    graph.conv_fprop(X, W, fe.Conv_attributes().set_pre_padding(pre).set_post_padding(post)).set_output(True)
    return graph.build_operation_graph(fe.create_handle("sm_90"))


@pytest.mark.parametrize("note", [Note.FFT, Note.WINOGRAD_TILE_6x6])
def test_heuristics_mix_windows_only_when_allowed(note):
    assert note not in planned(*LARGE[note]).get_numeric_notes_for_plan_at_index(0)
    assert f"needs allow_numeric_notes for {note.name}" in planned(*LARGE[note]).explain()
    assert note in planned(*LARGE[note]).allow_numeric_notes([note]).get_numeric_notes_for_plan_at_index(0)
    graph = planned(*LARGE[note]).allow_numeric_notes([note]).deselect_numeric_notes([note])
    assert note not in graph.get_numeric_notes_for_plan_at_index(0)
    (choice,) = planned(*LARGE[note]).compilation.choices.choices
    assert sum(note in candidate.notes for candidate in choice.shortlist(3)) == 3


def test_small_winograd_leaves_a_double_input_to_the_other_engines():
    net = Net()
    net.conv(net.integers((8, 32, 8, 8), dtype=np.float64), net.integers((64, 32, 3, 3))).set_output(True)
    net.graph.set_compute_data_type(fe.DataType_t.FLOAT).select_engines(["winograd"])
    assert "winograd on" in net.graph.build_operation_graph(fe.create_handle("sm_90")).get_plan_name_at_index(0)


def test_heuristics_take_small_winograd_unless_it_is_deselected():
    graph = planned(*LARGE[Note.WINOGRAD_TILE_4x4])
    assert Note.WINOGRAD_TILE_4x4 in graph.get_numeric_notes_for_plan_at_index(0)
    assert graph.get_workspace_size() == 16 * 128 * 128 * 4
    assert not graph.deselect_numeric_notes([Note.WINOGRAD]).get_numeric_notes_for_plan_at_index(0)
