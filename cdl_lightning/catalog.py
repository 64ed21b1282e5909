"""Where each job's parts are. The core finds them through these tables, and imports none itself.

A job's modules are therefore loaded only when it is used.
"""

import importlib
from typing import Any

# For each kind of Dataset: the tasks that it allows, and the function that plans each.
TASKS = {
    "rows": {
        "features": "jobs.features.plan:plan_features",
        "reconstruct": "jobs.features.plan:plan_reconstruction",
        "classify": "jobs.classification.plan:plan",
        "detect": "jobs.detection.plan:plan",
        "cluster": "jobs.clusters.plan:plan",
    },
    "sequences": {"classify": "jobs.sequences.plan:plan", "cluster": "jobs.clusters.plan:plan"},
    "recording": {"detect": "jobs.recordings.plan:plan"},
}
# Functions that turn their own job's input into a Dataset, and return None for any other.
READERS = ("jobs.sequences.reading:read_dataset", "jobs.recordings.windows:read_dataset")
# The heads that a model file can name.
HEADS = {
    "Classifier": "model.classifier:Classifier",
    "PrototypeClassifier": "jobs.tables.head:PrototypeClassifier",
    "Clusters": "jobs.clusters.partition:Clusters",
    "Detector": "jobs.detection.head:Detector",
    "SequenceHead": "jobs.sequences.head:SequenceHead",
    "SeriesHead": "jobs.recordings.head:SeriesHead",
}
# The sections with which a report opens, by the model's task or else its head.
REPORTS = {
    "cluster": "jobs.clusters.report:sections",
    None: "jobs.features.report:sections",
    "PrototypeClassifier": "jobs.tables.report:sections",
    "Detector": "jobs.detection.report:sections",
    "SequenceHead": "jobs.sequences.report:sections",
    "SeriesHead": "jobs.recordings.report:sections",
}


def find(entry: str) -> Any:
    """The object that an entry of these tables names."""
    module, name = entry.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
