"""Two things in a table that are no measurements: identifiers, and the codes of faults."""

import re
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from cdl_lightning.data.fault_codes import is_customary_code
from cdl_lightning.data.schema import ID_NAME, UNSEEN, Schema

# Such as "name", "customer_name" and "userName".
_NAME_OF_NAMES = re.compile(r"(?i:(^|[\W_])name$)|[a-z]Name$")
# Such as "account_no" and "zip code".
_NAME_OF_CODES = re.compile(r"(?i)(^|[\W_])(no|nr|number|code|key)$")
# A column that is called an id or a name is a mere category unless it has more values than this.
_MOST_CATEGORY_LEVELS = 12
# Two columns that spell the same things identify them, whatever they are called, above this.
_MOST_UNNAMED_LEVELS = 64
# Two columns spell the same things if each has this share of the number of their combinations.
_MIN_ALIAS_SHARE = 0.8

# A fault's code occurs at least so often, in a column that has so many other values.
_MIN_CODE_COUNT = 5
_MIN_OTHER_VALUES = 10
# It is so many standard deviations of the other values from the nearest, in under this share of
# the rows. A commoner value is a state, such as a machine that is off.
_MIN_CODE_DISTANCE = 10
_MAX_CODE_SHARE = 0.2
# For a customary code a smaller distance will do, in up to half of the rows.
_MIN_CUSTOMARY_DISTANCE = 1
_MAX_CUSTOMARY_SHARE = 0.5
# So many of the other values at either end may be wild, and are not counted in the distance.
_WILD_SHARE = 0.002


def find_identifiers(raw: ndarray, schema: Schema) -> tuple[int, ...]:
    """The columns that say who or what a row is about, such as a customer's id and name."""
    if schema.columns is None:
        return ()
    n_values = {
        place: len(np.unique(raw[:, place]))
        for place, column in enumerate(schema.sources)
        if column.kind in ("category", "number") and not (raw[:, place] % 1 > 0).any()
    }
    candidates = [place for place, count in n_values.items() if count > _MOST_CATEGORY_LEVELS]

    identifiers: set[int] = set()
    for place in candidates:
        name = schema.columns[place]
        is_named = ID_NAME.search(name) or _NAME_OF_NAMES.search(name)
        has_many_levels = place in schema.categories and n_values[place] > _MOST_UNNAMED_LEVELS
        if is_named or has_many_levels:
            aliases = _aliases_of(place, candidates, raw, schema)
            if is_named or aliases:
                identifiers.update([place, *aliases])
    return tuple(sorted(identifiers))


def _aliases_of(place: int, candidates: list[int], raw: ndarray, schema: Schema) -> list[int]:
    """The other candidates that spell the same things as the column at ``place``."""
    others = [other for other in candidates if other != place and _may_be_alias(schema, other)]
    return [other for other in others if _are_aliases(raw[:, [place, other]])]


def _may_be_alias(schema: Schema, place: int) -> bool:
    """A number that an id determines, such as a price, is a measurement unless named as a code."""
    name = schema.title_of(place)
    return place in schema.categories or bool(ID_NAME.search(name) or _NAME_OF_CODES.search(name))


def _are_aliases(pairs: ndarray) -> bool:
    """Whether these two columns nearly determine each other, and not just by being unique."""
    pairs = pairs[(~np.isnan(pairs) & (pairs != UNSEEN)).all(1)]
    first, second = (np.unique(values, return_inverse=True)[1] for values in pairs.T)
    n_combinations = len(np.unique(first * len(pairs) + second))
    if not 0 < n_combinations <= len(pairs) / 2:
        return False
    return bool(min(first.max(), second.max()) + 1 >= _MIN_ALIAS_SHARE * n_combinations)


def find_fault_codes(raw: ndarray, schema: Schema, is_clean: bool) -> tuple[tuple[int, float], ...]:
    """The column and the value of each code, such as -999, that a sensor writes when it fails.

    Rows that are said to be clean have only the customary codes.
    """
    codes = []
    for place in range(raw.shape[1]):
        if schema.table is None or schema.sources[place].kind == "number":
            values = raw[:, place]
            codes += [(place, code) for code in _codes_in(values[~np.isnan(values)], is_clean)]
    return tuple(codes)


def _codes_in(values: ndarray, is_clean: bool) -> Iterator[float]:
    """The values that are repeated at an end of the column, far from all the others."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MIN_OTHER_VALUES:
        return
    repeated = distinct[counts >= _MIN_CODE_COUNT]
    ends = set(repeated[:1].tolist() + repeated[-1:].tolist())
    customary = set(repeated[is_customary_code(repeated)].tolist())
    for code in sorted(customary if is_clean else customary | ends):
        others = values[~np.isin(values, [code, *customary])]
        if not len(others):
            continue
        low, high = np.quantile(others, [_WILD_SHARE, 1 - _WILD_SHARE])
        spread = max(others.clip(low, high).std(), 1e-300)
        distance = max(low - code, code - high) / spread
        share = np.mean(values == code)
        if code in customary:
            if distance > _MIN_CUSTOMARY_DISTANCE and share < _MAX_CUSTOMARY_SHARE:
                yield code
        elif distance > _MIN_CODE_DISTANCE and share < _MAX_CODE_SHARE and high > low:
            yield code
