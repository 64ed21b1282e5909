"""What a reader is told, how it finds the names in that, and how much it accepts."""

from __future__ import annotations

import difflib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import is_sparse
from cdl_lightning.data.schema import Block, Column, Schema

if TYPE_CHECKING:
    from scipy.sparse import sparray

Array: TypeAlias = "ndarray | sparray"

MAX_FEATURES = 100_000
# For input that is read whole. Memory-mapped .npy files, and predictions, have no such limit.
MAX_CELLS = 500_000_000

# A message lists at most this many names, and searches this many for one that is spelled alike.
_MOST_NAMES_LISTED = 20
_MOST_NAMES_SEARCHED = 2000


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
    channels_first: bool | None = None
    unlabelled: object = "auto"
    group_values: object = None
    """The groups, if the user gave them as values and not by the name ``group``."""
    schema: Schema | None = None
    """What a trained model expects of new rows. It is None in training."""
    with_labels: bool = False
    """Whether to look for the labels of new rows too, where training had them or by their name."""
    group: str | None = None
    """The column that says which rows belong together. It is no feature, and may be the id too."""
    is_recording: bool = False
    """Whether the rows are a recording, in which a column that counts up is a meter's reading."""
    keeps_empty_rows: bool = False
    """Whether a training file's rows must keep their positions, as those of pairs must."""
    keep: str | None = None
    """The columns whose text is to be copied, as "a,b"."""

    @property
    def n_features(self) -> int | None:
        """The width of the model's raw rows, or None in training."""
        if self.schema is None:
            return None
        return self.schema.n_features

    @property
    def table(self) -> tuple[Column, ...]:
        """The columns of the model's training table. Without such a table, there are none."""
        if self.schema is None or self.schema.table is None:
            return ()
        return self.schema.table

    @property
    def used_names(self) -> list[str]:
        """The names of the table's columns that the model uses."""
        return [column.name for column in self.table if column.kind != "left out"]

    @property
    def expected_names(self) -> set[str]:
        """The normalised names that a header should hold."""
        # An id and a time may each be several columns, as in Date,Time.
        names = [self.label, self.group, *self.used_names]
        names += [*(self.id or "").split(","), *(self.time or "").split(",")]
        if self.schema is not None and self.schema.channels:
            names += [column.name for column in self.schema.channels if column.features]
            names += (self.schema.time_column or "").split(",")
        return {normalise_name(name) for name in names if name}

    def refuse(self, what: str, *options: str) -> None:
        """Refuse any of these ``options`` that is set, as the input ``what`` has no use for it."""
        for option in options:
            if getattr(self, option) not in (None, (), []):
                raise ValueError(f"the option {option} (--data.{option}) does not apply to {what}")

    def check_groups(self, block: Block, title: object) -> None:
        """Refuse ``block``, which messages call ``title``, if it lacks the groups asked for."""
        if self.group is not None and block.groups is None:
            raise ValueError(f"{title} has no named columns, so {self.group!r} gives no groups")


def check_size(path: Path | str, n_rows: int, n_features: int) -> None:
    """Refuse input that is too wide, or too large to hold ``n_rows`` of it in memory."""
    check_width(path, n_features)
    if n_rows * n_features > MAX_CELLS:
        raise ValueError(
            f"{path} holds more than {MAX_CELLS:,} numbers, the limit for a file that is read "
            "whole: save it as .npy, or as a folder of .npy shards"
        )


def check_width(path: Path | str, n_features: int) -> None:
    """Refuse input whose rows have too many features."""
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"{path} has {n_features:,} features a row, and the limit is {MAX_FEATURES:,}: "
            "are samples in columns?"
        )


def natural_order(path: Path) -> list[str | int]:
    """Return a sort key that puts part2 before part10."""
    # The split alternates between other text and runs of digits.
    pieces = re.split(r"(\d+)", path.as_posix())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


class FlattenedRows:
    """A memory-mapped stack of samples, which are flattened only when they are indexed.

    Reshaping a stack that is not in C order on disk would copy all of it into memory.
    """

    def __init__(self, stack: ndarray) -> None:
        self.stack = stack
        self.dtype = stack.dtype
        self.shape = (stack.shape[0], math.prod(stack.shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray | slice) -> ndarray:
        return self.stack[index].reshape(-1, self.shape[1])


class SparseRows:
    """A sparse matrix, whose rows are made dense only when they are indexed."""

    def __init__(self, matrix: sparray) -> None:
        self.matrix = matrix.tocsr()
        self.dtype = self.matrix.dtype
        self.shape = (self.matrix.shape[0], math.prod(self.matrix.shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray | slice) -> ndarray:
        return self.matrix[index].toarray()


def as_rows(array: Array, source: object = "x") -> Block:
    """Flatten an array of samples into rows. Messages call the array ``source``.

    Samples of shape (height, width), or with 1, 3 or 4 channels after those, are images.
    """
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{source} must hold real numbers, not {array.dtype}")
    if array.ndim < 2 or 0 in array.shape:
        raise ValueError(f"{source} must have shape (rows, features), and rows: got {array.shape}")
    sample_shape = tuple(array.shape[1:])
    check_width(str(source), math.prod(sample_shape))

    are_images = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4))
    schema = Schema(sample_shape, image_shape=sample_shape if are_images else None)
    if is_sparse(array):
        return Block(SparseRows(array), schema)
    if isinstance(array, np.memmap) and array.ndim > 2 and not array.flags.c_contiguous:
        return Block(FlattenedRows(array), schema)
    return Block(array.reshape(len(array), -1), schema)


def normalise_name(name: str) -> str:
    """Return the form in which names are compared: in lower case, with single spaces for _."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def default_names(width: int) -> list[str]:
    """Return the names of the columns of a table that has no header."""
    return [f"column_{i + 1}" for i in range(width)]


def are_default_names(names: Sequence[str]) -> bool:
    """Whether these are all names such as a table without a header gets."""
    return bool(names) and all(re.fullmatch(r"column_\d+", name) for name in names)


class Names:
    """Finds the position of a name that a user or a model gives, among those of a file.

    An exact match wins; otherwise letter case, spaces and underscores do not matter.

    Args:
        title: What messages call the file.
        names: The file's names, in order.
        noun: What messages call the things that are named, such as "sheet".
    """

    def __init__(self, title: Path | str, names: Sequence[str], noun: str = "column") -> None:
        self.title = title
        self.names = list(names)
        self.noun = noun
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._positions.setdefault(normalise_name(name), []).append(position)

    def __getitem__(self, position: int) -> str:
        return self.names[position]

    def matches(self, name: str) -> list[int]:
        """Return the positions of all exact matches, or failing those of all loose ones."""
        loose = self._positions.get(normalise_name(name), [])
        exact = [position for position in loose if self.names[position] == name]
        if exact:
            return exact
        return list(loose)

    def get(self, name: str) -> int | None:
        """Return the position of ``name``, or None. A name that matches twice is refused."""
        positions = self.matches(name)
        if len(positions) > 1:
            raise ValueError(f"{self.title} has {len(positions)} {self.noun}s named {name!r}")
        return positions[0] if positions else None

    def require(self, name: str, purpose: str) -> int:
        """Return the position of ``name``. If it is absent, the error gives its ``purpose``."""
        position = self.get(name)
        if position is None:
            raise self.absence([name], purpose)
        return position

    def split(self, text: str) -> list[str]:
        """Split "a,b" into its names, unless the whole text is itself a name."""
        if normalise_name(text) in self._positions:
            return [text]
        return [name.strip() for name in text.split(",") if name.strip()]

    def absence(self, absent: Sequence[str], purpose: str) -> ValueError:
        """Make the error for ``absent`` names, which were needed for ``purpose``."""
        similar = difflib.get_close_matches(absent[0], self.names[:_MOST_NAMES_SEARCHED], n=1)
        hint = f"did you mean {similar[0]!r}? " if similar else ""
        return ValueError(
            f"{self.title} has no {self.noun} {list_names(absent)} ({purpose}); {hint}it has "
            f"{list_names(self.names)}"
        )


def list_names(names: Sequence[str]) -> str:
    """The first of the names, in quotes, for a message."""
    text = ", ".join(map(repr, names[:_MOST_NAMES_LISTED]))
    if len(names) > _MOST_NAMES_LISTED:
        text += ", ..."
    return text
