"""The features of a whole sequence: its atoms' responses pooled over time, and its outline.

A sequence's *outline* is the sequence stretched or shrunk to a fixed number of points.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.sequences.atoms import dictionary_size
from cdl_lightning.jobs.sequences.blocks import PaddedSequences
from cdl_lightning.jobs.sequences.evidence import (
    LeastEvidence,
    evidence_of,
    least_evidence,
    notes_on,
)
from cdl_lightning.jobs.sequences.gaps import usual_shapes
from cdl_lightning.jobs.sequences.sounds import UNSTATED_FORM, Hearing, SoundForm
from cdl_lightning.jobs.sequences.windows import SAMPLED_SEQUENCES, Scales, Signals
from cdl_lightning.kernels import threads
from cdl_lightning.training.state import FitState

# The pooling kernel counts an atom's positive wins, its negative wins and the strength of its wins
# in each quarter of a sequence, and the passes of each threshold in each half.
_N_WIN_STATISTICS = 3
_N_QUARTERS = 4
_N_HALVES = 2
_N_THRESHOLDS = 4
_SAMPLES_PER_SPAN = 8

_MAX_OUTLINE_POINTS = 256
# With many channels, the points are cut to give this many values, but to no fewer than so many.
_MAX_OUTLINE_VALUES = 1024
_MIN_OUTLINE_POINTS = 8
_INTERVAL_COUNTS = (1, 2, 4, 8, 16, 32)
_N_FREQUENCIES = 256
# The frequencies' standard deviation, for outlines that ``_column_divisors`` has scaled. With it,
# the Fourier features approximate the Gaussian kernel exp(-|a - b|^2 / 4).
_FREQUENCY_DEVIATION = 0.5**0.5

# Sequences have a fixed length if this share of them have the same.
_FIXED_LENGTH_SHARE = 0.7

# A column's divisor is its standard deviation plus this share of the columns' mean one.
_DIVISOR_SHRINKAGE = 0.1


class FeatureBlocks(NamedTuple):
    """Each block is (samples, features). The first three ignore when a pattern occurs."""

    wins: Tensor
    """For each atom, the square roots of its positive wins, negative wins and winning strength."""
    passes: Tensor
    """For each atom and each of its thresholds, how often the response is above the threshold."""
    extremes: Tensor
    """Each atom's largest and smallest response."""
    wins_by_quarter: Tensor
    passes_by_half: Tensor
    intervals: Tensor
    """Statistics of the outline's dyadic intervals, and the logarithm of the length."""
    fourier: Tensor
    """Random Fourier features of the outline."""

    @property
    def strengths(self) -> Tensor:
        """The winning strengths alone, (samples, atoms)."""
        return self.wins.unflatten(1, (-1, _N_WIN_STATISTICS))[:, :, -1]


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceFeatures(Scales):
    """Describes a whole sequence by the responses of atoms to its windows, and by its outline."""

    atoms: Tensor
    """The atoms of whitened windows: equally many for each scale, one scale after another."""
    thresholds: Tensor
    """(atoms, 4): quantiles of each atom's response in training."""
    frequencies: Tensor
    """(channels, points, 256): the frequencies of the outline's random Fourier features."""
    top_frequency: float = 0.0
    """If the sequences are the log-mel frames of sounds, where the top band ends, in hertz."""
    sound_form: SoundForm | None = None
    """How those frames are made."""
    least_duration: float = 0.0
    """This and the next are the fields of ``least_evidence``."""
    least_variation: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.sound_form, dict):  # A model file holds it as plain values.
            object.__setattr__(self, "sound_form", SoundForm(**self.sound_form))

    @property
    def hearing(self) -> Hearing | None:
        """None if the sequences are no sounds."""
        if not self.top_frequency:
            return None
        return Hearing(self.top_frequency, self.sound_form or UNSTATED_FORM)

    @property
    def least_evidence(self) -> LeastEvidence:
        return LeastEvidence(self.least_duration, self.least_variation)

    def notes_on(self, rows: Rows) -> list[str]:
        """Sentences on the sequences that have wild values, or too little to go by."""
        return notes_on(rows, self, self.least_evidence)

    def features(self, x: Tensor, mask: Tensor | None) -> FeatureBlocks:
        """The features of the sequences in the flat rows ``x``, observed where ``mask`` is True."""
        from cdl_lightning.kernels.pooling import EXTREMES, PASSES

        signals = self.signals(x, mask)
        pooled = self._pooled(signals)
        wins_by_quarter = pooled[..., :EXTREMES].unflatten(2, (_N_WIN_STATISTICS, _N_QUARTERS))
        passes_by_half = pooled[..., PASSES:].unflatten(2, (-1, _N_HALVES))

        outlines = _outlines(signals, n_points=self.frequencies.shape[1])
        phases = outlines.flatten(1) @ self.frequencies.flatten(0, 1)
        log_lengths = signals.lengths.log()[:, None]
        return FeatureBlocks(
            wins=wins_by_quarter.sum(3).sqrt().flatten(1),
            passes=passes_by_half.sum(3).flatten(1),
            extremes=pooled[..., EXTREMES:PASSES].flatten(1),
            wins_by_quarter=wins_by_quarter.sqrt().flatten(1),
            passes_by_half=passes_by_half.flatten(1),
            intervals=torch.cat([_interval_statistics(outlines), log_lengths], 1),
            fourier=torch.cat([phases.cos(), phases.sin()], 1),
        )

    def _pooled(self, signals: Signals) -> Tensor:
        """Run the pooling kernel at every scale. The result is (samples, atoms, statistics)."""
        from cdl_lightning.kernels.pooling import PASSES, SPARE_STEPS, pool

        x = signals.values
        n_samples, n_channels, n_steps = x.shape
        atoms_per_scale = len(self.atoms) // self.n_scales
        size = dictionary_size(atoms_per_scale)
        filters = self.filters(self.atoms).reshape(self.n_scales, -1, size, n_channels, self.n_taps)
        thresholds = self.thresholds.view(self.n_scales, atoms_per_scale, -1)
        dilations = 2 * self.dilations.tolist()  # The list repeats, for the first difference.
        kernel_scales = list(zip(filters.numpy(), dilations, thresholds.numpy(), strict=True))

        differences = x.diff(prepend=x[..., :1])
        inputs = len(self.dilations) * [x.numpy()] + len(self.dilations) * [differences.numpy()]
        lengths = signals.lengths.numpy()
        n_statistics = PASSES + _N_HALVES * thresholds.shape[2]
        out = np.empty((self.n_scales, n_samples, atoms_per_scale, n_statistics), np.float32)

        def pool_samples(spans: threads.Spans) -> None:
            width = n_steps + SPARE_STEPS
            padded = np.zeros((n_channels, width + self.n_taps * max(dilations)), np.float32)
            responses = np.zeros((size + 1, width), np.float32)
            scratch = (padded, responses)
            for start, stop in spans:
                rows = slice(start, stop)
                for scale, kernel_scale in enumerate(kernel_scales):
                    pool(
                        inputs[scale][rows], lengths[rows], kernel_scale, scratch, out[scale, rows]
                    )

        n_multiplications = n_samples * n_steps * self.atoms.numel()
        threads.share(pool_samples, n_samples, grain=_SAMPLES_PER_SPAN, cost=n_multiplications)
        return torch.from_numpy(out).movedim(0, 1).flatten(1, 2)


def _outlines(signals: Signals, n_points: int) -> Tensor:
    """(samples, channels, n_points): each sequence's means over equally long parts of it."""
    x, lengths = signals
    outlines = x.new_empty(*x.shape[:2], n_points)
    for length in lengths.unique().tolist():
        has_length = lengths == length
        outlines[has_length] = F.adaptive_avg_pool1d(x[has_length, :, :length], n_points)
    return outlines


def _interval_statistics(outlines: Tensor) -> Tensor:
    """The mean, roughness, maximum and negated minimum over 1, 2, 4, ... equal intervals.

    The roughness is the square root of the mean absolute difference. The division stops before an
    interval would have fewer than two points.
    """
    differences = outlines.diff(prepend=outlines[..., :1]).abs()
    most_intervals = max(outlines.shape[2] // 2, 1)
    statistics = []
    for count in _INTERVAL_COUNTS:
        if count <= most_intervals:
            statistics.append(F.adaptive_avg_pool1d(outlines, count))
            statistics.append(F.adaptive_avg_pool1d(differences, count).sqrt())
            statistics.append(F.adaptive_max_pool1d(outlines, count))
            statistics.append(F.adaptive_max_pool1d(-outlines, count))
    return torch.cat(statistics, 2).flatten(1)


def fit_features(state: FitState, scales: Scales) -> SequenceFeatures:
    """Features from the layer's atoms, with thresholds and frequencies that suit the rows."""
    atoms = state.atoms("cpu")
    rng = state.rng("features")
    sample = state.rows.cut_short().sample(rng, SAMPLED_SEQUENCES)
    x, mask = sample.load()
    windows = scales.random_windows(scales.standardised(x, mask), rng)
    responses = (scales.filters(atoms) @ windows.mT).flatten(0, 1)

    n_steps = x.shape[1] // scales.n_channels
    most_for_channels = max(_MAX_OUTLINE_VALUES // scales.n_channels, _MIN_OUTLINE_POINTS)
    n_points = min(n_steps, _MAX_OUTLINE_POINTS, most_for_channels)
    signals = scales.signals(x, mask)
    outlines = _outlines(signals, n_points)
    scales = replace(
        scales, shapes=usual_shapes(outlines), fixed_length=_fixed_length(signals.lengths)
    )

    least = least_evidence(evidence_of(scales.believed(x, mask), scales.spread), sample.targets)
    source = state.rows.source
    hearing = source.hearing if isinstance(source, PaddedSequences) else None
    return SequenceFeatures(
        **vars(scales),
        atoms=atoms,
        thresholds=_random_quantiles(responses, rng),
        frequencies=_random_frequencies(outlines, torch_stream(state.seed, "outline")),
        top_frequency=hearing.top_frequency if hearing else 0.0,
        sound_form=hearing.form if hearing else None,
        least_duration=least.duration,
        least_variation=least.variation,
    )


def _fixed_length(lengths: Tensor) -> int:
    median = lengths.median()
    return int(median) if (lengths == median).double().mean() >= _FIXED_LENGTH_SHARE else 0


def _random_quantiles(responses: Tensor, rng: np.random.Generator) -> Tensor:
    """Evenly spaced quantiles of each row of (atoms, windows), from a random offset for each."""
    n_atoms, n_windows = responses.shape
    levels = (np.arange(_N_THRESHOLDS) + rng.random((n_atoms, 1))) / _N_THRESHOLDS
    ranks = (levels * n_windows).astype(int)
    return torch.from_numpy(np.take_along_axis(np.sort(responses.numpy()), ranks, 1))


def _random_frequencies(outlines: Tensor, generator: torch.Generator) -> Tensor:
    """(channels, points, frequencies): Gaussian draws, in the units of these outlines."""
    _, n_channels, n_points = outlines.shape
    centred = outlines - outlines.mean(0)
    divisors = _column_divisors(centred.flatten(1)).view(n_channels, n_points, 1)
    draws = torch.randn(n_channels, n_points, _N_FREQUENCIES, generator=generator)
    return draws * _FREQUENCY_DEVIATION / divisors


class StandardisedFeatures(NamedTuple):
    """With the blocks side by side, these features are ``(raw features - mean) / divisors``."""

    blocks: list[Tensor]
    """In the order of ``FeatureBlocks``."""
    mean: Tensor
    divisors: Tensor


def standardised_features(extractor: SequenceFeatures, rows: Rows) -> StandardisedFeatures:
    """The rows' features, centred, and scaled so that all blocks weigh about the same."""
    blocks_by_chunk = (extractor.features(*chunk.load()) for chunk in rows.chunks())
    blocks = [torch.cat(chunks) for chunks in zip(*blocks_by_chunk, strict=True)]

    means = []
    divisors = []
    for block in blocks:
        means.append(block.mean(0))
        block.sub_(means[-1])
        divisors.append(_column_divisors(block))
        block.div_(divisors[-1])
    return StandardisedFeatures(blocks, torch.cat(means), torch.cat(divisors))


def _column_divisors(centred: Tensor) -> Tensor:
    """Divisors that nearly equalise the columns, and leave the rows a mean squared norm of 1.

    A nearly constant column is not blown up, and the norm stays lower if all columns are such.
    """
    deviations = centred.square().mean(0).sqrt()
    divisors = deviations + _DIVISOR_SHRINKAGE * deviations.mean() + 1e-6
    row_norm = (deviations / divisors).norm()
    return divisors * row_norm.clamp_min(1)
