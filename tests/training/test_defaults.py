"""The defaults in which docs/method.md says that we depart from the paper."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import cdl_lightning as cdl
from cdl_lightning.training.augmentations import draw_view

X = np.random.default_rng(0).standard_normal((256, 6))
Y = np.arange(256) % 2


def test_pretraining_is_adam_with_cosine_decay_on_batches_of_128(trainer):
    optimizers = []
    rates = []
    batch_sizes = []

    def record_step(trainer, module, optimizer):
        optimizers.append(type(optimizer))
        rates.append(optimizer.param_groups[0]["lr"])

    def record_batch(trainer, module, pairs, batch_number):
        batch_sizes.append(len(pairs.ids))

    watch = LambdaCallback(on_before_optimizer_step=record_step, on_train_batch_start=record_batch)
    module = cdl.SimCDL(cdl.DictionaryLayer(6, 8))
    trainer(watch, max_epochs=2).fit(module, cdl.VectorDataModule(X, val_fraction=0))

    assert optimizers == [torch.optim.Adam] * 4
    assert batch_sizes == [128] * 4
    decay = (1 + np.cos(np.pi * np.arange(4) / 4)) / 2
    np.testing.assert_allclose(rates, 0.05 / np.sqrt(6) * decay, rtol=1e-6)


def test_the_default_views_are_rotated_cut_out_and_noisy_but_not_blurred():
    rows = (torch.tensor(X), None)
    documented = [cdl.Rotation(2), cdl.Cutout(0.2), cdl.Noise(0.2)]
    torch.testing.assert_close(draw_view(None, (6,), rows, 0), draw_view(documented, (6,), rows, 0))


def test_the_two_views_of_a_row_get_independent_noise(trainer):
    """The rows are all equal, so a view less that row is its noise."""
    batches = []
    watch = LambdaCallback(on_train_batch_start=lambda _, __, pairs, ___: batches.append(pairs))
    data = cdl.VectorDataModule(
        np.ones((128, 6)), val_fraction=0, preprocessing=cdl.Preprocessing(), augment=[cdl.Noise()]
    )
    trainer(watch, max_steps=1).fit(cdl.SimCDL(cdl.DictionaryLayer(6, 8), start="random"), data)

    first_noise, second_noise = (batches[0].views - 1).reshape(2, -1).numpy()
    assert abs(np.corrcoef(first_noise, second_noise)[0, 1]) < 0.2


@pytest.mark.parametrize(
    ("task", "positives", "ksvd_follows"),
    [
        ("features", "neighbours", False),
        ("classify", "class", True),
        ("reconstruct", "views", True),
    ],
)
def test_each_task_s_positives_and_reconstruction_term(task, positives, ksvd_follows):
    run = cdl.Recipe(task, n_atoms=8, sparsity=2, steps=2).assemble(cdl.VectorDataModule(X, Y))
    assert run.module.settings.positives == positives
    assert (run.module.settings.reconstruction > 0) == ksvd_follows


def test_features_are_not_refined_unless_that_is_asked_for():
    def atoms(**settings):
        data = cdl.VectorDataModule(X)
        recipe = cdl.Recipe("features", n_atoms=8, steps=2, **settings)
        return recipe.fit_quietly(data.dataset, data.options).atoms

    default_atoms = atoms()
    assert torch.equal(default_atoms, atoms(refine_iter=0))
    assert not torch.allclose(default_atoms, atoms(refine_iter=1), atol=1e-3)


@pytest.mark.parametrize("penalty", [cdl.IDL(0.07), cdl.IDB(0.07), cdl.ITDB(0.07)], ids=repr)
def test_gamma_is_the_longest_step_that_an_atom_takes(penalty):
    atoms, others = torch.nn.functional.normalize(torch.tensor(X[:24])).split([4, 20])
    steps = penalty.push(atoms, others, torch.Generator().manual_seed(0))
    assert float(steps.norm(dim=1).max()) == pytest.approx(0.07)
