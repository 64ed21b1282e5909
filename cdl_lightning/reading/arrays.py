"""NumPy's files, and the .fvecs family. Nothing is unpickled."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy

from cdl_lightning.data.schema import Block
from cdl_lightning.reading.layout import Layout, as_rows, check_width
from cdl_lightning.reading.samples import (
    NamedArrays,
    as_label_vector,
    as_samples,
    read_named_arrays,
)

VECS_DTYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
# An .npz file with these arrays is one of SciPy's sparse matrices.
_SPARSE_NPZ_KEYS = {"format", "shape", "data"}
# Each memory map holds a file descriptor, of which a process has only so many.
_MOST_OPEN_SHARDS = 200


def map_npy(path: Path) -> ndarray:
    """Map the .npy file at ``path`` into memory, read-only."""
    try:
        return npy.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers or text ({error}); save it again with "
            "numpy.save, without Python objects"
        ) from error


def read_npy(path: Path, layout: Layout) -> Block:
    """Map the .npy file at ``path``. ``layout.label`` names an .npy file of labels."""
    labels = _load_labels(path, layout)
    return as_samples(path, map_npy(path), labels, layout)


def read_shards(folder: Path, files: Sequence[Path], layout: Layout) -> Block:
    """Map a folder's .npy ``files`` as one array. One of them may be ``layout.label``'s file."""
    if layout.label is None:
        rows = Shards(files)
        return Block(rows, rows.schema)

    label_file = _find_label_file(folder, layout.label)
    labels = np.array(map_npy(label_file))
    rows = Shards([file for file in files if not file.samefile(label_file)])
    return Block(rows, rows.schema, labels=as_label_vector(folder, labels, len(rows)))


def read_vecs(path: Path, layout: Layout) -> Block:
    """Map a file in TEXMEX's format, in which each vector follows its length as an int32."""
    width = int.from_bytes(np.fromfile(path, np.uint8, count=4).tobytes(), "little")
    check_width(path, width)
    record_dtype = [("width", "<i4"), ("vector", VECS_DTYPES[path.suffix.lower()], (width,))]
    records = np.memmap(path, record_dtype, mode="r")
    return as_samples(path, records["vector"], _load_labels(path, layout), layout)


def read_npz(path: Path, layout: Layout) -> Block:
    """Read a sparse matrix that SciPy saved, or the features and labels among named arrays."""
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as npz:
        if _SPARSE_NPZ_KEYS.issubset(npz.files):
            from scipy import sparse

            return as_samples(path, sparse.load_npz(path), _load_labels(path, layout), layout)

        def load(key: str) -> ndarray:
            try:
                return npz[key]
            except ValueError:
                raise ValueError(f"{path}: {key!r} holds Python objects, not numbers") from None

        shapes = {key: _stored_shape(archive, key) for key in npz.files}
        arrays = NamedArrays(path, shapes, load)
        block = read_named_arrays(arrays, layout)
        if layout.group is None:
            return block
        return replace(block, groups=_load_groups(arrays, layout.group, len(block.rows)))


def _load_groups(arrays: NamedArrays, key: str, n_samples: int) -> list[str]:
    """Load the array ``key``, which must have a group for each sample, as text."""
    groups = arrays.load(arrays.require(key, "--data.group"))
    if groups.size != n_samples:
        raise ValueError(
            f"{arrays.path}: {key!r} has shape {groups.shape}, and not a group for each of the "
            f"{n_samples} samples"
        )
    return groups.ravel().astype(str).tolist()


def _stored_shape(archive: zipfile.ZipFile, key: str) -> tuple[int, ...]:
    """Read an array's shape from its header, so that an oversized array is never unpacked."""
    with archive.open(f"{key}.npy") as member:
        if npy.read_magic(member) == (1, 0):
            shape, _, _ = npy.read_array_header_1_0(member)
        else:
            shape, _, _ = npy.read_array_header_2_0(member)
    return shape


def _load_labels(path: Path, layout: Layout) -> ndarray | None:
    """Load the .npy file that ``layout.label`` names, if it names one."""
    if layout.label is None:
        return None
    return np.array(map_npy(_find_label_file(path, layout.label)))


def _find_label_file(data_path: Path, name: str) -> Path:
    """Look for the file of labels beside the data, and then from the working directory."""
    folder = data_path if data_path.is_dir() else data_path.parent
    for file in (folder / name, Path(name)):
        if file.is_file():
            return file
    raise ValueError(f"for {data_path}, --data.label is an .npy file; {Path(name)} is not there")


class Shards:
    """Memory-mapped .npy files that act as one array, which an array of row numbers indexes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        first_shard = as_rows(map_npy(paths[0]), paths[0])
        width = first_shard.rows.shape[1]
        lengths = []
        dtypes = set()
        for path in paths:
            rows = as_rows(map_npy(path), path).rows
            if rows.shape[1] != width:
                raise ValueError(
                    f"{path} has {rows.shape[1]} features, but {paths[0].name} has {width}; "
                    "shards must be equally wide"
                )
            lengths.append(len(rows))
            dtypes.add(rows.dtype)

        self.schema = first_shard.schema
        self.shape = (sum(lengths), width)
        self.dtype = np.result_type(*dtypes)
        self._paths = paths
        self._first_rows = np.cumsum([0, *lengths])
        self._open_shards: dict[int, ndarray] = {}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row_indices: ndarray) -> ndarray:
        rows = np.empty((len(row_indices), self.shape[1]), self.dtype)
        shard_of_row = np.searchsorted(self._first_rows, row_indices, side="right") - 1
        for shard in np.unique(shard_of_row):
            is_in_shard = shard_of_row == shard
            indices_in_shard = row_indices[is_in_shard] - self._first_rows[shard]
            rows[is_in_shard] = self._rows_of(shard)[indices_in_shard]
        return rows

    def _rows_of(self, shard: int) -> ndarray:
        """Return one shard's rows, closing another shard if too many are open."""
        if shard not in self._open_shards:
            if len(self._open_shards) >= _MOST_OPEN_SHARDS:
                self._open_shards.popitem()
            self._open_shards[shard] = as_rows(map_npy(self._paths[shard])).rows
        return self._open_shards[shard]
