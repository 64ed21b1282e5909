"""The report of a run."""

import base64
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, Protocol

import matplotlib
from matplotlib.figure import Figure

from cdl_lightning import catalog
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing.steps import AppendConstant
from cdl_lightning.model.model import Model
from cdl_lightning.report import figures
from cdl_lightning.report.summary import Section, data_facts, score_text, score_title, write_page

REPORT_FILE = "report.html"
Curves = Mapping[str, Sequence[tuple[int, float]]]

_TITLES = {"n_atoms": "Atoms", "joint_share": "Weight of the joint code"}


class _Reporter(Protocol):
    """The part of a job that a report needs."""

    def report(self, model: Model, dataset: Dataset) -> Iterable[Section]: ...


def write_report(
    model: Model, path: str | os.PathLike[str], data: Any, curves: Curves | None = None
) -> None:
    """Write the report of a model that was trained on the VectorDataModule ``data``."""
    facts = data_facts(data.dataset, most=1000) | {"Task": model.task}
    for name, value in model.summary.get("chosen", {}).items():
        facts[_TITLES.get(name, name.replace("_", " ").capitalize())] = value
    recall = (model.summary.get("held_out") or {}).get("recall", {})
    if recall:
        facts["Recall"] = ", ".join(f"{name}: {share:.0%}" for name, share in recall.items())
    job: _Reporter = catalog.load(catalog.job_path(model.task, model.input_kind))()
    summary = model.summary
    table = "".join(f"<tr><th>{escape(k)}<td>{escape(str(v))}" for k, v in facts.items())
    has_atoms_of_rows = model.dictionary is not None and model.input_kind == "rows"
    sections = [
        *job.report(model, data.dataset),
        *_scores(model),
        ("The run", "What was read, and what was chosen.", f"<table>{table}</table>"),
        *(_dictionary(model, data.dataset) if has_atoms_of_rows else ()),
    ]
    if curves and any(curves.values()):
        sections.append(("Training", "Lower is better.", figures.curves_figure(curves)))
    score = f'<p class="score"><b>{score_title(summary)}:</b> {escape(score_text(summary))}</p>'
    body = "\n".join([score, *(_html(*section) for section in sections)])
    write_page(path, f"Dictionary for {Path(data.dataset.name).name}", body)


def _html(title: str, text: str, content: str | Figure) -> str:
    if isinstance(content, Figure):
        content = f'<img alt="{title}" src="{_embedded(content)}">'
    return f"<h2>{title}</h2>\n<p>{text}</p>\n{content}"


def _scores(model: Model) -> Iterator[Section]:
    held_out = model.summary.get("held_out") or {}
    if "confusion" in held_out:
        yield "Confusion matrix", "Of the held-out rows.", figures.confusion_figure(model)
    if "score_counts" in held_out:
        text = "Those above the threshold are flagged."
        yield "Anomaly scores", text, figures.scores_figure(model)


def _dictionary(model: Model, dataset: Dataset) -> Iterator[Section]:
    classes = model.classes if model.task == "classify" else None
    rows = dataset.rows if classes is None else dataset.rows.labelled()
    rows = rows.sample(numpy_stream(0, "report"), 3000)
    x, text = rows.raw(), "The patterns that rows are built from"
    text += "." if classes is None else ", class by class."
    if not model.preprocessor.keeps_columns:
        text += " They are not made of pixels, so each is pictured by the images closest to it."
    yield "Atoms", text, figures.atoms_figure(model, x)
    usage = figures.usage_figure(model, x, None if classes is None else classes[rows.targets])
    yield "Usage", "How often each atom is chosen when all of them compete.", usage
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
