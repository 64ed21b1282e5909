"""Inner products of signals with atoms, computed inside the kernels.

A BLAS call would pack the atoms again for every block of signals and send each result through
main memory. Here the atoms are packed once, and ``correlate`` forms a block's products, which are
used while in cache. A few signals do not repay the packing, so ``correlate_four`` reads the atoms
where they are.
"""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import simd, threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.panels import PANEL_BYTES, PANEL_VECTORS, AsGiven, pack_panels
from cdl_lightning.kernels.simd import Vector, aligned, fma, lanes, load, load_tail, splat, store
from cdl_lightning.kernels.strips import FourVectors, fma_four, four_zeros, padded_width

TwoVectors = tuple[Vector, Vector]
ThreeVectors = tuple[Vector, Vector, Vector]

# Six rows by two vectors is twelve running sums, which with their operands fill 16 registers.
TILE_ROWS = 6
# Rows that share one pass over the atoms: a multiple of the tile's height and of its width.
BLOCK_ROWS = 96
# The atoms that ``correlate_four`` takes at a time.
GROUP_ATOMS = 4
# With so many features in a pass, a panel of atoms and a block of rows stay in the L2 cache.
_FEATURES_PER_PASS = 512


def scratch(n_rows: int, n_atoms: int, dtype: np.dtype) -> ndarray:
    """An empty array for the products of rows with atoms, padded to whole tiles and strips."""
    height = TILE_ROWS * math.ceil(n_rows / TILE_ROWS)
    return aligned((height, padded_width(n_atoms, dtype)), dtype)


def rows_per_block(n_rows: int, max_rows: int) -> int:
    """A block size in whole tiles, up to about ``max_rows``, that the threads share evenly."""
    blocks_per_thread = math.ceil(n_rows / (max(max_rows, 1) * threads.count()))
    n_blocks = max(blocks_per_thread * threads.count(), 1)
    tiles_per_block = math.ceil(n_rows / (TILE_ROWS * n_blocks))
    return TILE_ROWS * max(tiles_per_block, 1)


def pack(atoms: ndarray) -> ndarray:
    """The atoms as they are, in the panels that ``correlate`` and ``gram`` take."""
    return pack_panels(AsGiven(atoms))


def gram(atoms: ndarray, panels: ndarray) -> ndarray:
    """All inner products between the atoms, padded as in ``scratch``.

    The upper triangle is computed, and then mirrored. Pairs of int16 give float32.
    """
    n_atoms = len(atoms)
    out = scratch(n_atoms, n_atoms, np.dtype(f"f{atoms.itemsize}"))
    atoms_per_panel = PANEL_BYTES // atoms.itemsize

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            correlate(atoms, np.arange(start, stop), panels, start // atoms_per_panel, out[start:])
            _mirror(out, start, stop, n_atoms)

    threads.share(work, n_atoms, BLOCK_ROWS, cost=n_atoms * atoms.size / 2)
    return out


@kernel
def _mirror(matrix: ndarray, start: int, stop: int, n_atoms: int) -> None:
    """``matrix[stop:n_atoms, start:stop] = matrix[start:stop, stop:n_atoms].T``."""
    for j in range(stop, n_atoms):
        for i in range(start, stop):
            matrix[np.uintp(j), np.uintp(i)] = matrix[np.uintp(i), np.uintp(j)]


@kernel
def correlate(x: ndarray, rows: ndarray, panels: ndarray, first_panel: int, out: ndarray) -> None:
    """``out[i, j] = x[rows[i]] @ atoms[j]``, for the packed atoms from ``first_panel`` on.

    ``out`` comes from ``scratch``, and its padding is set to zero. If ``x`` and ``panels`` both
    hold pairs of int16, it is of float32.
    """
    for start in range(0, x.shape[1], _FEATURES_PER_PASS):
        stop = min(start + _FEATURES_PER_PASS, x.shape[1])
        for panel in range(first_panel, len(panels)):
            for i in range(0, len(rows), TILE_ROWS):
                _correlate_tile(x, rows, i, panels, panel, start, stop, out)

    n_packed = PANEL_VECTORS * lanes(out) * len(panels)
    for i in range(len(rows)):
        for column in range(n_packed, out.shape[1], lanes(out)):
            store(out, i, column, splat(0, out))


@loop
def _correlate_tile(
    x: ndarray,
    rows: ndarray,
    i: int,
    panels: ndarray,
    panel: int,
    start: int,
    stop: int,
    out: ndarray,
) -> None:
    """Multiply ``x[rows[i : i + 6]]`` with one panel, over the features from ``start`` to ``stop``.

    The six rows are written out, so that their sums stay in registers.
    """
    width = PANEL_VECTORS * lanes(x)
    last = len(rows) - 1  # A short last tile repeats its final row.
    row0 = np.uintp(rows[i])
    row1 = np.uintp(rows[min(i + 1, last)])
    row2 = np.uintp(rows[min(i + 2, last)])
    row3 = np.uintp(rows[min(i + 3, last)])
    row4 = np.uintp(rows[min(i + 4, last)])
    row5 = np.uintp(rows[min(i + 5, last)])

    sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = (splat(0, x), splat(0, x))
    for feature in range(start, stop):
        f = np.uintp(feature)
        offset = width * feature
        atoms = (load(panels, panel, offset), load(panels, panel, offset + lanes(x)))
        sums0 = _fma_two(splat(x[row0, f], x), atoms, sums0)
        sums1 = _fma_two(splat(x[row1, f], x), atoms, sums1)
        sums2 = _fma_two(splat(x[row2, f], x), atoms, sums2)
        sums3 = _fma_two(splat(x[row3, f], x), atoms, sums3)
        sums4 = _fma_two(splat(x[row4, f], x), atoms, sums4)
        sums5 = _fma_two(splat(x[row5, f], x), atoms, sums5)

    column = width * panel
    accumulates = start != 0
    _store_two(out, i, column, sums0, accumulates)
    _store_two(out, i + 1, column, sums1, accumulates)
    _store_two(out, i + 2, column, sums2, accumulates)
    _store_two(out, i + 3, column, sums3, accumulates)
    _store_two(out, i + 4, column, sums4, accumulates)
    _store_two(out, i + 5, column, sums5, accumulates)


@loop
def _fma_two(weight: Vector, vectors: TwoVectors, sums: TwoVectors) -> TwoVectors:
    """``weight * vectors + sums``."""
    return fma(weight, vectors[0], sums[0]), fma(weight, vectors[1], sums[1])


@loop
def _store_two(out: ndarray, i: int, column: int, sums: TwoVectors, accumulates: bool) -> None:
    """Write the sums from ``out[i, column]`` on, or add them there if ``accumulates``."""
    first = simd.as_float(sums[0])
    second = simd.as_float(sums[1])
    if accumulates:
        first = simd.add(first, load(out, i, column))
        second = simd.add(second, load(out, i, column + lanes(out)))
    store(out, i, column, first)
    store(out, i, column + lanes(out), second)


@loop
def correlate_four(x: ndarray, rows: ndarray, atoms: ndarray, first: int, out: ndarray) -> None:
    """``out[i, j] = x[rows[i]] @ atoms[j]`` for four atoms from ``first`` on, which are not packed.

    The last atom stands in for any beyond it.
    """
    i = 0
    while i + 1 < len(rows):
        _correlate_three_rows(x, rows, i, atoms, first, out)
        i += 3
    if i < len(rows):
        _correlate_one_row(x, rows, i, atoms, first, out)


@loop
def _correlate_one_row(
    x: ndarray, rows: ndarray, i: int, atoms: ndarray, first: int, out: ndarray
) -> None:
    """``correlate_four`` for ``rows[i]``."""
    tail = x.shape[1] - x.shape[1] % lanes(x)  # The first feature after the whole vectors.
    sums = four_zeros(x)
    for f in range(0, tail, lanes(x)):
        sums = fma_four(load(x, rows[i], f), _load_four_atoms(atoms, first, f), sums)
    if tail < x.shape[1]:
        sums = fma_four(load_tail(x, rows[i], tail), _load_four_tails(atoms, first, tail), sums)
    simd.store_sums(out, i, first, sums)


@loop
def _correlate_three_rows(
    x: ndarray, rows: ndarray, i: int, atoms: ndarray, first: int, out: ndarray
) -> None:
    """``correlate_four`` for ``rows[i : i + 3]``. If those are two, the second is taken twice."""
    last = min(i + 2, len(rows) - 1)
    last_atom = len(atoms) - 1
    tail = x.shape[1] - x.shape[1] % lanes(x)  # The first feature after the whole vectors.

    # Twelve sums, three rows and one atom at a time fill 16 registers.
    zero = splat(0, x)
    atom0 = atom1 = atom2 = atom3 = (zero, zero, zero)
    for f in range(0, tail, lanes(x)):
        signals = (load(x, rows[i], f), load(x, rows[i + 1], f), load(x, rows[last], f))
        atom0 = _fma_three(load(atoms, first, f), signals, atom0)
        atom1 = _fma_three(load(atoms, min(first + 1, last_atom), f), signals, atom1)
        atom2 = _fma_three(load(atoms, min(first + 2, last_atom), f), signals, atom2)
        atom3 = _fma_three(load(atoms, min(first + 3, last_atom), f), signals, atom3)

    # From here on the sums are grouped by row, and not by atom.
    row0 = (atom0[0], atom1[0], atom2[0], atom3[0])
    row1 = (atom0[1], atom1[1], atom2[1], atom3[1])
    row2 = (atom0[2], atom1[2], atom2[2], atom3[2])
    if tail < x.shape[1]:
        atom_tails = _load_four_tails(atoms, first, tail)
        row0 = fma_four(load_tail(x, rows[i], tail), atom_tails, row0)
        row1 = fma_four(load_tail(x, rows[i + 1], tail), atom_tails, row1)
        row2 = fma_four(load_tail(x, rows[last], tail), atom_tails, row2)
    simd.store_sums(out, i, first, row0)
    simd.store_sums(out, i + 1, first, row1)
    simd.store_sums(out, last, first, row2)


@loop
def _fma_three(weight: Vector, vectors: ThreeVectors, sums: ThreeVectors) -> ThreeVectors:
    """``weight * vectors + sums``."""
    return (
        fma(weight, vectors[0], sums[0]),
        fma(weight, vectors[1], sums[1]),
        fma(weight, vectors[2], sums[2]),
    )


@loop
def _load_four_atoms(atoms: ndarray, first: int, feature: int) -> FourVectors:
    """One vector, from ``feature`` on, of each of four atoms. The last atom may be repeated."""
    last = len(atoms) - 1
    return (
        load(atoms, first, feature),
        load(atoms, min(first + 1, last), feature),
        load(atoms, min(first + 2, last), feature),
        load(atoms, min(first + 3, last), feature),
    )


@loop
def _load_four_tails(atoms: ndarray, first: int, feature: int) -> FourVectors:
    """``_load_four_atoms`` where less than a whole vector of features remains."""
    last = len(atoms) - 1
    return (
        load_tail(atoms, first, feature),
        load_tail(atoms, min(first + 1, last), feature),
        load_tail(atoms, min(first + 2, last), feature),
        load_tail(atoms, min(first + 3, last), feature),
    )
