"""Sounds as sequences of log-mel frames, which are alike at any sampling rate and loudness."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.reading.sounds import read_sound

_N_BANDS = 24
_HOP_SECONDS = 0.01
_FRAME_SECONDS = 0.025
_MAX_TOP_FREQUENCY = 8000.0
# The mel scale is proportional to log(1 + frequency / this), in hertz.
_MEL_BREAK_FREQUENCY = 700
# This share of the loudest band's power is added to all, so that silence has a logarithm.
_POWER_FLOOR = 1e-7


class Sounds(NamedTuple):
    spectrograms: list[ndarray]
    """Each is (frames, bands)."""
    top_frequency: float
    """Where the top band ends, in hertz."""


def read_sounds(files: Sequence[Path], top_frequency: float) -> Sounds:
    """Read each of the ``files``.

    Args:
        files: Sounds in any format.
        top_frequency: A model's. With 0, it is the highest frequency that all the files can hold,
            up to 8 kHz.
    """
    if not top_frequency:
        lowest_rate = min(read_sound(file).rate for file in files)
        top_frequency = min(_MAX_TOP_FREQUENCY, lowest_rate / 2)
    return Sounds([_log_mel_spectrogram(file, top_frequency) for file in files], top_frequency)


def _log_mel_spectrogram(file: Path, top_frequency: float) -> ndarray:
    """(frames, bands): the logarithm of each band's power, relative to the sound's largest."""
    sound = read_sound(file)
    signal = as_tensor(sound.full_scale(), torch.float32)
    if signal.ndim > 1:
        signal = signal.mean(1)
    if not len(signal) or not signal.isfinite().all():
        raise ValueError(f"{file} is empty, or holds samples that are not finite")

    if signal.min() == signal.max():  # The rounding of its mean would leave a sound.
        signal = torch.zeros_like(signal)

    frame_length = round(_FRAME_SECONDS * sound.rate)
    n_fft = 2 * frame_length
    spectra = torch.stft(
        signal - signal.mean(),
        n_fft=n_fft,
        hop_length=round(_HOP_SECONDS * sound.rate),
        win_length=frame_length,
        window=torch.hann_window(frame_length),
        pad_mode="constant",
        return_complex=True,
    )
    frequencies = torch.fft.rfftfreq(n_fft, 1 / sound.rate)
    powers = _mel_filters(frequencies, top_frequency) @ spectra.abs() ** 2
    relative_powers = powers / powers.max().clamp_min(1e-30)
    return (relative_powers + _POWER_FLOOR).log().T.numpy()


def _mel_filters(frequencies: Tensor, top_frequency: float) -> Tensor:
    """(bands, frequencies): triangles, evenly spaced on the mel scale, that overlap by half."""
    mels = torch.log1p(frequencies / _MEL_BREAK_FREQUENCY)
    band_spacing = np.log1p(top_frequency / _MEL_BREAK_FREQUENCY) / (_N_BANDS + 1)
    band_numbers = torch.arange(1, _N_BANDS + 1)[:, None]
    distances = (mels / band_spacing - band_numbers).abs()
    return (1 - distances).clamp_min(0)
