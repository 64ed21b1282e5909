"""NumPy, MATLAB and svmlight files, which hold arrays. Nothing is unpickled."""

import math
import re
import zipfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy

from cdl_lightning.base.tensors import is_sparse
from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading.layout import Layout, Names, SparseRows, as_rows, check_size
from cdl_lightning.reading.text import TextFile

VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_FEATURE_KEYS = ("fea", "featureMat", "X", "X_train", "data", "features", "images", "embeddings")
_LABEL_KEYS = ("gnd", "labelMat", "y", "labels", "label", "target", "targets")
_SVMLIGHT_LINE = re.compile(r"[-+.\de]+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+)*")


class Shards:
    """Memory-mapped .npy files, read as one array by an array of row numbers."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        first = as_rows(map_npy(paths[0]), paths[0])
        self.schema, lengths, kinds = first.schema, [], []
        for path in paths:
            rows = as_rows(map_npy(path), path).rows
            if rows.shape[1] != first.rows.shape[1]:
                widths = f"{rows.shape[1]} features, but {paths[0].name} has {first.rows.shape[1]}"
                raise ValueError(f"{path} has {widths}; shards must be equally wide")
            lengths.append(len(rows))
            kinds.append(rows.dtype)
        self.starts, self.dtype = np.cumsum([0, *lengths]), np.result_type(*set(kinds))
        self.shape = (int(self.starts[-1]), first.rows.shape[1])
        self._open: dict[int, ndarray] = {}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        out = np.empty((len(index), self.shape[1]), self.dtype)
        shard_of = np.searchsorted(self.starts, index, side="right") - 1
        for shard in np.unique(shard_of):
            if shard not in self._open:
                if len(self._open) >= 200:  # Each map holds a file descriptor.
                    self._open.popitem()
                self._open[shard] = as_rows(map_npy(self.paths[shard])).rows
            wanted = shard_of == shard
            out[wanted] = self._open[shard][index[wanted] - self.starts[shard]]
        return out


def map_npy(path: Path) -> ndarray:
    try:
        return npy.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers or text ({error}); save it again with "
            "numpy.save, without Python objects"
        ) from error


def _label_file(path: Path, layout: Layout) -> tuple[Path | None, ndarray | None]:
    if layout.label is None:
        return None, None
    beside = (path if path.is_dir() else path.parent) / layout.label
    file = beside if beside.is_file() else Path(layout.label)
    if not file.is_file():
        raise ValueError(f"for {path}, --data.label is an .npy file; {file} is not there")
    return file, np.array(map_npy(file))


def read_npy(path: Path, shards: Sequence[Path], layout: Layout) -> Block:
    """One .npy file, or a folder's ``shards``. ``layout.label`` names an .npy file of labels."""
    label_file, labels = _label_file(path, layout)
    if not shards:
        return _pair(path, map_npy(path), labels, layout)
    rows = Shards([p for p in shards if not (label_file and p.samefile(label_file))])
    labels = None if labels is None else _label_vector(path, labels, len(rows))
    return Block(rows, rows.schema, labels)


def read_vecs(path: Path, layout: Layout) -> Block:
    """TEXMEX's format, in which each vector follows its length."""
    width = int.from_bytes(np.fromfile(path, np.uint8, 4).tobytes(), "little")
    check_size(path, 0, width)
    records = np.memmap(path, [("width", "<i4"), ("x", VECS[path.suffix.lower()], (width,))], "r")
    return _pair(path, records["x"], _label_file(path, layout)[1], layout)


def read_npz(path: Path, layout: Layout) -> Block:
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
        if {"format", "shape", "data"} <= set(file.files):
            from scipy import sparse

            return _pair(path, sparse.load_npz(path), _label_file(path, layout)[1], layout)
        shapes = {}
        for key in file.files:  # Headers first, so that an oversized array is never unpacked.
            with archive.open(f"{key}.npy") as member:
                old = npy.read_magic(member) == (1, 0)
                header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shapes[key] = header(member)[0]

        def fetch(key: str) -> ndarray:
            try:
                return file[key]
            except ValueError:
                raise ValueError(f"{path}: {key!r} holds Python objects, not numbers") from None

        return _choose(path, shapes, fetch, layout)


def _choose(
    path: Path,
    shapes: dict[str, tuple[int, ...]],
    fetch: Callable[[str], ndarray],
    layout: Layout,
    sparse: Collection[str] = (),
) -> Block:
    """The features and labels among a file's named arrays."""
    names = Names(path, list(shapes), "array")

    def usual(keys: Sequence[str]) -> str | None:
        return next((names.names[i] for key in keys if (i := names.get(key)) is not None), None)

    def load(key: str) -> ndarray:
        check_size(path, math.prod(shapes[key]) * (key not in sparse), 1)
        return fetch(key)

    matrices = [key for key, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
    if width := layout.n_features:
        matrices = [k for k, s in shapes.items() if s[1:] and width in (*s, math.prod(s[1:]))]
    key = matrices[0] if len(matrices) == 1 else None
    if layout.key is not None:
        key = names.names[names.require(layout.key, "--data.key")]
    elif layout.n_features is None or not matrices:
        key = usual(_FEATURE_KEYS) or key
    elif key is None:
        key = usual([k for k in _FEATURE_KEYS if k.lower() in map(str.lower, matrices)])
    if key is None:
        raise ValueError(f"{path} holds {list(shapes)}: name the features with --data.key")
    label = usual([key.lower().replace("x", "y", 1)] * (key[0] in "xX") + list(_LABEL_KEYS))
    if layout.label is not None:
        label = names.names[names.require(layout.label, "--data.label")]
    wants_labels = layout.with_labels or not layout.n_features
    labels = load(str(label)) if wants_labels and label not in (None, key) else None
    block = _pair(path, load(key), labels, layout, in_columns=key.lower() == "featuremat")
    if layout.key is None and layout.n_features and len(matrices) > 1:
        return replace(block, notes=(f"Read {key!r} from {path}; --key names another array.",))
    return block


def _pair(
    path: Path, x: ndarray, labels: ndarray | None, layout: Layout, in_columns: bool = False
) -> Block:
    """Samples lie along the axis that matches the labels, or a model's width; else by custom."""
    if layout.samples is not None:
        in_columns = layout.samples == "columns"
    elif x.ndim > 1 and x.shape[0] != x.shape[-1]:
        if labels is not None and (x.shape[0] in labels.shape) != (x.shape[-1] in labels.shape):
            in_columns = x.shape[-1] in labels.shape
        elif layout.n_features is not None:
            in_columns = math.prod(x.shape[:-1]) == layout.n_features
    if in_columns:
        x = x.T if is_sparse(x) else np.moveaxis(x, -1, 0)
    data = as_rows(x, path)
    labels = None if labels is None else _label_vector(path, labels, len(data.rows))
    return replace(data, labels=labels)


def _label_vector(path: Path, labels: ndarray, n_rows: int) -> ndarray:
    labels = SparseRows(labels)[:] if is_sparse(labels) else labels
    if labels.size == n_rows:
        vector = labels.ravel()
        whole = vector.dtype.kind == "f" and bool((vector % 1 == 0).all())
        return vector.astype(np.int64) if whole else vector
    if labels.ndim == 2 and n_rows in labels.shape and labels.dtype.kind in "biuf":
        hot = (labels if len(labels) == n_rows else labels.T) > 0
        if hot.sum(1).max() == 1:
            return np.array([int(row.argmax()) if row.any() else None for row in hot], object)
    raise ValueError(
        f"{path}: labels of shape {labels.shape} are neither one for each of the {n_rows} samples "
        "nor one-hot; name the right array with --data.label"
    )


def read_mat(path: Path, layout: Layout) -> Block:
    from scipy import io

    try:
        hdf5 = io.matlab.matfile_version(str(path))[0] == 2
        data = (_read_hdf5 if hdf5 else _read_classic)(path, layout)
    except (io.matlab.MatReadError, IndexError) as error:
        raise ValueError(f"{path} cannot be read ({error}); save it again in MATLAB") from error
    return replace(data, schema=replace(data.schema, column_major=not data.schema.image_shape))


def _read_classic(path: Path, layout: Layout) -> Block:
    from scipy import io

    try:
        listed = io.whosmat(path)
    except TypeError:  # It cannot list objects, such as a string or a table.
        found = io.loadmat(path).items()
        listed = [(name, v.shape, "") for name, v in found if name[0] != "_" and not v.dtype.names]
    shapes = {name: shape for name, shape, _ in listed if name[0] != "_"}

    def fetch(key: str) -> Any:
        array = io.loadmat(path, variable_names=[key])[key]
        if array.dtype == object:  # A cell array of labels.
            return np.array(["".join(map(str, np.ravel(cell))) for cell in array.ravel()])
        return np.char.strip(array) if array.dtype.kind == "U" else array

    return _choose(path, shapes, fetch, layout, [k for k, _, kind in listed if kind == "sparse"])


def _read_hdf5(path: Path, layout: Layout) -> Block:
    """MATLAB stores each array with its axes reversed."""
    import h5py
    from scipy import sparse

    def text(codes: np.ndarray) -> str:
        return "".join(map(chr, codes.ravel())).strip()

    def fetch(key: str) -> Any:
        item = file[key]
        if "MATLAB_sparse" in item.attrs:
            return sparse.csc_array(tuple(item[p][()] for p in ("data", "ir", "jc")), shapes[key])
        array = item[()].T
        if array.dtype == object:  # A cell array of labels.
            cells = [file[reference] for reference in array.ravel()]
            return np.array([text(c[()]) if _is_char(c) else c[()].ravel()[0] for c in cells])
        return np.array([text(row) for row in array]) if _is_char(item) else array

    with h5py.File(path, "r") as file:
        shapes: dict[str, tuple[int, ...]] = {}
        for key, item in file.items():
            if "MATLAB_sparse" in item.attrs:
                shapes[key] = (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
            elif isinstance(item, h5py.Dataset) and "MATLAB_object_decode" not in item.attrs:
                shapes[key] = item.shape[::-1][: 1 if _is_char(item) else None]
        stored_sparse = [key for key in shapes if "MATLAB_sparse" in file[key].attrs]
        return _choose(path, shapes, fetch, layout, stored_sparse)


def _is_char(item: Any) -> bool:
    return item.attrs.get("MATLAB_class") in (b"char", "char")


def is_svmlight(head: list[str]) -> bool:
    lines = [text for line in head[:20] if (text := line.partition("#")[0].strip())]
    return any(":" in line for line in lines) and all(map(_SVMLIGHT_LINE.fullmatch, lines))


def read_svmlight(file: TextFile, layout: Layout) -> Block:
    from sklearn.datasets import load_svmlight_file

    with file.binary() as stream:
        x, y = load_svmlight_file(stream, zero_based=True)
    # Files count from 0 or from 1. New rows may lack index 0 by chance, so the model knows which.
    first = int(x.indices.min(initial=1) > 0)
    trained = layout.table[0] if [c.kind for c in layout.table] == ["vector"] else None
    x = x[:, trained.first if trained else first :]
    notes: tuple[str, ...] = ()
    if layout.n_features and (trained or x.shape[1] < layout.n_features):
        if x.shape[1] > layout.n_features:
            notes = (f"{file.path} has features that training did not, which are passed over.",)
        x.resize(x.shape[0], layout.n_features)
    check_size(file.path, 0, x.shape[1])
    schema = Schema.of_table((Column("feature", "vector", size=x.shape[1], first=first),))
    return Block(SparseRows(x), schema, y if (y % 1).any() else y.astype(np.int64), notes=notes)
