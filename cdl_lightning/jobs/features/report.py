"""What each atom stands for: the rows that use it most."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Schema
from cdl_lightning.model.model import Model
from cdl_lightning.model.pictures import mosaic
from cdl_lightning.report.summary import Html, Section, html_table, shown

_ATOMS_LISTED = 20


class Strongest:
    """Each atom's ``top`` rows, from the codes of one block after another.

    An atom with values of both signs has two meanings; the stronger one is given.
    """

    def __init__(self, n_atoms: int, top: int) -> None:
        self.n_rows, self.usage, self.top = 0, np.zeros(n_atoms, int), top
        # A side is twice an atom's number, plus 1 for its negative values.
        self._sides, self._sizes, self._items = np.empty(0, int), np.empty(0), np.empty(0, object)

    def add(self, codes: Codes, items: Sequence[Any] | ndarray) -> None:
        """``items`` has what shows each row."""
        rows, slots = np.nonzero(codes.values.numpy())
        values, atoms = codes.values.numpy()[rows, slots], codes.indices.numpy()[rows, slots]
        self.n_rows, self.usage = self.n_rows + len(codes), self.usage + codes.usage().numpy()
        sides = np.append(self._sides, 2 * atoms + (values < 0))
        sizes = np.append(self._sizes, np.abs(values))
        order = np.lexsort((-sizes, sides))
        kept = order[np.arange(len(order)) - np.searchsorted(sides[order], sides[order]) < self.top]
        old, shown = len(self._items), np.empty(len(kept), object)
        for place, entry in enumerate(kept.tolist()):
            item = self._items[entry] if entry < old else items[rows[entry - old]]
            shown[place] = item.copy() if isinstance(item, ndarray) and entry >= old else item
        self._sides, self._sizes, self._items = sides[kept], sizes[kept], shown

    def ranked(self) -> list[tuple[int, float, list[Any]]]:
        """The most used first: each atom, the share of the rows that use it, and its items."""
        starts = np.searchsorted(self._sides, np.arange(2 * len(self.usage) + 1))
        totals, found = np.bincount(self._sides, self._sizes, 2 * len(self.usage)), []
        for atom in np.argsort(-self.usage, kind="stable").tolist():
            side = 2 * atom + int(totals[2 * atom + 1] > totals[2 * atom])
            items = self._items[starts[side] : starts[side + 1]].tolist()
            found.append((atom, self.usage[atom] / max(self.n_rows, 1), items))
        return found


def meanings_table(ranked: Sequence[tuple[int, float, list[Any]]], schema: Schema) -> str:
    """From ``Strongest.ranked``, whose items are raw rows of images, or else text."""
    lines = ((atom, f"{share:.1%}", examples(items, schema)) for atom, share, items in ranked)
    return html_table(["atom", "used by", "its strongest rows"], lines)


def examples(items: list[Any], schema: Schema) -> Html:
    """Raw rows of images as one picture, or else a list of texts."""
    from PIL import Image

    if not items or not isinstance(items[0], ndarray):
        between = "<br>" if any(" " in str(item) for item in items) else ", "
        return Html(between.join(escape(shown(item, 160)) for item in items))
    picture, png = mosaic(np.nan_to_num(np.array(items, float)), schema, len(items)), io.BytesIO()
    Image.fromarray((255 * picture).astype(np.uint8)).save(png, "PNG")
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return Html(f'<img alt="rows" height="48" style="image-rendering: pixelated" src="{source}">')


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    rows = dataset.rows.sample(numpy_stream(0, "report"))
    raw, names = rows.raw().numpy(), dataset.texts or dataset.ids
    items = rows.index + 1 if names is None else [names[i] for i in rows.index.tolist()]
    strongest = Strongest(len(model.codebook.weight), 8 if model.schema.image_shape else 3)
    strongest.add(model.encode(raw), raw if model.schema.image_shape else items)
    ranked = strongest.ranked()
    ranked = ranked[:: -(-len(ranked) // _ATOMS_LISTED)]
    text = f"{len(ranked)} of them, from the most used to the least; cdl atoms lists all."
    yield "What the atoms stand for", text, meanings_table(ranked, model.schema)
