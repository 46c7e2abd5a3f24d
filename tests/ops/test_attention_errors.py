"""Attention refuses what it cannot mean, and says why."""

import numpy as np
import pytest

import frontend as fe
from tests.helpers import Net, configure

Q = (2, 4, 6, 8)


def attend(net, q=Q, k=Q, v=Q, **settings):
    o, _ = net.graph.sdpa(*map(net.random, (q, k, v)), configure(fe.SDPA_attributes(), **settings))
    o.set_output(True)


def backward(net, stats=(2, 4, 6, 1), **settings):
    x, attributes = net.random(Q), configure(fe.SDPA_backward_attributes(), **settings)
    net.graph.sdpa_backward(x, x, x, x, x, net.random(stats), attributes)[0].set_output(True)


def integers(net, *shape):
    return net.input(np.zeros(shape), dtype=np.int32)


def ragged_without_lengths(net):
    x = net.random(Q).set_ragged_offset(integers(net, 3))
    net.graph.sdpa(x, x, x, fe.SDPA_attributes())[0].set_output(True)


def dbias_that_is_the_bias(net):
    bias = net.random((6, 6))
    backward(net, bias=bias, dbias=bias)


CASES = {
    r"q is \(4, 6, 8\), but must be \(batch": lambda net: attend(net, q=(4, 6, 8)),
    "the same head size": lambda net: attend(net, k=(2, 4, 6, 16)),
    "must be a multiple of the 3 of v": lambda net: attend(net, v=(2, 3, 6, 8)),
    "the same batch size": lambda net: attend(net, k=(3, 4, 6, 8)),
    "k holds 6 keys and v 7 values": lambda net: attend(net, v=(2, 4, 7, 8)),
    r"bias is \(6, 5\), but must broadcast to \(2, 4, 6, 6\)": lambda net: attend(net, bias=net.random((6, 5))),
    r"sink is \(4,\), but must broadcast": lambda net: attend(net, sink_token=net.random((4,))),
    "one length for each of 2 sequences": lambda net: attend(net, seq_len_q=integers(net, 3)),
    "seq_len_kv is FLOAT, but must be INT32": lambda net: attend(net, seq_len_kv=net.random((2,))),
    "the padding mask has no lengths": lambda net: attend(net, padding_mask=True),
    r"the k table is \(2, 3\)": lambda net: attend(net, paged_attention_k_table=integers(net, 2, 3)),
    "left_bound cannot be 0": lambda net: attend(net, sliding_window_length=0),
    "dropout_probability cannot be 1.0": lambda net: fe.SDPA_attributes().set_dropout(1.0, 0, 0),
    "set_dropout takes a probability": lambda net: fe.SDPA_attributes().set_dropout(0.5),
    "set_rng_dump needs set_dropout": lambda net: attend(net, rng_dump=net.random((2, 4, 6, 6))),
    "what the score_mod of 'sdpa_0' returned": lambda net: attend(net, score_mod=lambda graph, scores: None),
    "only pointwise": lambda net: attend(net, score_mod=lambda graph, x: graph.softmax(x, fe.Softmax_attributes())),
    "neither an output": lambda net: attend(net, score_mod=lambda graph, scores: (scores * 2).set_output(True)),
    r"stats is \(2, 4, 6\), but must be \(2, 4, 6, 1\)": lambda net: backward(net, stats=(2, 4, 6)),
    "set_dbias needs set_bias": lambda net: backward(net, dbias=net.random((6, 6))),
    "which is in use": dbias_that_is_the_bias,
    "q is ragged, so its lengths are needed": ragged_without_lengths,
}


@pytest.mark.parametrize("message", CASES)
def test_is_refused(message):
    net = Net()
    with pytest.raises(fe.FrontendError, match=message):
        CASES[message](net)
        net.graph.build(fe.create_handle("cpu"))


def test_each_engine_says_why_it_declines():
    net = Net(np.float64)
    attend(net)
    with pytest.raises(fe.GraphNotSupportedError, match=r"attention_mma: it needs operands that are all HALF"):
        net.graph.select_engines(["attention"]).build(fe.create_handle("sm_90"))
