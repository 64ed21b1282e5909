"""Repeated patterns: fits x = baseline + shifted atoms + noise, as (channels, pieces, steps)."""

from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.dictionary.convolution import cross_correlations, pursue
from cdl_lightning.kernels.convolution import revise

_SIGMAS = 4.5  # White noise is this strongly correlated with an atom at one shift in 150,000.
_TINY = 1e-20
# Each pass's least threshold, and its highest for coloured noise (or unlearned patterns),
# over the typical amplitude. One high threshold drops the weak events that hide an atom's error.
_SEARCH, _POLISH = [(0.5, 0.0)] + [(0.15, 0.0)] * 3, [(0.15, 0.4)] * 4


class Decomposition:
    """A cubic baseline on each piece, the events and the atoms, fitted in turn. NaN is missing."""

    def __init__(self, x: ndarray, length: int) -> None:
        self.x, self.seen, self.length = np.where(np.isnan(x), 0, x), ~np.isnan(x), length
        self.basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, x.shape[2]), 3)
        gram = np.tensordot(self.seen, self.basis[:, :, None] * self.basis[:, None], 1)
        # Each degree needs another atom's length of observed steps.
        free = self.seen.sum(2, keepdims=True) > length * np.arange(4)
        free = free[..., None] & free[..., None, :]
        self.inverse = np.linalg.inv(np.where(free, gram, np.eye(4))) * free
        self._fit_baseline(np.zeros((len(x), x[0].size)))

    def _fit_baseline(self, patterns: ndarray) -> None:
        rest = (self.x - patterns.reshape(self.x.shape)) * self.seen
        self.baseline = (self.inverse @ (rest @ self.basis)[..., None])[..., 0] @ self.basis.T
        self.residual = ((rest - self.baseline) * self.seen).reshape(patterns.shape)
        self.patterns, self.signal = patterns, self.residual + patterns

    def code(self, atoms: ndarray, threshold: float) -> float:
        """Find the events (the last ones fill the gaps), then the baseline; return the cost."""
        x, filters = torch.from_numpy(self.signal).float(), torch.from_numpy(atoms).float()
        scores, rounds = pursue(x[None], filters, threshold)
        places, values = (torch.cat(part).numpy() for part in zip(*rounds, strict=True))
        table = cross_correlations(filters).flatten(1).numpy()
        for _ in range(3):
            revise(scores.numpy().ravel(), table, places, values)
            places, slots = np.unique(places[values != 0], return_inverse=True)
            values = np.bincount(slots, values[values != 0]).astype(np.float32)
        self.start, self.atom = np.divmod(places - self.length * len(atoms), len(atoms))
        self.amplitude = threshold * values.astype(float)
        self.energy = np.bincount(self.atom, self.amplitude**2, len(atoms)) + _TINY
        self.spread = 1.48 * threshold * np.nanmedian(abs(scores.numpy()[0, :: self.length]))
        self._fit_baseline(self._sum(atoms))
        return np.square(self.residual).sum() + threshold**2 * len(places)

    def _sum(self, atoms: ndarray) -> ndarray:
        steps = (self.start[:, None] + np.arange(self.length)).ravel()
        parts = atoms.swapaxes(0, 1)[:, self.atom] * self.amplitude[:, None]
        return np.stack([np.bincount(steps, part.ravel(), self.x[0].size) for part in parts])

    def _means(self, x: ndarray, margin: int = 0) -> ndarray:
        """For each atom, the least-squares shape of ``x`` around its events."""
        weights = (self.atom == np.arange(len(self.energy))[:, None]) * self.amplitude
        steps = self.start[:, None] + np.arange(-margin, self.length + margin)
        return (weights / self.energy[:, None] @ x.take(steps, 1, mode="clip")).swapaxes(0, 1)

    def improve(self, atoms: ndarray, threshold: float, passes: list) -> tuple[ndarray, float]:
        """Better atoms, by an exact line search, and the threshold that their residual suggests."""
        for turn, (floor, ceiling) in enumerate(passes):
            self.code(atoms, threshold)
            step = self._means(self.residual)
            change = self._sum(step)
            step *= np.vdot(change, self.residual) / (np.vdot(change, change) + _TINY)
            noise = np.square(self.residual).sum(1) / self.seen.sum((1, 2)).clip(1) + 1e-6
            atoms = self._recentred(atoms + step) if turn < len(passes) / 2 else atoms + step
            atoms = self._denoised(atoms, noise[:, None])
            typical = self.energy.sum() / (abs(self.amplitude).sum() + 1e-9)
            white = _SIGMAS * np.sqrt(np.square(atoms).sum(2).mean(0) @ noise)
            threshold = max(white, floor * typical, min(_SIGMAS * self.spread, ceiling * typical))
        return atoms, threshold

    def _recentred(self, atoms: ndarray) -> ndarray:
        """Each atom moved to the window with most energy, with some preference for its middle."""
        margin, taper = self.length // 4, 1 - 0.2 * np.linspace(-1, 1, self.length) ** 2
        wide = self._means(self.signal, margin)
        wide[:, :, margin : margin + self.length] = atoms
        windows = sliding_window_view(wide, self.length, 2)
        return windows[np.arange(len(atoms)), :, (np.square(windows).sum(1) @ taper).argmax(1)]

    def _denoised(self, atoms: ndarray, noise: ndarray) -> ndarray:
        """A Wiener filter for the atoms' mean spectrum, which drops channels of only noise."""
        spectra, precision = fft.dct(atoms, norm="ortho"), self.energy[:, None, None] / noise + 1
        power = ndimage.uniform_filter1d((spectra**2 * precision).mean(0), 5)
        useful = power.mean(1, keepdims=True) >= min(2, power.mean(1).max())
        ratio = np.maximum(power - 1, 1e-6) * precision / precision.mean(0)
        gain = np.where(self.energy[:, None, None] > _TINY, ratio / (ratio + 1), 1)
        return unit(fft.idct(spectra * useful * gain, norm="ortho"))

    def candidates(self, count: int, rng: np.random.Generator) -> ndarray:
        """Windows of the signal, drawn where much of it is unexplained."""
        energy = np.convolve(np.square(self.residual).sum(0), np.ones(self.length), "valid")
        odds = np.maximum(energy - np.median(energy), _TINY) ** 2
        starts = rng.choice(len(odds), count, p=odds / odds.sum())
        windows = sliding_window_view(self.signal, self.length, 1)[:, starts].swapaxes(0, 1)
        return unit(windows + 1e-6 * rng.standard_normal(windows.shape))

    def pruned(self, atoms: ndarray, threshold: float, count: int) -> ndarray:
        """Drop the weak atoms that resemble others. Trial coding settles the close calls."""
        gains = self.energy.copy()
        while len(atoms) > count:
            similarity = _peak_correlations(atoms)
            losses = gains * np.sqrt(abs(1 - similarity.max(1) ** 2))
            worst = list(np.argsort(losses)[:3])
            if len(atoms) <= count + 2 and losses[worst[1]] < 4 * losses[worst[0]]:
                worst.sort(key=lambda k: self.code(np.delete(atoms, k, 0), threshold))
            heir = similarity[worst[0]].argmax()
            gains[heir] += gains[worst[0]] * similarity[worst[0], heir] ** 2
            atoms, gains = np.delete(atoms, worst[0], 0), np.delete(gains, worst[0])
        return atoms


def unit(atoms: ndarray) -> ndarray:
    return atoms / np.linalg.norm(atoms, axis=(1, 2), keepdims=True)


def _peak_correlations(atoms: ndarray) -> ndarray:
    return cross_correlations(torch.tensor(atoms).float()).abs().amax(1).fill_diagonal_(0).numpy()


def learn(x: ndarray, n_atoms: int, length: int, seed: int) -> tuple[ndarray, float]:
    """Add spare atoms and prune them on a growing sample, until that twice changes nothing."""
    rng, size, calm = np.random.default_rng(seed), 2 * n_atoms, 0
    runs = rng.permutation(x.shape[1] // 4 + 1).repeat(4)[: x.shape[1]]
    sample = Decomposition(x[:, runs <= size], length)
    atoms = sample.candidates(n_atoms, rng)
    threshold = min(3, length**0.5 / 2) * sample.signal.std() + 1e-3
    for cycle in range(12):
        old, more = atoms, np.concatenate([atoms, sample.candidates(n_atoms // 2 + 2, rng)])
        more, threshold = sample.improve(more, threshold, _SEARCH)
        atoms = sample.pruned(more, threshold, n_atoms)
        atoms, threshold = sample.improve(atoms, threshold, _SEARCH[2:])
        kept = _peak_correlations(np.concatenate([old, atoms]))[:n_atoms, n_atoms:].max(1)
        calm = calm + 1 if kept.min() > 0.98 else 0
        if calm == 2:
            break
        if (calm or cycle % 3 == 2 or len(sample.atom) < 20 * n_atoms) and size < runs.max():
            size *= max(2, 40 * n_atoms // (len(sample.atom) + 1))
            sample = Decomposition(x[:, runs <= size], length)
            sample.code(atoms, threshold)
    sample = Decomposition(x[:, runs <= 8 * size], length)
    atoms, threshold = sample.improve(atoms, threshold, _POLISH)
    atoms[np.bincount(sample.atom, sample.amplitude, n_atoms) < 0] *= -1
    return atoms[np.argsort(-sample.energy)], threshold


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
