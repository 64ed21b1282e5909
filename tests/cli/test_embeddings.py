import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import cdl_lightning as cdl
from cdl_lightning.cli import search
from cdl_lightning.cli.main import main
from cdl_lightning.reading import Block

TOPICS = ["=card", "<b>loan</b>", "rate", "login", "refund", "fraud"]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    topics = np.arange(600) // 100
    vectors = 2 * np.eye(6, 20)[topics] + 0.3 * rng.standard_normal((600, 20))
    texts = [f"{TOPICS[topic]} question number {n}" for n, topic in enumerate(topics)]
    ids = [f"doc-{n}" for n in range(600)]
    frame = pd.DataFrame({"id": ids, "text": texts, "embedding": list(vectors)})
    frame.to_parquet("rows.parquet")
    return frame


def table(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


def test_index_add_and_search(frame, command):
    vectors = np.stack(frame.embedding)
    frame[:500].assign(likes=np.arange(500) % 7 * 100).to_parquet("first.parquet")
    frame[500:].to_parquet("rest.parquet", index=False)
    np.save("queries.npy", vectors[[3, 550]])
    command("index", "first.parquet", "--out", "index.safetensors")
    with pytest.raises(SystemExit, match="exists"):
        command("index", "rest.parquet", "--out", "index.safetensors")
    command("index", "rest.parquet", "--out", "index.safetensors", "--add")
    matches = table(command("search", "index.safetensors", "queries.npy", "--k", 4))
    assert matches[matches["rank"] == 1].match.tolist() == ["doc-3", "doc-550"]
    assert len(matches) == 8
    exact = table(
        command("search", "index.safetensors", "rest.parquet", "--rerank", "rows.parquet")
    )
    first = exact[exact["rank"] == 1]
    assert (first["query"] == first.match).all()
    assert np.allclose(first.score, 1)
    with pytest.raises(SystemExit, match="is an index"):
        command("predict", "index.safetensors", "rest.parquet")


def test_the_columns_of_queries_are_matched_by_name(frame, command):
    wide = pd.DataFrame(np.stack(frame.embedding)).add_prefix("d")
    wide.to_csv("rows.csv", index=False)
    wide.iloc[[9, 400], ::-1].to_csv("queries.csv", index=False)
    command("index", "rows.csv", "--out", "index.safetensors", "--bytes", 16)
    matches = table(command("search", "index.safetensors", "queries.csv", "--k", 1))
    assert matches.match.tolist() == [9, 400]


def test_lists_in_a_csv_one_query_and_a_column_that_dwarfs_the_others(frame, command):
    frame.assign(embedding=frame.embedding.map(np.ndarray.tolist)).to_csv("lists.csv", index=False)
    np.save("query.npy", frame.embedding[77])
    command("index", "lists.csv", "--out", "index.safetensors")
    assert table(command("search", "index.safetensors", "query.npy")).match[0] == "doc-77"
    wide = pd.DataFrame(np.stack(frame.embedding)).add_prefix("d")
    wide.assign(d20=1990 + np.arange(600) / 30).to_csv("large.csv", index=False)
    with pytest.raises(SystemExit, match="'d20' is nearly all"):
        command("index", "large.csv", "--out", "other.safetensors")


def test_the_sample_is_from_all_over_a_sorted_file(monkeypatch):
    monkeypatch.setattr(search, "sample_size", lambda width, are_pairs: 500)
    monkeypatch.setattr(search, "chunk_rows", lambda size: 1)
    blocks = (Block(rows, None) for rows in np.arange(9900.0).reshape(99, 100, 1))
    counts, _ = np.histogram(search._uniform_sample(blocks, False).rows, 5, (0, 9900))
    assert counts == pytest.approx([100] * 5, abs=25)


def test_atoms_are_shown_by_their_strongest_texts(frame, command):
    coder = '{"class_path": "OMP", "init_args": {"sparsity": 3, "non_negative": true}}'
    model_options = ["--model.n_atoms", 12, "--model.coder", coder]
    command("fit", "--data.path", "rows.parquet", *model_options, "--out", "run")
    atoms = table(command("atoms", "run", "rows.parquet", "--text", "text", "--top", 3))
    z = cdl.load("run").encode(np.stack(frame.embedding)).to_dense().numpy()[:, atoms.atom]
    assert atoms.strongest_1.str.lstrip("'").tolist() == frame.text[z.argmax(0)].tolist()
    np.testing.assert_allclose(atoms.share_of_rows, (z > 0).mean(0), rtol=1e-3)
    topics = atoms.filter(like="strongest").map(lambda text: text.split()[0])
    assert (topics.nunique(axis=1) == 1).all()
    assert "'=card" in topics.values
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;loan&lt;/b&gt; question" in page
    assert "<b>loan" not in page


def test_atoms_of_images_are_shown_by_pictures(command):
    np.save("digits.npy", load_digits().images[:300])
    model_options = ["--task", "reconstruct", "--model.n_atoms", 9]
    command("fit", "--data.path", "digits.npy", *model_options, "--out", "run")
    command("atoms", "run", "digits.npy", "--out", "atoms.html")
    assert Path("atoms.html").read_text().count("data:image/png") == 9


@pytest.mark.parametrize("header", [True, False])
def test_a_label_is_no_part_of_the_vector(frame, capsys, header):
    wide = pd.DataFrame(np.stack(frame.embedding)).add_prefix("d").assign(label=np.arange(600) % 5)
    wide.to_csv("rows.csv", index=False, header=header)
    main(["index", "rows.csv", "--out=index.safetensors"])
    name = "label" if header else "column_21"
    assert f"Not part of the vectors: '{name}'" in capsys.readouterr().err.splitlines()
    assert cdl.load("index.safetensors").search(frame.embedding[9], 1)[1] == 9


def test_rows_on_another_topic_or_without_an_id_are_not_added(command):
    rng = np.random.default_rng(0)
    for name in ("old", "new"):
        np.save(name, rng.standard_normal((500, 8)) @ rng.standard_normal((8, 128)))
    command("index", "old.npy", "--out=index.safetensors")
    with pytest.raises(SystemExit, match="of 500 rows are unlike"):
        command("index", "new.npy", "--out=index.safetensors", "--add")
    assert len(cdl.load("index.safetensors")) == 500
    pd.DataFrame({"id": [*"abcdefghijk", None], "v": list(rng.random((12, 4)))}).to_parquet("a.pq")
    with pytest.raises(SystemExit, match="row 11 has no id"):
        command("index", "a.pq", "--out=other.safetensors")
