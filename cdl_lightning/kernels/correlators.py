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

from cdl_lightning.kernels import omp_costs, products, threads
from cdl_lightning.kernels.jit import by_class, kernel
from cdl_lightning.kernels.panels import (
    ROUNDED_LENGTH,
    AsInt16,
    AtUnitLength,
    n_pairs,
    pack_panels,
    round_row,
)
from cdl_lightning.kernels.products import GROUP_ATOMS
from cdl_lightning.kernels.rowwise import inverse_length
from cdl_lightning.kernels.strips import padded_width

_FLOAT32 = np.dtype(np.float32)
_NO_ROUNDED_ROWS = np.zeros((0, 0), np.int32)
# The time to read one number of an atom in place, in multiply-adds.
_READING_COST = 4


class InPlace(NamedTuple):
    """Reads the atoms where they are."""

    atoms: ndarray
    scales: ndarray
    """The first pass over the atoms fills these in."""
    slack: float = 0.0

    @classmethod
    def of(cls, atoms: ndarray) -> "InPlace":
        return cls(atoms, _zero_scales(atoms))


class Packed(NamedTuple):
    """Reads a packed copy of the unit atoms."""

    atoms: ndarray
    scales: ndarray
    panels: ndarray
    slack: float = 0.0

    @classmethod
    def of(cls, atoms: ndarray) -> "Packed":
        scales = _zero_scales(atoms)
        return cls(atoms, scales, pack_panels(AtUnitLength(atoms, scales)))


class Rounded(NamedTuple):
    """Multiplies in int16. A product comes out as the cosine times ``ROUNDED_LENGTH ** 2``."""

    atoms: ndarray
    scales: ndarray
    panels: ndarray
    slack: float

    @classmethod
    def of(cls, atoms: ndarray) -> "Rounded":
        n_features = atoms.shape[1]
        scales = _zero_scales(atoms)
        panels = pack_panels(AsInt16(atoms, scales))
        # Rounding moves each of the two vectors by up to sqrt(features) / 2, and so their product
        # by their length times sqrt(features), plus features / 4 for the product of both errors.
        # The 1.01 and the 0.1 allow for float32's own rounding.
        slack = ROUNDED_LENGTH * (1.01 * math.sqrt(n_features) + 0.1) + n_features / 4
        return cls(atoms, scales, panels, slack)

    def gram(self) -> ndarray:
        """The products of the rounded atoms with each other, each off by at most ``slack``."""
        n_atoms, n_features = self.atoms.shape
        depth = n_pairs(n_features)
        by_panel = self.panels.reshape(len(self.panels), depth, -1)
        rounded_atoms = by_panel.transpose(0, 2, 1).reshape(-1, depth)[:n_atoms]
        return products.gram(rounded_atoms, self.panels)


Correlator = InPlace | Packed | Rounded


class Block(NamedTuple):
    """One thread's arrays for correlating a block of rows."""

    products: ndarray
    rounded_rows: ndarray
    """Pairs of int16. Only ``Rounded`` has any."""

    @classmethod
    def of(cls, correlator: Correlator, n_rows: int) -> "Block":
        n_atoms, n_features = correlator.atoms.shape
        if isinstance(correlator, Rounded):
            rounded_rows = np.zeros((n_rows, n_pairs(n_features)), np.int32)
            return cls(products.scratch(n_rows, n_atoms, _FLOAT32), rounded_rows)
        return cls(products.scratch(n_rows, n_atoms, correlator.atoms.dtype), _NO_ROUNDED_ROWS)


def fastest(atoms: ndarray, n_rows: int, n_passes: int, may_round: bool) -> Correlator:
    """The correlator that should take the least time for ``n_passes`` over the atoms."""
    if omp_costs.in_place_pays(n_rows, n_passes):
        return InPlace.of(atoms)
    if may_round and omp_costs.rounding_pays(*atoms.shape):
        return Rounded.of(atoms)
    return Packed.of(atoms)


def _zero_scales(atoms: ndarray) -> ndarray:
    return np.zeros(padded_width(len(atoms), _FLOAT32), atoms.dtype)


def _correlate_in_place(
    correlator: InPlace, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    n_atoms = len(correlator.atoms)
    correlate_span(correlator, x, rows, block.products, np.intp(0), n_atoms, pass_number)


def _correlate_packed(
    correlator: Packed, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    products.correlate(x, rows, correlator.panels, np.intp(0), block.products)


def _correlate_rounded(
    correlator: Rounded, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    for i in rows:
        scale = x.dtype.type(inverse_length(x, i))
        round_row(x, i, scale, block.rounded_rows, i)
    products.correlate(block.rounded_rows, rows, correlator.panels, np.intp(0), block.products)


# Fills ``block.products[i]`` for ``x[rows[i]]``. ``pass_number`` counts the earlier calls.
correlate = by_class(
    {InPlace: _correlate_in_place, Packed: _correlate_packed, Rounded: _correlate_rounded}
)


def correlate_block(correlator: Rounded, x: ndarray, block: Block) -> None:
    """``correlate`` for all rows of ``x``, from Python."""
    _correlate_rounded_rows(correlator, x, np.arange(len(x)), block)


@kernel
def _correlate_rounded_rows(correlator: Rounded, x: ndarray, rows: ndarray, block: Block) -> None:
    correlate(correlator, x, rows, block, 0)


def correlate_together(
    correlator: InPlace, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    """``correlate`` with the atoms divided among the threads, since a few rows wait for memory."""
    n_atoms = len(correlator.atoms)

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            correlate_span(correlator, x, rows, block.products, start, stop, pass_number)

    grain = atoms_per_span(n_atoms, threads.count())
    threads.share(work, n_atoms, grain, cost=_READING_COST * correlator.atoms.size)


def atoms_per_span(n_atoms: int, n_spans: int) -> int:
    """The length, in whole groups, of each of ``n_spans`` spans for ``correlate_span``."""
    return GROUP_ATOMS * math.ceil(n_atoms / (GROUP_ATOMS * n_spans))


@kernel
def correlate_span(
    correlator: InPlace,
    x: ndarray,
    rows: ndarray,
    out: ndarray,
    start: int,
    stop: int,
    pass_number: int,
) -> None:
    """``correlate`` for the atoms from ``start``, a multiple of ``GROUP_ATOMS``, to ``stop``."""
    atoms = correlator.atoms
    n_groups = (stop - start + GROUP_ATOMS - 1) // GROUP_ATOMS
    # Each pass starts where the last one ended, which is still in cache.
    backwards = pass_number % 2 == 1
    for turn in range(n_groups):
        group = n_groups - 1 - turn if backwards else turn
        first = start + GROUP_ATOMS * group
        products.correlate_four(x, rows, atoms, first, out)
        if pass_number == 0:
            for j in range(first, min(first + GROUP_ATOMS, stop)):
                correlator.scales[j] = inverse_length(atoms, j)

    scales = correlator.scales[start:stop]
    for i in range(len(rows)):
        row = out[i, start:]
        for j in range(len(scales)):
            row[j] *= scales[j]
        if stop == len(atoms):
            row[len(scales) :] = 0  # This is the padding.
