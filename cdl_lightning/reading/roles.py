"""Which of a table's columns are the label, the id, and those that a model needs."""

import re
from typing import NamedTuple

from cdl_lightning.data.schema import Column
from cdl_lightning.reading.columns.guessing import KINDS
from cdl_lightning.reading.layout import Layout, Names, fold, is_numbered
from cdl_lightning.reading.source import Source

# What pandas and R call the row numbers that they save. As a feature these would leak the order.
_ROW_NUMBERS = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ENTRY = re.compile(r"(.*)\[(\d+)\]")


class Need(NamedTuple):
    """One of a model's columns, and where the new rows have it."""

    column: Column
    place: int
    entry: int | None = None
    """Set if it is one entry of the lists there."""


class Roles:
    def __init__(self, source: Source, layout: Layout) -> None:
        self.source, self.layout = source, layout
        given = [name or (f"column_{c + 1}" if c else "") for c, name in enumerate(source.names)]
        self.names = names = Names(source.title, given)
        self.label = None if layout.label is None else names.require(layout.label, "--data.label")
        if self.label is None and layout.with_labels and layout.schema:
            self.label = names.get(layout.schema.label_column or "label")
        self.kinds = {}
        for name, kind in (layout.kinds or {}).items():
            if kind not in KINDS:
                raise ValueError(f"the kind of {name!r} must be one of {KINDS}, got {kind!r}")
            self.kinds[names.require(str(name), "--data.kinds")] = kind
        numbering = [c for c, name in enumerate(given) if _ROW_NUMBERS.fullmatch(name)]
        reasons = dict.fromkeys([*source.index, *numbering], "the rows' index")
        reasons = {c: "an id" for c, name in enumerate(given) if fold(name) == "id"} | reasons
        self.excluded = {c: why for c, why in reasons.items() if c not in self.kinds}
        """Columns that are no features whatever they hold, and why."""
        id_names = names.split(layout.id) if layout.id else []
        self.id = [names.require(n, "to name the rows by") for n in id_names]
        """The columns whose cells, joined by spaces, name a row."""
        self.group = None if layout.group is None else names.require(layout.group, "--data.group")
        if not self.id and not source.in_memory:
            known = layout.schema and not self._by_position() and layout.schema.id_column
            found = [names.get(known) if known else None, *self.excluded]
            self.id = [c for c in found if c is not None and c != self.label][:1]
        if layout.schema is None:
            self.excluded |= dict.fromkeys(self._ignored(), "ignored")
        if self.group is not None:
            self.excluded[self.group] = "the rows' group"
        self.others = [c for c in range(len(given)) if c not in (*self.id, self.label)]

    def needs(self) -> list[Need]:
        """Where the model's columns are. An error lists all that are absent."""
        if (by_position := self._by_position()) is not None:
            return by_position
        needs, absent = [], []
        for column in self.layout.table:
            if found := self._find(column):
                needs += found
            elif column.features:
                absent.append(column.name)
        if absent:
            raise self.names.absence(absent, f"the model needs {'them' if absent[1:] else 'it'}")
        return needs

    def _find(self, column: Column) -> list[Need]:
        if not column.features:
            return []
        if (place := self.names.get(column.name)) is not None:
            return [Need(column, place)]
        if column.kind == "vector":  # Its entries may be columns of their own.
            spread = [need for name in column.features for need in self._find(Column(name))]
            return spread if len(spread) == column.size else []
        entry = _ENTRY.fullmatch(column.name)
        if entry and (place := self.names.get(entry[1])) is not None:
            return [Need(column, place, int(entry[2]))]
        return []

    def _by_position(self) -> list[Need] | None:
        """Without a header, new rows may lack the label that shifted the columns' numbers."""
        table = self.layout.table
        unnamed = self.source.in_memory or is_numbered([column.name for column in table])
        if not (table and self.source.headerless and unnamed):
            return None
        named = (self.names.get(name) for name in (self.layout.label, self.layout.id) if name)
        taken = {*self.source.index, *named}
        places = [c for c in range(len(self.names.names)) if c not in taken]
        used = [column for column in table if column.features]
        raw = [Column(name) for column in used for name in column.features]
        for columns in (table, used, raw if self.source.in_memory else ()):
            if len(columns) == len(places):
                return [Need(c, p) for c, p in zip(columns, places, strict=True) if c.features]
        return None

    def _ignored(self) -> list[int]:
        ignore, places = self.layout.ignore, []
        for entry in [ignore] if isinstance(ignore, str) else ignore:
            for name in self.names.split(entry):
                same = [c for c, n in enumerate(self.names.names) if fold(n) == fold(name)]
                exact = [c for c in same if self.names.names[c] == name]
                starts = f"{name}[", f"{name}."
                parts = [c for c, n in enumerate(self.names.names) if n.startswith(starts)]
                places += exact or same or parts or [self.names.require(name, "--data.ignore")]
        return places
