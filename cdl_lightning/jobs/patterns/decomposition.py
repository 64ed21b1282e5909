"""A signal as a slow baseline, plus events, plus a residual.

An *event* is one atom at one position, with an amplitude. Atoms are (n_atoms, channels,
*atom_shape) here, and have unit norm. The *steps* of an image are its pixels, and its *time* runs
through them row by row.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.dictionary.convolution import (
    Pursuit,
    Shape,
    as_matrix,
    margins_of,
    pursue,
    window_offsets,
)
from cdl_lightning.jobs.patterns.baseline import BaselineFitter, as_tiles
from cdl_lightning.kernels.convolution import revise

# This keeps a divisor above zero. It is also the energy of an atom that has no event.
TINY = 1e-20
_REVISION_PASSES = 3
# The standard deviation of a centred Gaussian, over its median absolute value.
_DEVIATION_PER_MEDIAN = 1.48


@dataclass(frozen=True, eq=False)
class Events:
    """The arrays have one entry for each event, in order of time."""

    starts: ndarray
    """The step of each event's first sample, counted through all pieces."""
    atom_indices: ndarray
    amplitudes: ndarray
    n_atoms: int

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, index: ndarray | slice) -> "Events":
        return Events(
            self.starts[index], self.atom_indices[index], self.amplitudes[index], self.n_atoms
        )

    def correlations(self, x: ndarray, atoms: ndarray) -> ndarray:
        """The product of each event's atom with the recording ``x``, (channels, time)."""
        windows = x[:, self.starts[:, None] + np.arange(atoms.shape[2])]
        return np.einsum("cet,ect->e", windows, atoms[self.atom_indices])

    def energies(self) -> ndarray:
        """For each atom, the sum of its events' squared amplitudes."""
        return np.bincount(self.atom_indices, self.amplitudes**2, self.n_atoms) + TINY

    def typical_amplitude(self) -> float:
        """The mean absolute amplitude, with each event weighted by its absolute amplitude."""
        return self.energies().sum() / (abs(self.amplitudes).sum() + 1e-9)


class Decomposition:
    """Fits ``x = baseline + patterns + residual``, where the patterns are the sum of the events.

    At first there are no events. Each call of ``code`` finds them afresh in ``signal``, and then
    fits the baseline again, so repeated calls alternate between the two.

    Args:
        pieces: (channels, pieces, *extent of a piece), with NaN where a sample is missing.
        atom_shape: An atom's (length,) or (height, width).

    Attributes:
        atom_length: The number of steps in an atom.
        extent: The (time,) or (height, width) of the joined pieces.
        x: The pieces, with 0 where they are missing.
        mask: True where they are observed.
        has_sample: (time,): True where some channel is observed.
        n_observed: The number of observed samples in each channel.
        events: Those that ``code`` found last.
        baseline: (channels, time), where time runs through all pieces.
        patterns: (channels, time).
        residual: (channels, time). It is 0 where a sample is missing.
        signal: ``patterns + residual``. This is ``x`` without its baseline, with the gaps filled
            by the events.
        correlation_spread: A robust standard deviation of the residual's correlations with the
            atoms.
    """

    baseline: ndarray
    patterns: ndarray
    residual: ndarray

    def __init__(self, pieces: ndarray, atom_shape: Shape) -> None:
        self.atom_shape = atom_shape
        self.atom_length = math.prod(atom_shape)
        self.extent = (pieces.shape[1] * pieces.shape[2], *pieces.shape[3:])
        self.mask = ~np.isnan(pieces)
        self.x = np.where(self.mask, pieces, 0)
        self.has_sample = self.mask.any(0).ravel()
        self.n_observed = self.mask.reshape(len(pieces), -1).sum(1)
        self.events = Events(np.empty(0, int), np.empty(0, int), np.empty(0), n_atoms=0)
        self.correlation_spread = 0.0

        self._n_steps = math.prod(self.extent)
        self._fit_baseline = BaselineFitter(self.mask, atom_shape)
        self._set_patterns(np.zeros((len(pieces), self._n_steps)))

    def code(self, atoms: ndarray, threshold: float) -> float:
        """Find the events whose amplitudes exceed ``threshold``, and then the baseline.

        Returns:
            The objective, ``|residual|^2 + threshold^2 * (number of events)``.
        """
        filters = torch.from_numpy(atoms).float()
        signal = torch.from_numpy(self.signal).float().view(1, -1, *self.extent)
        pursuit = pursue(signal, filters, threshold)
        self.events = _revised_events(pursuit, filters, threshold, self.extent)

        # The scores are the correlations over the threshold. These shifts do not overlap.
        scores = pursuit.scores.numpy()[0][tuple(np.s_[::side] for side in self.atom_shape)]
        self.correlation_spread = _DEVIATION_PER_MEDIAN * threshold * np.nanmedian(abs(scores))

        self._set_patterns(self.sum_of_events(atoms))
        return np.square(self.residual).sum() + threshold**2 * len(self.events)

    def keep_events(self, is_kept: ndarray, atoms: ndarray) -> None:
        """Drop the other events, and move the amplitudes of these to make up for them."""
        if is_kept.all():
            return
        kept = self.events.select(is_kept)
        self.events = kept
        self._set_patterns(self.sum_of_events(atoms))

        gradient = kept.correlations(self.residual, atoms)
        self.events = replace(kept, amplitudes=gradient)
        length = self.move_along(self.sum_of_events(atoms))
        self.events = replace(kept, amplitudes=kept.amplitudes + length * gradient)

    def move_along(self, change: ndarray) -> float:
        """Add the best multiple of ``change`` to the patterns, and return that multiple.

        The baseline moves too. If it were held fixed, a periodic signal's mean would take many
        passes to get from the baseline into the atoms.
        """
        observed_change = change.reshape(self.x.shape) * self.mask
        baseline_change = self._fit_baseline(observed_change)
        net_change = (observed_change - baseline_change * self.mask).reshape(change.shape)
        net_energy = np.vdot(net_change, net_change) + TINY
        length = float(np.vdot(net_change, self.residual) / net_energy)
        self.patterns = self.patterns + length * change
        self.baseline = self.baseline - length * baseline_change.reshape(change.shape)
        self.residual = self.residual - length * net_change
        self.signal = self.residual + self.patterns
        return length

    def explained_share(self) -> float:
        """The share of the observed energy about the baseline that the events remove."""
        energy = np.square(self.signal * self.mask.reshape(self.signal.shape)).sum()
        return float(max(0, 1 - (np.square(self.residual).sum() + TINY) / (energy + TINY)))

    def usual_residual_variances(self) -> ndarray:
        """Each channel's median, over blocks of an atom's size, of the mean squared residual."""
        energies = as_tiles(np.square(self.residual).reshape(self.x.shape), self.atom_shape).sum(2)
        counts = as_tiles(self.mask, self.atom_shape).sum(2)
        variances = np.zeros(len(self.x))
        for channel in np.flatnonzero(self.n_observed):
            is_used = counts[channel] > 0
            variances[channel] = np.median(energies[channel, is_used] / counts[channel, is_used])
        return variances

    def sum_of_events(self, atoms: ndarray) -> ndarray:
        """(channels, time): the signal that the present events give with these atoms."""
        events = self.events
        offsets = window_offsets(self.atom_shape, self.extent)
        steps = (events.starts[:, None] + offsets.ravel()).ravel()
        flat_atoms = atoms.reshape(*atoms.shape[:2], -1)
        # (channels, events, atom_length)
        values = flat_atoms.swapaxes(0, 1)[:, events.atom_indices] * events.amplitudes[:, None]
        return np.stack([np.bincount(steps, channel.ravel(), self._n_steps) for channel in values])

    def mean_shapes(self, x: ndarray, margins: Shape | int = 0) -> ndarray:
        """For each atom, the shape that best fits ``x`` at its events, if overlaps are ignored.

        With amplitudes a, that is ``sum(a * window of x) / sum(a ** 2)`` over the atom's events.

        Args:
            x: (channels, time).
            margins: Along each axis, the windows reach so many steps beyond an event's ends.

        Returns:
            (n_atoms, channels, *shape of a window).
        """
        events = self.events
        is_of_atom = events.atom_indices == np.arange(events.n_atoms)[:, None]
        weights = is_of_atom * events.amplitudes / events.energies()[:, None]  # (atoms, events)
        reach = np.broadcast_to(margins, len(self.extent))
        offsets = window_offsets(tuple(self.atom_shape + 2 * reach), self.extent)
        steps = events.starts[:, None] + (offsets.ravel() - offsets[tuple(reach)])
        windows = x.take(steps, 1, mode="clip")  # (channels, events, steps)
        return (weights @ windows).swapaxes(0, 1).reshape(-1, len(x), *offsets.shape)

    def _set_patterns(self, patterns: ndarray) -> None:
        """Take these patterns, and fit the baseline to what they leave of ``x``."""
        unexplained = (self.x - patterns.reshape(self.x.shape)) * self.mask
        baseline = self._fit_baseline(unexplained)
        self.patterns = patterns
        self.baseline = baseline.reshape(patterns.shape)
        self.residual = ((unexplained - baseline) * self.mask).reshape(patterns.shape)
        self.signal = self.residual + patterns


def _revised_events(
    pursuit: Pursuit, atoms: torch.Tensor, threshold: float, extent: Shape
) -> Events:
    """The pursuit's events, after coordinate descent on each one's atom, start and amplitude.

    The pursuit's scores are updated in place, to those of the new residual.
    """
    places = torch.cat([events.places for events in pursuit.rounds]).numpy()
    values = torch.cat([events.values for events in pursuit.rounds]).numpy()
    scores = as_matrix(pursuit.scores).numpy()
    for _ in range(_REVISION_PASSES):
        revise(scores, pursuit.table.numpy(), places, values)
        # Drop the events that were set to 0, and add up those that came to share a place.
        survives = values != 0
        places, merged_indices = np.unique(places[survives], return_inverse=True)
        values = np.bincount(merged_indices, values[survives]).astype(np.float32)

    *padded_starts, atom_indices = np.unravel_index(places, pursuit.scores.shape[1:])
    starts = np.array(padded_starts) - np.array(margins_of(atoms.shape[2:]))[:, None]
    return Events(
        starts=np.ravel_multi_index(tuple(starts), extent),
        atom_indices=atom_indices,
        amplitudes=threshold * values.astype(float),
        n_atoms=len(atoms),
    )
