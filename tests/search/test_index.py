import copy
import json
import os
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import normalize

import cdl_lightning as cdl
from cdl_lightning.model.tensor_file import INDEX, Contents
from cdl_lightning.search.codec import WEIGHTS, Codec


def clustered(n_rows, seed):
    """Rows around 30 centres, which are the same for every seed."""
    centres = np.random.default_rng(0).standard_normal((30, 48))
    rng = np.random.default_rng(seed)
    return centres[rng.integers(30, size=n_rows)] + 0.5 * rng.standard_normal((n_rows, 48)) + 0.3


SAMPLE = clustered(1500, 1)
ROWS = clustered(2000, 2)
QUERIES = clustered(70, 3)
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
    codec = index.codec
    rows = []
    for code in codes:
        bits = int.from_bytes(code[1:].tobytes(), "little")
        row = codec.mean.clone()
        for levels, level_bits in zip(codec.levels, codec.level_bits.tolist(), strict=True):
            bits, level_index = divmod(bits, 2**level_bits)
            bits, atom_index = divmod(bits, len(codec.atoms))
            row += levels[level_index] * codec.atoms[atom_index]
        rows.append(row.numpy() * WEIGHTS[code[0]])
    return np.array(rows)


@pytest.mark.parametrize(("n_bytes", "n_queries"), [(4, 2), (7, 70), (24, 1), (24, 70)])
def test_the_scan_is_exact_over_just_the_bytes_that_are_saved(n_bytes, n_queries, monkeypatch):
    monkeypatch.setattr("cdl_lightning.search.scan._ROWS_PER_SPAN", 170)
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
    recall_at_8_bytes = recall(fitted(8).add(ROWS).search(QUERIES)[1])
    recall_at_64_bytes = recall(fitted(64).add(ROWS).search(QUERIES)[1])
    scores, rows = index.search(QUERIES)
    assert 0.3 < recall_at_8_bytes < recall(rows) - 0.15
    assert recall(rows) > 0.7
    assert recall_at_64_bytes > 0.95
    assert np.abs(scores - np.take_along_axis(COSINES, rows, 1)).mean() < 0.02

    scores, rows = index.search(QUERIES, rerank=ROWS)
    assert recall(rows) == 1
    np.testing.assert_allclose(scores, -np.sort(-COSINES)[:, :10], atol=1e-6)


def test_improving_slot_by_slot_lowers_the_error(index, monkeypatch):
    x = torch.tensor(normalize(ROWS)).float()
    codec = index.codec
    improved = (codec.decode(codec.choose_slots(x)) - x).norm()
    monkeypatch.setattr("cdl_lightning.kernels.packed.improve", lambda *arguments: None)
    assert improved < 0.99 * (codec.decode(codec.choose_slots(x)) - x).norm()


def test_parts_scales_and_types_change_nothing_and_equal_rows_come_in_order(index):
    parts = fitted().add(ROWS[:7] * 1e-30).add(ROWS[:0]).add(sparse.csr_array(ROWS[7:900]))
    parts.add(torch.tensor(ROWS[900:]))
    assert (parts.search(QUERIES * 1e200)[1] == index.search(QUERIES)[1]).mean() > 0.99
    copies = fitted().add(np.tile(ROWS[:5], (40, 1)))
    assert copies.search(ROWS[2], 4)[1].tolist() == [[2, 7, 12, 17]]
    assert index.search(QUERIES[:0], 3)[0].shape == (0, 3)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_loaded_index_answers_alike_keeps_its_ids_and_grows(index, mapped, monkeypatch):
    monkeypatch.setattr(
        "cdl_lightning.search.index_file._LEAST_MAPPED_BYTES", 0 if mapped else 2**24
    )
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
    path = Path("index.safetensors")
    index.save(path)
    whole = path.read_bytes()
    for broken, message in ((whole[:-5], "cut off"), (whole[:-1] + b"!", "checksum")):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=message):
            cdl.load(path)


def test_bad_input_is_named_and_stores_nothing(index):
    ids = list("abc")
    zero = ROWS[:3] * [[1], [1], [0]]
    holed = ROWS[:3].copy()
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


@pytest.mark.filterwarnings("ignore:The codes lose")
@pytest.mark.parametrize("shape", [(10, 3), (40, 300), (300, 2)])
def test_few_or_narrow_rows_find_themselves(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    rows = cdl.SparseIndex(random_state=0).fit(x).add(x).search(x, 1)[1][:, 0]
    assert (normalize(x) * normalize(x[rows])).sum(1).min() > 0.98


def test_threads_that_add_and_save_lose_no_row(monkeypatch):
    index = fitted()
    barrier = Barrier(4)
    encode = Codec.encode

    def encode_and_wait_for_the_other_threads(codec, x):
        codes = encode(codec, x)
        barrier.wait(60)
        return codes

    def add_and_save(start):
        index.add(ROWS[start : start + 50], range(start, start + 50)).save("index.safetensors")

    monkeypatch.setattr(Codec, "encode", encode_and_wait_for_the_other_threads)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_save, range(0, 400, 50)))

    for version in (index, cdl.load("index.safetensors"), pickle.loads(pickle.dumps(index))):
        assert len(version) == 400
        nearest_ids = version.ids(version.search(ROWS[:400], 1)[1][:, 0])
        assert nearest_ids.tolist() == [str(n) for n in range(400)]


def test_a_copy_grows_on_its_own():
    index = fitted().add(ROWS[:9])
    twin = copy.copy(index)
    index.add(ROWS[9])
    twin.add(ROWS[10])
    assert index.search(ROWS[9], 1)[1] == twin.search(ROWS[10], 1)[1] == 9


def test_a_file_that_would_not_open_is_not_written():
    index = fitted().add(ROWS[:3], list("abc"))
    index.save("index.safetensors")
    index._stored = index._stored.extended(index._stored.codes[:0], [b"d"])
    with pytest.raises(ValueError, match="3 rows but 4 ids"):
        index.save("index.safetensors")
    assert len(cdl.load("index.safetensors")) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("n_new", [0, 1])
def test_a_file_is_no_longer_mapped_when_it_is_replaced(monkeypatch, n_new):
    monkeypatch.setattr("cdl_lightning.search.index_file._LEAST_MAPPED_BYTES", 5000)
    cdl.SparseIndex(random_state=0).fit(ROWS[:60, :4]).add(ROWS[:, :4], range(2000)).save("small")

    def is_mapped():
        return os.path.abspath("small") in Path("/proc/self/maps").read_text()

    def replace_unless_mapped(draft, target):
        assert not is_mapped()

    loaded = cdl.load("small")
    assert is_mapped()
    monkeypatch.setattr(Path, "replace", replace_unless_mapped)
    loaded.add(ROWS[:n_new, :4], range(n_new)).save("small")


@pytest.mark.parametrize("prefix", ["e", None])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", np.arange(300) * 7.5),
        ("label", np.arange(300) % 5),
        ("price", np.linspace(0.1, 3, 300)),
        ("e48", np.arange(300) % 5),
        ("text", ["a", "b", "c"] * 100),
    ],
)
def test_a_column_that_is_no_coordinate_is_left_out_with_a_warning(name, values, prefix):
    frame = pd.DataFrame(ROWS[:300])
    if prefix:
        frame = frame.add_prefix(prefix)
    frame[name] = values
    with pytest.warns(UserWarning, match=f"Not part of the vectors: '{name}'"):
        index = cdl.SparseIndex(random_state=0).fit(frame)
    index.add(frame).add(frame[:0])
    for queries in (ROWS[:1], frame[:1], frame.iloc[:1, ::-1]):
        assert index.search(queries, 1, rerank=frame)[1].tolist() == [[0]]


def test_named_measurements_and_counts_are_all_coordinates():
    named = pd.DataFrame(np.c_[ROWS[:200, :3], ROWS[:200, 3:6].round()], columns=list("abcdef"))
    for frame in (named, pd.DataFrame(ROWS[:200].round()).add_prefix("pixel")):
        assert cdl.SparseIndex(random_state=0).fit(frame).columns == tuple(frame)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_column_of_vectors_is_read_alone_or_in_its_frame(index, library):
    module = pytest.importorskip(library)
    cells = {"id": range(70), "vector": QUERIES.tolist()}
    frame = module.table(cells) if library == "pyarrow" else module.DataFrame(cells)
    for queries in (frame, frame["vector"]):
        np.testing.assert_array_equal(index.search(queries), index.search(QUERIES))
    assert len(cdl.SparseIndex().fit(frame["vector"]).add(frame, frame["id"])) == 70


def test_ids_of_any_container_are_plain_text_and_missing_ones_are_refused():
    index = fitted()
    numbers = torch.arange(2)
    for ids in (numbers, list(numbers), pa.array([0, 1]), pd.Series([0.0, 1.0]), [b"0", b"1"]):
        index.add(ROWS[:2], ids)
        assert index.ids([len(index) - 2, len(index) - 1]).tolist() == ["0", "1"]
    for kind in (list, pd.Series, pa.array, lambda ids: pd.Series(ids, dtype="string")):
        with pytest.raises(ValueError, match="row 1 has no id"):
            index.add(ROWS[:2], kind(["a", None]))


def remove_held_out_errors(path):
    """Rewrite an index's file without that tensor, and with a checksum that matches."""
    header, tensors = INDEX.unseal(INDEX.read(path))
    del tensors["held_out_errors"]
    INDEX.write(path, INDEX.seal(Contents(header, tensors)))


@pytest.mark.parametrize("has_errors", [True, False])
def test_rows_that_are_coded_badly_are_refused_or_reported(has_errors):
    rng = np.random.default_rng(0)
    old = rng.standard_normal((1200, 8)) @ rng.standard_normal((8, 128))
    new = rng.standard_normal((1200, 8)) @ rng.standard_normal((8, 128))
    cdl.SparseIndex(random_state=0).fit(old[:800]).add(old[:800]).save("index.safetensors")
    if not has_errors:
        remove_held_out_errors("index.safetensors")
    index = cdl.load("index.safetensors")
    for rows in (new, np.vstack([old[800:], new[:50]])):
        with pytest.raises(ValueError, match=r"rows are unlike.*together"):
            index.add(rows)
    with warnings.catch_warnings(action="error"):
        assert len(index.add(old[800:])) == 1200
        cdl.SparseIndex(random_state=0).fit(np.vstack([old, new])).add(old).add(new)
    for rows, force in ((new[:1], False), (new[:99], True)):
        with pytest.warns(UserWarning, match=f"{len(rows)} of {len(rows)} rows are unlike"):
            index.add(rows, force=force)
    assert len(index) == 1300


def test_nearly_parallel_rows_are_ranked_by_their_differences():
    x = normalize(load_breast_cancer().data)
    _, found = cdl.SparseIndex(32, random_state=0).fit(x).add(x).search(x, k=10)
    exact = np.argsort(-x @ x.T)[:, :10]
    assert (found[:, :, None] == exact[:, None]).any(2).mean() > 0.7


def test_the_coding_error_is_measured_and_a_large_one_is_reported():
    x = torch.tensor(normalize(np.random.default_rng(0).standard_normal((300, 200)))).float()
    with pytest.warns(UserWarning, match="codes lose"):
        codec = cdl.SparseIndex(8, random_state=0).fit(x).codec
    expected = 1 - torch.cosine_similarity(codec.decode(codec.choose_slots(x)), x) ** 2
    np.testing.assert_allclose(codec.encode(x).errors, expected, atol=1e-5)
