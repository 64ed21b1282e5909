"""SequenceClassifier, its kernel, and its files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import cdl_lightning as cdl
from cdl_lightning.kernels import pooling


def shapes(n, seed, length=96):
    """A bump, a dip or a ripple somewhere in the first channel; the second is useless."""
    rng, t = np.random.default_rng(seed), np.linspace(-1, 1, 16)
    x, y = 0.2 * rng.standard_normal((n, length, 2)) * [1, 5000], np.arange(n) % 3
    patterns = np.array([1 - t**2, t**2 - 1, np.sin(9 * t)])
    for sample, kind, start in zip(x, y, rng.integers(length - 16, size=n), strict=True):
        sample[start : start + 16, 0] += 1.5 * patterns[kind]
    return x, np.array(["bump", "dip", "ripple"])[y]


@pytest.fixture(scope="module")
def classifier():
    return cdl.SequenceClassifier(0).fit(*shapes(90, 0))


def test_a_pattern_is_found_wherever_it_is_and_in_sequences_of_any_length(classifier):
    new, truth = shapes(150, 1)
    chances = classifier.predict_proba(new)
    assert classifier.score(new, truth) > 0.95 and chances.max(1).mean() > 0.8
    ragged = [shapes(3, seed, 70 + 5 * seed)[0][seed % 3] for seed in range(12)]
    assert (classifier.predict(ragged) == truth[:12]).mean() > 0.8
    padded = np.pad(new[:5], ((0, 0), (0, 30), (0, 0)), constant_values=np.nan)
    np.testing.assert_allclose(classifier.predict_proba(padded), chances[:5], atol=1e-4)
    classifier.save("model.safetensors")
    np.testing.assert_array_equal(cdl.load("model.safetensors").predict_proba(new), chances)


def test_gaps_a_wild_sample_copies_and_unlabelled_samples():
    (x, y), (new, truth), rng = shapes(120, 0), shapes(90, 1), np.random.default_rng(0)
    for part in (x, new):
        part[rng.random(part.shape) < 0.1] = np.nan
    x[0] *= 1e6
    x[1:20], y[1:20] = x[1], y[1]
    labels = np.where(np.arange(120) < 100, y, None)
    assert cdl.SequenceClassifier(1).fit(x, labels).score(new, truth) > 0.9


def test_the_kernel_pools_what_the_windows_give(classifier):
    head, atoms = classifier.model_.head, classifier.model_.head.atoms
    flat = torch.tensor(shapes(1, 5, 40)[0]).flatten(1)
    windows = head.windows(head.standardised(flat, None), (torch.arange(40)[None] + 0.5) / 40)
    responses = (head.filters(atoms) @ windows.mT).reshape(-1, 8, 40)
    wins = responses.abs() == responses.abs().amax(1, keepdim=True)
    parts = wins & (responses > 0), wins & (responses < 0), wins * responses.abs()
    quarters = [part.reshape(-1, 4, 10).sum(2) / 40 for part in parts]
    flat_responses = responses.reshape(-1, 1, 2, 20)
    passes = (flat_responses > head.thresholds[..., None, None]).sum(3).flatten(1) / 40
    extremes = torch.stack([responses.amax(2).flatten(), responses.amin(2).flatten()], 1)
    expected = torch.cat([*quarters, extremes, passes], 1)
    pooled = head._pooled(head.signals(flat, None))[0]
    assert ((pooled - expected).abs() < 1e-3).double().mean() > 0.999  # But for ties.


@pytest.mark.parametrize("length", [1, 3, 7, 33, 70])
def test_pooling_counts_no_step_beyond_a_sequence_s_end(length):
    rng = np.random.default_rng(length)
    x = rng.standard_normal((1, 1, 80)).astype("f")
    gains = np.array([1, -0.5], "f")  # With one tap, the first atom wins every step.
    scale = gains.reshape(1, 2, 1, 1), 1, np.zeros((2, 1), "f")
    width = 81 + pooling.SPARE_STEPS
    work = np.full((1, width), 9, "f"), np.full((3, width), 9, "f")
    out = np.empty((1, 2, pooling.PASSES + 2), "f")
    pooling.pool(x, np.array([length]), scale, work, out)

    values = x[0, 0, :length]
    quarters = np.split(values, length * np.arange(1, 4) // 4)
    wins = [[(part > 0).sum(), (part < 0).sum(), abs(part).sum()] for part in quarters]
    passes = [(half > 0).sum() / length for half in np.split(values, [length // 2])]
    expected = [*np.transpose(wins).ravel() / length, values.max(), values.min(), *passes]
    np.testing.assert_allclose(out[0, 0], expected, atol=1e-6)
    assert not out[0, 1, : pooling.EXTREMES].any()


def test_the_trainer_gives_the_same_model_lowers_the_loss_and_resumes(trainer):
    def fit(*extra, **resume):
        run = cdl.Recipe(n_atoms=4, steps=30).assemble(data)
        settings = {"max_epochs": None} | run.trainer_settings()
        trainer(*run.stages, cdl.DictionaryMonitor(), *extra, **settings).fit(
            run.module, data, **resume
        )
        return run.module

    data = cdl.VectorDataModule(*shapes(90, 0), sequences=True)
    module = fit(ModelCheckpoint("steps", "{step}", every_n_train_steps=11, save_top_k=-1))
    assert module.curves["val_loss"][-1][1] < module.curves["val_loss"][0][1]
    quiet = cdl.Recipe(n_atoms=4, steps=30).fit_quietly(data.dataset, data.options)
    for other in (quiet, fit(ckpt_path="steps/step=11.ckpt").model):
        assert torch.equal(other.head.coefficients, module.model.head.coefficients)
    new, truth = shapes(30, 1, 80)
    longer = cdl.VectorDataModule(new, truth, sequences=True)
    accuracy = trainer().test(module, longer, verbose=False)[0]["test_accuracy"]
    assert accuracy == pytest.approx((module.model.predict(new) == truth).mean())


def test_bad_input_is_named(classifier):
    x, y = shapes(12, 0)
    for call, message in (
        (lambda: cdl.SequenceClassifier().fit(x.transpose(0, 2, 1), y), "seem swapped"),
        (lambda: classifier.predict(x.transpose(0, 2, 1)), "seem swapped"),
        (lambda: classifier.predict(x[..., 0]), "1 channel.*has 2"),
        (lambda: classifier.predict([x[0], x[1, :, :1]]), "equally many"),
        (lambda: classifier.predict(x[0, 0]), r"\(samples, time, channels\)"),
        (lambda: classifier.model_.encode(x), "no codes"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_folders_of_sounds_at_any_rate(command):
    rng = np.random.default_rng(0)
    for part, count, rates in (("train", 10, (8000, 16000)), ("new", 3, (44100,))):
        for name, slope in (("rising", 900), ("falling", -900)):
            Path(part, name).mkdir(parents=True)
            for number in range(count):
                rate = rates[number % len(rates)]
                t = np.arange(int(rng.uniform(0.3, 0.6) * rate)) / rate
                chirp = np.sin(2 * np.pi * t * (rng.uniform(1200, 1800) + slope * t))
                sound = rng.uniform(0.05, 0.8) * (chirp + 0.02 * rng.standard_normal(len(t)))
                soundfile.write(Path(part, name, f"{number}.WAV"), sound, rate)
    assert "20 sequences" in command("fit", "--data.path=train", "--out=run")
    assert "What tells each class apart" in Path("run/report.html").read_text("utf-8")
    command("predict", "run", "new", "--out=answers.csv")
    answers = pd.read_csv("answers.csv")
    assert len(answers) == 6 and (answers.file.str.split("/").str[0] == answers.label).all()
    assert "0.WAV,rising" in command("predict", "run", "new/rising/0.WAV")


def write_ts(path, x, y):
    lines = (
        ":".join([*(",".join(map(str, c)) for c in s.T), label])
        for s, label in zip(x, y, strict=True)
    )
    header = "# made up\n@problemName Shapes\n@classLabel True bump dip ripple\n@DATA\n"
    Path(path).write_text(header + "\r\n".join(lines).replace("nan", "?"))


@pytest.mark.parametrize("kind", ["ts", "npz", "tsv"])
def test_files_of_sequences(command, kind):
    options = {"npz": ["--data.sequences=true"], "tsv": ["--data.label=column_1"]}.get(kind, [])
    for name, (x, y) in (("train", shapes(60, 0)), ("new", shapes(30, 1))):
        x[0, 5] = np.nan
        write_ts(f"{name}.ts", x, y)
        np.savez(f"{name}.npz", X=x, y=y)
        flat = pd.DataFrame(np.column_stack([np.unique(y, return_inverse=True)[1], x[..., 0]]))
        flat.to_csv(f"{name}.tsv", sep="\t", header=False, index=False)
    assert "60 sequences" in command("fit", f"--data.path=train.{kind}", "--out=run", *options)
    command("test", "run", f"new.{kind}", "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["accuracy"] > 0.9
    assert len(command("predict", "run", f"new.{kind}").splitlines()) == 31
