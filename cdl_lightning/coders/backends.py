"""OMP on the back end that is asked for; and as torch operators, for compiling and exporting."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import require_finite
from cdl_lightning.coders.base import support_gradients
from cdl_lightning.kernels.omp_torch import Rules, recode_negative


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules, backend: str) -> Codes:
    if backend == "auto":
        backend = "numba" if x.is_cpu else "torch"
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend='numba' runs on the CPU, but the signals are on {x.device}")
    x, atoms, mask = x.contiguous(), atoms.contiguous(), None if mask is None else mask.contiguous()
    indices, values = module_of(backend).omp(x, atoms, mask, rules)
    codes = Codes(indices, values, len(atoms))
    if not rules.signed:
        recode_negative(x, atoms, mask, rules, codes)
    return codes


@functools.cache
def module_of(backend: str) -> Any:
    name = "cpu" if backend == "numba" else backend
    return importlib.import_module(f"cdl_lightning.kernels.omp_{name}")


@torch.library.custom_op("cdl_lightning::omp", mutates_args=())
def traced_omp(
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    sparsity: int,
    tolerance: float | None,
    signed: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    x, atoms = x.detach(), atoms.detach()
    require_finite(x)
    with torch.autocast(x.device.type, enabled=False):
        codes = omp(x, atoms, mask, Rules(sparsity, tolerance, signed), backend)
    return codes.indices, codes.values


@torch.library.custom_op("cdl_lightning::support_gradients", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, atoms: Tensor, mask: Tensor | None, indices: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    return support_gradients(grad.contiguous(), x, atoms, mask, indices, values)


def _omp_shapes(x: Tensor, atoms: Tensor, mask: Any, sparsity: int, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape[0], sparsity, dtype=torch.long), x.new_empty(x.shape[0], sparsity)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)


def _backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors), *[None] * 5


traced_omp.register_fake(_omp_shapes)
traced_omp.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(
    lambda _, x, atoms, *rest: (x.new_empty(x.shape), x.new_empty(atoms.shape))
)
