"""Anomaly detection in a recording, in scikit-learn's manner."""

from typing import Any, Self

from numpy import ndarray
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.base.files import Location
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.jobs.estimator import ModelEstimator
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.windows import windowed
from cdl_lightning.model.heads import Interval, RecordingWatcher
from cdl_lightning.reading import Layout
from cdl_lightning.training.options import DataOptions


class SeriesDetector(ModelEstimator):
    """Finds a recording's unusual values and shapes, frozen sensors, gaps and broken relations.

    A recording is (time,) or (time, channels), with NaN for a missing sample; or a frame, whose
    index or column of times is used. After ``fit``, ``window_`` is the window in steps.

    Args:
        window: In steps. By default each channel's period.
        contamination: The share of the steps to flag. By default, any that clearly stand out.
        novelty: True if the training recording is normal throughout.
        random_state: Makes the fit repeat exactly.
        time: A frame's column of times, if it has several or they are text or numbers.
    """

    def __init__(
        self,
        window: int | None = None,
        contamination: float | None = None,
        novelty: bool = False,
        random_state: Any = None,
        *,
        time: str | None = None,
    ) -> None:
        self.window, self.contamination, self.novelty = window, contamination, novelty
        self.random_state, self.time = random_state, time

    def fit(self, X: Any, y: Any = None) -> Self:
        recording = read_recording(X, Layout(id=self.time))
        settings = {"contamination": self.contamination, "novelty": self.novelty}
        options = DataOptions(seed=seed_from(self.random_state))
        dataset = windowed(recording, self.window, options.seed)
        self._fit_model(dataset, options, task="detect", **settings)
        head, self.n_features_in_ = self.model_.require(SeriesHead), recording.channels.n_features
        self.window_, self.offset_ = head.windowing.window, -head.threshold
        return self

    def score_samples(self, X: Any) -> ndarray:
        """One for each time step; higher is more normal."""
        check_is_fitted(self, "model_")
        return -self.model_.anomaly_score(X)

    def decision_function(self, X: Any) -> ndarray:
        """Negative for anomalies."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> ndarray:
        """-1 for an anomaly, 1 for a normal row, and 0 for one with no value to judge."""
        check_is_fitted(self, "model_")
        return self.model_.predict(X)

    def watch(self, state: Location | None = None) -> RecordingWatcher:
        """Goes on where the training recording ended, or from a ``state`` that a watcher saved."""
        check_is_fitted(self, "model_")
        return self.model_.watch(state)

    def intervals(self, X: Any) -> list[Interval]:
        """The unusual stretches, worst first: ``start``, ``end``, ``score`` and ``channel``."""
        check_is_fitted(self, "model_")
        return self.model_.intervals(X)
