"""Tables that can be read, but are surely not what was meant."""

from __future__ import annotations

import numpy as np

from cdl_lightning.data.block import Block


def refuse_totals(title: str, block: Block) -> None:
    rows, beyond = block.rows, False
    if len(rows) <= 4:
        return
    for place in np.flatnonzero(np.nan_to_num(rows[-1])):
        if block.schema.sources[place].kind in ("number", "vector"):
            last, above = rows[-1, place], np.nan_to_num(rows[:-1, place])
            if not np.isclose(last, above.sum(), rtol=1e-3):
                return
            # In sparse counts a row can equal the sums by chance, but not exceed the others.
            beyond |= abs(last) > np.abs(above).max()
    if beyond:
        raise ValueError(f"{title}: the last row is the total of the rows above it; remove it")


def refuse_case_twins(title: str, labels: list[str]) -> None:
    """Short labels such as a and A, or Aa and AA, are left alone: their case is often meant."""
    seen: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if len(label) > 2 and (twin := seen.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"{title}: the labels {twin!r} and {label!r} differ only in letter case; "
                "spell them alike if they are one class, or rename one"
            )
