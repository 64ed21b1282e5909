"""How much a sequence gives a model to go by, and notes on those that give little."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.sequences.windows import MaskedSequences, Scales

# The least that training had is this quantile, so that a few broken sequences do not set it.
_LOW_QUANTILE = 0.02
# Trust rises from 0 to 1 between these shares of the least duration in training.
_UNTRUSTED_DURATION = 0.1
_TRUSTED_DURATION = 0.5
# A sequence is flat if it varies by less than this share of the least variation in training.
_FLAT_VARIATION = 1e-3

_WILD = "wild values, such as -9999, which count as missing"
_NO_CHANNEL = "a channel with no values, which is estimated from the others"
_EMPTY = "no values, so the probabilities are the prior"
_FLAT = "only silence or a constant, unlike those in training, so the probabilities are the prior"
_SHORT = (
    "far fewer observed steps than those in training, so the probabilities are nearer the prior"
)


class Evidence(NamedTuple):
    """Each tensor has one value for each sequence."""

    durations: Tensor
    """The number of steps that have a value."""
    variations: Tensor
    """The largest range of a channel's values, in units of that channel's spread."""


class LeastEvidence(NamedTuple):
    """The least that is usual in training. With zeros, any sequence with a value is trusted."""

    duration: float
    variation: float

    def trust(self, evidence: Evidence) -> Tensor:
        """For each sequence, from 0 for the prior to 1 for the model's own answer."""
        has_signal = (evidence.durations > 0) & ~self.is_flat(evidence)
        trust = has_signal.double()
        if not self.duration:
            return trust
        shares = evidence.durations / self.duration
        ramp = (shares - _UNTRUSTED_DURATION) / (_TRUSTED_DURATION - _UNTRUSTED_DURATION)
        return trust * ramp.clamp(0, 1)

    def is_flat(self, evidence: Evidence) -> Tensor:
        return evidence.variations < _FLAT_VARIATION * self.variation

    def is_short(self, evidence: Evidence) -> Tensor:
        return evidence.durations < _TRUSTED_DURATION * self.duration


def evidence_of(sequences: MaskedSequences, spread: Tensor) -> Evidence:
    values, mask = sequences
    highest = values.where(mask, -torch.inf).amax(1)
    lowest = values.where(mask, torch.inf).amin(1)
    variations = (highest - lowest).clamp_min(0) / spread
    return Evidence(mask.any(2).sum(1).double(), variations.amax(1).double())


def least_evidence(evidence: Evidence, targets: np.ndarray) -> LeastEvidence:
    """From training sequences and their class numbers. A short or a flat class counts as usual."""
    has_values = evidence.durations.numpy() > 0
    if not has_values.any():
        return LeastEvidence(0.0, 0.0)
    targets = targets[has_values]

    def least(values: Tensor) -> float:
        observed = values.numpy()[has_values]
        class_medians = [np.median(observed[targets == target]) for target in np.unique(targets)]
        return float(min(np.quantile(observed, _LOW_QUANTILE, method="lower"), *class_medians))

    return LeastEvidence(least(evidence.durations), least(evidence.variations))


def notes_on(rows: Rows, scales: Scales, least: LeastEvidence) -> list[str]:
    """A sentence for each kind of fault that these sequences have."""
    counts: Counter[str] = Counter()
    for chunk in rows.chunks():
        for fault, has_fault in _faults(*chunk.load(), scales, least).items():
            counts[fault] += int(has_fault.sum())
    return [
        f"{count:,} of {len(rows):,} sequences {'has' if count == 1 else 'have'} {fault}."
        for fault, count in counts.items()
        if count
    ]


def _faults(
    x: Tensor, mask: Tensor | None, scales: Scales, least: LeastEvidence
) -> dict[str, Tensor]:
    """For each kind of fault, which of the sequences have it."""
    raw = MaskedSequences.of_rows(x, mask, scales.n_channels)
    believed = scales.believed(x, mask)
    evidence = evidence_of(believed, scales.spread)
    has_values = evidence.durations > 0
    is_flat = has_values & least.is_flat(evidence)
    return {
        _WILD: (raw.mask != believed.mask).flatten(1).any(1),
        _NO_CHANNEL: has_values & ~believed.mask.any(1).all(1),
        _EMPTY: ~has_values,
        _FLAT: is_flat,
        _SHORT: has_values & ~is_flat & least.is_short(evidence),
    }
