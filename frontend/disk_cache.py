"""Files that save work in a later process. Nothing fails if they are missing or cannot be written."""

import hashlib
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

# The folder is the user's choice, and may hold files of theirs.
_OWN_NAME = re.compile(r"kernels/[0-9a-f]{32}\.(cu|cubin)|tuning/[0-9a-f]{32}\.json")


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FRONTEND_CACHE_DIR") or Path(caches, "opgraph-frontend"))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def entries() -> dict[Path, os.stat_result]:
    """The files that we wrote."""
    found = {}
    for path in (*folder().glob("kernels/*"), *folder().glob("tuning/*")):
        with suppress(FileNotFoundError):  # another process may be clearing them
            if _OWN_NAME.fullmatch(f"{path.parent.name}/{path.name}") and path.is_file():
                found[path] = path.stat()
    return found


def read(name: str) -> bytes:
    """An entry's content; empty if there is none."""
    with suppress(OSError):
        return (folder() / name).read_bytes()
    return b""


def write(name: str, content: bytes) -> None:
    with suppress(OSError):
        write_whole(folder() / name, content)


def write_whole(path: Path, content: bytes) -> None:
    """Other processes see the whole file, or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
