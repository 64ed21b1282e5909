"""The SimCDL paper's claims, measured against random and data starts with plain Trainer.fit.

Every start is followed by the same AtomAssignment and KSVDRefinement.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import harness

import numpy as np
from lightning.pytorch import Callback, seed_everything

import cdl_lightning as cdl

SPARSITY = 5
KSVD_PASSES = 10
DETECTOR_ATOMS = 40
PAPER_AUGMENTATIONS = [cdl.Rotation(2), cdl.Cutout(0.2), cdl.Noise(0.2), cdl.Blur(0.5)]


@dataclass(frozen=True)
class Start:
    """How the atoms are made before K-SVD."""

    steps: int = 0
    batch_size: int = 16
    settings: dict[str, object] = field(default_factory=dict)
    """Arguments of ``SimCDL``."""
    has_paper_sparsity: bool = False
    """Whether pretraining's sparsity is the number of atoms for each class, as in the paper."""


RANDOM_ATOMS = {"start": "random"}
PAPER_OPTIMIZER = {"optimizer": "sgd", "learning_rate": 1e-3, "schedule": "constant"}
RECONSTRUCTION = {"reconstruction": 10.0}
STARTS = {
    "random atoms": Start(settings=RANDOM_ATOMS),
    "data rows": Start(),
    "SimCDL as published": Start(
        steps=10, settings=RANDOM_ATOMS | PAPER_OPTIMIZER, has_paper_sparsity=True
    ),
    "SimCDL, 300 Adam steps": Start(
        steps=300, batch_size=64, settings=RANDOM_ATOMS, has_paper_sparsity=True
    ),
    "with reconstruction, at s = 5": Start(
        steps=300, batch_size=64, settings=RANDOM_ATOMS | RECONSTRUCTION
    ),
    "the same from data rows": Start(steps=300, batch_size=64, settings=RECONSTRUCTION),
    "the same with class positives": Start(
        steps=300, batch_size=64, settings=RECONSTRUCTION | {"positives": "class"}
    ),
}


class Fit(NamedTuple):
    model: cdl.Model
    errors: list[float]
    """K-SVD's relative error at the start of each pass."""


class Figures(NamedTuple):
    """The table's columns for one seed, in percent."""

    mean_coherence: float
    error_before_ksvd: float
    error_after_two_passes: float
    error_before_last_pass: float
    accuracy: float
    roc_auc: float


def fit(x: np.ndarray, y: np.ndarray | None, start: Start, atoms_per_class: int, seed: int) -> Fit:
    """Train a classifier's dictionary, or without labels a detector's."""
    settings = dict(start.settings)
    if start.has_paper_sparsity:
        settings["pretrain_sparsity"] = atoms_per_class
    refinement = cdl.KSVDRefinement(KSVD_PASSES)
    if y is None:
        settings["positives"] = "views"
        n_atoms = DETECTOR_ATOMS
        stages: list[Callback] = [refinement]
    else:
        n_atoms = atoms_per_class * len(np.unique(y))
        stages = [cdl.AtomAssignment(), refinement]

    seed_everything(seed, verbose=False)
    module = cdl.SimCDL(cdl.DictionaryLayer(x.shape[1], n_atoms, cdl.OMP(SPARSITY)), **settings)
    data = cdl.VectorDataModule(
        x,
        y,
        batch_size=start.batch_size,
        val_fraction=0,
        preprocessing=cdl.Preprocessing(unit=True),
        augment=PAPER_AUGMENTATIONS,
    )
    duration = {"max_steps": start.steps} if start.steps else {"max_epochs": 0}
    harness.bare_trainer(callbacks=stages, **duration).fit(module, data)
    return Fit(module.model, refinement.errors)


def detection_auc(split: harness.Split, start: Start, atoms_per_class: int, seed: int) -> float:
    """One dictionary learns a random half of the classes, and the others are the anomalies."""
    classes = np.random.default_rng(seed).permutation(np.unique(split.y_train))
    normal_classes = classes[: len(classes) // 2]
    normal_rows = split.x_train[np.isin(split.y_train, normal_classes)]
    detector = fit(normal_rows, None, start, atoms_per_class, seed).model
    is_anomaly = ~np.isin(split.y_test, normal_classes)
    return harness.roc_auc(is_anomaly, detector.anomaly_score(split.x_test))


def measure(split: harness.Split, start: Start, atoms_per_class: int, seed: int) -> Figures:
    classifier, errors = fit(split.x_train, split.y_train, start, atoms_per_class, seed)
    return Figures(
        mean_coherence=harness.percent(cdl.metrics.overlaps(classifier.atoms).mean),
        error_before_ksvd=harness.percent(errors[0]),
        error_after_two_passes=harness.percent(errors[2]),
        error_before_last_pass=harness.percent(errors[-1]),
        accuracy=harness.accuracy_on_test(classifier, split),
        roc_auc=detection_auc(split, start, atoms_per_class, seed),
    )


def main() -> None:
    options = harness.options(__doc__, seeds=3, atoms=16)
    harness.silence_lightning()
    for name in ("yaleb", "usps", "isolet"):
        table = harness.Table(
            name,
            "mean coherence",
            "error before K-SVD",
            "after 2 passes",
            "after 9",
            "accuracy",
            "ROC-AUC",
        )
        split = harness.classification_set(options.data, name)
        for title, start in STARTS.items():
            runs = [measure(split, start, options.atoms, seed) for seed in range(options.seeds)]
            columns = zip(*runs, strict=True)
            table.add(title, *map(harness.spread, columns))


if __name__ == "__main__":
    main()
