"""The compiler settings that every CPU kernel shares."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import overload, register_jitable

Arrays = tuple[numpy.ndarray, ...]
# Sums may be reordered, so that they vectorise; infinity and NaN keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Kernels allocate nothing, so they need not count references, which is slow to run and to compile.
_OPTIONS |= {"_nrt": False, "no_cfunc_wrapper": True}


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _KernelCache(FunctionCache):
    """A cache only saves time: if its files are damaged or cannot be written, compile again.

    Numba checks a cache against the kernel's own file, but a kernel includes the loops of others.
    So this one is stamped with the source of the whole folder.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp=_source_digest()
        )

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
        compiled._cache = _KernelCache(function)
    return compiled


def scalar_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its sums keep their order, so they do not vectorise: gathers are slower than plain loads."""
    return kernel(function, fastmath={"contract"})


def allocating_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """One that may make arrays."""
    return kernel(function, _nrt=True)


def shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function that an allocating kernel may call too."""
    return register_jitable(function)


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def by_class(versions: Mapping[type, Any]) -> Callable[..., Any]:
    """A loop with a version for each class of its first argument, which is a NamedTuple.

    The version is chosen at compile time. All must have the same names for their arguments.
    """

    def dispatch(*arguments: Any) -> Any:
        return versions[type(arguments[0])](*arguments)

    @overload(dispatch, jit_options=_OPTIONS, strict=False)
    def choose(*arguments: Any) -> Callable[..., Any]:
        return versions[arguments[0].instance_class]

    return dispatch
