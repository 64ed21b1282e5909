"""ARFF files with a relational attribute, each of whose cells is one sequence.

The format does not say which axis of a cell is time. In Weka's own files an inner row is a step,
and in those of the UEA archive it is a channel.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import ID_NAME, Block, Schema
from cdl_lightning.jobs.sequences.blocks import (
    are_smoother_across_channels,
    block_of,
    seem_swapped,
)
from cdl_lightning.jobs.sequences.step_tables import read_long_table
from cdl_lightning.reading import Layout
from cdl_lightning.reading.arff import Attribute, Row, parse_file
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.files import errors_naming
from cdl_lightning.reading.layout import Names, list_names
from cdl_lightning.reading.long_tables import are_numbered
from cdl_lightning.reading.source import LoadedTable
from cdl_lightning.reading.text import TextFile


class _Relation(NamedTuple):
    """The relational attribute."""

    title: str
    """What messages call the file."""
    attribute: Attribute
    cells: list[list[Row]]
    """Each sample's inner rows. A missing cell has none."""

    @property
    def inner_names(self) -> list[str]:
        return [inner.name for inner in self.attribute.inner]

    @property
    def has_only_numbers(self) -> bool:
        return all(inner.kind == "number" for inner in self.attribute.inner)

    def matrices(self) -> list[ndarray]:
        """Each cell of numbers as (inner rows, inner attributes)."""
        return [np.array([row.values for row in cell], float) for cell in self.cells]


class _OuterColumns:
    """The file's attributes, and the part that each plays. They are given by their positions."""

    def __init__(self, title: str, attributes: list[Attribute], rows: list[Row], layout: Layout):
        self._attributes = attributes
        self._rows = rows
        self._layout = layout
        self.names = Names(title, [attribute.name for attribute in attributes])
        ignored_names = [name for entry in layout.ignore for name in self.names.split(entry)]
        self.ignored_inner_names = [name for name in ignored_names if not self.names.matches(name)]
        self._ignored = {i for name in ignored_names for i in self.names.matches(name)}
        self.group = self._named(layout.group, "--data.group")
        self.label = self._find_label()
        self.id = self._find_id()

    def relation(self) -> _Relation:
        title = str(self.names.title)
        positions = [i for i in self._unused() if self._attributes[i].kind == "relational"]
        if len(positions) != 1:
            raise ValueError(
                f"{title} needs one relational attribute, and has {len(positions)} that are not "
                "ignored: name all but one in --data.ignore (--ignore for new sequences)"
            )
        attribute = self._attributes[positions[0]]
        if not attribute.inner or any(inner.kind == "relational" for inner in attribute.inner):
            raise ValueError(f"{title}: {attribute.name!r} needs inner attributes, none relational")
        cells = [cast(list[Row], row.values[positions[0]] or []) for row in self._rows]
        if not any(cells):
            raise ValueError(f"{title}: every cell of {attribute.name!r} is empty")
        return _Relation(title, attribute, cells)

    def added_to(self, block: Block) -> Block:
        """The sequences of ``block`` with their labels, ids, groups and copied columns."""
        names = self.names
        kept = [names.require(name, "--keep") for name in names.split(self._layout.keep or "")]
        schema = replace(
            block.schema, id_column=self._name(self.id), label_column=self._name(self.label)
        )
        return replace(
            block,
            schema=schema,
            labels=self._text(self.label),
            has_declared_labels=self.label is not None and self._is_nominal(self.label),
            ids=self._text(self.id),
            groups=self._text(self.group),
            copied_columns={names[position]: self._text(position) or [] for position in kept},
            notes=(*block.notes, *self._notes()),
        )

    def _notes(self) -> list[str]:
        if self._layout.schema is not None:
            return []
        notes = []
        if self.label is not None and self._layout.label is None:
            notes.append(f"The last attribute, {self.names[self.label]!r}, is taken as the label.")
        if self.id is not None and self._layout.id is None:
            notes.append(f"The attribute {self.names[self.id]!r} names the sequences.")
        unused = [self.names[i] for i in self._unused() if self._attributes[i].kind != "relational"]
        unused = [name for name in unused if name != self._name(self.id)]
        if unused:
            notes.append(
                f"These attributes are no sequences, and are left out: {list_names(unused)}."
            )
        weights = {row.weight for row in self._rows}
        if weights != {1}:
            notes.append("The rows' weights are not used, so all sequences count alike.")
        return notes

    def _unused(self) -> list[int]:
        """The attributes that are not ignored, and are neither the label nor the group."""
        taken = {*self._ignored, self.label, self.group}
        return [position for position in range(len(self._attributes)) if position not in taken]

    def _find_label(self) -> int | None:
        """The user's, or else a model's, or else the last attribute if it is nominal."""
        layout = self._layout
        if layout.label is not None:
            return self._named(layout.label, "--data.label")
        if layout.schema and layout.schema.label_column:
            return self.names.get(layout.schema.label_column)
        last = len(self._attributes) - 1
        is_taken = last in {*self._ignored, self.group, self._named(layout.id, "--data.id")}
        return last if self._is_nominal(last) and not is_taken else None

    def _find_id(self) -> int | None:
        """The user's, or else the first that is named like an id, or whose words all differ."""
        if self._layout.id:
            return self._named(self._layout.id, "to name the sequences by")
        for position in self._unused():
            attribute = self._attributes[position]
            if attribute.kind != "relational" and ID_NAME.search(attribute.name):
                return position
            has_words = attribute.kind in ("nominal", "text")
            if has_words and len({row.values[position] for row in self._rows}) == len(self._rows):
                return position
        return None

    def _named(self, name: str | None, purpose: str) -> int | None:
        return self.names.require(name, purpose) if name else None

    def _name(self, position: int | None) -> str | None:
        return None if position is None else self.names[position]

    def _is_nominal(self, position: int) -> bool:
        return self._attributes[position].kind == "nominal"

    def _text(self, position: int | None) -> list[str] | None:
        if position is None:
            return None
        attribute = self._attributes[position]
        if attribute.kind == "relational":
            raise ValueError(f"{attribute.name!r} holds sequences, and not one value for each")
        cells = attribute.to_cells([row.values[position] for row in self._rows])
        return list(parsing.as_text(cells).to_pylist())


def read_relational_arff(path: Path, layout: Layout) -> Block:
    """Read each row as a sequence. ``layout.schema`` is a trained model's, or None in training."""
    layout.refuse("an ARFF file", "key", "samples")
    with errors_naming(path):
        file = TextFile(path, layout.encoding)
        outer = _OuterColumns(str(path), *parse_file(file), layout)
    relation = outer.relation()

    rows_are_channels = layout.channels_first
    notes = file.notes
    if rows_are_channels is None and layout.schema is not None:
        rows_are_channels = _rows_are_model_channels(relation, layout.schema)
    elif rows_are_channels is None:
        rows_are_channels = _rows_seem_channels(relation)
        notes += (
            f"Each inner row of {relation.attribute.name!r} is taken as a "
            f"{'channel' if rows_are_channels else 'time step'}; channels_first "
            "(--data.channels_first) states the axes.",
        )

    inner_layout = Layout(
        time=layout.time, ignore=outer.ignored_inner_names, kinds=layout.kinds, schema=layout.schema
    )
    read = _read_rows_as_channels if rows_are_channels else _read_rows_as_steps
    block = read(relation, inner_layout)
    return outer.added_to(replace(block, notes=(*notes, *block.notes)))


def _read_rows_as_steps(relation: _Relation, layout: Layout) -> Block:
    """Read all inner rows as a long table, so that its rules on channels and times apply."""
    inner = relation.attribute.inner
    no_values = [Row([None] * len(inner), weight=1)]
    cells = [cell or no_values for cell in relation.cells]
    sample_numbers = [str(number) for number, cell in enumerate(cells, 1) for _ in cell]
    columns = zip(*(row.values for cell in cells for row in cell), strict=True)
    table = LoadedTable(
        title=f"{relation.title}, among the inner rows of {relation.attribute.name!r}",
        names=[relation.attribute.name, *relation.inner_names],
        columns=[parsing.from_values(sample_numbers), *map(Attribute.to_cells, inner, columns)],
        notes=(),
    )
    table.may_have_totals = False
    return read_long_table(table, replace(layout, id=relation.attribute.name)).block


def _read_rows_as_channels(relation: _Relation, layout: Layout) -> Block:
    layout.refuse("inner attributes that are time steps", "time", "ignore", "kinds")
    if not relation.has_only_numbers:
        raise ValueError(f"{relation.title}: inner attributes that are time steps must be numbers")
    no_values = np.full((1, max(map(len, relation.cells))), np.nan)
    sequences = [_unpadded(x.T) if len(x) else no_values for x in relation.matrices()]
    block = block_of(sequences, relation.title)
    return replace(block, schema=replace(block.schema, channels_first=True))


def _unpadded(sequence: ndarray) -> ndarray:
    """A sequence up to its last step with a value. One with no values keeps a step."""
    observed_steps = np.flatnonzero(~np.isnan(sequence).all(1))
    return sequence[: observed_steps.max(initial=0) + 1]


def _rows_are_model_channels(relation: _Relation, schema: Schema) -> bool:
    """Whether the inner rows fit a model's channels. If both axes do, they are as in training."""
    n_channels = schema.shape[1]
    channel_names = {column.name for column in schema.channels or () if column.features}
    if channel_names & set(relation.inner_names):
        return False
    rows_fit = {len(cell) for cell in relation.cells if cell} == {n_channels}
    attributes_fit = len(relation.inner_names) == n_channels
    return schema.channels_first if rows_fit == attributes_fit else rows_fit


def _rows_seem_channels(relation: _Relation) -> bool:
    """Decide the axes of training, and refuse cells that leave them in doubt."""
    row_counts = {len(cell) for cell in relation.cells if cell}
    if len(row_counts) > 1 or len(relation.inner_names) == 1 or not relation.has_only_numbers:
        return False
    if row_counts == {1}:
        return True

    by_step = [matrix for matrix in relation.matrices() if len(matrix)]
    by_channel = [matrix.T for matrix in by_step]
    if _are_padded(by_step) != _are_padded(by_channel):
        return _are_padded(by_channel)
    # A reading is taken if something suggests it, and nothing speaks against it.
    suggests_channels = seem_swapped(by_step)
    suggests_steps = seem_swapped(by_channel) or not are_numbered(relation.inner_names)
    if suggests_channels and not (suggests_steps or are_smoother_across_channels(by_channel)):
        return True
    if suggests_steps and not (suggests_channels or are_smoother_across_channels(by_step)):
        return False

    n_rows, n_attributes = by_step[0].shape
    raise ValueError(
        f"{relation.title}: each cell of {relation.attribute.name!r} has {n_rows:,} rows of "
        f"{n_attributes:,} values, and it is unclear which axis is time. State it with "
        "channels_first (--data.channels_first): true if each inner row is a channel, as in the "
        "UEA archive, or false if it is a time step"
    )


def _are_padded(sequences: Sequence[ndarray]) -> bool:
    """Whether sequences end at more than two different steps. One dead channel would give two."""
    return len({len(_unpadded(sequence)) for sequence in sequences}) > 2
