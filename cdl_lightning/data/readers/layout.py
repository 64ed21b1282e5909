"""What a reader is told, what it returns, and how much it accepts."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cdl_lightning.data.schema import Schema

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
    schema: Schema | None = None
    """What a trained model expects of new rows."""

    @property
    def n_features(self) -> int | None:
        return self.schema.n_features if self.schema else None

    @property
    def columns(self) -> Sequence[str] | None:
        return self.schema.columns if self.schema else None

    @property
    def needed(self) -> list[str]:
        """The names of the table's columns that the model uses."""
        table = (self.schema and self.schema.table) or ()
        return [column.name for column in table if column.kind != "left out"]

    @property
    def known_id(self) -> str | None:
        return self.schema.id_column if self.schema else None


@dataclass(frozen=True, eq=False)
class Block:
    """Rows as a reader found them: all of a file, or a part of it."""

    rows: Any
    schema: Schema
    labels: Any = None
    ids: Sequence[str] | None = None
    notes: tuple[str, ...] = ()
    """What the reader assumed, for the run to say."""
    unseen: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The text of each raw cell (row, column) that holds an unseen level."""
    texts: Sequence[str] | None = None
    """In training, the first column of free text, by which the report shows rows."""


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
