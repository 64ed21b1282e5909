"""The map of pairs, and the split that keeps a row on one side."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch

import cdl_lightning as cdl
from cdl_lightning.data.preprocessing import pair_map
from cdl_lightning.data.preprocessing.pair_map import PairMap


def centred(first, second):
    both = np.vstack([first, second])
    return torch.tensor(both - both.mean(0))


def test_the_map_is_the_written_out_formula(pairs):
    x = centred(*pairs(500))
    fitted = PairMap.fit(x)
    a, b = np.split(x.double().numpy(), 2)
    noise = np.cov(np.vstack([a - b, b - a]).T / np.sqrt(2), bias=True)
    regularised = noise + fitted.ridge * np.trace(noise) / 32 * np.eye(32)
    signals, directions = scipy.linalg.eigh((a.T @ b + b.T @ a) / 1000, regularised)
    signals = (signals + signals.min()).clip(0) + 0.1
    expected = directions * (signals / (1 + signals)) @ directions.T

    matrix = fitted(torch.eye(32).double()).numpy()
    metric = matrix @ matrix.T
    np.testing.assert_allclose(metric / metric.trace(), expected / expected.trace(), atol=1e-5)
    torch.testing.assert_close(fitted.invert(fitted(x)), x, atol=1e-3, rtol=0)


def test_the_ridge_is_small_for_a_strong_nuisance_and_large_for_few_noisy_pairs(pairs):
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((100, 80))
    few = shared + 1.5 * rng.standard_normal((2, 100, 80))
    assert PairMap.fit(centred(*pairs(1000))).ridge <= 0.3
    assert PairMap.fit(centred(*few)).ridge >= 3


def test_wide_rows_are_mapped_within_their_principal_axes(pairs, monkeypatch):
    monkeypatch.setattr(pair_map, "_MOST_AXES", 20)
    x = centred(*pairs(500, n_features=100))
    fitted = PairMap.fit(x)
    assert fitted.noise_directions.shape == (20, 100)
    assert torch.cosine_similarity(*fitted(x).chunk(2)).mean() > 0.8


def linked(kind, n_rows=1200):
    """The numbers of each pair's two rows."""
    rng = np.random.default_rng(0)
    numbers = np.arange(n_rows)
    return {
        "disjoint": (numbers[::2], numbers[1::2]),
        "stars": (numbers[200:], numbers[200:] % 30),
        "stars, swapped": (numbers[200:] % 30, numbers[200:]),
        "chain": (numbers[:-1], numbers[1:]),
        "both ways": (numbers, numbers ^ 1),
        "random": tuple(rng.integers(n_rows, size=(2, 2 * n_rows))),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["disjoint", "stars", "stars, swapped", "chain", "both ways", "random"]
)
def test_no_row_is_on_both_sides_of_the_split(kind):
    x = np.random.default_rng(1).standard_normal((1200, 8))
    first, second = linked(kind)
    data = cdl.VectorDataModule(x[first], paired=x[second]).prepared
    train, held_out = data.split.train, data.split.held_out
    assert not set(train.raw()[:, 0].tolist()) & set(held_out.raw()[:, 0].tolist())
    assert len(held_out.pairs()) > 0.02 * len(first)

    n_divided = len(first) - len(train.pairs()) - len(held_out.pairs())
    assert n_divided <= {"chain": 0.04, "random": 0.15}.get(kind, 0) * len(first)
    assert [f" {n_divided} pair(s)" in note for note in data.notes] == [True] * bool(n_divided)


def test_a_users_groups_stay_whole(pairs):
    x, partners = pairs(400)
    groups = np.arange(400) % 20
    held_out = cdl.VectorDataModule(x, paired=partners, group=groups).prepared.split.held_out
    assert np.unique(groups[held_out.pairs().index], return_counts=True)[1].tolist() == [20, 20]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-1], "x has 50 rows but paired has 49"),
        (lambda x: x[:, :-1], "x has 32 features but paired has 31"),
        (lambda x: np.where(x > 20, np.inf, x), "paired: .*inf"),
    ],
)
def test_partners_that_do_not_match_are_refused(pairs, change, message):
    x, partners = pairs(50)
    with pytest.raises(ValueError, match=message):
        cdl.VectorDataModule(x, paired=change(partners))
    with pytest.raises(ValueError, match=message):
        cdl.DictionaryLearner().fit(x, paired=change(partners))


def read(first, second):
    first.to_csv("first.csv", index=False, na_rep="NA")
    second.to_csv("second.csv", index=False, na_rep="NA")
    rows = cdl.VectorDataModule(path="first.csv", paired="second.csv").dataset.rows.pairs()
    return np.stack([rows.raw(), rows.partners().raw()])


def blanked(frame, row):
    frame = frame.copy()
    frame.iloc[row] = np.nan
    return frame


def test_tables_pair_their_columns_by_name_and_their_rows_by_position(pairs):
    both = np.stack(pairs(30, n_features=3)).astype(float).round(3)
    first, second = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in both)
    np.testing.assert_allclose(read(first, second[["c", "a", "b"]]), both)
    np.testing.assert_allclose(read(first, second.add_prefix("document_")), both)

    with pytest.warns(UserWarning, match="1 pair.* left out"):
        np.testing.assert_allclose(read(first, blanked(second, 4)), np.delete(both, 4, 1))
    with pytest.warns(UserWarning, match="1 pair.* left out"):
        labelled = cdl.VectorDataModule(
            "first.csv", range(30), paired="second.csv", group=range(30)
        )
    assert labelled.dataset.classes.tolist() == [*range(4), *range(5, 30)]
    with pytest.warns(UserWarning, match="1 row.* left out"):
        np.testing.assert_allclose(read(blanked(first.iloc[[0, *range(30)]], 1), second), both)
    with pytest.raises(ValueError, match="empty rows in different places"):
        read(blanked(first, 2), blanked(second, 4))
    ids = [f"item{number}" for number in range(30)]
    with pytest.raises(ValueError, match="same ids in another order"):
        read(first.assign(id=ids), second.assign(id=ids[::-1]))
    with pytest.raises(ValueError, match="same ids in another order, from 'item3'"):
        read(first.assign(id=ids).drop(29), second.assign(id=ids).drop(3))
    for learner in (cdl.SparseIndex(), cdl.DictionaryLearner()):
        with pytest.raises(ValueError, match="same ids in another order"):
            learner.fit(first.assign(id=ids), paired=second.assign(id=ids[::-1]))


def test_one_file_may_hold_both_sides(pairs):
    x, partners = pairs(30)
    np.savez("both.npz", queries=x, documents=partners)
    pd.DataFrame({"queries": list(x), "documents": list(partners)}).to_parquet("both.parquet")
    for options in ({"path": "both.npz", "key": "queries"}, {"path": "both.parquet"}):
        rows = cdl.VectorDataModule(paired="documents", **options).dataset.rows.pairs()
        np.testing.assert_allclose([rows.raw(), rows.partners().raw()], [x, partners])
    with pytest.raises(ValueError, match="equals its own partner"):
        cdl.VectorDataModule(path="both.npz", key="queries", paired="both.npz")


def test_groups_that_share_rows_get_a_note(pairs):
    x, partners = pairs(200)
    x[:20] = x[0]
    with pytest.warns(UserWarning, match="20 groups share rows.* count as 1"):
        cdl.VectorDataModule(x, paired=partners, group=np.arange(200) % 20)


def test_the_map_sees_no_held_out_pair_and_pairs_in_order_are_split_at_random(pairs):
    x, partners = pairs(400)
    x += np.linspace(0, 300, 400)[:, None]
    options = {"preprocessing": cdl.Preprocessing(centre=True, pair_map=True)}
    data = cdl.VectorDataModule(x, paired=partners, **options).prepared
    held_out = data.split.held_out.pairs().index
    assert np.diff(held_out).mean() > 5 and np.median(np.diff(held_out)) > 1

    partners[held_out] *= -1
    changed = cdl.VectorDataModule(x, paired=partners, **options).prepared
    rows = torch.tensor(x)
    assert torch.equal(changed.preprocessor(rows)[0], data.preprocessor(rows)[0])


def test_random_pairs_choose_the_ridge_of_a_map_that_has_not_seen_them(pairs, monkeypatch):
    seen = []
    moments_of = pair_map._Moments.of

    def record(first, second):
        seen.append(first)
        return moments_of(first, second)

    monkeypatch.setattr(pair_map._Moments, "of", record)
    x, partners = pairs(200)
    x[:, 0] = np.arange(200)
    steps = cdl.Preprocessing(centre=True, pair_map=True)
    cdl.VectorDataModule(x, paired=partners, preprocessing=steps, val_fraction=0).train_dataloader()
    assert sorted(map(len, seen)) == [160, 200]
    assert np.ptp(min(seen, key=len)[:, 0].numpy()) > 180
