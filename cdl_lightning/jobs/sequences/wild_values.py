"""Telling a recorder's faults, such as -9999, from a signal's own peaks.

Training finds each channel's *believed range*. A value is *wild*, and counts as missing, if it lies
far outside that range and far from the rest of its sequence. Statistics here are of distinct
values, so that a fault which repeats one value counts once, however long it lasts.
"""

import warnings

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.fault_codes import is_customary_code

# A channel's bulk leaves out this share of its distinct training values at each end.
_TAIL_SHARE = 0.1
# Beyond this distance from the bulk, in widths of the bulk, a customary code is a fault.
_CODE_DISTANCE = 1
# Beyond this one, any value is a spike. Stray spikes are faults, unless they depend on the class.
_SPIKE_DISTANCE = 3
# Beyond this one, that holds even for common spikes.
_HUGE_DISTANCE = 300
# Spikes are common if at least this share of the sequences have one, and at least so many do.
_COMMON_SHARE = 0.05
_MIN_SEQUENCES_WITH_SPIKES = 3
# Spikes depend on the class if an analysis of variance gives a p-value under this.
_SIGNIFICANCE = 1e-3
# That test sees all that this many spikes in a sequence can say, but not the rhythm of more.
_MAX_TESTED_SPIKES = 2

# A wild value lies this many widths of the believed range outside it. It also lies this many median
# absolute deviations from its sequence's median, so another gain or offset makes nothing wild.
_WILD_DISTANCE = 2
_WILD_DEVIATIONS = 15


def believed_ranges(raw: Tensor, targets: ndarray | None) -> Tensor:
    """(2, channels): the lowest and the highest value that is taken for a measurement.

    Args:
        raw: Training sequences, (samples, time, channels), with NaN where missing.
        targets: Their class numbers, which are negative where there is no label; or None.
    """
    if targets is None:
        targets = np.full(len(raw), -1)
    ranges = [_believed_range(channel.double().numpy(), targets) for channel in raw.unbind(2)]
    return torch.tensor(ranges, dtype=torch.float64).T.contiguous()


def _believed_range(x: ndarray, targets: ndarray) -> tuple[float, float]:
    """The range of one channel, (samples, time), without its fault codes and stray spikes."""
    is_code = is_customary_code(x)
    distinct = np.unique(x[~np.isnan(x) & ~is_code])
    if len(distinct) < 2:
        only_value = float(distinct[0]) if len(distinct) else 0.0
        return only_value, only_value
    n_in_tail = round(_TAIL_SHARE * len(distinct))
    low = distinct[n_in_tail]
    high = distinct[-1 - n_in_tail]
    distances = np.maximum(low - x, x - high) / (high - low)

    is_believed = ~np.isnan(x) & ~(is_code & (distances > _CODE_DISTANCE))
    is_huge = is_believed & (distances > _HUGE_DISTANCE)
    is_spike = is_believed & (distances > _SPIKE_DISTANCE) & ~is_huge
    if not _depend_on_class(x, is_huge, targets):
        is_believed &= ~is_huge
    # Spikes that are fewer than the huge values are taken for the smallest of those.
    are_stray = is_spike.sum() <= is_huge.sum() or _seem_stray(is_spike, targets)
    if are_stray and not _depend_on_class(x, is_spike, targets):
        is_believed &= ~is_spike
    return float(x[is_believed].min()), float(x[is_believed].max())


def _seem_stray(is_spike: ndarray, targets: ndarray) -> bool:
    """Whether few sequences have spikes; or each has so few that the labels can judge them."""
    n_with_spikes = is_spike.any(1).sum()
    if n_with_spikes < max(_COMMON_SHARE * len(is_spike), _MIN_SEQUENCES_WITH_SPIKES):
        return True
    return bool((targets >= 0).all() and is_spike.sum() <= _MAX_TESTED_SPIKES * n_with_spikes)


def _depend_on_class(x: ndarray, is_spike: ndarray, targets: ndarray) -> bool:
    """Whether the classes differ in the number, times, spacing or heights of their spikes."""
    counts = is_spike.sum(1)
    is_labelled = targets >= 0
    has_spikes = is_labelled & (counts > 0)
    if has_spikes.sum() < _MIN_SEQUENCES_WITH_SPIKES:
        return False
    if _differ_by_class(counts[is_labelled], targets[is_labelled]):
        return True
    times = np.where(is_spike, np.arange(x.shape[1]), np.nan)[has_spikes]
    heights = np.where(is_spike, x, np.nan)[has_spikes]
    traits = [np.nanmean(times, 1), np.nanstd(times, 1)]
    traits += [np.nanmean(heights, 1), np.nanmean(np.abs(heights), 1)]
    return any(_differ_by_class(trait, targets[has_spikes]) for trait in traits)


def _differ_by_class(values: ndarray, targets: ndarray) -> bool:
    from scipy.stats import f_oneway

    by_class = [values[targets == target] for target in np.unique(targets)]
    if len(by_class) < 2:
        return False
    # SciPy warns of constant or tiny groups. The p-value is then 0 if they differ, and else NaN.
    with warnings.catch_warnings(action="ignore"):
        return bool(f_oneway(*by_class).pvalue < _SIGNIFICANCE)


def find_wild_values(values: Tensor, mask: Tensor, ranges: Tensor) -> Tensor:
    """True at the wild ones among the observed ``values``, (samples, time, channels)."""
    low, high = ranges.to(values)
    is_outside = mask & ((values < low) | (values > high))
    is_wild = torch.zeros_like(mask)
    for sample, channel in is_outside.any(1).nonzero().tolist():
        is_observed = mask[sample, :, channel]
        signal = values[sample, is_observed, channel].detach().cpu().double().numpy()
        found = _wild_in_signal(signal, float(low[channel]), float(high[channel]))
        is_wild[sample, is_observed, channel] = torch.from_numpy(found).to(mask.device)
    return is_wild


def _wild_in_signal(signal: ndarray, low: float, high: float) -> ndarray:
    """The same for one channel of one sequence. A fault code need only be outside the range."""
    distances = np.maximum(low - signal, signal - high)
    is_code = is_customary_code(signal) & (distances > 0)
    is_far = (distances > _WILD_DISTANCE * (high - low)) & ~is_code
    if not is_far.any():
        return is_code
    # The range's middle settles which value is usual in a signal that has only two.
    distinct = np.unique(np.append(signal[~is_code], (low + high) / 2))
    median = np.median(distinct)
    deviation = np.median(np.abs(distinct - median))
    return is_code | (is_far & (np.abs(signal - median) > _WILD_DEVIATIONS * deviation))
