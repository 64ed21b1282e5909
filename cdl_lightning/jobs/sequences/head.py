"""Small dictionaries for a sequence's windows at several scales, its views, and the linear head."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cdl_lightning.base.linear import whitening_matrix
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.schema import Block
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import ksvd
from cdl_lightning.jobs.sequences import reading
from cdl_lightning.kernels import threads
from cdl_lightning.model.body import ModelBody, UserInput
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.reading import Layout, from_memory
from cdl_lightning.training.augmentations import Augmentation, Mask, View

# The atoms that compete for a position; the windows that they start from; the positions of a view.
COMPETING, _WINDOWS, _POSITIONS = 8, 1024, 32
_SOFTNESS = 0.5
# In a channel's usual deviations: the largest value, and the largest root mean square of a sample.
_WILD, _LOUD = 30, 3


@dataclass(frozen=True, eq=False)
class Scales:
    """How sequences become whitened windows. A model's head holds these fields too."""

    centre: Tensor
    spread: Tensor
    """Of each channel."""
    dilations: Tensor
    """Each is a scale of the signal, and then again of its first difference."""
    whitening: Tensor
    """For each scale, a matrix that also removes each channel's mean from a window."""

    @property
    def n_taps(self) -> int:
        return self.whitening.shape[1] // len(self.centre)

    def standardised(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Flat rows as (samples, time, channels) with 0 where they are missing, and their mask."""
        x = x.unflatten(1, (-1, len(self.centre)))
        seen = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.view(x.shape)
        x = ((x - self.centre.to(x)) / self.spread.to(x)).clamp(-_WILD, _WILD) * seen
        sizes = (x.square().sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp_min(1)).sqrt()
        return (x * (_LOUD / sizes).clamp_max(1)).float(), seen

    def windows(self, x: Tensor, seen: Tensor, at: Tensor) -> Tensor:
        """(scales, samples * positions, channels * taps), at shares ``at`` of each visible span."""
        first, last = (end[:, None, None] for end in visible_span(seen))
        offsets = self.dilations[:, None] * (torch.arange(self.n_taps) - self.n_taps // 2)
        middles = first + (at.to(x.device)[..., None] * (last - first + 1)).long()
        times = (middles + offsets.to(x.device)[:, None, None]).clamp(first, last)
        samples = torch.arange(len(x), device=x.device)[:, None, None]
        values = x[samples, times]
        both = torch.cat([values, values - x[samples, (times - 1).maximum(first)]])
        return both.mT.flatten(3).flatten(1, 2)

    def random_windows(self, x: Tensor, seen: Tensor, rng: np.random.Generator) -> Tensor:
        return self.windows(x, seen, torch.from_numpy(rng.random((len(x), -(-_WINDOWS // len(x))))))

    def filters(self, atoms: Tensor) -> Tensor:
        """(scales, atoms, channels * taps): the atoms as they act on windows before whitening."""
        by_scale = atoms.float().unflatten(0, (len(self.whitening), -1))
        return by_scale @ self.whitening.to(atoms.device).mT


def visible_span(seen: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last time step of each sample that has a value."""
    steps = seen.any(2).int()
    return steps.argmax(1), steps.shape[1] - 1 - steps.flip(1).argmax(1)


def fit_scales(raw: Tensor, rng: np.random.Generator) -> tuple[Scales, Tensor]:
    """From a sample of (samples, time, channels) with NaN. Also whitened windows of each scale."""
    n_channels, seen = raw.shape[2], ~raw.isnan()
    n_taps, length = 9 if n_channels <= 12 else 5, int(seen.any(2).sum(1).median())
    centre = raw.flatten(0, 1).nanmedian(0).values.nan_to_num()
    deviations = (raw - centre).square().nanmean(1).sqrt()
    spread = deviations.where(deviations > 0, torch.nan).nanmedian(0).values.nan_to_num(1)
    octaves = np.log2(max((length - 1) / (n_taps - 1), 1))
    dilations = (2 ** torch.arange(0, octaves + 1e-6, 0.5)).round().long().unique()
    mean_free = torch.kron(torch.eye(n_channels), torch.eye(n_taps) - 1 / n_taps)
    scales = Scales(centre, spread, dilations, mean_free[None])
    x, seen = scales.standardised(raw.nan_to_num().flatten(1), seen.flatten(1))
    windows = scales.random_windows(x, seen, rng) @ mean_free
    windows = torch.stack([shortened(scale, 20) for scale in windows])
    whitening = mean_free @ whitening_matrix(windows.mT @ windows / windows.shape[1], shrinkage=0.1)
    return Scales(centre, spread, dilations, whitening), windows @ whitening


def starting_atoms(
    windows: Tensor, n_atoms: int, n_iter: int | None, rng: np.random.Generator
) -> Tensor:
    """``n_atoms`` for each scale, by K-SVD at sparsity 1; with no ``n_iter``, random ones."""
    size, parts = competing(n_atoms), []
    for scale in windows.repeat_interleave(n_atoms // size, 0):
        atoms = unit_rows(torch.from_numpy(rng.standard_normal((size, scale.shape[1]))).float())
        if n_iter is not None:
            atoms = unit_rows(scale[rng.integers(len(scale), size=size)] + 1e-3 * atoms)
        parts.append(ksvd(scale, atoms, OMP(1), n_iter or 0))
    return torch.cat(parts)


def soft_pooled_codes(scales: Scales, atoms: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Codes of whole sequences, for pretraining: how often each atom wins, and how strongly.

    A softmax stands in for the choice of the winner, so that they are differentiable.
    """
    x, seen = scales.standardised(x, mask)
    at = (torch.arange(_POSITIONS) + 0.5).expand(len(x), -1) / _POSITIONS
    filters = scales.filters(atoms)
    responses = filters @ scales.windows(x, seen, at).mT
    responses = responses.unflatten(1, (-1, competing(filters.shape[1])))
    sizes = responses.abs()
    wins = (sizes / _SOFTNESS).softmax(2)
    halves = (len(x), 2, _POSITIONS // 2)
    up = wins * (responses > 0)
    parts = torch.stack([up, wins - up, wins * sizes])
    pooled = parts.unflatten(4, halves).mean(6)
    features = (pooled.movedim(4, 0).flatten(1) + 0.01).sqrt()
    return features - features.mean(0)


def competing(n_atoms: int) -> int:
    """A scale's atoms form dictionaries of this size: the divisor that is nearest the usual."""
    sizes = (size for size in range(1, n_atoms + 1) if n_atoms % size == 0)
    return min(sizes, key=lambda size: max(size / COMPETING, COMPETING / size))


@dataclass
class Crop(Augmentation):
    """Hides up to ``share`` of a sequence at each end, and adds noise of ``noise`` deviations."""

    n_channels: int
    share: float = 0.03
    noise: float = 0.02

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        x = x.unflatten(1, (-1, self.n_channels))
        seen = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.view(x.shape)
        first, last = visible_span(seen)
        cuts = torch.rand(2, len(x), generator=generator, device=x.device)
        cuts *= self.share * (last - first)
        times = torch.arange(x.shape[1], device=x.device)[:, None]
        kept = (times >= (first + cuts[0]).floor()) & (times <= (last - cuts[1]).ceil())
        known = x.where(seen, torch.nan)
        spread = (known - known.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
        noise = torch.randn(x.shape, generator=generator, device=x.device) * spread.nan_to_num()
        return (x + self.noise * noise).flatten(1), (seen & kept.T[..., None]).flatten(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceFeatures(Scales):
    """Describes a whole sequence by the responses of atoms to its windows, and by its outline."""

    atoms: Tensor
    """Of whitened windows: equally many for each scale, one scale after another."""
    thresholds: Tensor
    """(atoms, 4): quantiles of each atom's response in training."""
    frequencies: Tensor
    """(channels, points, 256): those of the outline's random Fourier features."""
    top_frequency: float = 0.0
    """If the sequences are the log-mel frames of sounds: that of the highest band, in hertz."""

    def features(self, x: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Three blocks of codes pooled over all time, two over parts of it, two of the outline."""
        from cdl_lightning.kernels.pooling import EXTREMES, PASSES

        x, lengths = unbroken(self, x, mask)
        pooled = self._pooled(x, lengths)
        quarters, outlines = pooled[..., :EXTREMES], outline(x, lengths, self.frequencies.shape[1])
        phases = outlines.flatten(1) @ self.frequencies.flatten(0, 1)
        passes = pooled[..., PASSES:].unflatten(2, (-1, 2))
        blocks = (
            quarters.unflatten(2, (3, 4)).sum(3).sqrt(),
            passes.sum(3),
            pooled[..., EXTREMES:PASSES],
            quarters.sqrt(),
            passes,
            torch.cat([_interval_statistics(outlines), lengths.log()[:, None]], 1),
            torch.cat([phases.cos(), phases.sin()], 1),
        )
        return [block.flatten(1) for block in blocks]

    def _pooled(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(samples, atoms, statistics)."""
        from cdl_lightning.kernels.pooling import PASSES, pool

        filters, (n_samples, n_channels, n_steps) = self.filters(self.atoms), x.shape
        n_scales, n_atoms = filters.shape[:2]
        size, thresholds = competing(n_atoms), self.thresholds.view(n_scales, n_atoms, -1).numpy()
        banks = filters.reshape(n_scales, -1, size, n_channels, self.n_taps).numpy()
        out = np.empty((n_scales, n_samples, n_atoms, PASSES + 2 * thresholds.shape[2]), np.float32)
        signals = x.numpy(), x.diff(prepend=x[..., :1]).numpy()
        dilations = self.dilations.tolist()

        def work(spans: threads.Spans) -> None:
            padded = np.empty((n_channels, n_steps + self.n_taps * dilations[-1]), np.float32)
            responses = np.empty((size + 1, n_steps), np.float32)
            for rows in (slice(*span) for span in spans):
                for scale, dilation in enumerate(2 * dilations):
                    signal = signals[scale // len(dilations)]
                    own, room = (banks[scale], dilation, thresholds[scale]), (padded, responses)
                    pool(signal[rows], lengths[rows].numpy(), own, room, out[scale, rows])

        threads.share(work, n_samples, 8, cost=x.numel() * self.atoms.numel() / n_channels)
        return torch.from_numpy(out).movedim(0, 1).flatten(1, 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceHead(ClassifyingHead, SequenceFeatures):
    """The logits are ``features @ coefficients + intercept``."""

    input_kind = "sequences"

    coefficients: Tensor
    intercept: Tensor

    def read(self, model: ModelBody, x: UserInput) -> Block:
        if hasattr(x, "columns") and model.schema.table:
            return from_memory(x, Layout(schema=model.schema))
        return reading.from_memory(x, len(self.centre))

    def read_file(self, path: str, layout: Layout) -> Block:
        return reading.from_file(Path(path), layout, len(self.centre), self.top_frequency)

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        features = torch.cat(self.features(x, mask), 1)
        return features.double() @ self.coefficients.double() + self.intercept

    def observed_share(self, raw: Tensor) -> Tensor:
        return (~raw.isnan()).any(1).double()

    def patterns(self) -> Tensor:
        return self.atoms


def unbroken(scales: Scales, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Standardised (samples, channels, time) with gaps interpolated, and each sample's length."""
    x, seen = scales.standardised(x, mask)
    x, lengths = x.mT.contiguous(), visible_span(seen)[1] + 1
    has_gaps = (seen.sum(1) < lengths[:, None]) & seen.any(1)
    for sample, channel in has_gaps.nonzero().tolist():
        signal, known = x[sample, channel].numpy(), seen[sample, :, channel].nonzero()[:, 0].numpy()
        signal[:] = np.interp(np.arange(len(signal)), known, signal[known])
    return x, lengths


def outline(x: Tensor, lengths: Tensor, n_points: int) -> Tensor:
    """Each sequence stretched to ``n_points``, by the means of equally long parts."""
    out = x.new_empty(*x.shape[:2], n_points)
    for length in lengths.unique().tolist():
        out[lengths == length] = F.adaptive_avg_pool1d(x[lengths == length, :, :length], n_points)
    return out


def _interval_statistics(x: Tensor) -> Tensor:
    """The mean, maximum, minimum and roughness over 1, 2, 4, ... 32 equal intervals."""
    steps, parts = x.diff(prepend=x[..., :1]).abs(), []
    for count in (2**power for power in range(6) if power == 0 or 2 ** (power + 1) <= x.shape[2]):
        parts += [F.adaptive_avg_pool1d(x, count), F.adaptive_avg_pool1d(steps, count).sqrt()]
        parts += [F.adaptive_max_pool1d(x, count), F.adaptive_max_pool1d(-x, count)]
    return torch.cat(parts, 2).flatten(1)
