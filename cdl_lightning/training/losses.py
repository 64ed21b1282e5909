"""The losses of pretraining."""

from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, summing_by_atom
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.batches import Pairs
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.pretraining import Pretraining


def simcdl_loss(
    codes: Codes,
    pairs: Pairs,
    layer: DictionaryLayer,
    settings: Pretraining,
    negatives: Negatives | None = None,
    ranks: Ranks = ALONE,
) -> Tensor:
    """``contrastive * NT-Xent + reconstruction * relative squared error`` of the views' codes."""
    terms, temperature = [], settings.temperature
    with torch.autocast(pairs.views.device.type, enabled=False):
        if settings.contrastive:
            unit = unit_codes(codes)
            if ranks.size == 1 and negatives is None:
                loss = sparse_contrast(unit, temperature)
            else:
                loss = contrast_across(ranks, dense := unit.to_dense(), temperature)
            if negatives is not None:
                coder = settings.coder(layer)
                memory = negatives(layer, pairs, dense, ranks.gather, temperature, coder)
                loss = (loss + memory) / 2
            if pairs.is_embedded:  # Codes that share no atom give an encoder no gradient.
                loss = loss + contrast_across(ranks, unit_rows(pairs.views.to(loss)), temperature)
            terms.append(settings.contrastive * loss)
        if settings.reconstruction:
            error = reconstruction_loss(pairs.views, pairs.mask, codes, layer.atoms)
            terms.append(settings.reconstruction * error)
        return torch.stack(terms).sum()


def nt_xent(z1: Tensor, z2: Tensor, temperature: float = 0.5) -> Tensor:
    """NT-Xent: the mean over all views i of ``-log softmax_k(cos(i, k) / temperature)[j]``.

    Row i of ``z1`` and of ``z2`` are two views of one sample; j is the other view of i, and k
    runs over every view but i. An all-zero code has cosine 0 with everything, and no gradient.

    >>> round(float(nt_xent(torch.eye(2), torch.eye(2), temperature=1.0)), 4)
    0.5514
    """
    if z1.ndim != 2 or z1.shape != z2.shape:
        shapes = f"{tuple(z1.shape)} and {tuple(z2.shape)}"
        raise ValueError(f"z1 and z2 must be matrices of one shape, got {shapes}")
    if len(z1) < 2:
        raise ValueError(f"NT-Xent needs at least 2 rows to contrast, got {len(z1)}")
    temperature = checks.positive("temperature", temperature)
    with torch.autocast(z1.device.type, enabled=False):
        views = unit_rows(torch.cat([z1, z2]).to(working_dtype(z1.dtype)))
        return contrast(views @ views.T, temperature)


def contrast(
    cosines: Tensor, temperature: float, first: int = 0, reduction: str = "mean"
) -> Tensor:
    """NT-Xent from the cosines of 2K views (rows) with all candidates (columns).

    The views themselves are the columns from ``first`` on; a view's partner is K rows away.
    """
    own = torch.arange(len(cosines), device=cosines.device) + first
    logits = cosines / temperature
    logits.diagonal(first).fill_(-torch.inf)
    return torch.nn.functional.cross_entropy(logits, own.roll(len(own) // 2), reduction=reduction)


def contrast_across(ranks: Ranks, unit: Tensor, temperature: float) -> Tensor:
    """NT-Xent of this rank's unit views, with the views of all ranks as negatives."""
    return contrast(unit @ ranks.gather(unit).T, temperature, first=ranks.index * len(unit))


def unit_codes(codes: Codes) -> Codes:
    values = unit_rows(codes.values.to(working_dtype(codes.values.dtype)))
    return Codes(codes.indices, values, codes.n_atoms)


def sparse_contrast(codes: Codes, temperature: float) -> Tensor:
    """``contrast`` of unit codes with each other, by sparse products unless they are wide."""
    if codes.values.shape[1] > max(32, codes.n_atoms / 8):
        return contrast((dense := codes.to_dense()) @ dense.T, temperature)
    return _SparseContrast.apply(codes.values, codes.indices, codes.n_atoms, temperature)


class _SparseContrast(torch.autograd.Function):
    """With P the softmax less the positives, the dense codes' gradient is ``(P + P') Z / nT``."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, indices: Tensor, n_atoms: int, temperature: float
    ) -> Tensor:
        columns = values.new_zeros(n_atoms, len(values)).scatter_add_(0, indices.T, values.T)
        logits = Codes(indices, values / temperature, n_atoms).decode(columns)
        logits.diagonal().fill_(-torch.inf)
        own = torch.arange(len(values), device=values.device)
        logs, positives = logits.log_softmax(1), (own, own.roll(len(own) // 2))
        ctx.save_for_backward(values, indices, logs, *positives)
        ctx.n_atoms, ctx.scale = n_atoms, 1 / (temperature * len(values))
        return -logs[positives].mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, indices, logs, *positives = ctx.saved_tensors
        shares = logs.exp()
        shares[tuple(positives)] -= 1
        by_atom = summing_by_atom(indices, ctx.n_atoms)(values, shares + shares.T.contiguous())
        return by_atom.T.gather(1, indices) * (grad * ctx.scale), None, None, None


def reconstruction_loss(x: Tensor, mask: Tensor | None, codes: Codes, atoms: Tensor) -> Tensor:
    """The mean over the rows of ``||x - z D||^2 / ||x||^2``, on the visible entries.

    At a least-squares code the gradient through z vanishes, so z is held fixed and none is solved.
    """
    x = x.to(working_dtype(atoms.dtype))
    left = x - Codes(codes.indices, codes.values.detach(), codes.n_atoms).decode(atoms.to(x))
    if mask is not None:
        x, left = x * mask, left * mask
    energy = x.square().sum(1)
    return (left.square().sum(1) * torch.where(energy > 0, 1 / energy, 0)).mean()
