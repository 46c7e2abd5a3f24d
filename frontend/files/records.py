"""What the two formats share."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import FrontendError


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")


def check_version(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise FrontendError(
            f"the {what} has format version {version}, but this release reads up to {newest}; upgrade opgraph-frontend"
        )


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Whatever a file's content makes go wrong becomes our error."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        where = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise FrontendError(f"the {what} is damaged{where}: {first['msg']}") from None
    except (ValueError, TypeError, LookupError) as error:
        raise FrontendError(f"the {what} is damaged: {error}") from error
