"""The parts of the report that are tables, in the columns' own units and words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
import torch

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.assignment import atoms_by_group
from cdl_lightning.dictionary.prototypes import places_of
from cdl_lightning.model.heads import Detector, PrototypeClassifier
from cdl_lightning.model.model import Model
from cdl_lightning.model.reasons import in_words, rounded

SEARCHED_ROWS, _UNUSUAL_ROWS = 200_000, 20
_MOST_ATOMS, _MOST_COLUMNS = 36, 8


def html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}" for cell in cells)

    lines = "\n".join([line("th", header), *(line("td", cells) for cells in rows)])
    return f'<div class="list"><table>{lines}</table></div>'


def unusual_rows(model: Model, dataset: Dataset) -> str:
    """The rows with the highest scores, and their reasons."""
    rows = dataset.rows
    if len(rows) > SEARCHED_ROWS:
        rows = rows[np.sort(numpy_stream(0, "report").choice(len(rows), SEARCHED_ROWS, False))]
    scores = np.concatenate([model.anomaly_score(chunk.raw()) for chunk in rows.chunks()])
    worst = np.argsort(-scores, kind="stable")[:_UNUSUAL_ROWS]
    numbers, threshold = rows.index[worst], model.require(Detector).threshold
    columns = [
        [dataset.ids[i] for i in numbers] if dataset.ids is not None else numbers + 1,
        [f"{score:.3g}" for score in scores[worst]],
        np.where(scores[worst] > threshold, "anomaly", "normal"),
    ]
    header = [dataset.schema.id_column or "row", "score", "verdict"]
    if model.preprocessor.keeps_columns:
        header, columns = [*header, "reason"], [*columns, model.explain(rows[worst].raw())]
    return html_table(header, zip(*columns, strict=True))


def typical_atoms(model: Model, head: PrototypeClassifier, rows: Rows) -> str:
    """For each class, the atoms that stand for most of its ``rows``, in the weightiest columns."""
    x = torch.cat([x for _, (x, _) in model.blocks(rows.raw())])
    places, raw = places_of(model.atoms, x[0, -1]), rows.raw().double()
    values = model.preprocessor.invert(torch.cat([places, x[:1, -1:].expand(len(places), 1)], 1))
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
    for group, own in enumerate(atoms_by_group(head.groups)[:_MOST_ATOMS]):
        alike = head.likeness(x[torch.from_numpy(rows.targets == group), :-1], places[own])
        chosen = _covering(alike, min(3, max(1, _MOST_ATOMS // len(head.classes))))
        shares = alike[:, chosen].argmax(1).bincount(minlength=len(chosen)) / max(len(alike), 1)
        for atom, share in zip(own[chosen].tolist(), shares.tolist(), strict=True):
            lines.append([head.classes[group], f"{share:.0%}", *(cell(atom, p) for p in shown)])
    names = model.schema.columns or [column.name for column in model.schema.sources]
    header = (f"{names[place]} ({head.importance[place]:.0%})" for place in shown)
    return html_table(["class", "of its rows", *header], lines)


def _covering(alike: torch.Tensor, count: int) -> list[int]:
    """Greedily, the atoms (columns) that bring each row closest to one of them."""
    chosen, reached = list[int](), torch.zeros_like(alike[:, :1])
    for _ in range(count):
        chosen.append(int(alike.maximum(reached).sum(0).argmax()))
        reached = reached.maximum(alike[:, chosen[-1:]])
    return list(dict.fromkeys(chosen))
