"""Fits a target's coefficients to measured times, by least squares on the logarithms of both.

The steps are Gauss-Newton's, but all use the slopes at the start, as finding those takes most of the time.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import exp, inf, log, nan
from statistics import geometric_mean

import numpy as np

from frontend.backends.gpu.arch.coefficients import MODELS, stated
from frontend.backends.gpu.arch.target import CARD_COEFFICIENTS, Target
from frontend.ir.dtypes import Array
from frontend.ir.group import Group
from frontend.planner.autotune import HOPELESS_FACTOR
from frontend.planner.candidate import Candidate, Declined
from frontend.planner.engines import engines_for

NUDGE = 0.05  # of a coefficient's logarithm, to find its effect
LARGEST_STEP, LARGEST_CHANGE = log(1.5), log(8)  # of that logarithm
STEEPEST = 1.5  # a steeper slope is a jump, such as from one inner choice to another
# A coefficient stays where it was unless the times speak against that. Cards differ most in the shared ones.
# The others are stiffer the more a loose fit leaves unexplained, or they would follow that noise.
CARD_STIFFNESS, LEAST_STIFFNESS, MOST_STIFFNESS, STIFFNESS_PER_NOISE = 0.1, 0.3, 2.0, 40
OUTLIER = 0.15  # a larger error of a time's logarithm counts linearly, as Huber's loss has it
LEVEL_WEIGHT = 0.4  # of an error that all of a group's candidates share, which does not change their order


@dataclass(eq=False)
class Trial:
    """A group, and what is known of some of its candidates, by engine and key."""

    group: Group
    times: dict[str, dict[str, float]] = field(default_factory=dict)
    slopes: dict[str, dict[str, Array]] = field(default_factory=dict)  # of the modelled time, by each coefficient

    def candidates(self, engine: str, target: Target) -> list[Candidate]:
        """The fastest in the model first."""
        with suppress(Declined):
            found = engines_for(self.group, "gpu")[engine].candidates(self.group, target)
            return sorted(found, key=lambda candidate: candidate.microseconds)
        return []

    def promising(self, target: Target, depth: int) -> Iterator[tuple[str, Candidate]]:
        """The best candidates of the best engine, and half as many of each other engine that comes near it."""
        offers = {e: found for e in engines_for(self.group, "gpu") if (found := self.candidates(e, target))}
        best = min(found[0].microseconds for found in offers.values())
        for engine, found in offers.items():
            leading = found[: depth if found[0].microseconds == best else depth // 2]
            yield from ((engine, each) for each in leading if each.microseconds <= best * HOPELESS_FACTOR)

    def errors(self, engine: str, target: Target) -> Array:
        """The logarithm of each modelled time over the measured one."""
        times = self.times[engine]
        return np.asarray(self._modelled(engine, target, times) - np.log(list(times.values())))

    def slowdown(self, target: Target) -> float:
        """The time of the model's choice among the measured candidates, over that of the fastest of them."""
        times = np.concatenate([list(own.values()) for own in self.times.values()])
        modelled = np.concatenate([self._modelled(engine, target, own) for engine, own in self.times.items()])
        return float(times[np.nan_to_num(modelled, nan=inf).argmin()] / times.min())

    def find_slopes(self, engine: str, start: Target) -> None:
        keys, values = list(dict.fromkeys(each.key for each in self.candidates(engine, start))), start.coefficients
        base = self._modelled(engine, start, keys)

        def slopes(names: Iterable[str]) -> Array:
            nudged = start.with_coefficients({name: values[name] * exp(NUDGE) for name in names})
            return np.asarray(np.nan_to_num(self._modelled(engine, nudged, keys) - base) / NUDGE)

        # Most models have no bearing on an engine, which one nudge of all their coefficients shows.
        models = [names for names in map(stated, MODELS.values()) if slopes(names).any()]
        read = set(CARD_COEFFICIENTS).union(*models)
        columns = [slopes([name]) if name in read else np.zeros(len(keys)) for name in values]
        self.slopes[engine] = dict(zip(keys, np.column_stack(columns).clip(-STEEPEST, STEEPEST), strict=True))

    def equations(self, target: Target) -> list[Array]:
        """For each timed candidate: its error, and then its slopes."""
        rows = [
            np.array([error, *slopes[key]])
            for engine, slopes in self.slopes.items()
            if engine in self.times
            for key, error in zip(self.times[engine], self.errors(engine, target), strict=True)
            if key in slopes and np.isfinite(error)
        ]
        level = sum(rows) / max(1, len(rows))
        return [row - (1 - LEVEL_WEIGHT) * level for row in rows]

    def _modelled(self, engine: str, target: Target, keys: Iterable[str]) -> Array:
        """The logarithm of each modelled time; NaN for a candidate that the engine does not list for this target."""
        times = {each.key: each.microseconds for each in self.candidates(engine, target) if each.microseconds > 0}
        return np.log([times.get(key, nan) for key in keys])


def mean_error(trials: Sequence[Trial], target: Target) -> float:
    """The mean factor between a modelled time and the measured one."""
    return exp(np.nanmean(np.abs(np.concatenate([each.errors(e, target) for each in trials for e in each.times]))))


def mean_slowdown(trials: Sequence[Trial], target: Target) -> float:
    return geometric_mean(trial.slowdown(target) for trial in trials)


def improved(trials: Sequence[Trial], start: Target, current: Target) -> Target:
    """One step from the current coefficients, which are held near those at the start."""
    names, first = list(start.coefficients), np.array(list(start.coefficients.values()))
    equations = np.array([row for trial in trials for row in trial.equations(current)])
    errors, slopes, moved = equations[:, 0], equations[:, 1:], np.log(list(current.coefficients.values()) / first)

    def solved(own_stiffness: float) -> Array:
        step, stiffness = (
            np.zeros(len(names)),
            np.where(np.isin(names, CARD_COEFFICIENTS), CARD_STIFFNESS, own_stiffness),
        )
        for _ in range(5):  # reweighted least squares
            weights = np.sqrt(OUTLIER / np.maximum(OUTLIER, np.abs(errors + slopes @ step)))
            matrix = np.vstack([slopes * weights[:, None], np.diag(stiffness)])
            step = np.linalg.lstsq(matrix, -np.concatenate([errors * weights, stiffness * moved]), rcond=None)[0]
        return step

    noise = np.abs(errors + slopes @ solved(LEAST_STIFFNESS)).mean()
    step = solved(np.clip(STIFFNESS_PER_NOISE * noise, LEAST_STIFFNESS, MOST_STIFFNESS))
    factors = np.exp((moved + step.clip(-LARGEST_STEP, LARGEST_STEP)).clip(-LARGEST_CHANGE, LARGEST_CHANGE))
    return start.with_coefficients({name: float(f"{x:.4g}") for name, x in zip(names, first * factors, strict=True)})
