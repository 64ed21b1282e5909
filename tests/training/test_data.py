"""What training is fed: the split, the batches, the positives, and memories of negatives."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import cdl_lightning as cdl
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.preprocessing.steps import Standardise
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.training import views as sampling
from cdl_lightning.training.batches import ShuffledBatches
from cdl_lightning.training.views import Pairs


def test_the_split_is_stratified_and_statistics_come_from_training_rows(digits):
    x, y, _, _ = digits
    centring = cdl.Preprocessing(centre=True)
    split = cdl.VectorDataModule(x, y, val_fraction=0.2, preprocessing=centring).prepared.split
    train = split.train.index
    held_out = split.held_out.index
    assert sorted([*train, *held_out]) == list(range(900))
    assert np.bincount(y[held_out]).tolist() == (np.bincount(y) // 5).tolist()
    mean = split.preprocessor.find(Standardise).mean
    np.testing.assert_allclose(mean, x[train].astype(float).mean(0))


def test_ranks_share_each_global_batch_and_epochs_differ(digits):
    batches = ShuffledBatches(
        rows=Rows(digits[0]),
        batch_size=100,
        seed=0,
        collate=lambda rows, _: rows,
        next_number=count().__next__,
    )
    halves = [replace(batches, batch_size=50, ranks=Ranks(rank, 2))[13].index for rank in (0, 1)]
    assert np.array_equal(batches[13].index, np.concatenate(halves))
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(900))
    assert not np.array_equal(batches[0].index, batches[9].index)


@pytest.mark.parametrize("pool", [10_000, 300])
def test_partners_are_other_rows_of_the_same_kind(monkeypatch, digits, pool):
    monkeypatch.setattr("cdl_lightning.training.partners.NEIGHBOUR_POOL", pool)
    x, y, _, _ = digits
    rows = Rows(x, y)[100:]
    rng = np.random.default_rng(0)
    class_partners = sampling.ClassPartners(rows)
    near_partners = sampling.NearPartners(rows, (8, 8), rng)
    for partners, least_agreement in [(class_partners, 1), (near_partners, 0.7)]:
        drawn = partners(rows, rng).index
        assert (y[drawn] == y[100:]).mean() >= least_agreement
        assert (drawn != rows.index).mean() > 0.85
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
    recipe = Recipe(n_atoms=50, sparsity=3, steps=10, contrast_steps=20)
    preprocessing = cdl.Preprocessing(unit=True)
    in_memory = cdl.VectorDataModule(x, y, preprocessing=preprocessing)
    expected = recipe.fit_quietly(in_memory.dataset, in_memory.options)

    monkeypatch.setattr("cdl_lightning.data.rows._CACHE_ELEMENTS", 0)
    on_disk = cdl.VectorDataModule(source, label="y.npy", preprocessing=preprocessing)
    model = recipe.fit_quietly(on_disk.dataset, on_disk.options)
    torch.testing.assert_close(model.atoms, expected.atoms)
    assert (model.predict(digits[2]) == digits[3]).mean() > 0.93


def step(memory, layer, ids):
    """The memory's loss at temperature 1 for random views, those views, and their unit codes."""
    views = torch.randn(2 * len(ids), 8)
    codes = normalize(layer(views).detach())
    loss = memory(layer, Pairs(views, None, torch.tensor(ids)), codes, lambda t: t, 1.0)
    return loss, views, codes


def info_nce(codes, keys, negatives):
    positive = (codes * keys).sum(1).exp()
    negative = (codes @ negatives.T).exp().sum(1)
    return -(positive / (positive + negative)).log().mean()


def test_the_queue_contrasts_with_the_latest_codes_of_a_moving_average():
    queue = cdl.MomentumQueue(size=3, momentum=0.75)
    layer = cdl.DictionaryLayer(8, 12)
    first_atoms = layer.atoms.detach()
    _, _, old_codes = step(queue, layer, [0, 1])
    layer.set_atoms(torch.randn(12, 8))
    loss, views, codes = step(queue, layer, [2, 3])

    average = cdl.DictionaryLayer.from_atoms(0.75 * first_atoms + 0.25 * layer.atoms)
    other_views = [2, 3, 0, 1]
    keys = normalize(average(views))[other_views]
    torch.testing.assert_close(loss, info_nce(codes, keys, negatives=old_codes[:2]))
    assert queue.state["ids"].tolist() == [1, 2, 3]


def test_the_bank_keeps_a_running_code_which_is_the_row_s_positive():
    bank = cdl.MemoryBank()
    layer = cdl.DictionaryLayer(8, 12)
    _, _, old = step(bank, layer, [0, 1])
    loss, _, new = step(bank, layer, [1, 2])

    # Row 1 is in the bank. Row 2 is not, so each of its views has the other as its positive.
    keys = torch.stack([old[1], new[3], old[1], new[1]])
    torch.testing.assert_close(loss, info_nce(new, keys, negatives=old[:1]))
    torch.testing.assert_close(bank.state["codes"][1], normalize(old[1] + new[0], dim=0))
