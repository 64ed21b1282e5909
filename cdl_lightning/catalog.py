"""The one table of jobs.

The core finds a job's parts here by their import paths, and imports none itself. A job's modules
are therefore loaded only when it is used.
"""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Entry:
    """Where one job's parts are, each as "module:name" within this package."""

    task: str
    """What a user asks for, as in ``--task``."""
    input_kind: str
    """The ``Dataset.kind`` that it learns from. A task has one job for each kind."""
    job: str
    """Its subclass of ``Job``."""
    heads: tuple[str, ...] = ()
    """The subclasses of ``Head`` that it adds. A model file names a head by its class."""
    reader: str | None = None
    """For a new kind of input: a function that reads it, and returns None for any other."""


# Where there are no labels, a kind's first job is its default.
JOBS = (
    Entry("features", "rows", "jobs.features.job:Features"),
    Entry("reconstruct", "rows", "jobs.features.job:Reconstruction"),
    Entry(
        "classify",
        "rows",
        "jobs.classification.job:Classification",
        heads=("model.classifier:ResidualClassifier", "jobs.tables.head:PrototypeClassifier"),
    ),
    Entry(
        "detect",
        "rows",
        "jobs.detection.job:Detection",
        heads=("jobs.detection.head:Detector",),
    ),
    Entry(
        "cluster",
        "rows",
        "jobs.clusters.job:RowClustering",
        heads=("jobs.clusters.head:Clusters", "jobs.clusters.head:GraphClusters"),
    ),
    Entry("features", "pairs", "jobs.features.pairs:PairFeatures"),
    Entry(
        "classify",
        "sequences",
        "jobs.sequences.job:SequenceClassification",
        heads=("jobs.sequences.head:SequenceHead",),
        reader="jobs.sequences.reading:read_dataset",
    ),
    Entry("cluster", "sequences", "jobs.clusters.job:SequenceClustering"),
    Entry(
        "detect",
        "recording",
        "jobs.recordings.job:RecordingDetection",
        heads=("jobs.recordings.head:SeriesHead",),
        reader="jobs.recordings.windows:read_dataset",
    ),
    Entry(
        "patterns",
        "recording",
        "jobs.patterns.job:PatternLearning",
        heads=("jobs.patterns.head:PatternHead",),
    ),
    Entry(
        "patterns",
        "images",
        "jobs.patterns.images:ImagePatternLearning",
        heads=("jobs.patterns.images:ImagePatternHead",),
    ),
)


def tasks(input_kind: str | None = None) -> list[str]:
    """The tasks for one kind of input, or for all, in the table's order."""
    names = [entry.task for entry in JOBS if input_kind in (None, entry.input_kind)]
    return list(dict.fromkeys(names))


def job_path(task: str, input_kind: str) -> str:
    paths = {(entry.task, entry.input_kind): entry.job for entry in JOBS}
    return paths[task, input_kind]


def head_path(class_name: str) -> str:
    paths = {path.partition(":")[2]: path for entry in JOBS for path in entry.heads}
    if class_name not in paths:
        raise ValueError(f"no job of this release lists the head {class_name!r} in catalog.JOBS")
    return paths[class_name]


def reader_paths() -> list[str]:
    return [entry.reader for entry in JOBS if entry.reader is not None]


def load(path: str) -> Any:
    """Import the class or function that a path of the table names."""
    module, name = path.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
