"""Leaving out a table's rows that cannot be used, and checking its labels."""

from dataclasses import replace
from itertools import chain

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Block
from cdl_lightning.reading.source import Source


def empty_rows(rows: ndarray) -> list[int]:
    """Return the indices of the rows that are all NaN. Only those that start so are scanned."""
    candidates = np.flatnonzero(np.isnan(rows[:, 0]))
    return candidates[np.isnan(rows[candidates]).all(axis=1)].tolist()


def drop_unusable_rows(source: Source, block: Block) -> Block:
    """Drop the training rows that have no values or a weight of 0, with a note on each kind."""
    rows_by_fault = {"no values": empty_rows(block.rows)}
    if block.weights is not None:
        rows_by_fault["a weight of 0"] = np.flatnonzero(block.weights == 0).tolist()
    notes = tuple(
        f"{source.title}: {len(rows):,} row(s) with {fault} were left out; the first is "
        f"{source.locate_row(rows[0])}."
        for fault, rows in rows_by_fault.items()
        if rows
    )
    block = replace(block, notes=block.notes + notes)
    return drop_rows(block, list(chain(*rows_by_fault.values())))


def drop_rows(block: Block, row_indices: list[int]) -> Block:
    if not row_indices:
        return block
    return block.part(np.delete(np.arange(len(block.rows)), row_indices))


def refuse_labels_differing_in_case(title: str, labels: list[str]) -> None:
    """Refuse labels such as Cat and cat. In short ones, such as Aa and AA, case is often meant."""
    first_spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if len(label) <= 2:
            continue
        first_spelling = first_spellings.setdefault(label.casefold(), label)
        if first_spelling != label:
            raise ValueError(
                f"{title}: the labels {first_spelling!r} and {label!r} differ only in letter case; "
                "spell them alike if they are one class, or rename one"
            )
