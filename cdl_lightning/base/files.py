"""Files at paths or fsspec URLs, written so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
