"""Checks of what users pass in. Each error names the value and what is allowed.

Numbers come back as plain Python numbers, since a checkpoint with a NumPy scalar would not load.
"""

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def whole(name: str, value: object, least: int = 1) -> int:
    """``value`` as an int, if it is a whole number of at least ``least``. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def positive(name: str, value: object) -> float:
    """``value`` as a float, if it is finite and above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def within(name: str, value: object, low: float = 0, below: float = math.inf) -> float:
    """``value`` as a float, if ``low <= value < below``."""
    if not isinstance(value, numbers.Real) or not low <= float(value) < below:
        upper_limit = f" and below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number of at least {low:g}{upper_limit}, got {value!r}")
    return float(value)


def one_of(name: str, value: T, *allowed: object) -> T:
    """``value``, if it equals one of the ``allowed`` values."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def warn(notes: Iterable[str]) -> None:
    """Give a program, as warnings, the notes that the command line would print."""
    for note in notes:
        warnings.warn(note, stacklevel=4)
