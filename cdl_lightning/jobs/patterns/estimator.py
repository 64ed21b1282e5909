"""Convolutional dictionary learning, in scikit-learn's manner."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeGuard

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.base.tensors import masked_as_nan
from cdl_lightning.jobs.patterns.decomposition import Decomposition
from cdl_lightning.jobs.patterns.learning import learn
from cdl_lightning.jobs.patterns.pieces import JoinedRecordings, find_bursts, join, without_spikes
from cdl_lightning.jobs.patterns.update import unit_atoms

# For new recordings, the events and the baseline are fitted in turn this many times.
_CODING_ROUNDS = 6
# A channel counts as white noise if it stays under both of these. A Gaussian's kurtosis is 3.
_MAX_NOISE_KURTOSIS = 4
_MAX_NOISE_AUTOCORRELATION = 0.1
# In a channel's roughness, the weight of its squared values beside its squared differences.
_VALUE_WEIGHT = 1 / 8
# A roughness under this share of a channel's largest value is only rounding error.
_FLAT_ROUGHNESS = 1e-12


class _CodedRecordings(NamedTuple):
    joined: JoinedRecordings
    parts: Decomposition
    """Its channels are divided by ``scale_``."""


class ConvDictionaryLearner(BaseEstimator):
    """Learns the patterns that repeat in recordings, and finds where they occur.

    It fits ``x = a slow baseline + events + noise``, where an event is one atom at one time, with
    an amplitude. In every method, ``x`` is (time,), (time, channels) or a frame, and a list or a
    3-D array holds several recordings. NaN is a missing sample.

    Args:
        n_atoms: The number of patterns.
        atom_length: The number of time steps in a pattern.
        random_state: Makes the fit repeat exactly.

    Attributes:
        components_: The unit atoms in the input's units, (n_atoms, atom_length, channels). The one
            that explains most comes first.
        scale_: What each channel is divided by, so that its units do not matter.
        threshold_: The least amplitude of an event, after that division.
    """

    def __init__(
        self,
        n_atoms: int,
        atom_length: int,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_atoms = n_atoms
        self.atom_length = atom_length
        self.random_state = random_state

    def fit(self, x: ArrayLike, y: object = None) -> Self:
        """Learn the atoms from the recordings ``x``. ``y`` is ignored."""
        n_atoms = checks.whole("n_atoms", self.n_atoms)
        atom_length = checks.whole("atom_length", self.atom_length, least=2)
        pieces = join(self._checked_recordings(x, reset=True), atom_length).pieces
        seed = seed_from(self.random_state)

        cleaned = without_spikes(pieces, atom_length)
        cleaned[find_bursts(cleaned)] = np.nan
        # If only noise is left without the spikes and bursts, then they are the patterns.
        self._drops_spikes = not _is_only_noise(Decomposition(cleaned, atom_length))
        if self._drops_spikes:
            pieces = cleaned

        self.scale_ = _channel_scales(Decomposition(pieces, atom_length))
        dictionary = learn(pieces / self.scale_[:, None, None], n_atoms, atom_length, seed)
        self.threshold_ = dictionary.threshold
        self.components_ = unit_atoms(dictionary.atoms.swapaxes(1, 2) * self.scale_)
        return self

    def events(self, x: ArrayLike) -> ndarray:
        """The events of ``x`` in time order, as records of ``recording, start, atom, amplitude``.

        An event adds ``amplitude * components_[atom]`` from step ``start`` on. One that an end of
        its recording cuts off starts before 0, or reaches past the end.
        """
        joined, parts = self._code(x)
        events = parts.events
        recordings = np.searchsorted(joined.ends[:-1], events.starts, "right")
        starts = events.starts - joined.starts[recordings]
        # The coded atoms were the components in scaled units, divided by these norms.
        norms = np.linalg.norm(self.components_ / self.scale_, axis=(1, 2))
        amplitudes = events.amplitudes / norms[events.atom_indices]
        columns = [recordings, starts, events.atom_indices, amplitudes]
        return np.rec.fromarrays(columns, formats=None, names="recording,start,atom,amplitude")

    def reconstruct(self, x: ArrayLike) -> ndarray | list[ndarray]:
        """The baseline plus the events, in the shape of ``x``: the signal without its noise."""
        joined, parts = self._code(x)
        fitted = (parts.baseline + parts.patterns).T * self.scale_  # (time, channels)
        spans = zip(joined.starts, joined.ends, strict=True)
        recordings = [fitted[start:end] for start, end in spans]
        if _is_list_of_recordings(x):
            pairs = zip(recordings, x, strict=True)
            return [recording.reshape(np.shape(original)) for recording, original in pairs]
        return np.stack(recordings).reshape(np.shape(x))

    def _code(self, x: ArrayLike) -> _CodedRecordings:
        """Prepare new recordings as in training, and fit their events and their baseline."""
        check_is_fitted(self, "components_")
        joined = join(self._checked_recordings(x, reset=False), self.atom_length)
        pieces = joined.pieces
        if self._drops_spikes:
            pieces = without_spikes(pieces, self.atom_length)

        parts = Decomposition(pieces / self.scale_[:, None, None], self.atom_length)
        atoms = unit_atoms(self.components_ / self.scale_).swapaxes(1, 2)
        for _ in range(_CODING_ROUNDS):
            parts.code(atoms, self.threshold_)
        return _CodedRecordings(joined, parts)

    def _checked_recordings(self, x: ArrayLike, reset: bool) -> list[ndarray]:
        """The recordings in ``x``, each as floats of (time, channels).

        With ``reset``, the first one sets the channels that all later recordings must have.
        """
        return [
            self._checked_recording(recording, number, reset=reset and number == 0)
            for number, recording in enumerate(_split_into_recordings(masked_as_nan(x)))
        ]

    def _checked_recording(self, recording: ArrayLike, number: int, reset: bool) -> ndarray:
        if np.ndim(recording) == 1:
            recording = np.asarray(recording)[:, None]
        shape = np.shape(recording)
        if len(shape) != 2 or shape[0] < max(self.atom_length, shape[1]):
            raise ValueError(
                f"recording {number} has shape {shape}, not (time, channels) with "
                f"time >= max(channels, atom_length={self.atom_length}); are the axes swapped?"
            )
        try:
            return validate_data(
                self, recording, reset=reset, dtype=float, ensure_all_finite="allow-nan"
            )
        except TypeError as error:
            raise ValueError("x must hold only numbers: move times to the index") from error


def _split_into_recordings(x: ArrayLike) -> Sequence[ArrayLike]:
    """An empty 3-D array counts as one recording, so that its shape is refused by name."""
    if _is_list_of_recordings(x):
        return x
    if np.ndim(x) == 3 and np.shape(x)[0] > 0:
        return list(np.asarray(x))
    return [x]


def _is_list_of_recordings(x: object) -> TypeGuard[Sequence[ArrayLike]]:
    """A list of numbers is not: it is one recording."""
    return isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 0


def _is_only_noise(parts: Decomposition) -> bool:
    """Whether no channel's residual has heavy tails, or resembles itself a step later."""
    x = parts.residual
    energies = np.square(x).sum(1) + 1e-300
    kurtoses = np.square(np.square(x) / energies[:, None]).sum(1) * parts.n_observed
    autocorrelations = (x[:, 1:] * x[:, :-1]).sum(1) / energies
    has_light_tails = kurtoses < _MAX_NOISE_KURTOSIS
    is_white = abs(autocorrelations) < _MAX_NOISE_AUTOCORRELATION
    return bool((has_light_tails & is_white).all())


def _channel_scales(parts: Decomposition) -> ndarray:
    """Each channel's roughness without its baseline, or a harmless divisor if it has none.

    The differences between neighbouring steps measure the noise. The values themselves count a
    little too, or else a smooth channel would outweigh all others.
    """
    squared_differences = np.square(np.diff(parts.residual)).sum(1)
    squared_values = np.square(parts.residual).sum(1)
    energies = squared_differences + _VALUE_WEIGHT * squared_values
    roughness = np.sqrt(energies / parts.n_observed.clip(1))

    peaks = abs(parts.x).max((1, 2))
    is_flat = roughness <= _FLAT_ROUGHNESS * peaks
    if is_flat.all():
        raise ValueError("x has no patterns: each channel is missing, constant or a trend")
    return np.where(is_flat, peaks + 1, roughness)
