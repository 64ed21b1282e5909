"""Sound files, read in their own units and written back in their own encoding."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy import ndarray

from cdl_lightning.base.files import atomic

MAX_SAMPLES = 2**30

# The usual suffixes of libsndfile's formats, by its names for them. It tells a file's format from
# the contents. Headerless files, and MATLAB's, are not taken for sounds.
_SUFFIXES_OF_FORMAT = {
    "WAV": (".wav", ".wave"),
    "WAVEX": (".wav", ".wave"),
    "RF64": (".wav", ".rf64"),
    "FLAC": (".flac",),
    "OGG": (".ogg", ".oga", ".opus"),
    "MP3": (".mp3",),
    "AIFF": (".aiff", ".aif", ".aifc"),
    "AU": (".au", ".snd"),
    "NIST": (".wav", ".sph", ".nist"),
    "SVX": (".svx", ".8svx"),
    "IRCAM": (".sf", ".ircam"),
} | {
    name: (f".{name.lower()}",)
    for name in ("AVR", "CAF", "HTK", "PAF", "PVF", "SD2", "SDS", "VOC", "W64", "WVE", "XI")
}
SOUND_SUFFIXES = frozenset(suffix for names in _SUFFIXES_OF_FORMAT.values() for suffix in names)
# libsndfile's Vorbis encoder takes stack space for all frames of a call, so it gets few at a time.
_FRAMES_PER_WRITE = 2**16

# The encodings that can be written, by the names that libsndfile gives to these subtypes.
_PCM_BITS = {"PCM_U8": 8, "PCM_S8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_FLOAT_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"}
_CODECS = ("ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610", "VORBIS", "OPUS")


@dataclass(frozen=True)
class SoundFile:
    """A sound, with all that is needed to write it as it was encoded."""

    values: ndarray
    """(length,) or (length, channels): integers for PCM, and else floats with full scale at 1."""
    rate: int
    """Samples per second."""
    subtype: str
    """libsndfile's name for the encoding, such as "PCM_16"."""
    format: str = "WAV"

    def full_scale(self) -> ndarray:
        """Return the values on a scale from -1 to 1, whatever their encoding."""
        if self.subtype not in _PCM_BITS:
            return self.values
        bits = _PCM_BITS[self.subtype]
        return np.multiply(self.values, 2.0 ** (1 - bits), dtype=np.float32)

    def suffixes(self) -> set[str]:
        """Return the suffixes of the sound formats in which this sound can be written."""
        if self.subtype in (*_PCM_BITS, *_FLOAT_DTYPES, *_CODECS) or self.format == "MP3":
            return set(_SUFFIXES_OF_FORMAT.get(self.format, ()))
        return set()


def read_sound(path: Path) -> SoundFile:
    """Read the sound at ``path``, with its samples in the file's own units."""
    import soundfile

    try:
        info = soundfile.info(path)
        if info.frames * info.channels > MAX_SAMPLES:
            raise ValueError(f"{path} has more than {MAX_SAMPLES:,} samples; split it")
        values, _ = soundfile.read(path, dtype=_sample_dtype(info.subtype))
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as a sound ({error.error_string})") from error

    if info.subtype in _PCM_BITS:
        values >>= _spare_bits(values, info.subtype)
    return SoundFile(values, rate=info.samplerate, subtype=info.subtype, format=info.format)


def write_sound(sound: SoundFile, path: Path) -> None:
    """Write ``sound`` to ``path``. Values that its encoding cannot hold are clipped."""
    import soundfile

    values = sound.values
    if sound.subtype in _PCM_BITS:
        full_scale = 2 ** (_PCM_BITS[sound.subtype] - 1)
        values = values.clip(-full_scale, full_scale - 1) << _spare_bits(values, sound.subtype)
    elif sound.subtype not in _FLOAT_DTYPES:
        # libsndfile's codecs work from 16-bit samples, and would let louder ones wrap round.
        full_scale = 2**15
        values = (values * full_scale).round().clip(1 - full_scale, full_scale - 1).astype("int16")

    with atomic(path) as draft:
        n_channels = math.prod(values.shape[1:])
        with soundfile.SoundFile(
            draft, "w", sound.rate, n_channels, sound.subtype, format=sound.format
        ) as file:
            for start in range(0, len(values), _FRAMES_PER_WRITE):
                file.write(values[start : start + _FRAMES_PER_WRITE])


def _sample_dtype(subtype: str) -> str:
    """Return the smallest dtype in which libsndfile gives this encoding's samples exactly."""
    if subtype in _PCM_BITS:
        return "int32" if _PCM_BITS[subtype] > 16 else "int16"
    return _FLOAT_DTYPES.get(subtype, "float32")


def _spare_bits(values: ndarray, subtype: str) -> int:
    """Count the low bits that are empty when libsndfile puts a sample in an integer's top bits."""
    return 8 * values.itemsize - _PCM_BITS[subtype]
