"""Measures the windows of a recording, and scores each step by the windows over it."""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import Arrays, kernel, loop

SHAPE, ROUGHNESS, AMPLITUDE, LEVEL = range(4)
# A view, as the kernels take it. Its three members' atoms begin at the first three ``bounds``.
VIEW = np.dtype(
    [(name, "i8") for name in ("channel", "aspect", "span", "width")]
    + [(name, "f8") for name in ("floor", "centre", "scale", "median", "tail")]
    + [("bounds", "i8", 4)]
)
# About this many windows of each view lie over a step. Those this short are also flush with holes.
_OVERLAP, FINE, LONGEST_HOLE = 8, 12, 8
# Beyond these, a window's values and an aspect's score grow only as their logarithm.
VALUE_LIMIT, SCORE_LIMIT = 16.0, 10.0


@loop
def _bridge(samples: ndarray, out: ndarray) -> int:
    """Draws a line across each short hole. Returns how many samples are missing; -1 if it fails."""
    longest, last, missing = min(max(len(samples) // 16, 2), LONGEST_HOLE), -1, 0
    for t in range(len(samples)):
        out[t] = samples[t]
        if not math.isnan(out[t]):
            if t - last > 1 and (last < 0 or t - last > longest + 1):
                return -1
            for hole in range(last + 1, t):
                out[hole] = out[last] + (out[t] - out[last]) * (hole - last) / (t - last)
            last, missing = t, missing + t - last - 1
    return missing if last == len(samples) - 1 else -1


@loop
def _measure(samples: ndarray, view: np.void, bridged: ndarray, out: ndarray) -> int:
    """One window's values, with NaN for those that are masked. Returns what ``_bridge`` does."""
    span, width, missing = len(samples), view["width"], _bridge(samples, bridged)
    level = bridged[:span].sum() / span if missing >= 0 else np.nan
    for part in range(width):
        total, known, out[part] = 0.0, 0, level
        if missing < 0 or view["aspect"] == LEVEL:
            continue
        if view["aspect"] == AMPLITUDE:
            for t in range(span):
                total += (bridged[t] - level) ** 2
            out[part] = math.log(math.sqrt(total / span) + view["floor"])
        elif view["aspect"] == SHAPE:
            start, stop = part * span // width, (part + 1) * span // width
            for t in range(start, stop):
                total, known = total + bridged[t], known + (not math.isnan(samples[t]))
            out[part] = total / (stop - start) - level if known else np.nan
        else:  # Bridges are smooth, so only true samples count.
            start, stop = part * (span - 2) // width, (part + 1) * (span - 2) // width
            for t in range(start, stop):
                bend = abs((samples[t + 2] - samples[t + 1]) - (samples[t + 1] - samples[t]))
                if not math.isnan(bend):
                    total, known = total + bend, known + 1
            is_known = known >= 0.75 * (stop - start)
            out[part] = math.log(total / known + view["floor"]) if is_known else np.nan
    return missing


@loop
def _as_row(view: np.void, row: ndarray) -> None:
    """Scales the values in ``row[1:]``, after a constant that makes a residual a distance."""
    row[0] = 3.0 if view["aspect"] == SHAPE else 10.0
    for i in range(1, len(row)):
        row[i] = VALUE_LIMIT * math.asinh((row[i] - view["centre"]) / (view["scale"] * VALUE_LIMIT))


@kernel
def measure(
    signal: ndarray, starts: ndarray, views: ndarray, scaled: bool, work: ndarray, out: ndarray
) -> None:
    """The windows at ``starts`` under ``views[0]``: as rows, or their values in ``out[:, 1:]``."""
    view = views[0]
    for i in range(len(starts)):
        _measure(signal[starts[i] : starts[i] + view["span"]], view, work, out[i, 1:])
        if scaled:
            _as_row(view, out[i])


@loop
def _nearest(
    row: ndarray, atoms: ndarray, start: int, stop: int, work: ndarray
) -> tuple[float, int]:
    """The residual of a one-atom code, scaled up for masked values; and the atom.

    ``atoms`` is transposed.
    """
    products, energies, known = work[0, : stop - start], work[1, : stop - start], 0
    products[:], energies[:] = 0, 1
    for i in range(len(row)):
        column, value = atoms[i, start:stop], row[i]
        if math.isnan(value):
            for a in range(stop - start):
                energies[a] -= column[a] ** 2
        else:
            known += 1
            for a in range(stop - start):
                products[a] += value * column[a]
    best, most = 0, -1.0
    for a in range(stop - start):
        if products[a] ** 2 > most * energies[a] and energies[a] > 0:
            best, most = a, products[a] ** 2 / energies[a]
    coefficient, total = products[best] / energies[best], 0.0
    for i in range(len(row)):
        if not math.isnan(row[i]):
            total += (row[i] - coefficient * atoms[i, start + best]) ** 2
    return math.sqrt(total * (len(row) - 1) / (known - 1)) if known > 1 else np.nan, start + best


@kernel
def nearest_atoms(
    rows: ndarray, atoms: ndarray, bounds: ndarray, work: ndarray, out: Arrays
) -> None:
    """(rows, members): each member's residual, and the atom that it chose."""
    residuals, chosen = out
    for i in range(len(rows)):
        for m in range(3):
            residuals[i, m], chosen[i, m] = _nearest(rows[i], atoms, bounds[m], bounds[m + 1], work)


@kernel
def score_steps(
    signals: ndarray, first: int, low: int, model: tuple, work: ndarray, out: Arrays
) -> None:
    """Scores the steps from ``low`` on of ``signals`` (channels, steps), which begin at ``first``.

    Each aspect gets the mean over its views. A channel's score is their norm, and its cause the
    largest. ``rule`` says whether training was clean; whether the score is causal, so that a
    window counts for the steps from its last on; and if not 0, the length of the stretches by
    which a window is judged only by the member that has not seen it.
    """
    (views, atoms, spreads, rule), (scores, causes) = model, out
    (clean, causal, stretch), n, length = rule, scores.shape[1], signals.shape[1]
    sums, counts, means, n_views, highest = work[4], work[5], work[6], work[7], work[8]
    means[:n], n_views[:n], highest[:n] = 0, 0, -1
    for number in range(len(views)):
        view = views[number]
        signal, span, row = signals[view["channel"]], view["span"], work[3, : view["width"] + 1]
        delay, stride, bounds = (span - 1) * causal, max(2, span // _OVERLAP), view["bounds"]
        sums[:n], counts[:n] = 0, 0
        for start in range(max(low - delay - span + 1, 0), min(low + n - delay, length - span + 1)):
            stop = start + span
            is_flush = start == 0 or math.isnan(signal[start - 1])
            is_flush |= stop == length or math.isnan(signal[min(stop, length - 1)])
            if (first + start) % stride and not (is_flush and span <= FINE and not causal):
                continue
            missing = _measure(signal[start:stop], view, work[2], row[1:])
            if missing < 0:
                continue
            _as_row(view, row)
            score, residual = 0.0 if clean else -np.inf, 0.0
            for member in range(3):
                residual, atom = _nearest(row, atoms, bounds[member], bounds[member + 1], work)
                own = (residual / spreads[atom] - view["median"]) / view["tail"]
                if stretch:
                    score += own * (member == (first + start + span // 2) // stretch % 3)
                else:
                    score = score + own / 3 if clean else max(own, score)
            if math.isnan(residual):
                continue
            if view["aspect"] != SHAPE:  # Bridges miss peaks, which only a shape masks.
                score /= 1 + 12 * missing / span
            for t in range(max(start + delay - low, 0), min(stop + delay - low, n)):
                sums[t], counts[t] = sums[t] + score, counts[t] + 1
        following, channel = views[min(number + 1, len(views) - 1)], view["channel"]
        ends_channel = number + 1 == len(views) or following["channel"] != channel
        for t in range(n):
            means[t] += sums[t] / max(counts[t], 2)  # One window alone counts half.
            n_views[t] += counts[t] > 0
            if n_views[t] and (ends_channel or following["aspect"] != view["aspect"]):
                excess = SCORE_LIMIT * math.asinh(max(means[t] / n_views[t], 0) / SCORE_LIMIT)
                if excess > highest[t]:
                    highest[t], causes[channel, t] = excess, view["aspect"]
                scores[channel, t] = math.sqrt(scores[channel, t] ** 2 + excess**2)
                means[t], n_views[t] = 0, 0
        if ends_channel:
            highest[:n] = -1
