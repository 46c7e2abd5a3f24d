"""Runs one convolution with each algorithm, and lets `autotune` find the fastest. `frontend find conv` prints times.

The inputs are small whole numbers, so float32 sums are exact in any order, and every algorithm gives the same digest.
Only FFT rounds on the way, so its results must first be rounded to whole numbers.
"""

import numpy as np

import frontend as fe


def ramp(shape, start: int, period: int) -> np.ndarray:
    return (np.arange(start, start + np.prod(shape), dtype=np.int32) % period).astype(np.float32).reshape(shape)


def digest(y: np.ndarray) -> float:
    return np.einsum("nchw,nchw", ramp(y.shape, 1, 83), y, dtype=np.float64)


def convolution(x_shape):
    inputs = {"x": ramp(x_shape, 1, 71), "w": ramp((32, 3, 5, 5), 2, 71)}
    graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT)
    X, W = (graph.tensor_like(array, name) for name, array in inputs.items())
    graph.conv_fprop(X, W, fe.Conv_attributes().set_padding([2, 2])).set_output(True).set_name("y")
    return graph, inputs


def run_each_engine(x_shape):
    graph, _ = convolution(x_shape)
    names = [engine.name for engine in graph.get_engines() if not engine.declined]
    assert {"direct", "explicit_gemm"} <= set(names)
    for name in names:
        graph, inputs = convolution(x_shape)
        y = graph.select_engines([name]).run(inputs)["y"]
        yield name, y.round() if name == "fft" else y


def test_each_engine_on_small_images():
    for name, y in run_each_engine((2, 3, 29, 29)):
        assert digest(y) == 185650012523, name


def test_each_engine_at_full_size():
    for name, y in run_each_engine((64, 3, 229, 229)):
        assert y.flat[:3].tolist() == [26692, 36473, 46314], name
        assert y.flat[-3:].tolist() == [53855, 43222, 32511], name
        assert digest(y) == 398982267344241, name


def test_the_fastest_engine():
    graph, inputs = convolution((2, 3, 29, 29))

    graph.deselect_numeric_notes([fe.NumericalNote_t.FFT]).autotune()  # so that the result stays exact

    print(graph.explain())
    assert digest(graph.run(inputs)["y"]) == 185650012523
