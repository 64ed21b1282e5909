"""Files at paths or fsspec URLs, written so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fsspec.core import open_local, split_protocol, url_to_fs

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return split_protocol(os.fspath(location))[0] is not None


def join(folder: Location, name: str) -> str:
    """Unlike ``Path``, this keeps the two slashes of a URL."""
    return f"{str(folder).rstrip('/')}/{name}" if is_url(folder) else str(Path(folder, name))


def is_file(location: Location) -> bool:
    system, path = url_to_fs(os.fspath(location))
    return system.isfile(path)


def local_copy(location: Location) -> Path:
    return Path(open_local(f"simplecache::{location}") if is_url(location) else location)


@contextmanager
def atomic(location: Location) -> Iterator[Path]:
    """A temporary path with the same suffix, which becomes ``location`` if the block succeeds."""
    if is_url(location):
        system, target = url_to_fs(os.fspath(location))
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, Path(target).name)
            system.makedirs(target.rpartition("/")[0], exist_ok=True)
            system.put_file(os.path.join(folder, Path(target).name), target)
        return
    path = Path(location)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def one_writer(path: Path) -> Iterator[None]:
    """Refuses a second process that wants to write this file, or into this folder."""
    from filelock import FileLock, Timeout

    lock = path / ".cdl-lock" if path.is_dir() else path.with_name(f".{path.name}.cdl-lock")
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise ValueError(
            f"another command is writing {path}; wait, or choose another --out"
        ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it on release.
                lock.unlink()


@contextmanager
def output_file(path: Path | None, overwrite: bool, *inputs: Path) -> Iterator[None]:
    """Claims a command's ``--out``, before the work is done. None is standard output."""
    with one_writer(path) if path and not path.is_dir() else nullcontext():
        if path and path.exists():
            if path.is_dir():
                raise ValueError(f"--out {path} is a folder; name a file")
            if not overwrite:
                is_input = any(source.exists() and path.samefile(source) for source in inputs)
                what = "is the input file" if is_input else "exists"
                raise ValueError(f"{path} {what}; choose another --out, or add --overwrite")
        yield
