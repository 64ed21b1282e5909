"""A folder with a file for each sample: which files it has, and what its subfolders say of them."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from cdl_lightning.reading.layout import Layout, list_names, natural_order

FOLDER_LEVELS = ("folder", "subfolder")
"""What the options ``label`` and ``group`` call the two folders in FOLDER/SUBFOLDER/FILE."""
# Operating systems leave these in folders and archives.
_SYSTEM_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    """What a folder holds, less hidden names. Paths are relative to it, and in natural order."""

    files: list[Path]
    """The files at any depth."""
    folders: list[str]
    """The folders directly in it."""

    def with_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def notes_on_rest(self, samples: Sequence[Path], reason: str) -> tuple[str, ...]:
        """Sentences that name the files which are no ``samples``, and the folders with none."""
        notes = []
        sample_set = set(samples)
        other_files = [file.as_posix() for file in self.files if file not in sample_set]
        if other_files:
            notes.append(
                f"{len(other_files):,} file(s) are left out ({reason}): {list_names(other_files)}."
            )
        used_folders = {file.parts[0] for file in samples}
        unused_folders = [folder for folder in self.folders if folder not in used_folders]
        if unused_folders:
            notes.append(f"These folders give no sample: {list_names(unused_folders)}.")
        return tuple(notes)


def list_folder(root: Path) -> Listing:
    """List ``root``. Links to folders are followed, unless they lead to a folder above them."""
    files = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        relative = Path(folder).relative_to(root)
        above = {(root / parent).resolve() for parent in (relative, *relative.parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if _is_visible(name) and Path(folder, name).resolve() not in above
        ]
        files += [relative / name for name in names if _is_visible(name)]
    folders = [path.name for path in root.iterdir() if path.is_dir() and _is_visible(path.name)]
    return Listing(sorted(files, key=natural_order), sorted(folders))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_NAMES


def _raise(error: OSError) -> None:
    """``os.walk`` would otherwise skip a folder that it cannot list."""
    raise error


def folder_name(file: Path, level: str) -> str:
    """The name of one of the ``FOLDER_LEVELS`` in a relative path, or "" if it is not so deep."""
    folders = file.parts[:-1]
    depth = FOLDER_LEVELS.index(level)
    return folders[depth] if depth < len(folders) else ""


def label_level(layout: Layout) -> str:
    """The level that names the classes: by default the first that does not name the groups."""
    if layout.label in FOLDER_LEVELS:
        return layout.label
    return "subfolder" if layout.group == "folder" else "folder"


def groups_of_files(root: Path, files: Sequence[Path], level: str) -> list[str]:
    """The folder of each file at this level, which must exist."""
    if level not in FOLDER_LEVELS:
        raise ValueError(
            f"{level!r} gives no groups in {root}: --data.group is 'subfolder' for "
            "CLASS/GROUP/FILE, or 'folder' for GROUP/CLASS/FILE"
        )
    groups = [folder_name(file, level) for file in files]
    if "" in groups:
        raise ValueError(f"{root / files[groups.index('')]} is in no {level}, so it has no group")
    return groups
