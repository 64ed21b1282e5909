"""A signal as a slow baseline, plus events, plus a residual.

An *event* is one atom at one time, with an amplitude. Atoms are (n_atoms, channels, atom_length)
here, and have unit norm.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.dictionary.convolution import Pursuit, cross_correlations, pursue
from cdl_lightning.kernels.convolution import revise

# This keeps a divisor above zero. It is also the energy of an atom that has no event.
TINY = 1e-20
_BASELINE_DEGREE = 3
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
        """The product of each event's atom with ``x``, which is (channels, time), at its place."""
        windows = x[:, self.starts[:, None] + np.arange(atoms.shape[2])]
        return np.einsum("cet,ect->e", windows, atoms[self.atom_indices])

    def energies(self) -> ndarray:
        """For each atom, the sum of its events' squared amplitudes."""
        return np.bincount(self.atom_indices, self.amplitudes**2, self.n_atoms) + TINY

    def typical_amplitude(self) -> float:
        """The mean absolute amplitude, with each event weighted by its absolute amplitude."""
        return self.energies().sum() / (abs(self.amplitudes).sum() + 1e-9)


class _BaselineFitter:
    """Fits a cubic to the observed steps of each piece, by least squares.

    Each term of the polynomial needs another atom's length of observed steps. So a piece that is
    mostly missing gets a lower degree, or no baseline at all.
    """

    def __init__(self, mask: ndarray, atom_length: int) -> None:
        n_terms = _BASELINE_DEGREE + 1
        times = np.linspace(-1, 1, mask.shape[2])
        self._basis = np.polynomial.legendre.legvander(times, _BASELINE_DEGREE)  # (steps, terms)
        term_products = self._basis[:, :, None] * self._basis[:, None]
        grams = np.tensordot(mask, term_products, 1)  # (channels, pieces, terms, terms)

        has_term = mask.sum(2, keepdims=True) > atom_length * np.arange(n_terms)
        has_both_terms = has_term[..., None] & has_term[..., None, :]
        invertible_grams = np.where(has_both_terms, grams, np.eye(n_terms))
        self._inverse_grams = np.linalg.inv(invertible_grams) * has_both_terms

    def __call__(self, pieces: ndarray) -> ndarray:
        """The baseline at every step of ``pieces``, which must be 0 where they are missing."""
        coefficients = self._inverse_grams @ (pieces @ self._basis)[..., None]
        return coefficients[..., 0] @ self._basis.T


class Decomposition:
    """Fits ``x = baseline + patterns + residual``, where the patterns are the sum of the events.

    At first there are no events. Each call of ``code`` finds them afresh in ``signal``, and then
    fits the baseline again, so repeated calls alternate between the two.

    Args:
        pieces: (channels, pieces, steps of a piece), with NaN where a sample is missing.
        atom_length: The number of steps in an atom.

    Attributes:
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

    def __init__(self, pieces: ndarray, atom_length: int) -> None:
        self.atom_length = atom_length
        self.mask = ~np.isnan(pieces)
        self.x = np.where(self.mask, pieces, 0)
        self.has_sample = self.mask.any(0).ravel()
        self.n_observed = self.mask.sum((1, 2))
        self.events = Events(np.empty(0, int), np.empty(0, int), np.empty(0), n_atoms=0)
        self.correlation_spread = 0.0

        n_channels, n_pieces, piece_length = pieces.shape
        self._n_steps = n_pieces * piece_length
        self._fit_baseline = _BaselineFitter(self.mask, atom_length)
        self._set_patterns(np.zeros((n_channels, self._n_steps)))

    def code(self, atoms: ndarray, threshold: float) -> float:
        """Find the events whose amplitudes exceed ``threshold``, and then the baseline.

        Returns:
            The objective, ``|residual|^2 + threshold^2 * (number of events)``.
        """
        filters = torch.from_numpy(atoms).float()
        pursuit = pursue(torch.from_numpy(self.signal).float()[None], filters, threshold)
        self.events = _revised_events(pursuit, filters, threshold)

        # The scores are the correlations over the threshold. These shifts do not overlap.
        scores = pursuit.scores.numpy()[0, :: self.atom_length]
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
        """Each channel's median, over blocks of an atom's length, of the mean squared residual."""
        shape = (len(self.x), -1, self.atom_length)
        energies = np.square(self.residual).reshape(shape).sum(2)
        counts = self.mask.reshape(shape).sum(2)
        variances = np.zeros(len(self.x))
        for channel in np.flatnonzero(self.n_observed):
            is_used = counts[channel] > 0
            variances[channel] = np.median(energies[channel, is_used] / counts[channel, is_used])
        return variances

    def sum_of_events(self, atoms: ndarray) -> ndarray:
        """(channels, time): the signal that the present events give with these atoms."""
        events = self.events
        steps = (events.starts[:, None] + np.arange(self.atom_length)).ravel()
        # (channels, events, atom_length)
        values = atoms.swapaxes(0, 1)[:, events.atom_indices] * events.amplitudes[:, None]
        return np.stack([np.bincount(steps, channel.ravel(), self._n_steps) for channel in values])

    def mean_shapes(self, x: ndarray, margin: int = 0) -> ndarray:
        """For each atom, the shape that best fits ``x`` at its events, if overlaps are ignored.

        With amplitudes a, that is ``sum(a * window of x) / sum(a ** 2)`` over the atom's events.

        Args:
            x: (channels, time).
            margin: The windows reach this many steps beyond each end of an event.

        Returns:
            (n_atoms, channels, atom_length + 2 * margin).
        """
        events = self.events
        is_of_atom = events.atom_indices == np.arange(events.n_atoms)[:, None]
        weights = is_of_atom * events.amplitudes / events.energies()[:, None]  # (atoms, events)
        steps = events.starts[:, None] + np.arange(-margin, self.atom_length + margin)
        windows = x.take(steps, 1, mode="clip")  # (channels, events, steps)
        return (weights @ windows).swapaxes(0, 1)

    def _set_patterns(self, patterns: ndarray) -> None:
        """Take these patterns, and fit the baseline to what they leave of ``x``."""
        unexplained = (self.x - patterns.reshape(self.x.shape)) * self.mask
        baseline = self._fit_baseline(unexplained)
        self.patterns = patterns
        self.baseline = baseline.reshape(patterns.shape)
        self.residual = ((unexplained - baseline) * self.mask).reshape(patterns.shape)
        self.signal = self.residual + patterns


def _revised_events(pursuit: Pursuit, atoms: torch.Tensor, threshold: float) -> Events:
    """The pursuit's events, after coordinate descent on each one's atom, start and amplitude.

    The pursuit's scores are updated in place, to those of the new residual.
    """
    n_atoms, _, atom_length = atoms.shape
    places = torch.cat([events.places for events in pursuit.rounds]).numpy()
    values = torch.cat([events.values for events in pursuit.rounds]).numpy()
    scores = pursuit.scores.numpy().ravel()
    table = cross_correlations(atoms).flatten(1).numpy()
    for _ in range(_REVISION_PASSES):
        revise(scores, table, places, values)
        # Drop the events that were set to 0, and add up those that came to share a place.
        survives = values != 0
        places, merged_indices = np.unique(places[survives], return_inverse=True)
        values = np.bincount(merged_indices, values[survives]).astype(np.float32)

    padded_starts, atom_indices = np.divmod(places, n_atoms)
    return Events(
        starts=padded_starts - atom_length,  # The scores begin with an atom's length of padding.
        atom_indices=atom_indices,
        amplitudes=threshold * values.astype(float),
        n_atoms=n_atoms,
    )
