"""Manifests: tables that list the samples' files, and may give their labels and groups."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cdl_lightning.jobs.sequences.sample_files import SampleFiles, kind_of_file
from cdl_lightning.reading import Layout
from cdl_lightning.reading.files import first_row, open_table, text_columns
from cdl_lightning.reading.folders import FOLDER_LEVELS
from cdl_lightning.reading.layout import Names, list_names

# Unless sequences are asked for, a table beyond these limits is taken to hold features. A manifest
# has few columns of decimals, such as a duration.
_MAX_MANIFEST_BYTES = 2**23
_MAX_MANIFEST_COLUMNS = 12
_MAX_DECIMAL_COLUMNS = 2
_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Manifest:
    """A table in which one column names the samples' files."""

    path: Path
    names: Names
    columns: list[list[str]]
    file_column: int

    @classmethod
    def open(cls, path: Path, layout: Layout) -> "Manifest | None":
        """Read ``path`` if it is a table and its first row names a sample's file."""
        if kind_of_file(path) != "tables":
            return None
        if not layout.sequences and path.stat().st_size > _MAX_MANIFEST_BYTES:
            return None
        table_layout = replace(layout, schema=None)
        cells = first_row(path, table_layout)
        file_columns = [i for i, cell in enumerate(cells) if kind_of_file(Path(cell))]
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
        if kind_of_file(self.files[0]) == "tables" and not any(map(self.names.matches, names)):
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
