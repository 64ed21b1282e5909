"""Measures the windows of a recording, which ``window_scores`` then scores.

A *descriptor* is one aspect of one channel's windows of one length, its ``span``. It turns a window
into ``width`` values, and those into a row. Each descriptor has three dictionaries, its *members*,
each of which was learned without one of three folds in time. NaN marks a missing sample, and a
value that is masked.
"""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel, loop

# The aspects.
SHAPE = 0
ROUGHNESS = 1
AMPLITUDE = 2
LEVEL = 3

N_MEMBERS = 3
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
        ("bounds", "i8", N_MEMBERS + 1),  # Member m has the atoms bounds[m] to bounds[m + 1].
    ]
)

# Windows of at most this span are also placed flush with each hole and each end.
FINE = 12

# A window bridges a hole of one in so many of its samples, within the next two limits.
_SAMPLES_PER_HOLE_SAMPLE = 16
_ALWAYS_BRIDGED_HOLE = 2
LONGEST_HOLE = 8
CANNOT_BRIDGE = -1
# A part's roughness is masked unless this share of its second differences is known.
_MIN_KNOWN_BENDS = 0.75

# Beyond this, a window's values grow only as their logarithm.
VALUE_LIMIT = 16.0
# A row begins with a constant, which makes the residual of a one-atom code a distance.
_SHAPE_CONSTANT = 3.0
_OTHER_CONSTANT = 10.0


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
        measure_window(
            signal[starts[i] : starts[i] + descriptor["span"]], descriptor, work, out[i, 1:]
        )
        if as_rows:
            values_to_row(descriptor, out[i])


@loop
def measure_window(samples: ndarray, descriptor: np.void, bridged: ndarray, values: ndarray) -> int:
    """Fill in one window's values. Returns its number of missing samples, or ``CANNOT_BRIDGE``."""
    span = len(samples)
    n_parts = descriptor["width"]
    n_missing = _bridge_holes(samples, bridged)
    if n_missing == CANNOT_BRIDGE:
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

    Returns ``CANNOT_BRIDGE`` if a hole is too long, or lies at an end.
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
            return CANNOT_BRIDGE
        for step in range(previous + 1, t):
            rise = out[t] - out[previous]
            out[step] = out[previous] + rise * (step - previous) / (t - previous)
        n_missing += hole_length
        previous = t
    if previous != len(samples) - 1:
        return CANNOT_BRIDGE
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
def values_to_row(descriptor: np.void, row: ndarray) -> None:
    """Standardise and softly clip the values in ``row[1:]``, and put the constant before them."""
    row[0] = _SHAPE_CONSTANT if descriptor["aspect"] == SHAPE else _OTHER_CONSTANT
    for i in range(1, len(row)):
        row[i] = VALUE_LIMIT * math.asinh(
            (row[i] - descriptor["centre"]) / (descriptor["scale"] * VALUE_LIMIT)
        )
