"""The folder of one ``cdl fit``. An old run in it stays whole until the new one is."""

import shlex
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from cdl_lightning.base.files import atomic, is_url
from cdl_lightning.cli import signals
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.report.page import REPORT_FILE
from cdl_lightning.training.run_files import FINAL, LAST

CONFIG_FILE, LOGS = "config.yaml", "tensorboard"
# The model comes last, so a folder that has a model has all the other files.
_FILES = (CONFIG_FILE, LAST, FINAL, REPORT_FILE, MODEL_FILE)
_UNFINISHED, _SWITCH = "unfinished-run", ".current-run"


@dataclass(frozen=True)
class RunFolder:
    out: Path
    work: Path
    """Where the run writes: ``out``, or if that holds files to replace, a folder inside it."""
    is_new: bool = False
    """Whether all of a run's files in ``work`` are this command's."""

    @staticmethod
    def name(out: str | None, checkpoint: str | None, data: str) -> Path:
        if is_url(out or checkpoint or ""):
            raise ValueError("--out and --ckpt_path are local paths; copy the run afterwards")
        if out is not None:
            return Path(out)
        if checkpoint is not None:
            folder = Path(checkpoint).parent
            return folder.parent if folder.name == _UNFINISHED else folder
        stem = Path(data.removeprefix("sklearn:")).resolve().name.split(".")[0]
        names = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in count(1))
        return next(folder for folder in names if not folder.exists())

    @classmethod
    def open(cls, out: Path, checkpoint: str | None, overwrite: bool) -> Self:
        """Call it with the folder's lock held."""
        resumed, beside = checkpoint and Path(checkpoint).resolve().parent, out / _UNFINISHED
        _undo_links(out)
        if resumed == beside.resolve():
            return cls(out, beside)
        has_model, taken = (out / MODEL_FILE).exists(), [n for n in _FILES if (out / n).exists()]
        if not taken or (resumed == out.resolve() and not has_model):
            return cls(out, out, not taken and not (out / LOGS).exists())
        if not overwrite:
            going_on = cls(out, beside if has_model else out).resume_command
            raise ValueError(
                f"{out} already holds {'a model' if has_model else ' and '.join(taken)}; choose "
                f"another --out, or add --overwrite{f'. To go on: {going_on}' * bool(going_on)}"
            )
        shutil.rmtree(beside, ignore_errors=True)
        return cls(out, beside, is_new=True)

    @property
    def resume_command(self) -> str | None:
        config, last = self.work / CONFIG_FILE, self.work / LAST
        command = ["cdl", "fit", "--config", str(config), "--ckpt_path", str(last)]
        return shlex.join(command) if last.exists() else None

    def discard(self) -> None:
        """Remove the traces of a run that cannot be resumed."""
        if self.is_new:
            (self.work / CONFIG_FILE).unlink(missing_ok=True)
            traces = self.work / LOGS if self.work == self.out else self.work
            shutil.rmtree(traces, ignore_errors=True)

    def publish(self) -> None:
        """Replace the old run. If this is cut short, the new one can still be resumed."""
        if self.work == self.out:
            return
        old_logs = list((self.out / LOGS).glob("version_*")) * (self.out / MODEL_FILE).exists()
        with signals.handled_by(signal.SIG_IGN):  # The work is done, and this takes a moment.
            with ExitStack() as drafts:
                for name in reversed(_FILES):  # All are copied first, then renamed in order.
                    if (self.work / name).exists():
                        draft = drafts.enter_context(atomic(self.out / name))
                        shutil.copyfile(self.work / name, draft)
                with suppress(OSError):  # Not every file system has symbolic links.
                    self._switch()
            for name in (name for name in _FILES if not (self.work / name).exists()):
                (self.out / name).unlink(missing_ok=True)
            for folder in old_logs:
                shutil.rmtree(folder)
            if (self.work / LOGS).exists():
                shutil.copytree(self.work / LOGS, self.out / LOGS, dirs_exist_ok=True)
            shutil.rmtree(self.work)

    def _switch(self) -> None:
        """Change all files in one rename, by making them links that pass through one link."""
        old = Path(tempfile.mkdtemp(dir=self.work))

        def link(path: Path, target: str) -> None:
            (old / "link").symlink_to(target)
            (old / "link").replace(path)

        link(self.work / _SWITCH, old.name)
        for path in (self.out / name for name in _FILES if not (self.out / name).is_symlink()):
            if path.exists():
                shutil.copy(path, old)
            link(path, f"{_UNFINISHED}/{_SWITCH}/{path.name}")
        link(self.work / _SWITCH, ".")


def _undo_links(out: Path) -> None:
    """Turn the links that a killed ``publish`` left into the files that they point to."""
    for path in (out / name for name in _FILES):
        if path.is_symlink() and _SWITCH in path.readlink().parts:
            if path.exists():
                Path(shutil.copy(path, out / _UNFINISHED / ".cdl-copy")).replace(path)
            else:
                path.unlink()
