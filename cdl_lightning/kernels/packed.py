"""Packed codes: choosing them, and scanning them for the best rows.

A row's first byte is the number of its weight. Each slot then takes a field of bits, which is an
atom's number followed by a level's. Row k of ``fields`` holds slot k's first byte, the shift from
there, the field's mask, and the level's bits. A ``codec`` is the fields, levels and weights.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import Arrays, kernel, loop, scalar_kernel
from cdl_lightning.kernels.pursuit import strongest
from cdl_lightning.kernels.simd import any_greater, fma, lanes, load, multiply, splat, store

# A batch of queries fills this many vectors.
QUERY_VECTORS = 4


@kernel
def improve(
    left: ndarray, gram: ndarray, levels: ndarray, sweeps: int, atoms: ndarray, picks: ndarray
) -> None:
    """Give each slot in turn its best atom and level, while the others stay as they are.

    ``left`` holds the products of each row's residual with the atoms, as ``products.scratch``.
    """
    for i in range(len(atoms)):
        for turn in range(sweeps * atoms.shape[1]):
            k = turn % atoms.shape[1]
            _add_row(left, i, gram, atoms[i, k], levels[k, picks[i, k]])
            atom, pick = strongest(left, i, np.bool_(True))[0], 0
            for level in range(levels.shape[1]):
                if abs(levels[k, level] - left[i, atom]) < abs(levels[k, pick] - left[i, atom]):
                    pick = level
            atoms[i, k], picks[i, k] = atom, pick
            _add_row(left, i, gram, atoms[i, k], -levels[k, picks[i, k]])


@loop
def _add_row(left: ndarray, i: int, gram: ndarray, atom: int, value: float) -> None:
    for j in range(0, left.shape[1] - lanes(left), lanes(left)):
        store(left, i, j, fma(splat(value, left), load(gram, atom, j), load(left, i, j)))


@scalar_kernel
def scan_one(codes: ndarray, codec: Arrays, table: ndarray, first: int, best: Arrays) -> None:
    """``table`` has one query's products with the atoms, then with the mean."""
    (fields, _, weights), (scores, rows) = codec, best
    last = len(codes) - 1
    for i in range(0, len(codes), 4):  # Four rows' sums stay in registers.
        four = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a = b = c = d = table[-1]
        for k in range(len(fields)):
            a += _term(codes, four[0], k, codec, table)
            b += _term(codes, four[1], k, codec, table)
            c += _term(codes, four[2], k, codec, table)
            d += _term(codes, four[3], k, codec, table)
        for row in range(i, four[3] + 1):
            score = (a, b, c, d)[row - i] * weights[codes[np.uintp(row), 0]]
            if score > scores[0, 0]:
                _replace_worst(scores, rows, 0, score, first + row)


@loop
def _term(codes: ndarray, i: int, k: int, codec: Arrays, table: ndarray) -> float:
    atom, level = _slot(codes, i, k, codec)
    return table[atom] * level


@kernel
def scan_many(
    codes: ndarray, codec: Arrays, table: ndarray, work: ndarray, first: int, best: Arrays
) -> None:
    """The same with a column of ``table`` for each query. ``work[0]`` holds the scores to beat."""
    (fields, _, weights), (scores, rows) = codec, best
    v, mean = lanes(table), len(table) - 1
    for i in range(len(codes)):
        a, b = load(table, mean, 0), load(table, mean, v)
        c, d = load(table, mean, 2 * v), load(table, mean, 3 * v)
        for k in range(len(fields)):
            atom, level = _slot(codes, i, k, codec)
            value = splat(level, table)
            a, b = fma(value, load(table, atom, 0), a), fma(value, load(table, atom, v), b)
            c, d = fma(value, load(table, atom, 2 * v), c), fma(value, load(table, atom, 3 * v), d)
        weight, column = splat(weights[codes[i, 0]], table), 0
        for part in (a, b, c, d):
            if any_greater(multiply(part, weight), load(work, 0, column)):
                store(work, 1, column, multiply(part, weight))
                for query in range(column, column + v):
                    if work[1, query] > work[0, query]:
                        _replace_worst(scores, rows, query, work[1, query], first + i)
                        work[0, query] = scores[query, 0]
            column += v


@loop
def _slot(codes: ndarray, i: int, k: int, codec: Arrays) -> tuple[np.uintp, float]:
    """The atom and the value in slot k of row i."""
    fields, levels, _ = codec
    field, bits = _word(codes, i, fields[k, 0]) >> fields[k, 1] & fields[k, 2], fields[k, 3]
    return np.uintp(field >> bits), levels[k, np.uintp(field & (1 << bits) - 1)]


@loop
def _word(codes: ndarray, i: int, byte: int) -> np.uint32:
    """Four bytes from there on, which the compiler reads as one."""
    word = np.uint32(0)
    for place in range(4):
        word |= np.uint32(codes[np.uintp(i), np.uintp(byte + place)]) << np.uint32(8 * place)
    return word


@loop
def _replace_worst(scores: ndarray, rows: ndarray, query: int, score: float, row: int) -> None:
    """Replace the root of the query's heap, which is its lowest score and of those its last row."""
    at, size = 0, scores.shape[1]
    while 2 * at + 1 < size:
        child, other = 2 * at + 1, min(2 * at + 2, size - 1)
        rival = scores[query, other], -rows[query, other]
        if rival < (scores[query, child], -rows[query, child]):
            child = other
        if scores[query, child] >= score:
            break
        scores[query, at], rows[query, at], at = scores[query, child], rows[query, child], child
    scores[query, at], rows[query, at] = score, row
