from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.preprocessing.steps import Standardise
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.training import views as sampling
from cdl_lightning.training.batches import ShuffledBatches
from cdl_lightning.training.views import Pairs


def test_the_split_is_stratified_and_statistics_come_from_training_rows(digits):
    data = cdl.VectorDataModule(
        *digits[:2], val_fraction=0.2, preprocessing=cdl.Preprocessing(centre=True)
    )
    split = data.prepared.split
    train, held = split.train.index, split.held_out.index
    assert sorted([*train, *held]) == list(range(900))
    assert np.bincount(digits[1][held]).tolist() == (np.bincount(digits[1]) // 5).tolist()
    mean = split.preprocessor.find(Standardise).mean
    np.testing.assert_allclose(mean, digits[0][train].astype(float).mean(0))


def test_ranks_share_each_global_batch_and_epochs_differ(digits):
    rows = Rows(digits[0])
    whole = ShuffledBatches(rows, 100, 0, lambda rows, _: rows, count().__next__)
    halves = [replace(whole, batch_size=50, ranks=Ranks(i, 2))[13].index for i in (0, 1)]
    assert np.array_equal(whole[13].index, np.concatenate(halves))
    assert sorted(np.concatenate([batch.index for batch in whole])) == list(range(900))
    assert not np.array_equal(whole[0].index, whole[9].index)


@pytest.mark.parametrize("pool", [10_000, 300])
def test_partners_are_other_rows_of_the_same_kind(monkeypatch, digits, pool):
    monkeypatch.setattr(sampling, "NEIGHBOUR_POOL", pool)
    rows, rng, y = Rows(*digits[:2])[100:], np.random.default_rng(0), digits[1]
    kinds = sampling.ClassPartners(rows), sampling.NearPartners(rows, (8, 8), rng)
    for partners, least in zip(kinds, (1, 0.7), strict=True):
        drawn = partners(rows, rng).index
        assert (y[drawn] == y[100:]).mean() >= least and (drawn != rows.index).mean() > 0.85
        assert drawn.min() >= 100


@pytest.mark.parametrize("source", ["x.npy", "shards"])
def test_rows_on_disk_give_the_model_that_rows_in_memory_give(
    monkeypatch, tmp_path, digits, source
):
    x, y = digits[:2]
    (tmp_path / "shards").mkdir()
    np.save("x.npy", x)
    np.save("y.npy", y)
    for number, part in enumerate(np.array_split(x, 11)):
        np.save(f"shards/part{number}.npy", part)
    monkeypatch.setattr("cdl_lightning.dictionary.passes.FULL_PASS_ELEMENTS", 100)
    monkeypatch.setattr("cdl_lightning.dictionary.passes.mini_batch_size", lambda _: 30)
    recipe, steps = (
        Recipe(n_atoms=50, sparsity=3, steps=10, contrast_steps=20),
        cdl.Preprocessing(unit=True),
    )
    data = cdl.VectorDataModule(x, y, preprocessing=steps)
    expected = recipe.fit_quietly(data.dataset, data.options)
    monkeypatch.setattr("cdl_lightning.data.rows._CACHE_ELEMENTS", 0)
    data = cdl.VectorDataModule(source, label="y.npy", preprocessing=steps)
    model = recipe.fit_quietly(data.dataset, data.options)
    torch.testing.assert_close(model.atoms, expected.atoms)
    assert (model.predict(digits[2]) == digits[3]).mean() > 0.93


def step(memory, layer, ids):
    """The memory's loss at temperature 1, the views, and their unit codes."""
    views = torch.randn(2 * len(ids), 8)
    codes = torch.nn.functional.normalize(layer(views).detach())
    return (
        memory(layer, Pairs(views, None, torch.tensor(ids)), codes, lambda t: t, 1.0),
        views,
        codes,
    )


def info_nce(codes, keys, negatives):
    positive = (codes * keys).sum(1).exp()
    return -(positive / (positive + (codes @ negatives.T).exp().sum(1))).log().mean()


def test_the_queue_contrasts_with_the_latest_codes_of_a_moving_average():
    queue, layer = cdl.MomentumQueue(size=3, momentum=0.75), cdl.DictionaryLayer(8, 12)
    first = layer.atoms.detach()
    _, _, old = step(queue, layer, [0, 1])
    layer.set_atoms(torch.randn(12, 8))
    loss, views, codes = step(queue, layer, [2, 3])
    average = cdl.DictionaryLayer.from_atoms(0.75 * first + 0.25 * layer.atoms)
    keys = torch.nn.functional.normalize(average(views))[[2, 3, 0, 1]]
    torch.testing.assert_close(loss, info_nce(codes, keys, old[:2]))
    assert queue.state["ids"].tolist() == [1, 2, 3]


def test_the_bank_keeps_a_running_code_which_is_the_row_s_positive():
    bank, layer = cdl.MemoryBank(), cdl.DictionaryLayer(8, 12)
    _, _, old = step(bank, layer, [0, 1])
    loss, _, new = step(bank, layer, [1, 2])
    torch.testing.assert_close(
        loss, info_nce(new, torch.stack([old[1], new[3], old[1], new[1]]), old[:1])
    )
    torch.testing.assert_close(
        bank.state["codes"][1], torch.nn.functional.normalize(old[1] + new[0], dim=0)
    )
