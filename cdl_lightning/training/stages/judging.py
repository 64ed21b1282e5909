"""What the two contrastive stages share: their curves, and the held-out rows' say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from cdl_lightning.model.classifier import Classifier, brier_scores
from cdl_lightning.model.model import Dictionary
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState

T = TypeVar("T")
H = TypeVar("H", bound=Classifier)
_HELD_OUT_ROWS = 2000


def judge(heads: Sequence[H], state: FitState, runtime: Runtime, step: int) -> tuple[np.ndarray, H]:
    """The held-out rows' Brier scores under the best of ``heads``; 0 if there are no such rows."""
    rows = state.split.held_out.labelled().sample(state.stream("judges"), _HELD_OUT_ROWS)
    if not len(rows):
        return np.zeros(1), heads[0]
    dictionary = Dictionary.copy_of(state.layer)
    x = rows.load(dictionary.atoms)
    scores = [brier_scores(h.class_logits(dictionary, *x).numpy(), rows.targets) for h in heads]
    agreed = runtime.ranks.first(torch.from_numpy(np.stack(scores)))
    score, best = agreed.mean(1).min(0)
    state.record("contrast_brier", float(score), step)
    runtime.log({"contrast_brier": float(score)}, step)
    return agreed[best].numpy(), heads[int(best)]


def logged(
    steps: Iterator[tuple[T, float]], total: int, state: FitState, runtime: Runtime
) -> Iterator[T]:
    with runtime.bar(steps, "contrasting", total=total) as progress:
        for reached, loss in progress:
            runtime.log({"contrast_loss": loss}, state.record("contrast_loss", loss))
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            yield reached


def note(state: FitState, **chosen: object) -> None:
    state.goal = replace(state.goal, chosen={**state.goal.chosen, **chosen})
