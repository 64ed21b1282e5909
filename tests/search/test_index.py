import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import sparse
from sklearn.preprocessing import normalize

import cdl_lightning as cdl
from cdl_lightning.search.codec import WEIGHTS


def clustered(n_rows, seed):
    centres, rng = np.random.default_rng(0).standard_normal((30, 48)), np.random.default_rng(seed)
    return centres[rng.integers(30, size=n_rows)] + 0.5 * rng.standard_normal((n_rows, 48)) + 0.3


SAMPLE, ROWS, QUERIES = clustered(1500, 1), clustered(2000, 2), clustered(70, 3)
COSINES = normalize(QUERIES) @ normalize(ROWS).T


def recall(rows):
    truth = np.argsort(-COSINES, 1)[:, :10]
    return (rows[:, :, None] == truth[:, None]).any(2).mean()


def fitted(n_bytes=24):
    return cdl.SparseIndex(n_bytes, random_state=0).fit(SAMPLE)


@pytest.fixture(scope="module")
def index():
    return fitted().add(ROWS, ids=[f"é{n}" for n in range(2000)])


def unpacked(index, codes):
    """The rows that the bytes stand for, read with Python's own integers."""
    codec, made = index.codec, []
    for row in codes:
        bits, total = int.from_bytes(row[1:].tobytes(), "little"), codec.mean.clone()
        for levels, width in zip(codec.levels, codec.level_bits.tolist(), strict=True):
            bits, pick = divmod(bits, 2**width)
            bits, atom = divmod(bits, len(codec.atoms))
            total += levels[pick] * codec.atoms[atom]
        made.append(total.numpy() * WEIGHTS[row[0]])
    return np.array(made)


@pytest.mark.parametrize(("n_bytes", "n_queries"), [(4, 2), (7, 70), (24, 1), (24, 70)])
def test_the_scan_is_exact_over_just_the_bytes_that_are_saved(n_bytes, n_queries, monkeypatch):
    monkeypatch.setattr("cdl_lightning.search.scanning._SPAN", 170)
    index = fitted(n_bytes).add(ROWS[:300]).add(ROWS[300:400])
    index.save("index.safetensors")
    saved = safetensors.torch.load_file("index.safetensors")
    assert [name for name, t in saved.items() if 400 in t.shape] == ["codes"]
    assert saved["codes"].nbytes == 400 * n_bytes
    expected = normalize(QUERIES[:n_queries]) @ unpacked(index, saved["codes"].numpy()).T
    scores, rows = index.search(QUERIES[:n_queries], 25)
    np.testing.assert_allclose(scores, -np.sort(-expected)[:, :25], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(expected, rows, 1), scores, atol=1e-5)


def test_more_bytes_recall_more_and_reranking_is_exact(index):
    small, large = (recall(fitted(n).add(ROWS).search(QUERIES)[1]) for n in (8, 64))
    scores, rows = index.search(QUERIES)
    assert 0.3 < small < recall(rows) - 0.15 and recall(rows) > 0.7 and large > 0.95
    assert np.abs(scores - np.take_along_axis(COSINES, rows, 1)).mean() < 0.02
    scores, rows = index.search(QUERIES, rerank=ROWS)
    assert recall(rows) == 1
    np.testing.assert_allclose(scores, -np.sort(-COSINES)[:, :10], atol=1e-6)


def test_improving_slot_by_slot_lowers_the_error(index, monkeypatch):
    x, codec = torch.tensor(normalize(ROWS)).float(), index.codec
    improved = (codec.decode(*codec.choose(x)) - x).norm()
    monkeypatch.setattr("cdl_lightning.search.codec._SWEEPS", 0)
    assert improved < 0.99 * (codec.decode(*codec.choose(x)) - x).norm()


def test_parts_scales_and_types_change_nothing_and_equal_rows_come_in_order(index):
    parts = fitted().add(ROWS[:7] * 1e-30).add(ROWS[:0]).add(sparse.csr_array(ROWS[7:900]))
    parts.add(torch.tensor(ROWS[900:]))
    assert (parts.search(QUERIES * 1e200)[1] == index.search(QUERIES)[1]).mean() > 0.99
    copies = fitted().add(np.tile(ROWS[:5], (40, 1)))
    assert copies.search(ROWS[2], 4)[1].tolist() == [[2, 7, 12, 17]]
    assert index.search(QUERIES[:0], 3)[0].shape == (0, 3)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_loaded_index_answers_alike_keeps_its_ids_and_grows(index, mapped, monkeypatch):
    monkeypatch.setattr("cdl_lightning.search.storage._COPIED_BYTES", 2**24 * (not mapped))
    index.save("index.safetensors")
    loaded = cdl.load("index.safetensors")
    np.testing.assert_array_equal(loaded.search(QUERIES), index.search(QUERIES))
    loaded.add(QUERIES[:1], ids=["new"]).save("index.safetensors")
    for grown in (loaded, cdl.load("index.safetensors")):
        rows = grown.search([QUERIES[0], ROWS[5]], 1)[1]
        assert grown.ids(rows).tolist() == [["new"], ["é5"]]


def test_format_1_gives_its_pinned_answers():
    folder = Path(__file__).parents[1] / "fixtures"
    pinned = json.loads((folder / "index-v1-answers.json").read_text())
    index = cdl.load(folder / "index-v1.safetensors")
    scores, rows = index.search(pinned["queries"], 3)
    assert index.ids(rows).tolist() == pinned["ids"]
    np.testing.assert_allclose(scores, pinned["scores"], atol=1e-5)


def test_a_frame_s_columns_are_matched_by_name_also_after_saving_twice():
    frame = pd.DataFrame(SAMPLE).add_prefix("e")
    cdl.SparseIndex(random_state=0).fit(frame).add(frame).save("index.safetensors")
    cdl.load("index.safetensors").save("index.safetensors")
    rows = cdl.load("index.safetensors").search(frame.iloc[:2, ::-1], 1)[1]
    assert rows.tolist() == [[0], [1]]


def test_a_damaged_file_is_refused(index):
    index.save(path := Path("index.safetensors"))
    whole = path.read_bytes()
    for broken, message in ((whole[:-5], "cut off"), (whole[:-1] + b"!", "checksum")):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=message):
            cdl.load(path)


def test_bad_input_is_named_and_stores_nothing(index):
    holed, zero, ids = ROWS[:3].copy(), ROWS[:3] * [[1], [1], [0]], list("abc")
    holed[1, 4] = np.nan
    for call, message in (
        (lambda: index.search(QUERIES[:, :5]), "queries have 5 features, but the index has 48"),
        (lambda: index.search(holed), "query 1 has a missing"),
        (lambda: index.search(QUERIES, 2001), "k=2001, but the index holds 2,000"),
        (lambda: index.search(QUERIES, 0), "k must be"),
        (lambda: index.search(QUERIES, rerank=SAMPLE), "rerank has 1,500 rows"),
        (lambda: index.search(QUERIES, rerank=ROWS[::-1]), "in the same order"),
        (lambda: index.add(ROWS[:3], "abc"), "an id for each row"),
        (lambda: index.add(zero, ids), "row 2 is all zeros"),
        (lambda: index.add(ROWS[:3]), "index's rows have ids, but the new ones have none"),
        (lambda: index.add(ROWS[:2], ids), "2 rows but 3 ids"),
        (lambda: index.fit(SAMPLE), "would lose"),
        (lambda: cdl.SparseIndex().add(ROWS), "call fit"),
        (lambda: cdl.SparseIndex(3), "at least 4"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert len(index) == 2000


@pytest.mark.parametrize("shape", [(10, 3), (40, 300), (300, 2)])
def test_few_or_narrow_rows_find_themselves(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    rows = cdl.SparseIndex(random_state=0).fit(x).add(x).search(x, 1)[1][:, 0]
    assert (normalize(x) * normalize(x[rows])).sum(1).min() > 0.98
