"""`frontend compile`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from frontend.api.graph import Graph
from frontend.api.handle import create_handle
from frontend.declaration.dim import Dim
from frontend.errors import FrontendError
from frontend.files.kinds import GRAPH, MODEL, kind_of, read
from frontend.files.saving import check_targets, is_stdout, save
from frontend.ir.size_text import parse
from frontend.network.ranges import identifier

from .common import Dtype, Precision
from .reading import load_model, model_files

_SIZE_HELP = "For each free size of an ONNX model: NAME=MIN:MAX[:MULTIPLE], NAME=NUMBER or NAME=EXPRESSION."


def compile_graph(
    graph: Annotated[Path, typer.Argument(help="An ONNX model, or a graph's JSON.", exists=True, dir_okay=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.", dir_okay=False)],
    arch: Annotated[str, typer.Option(help="An architecture such as sm_90, which needs no GPU.")] = "cuda",
    sizes: Annotated[list[str] | None, typer.Option("--size", help=_SIZE_HELP)] = None,
    dtype: Dtype = None,
) -> None:
    """Compile a model or a graph into a file that loads and runs without onnx or a compiler.

    Example: frontend compile model.onnx --size batch=1:32 --dtype half --arch sm_90 -o model.network
    """
    if (kind_of(graph) or (MODEL if graph.suffix.lower() == ".onnx" else GRAPH)) == MODEL:
        ranges, network = _ranges(sizes or []), load_model(graph, dtype or Precision.FLOAT, create_handle(arch))
        check_targets([output], model_files(graph))
        summary = network.save(output, ranges).describe()
    else:
        check_targets([output], [graph])
        content = read(graph, GRAPH)
        if sizes or dtype:
            raise FrontendError(f"--size and --dtype are for ONNX models; {graph} states its own sizes and types")
        loaded = Graph().deserialize(content, create_handle(arch))
        save({output: loaded.serialize()})
        summary = loaded.explain()
    typer.echo(summary, err=is_stdout(output))


def _ranges(arguments: list[str]) -> dict[str, int]:
    """An expression may name any size that has a range or a number."""
    sizes, expressions = dict[str, int](), dict[str, str]()
    for argument in arguments:
        name, _, text = (part.strip() for part in argument.rpartition("="))
        if name in sizes or name in expressions:
            raise FrontendError(f"--size gives {name!r} twice")
        if name and re.fullmatch(r"[0-9]{1,13}(:[0-9]{1,13}){0,2}", text):
            least, *rest = map(int, text.split(":"))
            sizes[name] = Dim(identifier(name), least, *rest) if rest else least
        else:
            expressions[name] = text
    known = {identifier(name): size for name, size in sizes.items()}
    for name, text in expressions.items():
        try:
            sizes[name] = parse(text if name else "", known)
        except (ValueError, ZeroDivisionError) as error:
            forms = "NAME=MIN:MAX, NAME=MIN:MAX:MULTIPLE, NAME=NUMBER, or NAME= and an expression of the other sizes"
            raise FrontendError(f"--size takes {forms}; not {f'{name}={text}' if name else text!r}") from error
    return sizes
