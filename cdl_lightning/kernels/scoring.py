"""Finding the atoms with the highest scores in a padded row of inner products.

An atom's score is the absolute value of its product if codes are ``signed``, and otherwise the
product itself.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import simd
from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.simd import Vector, abs_if, if_greater, lanes, load, splat, store
from cdl_lightning.kernels.strips import STRIP_VECTORS

_BEYOND_ALL_COLUMNS = 2.0**30


@loop
def score_of(product: float, signed: bool) -> float:
    return abs(product) if signed else product


@loop
def strongest(products: ndarray, i: int, signed: bool) -> tuple[int, float]:
    """The column with the highest score in ``products[i]``, and that score.

    If the score is 0, the column may lie in the padding.
    """
    n_lanes = lanes(products)
    best_scores = splat(0.0, products)
    best_columns = splat(0.0, products)
    for column in range(0, products.shape[1] - n_lanes, STRIP_VECTORS * n_lanes):
        strip_best = abs_if(load(products, i, column), signed)
        for vector in range(1, STRIP_VECTORS):
            scores = abs_if(load(products, i, column + vector * n_lanes), signed)
            strip_best = simd.maximum(scores, strip_best)
        best_scores, best_columns = update_argmax(best_scores, best_columns, strip_best, column)
    return finish_strip_argmax(products, i, best_scores, best_columns, signed)


@loop
def update_argmax(
    best_scores: Vector, best_columns: Vector, scores: Vector, column: int
) -> tuple[Vector, Vector]:
    """Take the ``scores`` that start at ``column`` into an argmax that runs in each lane.

    A lane keeps its best score, and the column at which the vector with that score started.
    """
    columns = if_greater(scores, best_scores, splat(column, best_columns), best_columns)
    return simd.maximum(scores, best_scores), columns


@loop
def finish_argmax(best_scores: Vector, best_columns: Vector) -> tuple[int, float]:
    """Combine the lanes of ``update_argmax`` into the first best column and its score."""
    top_score = simd.largest(best_scores)
    columns = simd.add(best_columns, simd.ramp(best_scores))
    excluded = splat(_BEYOND_ALL_COLUMNS, best_scores)
    top_columns = if_greater(splat(top_score, best_scores), best_scores, excluded, columns)
    return int(simd.smallest(top_columns)), top_score


@loop
def finish_strip_argmax(
    products: ndarray, i: int, best_scores: Vector, best_columns: Vector, signed: bool
) -> tuple[int, float]:
    """``finish_argmax`` for lanes that were updated once a strip, which is a quarter of the work.

    A strip is four SIMD vectors of products, and a lane is one position in such a vector. The
    lanes know only the best strip, so this looks up which of its vectors has the score. It goes
    backwards, so that the first of equal scores wins.
    """
    first_candidate, top_score = finish_argmax(best_scores, best_columns)
    top_column = first_candidate
    for vector in range(STRIP_VECTORS - 1, -1, -1):
        candidate = first_candidate + vector * lanes(products)
        if score_of(products[i, np.uintp(candidate)], signed) == top_score:
            top_column = candidate
    return top_column, top_score


@loop
def atoms_at_least(scores: ndarray, i: int, threshold: float, n_atoms: int, out: ndarray) -> int:
    """List in ``out`` the atoms whose ``scores[i]`` reach the threshold, and count them."""
    n_lanes = lanes(scores)
    thresholds = splat(threshold, scores)
    count = 0
    for column in range(0, n_atoms, STRIP_VECTORS * n_lanes):
        bits = 0  # One for each atom of the strip.
        for vector in range(STRIP_VECTORS):
            offset = vector * n_lanes
            bits |= simd.lanes_at_least(load(scores, i, column + offset), thresholds) << offset
        while bits:
            out[count] = column + simd.lowest_bit(bits)
            if out[count] < n_atoms:  # The padding can reach the threshold too.
                count += 1
            bits &= bits - 1  # This clears the lowest bit.
    return count


@loop
def bound_scores(
    products: ndarray,
    position: int,
    slack: float,
    weights: ndarray,
    i: int,
    signed: bool,
    group_bounds: ndarray,
) -> None:
    """Replace ``products[position]``, which are off by up to ``slack``, by bounds on the scores.

    With the weights w = ``weights[i]``, or 1 if there are none, an atom's true score lies between
    ``(score - slack) * w`` and ``(score + slack) * w``. The upper bounds replace the products.
    Atom j belongs to the group ``j % n_groups``, and ``group_bounds``, which is (1, n_groups),
    receives the highest lower bound in each group.
    """
    if len(weights):  # These are two loops, because the compiler would keep the test inside one.
        _bound_scores(products, position, slack, weights, i, signed, group_bounds, True)
    else:
        _bound_scores(products, position, slack, weights, i, signed, group_bounds, False)


@loop
def _bound_scores(
    products: ndarray,
    position: int,
    slack: float,
    weights: ndarray,
    i: int,
    signed: bool,
    group_bounds: ndarray,
    is_weighted: bool,
) -> None:
    """The loop of ``bound_scores``, in which ``is_weighted`` is known at compile time."""
    n_lanes = lanes(products)
    n_groups = group_bounds.shape[1]
    slacks = splat(slack, products)
    for first_group in range(0, n_groups, n_lanes):
        highest_lower_bound = splat(0, group_bounds)
        column = first_group
        while column < products.shape[1] - n_lanes:
            scores = abs_if(load(products, position, column), signed)
            weight = load(weights, i, column) if is_weighted else splat(1, products)
            upper_bound = simd.multiply(simd.add(scores, slacks), weight)
            store(products, position, column, upper_bound)
            lower_bound = simd.multiply(simd.subtract(scores, slacks), weight)
            highest_lower_bound = simd.maximum(lower_bound, highest_lower_bound)
            column += n_groups
        store(group_bounds, 0, first_group, highest_lower_bound)
