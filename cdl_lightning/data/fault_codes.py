"""The values, such as -9999, that recorders write by custom where they have no measurement."""

import numpy as np
from numpy import ndarray

# A run of nines may have any of these fractions. From three nines on, it may have either sign.
_FRACTIONS = ("", ".9", ".99", ".999", ".9999")
_MOST_NINES = 10
_LIMITS_OF_16_BITS = (32767, -32767, -32768, 65535, -65535)


def _all_codes() -> ndarray:
    """Each code, and also what float32 makes of it, unless that is a round power of ten."""
    wholes = ["-99"]
    wholes += [sign + "9" * count for sign in "+-" for count in range(3, _MOST_NINES + 1)]
    nines = np.array([float(whole + fraction) for whole in wholes for fraction in _FRACTIONS])
    in_float32 = nines.astype(np.float32).astype(np.float64)
    return np.concatenate([nines, in_float32[in_float32 % 10 != 0], _LIMITS_OF_16_BITS])


_CODES = _all_codes()


def is_customary_code(values: ndarray) -> ndarray:
    """True at each value that is a fault's code by custom. It may still be a measurement.

    >>> is_customary_code(np.float32([-99, 99, 999.9, 1000, -32768])).tolist()
    [True, False, True, False, True]
    """
    return np.isin(values, _CODES)
