"""Checks of what users pass in. Each error names the value and what is allowed."""

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    """``value`` as a plain int, which a checkpoint can hold where a NumPy scalar would not load."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def within(name: str, value: Any, low: float = 0, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number of at least {low:g}{limit}, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def warn(notes: Iterable[str]) -> None:
    """Notes that the command prints reach a program as warnings."""
    for note in notes:
        warnings.warn(note, stacklevel=4)
