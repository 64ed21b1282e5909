"""What pretraining minimises and how it steps; what assignment and refinement optimise."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy.special import logsumexp
from sklearn.linear_model import orthogonal_mp
from sklearn.preprocessing import normalize

import cdl_lightning as cdl


def simcdl(atoms, sparsity=1, **settings):
    layer = cdl.DictionaryLayer.from_atoms(torch.tensor(atoms), cdl.OMP(sparsity))
    return cdl.SimCDL(layer, **settings)


def as_they_are(x, y=None, augment=()):
    """Every row in every batch, with no preprocessing."""
    return cdl.VectorDataModule(
        x, y, len(x), val_fraction=0, preprocessing=cdl.Preprocessing(), augment=list(augment)
    )


def standing_still(parameters, lr):
    return torch.optim.SGD(parameters, lr=0.0)


@pytest.fixture
def problem():
    """Rows and unit atoms."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((24, 8)), normalize(rng.standard_normal((12, 8)))


@pytest.mark.parametrize(
    ("temperature", "contrastive", "reconstruction"), [(0.2, 1, 0), (1.5, 0.3, 7), (0.5, 0, 2)]
)
def test_the_loss_is_the_weighted_sum_of_its_terms(
    trainer, problem, temperature, contrastive, reconstruction
):
    x, atoms = problem
    weights = {"contrastive": contrastive, "reconstruction": reconstruction}
    module = simcdl(atoms, 3, temperature=temperature, **weights)
    trainer(max_epochs=1, log_every_n_steps=1).fit(module, as_they_are(x))

    z = orthogonal_mp(atoms.T, x.T, n_nonzero_coefs=3).T
    views = normalize(np.vstack([z, z]))
    logits = views @ views.T / temperature
    np.fill_diagonal(logits, -np.inf)
    nt_xent = logsumexp(logits, axis=1).mean() - 1 / temperature  # A row's two views are equal.
    error = np.mean(np.square(x - z @ atoms).sum(1) / np.square(x).sum(1))
    expected = contrastive * nt_xent + reconstruction * error
    assert module.curves["train_loss"][0][1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_the_rate_follows_its_schedule(trainer, problem, schedule):
    rates = []
    watch = LambdaCallback(
        on_before_optimizer_step=lambda _, __, used: rates.append(used.param_groups[0]["lr"])
    )
    module = simcdl(problem[1], 3, learning_rate=0.02, schedule=schedule)
    trainer(watch, max_epochs=6).fit(module, as_they_are(problem[0]))
    decay = (1 + np.cos(np.pi * np.arange(6) / 6)) / 2 if schedule == "cosine" else np.ones(6)
    np.testing.assert_allclose(rates, 0.02 * decay, rtol=1e-6)


def test_every_step_starts_from_weights_of_unit_length(trainer, problem):
    """Weights that grew would take ever smaller turns at one and the same rate."""
    x, atoms = problem
    lengths = []
    watch = LambdaCallback(
        on_train_batch_start=lambda _, m, *__: lengths.append(m.layer.weight.detach().norm(dim=1))
    )
    module = simcdl(atoms, 3, learning_rate=0.2)
    trainer(watch, max_epochs=4).fit(module, as_they_are(x))
    assert np.abs(module.model.atoms.numpy() - atoms).max() > 0.1
    np.testing.assert_allclose(torch.stack(lengths), 1, atol=1e-5)


def test_each_step_draws_new_noise_of_the_level_asked_for(trainer):
    """All rows equal the one atom, which stands still, so the loss is the noise's energy."""
    atom = np.eye(1, 32)
    module = simcdl(atom, contrastive=0, reconstruction=1, optimizer=standing_still)
    data = as_they_are(atom.repeat(200, 0), augment=[cdl.Noise(0.1)])
    trainer(max_epochs=5, log_every_n_steps=1).fit(module, data)
    losses = np.array([loss for _, loss in module.curves["train_loss"]])
    assert len(losses) == 5
    np.testing.assert_allclose(losses, 0.1**2 / 3 * 31 / 32, rtol=0.2)  # Sigma is uniform.
    assert np.diff(np.sort(losses)).min() > 1e-5 * losses.mean()


def test_a_small_class_gets_the_atom_that_all_of_its_rows_use(trainer):
    """By raw counts, the large class's 120 rows would outweigh the small one's 10."""
    x = np.eye(2).repeat([130, 80], 0)
    y = np.repeat(["small", "large"], [10, 200])
    module = simcdl(np.eye(2))
    assignment = cdl.AtomAssignment()
    trainer(assignment, max_epochs=0).fit(module, as_they_are(x, y))
    assert assignment.usage.tolist() == [[120, 80], [10, 0]]
    assert module.model.predict(np.eye(2)).tolist() == ["small", "large"]


def test_refinement_reports_the_error_with_which_a_pass_coded_its_rows(trainer, problem):
    x, atoms = problem
    refinement = cdl.KSVDRefinement(2)
    trainer(refinement, max_epochs=0).fit(simcdl(atoms, 3), as_they_are(x))
    residual = x - orthogonal_mp(atoms.T, x.T, n_nonzero_coefs=3).T @ atoms
    assert refinement.errors[0] == pytest.approx(
        np.linalg.norm(residual) / np.linalg.norm(x), rel=1e-4
    )
    assert len(refinement.errors) == 2 and refinement.errors[1] < refinement.errors[0]


@pytest.mark.parametrize(("trim", "n_kept"), [(0, 40), (0.25, 30)])
def test_trimming_leaves_out_the_worst_fitted_rows(trainer, trim, n_kept):
    x = np.array([[1.0, 0, 0], [1, 2, 0]]).repeat([30, 10], 0)
    x += 0.05 * np.random.default_rng(0).standard_normal(x.shape)
    module = simcdl(np.eye(1, 3))
    refinement = cdl.KSVDRefinement(1, "exact", trim=trim)
    trainer(refinement, max_epochs=0).fit(module, as_they_are(x))
    axis = np.linalg.svd(x[:n_kept])[2][0]
    assert abs(module.model.atoms.numpy()[0] @ axis) == pytest.approx(1, abs=1e-6)
