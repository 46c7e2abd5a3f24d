"""`frontend run`."""

import io
from itertools import chain
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import numpy as np
import typer

from frontend.api.handle import create_handle
from frontend.errors import FrontendError
from frontend.files.kinds import NETWORK, kind_of
from frontend.files.saving import check_targets, save
from frontend.network import Network
from frontend.runtime.disk_cache import digest

from .common import Device, Dtype, Precision, describe_device
from .reading import load_model, model_files, read_array


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or a saved network.", exists=True, dir_okay=False)],
    inputs: Annotated[list[str] | None, typer.Option("--input", help="NAME=FILE.npy, once for each input.")] = None,
    dtype: Dtype = None,
    output: Annotated[Path | None, typer.Option(help="A folder for the outputs, as NAME.npy.", file_okay=False)] = None,
    device: Device = None,
) -> None:
    """Run a model, and time each step of its plan. Without inputs, list their names, types and shapes.

    Example: frontend run model.onnx --input x=image.npy --dtype half --output results
    """
    sources, handle, is_saved = _sources(inputs or []), create_handle(device), kind_of(model) == NETWORK
    if is_saved and dtype:
        raise FrontendError(f"{model} is a saved network, which keeps the --dtype that it was compiled with")
    network = Network.load(model, handle) if is_saved else load_model(model, dtype or Precision.FLOAT, handle)
    if network.get_input_names() and not sources:
        typer.echo(network.describe())
        if output:
            raise FrontendError("there is nothing to write; give each input as --input NAME=FILE.npy")
        return
    arrays = {name: read_array(path) for name, path in sources.items()}
    targets = {name: output / _file_name(name) for name in network.get_output_names()} if output else {}
    check_targets(targets.values(), chain(sources.values(), [model] if is_saved else model_files(model)))
    results = network.execute(arrays)
    save({target: _as_npy(results[name]) for name, target in targets.items()})

    typer.echo(f"Device: {describe_device(handle)}")
    typer.echo(network.explain() if is_saved else network.profile())
    for name, array in results.items():
        typer.echo(f"Output {name!r}: {array.dtype} {array.shape}")


def _file_name(name: str) -> str:
    """Percent-encodes a tensor's name. A long one is cut, and marked with a "+", which no encoded name holds."""
    stem = quote(name, safe="")
    return f"{stem if len(stem) <= 200 else f'{stem[:160]}+{digest(name)}'}.npy"


def _as_npy(array: Any) -> bytes:
    """The .npy format has no bfloat16 or FP8, so those become float32."""
    np.save(saved := io.BytesIO(), array if array.dtype.isbuiltin == 1 else array.astype(np.float32))
    return saved.getvalue()


def _sources(arguments: list[str]) -> dict[str, Path]:
    """The file of each input, by its name."""
    paths = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path:
            raise FrontendError(f"--input takes NAME=FILE.npy, not {argument!r}")
        if name in paths:
            raise FrontendError(f"--input gives {name!r} twice")
        paths[name] = Path(path)
    return paths
