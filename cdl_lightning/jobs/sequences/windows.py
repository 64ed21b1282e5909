"""From sequences to whitened windows at several scales.

A *window* is a few equally spaced time steps, its *taps*, of all channels. Its *dilation* is the
distance between two taps. A *scale* is one dilation, applied to the signal or to its first
difference. Sequences arrive as flat rows, each a flattened (time, channels).
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.linear import whitening_matrix
from cdl_lightning.data.statistics import shortened
from cdl_lightning.jobs.sequences import gaps
from cdl_lightning.jobs.sequences.wild_values import believed_ranges, find_wild_values

# The windows and the outlines are measured on this many sequences.
SAMPLED_SEQUENCES = 512
# A random draw gives at least this many windows at each scale.
_RANDOM_WINDOWS = 1024

_USUAL_TAPS = 9
# A window has fewer taps if there are more channels than this.
_MANY_CHANNELS = 12
_TAPS_FOR_MANY_CHANNELS = 5
_OCTAVES_BETWEEN_DILATIONS = 0.5

# These two are in units of a channel's spread. They keep a high peak, or a loud sequence, from
# outweighing the others.
_MAX_VALUE = 30
_MAX_ROOT_MEAN_SQUARE = 3
# For the whitening, a window is cut back to this many times the median norm.
_MAX_WINDOW_NORM = 20
_WHITENING_SHRINKAGE = 0.1


class Spans(NamedTuple):
    """For each sequence, the first and the last time step at which any channel is observed."""

    first: Tensor
    last: Tensor


class MaskedSequences(NamedTuple):
    """Both tensors are (samples, time, channels)."""

    values: Tensor
    mask: Tensor
    """True where a value is observed."""

    @classmethod
    def of_rows(cls, x: Tensor, mask: Tensor | None, n_channels: int) -> Self:
        """Unflatten rows and their mask. With no mask, every value is observed."""
        values = x.unflatten(1, (-1, n_channels))
        if mask is None:
            return cls(values, torch.ones_like(values, dtype=torch.bool))
        return cls(values, mask.view(values.shape))

    def spans(self) -> Spans:
        is_observed = self.mask.any(2).int()  # (samples, time)
        last_step = is_observed.shape[1] - 1
        return Spans(first=is_observed.argmax(1), last=last_step - is_observed.flip(1).argmax(1))


class Signals(NamedTuple):
    """Sequences with no gaps, laid out for convolutions."""

    values: Tensor
    """(samples, channels, time). The values after a sequence's end mean nothing."""
    lengths: Tensor
    """Each sequence's number of time steps."""


@dataclass(frozen=True, eq=False)
class Scales:
    """How sequences become whitened windows. A model's head holds these fields too."""

    centre: Tensor
    """Each channel's median."""
    spread: Tensor
    """For each channel, the median sequence's root mean square deviation from the centre."""
    dilations: Tensor
    """The scales are these dilations of the signal, and then the same of its first difference."""
    whitening: Tensor
    """For each scale, a matrix that removes each channel's mean from a window, and whitens it."""
    ranges: Tensor | None = field(default=None, kw_only=True)
    """(2, channels): each channel's believed range. With None, no value is wild."""
    shapes: Tensor | None = field(default=None, kw_only=True)
    """The training sequences' usual shapes, which fill long gaps. With None, lines fill them."""
    fixed_length: int = field(default=0, kw_only=True)
    """The length of nearly all training sequences, if they have one; else 0."""
    skips_leading_gap: bool = field(default=False, kw_only=True)
    """Whether NaN before a sequence's first value may be padding. If not, it is a gap."""

    @property
    def n_channels(self) -> int:
        return len(self.centre)

    @property
    def n_scales(self) -> int:
        return len(self.whitening)

    @property
    def n_taps(self) -> int:
        return self.whitening.shape[1] // self.n_channels

    def believed(self, x: Tensor, mask: Tensor | None) -> MaskedSequences:
        """Flat rows as sequences in their own units, in which wild values are missing too."""
        values, mask = MaskedSequences.of_rows(x, mask, self.n_channels)
        if self.ranges is not None:
            mask = mask & ~find_wild_values(values, mask, self.ranges)
        return MaskedSequences(values, mask)

    def standardised(self, x: Tensor, mask: Tensor | None) -> MaskedSequences:
        """The ``believed`` sequences in float32 and in units of the spread, and 0 where missing."""
        values, mask = self.believed(x, mask)
        values = (values - self.centre.to(values)) / self.spread.to(values)
        values = values.clamp(-_MAX_VALUE, _MAX_VALUE) * mask

        n_observed = mask.sum(1, keepdim=True).clamp_min(1)
        root_mean_squares = (values.square().sum(1, keepdim=True) / n_observed).sqrt()
        damping = (_MAX_ROOT_MEAN_SQUARE / root_mean_squares).clamp_max(1)
        return MaskedSequences((values * damping).float(), mask)

    def signals(self, x: Tensor, mask: Tensor | None) -> Signals:
        """Flat rows as standardised signals that begin at step 0 and have no gaps."""
        sequences = self.standardised(x, mask)
        first, last = sequences.spans()
        lengths = last + 1
        n_extra_steps = max(self.fixed_length - sequences.values.shape[1], 0)
        values = F.pad(sequences.values.mT, (0, n_extra_steps)).contiguous()
        is_observed = F.pad(sequences.mask.mT, (0, n_extra_steps))

        n_observed = is_observed.sum((1, 2))
        is_whole = n_observed == self.n_channels * lengths.clamp_min(self.fixed_length)
        for sample in (~is_whole & (n_observed > 0)).nonzero()[:, 0].tolist():
            signal = values[sample].where(is_observed[sample], torch.nan).numpy()
            signal = self._extent(signal, int(first[sample]), int(last[sample]))
            length = signal.shape[1]
            values[sample, :, :length] = torch.from_numpy(gaps.filled(signal, self.shapes))
            lengths[sample] = length
        lengths[n_observed == 0] = 1
        return Signals(values, lengths)

    def _extent(self, signal: np.ndarray, first: int, last: int) -> np.ndarray:
        """The steps of (channels, time) that make up the sequence. The rest is padding.

        They run from its first observed step to its last, unless it has lost an end.
        """
        if not self.skips_leading_gap:
            return signal[:, : last + 1]
        alone = signal[:, first : last + 1]
        in_place = signal[:, : self.fixed_length]
        if self.shapes is None or last >= self.fixed_length or alone.shape == in_place.shape:
            return alone
        return in_place if gaps.is_part_of_whole(in_place, alone, self.shapes) else alone

    def windows(self, sequences: MaskedSequences, positions: Tensor) -> Tensor:
        """Windows before whitening, (scales, samples * positions, channels * taps).

        A tap beyond an end of its sequence repeats the value at that end.

        Args:
            sequences: Standardised sequences.
            positions: (samples, positions): the windows' middles, from 0 at a sequence's first
                observed step to 1 after its last.
        """
        x = sequences.values
        spans = sequences.spans()
        first = spans.first[:, None, None]
        last = spans.last[:, None, None]

        middles = first + (positions.to(x.device)[..., None] * (last - first + 1)).long()
        tap_offsets = self.dilations[:, None] * (torch.arange(self.n_taps) - self.n_taps // 2)
        times = middles + tap_offsets.to(x.device)[:, None, None]
        times = times.clamp(first, last)  # (dilations, samples, positions, taps)

        samples = torch.arange(len(x), device=x.device)[:, None, None]
        values = x[samples, times]
        differences = values - x[samples, (times - 1).maximum(first)]
        windows = torch.cat([values, differences])  # (scales, samples, positions, taps, channels)
        return windows.mT.flatten(3).flatten(1, 2)

    def random_windows(self, sequences: MaskedSequences, rng: np.random.Generator) -> Tensor:
        """``windows`` at random positions, equally many from each sequence."""
        n_samples = len(sequences.values)
        n_positions = math.ceil(_RANDOM_WINDOWS / n_samples)
        return self.windows(sequences, torch.from_numpy(rng.random((n_samples, n_positions))))

    def filters(self, atoms: Tensor) -> Tensor:
        """The atoms as they act on windows before whitening, (scales, atoms, channels * taps).

        With a scale's whitening W, the response ``(window @ W) . atom`` is ``window . filter`` for
        the filter ``atom @ W.T``. The ``atoms`` are those of one scale after another.
        """
        atoms_by_scale = atoms.float().unflatten(0, (self.n_scales, -1))
        return atoms_by_scale @ self.whitening.to(atoms.device).mT


class FittedScales(NamedTuple):
    scales: Scales
    windows: Tensor
    """The windows that gave the whitening, whitened: (scales, windows, channels * taps)."""


def fit_scales(
    raw: Tensor, rng: np.random.Generator, targets: np.ndarray | None = None
) -> FittedScales:
    """Choose the scales, and fit their whitening to random windows.

    Args:
        raw: A sample of the sequences, (samples, time, channels), with NaN where missing.
        rng: Draws the windows.
        targets: The sequences' class numbers, by which a class's own spikes are recognised.
    """
    ranges = believed_ranges(raw, targets)
    raw = raw.masked_fill(find_wild_values(raw, ~raw.isnan(), ranges), torch.nan)
    mask = ~raw.isnan()
    n_channels = raw.shape[2]
    n_taps = _USUAL_TAPS if n_channels <= _MANY_CHANNELS else _TAPS_FOR_MANY_CHANNELS
    median_length = int(mask.any(2).sum(1).median())
    centre = raw.flatten(0, 1).nanmedian(0).values.nan_to_num()
    # A window times this matrix has the mean 0 in each channel.
    mean_removal = torch.kron(torch.eye(n_channels), torch.eye(n_taps) - 1 / n_taps)
    unwhitened = Scales(
        centre=centre,
        spread=_channel_spreads(raw - centre),
        dilations=_dilations(median_length, n_taps),
        whitening=mean_removal[None],
    )

    sequences = unwhitened.standardised(raw.nan_to_num().flatten(1), mask.flatten(1))
    windows = unwhitened.random_windows(sequences, rng) @ mean_removal
    windows = torch.stack([shortened(of_scale, _MAX_WINDOW_NORM) for of_scale in windows])
    covariances = windows.mT @ windows / windows.shape[1]
    whitening = mean_removal @ whitening_matrix(covariances, shrinkage=_WHITENING_SHRINKAGE)
    scales = replace(unwhitened, whitening=whitening, ranges=ranges, skips_leading_gap=True)
    return FittedScales(scales, windows @ whitening)


def _channel_spreads(centred: Tensor) -> Tensor:
    """For each channel, the median root mean square of the sequences in which that is not 0.

    It is 1 for a channel that has no such sequence.
    """
    root_mean_squares = centred.square().nanmean(1).sqrt()  # (samples, channels)
    non_zero = root_mean_squares.where(root_mean_squares > 0, torch.nan)
    return non_zero.nanmedian(0).values.nan_to_num(1)


def _dilations(length: int, n_taps: int) -> Tensor:
    """Dilations in a geometric series, from 1 up to that at which a window spans ``length``."""
    largest = max((length - 1) / (n_taps - 1), 1)
    last_octave = np.log2(largest) + 1e-6  # The addition makes the end inclusive.
    octaves = torch.arange(0, last_octave, _OCTAVES_BETWEEN_DILATIONS)
    return (2**octaves).round().long().unique()
