"""Scores each step of a recording by the windows over it, which ``windows`` measures.

A window's residual in one of a descriptor's members is that of its best one-atom code.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.windows import (
    CANNOT_BRIDGE,
    FINE,
    N_MEMBERS,
    SHAPE,
    measure_window,
    values_to_row,
)

# About so many windows of a descriptor lie over a step, at a stride of at least so many steps.
_WINDOWS_PER_STEP = 8
_MIN_STRIDE = 2
# A window's score is divided by 1 plus this times the share of its samples that were bridged.
_BRIDGE_DISCOUNT = 12
# Beyond this, an aspect's score grows only as its logarithm.
SCORE_LIMIT = 10.0


class Rule(NamedTuple):
    """How windows become the scores of steps."""

    is_clean: bool
    """If training had no anomalies, the members' mean score counts, and otherwise their highest."""
    is_causal: bool
    """Whether a window counts for the steps from its last on, and not for the steps under it."""
    segment_length: int
    """If not 0, the length of the folds' segments. Only the held-out member then counts."""


class Scorer(NamedTuple):
    """What was learned from the training recording, and how to apply it."""

    descriptors: ndarray
    """Records of ``windows.DESCRIPTOR``, sorted by channel and then by aspect."""
    atoms: ndarray
    """The atoms of all descriptors, as columns."""
    usual_residuals: ndarray
    """Each atom's usual residual."""
    rule: Rule


class _Work(NamedTuple):
    """The work arrays of ``score_steps``."""

    atom_sums: ndarray
    """Two rows for ``_nearest_atom``."""
    bridged: ndarray
    row: ndarray
    window_sums: ndarray
    n_windows: ndarray
    """For each step, the sum and the number of one descriptor's scores."""
    descriptor_sums: ndarray
    n_descriptors: ndarray
    """For each step, the sum and the number of the mean scores of one aspect's descriptors."""
    top_aspect_scores: ndarray
    """For each step, the highest score of one channel's aspects."""


@kernel
def nearest_atoms(
    rows: ndarray, atoms: ndarray, bounds: ndarray, work: ndarray, out: tuple[ndarray, ndarray]
) -> None:
    """Code each row with one atom of each member.

    Args:
        rows: (rows, 1 + width).
        atoms: (1 + width, atoms), so that each atom is a column.
        bounds: As in ``windows.DESCRIPTOR``.
        work: (2, atoms).
        out: Two arrays of (rows, members), for the residuals and for the chosen atoms.
    """
    residuals, atom_indices = out
    for i in range(len(rows)):
        for member in range(N_MEMBERS):
            residual, atom = _nearest_atom(rows[i], atoms, bounds[member], bounds[member + 1], work)
            residuals[i, member] = residual
            atom_indices[i, member] = atom


@loop
def _nearest_atom(
    row: ndarray, atoms: ndarray, start: int, stop: int, work: ndarray
) -> tuple[float, int]:
    """The residual's norm for the best of the unit columns ``atoms[:, start:stop]``, and that atom.

    The norm is scaled up to make up for masked values. It is NaN if all are masked.
    """
    n_atoms = stop - start
    products = work[0, :n_atoms]
    energies = work[1, :n_atoms]  # Each atom's squared length on the known entries.
    products[:] = 0
    energies[:] = 1
    n_known = 0
    for i in range(len(row)):
        entries = atoms[i, start:stop]
        value = row[i]
        if math.isnan(value):
            for j in range(n_atoms):
                energies[j] -= entries[j] ** 2
        else:
            n_known += 1
            for j in range(n_atoms):
                products[j] += value * entries[j]

    best = _highest_gain(products, energies, n_atoms)
    coefficient = products[best] / energies[best]
    squared_error = 0.0
    for i in range(len(row)):
        if not math.isnan(row[i]):
            squared_error += (row[i] - coefficient * atoms[i, start + best]) ** 2
    if n_known <= 1:  # Only the constant is known.
        return np.nan, start + best
    return math.sqrt(squared_error * (len(row) - 1) / (n_known - 1)), start + best


@inlined
def _highest_gain(products: ndarray, energies: ndarray, n_atoms: int) -> int:
    """The atom that lowers the squared error most, which is by ``product ** 2 / energy``."""
    best = 0
    best_gain = -1.0
    for j in range(n_atoms):
        if products[j] ** 2 > best_gain * energies[j] and energies[j] > 0:
            best = j
            best_gain = products[j] ** 2 / energies[j]
    return best


@kernel
def score_steps(
    signals: ndarray,
    start_time: int,
    first_step: int,
    scorer: Scorer,
    work_rows: ndarray,
    out: tuple[ndarray, ndarray],
) -> None:
    """Score the steps of ``signals`` from ``first_step`` on.

    A descriptor's score is the mean of its windows over a step, and an aspect's is the mean of its
    descriptors. A channel's score is the Euclidean norm of its aspects' scores, and its cause is
    the highest of them.

    Args:
        signals: (channels, steps).
        start_time: The position of their first step in the whole recording.
        first_step: The first of their steps to score.
        scorer: What was learned, and how to apply it.
        work_rows: Nine rows, which hold the scored steps, a window, a row or a member's atoms.
        out: Two arrays of (channels, scored steps): the scores, which start at zero, and causes.
    """
    descriptors = scorer.descriptors
    scores, causes = out
    n_steps = scores.shape[1]
    work = _divide_work(work_rows, n_steps)
    work.descriptor_sums[:] = 0
    work.n_descriptors[:] = 0
    work.top_aspect_scores[:] = -1

    for number in range(len(descriptors)):
        descriptor = descriptors[number]
        channel = descriptor["channel"]
        _add_windows(signals[channel], start_time, first_step, descriptor, scorer, work)
        for t in range(n_steps):
            # One window alone counts half.
            work.descriptor_sums[t] += work.window_sums[t] / max(work.n_windows[t], 2)
            if work.n_windows[t] > 0:
                work.n_descriptors[t] += 1

        is_last = number + 1 == len(descriptors)
        ends_channel = is_last or descriptors[number + 1]["channel"] != channel
        if ends_channel or descriptors[number + 1]["aspect"] != descriptor["aspect"]:
            _add_aspect(descriptor["aspect"], work, scores[channel], causes[channel])
        if ends_channel:
            work.top_aspect_scores[:] = -1


@inlined
def _divide_work(rows: ndarray, n_steps: int) -> _Work:
    return _Work(
        atom_sums=rows[:2],
        bridged=rows[2],
        row=rows[3],
        window_sums=rows[4, :n_steps],
        n_windows=rows[5, :n_steps],
        descriptor_sums=rows[6, :n_steps],
        n_descriptors=rows[7, :n_steps],
        top_aspect_scores=rows[8, :n_steps],
    )


@inlined
def _add_windows(
    signal: ndarray,
    start_time: int,
    first_step: int,
    descriptor: np.void,
    scorer: Scorer,
    work: _Work,
) -> None:
    """For each scored step, sum and count the scores of the descriptor's windows over it."""
    n_steps = len(work.window_sums)
    span = descriptor["span"]
    stride = max(_MIN_STRIDE, span // _WINDOWS_PER_STEP)
    adds_flush_windows = span <= FINE and not scorer.rule.is_causal
    # A window at ``start`` counts for ``span`` of the scored steps, from ``start - shift`` on.
    delay = span - 1 if scorer.rule.is_causal else 0
    shift = first_step - delay

    work.window_sums[:] = 0
    work.n_windows[:] = 0
    for start in range(max(shift - span + 1, 0), min(shift + n_steps, len(signal) - span + 1)):
        stop = start + span
        is_on_stride = (start_time + start) % stride == 0
        if not (is_on_stride or (adds_flush_windows and _is_flush(signal, start, stop))):
            continue
        middle_time = start_time + start + span // 2
        is_scored, score = _score_window(signal[start:stop], middle_time, descriptor, scorer, work)
        if is_scored:
            for t in range(max(start - shift, 0), min(stop - shift, n_steps)):
                work.window_sums[t] += score
                work.n_windows[t] += 1


@inlined
def _is_flush(signal: ndarray, start: int, stop: int) -> bool:
    """Whether ``signal[start:stop]`` touches a hole or an end of the signal."""
    if start == 0 or stop == len(signal):
        return True
    return math.isnan(signal[start - 1]) or math.isnan(signal[stop])


@inlined
def _score_window(
    samples: ndarray, middle_time: int, descriptor: np.void, scorer: Scorer, work: _Work
) -> tuple[bool, float]:
    """Whether enough of the window is known to score it, and its score by the scorer's rule."""
    row = work.row[: descriptor["width"] + 1]
    n_missing = measure_window(samples, descriptor, work.bridged, row[1:])
    if n_missing == CANNOT_BRIDGE:
        return False, 0.0
    values_to_row(descriptor, row)

    rule = scorer.rule
    bounds = descriptor["bounds"]
    score = 0.0 if rule.is_clean else -np.inf
    residual = 0.0
    for member in range(N_MEMBERS):
        residual, atom = _nearest_atom(
            row, scorer.atoms, bounds[member], bounds[member + 1], work.atom_sums
        )
        relative_residual = residual / scorer.usual_residuals[atom]
        member_score = (relative_residual - descriptor["median"]) / descriptor["tail"]
        if rule.segment_length:
            if member == middle_time // rule.segment_length % N_MEMBERS:
                score += member_score
        elif rule.is_clean:
            score += member_score / N_MEMBERS
        else:
            score = max(member_score, score)
    if math.isnan(residual):
        return False, 0.0

    # A bridge misses any peak, and only a shape masks its bridges.
    if descriptor["aspect"] != SHAPE:
        score /= 1 + _BRIDGE_DISCOUNT * n_missing / len(samples)
    return True, score


@inlined
def _add_aspect(aspect: int, work: _Work, scores: ndarray, causes: ndarray) -> None:
    """Take the mean of an aspect's descriptors into a channel's scores, and reset their sums."""
    for t in range(len(scores)):
        if work.n_descriptors[t] == 0:
            continue
        mean = max(work.descriptor_sums[t] / work.n_descriptors[t], 0)
        aspect_score = SCORE_LIMIT * math.asinh(mean / SCORE_LIMIT)
        if aspect_score > work.top_aspect_scores[t]:
            work.top_aspect_scores[t] = aspect_score
            causes[t] = aspect
        scores[t] = math.sqrt(scores[t] ** 2 + aspect_score**2)
        work.descriptor_sums[t] = 0
        work.n_descriptors[t] = 0
