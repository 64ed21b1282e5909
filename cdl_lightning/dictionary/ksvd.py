"""K-SVD: one iteration, and passes of it over groups of atoms, mini-batches and processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.labels import row_numbers
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import residual
from cdl_lightning.dictionary.penalties import Penalty

_EXACT_ROUNDS = 2000


class Sweep(NamedTuple):
    atoms: Tensor
    energies: Tensor
    """Each atom's sum of squared coefficients: 0 where no row used it."""
    errors: Tensor
    """Each row's squared residual after the sweep."""
    error_before: float
    """Their sum before it: the error of the atoms as they came."""


@torch.no_grad()
def ksvd_step(
    x: Tensor,
    atoms: Tensor,
    coder: Coder,
    mask: Tensor | None = None,
    *,
    exact: bool = False,
    inertia: Tensor | None = None,
    push: Tensor | None = None,
) -> Sweep:
    """Code ``x`` (zero where hidden) on its device, then update every atom on the CPU.

    Args:
        exact: Take each atom's first singular pair, instead of AK-SVD's one step towards it.
        inertia: For mini-batches: the energy with which earlier ones hold each atom in place.
        push: A penalty's gradient, taken from each refitted atom before it is normalised.
    """
    from cdl_lightning.kernels import ksvd

    codes: Codes = code_with(coder, x, atoms, mask)
    residual = codes.decode(atoms).neg_().add_(x)
    residual = (residual if mask is None else residual.mul_(mask)).cpu()
    before = float(torch.linalg.vector_norm(residual, dim=1).double().square().sum())
    new = atoms.cpu().contiguous().clone()
    values = codes.values.cpu().flatten().numpy().copy()
    starts, slots = np.zeros(len(new) + 2, np.int64), np.empty(len(values), np.int64)
    ksvd.slots_by_atom(codes.indices.cpu().flatten().numpy(), values, starts, slots)
    energies = np.zeros(len(new))
    ksvd.sweep(
        new.numpy(),
        residual.numpy(),
        None if mask is None else mask.to(new).contiguous().numpy(),
        values,
        starts,
        slots,
        np.zeros(len(new)) if inertia is None else inertia.cpu().double().numpy(),
        None if push is None else push.to(new).contiguous().numpy(),
        _EXACT_ROUNDS if exact else 1,
        (10 * torch.finfo(new.dtype).eps) ** 2,
        np.empty((4, new.shape[1]), values.dtype),
        np.empty_like(values),
        energies,
    )
    errors = torch.linalg.vector_norm(residual, dim=1).double().square()
    return Sweep(new.to(x.device), torch.from_numpy(energies), errors, before)


def refill(atoms: Tensor, unused: Tensor, x: Tensor, errors: Tensor) -> Tensor:
    """Replace the ``unused`` atoms by the worst-fitted rows, each by a different one.

    With more unused atoms than rows the rows repeat: a class must not keep foreign atoms.
    """
    n_unused = int(unused.sum())
    if not n_unused:
        return atoms
    candidates = x.any(1).cpu().nonzero()[:, 0]
    if not len(candidates):
        return atoms
    worst = candidates[errors[candidates].topk(min(n_unused, len(candidates))).indices]
    rows = unit_rows(x[worst[torch.arange(n_unused) % len(worst)]])
    return atoms.index_put((unused.to(atoms.device),), rows)


# A full pass holds its rows and their residuals; past this many numbers it goes by mini-batches.
_FULL_PASS_ELEMENTS = 2**24
# After t mini-batches, about the last t / _FORGETTING of them still hold the atoms in place.
_FORGETTING = 20
# An atom is refilled once this many rows for each atom have passed without using it.
_PATIENCE = 32


def mini_batch_size(n_atoms: int) -> int:
    return max(1024, 4 * n_atoms)


@dataclass
class Refinement:
    """The settings that ``KSVDRefinement`` documents; and whether to ``refill`` unused atoms."""

    n_iter: int = 10
    method: Literal["approximate", "exact"] = "approximate"
    batch_size: int | None = None
    penalty: Penalty | None = None
    trim: float = 0.0
    refill: bool = True

    def __post_init__(self) -> None:
        checks.whole("n_iter", self.n_iter, least=0)
        checks.one_of("method", self.method, "approximate", "exact")
        checks.within("trim", self.trim, below=1)
        if self.batch_size is not None:
            checks.whole("batch_size", self.batch_size)


def refine(
    atoms: Tensor,
    coder: Coder,
    groups: Sequence[tuple[Tensor, Rows]],
    settings: Refinement,
    seed: int = 0,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Tensor, float]]:
    """After each pass, yield the atoms and the relative error with which it coded the rows.

    ``groups`` pairs the numbers of some atoms with the rows to fit them on. Several groups are
    dealt out among the ranks; a single group's rows are.
    """
    alone = len(groups) == 1
    mine = range(len(groups)) if alone else range(ranks.index, len(groups), ranks.size)
    fits = {g: _Fit(groups[g][1], coder, settings, ranks if alone else ALONE) for g in mine}
    for iteration in range(settings.n_iter):
        new, sums = torch.zeros_like(atoms), torch.zeros(2, dtype=torch.float64)
        for g, fit in fits.items():
            own = groups[g][0].to(atoms.device)
            others = None
            if settings.penalty is not None and not alone:
                others = atoms[atoms.new_ones(len(atoms), dtype=torch.bool).index_fill_(0, own, 0)]
            new[own], part = fit.run_pass(atoms[own], others, seed, iteration, g)
            sums += part
        atoms, sums = new if alone else ranks.sum(new), ranks.sum(sums)
        yield atoms, float((sums[0] / sums[1].clamp_min(1e-300)).sqrt())


class _Fit:
    """One group's rows, and what its atoms remember of earlier mini-batches."""

    def __init__(self, rows: Rows, coder: Coder, settings: Refinement, ranks: Ranks) -> None:
        self.rows, self.coder, self.settings, self.ranks = rows, coder, settings, ranks
        self.inertia, self.n_steps = torch.zeros(1, dtype=torch.float64), 0
        self.idle_rows = torch.zeros(1, dtype=torch.long)

    def run_pass(
        self, atoms: Tensor, others: Tensor | None, seed: int, *position: int
    ) -> tuple[Tensor, Tensor]:
        """The new atoms, and this rank's sums of squared residuals and of squared rows."""
        n_rows, size = len(self.rows), self.settings.batch_size
        if size is None and n_rows * atoms.shape[1] > _FULL_PASS_ELEMENTS:
            size = mini_batch_size(len(atoms))
        n_batches = max(1, round(n_rows / max(size or n_rows, 1)))
        rows = self.rows
        if self.settings.refill and not self.n_steps and n_rows <= len(atoms):
            # An atom for each row is the exact optimum, which sweeps would only approach.
            every = torch.ones(len(atoms), dtype=torch.bool)
            atoms = refill(atoms, every, rows.load(atoms)[0], -torch.arange(n_rows))
        if n_batches > 1:
            rows = rows[numpy_stream(seed, "refinement", *position).permutation(n_rows)]
        sums = torch.zeros(2, dtype=torch.float64)
        for index in np.array_split(row_numbers(n_rows), n_batches) if n_rows else ():
            push = None
            if self.settings.penalty is not None:
                generator = torch_stream(seed, "penalty", *position, self.n_steps)
                push = self.settings.penalty.push(
                    atoms, atoms if others is None else others, generator
                )
            batch = rows[index[self.ranks.share(len(index))]]
            x, mask = batch.load(atoms)
            if (
                batch.all_weights is not None
            ):  # This multiplies a row's squared error by its weight.
                x = x * torch.from_numpy(batch.weights).to(x).sqrt()[:, None]
            x, mask = self._trimmed(x, mask, atoms)
            atoms, error = self._update(x, mask, atoms, push, len(index), n_batches > 1)
            sums += sums.new_tensor([error, float(torch.linalg.vector_norm(x)) ** 2])
        return atoms, sums

    def _update(
        self,
        x: Tensor,
        mask: Tensor | None,
        atoms: Tensor,
        push: Tensor | None,
        n_rows: int,
        partial: bool,
    ) -> tuple[Tensor, float]:
        self.n_steps += 1
        kept = (1 - 1 / self.n_steps) ** _FORGETTING if partial else 0
        inertia = (self.inertia * kept).expand(len(atoms))
        exact, held = self.settings.method == "exact", inertia / self.ranks.size
        atoms, energies, errors, before = ksvd_step(
            x, atoms, self.coder, mask, exact=exact, inertia=held, push=push
        )
        if self.ranks.size > 1:  # Each rank's atom counts by the energy that stands behind it.
            weights = (energies + held + 1e-100)[:, None]
            pooled = self.ranks.sum(torch.cat([weights * atoms.cpu(), energies[:, None]], 1))
            atoms, energies = unit_rows(pooled[:, :-1]).to(atoms), pooled[:, -1]
        self.inertia = inertia + energies
        self.idle_rows = (self.idle_rows + n_rows) * (energies == 0)
        unused = self.idle_rows >= min(len(self.rows), _PATIENCE * len(atoms) if partial else 1)
        if self.settings.refill and unused.any():
            atoms = self.ranks.first(refill(atoms, unused, x, errors))
            self.inertia[unused], self.idle_rows[unused] = 0, 0
        return atoms, before

    def _trimmed(
        self, x: Tensor, mask: Tensor | None, atoms: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        n_dropped = int(self.settings.trim * len(x))
        if not n_dropped:
            return x, mask
        errors = residual(x, mask, atoms, self.coder).norm(dim=1)
        best = errors.argsort(stable=True)[:-n_dropped]
        return x[best], None if mask is None else mask[best]
