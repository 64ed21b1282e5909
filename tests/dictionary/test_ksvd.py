import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.ksvd import sweep
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.dictionary.update import CodedRows


def textbook(x, atoms, z, seen, exact):
    atoms, z = atoms.copy(), z.copy()
    for j in range(len(atoms)):
        users = z[:, j] != 0
        if not users.any():
            continue
        w = seen[users]
        f = (x[users] - z[users] @ atoms + np.outer(z[users, j], atoms[j])) * w
        weight = z[users, j] ** 2 @ w
        d = (
            np.linalg.svd(f)[2][0]
            if exact
            else np.where(weight > 0, z[users, j] @ f / (weight + 1e-300), atoms[j])
        )
        atoms[j] = d / np.linalg.norm(d) * np.sign(d @ atoms[j])
        z[users, j] = f @ atoms[j] / (w @ atoms[j] ** 2)
    return atoms, np.square((x - z @ atoms) * seen).sum(1)


@pytest.mark.parametrize(("exact", "masked"), [(False, False), (True, False), (False, True)])
def test_a_sweep_equals_the_textbook(exact, masked):
    mask = torch.rand(80, 10) > (0.2 if masked else -1)
    x, atoms, coder = (
        torch.randn(80, 10).double() * mask,
        unit_rows(torch.randn(14, 10).double()),
        cdl.OMP(3),
    )
    z = coder(x, atoms, mask).to_dense()
    expected = textbook(x.numpy(), atoms.numpy(), z.numpy(), mask.numpy(), exact)
    result = sweep(atoms, CodedRows.of(x, mask if masked else None, atoms, coder), coder, exact)
    np.testing.assert_allclose(result.atoms, expected[0], atol=1e-9)
    np.testing.assert_allclose(result.rows.errors, expected[1], atol=1e-9)


@pytest.mark.parametrize(
    "settings", [Refinement(30), Refinement(30, "exact"), Refinement(10, batch_size=250)]
)
def test_a_planted_dictionary_is_found(settings):
    truth = unit_rows(torch.randn(24, 20))
    x = cdl.Codes(torch.rand(2000, 24).topk(2).indices, torch.randn(2000, 2), 24).decode(truth)
    rows = Rows(x.numpy())
    *_, (atoms, error) = refine(unit_rows(x[:24]), cdl.OMP(2), [(torch.arange(24), rows)], settings)
    assert ((truth @ atoms.T).abs().amax(1) > 0.98).sum() >= 21 and error < 0.25


def test_penalties_equal_their_formulas():
    own, others = (unit_rows(torch.randn(n, 5, dtype=torch.float64)) for n in (4, 9))
    idl, idb, itdb, bound = [], [], [], 1 - 1.3 / 2
    for i, d in enumerate(own):
        v = others @ d
        close = v.abs() > bound
        idl.append(2 * sum(v_k * b for v_k, b in zip(v, others, strict=True)))
        weighted = sum(max(abs(v_k) / bound, 1) * v_k * b for v_k, b in zip(v, others, strict=True))
        idb.append(weighted + 0.7 * (v[close].sign() @ others[close] - close.sum() * d))
        pairs = [
            (p, b)
            for k, p in enumerate(own)
            for b in others
            if k != i and abs(p @ d) - abs(b @ d) < 0.1
        ]
        itdb.append(sum(((b @ d).sign() * b - (p @ d).sign() * p for p, b in pairs), 0 * d))
    for penalty, expected in (
        (cdl.IDL(), idl),
        (cdl.IDB(barrier=0.7), idb),
        (cdl.ITDB(margin=0.2, share=1), itdb),
    ):
        torch.testing.assert_close(
            penalty.gradient(own, others, torch.Generator()), torch.stack(expected)
        )


@pytest.mark.parametrize("penalty", [cdl.IDL(0.2), cdl.IDB(0.2), cdl.ITDB(0.2)])
def test_penalties_part_the_classes_at_any_scale(digits, penalty):
    def overlap(scale, penalty):
        classes = Rows(digits[0] * scale, digits[1]).by_class()[:3]
        start = unit_rows(torch.cat([rows[:4].load()[0] for rows in classes]))
        groups = list(zip(torch.arange(12).split(4), classes, strict=True))
        *_, (atoms, _) = refine(start, cdl.OMP(2), groups, Refinement(4, penalty=penalty))
        return float((atoms[:4] @ atoms[4:].T).abs().mean())

    assert overlap(1024, penalty) == pytest.approx(overlap(1, penalty), abs=1e-4)
    assert overlap(1, penalty) < overlap(1, None) - 0.02


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("non_negative", [False, True])
def test_a_lasso_sweep_is_block_coordinate_descent(non_negative, positive):
    x, atoms = torch.randn(200, 10).double(), unit_rows(torch.rand(14, 10).double() ** 4)
    coder = cdl.Lasso(0.3, non_negative)
    result = sweep(atoms, CodedRows.of(x, None, atoms, coder), coder, positive=positive)
    z = coder(x, atoms).to_dense()
    for j, users in enumerate(z.T != 0):
        f = (x - z @ atoms + z[:, j, None] * atoms[j])[users]
        atoms[j] = unit_rows((z[users, j] @ f).clamp_min(0 if positive else -torch.inf))
        z[users, j] = torch.nn.functional.softshrink(f @ atoms[j], 0.3)
        z = z.relu() if non_negative else z
    torch.testing.assert_close(result.atoms, atoms)
    torch.testing.assert_close(result.rows.errors, (x - z @ atoms).square().sum(1))
