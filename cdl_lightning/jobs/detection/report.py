"""The report's section on a detector: the most anomalous rows, and their reasons."""

from collections.abc import Iterator

import numpy as np

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.model.model import Model
from cdl_lightning.report.shell import Section, html_table

SEARCHED_ROWS, _UNUSUAL_ROWS = 200_000, 20


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    text = f"Scores above {model.require(Detector).threshold:.3g} are flagged."
    if len(dataset.rows) > SEARCHED_ROWS:
        text = f"Among a sample of {SEARCHED_ROWS:,} rows. {text}"
    yield "The most unusual rows", text, unusual_rows(model, dataset)


def unusual_rows(model: Model, dataset: Dataset) -> str:
    """The rows with the highest scores, and their reasons."""
    rows = dataset.rows
    if len(rows) > SEARCHED_ROWS:
        rows = rows[np.sort(numpy_stream(0, "report").choice(len(rows), SEARCHED_ROWS, False))]
    scores = np.concatenate([model.anomaly_score(chunk.raw()) for chunk in rows.chunks()])
    worst = np.argsort(-scores, kind="stable")[:_UNUSUAL_ROWS]
    numbers, threshold = rows.index[worst], model.require(Detector).threshold
    columns = [
        [dataset.ids[i] for i in numbers] if dataset.ids is not None else numbers + 1,
        [f"{score:.3g}" for score in scores[worst]],
        np.where(scores[worst] > threshold, "anomaly", "normal"),
    ]
    header = [dataset.schema.id_column or "row", "score", "verdict"]
    if model.preprocessor.keeps_columns:
        header, columns = [*header, "reason"], [*columns, model.explain(rows[worst].raw())]
    return html_table(header, zip(*columns, strict=True))
