from pathlib import Path

import numpy as np
import pytest
import soundfile

from cdl_lightning.reading.sounds import SoundFile, read_sound, write_sound

PATH = Path("sound.wav")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
)
def test_reading_what_was_written_gives_it_back(subtype, seed):
    rng = np.random.default_rng(seed)
    samples = rng.uniform(-1, 1, (rng.integers(1, 500), seed + 1))
    rate = int(rng.integers(4000, 96000))
    container = ["WAV", "WAVEX"][seed % 2]
    soundfile.write("first.wav", samples, rate, subtype, format=container)
    sound = read_sound(Path("first.wav"))
    write_sound(sound, PATH)
    back = read_sound(PATH)
    np.testing.assert_array_equal(back.values, sound.values, strict=True)
    np.testing.assert_array_equal(soundfile.read(PATH)[0], soundfile.read("first.wav")[0])
    assert (back.rate, back.subtype, back.format) == (rate, subtype, container)


@pytest.mark.parametrize("suffix", [".flac", ".ogg", ".aiff", ".mp3"])
def test_other_formats_are_written_as_they_came(suffix):
    tone = 0.5 * np.sin(np.arange(8000) / 15)
    soundfile.write(f"first{suffix}", tone, 16000)
    sound = read_sound(Path(f"first{suffix}"))
    assert suffix in sound.suffixes()
    write_sound(sound, Path(f"second{suffix}"))
    back = read_sound(Path(f"second{suffix}"))
    assert (back.format, back.subtype) == (sound.format, sound.subtype)
    assert np.abs(back.full_scale() - tone).mean() < 0.02


@pytest.mark.parametrize("subtype", ["ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610", "PCM_24"])
def test_loud_samples_are_clipped(subtype):
    loud = 1.3 * np.sin(np.arange(4000) / 15)
    values = (loud * 2**23).astype("i4") if subtype == "PCM_24" else loud.astype("f4")
    write_sound(SoundFile(values, 8000, subtype), PATH)
    assert np.abs(soundfile.read(PATH)[0][:4000] - loud.clip(-1, 1))[500:].max() < 0.3
