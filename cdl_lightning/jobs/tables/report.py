"""The report's section on a table: its prototypes, in the columns' own units and words."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema, in_words, rounded
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.model.model import Model
from cdl_lightning.report.summary import Section, html_table

_SAMPLE_ROWS = 3000
_MAX_PROTOTYPES = 36
_MAX_PROTOTYPES_PER_CLASS = 3
_MAX_COLUMNS = 8


class _TypicalPrototype(NamedTuple):
    prototype_index: int
    label: object
    share: float
    """The share of its class's rows that are nearer to it than to the other typical prototypes."""


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """The one section of a ``model`` whose head is a table's classifier."""
    rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), _SAMPLE_ROWS)
    text = "In the most important columns; beside each name is its share of the kernel's distances."
    yield "Typical prototypes of each class", text, _prototype_table(model, rows)


def _prototype_table(model: Model, rows: Rows) -> str:
    """An HTML table with a line for each typical prototype, in the most important columns."""
    head = model.require(PrototypeClassifier)
    assert head.importance is not None
    places = head.importance.argsort(descending=True)[:_MAX_COLUMNS].tolist()
    names = model.schema.columns or [column.name for column in model.schema.sources]
    titles = [f"{names[place]} ({head.importance[place]:.0%})" for place in places]

    raw_prototypes = model.preprocessor.invert(head.prototypes.double())
    raw = rows.raw().double()
    spreads = (raw - raw.nanmean(0)).abs().nanmean(0)
    lines = []
    for typical in _typical_prototypes(model, head, rows):
        values = raw_prototypes[typical.prototype_index]
        cells = [_cell_text(model.schema, place, values, spreads) for place in places]
        lines.append([typical.label, f"{typical.share:.0%}", *cells])
    return html_table(["class", "of its rows", *titles], lines)


def _typical_prototypes(
    model: Model, head: PrototypeClassifier, rows: Rows
) -> Iterator[_TypicalPrototype]:
    """For each class in turn, the few prototypes that are the nearest one to most of its rows."""
    x = torch.cat([chunk.preprocessed[0] for chunk in model.chunks(rows.raw())])
    prototypes = head.prototypes.double()
    n_per_class = min(_MAX_PROTOTYPES_PER_CLASS, max(1, _MAX_PROTOTYPES // len(head.classes)))
    indices_by_class = atoms_by_group(head.prototype_classes)[:_MAX_PROTOTYPES]

    for target, indices in enumerate(indices_by_class):
        class_x = x[torch.from_numpy(rows.targets == target)]
        similarities = head.kernel(class_x, prototypes[indices])
        commonest = _count_nearest(similarities).argsort(descending=True)[:n_per_class]
        shares = _count_nearest(similarities[:, commonest]) / max(len(class_x), 1)
        for index, share in zip(indices[commonest].tolist(), shares.tolist(), strict=True):
            yield _TypicalPrototype(index, head.classes[target], share)


def _count_nearest(similarities: Tensor) -> Tensor:
    """For each prototype, the rows that are most similar to it, from (rows, prototypes)."""
    return similarities.argmax(1).bincount(minlength=similarities.shape[1])


def _cell_text(schema: Schema, place: int, values: Tensor, spreads: Tensor) -> str:
    """The raw value at this ``place``, as a word or a number rounded by its column's spread."""
    value = float(values[place])
    if place not in schema.categories:
        value = rounded(value, gap=float(spreads[place]))
    readable = in_words(schema, place, value)
    return readable if isinstance(readable, str) else f"{readable:.10g}"
