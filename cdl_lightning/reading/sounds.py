"""WAV files, read in their own units and written back in their own encoding."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy import ndarray

from cdl_lightning.base.files import atomic

MAX_SAMPLES = 2**30
_PCM_BITS = {"PCM_U8": 8, "PCM_S8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64"}
# libsndfile writes these from 16-bit samples, and lets louder ones wrap round.
_CODECS = ("ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610")


@dataclass(frozen=True)
class SoundFile:
    values: ndarray
    """(length,) or (length, channels): integers for PCM, and else floats with full scale at 1."""
    rate: int
    subtype: str
    format: str = "WAV"

    def full_scale(self) -> ndarray:
        """The values from -1 to 1, whatever their encoding."""
        bits = _PCM_BITS.get(self.subtype)
        if not bits:
            return self.values
        return np.multiply(self.values, 2.0 ** (1 - bits), dtype=np.float32)

    def suffixes(self) -> set[str]:
        """Of the formats that can hold this sound."""
        return {".wav"} if self.subtype in (*_PCM_BITS, *_FLOATS, *_CODECS) else set()


def read_sound(path: Path) -> SoundFile:
    import soundfile

    try:
        info = soundfile.info(path)
        if info.frames * info.channels > MAX_SAMPLES:
            raise ValueError(f"{path} has more than {MAX_SAMPLES:,} samples; split it")
        bits = _PCM_BITS.get(info.subtype, 0)
        kind = "int32" if bits > 16 else "int16" if bits else _FLOATS.get(info.subtype, "float32")
        values = soundfile.read(path, dtype=kind)[0]
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as a WAV file ({error.error_string})") from error
    if bits:  # libsndfile fills the integer's top bits.
        values >>= 8 * values.itemsize - bits
    return SoundFile(values, info.samplerate, info.subtype, info.format)


def write_sound(sound: SoundFile, path: Path) -> None:
    """Values that the encoding cannot hold are clipped."""
    import soundfile

    values = sound.values
    if bits := _PCM_BITS.get(sound.subtype):
        values = values.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) << 8 * values.itemsize - bits
    elif sound.subtype not in _FLOATS:
        values = (values * 2**15).round().clip(1 - 2**15, 2**15 - 1).astype("int16")
    with atomic(path) as draft:
        soundfile.write(draft, values, sound.rate, sound.subtype, format=sound.format)
