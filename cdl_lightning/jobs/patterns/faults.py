"""A recorder's faults: codes such as -9999, and flat runs far from the signal.

A signal is (time, channels), with NaN for a missing sample. Each fault becomes one too.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.data.fault_codes import is_customary_code

FAULTS = "fault codes such as -9999, or flat runs far from the signal, which count as missing"
"""What notes call them."""

# A channel's bulk lies between these quantiles of its distinct values. A code is a fault if no
# other value is within so many widths of the bulk.
_BULK_QUANTILES = (0.1, 0.9)
_CODE_DISTANCE = 0.5

# A flat run has at least so many equal samples. Shorter ones are left to the filter of spikes.
_MIN_RUN_SAMPLES = 3
# It is wild if it lies so many widths outside the range of the samples that are in no run. That
# range is of the medians of so many samples, so that no spike sets it.
_WILD_DISTANCE = 2
_MEDIAN_SAMPLES = 5
# A channel with fewer distinct values outside its runs is a switch, which is flat by nature.
_MIN_DISTINCT_VALUES = 10
# Wild runs that cover more than this share of a channel are its usual state.
_MAX_WILD_SHARE = 0.5


def without_codes(signal: ndarray) -> ndarray:
    """A copy without the customary codes that are far from all other values of their channel."""
    return _without(signal, _are_fault_codes)


def without_wild_runs(signal: ndarray) -> ndarray:
    """A copy without the runs of one value that lie far outside the rest of their channel."""
    return _without(signal, _are_in_wild_runs)


def lost_steps(signal: ndarray, cleaned: ndarray) -> ndarray:
    """The steps at which ``cleaned`` lacks a sample that ``signal`` has."""
    return np.flatnonzero((np.isnan(cleaned) & ~np.isnan(signal)).any(1))


def _without(signal: ndarray, find_faults: Callable[[ndarray], ndarray]) -> ndarray:
    cleaned = signal.astype(float)
    for channel in cleaned.T:
        observed_steps = np.flatnonzero(~np.isnan(channel))
        channel[observed_steps[find_faults(channel[observed_steps])]] = np.nan
    return cleaned


def _are_fault_codes(values: ndarray) -> ndarray:
    is_code = is_customary_code(values)
    if is_code.all() or not is_code.any():
        return is_code
    others = np.unique(values[~is_code])
    least_distance = _CODE_DISTANCE * np.ptp(np.quantile(others, _BULK_QUANTILES))
    codes = np.unique(values[is_code])
    return np.isin(values, [code for code in codes if abs(others - code).min() > least_distance])


def _are_in_wild_runs(values: ndarray) -> ndarray:
    run_of_sample = (np.diff(values, prepend=np.nan) != 0).cumsum()
    is_flat = np.bincount(run_of_sample)[run_of_sample] >= _MIN_RUN_SAMPLES
    others = values[~is_flat]
    if not is_flat.any() or len(np.unique(others)) < _MIN_DISTINCT_VALUES:
        return np.zeros_like(is_flat)

    medians = ndimage.median_filter(others, _MEDIAN_SAMPLES, mode="mirror")
    distances = np.maximum(medians.min() - values, values - medians.max())
    is_wild = is_flat & (distances > _WILD_DISTANCE * np.ptp(medians))
    return is_wild if is_wild.mean() <= _MAX_WILD_SHARE else np.zeros_like(is_flat)
