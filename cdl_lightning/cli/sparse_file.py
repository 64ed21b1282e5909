"""Writing codes in the format of ``scipy.sparse.load_npz``. They grow on disk, not in memory."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.files import atomic

_TYPES: dict[str, np.dtype] = {
    "data": np.dtype("<f4"),
    "indices": np.dtype("<i8"),
    "indptr": np.dtype("<i8"),
}


def write_sparse(path: Path, parts: Iterable[Codes], n_atoms: int) -> int:
    """Write the codes as one CSR matrix, and return its number of rows."""
    with atomic(path) as draft, ExitStack() as stack:
        files = {n: stack.enter_context(tempfile.TemporaryFile(dir=draft.parent)) for n in _TYPES}
        files["indptr"].write(bytes(8))
        n_rows = n_values = 0
        for codes in parts:
            used = codes.values != 0
            arrays = codes.values[used], codes.indices[used], n_values + used.sum(1).cumsum(0)
            for name, array in zip(_TYPES, arrays, strict=True):
                files[name].write(array.numpy().astype(_TYPES[name]).tobytes())
            n_rows, n_values = n_rows + len(used), n_values + int(used.sum())
        with draft.open("wb") as start:
            np.savez(start, format=b"csr", shape=(n_rows, n_atoms))
        with zipfile.ZipFile(draft, "a") as archive:
            for name, file in files.items():
                shape = (file.tell() // _TYPES[name].itemsize,)
                header = {"descr": _TYPES[name].str, "fortran_order": False, "shape": shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    file.seek(0)
                    shutil.copyfileobj(file, member)
    return n_rows
