"""The levels of a category: finding them in training, and matching cells with them."""

import re
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import UNSEEN
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.parsing import Cells

# A whole number, as a spreadsheet may have padded it: 007, 7 and 7.0 are one level.
_WHOLE_NUMBER = re.compile(r"0*(\d+)([.,]0{1,2})?")
# A spelling is common if it has this many rows, and one in so many of its level's rows.
_COMMON_SPELLING_ROWS = 3
_COMMON_SPELLING_ONE_IN = 50


def count_levels(
    texts: list[str], counts: ndarray, cased: bool, are_declared: bool = False
) -> dict[str, int]:
    """Merge the spellings of each level, and count its rows.

    Args:
        texts: The column's different texts.
        counts: The number of rows that hold each text.
        cased: Whether letter case always tells levels apart.
        are_declared: Whether the format lists the levels, so that no text means a missing value.

    Returns:
        The rows of each level, the commonest first, under the level's most frequent spelling.
    """
    spellings_by_key = defaultdict[str, Counter[str]](Counter)
    for text, count in sorted(zip(texts, counts.tolist(), strict=True)):
        spellings_by_key[_level_key(text)][" ".join(text.split())] += count
    usual_spellings = {
        key: spellings.most_common(1)[0][0] for key, spellings in spellings_by_key.items()
    }

    levels = Counter[str]()
    missing_keys = {""} if are_declared else _missing_keys(usual_spellings)
    for key in sorted(spellings_by_key.keys() - missing_keys):
        spellings = spellings_by_key[key]
        if _case_matters(key, spellings, cased):
            levels.update(spellings)
        else:
            levels[usual_spellings[key]] += spellings.total()
    return dict(levels.most_common())


def _level_key(text: str, cased: bool = False) -> str:
    """Return the form that all spellings of one level share."""
    key = " ".join(unicodedata.normalize("NFKC", text).split())
    whole_number = _WHOLE_NUMBER.fullmatch(key)
    if whole_number:
        return whole_number[1]
    if cased:
        return key
    return key.casefold()


def _missing_keys(usual_spellings: dict[str, str]) -> set[str]:
    """Return the keys that mean a missing value in a category with these keys and spellings."""
    missing = set(parsing.MISSING)
    missing.discard("none")  # Among words, "none" is an answer.
    if "+" in usual_spellings:
        missing.discard("-")

    # Among codes in capitals, NA may be Namibia or North America.
    codes = (text for key, text in usual_spellings.items() if key == "na" or key not in missing)
    if all(code.isupper() for code in codes):
        missing.discard("na")
    return missing


def _case_matters(key: str, spellings: Counter[str], cased: bool) -> bool:
    """Whether spellings that differ only in letter case are separate levels.

    They are if ``cased``, or if several are common, as AA, Aa and aa may be. The ordinary ways to
    write one word, such as red, Red and RED, stay one level however common they are.
    """
    if len({_level_key(text, cased=True) for text in spellings}) < 2:
        return False
    if cased:
        return True

    fewest_rows = max(_COMMON_SPELLING_ROWS, spellings.total() / _COMMON_SPELLING_ONE_IN)
    common = {text for text, count in spellings.items() if count >= fewest_rows}
    ordinary = {key, key.upper(), key.title(), key.capitalize()}
    is_one_word = len(set(key)) > 1 and common <= ordinary
    return len(common) > 1 and not is_one_word


class EncodedLevels(NamedTuple):
    """A category's cells as numbers."""

    codes: ndarray
    """For each row, the position of its level; NaN if it is missing, or ``UNSEEN``."""
    unseen: dict[int, str]
    """By row, the text of the cells that match no level."""


def encode_levels(cells: Cells, levels: tuple[str, ...]) -> EncodedLevels:
    """Match each of ``cells`` with one of the ``levels`` that training found."""
    column = parsing.distinct(cells)
    texts = column.texts.to_pylist()
    lookup = _lookup_for(levels)
    codes = np.array([lookup.code_of(text) for text in texts], float)[column.inverse]

    unseen_rows = np.flatnonzero(codes == UNSEEN).tolist()
    return EncodedLevels(codes, unseen={row: texts[column.inverse[row]] for row in unseen_rows})


class _LevelLookup(NamedTuple):
    """The codes of a category's levels, by their keys with and without letter case."""

    cased: dict[str, int]
    caseless: dict[str, float]

    def code_of(self, text: str) -> float:
        """Prefer the level with the same letter case to one that differs in it."""
        caseless_code = self.caseless.get(_level_key(text), UNSEEN)
        return self.cased.get(_level_key(text, cased=True), caseless_code)


@lru_cache(maxsize=256)
def _lookup_for(levels: tuple[str, ...]) -> _LevelLookup:
    """Index the levels. Those that differ only in letter case get no caseless entry."""
    cased = {_level_key(level, cased=True): code for code, level in enumerate(levels)}

    keys = list(map(_level_key, levels))
    key_counts = Counter(keys)
    caseless = dict.fromkeys(parsing.MISSING, np.nan)
    caseless |= {key: code for code, key in enumerate(keys) if key_counts[key] == 1}
    return _LevelLookup(cased, caseless)
