"""Which sequence each row of a long table belongs to, and so each sequence's label and group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import masked_as_none
from cdl_lightning.data.labels import label_key, on_cpu
from cdl_lightning.reading.layout import list_names, natural_order

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class RowOwners:
    ids: list[str]
    """The sequences' ids, in the order in which they first appear."""
    owner_of_row: ndarray
    """For each row, the position of its id."""
    title: str
    """What messages call the table."""

    @classmethod
    def of(cls, title: str, id_of_row: Sequence[str]) -> Self:
        positions: dict[str, int] = {}
        owners = [positions.setdefault(name, len(positions)) for name in id_of_row]
        return cls(list(positions), np.array(owners, int), title)

    @property
    def are_contiguous(self) -> bool:
        """Whether the rows of each id follow each other."""
        return bool((np.diff(self.owner_of_row) >= 0).all())

    def rows_of_each(self) -> list[ndarray]:
        """For each id, the numbers of its rows."""
        by_owner = np.argsort(self.owner_of_row, kind="stable")
        return np.split(by_owner, np.bincount(self.owner_of_row).cumsum()[:-1])

    def one_for_each(self, cells: Sequence[T] | None, noun: str) -> list[T] | None:
        """The one value that each id has in a column. Empty cells count only if all of its are."""
        if cells is None:
            return None
        values: dict[int, T] = {}
        for owner, cell in dict.fromkeys(zip(self.owner_of_row.tolist(), cells, strict=True)):
            earlier = values.setdefault(owner, cell)
            if _is_blank(earlier):
                values[owner] = cell
            elif not _is_blank(cell) and label_key(cell) != label_key(earlier):
                raise ValueError(
                    f"{self.title}: the sequence {self.ids[owner]!r} has more than one {noun}, "
                    f"{earlier!r} and {cell!r}; give each of its parts an id of its own"
                )
        return [values[owner] for owner in range(len(self.ids))]

    def align(self, values: object, noun: str) -> object:
        """A user's labels or groups, as one for each id.

        Args:
            values: One for each row; a mapping or a pandas Series by id; or one for each id in
                the order of ``ids``.
            noun: What messages call one of them.
        """
        if isinstance(values, Mapping):
            return self._look_up(values, noun)
        array = np.asarray(masked_as_none(on_cpu(values)), object).ravel()
        if len(array) == len(self.owner_of_row) and len(array) != len(self.ids):
            return self.one_for_each(array.tolist(), noun)

        if hasattr(values, "iloc") and hasattr(values, "index"):
            keys = [_as_id(key) for key in values.index]
            positions = [str(position) for position in range(len(keys))]
            has_default_index = values.index.name is None and keys == positions
            if not has_default_index or set(self.ids) <= set(keys):
                return self._look_up(dict(zip(keys, array, strict=True)), noun)

        self._require_order_of_ids(len(array), noun)
        return array.tolist()

    def _require_order_of_ids(self, n_values: int, noun: str) -> None:
        """Values with no ids must be one for each id, and the ids must have an evident order."""
        if n_values != len(self.ids):
            raise ValueError(
                f"{self.title} has {len(self.ids):,} ids in {len(self.owner_of_row):,} rows, but "
                f"there are {n_values:,} {noun}s: give one for each id, or one for each row"
            )
        is_sorted = self.ids == sorted(self.ids, key=lambda name: natural_order(Path(name)))
        if not (self.are_contiguous or is_sorted):
            raise ValueError(
                f"the rows of {self.title} are in no order, so it is unclear which id each {noun} "
                "belongs to: give a dict or a Series by id, or one for each row"
            )

    def _look_up(self, values: Mapping[object, object] | Mapping[str, object], noun: str) -> object:
        by_id = {_as_id(key): value for key, value in values.items()}
        absent = [name for name in self.ids if name not in by_id]
        if absent:
            raise ValueError(f"the {noun}s are given by id, but lack {list_names(absent)}")
        return [by_id[name] for name in self.ids]


def _as_id(key: object) -> str:
    """A key as a table's reader spells an id, which may join several columns."""
    if isinstance(key, tuple):
        return " ".join(map(_as_id, key))
    return key.strip() if isinstance(key, str) else label_key(key)


def _is_blank(cell: object) -> bool:
    """The text "None" is a label like any other, as in a column of faults."""
    return cell is None or str(cell) in ("", "nan", "<NA>")
