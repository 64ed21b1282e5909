"""What a reader is told, how it finds the names in that, and how much it accepts."""

import difflib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cdl_lightning.base.tensors import is_sparse
from cdl_lightning.data.schema import Block, Column, Schema

MAX_FEATURES = 100_000
# For input that is read whole. Memory-mapped .npy files, and predictions, have no such limit.
MAX_CELLS = 500_000_000


@dataclass(frozen=True)
class Layout:
    """How to read a file. ``VectorDataModule`` documents the fields that users set."""

    label: str | None = None
    id: str | None = None
    ignore: Sequence[str] = ()
    key: str | None = None
    samples: Literal["rows", "columns"] | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    image_shape: tuple[int, ...] | None = None
    kinds: Mapping[str, str] | None = None
    time: str | None = None
    window: int | None = None
    sequences: bool | None = None
    schema: Schema | None = None
    """What a trained model expects of new rows."""
    with_labels: bool = False
    """Whether to look for the labels of new rows too, where training had them or by their name."""
    group: str | None = None
    """The column that says which rows belong together. It is no feature, and may be the id too."""
    is_recording: bool = False
    """Then a column that counts up is a meter, and not the rows' number."""
    keep: str | None = None
    """The columns whose text is to be copied, as "a,b"."""

    @property
    def n_features(self) -> int | None:
        return self.schema.n_features if self.schema else None

    @property
    def table(self) -> tuple[Column, ...]:
        return (self.schema and self.schema.table) or ()

    @property
    def needed(self) -> list[str]:
        """The names of the table's columns that the model uses."""
        return [column.name for column in self.table if column.kind != "left out"]

    @property
    def named(self) -> set[str]:
        """The folded names that a header should hold. An id may be several, as in Date,Time."""
        names = self.label, self.group, *(self.id or "").split(","), *self.needed
        return {fold(name) for name in names if name}

    def check_groups(self, block: Block, source: object) -> Block:
        if self.group is not None and block.groups is None:
            raise ValueError(f"{source} has no named columns, so {self.group!r} gives no groups")
        return block


def check_size(path: Path | str, n_rows: int, n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"{path} has {n_features:,} features a row, and the limit is {MAX_FEATURES:,}: "
            "are samples in columns?"
        )
    if n_rows * n_features > MAX_CELLS:
        raise ValueError(
            f"{path} holds more than {MAX_CELLS:,} numbers, the limit for a file that is read "
            "whole: save it as .npy, or as a folder of .npy shards"
        )


def natural_order(path: Path) -> list[Any]:
    """Sorts part2 before part10."""
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


class StackRows:
    """A mapped stack, flattened a block at a time: its order on disk would force a whole copy."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.dtype = stack, stack.dtype
        self.shape = (stack.shape[0], math.prod(stack.shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self.stack[index].reshape(-1, self.shape[1])


class SparseRows(StackRows):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.tocsr())

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self.stack[index].toarray()


def as_rows(array: Any, source: object = "x") -> Block:
    """An array of samples as rows. Samples with two or three axes are images."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{source} must hold real numbers, not {array.dtype}")
    if array.ndim < 2 or 0 in array.shape:
        raise ValueError(f"{source} must have shape (rows, features), and rows: got {array.shape}")
    check_size(str(source), 0, math.prod(array.shape[1:]))
    image = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4))
    shape = tuple(array.shape[1:])
    schema = Schema(shape, image_shape=shape if image else None)
    if is_sparse(array):
        return Block(SparseRows(array), schema)
    if isinstance(array, np.memmap) and array.ndim > 2 and not array.flags.c_contiguous:
        return Block(StackRows(array), schema)
    return Block(array.reshape(len(array), -1), schema)


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def is_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names that a table without a header gets."""
    return bool(names) and all(re.fullmatch(r"column_\d+", name) for name in names)


class Names:
    """An exact match wins; otherwise letter case, spaces and underscores do not matter."""

    def __init__(self, path: Path | str, names: Sequence[str], kind: str = "column") -> None:
        self.path, self.names, self.kind = path, list(names), kind
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._places.setdefault(fold(name), []).append(place)

    def get(self, name: str) -> int | None:
        places = self._places.get(fold(name), [])
        places = [place for place in places if self.names[place] == name] or places
        if len(places) > 1:
            raise ValueError(f"{self.path} has {len(places)} {self.kind}s named {name!r}")
        return places[0] if places else None

    def split(self, text: str) -> list[str]:
        """The names in "a,b", unless that is a name itself."""
        whole = fold(text) in self._places
        return [text] if whole else [name.strip() for name in text.split(",") if name.strip()]

    def require(self, name: str, purpose: str) -> int:
        place = self.get(name)
        if place is None:
            raise self.absence([name], purpose)
        return place

    def absence(self, absent: Sequence[str], purpose: str) -> ValueError:
        close = difflib.get_close_matches(absent[0], self.names[:2000], n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        return ValueError(
            f"{self.path} has no {self.kind} {_listed(absent)} ({purpose}); {hint}it has "
            f"{_listed(self.names)}"
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
