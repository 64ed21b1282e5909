"""Three ways to correlate rows with all atoms, between which a pursuit chooses by its size.

Each holds the atoms at any length, and ``scales``: one over each length, and zero for a zero atom
and in the padding. ``correlate`` gives products with the unit atoms.

| | suits | its products are |
|---|---|---|
| ``InPlace`` | a few rows | exact |
| ``Packed`` | more rows | exact |
| ``Rounded`` | many rows and atoms | twice as fast, and off by at most ``slack`` |

``Rounded`` only screens: a pursuit scores in full precision each atom that could be the best.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import products, simd, threads
from cdl_lightning.kernels.jit import by_class, kernel, loop
from cdl_lightning.kernels.pursuit import energy

# Rows are rounded at this length, so entries fit int16, and by Cauchy-Schwarz products fit int32.
LENGTH = 32_000.0
_FLOAT32 = np.dtype(np.float32)


class InPlace(NamedTuple):
    atoms: ndarray
    scales: ndarray
    """The first pass over the atoms fills these in."""
    slack: float = 0.0

    @classmethod
    def of(cls, atoms: ndarray) -> "InPlace":
        return cls(atoms, _blank_scales(atoms))


class Packed(NamedTuple):
    atoms: ndarray
    scales: ndarray
    panels: ndarray
    slack: float = 0.0

    @classmethod
    def of(cls, atoms: ndarray) -> "Packed":
        panels = products.empty_panels(len(atoms), atoms.shape[1], atoms.dtype)
        table = cls(atoms, _blank_scales(atoms), panels)
        _fill_panels(table)
        return table


class Rounded(NamedTuple):
    """A product comes out as the cosine of the row and the atom, times ``LENGTH ** 2``."""

    atoms: ndarray
    scales: ndarray
    panels: ndarray
    slack: float

    @classmethod
    def of(cls, atoms: ndarray) -> "Rounded":
        n_atoms, n_features = atoms.shape
        panels = products.empty_panels(n_atoms, _n_pairs(n_features), np.dtype(np.int32))
        # Each entry of either vector moves by up to a half, so the vector by sqrt(features) / 2.
        # The rest allows for the product of the two errors, and for float32's own rounding.
        slack = LENGTH * (1.01 * math.sqrt(n_features) + 0.1) + n_features / 4
        table = cls(atoms, _blank_scales(atoms), panels, slack)
        _fill_panels(table)
        return table

    def gram(self) -> ndarray:
        """The products of the atoms with each other, each off by at most ``slack``."""
        n_panels = len(self.panels)
        pairs = self.panels.reshape(n_panels, _n_pairs(self.atoms.shape[1]), -1).transpose(0, 2, 1)
        return products.gram(pairs.reshape(-1, pairs.shape[2])[: len(self.atoms)], self.panels)


Correlator = InPlace | Packed | Rounded


class Block(NamedTuple):
    """One thread's room for the products of a block of rows."""

    scores: ndarray
    pairs: ndarray
    """The rounded rows."""

    @classmethod
    def of(cls, table: Correlator, n_rows: int) -> "Block":
        n_atoms, n_features = table.atoms.shape
        if isinstance(table, Rounded):
            pairs = np.zeros((n_rows, _n_pairs(n_features)), np.int32)
            return cls(products.scratch(n_rows, n_atoms, _FLOAT32), pairs)
        return cls(products.scratch(n_rows, n_atoms, table.atoms.dtype), _NO_PAIRS)


_NO_PAIRS = np.zeros((0, 0), np.int32)


def _n_pairs(n_features: int) -> int:
    return (n_features + 1) // 2


def _blank_scales(atoms: ndarray) -> ndarray:
    return np.zeros(products.padded(len(atoms), _FLOAT32), atoms.dtype)


def _fill_panels(table: Packed | Rounded) -> None:
    width = 2 * simd.BYTES // table.panels.itemsize
    n_panels = len(table.panels)

    def work(spans: threads.Spans) -> None:
        rows = np.zeros((width, table.panels.shape[1] // width), table.panels.dtype)
        for start, stop in spans:
            _pack(table, start, stop, rows)

    threads.share(work, n_panels, -(-n_panels // threads.count()), cost=20 * table.atoms.size)


@kernel
def _pack(table: Packed | Rounded, start: int, stop: int, rows: ndarray) -> None:
    for panel in range(start, stop):
        first = panel * len(rows)
        count = min(len(rows), len(table.atoms) - first)
        for k in range(count):
            table.scales[first + k] = inverse_length(table.atoms, first + k)
            _convert(table, first + k, rows, k)
        products.fill_panel(table.panels, panel, rows[:count])


@loop
def inverse_length(x: ndarray, i: int) -> float:
    """Zero for a row that is zero or not finite."""
    square = energy(x, i)
    return 1 / np.sqrt(square) if 0 < square < np.inf else 0.0


@loop
def _round_row(x: ndarray, i: int, scale: float, pairs: ndarray, k: int) -> None:
    """The two factors stay apart, because their product could overflow."""
    entries = pairs[k].view(np.int16)
    for f in range(x.shape[1]):
        entries[f] = np.int32(np.rint(x[i, f] * scale * np.float32(LENGTH)))


def _scale_atom(table: Packed, j: int, rows: ndarray, k: int) -> None:
    scale = table.scales[j]
    for f in range(rows.shape[1]):
        rows[k, f] = table.atoms[j, f] * scale


def _round_atom(table: Rounded, j: int, rows: ndarray, k: int) -> None:
    _round_row(table.atoms, j, table.scales[j], rows, k)


_convert = by_class({Packed: _scale_atom, Rounded: _round_atom})


@kernel
def correlate_span(
    table: InPlace, x: ndarray, rows: ndarray, scores: ndarray, start: int, stop: int, n_passes: int
) -> None:
    """The products with the atoms from ``start``, a multiple of four, to ``stop``."""
    atoms = table.atoms
    n_groups = (stop - start + 3) // 4
    for group in range(n_groups):
        # Each pass starts where the last one ended, which is still in cache.
        first = start + 4 * (n_groups - 1 - group if n_passes % 2 else group)
        products.correlate_four(x, rows, atoms, first, scores)
        if n_passes == 0:
            for j in range(first, min(first + 4, stop)):
                table.scales[j] = inverse_length(atoms, j)
    scales = table.scales[start:stop]
    for i in range(len(rows)):
        row = scores[i, start:]
        for j in range(len(scales)):
            row[j] *= scales[j]
        if stop == len(atoms):
            row[len(scales) :] = 0


def _in_place(table: InPlace, x: ndarray, rows: ndarray, block: Block, n_passes: int) -> None:
    correlate_span(table, x, rows, block.scores, np.intp(0), len(table.atoms), n_passes)


def _packed(table: Packed, x: ndarray, rows: ndarray, block: Block, n_passes: int) -> None:
    products.correlate(x, rows, table.panels, np.intp(0), block.scores)


def _rounded(table: Rounded, x: ndarray, rows: ndarray, block: Block, n_passes: int) -> None:
    for i in rows:
        _round_row(x, i, x.dtype.type(inverse_length(x, i)), block.pairs, i)
    products.correlate(block.pairs, rows, table.panels, np.intp(0), block.scores)


# Fills ``block.scores[i]`` for ``x[rows[i]]``. ``n_passes`` counts these rows' earlier calls.
correlate = by_class({InPlace: _in_place, Packed: _packed, Rounded: _rounded})


def correlate_together(
    table: InPlace, x: ndarray, rows: ndarray, block: Block, n_passes: int
) -> None:
    """``correlate``, with the atoms divided among the threads: few rows wait for memory."""
    n_atoms = len(table.atoms)

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            correlate_span(table, x, rows, block.scores, start, stop, n_passes)

    grain = 4 * -(-n_atoms // (4 * threads.count()))
    threads.share(work, n_atoms, grain, cost=4 * table.atoms.size)
