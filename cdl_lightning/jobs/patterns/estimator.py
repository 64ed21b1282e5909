"""Repeated patterns as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy import ndimage
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.jobs.patterns.learning import Decomposition, learn, unit


class ConvDictionaryLearner(BaseEstimator):
    """Learns the patterns that repeat in recordings, and finds where they occur.

    ``x`` is (time,), (time, channels) or a frame; a list or a 3-D array holds several recordings.
    NaN is a missing sample. After ``fit``, ``components_`` holds the unit atoms in the input's
    units, as (n_atoms, atom_length, channels), the one that explains most first.
    """

    def __init__(self, n_atoms: int, atom_length: int, random_state: Any = None) -> None:
        self.n_atoms, self.atom_length, self.random_state = n_atoms, atom_length, random_state

    def fit(self, x: Any, y: Any = None) -> Self:
        n_atoms = checks.whole("n_atoms", self.n_atoms)
        length = checks.whole("atom_length", self.atom_length, 2)
        joined, _ = _joined(self._recordings(x, reset=True), length)
        cleaned = _without_spikes(joined, length)
        # Up to four pieces with ten times the range of all the others hold artefacts.
        ranges = np.nan_to_num(np.fmax.reduce(cleaned, 2) - np.fmin.reduce(cleaned, 2))
        cleaned[ranges > 10 * np.sort(ranges)[:, [-1 - min(4, ranges.shape[1] // 10)]]] = np.nan
        self._drops_spikes = not _is_only_noise(Decomposition(cleaned, length))
        joined = cleaned if self._drops_spikes else joined  # Else they are the patterns.
        parts, seed = Decomposition(joined, length), seed_from(self.random_state)
        # Differences measure the noise, and the second term keeps a smooth channel from ruling.
        energy = np.square(np.diff(parts.residual)).sum(1) + np.square(parts.residual).sum(1) / 8
        scale, peak = np.sqrt(energy / parts.seen.sum((1, 2)).clip(1)), abs(parts.x).max((1, 2))
        if (flat := scale <= 1e-12 * peak).all():
            raise ValueError("x has no patterns: each channel is missing, constant or a trend")
        self.scale_ = np.where(flat, peak + 1, scale)
        atoms, self.threshold_ = learn(joined / self.scale_[:, None, None], n_atoms, length, seed)
        self.components_ = unit(atoms.swapaxes(1, 2) * self.scale_)
        return self

    def events(self, x: Any) -> ndarray:
        """A record array in order of time, with ``recording, start, atom, amplitude``.

        An event adds ``amplitude * components_[atom]`` from step ``start`` on. One that an end of
        its recording cuts off starts before 0, or reaches past the end.
        """
        parts, spans = self._decompose(x)
        recording = np.searchsorted(spans[:-1, 1], parts.start, "right")
        norms = np.linalg.norm(self.components_ / self.scale_, axis=(1, 2))[parts.atom]
        columns = recording, parts.start - spans[recording, 0], parts.atom, parts.amplitude / norms
        return np.rec.fromarrays(columns, formats=None, names="recording,start,atom,amplitude")

    def reconstruct(self, x: Any) -> ndarray | list[ndarray]:
        """The baseline plus the events, in the shape of ``x``: the signal without its noise."""
        parts, spans = self._decompose(x)
        whole = (parts.baseline.reshape(parts.patterns.shape) + parts.patterns).T * self.scale_
        if _is_list(x):
            return [whole[a:b].reshape(np.shape(r)) for r, (a, b) in zip(x, spans, strict=True)]
        return np.stack([whole[a:b] for a, b in spans]).reshape(np.shape(x))

    def _decompose(self, x: Any) -> tuple[Decomposition, ndarray]:
        check_is_fitted(self, "components_")
        joined, spans = _joined(self._recordings(x, reset=False), self.atom_length)
        joined = _without_spikes(joined, self.atom_length) if self._drops_spikes else joined
        parts = Decomposition(joined / self.scale_[:, None, None], self.atom_length)
        for _ in range(6):
            parts.code(unit(self.components_ / self.scale_).swapaxes(1, 2), self.threshold_)
        return parts, spans

    def _recordings(self, x: Any, reset: bool) -> list[ndarray]:
        recordings, rules = [], {"dtype": float, "ensure_all_finite": "allow-nan"}
        for number, item in enumerate(x if _is_list(x) or (np.ndim(x) == 3 and len(x)) else [x]):
            item = np.asarray(item)[:, None] if np.ndim(item) == 1 else item
            if np.ndim(item) != 2 or len(item) < max(self.atom_length, np.shape(item)[1]):
                raise ValueError(
                    f"recording {number} has shape {np.shape(item)}, not (time, channels) with "
                    f"time >= max(channels, atom_length={self.atom_length}); are the axes swapped?"
                )
            try:
                recordings.append(validate_data(self, item, reset=reset and not number, **rules))
            except TypeError as error:
                raise ValueError("x must hold only numbers: move times to the index") from error
        return recordings


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 0


def _joined(recordings: list[ndarray], length: int) -> tuple[ndarray, ndarray]:
    """The recordings as (channels, pieces, steps), with NaN around each; and where each lies."""
    sizes, piece = np.array([len(recording) for recording in recordings]), 8 * length
    room = -(-(sizes + 2 * length) // piece) * piece
    starts = room.cumsum() - room + length
    joined = np.full((recordings[0].shape[1], room.sum()), np.nan)
    for start, recording in zip(starts, recordings, strict=True):
        joined[:, start : start + len(recording)] = recording.T
    return joined.reshape(len(joined), -1, piece), np.stack([starts, starts + sizes], 1)


def _without_spikes(joined: ndarray, length: int) -> ndarray:
    """A Hampel filter: wild samples count as missing."""
    cleaned = joined.reshape(len(joined), -1).copy()
    for channel in cleaned:
        seen = np.flatnonzero(~np.isnan(channel))
        median = ndimage.median_filter(channel[seen], 5, mode="mirror")
        spread = ndimage.morphological_gradient(median, max(length, 64))
        channel[seen[abs(channel[seen] - median) > 5 * spread]] = np.nan
    return cleaned.reshape(joined.shape)


def _is_only_noise(parts: Decomposition) -> bool:
    """Whether no channel has heavy tails, or resembles itself a step later."""
    x, counts = parts.residual, parts.seen.sum((1, 2))
    energies = np.square(x).sum(1) + 1e-300
    kurtosis = np.square(np.square(x) / energies[:, None]).sum(1) * counts
    return bool(((kurtosis < 4) & (abs((x[:, 1:] * x[:, :-1]).sum(1)) < 0.1 * energies)).all())
