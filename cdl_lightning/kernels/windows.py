"""Measures the windows of a recording, and scores each step by the windows over it.

A *descriptor* is one aspect of one channel's windows of one length, its ``span``. It turns a window
into ``width`` values, and those into a row. Each descriptor has three dictionaries, its *members*,
each of which was learned without one of three folds in time. A window's residual in a member is
that of its best one-atom code. NaN marks a missing sample, and a value that is masked.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel, loop

# The aspects.
SHAPE = 0
ROUGHNESS = 1
AMPLITUDE = 2
LEVEL = 3

_N_MEMBERS = 3
DESCRIPTOR = np.dtype(
    [
        ("channel", "i8"),
        ("aspect", "i8"),
        ("span", "i8"),
        ("width", "i8"),
        ("floor", "f8"),  # This is added to an amplitude or a roughness before its logarithm.
        ("centre", "f8"),  # A row has (values - centre) / scale.
        ("scale", "f8"),
        ("median", "f8"),  # A window's score is (relative residual - median) / tail.
        ("tail", "f8"),
        ("bounds", "i8", _N_MEMBERS + 1),  # Member m has the atoms bounds[m] to bounds[m + 1].
    ]
)

# About so many windows of a descriptor lie over a step, at a stride of at least so many steps.
_WINDOWS_PER_STEP = 8
_MIN_STRIDE = 2
# Windows of at most this span are also placed flush with each hole and each end.
FINE = 12

# A window bridges a hole of one in so many of its samples, within the next two limits.
_SAMPLES_PER_HOLE_SAMPLE = 16
_ALWAYS_BRIDGED_HOLE = 2
LONGEST_HOLE = 8
_CANNOT_BRIDGE = -1
# A part's roughness is masked unless this share of its second differences is known.
_MIN_KNOWN_BENDS = 0.75
# A window's score is divided by 1 plus this times the share of its samples that were bridged.
_BRIDGE_DISCOUNT = 12

# Beyond these, a window's values and an aspect's score grow only as their logarithm.
VALUE_LIMIT = 16.0
SCORE_LIMIT = 10.0
# A row begins with a constant, which makes the residual of a one-atom code a distance.
_SHAPE_CONSTANT = 3.0
_OTHER_CONSTANT = 10.0


class Rule(NamedTuple):
    """How windows become the scores of steps."""

    is_clean: bool
    """If training had no anomalies, the members' mean score counts, and otherwise their highest."""
    is_causal: bool
    """Whether a window counts for the steps from its last on, and not for the steps under it."""
    segment_length: int
    """If not 0, the length of the folds' segments. Only the held-out member then counts."""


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
def measure(
    signal: ndarray,
    starts: ndarray,
    descriptors: ndarray,
    as_rows: bool,
    work: ndarray,
    out: ndarray,
) -> None:
    """Measure the signal's windows at ``starts`` under ``descriptors[0]``.

    ``out`` is (windows, 1 + width). It receives their rows if ``as_rows``, and otherwise their
    values in ``out[:, 1:]``. ``work`` has the length of a window.
    """
    descriptor = descriptors[0]
    for i in range(len(starts)):
        _measure_window(
            signal[starts[i] : starts[i] + descriptor["span"]], descriptor, work, out[i, 1:]
        )
        if as_rows:
            _values_to_row(descriptor, out[i])


@loop
def _measure_window(
    samples: ndarray, descriptor: np.void, bridged: ndarray, values: ndarray
) -> int:
    """Fill in one window's values. Returns its number of missing samples, or ``_CANNOT_BRIDGE``."""
    span = len(samples)
    n_parts = descriptor["width"]
    n_missing = _bridge_holes(samples, bridged)
    if n_missing == _CANNOT_BRIDGE:
        values[:n_parts] = np.nan
        return n_missing

    level = bridged[:span].sum() / span
    for part in range(n_parts):
        if descriptor["aspect"] == LEVEL:
            values[part] = level
        elif descriptor["aspect"] == AMPLITUDE:
            values[part] = math.log(_deviation(bridged, span, level) + descriptor["floor"])
        elif descriptor["aspect"] == SHAPE:
            values[part] = _part_mean(samples, bridged, part, n_parts) - level
        else:
            values[part] = math.log(_part_roughness(samples, part, n_parts) + descriptor["floor"])
    return n_missing


@loop
def _bridge_holes(samples: ndarray, out: ndarray) -> int:
    """Copy the samples with a straight line across each hole, and count the missing ones.

    Returns ``_CANNOT_BRIDGE`` if a hole is too long, or lies at an end.
    """
    longest_hole = len(samples) // _SAMPLES_PER_HOLE_SAMPLE
    longest_hole = min(max(longest_hole, _ALWAYS_BRIDGED_HOLE), LONGEST_HOLE)
    previous = -1  # The last sample that was not missing.
    n_missing = 0
    for t in range(len(samples)):
        out[t] = samples[t]
        if math.isnan(out[t]):
            continue
        hole_length = t - previous - 1
        if hole_length > 0 and (previous < 0 or hole_length > longest_hole):
            return _CANNOT_BRIDGE
        for step in range(previous + 1, t):
            rise = out[t] - out[previous]
            out[step] = out[previous] + rise * (step - previous) / (t - previous)
        n_missing += hole_length
        previous = t
    if previous != len(samples) - 1:
        return _CANNOT_BRIDGE
    return n_missing


@inlined
def _deviation(bridged: ndarray, span: int, level: float) -> float:
    """The standard deviation of a window whose mean is ``level``."""
    total = 0.0
    for t in range(span):
        total += (bridged[t] - level) ** 2
    return math.sqrt(total / span)


@inlined
def _part_mean(samples: ndarray, bridged: ndarray, part: int, n_parts: int) -> float:
    """The mean of one of a window's equal parts, or NaN if all of its samples are bridged."""
    start = part * len(samples) // n_parts
    stop = (part + 1) * len(samples) // n_parts
    total = 0.0
    n_known = 0
    for t in range(start, stop):
        total += bridged[t]
        if not math.isnan(samples[t]):
            n_known += 1
    return total / (stop - start) if n_known else np.nan


@inlined
def _part_roughness(samples: ndarray, part: int, n_parts: int) -> float:
    """The mean absolute second difference in one of a window's parts, or NaN if too few are known.

    Bridges are smooth, so only true samples count.
    """
    n_bends = len(samples) - 2
    start = part * n_bends // n_parts
    stop = (part + 1) * n_bends // n_parts
    total = 0.0
    n_known = 0
    for t in range(start, stop):
        bend = abs((samples[t + 2] - samples[t + 1]) - (samples[t + 1] - samples[t]))
        if not math.isnan(bend):
            total += bend
            n_known += 1
    return total / n_known if n_known >= _MIN_KNOWN_BENDS * (stop - start) else np.nan


@loop
def _values_to_row(descriptor: np.void, row: ndarray) -> None:
    """Standardise and softly clip the values in ``row[1:]``, and put the constant before them."""
    row[0] = _SHAPE_CONSTANT if descriptor["aspect"] == SHAPE else _OTHER_CONSTANT
    for i in range(1, len(row)):
        row[i] = VALUE_LIMIT * math.asinh(
            (row[i] - descriptor["centre"]) / (descriptor["scale"] * VALUE_LIMIT)
        )


@kernel
def nearest_atoms(
    rows: ndarray, atoms: ndarray, bounds: ndarray, work: ndarray, out: tuple[ndarray, ndarray]
) -> None:
    """Code each row with one atom of each member.

    Args:
        rows: (rows, 1 + width).
        atoms: (1 + width, atoms), so that each atom is a column.
        bounds: As in ``DESCRIPTOR``.
        work: (2, atoms).
        out: Two arrays of (rows, members), for the residuals and for the chosen atoms.
    """
    residuals, atom_indices = out
    for i in range(len(rows)):
        for member in range(_N_MEMBERS):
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


class Scorer(NamedTuple):
    """What was learned from the training recording, and how to apply it."""

    descriptors: ndarray
    """Records of ``DESCRIPTOR``, sorted by channel and then by aspect."""
    atoms: ndarray
    """The atoms of all descriptors, as columns."""
    usual_residuals: ndarray
    """Each atom's usual residual."""
    rule: Rule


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
    n_missing = _measure_window(samples, descriptor, work.bridged, row[1:])
    if n_missing == _CANNOT_BRIDGE:
        return False, 0.0
    _values_to_row(descriptor, row)

    rule = scorer.rule
    bounds = descriptor["bounds"]
    score = 0.0 if rule.is_clean else -np.inf
    residual = 0.0
    for member in range(_N_MEMBERS):
        residual, atom = _nearest_atom(
            row, scorer.atoms, bounds[member], bounds[member + 1], work.atom_sums
        )
        member_score = (
            residual / scorer.usual_residuals[atom] - descriptor["median"]
        ) / descriptor["tail"]
        if rule.segment_length:
            if member == middle_time // rule.segment_length % _N_MEMBERS:
                score += member_score
        elif rule.is_clean:
            score += member_score / _N_MEMBERS
        else:
            score = max(member_score, score)
    if math.isnan(residual):
        return False, 0.0

    if (
        descriptor["aspect"] != SHAPE
    ):  # A bridge misses any peak, and only a shape masks its bridges.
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
