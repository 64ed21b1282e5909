"""A detector's threshold, from the scores of members that have not seen the row."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.model.model import Model
from cdl_lightning.training.evaluation import Measured, score
from cdl_lightning.training.state import FitState


def evaluate_detector(state: FitState, contamination: float, clean: bool) -> Measured:
    model, rows = state.model, state.split.train.sample(state.stream("evaluation"))
    rows = rows[~rows.raw().isnan().all(1).numpy()]
    scores, as_fitted = _unseen_scores(model, rows, state.group_rows or [])
    x = rows.load()[0]
    plain = (x - x.mean(0)).norm(dim=1).median()
    result = score(len(rows), "median residual", np.median(scores), "column means", plain)
    counts, edges = np.histogram(scores, bins=60)
    result |= {"score_counts": counts.tolist(), "score_edges": edges.tolist()}
    threshold, asked = threshold_for(scores, contamination), contamination * len(rows)
    # Tiny members hardly know their own rows. Within chance, then, flag just the share asked for.
    if not clean and abs((as_fitted > threshold).sum() - asked) <= asked**0.5:
        threshold = threshold_for(as_fitted, contamination)
    state.head = replace(model.require(Detector), threshold=threshold)
    return {"contamination": contamination, "held_out": result}


def _unseen_scores(model: Model, rows: Rows, bags: list[Rows]) -> tuple[ndarray, ndarray]:
    """And the scores by all members. Equal rows get one score, as they will in prediction."""
    head, raw = model.require(Detector), rows.raw()
    scores = torch.cat([head.member_scores(model.dictionary, *b) for b in model.blocks(raw)])
    originals = rows.index if rows.originals is None else rows.originals[rows.index]
    firsts = (bag.index if bag.originals is None else bag.originals[bag.index] for bag in bags)
    unseen = np.stack([~np.isin(originals, own) for own in firsts], 1)
    unseen |= ~unseen.any(1, keepdims=True)
    kinds = np.unique(row_hashes(raw.numpy()), return_inverse=True)[1]
    means = (scores.numpy() * unseen).sum(1) / unseen.sum(1)
    return (np.bincount(kinds, means) / np.bincount(kinds))[kinds], scores.mean(1).numpy()


def threshold_for(scores: ndarray, contamination: float) -> float:
    """Rows that tie at the quantile are flagged together if they are few, and else not at all."""
    # At this plotting position, a new row exceeds the quantile with just the asked probability.
    quantile = float(np.quantile(scores, 1 - contamination, method="weibull"))
    if (scores == quantile).sum() < 2:
        return quantile
    lower, higher = scores[scores < quantile], scores[scores > quantile]
    if 1 - len(lower) / len(scores) <= max(1.5 * contamination, 0.01):
        return (quantile + float(lower.max())) / 2
    return (quantile + float(higher.min(initial=1.2 * quantile + 1e-6))) / 2
