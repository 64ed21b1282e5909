"""MATLAB files: up to -v7 through SciPy, and -v7.3, which is HDF5, through h5py."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning.data.block import Block
from cdl_lightning.reading.arrays import choose
from cdl_lightning.reading.layout import Layout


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

    return choose(path, shapes, fetch, layout, [k for k, _, kind in listed if kind == "sparse"])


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
        return choose(
            path, shapes, fetch, layout, [k for k in shapes if "MATLAB_sparse" in file[k].attrs]
        )


def _is_char(item: Any) -> bool:
    return item.attrs.get("MATLAB_class") in (b"char", "char")
