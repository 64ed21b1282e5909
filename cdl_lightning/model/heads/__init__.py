"""Heads turn residuals into answers. Each is a frozen dataclass of plain values and tensors."""

from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.model.classifier import Classifier

Head = Classifier | Detector | SeriesHead
# The heads that a model file can name.
HEADS = (Classifier, PrototypeClassifier, Detector, SeriesHead)

__all__ = ["HEADS", "Classifier", "Detector", "Head", "PrototypeClassifier", "SeriesHead"]
