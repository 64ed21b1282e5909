"""Finding the events of learned patterns in a signal."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.dictionary.convolution import cross_correlations
from cdl_lightning.jobs.patterns.bursts import unexplained_bursts, unrepeated_bursts
from cdl_lightning.jobs.patterns.decomposition import TINY, Decomposition, Events
from cdl_lightning.jobs.patterns.faults import lost_steps, without_codes, without_wild_runs
from cdl_lightning.jobs.patterns.pieces import join, without_spikes
from cdl_lightning.jobs.patterns.update import decompose, in_input_units, unit_atoms

# A large burst may hide a smaller one, so the search for them is repeated up to so many times.
_BURST_SEARCHES = 3
# An event with more of its energy in a burst may only fit the burst's edge.
_MAX_SHARE_IN_BURST = 0.2

_QUIET_QUANTILE = 0.2
_LOUD_QUANTILE = 0.95
# A signal's gain is judged only from so many atom lengths, and is taken as 1 within this factor.
_MIN_BLOCKS_FOR_GAIN = 8
_GAIN_TOLERANCE = 1.5

# An event under this share of another, times the overlap of their envelopes, only corrects the
# other's shape. The envelopes are smoothed over this share of an atom's length.
_CORRECTION_SHARE = 0.4
_ENVELOPE_SMOOTHING = 1 / 16


class Levels(NamedTuple):
    """A signal's root mean square about its baseline, in blocks of one atom's length."""

    quiet: float
    """Both are 0 if the blocks are too few."""
    loud: float

    @classmethod
    def of(cls, parts: Decomposition) -> Self:
        blocks = np.square(parts.signal).sum(0).reshape(-1, parts.atom_length)
        n_observed = parts.has_sample.reshape(blocks.shape).sum(1)
        is_used = (n_observed > parts.atom_length / 2) & (blocks.sum(1) > TINY)
        if is_used.sum() < _MIN_BLOCKS_FOR_GAIN:
            return cls(quiet=0.0, loud=0.0)
        levels = np.sqrt(blocks.sum(1)[is_used] / n_observed[is_used])
        return cls(*np.quantile(levels, [_QUIET_QUANTILE, _LOUD_QUANTILE]).tolist())

    def gain_over(self, training: Self) -> float:
        """The factor by which both levels differ from those of training, or else 1.

        More noise or fewer events move only one of the levels, and another gain moves both.
        """
        if not self.quiet or not training.quiet:
            return 1.0
        gain = float(np.median([self.quiet / training.quiet, self.loud / training.loud, 1]))
        return 1.0 if 1 / _GAIN_TOLERANCE < gain < _GAIN_TOLERANCE else gain


@dataclass(frozen=True, eq=False, kw_only=True)
class CodedSignal:
    """A signal's events, with steps counted from its start and amplitudes in its units."""

    events: Events
    fitted: ndarray
    """The baseline plus the events, (time, channels)."""
    in_burst: ndarray
    """(time,): True where the signal was taken as missing, since the atoms do not explain it."""
    fault_steps: ndarray
    """The steps whose fault codes or flat wild runs were taken as missing."""
    gain: float
    """Its scale over that of training."""
    explained_share: float
    """The events' share of the energy about the baseline."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Patterns:
    """What was learned. All but ``scale`` is in the units of channels that are divided by it."""

    atoms: ndarray
    """Unit atoms, (n_atoms, channels, atom_length)."""
    scale: ndarray
    threshold: float
    typical_amplitude: float
    levels: Levels
    drops_spikes: bool

    @property
    def components(self) -> ndarray:
        """Unit atoms in the input's units, (n_atoms, atom_length, channels)."""
        components, _ = in_input_units(self.atoms, self.scale)
        return components

    def code(self, x: ndarray) -> CodedSignal:
        """The events of ``x``, which is (time, channels) with NaN for a missing sample."""
        atom_length = self.atoms.shape[2]
        measured = without_codes(x)
        if self.drops_spikes:
            measured = without_wild_runs(measured)
        pieces, (start,), (end,) = join([measured], atom_length)
        if self.drops_spikes:
            pieces = without_spikes(pieces, atom_length)
        pieces = pieces / self.scale[:, None, None]
        gain = self._gain(pieces)
        parts, in_burst = self.decompose_around_bursts(pieces / gain)
        is_in_burst = _shares_within(in_burst, parts.events, self.atoms) > _MAX_SHARE_IN_BURST
        is_correction = _are_corrections(parts.events, self.atoms)
        parts.keep_events(~(is_in_burst | is_correction), self.atoms)

        events = parts.events
        _, norms = in_input_units(self.atoms, self.scale)
        amplitudes = gain * events.amplitudes * norms[events.atom_indices]
        return CodedSignal(
            events=Events(events.starts - start, events.atom_indices, amplitudes, events.n_atoms),
            fitted=gain * (parts.baseline + parts.patterns).T[start:end] * self.scale,
            in_burst=in_burst[start:end],
            fault_steps=lost_steps(x, measured),
            gain=gain,
            explained_share=parts.explained_share(),
        )

    def decompose_around_bursts(self, pieces: ndarray) -> tuple[Decomposition, ndarray]:
        """The decomposition, and the steps that it leaves out. They become NaN in ``pieces``."""
        parts = self._decompose(pieces)
        in_burst = np.zeros_like(parts.has_sample)
        for _ in range(_BURST_SEARCHES):
            in_new_burst = unexplained_bursts(parts, self.atoms, self.typical_amplitude)
            if not in_new_burst.any():
                break
            in_burst |= in_new_burst
            pieces[:, in_burst.reshape(pieces.shape[1:])] = np.nan
            parts = self._decompose(pieces)
        return parts, in_burst

    def _gain(self, pieces: ndarray) -> float:
        """The scale of the signal outside its bursts, over that of training."""
        parts = Decomposition(pieces, self.atoms.shape[2:])
        in_burst = unrepeated_bursts(parts).reshape(pieces.shape[1:])
        if in_burst.any():
            parts = Decomposition(np.where(in_burst, np.nan, pieces), parts.atom_shape)
        return Levels.of(parts).gain_over(self.levels)

    def _decompose(self, pieces: ndarray) -> Decomposition:
        return decompose(pieces, self.atoms, self.threshold, self.typical_amplitude)


def _shares_within(is_marked: ndarray, events: Events, atoms: ndarray) -> ndarray:
    """The share of each event's energy that lies in the marked steps."""
    return events.correlations(is_marked[None], np.square(atoms).sum(1, keepdims=True))


def _are_corrections(events: Events, atoms: ndarray) -> ndarray:
    """True for each event that lies on a much larger one, whose misfit it only makes up for."""
    atom_length = atoms.shape[2]
    powers = np.square(atoms).sum(1, keepdims=True)
    powers = ndimage.gaussian_filter1d(powers, _ENVELOPE_SMOOTHING * atom_length, mode="constant")
    overlaps = cross_correlations(torch.from_numpy(unit_atoms(np.sqrt(powers))).float()).numpy()

    sizes = abs(events.amplitudes)
    is_correction = np.zeros(len(events), bool)
    for distance in range(1, len(events)):
        lags = events.starts[distance:] - events.starts[:-distance]
        earlier = np.flatnonzero(lags < atom_length)
        if not len(earlier):
            break
        later = earlier + distance
        lag_indices = lags[earlier] + atom_length - 1
        overlap = overlaps[events.atom_indices[earlier], lag_indices, events.atom_indices[later]]
        is_correction[earlier] |= sizes[earlier] < _CORRECTION_SHARE * overlap * sizes[later]
        is_correction[later] |= sizes[later] < _CORRECTION_SHARE * overlap * sizes[earlier]
    return is_correction
