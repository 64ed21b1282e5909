"""The report's sections on a detector: the most anomalous rows, and their reasons."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.detection.faults import Fault
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.model.model import Model
from cdl_lightning.model.reasons import Explanation
from cdl_lightning.report.summary import Section, html_table

_MOST_SCORED_ROWS = 200_000
_MOST_EXPLAINED_ROWS = 5000
_TABLE_LINES = 20
_EXAMPLES_PER_REASON = 3


class _WorstRows(NamedTuple):
    """The rows with the highest scores, the highest first."""

    names: Sequence[object]
    scores: ndarray
    explanations: list[Explanation] | None
    """None if the model scores features of its own, and so cannot name a column."""


class _ReasonLine(NamedTuple):
    reason: str
    n_rows: int
    worst_rows: str
    worst_explanation: str


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """A count of the flagged rows by reason, if they have reasons, and then the worst rows."""
    threshold = model.require(Detector).threshold
    caption = f"Scores above {threshold:.3g} are flagged."
    rows = dataset.rows
    if len(rows) > _MOST_SCORED_ROWS:
        sample = numpy_stream(0, "report").choice(len(rows), _MOST_SCORED_ROWS, replace=False)
        rows = rows[np.sort(sample)]
        caption = f"Among a sample of {_MOST_SCORED_ROWS:,} rows. {caption}"

    scores = np.concatenate([model.anomaly_score(model.block_of(part)) for part in rows.chunks()])
    n_flagged = int((scores > threshold).sum())
    n_worst = int(np.clip(n_flagged, _TABLE_LINES, _MOST_EXPLAINED_ROWS))
    worst_positions = np.argsort(-scores, kind="stable")[:n_worst]
    worst = _describe_rows(model, dataset, rows[worst_positions], scores[worst_positions])

    if n_flagged and worst.explanations is not None and not model.schema.image_shape:
        yield _reasons_section(worst.names, worst.explanations[:n_flagged], n_flagged)
    id_title = dataset.schema.id_column or "row"
    yield "The most unusual rows", caption, _worst_rows_table(worst, threshold, id_title)


def _describe_rows(model: Model, dataset: Dataset, rows: Rows, scores: ndarray) -> _WorstRows:
    """A row is named by its id, or else by its number, counted from 1."""
    if dataset.ids is None:
        names = [number + 1 for number in rows.index.tolist()]
    else:
        names = [dataset.ids[number] for number in rows.index.tolist()]
    explanations = None
    if model.preprocessor.keeps_columns:
        explanations = model.explain(model.block_of(rows))
    return _WorstRows(names, scores, explanations)


def _worst_rows_table(worst: _WorstRows, threshold: float, id_title: str) -> str:
    header = [id_title, "score", "verdict"]
    scores = [f"{score:.3g}" for score in worst.scores]
    verdicts = np.where(worst.scores > threshold, "anomaly", "normal").tolist()
    columns: list[Sequence[object]] = [worst.names, scores, verdicts]
    if worst.explanations is not None:
        header.append("reason")
        columns.append(worst.explanations)
    lines = zip(*columns, strict=True)
    return html_table(header, islice(lines, _TABLE_LINES))


def _reasons_section(
    names: Sequence[object], explanations: Sequence[Explanation], n_flagged: int
) -> Section:
    """The flagged rows by reason. ``explanations`` are those of the worst of them."""
    caption = f"All {n_flagged:,} flagged rows."
    if len(explanations) < n_flagged:
        caption = f"The {len(explanations):,} highest of {n_flagged:,} flagged rows."

    lines = _reason_lines(names, explanations)
    rare_lines = lines[_TABLE_LINES:]
    if rare_lines:
        n_rows = sum(line.n_rows for line in rare_lines)
        lines[_TABLE_LINES:] = [_ReasonLine(f"{len(rare_lines)} other reasons", n_rows, "", "")]
    header = ["reason", "rows", "the worst", "the worst one's reason"]
    return "Why rows are unusual", caption, html_table(header, lines)


def _reason_lines(
    names: Sequence[object], explanations: Sequence[Explanation]
) -> list[_ReasonLine]:
    """One line for each main reason that a row has, the most frequent first."""
    positions_by_reason: dict[str, list[int]] = defaultdict(list)
    for position, explanation in enumerate(explanations):
        positions_by_reason[_main_reason(explanation)].append(position)

    lines = []
    for reason, positions in positions_by_reason.items():
        examples = ", ".join(str(names[i]) for i in positions[:_EXAMPLES_PER_REASON])
        lines.append(_ReasonLine(reason, len(positions), examples, str(explanations[positions[0]])))
    return sorted(lines, key=lambda line: line.n_rows, reverse=True)


def _main_reason(explanation: Explanation) -> str:
    """A row's worst column and the direction in which it is off, in words that many rows share."""
    if not explanation:
        return str(explanation)
    fault: Fault = explanation[0]
    if fault.value == fault.expected:
        return "no single column"
    if isinstance(fault.value, str) or isinstance(fault.expected, str):
        return f"{fault.column} is unexpected"
    if fault.value > fault.expected:
        return f"{fault.column} is high"
    return f"{fault.column} is low"
