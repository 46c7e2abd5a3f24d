"""`frontend find conv`."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Annotated

import typer
from pydantic import BaseModel
from pydantic_core import to_json

import frontend as fe
from frontend.inspection.text import duration
from frontend.ir.dtypes import Array

from .common import Device, describe_device
from .conv_problem import ConvProblem, Layout, Pass, Type, digest

SHOWN_RESULTS = 3  # from each end


class Measurement(BaseModel):
    """In JSON, a number that is not finite becomes null."""

    engine: str
    plan: str
    notes: list[str]
    microseconds: float
    gflops: float
    workspace_bytes: int
    first: list[float]
    last: list[float]
    digest: float


def find_conv(
    batch: Annotated[int, typer.Option(min=1, help="Images in the input.")] = 64,
    channels: Annotated[int, typer.Option(min=1, help="Channels of the input, over all groups.")] = 3,
    height: Annotated[int, typer.Option(min=1, help="Height of the input.")] = 229,
    width: Annotated[int, typer.Option(min=1, help="Width of the input.")] = 229,
    filters: Annotated[int, typer.Option(min=1, help="Channels of the output, over all groups.")] = 32,
    filter_size: Annotated[int, typer.Option(min=1, help="Height and width of a filter.")] = 5,
    stride: Annotated[int, typer.Option(min=1, help="Step between windows.")] = 1,
    padding: Annotated[int, typer.Option(min=0, help="Zeros on each side of the input.")] = 2,
    groups: Annotated[int, typer.Option(min=1, help="Must divide the channels and the filters.")] = 1,
    data_type: Annotated[Type, typer.Option("--type", case_sensitive=False, help="Of every tensor.")] = Type.FLOAT,
    layout: Annotated[Layout, typer.Option(case_sensitive=False, help="Channels first or last.")] = Layout.NCHW,
    conv_pass: Annotated[
        Pass, typer.Option("--pass", case_sensitive=False, help="Forward, or the gradient of the input or the filter.")
    ] = Pass.FPROP,
    device: Device = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with null for a number that overflowed.")
    ] = False,
) -> None:
    """Time every algorithm on one convolution, and list them, the fastest first.

    The sizes describe the forward convolution, whatever the pass.

    In NCHW order, element i of the two operands is (i + 1) % 71 and (i + 2) % 71.

    The digest is the sum of (i + 1) % 83 times element i of the result.

    Example: frontend find conv --batch 8 --channels 64 --height 56 --width 56 --type half --layout nhwc
    """
    if channels % groups or filters % groups:
        message = f"{groups} must divide both --channels {channels} and --filters {filters}"
        raise typer.BadParameter(message, param_hint="'--groups'")
    x, w = (batch, channels, height, width), (filters, channels // groups, filter_size, filter_size)
    problem, handle = ConvProblem(x, w, stride, padding, groups, data_type, layout, conv_pass), fe.create_handle(device)
    measurements, declined = _measure_all(problem, handle)
    if as_json:
        report = {"device": handle.device, **problem.as_json(), "algorithms": measurements, "declined": declined}
        typer.echo(to_json(report, indent=2, inf_nan_mode="null").decode())
    else:
        typer.echo("\n".join(_describe(problem, handle, measurements, declined)))


def _measure_all(problem: ConvProblem, handle: fe.Handle) -> tuple[list[Measurement], dict[str, str]]:
    """The engines that ran, the fastest first; and why each of the others did not."""
    engines, inputs = problem.graph().build_operation_graph(handle).get_engines(), problem.inputs()
    measurements, declined = [], {engine.name: engine.declined for engine in engines if engine.declined}
    for name in (engine.name for engine in engines if not engine.declined):
        try:
            measurements.append(_measure(problem, inputs, name, handle))
        except MemoryError:
            declined[name] = "it ran out of memory"
        except fe.GraphNotSupportedError as error:
            declined[name] = str(error)
    if not measurements:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined.items())
        raise fe.GraphNotSupportedError(f"no engine can run this convolution:{reasons}")
    return sorted(measurements, key=lambda measurement: measurement.microseconds), declined


def _measure(problem: ConvProblem, inputs: dict[str, Array], engine: str, handle: fe.Handle) -> Measurement:
    graph = problem.graph().select_engines([engine]).autotune(handle)
    microseconds = graph.compilation.microseconds()
    if not isfinite(microseconds):
        raise MemoryError
    result = graph.run(inputs, handle)[problem.result]
    return Measurement(
        engine=engine,
        plan=graph.compilation.plan().name,
        notes=[note.name for note in graph.compilation.plan().notes],
        microseconds=microseconds,
        gflops=problem.flops / microseconds / 1000,
        workspace_bytes=graph.get_workspace_size(),
        first=result.flat[:SHOWN_RESULTS].astype(float).tolist(),
        last=result.flat[-SHOWN_RESULTS:].astype(float).tolist(),
        digest=digest(result),
    )


def _describe(
    problem: ConvProblem, handle: fe.Handle, measurements: Sequence[Measurement], declined: dict[str, str]
) -> Iterator[str]:
    yield f"conv_{problem.conv_pass} in {problem.type.name}, {problem.layout.name}, on {describe_device(handle)}"
    yield ", ".join(f"{name} {dims}" for name, dims in problem.shapes.items())
    yield f"stride {problem.stride}, padding {problem.padding}, groups {problem.groups}"
    for rank, m in enumerate(measurements, 1):
        first, last = (" ".join(f"{number:.9g}" for number in numbers) for numbers in (m.first, m.last))
        yield f"\n{rank}. {m.plan}" + (f" ({', '.join(m.notes)})" if m.notes else "")
        yield f"   {duration(m.microseconds)}, {m.gflops:,.1f} GFLOP/s, workspace of {m.workspace_bytes:,} bytes"
        yield f"   {problem.result} = {first} ... {last}"
        yield f"   digest {m.digest:.17g}{'' if isfinite(m.digest) else f' (results overflow {problem.type.name})'}"
    if declined:
        yield "\nDeclined:"
        yield from (f"   {name}: {reason}" for name, reason in declined.items())
