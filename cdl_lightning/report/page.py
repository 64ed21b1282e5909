"""The report of a run, as one HTML page."""

import base64
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Protocol

import matplotlib
from matplotlib.figure import Figure

from cdl_lightning import catalog
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing.steps import AppendConstant
from cdl_lightning.model.model import Model
from cdl_lightning.report import figures
from cdl_lightning.report.figures import Curves
from cdl_lightning.report.summary import Section, data_facts, score_text, score_title, write_page

REPORT_FILE = "report.html"

# The titles of the chosen settings whose names do not read well as words.
_SETTING_TITLES = {
    "n_atoms": "Atoms",
    "joint_share": "Weight of the joint code",
    "n_clusters": "Clusters",
    "runners_up": "Next best numbers",
}
_MOST_COLUMNS_LISTED = 1000
# The pictures of the atoms and of their usage are made from at most this many training rows.
_SAMPLE_ROWS = 3000
_DOTS_PER_INCH = 130


class _ReportingJob(Protocol):
    """The part of a job that a report needs."""

    def report(self, model: Model, dataset: Dataset) -> Iterable[Section]: ...


class _DataModule(Protocol):
    """The part of a VectorDataModule that a report needs."""

    @property
    def dataset(self) -> Dataset: ...


def write_report(
    model: Model, path: str | os.PathLike[str], data: _DataModule, curves: Curves | None = None
) -> None:
    """Write a model's report: its score, its job's own sections, and pictures of its atoms.

    >>> from tempfile import TemporaryDirectory
    >>> import torch
    >>> from lightning.pytorch import Trainer
    >>> import cdl_lightning as cdl
    >>> data = cdl.VectorDataModule(torch.randn(50, 4))
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(4, 6))
    >>> Trainer(max_epochs=1, barebones=True).fit(module, data)
    >>> with TemporaryDirectory() as folder:
    ...     cdl.report.write_report(module.model, f"{folder}/report.html", data, module.curves)

    Args:
        model: The trained model.
        path: The HTML file to write.
        data: The VectorDataModule that the model was trained on.
        curves: The module's ``curves``, if the report is to show the course of training.
    """
    dataset = data.dataset
    job: _ReportingJob = catalog.load(catalog.job_path(model.task, model.input_kind))()
    sections = list(job.report(model, dataset))
    sections.extend(_score_sections(model))
    sections.append(_run_section(model, dataset))
    if model.dictionary is not None and model.input_kind == "rows":
        sections.extend(_dictionary_sections(model, dataset))
    if curves and any(curves.values()):
        sections.append(_training_section(model, curves))

    summary = model.summary
    score = f'<p class="score"><b>{score_title(summary)}:</b> {escape(score_text(summary))}</p>'
    body = "\n".join([score, *map(_section_html, sections)])
    write_page(path, f"Model of {Path(dataset.name).name}", body)


def _score_sections(model: Model) -> Iterator[Section]:
    """A classifier's confusion matrix, or the histogram of a detector's scores."""
    held_out = model.summary.get("held_out") or {}
    if "confusion" in held_out:
        yield "Confusion matrix", "Of the held-out rows.", figures.confusion_figure(model)
    if "score_counts" in held_out:
        text = "Those above the threshold are flagged."
        yield "Anomaly scores", text, figures.scores_figure(model)


def _run_section(model: Model, dataset: Dataset) -> Section:
    """A table of the data, the chosen settings, and every class's recall."""
    summary = model.summary
    facts = data_facts(dataset, _MOST_COLUMNS_LISTED)
    facts["Task"] = model.task
    titles = _SETTING_TITLES | {"training_rows": f"Training {figures.training_unit(model)}"}
    for name, value in summary.get("chosen", {}).items():
        title = titles.get(name, name.replace("_", " ").capitalize())
        facts[title] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    recall = (summary.get("held_out") or {}).get("recall")
    if recall:
        facts["Recall"] = ", ".join(f"{name}: {share:.0%}" for name, share in recall.items())

    rows = "".join(f"<tr><th>{escape(title)}<td>{escape(text)}" for title, text in facts.items())
    return "The run", "What was read, and what was chosen.", f"<table>{rows}</table>"


def _dictionary_sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """Pictures of the atoms, of how often they are used, and of their coherence."""
    rng = numpy_stream(0, "report")
    if model.task == "classify" and model.classes is not None:
        rows = dataset.rows.labelled().sample(rng, _SAMPLE_ROWS)
        labels = model.classes[rows.targets]
        atoms_text = "The patterns that rows are built from, class by class."
    else:
        rows = dataset.rows.sample(rng, _SAMPLE_ROWS)
        labels = None
        atoms_text = "The patterns that rows are built from."
    if model.schema.image_shape and not model.preprocessor.keeps_columns:
        atoms_text += (
            " They are not made of pixels, so each is pictured by the images closest to it."
        )
    raw_rows = rows.raw()
    yield "Atoms", atoms_text, figures.atoms_figure(model, raw_rows)

    usage_text = "How often each atom is chosen when all of them compete."
    yield "Usage", usage_text, figures.usage_figure(model, raw_rows, labels)

    coherence_text = "How alike the atoms are: at 1, two are the same."
    if len(model.atoms) > figures.MOST_ATOMS_IN_MATRIX:
        coherence_text += f" Only some of the {len(model.atoms):,} atoms are shown."
    if model.preprocessor.find(AppendConstant):
        coherence_text += " The appended constant, which all atoms share, raises every value."
    yield "Coherence", coherence_text, figures.coherence_figure(model)


def _training_section(model: Model, curves: Curves) -> Section:
    """The curves of the stages, and why their NT-Xent differs from that of the score."""
    text = "Lower is better."
    held_out = model.summary.get("held_out") or {}
    if held_out.get("measure", "").startswith("NT-Xent") and curves.get("train_loss"):
        text += (
            " The loss of pretraining is not on the scale of the score at the top. NT-Xent grows "
            "with the number of rows that are compared: here one batch, and there "
            f"{held_out['rows']:,} held-out rows at once. Training may also add noise."
        )
    return "Training", text, figures.curves_figure(curves, model)


def _section_html(section: Section) -> str:
    title, text, content = section
    if isinstance(content, Figure):
        content = f'<img alt="{title}" src="{_svg_data_url(content)}">'
    return f"<h2>{title}</h2>\n<p>{text}</p>\n{content}"


def _svg_data_url(figure: Figure) -> str:
    """The figure as SVG with real text, so that the browser's fonts draw names in any script."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # Left to ``savefig``, the layout would cost a second drawing of the whole figure.
        if layout := figure.get_layout_engine():
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(svg, format="svg", dpi=_DOTS_PER_INCH)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
