"""A sequence's features, and the linear classifier on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.data.block import Block
from cdl_lightning.jobs.sequences import reading
from cdl_lightning.jobs.sequences.layer import Scales, competing, visible_span
from cdl_lightning.kernels import threads
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Dictionary, Model
from cdl_lightning.reading import Layout, from_memory


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceHead(Classifier, Scales):
    """The logits are ``features @ coefficients + intercept``. An atom's group is its scale."""

    thresholds: Tensor
    """(atoms, 4): quantiles of each atom's response in training."""
    frequencies: Tensor
    """(channels, points, 256): those of the outline's random Fourier features."""
    coefficients: Tensor
    intercept: Tensor
    top_frequency: float = 0.0
    """If the sequences are the log-mel frames of sounds: that of the highest band, in hertz."""
    input_kind = "sequences"

    def read(self, model: Model, x: Any) -> Block:
        if hasattr(x, "columns") and model.schema.table:
            return from_memory(x, Layout(schema=model.schema))
        return reading.from_memory(x, len(self.centre))

    def read_file(self, path: str, layout: Layout) -> Block:
        return reading.from_file(Path(path), layout, len(self.centre), self.top_frequency)

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        features = torch.cat(self.features(dictionary.atoms, x, mask), 1)
        return features.double() @ self.coefficients.double() + self.intercept

    def known_share(self, raw: Tensor) -> Tensor:
        return (~raw.isnan()).any(1).double()

    def features(self, atoms: Tensor, x: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Three blocks of codes pooled over all time, two over parts of it, two of the outline."""
        from cdl_lightning.kernels.pooling import EXTREMES, PASSES

        x, lengths = unbroken(self, x, mask)
        pooled = self._pooled(atoms, x, lengths)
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

    def _pooled(self, atoms: Tensor, x: Tensor, lengths: Tensor) -> Tensor:
        """(samples, atoms, statistics)."""
        from cdl_lightning.kernels.pooling import PASSES, pool

        filters, (n_samples, n_channels, n_steps) = self.filters(atoms), x.shape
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
                    given = signal[rows], lengths[rows].numpy(), banks[scale]
                    pool(*given, dilation, thresholds[scale], padded, responses, out[scale, rows])

        threads.share(work, n_samples, 8, cost=x.numel() * atoms.numel() / n_channels)
        return torch.from_numpy(out).movedim(0, 1).flatten(1, 2)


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
