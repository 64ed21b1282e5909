"""Which of a table's columns are its label, id and group, and which a model needs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cdl_lightning.data.schema import Column
from cdl_lightning.reading.columns.guessing import KINDS
from cdl_lightning.reading.layout import Layout, Names, are_default_names, normalise_name
from cdl_lightning.reading.source import Source

# The reason for which a column that is called id is left out.
NAMED_ID = "an id"
# What pandas and R call the row numbers that they save. As a feature these would leak the order.
_ROW_NUMBER_NAME = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
# The name of one entry of a vector, such as v[3].
_ENTRY_NAME = re.compile(r"(?P<vector>.*)\[(?P<entry>\d+)\]")


class ColumnMatch(NamedTuple):
    """One of a model's columns, and where the table has it."""

    column: Column
    position: int
    entry: int | None = None
    """Set if the model's column is one entry of the lists at that position."""


class Roles:
    """The part that each of a table's columns plays. Columns are given by their positions."""

    label: int | None
    group: int | None
    id: list[int]
    """The columns whose cells, joined by spaces, name a row."""
    ignored: list[int]
    """In training, the columns that the user left out."""
    keep: list[int]
    """The columns whose text is copied beside the rows."""
    kinds: dict[int, str]
    """The kinds that the user chose."""
    excluded: dict[int, str]
    """The columns that are no features whatever they hold, and why."""
    schema_columns: list[int]
    """The columns that a schema describes, which are all but the label and the id."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._source = source
        self._layout = layout
        self.names = Names(source.title, _fill_in_names(source.names))
        self.label = self._find_label()
        self.kinds = self._find_kinds()
        self.excluded = self._find_row_names()

        self.id = self._require_all(layout.id, "to name the rows by")
        self.group = None
        if layout.group is not None:
            self.group = self.names.require(layout.group, "--data.group")
        if not self.id and not source.in_memory:
            self.id = self._default_id_of_file()

        self.ignored = self._find_ignored() if layout.schema is None else []
        self.excluded |= dict.fromkeys(self.ignored, "ignored")
        if self.group is not None:
            self.excluded[self.group] = "the rows' group"
        id_and_label = {*self.id, self.label}
        self.schema_columns = [i for i in range(len(source.names)) if i not in id_and_label]
        self.keep = self._require_all(layout.keep, "--keep")
        no_features = {*id_and_label, *self.ignored, self.group}
        for position in self.kinds:
            if position in no_features:
                name = self.names.names[position]
                raise ValueError(f"{name!r} is no feature, so leave it out of --data.kinds")

        # A training frame's id column stays in the schema, as left out. Its cells are read all the
        # same, because ids that repeat are groups.
        if not self.id and source.in_memory and layout.schema is None:
            self.id = [i for i, reason in self.excluded.items() if reason == NAMED_ID][:1]

    def _require_all(self, names: str | None, purpose: str) -> list[int]:
        """Find the columns that an option names as "a,b"."""
        if not names:
            return []
        return [self.names.require(name, purpose) for name in self.names.split(names)]

    def _find_label(self) -> int | None:
        """Find the label that the user named, or in new rows the one that training had."""
        layout = self._layout
        if layout.label is not None:
            return self.names.require(layout.label, "--data.label")
        if layout.with_labels and layout.schema:
            return self.names.get(layout.schema.label_column or "label")
        return None

    def _find_kinds(self) -> dict[int, str]:
        """Check the kinds that the user chose, and find their columns."""
        kinds = {}
        for name, kind in (self._layout.kinds or {}).items():
            if kind not in KINDS:
                raise ValueError(f"the kind of {name!r} must be one of {KINDS}, got {kind!r}")
            kinds[self.names.require(str(name), "--data.kinds")] = kind
        return kinds

    def _find_row_names(self) -> dict[int, str]:
        """Find the columns called id, and then the saved index, unless the user gave them kinds."""
        names = self.names.names
        called_id = [i for i, name in enumerate(names) if normalise_name(name) == "id"]
        row_numbers = [i for i, name in enumerate(names) if _ROW_NUMBER_NAME.fullmatch(name)]

        reasons = dict.fromkeys(called_id, NAMED_ID)
        reasons |= dict.fromkeys([*self._source.index_columns, *row_numbers], "the rows' index")
        return {i: reason for i, reason in reasons.items() if i not in self.kinds}

    def _default_id_of_file(self) -> list[int]:
        """Choose the id column that training had, or else the first column of row names."""
        candidates = list(self.excluded)
        schema = self._layout.schema
        if schema and not self._match_by_position() and schema.id_column:
            training_id = self.names.get(schema.id_column)
            if training_id is not None:
                candidates.insert(0, training_id)
        return [position for position in candidates if position != self.label][:1]

    def _find_ignored(self) -> list[int]:
        """Find the columns that the user asked to ignore."""
        entries = self._layout.ignore
        if isinstance(entries, str):
            entries = [entries]
        positions = []
        for entry in entries:
            for name in self.names.split(entry):
                positions += self._columns_called(name)
        return positions

    def _columns_called(self, name: str) -> list[int]:
        """Find all columns of this name, or else its parts, such as ``name[0]`` or ``name.a``."""
        positions = self.names.matches(name)
        if not positions:
            prefixes = (f"{name}[", f"{name}.")
            positions = [
                i for i, other in enumerate(self.names.names) if other.startswith(prefixes)
            ]
        if not positions:
            raise self.names.absence([name], "--data.ignore")
        return positions

    def match_model_columns(self) -> list[ColumnMatch]:
        """Find the columns that the model uses. An error lists all that are absent."""
        by_position = self._match_by_position()
        if by_position is not None:
            return by_position

        matches = []
        absent = []
        for column in self._layout.table:
            if not column.features:
                continue
            by_name = self._match_by_name(column)
            matches += by_name
            if not by_name:
                absent.append(column.name)
        if absent:
            pronoun = "them" if len(absent) > 1 else "it"
            raise self.names.absence(absent, f"the model needs {pronoun}")
        return matches

    def _match_by_name(self, column: Column) -> list[ColumnMatch]:
        """Find one of the model's columns, or return an empty list.

        A vector ``v`` may come as the columns ``v[0]``, ``v[1]``, ..., and the other way round.
        """
        position = self.names.get(column.name)
        if position is not None:
            return [ColumnMatch(column, position)]

        if column.kind == "vector":
            entries = []
            for name in column.features:
                entries += self._match_by_name(Column(name))
            if len(entries) < column.size:
                return []
            return entries

        entry_name = _ENTRY_NAME.fullmatch(column.name)
        if entry_name is None:
            return []
        position = self.names.get(entry_name["vector"])
        if position is None:
            return []
        return [ColumnMatch(column, position, entry=int(entry_name["entry"]))]

    def _match_by_position(self) -> list[ColumnMatch] | None:
        """Match a table that has no header by its number of columns, or return None.

        Default names cannot be relied on, because new rows may lack the label that shifted them.
        """
        source = self._source
        layout = self._layout
        trained_headerless = are_default_names([column.name for column in layout.table])
        if not (layout.table and source.headerless and (source.in_memory or trained_headerless)):
            return None

        label_and_id = [self.names.get(name) for name in (layout.label, layout.id) if name]
        reserved = {*source.index_columns, *label_and_id}
        positions = [i for i in range(len(source.names)) if i not in reserved]

        # The table may have all columns of training, or only those that are used, or in memory one
        # column for each feature.
        used_columns = [column for column in layout.table if column.features]
        feature_columns = []
        if source.in_memory:
            feature_columns = [Column(name) for column in used_columns for name in column.features]
        for columns in (layout.table, used_columns, feature_columns):
            if len(columns) == len(positions):
                pairs = zip(columns, positions, strict=True)
                return [ColumnMatch(column, i) for column, i in pairs if column.features]
        return None


def _fill_in_names(names: Sequence[str]) -> list[str]:
    """Give unnamed columns their default names, except the first: that one is a saved index."""
    filled = list(names)
    for position in range(1, len(filled)):
        if not filled[position]:
            filled[position] = f"column_{position + 1}"
    return filled
