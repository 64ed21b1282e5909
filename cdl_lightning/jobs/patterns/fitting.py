"""From training signals to patterns: clean them, scale their channels, and learn the atoms."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.jobs.patterns.bursts import unrepeated_bursts
from cdl_lightning.jobs.patterns.coding import Levels, Patterns
from cdl_lightning.jobs.patterns.decomposition import Decomposition
from cdl_lightning.jobs.patterns.faults import lost_steps, without_codes, without_wild_runs
from cdl_lightning.jobs.patterns.learning import learn
from cdl_lightning.jobs.patterns.pieces import find_outsized, join, without_spikes

# A channel counts as white noise if it stays under both of these. A Gaussian's kurtosis is 3.
_MAX_NOISE_KURTOSIS = 4
_MAX_NOISE_AUTOCORRELATION = 0.1
# In a channel's roughness, the weight of its squared values beside its squared differences.
_VALUE_WEIGHT = 1 / 8
# A roughness under this share of a channel's largest value is only rounding error.
_FLAT_ROUGHNESS = 1e-12
# So many of the pieces that were not learned from are coded, to see whether they deserve a note.
_MAX_SUSPECT_PIECES = 12


class Fitted(NamedTuple):
    patterns: Patterns
    explained_share: float
    """The events' share of the energy about the baseline, in the sample that was learned from."""
    has_bursts: bool
    """Whether loud stretches were left out that are no pattern."""
    n_fault_steps: int
    """The number of steps whose fault codes or flat wild runs were taken as missing."""


class _Cleaned(NamedTuple):
    pieces: ndarray
    """The joined signals, with NaN for each fault."""
    scale: ndarray
    """Their ``channel_scales``."""
    drops_spikes: bool
    """Whether wild runs, spikes and outsized pieces count as faults, as fault codes always do."""
    has_outsized: bool
    """Whether outsized pieces were left out."""
    n_fault_steps: int


def fit_patterns(signals: list[ndarray], n_atoms: int, atom_length: int, seed: int) -> Fitted:
    """Learn from ``signals``, each of which is (time, channels) with NaN for a missing sample."""
    atom_shape = (atom_length,)
    cleaned = _without_faults(signals, atom_length)
    pieces = cleaned.pieces

    scale = cleaned.scale
    parts = Decomposition(pieces / scale[:, None, None], atom_shape)
    in_burst = unrepeated_bursts(parts).reshape(pieces.shape[1:])
    calm_pieces = np.where(in_burst, np.nan, pieces)
    if in_burst.any():
        scale = channel_scales(Decomposition(calm_pieces, atom_shape))
        parts = Decomposition(calm_pieces / scale[:, None, None], atom_shape)

    dictionary, sample = learn(calm_pieces / scale[:, None, None], n_atoms, atom_shape, seed)
    patterns = Patterns(
        atoms=dictionary.atoms,
        scale=scale,
        threshold=float(dictionary.threshold),
        typical_amplitude=float(sample.events.typical_amplitude()),
        levels=Levels.of(parts),
        drops_spikes=cleaned.drops_spikes,
    )
    has_bursts = cleaned.has_outsized or _is_any_unexplained(patterns, pieces, in_burst)
    return Fitted(patterns, sample.explained_share(), has_bursts, cleaned.n_fault_steps)


def _without_faults(signals: list[ndarray], atom_length: int) -> _Cleaned:
    """Leave out fault codes, wild runs, spikes and outsized pieces.

    If only noise is left without the last three, they are the patterns, and stay.
    """
    atom_shape = (atom_length,)
    measured = [without_codes(signal) for signal in signals]
    without_runs = [without_wild_runs(signal) for signal in measured]
    pieces = without_spikes(join(without_runs, atom_length).pieces, atom_length)
    is_outsized = find_outsized(pieces)
    pieces[is_outsized] = np.nan
    parts = Decomposition(pieces, atom_shape)

    drops_spikes = not is_only_noise(parts)
    if drops_spikes:
        measured = without_runs
    else:
        pieces = join(measured, atom_length).pieces
        parts = Decomposition(pieces, atom_shape)
    return _Cleaned(
        pieces=pieces,
        scale=channel_scales(parts),
        drops_spikes=drops_spikes,
        has_outsized=drops_spikes and bool(is_outsized.any()),
        n_fault_steps=sum(len(steps) for steps in map(lost_steps, signals, measured)),
    )


def _is_any_unexplained(patterns: Patterns, pieces: ndarray, is_suspect: ndarray) -> bool:
    """Whether some suspect steps, (pieces, steps), are a burst and not just overlapping events."""
    is_chosen = is_suspect.any(1)
    is_chosen &= is_chosen.cumsum() <= _MAX_SUSPECT_PIECES
    if not is_chosen.any():
        return False
    # The neighbouring pieces complete the events at the edges, and show what residual is usual.
    is_chosen = ndimage.binary_dilation(is_chosen, iterations=2)
    scaled_pieces = pieces[:, is_chosen] / patterns.scale[:, None, None]
    _, in_burst = patterns.decompose_around_bursts(scaled_pieces)
    return bool((in_burst & is_suspect[is_chosen].ravel()).any())


def is_only_noise(parts: Decomposition) -> bool:
    """Whether no channel's residual has heavy tails, or resembles itself a step later."""
    x = parts.residual
    energies = np.square(x).sum(1) + 1e-300
    kurtoses = np.square(np.square(x) / energies[:, None]).sum(1) * parts.n_observed
    autocorrelations = (x[:, 1:] * x[:, :-1]).sum(1) / energies
    has_light_tails = kurtoses < _MAX_NOISE_KURTOSIS
    is_white = abs(autocorrelations) < _MAX_NOISE_AUTOCORRELATION
    return bool((has_light_tails & is_white).all())


def channel_scales(parts: Decomposition) -> ndarray:
    """Each channel's roughness without its baseline, or a harmless divisor if it has none.

    The differences between neighbouring steps measure the noise. The values themselves count a
    little too, or else a smooth channel would outweigh all others.
    """
    squared_differences = np.square(np.diff(parts.residual)).sum(1)
    squared_values = np.square(parts.residual).sum(1)
    energies = squared_differences + _VALUE_WEIGHT * squared_values
    roughness = np.sqrt(energies / parts.n_observed.clip(1))

    peaks = abs(parts.x).reshape(len(parts.x), -1).max(1)
    is_flat = roughness <= _FLAT_ROUGHNESS * peaks
    if is_flat.all():
        raise ValueError("there are no patterns: each channel is missing, constant or a trend")
    return np.where(is_flat, peaks + 1, roughness)
