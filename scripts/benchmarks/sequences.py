"""Test accuracy and time on sequences, beside MiniRocket; and what K-SVD and the contrast earn."""

import csv
import importlib.util
import shutil
import subprocess
import sys
import tempfile

import harness

import numpy as np

import cdl_lightning as cdl


def sets(data):
    for path in sorted((data / "sequences").glob("*.npz")):
        with np.load(path) as file:
            yield (
                path.stem,
                file["X_train"],
                file["y_train"],
                file["X_test"][:400],
                file["y_test"][:400],
            )


def ours(x, y, new, truth, seed):
    return 100 * cdl.SequenceClassifier(seed).fit(x, y).score(new, truth)


def minirocket(x, y, new, truth, seed):
    from aeon.classification.convolution_based import MiniRocketClassifier

    x, new = (np.nan_to_num(part).transpose(0, 2, 1) for part in (x, new))
    return 100 * MiniRocketClassifier(random_state=seed).fit(x, y).score(new, truth)


def variant(x, y, new, truth, seed, **settings):
    data = cdl.VectorDataModule(x, y, sequences=True, seed=seed)
    model = cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)
    return 100 * np.mean(model.predict(new) == truth)


def sounds(data, seeds):
    """Through the command line."""
    table = harness.Table("spoken digits: seed", "accuracy", "seconds of `cdl fit`")
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(data / "files" / "spoken_digits.zip", folder)

        def command(words):
            arguments = [sys.executable, "-m", "cdl_lightning", *words.split()]
            return subprocess.check_output(arguments, cwd=folder, text=True)

        for seed in seeds:
            fit = f"fit --data.path train --out run{seed} --seed_everything {seed}"
            seconds = harness.timed(command, fit)[1]
            answers = list(csv.DictReader(command(f"predict run{seed} test").splitlines()))
            right = [row["file"].split("/")[0] == row["label"] for row in answers]
            table.add(seed, 100 * float(np.mean(right)), seconds)
    table.add_mean()


def main():
    given = harness.options(__doc__, seeds=3, ablation=1)
    seeds, methods = (
        range(given.seeds),
        [ours, minirocket][: 1 + bool(importlib.util.find_spec("aeon"))],
    )
    table = harness.Table(
        "set", *["ours", "seconds", "MiniRocket", "seconds"][: 2 * len(methods)], digits=2
    )
    for name, *rows in sets(given.data):
        cells = []
        for method in methods:
            if not table.rows:  # Both compile on first use.
                method(*rows, 0)
            scores, seconds = np.array([harness.timed(method, *rows, seed) for seed in seeds]).T
            cells += [float(scores.mean()), float(seconds.min())]
        table.add(name, *cells)
    table.add_mean()
    sounds(given.data, seeds)
    starts = {"random": {"start": "random", "steps": 0}, "K-SVD": {"steps": 0}, "then NT-Xent": {}}
    table = harness.Table("atoms for each scale", *starts)
    for n_atoms in (4, 32) if given.ablation else ():
        scores = (
            [
                variant(*rows, seed, n_atoms=n_atoms, **settings)
                for seed in seeds
                for _, *rows in sets(given.data)
            ]
            for settings in starts.values()
        )
        table.add(n_atoms, *(harness.spread(values, given.seeds) for values in scores))


if __name__ == "__main__":
    main()
