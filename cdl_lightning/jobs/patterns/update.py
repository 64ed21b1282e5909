"""Passes that each code a signal, and then update the atoms and the threshold."""

from collections.abc import Sequence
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

# When an atom is recentred, the energy at its ends counts this much less than that in its middle.
_END_DISCOUNT = 0.2
# The Wiener filter averages the power over this many neighbouring frequencies.
_SMOOTHED_FREQUENCIES = 5
# A channel is kept if the atoms' power in it is at least this many times that of noise alone.
_MIN_CHANNEL_POWER = 2
_MIN_SIGNAL_TO_NOISE = 1e-6


class ConvDictionary(NamedTuple):
    atoms: ndarray
    """Unit atoms, (n_atoms, channels, atom_length)."""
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


def white_noise_threshold(atoms: ndarray, noise_variances: ndarray) -> float:
    """The amplitude that white noise, with these variances in the channels, hardly ever reaches."""
    channel_shares = np.square(atoms).sum(2).mean(0)
    return _THRESHOLD_DEVIATIONS * float(np.sqrt(channel_shares @ noise_variances))


def unit_atoms(atoms: ndarray) -> ndarray:
    """Each atom of a 3-D array, divided by its norm."""
    return atoms / np.linalg.norm(atoms, axis=(1, 2), keepdims=True)


def _descent_step(parts: Decomposition) -> ndarray:
    """A change of the atoms that lowers the squared residual, with the events held fixed.

    Its direction is the negative gradient, divided by each atom's energy. The patterns are linear
    in the atoms, so the best length along that direction has a closed form. ``parts`` is moved too.
    """
    direction = parts.mean_shapes(parts.residual)
    return direction * parts.move_along(parts.sum_of_events(direction))


def _recentred(atoms: ndarray, parts: Decomposition) -> ndarray:
    """Shift each atom by up to a quarter of its length, to hold most of its pattern's energy.

    Beyond its ends, an atom is continued by the signal's mean shape around its events.
    """
    n_atoms, _, atom_length = atoms.shape
    margin = atom_length // 4
    extended = parts.mean_shapes(parts.signal, margin)
    extended[:, :, margin : margin + atom_length] = atoms
    shifted = sliding_window_view(extended, atom_length, 2)  # (atoms, channels, shifts, steps)

    taper = 1 - _END_DISCOUNT * np.linspace(-1, 1, atom_length) ** 2
    energies = np.square(shifted).sum(1) @ taper
    return shifted[np.arange(n_atoms), :, energies.argmax(1)]


def _denoised(atoms: ndarray, energies: ndarray, noise_variances: ndarray) -> ndarray:
    """Unit atoms after a Wiener filter, with 0 in the channels that hold only noise.

    An atom's coefficients are estimated with the precision (its energy) / (the noise's variance).
    Their squares times that precision, the *power*, would be about 1 for noise alone. So the
    signal-to-noise ratio r of a frequency is the atoms' mean power less 1, and its gain is
    r / (r + 1). An atom with more precision than the others has a higher ratio in proportion.

    Args:
        atoms: (n_atoms, channels, atom_length).
        energies: Each atom's sum of squared amplitudes.
        noise_variances: The variance of each channel's noise.
    """
    energies = energies[:, None, None]
    precisions = energies / noise_variances[:, None] + 1  # (atoms, channels, 1)
    spectra = fft.dct(atoms, norm="ortho")
    powers = (spectra**2 * precisions).mean(0)  # (channels, frequencies)
    powers = ndimage.uniform_filter1d(powers, _SMOOTHED_FREQUENCIES)

    channel_powers = powers.mean(1, keepdims=True)
    is_useful = channel_powers >= min(_MIN_CHANNEL_POWER, channel_powers.max())  # One always is.

    ratios = np.maximum(powers - 1, _MIN_SIGNAL_TO_NOISE) * precisions / precisions.mean(0)
    has_events = energies > TINY
    gains = np.where(has_events, ratios / (ratios + 1), 1)
    return unit_atoms(fft.idct(spectra * is_useful * gains, norm="ortho"))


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
