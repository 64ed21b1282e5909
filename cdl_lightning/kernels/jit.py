"""The compiler settings that every CPU kernel shares."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy
from numba.core.caching import FunctionCache

Arrays = tuple[numpy.ndarray, ...]
# Sums may be reordered, so that they vectorise; infinity and NaN keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Kernels allocate nothing, so they need not count references, which is slow to run and to compile.
_OPTIONS |= {"_nrt": False, "no_cfunc_wrapper": True}


class _ForgivingCache(FunctionCache):
    """A cache only saves time: if its files are damaged or cannot be written, compile again."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # A cut-off pickle can raise nearly anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):
            super().save_overload(*entry)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """An entry point: compiled on first use, and cached on disk."""
    compiled = numba.njit(**_OPTIONS | options)(function)
    with suppress(RuntimeError):  # Neither the install folder nor the user's cache can be written.
        compiled._cache = _ForgivingCache(function)
    return compiled


def scalar_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its sums keep their order, so they do not vectorise: gathers are slower than plain loads."""
    return kernel(function, fastmath={"contract"})


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
