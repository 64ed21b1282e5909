import datetime as dt
import json
import struct
import uuid
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import io, sparse

from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.reading import Layout, read, stream

X = np.array([[0, 1.5, 2], [3, 0, 4], [5, 6, 0], [0, 0, 7]])
ALL = np.arange(4)


def written(text, name="t.txt"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def streamed(path, schema):
    return np.concatenate([block.rows for block in stream(path, Layout(schema=schema))]).tolist()


def test_a_workbook_with_a_cover_sheet_and_a_title():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("data")
    for row in (
        ["Sales"],
        [],
        [None, "id", "x", "day", "y"],
        [None, 7, 1.5, dt.datetime(2024, 1, 1), 1.0],
        [None, "08", "2", "2024-01-02", "b"],
    ):
        sheet.append(row)
    book.save("t.xlsx")
    data = read("t.xlsx", Layout(label="y"))
    assert data.rows.tolist() == [[1.5, 1, 0], [2, 2, 1]]
    assert "'data'" in data.notes[0]
    assert (data.ids, data.labels) == (["7", "08"], ["1", "b"])
    sheet["C5"] = "#DIV/0!"
    book.save("t.xlsx")
    with pytest.raises(ValueError, match="row 5, column 'x': '#DIV/0!'"):
        read("t.xlsx")


def test_json_records_whose_keys_and_types_vary(monkeypatch):
    monkeypatch.setattr("cdl_lightning.reading.json_table._BLOCK_ROWS", 1)
    records = [
        {"a": 1, "v": [1, 2]},
        {"v": [0.5, 3], "a": "2.5", "b": {"c": 4}},
        {"a": 3, "v": None},
    ]
    rows = [[1, 1, 2, np.nan], [2.5, 0.5, 3, 4], [3, np.nan, np.nan, np.nan]]
    for text in ("\n\n".join(map(json.dumps, records)), json.dumps(records, indent=1)):
        data = read(written(text, "t.json"))
        np.testing.assert_array_equal(data.rows, rows)
        np.testing.assert_array_equal(streamed("t.json", data.schema), rows)
    with pytest.raises(ValueError, match="columns, not records"):
        read(written(pd.DataFrame(X).to_json(), "t.json"))
    with pytest.raises(ValueError, match="line 2: this is not JSON"):
        read(written('{"a": 1}\n{"a": \n', "t.jsonl"))


def test_arff():
    head = "% note\n@relation r\n@attribute 'a b' numeric\n@attribute c {1,2}\n"
    tail = "@attribute d date yyyy-MM-dd\n@attribute y {é,n}\n@data\n"
    name = written(head + tail + "1.5,2,2024-01-01,é\n?,1,2023-01-01,n\n", "t.arff")
    data = read(name, Layout(label="y"))
    np.testing.assert_array_equal(data.rows, [[1.5, 1, 2024, 0], [np.nan, 0, 2023, 6]])
    assert data.labels == ["é", "n"]


def test_an_unquoted_arff_name_may_hold_a_comma():
    text = "@relation r\n@attribute a,b numeric\n@attribute c numeric\n@data\n1,2\n3,4\n"
    assert read(written(text, "t.arff")).schema.columns == ("a,b", "c")


@pytest.mark.parametrize("first", [0, 1])
def test_svmlight_keeps_its_numbering_for_new_rows(first):
    data = read(written(f"+1 {first}:2 {first + 2}:3\n-1 {first + 1}:4\n"))
    assert data.rows[ALL[:2]].tolist() == [[2, 0, 3], [0, 4, 0]]
    assert list(data.labels) == [1, -1]
    assert streamed(written(f"0 {first + 1}:5\n"), data.schema) == [[0, 5, 0]]


@pytest.mark.parametrize(("top", "end"), [("", "\n"), ("4 3\n", " \n")])
def test_word_vectors(top, end):
    tokens = ["the", '"', "2008", '12"']
    lines = (" ".join([token, *map(str, row)]) + end for token, row in zip(tokens, X, strict=True))
    data = read(written(top + "".join(lines)))
    assert data.rows.tolist() == X.tolist()
    assert data.ids == tokens
    assert streamed("t.txt", data.schema) == X.tolist()


def test_parquet_with_a_null_list_a_struct_and_uuids():
    ids = [uuid.uuid4() for _ in range(2)]
    columns = {"id": pa.array([i.bytes for i in ids], pa.binary(16)), "v": [None, [1.0, 2]]}
    pq.write_table(pa.table(columns | {"s": [{"a": 3}, {"a": 4}]}), "t.parquet")
    data = read("t.parquet")
    np.testing.assert_array_equal(data.rows, [[np.nan, np.nan, 3], [1, 2, 4]])
    assert data.ids == list(map(str, ids))
    spread = Schema.of_table((Column("v[1]"), Column("v[0]")))
    np.testing.assert_array_equal(streamed("t.parquet", spread), [[np.nan, np.nan], [2, 1]])


def test_partitioned_parquet_with_a_named_index():
    frame = pd.DataFrame({"x": [1.5, 2, 3], "y": list("aab")}, pd.Index([9, 4, 6], name="key"))
    frame.to_parquet("d", partition_cols=["y"])
    data = read("d", Layout(label="y"))
    assert data.rows.tolist() == [[1.5], [2], [3]]
    assert (data.labels, data.ids) == (list("aab"), list("946"))


def test_matlab_v73():
    with h5py.File("t.mat", "w", userblock_size=512) as file:
        file["X"] = X.T
        file["y"] = [[1.0, 2, 2, 1]]
        matrix = sparse.csc_array(X)
        group = file.create_group("S")
        group.attrs["MATLAB_sparse"] = 4
        group["data"] = matrix.data
        group["ir"] = matrix.indices
        group["jc"] = matrix.indptr
    with Path("t.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    for key in (None, "S"):
        data = read("t.mat", Layout(key=key))
        assert data.rows[ALL].tolist() == X.tolist()
        assert data.labels.tolist() == [1, 2, 2, 1]


def test_matlab_beside_a_string_object():
    def element(kind, body):
        return struct.pack("<II", kind, len(body)) + body + bytes(-len(body) % 8)

    io.savemat("n.mat", {"n": np.uint32([[1]])})
    io.savemat("t.mat", {"rows": X})
    names = b"".join(element(1, name) for name in (b"note", b"MCOS", b"string"))
    body = element(6, struct.pack("<II", 17, 0)) + names + Path("n.mat").read_bytes()[128:]
    Path("t.mat").write_bytes(Path("t.mat").read_bytes() + element(14, body))
    assert read("t.mat").rows.tolist() == X.tolist()


def test_npz_sparse_and_with_two_matrices():
    sparse.save_npz("s.npz", sparse.csc_array(X))
    np.savez("two.npz", X_test=X[:2], X_train=X)
    assert streamed("s.npz", Schema((3,))) == streamed("two.npz", Schema((3,))) == X.tolist()


def test_a_fortran_ordered_stack_stays_mapped():
    stack = np.arange(24.0).reshape(4, 2, 3)
    np.save("f.npy", np.asfortranarray(stack))
    rows = read("f.npy").rows
    np.lib.format.open_memmap("f.npy")[3, 1, 2] = -1
    assert rows[ALL].ravel().tolist() == [*range(23), -1]


def test_row_names_from_r():
    data = read(written('"a" "b"\n"r 1" 1.5 2\n"r 2" 3 4\n'))
    assert data.rows.tolist() == [[1.5, 2], [3, 4]]
    assert data.ids == ["r 1", "r 2"]


def test_an_unnamed_index_is_not_copied_unless_it_is_asked_for():
    path = written(",a,b\n0,1.5,2\n1,3,4\n")
    assert read(path).ids == ["0", "1"]
    assert read(path).copied_columns == {}
    assert read(path, Layout(keep="b")).copied_columns == {"b": ["2", "4"]}


def test_no_header_and_then_no_label():
    schema = read(written("a,1.5,red\nb,2,red\na,3,blue\n"), Layout(label="column_1")).schema
    assert streamed(written("4,blue\n"), schema) == [[4, 1]]
    assert streamed(written("a,4,blue\n"), schema) == [[4, 1]]


def test_an_id_column_beside_the_named_one_is_no_feature():
    data = read(written("uid,id,x\na,5,1\nb,3,2\n"), Layout(id="uid"))
    assert data.schema.columns == ("x",)
    assert data.ids == ["a", "b"]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_of_text_alone(separator):
    data = read(
        written("home town|pet\nNew York|a cat\nLos Angeles|a cat\n".replace("|", separator))
    )
    assert data.schema.columns == ("home town", "pet")
    assert data.rows.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("cells", [8, 2**20])
def test_quotes_that_close_and_that_do_not(monkeypatch, cells):
    monkeypatch.setattr("cdl_lightning.reading.delimited._BLOCK_CELLS", cells)
    rows = "1.5,2,a\n,,\n" * 30
    layout = Layout(label="y")
    data = read(written(f'x,z,y\n{rows}7,2,"two\nlines"\n{rows}'), layout)
    assert data.rows[:, 0].tolist() == [1.5] * 30 + [7] + [1.5] * 30
    assert data.labels[30].split() == ["two", "lines"]
    for below in (rows, f'{rows}8,2,"b\n', f'{rows}8,2,b"\n'):
        with pytest.raises(ValueError, match="line 62: a quote is left open"):
            read(written(f'x,z,y\n{rows}7,2,"a\n{below}'), layout)
    with pytest.raises(ValueError, match="line 62, column 'x'"):
        streamed(written(f"x,z,y\n{rows}oops,2,a\n"), data.schema)


def test_an_assumed_encoding_is_named():
    Path("t.csv").write_bytes("x,y\n1,żółć\n2,b\n".encode("cp1250"))
    assert "windows-1252" in read("t.csv").notes[0]
    data = read("t.csv", Layout(label="y", encoding="cp1250"))
    assert data.labels[0] == "żółć"
    assert not data.notes


@pytest.mark.parametrize(("separator", "mark"), [",.", ";,"])
def test_columns_that_change_their_look_far_down(monkeypatch, separator, mark):
    monkeypatch.setattr("cdl_lightning.reading.delimited._BLOCK_CELLS", 8)
    rows = "1.125|1|2.5|NA\n" * 30
    text = f"x|doors|z|y\n{rows}1 200.5|3+|NA|b\n{rows}|||\nNA|NA|NA|NA\n"
    data = read(written(text.replace("|", separator).replace(".", mark)), Layout(label="y"))
    usual = [[1.125, 0, 2.5]] * 30
    expected = [*usual, [1200.5, 1, np.nan], *usual]
    np.testing.assert_array_equal(data.rows, expected)
    np.testing.assert_array_equal(streamed("t.txt", data.schema), [*expected, [np.nan] * 3])
    assert data.labels[29:32] == ["NA", "b", "NA"]
    assert data.schema.table[1].levels == ("1", "3+")
