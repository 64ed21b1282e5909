"""The answers of a recording's detector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.base.checks import warn
from cdl_lightning.jobs.recordings.aspects import Windowing
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scan import Interval, Scan
from cdl_lightning.jobs.recordings.scoring import WindowEnsemble
from cdl_lightning.model.model import Model
from cdl_lightning.model.scores import detection_scores
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesHead(WindowEnsemble):
    """Takes an array, a frame or a file, which must be like the recording that was learned."""

    windowing: Windowing
    input_kind = "recording"

    def __post_init__(self) -> None:
        if isinstance(self.windowing, dict):  # As a model file holds it.
            object.__setattr__(self, "windowing", Windowing.from_plain(self.windowing))

    def anomaly_score(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        """One for each time step."""
        if mask is not None:
            raise ValueError("a recording takes no mask: set its missing samples to NaN")
        scan = self._scan_and_warn(model, x)
        return scan.recording.of_rows(scan.scores).astype(float)

    def predict(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        return np.where(self.anomaly_score(model, x, mask) > self.threshold, -1, 1)

    def intervals(self, model: Model, x: Any) -> list[Interval]:
        return [Interval(*line[:4]) for line in self._scan_and_warn(model, x).lines()]

    def evaluate(self, model: Model, x: Any, y: Any) -> dict[str, Any]:
        return detection_scores(self.anomaly_score(model, x), self.threshold, y)

    def scan(self, model: Model, x: Any, layout: Layout | None = None) -> Scan:
        if not isinstance(x, Recording):
            x = read_recording(x, layout or Layout(), self.windowing)
        return Scan(x, self.windowing, model.dictionary, self)

    def _scan_and_warn(self, model: Model, x: Any) -> Scan:
        scan = self.scan(model, x)
        warn(scan.notes)
        return scan
