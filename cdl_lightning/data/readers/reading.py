"""Picks the reader for a path."""

from __future__ import annotations

import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning.base import checks
from cdl_lightning.data.readers import arrays, image_folder
from cdl_lightning.data.readers.layout import Block, Layout
from cdl_lightning.data.schema import Column, Schema

_BUILT_IN = ("digits", "wine", "iris", "breast_cancer")
_REFUSED = {".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".pt", ".json", ".h5", ".feather"}
_BLOCK_CELLS = 2**20


def read(path: str | os.PathLike[str], layout: Layout | None = None) -> Block:
    """A whole data set. Rows in .npy files stay on disk, mapped into memory."""
    layout, file = layout or Layout(), Path(path)
    if str(path).startswith("sklearn:"):
        return _built_in(str(path).removeprefix("sklearn:"))
    with _naming(file):
        kind = _kind(file)
        if kind == "table":
            from cdl_lightning.data.readers.tables import read_table

            return read_table(file, layout)
        readers = {"npy": arrays.read_npy, "npz": arrays.read_npz, "mat": arrays.read_mat}
        return readers.get(kind, image_folder.read_images)(file, layout)


def stream(path: str | os.PathLike[str], layout: Layout) -> Iterator[Block]:
    """Consecutive blocks of rows. Only .npz and .mat files have to be read whole."""
    file = Path(path)
    with _naming(file):
        kind = "built-in" if str(path).startswith("sklearn:") else _kind(file)
        if kind == "table":
            from cdl_lightning.data.readers.tables import stream_table

            yield from stream_table(file, layout)
        elif kind == "images":
            yield from image_folder.stream_images(file, layout)
        else:
            whole = read(path, layout)
            rows = whole.rows
            step = max(1, _BLOCK_CELLS // rows.shape[1])
            for start in range(0, len(rows), step):
                yield Block(rows[np.arange(start, min(start + step, len(rows)))], whole.schema)


def _kind(path: Path) -> str:
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder; check the path")
    suffix = path.suffix.lower()
    if path.is_dir():
        return "npy" if any(path.glob("*.npy")) else "images"
    if suffix in _REFUSED:
        raise ValueError(
            f"{path}: {suffix} files are not read; save it as CSV, Parquet, .npy or .npz"
        )
    if suffix in (".npy", ".npz", ".mat"):
        return suffix[1:]
    return "images" if suffix in image_folder.SUFFIXES else "table"


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Decompressors and parsers report damage without saying in which file."""
    try:
        yield
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if str(path) in str(error):
            raise
        raise ValueError(
            f"{path} cannot be read ({error}); is it whole, and of that type?"
        ) from error


def _built_in(name: str) -> Block:
    from sklearn import datasets

    checks.one_of("a built-in data set", name, *_BUILT_IN)
    bunch: Any = getattr(datasets, f"load_{name}")()
    labels = bunch.target_names[bunch.target]
    if name == "digits":
        return Block(bunch.data, Schema((64,), image_shape=(8, 8)), labels)
    columns = tuple(map(str, bunch.feature_names))
    return Block(bunch.data, Schema.of_table(tuple(map(Column, columns))), labels)
