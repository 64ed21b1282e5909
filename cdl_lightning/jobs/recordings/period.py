"""The period of a signal."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

_JUDGED_STEPS, _SHORTEST = 2**16, 6


def find_period(signal: ndarray) -> int | None:
    """The first clear peak of the autocorrelation that is nearly as high as the highest."""
    from scipy.signal import find_peaks

    first = int(np.argmin(np.isnan(signal)))
    x = signal[first : first + _JUDGED_STEPS].astype(float)
    if np.isnan(x).all():
        return None
    x = x.clip(*np.nanquantile(x, [0.005, 0.995]))
    x = np.nan_to_num(x - np.nanmean(x))
    likeness = np.fft.irfft(np.abs(np.fft.rfft(x, 2 * len(x))) ** 2)[: len(x) // 4 + 1]
    if not likeness[0] > 0:
        return None
    clear = max(0.1, 4 / np.sqrt(len(x)))  # Noise alone seldom reaches this.
    lags = find_peaks(likeness / likeness[0], height=clear, prominence=clear)[0]
    if not len(lags := lags[lags >= _SHORTEST]):
        return None
    return int(lags[np.argmax(likeness[lags] >= 0.85 * likeness[lags].max())])
