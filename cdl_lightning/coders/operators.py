"""OMP and its gradient as torch operators, for ``torch.compile`` and ``torch.export``."""

from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base.tensors import require_finite
from cdl_lightning.coders.base import support_gradients
from cdl_lightning.kernels import backends


@torch.library.custom_op("cdl_lightning::omp", mutates_args=())
def omp(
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
        codes = backends.omp(x, atoms, mask, sparsity, tolerance, signed, backend)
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


omp.register_fake(_omp_shapes)
omp.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(
    lambda _, x, atoms, *rest: (x.new_empty(x.shape), x.new_empty(atoms.shape))
)
