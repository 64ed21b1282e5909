"""An index's codes and ids, in arrays that grow without being copied each time."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy import ndarray


@dataclass(frozen=True, eq=False)
class StoredRows:
    """It never changes, so a thread can read it while another makes a longer one.

    Attributes:
        codes: (rows, bytes), one code for each row.
        id_text: The bytes of all ids in UTF-8, one after another.
        id_ends: Where each row's id ends in ``id_text``. It is empty if the rows have no ids.
    """

    codes: ndarray
    id_text: ndarray
    id_ends: ndarray

    @classmethod
    def empty(cls, bytes_per_row: int) -> Self:
        return cls(
            codes=np.empty((0, bytes_per_row), np.uint8),
            id_text=np.empty(0, np.uint8),
            id_ends=np.empty(0, np.int64),
        )

    @property
    def has_ids(self) -> bool:
        return len(self.id_ends) > 0

    def id_of(self, row: int) -> str:
        start = self.id_ends[row - 1] if row else 0
        return self.id_text[start : self.id_ends[row]].tobytes().decode()

    def extended(self, codes: ndarray, encoded_ids: list[bytes]) -> "StoredRows":
        """These rows and then the new ones. Both share buffers, so extend only the result again."""
        id_lengths = [len(encoded) for encoded in encoded_ids]
        id_ends = len(self.id_text) + np.cumsum(id_lengths, dtype=np.int64)
        id_text = np.frombuffer(b"".join(encoded_ids), np.uint8)
        return StoredRows(
            codes=_extended(self.codes, codes),
            id_text=_extended(self.id_text, id_text),
            id_ends=_extended(self.id_ends, id_ends),
        )

    def in_memory(self) -> "StoredRows":
        """The same rows, with a copy in place of any array that maps a file."""
        return self.extended(self.codes[:0], encoded_ids=[])


def _extended(old: ndarray, new: ndarray) -> ndarray:
    """``old`` and then ``new``, as a view of a buffer with room to grow. ``old`` stays valid.

    If ``old`` is such a view already and its buffer has room, only ``new`` is copied.
    """
    length = len(old) + len(new)
    if isinstance(old.base, ndarray) and old.base.ndim == old.ndim and len(old.base) > length:
        buffer = old.base
    else:
        capacity = length + length // 2 + 1
        buffer = np.empty((capacity, *old.shape[1:]), old.dtype)
        buffer[: len(old)] = old
    buffer[len(old) : length] = new
    return buffer[:length]
