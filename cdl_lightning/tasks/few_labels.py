"""Whether, and with which guessed labels, unlabelled rows join a classifier's training."""

from __future__ import annotations

import math

import numpy as np

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Guesses, Split
from cdl_lightning.dictionary.spreading import embed, spread_labels

# The graph holds the labelled rows and others up to this many in all.
_POOL = 5000
# With up to this many labels a class, too few are held out to judge by.
_FEW = 20


def guess_labels(
    dataset: Dataset, split: Split, steps: Preprocessing, accuracy: float, seed: int
) -> Guesses | None:
    """None unless most rows are unlabelled, and guessing matches the ``accuracy`` without it."""
    rows, rng = split.everything, numpy_stream(seed, "guesses")
    known = rows.targets >= 0
    if known.mean() > 0.5 or known.sum() > _POOL // 2:
        return None
    others = np.flatnonzero(~known)
    others = rng.choice(others, min(len(others), _POOL - known.sum()), replace=False)
    pool = np.sort(np.concatenate([np.flatnonzero(known), others]))
    raw, targets, held = rows[pool].raw(), rows[pool].targets, split.is_held_out[pool]
    points = embed(steps.fit(raw, None, dataset.schema)(raw)[0])
    best, rehearsal = spread_labels(points, np.where(held, UNLABELLED, targets))
    if n_judges := int((judges := held & (targets >= 0)).sum()):
        right = (best == targets)[judges].sum()
        error = math.sqrt((right + 1) * (n_judges - right + 1) / (n_judges + 2) ** 3)
        doubt = 2 * error if known.sum() <= _FEW * (targets.max() + 1) else 0
        if right / n_judges + doubt < accuracy:
            return None

    def filled(guessed: np.ndarray) -> np.ndarray:
        whole = rows.all_targets.copy()
        whole[pool] = guessed
        return whole

    return Guesses(
        dataset,
        filled(np.where(held, targets, rehearsal)),
        filled(spread_labels(points, targets)[1]),
    )
