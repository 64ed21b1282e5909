"""Inner products of signals with atoms, computed inside the kernels.

A BLAS call would pack the atoms again for every block of signals and send each result through
main memory. Here the atoms are packed once, and a block's products are used while in cache.
A few signals do not repay the packing, and read the atoms where they are.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import simd, threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.simd import (
    BYTES,
    Vector,
    aligned,
    fma,
    lanes,
    load,
    load_rest,
    splat,
    store,
)

Three = tuple[Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]

# Six rows by two vectors is twelve running sums, which with their operands fill 16 registers.
TILE_ROWS = 6
# Rows that share one pass over the atoms: a multiple of the tile's height and of its width.
BLOCK_ROWS = 96
# Features per pass, so that a panel of atoms and a block of rows stay in the L2 cache.
_DEPTH = 512
# The pursuit loops take four vectors at a time; zero atoms fill the last strip.
STRIP_VECTORS = 4


def padded(n_atoms: int, dtype: np.dtype) -> int:
    """Of a row of products. One spare vector keeps the rows in different cache sets."""
    strip = STRIP_VECTORS * BYTES // dtype.itemsize
    return -(-n_atoms // strip) * strip + BYTES // dtype.itemsize


def scratch(n_rows: int, n_atoms: int, dtype: np.dtype) -> ndarray:
    """Room for products."""
    height = -(-n_rows // TILE_ROWS) * TILE_ROWS
    return aligned((height, padded(n_atoms, dtype)), dtype)


def empty_panels(n_atoms: int, n_features: int, dtype: np.dtype) -> ndarray:
    width = 2 * BYTES // dtype.itemsize
    return aligned((-(-n_atoms // width), n_features * width), dtype)


def pack(atoms: ndarray) -> ndarray:
    """Transpose the atoms in panels two vectors wide, the order in which products read them."""
    panels = empty_panels(len(atoms), atoms.shape[1], atoms.dtype)

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            _pack(atoms, start, stop, panels)

    threads.share(work, len(panels), -(-len(panels) // threads.count()), cost=10 * atoms.size)
    return panels


def gram(atoms: ndarray, panels: ndarray) -> ndarray:
    """All inner products between atoms. Half are computed, and the rest mirrored.

    For pairs of int16 they are float32.
    """
    n_atoms = len(atoms)
    out = scratch(n_atoms, n_atoms, np.dtype(f"f{atoms.itemsize}"))
    width = 2 * BYTES // atoms.itemsize

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            correlate(atoms, np.arange(start, stop), panels, start // width, out[start:])
            _mirror(out, start, stop, n_atoms)

    threads.share(work, n_atoms, BLOCK_ROWS, cost=n_atoms * atoms.size / 2)
    return out


@kernel
def correlate(x: ndarray, rows: ndarray, panels: ndarray, first_panel: int, out: ndarray) -> None:
    """``out[i, j] = x[rows[i]] @ atoms[j]``, for the atoms from ``first_panel`` on.

    ``x`` and ``panels`` may both hold pairs of int16; ``out`` is then of float32.
    """
    for begin in range(0, x.shape[1], _DEPTH):
        end = min(begin + _DEPTH, x.shape[1])
        for panel in range(first_panel, len(panels)):
            for i in range(0, len(rows), TILE_ROWS):
                _tile(x, rows, i, panels, panel, begin, end, out)
    for i in range(len(rows)):  # The rest of the last strip.
        for column in range(2 * lanes(out) * len(panels), out.shape[1], lanes(out)):
            store(out, i, column, splat(0, out))


@loop
def _tile(
    x: ndarray, rows: ndarray, i: int, panels: ndarray, p: int, begin: int, end: int, out: ndarray
) -> None:
    v, last = lanes(x), len(rows) - 1
    # A short last tile repeats its final row. Unsigned indices spare numba's test for negatives.
    r0, r1 = np.uintp(rows[i]), np.uintp(rows[min(i + 1, last)])
    r2, r3 = np.uintp(rows[min(i + 2, last)]), np.uintp(rows[min(i + 3, last)])
    r4, r5 = np.uintp(rows[min(i + 4, last)]), np.uintp(rows[min(i + 5, last)])
    a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat(0, x)
    for feature in range(begin, end):
        f = np.uintp(feature)
        left, right = load(panels, p, 2 * v * feature), load(panels, p, 2 * v * feature + v)
        x0, x1, x2 = splat(x[r0, f], x), splat(x[r1, f], x), splat(x[r2, f], x)
        a0, b0 = fma(x0, left, a0), fma(x0, right, b0)
        a1, b1 = fma(x1, left, a1), fma(x1, right, b1)
        a2, b2 = fma(x2, left, a2), fma(x2, right, b2)
        x3, x4, x5 = splat(x[r3, f], x), splat(x[r4, f], x), splat(x[r5, f], x)
        a3, b3 = fma(x3, left, a3), fma(x3, right, b3)
        a4, b4 = fma(x4, left, a4), fma(x4, right, b4)
        a5, b5 = fma(x5, left, a5), fma(x5, right, b5)
    _deposit(out, i, 2 * v * p, a0, b0, begin)
    _deposit(out, i + 1, 2 * v * p, a1, b1, begin)
    _deposit(out, i + 2, 2 * v * p, a2, b2, begin)
    _deposit(out, i + 3, 2 * v * p, a3, b3, begin)
    _deposit(out, i + 4, 2 * v * p, a4, b4, begin)
    _deposit(out, i + 5, 2 * v * p, a5, b5, begin)


@loop
def _deposit(out: ndarray, i: int, column: int, left: Vector, right: Vector, begin: int) -> None:
    first = simd.as_float(left)
    second = simd.as_float(right)
    if begin:
        first = simd.add(first, load(out, i, column))
        second = simd.add(second, load(out, i, column + lanes(out)))
    store(out, i, column, first)
    store(out, i, column + lanes(out), second)


@kernel
def _pack(atoms: ndarray, start: int, stop: int, panels: ndarray) -> None:
    width = 2 * lanes(atoms)
    for p in range(start, stop):
        fill_panel(panels, p, atoms[p * width : (p + 1) * width])


@loop
def fill_panel(panels: ndarray, p: int, atoms: ndarray) -> None:
    """Panel ``p`` becomes the transpose of these atoms, and zeros if they are too few."""
    width = 2 * lanes(panels)
    for f in range(atoms.shape[1]):
        for lane in range(len(atoms)):
            panels[p, np.uintp(f * width + lane)] = atoms[lane, f]
        for lane in range(len(atoms), width):
            panels[p, np.uintp(f * width + lane)] = 0


@kernel
def _mirror(out: ndarray, start: int, stop: int, n_atoms: int) -> None:
    for j in range(stop, n_atoms):
        for i in range(start, stop):
            out[np.uintp(j), np.uintp(i)] = out[np.uintp(i), np.uintp(j)]


@loop
def correlate_four(x: ndarray, rows: ndarray, atoms: ndarray, first: int, out: ndarray) -> None:
    """``out[i, j] = x[rows[i]] @ atoms[j]`` for four atoms from ``first`` on, which are not packed.

    The last atom stands in for any beyond it.
    """
    i = 0
    while i + 1 < len(rows):
        _three_rows(x, rows, i, atoms, first, out)
        i += 3
    if i < len(rows):
        _one_row(x, rows, i, atoms, first, out)


@loop
def _one_row(x: ndarray, rows: ndarray, i: int, atoms: ndarray, first: int, out: ndarray) -> None:
    whole = x.shape[1] - x.shape[1] % lanes(x)
    sums = four_zeros(x)
    for f in range(0, whole, lanes(x)):
        sums = fma_four(load(x, rows[i], f), _four_atoms(atoms, first, f), sums)
    if whole < x.shape[1]:
        sums = fma_four(load_rest(x, rows[i], whole), _four_rests(atoms, first, whole), sums)
    simd.store_sums(out, i, first, sums)


@loop
def _three_rows(
    x: ndarray, rows: ndarray, i: int, atoms: ndarray, first: int, out: ndarray
) -> None:
    last = min(i + 2, len(rows) - 1)  # Of two rows, the second is taken twice.
    whole = x.shape[1] - x.shape[1] % lanes(x)
    zero = splat(0, x)
    a = b = c = d = (zero, zero, zero)
    last_atom = len(atoms) - 1
    # Twelve sums, three rows and one atom at a time fill 16 registers.
    for f in range(0, whole, lanes(x)):
        parts = load(x, rows[i], f), load(x, rows[i + 1], f), load(x, rows[last], f)
        a = _fma_three(load(atoms, first, f), parts, a)
        b = _fma_three(load(atoms, min(first + 1, last_atom), f), parts, b)
        c = _fma_three(load(atoms, min(first + 2, last_atom), f), parts, c)
        d = _fma_three(load(atoms, min(first + 3, last_atom), f), parts, d)
    top = a[0], b[0], c[0], d[0]
    middle = a[1], b[1], c[1], d[1]
    bottom = a[2], b[2], c[2], d[2]
    if whole < x.shape[1]:
        rests = _four_rests(atoms, first, whole)
        top = fma_four(load_rest(x, rows[i], whole), rests, top)
        middle = fma_four(load_rest(x, rows[i + 1], whole), rests, middle)
        bottom = fma_four(load_rest(x, rows[last], whole), rests, bottom)
    simd.store_sums(out, i, first, top)
    simd.store_sums(out, i + 1, first, middle)
    simd.store_sums(out, last, first, bottom)


@loop
def _fma_three(weight: Vector, parts: Three, sums: Three) -> Three:
    return (
        fma(weight, parts[0], sums[0]),
        fma(weight, parts[1], sums[1]),
        fma(weight, parts[2], sums[2]),
    )


@loop
def _four_atoms(atoms: ndarray, first: int, feature: int) -> Four:
    last = len(atoms) - 1
    return (
        load(atoms, first, feature),
        load(atoms, min(first + 1, last), feature),
        load(atoms, min(first + 2, last), feature),
        load(atoms, min(first + 3, last), feature),
    )


@loop
def _four_rests(atoms: ndarray, first: int, feature: int) -> Four:
    last = len(atoms) - 1
    return (
        load_rest(atoms, first, feature),
        load_rest(atoms, min(first + 1, last), feature),
        load_rest(atoms, min(first + 2, last), feature),
        load_rest(atoms, min(first + 3, last), feature),
    )


@loop
def four_zeros(like: ndarray) -> Four:
    zero = splat(0, like)
    return zero, zero, zero, zero


@loop
def load_strip(array: ndarray, row: int, column: int) -> Four:
    """Four consecutive vectors."""
    v = lanes(array)
    return (
        load(array, row, column),
        load(array, row, column + v),
        load(array, row, column + 2 * v),
        load(array, row, column + 3 * v),
    )


@loop
def fma_four(weight: Vector, parts: Four, sums: Four) -> Four:
    """``weight * parts + sums``. Four sums hide the latency of a multiply-add."""
    return (
        fma(weight, parts[0], sums[0]),
        fma(weight, parts[1], sums[1]),
        fma(weight, parts[2], sums[2]),
        fma(weight, parts[3], sums[3]),
    )
