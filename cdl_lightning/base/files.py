"""Files at paths or fsspec URLs, written so that a failure leaves the old one whole."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

from fsspec.core import open_local, split_protocol, url_to_fs

Location = str | os.PathLike[str]
"""A local path, or a URL that fsspec opens."""

# These errors say that a file system has no locks.
_NO_LOCK_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
# A draft's name ends with so many characters of the file's own, which include its suffix.
_DRAFT_NAME_CHARACTERS = 50
_PRIVATE_MODE = 0o600
_NEW_FILE_MODE = 0o666  # The umask narrows it.


def is_path(source: object) -> TypeGuard[Location]:
    """Whether a user's input names a file or a folder, and is not data in memory."""
    return isinstance(source, str | os.PathLike)


def is_url(location: Location) -> bool:
    """Whether the location begins with a protocol, such as s3://."""
    protocol, _ = split_protocol(os.fspath(location))
    return protocol is not None


def join(folder: Location, name: str) -> str:
    """The location of ``name`` in ``folder``. Unlike ``Path``, this keeps a URL's two slashes."""
    if is_url(folder):
        return f"{str(folder).rstrip('/')}/{name}"
    return str(Path(folder, name))


def is_file(location: Location) -> bool:
    file_system, path = url_to_fs(os.fspath(location))
    return file_system.isfile(path)


def local_copy(location: Location) -> Path:
    """The path of a local file, or that of a temporary download of a URL."""
    if is_url(location):
        return Path(open_local(f"simplecache::{location}"))
    return Path(location)


def atomic(location: Location) -> AbstractContextManager[Path]:
    """A temporary path with the same suffix, which becomes ``location`` if the block succeeds.

    A symbolic link is followed, and a file that is replaced keeps its mode and owner.
    """
    if is_url(location):
        return _draft_to_upload(location)
    return _draft_to_rename(location)


@contextmanager
def _draft_to_upload(url: Location) -> Iterator[Path]:
    file_system, target = url_to_fs(os.fspath(url))
    with tempfile.TemporaryDirectory() as temporary_folder:
        draft = Path(temporary_folder, Path(target).name)
        yield draft
        target_folder, _, _ = target.rpartition("/")
        file_system.makedirs(target_folder, exist_ok=True)
        file_system.put_file(str(draft), target)


@contextmanager
def _draft_to_rename(location: Location) -> Iterator[Path]:
    """A hidden file beside the target, since a rename is atomic only within one file system."""
    target = Path(os.path.realpath(location))
    old_status = os.stat(location) if os.path.exists(location) else None
    if old_status and not target.is_file():
        raise ValueError(f"{location} is a folder, a device or a pipe; name a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    name_ending = Path(location).name[-_DRAFT_NAME_CHARACTERS:]
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}-{name_ending}")

    try:
        draft.touch(_PRIVATE_MODE if old_status else _NEW_FILE_MODE)
        # A new file's mode is read now, since a writer such as safetensors may replace the draft.
        final_status = old_status or draft.stat()
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        _set_owner_and_mode(draft, final_status)
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(location)  # The message names the user's file.
        raise
    finally:
        draft.unlink(missing_ok=True)


def _set_owner_and_mode(path: Path, status: os.stat_result) -> None:
    """Give the file the mode in ``status``, and its group and owner as far as that is allowed."""
    with suppress(OSError, AttributeError):  # Windows has no chown.
        if os.geteuid() == 0:
            os.chown(path, status.st_uid, status.st_gid)
        else:  # Only root may change the owner, which -1 leaves as it is.
            os.chown(path, -1, status.st_gid)
    if path.stat().st_mode != status.st_mode:
        path.chmod(status.st_mode)


@contextmanager
def one_writer(path: Path) -> Iterator[None]:
    """Lock a file or a folder for the block. If another writer has it, raise a ValueError."""
    from filelock import Timeout

    target = Path(os.path.realpath(path))
    if target.is_dir():
        lock_path = target / ".cdl-lock"
    else:
        lock_path = target.with_name(f".{target.name}.cdl-lock")

    try:
        lock = _acquire_lock(lock_path)
    except Timeout:
        raise ValueError(f"another command is writing {path}; wait for it to end") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it on release.
                lock_path.unlink()


def _acquire_lock(lock_path: Path) -> AbstractContextManager[object]:
    """Take a lock without waiting, and return a context whose end releases it.

    It is the operating system's lock, or where the file system has none, a marker file.
    """
    from filelock import FileLock, SoftFileLock

    try:
        return FileLock(lock_path, timeout=0).acquire()
    except OSError as error:
        if error.errno not in _NO_LOCK_ERRORS:
            raise
        return SoftFileLock(f"{lock_path}-owner", timeout=0).acquire()


@contextmanager
def output_file(path: Path | None, overwrite: bool, *inputs: Path) -> Iterator[None]:
    """Lock and check a command's ``--out``, so that it is refused before the work is done.

    Args:
        path: The output file, or None for standard output, which needs no check.
        overwrite: Whether a file that exists may be replaced.
        inputs: The command's input files. The message says so if ``path`` is one of them.
    """
    if path is None:
        yield
        return
    if path.exists() and not path.is_file():
        raise ValueError(f"--out {path} is a folder, a device or a pipe; name a file")
    with one_writer(path):
        if path.exists() and not overwrite:
            is_input = any(source.exists() and path.samefile(source) for source in inputs)
            problem = "is the input file" if is_input else "exists"
            raise ValueError(f"{path} {problem}; choose another --out, or add --overwrite")
        yield
