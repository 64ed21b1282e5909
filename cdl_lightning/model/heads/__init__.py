"""Heads turn residuals into answers. Each is a frozen dataclass of plain values and tensors."""

from cdl_lightning.model.heads.classifier import Classifier, PrototypeClassifier
from cdl_lightning.model.heads.detector import Detector
from cdl_lightning.model.heads.series import SeriesHead

Head = Classifier | Detector | SeriesHead
# The heads that a model file can name.
HEADS = (Classifier, PrototypeClassifier, Detector, SeriesHead)

__all__ = ["HEADS", "Classifier", "Detector", "Head", "PrototypeClassifier", "SeriesHead"]
