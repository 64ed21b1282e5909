"""The compiler settings that every CPU kernel shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered, so that they vectorise; infinity and NaN keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """An entry point: compiled on first use, and cached on disk."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install folder nor the user's cache can be written.
        return numba.njit(**_OPTIONS)(function)


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel. Inlining it spares the reference counting of its arrays."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(
        function
    )
