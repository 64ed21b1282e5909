"""The SimCDL paper's claims, measured against random and data starts with plain Trainer.fit.

Every start is followed by the same AtomAssignment and KSVDRefinement.
"""

import statistics

from harness import Table, classification_set, options

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from sklearn.metrics import roc_auc_score

import cdl_lightning as cdl
from cdl_lightning.cli.fit import quiet_lightning

SPARSITY, PASSES, NORMAL_ATOMS = 5, 10, 40
PAPER = {"start": "random", "optimizer": "sgd", "learning_rate": 1e-3, "schedule": "constant"}
PAPER_VIEWS = [cdl.Rotation(2), cdl.Cutout(0.2), cdl.Noise(0.2), cdl.Blur(0.5)]
# Steps, batch size, and SimCDL's arguments. The paper's sparsity is the atoms for each class.
STARTS = {
    "random atoms": (0, 16, {"start": "random"}),
    "data rows": (0, 16, {}),
    "SimCDL as published": (10, 16, PAPER | {"paper_sparsity": True}),
    "SimCDL, 300 Adam steps": (300, 64, {"start": "random", "paper_sparsity": True}),
    "with reconstruction, at s = 5": (300, 64, {"start": "random", "reconstruction": 10.0}),
    "the same from data rows": (300, 64, {"reconstruction": 10.0}),
    "the same with class positives": (300, 64, {"reconstruction": 10.0, "positives": "class"}),
}


def fit(x, y, n_atoms, per_class, start, seed):
    """The module, and K-SVD's error at the start of each pass."""
    steps, batch_size, settings = STARTS[start]
    settings = settings | ({"positives": "views"} if y is None else {})
    if settings.pop("paper_sparsity", False):
        settings["pretrain_sparsity"] = per_class
    seed_everything(seed, verbose=False)
    module = cdl.SimCDL(cdl.DictionaryLayer(x.shape[1], n_atoms, cdl.OMP(SPARSITY)), **settings)
    unit, refinement = cdl.Preprocessing(unit=True), cdl.KSVDRefinement(PASSES)
    data = cdl.VectorDataModule(
        x, y, batch_size, val_fraction=0, preprocessing=unit, augment=PAPER_VIEWS
    )
    stages = [refinement] if y is None else [cdl.AtomAssignment(), refinement]
    length = {"max_steps": steps} if steps else {"max_epochs": 0}
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(accelerator="cpu", callbacks=stages, **length, **quiet).fit(module, data)
    return module, refinement.errors


def measure(x, y, new, truth, per_class, start, seed):
    classes = np.unique(y)
    module, errors = fit(x, y, per_class * len(classes), per_class, start, seed)
    coherence = cdl.metrics.overlaps(module.model.atoms)[1]
    accuracy = (module.model.predict(new) == truth).mean()
    # Detection: one dictionary for half of the classes; the others are the anomalies.
    normal = np.random.default_rng(seed).permutation(classes)[: len(classes) // 2]
    detector = fit(x[np.isin(y, normal)], None, NORMAL_ATOMS, per_class, start, seed)[0].model
    area = roc_auc_score(~np.isin(truth, normal), detector.anomaly_score(new))
    return [100 * float(v) for v in (coherence, errors[0], errors[2], errors[-1], accuracy, area)]


def main():
    given = options(__doc__, seeds=3, atoms=16)
    header = (
        "mean coherence",
        "error before K-SVD",
        "after 2 passes",
        "after 9",
        "accuracy",
        "ROC-AUC",
    )
    for name in ("yaleb", "usps", "isolet"):
        table, rows = Table(name, *header), classification_set(given.data, name)
        for start in STARTS:
            runs = [measure(*rows, given.atoms, start, seed) for seed in range(given.seeds)]
            cells = (
                f"{statistics.fmean(c):.1f} ± {statistics.pstdev(c):.1f}"
                for c in zip(*runs, strict=True)
            )
            table.add(start, *cells)


if __name__ == "__main__":
    with quiet_lightning():
        main()
