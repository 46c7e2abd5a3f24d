"""Saving a graph, which any device can build, and a plan, which loads without planning or compiling."""

import numpy as np

import frontend as fe

x, w = np.arange(32, dtype=np.float32).reshape(4, 8), np.eye(8, 3, dtype=np.float32)


def declare() -> fe.Graph:
    graph = fe.Graph()
    (graph.tensor_like(x, "x") @ graph.constant(w)).set_output(True).set_name("y")
    return graph


def test_graph_as_json(tmp_path):
    (tmp_path / "model.json").write_text(declare().to_json(), "utf-8")

    loaded = fe.Graph().deserialize((tmp_path / "model.json").read_bytes())

    np.testing.assert_array_equal(loaded.run({"x": x})["y"], x @ w)


def test_built_plan(tmp_path):
    (tmp_path / "model.plan").write_bytes(declare().serialize())

    loaded = fe.Graph().deserialize((tmp_path / "model.plan").read_bytes())

    np.testing.assert_array_equal(loaded.run({"x": x})["y"], x @ w)
