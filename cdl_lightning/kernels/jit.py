"""The decorators that compile the CPU's kernels, and the cache of their machine code."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numba
from numba import types
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import overload, register_jitable

Function = Callable[..., object]
SameFunction = TypeVar("SameFunction", bound=Function)

_OPTIONS = {
    "nogil": True,
    # Sums may be reordered, so that they vectorise. Infinity and NaN keep their meaning.
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    # Kernels allocate nothing, so they need not count references, which is slow to run and compile.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


def kernel(function: Function, **options: object) -> Dispatcher:
    """Make an entry point that Python may call. It is compiled on first use, and cached on disk."""
    compiled = numba.njit(**_OPTIONS | options)(function)
    with suppress(RuntimeError):  # Neither the install folder nor the user's cache can be written.
        compiled._cache = _KernelCache(function)
    return compiled


def scalar_kernel(function: Function) -> Dispatcher:
    """Make a kernel whose sums keep their order, and so are not vectorised.

    This suits sums of table look-ups, because gathers are slower than plain loads.
    """
    return kernel(function, fastmath={"contract"})


def allocating_kernel(function: Function) -> Dispatcher:
    """Make a kernel that may create arrays."""
    return kernel(function, _nrt=True)


def loop(function: Function) -> Dispatcher:
    """Make a part of a kernel. It is compiled once for each signature, and LLVM inlines it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Function) -> Dispatcher:
    """Make a part of a kernel that numba pastes into its caller before it infers any type.

    It is never compiled by itself. That takes less time than ``loop`` if there is one caller.
    """
    return numba.njit(inline="always", no_cpython_wrapper=True, **_OPTIONS)(function)


def jitable(function: SameFunction) -> SameFunction:
    """Let an allocating kernel call this function, which stays plain Python for other callers."""
    return register_jitable(function)


def by_class(versions: Mapping[type, Function]) -> Function:
    """Make a part of a kernel with a version for each class of its first argument, a NamedTuple.

    The version is chosen at compile time. All versions must name their arguments alike.
    """

    def dispatch(*arguments: object) -> object:
        return versions[type(arguments[0])](*arguments)

    @overload(dispatch, jit_options=_OPTIONS, strict=False)
    def choose_version(*argument_types: types.Type) -> Function:
        return versions[argument_types[0].instance_class]

    return dispatch


class _KernelCache(FunctionCache):
    """A cache on disk that is renewed when any file of this folder changes.

    Numba checks a cache against the kernel's own file alone, but a kernel includes loops from other
    files. If the cache is damaged or cannot be written, the kernel is simply compiled again.
    """

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp=_source_digest()
        )

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A truncated pickle can raise nearly anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Signature, compiled: CompileResult) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
