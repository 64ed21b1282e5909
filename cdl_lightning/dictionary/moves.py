"""Moving the least useful atoms to where they are needed.

Updates only follow the slope. They get stuck with two atoms on one true atom, with one atom
between two, or with an atom that no row uses. There are two kinds of move:

- A split: one atom is dropped from its place, and it and another become the two halves of that
  other. This is done if the drop costs less than the split gains.
- An unused atom that finds no split becomes one of the worst-fitted rows.

All ranks make the same moves.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cdl_lightning.base.complex_numbers import as_real_rows, squared_magnitudes
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.update import CodedRows

EXACT_FIT = 1e-6
"""A squared error below this share of the rows' energy is rounding."""
# A gain is measured before the codes adapt to the split, so it counts this many times.
_GAIN_FACTOR = 9
# Splits that together promise under this share of the error are not worth unsettling the atoms.
_MIN_PROFIT_SHARE = 0.005
_POWER_ITERATIONS = 4
# A row's residual counts towards the gains of only so many atoms, those with its largest values.
_LEADING_SLOTS = 4
# At most one in so many atoms is dropped at once, unless more are unused.
_ATOMS_PER_SPLIT = 6
# Above this cosine with its twin, an atom is cheap to drop only as long as that twin stays.
_TWIN_COSINE = 0.7
# With fewer uses of the average atom, costs and gains are noise.
_MIN_USES_PER_ATOM = 10
# One in so many rows is kept back to check the moves.
_ROWS_PER_CHECKING_ROW = 4


class Splitting(NamedTuple):
    """What ``move_atoms`` needs in order to make splits."""

    energies: Tensor
    """Each atom's sum of squared values, on the scale of the rows that propose the moves."""
    generator: Generator
    """The source of the power iterations' start. It is on the CPU, and the same on all ranks."""
    spread: float = 0.4
    """How far the two halves of a split atom lie to either side."""


class Moves(NamedTuple):
    atoms: Tensor
    """All atoms, after the moves."""
    is_changed: Tensor
    """True for each atom that moved or was split."""


def can_judge_atoms(n_values: int, n_atoms: int) -> bool:
    """Whether codes with so many non-zeros in all show which atoms are useful."""
    return n_values >= _MIN_USES_PER_ATOM * n_atoms


def helpful_moves(
    atoms: Tensor,
    rows: CodedRows,
    coder: Coder,
    generator: Generator,
    inertia: Tensor | None = None,
    least_gain: float = 0.0,
) -> Moves:
    """The splits that three quarters of the rows propose, if they also help the other quarter.

    Without that check, moves would go on for ever on data that no dictionary fits exactly.

    Args:
        atoms: The unit atoms that coded the rows.
        rows: A sample, with its codes.
        coder: Codes the other quarter before and after the moves.
        generator: As in ``Splitting``.
        inertia: The atoms' energies in earlier batches, which show the worth of rare atoms too.
        least_gain: The share by which the objective must fall.
    """
    no_atom = atoms.new_zeros(len(atoms), dtype=torch.bool)
    no_moves = Moves(atoms, is_changed=no_atom)
    if not can_judge_atoms(rows.n_values, len(atoms)):
        return no_moves

    # A hash's high bits are its most random ones.
    is_checking = (_row_hashes(rows.x) >> 20) % _ROWS_PER_CHECKING_ROW == 0
    rows = rows.tamed()
    proposing = rows[~is_checking]
    energies = proposing.energies
    if inertia is not None:
        # Inertia is too small for an atom that moved lately, so the larger estimate counts.
        scaled_inertia = inertia * (energies.sum() / inertia.sum())
        energies = torch.maximum(energies, scaled_inertia)

    moves = move_atoms(atoms, proposing, no_atom, Splitting(energies, generator))
    if not moves.is_changed.any():
        return no_moves
    if not _lowers_objective(rows[is_checking], atoms, moves.atoms, coder, least_gain):
        return no_moves
    return moves


def _lowers_objective(
    rows: CodedRows, old_atoms: Tensor, new_atoms: Tensor, coder: Coder, least_gain: float
) -> bool:
    """Whether the rows' objective falls by the share ``least_gain``, and by more than rounding."""
    old_losses = CodedRows.of(rows.x, rows.mask, old_atoms, coder).losses(coder)
    new_losses = CodedRows.of(rows.x, rows.mask, new_atoms, coder).losses(coder)
    local_energy = squared_magnitudes(rows.x).sum()
    local_sums = torch.stack([old_losses.sum(), new_losses.sum(), local_energy])
    old_loss, new_loss, energy = rows.ranks.sum(local_sums)
    return bool(old_loss - new_loss > least_gain * old_loss + EXACT_FIT * energy)


def move_atoms(
    atoms: Tensor, rows: CodedRows, is_unused: Tensor, splitting: Splitting | None = None
) -> Moves:
    """Make the splits that pay, and turn the unused atoms that remain into the worst-fitted rows.

    Args:
        atoms: The unit atoms that coded the rows. They are not changed.
        rows: The rows that propose the moves.
        is_unused: True for the atoms that cost nothing to drop, and must move.
        splitting: With None, there are no splits, and only the unused atoms move.
    """
    is_changed = torch.zeros_like(is_unused)
    if splitting is not None and len(atoms) > 1:
        energies = splitting.energies * ~is_unused
        atoms, is_changed = _split(atoms, rows, splitting._replace(energies=energies))

    still_unused = (is_unused & ~is_changed).nonzero()[:, 0]
    worst_rows = _worst_rows(rows, len(still_unused))
    if len(worst_rows):
        # With too few rows they repeat: a class must not keep atoms that are foreign to it.
        row_of_atom = torch.arange(len(still_unused), device=atoms.device) % len(worst_rows)
        atoms = atoms.index_put((still_unused,), worst_rows[row_of_atom])
        is_changed = is_changed | is_unused
    return Moves(atoms, is_changed)


def _split(atoms: Tensor, rows: CodedRows, splitting: Splitting) -> Moves:
    """Pair the cheapest atoms with those that gain most from a split, as long as that pays.

    With d the atom to split and u its direction, the two of a pair become ``d +- spread * u``.
    """
    gains, directions = _split_gains(atoms, rows, splitting.generator)
    gains *= _GAIN_FACTOR
    droppable = _cheapest_atoms(atoms, splitting.energies, max_cost=gains.max())
    gains[droppable.indices] = 0
    gains[droppable.needed_twins] = 0
    best_gains, splittable = gains.topk(len(droppable.indices))

    profits = (best_gains - droppable.costs).clamp_min(0)
    total_error = rows.ranks.sum(rows.errors.sum())
    pays = (profits > 0) & (profits.sum() > _MIN_PROFIT_SHARE * total_error)
    dropped = droppable.indices[pays]
    split = splittable[pays]

    offsets = splitting.spread * directions[split]
    new_atoms = atoms.clone()
    new_atoms[dropped] = unit_rows(atoms[split] - offsets)
    new_atoms[split] = unit_rows(atoms[split] + offsets)
    is_changed = atoms.new_zeros(len(atoms), dtype=torch.bool)
    is_changed.index_fill_(0, torch.cat([dropped, split]), True)
    return Moves(new_atoms, is_changed)


class _Droppable(NamedTuple):
    indices: Tensor
    """The atoms that may be dropped, the cheapest first."""
    costs: Tensor
    """The squared error that dropping each would add."""
    needed_twins: Tensor
    """The atoms that are to take over their rows, and so must stay as they are."""


def _cheapest_atoms(atoms: Tensor, energies: Tensor, max_cost: Tensor) -> _Droppable:
    """The atoms that cost least to drop, and less than ``max_cost``.

    Dropping an atom costs its energy times ``1 - c ** 2``, where c is the cosine with its twin,
    the nearest other atom. Of two close twins, only the cheaper may be dropped.
    """
    nearest_other = nearest(atoms, atoms, 1, signed=False, skip_self=True)
    cosines = nearest_other.products[:, 0]
    twins = nearest_other.indices[:, 0]
    costs = energies * (1 - cosines.square()).clamp_min(0)
    cheapest_first = costs.argsort(stable=True)
    cost_order = cheapest_first.argsort()  # 0 for the cheapest atom, 1 for the next, and so on.

    needs_twin = (cosines > _TWIN_COSINE) & (energies > 0)
    has_cheaper_twin = needs_twin & (cost_order[twins] < cost_order)
    n_unused = int((energies == 0).sum())
    max_dropped = max(1, len(atoms) // _ATOMS_PER_SPLIT, n_unused)
    # Twice as many are looked at, since one of each two twins is ruled out.
    may_drop = (cost_order < 2 * max_dropped) & (costs < max_cost) & ~has_cheaper_twin

    indices = cheapest_first[may_drop[cheapest_first]][:max_dropped]
    return _Droppable(indices, costs[indices], needed_twins=twins[indices[needs_twin[indices]]])


def _split_gains(atoms: Tensor, rows: CodedRows, generator: Generator) -> tuple[Tensor, Tensor]:
    """For each atom, the gain of a split and its unit direction.

    They are the top eigenvalue and eigenvector of ``S = sum(w r' r)`` over the rows' residuals r,
    where w is the atom's share of the squared values in the row's code. Power iterations find them
    for all atoms at once, without forming any S.

    A complex direction must also have the right phase beside its atom. So each residual is first
    turned back by the phase of the atom's value, and then counts as a real vector.
    """
    squares = squared_magnitudes(rows.codes.values)
    leading_squares, leading_slots = squares.topk(min(_LEADING_SLOTS, squares.shape[1]))
    leading_atoms = rows.codes.indices.gather(1, leading_slots)
    row_totals = squares.sum(1, keepdim=True).clamp_min(torch.finfo(squares.dtype).tiny)
    shares = leading_squares / row_totals
    phases = rows.codes.values.gather(1, leading_slots).sgn()

    # Each iteration turns an atom's vector v into u S = sum(w (r . u) r), with u = v / |v|.
    vectors = torch.randn(atoms.shape, generator=generator, dtype=atoms.dtype).to(atoms.device)
    for _ in range(_POWER_ITERATIONS):
        products = _slot_products(rows.residual, leading_atoms, _safe_unit_rows(vectors).conj())
        projections = (products * phases.conj()).real
        weights = torch.zeros_like(rows.codes.values)
        weights.scatter_(1, leading_slots, shares * projections * phases)
        vectors = rows.sum_by_atom(weights, rows.residual)
    directions = _safe_unit_rows(vectors)
    gains = torch.linalg.vecdot(vectors, directions).real
    return gains, directions


def _safe_unit_rows(vectors: Tensor) -> Tensor:
    """``unit_rows`` for vectors on the scale of squared rows, whose own squares could overflow."""
    largest = vectors.abs().amax(1, keepdim=True)
    return unit_rows(vectors / torch.where(largest > 0, largest, 1))


def _slot_products(residual: Tensor, indices: Tensor, directions: Tensor) -> Tensor:
    """Entry (i, k) is ``residual[i] @ directions[indices[i, k]]``."""
    size = chunk_rows(indices.shape[1] * residual.shape[1])
    products = []
    for index_chunk, residual_chunk in zip(indices.split(size), residual.split(size), strict=True):
        gathered = F.embedding(index_chunk, directions)
        products.append(gathered.mul_(residual_chunk[:, None]).sum(2))
    return torch.cat(products)


def _worst_rows(rows: CodedRows, count: int) -> Tensor:
    """Up to ``count`` non-zero rows of all ranks at unit length, the worst fitted first."""
    if not count:
        return rows.x[:0]
    # An error of -1 marks a row that must not be taken.
    errors = rows.errors.masked_fill(~rows.x.any(1), -1)
    local_errors, local_positions = errors.topk(min(count, len(errors)))

    # Every rank must offer equally many rows, so one that has too few pads them.
    n_padding = count - len(local_errors)
    padded_errors = F.pad(local_errors, (0, n_padding), value=-1)
    padded_rows = F.pad(rows.x[local_positions], (0, 0, 0, n_padding))
    all_errors = rows.ranks.stack(padded_errors).flatten()
    all_rows = rows.ranks.stack(padded_rows).flatten(0, 1)

    sorted_errors, worst_first = all_errors.sort(descending=True, stable=True)
    positions = worst_first[:count][sorted_errors[:count] >= 0]
    return unit_rows(all_rows[positions])


def different_rows(rows: Tensor) -> Tensor:
    """The positions of the non-zero rows without repeats, in an order that looks random.

    It is the order of their hashes, so it does not depend on the order in which they come.
    """
    sorted_hashes, by_hash = _row_hashes(rows).sort(stable=True)
    is_first_copy = torch.ones_like(sorted_hashes, dtype=torch.bool)
    is_first_copy[1:] = sorted_hashes[1:] != sorted_hashes[:-1]
    is_non_zero = rows.any(1)[by_hash]
    return by_hash[is_first_copy & is_non_zero]


def _row_hashes(rows: Tensor) -> Tensor:
    """A hash of each row's float32 values, computed on the rows' device.

    A choice by hash is as good as random, yet does not depend on which rank has the row.
    """
    bits = as_real_rows(rows).float().view(torch.int32)
    # The low bits of a round number are all zero, so the high ones are folded into them.
    mixed = bits ^ (bits >> 15)
    generator = torch_stream(0, "hashes")
    factors = torch.randint(2**31, (bits.shape[1],), generator=generator, dtype=torch.int32)
    odd_factors = factors.to(rows.device) | 1
    return mixed.mul_(odd_factors).sum(1)
