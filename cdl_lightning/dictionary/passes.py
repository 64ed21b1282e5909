"""Passes over rows that can be read again. A step is the update on one batch of a pass.

``refine`` makes a set number of passes for each of some groups of atoms. ``Search`` learns one
dictionary for the lowest error: it also grows the sparsity, splits atoms, and can stop by itself.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP, Coder, ShortlistOMP, coder_for_atoms
from cdl_lightning.data.labels import row_numbers
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import Group, joined
from cdl_lightning.dictionary.minibatch import (
    FAST_FORGETTING,
    SLOW_FORGETTING,
    MiniBatchLearner,
    Refinement,
    learning_coder,
    mini_batch_size,
)
from cdl_lightning.dictionary.moves import different_rows, helpful_moves
from cdl_lightning.dictionary.small_groups import SmallGroupsLearner, can_learn_together
from cdl_lightning.dictionary.update import CodedRows, taming_weights

FULL_PASS_ELEMENTS = 2**24
"""A pass in one batch holds all rows and residuals. Past so many numbers it takes mini-batches."""

# The sparsity grows over so many passes, within these numbers of steps, or else over half of all.
_GROWTH_PASSES = 6
_MIN_GROWTH_STEPS = 30
_MAX_GROWTH_STEPS = 60
# Moves are judged on so many rows for each atom, and are tried whenever as many have passed.
_MOVE_ROWS_PER_ATOM = 32
_MAX_PASSES_BETWEEN_MOVES = 2
# Whenever moves do not help, the wait for the next ones grows by this factor.
_MOVE_BACK_OFF = 4
# The last share of the steps has no timed moves and a long memory, so that the atoms settle.
_SETTLING_SHARE = 0.25
# A pass has stalled if it lowers the held-out objective by under the first share for each of its
# steps, and by under the second in all.
_STALL_GAIN_PER_STEP = 0.002
_MAX_STALL_GAIN = 0.05
# Moves after a stall cost another pass, so they must give this share of what a pass must.
_MOVE_GAIN_SHARE = 0.25
# They then get this many steps to take effect, before the next check for a stall.
_STEPS_AFTER_MOVES = 4
_MAX_HELD_OUT_ROWS = 1000


def refine(
    atoms: Tensor,
    coder: Coder,
    groups: Sequence[tuple[Tensor, Rows]],
    settings: Refinement,
    seed: int = 0,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Tensor, float]]:
    """Fit each group of atoms to its own rows by K-SVD, for ``settings.n_iter`` passes.

    In a pass, each group codes its rows with only its own atoms, and updates those, batch by batch.
    This is a generator, so a pass is made only when its result is asked for.

    Args:
        atoms: The unit atoms to start from, on the device on which to learn. They are not changed.
        coder: The coder for which the atoms learn.
        groups: For each group, such as a class, the indices of its atoms and the rows to fit them
            to. Every atom must be in exactly one group.
        settings: The number of passes, and how the atoms are updated.
        seed: Decides the order of the rows, and a penalty's draws.
        ranks: Several groups are dealt out among these processes; a single group's rows are.

    Yields:
        After each pass, all atoms and the relative error ``||X - Z D|| / ||X||``. That error is of
        each batch as it was coded, before its update.
    """
    is_single_group = len(groups) == 1
    fits = _local_fits(atoms, coder, [Group(*group) for group in groups], settings, seed, ranks)
    for pass_number in range(settings.n_iter):
        refined = torch.zeros_like(atoms)
        error_and_energy = atoms.real.new_zeros(2)
        for indices, fit in fits:
            other_atoms = None
            if settings.penalty is not None and not is_single_group:
                other_atoms = _all_except(atoms, indices)
            refined[indices] = fit.whole_pass(atoms[indices], pass_number, other_atoms)
            error_and_energy += fit.error_and_energy
        # The atoms of other ranks' groups are still zero here, so the sum fills them in.
        atoms = refined if is_single_group else ranks.sum(refined)
        yield atoms, _relative_error(ranks.sum(error_and_energy))


def _local_fits(
    atoms: Tensor,
    coder: Coder,
    groups: Sequence[Group],
    settings: Refinement,
    seed: int,
    ranks: Ranks,
) -> list[tuple[Tensor, "_GroupFit"]]:
    """This rank's fits, each with the indices of its atoms."""
    is_single_group = len(groups) == 1
    local_numbers = range(1) if is_single_group else range(ranks.index, len(groups), ranks.size)
    n_elements = sum(len(group.rows) for group in groups) * atoms.shape[1]
    is_one_batch = not is_single_group and n_elements <= FULL_PASS_ELEMENTS
    if local_numbers and is_one_batch and can_learn_together(atoms, coder, groups, settings):
        local_groups = [groups[number] for number in local_numbers]
        indices, rows = joined(local_groups)
        return [(indices, _GroupFit(SmallGroupsLearner(coder, settings, local_groups), rows, seed))]

    ranks_of_group = ranks if is_single_group else ALONE
    fits = []
    for number in local_numbers:
        indices, rows = groups[number]
        group_coder = coder_for_atoms(coder, indices, len(atoms))
        learner = MiniBatchLearner(group_coder, settings, ranks_of_group, n_rows=len(rows))
        fits.append((indices.to(atoms.device), _GroupFit(learner, rows, seed, number)))
    return fits


def _all_except(atoms: Tensor, indices: Tensor) -> Tensor:
    """The atoms without those at these indices."""
    is_other = atoms.new_ones(len(atoms), dtype=torch.bool).index_fill_(0, indices, False)
    return atoms[is_other]


def _relative_error(error_and_energy: Tensor) -> float:
    """``||X - Z D|| / ||X||`` from the squares of those two norms, and 0 if the rows are zero."""
    error, energy = error_and_energy.tolist()
    if energy:
        return math.sqrt(error / energy)
    return 0.0


def _weights_or_none(rows: Rows, like: Tensor) -> Tensor | None:
    """The rows' weights, in ``like``'s precision and on its device; None if they have none."""
    if rows.all_weights is None:
        return None
    return torch.from_numpy(rows.weights).to(like.real)


class _GroupFit:
    """Takes the learner of one group of atoms over that group's rows, pass after pass.

    Attributes:
        group_number: Gives each group its own random numbers.
        error_and_energy: This rank's sums of squared residuals and of squared rows, in the present
            pass.
    """

    def __init__(
        self, learner: MiniBatchLearner, rows: Rows, seed: int, group_number: int = 0
    ) -> None:
        self.learner = learner
        self.rows = rows
        self.seed = seed
        self.group_number = group_number
        self.error_and_energy = torch.zeros(2)
        self._penalty_generator: torch.Generator | None = None

    def n_batches(self, atoms: Tensor) -> int:
        """The number of batches in a pass."""
        batch_size = self.learner.settings.batch_size
        if batch_size is None:
            if len(self.rows) * atoms.shape[1] <= FULL_PASS_ELEMENTS:
                return 1
            batch_size = mini_batch_size(len(atoms))
        return max(1, round(len(self.rows) / batch_size))

    def whole_pass(self, atoms: Tensor, pass_number: int, other_atoms: Tensor | None) -> Tensor:
        """The group's atoms after a step on each batch."""
        for batch in self.begin_pass(atoms, pass_number):
            atoms = self.step(atoms, batch, other_atoms)
        return atoms

    def begin_pass(self, atoms: Tensor, pass_number: int) -> list[Rows]:
        """Reset the sums, shuffle the rows, and return this rank's part of each batch."""
        self.error_and_energy = atoms.real.new_zeros(2)
        position = (pass_number, self.group_number)
        if self.learner.settings.penalty is not None:
            self._penalty_generator = torch_stream(self.seed, "penalty", *position)

        rows = self.rows
        if not len(rows):
            return []
        n_batches = self.n_batches(atoms)
        if n_batches > 1:
            rows = rows[numpy_stream(self.seed, "refinement", *position).permutation(len(rows))]
        batches = np.array_split(row_numbers(len(rows)), n_batches)
        ranks = self.learner.ranks
        return [rows[batch[ranks.share(len(batch))]] for batch in batches]

    def step(self, atoms: Tensor, batch: Rows, other_atoms: Tensor | None = None) -> Tensor:
        """The group's atoms after one batch.

        A penalty keeps them apart from the other groups' atoms, or with none from one another.
        """
        push = None
        penalty = self.learner.settings.penalty
        if penalty is not None and self._penalty_generator is not None:
            others = atoms if other_atoms is None else other_atoms
            push = penalty.push(atoms, others, self._penalty_generator)
        x, mask = batch.load(atoms)
        update = self.learner.update(atoms, x, mask, _weights_or_none(batch, like=x), push)
        self.error_and_energy += update.rows.error_and_energy()
        return update.atoms


@dataclass
class _Timetable:
    """When the sparsity grows, and when atoms move and settle. All fields count steps.

    Attributes:
        growth_steps: The sparsity is full from this step on.
        settling_step: The atoms have a long memory from this step on.
        move_period: The present wait between two tries of moves.
        next_move: The step of the next try.
        last_move: No try comes after this step.
    """

    growth_steps: int
    settling_step: int
    move_period: int
    next_move: int
    last_move: int

    def coder_at(self, step: int, coder: Coder) -> Coder:
        """``coder`` with the sparsity of this step, which rises linearly from 1 to its own."""
        if step < self.growth_steps and isinstance(coder, OMP | ShortlistOMP) and coder.sparsity:
            return replace(coder, sparsity=1 + (coder.sparsity - 1) * step // self.growth_steps)
        return coder

    def are_moves_due(self, step: int) -> bool:
        return step == self.next_move and step <= self.last_move

    def schedule_next_move(self, has_moved: bool) -> None:
        """Set the step of the next try, which is further off if this one moved nothing."""
        if not has_moved:
            self.move_period *= _MOVE_BACK_OFF
        self.next_move += self.move_period


@dataclass
class Search:
    """Learns one dictionary from all rows, and moves its least useful atoms while that helps.

    Attributes:
        coder: The coder for which the atoms learn.
        rows: The training rows.
        held_out: If there are any, the passes end once neither they nor moves lower the objective
            of these rows.
        settings: How the atoms are updated, and the most passes.
        grows: Whether a greedy coder's sparsity starts at 1. Atoms that start as rows then first
            become the centres of clusters, from which far fewer end in a local minimum.
        seed: Decides the order of the rows, and the samples.
        ranks: The processes among which each batch is divided.
    """

    coder: Coder
    rows: Rows
    held_out: Rows
    settings: Refinement
    grows: bool
    seed: int = 0
    ranks: Ranks = ALONE

    def passes(self, atoms: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Learn from these unit atoms on. After each pass, it yields what ``refine`` does."""
        learner = MiniBatchLearner(self.coder, self.settings, self.ranks, n_rows=len(self.rows))
        fit = _GroupFit(learner, self.rows.on(atoms.device), self.seed)
        n_batches = fit.n_batches(atoms)
        timetable = self._timetable(len(atoms), n_batches)
        stall_gain = min(_STALL_GAIN_PER_STEP * n_batches, _MAX_STALL_GAIN)
        next_check = timetable.growth_steps
        loss = math.inf

        for pass_number in range(self.settings.n_iter):
            atoms = self._one_pass(atoms, fit, timetable, pass_number)
            yield atoms, _relative_error(self.ranks.sum(fit.error_and_energy))

            steps_done = (pass_number + 1) * n_batches
            if not len(self.held_out) or steps_done < next_check:
                continue
            previous_loss = loss
            loss = self._held_out_loss(atoms)
            has_stalled = loss >= (1 - stall_gain) * previous_loss
            if has_stalled:
                atoms, has_moved = self._try_moves(atoms, fit, _MOVE_GAIN_SHARE * stall_gain)
                if not has_moved:
                    return
                next_check = steps_done + _STEPS_AFTER_MOVES

    def _one_pass(
        self, atoms: Tensor, fit: _GroupFit, timetable: _Timetable, pass_number: int
    ) -> Tensor:
        """The atoms after one pass, with the sparsity, moves and memory of the timetable."""
        batches = fit.begin_pass(atoms, pass_number)
        for step, batch in enumerate(batches, start=pass_number * len(batches)):
            if timetable.are_moves_due(step):
                atoms, has_moved = self._try_moves(atoms, fit)
                timetable.schedule_next_move(has_moved)
            # In the first pass no row has come twice, as in a stream.
            has_long_memory = pass_number == 0 or step >= timetable.settling_step
            fit.learner.forgetting = SLOW_FORGETTING if has_long_memory else FAST_FORGETTING
            fit.learner.coder = timetable.coder_at(step, self.coder)
            atoms = fit.step(atoms, batch)
        return atoms

    def _timetable(self, n_atoms: int, n_batches: int) -> _Timetable:
        """The timetable for passes of ``n_batches`` steps.

        The sparsity grows at the start, atoms move at intervals, and at the end they settle: they
        remember more batches, and none moves. With held-out rows, moves are timetabled only while
        the sparsity grows. After that they are tried when the held-out error stops falling.
        """
        n_steps = self.settings.n_iter * n_batches
        growth_steps = 0
        if self.grows:
            usual_steps = np.clip(_GROWTH_PASSES * n_batches, _MIN_GROWTH_STEPS, _MAX_GROWTH_STEPS)
            growth_steps = min(int(usual_steps), n_steps // 2)
        settling_step = int((1 - _SETTLING_SHARE) * n_steps)

        passes_per_sample = _MOVE_ROWS_PER_ATOM * n_atoms / len(self.rows)
        move_period = math.ceil(n_batches * min(passes_per_sample, _MAX_PASSES_BETWEEN_MOVES))
        last_move = settling_step - move_period
        if len(self.held_out):
            last_move = min(last_move, growth_steps)
        return _Timetable(
            growth_steps=growth_steps,
            settling_step=settling_step,
            move_period=move_period,
            next_move=move_period,
            last_move=last_move,
        )

    def _try_moves(
        self, atoms: Tensor, fit: _GroupFit, least_gain: float = 0.0
    ) -> tuple[Tensor, bool]:
        """The atoms after the ``helpful_moves`` on a sample of the rows, and whether any moved."""
        if not self.settings.moves:
            return atoms, False
        learner = fit.learner
        rng = numpy_stream(self.seed, "moves", learner.rows_seen)
        sample = fit.rows.sample(rng, _MOVE_ROWS_PER_ATOM * len(atoms))
        sample = sample[self.ranks.share(len(sample))]

        # The sparsity is the full one, since an atom that is idle may be needed as the codes grow.
        coder = learning_coder(self.coder, atoms)
        x, mask = sample.load(atoms)
        coded = CodedRows.of(x, mask, atoms, coder, self.ranks)
        weights = _weights_or_none(sample, like=atoms)
        if weights is not None:
            coded = coded.weighted(weights)
        moves = helpful_moves(atoms, coded, coder, learner.generator(), least_gain=least_gain)
        return learner.accept(moves), bool(moves.is_changed.any())

    def _held_out_loss(self, atoms: Tensor) -> float:
        """The objective on a fixed sample of the held-out rows, with wild rows weighted down.

        Every rank gets the value of rank 0, so that all stop after the same pass.
        """
        sample = self.held_out.sample(numpy_stream(self.seed, "early stopping"), _MAX_HELD_OUT_ROWS)
        x, mask = sample.load(atoms)
        coder = learning_coder(self.coder, atoms)
        losses = CodedRows.of(x, mask, atoms, coder).losses(coder)
        return float(self.ranks.first(losses @ taming_weights(x)))


def rows_if_few(atoms: Tensor, rows: Rows) -> Tensor | None:
    """The different non-zero rows as atoms, which leaves no error; None if there are too many.

    The result has the shape of ``atoms``. The rows repeat to fill it, since a class must not keep
    atoms that are foreign to it. With no non-zero row, it is None too.
    """
    n_atoms = len(atoms)
    different = atoms[:0]
    # As a rule, the first chunk already shows that there are too many.
    chunk_size = max(2 * n_atoms, 256)
    for start in range(0, len(rows), chunk_size):
        chunk, _ = rows[start : start + chunk_size].load(atoms)
        candidates = torch.cat([different, chunk])
        different = candidates[different_rows(candidates).sort().values]
        if len(different) > n_atoms:
            return None
    if not len(different):
        return None
    return unit_rows(different[torch.arange(n_atoms) % len(different)])
