"""A file for each sample, as a folder or a manifest lists them: sounds, tables or arrays."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cdl_lightning.data.schema import Block
from cdl_lightning.jobs.sequences.blocks import block_of, block_of_arrays
from cdl_lightning.jobs.sequences.sounds import Hearing, read_sounds
from cdl_lightning.reading import Layout, folders
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.files import (
    PARQUET_SUFFIXES,
    first_row,
    is_table_file,
    open_table,
    text_columns,
)
from cdl_lightning.reading.folders import FOLDER_LEVELS, Listing
from cdl_lightning.reading.image_folder import IMAGE_SUFFIXES
from cdl_lightning.reading.layout import Names, list_names
from cdl_lightning.reading.sounds import SOUND_SUFFIXES

# A sound may have a few files of one other type beside it, such as pictures of it.
_MAX_FILES_PER_SOUND = 4
_DOCUMENT_STEMS = ("readme", "license", "licence", "notes")
# Unless sequences are asked for, a table beyond these limits is taken to hold features. A manifest
# has few columns of decimals, such as a duration.
_MAX_MANIFEST_BYTES = 2**23
_MAX_MANIFEST_COLUMNS = 12
_MAX_DECIMAL_COLUMNS = 2
_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class SampleFiles:
    """The files of a data set, and what its folders or its manifest say of each."""

    root: Path
    files: list[Path]
    """Relative to ``root``."""
    labels: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    label_column: str | None = None
    """The manifest's column or the level of folders that gave the labels."""
    id_column: str = "file"
    """What answers call the column of paths."""
    notes: tuple[str, ...] = ()
    copied_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A manifest's columns ``Layout.keep``."""
    named_by: Path | None = None
    """The manifest or the single file that the user gave, if not the folder ``root``."""

    @classmethod
    def of_one(cls, file: Path) -> Self:
        return cls(file.parent, [Path(file.name)], named_by=file)


def find_sample_files(path: Path, layout: Layout) -> SampleFiles | None:
    """The samples of a folder or a manifest, or a single sound; None for any other path."""
    if path.is_dir():
        return _samples_of_folder(path, layout)
    if not path.is_file():
        return None
    if _kind_of(path) == "sounds":
        return SampleFiles.of_one(path) if layout.sequences else None
    manifest = _Manifest.open(path, layout)
    if manifest is None or not (layout.sequences or manifest.only_lists_files(layout)):
        return None
    return manifest.samples(layout)


def read_sample_files(samples: SampleFiles, layout: Layout, hearing: Hearing | None) -> Block:
    """Read each file as a sequence, whose id is its path.

    Args:
        samples: The files, which must be of one kind.
        layout: Where ``samples`` has no labels or groups, it may name their columns in the files.
        hearing: A model's, if there is one and it was trained on sounds.
    """
    name = str(samples.named_by or samples.root)
    paths = [samples.root / file for file in samples.files]
    kinds = {_kind_of(path) or "unknown files" for path in paths}
    if len(kinds) > 1:
        raise ValueError(f"the samples in {name} mix {' and '.join(sorted(kinds))}; use one kind")
    (kind,) = kinds
    if layout.schema is not None and (kind == "sounds") != (hearing is not None):
        trained_on = "sounds" if hearing else "no sounds"
        raise ValueError(f"{name} holds {kind}, but the model was trained on {trained_on}")

    if samples.label_column is not None:
        layout = replace(layout, label=None)
    if layout.id == samples.id_column:
        layout = replace(layout, id=None)
    if samples.groups is not None:
        layout = replace(layout, group=None)
    if samples.copied_columns:
        layout = replace(layout, keep=None)
    block = _read_files(paths, kind, layout, hearing, name)
    label_column = block.schema.label_column or samples.label_column
    return replace(
        block,
        schema=replace(
            block.schema, id_column=samples.id_column, has_file_ids=True, label_column=label_column
        ),
        ids=[file.as_posix() for file in samples.files],
        labels=block.labels or samples.labels,
        groups=block.groups or samples.groups,
        copied_columns=block.copied_columns or samples.copied_columns,
        notes=(*samples.notes, *block.notes),
    )


def _read_files(
    paths: list[Path], kind: str, layout: Layout, hearing: Hearing | None, name: str
) -> Block:
    if kind == "tables":
        from cdl_lightning.jobs.sequences.step_tables import read_sample_tables

        layout.refuse(f"the tables in {name}", "id", "key", "samples", "channels_first")
        return read_sample_tables((open_table(path, layout) for path in paths), layout, name)

    layout.refuse(f"the {kind} in {name}", "label", "id", "time", "ignore", "kinds", "key")
    if kind == "arrays":
        return block_of_arrays([map_npy(path) for path in paths], layout, name)
    layout.refuse(f"the sounds in {name}", "channels_first")
    sounds = read_sounds(paths, hearing)
    return block_of(sounds.spectrograms, name, sounds.hearing)


def _kind_of(file: Path) -> str | None:
    suffix = file.suffix.lower()
    if suffix in SOUND_SUFFIXES:
        return "sounds"
    if suffix == ".npy":
        return "arrays"
    if is_table_file(file) and file.stem.lower() not in _DOCUMENT_STEMS:
        return "tables"
    return None


# Folders.


def _samples_of_folder(root: Path, layout: Layout) -> SampleFiles | None:
    listing = folders.list_folder(root)
    files = _choose_files(listing, layout)
    if not files:
        return None

    label_level = folders.label_level(layout)
    if layout.schema and layout.label is None and layout.schema.label_column in FOLDER_LEVELS:
        # New files may lie directly in their classes' folders, with no folders for groups.
        is_deep = all(folders.folder_name(file, "subfolder") for file in files)
        label_level = layout.schema.label_column if is_deep else "folder"
    labels = [folders.folder_name(file, label_level) for file in files]
    samples = SampleFiles(
        root,
        files,
        labels=labels if any(labels) else None,
        label_column=label_level if layout.label in (None, label_level) else None,
    )

    manifest = _manifest_of_folder(root, listing, files, layout)
    if manifest is not None:
        samples = manifest.describe(samples, layout)
        listing = listing._replace(files=[f for f in listing.files if root / f != manifest.path])
    may_be_column = _kind_of(files[0]) == "tables" and layout.group not in FOLDER_LEVELS
    if layout.group is not None and samples.groups is None and not may_be_column:
        samples = replace(samples, groups=folders.groups_of_files(root, files, layout.group))
    reason = f"they are not among the {_kind_of(files[0])} that are the samples"
    return replace(samples, notes=listing.notes_on_rest(files, reason))


def _choose_files(listing: Listing, layout: Layout) -> list[Path]:
    """The files that are samples. There are none in a folder of images, or of one table's parts."""
    sounds = listing.with_suffix(SOUND_SUFFIXES)
    suffix_counts = Counter(file.suffix.lower() for file in listing.files)
    if sounds and _MAX_FILES_PER_SOUND * len(sounds) >= max(suffix_counts.values()):
        return sounds

    tables = [file for file in listing.files if _kind_of(file) == "tables"]
    arrays = listing.with_suffix([".npy"])
    files = max(tables, arrays, key=len)
    if len(files) <= len(listing.with_suffix(IMAGE_SUFFIXES)) or _is_one_data_set(listing, layout):
        return []
    in_folders = [file for file in files if len(file.parts) > 1]
    if len(in_folders) > len(files) / 2:  # A table beside the samples' folders describes them.
        return in_folders
    return files if layout.sequences or layout.time else []


def _is_one_data_set(listing: Listing, layout: Layout) -> bool:
    """Whether the files are the .npy shards of one array, or the Parquet parts of one table."""
    schema = layout.schema
    if schema is not None and schema.has_file_ids and not layout.id:
        return False
    arrays = listing.with_suffix([".npy"])
    if any(len(file.parts) == 1 for file in arrays):
        return True
    if len(listing.with_suffix(PARQUET_SUFFIXES)) < len(listing.files) / 2:
        return False
    has_ids = layout.id or (schema is not None and schema.id_column)
    return bool(has_ids) or not (layout.sequences or layout.time)


def _manifest_of_folder(
    root: Path, listing: Listing, files: list[Path], layout: Layout
) -> "_Manifest | None":
    """The manifest that ``layout.group`` names, or one in the folder that has a named column."""
    if layout.group is not None:
        for path in (root / layout.group, Path(layout.group)):
            if path.is_file():
                return _Manifest.open(path, layout)

    label = layout.label
    if label is None and layout.with_labels and layout.schema:
        label = layout.schema.label_column
    named = [label, layout.group, *(layout.keep or "").split(",")]
    wanted = [name for name in named if name and name not in FOLDER_LEVELS]
    beside_samples = {file for file in listing.files if len(file.parts) == 1} - set(files)
    for file in sorted(beside_samples) if wanted else ():
        manifest = _Manifest.open(root / file, layout)
        if manifest is not None and any(map(manifest.names.matches, wanted)):
            return manifest
    return None


# Manifests.


@dataclass(frozen=True)
class _Manifest:
    """A table in which one column names the samples' files."""

    path: Path
    names: Names
    columns: list[list[str]]
    file_column: int

    @classmethod
    def open(cls, path: Path, layout: Layout) -> "_Manifest | None":
        """Read ``path`` if it is a table and its first row names a sample's file."""
        if _kind_of(path) != "tables":
            return None
        if not layout.sequences and path.stat().st_size > _MAX_MANIFEST_BYTES:
            return None
        table_layout = replace(layout, schema=None)
        cells = first_row(path, table_layout)
        file_columns = [i for i, cell in enumerate(cells) if _kind_of(Path(cell))]
        if not file_columns:
            return None
        source = open_table(path, table_layout)
        return cls(path, Names(path, source.names), text_columns(source), file_columns[0])

    @property
    def files(self) -> list[Path]:
        """The paths as written, with the separator of either Windows or POSIX."""
        return [Path(cell.replace("\\", "/")) for cell in self.columns[self.file_column]]

    def only_lists_files(self, layout: Layout) -> bool:
        """Whether it is no table of features, which may name the file that each row came from."""
        n_named = sum(name is not None for name in (layout.label, layout.group))
        if len(self.columns) == n_named + 1:
            return True
        n_decimal_columns = sum(any(map(_DECIMAL.fullmatch, cells)) for cells in self.columns)
        if len(self.columns) > _MAX_MANIFEST_COLUMNS or n_decimal_columns > _MAX_DECIMAL_COLUMNS:
            return False
        return any((self.path.parent / file).is_file() for file in self.files)

    def samples(self, layout: Layout) -> SampleFiles | None:
        """The files that it lists, relative to its own folder. None if it is a long table."""
        root = self.path.parent
        files = self.files
        has_repeats = len(set(files)) < len(files)
        if has_repeats and layout.id:
            return None
        absent = [str(file) for file in files if not (root / file).is_file()]
        if len(absent) == len(files) and not self.only_lists_files(layout):
            return None
        if absent:
            folder = root if root.name else "its folder"
            raise ValueError(
                f"{self.path} lists files that are not in {folder}: {list_names(absent)}"
            )
        if has_repeats:
            raise ValueError(f"{self.path} lists a file twice, but each file is one sample")

        label = self._label_position(layout)
        group = None if layout.group is None else self.names.require(layout.group, "--data.group")
        used = (self.file_column, label, group)
        unused = [name for i, name in enumerate(self.names.names) if i not in used]
        notes = []
        if unused and layout.schema is None:
            notes.append(f"These columns of the manifest are left out: {list_names(unused)}.")
        return SampleFiles(
            root,
            files,
            labels=None if label is None else self.columns[label],
            groups=None if group is None else self.columns[group],
            label_column=None if label is None else self.names[label],
            id_column=self.names[self.file_column],
            notes=tuple(notes),
            copied_columns=self._kept_columns(layout, range(len(files))),
            named_by=self.path,
        )

    def describe(self, samples: SampleFiles, layout: Layout) -> SampleFiles:
        """A folder's samples, with the labels and groups that this manifest has for them."""
        rows = self._rows_of(samples)
        samples = replace(samples, copied_columns=self._kept_columns(layout, rows))
        if layout.label not in FOLDER_LEVELS:
            label = self._label_position(layout)
            if label is not None:
                labels = [self.columns[label][row] for row in rows]
                samples = replace(samples, labels=labels, label_column=self.names[label])
        if layout.group is None or layout.group in FOLDER_LEVELS:
            return samples
        name = "group" if Path(layout.group).name == self.path.name else layout.group
        cells = self.columns[self.names.require(name, "--data.group")]
        return replace(samples, groups=[cells[row] for row in rows])

    def _kept_columns(self, layout: Layout, rows: Sequence[int]) -> dict[str, list[str]]:
        """These rows of the columns ``layout.keep``, unless those may be in the samples' tables."""
        names = self.names.split(layout.keep or "")
        if _kind_of(self.files[0]) == "tables" and not any(map(self.names.matches, names)):
            return {}
        positions = [self.names.require(name, "--keep") for name in names]
        return {self.names[i]: [self.columns[i][row] for row in rows] for i in positions}

    def _label_position(self, layout: Layout) -> int | None:
        if layout.label is not None:
            return self.names.require(layout.label, "--data.label")
        trained = layout.schema.label_column if layout.schema else None
        position = self.names.get(trained) if trained else None
        return self.names.get("label") if position is None else position

    def _rows_of(self, samples: SampleFiles) -> list[int]:
        """Each sample's row: by its path from the folder or the manifest, or by its bare name."""
        row_of_path: dict[Path, int] = {}
        for row, file in enumerate(self.files):
            for path in (file, (self.path.parent / file).resolve()):
                if row_of_path.setdefault(path, row) != row:
                    raise ValueError(f"{self.path} lists {file} twice")
        names_differ = len({file.name for file in samples.files}) == len(samples.files)

        rows = []
        for file in samples.files:
            spellings = [file, (samples.root / file).resolve()]
            if names_differ:
                spellings.append(Path(file.name))
            found = [row_of_path[path] for path in spellings if path in row_of_path]
            if not found:
                raise ValueError(f"{self.path} does not list {file}; add it, or move the file")
            rows.append(found[0])
        return rows
