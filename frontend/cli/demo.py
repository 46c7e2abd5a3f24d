"""`frontend demo`."""

import numpy as np
import typer

import frontend as fe

from ..inspection.text import duration
from ..layout import channels_last, packed
from .common import Device, describe_device

SHAPES = {"x": (8, 64, 56, 56), "w": (64, 64, 3, 3), "bias": (1, 64, 1, 1)}


def demo(device: Device = None) -> None:
    """Run a convolution, bias, ReLU and max pooling as one graph, and check the result."""
    handle, rng = fe.create_handle(device), np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape).astype(np.float16) for name, shape in SHAPES.items()}

    graph = _declare()
    y = graph.run(inputs, handle)["y"].astype(np.float64)
    expected = _declare().run(inputs, fe.create_handle("cpu"))["y"].astype(np.float64)
    error = np.abs(y - expected).max() / np.abs(expected).max()

    typer.echo(f"Device:    {describe_device(handle)}")
    typer.echo(f"Graph:     conv, bias, ReLU, max pooling in HALF, channels last: {SHAPES['x']} -> {y.shape}")
    typer.echo(graph.explain())
    typer.echo(f"Workspace: {graph.get_workspace_size():,} bytes")
    typer.echo(f"Time:      {duration(graph._microseconds())}")
    typer.echo(f"Error:     {error:.1e} of the largest result, against the CPU back end")


def _declare() -> fe.Graph:
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF).set_compute_data_type(fe.DataType_t.FLOAT)
    x, w, bias = (
        graph.tensor(fe.Tensor_attributes().set_name(name).set_dim(shape).set_stride(packed(shape, channels_last(4))))
        for name, shape in SHAPES.items()
    )
    convolved = graph.conv_fprop(x, w, fe.Conv_attributes().set_padding([1, 1])).set_name("convolved")
    biased = graph.pointwise(convolved, bias, fe.Pointwise_attributes().set_mode(fe.PointwiseMode_t.ADD))
    active = graph.pointwise(biased.set_name("biased"), fe.Pointwise_attributes().set_mode(fe.PointwiseMode_t.RELU_FWD))
    pooling = fe.Resample_attributes().set_resampling_mode(fe.ResampleMode_t.MAXPOOL).set_window([2, 2])
    y, _ = graph.resample(active.set_name("active"), pooling)
    y.set_output(True).set_name("y")
    return graph
