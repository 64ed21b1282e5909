"""Sparse codes as a scikit-learn transformer."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array

from cdl_lightning.base import checks
from cdl_lightning.coders import OMP, Coder
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import StreamLearner
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type
from cdl_lightning.jobs.features.job import MOST_RECONSTRUCTION_ATOMS
from cdl_lightning.model.body import Dictionary


class DictionaryLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DictionaryEstimator):
    """Learns a dictionary without labels, and transforms rows into their sparse codes.

    After ``fit``, new ``components_`` of unit length, or a new ``sparsity`` or ``coder``, apply
    from the next call on.

    Args:
        n_atoms: By default up to 128 for "features" and 256 for "reconstruct".
        sparsity: Non-zeros in a code; by default up to 8.
        task: "features" makes similar rows share atoms, for a classifier to follow.
            "reconstruct" makes ``transform(X) @ components_`` as close to X as it can. To search
            for rows, use ``SparseIndex``: the cosine of two codes misses half the true neighbours.
        random_state: Makes the fit repeat exactly.
        steps: Steps of contrastive pretraining; by default the task's.
        coder: In place of ``sparsity``. ``OMP(8, non_negative=True)`` gives atoms that can be read,
            and codes that rebuild the rows but serve a classifier less well.
        sparse_output: Whether ``transform`` gives a SciPy CSR matrix.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
        dict_init: The atoms to start from, (n_atoms, n_features).
        max_iter: For "reconstruct": the passes over the rows. By default they stop when neither
            they nor moving atoms lower the error. ``n_iter_`` counts them.
        positive_dict: For "reconstruct": whether the atoms must have no negative entry.
    """

    def __init__(
        self,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        task: Literal["features", "reconstruct"] = "features",
        random_state: Any = None,
        *,
        steps: int | None = None,
        coder: Coder | None = None,
        sparse_output: bool = False,
        kinds: dict[str, str] | None = None,
        dict_init: Any = None,
        max_iter: int | None = None,
        positive_dict: bool = False,
    ) -> None:
        self.dict_init, self.max_iter, self.positive_dict = dict_init, max_iter, positive_dict
        self.coder, self.sparse_output, self.kinds = coder, sparse_output, kinds
        self.n_atoms, self.sparsity, self.task = n_atoms, sparsity, task
        self.random_state, self.steps = random_state, steps

    def fit(self, X: Any, y: Any = None) -> Self:
        return self._fit(self._training_rows(X), self.n_atoms, self.max_iter)

    @available_if(lambda self: self.task == "reconstruct")
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """For "reconstruct": one pass of mini-batch K-SVD over these rows, which are not kept."""
        if hasattr(self, "model_"):
            x = self._new_rows(X)
        else:
            x = self._training_rows(X, fewest=1)
            # This fit only chooses the start and reads the columns, for which it needs two rows.
            start = replace(x, rows=x.rows[np.zeros(2, int)], ids=None) if len(x.rows) == 1 else x
            self._fit(
                start, self.n_atoms or min(MOST_RECONSTRUCTION_ATOMS, 4 * x.schema.n_features), 0
            )
        rows = Rows(x.rows).preprocessed(self.model_.preprocessor)

        def read(part: slice) -> torch.Tensor:
            batch, mask = rows[part].load()
            return batch if mask is None else batch.masked_fill(~mask, torch.nan)

        atoms, _ = self._stream.learn_lazily(self.model_.codebook.weight, len(rows), read)
        self.model_ = replace(self.model_, dictionary=replace(self.model_.codebook, weight=atoms))
        self._publish_atoms(self.components_.dtype)
        return self

    def _fit(self, x: Block, n_atoms: int | None, max_iter: int | None) -> Self:
        checks.one_of("task", self.task, "features", "reconstruct")
        if self.task == "features" and (max_iter is not None or self.positive_dict):
            raise ValueError("max_iter and positive_dict need task='reconstruct'")
        start: Any = "data"
        if self.dict_init is not None:
            start = check_array(self.dict_init, dtype=np.float32, input_name="dict_init")
        if self.dict_init is not None and self.n_atoms not in (None, len(start)):
            raise ValueError(
                f"dict_init has {len(start)} atoms, but n_atoms={self.n_atoms}; each row is one"
            )
        n_iter = None if max_iter is None else checks.whole("max_iter", max_iter, least=0)
        settings = {"task": self.task, "n_atoms": n_atoms, "coder": self.coder, "start": start}
        settings |= {"steps": self.steps, "refine_iter": n_iter, "positive": self.positive_dict}
        held_out = 0.1 if self.task == "reconstruct" and max_iter is None else 0.0
        self._train(Dataset.checked(x), float_type(x), held_out, **settings)
        chosen = self.summary_["chosen"]
        self.n_iter_ = chosen["refinement_passes"] or chosen["pretraining_steps"]
        self._begin_stream()
        return self

    def _begin_stream(self) -> None:
        self._coding = self._describe_coding()
        self._stream = StreamLearner(self.model_.codebook.coder, positive=self.positive_dict)

    def _describe_coding(self) -> tuple[object, ...]:
        """The coder itself and not a copy, since a user's own may equal nothing but itself."""
        settings = self.coder.get_params() if isinstance(self.coder, Coder) else None
        return self.sparsity, self.coder, settings

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _publish_atoms(self, dtype: np.dtype) -> None:
        super()._publish_atoms(dtype)
        self.components_ = self._published.copy()  # This one may be changed in place.

    def _follow_changes(self) -> None:
        """Brings ``model_`` up to date with the atoms and the coder that the user has set."""
        has_new_coder = self._describe_coding() != self._coding
        if not has_new_coder and np.array_equal(self.components_, self._published):
            return
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("the coder has its own settings: set sparsity=None beside it")
        dictionary = self.model_.codebook
        atoms = check_array(
            self.components_, dtype=[np.float64, np.float32], input_name="components_"
        )
        if atoms.shape[1] != dictionary.weight.shape[1]:
            raise ValueError(
                f"components_ must have {dictionary.weight.shape[1]} columns, got {atoms.shape[1]}"
            )
        if not np.allclose(np.linalg.norm(atoms, axis=1), 1, atol=1e-4):
            raise ValueError("the rows of components_ must have unit length: normalise them")
        coder = self.coder or (
            OMP(self.sparsity) if self.sparsity is not None else dictionary.coder
        )
        layer = DictionaryLayer.from_atoms(atoms, coder)
        self.model_ = replace(self.model_, dictionary=Dictionary.copy_of(layer))
        self._published = np.array(self.components_)
        self._begin_stream()

    def transform(self, X: Any) -> Any:
        x = self._new_rows(X)
        codes = self.model_.encode(x)
        if float_type(x).itemsize < 8:
            codes = replace(codes, values=codes.values.float())
        return codes.to_csr() if self.sparse_output else codes.to_dense().numpy()

    def inverse_transform(self, X: Any) -> ndarray:
        """The rows, in the input's units, that dense or sparse codes stand for."""
        self._require_model()
        codes = check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32])
        return self.model_.decode(codes).astype(codes.dtype, copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
