"""Choosing a classifier's kind, preprocessing, size and decision rule, by cross-validation."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.progress import bar
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.data.statistics import has_mixed_units
from cdl_lightning.jobs.classification.cross_validation import (
    MAX_ATOMS_PER_CLASS,
    MAX_TABLE_COLUMNS,
    Choice,
    CrossValidation,
    Result,
)
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.model.calibration import is_clearly_lower
from cdl_lightning.training.options import DataOptions

_UNIT_ROWS = Preprocessing(unit=True)
# The appended constant lets a residual see a row's sign and length.
_SCALED_COLUMNS = Preprocessing(centre=True, scale="columns", constant=2.0, unit=True)
_COMMON_SCALE = replace(_SCALED_COLUMNS, scale="common")
_GRADIENT_HISTOGRAMS = replace(_UNIT_ROWS, edges=True)
# No whitening, weak whitening and strong whitening.
_WHITENING_RIDGES = (None, 3.0, 0.3)

# These numbers of atoms for each class are tried with only the best few preprocessings.
_SMALLER_SIZES = (24, 6, 1)
_N_FINALISTS = 2
# On narrow rows trials are cheap, and few atoms often beat many in another preprocessing.
_N_NARROW_FINALISTS = 6
_NARROW_COLUMNS = 40
# Among choices whose Brier scores are this close to the best, the smallest dictionary wins, since
# the contrast will help it more.
_TIE_SHARE = 0.05
_TIE_MARGIN = 0.002
# A table is classified by residuals only if the prototypes' Brier score is this many times theirs.
_OVERRULING_RATIO = 1.5


class Selection(NamedTuple):
    choice: Choice
    accuracy: float
    """Its accuracy in cross-validation, or 0 if the rows were too few for that."""


def choose_classifier(
    rows: Rows,
    schema: Schema,
    options: DataOptions,
    recipe: Recipe,
    may_be_table: bool,
    progress: bool,
) -> Selection:
    """Choose whatever the user left open about the classifier.

    Args:
        rows: The training rows.
        schema: What their columns are.
        options: They give the seed, and any preprocessing that must be kept.
        recipe: It gives any number of atoms and any sparsity that must be kept.
        may_be_table: Whether a table's classifier is a candidate.
        progress: Whether to show a progress bar.
    """
    rows = rows.labelled().distinct().thinned(numpy_stream(options.seed, "weights"))
    validation = CrossValidation.on_sample(rows, schema, options.seed, recipe.sparsity)
    if validation is None:
        default = _UNIT_ROWS if rows.n_features > MAX_TABLE_COLUMNS else _SCALED_COLUMNS
        choice = Choice(options.preprocessing or default, sparsity=recipe.sparsity or 1)
        return Selection(choice, accuracy=0.0)

    atoms_per_class = None
    if recipe.n_atoms:
        atoms_per_class = math.ceil(recipe.n_atoms / len(rows.by_class()))
    if not may_be_table:
        best = _best_by_residuals(validation, atoms_per_class, progress, options.preprocessing)
    elif looks_like_table(validation.raw, schema):
        best = _best_preferring_prototypes(validation, atoms_per_class, progress)
    else:
        best = _best_preferring_residuals(validation, atoms_per_class, progress)

    choice = best.choice
    if validation.has_gaps and not options.preprocessing and not choice.preprocessing.edges:
        choice = replace(choice, preprocessing=replace(choice.preprocessing, impute=True))
    return Selection(choice, best.accuracy)


def looks_like_table(raw: Tensor, schema: Schema) -> bool:
    """Whether the rows have categories, few columns of more than two values, or mixed units.

    Mostly zero columns do not count as being in mixed units, whatever their spreads.
    """
    if schema.categories:
        return True
    sorted_columns = raw.nan_to_num(torch.inf).sort(0).values  # Missing cells come last.
    is_new_value = (sorted_columns[1:] != sorted_columns[:-1]) & sorted_columns[1:].isfinite()
    n_values = 1 + is_new_value.sum(0)
    non_binary_columns = raw[:, n_values > 2]
    if non_binary_columns.shape[1] <= MAX_TABLE_COLUMNS:
        return True
    is_mostly_zero = (non_binary_columns == 0).double().mean() > 0.5
    return has_mixed_units(non_binary_columns) and not is_mostly_zero


def _best_preferring_prototypes(
    validation: CrossValidation, atoms_per_class: int | None, progress: bool
) -> Result:
    """A table's classifier, unless one by residuals is both clearly and far better.

    Prototypes cannot see what only a row's direction shows. So residuals of unit rows get a quick
    trial, and only if they win it does the whole search run.
    """
    prototypes = validation.score_prototypes()
    rivals = validation.score_residuals([_UNIT_ROWS], sizes=[MAX_ATOMS_PER_CLASS])
    if not any(is_clearly_lower(rival.brier_scores, prototypes.brier_scores) for rival in rivals):
        return prototypes
    residuals = _best_by_residuals(validation, atoms_per_class, progress)
    if _OVERRULING_RATIO * residuals.mean_brier_score < prototypes.mean_brier_score:
        return residuals
    return prototypes


def _best_preferring_residuals(
    validation: CrossValidation, atoms_per_class: int | None, progress: bool
) -> Result:
    """The best classifier by residuals, unless a table's classifier is clearly better."""
    residuals = _best_by_residuals(validation, atoms_per_class, progress)
    prototypes = validation.score_prototypes()
    if is_clearly_lower(prototypes.brier_scores, residuals.brier_scores):
        return prototypes
    return residuals


def _best_by_residuals(
    validation: CrossValidation,
    atoms_per_class: int | None,
    progress: bool,
    preprocessing: Preprocessing | None = None,
) -> Result:
    """Try every preprocessing with many atoms, and then the best few with fewer atoms.

    A given ``atoms_per_class`` or ``preprocessing`` is the only one that is tried.
    """
    families = [[preprocessing]] if preprocessing else _preprocessing_families(validation)
    results: list[Result] = []
    for family in bar(families, "choosing", progress):
        results += validation.score_residuals(family, [atoms_per_class or MAX_ATOMS_PER_CLASS])

    smaller_sizes = _smaller_sizes(validation)
    if smaller_sizes and atoms_per_class is None:
        finalists = _best_preprocessings(results, n_columns=validation.raw.shape[1])
        for finalist in bar(finalists, "choosing", progress):
            results += validation.score_residuals([finalist], smaller_sizes)
    return smallest_of_the_best(results)


def _preprocessing_families(validation: CrossValidation) -> list[list[Preprocessing]]:
    """The candidate preprocessings, in families that differ only in the strength of whitening."""
    if validation.edges is None:
        bases = [_SCALED_COLUMNS, _COMMON_SCALE, _UNIT_ROWS]
    else:  # Pixels have one unit, so scaling each column is not tried.
        bases = [_GRADIENT_HISTOGRAMS, _COMMON_SCALE, _UNIT_ROWS]
    return [[replace(base, whiten=ridge) for ridge in _WHITENING_RIDGES] for base in bases]


def _smaller_sizes(validation: CrossValidation) -> list[int]:
    """The sizes that allow the sparsity, and leave the largest class over two rows an atom."""
    min_size = validation.sparsity or 1
    return [size for size in _SMALLER_SIZES if min_size <= size < validation.largest_class_size / 2]


def _best_preprocessings(results: list[Result], n_columns: int) -> list[Preprocessing]:
    """The few different preprocessings that reached the lowest Brier scores."""
    best_first = sorted(results, key=lambda result: result.mean_brier_score)
    preprocessings = dict.fromkeys(result.choice.preprocessing for result in best_first)
    n_finalists = _N_NARROW_FINALISTS if n_columns < _NARROW_COLUMNS else _N_FINALISTS
    return list(preprocessings)[:n_finalists]


def smallest_of_the_best(results: list[Result]) -> Result:
    """Of the results that nearly tie for the lowest Brier score, the best with the fewest atoms."""
    lowest_score = min(result.mean_brier_score for result in results)
    max_score = lowest_score * (1 + _TIE_SHARE) + _TIE_MARGIN
    tied = [result for result in results if result.mean_brier_score <= max_score]
    return min(tied, key=lambda result: (result.choice.atoms_per_class, result.mean_brier_score))
