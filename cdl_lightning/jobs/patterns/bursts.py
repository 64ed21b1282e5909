"""Bursts: loud stretches that are no pattern. They are taken as missing samples.

Before there are atoms, a burst is a loud stretch whose shape does not repeat. Afterwards, it is one
that the atoms do not explain. A *window* is one atom's length of all channels, and is numbered by
its middle step.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import fft, ndimage, signal

from cdl_lightning.jobs.patterns.decomposition import TINY, Decomposition

# What is usual for a window is this quantile over all, so that long bursts do not set it.
_BACKGROUND_QUANTILE = 0.25
# A window repeats if another one fits it but for this share of its energy and so many backgrounds.
# Each of the two windows has a background of its own.
_MISFIT_SHARE = 0.15
_MISFIT_BACKGROUNDS = 3
# Windows are compared in groups of similar energy, from the loudest down, until so many repeat.
_WINDOWS_PER_GROUP = 48
_ENOUGH_REPEATS = 64
_MAX_GROUPS = 64
# A window is loud if it has so many times the energy of a typical one that repeats.
_LOUD_RATIO = 3
# If more than this share of a signal is loud and does not repeat, that is its nature.
_MAX_BURST_SHARE = 0.4

# A window is unexplained if its residual has so many times the usual energy, and this share of a
# typical event's energy.
_UNUSUAL_RATIO = 4
_RESIDUAL_SHARE_OF_EVENT = 0.4
# Enough events fit anything. So a window is also unexplained if it has so many more than usual,
# and the energy of as many typical ones.
_CROWD_OF_EVENTS = 7
# Neither holds where one event has this share of the energy.
_DOMINANT_SHARE = 0.6
# A burst ends where its squares stay under this share of its loudest window's mean.
_EDGE_SHARE = 0.1
# A stretch counts beside a larger one only with this share of that one's energy.
_STRONG_SHARE = 0.1


class _Peaks(NamedTuple):
    steps: ndarray
    """The middles of the loudest windows."""
    repeats: ndarray
    """Whether each one's shape occurs elsewhere too."""


def unrepeated_bursts(parts: Decomposition) -> ndarray:
    """(time,): True in and around the loud stretches in which most windows do not repeat."""
    energies = _window_energies(parts.signal, parts.atom_length)
    background = _background(energies, parts)
    peaks = _loudest_windows(parts, energies, background)
    repeated_energies = energies[peaks.steps[peaks.repeats]]
    typical_energy = _MISFIT_BACKGROUNDS * background
    if len(repeated_energies):
        typical_energy = np.median(repeated_energies)

    stretches, n_stretches = ndimage.label(energies > _LOUD_RATIO * typical_energy)
    votes = np.where(peaks.repeats, -1, 1)
    is_burst = np.bincount(stretches[peaks.steps], votes, n_stretches + 1) > 0
    is_burst[0] = False  # This label is for the steps between the stretches.
    in_burst = ndimage.maximum_filter1d(is_burst[stretches], parts.atom_length)
    if in_burst[parts.has_sample].sum() > _MAX_BURST_SHARE * parts.has_sample.sum():
        return np.zeros_like(in_burst)
    return in_burst


def unexplained_bursts(parts: Decomposition, atoms: ndarray, typical_amplitude: float) -> ndarray:
    """(time,): True where events leave a large residual or come in a crowd, and none dominates."""
    atom_length = parts.atom_length
    energies = _window_energies(parts.signal, atom_length)
    piece_length = parts.x.shape[2]
    piece_peaks = energies.reshape(-1, piece_length).max(1).repeat(piece_length)
    is_crowded = _is_crowded(parts) & (energies > _CROWD_OF_EVENTS * typical_amplitude**2)
    is_unexplained = is_crowded | _has_large_residual(parts, typical_amplitude)

    in_burst = np.zeros_like(is_unexplained)
    for (middles,) in ndimage.find_objects(ndimage.label(is_unexplained)[0]):
        if energies[middles].max() < _STRONG_SHARE * piece_peaks[middles].max():
            continue  # A larger burst may have bent the baseline here, so this waits for a refit.
        steps = slice(max(middles.start - atom_length // 2, 0), middles.stop + atom_length // 2)
        energy = np.square(parts.signal[:, steps]).sum()
        if _best_correlation(parts, atoms, steps) ** 2 > _DOMINANT_SHARE * energy:
            continue
        # The residual leaves out true events beside the burst, but a crowd may leave no residual.
        unexplained = parts.signal if is_crowded[middles].any() else parts.residual
        in_burst[steps][_strong_span(unexplained[:, steps], atom_length)] = True
    return in_burst


def count_stretches(is_marked: ndarray) -> int:
    """The number of runs of True."""
    return ndimage.label(is_marked)[1]


def _window_energies(x: ndarray, atom_length: int) -> ndarray:
    """(time,): the sum of the squares in each window of ``x``, which is (channels, time)."""
    means = ndimage.uniform_filter1d(np.square(x).sum(0), atom_length, mode="constant")
    return atom_length * means.clip(0)  # A running sum may be rounded to below zero.


def _background(values: ndarray, parts: Decomposition) -> float:
    """A low quantile of a value of each window, where the signal is observed."""
    observed = values[parts.has_sample]
    return float(np.quantile(observed, _BACKGROUND_QUANTILE)) if len(observed) else 0.0


def _has_large_residual(parts: Decomposition, typical_amplitude: float) -> ndarray:
    energies = _window_energies(parts.residual, parts.atom_length)
    usual_energy = _background(energies, parts)
    least_energy = _RESIDUAL_SHARE_OF_EVENT * typical_amplitude**2
    return energies > max(_UNUSUAL_RATIO * usual_energy, least_energy)


def _is_crowded(parts: Decomposition) -> ndarray:
    middles = parts.events.starts + parts.atom_length // 2
    per_step = np.bincount(middles, minlength=len(parts.has_sample)).astype(float)
    counts = parts.atom_length * ndimage.uniform_filter1d(per_step, parts.atom_length)
    return counts.round() >= _CROWD_OF_EVENTS + _background(counts, parts)


def _strong_span(x: ndarray, atom_length: int) -> slice:
    """From the first to the last strong run of high values in ``x``. A weak one is an event."""
    squares = np.square(x).sum(0)
    is_high = squares >= _EDGE_SHARE * _window_energies(x, atom_length).max() / atom_length
    runs, _ = ndimage.label(ndimage.maximum_filter1d(is_high, atom_length // 4 + 1))
    run_energies = np.bincount(runs, squares * is_high)
    is_strong = run_energies >= _STRONG_SHARE * run_energies.max()
    first, last = np.flatnonzero(is_high & is_strong[runs])[[0, -1]]
    return slice(first, last + 1)


def _best_correlation(parts: Decomposition, atoms: ndarray, steps: slice) -> float:
    """The signal's largest product with the atom of an event whose middle lies in these steps.

    The amplitudes would not do, since those of a crowd may be huge and cancel one another.
    """
    bounds = np.array([steps.start, steps.stop]) - parts.atom_length // 2
    events = parts.events.select(slice(*np.searchsorted(parts.events.starts, bounds)))
    return abs(events.correlations(parts.signal, atoms)).max(initial=0)


def _loudest_windows(parts: Decomposition, energies: ndarray, background: float) -> _Peaks:
    """Windows that stand out of the background and do not overlap, and whether they repeat."""
    allowance = _MISFIT_BACKGROUNDS * background
    steps, _ = signal.find_peaks(energies, height=allowance + TINY, distance=parts.atom_length)
    steps = steps[np.argsort(-energies[steps])][: _MAX_GROUPS * _WINDOWS_PER_GROUP]
    repeats = np.empty(0, bool)
    for group in np.array_split(steps, len(steps) // _WINDOWS_PER_GROUP + 1):
        if not len(group) or repeats.sum() >= _ENOUGH_REPEATS:
            break
        misfits = _misfit_shares(parts, group) * energies[group]
        repeats = np.append(repeats, misfits < _MISFIT_SHARE * energies[group] + allowance)
    return _Peaks(steps[: len(repeats)], repeats)


def _misfit_shares(parts: Decomposition, middles: ndarray) -> ndarray:
    """For each window, 1 - r^2 for its best correlation r with a window near one of the others."""
    length = parts.atom_length
    margin = length // 2
    steps = middles[:, None] + np.arange(-2 * margin, length)
    # These are (windows, channels, steps).
    surroundings = parts.signal.take(steps, 1, mode="clip").swapaxes(0, 1)
    windows = surroundings[..., margin : margin + length]
    size = fft.next_fast_len(surroundings.shape[2], real=True)
    surrounding_spectra = fft.rfft(surroundings, size)

    sums = np.pad(np.square(surroundings).sum(1).cumsum(1), ((0, 0), (1, 0)))
    shifted_energies = sums[:, length:] - sums[:, :-length]  # (windows, shifts)
    # A nearly empty window is no match, whatever its shape.
    shifted_energies = shifted_energies.clip(shifted_energies.max(1, keepdims=True) / 2) + TINY

    shares = np.empty(len(middles))
    for number, window in enumerate(windows):
        cross_spectra = (surrounding_spectra * fft.rfft(window, size).conj()).sum(1)
        products = fft.irfft(cross_spectra, size)[:, : shifted_energies.shape[1]]
        explained = products**2 / shifted_energies
        explained[abs(middles - middles[number]) < length + margin] = 0  # These may overlap it.
        shares[number] = 1 - explained.max() / (np.square(window).sum() + TINY)
    return shares
