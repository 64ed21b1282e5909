"""Print a digest of every job's results under fixed seeds.

A change that should alter no result must leave this output as it is, on one machine:

    python scripts/benchmarks/fingerprint.py > before.txt
    python scripts/benchmarks/fingerprint.py | diff before.txt -

Arguments choose the cases whose names contain them, as in `fingerprint.py detect search`.
"""

import hashlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_sample_image, load_wine

import cdl_lightning as cdl

Results = Iterator[tuple[str, object]]

DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)
DIGITS = DIGITS.astype(np.float32)
ROWS = DIGITS[:600]
LABELS = DIGIT_LABELS[:600]
NEW_ROWS = DIGITS[600:800]


def digest(value: object) -> str:
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        content = np.ascontiguousarray(value).tobytes()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def with_gaps(x: np.ndarray) -> np.ndarray:
    is_missing = np.random.default_rng(0).random(x.shape) < 0.1
    return np.where(is_missing, np.nan, x)


def mixed_table() -> tuple[pd.DataFrame, np.ndarray]:
    x, y = load_breast_cancer(return_X_y=True)
    random = np.random.default_rng(0)
    table = pd.DataFrame(with_gaps(x[:, :8]), columns=list("abcdefgh"))
    table["colour"] = random.choice(["red", "green", "blue"], len(x))
    table["town"] = [f"town {number}" for number in random.integers(80, size=len(x))]
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(
        random.integers(900, size=len(x)), "D"
    )
    return table, y


def waves(n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    labels = np.arange(n_samples) % 3
    phases = random.random((n_samples, 1, 2)) * 6
    angles = np.arange(80)[None, :, None] * (0.2 + 0.05 * labels[:, None, None]) + phases
    return np.sin(angles) + 0.7 * random.normal(size=angles.shape), labels


def coders() -> Results:
    shapes = [(64, 256, 8, 300), (64, 256, 8, 1), (256, 1024, 24, 200), (128, 5000, 16, 40)]
    for n_features, n_atoms, sparsity, n_rows in shapes:
        torch.manual_seed(0)
        atoms = torch.randn(n_atoms, n_features)
        x = torch.randn(n_rows, n_features, requires_grad=True)
        mask = torch.rand(x.shape) < 0.8
        candidates = [
            cdl.OMP(sparsity),
            cdl.OMP(sparsity, non_negative=True),
            cdl.OMP(sparsity, tolerance=0.8 * n_features**0.5),
            cdl.OMP(sparsity, backend="torch"),
            cdl.ShortlistOMP(sparsity),
            cdl.ShortlistOMP(sparsity, non_negative=True),
            cdl.MatchingPursuit(sparsity),
            cdl.Lasso(2.0),
        ]
        for number, coder in enumerate(candidates):
            layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
            for given_mask in (None, mask):
                codes = layer(x, given_mask)
                gradients = torch.autograd.grad(codes.square().sum(), [x, layer.weight])
                everything = torch.cat([part.flatten() for part in (codes, *gradients)])
                yield f"{n_atoms} {n_rows} {number} masked={given_mask is not None}", everything


def pipeline() -> Results:
    from lightning.pytorch import Trainer

    settings: dict[str, dict] = {
        "plain": {},
        "neighbours": {"positives": "neighbours", "reconstruction": 0.5},
        "class": {"positives": "class", "negatives": cdl.MemoryBank()},
        "queue": {"negatives": cdl.MomentumQueue(), "augment": [cdl.Noise(), cdl.Cutout()]},
        "encoder": {},
    }
    for name, options in settings.items():
        torch.manual_seed(0)
        encoder = torch.nn.Linear(64, 64) if name == "encoder" else None
        module = cdl.SimCDL(cdl.DictionaryLayer(64, 80, cdl.OMP(4)), encoder=encoder, **options)
        stages = [cdl.AtomAssignment(), cdl.KSVDRefinement(n_iter=3), cdl.ResidualContrast(10)]
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(
                max_epochs=2,
                callbacks=[*stages, cdl.DictionaryMonitor()],
                default_root_dir=folder,
                accelerator="cpu",
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(module, cdl.VectorDataModule(ROWS, LABELS))
        yield name, module.model.predict_proba(NEW_ROWS)


def learners() -> Results:
    settings: dict[str, dict] = {
        "features": {"sparsity": 4},
        "readable": {"coder": cdl.OMP(4, non_negative=True)},
        "reconstruct": {"sparsity": 4, "task": "reconstruct"},
        "lasso": {"coder": cdl.Lasso(5.0), "task": "reconstruct", "max_iter": 3},
        "positive": {"sparsity": 4, "task": "reconstruct", "positive_dict": True, "max_iter": 3},
    }
    for name, options in settings.items():
        learner = cdl.DictionaryLearner(48, random_state=0, **options).fit(ROWS)
        yield name, learner.transform(NEW_ROWS)
    learner = cdl.DictionaryLearner(48, 4, task="reconstruct", random_state=0)
    yield "gaps", learner.fit(with_gaps(ROWS)).components_
    yield "partial_fit", learner.partial_fit(NEW_ROWS).components_


def classify() -> Results:
    table, table_labels = mixed_table()
    few_labels = np.where(np.arange(600) < 60, LABELS, None)
    weights = np.random.default_rng(0).random(600) + 0.1
    images = ROWS.reshape(-1, 8, 8)
    cases: dict[str, tuple] = {
        "images": (images, LABELS, {}, {}),
        "compact": (ROWS, LABELS, {"n_atoms": 30, "sparsity": 2}, {"sample_weight": weights}),
        "gaps": (with_gaps(ROWS), LABELS, {"sparsity": 3}, {}),
        "few labels": (images, few_labels, {}, {}),
        "wine": (*load_wine(return_X_y=True), {}, {}),
        "table": (table, table_labels, {}, {}),
    }
    for name, (x, y, options, fit_options) in cases.items():
        classifier = cdl.DictionaryClassifier(random_state=0, **options).fit(x, y, **fit_options)
        yield name, classifier.predict_proba(x)


def detect() -> Results:
    table, _ = mixed_table()
    for name, x in {"table": table, "images": ROWS.reshape(-1, 8, 8)}.items():
        for novelty in (False, True):
            detector = cdl.DictionaryDetector(novelty=novelty, random_state=0).fit(x)
            yield f"{name} {novelty=}", detector.decision_function(x)
            yield f"{name} {novelty=} reasons", list(map(str, detector.explain(x[:20])))


def cluster() -> Results:
    cases = {
        "images": (ROWS.reshape(-1, 8, 8), 10),
        "open": (ROWS.reshape(-1, 8, 8), None),
        "table": (mixed_table()[0], None),
        "sequences": (list(waves(90)[0]), 3),
    }
    for name, (x, n_clusters) in cases.items():
        clusterer = cdl.DictionaryClusterer(n_clusters=n_clusters, random_state=0).fit(x)
        yield name, clusterer.predict_proba(x)


def sequences() -> Results:
    x, y = waves(90)
    yield "classes", cdl.SequenceClassifier(random_state=0).fit(x, y).predict_proba(with_gaps(x))


def recordings() -> Results:
    random = np.random.default_rng(0)
    x = np.sin(np.arange(3000)[:, None] / [5, 9]) + 0.1 * random.normal(size=(3000, 2))
    x[2500:2540] += 3
    for novelty in (False, True):
        detector = cdl.SeriesDetector(novelty=novelty, random_state=0).fit(x[:2000])
        yield f"{novelty=}", detector.score_samples(x)
        yield f"{novelty=} alarms", detector.watch().update(x[2000:])


def patterns() -> Results:
    random = np.random.default_rng(0)
    spikes = (random.random(5000) < 0.01) * (1 + random.random(5000))
    x = np.convolve(spikes, np.sin(np.arange(20) / 2)) + 0.05 * random.normal(size=5019)
    learner = cdl.ConvDictionaryLearner(2, 24, random_state=0).fit(x)
    yield "reconstruction", learner.reconstruct(x)


def search() -> Results:
    for bytes_per_row in (8, 32):
        index = cdl.SparseIndex(bytes_per_row, random_state=0).fit(DIGITS)
        index.add(DIGITS)
        yield f"{bytes_per_row} bytes", np.stack(index.search(NEW_ROWS, k=5))


def restore() -> Results:
    picture = load_sample_image("flower.jpg")[200:296, 200:296].astype(np.float32)
    random = np.random.default_rng(0)
    noisy = picture + 20 * random.normal(size=picture.shape)
    yield "denoise", cdl.denoise(noisy)
    yield "inpaint", cdl.inpaint(picture, mask=random.random((96, 96)) < 0.6)
    yield "compress", cdl.compress(picture, sparsity=4)[0]


CASES: list[Callable[[], Results]] = [
    coders,
    pipeline,
    learners,
    classify,
    detect,
    cluster,
    sequences,
    recordings,
    patterns,
    search,
    restore,
]


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for case in CASES:
        if words and not any(word in case.__name__ for word in words):
            continue
        for name, value in case():
            print(f"{case.__name__}: {name}: {digest(value)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
