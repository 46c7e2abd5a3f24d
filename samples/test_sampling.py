"""Choosing the next token: with `sample`, or from its parts: argmax, top-k, sort and a cumulative sum."""

import numpy as np

import frontend as fe

PROBABILITIES = np.array([[0.05, 0.5, 0.1, 0.3, 0.05]], np.float32)


def test_drawing_tokens():
    logits = np.log(PROBABILITIES).repeat(100, axis=0)
    graph = fe.Graph()
    Logits = graph.tensor_like(logits)
    Step = graph.tensor(fe.Tensor_attributes().set_data_type(fe.DataType_t.INT64).set_is_pass_by_value(True))
    attributes = fe.Sample_attributes().set_temperature(0.9).set_top_k(4).set_top_p(0.75)
    Tokens = graph.sample(Logits, 1234, Step, attributes).set_output(True)  # a seed, and an offset for each step

    first, second = (graph.run({Logits: logits, Step: step})[Tokens] for step in range(2))

    assert set(first.ravel()) == {1, 3}
    assert (first != second).any()


def test_greedy_and_top_k():
    graph = fe.Graph()
    P = graph.tensor_like(PROBABILITIES)
    Best = graph.argmax(P, fe.Argmax_attributes()).set_output(True)
    _, Tokens = graph.topk(P, fe.Topk_attributes().set_k(4))
    Tokens.set_output(True)
    results = graph.run({P: PROBABILITIES})
    assert results[Best].tolist() == [[1]]
    assert results[Tokens].tolist() == [[1, 3, 2, 0]]  # the first of two equals wins


def test_top_p():
    """Keeps the likeliest tokens until their probabilities reach 0.75."""
    graph = fe.Graph()
    P = graph.tensor_like(PROBABILITIES)
    Sorted, Tokens = graph.sort(P, fe.Sort_attributes().set_descending(True))
    Before = graph.cumsum(Sorted, fe.Cumsum_attributes().set_exclusive(True))
    Kept = graph.scatter_elements(P, Tokens, Sorted * (Before < 0.75), fe.Scatter_attributes().set_axis(1))
    Kept.set_output(True)
    assert np.allclose(graph.run({P: PROBABILITIES})[Kept], [[0, 0.5, 0, 0.3, 0]])
