"""Products in 16-bit integers, which run at twice the speed, to rule out most atoms.

Rounding moves a product by at most a known amount. Every atom that could still be the best is
then scored in full precision, so the choice and the coefficients are those of plain OMP.
"""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import products, simd, threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.pursuit import energy, size_of
from cdl_lightning.kernels.simd import any_greater, fma, lanes, load, sizes, splat

# Rows are scaled to this length, so entries fit int16 and (Cauchy-Schwarz) products fit int32.
LENGTH = 32_000.0


def pays(atoms: ndarray, n_products: int, choices_per_product: int) -> bool:
    """Whether halving the products outweighs rounding the atoms, and checking each choice."""
    n_atoms, n_features = atoms.shape
    checking = choices_per_product * (0.3 * n_features + n_atoms / 8 + 100) + n_features
    worthwhile = n_products >= 128 and atoms.size / simd.BYTES > 1.5 * checking
    return simd.HAS_INTEGER_PAIRS and atoms.dtype == np.float32 and worthwhile


def slack(n_features: int) -> float:
    """The largest error of a screened product, over the row's norm: half a unit on each entry."""
    return 1.01 * math.sqrt(n_features) / LENGTH


def scratch(n_rows: int, n_features: int) -> ndarray:
    """Room for rounded rows; ``view(np.int32)`` pairs their entries for the product."""
    return np.zeros((n_rows, n_features + n_features % 2), np.int16)


def pack(atoms: ndarray) -> ndarray:
    rounded = scratch(*atoms.shape)

    def work(spans: threads.Spans) -> None:
        for start, stop in spans:
            round_rows(atoms, np.arange(start, stop), rounded)

    threads.share(work, len(atoms), -(-len(atoms) // threads.count()), cost=10 * atoms.size)
    return products.pack(rounded.view(np.int32))


@kernel
def round_rows(x: ndarray, rows: ndarray, out: ndarray) -> None:
    for i in rows:
        length = np.sqrt(energy(x, i))
        scale = np.float32(LENGTH / length if length > 1e-33 else 0)
        for f in range(x.shape[1]):
            out[i, f] = np.int32(np.rint(x[i, f] * scale))


@loop
def next_rival(
    scores: ndarray,
    i: int,
    start: int,
    bar: float,
    error: float,
    weights: ndarray,
    w: int,
    signed: bool,
) -> int:
    """The first atom from ``start`` on whose score could truly be above ``bar``; -1 if none.

    A score is off by at most ``error``, times its weight in row ``w`` if there are weights.
    """
    v, high, doubt = lanes(scores), splat(bar, scores), splat(error, scores)
    for column in range(start - start % v, scores.shape[1] - v, v):
        weight = load(weights, w, column) if len(weights) else splat(1, scores)
        if any_greater(fma(doubt, weight, sizes(load(scores, i, column), signed)), high):
            for j in range(max(column, start), column + v):
                own = error * (weights[w, j] if len(weights) else 1)
                if size_of(scores[i, j], signed) + own > bar:
                    return j
    return -1
