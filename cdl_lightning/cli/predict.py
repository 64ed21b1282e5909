"""``cdl predict``: a saved model's labels, clusters or anomaly scores for the rows of a file."""

import heapq
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import numpy as np
from numpy import ndarray

from cdl_lightning.base import checks
from cdl_lightning.cli.new_rows import Answers, answer_lines
from cdl_lightning.cli.tables import Line, write_answers
from cdl_lightning.data.labels import match_labels
from cdl_lightning.model import storage
from cdl_lightning.model.heads import (
    ClassifyingHead,
    EventHead,
    ExplainingScorer,
    ScoringHead,
    WatchingHead,
)
from cdl_lightning.model.model import Model
from cdl_lightning.reading import Block

_MOST_CLASSES_LISTED = 20


def predict(options: Namespace) -> None:
    """Write the model's answer for each row, or with ``--top`` for the highest ranked ones."""
    model = storage.load(options.model)
    _check_options(model, options)
    if isinstance(model.head, WatchingHead):
        from cdl_lightning.cli import series

        series.predict(model, options)
    elif isinstance(model.head, EventHead):
        from cdl_lightning.cli import events

        events.predict(model, options)
    elif isinstance(model.head, ClassifyingHead):
        _write_classes(model, options)
    else:
        _write_anomalies(model, options)


def _check_options(model: Model, options: Namespace) -> None:
    """Refuse a model that makes no predictions, and options that do not suit this model."""
    if model.head is None:
        raise ValueError(
            f"{options.model} was trained for '{model.task}' and makes no predictions: use "
            "cdl encode, or train with --data.label, --task cluster or --task detect"
        )
    if options.top is not None:
        checks.whole("--top", options.top)
    if options.ranked_class and (model.classes is None or not options.top):
        raise ValueError("--class says by which class or cluster --top ranks the rows")
    if options.state and not isinstance(model.head, WatchingHead):
        raise ValueError(
            f"--state continues a recording, but {options.model} is not a recording's detector"
        )


def _write_classes(model: Model, options: Namespace) -> None:
    head = model.require(ClassifyingHead)
    classes = np.array(head.classes)
    ranked_class = _class_to_rank_by(head, options.ranked_class) if options.top else None
    answer = partial(_class_answers, model, options, ranked_class)
    lines = answer_lines(model, options, answer, cells_per_row=len(classes))
    if ranked_class is not None:
        lines = _top_lines(lines, f"probability_{classes[ranked_class]}", options.top)
    write_answers(options.out, lines)


def _class_to_rank_by(head: ClassifyingHead, name: str | None) -> int:
    """The number of the class called ``name``; by default that of the rarest class in training."""
    if name is None:
        rarest = len(head.classes) - 1  # Without the classes' shares, the last one is taken.
        if head.log_prior is not None:
            rarest = int(head.log_prior.argmin())
        print(f"Ranked by {head.classes[rarest]!r}; --class names another.", file=sys.stderr)
        return rarest

    number = int(match_labels([name], head.classes)[0])
    if not 0 <= number < len(head.classes):
        examples = list(head.classes[:_MOST_CLASSES_LISTED])
        raise ValueError(f"--class {name} is none of the model's: {examples}")
    return number


def _class_answers(
    model: Model, options: Namespace, ranked_class: int | None, block: Block
) -> Answers:
    """Each row's likeliest class or cluster, its probability, and what the options add."""
    classes = model.classes
    assert classes is not None
    probabilities = model.predict_proba(block)
    likeliest = probabilities.argmax(1)

    answers: Answers = {}
    if model.task == "cluster":
        # An array of objects keeps the numbers whole, and can hold NaN for a row with no answer.
        answers["cluster"] = likeliest.astype(object)
    else:
        answers["label"] = classes.astype(str)[likeliest].tolist()
    answers["probability"] = probabilities.max(1)
    for number, name in enumerate(classes):
        if options.details or number == ranked_class:
            answers[f"probability_{name}"] = probabilities[:, number]

    if options.reasons:
        answers["reason"] = _reasons(model, block, np.arange(len(probabilities)))
    elif ranked_class is not None and model.schema.table and model.preprocessor.keeps_columns:
        # Only a block's own top rows can be among those of the whole file.
        top_rows = np.argsort(-probabilities[:, ranked_class], kind="stable")[: options.top]
        answers["reason"] = _reasons(model, block, top_rows)
    return answers


def _write_anomalies(model: Model, options: Namespace) -> None:
    answer = partial(_anomaly_answers, model, options)
    lines = answer_lines(model, options, answer, cells_per_row=model.schema.n_features)
    if options.top:
        lines = _top_lines(lines, "score", options.top)
    write_answers(options.out, lines)


def _anomaly_answers(model: Model, options: Namespace, block: Block) -> Answers:
    """Each row's verdict and score, and if the detector can tell, the columns at fault."""
    scores = model.anomaly_score(block)
    is_flagged = scores > model.require(ScoringHead).threshold
    answers: Answers = {
        "label": np.where(is_flagged, "anomaly", "normal").tolist(),
        "score": scores,
    }
    if not isinstance(model.head, ExplainingScorer):
        return answers

    if options.details:
        names = model.schema.columns or range(1, block.rows.shape[1] + 1)
        for name, shares in zip(names, model.feature_shares(block).T, strict=True):
            answers[f"share_{name}"] = shares

    if not model.preprocessor.keeps_columns:
        explained_rows = np.arange(0)
    elif options.reasons:
        explained_rows = np.arange(len(scores))
    else:
        explained_rows = np.flatnonzero(is_flagged)
    answers["reason"] = _reasons(model, block, explained_rows)
    return answers


def _reasons(model: Model, block: Block, row_indices: ndarray) -> list[str]:
    """A text for every row of the block: an explanation for these rows, and "" for the others."""
    reasons = np.full(len(block.rows), "", object)
    if len(row_indices):
        explanations = model.explain(block.part(row_indices))
        reasons[row_indices] = [str(explanation) for explanation in explanations]
    return reasons.tolist()


def _top_lines(lines: Iterator[Line], column_name: str, n_lines: int) -> Iterator[Line]:
    """The header, and the ``n_lines`` lines with the highest values in a column, highest first."""
    header = next(lines)
    column = header.index(column_name)
    answered_lines = (line for line in lines if not math.isnan(float(line[column])))
    return iter([header, *heapq.nlargest(n_lines, answered_lines, key=itemgetter(column))])
