"""The cache of kernels, tuning records, graphs and plans. Nothing fails if an entry is missing or cannot be written."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

MAX_BYTES = 2**30  # the limit of each subfolder, so that kernels never crowd out tuning records
# Only files with these names are ours: the user chooses the folder, and may keep other files there.
_SUFFIXES = {"kernels": "cu|cubin", "tuning": "json", "graphs": "pickle", "plans": "pickle"}
_OWN_NAME = re.compile("|".join(rf"{name}/[0-9a-f]{{32}}\.({suffixes})" for name, suffixes in _SUFFIXES.items()))
MAX_VERSIONS = 16  # of one entry
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_allowances: dict[Path, int] = {}  # the bytes that this process may add to a subfolder before it trims that again


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FRONTEND_CACHE_DIR") or Path(caches, "opgraph-frontend"))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


@cache
def sources() -> str:
    """A digest of this package's files, for the key of an entry that only the same code may read."""
    root = Path(__file__).parents[1]
    paths = sorted(path for path in root.rglob("*.*") if path.suffix in (".py", ".cuh"))
    # Without files to tell two releases apart, as in a frozen program, no other process gets the entry.
    texts = (f"{path.relative_to(root)}\n{path.read_text('utf-8')}" for path in paths)
    return digest(*texts) if Path(__file__) in paths else uuid.uuid4().hex


def entries(*subfolders: str) -> dict[Path, os.stat_result]:
    """The cache's own files with their status: all, or those in some subfolders."""
    found = {}
    for path in (path for name in subfolders or _SUFFIXES for path in folder().glob(f"{name}/*")):
        with suppress(FileNotFoundError):  # another process may be clearing them
            if _OWN_NAME.fullmatch(f"{path.parent.name}/{path.name}") and path.is_file():
                found[path] = path.stat()
    return found


def read(name: str) -> bytes:
    """An entry's content; empty if there is none."""
    path, content = folder() / name, b""
    with suppress(OSError):
        content = path.read_bytes()
        os.utime(path)  # marks the entry as recently used, for `_trim`
    return content


def write(name: str, content: bytes) -> None:
    path = folder() / name
    with suppress(OSError):
        if _allowances.get(path.parent, 0) <= len(content):
            _allowances[path.parent] = _trim(path.parent)
        _allowances[path.parent] -= len(content)
        _write_whole(path, content)


def read_checked(name: str) -> bytes:
    """What `write_checked` wrote under this very name; empty if it is missing or has changed."""
    entry = read(name)
    content, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    return content if _checksum(name, content) == checksum else b""


def write_checked(name: str, content: bytes) -> None:
    write(name, content + _checksum(name, content))


def versions(name: str) -> Iterator[bytes]:
    """The contents of an entry that has several, such as one for each set of guards. A damaged one ends the list."""
    return takewhile(bool, map(read_checked, _version_names(name)))


def add_version(name: str, content: bytes) -> None:
    """Takes the first free place, or else the last."""
    *others, last = _version_names(name)
    write_checked(next((each for each in others if not read_checked(each)), last), content)


def _version_names(name: str) -> list[str]:
    subfolder, suffix = Path(name).parent, Path(name).suffix
    return [name, *(f"{subfolder}/{digest(name, str(number))}{suffix}" for number in range(1, MAX_VERSIONS))]


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _write_whole(path: Path, content: bytes) -> None:
    """Writes atomically, so that other processes never read part of an entry."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(subfolder: Path) -> int:
    """Deletes the entries that have gone unused the longest, until some room is free. Returns that room."""
    total = room = MAX_BYTES // 16
    for path, status in sorted(entries(subfolder.name).items(), key=lambda entry: -entry[1].st_mtime_ns):
        if (total := total + status.st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)
    return room
