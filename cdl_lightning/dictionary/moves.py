"""Moving the least useful atoms to where they are needed.

Updates only follow the slope. They get stuck with two atoms on one true atom, with one atom
between two, or with an atom that no row uses. So an atom moves if dropping it costs less than
another place gains. All ranks make the same moves.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.update import CodedRows

# A relative squared error this small is rounding.
EXACT_FIT = 1e-6
# A gain is measured before the codes adapt to the split, so it counts this many times.
_OPTIMISM = 9
# Splits that together promise under this share of the error are not worth unsettling the atoms.
_LEAST_PROFIT = 0.005
_POWER_ITERATIONS = 3
# A row's residual is laid to the atoms with its largest values.
_LEADING_SLOTS = 4
# At most one in so many atoms moves to a split at once, unless more are unused.
_ATOMS_PER_SPLIT = 6
# Above this cosine, an atom's cost counts on its twin to take over its rows.
_TWINS = 0.7
# With fewer uses of the average atom, costs and gains are noise.
_LEAST_USES = 10
# One in so many rows is kept back to check the moves.
_ROWS_PER_JUDGE = 4


class Splitting(NamedTuple):
    """What it takes to move atoms that are in use."""

    energies: Tensor
    """Each atom's sum of squared values, on the scale of the rows that judge the moves."""
    generator: Generator
    """On the CPU, and the same on all ranks."""
    spread: float = 0.4
    """How far the two halves of a split atom lie to either side."""


class Moves(NamedTuple):
    atoms: Tensor
    is_changed: Tensor


def can_judge_atoms(n_values: int, n_atoms: int) -> bool:
    """Whether codes with so many non-zeros in all show which atoms are useful."""
    return n_values >= _LEAST_USES * n_atoms


def helpful_moves(
    atoms: Tensor,
    rows: CodedRows,
    coder: Coder,
    generator: Generator,
    inertia: Tensor | None = None,
    least_gain: float = 0.0,
) -> Moves:
    """The splits that most of the rows propose, if they lower the objective of the other rows.

    Without that check, moves would go on for ever on data that no dictionary fits exactly.

    Args:
        inertia: The atoms' energies in earlier batches, which know the rare atoms too.
        least_gain: The share by which the objective must fall.
    """
    no_moves = Moves(atoms, atoms.new_zeros(len(atoms), dtype=torch.bool))
    if not can_judge_atoms(rows.n_values, len(atoms)):
        return no_moves
    is_judge = (_row_hashes(rows.x) >> 20) % _ROWS_PER_JUDGE == 0
    rows = rows.tamed()
    proposers = rows[~is_judge]
    energies = proposers.energies
    if inertia is not None:  # It is too small for atoms that moved lately, hence the maximum.
        energies = torch.maximum(energies, inertia * (energies.sum() / inertia.sum()))
    moves = move_atoms(atoms, proposers, no_moves.is_changed, Splitting(energies, generator))
    if not moves.is_changed.any():
        return no_moves
    judges = rows[is_judge]
    before = CodedRows.of(judges.x, judges.mask, atoms, coder).losses(coder)
    after = CodedRows.of(judges.x, judges.mask, moves.atoms, coder).losses(coder)
    sums = torch.stack([before.sum(), after.sum(), judges.x.square().sum()])
    before, after, energy = rows.ranks.sum(sums)
    return moves if before - after > least_gain * before + EXACT_FIT * energy else no_moves


def different_rows(rows: Tensor) -> Tensor:
    """The positions of one of each kind of non-zero row, in a random order."""
    hashes, order = _row_hashes(rows).sort(stable=True)
    is_new = torch.cat([hashes.new_ones(1, dtype=torch.bool), hashes.diff() != 0])
    return order[is_new[: len(rows)] & rows.any(1)[order]]


def _row_hashes(rows: Tensor) -> Tensor:
    """Random choices by these do not depend on the rows' order, or on which rank has them."""
    bits = rows.float().view(torch.int32)
    generator = torch_stream(0, "hashes")
    factors = torch.randint(2**31, (rows.shape[1],), generator=generator, dtype=torch.int32)
    return (bits ^ (bits >> 15)).mul_(factors.to(bits.device) | 1).sum(1)


def move_atoms(
    atoms: Tensor, rows: CodedRows, is_unused: Tensor, splitting: Splitting | None = None
) -> Moves:
    """The least useful atoms split others, and any unused ones that remain take badly fitted rows.

    Without ``splitting``, only the unused atoms move.
    """
    is_changed = torch.zeros_like(is_unused)
    if splitting is not None and len(atoms) > 1:
        energies = splitting.energies * ~is_unused
        atoms, is_changed = _split(atoms, rows, splitting._replace(energies=energies))
    stranded = (is_unused & ~is_changed).nonzero()[:, 0]
    places = _worst_rows(rows, len(stranded))
    if len(places):
        # With too few rows they repeat: a class must not keep atoms that are foreign to it.
        repeats = torch.arange(len(stranded), device=atoms.device) % len(places)
        atoms = atoms.index_put((stranded,), places[repeats])
        is_changed = is_changed | is_unused
    return Moves(atoms, is_changed)


def _split(atoms: Tensor, rows: CodedRows, splitting: Splitting) -> Moves:
    """Pairs the cheapest atoms with those that gain most from a split."""
    gains, directions = _gains(atoms, rows, splitting.generator)
    gains *= _OPTIMISM
    dropped, costs, twins = _cheapest(atoms, splitting.energies, gains.max())
    gains[dropped] = 0
    gains[twins] = 0
    best_gains, split = gains.topk(len(dropped))
    profits = (best_gains - costs).clamp_min(0)
    pays = (profits > 0) & (profits.sum() > _LEAST_PROFIT * rows.ranks.sum(rows.errors.sum()))
    dropped = dropped[pays]
    split = split[pays]
    offsets = splitting.spread * directions[split]
    moved = atoms.clone()
    moved[dropped] = unit_rows(atoms[split] - offsets)
    moved[split] = unit_rows(atoms[split] + offsets)
    is_changed = atoms.new_zeros(len(atoms), dtype=torch.bool)
    return Moves(moved, is_changed.index_fill_(0, torch.cat([dropped, split]), True))


def _cheapest(atoms: Tensor, energies: Tensor, most_cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The atoms that may be dropped, cheapest first; their costs; and the twins that must stay.

    Dropping an atom costs its energy times ``1 - c ** 2``, where c is the cosine with its twin,
    the nearest other atom.
    """
    cosines, twins = nearest(atoms, atoms, 1, signed=False, skip_self=True)
    cosines = cosines[:, 0]
    twins = twins[:, 0]
    costs = energies * (1 - cosines.square()).clamp_min(0)
    count = max(1, len(atoms) // _ATOMS_PER_SPLIT, int((energies == 0).sum()))
    by_cost = costs.argsort(stable=True)
    places = by_cost.argsort()
    needs_twin = (cosines > _TWINS) & (energies > 0)
    has_cheaper_twin = needs_twin & (places[twins] < places)
    may_drop = (places < 2 * count) & (costs < most_cost) & ~has_cheaper_twin
    dropped = by_cost[may_drop[by_cost]][:count]
    return dropped, costs[dropped], twins[dropped[needs_twin[dropped]]]


def _gains(atoms: Tensor, rows: CodedRows, generator: Generator) -> tuple[Tensor, Tensor]:
    """For each atom, the top eigenvalue and eigenvector of its rows' residuals.

    Each residual is weighted by the atom's share of the squared values in that row's code.
    """
    squares = rows.codes.values.square()
    leading, slots = squares.topk(min(_LEADING_SLOTS, squares.shape[1]))
    shares = leading / squares.sum(1, keepdim=True).clamp_min(torch.finfo(squares.dtype).tiny)
    indices = rows.codes.indices.gather(1, slots)
    pulls = torch.randn(atoms.shape, generator=generator, dtype=atoms.dtype).to(atoms.device)
    for _ in range(_POWER_ITERATIONS + 1):
        lengths = _slot_products(rows.residual, indices, _safely_unit(pulls))
        weights = torch.zeros_like(squares).scatter_(1, slots, shares * lengths)
        pulls = rows.sum_by_atom(weights, rows.residual)
    directions = _safely_unit(pulls)
    return torch.linalg.vecdot(pulls, directions), directions


def _safely_unit(pulls: Tensor) -> Tensor:
    """These are sums of squares already, so their own squares could be out of range."""
    largest = pulls.abs().amax(1, keepdim=True)
    return unit_rows(pulls / torch.where(largest > 0, largest, 1))


def _slot_products(residual: Tensor, indices: Tensor, directions: Tensor) -> Tensor:
    """Entry (i, k) is ``residual[i] @ directions[indices[i, k]]``."""
    step = chunk_rows(indices.shape[1] * residual.shape[1])
    parts = [
        F.embedding(chosen, directions).mul_(part[:, None]).sum(2)
        for chosen, part in zip(indices.split(step), residual.split(step), strict=True)
    ]
    return torch.cat(parts)


def _worst_rows(rows: CodedRows, count: int) -> Tensor:
    """Up to ``count`` rows of all ranks at unit length, the worst fitted first; none is zero."""
    if not count:
        return rows.x[:0]
    errors = rows.errors.masked_fill(~rows.x.any(1), -1)
    errors, order = errors.topk(min(count, len(errors)))
    spare = count - len(errors)  # Every rank must offer equally many.
    errors = rows.ranks.stack(F.pad(errors, (0, spare), value=-1)).flatten()
    offered = rows.ranks.stack(F.pad(rows.x[order], (0, 0, 0, spare))).flatten(0, 1)
    errors, order = errors.sort(descending=True, stable=True)
    return unit_rows(offered[order[:count][errors[:count] >= 0]])
