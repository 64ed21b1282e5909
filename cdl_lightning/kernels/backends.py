"""OMP on the back end that is asked for. Each is imported when it is first needed."""

import functools
import importlib
from typing import Any

from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.kernels.active_set import recode_negative


def omp(
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    sparsity: int,
    tolerance: float | None,
    signed: bool,
    backend: str,
) -> Codes:
    if backend == "auto":
        backend = "numba" if x.is_cpu else "torch"
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend='numba' runs on the CPU, but the signals are on {x.device}")
    x, atoms, mask = x.contiguous(), atoms.contiguous(), None if mask is None else mask.contiguous()
    indices, values = module_of(backend).omp(x, atoms, mask, sparsity, tolerance, signed)
    codes = Codes(indices, values, len(atoms))
    if not signed:
        recode_negative(x, atoms, mask, tolerance, codes)
    return codes


@functools.cache
def module_of(backend: str) -> Any:
    return importlib.import_module(f"{__package__}.omp_{'cpu' if backend == 'numba' else backend}")
