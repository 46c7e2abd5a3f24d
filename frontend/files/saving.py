"""Writes files without destroying or half writing one."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from frontend.errors import FrontendError

_STDOUT = 1


def check_targets(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuses a target that cannot be written, or that is one of the command's inputs under any name.

    `sources` is read only if a target exists.
    """
    # "absent/../file" exists only once it is resolved, and /dev/stdout as a pipe only while it is not.
    existing = [path for target in targets for path in (target, Path(os.path.realpath(target))) if path.exists()]
    for target in existing:
        if target.is_dir():
            raise FrontendError(f"{target} cannot be written: it is a folder")
        if not os.access(target, os.W_OK):
            raise FrontendError(f"{target} cannot be written: it is read-only")
    for source in filter(Path.is_file, sources if existing else ()):
        if same := next(filter(source.samefile, existing), None):
            raise FrontendError(f"writing {same} would replace the input {source}; choose another --output")


def save(contents: Mapping[Path, bytes]) -> None:
    """Writes every file in full before it replaces any. It follows links, and writes into pipes and devices."""
    with ExitStack() as cleanup:
        scratch: dict[Path, Path] = {}  # a temporary folder inside each destination, so that renaming is atomic
        drafts, streams = {}, []
        for target, content in contents.items():
            with _blamed(target):
                if _is_stream(target):
                    streams.append(target)
                    continue
                real = Path(os.path.realpath(target))
                if real.parent not in scratch:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    scratch[real.parent] = Path(cleanup.enter_context(TemporaryDirectory(prefix=".", dir=real.parent)))
                # A draft has its file's name, so two drafts collide exactly when their files would.
                if (draft := scratch[real.parent] / real.name).exists():
                    raise FrontendError(f"{target} is the same file as another output, through a link or letter case")
                _write_draft(draft, content, real)
                drafts[real] = draft
        for target in streams:
            with _blamed(target), target.open("ab") as stream:
                stream.write(contents[target])
        for real, draft in drafts.items():
            with _blamed(real):
                draft.replace(real)


def is_stdout(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(_STDOUT))
    return False


def _is_stream(target: Path) -> bool:
    """Whether it must be written in place. A shell may hold standard output open, even when that is a plain file."""
    with suppress(FileNotFoundError):
        target.stat()  # raises for a loop of links, which `exists` hides
        return is_stdout(target) or not target.is_file()
    return False


def _write_draft(draft: Path, content: bytes, replaced: Path) -> None:
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if replaced.exists():
        with suppress(PermissionError):  # only root may give a file away
            os.chown(draft, replaced.stat().st_uid, replaced.stat().st_gid)
        shutil.copymode(replaced, draft)


@contextmanager
def _blamed(target: Path) -> Iterator[None]:
    """Names the user's path in an error, instead of a draft's."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FrontendError(f"{target} cannot be written: {error.strerror or error}") from error
