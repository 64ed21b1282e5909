"""The cautious values from which a stream's atoms learn."""

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.dictionary import relaxation
from cdl_lightning.dictionary.minibatch import StreamLearner
from cdl_lightning.dictionary.relaxation import relaxed
from cdl_lightning.dictionary.update import CodedRows, update_atoms


@pytest.fixture
def atoms():
    return unit_rows(torch.randn(80, 60).double())


@pytest.mark.parametrize("hidden_share", [0, 0.3])
@pytest.mark.parametrize("non_negative", [False, True])
def test_each_atom_in_turn_takes_a_share_of_its_product(
    atoms, non_negative, hidden_share, monkeypatch
):
    monkeypatch.setattr(relaxation, "_CACHED_ENTRIES", 7 * 60)
    is_observed = torch.rand(20, 60) >= hidden_share
    x = torch.randn(20, 60).double() * is_observed
    mask = is_observed if hidden_share else None
    rows = CodedRows.of(x, mask, atoms, cdl.OMP(4, non_negative=non_negative))
    result = relaxed(rows, atoms)

    assert torch.equal(result.codes.indices, rows.codes.indices)
    for row, residual in enumerate(x):
        for slot, index in enumerate(rows.codes.indices[row]):
            atom = atoms[index] * is_observed[row]
            value = 0.7 * (residual @ atom) / (atom @ atom)
            residual = residual - value * atom
            torch.testing.assert_close(result.codes.values[row, slot], value)
        torch.testing.assert_close(result.residual[row], residual)


def test_a_well_fitted_row_at_most_doubles_its_error(atoms):
    x = 3 * atoms[:20] + 2 * atoms[20:40] + 1e-3 * torch.randn(20, 60)
    x[0] = 0
    rows = CodedRows.of(x, None, atoms, cdl.OMP(2))
    result = relaxed(rows, atoms)
    torch.testing.assert_close(result.errors, 2 * rows.errors)
    torch.testing.assert_close(result.residual, result.codes.residual(x, None, atoms))


def test_no_value_changes_its_sign_and_a_spare_slot_stays_empty():
    atoms = unit_rows(torch.randn(80, 60).double() + 2)
    x = torch.randn(200, 60).double() + 1
    rows = CodedRows.of(x, None, atoms, cdl.OMP(40, non_negative=True))
    values = relaxed(rows, atoms).codes.values
    is_spare = rows.codes.values == 0
    assert is_spare.any() and not values[is_spare].any()
    assert (values >= 0).all()


@pytest.mark.parametrize(
    ("coder", "is_relaxed"),
    [(cdl.OMP(16), True), (cdl.OMP(15), False), (cdl.MatchingPursuit(16), False)],
)
def test_a_stream_learns_from_them_if_its_codes_are_long(atoms, coder, is_relaxed):
    x = torch.randn(300, 60).double()
    rows = CodedRows.of(x, None, atoms, coder)
    update = StreamLearner(coder).update(atoms, x, None)

    torch.testing.assert_close(update.rows.errors, rows.errors)  # The scores are the coder's.
    if is_relaxed:
        rows = relaxed(rows, atoms)
    torch.testing.assert_close(update.atoms, update_atoms(atoms, rows, atoms.new_zeros(80)))
