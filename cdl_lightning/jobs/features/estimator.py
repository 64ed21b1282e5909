"""Sparse codes as a scikit-learn transformer."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import holds_complex
from cdl_lightning.base.seeds import numpy_stream, seed_from
from cdl_lightning.base.tensors import masked_as_nan, refuse_masked
from cdl_lightning.coders import OMP, Coder
from cdl_lightning.coders.simultaneous import are_groups
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.pairs import with_partners
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.dictionary.joint import refine_jointly
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import Refinement, StreamLearner
from cdl_lightning.jobs.estimator import (
    FLOAT_TYPES,
    DictionaryEstimator,
    RandomState,
    checked_by_parts,
    checked_codes,
    float_type,
)
from cdl_lightning.jobs.features.job import most_reconstruction_atoms
from cdl_lightning.model.body import Dictionary, UserInput
from cdl_lightning.reading.pairs import read_partners

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# This share of the rows gives the score of pairs, or decides when a reconstruction stops.
_HELD_OUT_SHARE = 0.1
# Unless max_iter is set, groups of signals get so many passes with joint codes.
_JOINT_PASSES = 20
_UNIT_LENGTH_TOLERANCE = 1e-4


class _Coding(NamedTuple):
    """The parameters that choose the coder, kept so that a later change of them is noticed."""

    sparsity: int | None
    coder: Coder | None
    """The coder itself and not a copy, since a user's own may equal nothing but itself."""
    coder_settings: dict[str, object] | None
    """These show a change that was made to the coder in place."""


class DictionaryLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DictionaryEstimator):
    """Learns a dictionary without labels, and transforms rows into their sparse codes.

    The task "features" pretrains the atoms with NT-Xent, as ``SimCDL`` does. The task "reconstruct"
    minimises ``||X - Z D||`` over unit atoms D and sparse codes Z.

    After ``fit``, new ``components_`` of unit length, or a new ``sparsity`` or ``coder``, apply
    from the next call on.

    >>> import numpy as np
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> x = load_digits().data[:200]
    >>> learner = cdl.DictionaryLearner(16, 3, task="reconstruct", random_state=0, max_iter=3)
    >>> codes = learner.fit_transform(x)
    >>> codes.shape, int((codes != 0).sum(1).max())
    ((200, 16), 3)
    >>> bool(np.linalg.norm(x - codes @ learner.components_) < 0.4 * np.linalg.norm(x))
    True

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

    Attributes:
        components_: The unit atoms of the preprocessed rows, one in each row.
        n_iter_: The passes of refinement, or if there were none, the steps of pretraining.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
        n_features_in_: The number of columns in training.
        feature_names_in_: Their names, if the rows were a frame whose names are all strings.
    """

    def __init__(
        self,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        task: Literal["features", "reconstruct"] = "features",
        random_state: RandomState = None,
        *,
        steps: int | None = None,
        coder: Coder | None = None,
        sparse_output: bool = False,
        kinds: dict[str, str] | None = None,
        dict_init: UserInput = None,
        max_iter: int | None = None,
        positive_dict: bool = False,
    ) -> None:
        self.n_atoms = n_atoms
        self.sparsity = sparsity
        self.task = task
        self.random_state = random_state
        self.steps = steps
        self.coder = coder
        self.sparse_output = sparse_output
        self.kinds = kinds
        self.dict_init = dict_init
        self.max_iter = max_iter
        self.positive_dict = positive_dict

    def fit(self, X: UserInput, y: UserInput = None, paired: UserInput = None) -> Self:
        """Learn the dictionary.

        Args:
            X: The training rows: an array, a sparse matrix, a frame or a stack of images. For
                ``SimultaneousOMP``, three axes are (groups, signals, features). For "reconstruct"
                they may be complex, and then the atoms and the codes are too.
            y: Ignored.
            paired: For "features": row i is the positive of row i of ``X``, and is to get a like
                code. ``summary_["held_out"]`` then says how often a row finds its partner.
        """
        if isinstance(y, ndarray) and holds_complex(y):  # scikit-learn's convention.
            raise ValueError("Complex data not supported in y, which is ignored: leave it out")
        if are_groups(self.coder, X):
            return self._fit_groups(np.asarray(masked_as_nan(X)), paired)
        block = self._training_rows(X)
        if paired is None and y is not X and getattr(y, "shape", None) == block.rows.shape:
            checks.warn(["y is ignored. If it holds the rows' partners, give it as paired=."])
        dataset = Dataset.checked(block)
        if paired is not None:
            if block.schema.is_complex:
                raise ValueError("Complex data not supported with paired rows")
            partners = read_partners(paired, block)
            dataset = with_partners(dataset, partners, "paired")
        self._fit(dataset, float_type(block), self.n_atoms, self.max_iter)
        return self

    @available_if(lambda self: self.task == "reconstruct")
    def partial_fit(self, X: UserInput, y: UserInput = None) -> Self:
        """For "reconstruct": one pass of mini-batch K-SVD over these rows, which are not kept.

        Args:
            X: One or more rows.
            y: Ignored.
        """
        if are_groups(self.coder, X):
            raise ValueError("partial_fit codes each row alone: use fit, or give rows as a matrix")
        is_fitted = hasattr(self, "model_")
        if is_fitted:
            block = self._new_rows(X)
        else:
            block = self._training_rows(X, fewest=1)
            self._fit_start(block)
        rows = Rows(block.rows).preprocessed(self.model_.preprocessor)

        def read_with_nan_for_gaps(batch: slice) -> torch.Tensor:
            x, mask = rows[batch].load()
            return x if mask is None else x.masked_fill(~mask, torch.nan)

        dictionary = self.model_.codebook
        atoms, _ = self._stream.learn_lazily(dictionary.weight, len(rows), read_with_nan_for_gaps)
        self.model_ = replace(self.model_, dictionary=replace(dictionary, weight=atoms))
        self._publish_atoms(self.components_.dtype)
        return self

    def transform(self, X: UserInput) -> "ndarray | csr_matrix":
        """(rows, atoms): the sparse code of each row of ``X``, in single precision if ``X`` is."""
        if are_groups(self.coder, X):
            groups = np.asarray(masked_as_nan(X))
            block = self._new_rows(groups.reshape(-1, groups.shape[2]))
            codes = self._group_codes(block.rows.reshape(groups.shape))
        else:
            block = self._new_rows(X)
            codes = self.model_.encode(block)
        if float_type(block) in (np.float32, np.complex64):
            single_type = torch.complex64 if codes.values.is_complex() else torch.float32
            codes = replace(codes, values=codes.values.to(single_type))
        if self.sparse_output:
            return codes.to_csr()
        return codes.to_dense().numpy()

    def inverse_transform(self, X: UserInput) -> ndarray:
        """The rows, in the input's units, that the dense or sparse codes ``X`` stand for."""
        self._require_model()
        refuse_masked(X, "X")
        codes = checked_codes(X)
        return self.model_.decode(codes).astype(self._type_like(codes), copy=False)

    def _group_codes(self, groups: ndarray) -> Codes:
        """Codes that keep the axes (groups, signals), even if each group has only one signal."""
        codes = self.model_.encode(groups)
        shape = (*groups.shape[:2], -1)
        return Codes(codes.indices.reshape(shape), codes.values.reshape(shape), codes.n_atoms)

    def _type_like(self, array: ndarray) -> np.dtype:
        """The array's type, made complex if the model is."""
        if self.model_.schema.is_complex:
            return np.result_type(array.dtype, np.complex64)
        return array.dtype

    # Fitting.

    def _fit(
        self, dataset: Dataset, dtype: np.dtype, n_atoms: int | None, max_iter: int | None
    ) -> None:
        checks.one_of("task", self.task, "features", "reconstruct")
        if self.task == "features" and (max_iter is not None or self.positive_dict):
            raise ValueError("max_iter and positive_dict need task='reconstruct'")
        if dataset.schema.is_complex:
            self._require_settings_for_complex()
        start = self._checked_start(dataset.schema.is_complex)
        if max_iter is not None:
            max_iter = checks.whole("max_iter", max_iter, least=0)

        stops_early = self.task == "reconstruct" and max_iter is None
        self._train(
            dataset,
            dtype,
            val_fraction=_HELD_OUT_SHARE if stops_early or dataset.rows.are_paired else 0.0,
            task=self.task,
            n_atoms=n_atoms,
            coder=self.coder,
            start=start,
            steps=self.steps,
            refine_iter=max_iter,
            positive=self.positive_dict,
        )
        chosen = self.summary_["chosen"]
        self.n_iter_ = chosen["refinement_passes"]
        if not self.n_iter_:
            self.n_iter_ = chosen["pretraining_steps"]
        self._reset_stream_and_coding()

    def _takes_complex(self, is_training: bool) -> bool:
        return is_training or self.model_.schema.is_complex

    def _require_settings_for_complex(self) -> None:
        if self.task != "reconstruct":
            raise ValueError(
                f"Complex data not supported by task={self.task!r}: use task='reconstruct'"
            )
        if self.steps:
            raise ValueError("Complex data not supported by pretraining: leave out steps")
        if self.positive_dict:
            raise ValueError("Complex data not supported with positive_dict")

    def _fit_groups(self, groups: ndarray, paired: UserInput) -> Self:
        """Find the atoms from the signals one by one, and refine them with joint codes."""
        if self.task != "reconstruct" or paired is not None:
            raise ValueError(
                "learning from groups of signals needs task='reconstruct', and no pairs"
            )
        _, n_signals, n_features = groups.shape
        block = self._training_rows(groups.reshape(-1, n_features))
        self._fit(Dataset.checked(block), float_type(block), self.n_atoms, self.max_iter)

        dictionary = self.model_.codebook
        n_passes = _JOINT_PASSES if self.max_iter is None else self.max_iter
        settings = Refinement(n_passes, positive=self.positive_dict, all_at_once=True)
        rng = numpy_stream(seed_from(self.random_state), "groups")
        rows = Rows(block.rows)
        atoms = refine_jointly(dictionary.weight, dictionary.coder, rows, n_signals, settings, rng)
        self.model_ = replace(self.model_, dictionary=replace(dictionary, weight=atoms))
        self._publish_atoms(self.components_.dtype)
        return self

    def _fit_start(self, block: Block) -> None:
        """Before a first ``partial_fit``: read the columns and start the atoms, with no pass."""
        if len(block.rows) == 1:  # A fit needs two rows.
            block = replace(block, rows=block.rows[np.zeros(2, int)], ids=None)
        n_atoms = self.n_atoms
        if n_atoms is None and self.dict_init is None:
            n_atoms = most_reconstruction_atoms(block.schema.n_features)
        self._fit(Dataset.checked(block), float_type(block), n_atoms, max_iter=0)

    def _checked_start(self, is_complex: bool) -> ndarray | Literal["data"]:
        """The recipe's ``start``: the atoms in ``dict_init``, if there are any."""
        if self.dict_init is None:
            return "data"
        refuse_masked(self.dict_init, "dict_init")
        check = partial(check_array, dtype=np.float32, input_name="dict_init")
        atoms = checked_by_parts(check, self.dict_init)
        if self.n_atoms not in (None, len(atoms)):
            raise ValueError(
                f"dict_init has {len(atoms)} atoms, but n_atoms={self.n_atoms}; each row is one"
            )
        return atoms.astype(np.complex64) if is_complex else atoms

    def _reset_stream_and_coding(self) -> None:
        """Note how the model now codes rows, and let ``partial_fit`` begin afresh with that."""
        self._coding = self._present_coding()
        self._stream = StreamLearner(self.model_.codebook.coder, positive=self.positive_dict)

    # Changes that the user makes after a fit.

    def _publish_atoms(self, dtype: np.dtype) -> None:
        """``components_`` is a writable copy here, since the user may change it in place."""
        super()._publish_atoms(dtype)
        self.components_ = self._published_atoms.copy()

    def _follow_changes(self) -> None:
        """Bring ``model_`` up to date with the atoms and the coder that the user has set."""
        has_same_coder = self._present_coding() == self._coding
        if has_same_coder and np.array_equal(self.components_, self._published_atoms):
            return
        coder = self._requested_coder()
        layer = DictionaryLayer.from_atoms(self._checked_components(), coder)
        self.model_ = replace(self.model_, dictionary=Dictionary.copy_of(layer))
        self._published_atoms = np.array(self.components_)
        self._reset_stream_and_coding()

    def _present_coding(self) -> _Coding:
        settings = self.coder.get_params() if isinstance(self.coder, Coder) else None
        return _Coding(self.sparsity, self.coder, settings)

    def _requested_coder(self) -> Coder:
        """The coder that ``coder`` or ``sparsity`` asks for; if neither is set, the model's."""
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("the coder has its own settings: set sparsity=None beside it")
        if self.coder is not None:
            return self.coder
        if self.sparsity is not None:
            return OMP(self.sparsity)
        return self.model_.codebook.coder

    def _checked_components(self) -> ndarray:
        refuse_masked(self.components_, "components_")
        check = partial(check_array, dtype=FLOAT_TYPES, input_name="components_")
        atoms = checked_by_parts(check, self.components_)
        if holds_complex(atoms) and not self.model_.schema.is_complex:
            raise ValueError("components_ is complex, but the fit was to real rows")
        n_features = self.model_.codebook.weight.shape[1]
        if atoms.shape[1] != n_features:
            raise ValueError(f"components_ must have {n_features} columns, got {atoms.shape[1]}")
        if not np.allclose(np.linalg.norm(atoms, axis=1), 1, atol=_UNIT_LENGTH_TOLERANCE):
            raise ValueError("the rows of components_ must have unit length: normalise them")
        return atoms.astype(self._type_like(atoms), copy=False)

    # For scikit-learn.

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
