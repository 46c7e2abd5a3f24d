"""The options that several commands share."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

import typer

CORES = os.cpu_count() or 1

Results = Annotated[Path, typer.Option(help="The JSON file into which the results are merged.")]
Kept = Annotated[Path | None, typer.Option(help="A JSON file into which to merge the results.")]
Device = Annotated[Literal["cuda", "cpu"], typer.Option(help="The CPU only tests the benchmark.")]
Small = Annotated[bool, typer.Option("--small", help="Use tiny sizes, which only test the benchmark.")]
Workers = Annotated[int, typer.Option(min=1, help="The most processes that compile at once.")]
Timeout = Annotated[float, typer.Option(help="The seconds for each process, not counting its pauses.")]
Gigabytes = Annotated[float, typer.Option(help="The GPU memory that the processes share.")]
Names = Annotated[str, typer.Option(help="Names with commas between them. The default is all.")]


def chosen(names: str, known: Collection[str]) -> list[str]:
    if unknown := [name for name in names.split(",") if name and name not in known]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return [name for name in known if not names or name in names.split(",")]
