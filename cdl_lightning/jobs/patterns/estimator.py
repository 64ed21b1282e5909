"""Convolutional dictionary learning, in scikit-learn's manner."""

from typing import Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.dictionary.convolution import atom_shape_of
from cdl_lightning.jobs.estimator import ModelEstimator, RandomState
from cdl_lightning.jobs.patterns.head import PatternHead, ScaledPatternHead
from cdl_lightning.jobs.patterns.image_inputs import Images
from cdl_lightning.jobs.patterns.inputs import TrainingSignals
from cdl_lightning.model.body import UserInput
from cdl_lightning.training.options import DataOptions


class ConvDictionaryLearner(ModelEstimator):
    """Learns the patterns that repeat in recordings or images, and finds where they occur.

    It fits ``x = a slow baseline + events + noise``, where an event is one atom at one place, with
    an amplitude. In every method, ``x`` is (time,), (time, channels), a frame or a path, and a list
    or a 3-D array holds several recordings. NaN is a missing sample.

    If ``atom_length`` is a pair, ``x`` is (images, height, width, channels), a stack of grey
    images, one image, or a list of images of any sizes. In ``fit``, a 3-D array is one image if its
    last axis has at most 4 entries.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(0, 0.02, 1000)
    >>> for start in range(20, 960, 47):
    ...     x[start : start + 8] += [1, 3, 5, 2, -2, -4, -2, -1]
    >>> learner = cdl.ConvDictionaryLearner(n_atoms=1, atom_length=12, random_state=0).fit(x)
    >>> learner.components_.shape, int((abs(learner.events(x)["amplitude"]) > 4).sum())
    ((1, 12, 1), 20)

    Args:
        n_atoms: The number of patterns.
        atom_length: The number of time steps in a pattern, or for images its (height, width).
        random_state: Makes the fit repeat exactly.
        time: The column of times in a frame or a file. By default it is a frame's index or only
            column of times, or else a column with a name such as "time".

    Attributes:
        model_: The trained ``Model``.
        summary_: What the fit chose, the share of the variance that it explains, and its notes.
        n_features_in_: The number of channels.
    """

    def __init__(
        self,
        n_atoms: int,
        atom_length: int | tuple[int, int],
        random_state: RandomState = None,
        time: str | None = None,
    ) -> None:
        self.n_atoms = n_atoms
        self.atom_length = atom_length
        self.random_state = random_state
        self.time = time

    def fit(self, x: UserInput, y: object = None) -> Self:
        """Learn the atoms from the recordings or images ``x``. ``y`` is ignored."""
        n_atoms = checks.whole("n_atoms", self.n_atoms)
        dataset = self._read(x)
        options = DataOptions(seed=seed_from(self.random_state))
        self._fit_model(dataset, options, task="patterns", n_atoms=n_atoms)
        self.n_features_in_ = dataset.schema.n_features
        return self

    def events(self, x: UserInput) -> ndarray:
        """The events of ``x`` in time order, as records of ``recording, start, atom, amplitude``.

        An event adds ``amplitude * components_[atom]`` from row ``start`` on. One that an end of
        its recording cuts off starts before 0, or reaches past the end.

        The records of images are ``image, row, column, atom, amplitude``, where the row and the
        column are those of the atom's top left pixel.
        """
        return self._head().events(x)

    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        """The baseline plus the events, in the shape of ``x``: the signal without its noise."""
        return self._head().reconstruct(x)

    @property
    def components_(self) -> ndarray:
        """The unit atoms in the input's units, largest first.

        They are (n_atoms, atom_length, channels), or (n_atoms, height, width, channels).
        """
        return self._head().shaped_atoms().numpy()

    @property
    def scale_(self) -> ndarray:
        """What each channel is divided by, so that its units do not matter."""
        return self._head().scale.numpy().copy()

    @property
    def threshold_(self) -> float:
        """The least amplitude of an event, after that division."""
        return self._head().threshold

    @property
    def feature_names_in_(self) -> ndarray:
        """The channels' names, if they have any."""
        head = self._head()
        names = head.windowing.channels.columns if isinstance(head, PatternHead) else None
        if names is None:
            raise AttributeError("the channels have no names")
        return np.array(names, object)

    def _read(self, x: UserInput) -> Dataset:
        atom_shape = atom_shape_of(self.atom_length, least=2)
        if len(atom_shape) == 1:
            return TrainingSignals.read(x, atom_shape[0], self.time).as_dataset()
        if self.time is not None:
            raise ValueError("images have no column of times: leave out time")
        return Images.read(x, atom_shape).as_dataset()

    def _head(self) -> ScaledPatternHead:
        self._require_model()
        return self.model_.require(ScaledPatternHead)  # type: ignore[type-abstract]
