"""The numbers in the cost models that belong to a card, and so can be fitted to another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

MODELS: dict[str, type[Coefficients]] = {}


class Coefficients:
    """The base of a cost model's coefficients. They are its floats, and it states them as they were fitted on Hopper.

    A cost function reads them through `target.costs.of(Model)`, so that a table can replace them.
    """

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            MODELS[name] = cls


C = TypeVar("C", bound=Coefficients)


@dataclass(frozen=True)
class Costs:
    """The coefficients that a table replaces, by names such as "wgmma.LATENCY"."""

    digest: str = ""  # of the values, which is empty without any; it stands for them in every cache's key
    values: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    _models: dict[type[Coefficients], Any] = field(default_factory=dict, compare=False, repr=False)

    def of(self, model: type[C]) -> type[C]:
        if not self.values:
            return model
        if model not in self._models:
            own = {name.partition(".")[2]: self.values[name] for name in stated(model) if name in self.values}
            self._models[model] = type(model.__name__, (model,), own)
        return self._models[model]  # type: ignore[no-any-return]


def stated(*models: type[Coefficients]) -> dict[str, float]:
    """The coefficients of some models, without a table."""
    members = ((name, vars(model)) for name, model in MODELS.items() if model in models)
    return {f"{name}.{key}": value for name, own in members for key, value in own.items() if isinstance(value, float)}
