"""Sounds as sequences of log-mel frames, which are alike at any sampling rate and loudness."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.reading.sounds import read_sound

_HOP_SECONDS = 0.01
_MAX_TOP_FREQUENCY = 8000.0
# The mel scale is proportional to log(1 + frequency / this), in hertz.
_MEL_BREAK_FREQUENCY = 700
# This share of the loudest band's power is added to all, so that silence has a logarithm.
_POWER_FLOOR = 1e-7


@dataclass(frozen=True)
class SoundForm:
    """How a spectrogram is made."""

    n_bands: int
    frame_seconds: float
    emphasis: float
    """The top band gains this over the bottom one, in the natural logarithm of power."""
    trims: bool
    """Whether the near silence at both ends is cut off."""


# Wide bands and long frames blur a voice's pitch, and so carry over to new speakers. The emphasis
# of 20 dB keeps a faint hiss, such as an s, from being cut off as silence.
_FORM = SoundForm(n_bands=16, frame_seconds=0.04, emphasis=4.6, trims=True)
UNSTATED_FORM = SoundForm(n_bands=24, frame_seconds=0.025, emphasis=0.0, trims=False)
"""That of a model whose file states no form. Files of formats up to 5 state none."""

# Each end loses this share of the sound's energy, but then gets so many frames back.
_TRIMMED_ENERGY = 0.0005
_MARGIN_FRAMES = 2
# Channels cancel if their mean has less than this share of the loudest one's power.
_CANCELLED_POWER = 0.05


class Hearing(NamedTuple):
    """How a model turns sounds into sequences."""

    top_frequency: float
    """Where the top band ends, in hertz."""
    form: SoundForm


class Sounds(NamedTuple):
    spectrograms: list[ndarray]
    """Each is (frames, bands)."""
    hearing: Hearing


def read_sounds(files: Sequence[Path], hearing: Hearing | None = None) -> Sounds:
    """Read each of the ``files``.

    Args:
        files: Sounds in any format.
        hearing: A model's. In training, the top band ends at the highest frequency that all the
            files can hold, up to 8 kHz.
    """
    if hearing is None:
        lowest_rate = min(read_sound(file).rate for file in files)
        hearing = Hearing(min(_MAX_TOP_FREQUENCY, lowest_rate / 2), _FORM)
    return Sounds([_log_mel_spectrogram(file, *hearing) for file in files], hearing)


def _log_mel_spectrogram(file: Path, top_frequency: float, form: SoundForm) -> ndarray:
    """(frames, bands): the logarithm of each band's power, relative to the sound's largest."""
    sound = read_sound(file)
    signal = as_tensor(sound.full_scale(), torch.float32)
    if not len(signal) or not signal.isfinite().all():
        raise ValueError(f"{file} is empty, or holds samples that are not finite")
    if signal.ndim > 1:
        signal = _mono(signal)

    if signal.min() == signal.max():  # The rounding of its mean would leave a sound.
        signal = torch.zeros_like(signal)

    hop_length = round(_HOP_SECONDS * sound.rate)
    if not hop_length:
        raise ValueError(
            f"{file} has only {sound.rate} samples a second, too few for a spectrogram: give so "
            "slow a signal as a table or an array"
        )
    frame_length = round(form.frame_seconds * sound.rate)
    n_fft = 2 * frame_length
    spectra = torch.stft(
        signal - signal.mean(),
        n_fft=n_fft,
        hop_length=hop_length,
        win_length=frame_length,
        window=torch.hann_window(frame_length),
        pad_mode="constant",
        return_complex=True,
    )
    frequencies = torch.fft.rfftfreq(n_fft, 1 / sound.rate)
    powers = _mel_filters(frequencies, top_frequency, form.n_bands) @ spectra.abs() ** 2
    relative_powers = powers / powers.max().clamp_min(1e-30)
    gains = form.emphasis * torch.linspace(-0.5, 0.5, form.n_bands)
    spectrogram = (relative_powers + _POWER_FLOOR).log().T + gains
    return (_trimmed(spectrogram) if form.trims else spectrogram).numpy()


def _mono(channels: Tensor) -> Tensor:
    """The mean of (time, channels); or the loudest channel, if they are in opposite phases."""
    mean = channels.mean(1)
    powers = channels.var(0, correction=0)
    if mean.var(correction=0) < _CANCELLED_POWER * powers.max():
        return channels[:, int(powers.argmax())]
    return mean


def _trimmed(spectrogram: Tensor) -> Tensor:
    """The frames that hold nearly all of the energy, so that a click in the silence is no start."""
    energies = spectrogram.double().exp().sum(1).cumsum(0)
    bounds = energies[-1] * energies.new_tensor([_TRIMMED_ENERGY, 1 - _TRIMMED_ENERGY])
    first, last = torch.searchsorted(energies, bounds).tolist()
    return spectrogram[max(first - _MARGIN_FRAMES, 0) : last + _MARGIN_FRAMES + 1]


def _mel_filters(frequencies: Tensor, top_frequency: float, n_bands: int) -> Tensor:
    """(bands, frequencies): triangles, evenly spaced on the mel scale, that overlap by half."""
    mels = torch.log1p(frequencies / _MEL_BREAK_FREQUENCY)
    band_spacing = np.log1p(top_frequency / _MEL_BREAK_FREQUENCY) / (n_bands + 1)
    band_numbers = torch.arange(1, n_bands + 1)[:, None]
    distances = (mels / band_spacing - band_numbers).abs()
    return (1 - distances).clamp_min(0)
