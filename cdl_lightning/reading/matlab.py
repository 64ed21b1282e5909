"""MATLAB's .mat files: the classic formats through SciPy, and -v7.3, which is HDF5."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Block
from cdl_lightning.reading.layout import Array, Layout
from cdl_lightning.reading.samples import NamedArrays, read_named_arrays

if TYPE_CHECKING:
    import h5py

# The major version that SciPy reports for a file that was saved with -v7.3.
_HDF5_VERSION = 2
# In such a file, this attribute marks a sparse matrix, and holds its number of rows.
_SPARSE_ATTRIBUTE = "MATLAB_sparse"


def read_mat(path: Path, layout: Layout) -> Block:
    """Read the features and labels among the variables in the .mat file at ``path``."""
    from scipy import io

    try:
        major_version, _ = io.matlab.matfile_version(str(path))
        if major_version == _HDF5_VERSION:
            block = _read_hdf5(path, layout)
        else:
            block = _read_classic(path, layout)
    except (io.matlab.MatReadError, IndexError) as error:
        raise ValueError(f"{path} cannot be read ({error}); save it again in MATLAB") from error

    # If flat rows turn out to be images, MATLAB has flattened them column by column.
    are_flat = not block.schema.image_shape
    return replace(block, schema=replace(block.schema, column_major=are_flat))


def _read_classic(path: Path, layout: Layout) -> Block:
    """Read a file of -v7 or earlier. Names that start with _ are SciPy's own, not variables."""
    from scipy import io

    try:
        variables = io.whosmat(path)
        shapes = {key: shape for key, shape, _ in variables if not key.startswith("_")}
        sparse_keys = [key for key, _, matlab_class in variables if matlab_class == "sparse"]
    except TypeError:  # whosmat cannot list a file with objects, such as a string or a table.
        shapes = {
            key: array.shape
            for key, array in io.loadmat(path).items()
            if not key.startswith("_") and not array.dtype.names
        }
        sparse_keys = []

    arrays = NamedArrays(path, shapes, partial(_load_classic, path), sparse_keys)
    return read_named_arrays(arrays, layout)


def _load_classic(path: Path, key: str) -> Array:
    """Load one variable. A cell array or a character array becomes an array of strings."""
    from scipy import io

    array = io.loadmat(path, variable_names=[key])[key]
    if array.dtype == object:
        return np.array(["".join(map(str, np.ravel(cell))) for cell in array.ravel()])
    if array.dtype.kind == "U":
        return np.char.strip(array)
    return array


def _read_hdf5(path: Path, layout: Layout) -> Block:
    """Read a file of -v7.3, passing over its structs and objects."""
    import h5py

    with h5py.File(path, "r") as file:
        shapes = {}
        sparse_keys = []
        for key, variable in file.items():
            if _SPARSE_ATTRIBUTE in variable.attrs:
                shapes[key] = _hdf5_shape(variable)
                sparse_keys.append(key)
            elif isinstance(variable, h5py.Dataset) and not _is_object(variable):
                shapes[key] = _hdf5_shape(variable)

        arrays = NamedArrays(path, shapes, partial(_load_hdf5, file), sparse_keys)
        return read_named_arrays(arrays, layout)


def _hdf5_shape(variable: h5py.Dataset | h5py.Group) -> tuple[int, ...]:
    """Return the shape that a variable will have when it is loaded."""
    if _SPARSE_ATTRIBUTE in variable.attrs:
        n_columns = len(variable["jc"]) - 1
        return (int(variable.attrs[_SPARSE_ATTRIBUTE]), n_columns)
    shape = variable.shape[::-1]  # MATLAB stores each array with its axes reversed.
    if _is_characters(variable):
        return shape[:1]  # Each row becomes one string.
    return shape


def _load_hdf5(file: h5py.File, key: str) -> Array:
    """Load one variable. A cell array or a character array becomes a vector of labels."""
    from scipy import sparse

    variable = file[key]
    if _SPARSE_ATTRIBUTE in variable.attrs:
        values = variable["data"][()]
        row_indices = variable["ir"][()]
        column_starts = variable["jc"][()]
        return sparse.csc_array((values, row_indices, column_starts), _hdf5_shape(variable))

    array = variable[()].T
    if array.dtype == object:  # A cell array holds references to its cells.
        return np.array([_cell_value(file[reference]) for reference in array.ravel()])
    if _is_characters(variable):
        return np.array([_decode_characters(row) for row in array])
    return array


def _cell_value(cell: h5py.Dataset) -> str | np.generic:
    """Return the text in one cell of a cell array, or else its first number."""
    if _is_characters(cell):
        return _decode_characters(cell[()])
    return cell[()].ravel()[0]


def _is_object(variable: h5py.Dataset) -> bool:
    return "MATLAB_object_decode" in variable.attrs


def _is_characters(variable: h5py.Dataset) -> bool:
    return variable.attrs.get("MATLAB_class") in (b"char", "char")


def _decode_characters(code_points: ndarray) -> str:
    return "".join(map(chr, code_points.ravel())).strip()
