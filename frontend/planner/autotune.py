"""Times each group's most promising candidates, and keeps the fastest. The times are remembered on disk."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from math import inf, isfinite
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from frontend.ir.group import Group
from frontend.log import logger
from frontend.runtime import disk_cache

from .backend import Backend
from .candidate import Candidate
from .choices import Choice, Choices, Combination
from .progress import progress

SHORTLIST = 12
# A candidate is not worth timing if the model puts it this far behind the best.
HOPELESS_FACTOR, HOPELESS_MARGIN = 4, 20.0


# Records of format 1 are keyed by names, which had these older words.
_RENAMED = {" in turns": " ping-pong", " shared by ": " cooperative by "}


class Record(BaseModel):
    """The times of one group's candidates on one model of device."""

    format: Literal[1, 2] = 1
    device: str
    group: str
    microseconds: dict[str, float] = {}  # by each candidate's key; in format 1, by its name

    def migrate(self, candidates: Iterable[Candidate]) -> None:
        if self.format == 1:
            keys = {candidate.name: candidate.key for candidate in candidates}
            renamed = {
                reduce(lambda name, pair: name.replace(*pair), _RENAMED.items(), name): time
                for name, time in self.microseconds.items()
            }
            self.format, self.microseconds = 2, {keys.get(name, name): time for name, time in renamed.items()}


def autotune(choices: Choices) -> Combination:
    """The fastest candidates, or the best combination that the workspace limit allows."""
    choices.check()
    contested = [choice for choice in choices.choices if len(choice.candidates) > 1]
    timed = {choice: _fastest(choices.backend, choice) for choice in progress(contested, "Timing kernels")}
    fastest = tuple(timed.get(choice, choice.candidates[0]) for choice in choices.choices)
    return fastest if choices.fits(fastest) else choices.ranked()[0]


def record_names(choices: Choices) -> list[str]:
    """The entries of the disk cache that `autotune` reads for these choices."""
    return [_name(choices.backend.model, _describe(choice.group)) for choice in choices.choices]


def _name(device: str, group: str) -> str:
    return f"tuning/{disk_cache.digest(device, group)}.json"


def _fastest(backend: Backend[Any], choice: Choice) -> Candidate:
    limit = choice.candidates[0].microseconds * HOPELESS_FACTOR + HOPELESS_MARGIN
    contenders = [candidate for candidate in choice.shortlist(SHORTLIST) if candidate.microseconds <= limit]
    record = Record(device=backend.model, group=_describe(choice.group))
    name = _name(record.device, record.group)
    with suppress(ValidationError):  # a damaged record only costs timing again
        record = Record.model_validate_json(disk_cache.read(name))
    record.migrate(choice.candidates)
    if untimed := [candidate for candidate in contenders if candidate.key not in record.microseconds]:
        times = backend.time([backend.plan([choice.pick(candidate)]) for candidate in untimed])
        record.microseconds |= {c.key: time for c, time in zip(untimed, times, strict=True) if isfinite(time)}
        disk_cache.write(name, record.model_dump_json(indent=1).encode())
    # A record from another release may know a winner that the shortlist lacks.
    fastest = min(contenders + choice.candidates, key=lambda candidate: record.microseconds.get(candidate.key, inf))
    logger.info("tuned %s: %s, after timing %d of %d", choice.group.label, fastest.name, len(untimed), len(contenders))
    logger.debug("microseconds: %s", {c.name: record.microseconds.get(c.key, inf) for c in contenders})
    return fastest


def _describe(group: Group) -> str:
    """The key of a group's tuning record. It holds no names, so that equal layers share a record."""
    values = list(dict.fromkeys(value for node in group.nodes for value in (*node.inputs, *node.outputs)))
    tensors = [(v.dims, v.strides, v.dtype.name, v.role.name, v.alignment, v in group.stores) for v in values]
    nodes = [(repr(node.op), node.compute.name, [values.index(v) for v in node.inputs]) for node in group.nodes]
    # A named size is given by its class, so that all sizes of the class get the same candidate.
    return json.dumps([nodes, tensors], default=lambda size: f"{size!r} up to {size.typical}")
