"""What a sound becomes, in a new model and in one that was saved."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import cdl_lightning as cdl
from cdl_lightning.jobs.sequences.sounds import read_sounds
from cdl_lightning.reading import Layout

RATE = 8000


def write_tones(folder, n_each):
    """Noisy tones in two folders, which overlap in pitch, each after some silence."""
    rng = np.random.default_rng(n_each)
    for name, pitch in (("low", 500), ("high", 600)):
        Path(folder, name).mkdir(parents=True)
        for number in range(n_each):
            tone = np.sin(2 * np.pi * rng.normal(pitch, 40) * np.arange(800) / RATE)
            sound = np.append(np.zeros(400), 0.3 * tone + 0.1 * rng.standard_normal(800))
            soundfile.write(Path(folder, name, f"{number}.wav"), sound, RATE)


def test_silence_and_a_click_at_the_ends_are_cut_off_but_a_faint_hiss_is_not():
    rng = np.random.default_rng(0)
    vowel = 0.5 * np.sin(2 * np.pi * 200 * np.arange(2400) / RATE)
    hiss = 0.002 * np.diff(rng.standard_normal(1601))
    padding = np.zeros(4000)
    padding[2000] = 0.005
    soundfile.write("word.wav", np.concatenate([padding, vowel, hiss, padding]), RATE)
    (spectrogram,) = read_sounds([Path("word.wav")]).spectrograms
    assert spectrogram.shape[1] == 16
    assert 48 <= len(spectrogram) <= 56  # The vowel and the hiss are 30 and 20 frames.


def test_a_rate_too_low_for_frames_is_refused_by_name():
    soundfile.write("slow.wav", 0.5 * np.sin(np.arange(400)), 50)
    with pytest.raises(ValueError, match=r"slow\.wav has only 50 samples a second"):
        read_sounds([Path("slow.wav")])


@pytest.mark.parametrize("version", [4, 6])
def test_a_saved_model_hears_sounds_as_it_did(version):
    fixtures = Path(__file__).parents[1] / "fixtures"
    model = cdl.load(fixtures / f"v{version}-sounds.safetensors")
    write_tones("new", 3)
    block = model.head.read_file("new", Layout(schema=model.schema))
    expected = np.load(fixtures / f"v{version}-sound-answers.npy")
    np.testing.assert_allclose(model.predict_proba(block), expected, atol=2e-3)
