"""Picks the reader for a path. The readers of tables import pyarrow, and so are imported late."""

from __future__ import annotations

import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdl_lightning.base import checks
from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading import arrays, matlab, svmlight
from cdl_lightning.reading.folders import list_folder
from cdl_lightning.reading.image_folder import IMAGE_SUFFIXES, ImageFolder
from cdl_lightning.reading.layout import Layout, list_names, natural_order
from cdl_lightning.reading.sounds import SOUND_SUFFIXES
from cdl_lightning.reading.text import PACKED_SUFFIXES, TextFile

if TYPE_CHECKING:
    from cdl_lightning.reading.source import Source

_BUILT_IN_PREFIX = "sklearn:"
_BUILT_IN_NAMES = ("digits", "wine", "iris", "breast_cancer")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")
_TEXT_TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".dat",
    ".json",
    ".jsonl",
    ".ndjson",
    ".arff",
)
# Formats that are refused by name. A file of any other unknown suffix is tried as text.
_REFUSED_SUFFIX = re.compile(
    r"\.(ods|numbers|pkl|pickle|joblib|pt|pth|safetensors|h5|hdf5?|nc|feather|arrow|orc"
    r"|avro|db|sqlite3?|rds|rdata|sav|dta|sas7bdat|xml|html?|ya?ml|pdf|docx?|tar|tgz|7z|rar|zst"
    r"|m4a|aac|wma|mp4)"
)
# The number of values in a streamed block of an array.
_BLOCK_CELLS = 2**20


def read(path: str | os.PathLike[str], layout: Layout | None = None) -> Block:
    """Read a whole data set. Rows in .npy files stay on disk, mapped into memory.

    Args:
        path: A file, a folder, or a built-in data set such as ``sklearn:digits``.
        layout: How to read it. By default everything is recognised from the file.
    """
    layout = layout or Layout()
    if str(path).startswith(_BUILT_IN_PREFIX):
        block = _load_built_in(str(path))
        layout.check_groups(block, path)
        return block

    file = Path(path)
    with errors_naming(file):
        contents = _open(file, layout)
        if isinstance(contents, ImageFolder):
            contents = contents.read()
            layout.check_groups(contents, file)
            return contents
        if isinstance(contents, Block):
            layout.check_groups(contents, file)
        else:
            from cdl_lightning.reading.tables import read_table

            contents = read_table(contents, layout)
    return replace(contents, notes=(*contents.notes, *_notes_on_other_files(file, layout)))


def stream(path: str | os.PathLike[str], layout: Layout) -> Iterator[Block]:
    """Yield consecutive blocks of rows. Text tables, Parquet, .npy and images are never held whole.

    Args:
        path: A file, a folder, or a built-in data set such as ``sklearn:digits``.
        layout: How to read it, usually with the schema of a trained model.
    """
    file = Path(path)
    with errors_naming(file):
        if str(path).startswith(_BUILT_IN_PREFIX):
            yield from _split_rows(_load_built_in(str(path)))
            return

        contents = _open(file, layout)
        if isinstance(contents, ImageFolder):
            yield from contents.stream()
        elif isinstance(contents, Block):
            yield from _split_rows(contents)
        else:
            from cdl_lightning.reading.tables import stream_table

            yield from stream_table(contents, layout)


def is_table_file(path: Path) -> bool:
    """Whether the file's name is that of a table, which may be compressed."""
    return _unpacked_suffix(path) in (*_TEXT_TABLE_SUFFIXES, *PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES)


def is_relational_arff(path: Path, layout: Layout) -> bool:
    """Whether this is an ARFF file with a relational attribute, whose cells are tables."""
    if _unpacked_suffix(path) != ".arff" or not path.is_file():
        return False
    from cdl_lightning.reading.arff import parse_header

    with errors_naming(path):
        attributes = parse_header(TextFile(path, layout.encoding))
    return any(attribute.kind == "relational" for attribute in attributes)


def _unpacked_suffix(path: Path) -> str:
    """The suffix in lower case, or the one before it if the file is compressed."""
    suffix = path.suffix.lower()
    if suffix in PACKED_SUFFIXES:
        return Path(path.stem).suffix.lower()
    return suffix


def notes_on_parts(path: Path) -> tuple[str, ...]:
    """A note if Parquet files were read as one table, though their folders could be classes."""
    files = _find_parquet_files(path) if path.is_dir() else []
    folders = {file.parent for file in files if "=" not in file.parent.name}  # As in year=2024.
    if len(folders) < 2:
        return ()
    return (
        "The Parquet files are read as one table. If each is a sequence, and its folder is its "
        "class, add --data.sequences true.",
    )


def open_table(path: Path, layout: Layout) -> Source:
    """Open a table of any format as its named columns. Arrays and images are refused."""
    with errors_naming(path):
        contents = _open(path, layout)
    if isinstance(contents, Block | ImageFolder):
        raise ValueError(f"{path} has no named columns, so it has no column of ids or times")
    return contents


def first_row(path: Path, layout: Layout) -> list[str]:
    """The text of a table's first row. It is empty if the file has no rows, or is no table."""
    from cdl_lightning.reading.columns.parsing import as_text

    with errors_naming(path):
        contents = _open(path, layout)
        if isinstance(contents, Block | ImageFolder):
            return []
        batch = next(contents.batches(range(len(contents.names))), [])
    return [text for cells in batch for text in as_text(cells[:1]).to_pylist()]


def text_columns(source: Source) -> list[list[str]]:
    """The text of all cells of a table, column by column."""
    from cdl_lightning.reading.columns.parsing import as_text

    columns: list[list[str]] = [[] for _ in source.names]
    for batch in source.batches(range(len(source.names))):
        for column, cells in zip(columns, batch, strict=True):
            column += as_text(cells).to_pylist()
    return columns


def _split_rows(block: Block) -> Iterator[Block]:
    """Yield an array's rows in dense blocks, without labels. The first block has the notes."""
    n_rows = len(block.rows)
    block_rows = max(1, _BLOCK_CELLS // block.rows.shape[1])
    for start in range(0, n_rows, block_rows):
        row_indices = np.arange(start, min(start + block_rows, n_rows))
        notes = block.notes if start == 0 else ()
        yield Block(block.rows[row_indices], block.schema, notes=notes)


def _open(path: Path, layout: Layout) -> Block | Source | ImageFolder:
    """Open ``path`` as the rows of an array, the columns of a table, or images."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        return _open_folder(path, layout)

    suffix = path.suffix.lower()
    if suffix in SOUND_SUFFIXES:
        raise ValueError(f"{path} is a recording, and has no rows: it needs a recording's detector")
    if suffix in IMAGE_SUFFIXES:
        return ImageFolder(path, layout)
    if suffix == ".npy" and path.is_file():
        return arrays.read_npy(path, layout)
    if suffix in arrays.VECS_DTYPES:
        return arrays.read_vecs(path, layout)
    if suffix == ".npz":
        return arrays.read_npz(path, layout)
    if suffix == ".mat":
        return matlab.read_mat(path, layout)
    if suffix in PARQUET_SUFFIXES:
        from cdl_lightning.reading.parquet import ParquetTable

        return ParquetTable(path, [path], layout)
    if suffix in _WORKBOOK_SUFFIXES:
        from cdl_lightning.reading.workbook import Sheet

        return Sheet(path, layout)
    return _open_text(path, layout)


def _open_folder(folder: Path, layout: Layout) -> Block | Source | ImageFolder:
    """Open a folder as .npy shards if it has any, or else as Parquet, or else as images."""
    shards = sorted(folder.glob("[!.]*.npy"), key=natural_order)
    if shards:
        return arrays.read_shards(folder, shards, layout)

    parquet_files = _find_parquet_files(folder)
    if parquet_files:
        from cdl_lightning.reading.parquet import ParquetTable

        return ParquetTable(folder, parquet_files, layout)
    return ImageFolder(folder, layout)


def _notes_on_other_files(path: Path, layout: Layout) -> tuple[str, ...]:
    """For a folder of .npy shards or of Parquet files, a note that names what else it holds."""
    if not path.is_dir():
        return ()
    parts = sorted(path.glob("[!.]*.npy")) or _find_parquet_files(path)
    if layout.label is not None:
        parts.append(path / layout.label)
    names = {part.relative_to(path) for part in parts if part.is_relative_to(path)}
    others = [
        file.as_posix()
        for file in list_folder(path).files
        if file not in names and not any(name.startswith("_") for name in file.parts)
    ]
    if not others:
        return ()
    return (f"{len(others):,} other file(s) of {path} are left out: {list_names(others)}.",)


def _find_parquet_files(folder: Path) -> list[Path]:
    """List the Parquet files at any depth, less those under names that start with . or _."""
    files = []
    for file in folder.rglob("*"):
        if file.suffix.lower() in PARQUET_SUFFIXES and file.is_file():
            is_hidden = any(name.startswith((".", "_")) for name in file.relative_to(folder).parts)
            if not is_hidden:
                files.append(file)
    return sorted(files, key=natural_order)


def _open_text(path: Path, layout: Layout) -> Block | Source:
    """Recognise a text format by its suffix or by its first lines."""
    from cdl_lightning.reading import arff, delimited, json_table

    suffix = _unpacked_suffix(path)
    if suffix == ".ts":
        raise ValueError(f"{path}: .ts files (sktime's time series) are not read as tables")
    if _REFUSED_SUFFIX.fullmatch(suffix):
        raise ValueError(
            f"{path}: {suffix} files are not read; save it as CSV, .xlsx, Parquet, .npy or .npz"
        )

    file = TextFile(path, layout.encoding)
    first_line = next(filter(arff.has_content, map(str.strip, file.head)), "")
    if suffix == ".arff" or first_line.lower().startswith("@relation"):
        return arff.ArffTable(file)
    if suffix in (".json", ".jsonl", ".ndjson") or first_line.startswith('{"'):
        return json_table.JsonTable(file)
    if suffix in (".svm", ".svmlight", ".libsvm") or svmlight.is_svmlight(file.head):
        return svmlight.read_svmlight(file, layout)
    return delimited.DelimitedTable(file, layout)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Add the path to errors that lack it, as those of decompressors and parsers do."""
    try:
        yield
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if str(path) in str(error):
            raise
        advice = "is it whole, and of that type?"
        raise ValueError(f"{path} cannot be read ({error}); {advice}") from error


def _load_built_in(path: str) -> Block:
    """Load one of the data sets that come with scikit-learn, given as ``sklearn:NAME``."""
    from sklearn import datasets

    name = path.removeprefix(_BUILT_IN_PREFIX)
    checks.one_of("a built-in data set", name, *_BUILT_IN_NAMES)
    bunch = getattr(datasets, f"load_{name}")()

    if name == "digits":
        schema = Schema((64,), image_shape=(8, 8))
    else:
        schema = Schema.of_table(tuple(Column(str(feature)) for feature in bunch.feature_names))
    return Block(bunch.data, schema, labels=bunch.target_names[bunch.target])
