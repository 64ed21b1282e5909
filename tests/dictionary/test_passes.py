"""The timetable of the search: its sparsity, its memory, its moves and its end."""

from dataclasses import dataclass, field

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import passes
from cdl_lightning.dictionary.minibatch import MiniBatchLearner, Refinement, Update
from cdl_lightning.dictionary.moves import Moves
from cdl_lightning.dictionary.update import CodedRows


@dataclass
class Log:
    """What a search did at each step, and the steps before which it tried moves."""

    sparsities: list = field(default_factory=list)
    forgetting: list = field(default_factory=list)
    moves: list = field(default_factory=list)


@pytest.fixture
def search(monkeypatch):
    """Runs a search of 4 steps a pass, whose atoms stay as they are, and returns its ``Log``.

    The first ``n_helpful`` tries of moves count as helpful. ``losses`` are the held-out
    objectives after each pass; without them, no rows are held out.
    """

    def run(n_passes, grows=False, n_helpful=0, losses=None, n_atoms=8):
        log = Log()

        def update(learner, atoms, x, mask, *_):
            log.sparsities.append(learner.coder.sparsity)
            log.forgetting.append(learner.forgetting)
            return Update(atoms, CodedRows.of(x, mask, atoms, learner.coder))

        def helpful_moves(atoms, *_, **__):
            log.moves.append(len(log.sparsities))
            return Moves(atoms, torch.full((len(atoms),), len(log.moves) <= n_helpful))

        monkeypatch.setattr(MiniBatchLearner, "update", update)
        monkeypatch.setattr(passes, "helpful_moves", helpful_moves)
        monkeypatch.setattr(
            passes.Search, "_held_out_loss", lambda *_: losses[len(log.sparsities) // 4 - 1]
        )
        rows = Rows(torch.randn(512, 6).numpy())
        held_out = rows[:10] if losses else rows[:0]
        settings = Refinement(n_passes, batch_size=128)
        atoms = unit_rows(torch.randn(n_atoms, 6))
        list(passes.Search(cdl.OMP(3), rows, held_out, settings, grows).passes(atoms))
        return log

    return run


@pytest.mark.parametrize(("n_passes", "growth_steps"), [(20, 30), (5, 10)])
def test_the_sparsity_grows_over_30_steps_or_half_of_a_short_fit(search, n_passes, growth_steps):
    growing = [1] * (growth_steps // 2) + [2] * (growth_steps // 2)
    full = [3] * (4 * n_passes - growth_steps)
    assert search(n_passes, grows=True).sparsities == growing + full


def test_the_memory_is_long_in_the_first_pass_and_the_last_quarter(search):
    assert search(8).forgetting == [5] * 4 + [20] * 20 + [5] * 8


def test_moves_come_every_32_rows_for_each_atom_or_two_passes(search):
    assert search(4, n_helpful=99).moves == [2, 4, 6, 8, 10]
    assert search(12, n_helpful=99, n_atoms=64).moves == [8, 16, 24]


def test_moves_come_a_quarter_as_often_whenever_they_have_not_helped(search):
    assert search(20, n_helpful=1).moves == [2, 4, 4 + 8, 4 + 8 + 32]


@pytest.mark.parametrize(("n_helpful", "moves"), [(0, [12]), (1, [12, 20])])
def test_a_stall_ends_the_search_unless_moves_help(search, n_helpful, moves):
    """A pass of 4 steps has stalled if it gains under 0.8%."""
    losses = [1.0, 0.991, 0.984, 0.9, 0.899, 0.8, 0.7]
    log = search(7, n_helpful=n_helpful, losses=losses)
    assert log.moves == moves
    assert len(log.sparsities) == moves[-1]
