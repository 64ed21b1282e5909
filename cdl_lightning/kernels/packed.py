"""Packed codes for search: improving them, and scanning them for a query's best rows.

A row's first byte is the number of its weight. Each slot then takes a field of bits, whose high
bits are an atom's number and whose low bits are a level's. A row's score for a query q is

    weight * (q . mean + sum over slots of level * (q . atom))
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel, loop, scalar_kernel
from cdl_lightning.kernels.scoring import strongest
from cdl_lightning.kernels.simd import any_greater, fma, lanes, load, multiply, splat, store
from cdl_lightning.kernels.strips import STRIP_VECTORS, fma_four, load_strip

# A batch of queries fills one strip.
QUERY_VECTORS = STRIP_VECTORS

# The columns of ``Layout.fields``.
_FIRST_BYTE = 0
_SHIFT = 1
_MASK = 2
_LEVEL_BITS = 3
# The rows of the work array of ``scan_many``.
_TO_BEAT = 0
_ROW_SCORES = 1


class Layout(NamedTuple):
    """How to read a packed row."""

    fields: ndarray
    """(slots, 4): the field's first byte, its shift from there, its mask, and its level's bits."""
    levels: ndarray
    """(slots, levels): the values that a slot can have."""
    weights: ndarray
    """The weight that each first byte stands for."""


class Heaps(NamedTuple):
    """The best rows so far, as (queries, k). Each query's heap has its worst row at the root."""

    scores: ndarray
    rows: ndarray


@kernel
def improve(
    products: ndarray,
    gram: ndarray,
    levels: ndarray,
    atom_indices: ndarray,
    level_indices: ndarray,
) -> None:
    """Give each slot in turn its best atom and level, while the other slots stay as they are.

    Args:
        products: The products of each row's residual with the atoms, padded. They are spoilt.
        gram: The atoms' Gram matrix, padded alike.
        levels: (slots, levels): the values that a slot can have.
        atom_indices: (rows, slots), changed in place.
        level_indices: (rows, slots), changed in place.
    """
    n_rows, n_slots = atom_indices.shape
    for i in range(n_rows):
        # A slot's new content leaves the residual in the same pass that puts the next one's back.
        atom = atom_indices[i, 0]
        value = levels.dtype.type(0)
        for k in range(n_slots):
            old_value = levels[k, level_indices[i, k]]
            _add_two_atoms(products, i, gram, (atom, atom_indices[i, k]), (-value, old_value))

            atom, _ = strongest(products, i, np.bool_(True))
            ideal_value = products[i, atom]
            nearest = 0
            for level in range(levels.shape[1]):
                if abs(levels[k, level] - ideal_value) < abs(levels[k, nearest] - ideal_value):
                    nearest = level

            atom_indices[i, k] = atom
            level_indices[i, k] = nearest
            value = levels[k, nearest]


@loop
def _add_two_atoms(
    products: ndarray, i: int, gram: ndarray, atoms: tuple[int, int], values: tuple[float, float]
) -> None:
    """``products[i] += values @ gram[atoms]``, as when the residual gains those atoms."""
    first = splat(values[0], products)
    second = splat(values[1], products)
    for j in range(0, products.shape[1] - lanes(products), lanes(products)):
        with_first = fma(first, load(gram, atoms[0], j), load(products, i, j))
        store(products, i, j, fma(second, load(gram, atoms[1], j), with_first))


@scalar_kernel
def scan_one(codes: ndarray, layout: Layout, table: ndarray, first_row: int, heaps: Heaps) -> None:
    """Score packed rows for one query, and enter the best in its heap.

    Args:
        codes: (rows, bytes).
        layout: How a code is unpacked.
        table: The query's products with the atoms, and then with the mean.
        first_row: The number under which ``codes[0]`` enters the heap.
        heaps: The best rows so far, which it updates.
    """
    last = len(codes) - 1
    # The sums of four rows stay in registers. A short last group repeats its final row.
    for i in range(0, len(codes), 4):
        rows = (i, min(i + 1, last), min(i + 2, last), min(i + 3, last))
        sum0 = sum1 = sum2 = sum3 = table[-1]
        for k in range(len(layout.fields)):
            sum0 += _slot_score(codes, rows[0], k, layout, table)
            sum1 += _slot_score(codes, rows[1], k, layout, table)
            sum2 += _slot_score(codes, rows[2], k, layout, table)
            sum3 += _slot_score(codes, rows[3], k, layout, table)

        sums = (sum0, sum1, sum2, sum3)
        for row in range(i, rows[3] + 1):
            score = sums[row - i] * layout.weights[codes[np.uintp(row), 0]]
            if score > heaps.scores[0, 0]:
                _replace_worst(heaps, np.intp(0), score, first_row + row)


@loop
def _slot_score(codes: ndarray, i: int, k: int, layout: Layout, table: ndarray) -> float:
    atom, level = _read_slot(codes, i, k, layout)
    return table[atom] * level


@kernel
def scan_many(
    codes: ndarray,
    layout: Layout,
    table: ndarray,
    work: ndarray,
    first_row: int,
    heaps: Heaps,
) -> None:
    """``scan_one`` for a batch of queries, each of which has a column of ``table``.

    ``work`` is (2, queries). Its first row has the scores to beat, and infinity in unused columns.
    """
    n_lanes = lanes(table)
    first_query = np.intp(0)
    for i in range(len(codes)):
        sums = load_strip(table, len(table) - 1, first_query)
        for k in range(len(layout.fields)):
            atom, level = _read_slot(codes, i, k, layout)
            sums = fma_four(splat(level, table), load_strip(table, atom, first_query), sums)

        weight = splat(layout.weights[codes[i, 0]], table)
        column = 0
        for unweighted_scores in sums:
            scores = multiply(unweighted_scores, weight)
            if any_greater(scores, load(work, _TO_BEAT, column)):
                store(work, _ROW_SCORES, column, scores)
                for query in range(column, column + n_lanes):
                    if work[_ROW_SCORES, query] > work[_TO_BEAT, query]:
                        _replace_worst(heaps, query, work[_ROW_SCORES, query], first_row + i)
                        work[_TO_BEAT, query] = heaps.scores[query, 0]
            column += n_lanes


@loop
def _read_slot(codes: ndarray, i: int, k: int, layout: Layout) -> tuple[np.uintp, float]:
    """The atom and the level in slot k of row i."""
    fields = layout.fields
    word = _read_word(codes, i, fields[k, _FIRST_BYTE])
    field = (word >> fields[k, _SHIFT]) & fields[k, _MASK]
    level_bits = fields[k, _LEVEL_BITS]
    level_index = field & ((1 << level_bits) - 1)
    return np.uintp(field >> level_bits), layout.levels[k, np.uintp(level_index)]


@loop
def _read_word(codes: ndarray, i: int, first_byte: int) -> np.uint32:
    """Four bytes of row i as a little-endian integer. The compiler makes this one load."""
    word = np.uint32(0)
    for offset in range(4):
        byte = codes[np.uintp(i), np.uintp(first_byte + offset)]
        word |= np.uint32(byte) << np.uint32(8 * offset)
    return word


@loop
def _replace_worst(heaps: Heaps, query: int, score: float, row: int) -> None:
    """Put the row at the root of the query's heap, and sift it down.

    Of two rows with one score, the later is the worse. The new row is later than all in the heap.
    """
    scores, rows = heaps
    size = scores.shape[1]
    parent = 0
    while 2 * parent + 1 < size:
        first_child = 2 * parent + 1
        second_child = min(2 * parent + 2, size - 1)
        first_rank = (scores[query, first_child], -rows[query, first_child])
        second_rank = (scores[query, second_child], -rows[query, second_child])
        worse_child = second_child if second_rank < first_rank else first_child
        if scores[query, worse_child] >= score:
            break
        scores[query, parent] = scores[query, worse_child]
        rows[query, parent] = rows[query, worse_child]
        parent = worse_child
    scores[query, parent] = score
    rows[query, parent] = row
