import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cdl_lightning as cdl
from cdl_lightning.base.ranks import ALONE
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.classification.contrast import (
    NoisyBatches,
    class_energies,
    residual_contrast,
    temperature_for,
)
from cdl_lightning.jobs.tables.head import MaternKernel


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("sparsity", [1, 3])
def test_energies_and_their_gradient_are_those_of_each_class_s_own_code(masked, sparsity):
    groups, coder = torch.tensor([0, 1, 2, 1, 1, 0, 1, 2, 1, 2, 2]), cdl.OMP(sparsity)
    mask = torch.rand(20, 12) > 0.2 if masked else None
    seen = 1 if mask is None else mask
    x, atoms = torch.randn(20, 12).double() * seen, unit_rows(torch.randn(11, 12).double())
    atoms.requires_grad_()
    ours = class_energies(x, mask, atoms, groups, coder)
    lefts = (x - coder(x, atoms[groups == c], mask).decode(atoms[groups == c]) for c in range(3))
    expected = torch.stack([(left * seen).square().sum(1) for left in lefts], 1)
    torch.testing.assert_close(ours, expected)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(e, atoms, weights) for e in (ours, expected)))


def test_the_loss_equals_its_formula():
    e, targets = torch.rand(6, 3).double(), torch.arange(6) % 3
    own = e[range(6), targets].numpy()
    expected = -log_softmax(-e.numpy() / 0.2, 1)[range(6), targets] + 0.03 * own / 0.2
    assert float(residual_contrast(e, targets, 0.2)) == pytest.approx(expected.sum())


def test_the_temperature_is_a_tenth_of_the_mean_gap_to_the_least_energy():
    energies = torch.tensor([[1.0, 2, 6], [5, 5, 2]])
    assert temperature_for(energies) == pytest.approx(0.1 * (2 + 2) / 2)


def batches_of(rows):
    return NoisyBatches(rows, like=torch.empty(0), rng=np.random.default_rng(0), ranks=ALONE)


def test_a_view_has_gaussian_noise_and_the_variation_within_classes():
    """The first column tells the classes, the second varies within them, the third is constant."""
    targets = np.arange(400) % 2
    x = np.column_stack([2.0 * targets, np.resize([-1, -1, 1, 1], 400), np.full(400, 9)])
    batches = batches_of(Rows(x, targets))
    views, _, drawn_targets = zip(*(batches.draw() for _ in range(20)), strict=True)
    variances = torch.cat(views)[torch.cat(drawn_targets) == 0].var(0)

    # The median row is at a distance of 2 from the columns' medians, and two columns vary.
    gaussian_variance = (0.6 * 2) ** 2 / 2
    expected = [gaussian_variance, 1 + gaussian_variance + 2 * 0.8**2, 0]
    assert variances.tolist() == pytest.approx(expected, rel=0.1)


def test_batches_are_drawn_by_weight():
    targets = np.arange(100) % 2
    rows = Rows(torch.randn(100, 2).numpy(), targets).changed(all_weights=np.where(targets, 9, 1))
    assert batches_of(rows).draw().targets.float().mean() == pytest.approx(0.9, abs=0.06)


def test_votes_and_left_out_estimates_are_those_of_kernel_ridge_regression():
    x, labels, weights = (
        torch.randn(30, 4).double(),
        torch.randn(30, 2).double(),
        torch.rand(4) + 0.3,
    )
    kernel = MaternKernel(weights.double(), torch.tensor(0.3).double())
    gram = Matern(3**0.5 / weights.double().numpy(), nu=1.5)(x.numpy())
    peer = KernelRidge(alpha=0.3, kernel="precomputed")
    fitted = kernel(x, x) @ kernel.coefficients(x, labels, x, torch.ones(30))
    np.testing.assert_allclose(fitted, peer.fit(gram, labels).predict(gram), atol=1e-5)
    without_first = peer.fit(gram[1:, 1:], labels[1:]).predict(gram[:1, 1:])
    np.testing.assert_allclose(kernel.leave_one_out(x, labels)[:1], without_first, atol=1e-6)


def fit(trainer, x, y, *last, **options):
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 20, cdl.OMP(1)))
    run = trainer(cdl.AtomAssignment(), cdl.KSVDRefinement(5), *last, max_epochs=0)
    run.fit(module, cdl.VectorDataModule(x, y, val_fraction=0.2, **options))
    return module.model, run


@pytest.mark.parametrize("missing", [0, 0.2])
def test_contrast_improves_a_small_dictionary(trainer, digits, missing):
    x, y, new, truth = digits
    x = np.where(np.random.default_rng(0).random(x.shape) < missing, np.nan, x)
    plain, (model, run) = fit(trainer, x, y)[0], fit(trainer, x, y, cdl.ResidualContrast(100))
    assert (model.predict(new) == truth).mean() > (plain.predict(new) == truth).mean() + 0.02
    tags = EventAccumulator(run.log_dir).Reload().Tags()["scalars"]
    assert {"contrast_loss", "contrast_val_brier"} <= set(tags)


def test_steps_that_held_out_rows_reject_are_undone(trainer, digits, monkeypatch):
    plain, stage = fit(trainer, *digits[:2])[0], cdl.ResidualContrast(40)
    monkeypatch.setattr(
        "cdl_lightning.jobs.classification.contrast.residual_contrast",
        lambda *a: -residual_contrast(*a),
    )
    model, run = fit(trainer, *digits[:2], stage)
    torch.testing.assert_close(model.atoms, plain.atoms)
    assert stage.kept_steps == 0
    # There is a checkpoint after each quarter of the steps, and the stage ends at half way.
    checkpoints = EventAccumulator(run.log_dir).Reload().Scalars("contrast_val_brier")
    assert [checkpoint.step for checkpoint in checkpoints] == [0, 10, 20]


def test_contrast_needs_classes(trainer, digits):
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 20))
    with pytest.raises(ValueError, match="put AtomAssignment before"):
        trainer(cdl.ResidualContrast()).fit(module, cdl.VectorDataModule(*digits[:2]))


def test_the_contrast_follows_a_refit_of_an_earlier_stage(trainer, digits):
    x, y, new, truth = digits
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 20, cdl.OMP(1)))
    stages = cdl.AtomAssignment(), cdl.KSVDRefinement(5, refit=True), cdl.ResidualContrast(100)
    trainer(*stages, max_epochs=0).fit(module, cdl.VectorDataModule(x, y, val_fraction=0.2))
    plain = fit(trainer, x, y)[0]
    assert (module.model.predict(new) == truth).mean() > (plain.predict(new) == truth).mean() + 0.02
