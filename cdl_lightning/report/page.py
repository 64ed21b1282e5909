"""The report of a run."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Protocol

import matplotlib
from matplotlib.figure import Figure

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing.steps import AppendConstant
from cdl_lightning.jobs.detection import report as detection
from cdl_lightning.jobs.features.report import Strongest, meanings_table
from cdl_lightning.jobs.recordings.report import SeriesReport
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.jobs.tables import report as tables
from cdl_lightning.model.heads import Detector, PrototypeClassifier
from cdl_lightning.model.model import Model
from cdl_lightning.report import figures
from cdl_lightning.report.shell import write_page
from cdl_lightning.report.summary import data_facts, score_text

REPORT_FILE = "report.html"
Curves = Mapping[str, Sequence[tuple[int, float]]]

_TITLES = {"n_atoms": "Atoms", "joint_share": "Weight of the joint code"}
_BODY = """<p class="score"><b>Held out:</b> {score}</p>
{opening}
<h2>The run</h2>
<table>{facts}</table>
{sections}
"""
_ATOMS_LISTED = 20


class HasDataset(Protocol):
    """Such as a VectorDataModule."""

    dataset: Dataset


def write_report(
    model: Model, path: str | os.PathLike[str], data: HasDataset, curves: Curves | None = None
) -> None:
    """Write the report of a model that was trained on ``data``."""
    facts = data_facts(data.dataset, most=1000) | {"Task": model.task}
    facts |= {
        _TITLES.get(k, k.replace("_", " ").capitalize()): v
        for k, v in model.summary.get("chosen", {}).items()
    }
    recall = (model.summary.get("held_out") or {}).get("recall", {})
    if recall:
        facts["Recall"] = ", ".join(f"{name}: {share:.0%}" for name, share in recall.items())
    opening: tuple[str, str, str] | None
    if model.schema.windowing:
        series = SeriesReport(model, Windows.of(data.dataset.rows))
        opening, sections = series.opening(), series.sections()
    else:
        opening, sections = (
            _opening(model, data.dataset),
            _sections(model, data.dataset, curves or {}),
        )
    body = _BODY.format(
        score=escape(score_text(model.summary)),
        facts="".join(f"<tr><th>{escape(k)}<td>{escape(str(v))}" for k, v in facts.items()),
        opening="<h2>{}</h2>\n<p>{}</p>\n{}".format(*opening) if opening else "",
        sections="\n".join(
            f'<h2>{title}</h2>\n<p>{text}</p>\n<img alt="{title}" src="{_embedded(figure)}">'
            for title, text, figure in sections
        ),
    )
    write_page(path, f"Dictionary for {Path(data.dataset.name).name}", body)


def _opening(model: Model, dataset: Dataset) -> tuple[str, str, str] | None:
    if isinstance(model.head, Detector):
        among = f"Among a sample of {detection.SEARCHED_ROWS:,} rows. " * (
            len(dataset.rows) > detection.SEARCHED_ROWS
        )
        title, table = "The most unusual rows", detection.unusual_rows(model, dataset)
        text = f"{among}Scores above {model.head.threshold:.3g} are flagged."
    elif isinstance(model.head, PrototypeClassifier):
        rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), 3000)
        title, table = "Typical atoms of each class", tables.typical_atoms(model, model.head, rows)
        text = "In the columns that count most; beside each name is its part in the distances."
    elif model.head is None:
        rows = dataset.rows.sample(numpy_stream(0, "report"))
        raw, names = rows.raw().numpy(), dataset.texts or dataset.ids
        items = rows.index + 1 if names is None else [names[i] for i in rows.index.tolist()]
        strongest = Strongest(len(model.dictionary.weight), 8 if model.schema.image_shape else 3)
        strongest.add(model.encode(raw), raw if model.schema.image_shape else items)
        ranked = strongest.ranked()
        ranked = ranked[:: -(-len(ranked) // _ATOMS_LISTED)]
        title, table = "What the atoms stand for", meanings_table(ranked, model.schema)
        text = f"{len(ranked)} of them, from the most used to the least; cdl atoms lists all."
    else:
        return None
    return title, text, table


def _sections(model: Model, dataset: Dataset, curves: Curves) -> Iterator[tuple[str, str, Figure]]:
    rows = dataset.rows.labelled() if model.task == "classify" else dataset.rows
    rows = rows.sample(numpy_stream(0, "report"), 3000)
    x, held_out = rows.raw(), model.summary.get("held_out") or {}
    text = "The patterns that rows are built from"
    text += ", class by class." if model.task == "classify" else "."
    if not model.preprocessor.keeps_columns:
        text += " They are not made of pixels, so each is pictured by the images closest to it."
    yield "Atoms", text, figures.atoms_figure(model, x)
    if "confusion" in held_out:
        yield "Confusion matrix", "Of the held-out rows.", figures.confusion_figure(model)
    if "score_counts" in held_out:
        yield (
            "Anomaly scores",
            "Rows above the threshold are flagged.",
            figures.scores_figure(model),
        )
    if any(curves.values()):
        text = "Lower is better."
        if model.summary.get("refitted"):
            text += " The held-out rows join where a curve begins again."
        yield "Training", text, figures.curves_figure(curves)
    labels = (
        model.classes[rows.targets]
        if model.classes is not None and model.task == "classify"
        else None
    )
    yield (
        "Usage",
        "How often each atom is chosen when all of them compete.",
        figures.usage_figure(model, x, labels),
    )
    text = "How alike the atoms are: at 1, two are the same."
    if model.preprocessor.find(AppendConstant):
        text += " The appended constant, which all atoms share, raises every value."
    yield "Coherence", text, figures.coherence_figure(model)


def _embedded(figure: Figure) -> str:
    """SVG with real text, so that the browser's fonts draw names in any script."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", dpi=130)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
