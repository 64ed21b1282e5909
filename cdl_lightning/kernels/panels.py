"""Packs the atoms in the order in which ``products.correlate`` reads them.

A panel holds as many atoms as fill two vectors, transposed: the first feature of each, then the
second feature of each, and so on. Zero atoms fill the last panel. The atoms can be scaled to unit
length, or also rounded, in the same pass.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import threads
from cdl_lightning.kernels.jit import by_class, kernel, loop
from cdl_lightning.kernels.rowwise import inverse_length
from cdl_lightning.kernels.simd import BYTES, aligned, lanes

PANEL_VECTORS = 2
PANEL_BYTES = PANEL_VECTORS * BYTES
# Rows are rounded at this length, so entries fit int16, and by Cauchy-Schwarz products fit int32.
ROUNDED_LENGTH = 32_000.0
# The time to pack one number, in multiply-adds. It only decides how many threads take part.
_COPYING_COST = 10
_SCALING_COST = 20


class AsGiven(NamedTuple):
    """Atoms to be packed as they are."""

    atoms: ndarray


class AtUnitLength(NamedTuple):
    """Atoms to be packed at unit length. ``scales`` receives one over each one's length."""

    atoms: ndarray
    scales: ndarray


class AsInt16(NamedTuple):
    """Atoms to be packed at ``ROUNDED_LENGTH``, with two features in each int32.

    ``scales`` receives one over each one's length.
    """

    atoms: ndarray
    scales: ndarray


Source = AsGiven | AtUnitLength | AsInt16


def pack_panels(source: Source) -> ndarray:
    """The source's atoms as an array with one panel in each row."""
    n_atoms, depth = source.atoms.shape
    dtype = source.atoms.dtype
    if isinstance(source, AsInt16):
        depth = n_pairs(depth)
        dtype = np.dtype(np.int32)
    width = PANEL_BYTES // dtype.itemsize
    n_panels = math.ceil(n_atoms / width)
    panels = aligned((n_panels, depth * width), dtype)

    def work(spans: threads.Spans) -> None:
        buffer = np.zeros((width, depth), dtype)
        for start, stop in spans:
            _fill_panels(source, start, stop, buffer, panels)

    cost_per_number = _COPYING_COST if isinstance(source, AsGiven) else _SCALING_COST
    grain = math.ceil(n_panels / threads.count())
    threads.share(work, n_panels, grain, cost=cost_per_number * source.atoms.size)
    return panels


def n_pairs(n_numbers: int) -> int:
    """How many int32 it takes to hold so many int16."""
    return (n_numbers + 1) // 2


@loop
def round_row(x: ndarray, i: int, scale: float, pairs: ndarray, k: int) -> None:
    """Round ``x[i] * scale * ROUNDED_LENGTH`` to int16, and write it in ``pairs[k]``."""
    entries = pairs[k].view(np.int16)
    for f in range(x.shape[1]):
        # The two factors stay apart, because their product could overflow.
        entries[f] = np.int32(np.rint(x[i, f] * scale * np.float32(ROUNDED_LENGTH)))


@kernel
def _fill_panels(source: Source, start: int, stop: int, buffer: ndarray, panels: ndarray) -> None:
    """Fill ``panels[start:stop]``. ``buffer`` has a row for each atom of one panel."""
    for panel in range(start, stop):
        first = panel * len(buffer)
        count = min(len(buffer), len(source.atoms) - first)
        _fill_panel(source, first, buffer[:count], panels[panel])


def _fill_as_given(source: AsGiven, first: int, buffer: ndarray, panel: ndarray) -> None:
    _transpose(source.atoms[first : first + len(buffer)], panel)


def _fill_at_unit_length(source: AtUnitLength, first: int, buffer: ndarray, panel: ndarray) -> None:
    for k in range(len(buffer)):
        atom = first + k
        source.scales[atom] = inverse_length(source.atoms, atom)
        scale = source.scales[atom]
        for f in range(buffer.shape[1]):
            buffer[k, f] = source.atoms[atom, f] * scale
    _transpose(buffer, panel)


def _fill_as_int16(source: AsInt16, first: int, buffer: ndarray, panel: ndarray) -> None:
    for k in range(len(buffer)):
        atom = first + k
        source.scales[atom] = inverse_length(source.atoms, atom)
        round_row(source.atoms, atom, source.scales[atom], buffer, k)
    _transpose(buffer, panel)


# Fills one panel with as many atoms from ``first`` on as ``buffer`` has rows.
_fill_panel = by_class(
    {AsGiven: _fill_as_given, AtUnitLength: _fill_at_unit_length, AsInt16: _fill_as_int16}
)


@loop
def _transpose(atoms: ndarray, panel: ndarray) -> None:
    """Write the atoms in the panel, feature by feature, and zeros where they are too few."""
    width = PANEL_VECTORS * lanes(panel)
    for f in range(atoms.shape[1]):
        for lane in range(len(atoms)):
            panel[np.uintp(f * width + lane)] = atoms[lane, f]
        for lane in range(len(atoms), width):
            panel[np.uintp(f * width + lane)] = 0
