"""The reasons for an anomaly: which cells are at fault, and how to put that in words."""

from typing import NamedTuple

from torch import Tensor

from cdl_lightning.data.schema import rounded
from cdl_lightning.model.reasons import Explanation

MOST_FAULTS = 3
# A column is at fault only if it has this share of the row's score,
_LEAST_SHARE = 0.05
# and also this fraction of the largest column's share.
_LEAST_FRACTION_OF_LARGEST = 0.6
# A value of up to this many characters is shown in full.
_SHORT_VALUE_LENGTH = 7


class Fault(NamedTuple):
    """A cell that makes its row unusual."""

    column: str
    """The column's name."""
    value: float | str
    """What the cell holds."""
    expected: float | str
    """What the columns that are not at fault predict for this cell."""
    share: float
    """The cell's share of the row's score."""

    def __str__(self) -> str:
        if self.value == self.expected:
            return f"{self.column} is usual by itself, but the row as a whole is not"
        if isinstance(self.value, str) or isinstance(self.expected, str):
            return f"{self.column} is {self.value}, expected {self.expected}"
        value = _shortened(self.value, self.expected)
        return f"{self.column} is {value:.10g}, expected about {self.expected:.10g}"


def _shortened(value: float, expected: float) -> float:
    """A long fraction keeps only the digits that show how far it is from the expected value."""
    is_short = len(f"{value:.10g}") <= _SHORT_VALUE_LENGTH
    is_whole = value % 1 == 0
    if is_short or is_whole:
        return value
    return rounded(value, gap=abs(value - expected) / 10)


def round_expected(expected: float, value: float, spread: float) -> float:
    """The expected number, to two digits of its distance from the cell's actual ``value``.

    Beside a wild value that would give zero. So a number that is smaller than this distance keeps
    two digits of its own, unless it is as good as zero: under a hundredth of the distance, and also
    under the column's ``spread``.
    """
    distance = abs(value - expected)
    negligible = min(distance / 100, spread)
    magnitude = max(abs(expected), negligible)
    return rounded(expected, gap=min(distance, magnitude))


def at_fault(shares: Tensor) -> Tensor:
    """True for the cells to name, by their (rows, columns) shares. A row has at least one."""
    top_shares = shares.topk(min(MOST_FAULTS, shares.shape[1])).values
    largest = top_shares[:, :1]
    last_of_top = top_shares[:, -1:]

    cutoff = (_LEAST_FRACTION_OF_LARGEST * largest).clamp_min(_LEAST_SHARE)
    cutoff = cutoff.clamp(min=last_of_top, max=largest)
    return shares >= cutoff


def explanation_of(faults: list[Fault]) -> Explanation:
    """One row's faults, without those cells that hold just what was expected.

    If all of them do, the first one stays, to say that the row is unusual only as a whole.
    """
    unexpected = [fault for fault in faults if fault.value != fault.expected]
    if unexpected:
        return Explanation(unexpected)
    return Explanation(faults[:1])
