"""Dictionary learning on one batch after another, and what the atoms remember of earlier ones."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.base.tensors import refuse_infinity, unit_rows
from cdl_lightning.coders import OMP, Coder, Lasso, MatchingPursuit, ShortlistOMP
from cdl_lightning.data.preprocessing.preprocessor import masked
from cdl_lightning.dictionary.ksvd import positive_part, sweep
from cdl_lightning.dictionary.moves import (
    EXACT_FIT,
    Moves,
    different_rows,
    helpful_moves,
    move_atoms,
)
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.dictionary.update import CodedRows, taming_weights, update_atoms

# Of t rows so far, about the last t / forgetting still hold the atoms in place. Passes that meet
# the same rows again can afford to forget sooner than a stream.
FAST_FORGETTING = 20
SLOW_FORGETTING = 5
# An atom is unused once this many rows for each atom have passed without it.
_PATIENCE = 32
# A stream looks for useful moves after this many rows for each atom, and at least so many batches.
_ROWS_PER_MOVE = 16
_BATCHES_PER_MOVE = 3
# With fewer atoms, exact OMP from the Gram matrix is as fast as a shortlist.
_SHORTLIST_ATOMS = 4096
# Two rounds learn as well as OMP if a code spans only a small part of the features.
_FEATURES_PER_SLOT = 12


def mini_batch_size(n_atoms: int) -> int:
    return max(1024, 4 * n_atoms)


def stream_batch_size(n_atoms: int) -> int:
    return min(mini_batch_size(n_atoms), 8192)


def learning_coder(coder: Coder, atoms: Tensor) -> Coder:
    """What stands in for a greedy coder while atoms learn: a shortlist, just where that pays."""
    n_atoms, n_features = atoms.shape
    if type(coder) is MatchingPursuit:
        sparsity = coder.n_iter
        non_negative = False
    elif type(coder) is ShortlistOMP or (type(coder) is OMP and not coder.tolerance):
        sparsity = coder.sparsity or n_atoms
        non_negative = coder.non_negative
    else:
        return coder
    rounds = 2 if n_features >= _FEATURES_PER_SLOT * sparsity else ShortlistOMP.rounds
    shortlist = ShortlistOMP(sparsity, rounds, non_negative)
    if _shortlist_pays(shortlist, atoms):
        return shortlist
    return OMP(sparsity, non_negative=non_negative) if type(coder) is ShortlistOMP else coder


def _shortlist_pays(shortlist: ShortlistOMP, atoms: Tensor) -> bool:
    """Counts inner products. A step of exact OMP costs about half of those with all atoms."""
    for_pool = 2 * shortlist.schedule(atoms).n_nominees ** 2
    is_cheaper = shortlist.rounds * (len(atoms) + for_pool) < shortlist.sparsity * len(atoms) / 2
    return len(atoms) >= _SHORTLIST_ATOMS and is_cheaper


@dataclass
class Refinement:
    """The settings that ``KSVDRefinement`` documents, and some more.

    Attributes:
        moves: Whether unused atoms move to where they are needed.
        positive: Whether atoms must have no negative entry.
        all_at_once: Whether the method "approximate" updates all atoms at once on a CPU too.
        damping: In that update, the share of the average atom's energy that holds each in place.
    """

    n_iter: int = 10
    method: Literal["approximate", "exact"] = "approximate"
    batch_size: int | None = None
    penalty: Penalty | None = None
    trim: float = 0.0
    moves: bool = True
    positive: bool = False
    all_at_once: bool = False
    damping: float = 0.0

    def __post_init__(self) -> None:
        checks.whole("n_iter", self.n_iter, least=0)
        checks.one_of("method", self.method, "approximate", "exact")
        checks.within("trim", self.trim, below=1)
        if self.batch_size is not None:
            checks.whole("batch_size", self.batch_size)


class Step(NamedTuple):
    atoms: Tensor
    rows: CodedRows
    """The batch as the atoms coded it before the step."""


class MiniBatchLearner:
    """Updates atoms batch by batch, on their own device.

    Attributes:
        n_rows: The rows in a pass; a stream has no end.
        forgetting: How fast the inertia fades in a pass.
        inertia: Each atom's sum of squared values in earlier batches, which fades.
        idle_rows: For each atom, the rows that have passed since one used it.
    """

    def __init__(
        self, coder: Coder, settings: Refinement, ranks: Ranks = ALONE, n_rows: float = math.inf
    ) -> None:
        self.coder = coder
        self.settings = settings
        self.ranks = ranks
        self.n_rows = n_rows
        self.forgetting = FAST_FORGETTING
        self.rows_seen = 0
        self.inertia = torch.zeros(1)
        self.idle_rows = torch.zeros(1, dtype=torch.long)

    def update(
        self,
        atoms: Tensor,
        x: Tensor,
        mask: Tensor | None,
        weights: Tensor | None = None,
        push: Tensor | None = None,
    ) -> Step:
        """One step on this rank's part of a batch. ``push`` is a penalty's gradient."""
        settings = self.settings
        n_rows = self.ranks.count(len(x))
        self.rows_seen += n_rows
        if settings.positive:
            atoms = positive_part(atoms)
        coder = learning_coder(self.coder, atoms)
        rows = self._trimmed(CodedRows.of(x, mask, atoms, coder, self.ranks), weights)
        inertia = (self.inertia.to(atoms) * self._memory(n_rows, atoms)).expand(len(atoms))
        if settings.method == "approximate" and (settings.all_at_once or not atoms.is_cpu):
            fitted = rows.tamed()
            energies = fitted.energies
            held = inertia + settings.damping * energies.mean()
            atoms = update_atoms(atoms, fitted, held, push, settings.positive)
        else:
            atoms, energies, fitted = self._sweep(atoms, rows, inertia, push)
        self.inertia = inertia + energies
        self.idle_rows = (self.idle_rows.to(atoms.device) + n_rows) * (energies == 0)
        is_unused = self._find_unused(fitted)
        if settings.moves and is_unused.any():
            atoms = self.accept(move_atoms(atoms, fitted, is_unused))
        return Step(atoms, rows)

    def accept(self, moves: Moves) -> Tensor:
        """The moved atoms. Those that changed forget the earlier batches."""
        atoms, is_changed = moves
        self.inertia = self.inertia.to(atoms) * ~is_changed
        self.idle_rows = self.idle_rows.to(atoms.device) * ~is_changed
        return positive_part(atoms) if self.settings.positive else atoms

    def generator(self) -> torch.Generator:
        """The same on all ranks, and in a resumed run."""
        return torch_stream(0, "moves", self.rows_seen)

    def _find_unused(self, rows: CodedRows) -> Tensor:
        return self.idle_rows >= min(self.n_rows, _PATIENCE * len(self.idle_rows))

    def _memory(self, n_rows: int, atoms: Tensor) -> float:
        """The share of their inertia that the atoms keep past a batch of so many rows."""
        if n_rows >= self.n_rows:
            return 0.0
        return (1 - n_rows / self.rows_seen) ** self.forgetting

    def _trimmed(self, rows: CodedRows, weights: Tensor | None) -> CodedRows:
        """The weighted rows, without those that are fitted worst."""
        if weights is not None:
            rows = rows.weighted(weights)
        n_dropped = int(self.settings.trim * len(rows.x))
        return rows[rows.errors.argsort(stable=True)[:-n_dropped]] if n_dropped else rows

    def _sweep(
        self, atoms: Tensor, rows: CodedRows, inertia: Tensor, push: Tensor | None
    ) -> tuple[Tensor, Tensor, CodedRows]:
        """The atoms and their energies after a sweep of K-SVD, and the rows as it left them."""
        held = inertia / self.ranks.size
        exact = self.settings.method == "exact"
        atoms, energies, fitted = sweep(
            atoms, rows, self.coder, exact, held, push, self.settings.positive
        )
        if self.ranks.size > 1:  # Each rank's atom counts by the energy that stands behind it.
            weights = (energies + held).double() + 1e-100
            atoms = unit_rows(self.ranks.sum(weights[:, None] * atoms)).to(atoms)
        return atoms, self.ranks.sum(energies), fitted


class StreamLearner(MiniBatchLearner):
    """Learns from rows that come only once."""

    def __init__(self, coder: Coder, batch_size: int | None = None, positive: bool = False) -> None:
        settings = Refinement(batch_size=batch_size, positive=positive, all_at_once=True)
        super().__init__(coder, settings)

    def batch_size(self, n_atoms: int) -> int:
        return self.settings.batch_size or stream_batch_size(n_atoms)

    def learn(self, atoms: Tensor, raw: Tensor) -> tuple[Tensor, dict[str, float]]:
        """The atoms after the next rows, and scores of each row before it was learned.

        NaN in ``raw`` is a missing entry.
        """
        return self.learn_lazily(atoms, len(raw), lambda part: raw[part])

    @torch.no_grad()
    def learn_lazily(
        self, atoms: Tensor, count: int, read: Callable[[slice], Tensor]
    ) -> tuple[Tensor, dict[str, float]]:
        """The same for ``count`` rows, of which only one batch at a time is read."""
        n_rows = self.ranks.count(count)
        batch_size = self.batch_size(len(atoms))
        sums = atoms.new_zeros(3)
        n_batches = n_rows // batch_size or 1
        size, n_longer = divmod(count, n_batches)
        starts = [done * size + min(done, n_longer) for done in range(n_batches + 1)]
        for start, stop in itertools.pairwise(starts):
            batch = read(slice(start, stop))
            refuse_infinity(batch)
            batch = batch.to(atoms).contiguous()
            x, mask = masked(batch)
            if not self.rows_seen:  # So that a few first rows cannot overwrite trained atoms.
                share = 0.1 * batch_size / n_rows / len(atoms)
                energy = x.square().sum(1) @ taming_weights(x, self.ranks)
                self.inertia = share * self.ranks.sum(energy)
            rows_before = self.rows_seen
            atoms, rows = self.update(atoms, x, mask)
            atoms = self._move_if_due(atoms, rows, rows_before)
            variance = (batch - batch.nanmean(0)).square_().nansum()
            sums += torch.stack([rows.errors.sum(), rows.codes.values.abs().sum(), variance])
        error, l1, spread = self.ranks.sum(sums).tolist()
        return atoms, self._scores(error, l1, spread, n_rows)

    def _memory(self, n_rows: int, atoms: Tensor) -> float:
        # After a small batch, earlier rows make up a full one.
        to_fill = 1 - n_rows / self.batch_size(len(atoms))
        return max((1 - n_rows / self.rows_seen) ** SLOW_FORGETTING, to_fill)

    def _find_unused(self, rows: CodedRows) -> Tensor:
        """An idle atom stays while it is remembered as worth more than a row's error.

        So a stretch of padding, which a few atoms fit exactly, does not wipe out the others.
        """
        sums = torch.stack([rows.errors.sum(), torch.linalg.vector_norm(rows.x).square()])
        error, energy = self.ranks.sum(sums) / self.ranks.count(len(rows.x))
        return super()._find_unused(rows) & (self.inertia + EXACT_FIT * energy < error)

    def _move_if_due(self, atoms: Tensor, rows: CodedRows, rows_before: int) -> Tensor:
        period = max(_ROWS_PER_MOVE * len(atoms), _BATCHES_PER_MOVE * self.batch_size(len(atoms)))
        if self.rows_seen // period == rows_before // period:
            return atoms
        coder = learning_coder(self.coder, atoms)
        return self.accept(helpful_moves(atoms, rows, coder, self.generator(), self.inertia))

    def _scores(self, error: float, l1: float, variance: float, n_rows: int) -> dict[str, float]:
        recent_rows = min(self.rows_seen, self.batch_size(len(self.idle_rows)))
        scores = {
            "explained_variance": 1 - error / variance if variance else 0.0,
            "unused_atoms": float((self.idle_rows >= recent_rows).float().mean()),
        }
        if isinstance(self.coder, Lasso):
            scores["lasso_objective"] = (error / 2 + self.coder.alpha * l1) / n_rows
        return scores


def start_from_rows(atoms: Tensor, raw: Tensor) -> Tensor:
    """``atoms``, replaced as far as they go by different rows, whatever order those come in."""
    rows = raw.to(atoms).nan_to_num(0, 0, 0)
    chosen = different_rows(rows)[: len(atoms)]
    return torch.cat([unit_rows(rows[chosen]), atoms[len(chosen) :]])
