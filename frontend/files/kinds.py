"""Tells files apart by their first bytes, so that an error can say what a wrong one is."""

import re
from pathlib import Path

from frontend.errors import FrontendError

from .records import check_size

GRAPH, MODEL, NETWORK, ARRAY = "a graph's JSON", "an ONNX model", "a saved network", "a .npy file"
_HEAD_BYTES = 4096
_SIGNATURES = {
    GRAPH: rb'(\xef\xbb\xbf)?\s*\{.*"opgraph-frontend graph"',
    MODEL: rb"\x08[\x01-\x7f]",  # protobuf's first field, ir_version
    NETWORK: rb"opgraph-frontend network\r?\n",
    ARRAY: rb"\x93NUMPY",
    "a compiled plan": rb"opgraph-frontend plan\n",
    "a zip archive, such as .npz or a PyTorch checkpoint": rb"PK(\x03\x04|\x05\x06)",
    "a gzip archive": rb"\x1f\x8b",
    "a saved Python object": rb"\x80[\x02-\x05]",
    "a Git LFS pointer, whose content `git lfs pull` fetches": rb"version \S+git-lfs",
    "empty": rb"\Z",
}


def kind_of(path: Path) -> str | None:
    """None for a file of no known kind, and for a pipe, whose first bytes a look would use up."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _kind(file.read(_HEAD_BYTES))


def read(path: Path, kind: str) -> bytes:
    """A file's content, unless it is recognizably of another kind. A pipe will do."""
    try:
        check_size(f"file {path}", path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise FrontendError(f"{path} cannot be read: {error.strerror}") from error
    if (found := _kind(content[:_HEAD_BYTES])) not in (None, kind):
        raise FrontendError(f"{path} is not {kind}: it is {found}")
    return content


def _kind(head: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
