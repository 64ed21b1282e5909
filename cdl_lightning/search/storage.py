"""The index file: safetensors with one JSON header. Reading it runs no code."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base import files
from cdl_lightning.model import storage
from cdl_lightning.search.codec import Codec

FORMAT_VERSION = 1
_CODEC = ("mean", "atoms", "level_bits", "levels")
_ROWS = ("codes", "id_text", "id_ends")
# The codes of a larger file stay mapped into memory.
_COPIED_BYTES = 2**24


@dataclass
class Ids:
    """Texts, end to end in UTF-8."""

    text: Any = field(default_factory=bytearray)
    ends: Any = field(default_factory=lambda: array("q"))

    def __len__(self) -> int:
        return len(self.ends)

    def extend(self, ids: Iterable[Any]) -> None:
        encoded = [str(name).encode() for name in ids]
        if isinstance(self.text, ndarray):  # From a file.
            self.text, self.ends = bytearray(self.text), array("q", self.ends.tobytes())
        self.ends.extend((len(self.text) + np.cumsum([*map(len, encoded)])).tolist())
        self.text += b"".join(encoded)

    def at(self, rows: ndarray) -> ndarray:
        spans = (slice(self.ends[i - 1] if i else 0, self.ends[i]) for i in rows.ravel().tolist())
        return np.array([bytes(self.text[s]).decode() for s in spans], object).reshape(rows.shape)


class Contents(NamedTuple):
    codec: Codec
    codes: ndarray
    ids: Ids
    columns: tuple[str, ...] | None


def write(contents: Contents, path: files.Location) -> None:
    codec, codes, ids, columns = contents
    text, ends = np.asarray(ids.text, np.uint8), np.asarray(ids.ends, np.int64)
    tensors = {name: getattr(codec, name) for name in _CODEC}
    tensors |= dict(zip(_ROWS, map(torch.from_numpy, (codes, text, ends)), strict=True))
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "columns": columns}
    header["checksum"] = storage.checksum(header, tensors)
    storage.write_tensors(path, storage.INDEX_KEY, json.dumps(header), tensors)


def read(path: files.Location) -> Contents:
    if not files.is_file(path):
        raise FileNotFoundError(f"{path}: no such index; check the path")
    if not storage.is_index(path):
        raise ValueError(f"{path} is cut off, or is not an index; make one with cdl index")
    text, tensors = storage.read_tensors(path, storage.INDEX_KEY)
    try:
        header = json.loads(text)
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError("its format is newer than this release: upgrade cdl_lightning")
        if header.pop("checksum") != storage.checksum(header, tensors):
            raise ValueError("its checksum does not match")
        kept = {n: t.clone() if t.nbytes < _COPIED_BYTES else t for n, t in tensors.items()}
        codes, ids = kept["codes"].numpy(), Ids(kept["id_text"].numpy(), kept["id_ends"].numpy())
        codec = Codec(codes.shape[1], *(kept[name] for name in _CODEC))
        if codes.dtype != np.uint8 or codes.ndim != 2 or len(ids) not in (0, len(codes)):
            raise ValueError("its rows do not fit each other")
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} cannot be opened ({error}); make or copy it again") from error
    return Contents(codec, codes, ids, header["columns"] and tuple(header["columns"]))
