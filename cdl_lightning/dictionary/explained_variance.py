"""The share of the variance that a reconstruction explains, as a torchmetrics class."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric

from cdl_lightning.dictionary.huge_rows import HUGE_RADII, ORDINARY_SHARE, Bulk

# A shell holds the rows whose distances from the centre agree within a quarter of an octave.
_SHELLS_PER_OCTAVE = 4
# The shells span distances from 2 ** -50 to 2 ** 50. The outermost ones take all beyond that.
_OCTAVES = 50
_N_SHELLS = 2 * _OCTAVES * _SHELLS_PER_OCTAVE + 1


class ExplainedVariance(Metric):
    """``1 - ||X - estimate||^2 / ||X - mean(X)||^2`` over all rows that are not huge.

    Which rows are huge is known only once all have come. So the sums are kept apart for each shell
    around the centre, and ``compute`` adds up those of the inner shells. The result then does not
    depend on how the rows are divided among batches or processes.

    Args:
        bulk: That of the training rows. A row that would be ordinary among those is never huge.
    """

    higher_is_better = True
    full_state_update = False
    # For each shell: its rows, their squared residuals, their squared distances from the centre,
    # and each column's sum and number of observed deviations from the centre.
    n_rows: Tensor
    errors: Tensor
    squares: Tensor
    column_totals: Tensor
    column_counts: Tensor

    def __init__(self, bulk: Bulk) -> None:
        super().__init__()
        self.bulk = bulk
        for name in ("n_rows", "errors", "squares"):
            self.add_state(name, torch.zeros(_N_SHELLS, dtype=torch.float64), "sum")
        for name in ("column_totals", "column_counts"):
            zeros = torch.zeros(_N_SHELLS, len(bulk.centre), dtype=torch.float64)
            self.add_state(name, zeros, "sum")

    def update(self, residual: Tensor, raw: Tensor) -> None:
        """Add rows, with NaN for a missing entry, and their residuals, which are zero there."""
        deviations = (raw.double() - self.bulk.centre.to(raw.device)).nan_to_num_()
        squares = deviations.square().sum(1)
        shells = _shells(squares.sqrt())
        self.n_rows.index_add_(0, shells, torch.ones_like(squares))
        self.errors.index_add_(0, shells, residual.double().square().sum(1))
        self.squares.index_add_(0, shells, squares)
        self.column_totals.index_add_(0, shells, deviations)
        self.column_counts.index_add_(0, shells, (~raw.isnan()).double())

    def compute(self) -> Tensor:
        """It is 0 for rows that do not vary."""
        inner = slice(self._count_inner_shells())
        totals = self.column_totals[inner].sum(0)
        counts = self.column_counts[inner].sum(0).clamp_min(1)
        squares = self.squares[inner].sum()
        variance = squares - (totals.square() / counts).sum()
        varies = variance > 1e-12 * squares  # Any less is rounding.
        return torch.where(varies, 1 - self.errors[inner].sum() / variance, 0)

    def count_rows(self) -> tuple[int, int]:
        """The numbers of huge rows and of all rows, over all ranks. Each of them must ask."""
        with self.sync_context():
            n_huge = self.n_rows[self._count_inner_shells() :].sum()
            return int(n_huge), int(self.n_rows.sum())

    def _count_inner_shells(self) -> int:
        """The number of shells whose rows are not huge."""
        rows_so_far = self.n_rows.cumsum(0)
        radius_shell = int((rows_so_far < ORDINARY_SHARE * rows_so_far[-1]).sum())
        if self.bulk.radius < math.inf:
            radius_shell = max(radius_shell, int(_shells(torch.tensor(self.bulk.radius))))
        if radius_shell == 0:  # Most rows are the centre itself, as padding may be.
            return _N_SHELLS
        return radius_shell + round(_SHELLS_PER_OCTAVE * math.log2(HUGE_RADII)) + 1


def _shells(distances: Tensor) -> Tensor:
    """The number of the shell that holds each distance."""
    octaves = distances.log2().clamp(-_OCTAVES, _OCTAVES) + _OCTAVES
    return (octaves * _SHELLS_PER_OCTAVE).round().long()
