"""The classifier of sequences, in scikit-learn's manner."""

from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.base.checks import warn
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.base.tensors import refuse_masked
from cdl_lightning.data.labels import UNLABELLED, match_labels
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.estimator import ModelEstimator
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.reading import as_dataset, from_memory
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout
from cdl_lightning.training.options import DataOptions


class SequenceClassifier(ClassifierMixin, ModelEstimator):
    """Classifies sequences by the patterns in them, wherever those occur.

    A sequence is described by how the atoms of small dictionaries respond to its windows at several
    scales, and ridge regression classifies those features.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> noise = np.random.default_rng(0).normal(0, 0.1, (20, 40))
    >>> waves = np.sin(np.outer([0.3, 1.5] * 10, np.arange(40))) + noise
    >>> x, y = waves[:, :, None], ["slow", "fast"] * 10
    >>> classifier = cdl.SequenceClassifier(random_state=0, n_atoms=4).fit(x[2:], y[2:])
    >>> classifier.predict(x[:2]).tolist()
    ['slow', 'fast']

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The atoms for each scale; by default 32.
        steps: Steps of contrastive pretraining after K-SVD; by default none.
        unlabelled: The label that means "none", as in ``DictionaryClassifier``.
        id: In a long frame, which has a row for each step, the column that names the sequence; or
            several, as "subject,trial". By default all levels of a MultiIndex but the last.
        time: The column of times. By default a MultiIndex's last level, or a column called time.
        channels_first: Whether arrays are (samples, channels, time). By default they are
            (samples, time, channels), and are refused if they seem not to be.

    Attributes:
        classes_: The labels, in the order of the columns of ``predict_proba``.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
    """

    def __init__(
        self,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_atoms: int | None = None,
        steps: int | None = None,
        unlabelled: object = "auto",
        id: str | None = None,
        time: str | None = None,
        channels_first: bool | None = None,
    ) -> None:
        self.random_state = random_state
        self.n_atoms = n_atoms
        self.steps = steps
        self.unlabelled = unlabelled
        self.id = id
        self.time = time
        self.channels_first = channels_first

    def fit(self, X: UserInput, y: UserInput, groups: UserInput = None) -> Self:
        """Learn the atoms from all samples, and the classifier from those that have a label.

        Args:
            X: (samples, time, channels), with NaN in gaps and after a sample's end; a list of
                (time,) or (time, channels) arrays or of frames, of any lengths; or a long frame.
            y: Each sample's label. For a long frame: a column's name, a label for each row, a dict
                or a Series by id, or a label for each id in the order of their first rows.
            groups: Each sample's speaker, patient or the like, in any form that ``y`` may have. No
                split divides a group.
        """
        layout = Layout(
            id=self.id,
            time=self.time,
            channels_first=self.channels_first,
            label=y if isinstance(y, str) else None,
            group=groups if isinstance(groups, str) else None,
            group_values=None if isinstance(groups, str) else groups,
        )
        block = from_memory(X, layout, None if isinstance(y, str) else y)
        dataset = as_dataset(block, "x", self.unlabelled)
        options = DataOptions(seed=seed_from(self.random_state))
        self._fit_model(dataset, options, task="classify", n_atoms=self.n_atoms, steps=self.steps)
        self.classes_ = np.asarray(dataset.classes)
        return self

    def predict_proba(self, X: UserInput) -> ndarray:
        """Calibrated probabilities, (samples, classes), for sequences ``X`` as ``fit`` takes."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(X)

    def predict(self, X: UserInput) -> ndarray:
        """The most probable class of each sequence in ``X``."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def answers(self, X: UserInput) -> dict[str, ndarray]:
        """Each sequence's id, label and probability, as columns that ``pandas.DataFrame`` takes.

        The ids of a long frame are given as text. Other sequences are numbered from 0.

        Args:
            X: Sequences, in any form that ``fit`` takes.
        """
        check_is_fitted(self, "model_")
        block = self.model_.read(X)
        probabilities = self.model_.predict_proba(block)
        return {
            "id": np.array(block.ids or range(len(probabilities))),
            "label": self.classes_[probabilities.argmax(1)],
            "probability": probabilities.max(1),
        }

    def score(self, X: UserInput, y: UserInput, sample_weight: UserInput = None) -> float:
        """The share of the labelled sequences that are classified correctly.

        ``X`` and ``y`` are as in ``fit``, and ``sample_weight`` has a weight for each sequence.
        """
        check_is_fitted(self, "model_")
        layout = Layout(schema=self.model_.schema, label=y if isinstance(y, str) else None)
        block = from_memory(X, layout, None if isinstance(y, str) else y)
        warn([*block.notes, *self.model_.require(SequenceHead).notes_on(Rows(block.rows))])
        targets = match_labels(block.labels, self.classes_.tolist(), len(block.rows))
        is_labelled = targets != UNLABELLED
        if sample_weight is not None:
            refuse_masked(sample_weight, "sample_weight")
            sample_weight = np.asarray(sample_weight)[is_labelled]
        best = self.predict_proba(block).argmax(1)
        return accuracy_score(targets[is_labelled], best[is_labelled], sample_weight=sample_weight)
