"""`frontend calibrate`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

import frontend as fe
from frontend.backends.gpu.arch.tables import Table, own_path
from frontend.backends.gpu.arch.target import Target, typical_target
from frontend.backends.gpu.backend import CudaBackend
from frontend.files.saving import check_targets, save
from frontend.inspection.text import printable
from frontend.planner.candidate import Pick
from frontend.planner.progress import progress

from .calibration_graphs import KINDS, graphs
from .fitting import Trial, improved, mean_error, mean_slowdown

DEPTH, STEPS = 4, 6  # the candidates that are timed at first for each group, and the steps of the fit
HELD_OUT = 5  # one in so many groups only judges the fit
TIMING_SHARE = 0.75  # of the run, before the fit

Offer = tuple[Trial, str, Pick]  # with the engine's name


def calibrate(
    seconds: Annotated[
        int, typer.Option(min=1, help="Roughly how long to take. A shorter run times fewer layers.")
    ] = 240,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the table here, instead of putting it to use.")
    ] = None,
    device: Annotated[str, typer.Option(help="cuda or cuda:1.")] = "cuda",
) -> None:
    """Fit the heuristics' cost models to this GPU, which should be idle meanwhile.

    Later processes on this model of card plan with the table. To undo that, delete the file that is named at the end.

    Example: frontend calibrate --seconds 60
    """
    backend = fe.create_handle(device).backend
    if not isinstance(backend, CudaBackend) or backend.device is None:
        raise fe.FrontendError(f"calibrating times kernels, so it needs a GPU, not {device!r}")
    path, card = output or own_path(backend.device.model), backend.target
    check_targets([path], [])
    start = replace(typical_target(card.architecture), sms=card.sms, shared_bytes=card.shared_bytes)
    trials, fitted = _timed_trials(backend, start, monotonic() + TIMING_SHARE * seconds), start
    for step in progress(range(1, STEPS + 1), "Fitting"):
        fitted = improved(trials, start, fitted)
        if step % (STEPS // 2) == 0:  # a fit may favour candidates that have not been timed
            _measure(backend, _offers(backend, trials, fitted, 1))

    judging, timings = trials[::HELD_OUT], sum(len(times) for trial in trials for times in trial.times.values())
    old_error, error = (mean_error(judging, each) - 1 for each in (card, fitted))
    old_slowdown, slowdown = (mean_slowdown(trials, each) - 1 for each in (card, fitted))
    typer.echo(f"Timed {timings:,} candidates for {len(trials)} steps on {printable(backend.device.model)}.")
    typer.echo(f"On the {len(judging)} steps kept out of the fit, the error was {old_error:.1%}, and is {error:.1%}.")
    typer.echo(f"The heuristics' choice was {old_slowdown:.1%} slower than the fastest, and is {slowdown:.1%}.")
    if error >= old_error or slowdown > old_slowdown:
        typer.echo("That is no better, so no table was written.")
        return
    table = Table(device=backend.device.model, architecture=card.architecture, coefficients=fitted.coefficients)
    save({path: f"{table.model_dump_json(indent=1)}\n".encode()})
    typer.echo(f"Wrote {printable(str(path))}")


def _timed_trials(backend: CudaBackend, start: Target, deadline: float) -> list[Trial]:
    """Times one layer of each kind, again and again until the deadline."""
    trials, layers, handle = list[Trial](), graphs(), fe.Handle(backend)
    while not trials or monotonic() < deadline:
        nodes = (graph.build_operation_graph(handle).compilation.nodes for graph in islice(layers, len(KINDS)))
        more = [Trial(group) for each in nodes for group in backend.groups(each)]
        offers = _offers(backend, more, backend.target, DEPTH)
        fitting = [trial for number, trial in enumerate(more, len(trials)) if number % HELD_OUT]
        for trial, engine, _ in progress(offers, f"Timing steps {len(trials) + 1} to {len(trials) + len(more)}"):
            if trial in fitting and engine not in trial.slopes:
                trial.find_slopes(engine, start)  # while the kernels compile
        _measure(backend, offers)
        if not all(trial.times for trial in more):
            raise MemoryError("calibrating needs about 2 GB of free memory on the GPU")
        trials += more
    return trials


def _offers(backend: CudaBackend, trials: Sequence[Trial], target: Target, depth: int) -> list[Offer]:
    """The untimed candidates that are promising with these coefficients. They start to compile."""
    offers = []
    for trial in trials:
        for engine, candidate in trial.promising(target, depth):
            if candidate.key not in trial.times.get(engine, ()):
                backend.anticipate(pick := Pick(trial.group, candidate, candidate.generate()))
                offers.append((trial, engine, pick))
    return offers


def _measure(backend: CudaBackend, offers: Sequence[Offer]) -> None:
    times = backend.time([backend.plan([pick]) for _, _, pick in offers])
    for (trial, engine, pick), time in zip(offers, times, strict=True):
        if 0 < time < inf:
            trial.times.setdefault(engine, {})[pick.candidate.key] = time
