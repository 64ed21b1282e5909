"""The report's section on a detector: the most anomalous rows, and their reasons."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.detection.head import Detector, Fault
from cdl_lightning.model.model import Model
from cdl_lightning.model.reasons import Explanation
from cdl_lightning.report.summary import Section, html_table

_SEARCHED_ROWS, _GROUPED_ROWS, _LISTED_ROWS = 200_000, 5000, 20


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    rows, threshold = dataset.rows, model.require(Detector).threshold
    text = f"Scores above {threshold:.3g} are flagged."
    if len(rows) > _SEARCHED_ROWS:
        rows = rows[np.sort(numpy_stream(0, "report").choice(len(rows), _SEARCHED_ROWS, False))]
        text = f"Among a sample of {_SEARCHED_ROWS:,} rows. {text}"
    scores = np.concatenate([model.anomaly_score(model.block_of(part)) for part in rows.chunks()])
    n_flagged = int((scores > threshold).sum())
    worst = np.argsort(-scores, kind="stable")[: np.clip(n_flagged, _LISTED_ROWS, _GROUPED_ROWS)]
    names = [n + 1 if dataset.ids is None else dataset.ids[n] for n in rows.index[worst].tolist()]
    verdicts = np.where(scores[worst] > threshold, "anomaly", "normal")
    header = [dataset.schema.id_column or "row", "score", "verdict"]
    columns: list[Any] = [names, [f"{score:.3g}" for score in scores[worst]], verdicts]
    if model.preprocessor.keeps_columns:
        reasons = model.explain(model.block_of(rows[worst]))
        header, columns = [*header, "reason"], [*columns, reasons]
        if n_flagged and not model.schema.image_shape:
            grouped = f"The {min(n_flagged, len(worst)):,} highest of {n_flagged:,} flagged rows."
            grouped = grouped if n_flagged > len(worst) else f"All {n_flagged:,} flagged rows."
            yield "Why rows are unusual", grouped, _by_reason(names, reasons[:n_flagged])
    listed = islice(zip(*columns, strict=True), _LISTED_ROWS)
    yield "The most unusual rows", text, html_table(header, listed)


def _by_reason(names: Sequence[object], reasons: Sequence[Explanation]) -> str:
    """The rows by their worst column and its direction, the largest group first."""
    groups: dict[str, list[int]] = {}
    for number, reason in enumerate(reasons):
        groups.setdefault(_kind_of(reason[0]) if reason else str(reason), []).append(number)
    lines = [
        (kind, len(own), ", ".join(str(names[n]) for n in own[:3]), str(reasons[own[0]]))
        for kind, own in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    if rest := lines[_LISTED_ROWS:]:
        lines[_LISTED_ROWS:] = [(f"{len(rest)} other reasons", sum(r[1] for r in rest), "", "")]
    return html_table(["reason", "rows", "the worst", "the worst one's reason"], lines)


def _kind_of(fault: Fault) -> str:
    if fault.value == fault.expected:
        return "no single column"
    if isinstance(fault.value, str) or isinstance(fault.expected, str):
        return f"{fault.column} is unexpected"
    return f"{fault.column} is {'high' if fault.value > fault.expected else 'low'}"
