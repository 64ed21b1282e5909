"""A table's columns as raw rows: by their own kinds in training, and by a model's afterwards."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.converting import Converter, side_by_side
from cdl_lightning.reading.columns.guessing import COUNTER, FREE_TEXT, KINDS, guess, left_out
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader
from cdl_lightning.reading.layout import Layout, Names, check_size, fold, is_numbered
from cdl_lightning.reading.source import Source

Columns = dict[int, Cells]
_MOST_PROBLEMS = 30
# What pandas and R call the row numbers that they save. As a feature these would leak the order.
_ROW_NUMBERS = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ENTRY = re.compile(r"(.*)\[(\d+)\]")


def read_table(source: Source, layout: Layout) -> Block:
    """All of it. In training, a file's rows without any value are dropped."""
    reading = _Reading(source, layout)
    block = reading.noted(reading.whole())
    if layout.schema or source.in_memory:
        return block
    block = _without(block, _empty_rows(block.rows))
    _refuse_totals(source.title, block)
    _refuse_case_twins(source.title, block.labels or [])
    return block


def stream_table(source: Source, layout: Layout) -> Iterator[Block]:
    """Without a model's schema, the first block settles the kinds."""
    reading = _Reading(source, layout)
    for block, following in pairwise(chain(reading.blocks(), [None])):
        assert block is not None
        if block.ids is not None:  # A row with neither id nor values is only a rule or a spacer.
            empty = _empty_rows(block.rows)
            block = _without(block, [row for row in empty if not block.ids[row]])
        yield block if following else reading.noted(block)


class Need(NamedTuple):
    """One of a model's columns, and where the new rows have it."""

    column: Column
    place: int
    entry: int | None = None
    """Set if it is one entry of the lists there."""


class Roles:
    """Which of a table's columns are the label, the id, and those that a model needs."""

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
        self.keep = [names.require(name, "--keep") for name in names.split(layout.keep or "")]
        if source.in_memory and not self.id and layout.schema is None:  # Repeated ids are groups.
            self.id = [c for c, why in self.excluded.items() if why == "an id"][:1]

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


class _Reading:
    """One pass over a source."""

    def __init__(self, source: Source, layout: Layout) -> None:
        check_size(source.title, 0, len(source.names) - 2)
        self.source, self.schema = source, layout.schema
        self.roles = roles = Roles(source, layout)
        in_doubt = self.schema and self.schema.decimal_comma
        self.numbers = NumberReader(layout.decimal, None if in_doubt else source.usual_decimal)
        self.convert = Converter(self.numbers)
        self.table, self.needs = layout.table, roles.needs() if layout.table else None
        if self.needs is None:
            self.features = [c for c in roles.others if c not in roles.excluded]
            if self.schema and source.in_memory and len(roles.others) == self.schema.n_features:
                self.features = roles.others
        else:
            self.features = list(dict.fromkeys(need.place for need in self.needs))
        if not self.features:
            raise ValueError(f"{source.title} has no feature columns besides its id and label")
        typed = *roles.id, roles.label, roles.group, *roles.keep
        self.typed = [c for c in typed if c is not None]
        self.wanted = list(dict.fromkeys([*self.features, *self.typed]))
        self.text: int | None = None
        self.done, self.problems, self.limited = 0, dict[int, CellError](), False

    def whole(self) -> Block:
        batches, n_rows, self.limited = [], 0, not self.source.in_memory
        for batch in self._batches():
            n_rows += len(batch[self.features[0]])
            width = sum(_width(batch[c]) for c in self.features)
            check_size(self.source.title, n_rows * self.limited, width)
            batches.append(batch)
        if not n_rows and not (self.source.in_memory and self.schema):
            raise ValueError(f"{self.source.title} has a header but no rows")
        mark = self.numbers.decimal or "."
        return self._block({c: _joined([batch[c] for batch in batches], mark) for c in self.wanted})

    def blocks(self) -> Iterator[Block]:
        return (self._block(batch) for batch in self._batches() if len(batch[self.features[0]]))

    def noted(self, last: Block) -> Block:
        """With notes on what a tenth or more of all new rows had, and training had not."""
        notes = [
            f"{self.source.title}: the column {name!r} has {what} in {count / self.done:.0%} of "
            "the rows, so the model cannot use it there as it did in training."
            for (name, what), count in self.convert.novelties.items()
            if self.schema and 10 * count >= self.done > 0
        ]
        return replace(last, notes=(*last.notes, *notes))

    def _batches(self) -> Iterator[Columns]:
        """Bare numbers are parsed at once, where their spelling is of no use, to save memory."""
        for batch in self.source.batches(self.wanted):
            columns = dict(zip(self.wanted, batch, strict=True))
            columns |= {c: parsing.as_lists(columns[c]) for c in self.features}
            kinds = {need.place: need.column.kind for need in self.needs or ()} or self.roles.kinds
            numeric = (c for c in self.features if kinds.get(c, "number") == "number")
            places = [c for c in numeric if columns[c].type == pa.string() and c not in self.typed]
            self.numbers.settle(columns[c] for c in places)
            yield columns | {c: self.numbers.plain(columns[c]) or columns[c] for c in places}

    def _block(self, columns: Columns) -> Block:
        roles, n_rows = self.roles, len(columns[self.wanted[0]])
        if self.needs is None:
            self.needs = self._guess(columns)
        textual = roles.label, roles.group, self.text, *roles.keep
        texts: Any = {c: parsing.as_text(columns[c]).to_pylist() for c in textual if c is not None}
        ids = parsing.joined_text([columns[c] for c in roles.id]).to_pylist() if roles.id else None
        parts, unseen, width = [], dict[tuple[int, int], str](), 0
        for need in self.needs:
            try:
                values, levels = self.convert(need.column, _cells(columns[need.place], need))
            except CellError as error:
                self.problems.setdefault(need.place, error)
                continue
            parts.append(values)
            unseen |= {(row, width): text for row, text in levels.items()}
            width += len(need.column.features)
        self._report()
        check_size(self.source.title, n_rows * self.limited, width)
        notes = () if self.done else self.source.notes
        self.done += n_rows
        label = None if roles.label is None else roles.names.names[roles.label]
        id_column = ",".join(roles.names.names[c] or "id" for c in roles.id) or None
        schema = Schema.of_table(self.table, id_column)
        schema = replace(schema, decimal_comma=self.numbers.decimal == ",", label_column=label)
        labels, groups, captions = map(texts.get, textual[:3])
        kept = {roles.names.names[c]: texts[c] for c in roles.keep}
        rows = side_by_side(parts, n_rows)
        return Block(rows, schema, labels, ids, notes, unseen, captions, groups, kept)

    def _guess(self, columns: Columns) -> list[Need]:
        roles, table = self.roles, {}
        for c in roles.others:
            name = roles.names.names[c]
            try:
                if c in roles.excluded and c not in self.features:
                    table[c] = left_out(name, roles.excluded[c])
                    continue
                # A model that was trained on an array takes numbers, whatever they look like.
                kind = "number" if self.schema else roles.kinds.get(c)
                table[c] = guess(name, columns[c], self.numbers, kind)
                if table[c].reason == COUNTER and roles.layout.is_recording:
                    table[c] = Column(name)
            except CellError as error:
                self.problems[c] = error
        if not roles.id and not self.source.in_memory:  # An id by any name still names rows.
            ids = (c for c, column in table.items() if column.reason.startswith("an id"))
            roles.id = [c for c in ids if c in columns and pa.types.is_string(columns[c].type)][:1]
        self.table = tuple(table.values())
        self.text = next((c for c, column in table.items() if column.reason == FREE_TEXT), None)
        needs = [Need(column, c) for c, column in table.items() if column.features]
        for need in needs:
            roles.names.get(need.column.name)  # New rows are matched by name: it must be unique.
        if not needs and not self.problems:
            reasons = "; ".join(f"{c.name!r} is {c.reason}" for c in self.table[:20])
            fix = "To keep one, name it in --data.kinds"
            raise ValueError(f"{self.source.title} has no feature columns: {reasons}. {fix}")
        return needs

    def _report(self) -> None:
        lines = []
        for c, error in sorted(self.problems.items())[:_MOST_PROBLEMS]:
            place = self.source.place(self.done + error.row)
            lines.append(f"{place}, column {self.roles.names.names[c]!r}: {error}")
        if len(lines) == 1:
            raise ValueError(f"{self.source.title}, {lines[0]}")
        if rest := sorted(self.problems)[_MOST_PROBLEMS:]:
            lines.append(f"and {', '.join(repr(self.roles.names.names[c]) for c in rest)}")
        if lines:
            title = f"{self.source.title} has problems in {len(self.problems)} columns:"
            raise ValueError("\n  ".join([title, *lines]))


def _cells(cells: Cells, need: Need) -> Cells:
    if need.entry is None:
        return cells
    is_list = parsing.is_vector(cells.type)
    lengths = pc.list_value_length(cells).to_numpy() if is_list else np.zeros(1)
    if (short := lengths <= need.entry).any():
        raise CellError(short.argmax(), f"the model needs a list that holds {need.column.name}")
    return pc.list_element(cells, need.entry)


def _width(cells: Cells) -> int:
    return len(pc.list_flatten(cells)) // max(1, len(cells)) if parsing.is_vector(cells.type) else 1


def _joined(parts: list[Cells], mark: str) -> Cells:
    """A column's batches, of which some may be numbers already and others text."""
    if len({part.type for part in parts}) > 1:
        try:
            tables = [pa.table([part], [""]) for part in parts]
            return pa.concat_tables(tables, promote_options="permissive").column(0)
        except pa.ArrowException:
            marks = [mark if parsing.is_number(part.type) else "." for part in parts]
            texts = zip(map(parsing.as_text, parts), marks, strict=True)
            parts = [pc.replace_substring(text, ".", own) for text, own in texts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def _empty_rows(rows: np.ndarray) -> list[int]:
    suspects = np.flatnonzero(np.isnan(rows[:, 0]))
    return suspects[np.isnan(rows[suspects]).all(1)].tolist()


def _without(block: Block, rows: list[int]) -> Block:
    return block.part(np.delete(np.arange(len(block.rows)), rows)) if rows else block


def _refuse_totals(title: str, block: Block) -> None:
    rows, beyond = block.rows, False
    if len(rows) <= 4:
        return
    for place in np.flatnonzero(np.nan_to_num(rows[-1])):
        if block.schema.sources[place].kind in ("number", "vector"):
            last, above = rows[-1, place], np.nan_to_num(rows[:-1, place])
            if not np.isclose(last, above.sum(), rtol=1e-3):
                return
            # In sparse counts a row can equal the sums by chance, but not exceed the others.
            beyond |= abs(last) > np.abs(above).max()
    if beyond:
        raise ValueError(f"{title}: the last row is the total of the rows above it; remove it")


def _refuse_case_twins(title: str, labels: list[str]) -> None:
    """Short labels such as a and A, or Aa and AA, are left alone: their case is often meant."""
    seen: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if len(label) > 2 and (twin := seen.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"{title}: the labels {twin!r} and {label!r} differ only in letter case; "
                "spell them alike if they are one class, or rename one"
            )
