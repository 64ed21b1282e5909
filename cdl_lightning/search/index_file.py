"""An index's file: named tensors in safetensors, under a JSON header with version and checksum."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from cdl_lightning.base import files
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.model import storage
from cdl_lightning.model.tensor_file import INDEX, Contents, Json, Tensors
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.learning import MOST_HELD_OUT_ROWS
from cdl_lightning.search.stored_rows import StoredRows
from cdl_lightning.search.vectors import ColumnNames

# A tensor of this size or more stays mapped into memory when a file is opened. Others are copied.
_LEAST_MAPPED_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class IndexContents:
    """Everything that an index's file holds.

    Attributes:
        codec: The dictionary and the layout of a code.
        preprocessor: The steps that rows and queries take before their cosine counts.
        summary: What a fit on pairs chose and measured. It is empty for any other index.
        columns: The names of the features, if the index was fitted on a table.
        rows: The stored rows' codes and ids.
        held_out_errors: The coding errors of the rows that were held out from the fit.
    """

    codec: Codec
    preprocessor: Preprocessor
    summary: Json
    columns: ColumnNames | None
    rows: StoredRows
    held_out_errors: ndarray


def write_index(path: files.Location, contents: IndexContents) -> None:
    """Write the file atomically."""
    _check_rows(contents.codec, contents.rows.codes, contents.rows.id_ends)
    tensors = {
        "mean": contents.codec.mean,
        "atoms": contents.codec.atoms,
        "level_bits": contents.codec.level_bits,
        "levels": contents.codec.levels,
        "codes": torch.from_numpy(contents.rows.codes),
        "id_text": torch.from_numpy(contents.rows.id_text),
        "id_ends": torch.from_numpy(contents.rows.id_ends),
        "held_out_errors": torch.from_numpy(contents.held_out_errors),
    }
    steps = storage.describe_steps(contents.preprocessor)
    header = {
        "columns": contents.columns,
        "n_features": contents.preprocessor.n_inputs,
        **steps.header,
        "doubt": contents.codec.cosine_exponent,
        "summary": contents.summary,
    }
    tensors |= storage.separate_copies(steps.tensors)
    INDEX.write(path, INDEX.seal(Contents(header, tensors)))


def read_index(path: files.Location, encoder: nn.Module | None = None) -> IndexContents:
    """Read and check the file. Its large arrays stay mapped into memory."""
    header, tensors = INDEX.unseal(INDEX.read(path))
    if header["format_version"] == 1:
        header |= {"n_features": len(tensors["mean"]), "steps": [], "doubt": 0.7, "summary": {}}
    for name, tensor in tensors.items():
        if tensor.nbytes < _LEAST_MAPPED_BYTES or name.startswith("steps."):
            tensors[name] = tensor.clone()

    codes = tensors["codes"].numpy()
    codec = _read_codec(tensors, n_bytes=codes.shape[1], cosine_exponent=header["doubt"])
    preprocessor = storage.assemble_steps(Contents(header, tensors), header["n_features"], encoder)
    if preprocessor.n_outputs != codec.n_features:
        raise ValueError("its preprocessing does not match its dictionary")

    id_text = tensors.get("id_text", torch.empty(0, dtype=torch.uint8)).numpy()
    id_ends = tensors.get("id_ends", torch.empty(0, dtype=torch.int64)).numpy()
    _check_rows(codec, codes, id_ends)

    if "held_out_errors" in tensors:
        held_out_errors = tensors["held_out_errors"].numpy()
    else:  # Evenly spaced stored rows then stand in for the held-out ones.
        step = len(codes) // MOST_HELD_OUT_ROWS + 1
        held_out_errors = _errors_by_weight(codec, codes[::step])
    return IndexContents(
        codec=codec,
        preprocessor=preprocessor,
        summary=header["summary"],
        columns=tuple(header["columns"]) if header["columns"] else None,
        rows=StoredRows(codes, id_text, id_ends),
        held_out_errors=held_out_errors,
    )


def _errors_by_weight(codec: Codec, codes: ndarray) -> ndarray:
    """The rows' coding errors: an unpacked row has the length ``cosine ** cosine_exponent``."""
    lengths = np.linalg.norm(codec.unpack(codes), axis=1).clip(1e-2, 1)
    return 1 - lengths ** (2 / codec.cosine_exponent)


def _read_codec(tensors: Tensors, n_bytes: int, cosine_exponent: float) -> Codec:
    """The codec, with copies of its tensors, so that it never keeps the file mapped."""
    return Codec(
        n_bytes=n_bytes,
        mean=tensors["mean"].clone(),
        atoms=tensors["atoms"].clone(),
        level_bits=tensors["level_bits"].clone(),
        levels=tensors["levels"].clone(),
        cosine_exponent=cosine_exponent,
    )


def _check_rows(codec: Codec, codes: ndarray, id_ends: ndarray) -> None:
    """Check that the codes fit the codec, and that every row has an id or none has.

    Writing and reading both check this, so every file that is written can be opened.
    """
    if codes.dtype != np.uint8 or codes.shape[1:] != (codec.n_bytes,):
        raise ValueError("the index's codes do not match its dictionary")
    if len(id_ends) not in (0, len(codes)):
        raise ValueError(f"the index has {len(codes):,} rows but {len(id_ends):,} ids")
