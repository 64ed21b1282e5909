"""Passes that each code a signal, and then update the atoms and the threshold."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from cdl_lightning.jobs.patterns.decomposition import TINY, Decomposition

# The threshold, in standard deviations of the noise's correlation with an atom. White noise
# exceeds it at one shift in 150,000.
_THRESHOLD_DEVIATIONS = 4.5
_MIN_NOISE_VARIANCE = 1e-6
# A baseline is first fitted so many times with the events over this share of the typical amplitude.
_SETTLING_ROUNDS = 2
_LARGE_EVENT_SHARE = 0.4
# All events and the baseline are then fitted in turn this many times.
_CODING_ROUNDS = 4

# When an atom is recentred, the energy at its ends counts this much less than that in its middle.
_END_DISCOUNT = 0.2
# The Wiener filter averages the power over this many neighbouring frequencies.
_SMOOTHED_FREQUENCIES = 5
# A channel is kept if the atoms' power in it is at least this many times that of noise alone.
_MIN_CHANNEL_POWER = 2
_MIN_SIGNAL_TO_NOISE = 1e-6


class ConvDictionary(NamedTuple):
    atoms: ndarray
    """Unit atoms, (n_atoms, channels, *atom_shape)."""
    threshold: float
    """The least amplitude of an event."""


class ThresholdRule(NamedTuple):
    """How a pass sets the next threshold. Both numbers are shares of the typical amplitude."""

    floor: float
    """The threshold is at least this."""
    coloured_ceiling: float
    """Coloured noise may raise it up to this, but no higher, as it may be an unlearned pattern."""


def improve(
    parts: Decomposition, dictionary: ConvDictionary, rules: Sequence[ThresholdRule]
) -> ConvDictionary:
    """Run one pass for each of the ``rules``. The first half of the passes recentre the atoms.

    ``parts`` is left with the events from which the last update was made.
    """
    atoms, threshold = dictionary
    for number, rule in enumerate(rules):
        parts.code(atoms, threshold)
        atoms = atoms + _descent_step(parts)
        if number < len(rules) / 2:
            atoms = _recentred(atoms, parts)

        mean_squares = np.square(parts.residual).sum(1) / parts.n_observed.clip(1)
        noise_variances = mean_squares + _MIN_NOISE_VARIANCE
        atoms = _denoised(atoms, parts.events.energies(), noise_variances)
        threshold = _next_threshold(parts, atoms, noise_variances, rule)
    return ConvDictionary(atoms, threshold)


def settle_baseline(
    parts: Decomposition, atoms: ndarray, threshold: float, typical_amplitude: float
) -> None:
    """Fit a new decomposition's baseline together with its large events alone.

    The first baseline holds the events' mean. Small events would fill the troughs that this leaves
    between the large ones, and so keep the baseline where it is.
    """
    for _ in range(_SETTLING_ROUNDS):
        parts.code(atoms, max(threshold, _LARGE_EVENT_SHARE * typical_amplitude))


def decompose(
    pieces: ndarray, atoms: ndarray, threshold: float, typical_amplitude: float
) -> Decomposition:
    """Fit the events and the baseline. More noise than in training raises the threshold."""
    parts = Decomposition(pieces, atoms.shape[2:])
    settle_baseline(parts, atoms, threshold, typical_amplitude)
    for _ in range(_CODING_ROUNDS):
        for_noise = white_noise_threshold(atoms, parts.usual_residual_variances())
        parts.code(atoms, max(threshold, for_noise))
    return parts


def white_noise_threshold(atoms: ndarray, noise_variances: ndarray) -> float:
    """The amplitude that white noise, with these variances in the channels, hardly ever reaches."""
    channel_shares = np.square(atoms).sum(_extent_axes(atoms)).mean(0)
    return _THRESHOLD_DEVIATIONS * float(np.sqrt(channel_shares @ noise_variances))


def unit_atoms(atoms: ndarray) -> ndarray:
    """Each atom divided by its norm."""
    return atoms / np.sqrt(np.square(atoms).sum(tuple(range(1, atoms.ndim)), keepdims=True))


def in_input_units(atoms: ndarray, scale: ndarray) -> tuple[ndarray, ndarray]:
    """Unit atoms with their channels last and times ``scale``, and the norms that this gave."""
    unscaled = np.moveaxis(atoms, 1, -1) * scale
    return unit_atoms(unscaled), np.linalg.norm(unscaled.reshape(len(atoms), -1), axis=1)


def _extent_axes(atoms: ndarray) -> tuple[int, ...]:
    """The axes of time, or of height and width."""
    return tuple(range(2, atoms.ndim))


def _descent_step(parts: Decomposition) -> ndarray:
    """A change of the atoms that lowers the squared residual, with the events held fixed.

    Its direction is the negative gradient, divided by each atom's energy. The patterns are linear
    in the atoms, so the best length along that direction has a closed form. ``parts`` is moved too.
    """
    direction = parts.mean_shapes(parts.residual)
    return direction * parts.move_along(parts.sum_of_events(direction))


def _recentred(atoms: ndarray, parts: Decomposition) -> ndarray:
    """Shift each atom by up to a quarter of each side, to hold most of its pattern's energy.

    Beyond its ends, an atom is continued by the signal's mean shape around its events.
    """
    shape = parts.atom_shape
    margins = tuple(side // 4 for side in shape)
    extended = parts.mean_shapes(parts.signal, margins)
    middle = [slice(margin, margin + side) for margin, side in zip(margins, shape, strict=True)]
    extended[(slice(None), slice(None), *middle)] = atoms
    # This is (atoms, channels, *shifts, *atom_shape).
    shifted = sliding_window_view(extended, shape, _extent_axes(atoms))

    tapers = (1 - _END_DISCOUNT * np.linspace(-1, 1, side) ** 2 for side in shape)
    step_weights = reduce(np.multiply.outer, tapers)
    energies = np.tensordot(np.square(shifted).sum(1), step_weights, len(shape))  # (atoms, *shifts)
    best_shifts = np.unravel_index(energies.reshape(len(atoms), -1).argmax(1), energies.shape[1:])
    by_shift = np.moveaxis(shifted, 1, -1 - len(shape))  # (atoms, *shifts, channels, *atom_shape)
    return by_shift[np.arange(len(atoms)), *best_shifts]


def _denoised(atoms: ndarray, energies: ndarray, noise_variances: ndarray) -> ndarray:
    """Unit atoms after a Wiener filter, with 0 in the channels that hold only noise.

    An atom's coefficients are estimated with the precision (its energy) / (the noise's variance).
    Their squares times that precision, the *power*, would be about 1 for noise alone. So the
    signal-to-noise ratio r of a frequency is the atoms' mean power less 1, and its gain is
    r / (r + 1). An atom with more precision than the others has a higher ratio in proportion.

    Args:
        atoms: (n_atoms, channels, *atom_shape).
        energies: Each atom's sum of squared amplitudes.
        noise_variances: The variance of each channel's noise.
    """
    axes = _extent_axes(atoms)
    energies = np.expand_dims(energies, (1, *axes))
    precisions = energies / np.expand_dims(noise_variances, (0, *axes)) + 1
    spectra = fft.dctn(atoms, axes=axes, norm="ortho")
    powers = (spectra**2 * precisions).mean(0, keepdims=True)  # (1, channels, *frequencies)
    powers = ndimage.uniform_filter(powers, (1, 1) + (_SMOOTHED_FREQUENCIES,) * len(axes))

    channel_powers = powers.mean(axes, keepdims=True)
    is_useful = channel_powers >= min(_MIN_CHANNEL_POWER, channel_powers.max())  # One always is.

    ratios = np.maximum(powers - 1, _MIN_SIGNAL_TO_NOISE) * precisions / precisions.mean(0)
    has_events = energies > TINY
    gains = np.where(has_events, ratios / (ratios + 1), 1)
    return unit_atoms(fft.idctn(spectra * is_useful * gains, axes=axes, norm="ortho"))


def _next_threshold(
    parts: Decomposition, atoms: ndarray, noise_variances: ndarray, rule: ThresholdRule
) -> float:
    """The highest of three: the thresholds for white and for coloured noise, and the floor."""
    typical_amplitude = parts.events.typical_amplitude()
    for_white_noise = white_noise_threshold(atoms, noise_variances)
    for_coloured_noise = min(
        _THRESHOLD_DEVIATIONS * parts.correlation_spread, rule.coloured_ceiling * typical_amplitude
    )
    return max(for_white_noise, rule.floor * typical_amplitude, for_coloured_noise)
