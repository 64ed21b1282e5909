"""Scoring candidate classifiers by cross-validation, on a sample of the labelled rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import mask_rows, unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.images import edge_features, has_edges
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.data.split import folds
from cdl_lightning.dictionary.ksvd import ksvd_by_group
from cdl_lightning.dictionary.residuals import GroupedAtoms, error_logits
from cdl_lightning.jobs.tables.head import MaternKernel, centred_one_hot
from cdl_lightning.jobs.tables.stages import TABLE_PREPROCESSING
from cdl_lightning.model.calibration import brier_scores

MAX_ATOMS_PER_CLASS = 128
# Rows of up to this many columns are narrow enough to be a table's.
MAX_TABLE_COLUMNS = 100

# The sample is limited, so that the cost of choosing does not grow with the data.
_MAX_ROWS = 2400
_MAX_CLASSES = 40
# A sample of wide rows is cut to this many numbers, but not to fewer than so many rows.
_MAX_NUMBERS = 2**22
_MIN_WIDE_ROWS = 400
# A sample of narrow rows has at most this many, and so many more for each class.
_NARROW_BASE_ROWS = 600
_NARROW_ROWS_PER_CLASS = 40
# Up to this many rows there are five folds, and above it three.
_MAX_ROWS_FOR_FIVE_FOLDS = 400
# Above this many rows, only the first fold is tested.
_MAX_ROWS_FOR_ALL_FOLDS = 2000

_SPARSITIES = (1, 3, 10)
# As many atoms as features would explain any row, whatever its class.
_MAX_SPARSITY_PER_FEATURE = 0.6
# The ridge code's share in the logits: none, half or all. The rest is OMP's on each class.
_JOINT_SHARES = (0.0, 0.5, 1.0)
_KSVD_PASSES = 3
# Errors under this share of a row's energy, as with a large common offset, need float64.
_LEAST_FLOAT32_ERROR = 1e-3


@dataclass(frozen=True)
class Choice:
    """A candidate classifier: a table's, or one by residuals with these sizes."""

    preprocessing: Preprocessing
    atoms_per_class: int = MAX_ATOMS_PER_CLASS
    sparsity: int = 1
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""
    is_table: bool = False


class Result(NamedTuple):
    """How a candidate did on the tested rows, which are the same for all candidates."""

    choice: Choice
    brier_scores: np.ndarray
    accuracy: float

    @property
    def mean_brier_score(self) -> float:
        return self.brier_scores.mean()


class CrossValidation:
    """A sample of rows in folds, on which small versions of the classifiers are fitted and scored.

    Attributes:
        raw: The sample, with NaN for a missing cell.
        targets: Its classes, numbered anew from 0.
        test_folds: For each fold that is tested, whether each row is in it.
        sparsity: The user's, or None if it is to be chosen.
        edges: The gradient histograms of the sample, if it is of images that have them.
    """

    def __init__(
        self, rows: Rows, fold_of_row: Tensor, schema: Schema, sparsity: int | None
    ) -> None:
        self.schema = schema
        self.sparsity = sparsity
        self.raw = rows.raw()
        _, self.targets = torch.from_numpy(rows.targets).unique(return_inverse=True)
        self.has_gaps = bool(self.raw.isnan().any())
        self.largest_class_size = int(self.targets.bincount().max())

        tested_folds = fold_of_row.unique()
        if len(rows) > _MAX_ROWS_FOR_ALL_FOLDS:
            tested_folds = tested_folds[:1]
        self.test_folds = [fold_of_row == fold for fold in tested_folds]

        self._fold_preprocessors: dict[Preprocessing, list[Preprocessor]] = {}
        self.edges: Tensor | None = None
        if has_edges(schema.image_shape):
            self.edges = edge_features(self.raw, schema.image_shape)

    @classmethod
    def on_sample(cls, rows: Rows, schema: Schema, seed: int, sparsity: int | None) -> Self | None:
        """Draw the sample and its folds; None if fewer than two classes have a row to spare."""
        rng = numpy_stream(seed, "selection")
        classes_with_two_rows = np.flatnonzero(np.bincount(rows.targets) > 1)
        classes = rng.permutation(classes_with_two_rows)[:_MAX_CLASSES]
        if len(classes) < 2:
            return None

        n_rows = _sample_size(rows, schema, n_classes=len(classes))
        sample = rows[np.isin(rows.targets, classes)].sample(rng, n_rows)
        sample = sample[rng.permutation(len(sample))]
        n_folds = 5 if len(sample) <= _MAX_ROWS_FOR_FIVE_FOLDS else 3
        fold_of_row = folds(sample.changed(originals=None), n_folds, rng)

        # Every fold must leave some rows of each class to learn from.
        testable_classes = _classes_in_several_folds(sample.targets, fold_of_row)
        if len(testable_classes) < 2:
            return None
        is_testable = np.isin(sample.targets, testable_classes)
        testable_folds = torch.from_numpy(fold_of_row[is_testable])
        return cls(sample[is_testable], testable_folds, schema, sparsity)

    def score_prototypes(self) -> Result:
        """Score a table's classifier, with equal column weights and every row as a prototype."""
        x, _ = TABLE_PREPROCESSING.fit(self.raw, None, self.schema)(self.raw)
        x = x.double()
        kernel = MaternKernel.plain(x)
        n_classes = int(self.targets.max()) + 1
        labels, intercept = centred_one_hot(self.targets.numpy(), n_classes)

        fold_logits = []
        for is_test in self.test_folds:
            train_x = x[~is_test]
            gram = kernel(train_x, train_x)
            coefficients = solve_ridge(gram, labels[~is_test].double(), kernel.ridge)
            fold_logits.append(kernel(x[is_test], train_x) @ coefficients + intercept)
        return self._result(Choice(TABLE_PREPROCESSING, is_table=True), fold_logits)

    def score_residuals(self, family: list[Preprocessing], sizes: list[int]) -> list[Result]:
        """Score classifiers by residuals, with each sparsity and each share of the joint code.

        Args:
            family: Preprocessings that differ only in the strength of whitening, so that they can
                share their statistics. If any of them whitens, the last one must.
            sizes: The numbers of atoms for each class to try with each preprocessing.
        """
        raw = self.raw
        if family[0].edges and self.edges is not None:
            raw = self.edges

        fold_logits: dict[Choice, list[Tensor]] = defaultdict(list)
        fitted_steps = self._fit_to_folds(family[-1], raw)
        for is_test, fitted in zip(self.test_folds, fitted_steps, strict=True):
            for preprocessing, atoms_per_class in product(family, sizes):
                x, mask = _with_whitening(fitted, preprocessing.whiten)(raw)
                candidate = Choice(preprocessing, atoms_per_class)
                for choice, logits in self._test_logits(candidate, x.float(), mask, is_test):
                    fold_logits[choice].append(logits)
        return [self._result(choice, logits) for choice, logits in fold_logits.items()]

    def _fit_to_folds(self, preprocessing: Preprocessing, raw: Tensor) -> list[Preprocessor]:
        """Its steps after any edges, fitted without each fold.

        The fits are kept, and serve every ridge of whitening, which ``_with_whitening`` then sets.
        """
        shared = replace(preprocessing, impute=self.has_gaps)
        if shared.whiten is not None:
            shared = replace(shared, whiten=1.0)
        if shared not in self._fold_preprocessors:
            steps = replace(shared, edges=False)
            self._fold_preprocessors[shared] = [
                steps.fit(raw[~is_test], self.targets[~is_test], self.schema)
                for is_test in self.test_folds
            ]
        return self._fold_preprocessors[shared]

    def _test_logits(
        self, candidate: Choice, x: Tensor, mask: Tensor | None, is_test: Tensor
    ) -> Iterator[tuple[Choice, Tensor]]:
        """Yield the ``candidate`` with each decision rule, and its logits for the test rows.

        The atoms are learned once, on the other rows and at the middle sparsity.
        """
        sparsities = self._sparsities(candidate.atoms_per_class, n_features=x.shape[1])
        middle_sparsity = sparsities[len(sparsities) // 2]
        train = _select(x, mask, ~is_test)
        train_targets = self.targets[~is_test]
        classes = _learn_atoms(train, train_targets, candidate.atoms_per_class, middle_sparsity)

        test_x, test_mask = _select(x, mask, is_test)
        all_errors = classes.errors_by_sparsity(test_x, test_mask, sparsities)
        if _are_near_rounding(all_errors[-1], test_x):
            test_x = test_x.double()
            classes = replace(classes, atoms=unit_rows(classes.atoms.double()))
            all_errors = classes.errors_by_sparsity(test_x, test_mask, sparsities)
        joint = error_logits(classes.joint_errors(test_x))
        joint_shares = _JOINT_SHARES if mask is None else (0.0,)  # The ridge code takes no mask.
        for sparsity, errors in zip(sparsities, all_errors, strict=True):
            separate = error_logits(errors)
            for joint_share in joint_shares:
                if joint_share == 1 and sparsity != middle_sparsity:
                    continue  # The joint code alone is the same at every sparsity.
                choice = replace(candidate, sparsity=sparsity, joint_share=joint_share)
                yield choice, separate.lerp(joint, joint_share)

    def _sparsities(self, atoms_per_class: int, n_features: int) -> list[int]:
        """The sparsities to try: the user's, or else those that suit these sizes."""
        if self.sparsity:
            return [self.sparsity]
        max_sparsity = max(1, min(atoms_per_class, _MAX_SPARSITY_PER_FEATURE * n_features))
        return [sparsity for sparsity in _SPARSITIES if sparsity <= max_sparsity]

    def _result(self, choice: Choice, fold_logits: list[Tensor]) -> Result:
        """Score a candidate from its logits for each of the ``test_folds``."""
        logits = torch.cat(fold_logits).numpy()
        targets = torch.cat([self.targets[is_test] for is_test in self.test_folds]).numpy()
        return Result(
            choice,
            brier_scores=brier_scores(logits, targets, weights=np.ones(len(targets))),
            accuracy=float((logits.argmax(1) == targets).mean()),
        )


def _sample_size(rows: Rows, schema: Schema, n_classes: int) -> int:
    n_affordable = max(_MIN_WIDE_ROWS, _MAX_NUMBERS // rows.source.shape[1])
    n_rows = min(_MAX_ROWS, n_affordable)
    if rows.n_features <= MAX_TABLE_COLUMNS and not schema.image_shape:
        return min(n_rows, _NARROW_BASE_ROWS + _NARROW_ROWS_PER_CLASS * n_classes)
    return n_rows


def _classes_in_several_folds(targets: np.ndarray, fold_of_row: np.ndarray) -> list[int]:
    return [
        target
        for target in np.unique(targets)
        if len(np.unique(fold_of_row[targets == target])) > 1
    ]


def _are_near_rounding(errors: Tensor, x: Tensor) -> bool:
    """Whether all classes fit a usual row so well that float32 cannot tell them apart."""
    least_errors = _LEAST_FLOAT32_ERROR * x.square().sum(1)
    return bool((errors.mean(1) - least_errors).median() < 0)


def _select(x: Tensor, mask: Tensor | None, selection: Tensor) -> Masked:
    return x[selection], mask_rows(mask, selection)


def _with_whitening(fitted: Preprocessor, ridge: float | None) -> Preprocessor:
    """The ``fitted`` steps with another ridge in their whitening; for None, with no whitening."""
    if ridge is None:
        return fitted.without(Whiten)
    steps = tuple(
        replace(step, ridge=ridge) if isinstance(step, Whiten) else step for step in fitted.steps
    )
    return replace(fitted, steps=steps)


def _learn_atoms(rows: Masked, targets: Tensor, n_atoms: int, sparsity: int) -> GroupedAtoms:
    """Each class's first rows as its atoms, refined by K-SVD if it has over two rows for each."""
    sorted_targets, by_class = targets.sort(stable=True)
    place_in_class = torch.arange(len(targets)) - torch.searchsorted(sorted_targets, sorted_targets)
    is_atom = place_in_class < n_atoms
    x, mask = rows
    classes = GroupedAtoms(unit_rows(x[by_class[is_atom]]), groups=sorted_targets[is_atom])

    class_sizes = targets.bincount()
    is_refined = class_sizes > 2 * n_atoms
    if not is_refined.any():
        return classes
    x, mask = _select(x, mask, by_class[is_refined[sorted_targets]])
    row_counts = (class_sizes * is_refined).tolist()
    return ksvd_by_group(x, row_counts, classes, OMP(sparsity), _KSVD_PASSES, mask)
