"""The report's section on a table: its prototypes, in the columns' own units and words."""

from collections.abc import Iterator

import torch

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import in_words, rounded
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.model.model import Model
from cdl_lightning.report.summary import Section, html_table

_MOST_ATOMS, _MOST_COLUMNS = 36, 8


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), 3000)
    text = "In the most important columns; beside each name is its share of the kernel's distances."
    table = typical_atoms(model, model.require(PrototypeClassifier), rows)
    yield "Typical atoms of each class", text, table


def typical_atoms(model: Model, head: PrototypeClassifier, rows: Rows) -> str:
    """For each class, the prototypes that stand for most of its ``rows``."""
    x = torch.cat([x for _, (x, _) in model.chunks(rows.raw())])
    prototypes, raw = head.prototypes.double(), rows.raw().double()
    values = model.preprocessor.invert(prototypes)
    assert head.importance is not None
    shown = head.importance.argsort(descending=True)[:_MOST_COLUMNS].tolist()
    spread = (raw - raw.nanmean(0)).abs().nanmean(0)

    def cell(atom: int, place: int) -> str:
        value = float(values[atom, place])
        if place not in model.schema.categories:
            value = rounded(value, float(spread[place]))
        words = in_words(model.schema, place, value)
        return words if isinstance(words, str) else f"{words:.10g}"

    lines = []
    for group, own in enumerate(atoms_by_group(head.prototype_classes)[:_MOST_ATOMS]):
        similarities = head.kernel(x[torch.from_numpy(rows.targets == group)], prototypes[own])
        commonest = similarities.argmax(1).bincount(minlength=len(own)).argsort(descending=True)
        chosen = commonest[: min(3, max(1, _MOST_ATOMS // len(head.classes)))]
        counts = similarities[:, chosen].argmax(1).bincount(minlength=len(chosen))
        shares = counts / max(len(similarities), 1)
        for atom, share in zip(own[chosen].tolist(), shares.tolist(), strict=True):
            lines.append([head.classes[group], f"{share:.0%}", *(cell(atom, p) for p in shown)])
    names = model.schema.columns or [column.name for column in model.schema.sources]
    header = (f"{names[place]} ({head.importance[place]:.0%})" for place in shown)
    return html_table(["class", "of its rows", *header], lines)
