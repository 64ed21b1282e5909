"""What an index refuses or warns of: unsuitable rows or models, and a wrong file to rerank."""

import warnings

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.model.model import Model
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.vectors import ColumnNames, RowSource, unit_chunks

# The codec computes the atoms' Gram matrix, which has the square of their number in entries.
_MOST_MODEL_ATOMS = 16_384
# In a table of at least 8 columns, none may have over 90% of a typical row's squared length.
_FEWEST_CHECKED_COLUMNS = 8
_MOST_COLUMN_SHARE = 0.9
# A fit warns if the median coding error is above this.
_LARGE_ERROR = 0.5

# A row with the coding error e is coded badly if e / (1 - e) is over this many times that of the
# held-out rows' 90th percentile, which counts as at least _LEAST_REFERENCE_ERROR.
_BAD_ERROR_FACTOR = 4
_LEAST_REFERENCE_ERROR = 0.01
# Rows are refused if at least 5 are coded badly, and 5% of them more than is tolerated.
_FEWEST_REFUSED_ROWS = 5
_REFUSED_EXCESS_SHARE = 0.05

# The order of the original rows is checked on this many of them.
_ORDER_CHECK_ROWS = 24


def warn_of_large_errors(held_out_errors: ndarray) -> None:
    typical_error = np.median(held_out_errors) if len(held_out_errors) else 0
    if typical_error > _LARGE_ERROR:
        warnings.warn(
            f"The codes lose {typical_error:.0%} of a typical row: fit on more rows, use more "
            "bytes a row, or rerank",
            stacklevel=3,
        )


def refuse_dominant_column(unit_rows: Tensor, columns: ColumnNames) -> None:
    """Refuse a table in which one column, such as a year, is nearly all of each row's length."""
    if len(columns) < _FEWEST_CHECKED_COLUMNS:
        return
    typical_shares = unit_rows.square().median(0).values
    if typical_shares.max() > _MOST_COLUMN_SHARE:
        raise ValueError(
            f"the column {columns[typical_shares.argmax()]!r} is nearly all of each row's length, "
            "so all rows would be alike; rescale it, or leave it out (--ignore)"
        )


def check_coding_errors(errors: ndarray, held_out_errors: ndarray, force: bool) -> None:
    """Warn if more new rows are coded badly than is usual; refuse many more, unless forced."""
    usual_errors = held_out_errors if len(held_out_errors) else errors
    # With h the reference and f the factor, the limit e solves e / (1 - e) = f h / (1 - h).
    reference = max(np.quantile(usual_errors, 0.9), _LEAST_REFERENCE_ERROR)
    limit = _BAD_ERROR_FACTOR * reference / (1 + (_BAD_ERROR_FACTOR - 1) * reference)
    bad_errors = errors[errors > limit]

    # Twice the usual share is tolerated, and the share of one held-out row on top of that.
    tolerated_share = 2 * np.mean(usual_errors > limit) + 1 / len(usual_errors)
    if len(bad_errors) <= tolerated_share * len(errors):
        return

    message = (
        f"{len(bad_errors):,} of {len(errors):,} rows are unlike those that the index was fitted "
        f"on. Their codes lose {np.median(bad_errors):.0%} of them, where "
        f"{np.median(usual_errors):.0%} is usual, so searches may miss them. Make a new index "
        "from the old and new rows together"
    )
    refused_share = tolerated_share + _REFUSED_EXCESS_SHARE
    if not force and len(bad_errors) >= max(_FEWEST_REFUSED_ROWS, refused_share * len(errors)):
        raise ValueError(f"{message}. None was added; in Python, force=True adds them as they are")
    warnings.warn(message, stacklevel=3)


def check_originals(
    originals: RowSource, codes: ndarray, codec: Codec, preprocessor: Preprocessor
) -> None:
    """Refuse rows for reranking that are not those of the codes, in the same order.

    A few rows are scored against one another's codes. Typically a row's own code must fall short
    of its best score by no more than a tenth of the range of its scores.
    """
    if len(originals) != len(codes):
        raise ValueError(f"rerank has {len(originals):,} rows, but the index holds {len(codes):,}")
    row_numbers = np.unique(np.linspace(0, len(codes) - 1, _ORDER_CHECK_ROWS).astype(int))
    rows = torch.cat(list(unit_chunks(originals, row_numbers, preprocessor=preprocessor))).numpy()
    scores = rows @ codec.unpack(codes[row_numbers]).T

    typical_shortfall = np.median(scores.max(1) - scores.diagonal())
    typical_range = np.median(np.ptp(scores, 1))
    if typical_shortfall > 0.1 * typical_range + 1e-4:
        raise ValueError("rerank must have the rows that were added, in the same order")


def searchable_model(model: object) -> Model:
    """The model, which is refused unless an index can code vectors with its atoms."""
    if not isinstance(model, Model):
        raise TypeError(
            f"from_model needs a Model or a fitted estimator, not a {type(model).__name__}: "
            "use cdl.load(path), or a module's .model"
        )
    if model.dictionary is None or model.input_kind != "rows":
        raise ValueError(f"this model, trained for '{model.task}', has no dictionary of rows")
    if model.schema.categories or model.schema.calendar:
        raise ValueError(
            "an index takes vectors of numbers, but this model has categories or dates"
        )
    n_atoms = len(model.dictionary.weight)
    if n_atoms > _MOST_MODEL_ATOMS:
        raise ValueError(
            f"the model has {n_atoms:,} atoms, and an index up to {_MOST_MODEL_ATOMS:,}"
        )
    return model
