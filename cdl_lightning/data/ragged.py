"""Rows of unequal sizes, which are padded with NaN no further than their reader needs."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import chunk_rows

# Padding may make rows this many times as large as their values.
_MAX_PADDING_RATIO = 4
# A chunk of up to this many numbers may have any padding, since more chunks would cost more.
_SMALL_CHUNK_NUMBERS = 2**16


class Run(NamedTuple):
    """Consecutive rows of a selection."""

    positions: slice
    source: "RaggedRows"
    """The whole source, but only as wide as these rows need."""


class RaggedRows:
    """A source of flat rows, which pads sequences with NaN to one length only as they are read.

    Args:
        sequences: Each is (time, channels).

    Attributes:
        sizes: Each sequence's number of values, without any NaN that already pads its end.
    """

    def __init__(self, sequences: Sequence[ndarray]) -> None:
        self.sequences = sequences
        self.sizes = np.array([_unpadded_size(sequence) for sequence in sequences])
        self.shape = (len(sequences), max(sequence.size for sequence in sequences))
        self.is_mostly_padding = self.shape[1] > _MAX_PADDING_RATIO * self.sizes.mean()

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: ndarray) -> ndarray:
        width = self.shape[1]
        rows = np.full((len(index), width), np.nan)
        for row, number in zip(rows, index, strict=True):
            sequence = self.sequences[number]
            values = sequence[: width // sequence.shape[1]].ravel()
            row[: len(values)] = values
        return rows

    def unpadded(self, number: int) -> ndarray:
        """One flat row, with no padding."""
        return self.sequences[number].ravel()[: self.sizes[number]]

    def selected(self, index: ndarray) -> "RaggedRows":
        """A source of only these rows."""
        return RaggedRows([self.sequences[number] for number in index])

    def cut_short(self) -> Self:
        """The same rows, without the ends of those that are far longer than the mean."""
        n_channels = self.sequences[0].shape[1]
        n_steps = int(_MAX_PADDING_RATIO * self.sizes.mean() / n_channels)
        return self._with_width(min(n_steps * n_channels, self.shape[1]))

    def runs(self, index: ndarray) -> Iterator[Run]:
        """Divide the rows ``index``, in order, into runs that are small and need little padding."""
        start = 0
        width = 0
        n_values = 0
        for position, size in enumerate(self.sizes[index].tolist()):
            n_rows = position - start + 1
            if n_rows > 1 and not _fit_one_chunk(n_rows, max(width, size), n_values + size):
                yield Run(slice(start, position), self._with_width(width))
                start = position
                width = 0
                n_values = 0
            width = max(width, size)
            n_values += size
        if len(index):
            yield Run(slice(start, len(index)), self._with_width(width))

    def _with_width(self, width: int) -> Self:
        narrow = copy.copy(self)
        narrow.shape = (len(self), min(width, self.shape[1]))
        return narrow


def mostly_padding(source: object) -> RaggedRows | None:
    """The source, if its rows at their full width would be mostly padding; else None."""
    if isinstance(source, RaggedRows) and source.is_mostly_padding:
        return source
    return None


def _unpadded_size(sequence: ndarray) -> int:
    """The number of values up to the last step that has any. It is at least that of one step."""
    if not np.isnan(sequence[-1, 0]):
        return sequence.size
    observed_steps = np.flatnonzero(~np.isnan(sequence).all(1))
    return (int(observed_steps.max(initial=0)) + 1) * sequence.shape[1]


def _fit_one_chunk(n_rows: int, width: int, n_values: int) -> bool:
    most_numbers = max(_MAX_PADDING_RATIO * n_values, _SMALL_CHUNK_NUMBERS)
    return n_rows * width <= most_numbers and n_rows <= chunk_rows(width)
