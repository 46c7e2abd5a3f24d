"""The strides of outputs. Each expected value is what nvidia-cudnn-frontend 1.23.0 gives after `validate`."""

import pytest

import frontend.cudnn as cudnn

from .test_cudnn import new_graph

TRAINING = cudnn.norm_forward_phase.TRAINING
NCHW, NHWC, CWHN = [60, 20, 5, 1], [60, 1, 15, 3], [1, 40, 2, 8]
TENSORS = {
    "nchw": ([2, 3, 4, 5], NCHW),
    "nhwc": ([2, 3, 4, 5], NHWC),
    "cwhn": ([2, 3, 4, 5], CWHN),
    "channel": ([1, 3, 1, 1], [3, 1, 1, 1]),
    "image": ([1, 3, 4, 5], NCHW),
    "sample": ([2, 1, 1, 1], [1, 1, 1, 1]),
    "plane": ([2, 3, 1, 1], [3, 1, 1, 1]),
    "row": ([1, 1, 1, 5], [5, 5, 5, 1]),
    "column": ([2, 3, 4, 1], [12, 4, 1, 1]),
    "adaptive": ([2, 1, 1, 5], [5, 5, 5, 1]),
    "one": ([1, 1, 1, 1], [1, 1, 1, 1]),
}
CASES = {
    "add": (lambda g, t: [g.add(t("nhwc"), t("nchw"))], [NCHW]),
    "bias": (lambda g, t: [g.bias(t("nhwc"), t("channel"))], [NHWC]),
    "select": (lambda g, t: [g.binary_select(t("nchw"), t("nhwc"), t("cwhn"))], [CWHN]),
    "backward": (lambda g, t: [g.relu_backward(t("nchw"), t("nhwc"))], [NHWC]),
    "virtual": (lambda g, t: [g.relu(g.add(t("nchw"), t("cwhn")))], [CWHN]),
    "broadcast": (lambda g, t: [g.relu(g.add(t("column"), t("row")))], [[60, 20, 1, 4]]),
    "concatenate": (lambda g, t: [g.concatenate([t("column"), t("column")], 3)], [[24, 8, 1, 4]]),
    "layernorm": (
        lambda g, t: g.layernorm(TRAINING, t("cwhn"), t("row"), t("row"), t("one")),
        [CWHN, [1, 8, 2, 8], [1, 8, 2, 8]],
    ),
    "rmsnorm": (lambda g, t: g.rmsnorm(TRAINING, t("nhwc"), t("row"), None, t("one")), [NHWC, [12, 1, 3, 3]]),
    "instancenorm": (
        lambda g, t: g.instancenorm(TRAINING, t("cwhn"), t("channel"), t("channel"), t("one")),
        [CWHN, [3, 1, 3, 3], [3, 1, 3, 3]],
    ),
    "batchnorm": (
        lambda g, t: g.batchnorm(t("nchw"), *map(t, ["channel"] * 4), t("one"), t("one")),
        [NCHW, *[[3, 1, 3, 3]] * 4],
    ),
    "layernorm_backward": (
        lambda g, t: g.layernorm_backward(t("nchw"), t("nchw"), t("image"), t("sample"), t("sample")),
        [NHWC] * 3,
    ),
    "adalayernorm_backward": (
        lambda g, t: g.adalayernorm_backward(t("nhwc"), t("nhwc"), t("adaptive"), t("column"), t("column")),
        [NCHW, [5, 5, 5, 1], [5, 5, 5, 1]],
    ),
}


def strides_in(graph, declare):
    outputs = [y.set_output(True) for y in declare(graph, lambda name: graph.tensor(*TENSORS[name]))]
    before = [y.get_stride() for y in outputs]  # by which a program may already allocate
    graph.validate()
    assert [y.get_stride() for y in outputs] == before
    return before


@pytest.mark.parametrize("name", CASES)
def test_outputs_get_the_strides_that_cudnn_infers(name):
    declare, expected = CASES[name]
    assert strides_in(new_graph(), declare) == expected
