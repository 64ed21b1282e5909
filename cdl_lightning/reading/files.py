"""Picks the reader for a path."""

from __future__ import annotations

import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cdl_lightning.base import checks
from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading import arrays, pictures, text
from cdl_lightning.reading.layout import Layout, natural_order

if TYPE_CHECKING:
    from cdl_lightning.reading.source import Source

_BUILT_IN = ("digits", "wine", "iris", "breast_cancer")
_REFUSED = re.compile(
    r"\.(ods|numbers|pkl|pickle|joblib|pt|pth|safetensors|h5|hdf5?|nc|feather|arrow|orc"
    r"|avro|db|sqlite3?|rds|rdata|sav|dta|sas7bdat|xml|html?|ya?ml|pdf|docx?|tar|tgz|7z|rar|zst"
    r"|flac|ogg|mp3|mp4)"
)
_PARQUET = (".parquet", ".pq", ".parq")
_BLOCK_CELLS = 2**20


def read(path: str | os.PathLike[str], layout: Layout | None = None) -> Block:
    """A whole data set. Rows in .npy files stay on disk, mapped into memory."""
    layout, file = layout or Layout(), Path(path)
    if str(path).startswith("sklearn:"):
        return layout.check_groups(_built_in(str(path).removeprefix("sklearn:")), path)
    with _naming(file):
        found = _open(file, layout)
        if found is None or isinstance(found, Block):
            return layout.check_groups(found or pictures.read_images(file, layout), file)
        from cdl_lightning.reading.tables import read_table

        return read_table(found, layout)


def stream(path: str | os.PathLike[str], layout: Layout) -> Iterator[Block]:
    """Consecutive blocks of rows. Text tables, Parquet, .npy and images are never held whole."""
    file = Path(path)
    with _naming(file):
        found = read(path) if str(path).startswith("sklearn:") else _open(file, layout)
        if found is None:
            yield from pictures.stream_images(file, layout)
        elif isinstance(found, Block):
            rows, step = found.rows, max(1, _BLOCK_CELLS // found.rows.shape[1])
            for start in range(0, len(rows), step):
                part = rows[np.arange(start, min(start + step, len(rows)))]
                yield Block(part, found.schema, notes=() if start else found.notes)
        else:
            from cdl_lightning.reading.tables import stream_table

            yield from stream_table(found, layout)


def _open(path: Path, layout: Layout) -> Block | Source | None:
    """The rows of an array, the columns of a table, or None for images."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder; check the path")
    suffix = path.suffix.lower()
    shards = sorted(path.glob("[!.]*.npy"), key=natural_order)
    if shards or (suffix == ".npy" and path.is_file()):
        return arrays.read_npy(path, shards, layout)
    if parts := _parquet_files(path):
        from cdl_lightning.reading.parquet import ParquetTable

        return ParquetTable(path, sorted(parts, key=natural_order), layout)
    if path.is_dir() or suffix in pictures.SUFFIXES:
        return None
    if suffix == ".wav":
        raise ValueError(f"{path} is a recording, and has no rows: it needs a recording's detector")
    if suffix in arrays.VECS:
        return arrays.read_vecs(path, layout)
    if suffix in (".npz", ".mat"):
        return (arrays.read_npz if suffix == ".npz" else arrays.read_mat)(path, layout)
    if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls"):
        from cdl_lightning.reading.workbook import Sheet

        return Sheet(path, layout)
    return _open_text(path, layout)


def _open_text(path: Path, layout: Layout) -> Block | Source:
    from cdl_lightning.reading import delimited, records

    packed = path.suffix.lower() in text.OPENERS
    suffix = (Path(path.stem) if packed else path).suffix.lower()
    if suffix == ".ts":
        raise ValueError(f"{path}: .ts files (sktime's time series) are not read as tables")
    if _REFUSED.fullmatch(suffix):
        raise ValueError(
            f"{path}: {suffix} files are not read; save it as CSV, .xlsx, Parquet, .npy or .npz"
        )
    file = text.TextFile(path, layout.encoding)
    first = next((line.strip() for line in file.head if line.strip()[:1] not in "%"), "")
    if suffix == ".arff" or first.lower().startswith("@relation"):
        return records.read_arff(file)
    if suffix in (".json", ".jsonl", ".ndjson") or first.startswith('{"'):
        return records.JsonTable(file)
    if suffix in (".svm", ".svmlight", ".libsvm") or arrays.is_svmlight(file.head):
        return arrays.read_svmlight(file, layout)
    return delimited.DelimitedTable(file, layout)


def _parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] * (path.suffix.lower() in _PARQUET)
    files = (file for file in path.rglob("*") if file.suffix.lower() in _PARQUET and file.is_file())
    return [f for f in files if not any(p[0] in "._" for p in f.relative_to(path).parts)]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Decompressors and parsers report damage without saying in which file."""
    try:
        yield
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if str(path) in str(error):
            raise
        advice = "is it whole, and of that type?"
        raise ValueError(f"{path} cannot be read ({error}); {advice}") from error


def _built_in(name: str) -> Block:
    from sklearn import datasets

    checks.one_of("a built-in data set", name, *_BUILT_IN)
    bunch: Any = getattr(datasets, f"load_{name}")()
    labels = bunch.target_names[bunch.target]
    if name == "digits":
        return Block(bunch.data, Schema((64,), image_shape=(8, 8)), labels)
    columns = tuple(map(str, bunch.feature_names))
    return Block(bunch.data, Schema.of_table(tuple(map(Column, columns))), labels)
