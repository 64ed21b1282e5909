"""Every class's code and residual of a batch at once, for training on them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cdl_lightning.coders import OMP, Coder, code_with


def stacked(atoms: Tensor, owners: tuple[Tensor, ...]) -> Tensor:
    """(classes, atoms, features), with zero atoms after those of a class that has fewer."""
    numbers = pad_sequence(list(owners), batch_first=True, padding_value=len(atoms))
    return torch.cat([atoms, atoms.new_zeros(1, atoms.shape[1])])[numbers.to(atoms.device)]


def class_energies(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> Tensor:
    """Squared residuals (rows, classes) on ``stacked`` atoms, differentiable in those.

    The codes are held fixed, as at a least-squares solution no gradient flows through them.
    """
    if (
        mask is None
        and type(coder) is OMP
        and coder.sparsity
        and coder == OMP(coder.sparsity, None, coder.backend)
    ):
        products, gram = (atoms.flatten(0, 1) @ x.T).unflatten(0, atoms.shape[:2]), atoms @ atoms.mT
        z = _omp(products.detach().mT.contiguous(), gram.detach(), coder.sparsity)
        return x.square().sum(1, keepdim=True) + (z * (z @ gram - 2 * products.mT)).sum(2).T
    energies = []
    for own in (own[own.detach().any(1)] for own in atoms):
        with torch.no_grad():
            codes = code_with(coder, x, own.detach(), mask)
        left = x - codes.decode(own)
        energies.append((left if mask is None else left * mask).square().sum(1))
    return torch.stack(energies, 1)


def _omp(products: Tensor, gram: Tensor, sparsity: int) -> Tensor:
    """Dense codes (classes, rows, atoms). A call of the kernel for each class would cost more."""
    classes = torch.arange(len(gram), device=gram.device)[:, None]
    # For each new orthonormal direction: its products with the atoms, and its sum of atoms.
    directions: list[tuple[Tensor, Tensor]] = []
    z, left = torch.zeros_like(products), products
    for _ in range(min(sparsity, gram.shape[1])):
        best = left.abs().max(2, keepdim=True).indices
        overlaps, mixture = gram[classes, best[..., 0]], torch.zeros_like(z).scatter_(2, best, 1)
        for earlier, earlier_mixture in directions:
            along = earlier.gather(2, best)
            overlaps.addcmul_(along, earlier, value=-1)
            mixture.addcmul_(along, earlier_mixture, value=-1)
        square = overlaps.gather(2, best)
        scale = torch.where(square > 1e-5, square.rsqrt(), 0)
        directions.append((overlaps.mul_(scale), mixture.mul_(scale)))
        step = left.gather(2, best) * scale
        z.addcmul_(step, mixture)
        left = left.addcmul(step, overlaps, value=-1)
    return z
