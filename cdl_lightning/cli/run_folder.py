"""The folder of one ``cdl fit``. An old run in it stays whole until the new one is complete."""

import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cdl_lightning.base import shell
from cdl_lightning.base.files import atomic, is_url
from cdl_lightning.cli import signals
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.report.page import REPORT_FILE
from cdl_lightning.training.run_files import FINAL, LAST

CONFIG_FILE = "config.yaml"
LOG_FOLDER = "tensorboard"
# They are published in this order, so a folder that has a model has all the other files.
_RUN_FILES = (CONFIG_FILE, LAST, FINAL, REPORT_FILE, MODEL_FILE)
# A run that is to replace another writes into this subfolder until it is complete.
_STAGING_FOLDER = "unfinished-run"
# While one run replaces another, this link in the staging folder points to the visible one.
_CURRENT_RUN_LINK = ".current-run"


def output_folder(out: str | None, checkpoint: str | None, data_path: str) -> Path:
    """``--out``; or else the folder of the run that is resumed; or else a new one in runs/.

    Args:
        out: The value of ``--out``.
        checkpoint: The value of ``--ckpt_path``.
        data_path: The training file, after which a new folder is named.
    """
    if is_url(out or checkpoint or ""):
        raise ValueError("--out and --ckpt_path are local paths; copy the run afterwards")
    if out is not None:
        return Path(out)
    if checkpoint is not None:
        folder = Path(checkpoint).parent
        if folder.name == _STAGING_FOLDER:
            return folder.parent
        return folder

    file_name = Path(data_path.removeprefix("sklearn:")).resolve().name
    stem = file_name.split(".")[0]
    folder = Path("runs", stem)
    number = 1
    while folder.exists():
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder


@dataclass(frozen=True)
class RunFolder:
    """Where a run writes while it trains, and where its files belong once it has finished."""

    out: Path
    """The folder of the finished run."""
    work: Path
    """Where the run writes: ``out``, or if that holds files to replace, a folder inside it."""
    is_new: bool = False
    """Whether ``work`` held nothing of an earlier run, so that a failure may clear it."""

    @classmethod
    def open(cls, out: Path, checkpoint: str | None, overwrite: bool) -> Self:
        """Decide where to write, and refuse to replace a run unasked. The caller holds the lock.

        Args:
            out: The folder of the finished run.
            checkpoint: The checkpoint from which the run resumes, if it does.
            overwrite: Whether a run that is in ``out`` already may be replaced.
        """
        staging = out / _STAGING_FOLDER
        resumed_folder = Path(checkpoint).resolve().parent if checkpoint else None
        _turn_links_into_files(out)
        if resumed_folder == staging.resolve():
            return cls(out, work=staging)

        existing_files = [name for name in _RUN_FILES if (out / name).exists()]
        if not existing_files:
            return cls(out, work=out, is_new=not (out / LOG_FOLDER).exists())
        if resumed_folder == out.resolve() and MODEL_FILE not in existing_files:
            return cls(out, work=out)
        if not overwrite:
            raise ValueError(_refusal_to_overwrite(out, existing_files))
        shutil.rmtree(staging, ignore_errors=True)
        return cls(out, work=staging, is_new=True)

    @property
    def resume_command(self) -> str | None:
        """The command that resumes the run in ``work``; None if it has no checkpoint."""
        checkpoint = self.work / LAST
        if not checkpoint.exists():
            return None
        config = self.work / CONFIG_FILE
        return shell.join(["cdl", "fit", "--config", str(config), "--ckpt_path", str(checkpoint)])

    def discard(self) -> None:
        """Remove what this command wrote for a run that cannot be resumed."""
        if not self.is_new:
            return
        (self.work / CONFIG_FILE).unlink(missing_ok=True)
        if self.work == self.out:
            shutil.rmtree(self.work / LOG_FOLDER, ignore_errors=True)
        else:
            shutil.rmtree(self.work, ignore_errors=True)

    def publish(self) -> None:
        """Replace the old run. If this is cut short, the new one can still be resumed."""
        if self.work == self.out:
            return
        old_logs = []
        if (self.out / MODEL_FILE).exists():  # Logs with no model beside them are not a run's.
            old_logs = list((self.out / LOG_FOLDER).glob("version_*"))

        with signals.handled_by(signal.SIG_IGN):  # The work is done, and this takes a moment.
            self._replace_files()
            for folder in old_logs:
                shutil.rmtree(folder)
            if (self.work / LOG_FOLDER).exists():
                shutil.copytree(self.work / LOG_FOLDER, self.out / LOG_FOLDER, dirs_exist_ok=True)
            shutil.rmtree(self.work)

    def _replace_files(self) -> None:
        """Put the new run's files into ``out``, and remove those that only the old run had."""
        new_files = [name for name in _RUN_FILES if (self.work / name).exists()]
        # All are copied to drafts first. The stack then renames them, the last one entered first.
        with ExitStack() as drafts:
            for name in reversed(new_files):
                draft = drafts.enter_context(atomic(self.out / name))
                shutil.copyfile(self.work / name, draft)
            with suppress(OSError):  # Not every file system has symbolic links.
                self._switch_all_files_at_once()

        for name in _RUN_FILES:
            if name not in new_files:
                (self.out / name).unlink(missing_ok=True)

    def _switch_all_files_at_once(self) -> None:
        """Make ``out`` show the new run's files by one rename, so that it never shows a mixture.

        Each file of ``out`` becomes a link that passes through one common link. That points to
        copies of the old files at first, and is then redirected to the new ones.
        """
        old_copies = Path(tempfile.mkdtemp(dir=self.work))
        common_link = self.work / _CURRENT_RUN_LINK

        def replace_with_link(path: Path, target: str) -> None:
            draft = old_copies / "link"
            draft.symlink_to(target)
            draft.replace(path)

        replace_with_link(common_link, old_copies.name)
        for name in _RUN_FILES:
            path = self.out / name
            if path.is_symlink():  # The user's own link stays, and its target is replaced.
                continue
            if path.exists():
                shutil.copy(path, old_copies)
            replace_with_link(path, f"{_STAGING_FOLDER}/{_CURRENT_RUN_LINK}/{name}")
        replace_with_link(common_link, ".")


def _refusal_to_overwrite(out: Path, existing_files: list[str]) -> str:
    """The message that says what ``out`` holds, and how to resume any stopped run in it."""
    if MODEL_FILE in existing_files:
        contents = "a model"
        stopped_run = RunFolder(out, work=out / _STAGING_FOLDER)
    else:
        contents = " and ".join(existing_files)
        stopped_run = RunFolder(out, work=out)
    message = f"{out} already holds {contents}; choose another --out, or add --overwrite"
    if stopped_run.resume_command:
        message += f". To go on: {stopped_run.resume_command}"
    return message


def _turn_links_into_files(out: Path) -> None:
    """Replace the links that a killed ``publish`` left with the files that they point to."""
    for name in _RUN_FILES:
        path = out / name
        if not path.is_symlink() or _CURRENT_RUN_LINK not in path.readlink().parts:
            continue
        if path.exists():
            draft = out / _STAGING_FOLDER / ".cdl-copy"
            shutil.copy(path, draft)
            draft.replace(path)
        else:
            path.unlink()
