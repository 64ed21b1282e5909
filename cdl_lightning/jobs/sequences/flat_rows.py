"""Whether flat rows, such as those of a UCR file, are better classified as sequences."""

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.data.split import folds
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.sequences.reading import as_sequences
from cdl_lightning.model.model import Model
from cdl_lightning.reading.long_tables import find_time_column
from cdl_lightning.training.options import DataOptions

# Rows are tried as sequences only with this many columns, and such a correlation of neighbours.
_MIN_COLUMNS = 16
_MIN_NEIGHBOUR_CORRELATION = 0.3
# The two classifiers are compared on a sample of this many rows.
_COMPARED_ROWS = 600
_N_FOLDS = 3
# With more rows than this, only one of the folds is held out.
_MAX_ROWS_FOR_ALL_FOLDS = 300


def are_better_as_sequences(dataset: Dataset, options: DataOptions) -> bool:
    """Whether a classifier of sequences has a lower held-out Brier score than the usual one."""
    if not _has_labelled_rows_of_numbers(dataset):
        return False
    rng = numpy_stream(options.seed, "sequences")
    rows = dataset.rows.labelled().sample(rng, _COMPARED_ROWS)
    if _neighbour_correlation(rows) < _MIN_NEIGHBOUR_CORRELATION:
        return False

    fold_of_row = folds(rows, _N_FOLDS, rng)
    n_tested_folds = _N_FOLDS if len(rows) <= _MAX_ROWS_FOR_ALL_FOLDS else 1
    row_errors = []
    sequence_errors = []
    for fold in np.unique(fold_of_row)[:n_tested_folds]:
        train = _subset(dataset, rows[fold_of_row != fold])
        if len(np.asarray(train.classes)) < 2:
            return False
        sequence_model = Recipe(steps=0).fit_quietly(as_sequences(train), options)
        row_model = Recipe().fit_quietly(train, options)

        held_out = rows[fold_of_row == fold]
        row_errors.append(_brier_scores(row_model, dataset, held_out))
        sequence_errors.append(_brier_scores(sequence_model, dataset, held_out))
    return bool(np.concatenate(sequence_errors).mean() < np.concatenate(row_errors).mean())


def _has_labelled_rows_of_numbers(dataset: Dataset) -> bool:
    """Whether the rows have labels, and are flat, wide enough, with no categories or times."""
    schema = dataset.schema
    if dataset.kind != "rows" or dataset.classes is None:
        return False
    if len(schema.shape) > 1 or schema.image_shape or schema.categories or schema.calendar:
        return False
    is_long_table = find_time_column(schema.columns or ()) is not None
    return schema.n_features >= _MIN_COLUMNS and not is_long_table


def _neighbour_correlation(rows: Rows) -> float:
    """The median, over the columns, of a column's correlation with the next."""
    raw = rows.raw()
    centred = (raw - raw.nanmean(0)).nan_to_num()
    return float(torch.cosine_similarity(centred[:, 1:], centred[:, :-1], 0).median())


def _subset(dataset: Dataset, rows: Rows) -> Dataset:
    """Some labelled rows of ``dataset``, as a data set of their own."""
    block = Block(rows.raw().numpy(), dataset.schema, dataset.labels(rows))
    return Dataset.checked(block, unlabelled=None)


def _brier_scores(model: Model, dataset: Dataset, rows: Rows) -> ndarray:
    """For each row, the squared distance from its probabilities to its one-hot label."""
    one_hot = dataset.labels(rows)[:, None] == model.classes
    return np.square(model.predict_proba(model.block_of(rows)) - one_hot).sum(1)
