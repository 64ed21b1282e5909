"""Choosing a classifier's preprocessing, size and decision rule, by cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.base.progress import bar
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.images import edge_features, has_edges
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.data.split import folds
from cdl_lightning.data.statistics import has_mixed_units
from cdl_lightning.dictionary.groups import blend, joint_errors, ridge_projector, separate_errors
from cdl_lightning.dictionary.ksvd import ksvd
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.tables.head import MaternKernel, centred_one_hot
from cdl_lightning.jobs.tables.stages import TABLE_PREPROCESSING
from cdl_lightning.model.calibration import brier_scores, is_clearly_lower
from cdl_lightning.training.options import DataOptions

MOST_ATOMS_PER_CLASS = 128
# The choice is made on a sample, so that its cost does not grow with the data.
_ROWS, _CLASSES, _ELEMENTS, _ONE_FOLD = 2400, 40, 2**22, 2000
_SPARSITIES, _JOINT_SHARES = (1, 3, 10), (0.0, 0.5, 1.0)
_WHITENING, _SMALLER_SIZES = (None, 3.0, 0.3), (24, 6, 1)
_FINALISTS = 2
# Among choices whose Brier scores are this close, the smaller dictionary wins: contrast will
# help it more.
_TIE, _TIE_SHARE = 0.002, 0.05

_DIRECTION = Preprocessing(unit=True)
_SCALED = Preprocessing(centre=True, scale="columns", constant=2.0, unit=True)
# Up to this many columns of more than two values, rows are taken for a table's.
_TABLE_COLUMNS = 100


@dataclass(frozen=True)
class Choice:
    preprocessing: Preprocessing
    atoms_per_class: int = MOST_ATOMS_PER_CLASS
    sparsity: int = 1
    joint_share: float = 0.0
    is_table: bool = False


class _Result(NamedTuple):
    losses: np.ndarray
    accuracy: float


def choose_classifier(
    rows: Rows, schema: Schema, data: DataOptions, recipe: Recipe, may_be_table: bool, shown: bool
) -> tuple[Choice, float]:
    """The choice and its cross-validated accuracy. Given preprocessing and sizes are kept.

    The look of the columns decides between prototypes and residuals, unless the other kind is
    clearly better.
    """
    rows = rows.labelled().distinct().thinned(numpy_stream(data.seed, "weights"))
    sparsity, size = recipe.sparsity, recipe.n_atoms and -(-recipe.n_atoms // len(rows.by_class()))
    by_residuals = partial(_best_by_residuals, size=size, progress=shown)
    trial, preprocessing = _Trial.on_sample(rows, schema, data.seed, sparsity), data.preprocessing
    table = Choice(TABLE_PREPROCESSING, is_table=True)
    if trial is None:
        plain = preprocessing or (_DIRECTION if rows.n_features > _TABLE_COLUMNS else _SCALED)
        return Choice(plain, sparsity=sparsity or 1), 0.0
    if not may_be_table:
        choice, result = by_residuals(trial, preprocessing)
    elif trial.looks_like_table():
        choice, result = table, trial.score_prototypes()
        # Prototypes cannot see what only a row's direction shows.
        rivals = trial.score([_DIRECTION], [MOST_ATOMS_PER_CLASS]).values()
        if any(is_clearly_lower(rival.losses, result.losses) for rival in rivals):
            rival, outcome = by_residuals(trial, None)
            if 1.5 * outcome.losses.mean() < result.losses.mean():
                choice, result = rival, outcome
    else:
        choice, result = by_residuals(trial, None)
        if is_clearly_lower((outcome := trial.score_prototypes()).losses, result.losses):
            choice, result = table, outcome
    if not preprocessing and trial.has_gaps and not choice.preprocessing.edges:
        choice = replace(choice, preprocessing=replace(choice.preprocessing, impute=True))
    return choice, result.accuracy


def _best_by_residuals(
    trial: "_Trial", preprocessing: Preprocessing | None, size: int | None, progress: bool
) -> tuple[Choice, _Result]:
    """By Brier score: first with the classes' own rows as atoms, then with fewer, learned ones."""
    results: dict[Choice, _Result] = {}
    families = [[preprocessing]] if preprocessing else trial.families()
    for family in bar(families, "choosing", progress):
        results |= trial.score(family, [size or MOST_ATOMS_PER_CLASS])

    def loss(choice: Choice) -> float:
        return results[choice].losses.mean()

    ranked = dict.fromkeys(choice.preprocessing for choice in sorted(results, key=loss))
    # On narrow rows trials are cheap, and few atoms often beat many in another preprocessing.
    finalists = list(ranked)[: _FINALISTS * (3 if trial.raw.shape[1] < 40 else 1)]
    sizes = [n for n in _SMALLER_SIZES if (trial.sparsity or 1) <= n < trial.largest_class / 2]
    for steps in bar(finalists if sizes and not size else [], "choosing", progress):
        results |= trial.score([steps], sizes)
    limit = min(map(loss, results)) * (1 + _TIE_SHARE) + _TIE
    close = [choice for choice in results if loss(choice) <= limit]
    best = min(close, key=lambda choice: (choice.atoms_per_class, loss(choice)))
    return best, results[best]


class _Trial:
    def __init__(self, rows: Rows, fold: Tensor, schema: Schema, sparsity: int | None) -> None:
        raw, targets = rows.raw(), torch.from_numpy(rows.targets).unique(return_inverse=True)[1]
        self.raw, self.targets, self.sparsity = raw, targets, sparsity
        tested = fold.unique()[: 1 if len(raw) > _ONE_FOLD else None]
        self.tests = [fold == number for number in tested]
        self.has_gaps = bool(raw.isnan().any())
        self.largest_class = int(targets.bincount().max())
        self.schema, shape = schema, schema.image_shape
        self.edges = edge_features(raw, shape) if has_edges(shape) else None

    @classmethod
    def on_sample(cls, rows: Rows, schema: Schema, seed: int, sparsity: int | None) -> Self | None:
        """None if fewer than two classes have a row to spare."""
        rng = numpy_stream(seed, "selection")
        usable = rng.permutation(np.flatnonzero(np.bincount(rows.targets) > 1))[:_CLASSES]
        if len(usable) < 2:
            return None
        most = min(_ROWS, max(400, _ELEMENTS // rows.source.shape[1]))
        if rows.n_features <= _TABLE_COLUMNS and not schema.image_shape:
            most = min(most, 40 * len(usable) + 600)
        rows = rows[np.isin(rows.targets, usable)].sample(rng, most)
        rows = rows[rng.permutation(len(rows))]
        targets = np.unique(rows.targets, return_inverse=True)[1]
        fold = folds(rows.changed(originals=None), 3 if len(rows) > 400 else 5, rng)
        # Every fold must leave some of each class to learn from.
        spread = np.array([len(np.unique(fold[targets == c])) for c in range(targets.max() + 1)])
        if (spread > 1).sum() < 2:
            return None
        kept = spread[targets] > 1
        return cls(rows[kept], torch.from_numpy(fold[kept]), schema, sparsity)

    def families(self) -> list[list[Preprocessing]]:
        """Candidates that differ only in the strength of whitening share their statistics."""
        bases = [_SCALED, replace(_SCALED, scale="common"), _DIRECTION]
        families = [[replace(base, whiten=rho) for rho in _WHITENING] for base in bases]
        if self.edges is not None:  # Pixels have one unit, so these take the place of _SCALED.
            families[0] = [replace(_DIRECTION, edges=True, whiten=rho) for rho in _WHITENING]
        return families

    def score(self, family: list[Preprocessing], sizes: list[int]) -> dict[Choice, _Result]:
        raw = self.edges if family[0].edges and self.edges is not None else self.raw
        logits_of: dict[Choice, list[Tensor]] = {}
        for test in self.tests:
            plain = replace(family[-1], edges=False, impute=self.has_gaps)
            fitted = plain.fit(raw[~test], self.targets[~test], self.schema)
            for steps, size in product(family, sizes):
                x, mask = _with_whitening(fitted, steps.whiten)(raw)
                for sparsity, share, logits in self._logits(x.float(), mask, test, size):
                    logits_of.setdefault(Choice(steps, size, sparsity, share), []).append(logits)
        return {choice: self._result(parts) for choice, parts in logits_of.items()}

    def looks_like_table(self) -> bool:
        ordered = self.raw.nan_to_num(torch.inf).sort(0).values
        changes = ((ordered[1:] != ordered[:-1]) & ordered[1:].isfinite()).sum(0)
        varied = self.raw[:, changes > 1]
        is_sparse = (varied == 0).double().mean() > 0.5
        if self.schema.categories:
            return True
        return varied.shape[1] <= _TABLE_COLUMNS or (has_mixed_units(varied) and not is_sparse)

    def score_prototypes(self) -> _Result:
        """With every column similarities, and all training rows as atoms."""
        x = TABLE_PREPROCESSING.fit(self.raw, None, self.schema)(self.raw)[0].double()
        kernel, parts = MaternKernel.plain(x), []
        labels, intercept = centred_one_hot(self.targets.numpy(), int(self.targets.max()) + 1)
        for test in self.tests:
            gram = kernel(x[~test], x[~test])
            coefficients = solve_ridge(gram, labels[~test].double(), kernel.ridge)
            parts.append(kernel(x[test], x[~test]) @ coefficients + intercept)
        return self._result(parts)

    def _result(self, parts: list[Tensor]) -> _Result:
        logits = torch.cat(parts).numpy()
        targets = torch.cat([self.targets[test] for test in self.tests]).numpy()
        accuracy = float((logits.argmax(1) == targets).mean())
        return _Result(brier_scores(logits, targets, np.ones(len(targets))), accuracy)

    def _logits(
        self, x: Tensor, mask: Tensor | None, test: Tensor, size: int
    ) -> Iterator[tuple[int, float, Tensor]]:
        """The logits of the ``test`` rows under each decision rule."""

        def part(which: Tensor) -> Masked:
            return x[which], None if mask is None else mask[which]

        # As many atoms as features would explain any row, whatever its class.
        options = [s for s in _SPARSITIES if s == 1 or s <= min(size, 0.6 * x.shape[1])]
        sparsities = [self.sparsity] if self.sparsity else options
        learner = OMP(sparsities[len(sparsities) // 2])
        classes = [part(~test & (self.targets == c)) for c in self.targets.unique()]
        own = [_class_atoms(*rows, size, learner) for rows in classes]
        atoms, groups = torch.cat(own), torch.repeat_interleave(torch.tensor([len(a) for a in own]))
        joint = joint_errors(x[test], atoms, groups, ridge_projector(atoms))
        for sparsity in sparsities:
            separate = separate_errors(*part(test), atoms, groups, OMP(sparsity))
            for share in _JOINT_SHARES if mask is None else _JOINT_SHARES[:1]:
                if share < 1 or sparsity == learner.sparsity:
                    yield sparsity, share, blend(separate, joint, share)


def _with_whitening(fitted: Preprocessor, ridge: float | None) -> Preprocessor:
    if ridge is None:
        return fitted.without(Whiten)
    steps = (replace(s, ridge=ridge) if isinstance(s, Whiten) else s for s in fitted.steps)
    return replace(fitted, steps=tuple(steps))


def _class_atoms(x: Tensor, mask: Tensor | None, size: int, coder: OMP) -> Tensor:
    return ksvd(x, unit_rows(x[:size]), coder, 3 if len(x) > 2 * size else 0, mask)
