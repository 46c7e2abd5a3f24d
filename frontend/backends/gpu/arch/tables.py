"""Files of cost coefficients, each fitted to one model of card by `frontend calibrate`."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from frontend.backends import register_engines
from frontend.errors import FrontendError
from frontend.runtime import disk_cache

from .target import Target

SHIPPED = Path(__file__).with_name("cards")
LARGEST_FACTOR = 16  # between a coefficient and its value without a table


class Table(BaseModel):
    format: Literal[1] = 1
    device: str
    architecture: int
    coefficients: dict[str, float]


def own_path(device: str) -> Path:
    """Where the user's table for a model of card lies."""
    return disk_cache.folder() / "costs" / f"{re.sub(r'[^a-z0-9]+', '-', device.lower()).strip('-')}.json"


def table_path(device: str | None) -> Path | None:
    """The table that FRONTEND_COSTS names; or else the user's for this model of card, or the one that is shipped."""
    if named := os.environ.get("FRONTEND_COSTS"):
        return Path(named)
    paths = (own_path(device), SHIPPED / own_path(device).name) if device else ()
    return next(filter(os.path.isfile, paths), None)


def with_table(target: Target, device: str | None) -> Target:
    """A table for another architecture does not apply, and coefficients that no model has any more are left out."""
    if (path := table_path(device)) is None:
        return target
    try:
        table = Table.model_validate_json(path.read_bytes())
    except OSError as error:
        raise FrontendError(f"the table of costs {path} cannot be read: {error.strerror}") from error
    except ValidationError as error:
        raise FrontendError(f"{path} is not a table of costs ({error.errors()[0]['msg']}); remove it") from error
    if table.architecture != target.architecture:
        return target
    register_engines()
    known = target.coefficients
    values = {name: value for name, value in table.coefficients.items() if name in known}
    for name, value in values.items():
        if not known[name] / LARGEST_FACTOR <= value <= known[name] * LARGEST_FACTOR:
            limit = f"within a factor of {LARGEST_FACTOR} of {known[name]:g}"
            raise FrontendError(f"{name} is {value:g} in {path}, but must be {limit}; remove the file")
    return target.with_coefficients(values)
