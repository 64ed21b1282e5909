"""Files at paths or fsspec URLs, written so that a failure leaves the old one whole."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from fsspec.core import open_local, split_protocol, url_to_fs

Location = str | os.PathLike[str]
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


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
    """A temporary path with the same suffix, which becomes ``location`` if the block succeeds.

    A symbolic link is followed, and a file that is replaced keeps its mode and owner.
    """
    if is_url(location):
        system, target = url_to_fs(os.fspath(location))
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, Path(target).name)
            system.makedirs(target.rpartition("/")[0], exist_ok=True)
            system.put_file(os.path.join(folder, Path(target).name), target)
        return
    path = Path(os.path.realpath(location))
    old = os.stat(location) if os.path.exists(location) else None
    if old and not path.is_file():
        raise ValueError(f"{location} is a folder, a device or a pipe; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}-{Path(location).name[-50:]}")
    try:
        draft.touch(0o600 if old else 0o666)
        wanted = old or draft.stat()  # A writer may replace the draft, as safetensors does.
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(OSError, AttributeError):  # Windows has no chown.
            os.chown(draft, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
        if draft.stat().st_mode != wanted.st_mode:
            draft.chmod(wanted.st_mode)
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(location)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def one_writer(path: Path) -> Iterator[None]:
    """Refuses a second process that wants to write this file, or into this folder."""
    from filelock import FileLock, SoftFileLock, Timeout

    real = Path(os.path.realpath(path))
    lock = real / ".cdl-lock" if real.is_dir() else real.with_name(f".{real.name}.cdl-lock")
    with ExitStack() as held:
        try:
            try:
                held.enter_context(FileLock(lock, timeout=0))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                held.enter_context(SoftFileLock(f"{lock}-owner", timeout=0))
        except Timeout:
            raise ValueError(f"another command is writing {path}; wait for it to end") from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it on release.
                lock.unlink()


@contextmanager
def output_file(path: Path | None, overwrite: bool, *inputs: Path) -> Iterator[None]:
    """Claims a command's ``--out``, before the work is done. None is standard output."""
    if path and path.exists() and not path.is_file():
        raise ValueError(f"--out {path} is a folder, a device or a pipe; name a file")
    with one_writer(path) if path else nullcontext():
        if path and path.exists() and not overwrite:
            is_input = any(source.exists() and path.samefile(source) for source in inputs)
            what = "is the input file" if is_input else "exists"
            raise ValueError(f"{path} {what}; choose another --out, or add --overwrite")
        yield
