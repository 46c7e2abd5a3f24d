"""The frame of plan files and network files: a first line, a version, a checksum, a JSON text and blobs."""

import hashlib
import struct
from typing import Generic, NamedTuple, TypeVar

from frontend.errors import FrontendError

from .records import Record, check_size, check_version, reading

R = TypeVar("R", bound=Record)
_LENGTH = struct.Struct("<Q")  # the length of the JSON, which the blobs follow


class Container(NamedTuple, Generic[R]):
    name: str
    magic: bytes
    version: int
    root: type[R]

    def sealed(self, record: R, blobs: bytes) -> bytes:
        text = record.model_dump_json(exclude_defaults=True).encode()
        body = _LENGTH.pack(len(text)) + text + blobs
        check_size(self.name, self._header.size + len(body))
        return self._header.pack(self.magic, self.version, hashlib.sha256(body).digest()) + body

    def opened(self, data: bytes) -> tuple[R, memoryview]:
        """The record and the blobs of a file that starts with the magic bytes."""
        check_size(self.name, len(data))
        if len(data) < self._header.size:
            raise FrontendError(f"the {self.name} is cut short: it has {len(data)} bytes")
        (_, version, checksum), body = self._header.unpack_from(data), memoryview(data)[self._header.size :]
        check_version(self.name, version, self.version)
        if hashlib.sha256(body).digest() != checksum or version < 1:
            raise FrontendError(
                f"the {self.name} is cut short or was changed: its checksum does not match; save it again"
            )
        with reading(self.name, self.root):
            end = _LENGTH.size + int.from_bytes(body[: _LENGTH.size], "little")
            return self.root.model_validate_json(bytes(body[_LENGTH.size : end])), body[end:]

    @property
    def _header(self) -> struct.Struct:
        """The magic bytes, the version, and the SHA-256 of all that follows."""
        return struct.Struct(f"<{len(self.magic)}sI32s")
