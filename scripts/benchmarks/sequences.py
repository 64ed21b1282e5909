"""Test accuracy and time on sequences, beside MiniRocket, and on spoken digits."""

from __future__ import annotations

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import harness

import numpy as np

import cdl_lightning as cdl
from cdl_lightning.reading import Layout

MAX_TEST_SAMPLES = 400

Method = Callable[[harness.Split, int], float]
"""It fits with a seed, predicts, and returns the test accuracy in percent."""


def sequence_sets(data_folder: Path) -> dict[str, harness.Split]:
    """The sets by name, as (samples, steps, channels) with NaN after a sample's end."""
    sets = {}
    for path in sorted((data_folder / "sequences").glob("*.npz")):
        split = harness.load_split(path)
        sets[path.stem] = split._replace(
            x_test=split.x_test[:MAX_TEST_SAMPLES], y_test=split.y_test[:MAX_TEST_SAMPLES]
        )
    return sets


def ours(split: harness.Split, seed: int) -> float:
    classifier = cdl.SequenceClassifier(random_state=seed).fit(split.x_train, split.y_train)
    return harness.percent(classifier.score(split.x_test, split.y_test))


def minirocket(split: harness.Split, seed: int) -> float:
    """aeon gets (samples, channels, steps), with zeros in place of NaN."""
    from aeon.classification.convolution_based import MiniRocketClassifier

    split = split.map_samples(lambda x: np.nan_to_num(x).transpose(0, 2, 1))
    classifier = MiniRocketClassifier(random_state=seed).fit(split.x_train, split.y_train)
    return harness.percent(classifier.score(split.x_test, split.y_test))


def compare_with_minirocket(sets: dict[str, harness.Split], seeds: range) -> None:
    """Print the mean accuracy and the shortest time over the seeds. The peer needs aeon."""
    methods: list[Method] = [ours]
    header = ["set", "ours", "seconds"]
    if find_spec("aeon"):
        methods.append(minirocket)
        header += ["MiniRocket", "seconds"]

    table = harness.Table(*header, digits=2)
    for set_number, (name, split) in enumerate(sets.items()):
        cells = []
        for method in methods:
            if set_number == 0:  # Both methods compile on first use, which is not timed.
                method(split, 0)
            runs = [harness.timed(method, split, seed) for seed in seeds]
            cells.append(fmean(run.result for run in runs))
            cells.append(min(run.seconds for run in runs))
        table.add(name, *cells)
    table.add_mean()


def run_cdl(command: str, folder: str) -> str:
    """Run a ``cdl`` command in a fresh process, and return what it prints."""
    arguments = [sys.executable, "-m", "cdl_lightning", *command.split()]
    return subprocess.check_output(arguments, cwd=folder, text=True)


def classify_spoken_digits(data_folder: Path, seeds: range) -> None:
    """Fit and predict through the command line. A sound file's folder is its true label."""
    table = harness.Table("spoken digits: seed", "accuracy", "seconds of `cdl fit`")
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(data_folder / "files" / "spoken_digits.zip", folder)
        for seed in seeds:
            fit = f"fit --data.path train --out run{seed} --seed_everything {seed}"
            seconds = harness.timed(run_cdl, fit, folder).seconds
            answers = csv.DictReader(run_cdl(f"predict run{seed} test", folder).splitlines())
            is_correct = [answer["label"] == answer["file"].split("/")[0] for answer in answers]
            table.add(seed, harness.percent(is_correct), seconds)
    table.add_mean()


def write_manifest(path: Path, sounds: list[Path]) -> None:
    """A table of each sound's file, digit and speaker, which its name gives."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label", "speaker"])
        for sound in sounds:
            digit, speaker, _ = sound.name.split("_")
            writer.writerow([sound.relative_to(path.parent).as_posix(), digit, speaker])


def classify_new_speakers(data_folder: Path, seeds: range) -> None:
    """For each speaker: train on the others' training files, and test on all of that one's."""
    table = harness.Table("new speaker", "accuracy", "reported", "interval from", "to")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.unpack_archive(data_folder / "files" / "spoken_digits.zip", folder)
        sounds = sorted(folder.rglob("*.wav"))
        for speaker in sorted({sound.name.split("_")[1] for sound in sounds}):
            own = [sound for sound in sounds if f"_{speaker}_" in sound.name]
            others = [sound for sound in sorted(folder.glob("train/*/*")) if sound not in own]
            write_manifest(folder / "others.csv", others)
            write_manifest(folder / "own.csv", own)
            scores = [score_new_speaker(folder, seed) for seed in seeds]
            table.add(speaker, *(100 * np.mean(scores, axis=0)))
    table.add_mean()


def score_new_speaker(folder: Path, seed: int) -> list[float]:
    """The accuracy on own.csv, and the reported score with its interval, after others.csv."""
    data = cdl.VectorDataModule(folder / "others.csv", label="label", group="speaker", seed=seed)
    model = cdl.Recipe().fit_quietly(data.dataset, data.options)
    new = model.head.read_file(folder / "own.csv", Layout(schema=model.schema, label="label"))
    held_out = model.summary["held_out"]
    return [model.evaluate(new, new.labels)["accuracy"], held_out["value"], *held_out["interval"]]


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    seeds = range(options.seeds)
    sets = sequence_sets(options.data)
    compare_with_minirocket(sets, seeds)
    classify_spoken_digits(options.data, seeds)
    classify_new_speakers(options.data, seeds)


if __name__ == "__main__":
    main()
