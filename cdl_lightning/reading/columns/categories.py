"""Text as the positions of its levels."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from functools import lru_cache

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import UNSEEN
from cdl_lightning.reading.columns.cells import MISSING, Cells, distinct

_WHOLE = re.compile(r"0*(\d+)([.,]0{1,2})?")


def level_key(text: str) -> str:
    """Letter case and spaces do not matter, nor what a spreadsheet does to 007 or 7.0."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def find_levels(texts: list[str], counts: ndarray, least: int = 0) -> tuple[str, ...]:
    """Of ``least`` rows or more: the commonest first, each as it is most often spelled."""
    totals, spellings = Counter[str](), dict[str, str]()
    for count, text in sorted(zip((-counts).tolist(), texts, strict=True)):
        key = level_key(text)
        totals[key] -= count
        spellings.setdefault(key, text)
    # Among words, "none" is an answer; and so is "-" beside "+".
    gaps = set(MISSING) - {"none"} - ({"-"} if "+" in totals else set())
    if all(spellings[key].isupper() for key in totals.keys() - gaps | {"na"} & totals.keys()):
        gaps.discard("na")  # Among codes in capitals, it may be Namibia or North America.
    keys = sorted(
        (key for key in totals.keys() - gaps if totals[key] >= least),
        key=lambda key: (-totals[key], key),
    )
    return tuple(spellings[key] for key in keys)


@lru_cache(maxsize=256)
def _positions(levels: tuple[str, ...]) -> dict[str, float]:
    return dict.fromkeys(MISSING, np.nan) | {level_key(text): i for i, text in enumerate(levels)}


def encode(cells: Cells, levels: tuple[str, ...]) -> tuple[ndarray, dict[int, str]]:
    """Each cell's position among the levels, and by row the text of those that have none."""
    values, index = distinct(cells)
    texts, positions = values.to_pylist(), _positions(levels)
    codes = np.array([positions.get(level_key(text), UNSEEN) for text in texts], float)[index]
    return codes, {row: texts[index[row]] for row in np.flatnonzero(codes == UNSEEN).tolist()}
