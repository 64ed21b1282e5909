"""Passes over rows that can be read again: a set number for groups of atoms, or until they rest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP, Coder, ShortlistOMP
from cdl_lightning.data.labels import row_numbers
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.minibatch import (
    FAST_FORGETTING,
    SLOW_FORGETTING,
    MiniBatchLearner,
    Refinement,
    learning_coder,
    mini_batch_size,
)
from cdl_lightning.dictionary.moves import different_rows, helpful_moves
from cdl_lightning.dictionary.update import CodedRows, taming_weights

# A full pass holds its rows and their residuals; past this many numbers it goes by mini-batches.
FULL_PASS_ELEMENTS = 2**24


class Passes:
    """Takes a learner over these rows, batch by batch.

    Args:
        position: Names the group, so that each has its own random numbers.
    """

    def __init__(self, learner: MiniBatchLearner, rows: Rows, seed: int, position: int = 0) -> None:
        self.learner = learner
        self.rows = rows
        self.seed = seed
        self.position = position
        self.sums = torch.zeros(2)
        """This rank's squared residuals and squared rows in the present pass."""
        self._generator: torch.Generator | None = None

    def n_batches(self, atoms: Tensor) -> int:
        size = self.learner.settings.batch_size
        if size is None and len(self.rows) * atoms.shape[1] > FULL_PASS_ELEMENTS:
            size = mini_batch_size(len(atoms))
        return max(1, round(len(self.rows) / size)) if size else 1

    def begin(self, atoms: Tensor, number: int) -> list[Rows]:
        """This rank's part of each batch of a pass."""
        self.sums = atoms.new_zeros(2)
        if self.learner.settings.penalty is not None:
            self._generator = torch_stream(self.seed, "penalty", number, self.position)
        rows = self.rows
        n_batches = self.n_batches(atoms)
        if n_batches > 1:
            rng = numpy_stream(self.seed, "refinement", number, self.position)
            rows = rows[rng.permutation(len(rows))]
        batches = np.array_split(row_numbers(len(rows)), n_batches) if len(rows) else []
        return [rows[index[self.learner.ranks.share(len(index))]] for index in batches]

    def step(self, atoms: Tensor, batch: Rows, others: Tensor | None = None) -> Tensor:
        """``others`` are the atoms of the other groups, from which a penalty keeps these apart."""
        push = None
        penalty = self.learner.settings.penalty
        if penalty is not None and self._generator is not None:
            push = penalty.push(atoms, atoms if others is None else others, self._generator)
        x, mask = batch.load(atoms)
        atoms, rows = self.learner.update(atoms, x, mask, _weights(batch, x), push)
        self.sums += torch.stack([rows.errors.sum(), torch.linalg.vector_norm(rows.x).square()])
        return atoms


def _weights(rows: Rows, like: Tensor) -> Tensor | None:
    return None if rows.all_weights is None else torch.from_numpy(rows.weights).to(like)


def _relative_error(sums: Tensor) -> float:
    error, energy = sums.tolist()
    return math.sqrt(error / energy) if energy else 0.0


def rows_if_few(atoms: Tensor, rows: Rows) -> Tensor | None:
    """The different rows as atoms, which leaves no error; None if they are too many.

    They repeat to fill up, since a class must not keep atoms that are foreign to it.
    """
    different = atoms[:0]
    step = max(2 * len(atoms), 256)
    for start in range(0, len(rows), step):
        x = torch.cat([different, rows[start : start + step].load(atoms)[0]])
        different = x[different_rows(x).sort().values]
        if len(different) > len(atoms):
            return None
    if not len(different):
        return None
    return unit_rows(different[torch.arange(len(atoms)) % len(different)])


def refine(
    atoms: Tensor,
    coder: Coder,
    groups: Sequence[tuple[Tensor, Rows]],
    settings: Refinement,
    seed: int = 0,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Tensor, float]]:
    """After each pass, yields the atoms and the relative error with which it coded the rows.

    ``groups`` pairs the numbers of some atoms with the rows to fit them on. Several groups are
    dealt out among the ranks; a single group's rows are.
    """
    is_single = len(groups) == 1
    group_ranks = ranks if is_single else ALONE
    numbers = [0] if is_single else range(ranks.index, len(groups), ranks.size)
    fits = []
    for number in numbers:
        rows = groups[number][1]
        learner = MiniBatchLearner(coder, settings, group_ranks, len(rows))
        fits.append(Passes(learner, rows, seed, number))
    for done in range(settings.n_iter):
        refined = torch.zeros_like(atoms)
        sums = atoms.new_zeros(2)
        for fit in fits:
            members = groups[fit.position][0].to(atoms.device)
            others = None
            if settings.penalty is not None and not is_single:
                others = atoms[atoms.new_ones(len(atoms)).index_fill_(0, members, 0).bool()]
            group = atoms[members]
            for batch in fit.begin(group, done):
                group = fit.step(group, batch, others)
            refined[members] = group
            sums += fit.sums
        atoms = refined if is_single else ranks.sum(refined)
        yield atoms, _relative_error(ranks.sum(sums))


# The sparsity grows over half of the steps, but for no longer than so many passes, or steps.
_GROWTH_PASSES = 6
_FEWEST_GROWTH_STEPS = 30
_MOST_GROWTH_STEPS = 60
# Moves are judged on so many rows for each atom. They are tried after as many rows, or at least
# every few passes, and far less often once they have not helped.
_JUDGING_ROWS = 32
_MOVE_PASSES = 2
_BACK_OFF = 4
# With a set number of passes, the last part has no moves and a long memory, so that atoms settle.
_SETTLING_SHARE = 0.25
# A pass has stalled if it lowers the objective by under the first share for each of its steps, and
# by under the second in all. Moves then get a few steps to take effect.
_GAIN_PER_STEP = 0.002
_MOST_GAIN = 0.05
_STEPS_AFTER_MOVES = 4
_HELD_OUT_ROWS = 1000


@dataclass
class Timetable:
    """When the sparsity grows, and when atoms move and settle, in steps of one batch."""

    growth_steps: int
    settling_step: int
    period: int
    next_move: int
    last_move: int

    def coder_at(self, step: int, coder: Coder) -> Coder:
        if step < self.growth_steps and isinstance(coder, OMP | ShortlistOMP) and coder.sparsity:
            return replace(coder, sparsity=1 + (coder.sparsity - 1) * step // self.growth_steps)
        return coder

    def postpone_moves(self, has_moved: bool) -> None:
        if not has_moved:
            self.period *= _BACK_OFF
        self.next_move += self.period


@dataclass
class Search:
    """Learns one dictionary from all rows, and moves its least useful atoms while that helps.

    Attributes:
        held_out: With any, the passes end once neither they nor the moves lower their objective.
        grows: Whether a greedy coder's sparsity starts at 1. Atoms that start as rows then first
            become the centres of clusters, from which far fewer end in a local minimum.
    """

    coder: Coder
    rows: Rows
    held_out: Rows
    settings: Refinement
    grows: bool
    seed: int = 0
    ranks: Ranks = ALONE

    def passes(self, atoms: Tensor) -> Iterator[tuple[Tensor, float]]:
        """After each pass, yields the atoms and the relative error with which it coded the rows."""
        learner = MiniBatchLearner(self.coder, self.settings, self.ranks, len(self.rows))
        fit = Passes(learner, self.rows.on(atoms.device), self.seed)
        n_batches = fit.n_batches(atoms)
        timetable = self._timetable(len(atoms), n_batches)
        gain = min(_GAIN_PER_STEP * n_batches, _MOST_GAIN)
        step = 0
        next_check = timetable.growth_steps
        loss = math.inf
        for done in range(self.settings.n_iter):
            for batch in fit.begin(atoms, done):
                learner.coder = timetable.coder_at(step, self.coder)
                if timetable.next_move == step <= timetable.last_move:
                    atoms, has_moved = self._move(learner, atoms, fit.rows)
                    timetable.postpone_moves(has_moved)
                is_steady = done == 0 or step >= timetable.settling_step
                learner.forgetting = SLOW_FORGETTING if is_steady else FAST_FORGETTING
                atoms = fit.step(atoms, batch)
                step += 1
            yield atoms, _relative_error(self.ranks.sum(fit.sums))
            if not len(self.held_out) or step < next_check:
                continue
            goal = (1 - gain) * loss
            loss = self._held_out_loss(atoms)
            if loss >= goal:
                # Moves cost another pass, so they must give a fair part of what a pass must.
                atoms, has_moved = self._move(learner, atoms, fit.rows, least_gain=gain / 4)
                if not has_moved:
                    return
                next_check = step + _STEPS_AFTER_MOVES

    def _timetable(self, n_atoms: int, n_batches: int) -> Timetable:
        """With held-out rows, moves keep to it only during the growth, and then follow stalls."""
        n_steps = self.settings.n_iter * n_batches
        usual = np.clip(_GROWTH_PASSES * n_batches, _FEWEST_GROWTH_STEPS, _MOST_GROWTH_STEPS)
        growth_steps = min(n_steps // 2, int(usual)) if self.grows else 0
        period = math.ceil(n_batches * min(_MOVE_PASSES, _JUDGING_ROWS * n_atoms / len(self.rows)))
        settling_step = int((1 - _SETTLING_SHARE) * n_steps)
        last_move = settling_step - period
        if len(self.held_out):
            last_move = min(last_move, growth_steps)
        return Timetable(growth_steps, settling_step, period, next_move=period, last_move=last_move)

    def _move(
        self, learner: MiniBatchLearner, atoms: Tensor, rows: Rows, least_gain: float = 0.0
    ) -> tuple[Tensor, bool]:
        """The atoms, and whether any moved."""
        if not self.settings.moves:
            return atoms, False
        rng = numpy_stream(self.seed, "moves", learner.rows_seen)
        sample = rows.sample(rng, _JUDGING_ROWS * len(atoms))
        sample = sample[self.ranks.share(len(sample))]
        # At the full sparsity, since an atom that is idle now may be needed as the codes grow.
        coder = learning_coder(self.coder, atoms)
        coded = CodedRows.of(*sample.load(atoms), atoms, coder, self.ranks)
        if (weights := _weights(sample, atoms)) is not None:
            coded = coded.weighted(weights)
        moves = helpful_moves(atoms, coded, coder, learner.generator(), least_gain=least_gain)
        return learner.accept(moves), bool(moves.is_changed.any())

    def _held_out_loss(self, atoms: Tensor) -> float:
        """The objective on held-out rows, among which a wild one is weighted down."""
        rows = self.held_out.sample(numpy_stream(self.seed, "early stopping"), _HELD_OUT_ROWS)
        x, mask = rows.load(atoms)
        coder = learning_coder(self.coder, atoms)
        losses = CodedRows.of(x, mask, atoms, coder).losses(coder)
        return float(self.ranks.first(losses @ taming_weights(x)))
