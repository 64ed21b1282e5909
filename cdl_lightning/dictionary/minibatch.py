"""Dictionary learning on one batch after another, and what the atoms remember of earlier ones.

That memory is each atom's inertia: its sum of squared values in earlier batches, which fades. An
update weighs the new batch against it, so an atom that many rows have used moves little.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.complex_numbers import as_real_rows, squared_magnitudes
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.base.tensors import refuse_infinity, unit_rows
from cdl_lightning.coders import (
    OMP,
    Coder,
    GroupLasso,
    Lasso,
    MatchingPursuit,
    ShortlistOMP,
    penalties_of,
)
from cdl_lightning.data.preprocessing.preprocessor import masked
from cdl_lightning.dictionary.ksvd import Sweep, positive_part, suits_sweep, sweep
from cdl_lightning.dictionary.moves import (
    EXACT_FIT,
    Moves,
    different_rows,
    helpful_moves,
    move_atoms,
)
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.dictionary.relaxation import relaxation_pays, relaxed
from cdl_lightning.dictionary.update import CodedRows, taming_weights, update_atoms

# Of t rows so far, about the last t / forgetting still hold the atoms in place. Passes that meet
# the same rows again can afford to forget sooner than a stream.
FAST_FORGETTING = 20
SLOW_FORGETTING = 5

# A default batch has so many rows for each atom, with a lower limit, and in a stream an upper one.
_MIN_BATCH_ROWS = 1024
_BATCH_ROWS_PER_ATOM = 4
_MAX_STREAM_BATCH_ROWS = 8192
# An atom is unused once this many rows for each atom have passed without it.
_IDLE_ROWS_PER_ATOM = 32
# A stream looks for useful moves after this many rows for each atom, and at least so many batches.
_ROWS_PER_ATOM_BETWEEN_MOVES = 16
_MIN_BATCHES_BETWEEN_MOVES = 3
# At the start of a stream, the atoms share an inertia of this much of a full batch's energy.
_INITIAL_INERTIA = 0.1

# With fewer atoms, exact OMP from the Gram matrix is as fast as a shortlist.
_MIN_SHORTLIST_ATOMS = 4096
# Two rounds learn as well as OMP if there are this many features for each atom of a code.
_FEATURES_PER_SLOT_FOR_TWO_ROUNDS = 12


def mini_batch_size(n_atoms: int) -> int:
    """The default number of rows in a batch, for rows that are too many for one."""
    return max(_MIN_BATCH_ROWS, _BATCH_ROWS_PER_ATOM * n_atoms)


def learning_coder(coder: Coder, atoms: Tensor) -> Coder:
    """The coder to use in place of ``coder`` while these atoms learn.

    A greedy coder of a fixed sparsity gives way to a shortlist where that is faster. Where it is
    not, a shortlist gives way to exact OMP. Any other coder, or a user's subclass, stays.
    """
    n_atoms, n_features = atoms.shape
    if type(coder) is MatchingPursuit:
        sparsity = coder.n_iter
        non_negative = False
    elif type(coder) is ShortlistOMP or (type(coder) is OMP and not coder.tolerance):
        sparsity = coder.sparsity or n_atoms
        non_negative = coder.non_negative
    else:
        return coder

    if n_features >= _FEATURES_PER_SLOT_FOR_TWO_ROUNDS * sparsity:
        shortlist = ShortlistOMP(sparsity, rounds=2, non_negative=non_negative)
    else:
        shortlist = ShortlistOMP(sparsity, non_negative=non_negative)
    if _shortlist_pays(shortlist, atoms):
        return shortlist
    if type(coder) is ShortlistOMP:
        return OMP(sparsity, non_negative=non_negative)
    return coder


def _shortlist_pays(shortlist: ShortlistOMP, atoms: Tensor) -> bool:
    """Whether there are many atoms, and the shortlist takes fewer inner products than exact OMP.

    A round takes those with all atoms and those within its pool. A step of exact OMP costs about
    half of those with all atoms.
    """
    n_atoms = len(atoms)
    products_within_pool = 2 * shortlist.schedule(atoms).n_nominees ** 2
    shortlist_cost = shortlist.rounds * (n_atoms + products_within_pool)
    omp_cost = shortlist.sparsity * n_atoms / 2
    return n_atoms >= _MIN_SHORTLIST_ATOMS and shortlist_cost < omp_cost


@dataclass
class Refinement:
    """The settings for learning atoms by alternately coding the rows and updating the atoms.

    Attributes:
        n_iter: The number of passes over the rows.
        method: "approximate" is AK-SVD, and "exact" takes each atom's first singular vector.
        batch_size: The rows in each update. With None, all rows, unless they are very many.
        penalty: Keeps each group's atoms apart from those of the other groups.
        trim: The share of each batch's rows, the worst fitted, that its update leaves out.
        moves: Whether unused atoms move to where they are needed.
        positive: Whether atoms must have no negative entry.
        all_at_once: Whether the method "approximate" updates all atoms at once on a CPU too, as it
            does on a GPU, and not one after another.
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


class Update(NamedTuple):
    """The result of learning from one batch."""

    atoms: Tensor
    rows: CodedRows
    """The batch, weighted and trimmed, as the atoms coded it before the update."""


class MiniBatchLearner:
    """Updates atoms batch by batch, on their own device. It keeps their memory, not the atoms.

    Attributes:
        coder: The coder for which the atoms learn.
        settings: How they are updated.
        ranks: The processes among which each batch is divided.
        n_rows: The number of rows in a pass, which is infinite for a stream.
        forgetting: How fast the inertia fades; see ``FAST_FORGETTING``.
        rows_seen: The number of rows in all batches so far.
        inertia: Each atom's sum of squared values in earlier batches, which fades.
        idle_rows: For each atom, the number of rows that have passed since a batch last used it.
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
        # The first update broadcasts these two to the number of atoms.
        self.inertia = torch.zeros(1)
        self.idle_rows = torch.zeros(1, dtype=torch.long)

    def update(
        self,
        atoms: Tensor,
        x: Tensor,
        mask: Tensor | None,
        weights: Tensor | None = None,
        push: Tensor | None = None,
    ) -> Update:
        """Code one batch, fit the atoms to it, and move those that have long been unused.

        Args:
            atoms: The unit atoms so far. They are not changed.
            x: This rank's part of the batch, which is zero where hidden.
            mask: True where ``x`` is observed, or None.
            weights: The weight of each row's squared error, or None.
            push: A penalty's step for each atom, or None.
        """
        n_batch_rows = self.ranks.count(len(x))
        self.rows_seen += n_batch_rows
        if self.settings.positive:
            atoms = positive_part(atoms)
        rows = self._code(x, mask, atoms)
        if weights is not None:
            rows = rows.weighted(weights)
        rows = self._without_worst(rows)

        retention = self._retention(n_batch_rows, len(atoms))
        inertia = (self.inertia.to(atoms.real) * retention).expand(len(atoms))
        if self._updates_all_at_once(atoms):
            fit = self._fit_all_at_once(atoms, rows, inertia, push)
        else:
            fit = self._fit_one_by_one(atoms, rows, inertia, push)
        self.inertia = inertia + fit.energies
        self.idle_rows = (self.idle_rows.to(atoms.device) + n_batch_rows) * (fit.energies == 0)

        atoms = fit.atoms
        is_unused = self._find_unused(fit.rows)
        if self.settings.moves and is_unused.any():
            atoms = self.accept(self._move_unused(atoms, fit.rows, is_unused))
        return Update(atoms, rows)

    def accept(self, moves: Moves) -> Tensor:
        """The atoms after these moves. Those that changed forget the earlier batches."""
        is_unchanged = ~moves.is_changed
        self.inertia = self.inertia.to(moves.atoms.real) * is_unchanged
        self.idle_rows = self.idle_rows.to(moves.atoms.device) * is_unchanged
        if self.settings.positive:
            return positive_part(moves.atoms)
        return moves.atoms

    def generator(self) -> torch.Generator:
        """Random numbers for moves at this point, the same on all ranks and in a resumed run."""
        return torch_stream(0, "moves", self.rows_seen)

    def _code(self, x: Tensor, mask: Tensor | None, atoms: Tensor) -> CodedRows:
        return CodedRows.of(x, mask, atoms, learning_coder(self.coder, atoms), self.ranks)

    def _without_worst(self, rows: CodedRows) -> CodedRows:
        """The rows without the share ``trim`` of them that has the largest errors."""
        n_dropped = int(self.settings.trim * len(rows.x))
        if not n_dropped:
            return rows
        best_first = rows.errors.argsort(stable=True)
        return rows[best_first[:-n_dropped]]

    def _move_unused(self, atoms: Tensor, rows: CodedRows, is_unused: Tensor) -> Moves:
        return move_atoms(atoms, rows, is_unused)

    def _retention(self, n_batch_rows: int, n_atoms: int) -> float:
        """The share of their inertia that the atoms keep when a batch of so many rows arrives."""
        if n_batch_rows >= self.n_rows:  # The batch holds every row, so nothing needs remembering.
            return 0.0
        return (1 - n_batch_rows / self.rows_seen) ** self.forgetting

    def _updates_all_at_once(self, atoms: Tensor) -> bool:
        if self.settings.method == "exact":
            return False
        return self.settings.all_at_once or not atoms.is_cpu or not suits_sweep(self.coder)

    def _fit_all_at_once(
        self, atoms: Tensor, rows: CodedRows, inertia: Tensor, push: Tensor | None
    ) -> Sweep:
        """The update by conjugate gradients, in which wild rows are weighted down."""
        rows = rows.tamed()
        damped_inertia = inertia + self.settings.damping * rows.energies.mean()
        atoms = update_atoms(atoms, rows, damped_inertia, push, self.settings.positive)
        return Sweep(atoms, rows.energies, rows)

    def _fit_one_by_one(
        self, atoms: Tensor, rows: CodedRows, inertia: Tensor, push: Tensor | None
    ) -> Sweep:
        """A sweep of K-SVD. Each rank sweeps its own rows, and their atoms are then averaged."""
        local_inertia = inertia / self.ranks.size
        local = sweep(
            atoms,
            rows,
            self.coder,
            exact=self.settings.method == "exact",
            inertia=local_inertia,
            push=push,
            positive=self.settings.positive,
        )
        if self.ranks.size == 1:
            return local
        # A rank's atom counts by the energy behind it. The tiny term keeps an unused atom as it is.
        weights = (local.energies + local_inertia).double() + 1e-100
        averaged = unit_rows(self.ranks.sum(weights[:, None] * local.atoms)).to(atoms)
        return Sweep(averaged, self.ranks.sum(local.energies), local.rows)

    def _find_unused(self, rows: CodedRows) -> Tensor:
        """True for the atoms that have been idle for a whole pass, or for many rows."""
        n_atoms = len(self.idle_rows)
        return self.idle_rows >= min(self.n_rows, _IDLE_ROWS_PER_ATOM * n_atoms)


class StreamLearner(MiniBatchLearner):
    """Learns from rows that come only once, in calls of any size.

    Args:
        coder: The coder for which the atoms learn.
        batch_size: The number of rows in an update; by default it suits the number of atoms.
        positive: Whether atoms must have no negative entry.
    """

    def __init__(self, coder: Coder, batch_size: int | None = None, positive: bool = False) -> None:
        settings = Refinement(batch_size=batch_size, positive=positive, all_at_once=True)
        super().__init__(coder, settings)

    def batch_size(self, n_atoms: int) -> int:
        """The number of rows in a full batch, over all ranks."""
        return self.settings.batch_size or min(mini_batch_size(n_atoms), _MAX_STREAM_BATCH_ROWS)

    def learn(
        self, atoms: Tensor, raw: Tensor, is_scored: Tensor | None = None
    ) -> tuple[Tensor, dict[str, float]]:
        """The atoms after this rank's next rows, and how well each was coded before it was learned.

        NaN in ``raw`` is a missing entry. The scores omit the rows where ``is_scored`` is False.
        """
        return self.learn_lazily(atoms, len(raw), lambda batch: raw[batch], is_scored)

    @torch.no_grad()
    def learn_lazily(
        self,
        atoms: Tensor,
        count: int,
        read: Callable[[slice], Tensor],
        is_scored: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        """As ``learn``, for ``count`` rows of which ``read`` gives one batch at a time."""
        n_rows = self.ranks.count(count)
        n_batches = max(1, n_rows // self.batch_size(len(atoms)))
        if is_scored is None:
            is_scored = atoms.new_ones(count, dtype=torch.bool)
        local_sums = atoms.real.new_zeros(3)
        for batch in _even_slices(count, n_batches):
            raw = read(batch)
            refuse_infinity(raw)
            raw = raw.to(atoms).contiguous()
            x, mask = masked(raw)
            if not self.rows_seen:
                self.inertia = self._initial_inertia(x, n_rows, len(atoms))

            rows_before = self.rows_seen
            atoms, rows = self.update(atoms, x, mask)
            if self._are_moves_due(rows_before, len(atoms)):
                atoms = self._make_helpful_moves(atoms, rows)

            local_sums += _sums_for_scores(raw, rows, is_scored[batch], self.coder)
        error, penalty, total_variance = self.ranks.sum(local_sums).tolist()
        n_scored = self.ranks.count(int(is_scored.sum()))
        return atoms, self._scores(error, penalty, total_variance, max(1, n_scored))

    def _initial_inertia(self, x: Tensor, n_rows: int, n_atoms: int) -> Tensor:
        """An inertia for every atom, so that a few first rows cannot overwrite trained atoms.

        ``x`` is the first batch of a first call with ``n_rows`` rows in all.
        """
        share_per_atom = _INITIAL_INERTIA * self.batch_size(n_atoms) / n_rows / n_atoms
        local_energy = squared_magnitudes(x).sum(1) @ taming_weights(x, self.ranks)
        return share_per_atom * self.ranks.sum(local_energy)

    def _retention(self, n_batch_rows: int, n_atoms: int) -> float:
        """A stream forgets slowly. After a small batch, enough stays to make up a full one."""
        after_forgetting = (1 - n_batch_rows / self.rows_seen) ** SLOW_FORGETTING
        to_fill_batch = 1 - n_batch_rows / self.batch_size(n_atoms)
        return max(after_forgetting, to_fill_batch)

    def _fit_all_at_once(
        self, atoms: Tensor, rows: CodedRows, inertia: Tensor, push: Tensor | None
    ) -> Sweep:
        """The update, from cautious values where those pay."""
        if relaxation_pays(self.coder) and not atoms.is_complex():
            rows = relaxed(rows, atoms)
        return super()._fit_all_at_once(atoms, rows, inertia, push)

    def _find_unused(self, rows: CodedRows) -> Tensor:
        """True for the idle atoms whose inertia has faded below the mean error of these rows.

        So a stretch of padding, which a few atoms fit exactly, does not wipe out the others.
        """
        n_rows = self.ranks.count(len(rows.x))
        mean_error, mean_energy = self.ranks.sum(rows.error_and_energy()) / n_rows
        is_forgotten = self.inertia + EXACT_FIT * mean_energy < mean_error
        return super()._find_unused(rows) & is_forgotten

    def _are_moves_due(self, rows_before: int, n_atoms: int) -> bool:
        """Whether a period between moves has ended since ``rows_before`` rows had been seen."""
        period = max(
            _ROWS_PER_ATOM_BETWEEN_MOVES * n_atoms,
            _MIN_BATCHES_BETWEEN_MOVES * self.batch_size(n_atoms),
        )
        return self.rows_seen // period > rows_before // period

    def _make_helpful_moves(self, atoms: Tensor, rows: CodedRows) -> Tensor:
        coder = learning_coder(self.coder, atoms)
        return self.accept(helpful_moves(atoms, rows, coder, self.generator(), self.inertia))

    def _scores(
        self, error: float, penalty: float, variance: float, n_rows: int
    ) -> dict[str, float]:
        """The scores to log, from sums over ``n_rows`` rows.

        The sums are of the squared residuals, of the codes' penalties, and of the squared
        deviations from the mean. An atom counts as unused if the last full batch did not use it.
        """
        n_atoms = len(self.idle_rows)
        n_recent_rows = min(self.rows_seen, self.batch_size(n_atoms))
        scores = {
            "explained_variance": 1 - error / variance if variance else 0.0,
            "unused_atoms": float((self.idle_rows >= n_recent_rows).float().mean()),
        }
        if isinstance(self.coder, Lasso | GroupLasso):
            scores["lasso_objective"] = (error / 2 + penalty) / n_rows
        return scores


def _sums_for_scores(raw: Tensor, rows: CodedRows, is_scored: Tensor, coder: Coder) -> Tensor:
    """The scored rows' squared error, the penalty of their codes, and their variance."""
    deviations = as_real_rows(raw).index_select(0, is_scored.nonzero()[:, 0])
    if rows.mask is None:  # This is several times as fast as nanmean.
        deviations -= deviations.mean(0)
    else:
        deviations -= deviations.nanmean(0)
    error = rows.errors[is_scored].sum()
    penalties = penalties_of(coder, rows.codes)
    penalty = torch.zeros_like(error) if penalties is None else penalties[is_scored].sum()
    return torch.stack([error, penalty, deviations.square_().nansum()])


def _even_slices(n_items: int, n_slices: int) -> Iterator[slice]:
    """Consecutive slices whose lengths differ by at most one, the longer ones first."""
    length, n_longer = divmod(n_items, n_slices)
    bounds = [number * length + min(number, n_longer) for number in range(n_slices + 1)]
    return (slice(start, stop) for start, stop in itertools.pairwise(bounds))


def start_from_rows(atoms: Tensor, raw: Tensor) -> Tensor:
    """Atoms that start as different rows of a stream, at unit length.

    Which rows are taken does not depend on their order. If they are too few, the last ``atoms``
    stay. Entries that are not finite count as zeros.
    """
    rows = raw.to(atoms).nan_to_num(nan=0, posinf=0, neginf=0)
    positions = different_rows(rows)[: len(atoms)]
    return torch.cat([unit_rows(rows[positions]), atoms[len(positions) :]])
