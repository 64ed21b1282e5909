"""Anomaly detection in a recording, in scikit-learn's manner."""

from typing import Self

from numpy import ndarray
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.base.files import Location
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.jobs.estimator import ModelEstimator, RandomState
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.time_column import read_training_recording
from cdl_lightning.jobs.recordings.windows import dataset_of_windows
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.heads import Interval, RecordingWatcher
from cdl_lightning.reading import Layout
from cdl_lightning.training.options import DataOptions


class SeriesDetector(ModelEstimator):
    """Finds a recording's unusual values and shapes, frozen sensors, gaps and broken relations.

    A recording is (time,) or (time, channels), with NaN for a missing sample; or a frame, whose
    index or column of times is used.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> x = np.sin(np.arange(600) / 4) + np.random.default_rng(0).normal(0, 0.05, 600)
    >>> detector = cdl.SeriesDetector(novelty=True, random_state=0).fit(x[:500])
    >>> watcher = detector.watch()
    >>> x[550] = 20.0
    >>> [alarm.start for alarm in watcher.update(x[500:])]
    [50]
    >>> worst = detector.intervals(x)[0]
    >>> worst.start <= 550 <= worst.end
    True

    Args:
        window: The length of a window in steps. By default it is each channel's period.
        contamination: The share of the steps to flag. By default, any that clearly stand out.
        novelty: True if the training recording is normal throughout.
        random_state: Makes the fit repeat exactly.
        time: A frame's column of times, if it has several or they are text or numbers.

    Attributes:
        window_: The length of a window, in steps.
        offset_: The value of ``score_samples`` below which a row is an anomaly.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
        n_features_in_: The number of channels.
    """

    def __init__(
        self,
        window: int | None = None,
        contamination: float | None = None,
        novelty: bool = False,
        random_state: RandomState = None,
        *,
        time: str | None = None,
    ) -> None:
        self.window = window
        self.contamination = contamination
        self.novelty = novelty
        self.random_state = random_state
        self.time = time

    def fit(self, X: UserInput, y: UserInput = None) -> Self:
        """Learn what is usual in the recording ``X``. ``y`` is ignored."""
        recording = read_training_recording(X, Layout(id=self.time))
        options = DataOptions(seed=seed_from(self.random_state))
        dataset = dataset_of_windows(recording, self.window, options.seed)
        self._fit_model(
            dataset, options, task="detect", contamination=self.contamination, novelty=self.novelty
        )

        head = self.model_.require(SeriesHead)
        self.n_features_in_ = recording.channels.n_features
        self.window_ = head.windowing.window
        self.offset_ = -head.threshold
        return self

    def score_samples(self, X: UserInput) -> ndarray:
        """A score for each row of the recording ``X``. Higher is more normal."""
        check_is_fitted(self, "model_")
        return -self.model_.anomaly_score(X)

    def decision_function(self, X: UserInput) -> ndarray:
        """The scores of the rows of ``X``, shifted so that those of anomalies are negative."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: UserInput) -> ndarray:
        """For each row of ``X``: -1 for an anomaly, 1 if normal, and 0 with no value to judge."""
        check_is_fitted(self, "model_")
        return self.model_.predict(X)

    def watch(self, state: Location | None = None) -> RecordingWatcher:
        """A ``Watcher`` that goes on where training ended, or from a saved ``state`` file."""
        check_is_fitted(self, "model_")
        return self.model_.watch(state)

    def intervals(self, X: UserInput) -> list[Interval]:
        """Each unusual ``Interval`` of the recording ``X``, worst first."""
        check_is_fitted(self, "model_")
        return self.model_.intervals(X)
