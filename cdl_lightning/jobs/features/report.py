"""What each atom stands for: the rows that use it most."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.model.model import Model
from cdl_lightning.model.pictures import mosaic
from cdl_lightning.report.summary import Html, Section, display_name, html_table

_MOST_ATOMS_LISTED = 20
_IMAGES_PER_ATOM = 8
_NAMES_PER_ATOM = 3
_LONGEST_TEXT = 160


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """The report's table of some atoms, evenly spaced from the most used to the least."""
    rows = dataset.rows.pairs().sample(numpy_stream(0, "report"))
    raw = rows.raw().numpy()
    n_atoms = len(model.codebook.weight)
    if model.schema.image_shape:
        strongest = Strongest(n_atoms, _IMAGES_PER_ATOM)
        strongest.add(model.encode(raw), raw)
    else:
        strongest = Strongest(n_atoms, _NAMES_PER_ATOM)
        strongest.add(model.encode(raw), _row_names(dataset, rows))

    stride = math.ceil(n_atoms / _MOST_ATOMS_LISTED)
    listed = strongest.ranked()[::stride]
    caption = f"{len(listed)} of them, from the most used to the least; cdl atoms lists all."
    yield "What the atoms stand for", caption, meanings_table(listed, model.schema)


def _row_names(dataset: Dataset, rows: Rows) -> Sequence[str] | ndarray:
    """Each row's free text, or else its id, or else its number, counted from 1."""
    names = dataset.texts or dataset.ids
    if names is None:
        return rows.index + 1
    return [names[number] for number in rows.index.tolist()]


class Meaning(NamedTuple):
    """What one atom stands for."""

    atom: int
    share: float
    """The share of the rows that use it."""
    items: list[object]
    """What shows each of the rows that use it most strongly, the strongest first."""


class Strongest:
    """Collects each atom's strongest rows, from the codes of one block of rows after another.

    An atom with values of both signs has two meanings, which are its "sides". Side ``2 * atom`` has
    its positive values, and side ``2 * atom + 1`` its negative ones.

    Args:
        n_atoms: The size of the dictionary.
        top: How many rows to keep for each side.

    Attributes:
        n_rows: The number of rows that have been added.
        usage: For each atom, how many of them use it.
    """

    def __init__(self, n_atoms: int, top: int) -> None:
        self.top = top
        self.n_rows = 0
        self.usage = np.zeros(n_atoms, int)
        # The strongest entries of the codes so far, sorted by side and then by falling magnitude.
        self._sides = np.empty(0, int)
        self._magnitudes = np.empty(0)
        self._items = np.empty(0, object)

    def add(self, codes: Codes, items: Sequence[object] | ndarray) -> None:
        """Take in a block of rows.

        Args:
            codes: The rows' codes.
            items: What shows each row: its text, its number, or its raw values.
        """
        self.n_rows += len(codes)
        self.usage += codes.usage().numpy()

        rows, slots = np.nonzero(codes.values.numpy())
        values = codes.values.numpy()[rows, slots]
        atoms = codes.indices.numpy()[rows, slots]
        sides = np.append(self._sides, np.where(values < 0, 2 * atoms + 1, 2 * atoms))
        magnitudes = np.append(self._magnitudes, np.abs(values))
        winners = _top_of_each_side(sides, magnitudes, self.top)

        n_earlier = len(self._items)
        winning_items = np.empty(len(winners), object)
        for position, entry in enumerate(winners.tolist()):
            if entry < n_earlier:
                winning_items[position] = self._items[entry]
            else:
                winning_items[position] = _detached(items[rows[entry - n_earlier]])
        self._sides = sides[winners]
        self._magnitudes = magnitudes[winners]
        self._items = winning_items

    def ranked(self) -> list[Meaning]:
        """Each atom's meaning on its stronger side, the most used atom first."""
        n_sides = 2 * len(self.usage)
        side_starts = np.searchsorted(self._sides, np.arange(n_sides + 1))
        strengths = np.bincount(self._sides, weights=self._magnitudes, minlength=n_sides)

        meanings = []
        for atom in np.argsort(-self.usage, kind="stable").tolist():
            side = 2 * atom
            if strengths[side + 1] > strengths[side]:
                side += 1
            items = self._items[side_starts[side] : side_starts[side + 1]].tolist()
            meanings.append(Meaning(atom, self.usage[atom] / max(self.n_rows, 1), items))
        return meanings


def _top_of_each_side(sides: ndarray, magnitudes: ndarray, top: int) -> ndarray:
    """The positions of each side's ``top`` largest magnitudes, by side and then largest first."""
    order = np.lexsort((-magnitudes, sides))
    sorted_sides = sides[order]
    ranks_within_side = np.arange(len(order)) - np.searchsorted(sorted_sides, sorted_sides)
    return order[ranks_within_side < top]


def _detached(item: object) -> object:
    """A row of an array is copied, so that it does not keep its whole block in memory."""
    return item.copy() if isinstance(item, ndarray) else item


def meanings_table(meanings: Sequence[Meaning], schema: Schema) -> str:
    """The result of ``Strongest.ranked`` as an HTML table. ``schema`` has the shape of images."""
    lines = ((atom, f"{share:.1%}", examples(items, schema)) for atom, share, items in meanings)
    return html_table(["atom", "used by", "its strongest rows"], lines)


def examples(items: Sequence[object], schema: Schema) -> Html:
    """One picture if ``items`` are raw rows of images of this ``schema``, or else their texts."""
    if items and isinstance(items[0], ndarray):
        return _picture(items, schema)
    are_phrases = any(" " in str(item) for item in items)
    separator = "<br>" if are_phrases else ", "
    return Html(separator.join(escape(display_name(item, _LONGEST_TEXT)) for item in items))


def _picture(raw_rows: Sequence[object], schema: Schema) -> Html:
    """The images side by side, as a PNG that is embedded in the page."""
    from PIL import Image

    pixels = mosaic(np.nan_to_num(np.array(raw_rows, float)), schema, len(raw_rows))
    png = io.BytesIO()
    Image.fromarray((255 * pixels).astype(np.uint8)).save(png, "PNG")
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return Html(f'<img alt="rows" height="48" style="image-rendering: pixelated" src="{source}">')
