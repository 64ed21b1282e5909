"""K-SVD: one iteration, its mini-batch form, and passes over groups of atoms and processes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import refuse_infinity, unit_rows
from cdl_lightning.coders import Coder, Lasso, code_with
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
    before: Tensor
    """For the atoms as they came: the sums of the squared residuals and of ``|z|``."""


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
    positive: bool = False,
) -> Sweep:
    """Code ``x`` (zero where hidden) on its device, then update every atom on the CPU.

    Each update lowers ``||x - z D||``, or with a ``Lasso`` coder that coder's own objective.

    Args:
        exact: Take each atom's first singular pair, instead of AK-SVD's one step towards it.
        inertia: For mini-batches: the energy with which earlier ones hold each atom in place.
        push: A penalty's gradient, taken from each refitted atom before it is normalised.
        positive: Allow no negative entry in a refitted atom.
    """
    from cdl_lightning.kernels import ksvd

    codes, dead_zone = code_with(coder, x, atoms, mask), (0.0, 0.0)
    if isinstance(coder, Lasso):
        dead_zone = -math.inf if coder.non_negative else -coder.alpha, coder.alpha
    residual = codes.residual(x, mask, atoms).cpu()
    error = torch.linalg.vector_norm(residual, dim=1).double().square().sum()
    before = torch.stack([error, codes.values.abs().sum().to(error)])
    new = atoms.cpu().contiguous().clone()
    values = codes.values.cpu().flatten().numpy().copy()
    slots = np.flatnonzero(values)
    # NumPy sorts small integer types by radix.
    owners = codes.indices.cpu().flatten().numpy()[slots].astype(np.min_scalar_type(len(new)))
    starts = np.append(0, np.bincount(owners, minlength=len(new)).cumsum())
    energies, work = np.zeros(len(new)), np.empty((4, new.shape[1]), values.dtype)
    held = np.zeros(len(new)) if inertia is None else inertia.cpu().double().numpy()
    by_atom = new.numpy(), starts, slots[owners.argsort(kind="stable")], held, energies
    seen, pushed = (None if t is None else t.to(new).contiguous().numpy() for t in (mask, push))
    rounds, settled = _EXACT_ROUNDS if exact else 1, (10 * torch.finfo(new.dtype).eps) ** 2
    state = residual.numpy(), values, np.empty_like(values), work
    ksvd.sweep(state, by_atom, seen, pushed, (dead_zone, positive, rounds, settled))
    errors = torch.linalg.vector_norm(residual, dim=1).double().square()
    return Sweep(new.to(x.device), torch.from_numpy(energies), errors, before)


def objective(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> float:
    """The rows' mean of ``||x - z D||^2 / 2``, plus ``alpha ||z||_1`` if the coder is a Lasso."""
    codes, alpha = code_with(coder, x, atoms, mask), coder.alpha if isinstance(coder, Lasso) else 0
    left = codes.residual(x, mask, atoms)
    return float(left.double().square().sum() / 2 + alpha * codes.values.abs().sum()) / len(x)


def positive_part(atoms: Tensor) -> Tensor:
    """Unit atoms with no negative entry. One that is mostly negative changes its sign first."""
    return unit_rows(torch.where(atoms.sum(1, keepdim=True) < 0, -atoms, atoms).clamp_min(0))


def refill(atoms: Tensor, unused: Tensor, x: Tensor, errors: Tensor) -> Tensor:
    """Replace the ``unused`` atoms by the worst-fitted rows, each by a different one.

    With more unused atoms than rows the rows repeat: a class must not keep foreign atoms.
    """
    n_unused, candidates = int(unused.sum()), x.any(1).cpu().nonzero()[:, 0]
    if not n_unused or not len(candidates):
        return atoms
    worst = candidates[errors[candidates].topk(min(n_unused, len(candidates))).indices]
    rows = unit_rows(x[worst[torch.arange(n_unused) % len(worst)]])
    return atoms.index_put((unused.to(atoms.device),), rows)


# A full pass holds its rows and their residuals; past this many numbers it goes by mini-batches.
_FULL_PASS_ELEMENTS = 2**24
# Of t rows so far, about the last t / _FORGETTING still hold the atoms in place.
_FORGETTING = 20
# An atom is refilled once this many rows for each atom have passed without using it.
_PATIENCE = 32


def mini_batch_size(n_atoms: int) -> int:
    return max(1024, 4 * n_atoms)


@dataclass
class Refinement:
    """The settings that ``KSVDRefinement`` documents, and three more.

    Unused atoms are replaced if ``refill``, and ``positive`` ones have no negative entry.
    ``stops_early`` has the stage stop when the held-out rows' objective stops falling.
    """

    n_iter: int = 10
    method: Literal["approximate", "exact"] = "approximate"
    batch_size: int | None = None
    penalty: Penalty | None = None
    trim: float = 0.0
    refill: bool = True
    positive: bool = False
    stops_early: bool = False

    def __post_init__(self) -> None:
        checks.whole("n_iter", self.n_iter, least=0)
        checks.one_of("method", self.method, "approximate", "exact")
        checks.within("trim", self.trim, below=1)
        if self.batch_size is not None:
            checks.whole("batch_size", self.batch_size)


class MiniBatchKSVD:
    """K-SVD on one batch after another, and what the atoms remember of the earlier ones.

    Attributes:
        n_rows: The rows in a pass; a stream has no end.
        inertia: Each atom's sum of squared coefficients in earlier batches, which fades.
        idle_rows: For each atom, the rows that have passed since one used it.
    """

    def __init__(self, coder: Coder, settings: Refinement, ranks: Ranks = ALONE) -> None:
        self.coder, self.settings, self.ranks = coder, settings, ranks
        self.n_rows, self.rows_seen = math.inf, 0
        self.inertia, self.idle_rows = torch.zeros(1).double(), torch.zeros(1).long()

    def batch_size(self, atoms: Tensor) -> int:
        return self.settings.batch_size or mini_batch_size(len(atoms))

    def update(
        self, atoms: Tensor, x: Tensor, mask: Tensor | None, push: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The new atoms and ``Sweep.before``, given this rank's part of a batch."""
        settings, ranks = self.settings, self.ranks
        n_rows = int(ranks.sum(torch.tensor(len(x))))
        if n_dropped := int(settings.trim * len(x)):
            norms = residual(x, mask, atoms, self.coder).norm(dim=1)
            best = norms.argsort(stable=True)[:-n_dropped]
            x, mask = x[best], None if mask is None else mask[best]
        self.rows_seen += n_rows
        kept = (1 - n_rows / self.rows_seen) ** _FORGETTING if n_rows < self.n_rows else 0
        if self.n_rows == math.inf:  # After a small batch, earlier rows make up a full one.
            kept = max(kept, 1 - n_rows / self.batch_size(atoms))
        inertia = (self.inertia * kept).expand(len(atoms))
        held, atoms = inertia / ranks.size, positive_part(atoms) if settings.positive else atoms
        exact, positive = settings.method == "exact", settings.positive
        atoms, energies, errors, before = ksvd_step(
            x, atoms, self.coder, mask, exact=exact, inertia=held, push=push, positive=positive
        )
        if ranks.size > 1:  # Each rank's atom counts by the energy that stands behind it.
            weights = (energies + held + 1e-100)[:, None]
            pooled = ranks.sum(torch.cat([weights * atoms.cpu(), energies[:, None]], 1))
            atoms, energies = unit_rows(pooled[:, :-1]).to(atoms), pooled[:, -1]
        self.inertia = inertia + energies
        self.idle_rows = (self.idle_rows + n_rows) * (energies == 0)
        unused = self.idle_rows >= min(self.n_rows, _PATIENCE * len(atoms))
        if settings.refill and unused.any():
            atoms = ranks.first(refill(atoms, unused, x, errors))
            atoms = positive_part(atoms) if settings.positive else atoms
            self.inertia[unused], self.idle_rows[unused] = 0, 0
        return atoms, before

    @torch.no_grad()
    def learn(self, atoms: Tensor, rows: Rows) -> tuple[Tensor, dict[str, float]]:
        """The atoms after a stream's next rows, and scores of each row before it was learned."""
        n_rows, sums = int(self.ranks.sum(torch.tensor(len(rows)))), torch.zeros(3).double()
        for index in np.array_split(np.arange(len(rows)), n_rows // self.batch_size(atoms) or 1):
            refuse_infinity(rows[index].raw())
            x, mask = rows[index].load(atoms)
            if not self.rows_seen:  # So that a few first rows cannot overwrite trained atoms.
                share = 0.1 * self.batch_size(atoms) / n_rows / len(atoms)
                self.inertia = share * self.ranks.sum(x.square().sum().to(sums))
            atoms, before = self.update(atoms, x, mask)
            x = x if mask is None else x.masked_fill(~mask, torch.nan)
            sums += torch.cat([before, (x - x.nanmean(0)).square().nansum().to(before)[None]])
        error, l1, variance = self.ranks.sum(sums).tolist()
        unused = self.idle_rows >= min(self.rows_seen, self.batch_size(atoms))
        scores = {
            "explained_variance": 1 - error / variance if variance else 0.0,
            "unused_atoms": float(unused.double().mean()),
        }
        if isinstance(self.coder, Lasso):
            scores["lasso_objective"] = (error / 2 + self.coder.alpha * l1) / n_rows
        return atoms, scores

    def run_pass(
        self, atoms: Tensor, rows: Rows, others: Tensor | None, seed: int, *position: int
    ) -> tuple[Tensor, Tensor]:
        """The new atoms, and this rank's sums of squared residuals and of squared rows.

        ``others`` are the atoms of the other groups, from which a penalty keeps these apart.
        """
        n_rows, size = len(rows), self.settings.batch_size
        if size is None and n_rows * atoms.shape[1] > _FULL_PASS_ELEMENTS:
            size = mini_batch_size(len(atoms))
        self.n_rows, n_batches = n_rows, max(1, round(n_rows / max(size or n_rows, 1)))
        if self.settings.refill and not self.rows_seen and n_rows <= len(atoms):
            # An atom for each row is the exact optimum, which sweeps would only approach.
            every = torch.ones(len(atoms), dtype=torch.bool)
            atoms = refill(atoms, every, rows.load(atoms)[0], -torch.arange(n_rows))
        if n_batches > 1:
            rows = rows[numpy_stream(seed, "refinement", *position).permutation(n_rows)]
        sums, penalty = torch.zeros(2, dtype=torch.float64), self.settings.penalty
        generator: Any = penalty and torch_stream(seed, "penalty", *position)
        for index in np.array_split(row_numbers(n_rows), n_batches) if n_rows else ():
            rivals = atoms if others is None else others
            push = None if penalty is None else penalty.push(atoms, rivals, generator)
            batch = rows[index[self.ranks.share(len(index))]]
            x, mask = batch.load(atoms)
            if batch.all_weights is not None:  # A row's squared error is multiplied by its weight.
                x = x * torch.from_numpy(batch.weights).to(x).sqrt()[:, None]
            atoms, (error, _) = self.update(atoms, x, mask, push)
            sums += sums.new_tensor([error, float(torch.linalg.vector_norm(x)) ** 2])
        return atoms, sums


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
    fits = {g: MiniBatchKSVD(coder, settings, ranks if alone else ALONE) for g in mine}
    for iteration in range(settings.n_iter):
        new, sums = torch.zeros_like(atoms), torch.zeros(2, dtype=torch.float64)
        for g, fit in fits.items():
            own, others = groups[g][0].to(atoms.device), None
            if settings.penalty is not None and not alone:
                others = atoms[atoms.new_ones(len(atoms), dtype=torch.bool).index_fill_(0, own, 0)]
            new[own], part = fit.run_pass(atoms[own], groups[g][1], others, seed, iteration, g)
            sums += part
        atoms, sums = new if alone else ranks.sum(new), ranks.sum(sums)
        yield atoms, float((sums[0] / sums[1].clamp_min(1e-300)).sqrt())
