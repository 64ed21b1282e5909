"""A table's columns as raw rows: by their own kinds in training, and by a model's afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdl_lightning.data.block import Block
from cdl_lightning.data.schema import Schema
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.converting import Converter, side_by_side
from cdl_lightning.reading.columns.guessing import FREE_TEXT, guess, left_out
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader
from cdl_lightning.reading.layout import Layout, check_size
from cdl_lightning.reading.roles import Need, Roles
from cdl_lightning.reading.source import Source

Columns = dict[int, Cells]
_MOST_PROBLEMS = 30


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
        self.typed = [c for c in (*roles.id, roles.label, roles.group) if c is not None]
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
        labels, groups = (
            None if c is None else parsing.as_text(columns[c]).to_pylist()
            for c in (roles.label, roles.group)
        )
        ids = parsing.joined_text([columns[c] for c in roles.id]).to_pylist() if roles.id else None
        parts, unseen, width = [], dict[tuple[int, int], str](), 0
        for need in self.needs:
            try:
                values, texts = self.convert(need.column, _cells(columns[need.place], need))
            except CellError as error:
                self.problems.setdefault(need.place, error)
                continue
            parts.append(values)
            unseen |= {(row, width): text for row, text in texts.items()}
            width += len(need.column.features)
        self._report()
        check_size(self.source.title, n_rows * self.limited, width)
        notes = () if self.done else self.source.notes
        self.done += n_rows
        label = None if roles.label is None else roles.names.names[roles.label]
        id_column = ",".join(roles.names.names[c] or "id" for c in roles.id) or None
        schema = Schema.of_table(self.table, id_column)
        schema = replace(schema, decimal_comma=self.numbers.decimal == ",", label_column=label)
        captions = None if self.text is None else parsing.as_text(columns[self.text]).to_pylist()
        rows = side_by_side(parts, n_rows)
        return Block(rows, schema, labels, ids, notes, unseen, captions, groups)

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
    lengths = (
        pc.list_value_length(cells).to_numpy() if parsing.is_vector(cells.type) else np.zeros(1)
    )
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
    if not rows:
        return block
    kept = np.ones(len(block.rows), bool)
    kept[rows] = False
    moved = kept.cumsum() - 1
    unseen = {(int(moved[row]), c): text for (row, c), text in block.unseen.items()}
    lists = {name: getattr(block, name) for name in ("labels", "ids", "groups", "texts")}
    lists = {name: cells and list(compress(cells, kept)) for name, cells in lists.items()}
    return replace(block, rows=block.rows[kept], unseen=unseen, **lists)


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
